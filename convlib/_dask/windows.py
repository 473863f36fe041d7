"""Lazy results whose blocks each depend on the windows of one array: padding and filters."""

from collections.abc import Callable, Sequence
from functools import partial

from dask.task_spec import Task

from .._common.aliases import Array, DType, Shape
from .._common.geometry import Axis
from .axis_blocks import AxisSlices, compute_output_edges, find_window_inputs
from .collection import make_lazy_array
from .graph import BlockCache, LazyOperand, TaskGraphBuilder, describe_operand

_ComputeBlock = Callable[[tuple[Axis, ...], Array], Array]


def _build_block(
    compute_block: _ComputeBlock,
    input: LazyOperand,
    axis_caches: list[BlockCache[tuple[Axis, AxisSlices]]],
    graph: TaskGraphBuilder,
    index: Shape,
) -> Task:
    dependencies = [cache[i] for cache, i in zip(axis_caches, index, strict=True)]
    block_input = graph.gather_region(input, [slices for _, slices in dependencies])
    return Task(None, compute_block, tuple(axis for axis, _ in dependencies), block_input)


def map_windows(
    label: str,
    input: Array,
    axes: Sequence[Axis],
    compute_block: _ComputeBlock,
    token: object,
    dtype: DType,
) -> Array:
    """`compute_block` gets a block's axes and its input. `token` identifies it in task keys."""
    operand = describe_operand(input)
    edges = list(map(compute_output_edges, axes, operand.edges))
    axis_caches = [
        BlockCache(output_edges, partial(find_window_inputs, input_edges, axis))
        for output_edges, input_edges, axis in zip(edges, operand.edges, axes, strict=True)
    ]
    build_block = partial(_build_block, compute_block, operand, axis_caches)
    return make_lazy_array(label, [input], (axes, token), build_block, edges, dtype)

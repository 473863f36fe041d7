"""The three primitives and the bias gradient on Dask arrays.

Each task is a smaller problem of the same kind: some images, some whole groups, and a spatial
region with its halo. Only the weight and bias gradients and folded padding sum across tasks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple

from dask.task_spec import Task

from .._call.checks import CheckedCall
from .._common.aliases import Array, DType, Shape
from .._common.geometry import Axis, Geometry, Mode
from .._common.problem import Primitive, get_partial_dtype
from .._common.properties import cached_property
from . import padding, tasks
from .axis_blocks import (
    AxisSlices,
    BlockSlice,
    Edges,
    compute_input_edges,
    compute_output_edges,
    find_dependent_outputs,
    find_window_inputs,
    get_block_range,
    make_edges,
    split_range,
)
from .collection import make_lazy_array
from .graph import BlockCache, LazyOperand, TaskGraphBuilder, describe_operand, get_edges

_FindDependencies = Callable[[Edges, Axis, range], tuple[Axis, AxisSlices]]


class _Subproblem(NamedTuple):
    """The part of a problem that one task computes."""

    geometry: Geometry
    groups: range
    first_slices: list[AxisSlices]  # what it reads of the first operand
    region: list[range]  # of the result, or of `grad_output` for a weight gradient


def _get_channels(groups: range, group_channel_count: int) -> range:
    return range(groups.start * group_channel_count, groups.stop * group_channel_count)


def _gather_ranges(graph: TaskGraphBuilder, operand: LazyOperand, region: Sequence[range]) -> Task:
    return graph.gather_region(operand, list(map(split_range, operand.edges, region)))


class _TaskPartition:
    """The division of a pass into subproblems.

    It follows the blocks of `first`, or those of `other` (the residual or `grad_output`) if that
    has more blocks.
    """

    def __init__(self, call: CheckedCall, first: Array, other: Array | None) -> None:
        self.geometry = geometry = call.request.geometry
        is_input_gradient = call.request.primitive is Primitive.INPUT_GRADIENT
        # Of `first`, and of the array that the regions divide.
        self.group_channel_counts = geometry.group_inputs, geometry.group_outputs
        self.find_dependencies: _FindDependencies = find_window_inputs
        map_edges: Callable[[Axis, Edges], Edges] = compute_output_edges
        if is_input_gradient:
            self.group_channel_counts = self.group_channel_counts[::-1]
            self.find_dependencies, map_edges = find_dependent_outputs, compute_input_edges
        self.ndim = len(geometry.axes) + 2
        self.first_edges = get_edges(first, self.ndim)
        if other is not None and prod(other.numblocks) > prod(first.numblocks):
            image_edges, channel_edges, *spatial_edges = get_edges(other, self.ndim)
            channel_count = self.group_channel_counts[1]
            self.spatial_edges = [make_edges(edges[-1], edges) for edges in spatial_edges]
        else:
            image_edges, channel_edges, *spatial_edges = self.first_edges
            channel_count = self.group_channel_counts[0]
            self.spatial_edges = list(map(map_edges, geometry.axes, spatial_edges))
        for i, axis in enumerate(geometry.axes):
            # Padding that repeats the whole axis is cheaper to fold in one task than in blocks.
            if is_input_gradient and axis.mode is not Mode.ZEROS and axis.reach > 3 * axis.size:
                self.spatial_edges[i] = (0, axis.size)
        self.image_edges = make_edges(geometry.batch, image_edges)
        group_offsets = [offset // channel_count for offset in channel_edges]
        self.group_edges = make_edges(geometry.groups, group_offsets)

    @property
    def edges(self) -> list[Edges]:
        """The edges of the subproblems' regions."""
        channel_edges = tuple(group * self.group_channel_counts[1] for group in self.group_edges)
        return [self.image_edges, channel_edges, *self.spatial_edges]

    @cached_property
    def _axis_dependencies(self) -> list[BlockCache[tuple[Axis, AxisSlices]]]:
        axes = zip(self.spatial_edges, self.first_edges[2:], self.geometry.axes, strict=True)
        return [
            BlockCache(edges, partial(self.find_dependencies, first_edges, axis))
            for edges, first_edges, axis in axes
        ]

    def make_subproblem(self, index: Shape) -> _Subproblem:
        edges = (self.image_edges, self.group_edges, *self.spatial_edges)
        images, groups, *spatial_region = map(get_block_range, edges, index)
        caches = zip(self._axis_dependencies, index[2:], strict=True)
        axes, spatial_slices = zip(*[cache[i] for cache, i in caches], strict=True)
        first_channels, channels = (_get_channels(groups, n) for n in self.group_channel_counts)
        return _Subproblem(
            self.geometry._replace(batch=len(images), groups=len(groups), axes=axes),
            groups,
            [*map(split_range, self.first_edges, (images, first_channels)), *spatial_slices],
            [images, channels, *spatial_region],
        )


def _restrict_call(call: CheckedCall, geometry: Geometry, shape: Shape) -> CheckedCall:
    return call._replace(request=call.request._replace(geometry=geometry, shape=shape))


def _build_image_block(
    call: CheckedCall,
    alpha: float,
    partition: _TaskPartition,
    operands: Sequence[LazyOperand],
    epilogue_operands: Sequence[LazyOperand | None],
    graph: TaskGraphBuilder,
    index: Shape,
) -> Task:
    first, weight = operands
    geometry, groups, first_slices, region = partition.make_subproblem(index)
    filters = _get_channels(groups, geometry.group_outputs)
    weight_region = [filters, *[range(edges[-1]) for edges in weight.edges[1:]]]
    regions = (weight_region, region[1:2], region)  # of the weight, the bias and the residual
    arguments = [
        operand and _gather_ranges(graph, operand, operand_region)
        for operand, operand_region in zip((weight, *epilogue_operands), regions, strict=True)
    ]
    block_call = _restrict_call(call, geometry, tuple(map(len, region)))
    first_block = graph.gather_region(first, first_slices)
    return Task(None, tasks.convolve_block, block_call, alpha, first_block, *arguments)


def _make_lazy_images(
    call: CheckedCall,
    alpha: float,
    arrays: Sequence[Array],
    partition: _TaskPartition,
    is_unbatched: bool,
) -> Array:
    first, weight, bias, residual = arrays
    present = [array for array in arrays if array is not None]
    operands = describe_operand(first, 0, partition.ndim), describe_operand(weight, 1)
    epilogue_operands = (
        None if bias is None else describe_operand(bias, 2),
        None if residual is None else describe_operand(residual, len(present) - 1, partition.ndim),
    )
    build_block = partial(_build_image_block, call, alpha, partition, operands, epilogue_operands)
    options = (bias is None, call, alpha, partition.geometry, is_unbatched)
    return make_lazy_array(
        "conv", present, options, build_block, partition.edges, call.dtype, is_unbatched
    )


def compute_images(call: CheckedCall, alpha: float, arrays: Sequence[Array]) -> Array:
    """The forward pass or the input gradient. `arrays` are (first, weight, bias, residual)."""
    partition = _TaskPartition(call, arrays[0], arrays[3])
    geometry, result_edges = partition.geometry, partition.edges
    is_unbatched = arrays[0].ndim < partition.ndim
    needs_fold = [
        axis.mode is not Mode.ZEROS and len(edges) > 2
        for axis, edges in zip(geometry.axes, partition.spatial_edges, strict=True)
    ]
    if call.request.primitive is Primitive.FORWARD or not any(needs_fold):
        return _make_lazy_images(call, alpha, arrays, partition, is_unbatched)
    # Padding may copy elements of another block, so the gradient of the padded input is computed
    # first and then folded.
    fold_axes = [Axis(size, size) for size in geometry.input_shape]
    axes, spatial_edges = list(geometry.axes), partition.spatial_edges
    for i, axis in enumerate(geometry.axes):
        if needs_fold[i]:
            size = max(axis.reach, axis.pad_before + axis.size)
            fold_axes[2 + i] = Axis(axis.size, size, pad_before=axis.pad_before, mode=axis.mode)
            axes[i] = axis._replace(size=size, pad_before=0, mode=Mode.ZEROS)
            spatial_edges[i] = compute_output_edges(fold_axes[2 + i], spatial_edges[i])
    partition.geometry = geometry._replace(axes=tuple(axes))
    partial_call = call._replace(dtype=get_partial_dtype(call.dtype))
    padded = _make_lazy_images(partial_call, alpha, arrays, partition, False)
    return padding.fold(padded, fold_axes, result_edges, call.dtype, is_unbatched)


def _iterate_block_indices(edges: Sequence[Edges], channel_block: int) -> "product[Shape]":
    """The indices of all blocks whose index along the channel axis is `channel_block`."""
    ranges = [range(len(axis_edges) - 1) for axis_edges in edges]
    return product(ranges[0], [channel_block], *ranges[2:])


def _build_weight_gradient_block(
    call: CheckedCall,
    partition: _TaskPartition,
    input: LazyOperand,
    grad_output: LazyOperand,
    graph: TaskGraphBuilder,
    index: Shape,
) -> Task:
    partial_call, terms = call._replace(dtype=get_partial_dtype(call.dtype)), []
    for block_index in _iterate_block_indices(partition.edges, index[0]):
        geometry, _, first_slices, region = partition.make_subproblem(block_index)
        block_call = _restrict_call(partial_call, geometry, geometry.weight_shape)
        blocks = (
            graph.gather_region(input, first_slices),
            _gather_ranges(graph, grad_output, region),
        )
        terms.append(
            graph.add_intermediate("partial", tasks.convolve_block, block_call, 1.0, *blocks)
        )
    return graph.reduce_sum(terms, call.dtype)


def compute_weight_gradient(call: CheckedCall, input: Array, grad_output: Array) -> Array:
    partition = _TaskPartition(call, input, grad_output)
    arrays, ndim = [input, grad_output], partition.ndim
    operands = describe_operand(input, 0, ndim), describe_operand(grad_output, 1, ndim)
    edges = [partition.edges[1], *[(0, size) for size in call.request.shape[1:]]]
    build_block = partial(_build_weight_gradient_block, call, partition, *operands)
    return make_lazy_array("conv-weight", arrays, call, build_block, edges, call.dtype)


def _build_bias_gradient_block(
    grad_output: LazyOperand, dtype: DType, graph: TaskGraphBuilder, index: Shape
) -> Task:
    terms = []
    for block_index in _iterate_block_indices(grad_output.edges, index[0]):
        region = [range(len(r)) for r in map(get_block_range, grad_output.edges, block_index)]
        block = graph.slice_block(grad_output, list(map(BlockSlice, block_index, region, region)))
        terms.append(graph.add_intermediate("partial", tasks.sum_per_channel, dtype, block))
    return graph.reduce_sum(terms, dtype)


def compute_bias_gradient(grad_output: Array, rank: int, dtype: DType) -> Array:
    """`rank` is the number of spatial axes."""
    operand = describe_operand(grad_output, 0, rank + 2)
    build_block = partial(_build_bias_gradient_block, operand, dtype)
    return make_lazy_array("conv-bias", [grad_output], rank, build_block, operand.edges[1:2], dtype)

"""Padding and its gradient, block by block. Every axis of the array has an `Axis` with one tap."""

from collections.abc import Sequence
from functools import partial
from itertools import product

from dask.task_spec import Task

from .._common.aliases import Array, DType, Shape
from .._common.geometry import Axis
from .._common.properties import cached_property
from . import tasks
from .axis_blocks import BlockSlice, Edges, find_padded_runs, get_block_range, split_range
from .collection import make_lazy_array
from .graph import LazyOperand, TaskGraphBuilder, describe_operand
from .windows import map_windows


def pad(input: Array, axes: Sequence[Axis], fill: bytes) -> Array:
    return map_windows("pad", input, axes, partial(tasks.pad_block, fill), fill, input.dtype)


def _list_folds(edges: Edges, axis: Axis, runs: list[range]) -> list[tuple[Axis, BlockSlice]]:
    """The `runs` of a padded axis, split at its `edges`, each with the `Axis` that folds it."""
    folds = []
    for run in runs:
        for block_slice in split_range(edges, run):
            indices = block_slice.destination_range
            pad_before = axis.pad_before - run[indices[0]]
            folds.append((axis._replace(outputs=len(indices), pad_before=pad_before), block_slice))
    return folds


class _FoldBlockBuilder:
    """The `BuildBlock` of `fold`. `edges` are those of the result."""

    def __init__(
        self, padded: LazyOperand, axes: Sequence[Axis], edges: Sequence[Edges], dtype: DType
    ) -> None:
        self.padded, self.axes, self.edges, self.dtype = padded, axes, edges, dtype

    @cached_property
    def runs(self) -> list[list[list[range]]]:
        """For each axis and each block along it, the runs of the padded axis that fold onto it."""
        return list(map(find_padded_runs, self.edges, self.axes))

    def __call__(self, graph: TaskGraphBuilder, index: Shape) -> Task:
        runs = [axis_runs[i] for axis_runs, i in zip(self.runs, index, strict=True)]
        folds = list(product(*map(_list_folds, self.padded.edges, self.axes, runs)))
        fold_axes, parts = [], []
        for axis_folds in folds:
            fold_axes.append(tuple(axis for axis, _ in axis_folds))
            slices = [block_slice for _, block_slice in axis_folds]
            parts.append(graph.slice_block(self.padded, slices))
        region = list(map(get_block_range, self.edges, index))
        return Task(None, tasks.fold_block, region, self.dtype, fold_axes, *parts)


def fold(
    padded: Array,
    axes: Sequence[Axis],
    edges: Sequence[Edges],
    dtype: DType,
    is_unbatched: bool = False,
) -> Array:
    """The adjoint of `pad`. The result's blocks have those `edges`."""
    build_block = _FoldBlockBuilder(describe_operand(padded), axes, edges, dtype)
    options = (axes, edges, is_unbatched)
    return make_lazy_array("fold", [padded], options, build_block, edges, dtype, is_unbatched)

"""The task graph of a lazy result. Tasks are created only for the requested blocks."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, product
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np
from dask.task_spec import Task, TaskRef

from .._common.aliases import Array, DType, Shape
from .._common.problem import get_partial_dtype
from . import tasks
from .axis_blocks import AxisSlices, BlockSlice, Edges, get_block_range

_FAN_IN = 4  # of a reduction tree, as in Dask's own reductions
_Item = TypeVar("_Item")


def get_edges(array: Array, ndim: int = 0) -> list[Edges]:
    """The edges of each axis. An array with fewer than `ndim` axes gets a batch axis of size 1."""
    return [(0, 1)] * (array.ndim < ndim) + [(0, *accumulate(sizes)) for sizes in array.chunks]


class LazyOperand(NamedTuple):
    """An operand's metadata. It omits the name, which Dask may change before it requests tasks."""

    position: int  # among the result's operands
    dtype: DType
    edges: list[Edges]
    is_unbatched: bool


def describe_operand(array: Array, position: int = 0, ndim: int = 0) -> LazyOperand:
    return LazyOperand(position, array.dtype, get_edges(array, ndim), array.ndim < ndim)


class BlockCache(dict[int, _Item]):
    """Maps a block index along one axis to ``function(the block's range)``, computed on demand."""

    def __init__(self, edges: Edges, function: Callable[[range], _Item]) -> None:
        self.edges, self.function = edges, function

    def __missing__(self, block_index: int) -> _Item:
        return self.setdefault(block_index, self.function(get_block_range(self.edges, block_index)))


class TaskGraphBuilder:
    """A task's key depends only on that task, so any two graphs of one result are consistent."""

    def __init__(self, name: str, operand_names: Sequence[str], is_unbatched: bool) -> None:
        self.name, self.operand_names, self.is_unbatched = name, operand_names, is_unbatched
        self.token = name.rpartition("-")[2]
        self.tasks: dict[Any, Task] = {}

    def add_blocks(self, build_block: "BuildBlock", indices: Iterable[Shape]) -> dict[Any, Task]:
        for index in indices:
            self.block_index, self.intermediate_count = index, 0
            result = build_block(self, (0,) * self.is_unbatched + index)
            self._add_task((self.name, *index), tasks.drop_batch_axis, result, self.is_unbatched)
        return self.tasks

    def _add_task(self, key: Any, function: Callable[..., Array], *arguments: object) -> TaskRef:
        self.tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def add_intermediate(
        self, label: str, function: Callable[..., Array], *arguments: object
    ) -> TaskRef:
        """Add an intermediate task of the current block."""
        self.intermediate_count += 1
        key = (f"{label}-{self.token}", *self.block_index, self.intermediate_count)
        return self._add_task(key, function, *arguments)

    def slice_block(self, operand: LazyOperand, slices: Sequence[BlockSlice]) -> Task | TaskRef:
        """A region of one block of `operand`, with one of the `slices` for each axis.

        A small region gets its own task, so that only the region is sent between workers.
        """
        index = [block_slice.block_index for block_slice in slices]
        block = TaskRef((self.operand_names[operand.position], *index[operand.is_unbatched :]))
        region = tuple(block_slice.source_range for block_slice in slices)
        block_size = prod(map(len, map(get_block_range, operand.edges, index)))
        if 2 * prod(map(len, region)) > block_size:
            return Task(None, tasks.view_region, block, operand.dtype, region)
        bounds = [bound for indices in region for bound in (indices.start, indices.stop)]
        key: Any = (f"halo-{self.token}", operand.position, *index, *bounds)
        if key not in self.tasks:
            self._add_task(key, tasks.copy_region, block, operand.dtype, region)
        return TaskRef(key)

    def gather_region(self, operand: LazyOperand, axis_slices: Sequence[AxisSlices]) -> Task:
        """A task argument: the array that `axis_slices` select from the blocks of `operand`."""
        parts = [self.slice_block(operand, slices) for slices in product(*axis_slices)]
        return Task(None, tasks.assemble_parts, tuple(axis_slices), *parts)

    def reduce_sum(self, terms: list[TaskRef], dtype: DType) -> Task:
        """The sum of `terms`, as a reduction tree with a fixed order."""
        accumulator_dtype = np.promote_types(get_partial_dtype(dtype), np.float64)
        while len(terms) > _FAN_IN:
            batches = [terms[start : start + _FAN_IN] for start in range(0, len(terms), _FAN_IN)]
            terms = [
                self.add_intermediate("sum", tasks.sum_terms, accumulator_dtype, *batch)
                for batch in batches
            ]
        return Task(None, tasks.sum_terms, dtype, *terms)


# Returns the task of the block at an index, and may add others to the graph. It must be picklable.
BuildBlock = Callable[[TaskGraphBuilder, Shape], Task]

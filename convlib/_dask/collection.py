"""A Dask array whose tasks are created on demand, with or without Dask's query planning."""

from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from itertools import product
from operator import sub
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Task

from .._common.aliases import Array, DType, Shape
from .._common.properties import cached_property
from .axis_blocks import Edges
from .graph import BuildBlock, TaskGraphBuilder


class LazyArraySpec(NamedTuple):
    """Everything but the operands that is needed to create a result's tasks."""

    label: str
    token: str  # a hash of the options and the dtype
    build_block: BuildBlock
    chunks: tuple[Shape, ...]
    dtype: DType
    is_unbatched: bool

    def __dask_tokenize__(self) -> tuple[str, str]:
        return self.label, self.token

    @property
    def meta(self) -> Array:
        return np.empty((0,) * len(self.chunks), self.dtype)

    def iterate_indices(self) -> Iterator[Shape]:
        return product(*[range(len(sizes)) for sizes in self.chunks])

    def build_tasks(
        self, name: str, operand_names: Sequence[str], indices: Iterable[Shape]
    ) -> dict[Any, Task]:
        graph = TaskGraphBuilder(name, operand_names, self.is_unbatched)
        return graph.add_blocks(self.build_block, indices)


class _OnDemandLayer(Layer):
    has_legacy_tasks = False

    def __init__(self, spec: LazyArraySpec, name: str, operand_names: list[str]) -> None:
        super().__init__()
        self.spec, self.name, self.operand_names = spec, name, operand_names

    @cached_property
    def _tasks(self) -> dict[Any, Task]:
        return self.spec.build_tasks(self.name, self.operand_names, self.spec.iterate_indices())

    def __getitem__(self, key: Any) -> Task:
        return self._tasks[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)

    def is_materialized(self) -> bool:
        return "_tasks" in vars(self)

    def get_output_keys(self) -> set[Any]:
        return {(self.name, *index) for index in self.spec.iterate_indices()}

    def cull(self, keys: set[Any], all_hlg_keys: Any) -> tuple[Layer, dict[Any, set[Any]]]:
        indices = sorted(key[1:] for key in keys if type(key) is tuple and key[0] == self.name)
        tasks = self.spec.build_tasks(self.name, self.operand_names, indices)
        dependencies = {key: set(task.dependencies) for key, task in reversed(tasks.items())}
        return MaterializedLayer(tasks, annotations=self.annotations), dependencies


def make_lazy_array(
    label: str,
    operands: Sequence[Array],
    options: object,
    build_block: BuildBlock,
    edges: Sequence[Edges],
    dtype: DType,
    is_unbatched: bool = False,
) -> Array:
    """Equal `operands` and `options` give equal keys, so Dask computes a repeated call once.

    An unbatched result omits the batch axis of size 1 that `build_block` and `edges` have.
    """
    chunks = tuple(tuple(map(sub, offsets[1:], offsets)) for offsets in edges[is_unbatched:])
    token = tokenize(repr(options), dtype)
    spec = LazyArraySpec(label, token, build_block, chunks, dtype, is_unbatched)
    if hasattr(operands[0], "expr"):
        return import_module(".expression", __package__).make_expression_array(spec, operands)
    name = f"{label}-{tokenize(token, *operands)}"
    layer = _OnDemandLayer(spec, name, [operand.name for operand in operands])
    graph = HighLevelGraph.from_collections(name, layer, operands)
    return da.Array(graph, name, chunks, meta=spec.meta)

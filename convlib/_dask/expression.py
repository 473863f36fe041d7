"""A lazy result under Dask's ``array.query-planning``, whose classes are still private in Dask."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

import dask.array as da
from dask.array._array_expr._expr import ArrayExpr
from dask.array._array_expr._slicing import SliceSlicesIntegers
from dask.array.slicing import _slice_1d

from .._common.aliases import Array, Shape
from .._common.properties import cached_property
from .collection import LazyArraySpec


class OnDemandExpr(ArrayExpr):
    """`requested_blocks` has the indices of the blocks that are used, or is None for all blocks.

    The array operands follow these two parameters.
    """

    _parameters = ["spec", "requested_blocks"]  # noqa: RUF012 - as Dask declares it

    @cached_property
    def _name(self) -> str:
        return f"{self.spec.label}-{self.deterministic_token}"

    @cached_property
    def _meta(self) -> Array:
        return self.spec.meta

    @cached_property
    def chunks(self) -> tuple[Shape, ...]:
        return tuple(self.spec.chunks)

    def _find_used_blocks(self, parent: Any) -> set[Shape] | None:
        """The indices of the blocks that `parent` reads, or None if they are unknown."""
        if isinstance(parent, SliceSlicesIntegers):
            return set(product(*map(_slice_1d, self.shape, self.chunks, parent.index)))
        if isinstance(parent, OnDemandExpr) and parent.requested_blocks:
            keys = [key for task in parent._layer().values() for key in task.dependencies]
            return {key[1:] for key in keys if key[0] == self._name}
        return None

    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        """Dask never culls expressions, so this one restricts itself to the blocks that `parent`
        reads, if `parent` is its only consumer and reads at most half of them."""
        consumers = {expr._name for ref in dependents[self._name] if (expr := ref()) is not None}
        if self.requested_blocks or consumers - {parent._name}:
            return None
        used_blocks = self._find_used_blocks(parent)
        if not used_blocks or 2 * len(used_blocks) > prod(self.numblocks):
            return None
        restricted = _make_expression(self.spec, tuple(sorted(used_blocks)), *self.operands[2:])
        return parent.substitute(self, restricted)

    def _layer(self) -> dict[Any, Any]:
        spec: LazyArraySpec = self.spec
        operand_names = [operand._name for operand in self.operands[2:]]
        indices = self.requested_blocks or spec.iterate_indices()
        return spec.build_tasks(self._name, operand_names, indices)


_make_expression: Any = OnDemandExpr  # Dask's constructor has no type annotations.


def make_expression_array(spec: LazyArraySpec, operands: Sequence[Array]) -> Array:
    array_class: Any = da.Array
    return array_class(_make_expression(spec, None, *[operand.expr for operand in operands]))

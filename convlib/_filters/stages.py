"""The stages of a tiled filter program: their order, buffers and columns of taps."""

from collections.abc import Iterator
from itertools import groupby
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from .._common.aliases import Array, Shape
from .._common.integers import ceil_div, compute_balanced_block_size
from . import tiled
from .differences import UNPAIRED
from .tiles import (
    GROUP_SIZE,
    AxisRoles,
    FilterTiling,
)

_MAX_DIRECT_MEAN_TAPS = 7  # Up to this many taps, a mean is computed like any other filter.


class _TapColumn(NamedTuple):
    """One column of taps, in the field order of the struct in `program.pxd`."""

    row: int
    offset: int
    tap_count: int
    weight_offset: int
    weight_stride: int = 0
    subtrahend_row: int = 0
    subtrahend_offset: int = 0


class FactorLayout(NamedTuple):
    """The properties of a factor that a program depends on. They exclude its weight values."""

    shape: Shape
    start: int  # the offset in the program's weight array, whose first element is 1
    subtrahends: bytes  # the result of `find_subtrahends`; empty if every weight is UNPAIRED
    is_signed: bool  # whether its products can cancel, so that its order among the factors matters


def _generate_used_runs(indices: list[int]) -> Iterator[range]:
    """Yields the runs of non-negative entries of `indices`, split to the maximum column length."""
    start = 0
    for is_used, run in groupby(indices, lambda index: index >= 0):
        rows = range(start, start + len(list(run)))
        max_length, start = compute_balanced_block_size(len(rows), tiled.max_column_taps), rows.stop
        if is_used:
            yield from (rows[i : i + max_length] for i in range(0, len(rows), max_length))


def count_products(columns: list[_TapColumn]) -> int:
    # A difference has a tap count of zero, and replaces two products.
    return sum(column.tap_count or 2 for column in columns)


def _get_engine_shape(roles: AxisRoles, factor: FactorLayout) -> list[int]:
    return [factor.shape[dim.axis_indices[0]] if dim.is_filtered else 1 for dim in roles.spans]


def order_factors(
    roles: AxisRoles, term: tuple[FactorLayout, ...]
) -> tuple[list[FactorLayout], list[FactorLayout]]:
    """Returns the factors that run before the ring buffer, and those that run after it.

    The order of the engine's axes is fastest. However, a factor whose products cancel is never
    moved later, since it would amplify the rounding errors of the factors that then precede it.
    """
    ordered = sorted(term, key=lambda factor: [n == 1 for n in _get_engine_shape(roles, factor)])
    if all(
        {*ordered[: ordered.index(f)]} <= {*term[:i]} for i, f in enumerate(term) if f.is_signed
    ):
        return [], ordered
    ring_index = term.index(ordered[0]) if _get_engine_shape(roles, ordered[0])[0] > 1 else 0
    return list(term[:ring_index]), list(term[ring_index:])


class ProgramBuilder:
    """Collects a program's stages, and allocates their buffers in slabs after the ring buffers."""

    def __init__(
        self,
        roles: AxisRoles,
        tiling: FilterTiling,
        block_lanes: int,
        slot_count: int,
        ring_count: int,
        min_products: int,
    ) -> None:
        self.roles, self.element_strides = roles, tiling.element_strides
        self.block_lanes = block_lanes
        self.slot_count, self.min_products = slot_count, min_products
        self.group_size = GROUP_SIZE if roles.has_ring else 1
        self.allocated_scalars = ring_count * self.slot_count * self.element_strides[0]
        self.load_stages: list[list[int]] = []
        self.stages: list[list[int]] = []
        self.columns: list[_TapColumn] = []
        self.mean_buffer_offset = 0
        self.overread_scalars = block_lanes  # the scalars that stages read past the last buffer

    def allocate_slabs(self, slab_count: int) -> int:
        """Allocates `slab_count` slabs, and returns their offset in scalars."""
        self.allocated_scalars += slab_count * self.element_strides[0]
        return self.allocated_scalars - slab_count * self.element_strides[0]

    def add_term(
        self,
        early: list[FactorLayout],
        late: list[FactorLayout],
        src_offset: int,
        is_mean: bool,
        in_place: bool,
    ) -> int:
        """Adds the stages of one term, and returns the offset of its result. The `early` factors
        run before the ring buffer, and may overwrite it if `in_place`."""
        self.halo = [0, *[dim.axis.taps - 1 for dim in self.roles.spans[1:]]]
        if early:
            ring_offset = src_offset if in_place else self.allocate_slabs(self.slot_count)
            first_stage = len(self.stages)
            src_offset = self._add_factors(early, src_offset, ring_offset, is_mean)
            self.load_stages += self.stages[first_stage:]
            del self.stages[first_stage:]
        return self._add_factors(late, src_offset, self.allocate_slabs(self.group_size), is_mean)

    def _add_factors(
        self, factors: list[FactorLayout], src_offset: int, dst_offset: int, is_mean: bool
    ) -> int:
        for factor in factors:
            shape = _get_engine_shape(self.roles, factor)
            filtered_axes = [a for a, taps in enumerate(shape) if taps > 1] or [3]
            axis = filtered_axes[0]
            if not is_mean or shape[axis] <= _MAX_DIRECT_MEAN_TAPS:
                for a in filtered_axes:
                    self.halo[a] -= shape[a] - 1
                self._add_stage(axis, src_offset, dst_offset, self._list_columns(axis, factor))
            elif axis == 0:
                column = _TapColumn(0, 0, 1, factor.start)
                self._append_stage(
                    "block_sums", src_offset, dst_offset, 0, self.allocate_slabs(1), [column]
                )
            else:
                self._add_mean(axis, src_offset, dst_offset, shape[axis], factor.start)
            src_offset = dst_offset
        return dst_offset

    def _list_columns(self, axis: int, factor: FactorLayout) -> list[_TapColumn]:
        order = [dim.axis_indices[0] for dim in self.roles.spans if dim.is_filtered]
        weight_indices = np.arange(prod(factor.shape)).reshape(factor.shape)
        weight_indices = np.moveaxis(weight_indices, order, range(len(order)))
        weight_indices = weight_indices.reshape(_get_engine_shape(self.roles, factor))
        if not factor.subtrahends:
            return self._make_columns(axis, weight_indices + factor.start)
        subtrahends = np.frombuffer(factor.subtrahends, int)
        # The row and offset of each weight's element.
        rows, *coordinates = np.unravel_index(
            weight_indices.ravel().argsort(), weight_indices.shape
        )
        offsets = np.dot(self.element_strides[1:], coordinates)
        positions: list[tuple[int, int]] = list(zip(rows.tolist(), offsets.tolist(), strict=True))
        differences = [
            _TapColumn(
                *positions[i],
                tiled.difference_tap_count,
                factor.start + i,
                0,
                *positions[subtrahend],
            )
            for i, subtrahend in enumerate(subtrahends.tolist())
            if subtrahend >= 0
        ]
        unpaired = np.where(
            subtrahends[weight_indices] == UNPAIRED, weight_indices + factor.start, -1
        )
        return differences + self._make_columns(axis, unpaired)

    def _get_row_stride(self, axis: int) -> int:
        """Returns the stride in scalars between a stage's rows, or zero if each row is a slab."""
        if axis in (1, 2):
            return self.element_strides[axis]
        return 0 if self.roles.has_ring else self.block_lanes

    def _make_columns(self, axis: int, weight_indices: Array) -> list[_TapColumn]:
        """Returns the columns of the weights in `weight_indices`.

        That array has the engine's axes, and holds -1 for omitted weights. Taps that are one row
        stride apart share their loads.
        """
        # Each line is an offset, and the weight indices for successive rows.
        tap_lines: list[tuple[int, list[int]]] = []
        if row_stride := self._get_row_stride(axis):
            element_stride, weights = self.element_strides[axis], weight_indices.ravel().tolist()
            period = (
                len(weights)
                if row_stride % element_stride
                else min(row_stride // element_stride, len(weights))
            )
            tap_lines = [(tap * element_stride, weights[tap::period]) for tap in range(period)]
        else:
            for coordinates in np.ndindex(weight_indices.shape[1:]):
                offset = sum(
                    i * element_stride
                    for i, element_stride in zip(coordinates, self.element_strides[1:], strict=True)
                )
                tap_lines.append((offset, weight_indices[(slice(None), *coordinates)].tolist()))
        columns = []
        for offset, weights in tap_lines:
            for rows in _generate_used_runs(weights):
                first_weight = weights[rows[0]]
                position = (0, offset + rows[0] * row_stride) if row_stride else (rows[0], offset)
                columns.append(
                    _TapColumn(
                        *position, len(rows), first_weight, weights[rows[:2][-1]] - first_weight
                    )
                )
        return columns

    def _add_mean(
        self, axis: int, src_offset: int, dst_offset: int, tap_count: int, weight_offset: int
    ) -> None:
        """Adds the stages of a wide mean.

        A window of n elements is the sum of four windows of n // 4 elements and the remainder.
        """
        self.mean_buffer_offset = self.mean_buffer_offset or self.allocate_slabs(self.group_size)
        element_stride, sizes, previous_size = self.element_strides[axis], [tap_count], 0
        while sizes[0] > _MAX_DIRECT_MEAN_TAPS:
            sizes.insert(0, sizes[0] // 4)
        for size in sizes:
            columns = [
                _TapColumn(0, i * previous_size * element_stride, 1, 0)
                for i in range(4 if previous_size else 0)
            ]
            remainder = range(4 * previous_size, size)
            columns += [
                _TapColumn(
                    0, src_offset - self.mean_buffer_offset + i * element_stride, 1, weight_offset
                )
                for i in remainder
            ]
            self.halo[axis], previous_size = tap_count - size, size
            self._add_stage(
                axis,
                self.mean_buffer_offset,
                dst_offset if size == tap_count else self.mean_buffer_offset,
                columns,
            )

    def _add_stage(
        self, axis: int, src_offset: int, dst_offset: int, columns: list[_TapColumn]
    ) -> None:
        row_stride = self._get_row_stride(axis)
        self.overread_scalars = max(self.overread_scalars, GROUP_SIZE * row_stride)
        kind = "along" if row_stride else "across" if axis else "from_ring"
        self._append_stage(kind, src_offset, dst_offset, axis, row_stride, columns)

    def _append_stage(
        self,
        kind: str,
        src_offset: int,
        dst_offset: int,
        axis: int,
        row_stride: int,
        columns: list[_TapColumn],
    ) -> None:
        product_count = max(count_products(columns), 1)
        block_count = max(product_count // max(isqrt(product_count), self.min_products), 1)
        column_fields = len(self.columns), len(columns), max(ceil_div(len(columns), block_count), 1)
        self.stages.append(
            [
                tiled.stage_kinds[kind],
                src_offset,
                dst_offset,
                axis,
                row_stride,
                *column_fields,
                *self.halo,
            ]
        )
        self.columns += columns

"""Compiles a real filter to a program of the tiled engine.

`_cpu/kernels/separable/program.pxd` defines the program's structs and buffers.
"""

from collections.abc import Sequence
from math import prod
from types import ModuleType
from typing import NamedTuple

import numpy as np

from .._common.aliases import Array, DType
from .._common.cache import get_or_create
from .._common.geometry import Axis
from .._common.integers import round_up
from .._cpu.device import CPU
from . import tiled
from .differences import OMITTED, UNPAIRED, find_subtrahends, is_antisymmetric
from .filter import Combination, Filter
from .layout import sort_and_merge_axes
from .stages import FactorLayout, ProgramBuilder, count_products, order_factors
from .tiled import ClassProgram, TiledFilter
from .tiles import (
    GROUP_SIZE,
    MAX_TAPS,
    AxisRoles,
    SizeClass,
    assign_line_roles,
    assign_roles,
    choose_tiling,
    compute_size_class,
    get_tile_multiples,
    make_class_roles,
)

_MAX_MERGED_TAPS = 9  # Up to this many taps, one 2-D stage is faster than two 1-D stages.
# Above this halo overhead, filtering one axis at a time is faster, despite its temporaries.
_MAX_HALO_OVERHEAD = 12
# The limit for one term of three or more factors, which can run slab by slab instead. That plans
# each slab in each call, so it needs this many outputs.
_MAX_VOLUME_HALO_OVERHEAD = 2
_MIN_VOLUME_OUTPUTS = 1 << 18
# A float64 output has no wider accumulator, so its products are summed in blocks of about the
# square root of their count, and of at least this size. That keeps the error near that of SciPy's
# symmetric summation and of NumPy's vectorized one.
_MIN_BLOCK_PRODUCTS = 8


class _ProgramSpec(NamedTuple):
    """All that a program depends on besides its size class. It holds no weight values."""

    module: ModuleType
    scalar_bytes: int
    terms: tuple[tuple[FactorLayout, ...], ...]
    combination: Combination
    is_mean: bool
    min_products: int


def _build_program(spec: _ProgramSpec, size_class: SizeClass) -> ClassProgram | bool:
    """Returns False if the engine cannot run the filter, or if another path is faster."""
    module, scalar_bytes, terms, combination, is_mean, min_products = spec
    roles = make_class_roles(size_class)
    spans = [dim.axis for dim in roles.spans]
    ring_count = 2 if combination is Combination.SKIP_NAN else 1
    group_size = GROUP_SIZE if roles.has_ring else 1
    ordered_terms = [order_factors(roles, term) for term in terms]
    early_count = sum(bool(early) for early, _ in ordered_terms)
    slot_count = round_up(spans[0].taps - 1, group_size if early_count else 1) + group_size
    in_place = len(terms) == 1
    slab_count = ring_count * (slot_count + is_mean)
    slab_count += group_size * (ring_count * len(terms) + is_mean)
    slab_count += 0 if in_place else early_count * slot_count
    row_alignment = (
        module.lanes if roles.has_ring or spans[3].taps == 1 else GROUP_SIZE * module.block_lanes
    )
    tap_count = 1 if is_mean else sum(prod(factor.shape) for term in terms for factor in term)
    tiling = choose_tiling(roles, slab_count * scalar_bytes, module.lanes, row_alignment, tap_count)
    output_count = roles.channel_count * prod(dim.axis.outputs for dim in roles.spans + roles.batch)
    is_single_term = len(terms) == 1 and combination is Combination.SUM
    is_volume = is_single_term and len(terms[0]) > 2 and output_count >= _MIN_VOLUME_OUTPUTS
    max_halo_overhead = _MAX_VOLUME_HALO_OVERHEAD if is_volume else _MAX_HALO_OVERHEAD
    if tiling is None or (
        len(terms[0]) > 1 and tiling.halo_overhead > max_halo_overhead and output_count > 64
    ):
        return False
    builder = ProgramBuilder(
        roles, tiling, module.block_lanes, slot_count, ring_count, min_products
    )
    ring_offsets = [
        ring * builder.slot_count * tiling.element_strides[0] for ring in range(ring_count)
    ]
    result_offsets = [
        builder.add_term(*term, ring_offset, is_mean, in_place)
        for ring_offset in ring_offsets
        for term in ordered_terms
    ]
    # `TiledFilter` sets the fields that are zero here, and the exact sizes.
    axis_tilings = zip(spans, tiling.sizes, tiling.element_strides, strict=True)
    layout = {
        "axes": [
            dict(
                axis._asdict(),
                tile=tile_size,
                element_stride=element_stride,
                source_byte_stride=0,
                destination_byte_stride=0,
            )
            for axis, tile_size, element_stride in axis_tilings
        ],
        "slot_count": builder.slot_count,
        "load_stage_count": len(builder.load_stages),
        "scalar_count": builder.allocated_scalars + builder.overread_scalars,
        "task_count": 0,
        "cycles": 0,
        "prefetches": False,
        "combination": combination,
        "term_count": len(result_offsets),
        "result_offsets": result_offsets + [0] * (tiled.max_term_count - len(result_offsets)),
    }
    vector_cycles = tiling.halo_overhead * (12 + 0.75 * count_products(builder.columns))
    return ClassProgram(
        module.separable,
        layout,
        np.array(builder.load_stages + builder.stages, np.intp),
        np.array(builder.columns, np.intp),
        get_tile_multiples(module.lanes),
        vector_cycles / module.lanes,
    )


class TiledWeights(NamedTuple):
    """A filter in the engine's terms, for arrays of any sizes and strides."""

    spec: _ProgramSpec
    values: Array
    fill: float
    divisor: float
    needs_differences: bool

    def bind_arrays(
        self, axes: Sequence[Axis], source: Array, destination: Array
    ) -> TiledFilter | None:
        """Returns None if the engine cannot run these shapes, or if another path is faster."""
        dims = sort_and_merge_axes(axes, source.strides, destination.strides)
        tiled_filter = self._bind_roles(assign_roles(dims))
        if tiled_filter is None and self.needs_differences:
            return self._bind_roles(assign_line_roles(dims))
        return tiled_filter

    def _bind_roles(self, roles: AxisRoles | None) -> TiledFilter | None:
        if roles is None:
            return None
        key = self.spec, compute_size_class(roles)
        program = get_or_create(key, _build_program, *key)
        if isinstance(program, bool):
            return None
        return TiledFilter(program, roles, self.values, self.fill, self.divisor)


def _needs_differences(filter: Filter, factor: Array) -> bool:
    """Whether `factor` must use this engine, the only one that gives exactly zero for a constant
    input under antisymmetric weights."""
    return filter.must_cancel and factor.size in factor.shape and is_antisymmetric(factor)


def _is_supported(filter: Filter, max_taps: int) -> bool:
    # The engine pads once. That equals padding before each factor only if they preserve a constant.
    pads_each_factor = filter.fill and len(filter.terms[0]) > 1 and not filter.is_smoothing
    if pads_each_factor or filter.weight_epsilon or len(filter.terms) > tiled.max_term_count:
        return False
    return all(
        (factor.size <= max_taps or filter.is_mean or _needs_differences(filter, factor))
        and (max(factor.shape, default=1) <= MAX_TAPS or factor.size in factor.shape)
        and all(n <= axis.taps for n, axis in zip(factor.shape, filter.axes, strict=True))
        for factor in filter.factors
    )


def _arrange_factors(term: tuple[Array, ...], is_float64: bool) -> Sequence[Array]:
    """Reorders or merges the factors of `term`. A float64 output would expose the rounding errors
    of merged weights, and of factors that precede a difference."""
    if is_float64:
        return sorted(term, key=is_antisymmetric, reverse=True)
    if len(term) == 2 and term[0].size * term[1].size <= _MAX_MERGED_TAPS:
        return [term[0] * term[1]]
    return term


def make_tiled_weights(
    filter: Filter, source_dtype: DType, destination_dtype: DType, max_taps: int = MAX_TAPS
) -> TiledWeights | None:
    """Returns None if the engine does not support the real `filter`, whose sizes are not read.

    A factor of more than `max_taps` weights is left to a convolution, which may use an FFT.
    """
    if not _is_supported(filter, max_taps):
        return None
    weights, divisor, start, terms = [np.ones(1, filter.compute_dtype)], 1.0, 1, []
    # For an odd tap count, rounding to an 8-bit or 16-bit integer gives the exact mean without a
    # division.
    has_odd_tap_counts = all(factor.size % 2 for factor in filter.factors)
    divides = not (
        has_odd_tap_counts and destination_dtype.kind in "iu" and destination_dtype.itemsize <= 2
    )
    # Rounding to an integer hides the errors that differences and the order of factors avoid.
    is_rounded = source_dtype.kind in "biu" and destination_dtype.kind in "iu"
    is_float64 = destination_dtype.char == "d"
    for term in filter.terms:
        factors = []
        for factor in _arrange_factors(term, is_float64):
            values = factor.ravel()[: _MAX_MERGED_TAPS if filter.is_mean else None]
            if filter.is_mean and divides:
                # A power-of-two scale keeps the accumulators exact and finite, which preserves a
                # constant.
                scale = 0.5 ** (factor.size - 1).bit_length()
                values, divisor = np.full_like(values, scale), divisor * scale * factor.size
            is_signed = not (filter.is_smoothing or is_rounded) and bool(values.min() < 0)
            subtrahends = b""
            if is_signed:
                table = find_subtrahends(
                    factor, filter.skips_zero_weights, source_dtype.itemsize == 8
                )
                values = np.add(values, values, out=values.copy(), where=table >= 0)
                subtrahends = table.tobytes()
            elif filter.skips_zero_weights:
                subtrahends = np.where(values == 0, OMITTED, UNPAIRED).tobytes()
            weights.append(values)
            factors.append(FactorLayout(factor.shape, start, subtrahends, is_signed))
            start += weights[-1].size
        terms.append(tuple(factors))
    if filter.combination is Combination.SKIP_NAN:
        divisor = 1 / filter.gain.real
    spec = _ProgramSpec(
        CPU.get_kernel_module(filter.compute_dtype), filter.compute_dtype.itemsize, tuple(terms),
        filter.combination, filter.is_mean, _MIN_BLOCK_PRODUCTS if is_float64 else MAX_TAPS,
    )  # fmt: skip
    needs_differences = _needs_differences(filter, filter.terms[0][0])
    return TiledWeights(spec, np.concatenate(weights), filter.fill.real, divisor, needs_differences)

"""The choice of Winograd transforms for a problem, and their tile sizes.

Along each axis, stride and dilation decompose the filter into polyphase *subfilters*. Each
subfilter is divided into *subkernels* of r taps, and F(m, r) computes a *subtile* of m outputs from
m + r - 1 *points*. An axis with one point is not transformed.
"""

from functools import cache, partial
from itertools import product
from math import prod, sqrt
from typing import NamedTuple

from ..._common.integers import ceil_div, compute_balanced_block_size, round_up
from ..runtime.engine_handle import EngineHandle
from .loops import WIDTH, AxisTiling, Dim, Loops
from .tiling import (
    Tiling,
    choose_split_count,
    compute_panel_width,
    count_cache_line_groups,
    count_patch_pixels,
    count_tiles,
    fit_tile_shape,
)
from .winograd_costs import MAX_TILE_SUBTILES, OperationCounts, estimate_untiled_cycles

# The limit on the relative L2 error of float32 on Gaussian data. The relative L2 error guarantee is
# 3e-6 for any 100 outputs, at any positions in a subtile. float64 has a wider margin, in ulps.
_MAX_RELATIVE_ERROR = 1.7e-6
_ADDITION_ERROR = 3.3e-8  # the measured relative error that one float32 addition contributes
# The ratio of the maximum error to the RMS error in 2-D, and its growth with each additional axis.
# With these values, ``python -m tests.adversary`` finds no error above 0.7 of the guaranteed bound.
_PEAK_ERROR_RATIO, _PEAK_ERROR_GROWTH = 27, 1.5
_MAX_AXIS_TAPS = 40
_MAX_BUFFER_BYTES = 3 << 20  # for each of a thread's buffers
_MAX_RETAINED_WEIGHT_BYTES = 3 << 20  # Larger transformed weights are faster to recompute.
FLAT_ROW_CHANNEL_LIMIT = 32  # With fewer channels, a whole row may be transformed as one run.
_MAX_SCHEME_COUNT = 2  # the number of schemes that are tiled and compared with other algorithms
_TILES_PER_ROUND = 32  # that a weight gradient accumulates before it flushes its result
_TYPICAL_TILE_SHAPE = (1, 1, 2, 24)  # in positions, along axes that are not transformed


class TransformVariant(NamedTuple):
    """F(m, r) along one axis."""

    product_count: int  # along the whole axis, for all phases
    error_growth: float  # relative to direct convolution
    points: int  # m + r - 1
    taps: int  # r
    subkernel_count: int  # the maximum over the phases
    source_copies: float  # the entries of the transformed source, for one subtile and one point
    subtile_count: int
    output_spacing: int  # the distance in positions between adjacent outputs of a subtile

    @property
    def outputs(self) -> int:
        """m, the number of outputs in a subtile."""
        return self.points - self.taps + 1

    @property
    def position_multiple(self) -> int:
        """The smallest number of consecutive positions that whole subtiles cover."""
        return self.outputs * self.output_spacing

    def count_tile_subtiles(self, dim: Dim, axis: AxisTiling) -> int:
        return axis.tile_size // dim.outputs_per_position // self.outputs

    def make_struct_fields(self, dim: Dim, axis: AxisTiling) -> dict[str, int]:
        """The fields of the engine's struct for this axis, which Cython fills by name."""
        return {
            "points": self.points,
            "outputs": self.outputs,
            "taps": self.taps,
            "output_spacing": self.output_spacing,
            "subfilters": 1 if dim.is_input_gradient else min(dim.subfilter_period, dim.taps),
            "subkernels": self.subkernel_count,
            "subtiles": self.count_tile_subtiles(dim, axis),
        }


class TransformScheme(NamedTuple):
    """A choice of transform for every axis."""

    variants: tuple[TransformVariant, ...]
    counts: OperationCounts


def _compute_squared_norm(roots: list[float]) -> float:
    """The sum of the squared coefficients of the monic polynomial with these `roots`."""
    coefficients = [1.0]
    for root in roots:
        pairs = zip([0.0, *coefficients], [*coefficients, 0.0], strict=True)
        coefficients = [shifted - root * unshifted for shifted, unshifted in pairs]
    return sum(coefficient * coefficient for coefficient in coefficients)


@cache
def _compute_error_growth(positive_nodes: tuple[float, ...], points: int, taps: int) -> float:
    """The RMS ratio of the transformed products to the direct products, on Gaussian data.

    The interpolation nodes are 0, plus and minus `positive_nodes`, and infinity for even `points`.
    """
    nodes = [0.0, *positive_nodes, *[-node for node in positive_nodes]]
    outputs = points - taps + 1
    total = _compute_squared_norm(nodes) if points % 2 == 0 else 0.0
    for node in nodes:
        others = [other for other in nodes if other != node]
        variance = prod(sum(node ** (2 * i) for i in range(size)) for size in (taps, outputs))
        denominator = prod(node - other for other in others) ** 2
        total += _compute_squared_norm(others) * variance / denominator
    return sqrt(total / (taps * outputs))


def _list_variants(loops: Loops, dim: Dim) -> list[TransformVariant]:
    """The variant with the fewest products, a few with less error, and the identity transform."""
    period, spacing, position_count = (
        dim.subfilter_period,
        dim.subfilter_dilation,
        dim.position_count,
    )
    # In an input gradient, each subfilter is a separate phase.
    subfilter_lengths = [ceil_div(dim.taps - tap, period) for tap in range(min(period, dim.taps))]
    max_length = subfilter_lengths[0]
    tile_positions = min(position_count, _TYPICAL_TILE_SHAPE[dim.axis_index])
    source_copies = count_patch_pixels([dim.make_tiling(tile_positions)]) / tile_positions
    if dim.is_input_gradient and dim.axis_index != WIDTH:
        source_copies *= len(subfilter_lengths)
    phase_taps = max_length if dim.is_input_gradient else dim.taps
    identity = TransformVariant(
        dim.taps * position_count, 1.0, 1, 1, phase_taps, source_copies, position_count, 1
    )
    if max_length == 1 or dim.axis_index in loops.causal_axis_indices:
        return [identity]
    # The positions form `spacing` interleaved sequences, of which `long_count` have one more.
    short_length, long_count = divmod(position_count, spacing)
    candidates = []
    for points, positive_nodes in loops.module.interpolation_points.items():
        for part_count in {ceil_div(max_length, points - 1), ceil_div(max_length, points // 2 + 1)}:
            taps = max(ceil_div(max_length, part_count), 2)
            outputs = points - taps + 1
            subtile_count = long_count * ceil_div(short_length + 1, outputs)
            subtile_count += (spacing - long_count) * ceil_div(short_length, outputs)
            subkernel_count = sum([ceil_div(length, taps) for length in subfilter_lengths])
            product_count = points * subkernel_count * subtile_count
            if product_count < identity.product_count:
                variant = TransformVariant(
                    product_count, _compute_error_growth(positive_nodes, points, taps), points,
                    taps, ceil_div(max_length, taps) if dim.is_input_gradient else subkernel_count,
                    subkernel_count, subtile_count, spacing,
                )  # fmt: skip
                candidates.append(variant)
    # The size of packed weights is proportional to the points, so one smaller variant is added.
    max_count = 2 + loops.problem.is_packed
    selected: list[TransformVariant] = []
    for variant in sorted(candidates):
        if not selected or variant.error_growth < selected[0].error_growth:
            selected.append(variant)
    return [*selected[:max_count], identity]


def _supports_winograd(loops: Loops) -> bool:
    # The direct recomputation of rejected outputs has no compensated accumulators.
    max_reduction_size = loops.reduction_block_size * loops.module.max_reduction_blocks
    return (
        loops.problem.precision != "strict"
        and 1 < loops.taps <= max_reduction_size // loops.channels
        and all(dim.taps <= _MAX_AXIS_TAPS for dim in loops.dims)
        and all(dim.outputs_per_position <= min(dim.output_size, 16) for dim in loops.dims)
    )


def _estimate_error(
    loops: Loops, reduction_size: int, block_size: int, transformed_rank: int, error_growth: float
) -> float:
    """The relative L2 error on Gaussian data of a float32 reduction in blocks of `block_size`."""
    block_count = reduction_size / block_size
    if loops.is_weight_gradient:
        block_count = min(block_count, _TILES_PER_ROUND)
    addition_count = (min(reduction_size, block_size) + block_count) / 2 + 4 * transformed_rank
    return _ADDITION_ERROR * error_growth * sqrt(addition_count)


def _choose_reduction_block_size(
    loops: Loops, reduction_size: int, transformed_rank: int, error_growth: float
) -> int:
    """The largest block size that keeps the error within `_MAX_RELATIVE_ERROR`, or 0 if none."""
    for block_size in (64, 32):
        error = _estimate_error(loops, reduction_size, block_size, transformed_rank, error_growth)
        if error <= _MAX_RELATIVE_ERROR:
            return block_size
    return 0


def _compute_error_bound(loops: Loops, scheme: TransformScheme) -> float:
    """The bound on an output's error, divided by the square root of the extra point that the
    engine accumulates for its error check."""
    counts, rank = scheme.counts, scheme.counts.transformed_rank
    error_growth = prod([variant.error_growth for variant in scheme.variants])
    block_size = min(counts.reduction_block_size, 64)
    error = _estimate_error(loops, counts.reduction_size, block_size, rank, error_growth)
    error *= 1 if loops.scalar_bytes == 4 else 2**-29  # the ratio of the two machine epsilons
    return _PEAK_ERROR_RATIO * _PEAK_ERROR_GROWTH ** (rank - 2) * error / sqrt(counts.point_count)


def _count_operations(
    loops: Loops, variants: tuple[TransformVariant, ...]
) -> OperationCounts | None:
    """None if `variants` transform no axis, or exceed the error limit or the workspace limit."""
    point_count = subkernel_count = subtile_count = min_subtile_count = 1
    error_growth = product_count = source_copies = 1.0
    rank = 0
    for variant in variants:
        product_count *= variant.product_count
        error_growth *= variant.error_growth
        point_count *= variant.points
        subkernel_count *= variant.subkernel_count
        source_copies *= variant.source_copies
        subtile_count *= variant.subtile_count
        min_subtile_count *= variant.output_spacing  # in one tile
        rank += variant.points > 1
    channels, lanes = loops.channels, loops.lanes
    has_flat_rows = (
        variants[WIDTH].points == loops.groups == 1
        and channels < FLAT_ROW_CHANNEL_LIMIT
        and channels % lanes > 0
    )
    source_scalars = source_copies * (channels if has_flat_rows else round_up(channels, lanes))
    reduction_size = subtile_count if loops.is_weight_gradient else subkernel_count * channels
    # The dot-product micro-kernel distributes the reduction over the lanes.
    lane_reduction_size = ceil_div(reduction_size, lanes if loops.has_few_filters else 1)
    block_size = _choose_reduction_block_size(loops, lane_reduction_size, rank, error_growth)
    # The buffers of the smallest tile, with one vector of channels for each panel.
    row_count = max(min_subtile_count, 64, lanes * subkernel_count)
    point_scalars = max(min_subtile_count * source_scalars, row_count * loops.max_panel_width)
    buffer_bytes = point_count * point_scalars * loops.scalar_bytes
    if not rank or min_subtile_count > block_size or buffer_bytes > _MAX_BUFFER_BYTES:
        return None
    return OperationCounts(
        rank, point_count, subkernel_count, subtile_count, product_count, source_scalars,
        reduction_size, 32 * lanes if loops.has_few_filters else block_size, has_flat_rows,
    )  # fmt: skip


def select_schemes(loops: Loops) -> list[TransformScheme]:
    """The fastest schemes that meet the accuracy guarantees and the workspace limit."""
    if not _supports_winograd(loops):
        return []
    feasible = {
        variants: counts
        for variants in product(*[_list_variants(loops, dim) for dim in loops.dims])
        if (counts := _count_operations(loops, variants))
    }
    ranked = sorted(zip(estimate_untiled_cycles(loops, feasible.values()), feasible, strict=True))
    return [
        TransformScheme(variants, feasible[variants]) for _, variants in ranked[:_MAX_SCHEME_COUNT]
    ]


def _make_axis_tiling(dim: Dim, variant: TransformVariant, multiple_count: int) -> AxisTiling:
    position_count = multiple_count * variant.position_multiple
    tile_size = position_count * dim.outputs_per_position
    if variant.points == 1:
        return AxisTiling(tile_size, *dim.make_tiling(position_count)[1:])
    # The patch also covers the zero taps that pad the last subkernel.
    padded_length = round_up(ceil_div(dim.taps, dim.subfilter_period), variant.taps)
    extra_taps = padded_length - dim.taps // dim.subfilter_period
    patch = dim.make_halo_tiling(position_count + extra_taps * variant.output_spacing)
    return AxisTiling(tile_size, 1, patch.segment_length, patch.load_stride)


def _fit_tile(
    loops: Loops, variants: tuple[TransformVariant, ...], max_subtiles: int
) -> list[AxisTiling]:
    """A tile of at most `max_subtiles` subtiles, or else the smallest tile."""
    pairs = zip(loops.dims, variants, strict=True)
    totals = [ceil_div(dim.position_count, variant.position_multiple) for dim, variant in pairs]
    limit = max(max_subtiles // prod([variant.output_spacing for variant in variants]), 1)
    shape = fit_tile_shape(totals, limit, [1, 1, 2 if limit >= 8 else 1, 1], 1)
    return list(map(_make_axis_tiling, loops.dims, variants, shape))


def _make_engine(
    loops: Loops,
    scheme: TransformScheme,
    choices: dict[str, int],
    axes: list[AxisTiling],
    is_refined: bool,
) -> EngineHandle:
    """If `is_refined`, the engine rejects a call whose error check needs input statistics."""
    arguments = (scheme.variants, loops.dims, axes)
    others = {
        "variants": list(map(TransformVariant.make_struct_fields, *arguments)),
        "points": scheme.counts.point_count,
        "subkernels": scheme.counts.subkernel_count,
        "subtiles": prod(map(TransformVariant.count_tile_subtiles, *arguments)),
        "error_bound": _compute_error_bound(loops, scheme),
        "has_few_filters": loops.has_few_filters,
        "is_causal": bool(loops.causal_axis_indices),
        "rejects_input_statistics": is_refined,
    }
    engine: EngineHandle = loops.module.make_winograd_handle(
        choices | others, loops.is_weight_gradient
    )
    return engine


def plan_winograd(loops: Loops, scheme: TransformScheme) -> Tiling:
    (variants, counts), panel_width = scheme, loops.max_panel_width
    subtile_bytes = counts.point_count * loops.scalar_bytes  # for one channel
    width = min(panel_width, round_up(loops.filters, loops.lanes))
    groups, channels, filters = 1, loops.channels, loops.filters
    if filters <= panel_width:
        groups = compute_balanced_block_size(loops.groups, count_cache_line_groups(loops, 4))
    max_subtiles = MAX_TILE_SUBTILES
    if loops.is_weight_gradient:
        max_subtiles = counts.reduction_block_size
        max_pairs = _MAX_BUFFER_BYTES // (subtile_bytes * counts.subkernel_count)
        filters = compute_balanced_block_size(filters, min(128, max_pairs // 64), panel_width)
        max_channels = min(128, max_pairs // max(filters, width))
        channels = compute_balanced_block_size(channels, max_channels, loops.lanes)
        has_whole_groups = (channels, filters) == (loops.channels, loops.filters)
        groups = max(min(groups, max_pairs // (channels * width)), 1) if has_whole_groups else 1
    tasks_per_tile = ceil_div(loops.groups, groups) * ceil_div(loops.channels, channels)
    tasks_per_tile *= ceil_div(loops.filters, filters if loops.is_weight_gradient else panel_width)
    point_scalars = max(int(counts.source_scalars * channels / loops.channels), groups * width)
    # Large tiles amortize the reads of the weights best, provided that they yield enough tasks.
    max_subtiles = min(
        max_subtiles,
        max(counts.subtile_count * tasks_per_tile // 8, 32),
        _MAX_BUFFER_BYTES // (subtile_bytes * point_scalars),
    )
    axes = _fit_tile(loops, variants, max_subtiles)
    tile_count = count_tiles(loops.dims, axes)
    if tile_count * tasks_per_tile in (3, 5):  # These counts leave one of two threads idle.
        max_subtiles = min(counts.subtile_count // (tile_count + 1) + 1, max_subtiles)
        axes = _fit_tile(loops, variants, max_subtiles)
        tile_count = count_tiles(loops.dims, axes)
    weight_bytes = loops.groups * loops.phase_count * counts.subkernel_count * channels
    weight_bytes *= round_up(loops.filters, width) * subtile_bytes
    retains_weights = tile_count > 2 and weight_bytes <= _MAX_RETAINED_WEIGHT_BYTES
    choices = {
        "width": compute_panel_width(loops, filters),
        "reduction_block_size": 64 if loops.is_weight_gradient else counts.reduction_block_size,
        "caches_weights": loops.has_few_filters or loops.problem.is_packed or retains_weights,
        "has_flat_rows": counts.has_flat_rows and channels == loops.channels,
    }
    sizes = [(variant.points, variant.taps, variant.subkernel_count) for variant in variants]
    make_engine = partial(_make_engine, loops, scheme, choices)
    tiling = Tiling(
        loops,
        "winograd",
        make_engine(axes, is_refined=False),
        weight_layout=(sizes, choices),
        block=(groups, channels, filters),
        dims=loops.dims,
        axes=axes,
        patch_channels_last=True,
        prefetch_threshold_mib=12,
        points=[variant.points for variant in variants],
        position_multiples=[variant.position_multiple for variant in variants],
        make_finer_engine=partial(make_engine, is_refined=True),
    )
    if not loops.is_weight_gradient:
        return tiling._replace(speedup=2)
    # Flat rows cannot be divided into channel blocks, so they need more splits for parallelism.
    max_amortized_count = counts.subtile_count // (128 if counts.has_flat_rows else 256)
    split_count = choose_split_count(loops, tasks_per_tile, tile_count, max_amortized_count)
    return tiling._replace(split_count=split_count, tiles_per_round=_TILES_PER_ROUND)

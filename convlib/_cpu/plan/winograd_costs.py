"""The cost model of the Winograd engine, in cycles. The conventions are those of costs.py."""

from collections.abc import Iterable
from typing import NamedTuple

from ..._common.integers import ceil_div
from .costs import (
    estimate_latency_cycles,
    estimate_load_cycles,
    estimate_weight_cycles,
    select_product_cycles,
)
from .loops import Loops
from .tiling import Tiling, count_blocks, count_tiles

MAX_TILE_SUBTILES = 72
_PRODUCTS_PER_DRAM_VECTOR = 17  # the multiply-adds that take as long as one vector load from DRAM


class OperationCounts(NamedTuple):
    """The sizes that follow from a choice of Winograd transforms, for one group."""

    transformed_rank: int  # the number of axes that are transformed
    point_count: int
    subkernel_count: int  # the maximum over the phases
    subtile_count: int
    product_count: float  # for one channel and one filter
    source_scalars: float  # in the transformed source, for one subtile and one point
    reduction_size: int
    reduction_block_size: int
    has_flat_rows: bool  # whether a row's pixels and channels are transformed as one run


def estimate_untiled_cycles(loops: Loops, candidates: Iterable[OperationCounts]) -> list[float]:
    """For each of `candidates`, the part of its cost that does not depend on the tile size."""
    c, lanes, channels, filters = loops.coefficients, loops.lanes, loops.channels, loops.filters
    channel_vectors, filter_vectors = ceil_div(channels, lanes), ceil_div(filters, lanes)
    tap_vectors = channels * filter_vectors  # the weight vectors of one tap or point
    # The fraction of L2 that one point of the transformed weights occupies.
    point_cache_pressure = min(channels, 128) * lanes * min(filter_vectors, 8) / 2**19
    input_cycles, output_cycles = c.winograd_input, c.winograd_output
    if loops.is_weight_gradient:  # Each operand is transformed again for each block of the other.
        input_cycles *= ceil_div(filters, 128)
        output_cycles *= ceil_div(channels, 128)
    if loops.has_few_filters:
        product_cycles = c.winograd_dot * filters * channel_vectors
        flush_cycles = c.winograd_dot_flush * filters * channels
    else:
        variant_cycles = (c.winograd_wide, c.winograd_paired, c.winograd_single)
        product_cycles = select_product_cycles(loops, *variant_cycles) * tap_vectors
        flush_cycles = c.winograd_flush * tap_vectors

    # The loads and stores of one position.
    src_pixels = dst_pixels = 1
    for dim in loops.dims:
        src_pixels *= min(dim.inputs_per_position, dim.taps)
        dst_pixels *= min(dim.outputs_per_position, dim.output_size)
    transposed_scalars = src_pixels * channels * (not loops.src_channels_last)
    transposed_scalars += dst_pixels * filters * (not loops.dst_channels_last)
    position_cycles = c.winograd_transpose * transposed_scalars / lanes
    position_cycles += c.winograd_store * dst_pixels * filter_vectors
    fixed_cycles = c.winograd_call
    if not loops.problem.is_packed:
        fixed_cycles += estimate_weight_cycles(loops, loops.groups * tap_vectors * loops.taps)

    estimates = []
    for counts in candidates:
        rank, point_count, subkernel_count, subtile_count, product_count = counts[:5]
        flush_period = min(counts.reduction_block_size, counts.reduction_size)
        cycles = product_count * (product_cycles + flush_cycles / flush_period)
        transform_cycles = input_cycles * counts.source_scalars / lanes
        transform_cycles += output_cycles * loops.phase_count * filter_vectors
        cycles += point_count * subtile_count * rank * transform_cycles
        weight_vectors = loops.phase_count * point_count * subkernel_count * tap_vectors
        if loops.problem.is_packed:
            # Each tile reads the transformed weights. With few subtiles, that read is the limit.
            vector_cycles = c.winograd_read * ceil_div(subtile_count, MAX_TILE_SUBTILES)
            stall_count = max(_PRODUCTS_PER_DRAM_VECTOR - subtile_count, 0)
            vector_cycles += c.winograd_read_stall * stall_count
            vector_cycles *= loops.estimate_l2_miss_ratio(weight_vectors * lanes)
            llc_miss_ratio = loops.estimate_llc_miss_ratio(weight_vectors * lanes)
            vector_cycles += c.winograd_weights_llc_miss * llc_miss_ratio
        else:
            repeat_count = min(max(subtile_count / MAX_TILE_SUBTILES, 1), 3)
            vector_cycles = c.winograd_filter * rank
            vector_cycles *= 1 if loops.is_weight_gradient else repeat_count
            cache_pressure = min(point_count * subkernel_count * point_cache_pressure, 2)
            vector_cycles += c.winograd_cache_pressure * cache_pressure
        cycles += weight_vectors * vector_cycles
        # A register tile has at least four rows, one for each subtile.
        cycles += c.winograd_idle * product_count * tap_vectors * (max(4 / subtile_count, 1) - 1)
        if counts.has_flat_rows and channels <= 4:
            pixel_cycles = c.winograd_flat_load * channels
        else:
            pixel_cycles = c.winograd_load * channel_vectors
        cycles += loops.position_count * (src_pixels * pixel_cycles + position_cycles)
        estimates.append(loops.groups * cycles + fixed_cycles)
    return estimates


def estimate_winograd_cycles(counts: OperationCounts, tiling: Tiling) -> float:
    loops, c, block_channels = tiling.loops, tiling.loops.coefficients, tiling.block[1]
    tile_count = count_tiles(loops.dims, tiling.axes)
    panel_count = loops.groups * ceil_div(loops.filters, loops.max_panel_width)
    panel_count *= ceil_div(loops.channels, block_channels)
    call_cycles = panel_count * loops.phase_count * counts.point_count * c.winograd_point
    load_cycles = count_blocks(loops, *tiling.block) * estimate_load_cycles(tiling)
    cycles = tile_count * (load_cycles + call_cycles)
    tap_vectors = loops.groups * loops.channels * ceil_div(loops.filters, loops.lanes)
    tile_points = counts.point_count * counts.subtile_count / tile_count
    tile_scalars = tile_points * counts.source_scalars * block_channels / loops.channels
    miss_ratio = loops.estimate_l2_miss_ratio(tile_scalars)
    cycles += c.winograd_source_l2_miss * tap_vectors * counts.product_count * miss_ratio
    weight_vectors = loops.phase_count * counts.point_count * counts.subkernel_count * tap_vectors
    if loops.is_weight_gradient:
        cycles += c.winograd_split * (tiling.split_count - 1) * weight_vectors
    else:
        # Many channels force small tiles, and each tile transforms or reads all the weights again.
        extra_tile_count = max(tile_count - ceil_div(counts.subtile_count, MAX_TILE_SUBTILES), 0)
        miss_ratio = loops.estimate_l2_miss_ratio(weight_vectors * loops.lanes / 3)
        cycles += c.winograd_reload * (extra_tile_count * weight_vectors) * miss_ratio
    (untiled_cycles,) = estimate_untiled_cycles(loops, [counts])
    return float(untiled_cycles + cycles + estimate_latency_cycles(tiling))

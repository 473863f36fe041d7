"""The cost model of the direct algorithms, in cycles.

Every estimate, here and in the other cost functions, is linear in the coefficients of
cost_coefficients.py, which the fitting relies on. Estimates omit the costs that all candidates have
in common: the call overhead, and one pass over each operand.
"""

from math import prod

from ..._common.integers import ceil_div, round_up
from .direct_tiling import (
    choose_slide_axis,
    estimate_dense_work_fraction,
    prefers_aligned_copy,
    uses_channel_pairs,
)
from .loops import BATCH, WIDTH, Dim, Loops
from .tiling import Tiling, count_blocks, count_patch_pixels, count_tile_positions, count_tiles


def estimate_min_cycles(loops: Loops) -> float:
    """A lower bound for direct convolution: two vector multiply-adds per cycle, and two products
    per lane in bfloat16."""
    products_per_cycle = loops.lanes * (4 if loops.problem.operand_dtype == "bfloat16" else 2)
    return loops.product_count / products_per_cycle


def estimate_min_dense_cycles(loops: Loops) -> float:
    """A lower bound on `estimate_dense_cycles`, allowing for channel pairs and skipped padding."""
    lane_overhead = round_up(loops.filters, loops.lanes // 2) / loops.filters
    work_fraction = estimate_dense_work_fraction(loops)
    return 0.5 * loops.product_count / loops.lanes * lane_overhead * work_fraction


def estimate_min_stencil_cycles(loops: Loops) -> float:
    """A lower bound on `estimate_stencil_cycles`."""
    c = loops.coefficients
    product_cycles = c.stencil_product + c.stencil_cache_pressure * min(loops.channels / 64, 1)
    return float(loops.product_count / loops.lanes * product_cycles)


def _estimate_copy_cycles(
    loops: Loops,
    shape: list[int],
    element_stride: int,
    channels: int,
    array_channels_last: bool,
    buffer_channels_last: bool,
) -> float:
    """The cost of copying `channels` channels of a region between an array and a tile buffer.

    The region has `shape` pixels, which are `element_stride` apart along the array's last axis.
    """
    c, lanes, batch = loops.coefficients, loops.lanes, loops.dims[BATCH].input_size
    pixel_count, row_length = prod(shape), shape[WIDTH]
    if loops.problem.batch_last:
        element_count = pixel_count * channels
        if buffer_channels_last and shape[BATCH] < 3 and batch > 1:
            return float(c.copy_single_image * element_count)
        if batch > 4 or buffer_channels_last:  # The copy treats the images as channels.
            row_length, channels = channels if buffer_channels_last else row_length, shape[BATCH]
            array_channels_last, buffer_channels_last = True, False
            pixel_count = element_count // channels
        else:
            element_stride *= batch
    if channels > 1 and array_channels_last != buffer_channels_last:
        is_small = min(channels, lanes) * min(row_length, lanes) < 3 * lanes
        if is_small or (element_stride > 2 and buffer_channels_last):
            return float(c.copy_element * pixel_count * channels)
        row_count = pixel_count / row_length
        transpose_count = row_count * ceil_div(row_length, lanes) * ceil_div(channels, lanes)
        is_half = loops.problem.dtype.itemsize == 2
        return float((c.copy_transpose + c.copy_half_transpose * is_half) * transpose_count)
    if channels > 1 and array_channels_last:
        row_length, element_stride = channels, 1
    if element_stride > 4 or row_length == 1:
        return float(c.copy_element * pixel_count * channels)
    row_vectors = ceil_div(row_length, lanes) * element_stride
    return float(pixel_count * channels / row_length * (c.copy_row + c.copy_vector * row_vectors))


def estimate_load_cycles(tiling: Tiling) -> float:
    """The cost of loading the patch of one tile and one block."""
    loops, axes = tiling.loops, tiling.axes
    shape, channels = [axis.segment_length for axis in axes], tiling.block[0] * tiling.block[1]
    layouts = (loops.src_channels_last, tiling.patch_channels_last)
    cycles = _estimate_copy_cycles(loops, shape, axes[WIDTH].load_stride, channels, *layouts)
    segment_count = prod([axis.segment_count for axis in axes])
    return float(segment_count * (cycles + loops.coefficients.copy_region))


def _estimate_store_cycles(tiling: Tiling, filters: int, buffer_channels_last: bool) -> float:
    """The cost of storing `filters` channels of one tile. A weight gradient loads them instead."""
    loops, shape = tiling.loops, [axis.tile_size for axis in tiling.axes]
    layouts = (loops.dst_channels_last, buffer_channels_last)
    return _estimate_copy_cycles(loops, shape, 1, filters, *layouts)


def _count_contiguous_runs(
    array_shape: list[int], region_shape: list[int], channels_last: bool
) -> int:
    """Both shapes are in the order (batch, depth, height, width, channels)."""
    order = (4, 3, 2, 1, 0) if channels_last else (3, 2, 1, 4, 0)  # innermost first
    first_partial = next((i for i, a in enumerate(order) if region_shape[a] < array_shape[a]), 4)
    return prod([min(region_shape[a], array_shape[a]) for a in order[first_partial + 1 :]])


def estimate_latency_cycles(tiling: Tiling) -> float:
    """The cost of the cache miss at the start of each contiguous run that a task accesses."""
    loops, (groups, channels, filters) = tiling.loops, tiling.block
    geometry, miss_ratio = loops.problem.geometry, loops.estimate_l2_miss_ratio
    max_scalars = max(prod(geometry.input_shape), prod(geometry.output_shape)) * loops.parts
    if loops.problem.batch_last or not miss_ratio(max_scalars / 8):
        return 0.0
    pairs = sorted(zip(tiling.dims, tiling.axes, strict=True))  # in the arrays' order
    src_shape = [dim.input_size for dim, _ in pairs] + [loops.groups * loops.channels]
    dst_shape = [dim.output_size for dim, _ in pairs] + [loops.groups * loops.filters]
    patch_shape = [axis.segment_length * axis.load_stride for _, axis in pairs]
    patch_shape.append(groups * channels)
    tile_shape = [axis.tile_size for _, axis in pairs] + [groups * filters]
    src_runs = _count_contiguous_runs(src_shape, patch_shape, loops.src_channels_last)
    dst_runs = _count_contiguous_runs(dst_shape, tile_shape, loops.dst_channels_last)
    miss_count = src_runs * miss_ratio(prod(src_shape) / 8)
    miss_count += dst_runs * miss_ratio(prod(dst_shape) / 8)
    task_count = count_tiles(tiling.dims, tiling.axes) * count_blocks(loops, *tiling.block)
    return float(loops.coefficients.copy_run_miss * miss_count * task_count)


def estimate_weight_cycles(loops: Loops, vector_count: float) -> float:
    """The cost of packing `vector_count` vectors of weights, or of storing their gradient.

    Weights that were packed beforehand are only read.
    """
    c, scalar_count = loops.coefficients, vector_count * loops.lanes
    if loops.problem.is_packed:
        miss_ratio = loops.estimate_l2_miss_ratio(scalar_count)
        return float(c.weights_packed_l2_miss * vector_count * miss_ratio)
    is_contiguous = loops.is_input_gradient and (loops.taps == 1 or loops.dst_channels_last)
    vector_cycles = c.weights_copy if is_contiguous else c.weights_transpose
    vector_cycles += c.weights_llc_miss * loops.estimate_llc_miss_ratio(scalar_count)
    group_panels = ceil_div(loops.filters, loops.max_panel_width)
    phase_cycles = c.weights_phase * loops.phase_count * loops.groups * group_panels
    channel_vectors = ceil_div(loops.channels, loops.lanes)
    return float(vector_cycles * vector_count + phase_cycles * channel_vectors)


def select_product_cycles(loops: Loops, wide: float, paired: float, single: float) -> float:
    """The cost of a vector multiply-add, for the variant of the GEMM micro-kernel that runs."""
    if loops.filters > loops.lanes:
        return wide
    return paired if uses_channel_pairs(loops) else single


def _has_padding(dim: Dim) -> bool:
    if dim.is_input_gradient:
        return dim.halo > 0
    reach = (dim.output_size - 1) * dim.stride + (dim.taps - 1) * dim.dilation + 1
    return dim.pad_before > 0 or reach - dim.pad_before > dim.input_size


def _is_read_in_place(tiling: Tiling, skips_padding: bool) -> bool:
    """Whether the dense engine reads the source array directly, without copying a patch."""
    loops = tiling.loops
    if tiling.patch_channels_last != loops.src_channels_last or loops.problem.batch_last:
        return False
    return all(
        axis.segment_count == 1 and (skips_padding or not _has_padding(dim))
        for dim, axis in zip(loops.dims, tiling.axes, strict=True)
    )


def estimate_dense_cycles(tiling: Tiling) -> float:
    loops, c, lanes = tiling.loops, tiling.loops.coefficients, tiling.loops.lanes
    groups, channels, filters = tiling.block
    tile_count = count_tiles(loops.dims, tiling.axes)
    block_count = count_blocks(loops, *tiling.block)
    work_fraction = estimate_dense_work_fraction(loops)
    skips_padding = work_fraction < 1
    filter_vectors = loops.groups * ceil_div(loops.filters, lanes)
    weight_vectors = filter_vectors * loops.reduction_size

    # Multiply-adds, including those in the unused rows of a register tile.
    row_count = channels * loops.taps
    if not loops.is_weight_gradient:
        row_count = prod(count_tile_positions(loops.dims, tiling.axes))
    padded_row_count = round_up(row_count, 4 if loops.filters > lanes else 8)
    row_overhead = padded_row_count / row_count if row_count < 24 else 1
    paired = c.dense_half_paired if 2 * loops.filters <= lanes else c.dense_paired
    product_cycles = select_product_cycles(loops, c.dense_wide, paired, c.dense_single)
    product_cycles = product_cycles * work_fraction * row_overhead
    patch_scalars = count_patch_pixels(tiling.axes) * groups * channels
    is_strided = not tiling.patch_channels_last and loops.dims[WIDTH].taps == 1
    broadcast_cycles = c.dense_patch_l2_miss * loops.estimate_l2_miss_ratio(patch_scalars)
    broadcast_cycles += c.dense_strided_broadcast * is_strided
    product_cycles += broadcast_cycles / min(ceil_div(filters, lanes), 4)
    cycles = weight_vectors * loops.position_count * product_cycles

    # Reads of the source.
    if not _is_read_in_place(tiling, skips_padding):
        cycles += block_count * tile_count * estimate_load_cycles(tiling)
    elif tiling.patch_channels_last == loops.is_weight_gradient:
        # Consecutive elements of the reduction are in different cache lines.
        src_scalars = loops.groups * loops.channels * prod([dim.input_size for dim in loops.dims])
        read_count = min(block_count * tile_count * patch_scalars, src_scalars)
        cycles += c.dense_strided_l2_miss * read_count * loops.estimate_l2_miss_ratio(src_scalars)

    # Accesses to the weights and the destination.
    panel_width = min(filters, loops.max_panel_width)
    panel_count = tile_count * loops.groups * ceil_div(loops.filters, panel_width)
    if loops.is_weight_gradient:
        panel_count *= ceil_div(loops.channels, channels)
        merge_cycles = c.dense_merge * tiling.split_count
        cycles += weight_vectors * (c.dense_store * tile_count + merge_cycles)
    else:
        block_scalars = weight_vectors * lanes / block_count
        miss_cycles = c.dense_weights_l2_miss * loops.estimate_l2_miss_ratio(block_scalars)
        miss_cycles += c.dense_weights_llc_miss * loops.estimate_llc_miss_ratio(block_scalars)
        output_vectors = loops.position_count * loops.phase_count * filter_vectors
        cycles += weight_vectors * tile_count * miss_cycles + c.dense_store * output_vectors
        # In a channels-last destination, each small group writes only a part of a cache line.
        is_partial = loops.dst_channels_last and loops.groups > 1 and filters < lanes
        cycles += c.dense_partial_store * output_vectors * is_partial
        cycles += c.dense_k_offset * loops.channels * loops.taps
    if loops.is_weight_gradient or not loops.dst_channels_last or skips_padding:
        cycles += panel_count * _estimate_store_cycles(tiling, panel_width, True)
    pass_count = loops.taps if skips_padding else loops.phase_count
    cycles += panel_count * (c.dense_panel + c.dense_phase * pass_count)
    cycles += estimate_weight_cycles(loops, weight_vectors)
    return float(cycles + estimate_latency_cycles(tiling))


def estimate_paired_dense_cycles(tiling: Tiling) -> float:
    """`estimate_dense_cycles` for a problem in `bf16x2` words."""
    loops, c = tiling.loops, tiling.loops.coefficients
    position_scalars = loops.groups * (loops.channels + loops.filters * loops.phase_count)
    scalar_count = loops.position_count * position_scalars
    extra_cycles = c.pairs_product * loops.product_count + c.pairs_vector * scalar_count
    return float(estimate_dense_cycles(tiling) + extra_cycles / loops.lanes)


def _make_tile_dims(tiling: Tiling) -> list[Dim]:
    """The dims of one tile, for `choose_slide_axis`. Taps in separate segments form no column."""
    shape = count_tile_positions(tiling.dims, tiling.axes)
    return [
        dim._replace(position_count=size, taps=1 if axis.segment_count == dim.taps else dim.taps)
        for dim, axis, size in zip(tiling.dims, tiling.axes, shape, strict=True)
    ]


def estimate_stencil_cycles(tiling: Tiling) -> float:
    loops, c, dims = tiling.loops, tiling.loops.coefficients, _make_tile_dims(tiling)
    groups, channels, filters = tiling.block
    tile_count = count_tiles(tiling.dims, tiling.axes)
    block_count = count_blocks(loops, *tiling.block)
    plane_count, reduction_size = loops.groups * loops.filters, loops.reduction_size
    last = dims[WIDTH]

    # Multiply-adds. A patch with many channels or a large dilation does not fit in L1.
    slide_cycles, slide_axis = choose_slide_axis(dims, loops.lanes)
    cache_pressure = min(loops.channels * dims[slide_axis].dilation / 64, 1)
    patch_scalars = count_patch_pixels(tiling.axes) * groups * channels
    product_cycles = c.stencil_product + c.stencil_cache_pressure * cache_pressure
    product_cycles += c.stencil_stall * (slide_cycles - 0.5)
    product_cycles += c.stencil_l2_miss * loops.estimate_l2_miss_ratio(patch_scalars)
    row_vectors = ceil_div(last.position_count, loops.lanes)
    vector_count = loops.position_count * row_vectors / last.position_count
    slide_vectors = row_vectors if slide_axis == WIDTH else dims[slide_axis].position_count
    strip_count = vector_count / min(slide_vectors, 16)
    weight_cycles = vector_count * product_cycles + c.stencil_strip * strip_count
    cycles = plane_count * reduction_size * weight_cycles

    # Overheads of each plane, task and weight.
    plane_cycles = c.stencil_store * vector_count + c.stencil_plane * tile_count
    cycles += plane_count * loops.phase_count * plane_cycles
    task_cycles = estimate_load_cycles(tiling) + c.stencil_tile * loops.phase_count
    cycles += block_count * tile_count * task_cycles
    if loops.is_weight_gradient:
        reduce_cycles = c.stencil_reduce * reduction_size + c.stencil_channel * loops.channels
        cycles += plane_count * tile_count * reduce_cycles
    else:
        cycles += c.stencil_column * reduction_size

    # Layout conversions.
    is_transposed = last.axis_index != WIDTH
    copies_y = loops.is_weight_gradient and loops.channels > 1  # Each channel reads y again.
    if copies_y or loops.dst_channels_last or last.outputs_per_position > 1:
        cycles += block_count * tile_count * _estimate_store_cycles(tiling, groups * filters, False)
    src_pixels = prod([dim.input_size for dim in dims])
    dst_pixels = prod([dim.output_size for dim in dims])
    if is_transposed or last.outputs_per_position > 1:
        moved_scalars = dst_pixels * loops.filters + is_transposed * src_pixels * loops.channels
        is_scalar = is_transposed or last.outputs_per_position > 4
        move_cycles = c.stencil_scatter if is_scalar else c.stencil_shuffle
        cycles += move_cycles * loops.groups * moved_scalars
    if last.stride > last.outputs_per_position:  # The loader deinterleaves the stride's phases.
        cycles += c.stencil_phase * loops.groups * loops.channels * src_pixels
    # Each block accesses only some channels of each pixel of a channels-last array.
    strided_scalars = loops.src_channels_last * src_pixels * loops.channels
    strided_scalars += loops.dst_channels_last * dst_pixels * loops.filters
    cycles += c.stencil_channels_last * loops.groups * strided_scalars * (block_count > 1)
    cycles += c.stencil_pack * plane_count * reduction_size * (not loops.problem.is_packed)
    return float(cycles + estimate_latency_cycles(tiling))


def estimate_channel_stencil_cycles(tiling: Tiling) -> float:
    loops, c, dims = tiling.loops, tiling.loops.coefficients, _make_tile_dims(tiling)
    tile_count = count_tiles(loops.dims, tiling.axes)
    slide_cycles, slide_axis = choose_slide_axis(dims, 1)
    product_cycles = c.channel_product + c.channel_stall * (slide_cycles - 0.5)
    # Each load needs a pointer, and with groups also a shuffle. A column's taps amortize both.
    column_taps = dims[slide_axis].count_column_taps(1)
    if loops.channels > 1:
        product_cycles += c.channel_shuffle / min(column_taps, 3)
    else:
        product_cycles += c.channel_pointer / column_taps
    product_cycles += c.channel_cache_pressure * min(loops.reduction_size / 256, 1)
    vector_cycles = product_cycles * loops.reduction_size + c.channel_store * loops.phase_count
    task_cycles = c.channel_patch_pixel * count_patch_pixels(tiling.axes)
    task_cycles += c.stencil_tile * loops.phase_count
    if not loops.src_channels_last or prefers_aligned_copy(loops):
        task_cycles += estimate_load_cycles(tiling)
    if not loops.dst_channels_last:
        task_cycles += _estimate_store_cycles(tiling, tiling.block[0] * loops.filters, True)
    pixel_vectors = ceil_div(loops.groups, tiling.groups_per_vector)
    weight_cycles = c.channel_pack + c.channel_tile_weights * tile_count
    cycles = loops.position_count * pixel_vectors * vector_cycles
    cycles += count_blocks(loops, *tiling.block) * tile_count * task_cycles
    cycles += pixel_vectors * loops.reduction_size * weight_cycles
    return float(cycles + estimate_latency_cycles(tiling))


def estimate_fft_cycles(loops: Loops, unscaled_cycles: float) -> float:
    """Converts `unscaled_cycles`, from the FFT's own cost model, to the scale of this one."""
    return float(loops.coefficients.fft * unscaled_cycles)

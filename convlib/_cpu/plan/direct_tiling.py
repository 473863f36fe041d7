"""Tile and block sizes of the direct algorithms, chosen so that a task's data stays in cache."""

from math import prod

from ..._common.integers import ceil_div, compute_balanced_block_size, round_up
from .loops import BATCH, DEPTH, HEIGHT, WIDTH, AxisTiling, Dim, Loops
from .tiling import (
    MIN_TASK_VECTORS,
    BlockShape,
    Tiling,
    choose_split_count,
    compute_panel_width,
    count_blocks,
    count_cache_line_groups,
    count_patch_pixels,
    count_tile_positions,
    count_tiles,
    fit_tile_shape,
    get_min_tile_images,
    make_axis_tilings,
)

_PREFERRED_TASK_COUNT = 16
_MIN_DENSE_POSITIONS = 48  # in one tile
_MIN_SPLIT_POSITIONS = 400  # the positions that amortize merging one more split-K partial result


def _fit_tile(
    loops: Loops,
    dims: list[Dim],
    min_shape: list[int],
    max_positions: int,
    max_patch_pixels: int,
    max_outputs: int,
    width_multiple: int = 1,
) -> list[AxisTiling]:
    """The largest tile within the three limits, which apply to one channel.

    The patch may exceed `max_patch_pixels` up to twice the patch of a single position.
    """
    totals = [dim.position_count for dim in dims]
    min_patch_pixels = prod([dim.taps if dim.halo > 8 * dim.taps else dim.halo + 1 for dim in dims])
    max_patch_pixels = max(max_patch_pixels, 2 * min_patch_pixels)
    position_outputs = prod([min(dim.outputs_per_position, dim.output_size) for dim in dims])
    limit = max(min(max_positions, max_outputs // position_outputs), 1)
    while True:
        max_images = min(get_min_tile_images(loops), limit // width_multiple)
        image_count = compute_balanced_block_size(totals[BATCH], max_images)
        shape = [1] * 4
        if limit > 1:
            shape = fit_tile_shape(totals, limit // image_count, min_shape, width_multiple)
        shape[BATCH] = compute_balanced_block_size(totals[BATCH], shape[BATCH] * image_count)
        axes = make_axis_tilings(dims, shape, max_outputs, is_contiguous=width_multiple > 1)
        excess_ratio = count_patch_pixels(axes) / max_patch_pixels
        if excess_ratio <= 1 or limit == 1 or max(limit, excess_ratio) <= width_multiple:
            return axes
        reduced_limit = int(min(limit, prod(shape)) / max(excess_ratio, 1.25))
        limit = max(reduced_limit, min(width_multiple, limit - 1))


def _compute_max_positions(loops: Loops, tasks_per_tile: int, min_positions: int) -> int:
    """The size of the largest tile, in positions, that still yields enough parallel tasks."""
    amortized_task_count = loops.product_count // (loops.lanes * MIN_TASK_VECTORS)
    task_count = min(_PREFERRED_TASK_COUNT, amortized_task_count)
    if task_count <= 1:
        return loops.position_count * loops.lanes
    return max(loops.position_count * tasks_per_tile // task_count, min_positions)


def _count_splits(loops: Loops, block: BlockShape, dims: list[Dim], axes: list[AxisTiling]) -> int:
    if not loops.is_weight_gradient:
        return 1
    block_count, tile_count = count_blocks(loops, *block), count_tiles(dims, axes)
    max_amortized_count = loops.position_count // _MIN_SPLIT_POSITIONS
    return choose_split_count(loops, block_count, tile_count, max_amortized_count)


def estimate_dense_work_fraction(loops: Loops) -> float:
    """The dense engine's work, as a fraction of that for all products.

    It is below 1 if the engine skips the products with zero padding, which costs one pass over the
    accumulators for each tap.
    """
    reduction_block_count = loops.taps * ceil_div(loops.channels, loops.reduction_block_size)
    if (
        loops.is_weight_gradient
        or loops.channels < 32
        or reduction_block_count > loops.module.max_reduction_blocks
        or any(dim.mode for dim in loops.dims)
    ):
        return 1.0
    unpadded_fraction = prod([dim.estimate_unpadded_fraction() for dim in loops.dims])
    return min(unpadded_fraction * (1.02 + 10 / loops.channels), 1.0)


def uses_channel_pairs(loops: Loops) -> bool:
    """Whether the dense engine broadcasts channel pairs, which needs a channels-last patch."""
    amortizes_transpose = loops.channels >= loops.lanes // 2 and loops.taps >= 8
    return loops.supports_channel_pairs and (loops.src_channels_last or amortizes_transpose)


def plan_dense(loops: Loops) -> Tiling:
    dims, capacity, panel_width = loops.dims, loops.l2_buffer_scalars, loops.max_panel_width
    groups = compute_balanced_block_size(loops.groups, count_cache_line_groups(loops, 4))
    min_shape = [1, *[min(2 * dim.halo + 1, 8) for dim in dims[DEPTH:WIDTH]], 16]
    if loops.is_weight_gradient:
        return _plan_dense_weight_gradient(loops, groups, min_shape)
    tasks_per_tile = ceil_div(loops.groups, groups) * ceil_div(loops.filters, panel_width)
    max_positions = min(512, _compute_max_positions(loops, tasks_per_tile, _MIN_DENSE_POSITIONS))
    tile_count = max(round(loops.position_count / max_positions), 1)
    if (task_count := tile_count * tasks_per_tile) > 1:
        # An even number of equal tasks divides evenly between two threads.
        max_positions = ceil_div(loops.position_count, tile_count + task_count % 2)
    work_fraction = estimate_dense_work_fraction(loops)
    skips_padding = work_fraction < 1
    # Skipped padding occupies no cache, so the patch may be larger.
    max_patch_pixels = int(capacity / max(work_fraction, 0.35) ** 2) // (groups * loops.channels)
    max_patch_pixels = max(max_patch_pixels, min(8 * max_patch_pixels, 64))
    # With a large stride, a position has many outputs. A tile still needs enough positions to
    # amortize reading all the weights.
    width = min(panel_width, round_up(loops.filters, loops.lanes))
    min_outputs = min(_MIN_DENSE_POSITIONS * loops.phase_count, 8 * capacity // width)
    max_outputs = max(capacity // panel_width, min_outputs)
    axes = _fit_tile(loops, dims, min_shape, max_positions, max_patch_pixels, max_outputs)
    if prod(count_tile_positions(dims, axes)) < 24:
        # With a long reduction, amortizing the weights matters more than keeping the patch in L2.
        max_patch_pixels = max(max_patch_pixels, 16 * capacity // (groups * loops.channels))
        max_positions = min(max_positions, _MIN_DENSE_POSITIONS, 3 * width // 2)
        axes = _fit_tile(loops, dims, min_shape, max_positions, max_patch_pixels, max_outputs)
    block = (groups, loops.channels, loops.filters)
    channels_last = skips_padding or loops.src_channels_last or uses_channel_pairs(loops)
    return _make_dense_tiling(loops, block, axes, channels_last, skips_padding)


def _plan_dense_weight_gradient(loops: Loops, groups: int, min_shape: list[int]) -> Tiling:
    capacity, panel_width = loops.l2_buffer_scalars, loops.max_panel_width
    taps, lanes = loops.taps, loops.lanes
    max_filters = (4 if taps == 1 else 2) * panel_width
    filters = compute_balanced_block_size(loops.filters, max_filters, panel_width)
    max_channels = min(capacity // (filters * taps), 256)
    channels = compute_balanced_block_size(loops.channels, max_channels, lanes)
    if channels * taps * filters > 2 * capacity:
        max_filters = 2 * capacity // (channels * taps)
        filters = compute_balanced_block_size(loops.filters, max_filters, lanes)
    if channels * taps * filters > 2 * capacity:
        channels = compute_balanced_block_size(loops.channels, capacity // (filters * taps))
    if (channels, filters) != (loops.channels, loops.filters):
        groups = 1
    groups = max(min(groups, capacity // (channels * filters * taps)), 1)
    block = (groups, channels, filters)
    max_outputs = loops.reduction_block_size
    max_positions = min(max_outputs, _compute_max_positions(loops, count_blocks(loops, *block), 64))
    max_patch_pixels = capacity // (groups * channels)
    axes = _fit_tile(loops, loops.dims, min_shape, max_positions, max_patch_pixels, max_outputs)
    return _make_dense_tiling(loops, block, axes, loops.src_channels_last, skips_padding=False)


def _make_dense_tiling(
    loops: Loops,
    block: BlockShape,
    axes: list[AxisTiling],
    patch_channels_last: bool,
    skips_padding: bool,
) -> Tiling:
    panel_width = compute_panel_width(loops, block[2])
    choices = {"width": panel_width, "skips_padding": skips_padding}
    engine = loops.module.make_dense_handle(choices, loops.is_weight_gradient)
    return Tiling(
        loops, "dense", engine, (panel_width,), block, loops.dims, axes, patch_channels_last,
        prefetch_threshold_mib=12, split_count=_count_splits(loops, block, loops.dims, axes),
    )  # fmt: skip


def _order_stencil_dims(loops: Loops) -> list[Dim]:
    """`loops.dims`, with the longest axis last if the last axis is too short to fill a vector."""
    dims = list(loops.dims)
    longest = max((HEIGHT, DEPTH), key=lambda a: dims[a].position_count)
    if 4 * dims[WIDTH].position_count <= min(loops.lanes, dims[longest].position_count):
        dims[WIDTH], dims[longest] = dims[longest], dims[WIDTH]
    return dims


def choose_slide_axis(dims: list[Dim], vector_length: int) -> tuple[float, int]:
    """Returns (cycles per vector multiply-add, axis) for the stencil's fastest sliding axis.

    A vector holds `vector_length` positions of the last axis. Short columns are bound by unaligned
    loads, and short strips by the latency of a multiply-add.
    """
    candidates = []
    for a in (WIDTH, HEIGHT, DEPTH):
        dim, length = dims[a], vector_length if a == WIDTH else 1
        load_cycles = max(0.5, 0.15 + 1 / dim.count_column_taps(length))
        candidates.append((load_cycles * max(1, 7 / ceil_div(dim.position_count, length)), -a))
    cycles, negated_axis = min(candidates)
    return cycles, -negated_axis


def _count_strip_positions(loops: Loops, dim: Dim) -> int:
    """The positions along `dim` that fill one register tile for each phase of the dilation."""
    row_count: int = loops.module.max_strip_rows
    return row_count * max(dim.dilation // dim.stride, 1)


def _compute_stencil_min_shape(
    loops: Loops, dims: list[Dim], slide_axis: int, has_channel_lanes: bool
) -> list[int]:
    """The preferred minimum number of positions in a tile along each axis."""
    vector_length = 1 if has_channel_lanes else loops.lanes
    shape = [min(3 * dim.halo + 1, 16) for dim in dims]
    shape[slide_axis] = _count_strip_positions(loops, dims[slide_axis])
    if slide_axis == WIDTH:
        shape[WIDTH] *= vector_length
    else:
        shape[WIDTH] = max(shape[WIDTH], 4 * vector_length)
    if has_channel_lanes:
        if slide_axis != HEIGHT:  # Channels-last rows are long, and whole rows prefetch best.
            shape[HEIGHT] = min(shape[HEIGHT], 4)
        return shape
    if slide_axis != DEPTH:  # Long strips and rows save more than a deep tile saves in halo.
        plane_count = dims[DEPTH].halo + (0 if loops.is_weight_gradient else 2)
        shape[DEPTH] = max(min(shape[DEPTH], plane_count), 1)
    if loops.is_weight_gradient and slide_axis != WIDTH:  # Registers do not limit these strips.
        shape[slide_axis] *= 2
    return shape


def prefers_aligned_copy(loops: Loops) -> bool:
    """Whether the channel stencil reads each vector often enough to amortize an aligned copy."""
    # Pixels whose byte stride is a multiple of a large power of two map to few cache sets.
    pixel_bytes = loops.groups * loops.channels * loops.scalar_bytes
    if not loops.is_weight_gradient and pixel_bytes % 512 == 0:
        return loops.reduction_size > 25
    if loops.channels > 1 or loops.is_input_gradient:
        return loops.reduction_size > 64
    return prod([ceil_div(dim.taps, dim.subfilter_period) for dim in loops.dims]) > 64


def _make_stencil_tiling(
    loops: Loops,
    block: BlockShape,
    dims: list[Dim],
    axes: list[AxisTiling],
    slide_axis: int,
    has_channel_lanes: bool,
) -> Tiling:
    dim, axis = dims[slide_axis], axes[slide_axis]
    vector_length = loops.lanes if slide_axis == WIDTH and not has_channel_lanes else 1
    position_count = ceil_div(axis.tile_size, dim.outputs_per_position)
    if axis.segment_count >= dim.taps:  # Each tap has its own segment, so no load is reused.
        position_count = 0
    tap_gap, vector_gap = dim.compute_column_spacing(vector_length, position_count)
    choices = {
        "has_channel_lanes": has_channel_lanes,
        "slide_axis": slide_axis,
        "tap_spacing": tap_gap,
        "vector_spacing": vector_gap,
        "prefers_copy": prefers_aligned_copy(loops) if has_channel_lanes else loops.channels > 1,
    }
    engine = loops.module.make_stencil_handle(choices, loops.is_weight_gradient)
    algorithm = "channel_stencil" if has_channel_lanes else "stencil"
    # In training, the caches have evicted a weight gradient's source since the forward pass.
    prefetch_threshold_mib = 4 if has_channel_lanes and loops.is_weight_gradient else 16
    return Tiling(
        loops, algorithm, engine, (), block, dims, axes, has_channel_lanes, prefetch_threshold_mib,
        split_count=_count_splits(loops, block, dims, axes),
    )  # fmt: skip


def plan_stencil(loops: Loops) -> Tiling:
    dims, capacity, lanes = _order_stencil_dims(loops), loops.l2_buffer_scalars, loops.lanes
    _, slide_axis = choose_slide_axis(dims, lanes)
    channels, filters = loops.channels, compute_balanced_block_size(loops.filters, 16)
    if loops.is_weight_gradient:
        channels = compute_balanced_block_size(channels, min(2048 // loops.taps, 64))
    has_whole_groups = (channels, filters) == (loops.channels, loops.filters)
    groups = count_cache_line_groups(loops, 2) if has_whole_groups else 1
    min_shape = _compute_stencil_min_shape(loops, dims, slide_axis, has_channel_lanes=False)
    # With dilation, a tile shorter than one strip has no columns, so parallelism cannot justify it.
    min_positions = _count_strip_positions(loops, dims[slide_axis]) * lanes
    tasks_per_tile = count_blocks(loops, groups, channels, filters)
    max_positions = min(
        loops.reduction_block_size * lanes * (1 if loops.is_weight_gradient else 4),
        _compute_max_positions(loops, tasks_per_tile, min_positions),
    )
    # Full register tiles matter more than the patch size: only a plane or two are in use at once.
    pairs = zip(min_shape, dims, strict=True)
    preferred_pixels = prod([min(size, dim.position_count) + dim.halo for size, dim in pairs])
    cached_pixels = capacity // (groups * channels)
    max_patch_pixels = max(cached_pixels, min(16 * cached_pixels, max(preferred_pixels, 1024)))
    max_outputs = capacity // (groups * filters)
    axes = _fit_tile(loops, dims, min_shape, max_positions, max_patch_pixels, max_outputs, lanes)
    if has_whole_groups:
        tile_pixels = prod([axis.tile_size for axis in axes])
        group_scalars = max(count_patch_pixels(axes) * channels, tile_pixels * filters)
        task_positions = _compute_max_positions(loops, loops.groups, 1)
        max_groups = min(
            capacity // 3 // group_scalars,
            task_positions * count_tiles(dims, axes) // loops.position_count,
        )
        groups = compute_balanced_block_size(loops.groups, max_groups, groups)
    block = (groups, channels, filters)
    return _make_stencil_tiling(loops, block, dims, axes, slide_axis, has_channel_lanes=False)


def supports_channel_stencil(loops: Loops) -> bool:
    """Whether a vector holds whole groups, and each group has as many filters as channels."""
    if loops.channels != loops.filters or loops.parts > 1:
        return False
    return loops.channels == 1 or (
        loops.module.has_lane_permute and loops.lanes % loops.channels == 0
    )


def plan_channel_stencil(loops: Loops) -> Tiling:
    dims, channels, capacity = loops.dims, loops.channels, loops.l2_buffer_scalars
    _, slide_axis = choose_slide_axis(dims, 1)
    max_width = loops.lanes
    if loops.src_channels_last or loops.dst_channels_last:
        max_width = min(4096 // loops.scalar_bytes, 4 * capacity // loops.reduction_size)
    width = compute_balanced_block_size(loops.groups * channels, max_width, loops.lanes)
    groups = width // channels
    tasks_per_tile = ceil_div(loops.groups, groups)
    max_positions = min(
        loops.reduction_block_size, _compute_max_positions(loops, tasks_per_tile, 49)
    )
    min_shape = _compute_stencil_min_shape(loops, dims, slide_axis, has_channel_lanes=True)
    max_outputs = max_patch_pixels = 2 * capacity // max(groups * channels, loops.lanes)
    if loops.src_channels_last and not prefers_aligned_copy(loops):
        # The source is read in place, so its patch need not stay in cache.
        max_patch_pixels *= min(ceil_div(prod([dim.inputs_per_position for dim in dims]), 4), 4)
    axes = _fit_tile(loops, dims, min_shape, max_positions, max_patch_pixels, max_outputs)
    block = (groups, channels, channels)
    return _make_stencil_tiling(loops, block, dims, axes, slide_axis, has_channel_lanes=True)


def plan_bias_gradient(loops: Loops) -> Tiling:
    """Tiles that read y in long contiguous runs, and that stay in cache if they are copied."""
    dims = loops.dims
    channels_last = loops.dst_channels_last and loops.filters > 1
    vector_length = 1 if channels_last else loops.lanes
    tile_scalars = loops.l2_buffer_scalars // 8
    image_pixels = loops.position_count // dims[BATCH].input_size
    max_filters = 1024 if channels_last else max(tile_scalars // 8 // image_pixels, 1)
    filters = compute_balanced_block_size(loops.filters, max_filters)
    max_positions = min(
        loops.reduction_block_size * vector_length, max(tile_scalars // filters, vector_length)
    )
    totals = [dim.position_count for dim in dims]
    shape = fit_tile_shape(totals, max_positions, [1] * 4, vector_length)
    axes = make_axis_tilings(dims, shape, max_positions, is_contiguous=False)
    block = (1, 1, filters)
    return Tiling(
        loops, "totals", loops.module.bias_gradient, (), block, dims, axes, channels_last,
        prefetch_threshold_mib=0, split_count=_count_splits(loops, block, dims, axes),
    )  # fmt: skip


def plan_min_workspace(loops: Loops) -> Tiling:
    """The stencil with one position and one filter in each task. It is the last resort."""
    axes = make_axis_tilings(loops.dims, [1] * 4, loops.l2_buffer_scalars, is_contiguous=True)
    block = (1, 1 if loops.is_weight_gradient else loops.channels, 1)
    tiling = _make_stencil_tiling(loops, block, loops.dims, axes, WIDTH, has_channel_lanes=False)
    return tiling._replace(split_count=1)

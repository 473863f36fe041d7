"""The plan of one CPU kernel: an engine, and the sizes of its tiles and blocks.

No size here depends on the number of threads, so the results do not either.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from ..._common.integers import ceil_div, compute_balanced_block_size, round_up
from ..runtime.engine_handle import EngineHandle
from .loops import BATCH, DEPTH, HEIGHT, WIDTH, AxisTiling, Dim, Loops

MIN_TASK_VECTORS = 20_000  # the vector multiply-adds that amortize the fixed cost of a task
_MAX_WEIGHT_GRADIENT_TASKS = 64  # Split-K creates no more tasks than this.
_CACHE_LINE_BYTES = 64

BlockShape = tuple[int, int, int]  # the number of groups, channels and filters in one task


class Tiling(NamedTuple):
    loops: Loops
    algorithm: str
    engine: EngineHandle  # from the kernel module; it includes the engine's parameters
    weight_layout: tuple[Any, ...]  # the engine's parameters that affect the packed weights
    block: BlockShape
    dims: list[Dim]  # `loops.dims`, possibly reordered
    axes: list[AxisTiling]  # one for each of `dims`
    patch_channels_last: bool
    # Prefetching is up to 20% slower on data in the last-level cache, and two to three times faster
    # on data in DRAM. It is enabled if the source and destination together exceed this size.
    prefetch_threshold_mib: int
    split_count: int = 1  # the split-K factor of a weight gradient
    tiles_per_round: int = 1  # that a weight gradient accumulates before it flushes its result
    speedup: int = 1  # the approximate speedup over direct convolution
    points: Sequence[int] = ()  # the size of the Winograd transform along each axis
    position_multiples: Sequence[int] = (1, 1, 1, 1)  # Each divides a tile's positions on its axis.
    # Makes the engine for smaller tiles. None if `engine` does not depend on the tile size.
    make_finer_engine: Callable[[list[AxisTiling]], EngineHandle] | None = None

    def __str__(self) -> str:
        tile = " x ".join(str(axis.tile_size) for axis in self.axes)
        groups, channels, filters = self.block
        text = f"tiles of {tile} pixels by {groups} groups of {channels} to {filters} channels"
        points = " x ".join(str(count) for count in self.points[DEPTH:])
        return f"{text}, at {points} points" if points else text

    @property
    def groups_per_vector(self) -> int:
        return self.loops.lanes // self.block[2] if self.algorithm == "channel_stencil" else 1

    def resize_tasks(self, block: BlockShape, axes: list[AxisTiling]) -> "Tiling":
        """This tiling with the smaller `block` and `axes` that load_balancing.py selects."""
        engine = self.make_finer_engine(axes) if self.make_finer_engine else self.engine
        return self._replace(engine=engine, block=block, axes=axes)

    @property
    def packing(self) -> str:
        """Everything that the packed weights depend on. It includes no size of the source."""
        loops = self.loops
        engine = (
            loops.module.__name__,
            self.algorithm,
            self.weight_layout,
            self.patch_channels_last,
        )
        channels = (loops.is_input_gradient, loops.groups, loops.channels, loops.filters)
        windows = [
            (dim.axis_index, dim.taps, dim.stride, dim.dilation, dim.pad_before)
            for dim in self.dims[DEPTH:]
        ]
        return f"{engine} {channels} {windows}"

    def make_loop_nest(self) -> dict[str, Any]:
        """The fields of the engines' loop nest struct, which Cython fills by name."""
        loops, dims = self.loops, []
        src_pixels = dst_pixels = tile_count = tile_positions = taps_per_phase = 1
        for dim, axis in zip(self.dims, self.axes, strict=True):
            axis_tile_count = dim.count_tiles(axis.tile_size)
            fields = {
                "axis_index": dim.axis_index,
                "input_size": dim.input_size,
                "output_size": dim.output_size,
                "taps": dim.taps,
                "stride": dim.stride,
                "dilation": dim.dilation,
                "pad_before": dim.pad_before,
                "mode": dim.mode,
                "outputs_per_position": dim.outputs_per_position,
                "phase_period": dim.phase_period,
                "subfilter_period": dim.subfilter_period,
                "subfilter_dilation": dim.subfilter_dilation,
                "tile_size": axis.tile_size,
                "tile_count": axis_tile_count,
                "segment_count": axis.segment_count,
                "segment_length": axis.segment_length,
                "load_stride": axis.load_stride,
                "patch_stride": dim.inputs_per_position // axis.load_stride,
            }
            dims.append(fields)
            src_pixels *= dim.input_size
            dst_pixels *= dim.output_size
            tile_count *= axis_tile_count
            tile_positions *= ceil_div(axis.tile_size, dim.outputs_per_position)
            taps_per_phase *= ceil_div(dim.taps, dim.phase_period)
        groups, channels, filters = loops.groups, loops.channels, loops.filters
        traffic_bytes = groups * (src_pixels * channels + dst_pixels * filters)
        traffic_bytes *= loops.scalar_bytes // (2 if loops.problem.dtype.itemsize == 2 else 1)
        # Copying a scalar costs about as much as 8 multiply-adds, and packing a weight as 4.
        copy_cost = 8 * groups * (loops.position_count * channels + dst_pixels * filters)
        copy_cost += 4 * groups * filters * loops.reduction_size
        return {
            "is_input_gradient": loops.is_input_gradient,
            "is_weight_gradient": loops.is_weight_gradient,
            "dims": dims,
            "scalars_per_element": loops.parts,
            "groups": groups,
            "channels": channels,
            "filters": filters,
            "group_block": self.block[0],
            "channel_block": self.block[1],
            "filter_block": self.block[2],
            "block_count": count_blocks(loops, *self.block),
            "tile_count": tile_count,
            "tile_position_count": tile_positions,
            "taps": loops.taps,
            "phase_count": loops.phase_count,
            "max_phase_taps": taps_per_phase,
            "has_gaps": any(dim.phase_count < dim.outputs_per_position for dim in self.dims),
            "is_channels_last": self.patch_channels_last,
            "prefetches": traffic_bytes > self.prefetch_threshold_mib << 20,
            "split_count": self.split_count,
            "tiles_per_round": self.tiles_per_round,
            "cycles": (loops.product_count + copy_cost) / (1.5 * loops.lanes * self.speedup),
        }


def count_blocks(loops: Loops, groups: int, channels: int, filters: int) -> int:
    """The number of blocks of the shape (`groups`, `channels`, `filters`) in the weights."""
    block_count = ceil_div(loops.groups, groups) * ceil_div(loops.channels, channels)
    return block_count * ceil_div(loops.filters, filters)


def count_tiles(dims: Sequence[Dim], axes: Sequence[AxisTiling]) -> int:
    return prod([dim.count_tiles(axis.tile_size) for dim, axis in zip(dims, axes, strict=True)])


def count_patch_pixels(axes: Sequence[AxisTiling]) -> int:
    return prod([axis.segment_count * axis.segment_length for axis in axes])


def count_tile_positions(dims: Sequence[Dim], axes: Sequence[AxisTiling]) -> list[int]:
    """The number of positions in a tile along each axis."""
    pairs = zip(dims, axes, strict=True)
    return [ceil_div(axis.tile_size, dim.outputs_per_position) for dim, axis in pairs]


def compute_panel_width(loops: Loops, filters: int) -> int:
    """The width that divides `filters` into the fewest panels, as evenly as possible."""
    padded_filters = round_up(filters, loops.lanes)
    return compute_balanced_block_size(padded_filters, loops.max_panel_width, loops.lanes)


def fit_tile_shape(
    totals: Sequence[int], max_positions: int, min_shape: Sequence[int], width_multiple: int
) -> list[int]:
    """The widest tile of at most `max_positions` positions that is no smaller than `min_shape`.

    `totals` has the number of positions along each axis. The tile's width is a multiple of
    `width_multiple`. If `min_shape` itself is too large, the later axes have priority.
    """
    reserved = list(map(min, totals, min_shape))
    reserved[WIDTH] = round_up(reserved[WIDTH], width_multiple)
    shape = [1] * 4
    for a in (WIDTH, HEIGHT, DEPTH, BATCH):
        multiple = width_multiple if a == WIDTH else 1
        max_size = max(max_positions // prod(reserved[:a]), min(reserved[a], max_positions))
        shape[a] = compute_balanced_block_size(totals[a], max_size, multiple)
        max_positions = max(max_positions // round_up(shape[a], multiple), 1)
    return shape


def get_min_tile_images(loops: Loops) -> int:
    """If the batch axis is contiguous, a tile covers a few cache lines along it."""
    return 32 if loops.problem.batch_last and loops.dims[BATCH].input_size > 4 else 1


def make_axis_tilings(
    dims: Sequence[Dim], shape: Sequence[int], max_outputs: int, *, is_contiguous: bool
) -> list[AxisTiling]:
    """The tilings of a tile with `shape` positions. `is_contiguous` applies to its last axis.

    If a single position has more than `max_outputs` outputs, a tile covers a part of it.
    """
    axes = [
        dims[a].make_tiling(shape[a], is_contiguous=is_contiguous and a == WIDTH) for a in range(4)
    ]
    if prod([axis.tile_size for axis in axes]) > max_outputs and max(shape) == 1:
        for a in (WIDTH, HEIGHT, DEPTH):
            axes[a] = axes[a]._replace(tile_size=min(axes[a].tile_size, max_outputs))
            max_outputs //= axes[a].tile_size
    return axes


def choose_split_count(
    loops: Loops, block_count: int, tile_count: int, max_amortized_count: int
) -> int:
    """The split-K factor of a weight gradient: a power of two, so that threads get equal work.

    Each split needs a partial result of the weights' size. Merging `max_amortized_count` of them
    takes a few percent of the total time.
    """
    weight_count = loops.groups * loops.filters * loops.reduction_size
    max_count = min(
        tile_count,
        max(16 * loops.l2_buffer_scalars // weight_count, 2),
        loops.product_count // (loops.lanes * MIN_TASK_VECTORS // 2),
    )
    preferred_count = min(ceil_div(_MAX_WEIGHT_GRADIENT_TASKS, block_count), max_amortized_count)
    # A small odd number of blocks would leave one of two threads idle.
    min_count = 2 if block_count % 2 and block_count < 8 and loops.position_count >= 32 else 1
    return 1 << (max(min(max_count, max(preferred_count, min_count)), 1).bit_length() - 1)


def count_cache_line_groups(loops: Loops, line_count: int) -> int:
    """The number of groups whose channels fill `line_count` cache lines of one pixel, in each
    channels-last array. It is 1 if neither array is channels-last."""
    widths = [loops.channels] * loops.src_channels_last + [loops.filters] * loops.dst_channels_last
    if not widths:
        return 1
    scalar_count = line_count * _CACHE_LINE_BYTES // loops.scalar_bytes
    max_groups = max(16 * scalar_count // max(loops.channels, loops.filters), 1)
    return min(ceil_div(scalar_count, min(widths)), loops.groups, max_groups)

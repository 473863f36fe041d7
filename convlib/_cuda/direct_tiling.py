"""The valid register tiles of the direct kernels. See include/direct_window.cuh."""

from collections.abc import Iterator
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from .._common.aliases import Shape
from .._common.integers import ceil_div, round_up
from .params import AxisConfig
from .polyphase import Layer, get_alignment, plan_axis
from .structs import Index

# A float32 or float64 sum of this many terms cannot break the local error guarantee.
MAX_UNFLUSHED_TERMS = 800
MAX_VECTOR_LENGTH = 4
THREAD_COUNT, _REGISTER_FILE_SIZE = 128, 65536
_MAX_DATA_REGISTERS, _ADDRESS_REGISTERS, _REDUCTION_REGISTERS = 204, 40, 16
_MAX_ACCUMULATORS, _MAX_OPERANDS, _MAX_ROW_LENGTH = 128, 160, 160  # as in the kernels
_MAX_BLOCK_WIDTH, _MAX_INNER_PHASES, _MAX_VECTOR_HALO = 32, 4, 32
# Taps this far apart let a warp read a long signal in coalesced scalars, at any alignment.
_INTERLEAVED_TAP_STEP, _MIN_INTERLEAVED_TAPS = 32, 96

_TILES = [(1, 1), (1, 2), (2, 2), (1, 4), (2, 4), (4, 2), (4, 4), (7, 2), (7, 4), (1, 8), (2, 8)]
_TILES += [(4, 8), (1, 16), (2, 1), (4, 1), (7, 1)]


class Blocking(NamedTuple):
    """What a thread multiplies in one iteration. It fixes the order of the packed weights."""

    groups: int
    filters: int
    channels: int
    block_taps: Shape
    tap_step: int  # along the width
    inner_axes: tuple[bool, ...]  # those with inner phases


class RegisterTile(NamedTuple):
    height: int
    width: int
    vector_length: int  # of loads along the width


class RegisterWindow(NamedTuple):
    """One axis of a thread's tile and window."""

    tile_size: int
    tile_step: Index  # between the tile's positions
    block_taps: int
    tap_step: int  # between a block's window taps
    block_count: Index
    window_size: int
    window_step: Index  # between the window's source elements
    position_distance: int  # in elements of the window
    tap_distance: int
    skew: int  # the window starts this many elements early, to align its vectors
    full_begin: int  # These taps of a block meet a weight in every block and phase.
    full_end: int


def make_window(
    axis: AxisConfig, tile_size: int, block_taps: int, tap_step: int, vector_length: int, skew: int
) -> RegisterWindow:
    """Without vectors, a dilated axis spaces the tile's positions so that they share elements."""
    stride, spacing = axis.source_stride, axis.source_dilation * tap_step
    tile_step, window_step = spacing // gcd(stride, spacing), spacing
    if vector_length > 1:
        tile_step = window_step = 1
    elif block_taps == 1:
        tile_step, window_step = 1, stride
    position_distance = tile_step * stride // window_step if tile_size > 1 else 0
    tap_distance = spacing // window_step if block_taps > 1 else 1
    extent = skew + (tile_size - 1) * position_distance + (block_taps - 1) * tap_distance + 1
    span = block_taps * tap_step
    full_end = (axis.window_taps - (axis.window_taps - 1) // span * span) // tap_step
    is_ragged = axis.output_stride > 1 and axis.taps % axis.tap_period > 0
    return RegisterWindow(
        tile_size, tile_step if tile_size > 1 else 1, block_taps, tap_step,
        ceil_div(axis.window_taps, span) * tap_step, round_up(extent, vector_length), window_step,
        position_distance, tap_distance, skew, int(is_ragged), full_end * (axis.inner_phases == 1),
    )  # fmt: skip


def get_channel_lanes(layer: Layer, blocking: Blocking) -> tuple[int, int]:
    """The number of units, and how many of them adjacent threads take."""
    unit_count = (
        layer.group_count // blocking.groups * ceil_div(layer.filter_count, blocking.filters)
    )
    if layer.is_weight_gradient:
        unit_count *= layer.channel_count // blocking.channels
    if not layer.is_source_last:
        return unit_count, 1
    if unit_count <= 32 and not layer.is_weight_gradient:
        return unit_count, unit_count
    return unit_count, min((32, 16, 8, 4, 2, 1), key=lambda n: ceil_div(unit_count, n) * (n + 1))


class DirectTiling(NamedTuple):
    blocking: Blocking
    tile: RegisterTile
    windows: tuple[RegisterWindow, ...]
    register_count: int

    @property
    def resident_blocks(self) -> int:
        return min(_REGISTER_FILE_SIZE // (THREAD_COUNT * self.register_count), 8)

    def count_tiles(self, position_counts: Shape) -> int:
        return prod([
            ceil_div(count, window.tile_size * window.tile_step) * min(window.tile_step, count)
            for count, window in zip(position_counts, self.windows, strict=True)
        ])  # fmt: skip

    def count_iterations(self, layer: Layer) -> int:
        """For each tile and unit."""
        channel_blocks = (
            1 if layer.is_weight_gradient else layer.channel_count // self.blocking.channels
        )
        return channel_blocks * prod([window.block_count for window in self.windows])


def get_axis_configs(layer: Layer, blocking: Blocking) -> list[AxisConfig]:
    return [
        plan_axis(axis, layer.is_transposed, 0 if is_inner else None).config
        for axis, is_inner in zip(layer.axes, blocking.inner_axes, strict=True)
    ]


def needs_flush(layer: Layer, axes: list[AxisConfig]) -> bool:
    term_count = layer.channel_count * prod([axis.window_taps for axis in axes])
    return not layer.is_weight_gradient and term_count > MAX_UNFLUSHED_TERMS


class Work(NamedTuple):
    """What one thread handles in one iteration."""

    output_count: int
    weight_count: int
    used_fraction: float  # of the weights; ragged phases lack the others
    row_count: int  # of the window
    row_size: int  # the pixels that a row's products use


def count_work(
    axes: list[AxisConfig], blocking: Blocking, windows: tuple[RegisterWindow, ...]
) -> Work:
    _, rows, row = windows
    unit_size = axes[1].inner_phases * axes[2].inner_phases * blocking.groups * blocking.filters
    return Work(
        rows.tile_size * row.tile_size * unit_size,
        rows.block_taps * row.block_taps * unit_size * blocking.channels,
        prod([min(axis.taps / (axis.window_taps * axis.inner_phases), 1) for axis in axes[1:]]),
        min(rows.window_size, rows.tile_size * rows.block_taps),
        min(
            (row.tile_size - 1) * row.position_distance + row.block_taps,
            row.tile_size * row.block_taps,
        ),
    )


def make_tiling(
    layer: Layer, axes: list[AxisConfig], blocking: Blocking, tile: RegisterTile
) -> DirectTiling | None:
    """None if the tile does not fit in registers."""
    (_, block_height, block_width), length = blocking.block_taps, tile.vector_length
    rows = make_window(axes[1], tile.height, block_height, 1, 1, 0)
    row = make_window(axes[2], tile.width, block_width, blocking.tap_step, length, length - 1)
    windows = (make_window(axes[0], 1, 1, 1, 1, 0), rows, row)
    work, pixel_size = count_work(axes, blocking, windows), blocking.groups * blocking.channels
    accumulators, operands = work[:2][:: -1 if layer.is_weight_gradient else 1]
    live_count = accumulators * (1 + needs_flush(layer, axes)) + operands * work.used_fraction
    register_count = int(live_count + work.row_size * pixel_size) * layer.scalar_bytes // 4
    if (
        register_count > _MAX_DATA_REGISTERS
        or accumulators > _MAX_ACCUMULATORS
        or operands > _MAX_OPERANDS
        or max(row.window_size * pixel_size, rows.window_size) > _MAX_ROW_LENGTH
    ):
        return None
    register_count += _ADDRESS_REGISTERS + _REDUCTION_REGISTERS * layer.is_weight_gradient
    return DirectTiling(blocking, tile, windows, min(register_count, 255))


def _list_tap_blocks(layer: Layer, axes: list[AxisConfig]) -> Iterator[tuple[Shape, int]]:
    """Block taps, and the tap step."""
    height, width = axes[1].window_taps, axes[2].window_taps
    is_dense_row = axes[2].source_stride * axes[2].source_dilation * axes[2].output_stride == 1
    if width >= _MIN_INTERLEAVED_TAPS and is_dense_row and not layer.is_source_last:
        count = ceil_div(width, _INTERLEAVED_TAP_STEP)
        for max_taps in (20, 8, 2):
            yield (1, 1, ceil_div(count, ceil_div(count, max_taps))), _INTERLEAVED_TAP_STEP
        return
    if width <= _MAX_BLOCK_WIDTH:
        yield from [((1, rows, width), 1) for rows in {height, 1} if rows <= _MAX_BLOCK_WIDTH]
    if width > 8:
        sizes = range(8, min(width, _MAX_BLOCK_WIDTH), MAX_VECTOR_LENGTH)
        yield (1, 1, min(sizes, key=lambda n: ceil_div(width, n) * (n + 3))), 1
    if width > MAX_VECTOR_LENGTH:
        yield (1, 1, MAX_VECTOR_LENGTH), 1
    if width > 1:
        yield (1, 1, 1), 1


def list_blockings(layer: Layer) -> Iterator[Blocking]:
    inner = [
        layer.is_transposed and index > 0 and axis.dilation == 1
        and 1 < axis.stride <= _MAX_INNER_PHASES
        for index, axis in enumerate(layer.axes)
    ]  # fmt: skip
    channel_count, filter_count = layer.channel_count, layer.filter_count
    filter_options = {ceil_div(filter_count, ceil_div(filter_count, n)) for n in (8, 4, 2, 1)}
    channel_options = {1}
    if layer.is_source_last or layer.is_weight_gradient:
        channel_options = {n for n in (1, 2, 3, 4) if channel_count % n == 0}
    units = [(1, *counts) for counts in product(filter_options, channel_options)]
    if layer.is_source_last:
        units += [
            (groups, filter_count, channel_count)
            for groups in (2, 4)
            if layer.group_count % groups == 0 and groups * max(filter_count, channel_count) <= 8
        ]
    axes = get_axis_configs(layer, Blocking(1, 1, 1, (), 1, tuple(inner)))
    for unit, (block_taps, tap_step) in product(units, _list_tap_blocks(layer, axes)):
        yield Blocking(*unit, block_taps, tap_step, tuple(inner))


def get_max_vector_length(layer: Layer, axes: list[AxisConfig], blocking: Blocking) -> int:
    """Of loads along the width. Every block of taps and outer phase must have the same skew."""
    row, block_width = axes[2], blocking.block_taps[2]
    spacing = row.source_dilation * blocking.tap_step
    if (
        layer.is_source_last
        or layer.parts == 2
        or row.output_stride > row.inner_phases
        or blocking.tap_step > 1
        or max(row.source_stride * 8, (block_width - 1) * spacing) > _MAX_VECTOR_HALO
    ):
        return 1
    block_offset = block_width * spacing if block_width < row.window_taps else 0
    return get_alignment(min(MAX_VECTOR_LENGTH, 16 // layer.element_bytes), block_offset)


def list_tilings(layer: Layer, blocking: Blocking, vector_length: int) -> list[DirectTiling]:
    axes = get_axis_configs(layer, blocking)
    vector_length = min(vector_length, get_max_vector_length(layer, axes, blocking))
    tilings = [
        make_tiling(layer, axes, blocking, RegisterTile(height, width, vector_length))
        for height, width in _TILES
        if (height == 1 or not layer.has_one_row)
        and width * axes[2].source_stride % vector_length == 0
    ]
    return [tiling for tiling in tilings if tiling]

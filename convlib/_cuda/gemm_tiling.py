"""The valid tilings of the implicit GEMM's two kernels, and their layout in shared memory."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from .._common.geometry import Axis
from .._common.integers import ceil_div, round_up
from .device_properties import DeviceProperties
from .params import AxisConfig, Loader, Multiply
from .patches import (
    PatchSize,
    TapBlocking,
    choose_loader_kind,
    choose_patch_size,
    list_tap_blockings,
)
from .polyphase import AxisPlan, Layer, plan_axis

BARRIER_BYTES = 256
# Tensor cores truncate at each step. Half types and TF32 tolerate a chain of this many.
MAX_CHAIN_STEPS = 512
_MAX_PATCH_STAGES, _MAX_WEIGHT_STAGES = 4, 8
_MAX_STEPS, _MAX_FRAGMENTS, _MAX_ROW_TILES, _MAX_GRADIENT_WORDS = (
    8,
    16,
    6,
    16384,
)  # as in the kernels
_ADDRESS_REGISTERS = 28


class Occupancy(NamedTuple):
    """How a multiprocessor's 65,536 registers are divided."""

    consumer_warps: int
    resident_blocks: int
    consumer_registers: int
    producer_registers: int

    @property
    def word_budget(self) -> int:
        """The registers of a producer thread that hold loads in flight."""
        return 64 if self.producer_registers >= 104 else 32 if self.producer_registers >= 72 else 16


_MMA_OCCUPANCY = Occupancy(8, 1, 168, 168)  # Only Hopper moves registers between warps.


class RingConfig(NamedTuple):
    """In bytes of shared memory."""

    barrier_start: int = 0
    start: int = 0
    stage_bytes: int = 0
    stage_count: int = 0

    @property
    def end(self) -> int:
        return self.start + self.stage_count * self.stage_bytes


class OperandConfig(NamedTuple):
    """The strides of B's core matrices, in bytes."""

    k_stride: int
    n_stride: int
    step_stride: int
    product_stride: int
    is_n_major: bool


class GemmTiling(NamedTuple):
    blocking: TapBlocking
    columns: int
    row_tiles: int
    occupancy: Occupancy
    chunk: int  # the channels of a patch stage
    step_count: int  # of one multiply
    slot_taps: int
    stage_positions: int
    patch: PatchSize
    patch_ring: RingConfig
    weight_ring: RingConfig = RingConfig()

    def count_chunks(self, layer: Layer) -> int:
        return ceil_div(layer.channel_count * self.blocking.unfolded_taps, self.chunk)


def get_product_count(layer: Layer) -> int:
    return 2 if layer.multiply is Multiply.SPLIT else 1


def count_columns(layer: Layer, axes: tuple[AxisConfig, ...]) -> int:
    return layer.filter_count * prod([axis.inner_phases for axis in axes])


def plan_axes(layer: Layer, axes: tuple[Axis, ...]) -> tuple[AxisPlan, ...]:
    """Phases are inner ones if they have equally many taps, and either that adds no position or
    outer ones would have few filters or scattered stores."""
    plans = []
    for index, axis in enumerate(axes):
        offset = axis.pad_before % axis.stride
        is_scattered = index == 2 and axis.stride > 2 and not layer.is_output_last
        is_inner = axis.dilation == 1 and axis.taps % axis.stride == 0
        is_inner &= not offset or is_scattered or layer.filter_count < 32
        plans.append(plan_axis(axis, layer.is_transposed, -offset if is_inner else None))
    return tuple(plans)


def has_missing_taps(axis: AxisConfig, span: int) -> bool:
    return bool(axis.window_taps % span or axis.taps % axis.tap_period)


def is_chunked(layer: Layer, axes: tuple[AxisConfig, ...], device: DeviceProperties) -> bool:
    """Whether each multiply's sum is added to the accumulators with an ordinary rounding. On
    Hopper, a weight gradient has no registers for that, and flushes its accumulators more often."""
    if layer.is_weight_gradient:
        return layer.multiply is Multiply.SPLIT and not device.has_wgmma
    step_count = ceil_div(layer.channel_count * layer.element_bytes, 32)
    step_count *= prod([axis.window_taps for axis in axes])
    return layer.multiply is Multiply.SPLIT or step_count > MAX_CHAIN_STEPS


def get_patch_strides(
    layer: Layer, kind: Loader, chunk: int, capacity: int
) -> tuple[int, int, int]:
    """The bytes between pixels and between planes, if any, and of a whole patch. Their padding
    gives each load of A distinct banks."""
    if kind is Loader.COPY_PLANES:
        plane_stride = 4 * capacity + (16 if layer.is_weight_gradient else 32)
        return 4, plane_stride, chunk * plane_stride
    is_gathered = layer.is_weight_gradient and layer.element_bytes == 4
    pixel_stride = chunk * layer.element_bytes + (32 if is_gathered else 16)
    return pixel_stride, 0, capacity * pixel_stride


def get_table_end(blocking: TapBlocking, capacity: int) -> int:
    return BARRIER_BYTES + 8 * capacity * (1 + (blocking.unfolded_taps > 1))


def make_operand_config(layer: Layer, columns: int, position_count: int) -> OperandConfig:
    """grad_output of a half type is N-major. Its padding gives the loader distinct banks."""
    if not layer.is_weight_gradient:
        return OperandConfig(
            16 * columns, 128, 32 * columns * get_product_count(layer), 32 * columns, False
        )
    if layer.element_bytes == 2:
        n_stride = 16 * position_count + 16
        return OperandConfig(128, n_stride, 256, columns // 8 * n_stride, True)
    k_stride = 16 * columns + 16
    return OperandConfig(k_stride, 128, 2 * k_stride, position_count // 4 * k_stride, False)


def get_gradient_bytes(layer: Layer, columns: int, position_count: int) -> int:
    size = make_operand_config(layer, columns, position_count).product_stride
    return round_up(get_product_count(layer) * size, 128)


def _list_columns(count: int, limit: int, device: DeviceProperties) -> list[int]:
    """The widest tile that wastes little, and narrower ones."""
    widths = (8 if device.has_wgmma else 16, 16, 32, 48, 64, 96, 128, 192, 256)
    return sorted({
        min([n for n in widths if n <= size], key=lambda n: ceil_div(count, n) * (n + 24))
        for size in (limit, limit // 2, 64)
    })  # fmt: skip


def _list_forward_tilings(layer: Layer, device: DeviceProperties) -> Iterator[GemmTiling]:
    axes = plan_axes(layer, layer.axes)
    configs = tuple([axis.config for axis in axes])
    product_count, has_partials = get_product_count(layer), is_chunked(layer, configs, device)
    max_columns = 256 if device.has_wgmma and not has_partials else 128
    all_columns = _list_columns(count_columns(layer, configs), max_columns, device)
    step_channels = 32 // layer.element_bytes
    for blocking, row_tiles in product(list_tap_blockings(layer, configs), (1, 2, 4)):
        kind, patch = (
            choose_loader_kind(layer, blocking),
            choose_patch_size(layer, axes, blocking, 128 * row_tiles),
        )
        occupancies = [Occupancy(8, 1, 224, 56), Occupancy(8, 2, 96, 48)]
        if kind is Loader.TRANSPOSE or not device.has_wgmma:
            occupancies = [Occupancy(8, 1, 200, 104) if device.has_wgmma else _MMA_OCCUPANCY]
        total_steps = ceil_div(layer.channel_count * blocking.unfolded_taps, step_channels)
        limits = (1, 2, 3, 4, 6, 8) if blocking.unfolded_taps == 1 else (total_steps,)
        chunk_options = {ceil_div(total_steps, ceil_div(total_steps, limit)) for limit in limits}
        is_ragged = has_missing_taps(configs[2], blocking.spans[2])
        slot_options = {1, 1 if is_ragged else blocking.block_taps[2]}
        for columns, occupancy, chunk_steps, slot_taps in product(
            all_columns, occupancies, chunk_options, slot_options
        ):
            step_count, chunk = chunk_steps * slot_taps, chunk_steps * step_channels
            fragment_count = step_count * (1 if device.has_wgmma else row_tiles)
            register_count = (
                _ADDRESS_REGISTERS + row_tiles * columns // 2 + 4 * product_count * fragment_count
            )
            register_count += has_partials * (columns // 2 if device.has_wgmma else 8 * row_tiles)
            # With two resident blocks, a wider wgmma would not fit the registers at launch.
            is_too_wide = occupancy.resident_blocks > 1 and columns > 96
            if (
                is_too_wide
                or step_count > _MAX_STEPS
                or fragment_count > _MAX_FRAGMENTS
                or register_count > occupancy.consumer_registers
            ):
                continue
            start = get_table_end(blocking, patch.capacity)
            budget = (device.shared_bytes + 1024) // occupancy.resident_blocks - 1024 - start
            patch_bytes = get_patch_strides(layer, kind, chunk, patch.capacity)[2]
            slot_bytes = step_count * product_count * columns * 32 + 128 * (
                layer.element_bytes == 4
            )
            slot_count = min(prod(blocking.block_taps) // slot_taps, 2)
            patch_stages = min(
                max(budget // (patch_bytes + slot_count * slot_bytes), 2), _MAX_PATCH_STAGES
            )
            weight_stages = min(
                (budget - patch_stages * patch_bytes) // slot_bytes, _MAX_WEIGHT_STAGES
            )
            weight_ring = RingConfig(16 * _MAX_PATCH_STAGES, start, slot_bytes, weight_stages)
            if weight_stages >= 3:
                yield GemmTiling(
                    blocking, columns, row_tiles, occupancy, chunk, step_count, slot_taps,
                    128 * row_tiles, patch,
                    RingConfig(0, weight_ring.end, patch_bytes, patch_stages), weight_ring,
                )  # fmt: skip


def _list_gradient_tilings(layer: Layer, device: DeviceProperties) -> Iterator[GemmTiling]:
    axes = plan_axes(layer, layer.axes)
    configs = tuple([axis.config for axis in axes])
    product_count, is_half = get_product_count(layer), layer.element_bytes == 2
    all_columns = _list_columns(layer.filter_count, 256 if device.has_wgmma else 128, device)
    for blocking, position_count in product(list_tap_blockings(layer, configs), (32, 64, 128, 256)):
        kind, patch = (
            choose_loader_kind(layer, blocking),
            choose_patch_size(layer, axes, blocking, position_count),
        )
        occupancies = [
            Occupancy(8, 1, 200, 104),
            Occupancy(8, 1, 216, 72),
            Occupancy(12, 1, 144, 80),
        ]
        if is_half and kind is Loader.COPY_CHANNELS and layer.is_output_last:
            occupancies = [Occupancy(8, 1, 224, 56), Occupancy(12, 1, 152, 56)]
        occupancies = occupancies if device.has_wgmma else [_MMA_OCCUPANCY]
        tap_count, total_units = (
            prod(blocking.block_taps),
            ceil_div(layer.channel_count * blocking.unfolded_taps, 16),
        )
        for columns, occupancy, row_tiles in product(
            all_columns, occupancies, range(1, _MAX_ROW_TILES + 1)
        ):
            max_units = occupancy.consumer_warps * row_tiles // tap_count
            if max_units < (total_units if blocking.unfolded_taps > 1 else 1):
                continue
            chunk = 16 * ceil_div(total_units, ceil_div(total_units, max_units))
            fragment_count = 1 if device.has_wgmma else row_tiles
            spare_registers = (
                occupancy.consumer_registers - _ADDRESS_REGISTERS - row_tiles * columns // 2
            )
            spare_registers -= 8 * row_tiles * is_chunked(layer, configs, device)
            max_steps = min(
                position_count * layer.element_bytes // 32,
                spare_registers // (4 * product_count * fragment_count + 2 - is_half),
                _MAX_FRAGMENTS // fragment_count,
                _MAX_STEPS,
            )
            start = get_table_end(blocking, patch.capacity) + 8 * position_count
            stage_bytes = round_up(
                16 + 4 * position_count + get_patch_strides(layer, kind, chunk, patch.capacity)[2],
                128,
            )
            stage_bytes += get_gradient_bytes(layer, columns, position_count)
            stage_count = min((device.shared_bytes - start) // stage_bytes, _MAX_PATCH_STAGES)
            if (
                min(max_steps, stage_count) >= 2
                and tap_count * chunk // 16 > occupancy.consumer_warps * (row_tiles - 1)
                and position_count * columns * layer.element_bytes <= 4 * _MAX_GRADIENT_WORDS
            ):
                yield GemmTiling(
                    blocking, columns, row_tiles, occupancy, chunk, 1 << max_steps.bit_length() - 1,
                    1, position_count, patch, RingConfig(0, start, stage_bytes, stage_count),
                )  # fmt: skip


def list_tilings(layer: Layer, device: DeviceProperties) -> Iterator[GemmTiling]:
    return (_list_gradient_tilings if layer.is_weight_gradient else _list_forward_tilings)(
        layer, device
    )

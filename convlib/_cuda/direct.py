"""The direct engine: kernels/direct.cu, direct_weight_gradient.cu and pack_direct.cu."""

from math import prod
from typing import NamedTuple

from .._common.geometry import Geometry
from .._common.integers import ceil_div, round_up
from .device_properties import (
    LAUNCH_CYCLES,
    SLICE_BUDGET_BYTES,
    WEIGHT_BUDGET_BYTES,
    DeviceProperties,
)
from .direct_costs import choose_tilings, estimate_image_cycles, estimate_warp_cycles
from .direct_tiling import (
    MAX_UNFLUSHED_TERMS,
    THREAD_COUNT,
    DirectTiling,
    RegisterWindow,
    get_channel_lanes,
    make_window,
    needs_flush,
)
from .engine import MAX_SLICE_COUNT, GpuEngine
from .launch import Argument, Launch
from .operands import MAX_NARROW_INDEX, Operands
from .params import AxisConfig, ConvolutionConfig, ConvolutionParams, TensorAxis, TensorConfig
from .polyphase import Layer, plan_axis
from .structs import Divisor, Index, make_divisor

# Blocks of a weight gradient for each resident one, so that the last wave is a small part.
_WAVE_COUNT = 4
_FLUSH_TERMS = 256


class DirectConfig(NamedTuple):
    base: ConvolutionConfig
    windows: tuple[RegisterWindow, ...]
    groups: int  # of a thread
    filters: int
    channels: int
    is_channels_last: bool
    has_filter_blocks: bool = False
    has_one_iteration: bool = False
    channel_lanes: int = 1  # of a weight gradient
    flush_interval: int = 0
    resident_blocks: int = 1
    writes_partials: bool = False


class DirectParams(NamedTuple):
    base: ConvolutionParams
    filter_blocks: Divisor
    group_blocks: Divisor
    channel_blocks: Divisor
    unit_count: Index
    vector_stride: Index  # the units of all subfilters
    channel_lanes: Divisor
    lane_blocks: Divisor
    phases: tuple[Divisor, ...]  # the outer ones
    residues: tuple[Divisor, ...]  # the tiles that interleave
    tile_counts: tuple[Divisor, ...]
    images: Divisor
    thread_count: Index
    iteration_count: Index  # In a weight gradient, each tile is one.
    slice_iterations: Index
    slice_count: Index
    has_overhang: bool
    has_fft_outputs: bool


class DirectEngine(GpuEngine):
    algorithm = "stencil"

    def __init__(
        self,
        layer: Layer,
        geometry: Geometry,
        device: DeviceProperties,
        max_slice_count: int = MAX_SLICE_COUNT,
        has_fft_outputs: bool = False,
    ) -> None:
        super().__init__(layer, geometry, device)
        tilings = choose_tilings(layer, device)
        blocking = self.packing = tilings[0].blocking
        self.axes = tuple([
            plan_axis(axis, layer.is_transposed, 0 if is_inner else None)
            for axis, is_inner in zip(geometry.axes_3d, blocking.inner_axes, strict=True)
        ])  # fmt: skip
        self.position_counts = tuple([axis.position_count for axis in self.axes])
        self.unit_count, self.lane_count = get_channel_lanes(layer, blocking)
        self.has_fft_outputs = has_fft_outputs
        width = self.axes[2].params.source_size
        tilings = [each for each in tilings if width % each.tile.vector_length == 0]
        self.tiling = min(tilings, key=self._estimate_cycles)
        self.slice_count = min(self._choose_slice_count(), max_slice_count)
        self.writes_partials = self.slice_count > 1 or has_fft_outputs
        if not layer.is_weight_gradient:
            self.tiling = tilings[-1] if self.writes_partials else self.tiling
            self.packed_bytes = self._count_vectors() * self._vector_stride * 16
        self.cycles = self._estimate_cycles(self.tiling) + LAUNCH_CYCLES * (self.slice_count > 1)

    def __str__(self) -> str:
        height, width, _ = self.tiling.tile
        return f"multiply-adds on register tiles of {height} x {width}"

    @property
    def image_count(self) -> int:
        """Counting each outer phase as one."""
        return self.geometry.batch * prod([axis.outer_phase_count for axis in self.axes])

    @property
    def _vector_stride(self) -> int:
        return self.unit_count * prod([axis.config.subfilter_count for axis in self.axes])

    def _estimate_cycles(self, tiling: DirectTiling) -> float:
        cycles = estimate_image_cycles(self.layer, tiling, self.device, self.position_counts)
        return cycles * self.image_count / self.device.multiprocessor_count

    def _count_tiles(self) -> int:
        return self.tiling.count_tiles(self.position_counts) * self.image_count

    def _count_weights(self) -> int:
        """Of one thread in one iteration."""
        blocking = self.tiling.blocking
        phase_count = prod([axis.config.inner_phases for axis in self.axes])
        return prod(blocking[:3]) * prod(blocking.block_taps) * phase_count

    def _count_vectors(self) -> int:
        vector_count = ceil_div(self._count_weights() * self.layer.scalar_bytes, 16)
        return vector_count * self.tiling.count_iterations(self.layer)

    def _count_terms(self, slice_count: int) -> int:
        """Of one thread's accumulator in a weight gradient."""
        thread_count = slice_count * THREAD_COUNT // self.lane_count
        return ceil_div(self._count_tiles(), thread_count) * prod(self.tiling.tile[:2])

    def _choose_slice_count(self) -> int:
        layer, iteration_count = self.layer, self.tiling.count_iterations(self.layer)
        slice_bytes = self.slice_size * layer.scalar_bytes
        resident_count = self.device.multiprocessor_count * self.tiling.resident_blocks
        if layer.is_weight_gradient:
            block_count = ceil_div(self.unit_count, self.lane_count) * iteration_count
            # A thread takes at least two tiles, to amortize the block's reduction.
            max_count = self._count_tiles() * self.lane_count // (2 * THREAD_COUNT)
            count = min(_WAVE_COUNT * resident_count // block_count, max_count)
            count = max(count, ceil_div(self._count_terms(1), MAX_UNFLUSHED_TERMS - 64))
            budget = SLICE_BUDGET_BYTES if self.has_fft_outputs else WEIGHT_BUDGET_BYTES
            return max(min(count, budget // slice_bytes), 1)
        warp_count = ceil_div(self._count_tiles() * self.unit_count, 32)
        # A warp that is alone on its scheduler takes about eight times its share of the cycles.
        iteration_cycles = estimate_warp_cycles(layer, self.tiling, self.device)[0]
        serial_launches = 8 * iteration_count * iteration_cycles / LAUNCH_CYCLES
        count = min(2 * resident_count // warp_count, SLICE_BUDGET_BYTES // slice_bytes)
        count = min(count, int(serial_launches), iteration_count)
        return ceil_div(iteration_count, ceil_div(iteration_count, count)) if count > 2 else 1

    def _make_params(self, operands: Operands, thread_count: int) -> DirectParams:
        layer, tiling, blocking = self.layer, self.tiling, self.tiling.blocking
        pairs = list(zip(self.position_counts, tiling.windows, strict=True))
        iteration_count = (
            self._count_tiles() if layer.is_weight_gradient else tiling.count_iterations(layer)
        )
        return DirectParams(
            operands.make_params(layer, self.geometry.batch, self.axes),
            make_divisor(ceil_div(layer.filter_count, blocking.filters)),
            make_divisor(layer.group_count // blocking.groups),
            make_divisor(layer.channel_count // blocking.channels),
            self.unit_count,
            self._vector_stride,
            make_divisor(self.lane_count),
            make_divisor(ceil_div(self.unit_count, self.lane_count)),
            tuple([make_divisor(axis.outer_phase_count) for axis in self.axes]),
            tuple([make_divisor(min(window.tile_step, count)) for count, window in pairs]),
            tuple([make_divisor(ceil_div(n, w.tile_size * w.tile_step)) for n, w in pairs]),
            make_divisor(self.geometry.batch),
            thread_count,
            iteration_count,
            ceil_div(iteration_count, self.slice_count),
            self.slice_count,
            any(count % (window.tile_size * window.tile_step) for count, window in pairs),
            self.has_fft_outputs,
        )

    def make_pack_launch(self, operands: Operands) -> Launch:
        layer, blocking = self.layer, self.tiling.blocking
        base = operands.make_config(layer, self.axes, TensorConfig(), TensorConfig())
        windows = [
            make_window(axis.config, 1, window.block_taps, window.tap_step, 1, 0)
            for axis, window in zip(self.axes, self.tiling.windows, strict=True)
        ]
        config = DirectConfig(base, tuple(windows), *blocking[:3], layer.is_source_last)
        thread_count = self.packed_bytes // layer.scalar_bytes
        return Launch(
            "pack_direct", layer.scalar_bytes, operands.is_wide(self.geometry), config,
            self._make_params(operands, thread_count), ceil_div(thread_count, THREAD_COUNT),
            THREAD_COUNT, 0, (Argument.SECOND, Argument.PACKED),
        )  # fmt: skip

    def _make_tensor_configs(self, operands: Operands) -> tuple[TensorConfig, TensorConfig]:
        layer, (groups, filters, channels, *_) = self.layer, self.tiling.blocking
        row, axis = self.tiling.windows[2], self.axes[2].config
        if layer.is_source_last:
            source = operands.source.make_config(layer.parts, TensorAxis.CHANNEL, groups * channels)
        else:
            source = operands.source.make_config(
                layer.parts, TensorAxis.WIDTH, self.tiling.tile.vector_length
            )
        if layer.is_output_last:
            filter_count = 0 if groups > 1 else layer.filter_count
            return source, operands.output.make_config(
                layer.parts, TensorAxis.CHANNEL, groups * filters, filter_count
            )
        is_adjacent = row.tile_step == 1 and axis.output_stride == axis.inner_phases
        # Tying the length to the source's keeps the variants few.
        length = self.tiling.tile.vector_length
        length = length * axis.inner_phases if is_adjacent and length > 1 else 1
        return source, operands.output.make_config(
            layer.parts, TensorAxis.WIDTH, length, row.tile_size * axis.inner_phases
        )

    def _choose_flush_interval(self, axes: list[AxisConfig]) -> int:
        blocking = self.tiling.blocking
        if self.layer.is_weight_gradient:
            is_flushed = self._count_terms(self.slice_count) > MAX_UNFLUSHED_TERMS
            term_count = prod(self.tiling.tile[:2])
        else:
            is_flushed = needs_flush(self.layer, axes)
            term_count = blocking.channels * prod(blocking.block_taps)
        return max(_FLUSH_TERMS // term_count, 1) * is_flushed

    def make_main_launch(self, operands: Operands) -> Launch:
        layer, tiling, blocking = self.layer, self.tiling, self.tiling.blocking
        source, output = self._make_tensor_configs(operands)
        row, planned_length = tiling.windows[2], tiling.tile.vector_length
        skew = self.axes[2].params.source_origin % planned_length
        row = make_window(
            self.axes[2].config, row.tile_size, row.block_taps, row.tap_step, planned_length, skew
        )
        iteration_count, is_gradient = tiling.count_iterations(layer), layer.is_weight_gradient
        flush_interval = self._choose_flush_interval([axis.config for axis in self.axes])
        config = DirectConfig(
            operands.make_config(layer, self.axes, source, output),
            (*tiling.windows[:2], row),
            *blocking[:3],
            layer.is_source_last,
            blocking.filters < layer.filter_count,
            iteration_count == 1,
            self.lane_count if is_gradient else 1,
            flush_interval,
            min(self.tiling.resident_blocks, 2)
            if is_gradient and flush_interval
            else self.tiling.resident_blocks,
            self.writes_partials and not is_gradient,
        )
        lane_blocks = ceil_div(self.unit_count, self.lane_count)
        if is_gradient:
            thread_count = lane_blocks * iteration_count * self.slice_count * THREAD_COUNT
        else:
            thread_count = self._count_tiles() * lane_blocks * self.lane_count * self.slice_count
        return Launch(
            "direct_weight_gradient" if is_gradient else "direct",
            layer.scalar_bytes,
            operands.is_wide(self.geometry) or thread_count >= MAX_NARROW_INDEX,
            config,
            self._make_params(operands, thread_count),
            ceil_div(thread_count, THREAD_COUNT),
            THREAD_COUNT,
            round_up(self._count_weights() * self.lane_count * layer.scalar_bytes, 16)
            * is_gradient,
        )

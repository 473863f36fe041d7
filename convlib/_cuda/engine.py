"""What the GPU's engines have in common, and the naive engine, which also adds their slices."""

from math import prod
from typing import NamedTuple

from .._common.geometry import Geometry
from .._common.integers import ceil_div, round_up
from .device_properties import LAUNCH_CYCLES, DeviceProperties
from .launch import Argument, Launch
from .operands import Operand, Operands, make_workspace_operand
from .params import AxisConfig, ConvolutionConfig, ConvolutionParams, TensorConfig
from .polyphase import Layer, get_output_sizes, plan_axis
from .structs import Divisor, Index, make_divisor

MAX_SLICE_COUNT = 2**24
_NAIVE_THREAD_COUNT = 128
# Enough threads for each multiprocessor to hide the latency of their loads.
_BUSY_THREAD_COUNT = 1024


class NaiveConfig(NamedTuple):
    base: ConvolutionConfig
    is_channels_last: bool  # the order of the outputs among the threads
    reads_partials: bool
    has_fft_outputs: bool


class NaiveParams(NamedTuple):
    base: ConvolutionParams
    element_count: Index
    term_count: Index
    lane_shift: int  # log2 of the threads for each element
    sizes: tuple[Divisor, ...]  # of the output
    output_channels: Divisor
    filters: Divisor  # of a group, in blocks of `block_filters`
    # The rest give the order of a weight gradient's elements.
    block_filters: Divisor
    inner_channels: Divisor
    taps: tuple[Divisor, ...]
    outer_channels: Divisor


class GpuEngine:
    """One problem's plan on one kernel. This base class is the naive kernel's."""

    algorithm = "plain"
    # A weight gradient's slices come in blocks of this many filters, with channels inside taps.
    # With one, they have the order of the weights.
    block_filters = 1

    def __init__(self, layer: Layer, geometry: Geometry, device: DeviceProperties) -> None:
        self.layer, self.geometry, self.device = layer, geometry, device
        self.axes = self.naive_axes = tuple(
            [plan_axis(axis, layer.is_transposed) for axis in geometry.axes_3d]
        )
        channel_count = layer.group_count * layer.filter_count
        self.output_shape = (geometry.batch, channel_count, *get_output_sizes(self.axes))
        self.result_count = (
            layer.weight_count if layer.is_weight_gradient else prod(self.output_shape)
        )
        self.slice_count = 1
        self.writes_partials = self.has_fft_outputs = False
        self.packed_bytes = 0
        self.packing: object = None  # all that the order of the packed weights depends on
        self.cycles = 0.0

    def __str__(self) -> str:
        return "up to a warp for each element"

    @property
    def term_count(self) -> int:
        """The products of one result."""
        if self.layer.is_weight_gradient:
            return self.output_shape[0] * prod(self.output_shape[2:])
        return self.layer.channel_count * prod(
            [axis.config.window_taps for axis in self.naive_axes]
        )

    @property
    def slice_size(self) -> int:
        if not self.layer.is_weight_gradient:
            return self.result_count
        filter_count = self.layer.filter_count
        return self.result_count // filter_count * round_up(filter_count, self.block_filters)

    @property
    def partial_bytes(self) -> int:
        slice_count = (self.slice_count + self.has_fft_outputs) * self.writes_partials
        return round_up(slice_count * self.slice_size * self.layer.scalar_bytes, 256)

    @property
    def is_partial_last(self) -> bool:
        return self.layer.is_output_last or self.layer.parts == 2

    @property
    def partials(self) -> Operand:
        """The first slice, at the start of the workspace."""
        layer = self.layer
        if not layer.is_weight_gradient:
            return make_workspace_operand(layer, self.output_shape, self.is_partial_last)
        shape = (self.output_shape[1], layer.channel_count, *[axis.taps for axis in layer.axes])
        return make_workspace_operand(layer, shape, False)

    def estimate_reduction_cycles(self, slice_count: int) -> float:
        """Of writing the slices and adding them. A weight gradient always does that."""
        cycles = self.device.estimate_dram_cycles(
            slice_count * self.slice_size * self.layer.scalar_bytes
        )
        return (
            cycles
            if self.layer.is_weight_gradient
            else 2 * (cycles + LAUNCH_CYCLES) * (slice_count > 1)
        )

    def make_pack_launch(self, operands: Operands) -> Launch:
        raise NotImplementedError

    def make_main_launch(self, operands: Operands) -> Launch:
        """The kernel that multiplies. `make_launches` chooses its arguments."""
        return self._make_naive_launch(operands, False)

    def make_launches(self, operands: Operands) -> list[Launch]:
        """All that follow the packing."""

        def bind_arguments(launch: Launch, workspace: Argument, destination: Argument) -> Launch:
            epilogue = (Argument.BIAS, Argument.RESIDUAL, Argument.ALPHA)
            return launch._replace(
                arguments=(Argument.FIRST, Argument.SECOND, workspace, destination, *epilogue)
            )

        if not self.writes_partials:
            return [bind_arguments(self.make_main_launch(operands), Argument.PACKED, Argument.OUT)]
        inputs = Operands(*operands[:3], fill=operands.fill, packed_start=operands.packed_start)
        if self.layer.is_weight_gradient:
            inputs = inputs._replace(weight=self.partials)
        else:
            inputs = inputs._replace(output=self.partials)
        return [
            bind_arguments(self.make_main_launch(inputs), Argument.PACKED, Argument.WORKSPACE),
            bind_arguments(
                self._make_naive_launch(operands, True), Argument.WORKSPACE, Argument.OUT
            ),
        ]

    def _make_naive_launch(self, operands: Operands, reads_partials: bool) -> Launch:
        layer, axes = self.layer, self.naive_axes
        is_gradient, is_blocked = layer.is_weight_gradient, self.block_filters > 1
        if is_gradient and reads_partials and not is_blocked:
            layer = layer._replace(parts=1)  # Slices in the weights' order need no reordering.
        output = TensorConfig(operands.output.format)
        config = operands.make_config(layer, axes, TensorConfig(operands.source.format), output)
        if reads_partials and not layer.is_transposed:  # Many layers then share one variant.
            config = config._replace(axes=(AxisConfig(),) * 3, source=TensorConfig())
        term_count = self.slice_count if reads_partials else self.term_count
        # Fewer lanes read slices in longer runs.
        busy_lanes = _BUSY_THREAD_COUNT * self.device.multiprocessor_count // self.slice_size
        lane_shift = max(min(busy_lanes, term_count // 2, 32), 1).bit_length() - 1
        channel_counts = [make_divisor(layer.channel_count), Divisor()][:: 1 if is_blocked else -1]
        params = NaiveParams(
            operands.make_params(layer, self.geometry.batch, axes),
            self.slice_size,
            term_count,
            lane_shift,
            tuple(map(make_divisor, self.output_shape[2:])),
            make_divisor(self.output_shape[1]),
            make_divisor(ceil_div(layer.filter_count, self.block_filters)),
            make_divisor(self.block_filters),
            channel_counts[0],
            tuple([make_divisor(axis.taps) for axis in layer.axes]),
            channel_counts[1],
        )
        is_last = self.is_partial_last and not is_gradient
        return Launch(
            "naive_weight_gradient" if is_gradient else "naive",
            layer.scalar_bytes,
            operands.is_wide(self.geometry),
            NaiveConfig(config, is_last, reads_partials, self.has_fft_outputs),
            params,
            ceil_div(self.slice_size << lane_shift, _NAIVE_THREAD_COUNT),
            _NAIVE_THREAD_COUNT,
        )

"""The launches of kernels/fft_*.cu. Strides are in bytes."""

from math import log2, prod
from typing import NamedTuple

from ..._common.aliases import Array, Shape
from ..._common.geometry import Mode
from ..._common.integers import ceil_div
from ..._common.problem import Primitive, Problem
from ..._fft.blocks import BlockPartition
from ..._fft.error_check import (
    ERROR_LIMITS,
    FIXED_POINT_BITS,
    GPU_MAX_SAFE_EXPONENT,
    GPU_SAFETY_FACTOR,
    MAX_ROUNDABLE_ERROR,
    STAGE_ROUNDINGS,
    UNIT_ROUNDOFF,
)
from ..._fft.segments import make_forward_geometry
from ..device_properties import DeviceProperties
from ..launch import Launch
from ..operands import Operand, make_operand
from ..params import Format
from ..structs import Index
from .workspace import STATISTICS_BYTES, THREAD_COUNT, BlockSizes, WorkspaceOffsets

_MIN_SCAN_BUDGET, _GRADIENT_SCAN_BUDGET = 256, 4096  # 32 and 512 products
_BUSY_THREAD_COUNT = 1024  # of one multiprocessor


def bound_error(sizes: BlockSizes) -> float:
    """Relative to the norms of a row and a filter. Real transforms take one more stage."""
    addition_count = sizes.term_count * (2 * sizes.limb_count - 1)
    stage_count = log2(sizes.segment_size) + 1
    return (GPU_SAFETY_FACTOR * STAGE_ROUNDINGS * stage_count + addition_count) * UNIT_ROUNDOFF


class SegmentedAxis(NamedTuple):
    """Element j < used_count of segment i has the coordinate ``(i * hop + j) * phase_count + phase
    - before``. The array holds the coordinates that are multiples of `spacing`."""

    phase_count: Index = 1
    segment_count: Index = 1
    hop: Index = 1
    used_count: Index = 1
    pad_before: Index = 0
    spacing: Index = 1
    size: Index = 1
    byte_stride: Index = 0
    mode: Index = Mode.ZEROS


class SegmentedArray(NamedTuple):
    """An array as segments, [group][position][column] or [group][column][position]. A position is
    an image with a phase and a segment on each axis. A column is a part and a channel."""

    first_segment: Index = 0  # among all that are transformed
    position_count: Index = 1
    column_count: Index = 1
    is_column_first: bool = False
    image_count: Index = 1  # that the array holds
    group_count: Index = 1
    channel_count: Index = 1
    start: Index = 0
    strides: tuple[Index, ...] = (0, 0, 0)  # of an image, a group and a channel
    axes: tuple[SegmentedAxis, ...] = (SegmentedAxis(),) * 3


class FftParams(NamedTuple):
    array: SegmentedArray
    shifts: tuple[Index, ...]  # log2 of a segment's lengths
    taps: tuple[Index, ...]  # how much of each length the weights use
    group_count: Index
    row_count: Index
    filter_count: Index
    term_count: Index
    bin_count: Index  # of a spectrum
    offsets: WorkspaceOffsets
    lane_count: Index  # the threads that share one sum over terms
    scan_budget: Index
    is_weight_gradient: bool
    fill: float
    error: float  # `bound_error`
    # The remaining fields are the constants of _fft/error_check.py.
    tolerances: tuple[float, ...]
    exact_range: float
    overall_tolerance: float
    max_roundable_error: float
    fixed_point_bits: int
    max_safe_exponent: int


def _get_byte_strides(operand: Operand) -> Shape:
    return tuple([stride * operand.format.byte_count for stride in operand.strides])


class BlockLaunches:
    """For `problem`, which is that of one of the `blocks`."""

    def __init__(self, blocks: BlockPartition, sizes: BlockSizes, problem: Problem) -> None:
        self.blocks, self.sizes, self.problem = blocks, sizes, problem
        self.geometry, self.overlaps = make_forward_geometry(problem), blocks.segments.overlaps
        self.is_weight_gradient = problem.primitive is Primitive.WEIGHT_GRADIENT
        # Axes without a transform go first, so that the last one has long lines.
        lengths = [overlap.length for overlap in self.overlaps]
        self.order = sorted(range(len(lengths)), key=lambda axis: lengths[axis] > 1)

    def _order_values(self, values: list[int], unit: int) -> Shape:
        return (*[unit] * (3 - len(values)), *[values[axis] for axis in self.order])

    def _order_axes(self, axes: list[SegmentedAxis], strides: Shape) -> tuple[SegmentedAxis, ...]:
        ordered = [axes[i]._replace(byte_stride=strides[i - len(axes)]) for i in self.order]
        return (*[SegmentedAxis()] * (3 - len(axes)), *ordered)

    def _segment_images(self, is_source: bool, operand: Operand) -> SegmentedArray:
        blocks, axes, strides = self.blocks, [], _get_byte_strides(operand)
        spacings = blocks.input_spacings if is_source else blocks.output_spacings
        sizes = operand.shape[-len(self.overlaps) :]
        columns = (self.geometry.axes, self.overlaps, blocks.segments.block[2:], spacings, sizes)
        for axis, (length, hop), count, spacing, size in zip(*columns, strict=True):
            segmented = SegmentedAxis(axis.dilation, count, hop, hop, 0, spacing, size)
            if is_source:
                segmented = segmented._replace(
                    used_count=length, pad_before=axis.pad_before, mode=axis.mode
                )
            axes.append(segmented)
        channel_count = blocks.group_channel_counts[not is_source]
        return SegmentedArray(
            position_count=self.sizes.term_count
            if self.is_weight_gradient
            else self.sizes.row_count,
            column_count=channel_count * self.problem.parts,
            is_column_first=self.is_weight_gradient,
            image_count=self.geometry.batch,
            group_count=self.geometry.groups,
            channel_count=channel_count,
            strides=(strides[0], channel_count * strides[1], strides[1]),
            axes=self._order_axes(axes, strides),
        )

    def _segment_weights(self, operand: Operand) -> SegmentedArray:
        """Both gradients have them transposed, and the input gradient also flipped."""
        _, groups, inner, outer, axes = self.geometry
        filter_stride, channel_stride, *tap_strides = _get_byte_strides(operand)
        strides = (filter_stride, outer * filter_stride, channel_stride)
        start, taps = 0, [axis.taps for axis in axes]
        if self.is_weight_gradient:
            inner, outer, strides = outer, inner, strides[::-1]
        elif self.blocks.is_input_gradient:
            strides = (channel_stride, inner * filter_stride, filter_stride)
            start = sum(
                (n - 1) * stride for n, stride in zip(taps, tap_strides[-len(taps) :], strict=True)
            )
            tap_strides = [-stride for stride in tap_strides]
        segmented = self._order_axes(
            [SegmentedAxis(used_count=n, size=n) for n in taps], tuple(tap_strides)
        )
        return SegmentedArray(
            0, outer, inner, False, outer, groups, inner, start, strides, segmented
        )

    def _make_launch(
        self, name: str, block_count: int, array: SegmentedArray = SegmentedArray(),  # noqa: B008
        format: Format = Format(), lane_count: int = 1, fill: float = 0.0,  # noqa: B008
    ) -> Launch:  # fmt: skip
        sizes = self.sizes
        shifts = self._order_values(
            [overlap.length.bit_length() - 1 for overlap in self.overlaps], 0
        )
        if self.is_weight_gradient:
            taps, budget = (
                self._order_values([each.hop for each in self.overlaps], 1),
                _GRADIENT_SCAN_BUDGET,
            )
        else:
            # A scan may cross its window, and compute about one product for every 256 taps.
            taps = self._order_values([axis.taps for axis in self.geometry.axes], 1)
            word_count = sizes.term_count * taps[0] * taps[1] * (ceil_div(taps[2], 64) + 1)
            budget = _MIN_SCAN_BUDGET + 3 * word_count
        limits = ERROR_LIMITS[sizes.scalar_bytes]
        params = FftParams._make((
            array, shifts, taps, *sizes[1:5], prod(sizes.spectrum_shape), sizes.offsets, lane_count,
            budget, self.is_weight_gradient, fill, bound_error(sizes),
            limits.tolerances, limits.exact_range, limits.overall_tolerance / self.problem.parts,
            MAX_ROUNDABLE_ERROR, FIXED_POINT_BITS, GPU_MAX_SAFE_EXPONENT,
        ))  # fmt: skip
        shared_bytes = THREAD_COUNT * STATISTICS_BYTES
        return Launch(
            name, sizes.scalar_bytes, True, format, params, block_count, THREAD_COUNT, shared_bytes
        )

    def _make_load(self, operand: Operand, array: SegmentedArray, fill: float) -> Launch:
        segment_count = self.sizes.group_count * array.position_count * array.column_count
        return self._make_launch(
            "fft_load", segment_count * self.sizes.chunk_count, array, operand.format, fill=fill
        )

    def make_loads(self, first: Array, second: Array) -> tuple[Launch, Launch]:
        source, operand, sizes = make_operand(first), make_operand(second), self.sizes
        weights = (
            self._segment_images(False, operand)
            if self.is_weight_gradient
            else self._segment_weights(operand)
        )
        weights = weights._replace(
            first_segment=sizes.group_count * sizes.row_count * sizes.term_count
        )
        inputs = self._segment_images(True, source)
        return self._make_load(source, inputs, self.problem.fill), self._make_load(
            operand, weights, 0.0
        )

    def make_splits(self) -> list[Launch]:
        launch = self._make_launch("fft_split", self.sizes.input_count * self.sizes.chunk_count)
        return [launch] * (self.sizes.limb_count - 1)

    def make_multiply(self, device: DeviceProperties) -> Launch:
        sum_count = self.sizes.output_count * prod(self.sizes.spectrum_shape)
        busy_lanes = _BUSY_THREAD_COUNT * device.multiprocessor_count // sum_count
        lane_count = (
            1 << max(min(busy_lanes, self.sizes.term_count // 4, THREAD_COUNT), 1).bit_length() - 1
        )
        return self._make_launch(
            "fft_multiply", ceil_div(sum_count, THREAD_COUNT // lane_count), lane_count=lane_count
        )

    def make_error_check(self, fft_outputs: Operand) -> Launch:
        array = (
            self._segment_weights(fft_outputs)
            if self.is_weight_gradient
            else self._segment_images(False, fft_outputs)
        )
        return self._make_launch(
            "fft_error_check", self.sizes.output_count * self.sizes.chunk_count, array
        )

"""A problem as a loop nest over four axes, from a source array to a destination array.

    pass             source (src)  destination (dst)
    forward          x             y
    input gradient   y             x
    weight gradient  x             y, which is read

A *position* is one iteration of an axis's output loop. An input gradient with stride S writes S
outputs at each position, one for each phase; the other passes have one output at each position.
A *tile* is the region of the destination that one task computes, and its *patch* is the region of
the source that it reads. A *block* is the groups, channels and filters of one task.
"""

from math import prod
from types import ModuleType
from typing import NamedTuple

from ..._common.integers import ceil_div, compute_polyphase_spacing, round_up
from ..._common.problem import Primitive, Problem, get_accumulator_dtype
from .cost_coefficients import COEFFICIENTS

BATCH, DEPTH, HEIGHT, WIDTH = range(4)
_L2_BYTES, _LLC_BYTES = 1 << 20, 32 << 20  # typical sizes of the second- and last-level caches
_L2_BUFFER_BYTES = 256 << 10  # the size of one buffer if all of a task's buffers are to fit in L2
# The workspace limit is 16 times the weights' size, and rewrites copy the weights up to 4 times.
_WORKSPACE_WEIGHT_RATIO = 12


class AxisTiling(NamedTuple):
    """The size of a tile along one axis, and the layout of its patch along that axis."""

    tile_size: int  # in outputs
    segment_count: int  # The patch consists of this many segments...
    segment_length: int  # ...of this many elements each...
    load_stride: int  # ...which are this many elements apart in the source.


class Dim(NamedTuple):
    """One axis of the loop nest."""

    axis_index: int  # in the arrays: BATCH, DEPTH, HEIGHT or WIDTH
    input_size: int  # of the source
    output_size: int  # of the destination
    taps: int
    stride: int
    dilation: int
    pad_before: int
    mode: int
    outputs_per_position: int
    phase_period: int  # Taps that are this far apart write the same outputs.
    # Taps that are `subfilter_period` apart read the patch `subfilter_dilation` positions apart.
    subfilter_period: int
    subfilter_dilation: int
    position_count: int
    halo: int  # the number of source positions that the taps add to a tile
    is_input_gradient: bool

    @property
    def phase_count(self) -> int:
        return min(self.taps, self.phase_period)

    @property
    def inputs_per_position(self) -> int:
        """The distance in source elements between adjacent positions."""
        return self.stride // self.outputs_per_position

    def count_tiles(self, tile_size: int) -> int:
        """A tile contains either whole positions or a part of one position."""
        if tile_size >= self.outputs_per_position:
            return ceil_div(self.output_size, tile_size)
        whole_count, remainder = divmod(self.output_size, self.outputs_per_position)
        tiles_per_position = ceil_div(self.outputs_per_position, tile_size)
        return whole_count * tiles_per_position + ceil_div(remainder, tile_size)

    def make_halo_tiling(self, position_count: int) -> AxisTiling:
        """Tiles of `position_count` positions whose patch is one segment, including the halo."""
        tile_size = min(position_count * self.outputs_per_position, self.output_size)
        if self.is_input_gradient:
            return AxisTiling(tile_size, 1, position_count + self.halo, 1)
        last = (position_count - 1) * self.subfilter_period
        last += (self.taps - 1) * self.subfilter_dilation
        return AxisTiling(tile_size, 1, last + 1, self.stride // self.subfilter_period)

    def make_tiling(self, position_count: int, *, is_contiguous: bool = False) -> AxisTiling:
        """Tiles of `position_count` positions with the smallest patch.

        If `is_contiguous`, adjacent positions read adjacent elements of the patch.
        """
        tiling, taps = self.make_halo_tiling(position_count), self.taps
        load_stride = self.inputs_per_position
        if is_contiguous and load_stride > tiling.load_stride:
            segment_count = min(taps, load_stride // tiling.load_stride)
            halo = (taps - 1) // segment_count * (self.dilation // tiling.load_stride)
            tiling = AxisTiling(tiling.tile_size, segment_count, position_count + halo, load_stride)
        if 4 * taps * position_count < 3 * tiling.segment_count * tiling.segment_length:
            return AxisTiling(tiling.tile_size, taps, position_count, load_stride)
        return tiling

    def estimate_unpadded_fraction(self) -> float:
        """The approximate fraction of the products that do not read zero padding."""
        if self.mode or self.taps == 1:
            return 1.0
        x_size, y_size = self.input_size, self.output_size
        if self.is_input_gradient:
            x_size, y_size = y_size, x_size
        unpadded_count = 0
        stop = self.taps * self.dilation - self.pad_before
        for offset in range(-self.pad_before, stop, self.dilation):
            last = min((x_size - 1 - offset) // self.stride, y_size - 1)
            unpadded_count += max(last + 1 - max(-(offset // self.stride), 0), 0)
        return unpadded_count / (self.taps * self.position_count)

    def compute_column_spacing(self, vector_length: int, position_count: int) -> tuple[int, int]:
        """Returns the distance between adjacent taps of a column, in taps and in vectors.

        A *column* is a set of taps that read the patch a whole number of vectors apart, so that the
        stencil reuses loaded vectors between them. A vector holds `vector_length` positions. If a
        strip of `position_count` positions is too short for that, each column has one tap.
        """
        tap_gap, vector_gap = compute_polyphase_spacing(vector_length, self.subfilter_dilation)
        tap_gap *= self.subfilter_period
        if tap_gap >= self.taps or 2 * vector_gap * vector_length > position_count:
            return round_up(self.taps, self.phase_period), 1
        return tap_gap, vector_gap

    def count_column_taps(self, vector_length: int) -> int:
        tap_gap, _ = self.compute_column_spacing(vector_length, self.position_count)
        return ceil_div(self.taps, tap_gap)


def _make_dims(problem: Problem) -> list[Dim]:
    batch = problem.geometry.batch
    is_input_gradient = problem.primitive is Primitive.INPUT_GRADIENT
    dims = [Dim(BATCH, batch, batch, 1, 1, 1, 0, 0, 1, 1, 1, 1, batch, 0, is_input_gradient)]
    for axis_index, axis in enumerate(problem.geometry.axes_3d, DEPTH):
        input_size, output_size, taps, stride, dilation, pad_before, mode = axis
        last_offset = (taps - 1) * dilation
        if is_input_gradient:
            input_size, output_size, outputs_per_position = output_size, input_size, stride
            halo = (last_offset - pad_before) // stride - -pad_before // stride
        else:
            # The stride of one output and the dilation of one tap do not affect the result.
            # Making stride and dilation equal keeps the patch dense.
            stride = dilation if output_size == 1 else stride
            dilation = stride if taps == 1 else dilation
            outputs_per_position, halo = 1, last_offset // stride
        period, gap = compute_polyphase_spacing(stride, dilation)
        dim = Dim(
            axis_index, input_size, output_size, taps, stride, dilation, pad_before, mode,
            outputs_per_position, period if is_input_gradient else 1, period, gap,
            ceil_div(output_size, outputs_per_position), halo, is_input_gradient,
        )  # fmt: skip
        dims.append(dim)
    return dims


class Loops:
    """The loop bounds of `problem` on the kernel module `module`.

    `channels` and `filters` count the source and destination channels of one group, in scalars: a
    complex channel counts twice.
    """

    def __init__(
        self, module: ModuleType, problem: Problem, workspace_budget_bytes: int | None = None
    ) -> None:
        """A rewrite passes the part of its `workspace_budget_bytes` that its buffers leave."""
        geometry = problem.geometry
        self.module, self.problem, self.parts = module, problem, problem.parts
        self.is_input_gradient = problem.primitive is Primitive.INPUT_GRADIENT
        self.is_weight_gradient = problem.primitive is Primitive.WEIGHT_GRADIENT
        self.dims = _make_dims(problem)
        self.causal_axis_indices = [4 - len(geometry.axes) + a for a in problem.causal_axes]
        self.groups = geometry.groups
        x = (geometry.group_inputs * problem.parts, problem.x_channels_last)
        y = (geometry.group_outputs * problem.parts, problem.y_channels_last)
        self.channels, self.src_channels_last = y if self.is_input_gradient else x
        self.filters, self.dst_channels_last = x if self.is_input_gradient else y
        self.position_count = self.taps = self.phase_count = 1
        for dim in self.dims:
            self.position_count *= dim.position_count
            self.taps *= dim.taps
            self.phase_count *= dim.phase_count
        self.reduction_size = self.channels * self.taps  # of a forward pass or input gradient
        self.product_count = self.position_count * self.groups * self.filters * self.reduction_size
        self.scalar_bytes = get_accumulator_dtype(problem.dtype).itemsize
        if workspace_budget_bytes is None:
            weight_bytes = prod(geometry.weight_shape) * problem.dtype.itemsize
            workspace_budget_bytes = _WORKSPACE_WEIGHT_RATIO * weight_bytes
        self.workspace_budget_bytes = workspace_budget_bytes
        self.l2_buffer_scalars = _L2_BUFFER_BYTES // self.scalar_bytes
        self.lanes: int = module.lanes
        # If true, Winograd's products use the dot-product micro-kernel, whose lanes are channels.
        self.has_few_filters = (
            2 * self.filters <= self.lanes <= self.channels and not self.is_weight_gradient
        )
        # If true, the GEMM micro-kernel can broadcast two channels with one load.
        self.supports_channel_pairs = (
            self.filters <= self.lanes
            and (self.scalar_bytes, self.channels % 2) == (4, 0)
            and not self.is_weight_gradient
        )
        self.max_panel_width: int = module.panel_vectors * module.lanes
        self.reduction_block_size: int = module.reduction_block_size
        self.coefficients = COEFFICIENTS[self.is_weight_gradient]

    def estimate_l2_miss_ratio(self, scalar_count: float) -> float:
        """The fraction of a buffer of `scalar_count` scalars that L2 evicts before its next use."""
        return min(max(1.5 * scalar_count * self.scalar_bytes / _L2_BYTES - 0.5, 0.0), 1.0)

    def estimate_llc_miss_ratio(self, scalar_count: float) -> float:
        """As `estimate_l2_miss_ratio`, for the last-level cache."""
        return self.estimate_l2_miss_ratio(scalar_count * (_L2_BYTES / _LLC_BYTES))

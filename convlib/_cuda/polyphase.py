"""Every pass as one correlation. On an axis, position n and window tap u read

    source[source_origin + shift + n * source_stride + u * source_dilation]

and position n gives ``output[output_origin + n * output_stride + phase]``.

A forward pass has one phase. An input gradient has `stride` of them, each of which is a stride-1
correlation of grad_output with a *subfilter*: the reversed taps that reach that phase.

    output   0 1 2 3 4 5        stride 2, taps a b c
    phase 0  .   .   .          subfilter c a
    phase 1    .   .   .        subfilter b

So no product meets an inserted zero. *Outer* phases go to different threads or tiles. *Inner*
phases share one window of the source, as further filters.
"""

from math import prod
from typing import NamedTuple

from .._common.aliases import Shape
from .._common.geometry import Axis, Geometry, Mode
from .._common.integers import ceil_div, compute_polyphase_spacing
from .._common.problem import Primitive, Problem, get_accumulator_dtype
from .params import AxisConfig, AxisParams, Multiply

# Vector loads need the padding modulo this, in units of the stride.
_MAX_VECTOR_LENGTH = 8
_HALF_MULTIPLIES = {"float16": Multiply.FLOAT16, "bfloat16": Multiply.BFLOAT16}


class Layer(NamedTuple):
    """All of a problem that does not change with the batch size or image size."""

    primitive: Primitive
    rank: int
    parts: int
    scalar_bytes: int  # of the accumulators
    element_bytes: int  # that the operands' scalars probably have
    multiply: Multiply | None  # None if tensor cores cannot take the operands
    group_count: int
    channel_count: int  # of the source, in one group and in scalars
    filter_count: int
    axes: tuple[Axis, ...]  # three, with sizes of one
    is_source_last: bool
    is_output_last: bool

    @property
    def is_transposed(self) -> bool:
        return self.primitive is Primitive.INPUT_GRADIENT

    @property
    def is_weight_gradient(self) -> bool:
        return self.primitive is Primitive.WEIGHT_GRADIENT

    @property
    def tap_count(self) -> int:
        return prod([axis.taps for axis in self.axes])

    @property
    def weight_count(self) -> int:
        return self.group_count * self.filter_count * self.channel_count * self.tap_count

    @property
    def has_one_row(self) -> bool:
        """Whether an image is a single row, or can be after `merge_axes`."""
        return self.rank == 1 or all(axis.taps * axis.stride == 1 for axis in self.axes)


class AxisPlan(NamedTuple):
    config: AxisConfig
    params: AxisParams
    position_count: int

    @property
    def outer_phase_count(self) -> int:
        return min(self.config.output_stride // self.config.inner_phases, self.params.output_size)


def _choose_multiply(problem: Problem) -> Multiply | None:
    has_constant = any(axis.mode is Mode.CONSTANT for axis in problem.geometry.axes)
    if (
        problem.precision == "strict"
        or has_constant
        or get_accumulator_dtype(problem.dtype).itemsize == 8
    ):
        return None
    if problem.operand_dtype == ("float32", "complex64")[problem.parts - 1]:
        return Multiply.TF32 if problem.precision == "tf32" else Multiply.SPLIT
    return _HALF_MULTIPLIES.get(problem.operand_dtype or "")


def get_layer(problem: Problem) -> Layer:
    geometry, parts, multiply = problem.geometry, problem.parts, _choose_multiply(problem)
    is_x_last, is_y_last = problem.x_channels_last, problem.y_channels_last
    # An image of one pixel has both layouts, so it follows the other image.
    if prod(geometry.input_shape[2:]) > prod(geometry.output_shape[2:]) == 1:
        is_y_last = is_x_last
    x, y = (geometry.group_inputs * parts, is_x_last), (geometry.group_outputs * parts, is_y_last)
    source, output = (y, x) if problem.primitive is Primitive.INPUT_GRADIENT else (x, y)
    scalar_bytes = get_accumulator_dtype(problem.dtype).itemsize
    axes = [
        axis._replace(
            size=1,
            outputs=1,
            dilation=axis.dilation if axis.taps > 1 else 1,
            pad_before=axis.pad_before % (axis.stride * _MAX_VECTOR_LENGTH),
        )
        for axis in geometry.axes_3d
    ]
    return Layer(
        problem.primitive, len(geometry.axes), parts, scalar_bytes,
        2 if problem.operand_dtype in _HALF_MULTIPLIES else scalar_bytes, multiply,
        geometry.groups, source[0], output[0], tuple(axes), source[1], output[1],
    )  # fmt: skip


def plan_axis(axis: Axis, is_transposed: bool, output_origin: int | None = None) -> AxisPlan:
    """The phases are inner ones if `output_origin` is given, which needs a dilation of one."""
    size, outputs, taps, stride, dilation, before, mode = axis
    dilation = dilation if taps > 1 else 1
    if not is_transposed:
        config = AxisConfig(taps, taps, stride, dilation, mode)
        return AxisPlan(config, AxisParams(size, outputs, -before), outputs)
    shift, skew = divmod(before + (output_origin or 0), stride)
    period, gap = compute_polyphase_spacing(stride, dilation)
    if output_origin is None or stride == 1:
        lag = ceil_div(taps, period) - 1
        phases = (1, min(period, taps), period, lag * period, skew, pow(gap, -1, period))
        window_taps, output_origin = lag + 1, 0
    else:
        lag = (taps - 1 - skew) // stride
        phases = (stride, 1, stride, skew + lag * stride, 0, 0)
        window_taps = lag + 1 + (skew > 0)
    return AxisPlan(
        AxisConfig(taps, window_taps, 1, gap, mode, stride, *phases),
        AxisParams(outputs, size, shift - lag * gap, output_origin, before),
        ceil_div(size - output_origin, stride),
    )


def merge_axes(geometry: Geometry) -> tuple[Geometry, int]:
    """Merges the last axes into one, as far as the layer is pointwise along them, so that rows are
    long and aligned. Also returns how many axes joined the width."""
    axes = geometry.axes
    count = 0
    while count < len(axes) and axes[-1 - count][1:6] == (axes[-1 - count].size, 1, 1, 1, 0):
        count += 1
    if count < 2:
        return geometry, 0
    width = prod([axis.size for axis in axes[-count:]])
    merged = (*axes[:-count], *[Axis(1, 1)] * (count - 1), Axis(width, width))
    return geometry._replace(axes=merged), count - 1


def get_alignment(max_length: int, *sizes: int) -> int:
    """The largest power of two, at most `max_length`, that divides every size."""
    length = 1 << max_length.bit_length() - 1
    for size in sizes:
        length = min(length, size & -size or length)
    return length


def get_output_sizes(axes: tuple[AxisPlan, ...]) -> Shape:
    return tuple([axis.params.output_size for axis in axes])

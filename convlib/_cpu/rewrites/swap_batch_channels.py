"""A forward pass as a weight gradient, and the reverse, on views of the same arrays.

    y[n, f, o] = sum over c, t of x[n, c, o * stride + t * dilation] * w[f, c, t]
    w[f, c, t] = sum over n, o of x[n, c, o * stride + t * dilation] * y[n, f, o]

Each equation becomes the other by swapping batch with channels, outputs with taps, and stride with
dilation. A weight gradient reads each operand once and tiles its reduction, which suits large
weights on few pixels. With a large stride, the taps are contiguous in x and the outputs are not.
"""

from collections.abc import Iterable, Sequence
from math import prod

from ..._common.aliases import Array
from ..._common.device import Device, Kernel
from ..._common.geometry import Axis, Geometry, Mode
from ..._common.integers import ceil_div
from ..._common.problem import Primitive, Problem
from ..plan.loops import Loops
from .rewrite import OptionalRewrite
from .unfused import UnfusedKernel, compute_accumulator_bytes, get_result_shape, split_first_axis


class SwapBatchChannels(OptionalRewrite):
    """It also applies to a pointwise input gradient, which is a forward pass."""

    def __init__(self, problem: Problem) -> None:
        batch, groups, channels, filters, axes = problem.geometry
        is_input_gradient = problem.primitive is Primitive.INPUT_GRADIENT
        is_weight_gradient = problem.primitive is Primitive.WEIGHT_GRADIENT
        if is_input_gradient:
            channels, filters = filters, channels
        # Images become channels, and one view can hold those of all groups only for a single image.
        self.call_count = 1 if batch == 1 and not is_input_gradient else groups
        self.buffer_bytes = compute_accumulator_bytes(problem)
        swapped_axes = tuple(map(Axis.swap_taps_and_outputs, axes))
        subproblem = problem._replace(
            primitive=Primitive.FORWARD if is_weight_gradient else Primitive.WEIGHT_GRADIENT,
            geometry=Geometry(channels, groups // self.call_count, batch, filters, swapped_axes),
            x_channels_last=False,
            y_channels_last=is_input_gradient,
            batch_last=problem.x_channels_last and not is_input_gradient,
            is_packed=False,
        )
        super().__init__(problem, [subproblem])

    @classmethod
    def match_problem(cls, loops: Loops) -> "SwapBatchChannels | None":
        problem, axes = loops.problem, loops.problem.geometry.axes
        if problem.parts > 1 or any(axis.mode is Mode.CONSTANT for axis in axes):
            return None
        if loops.channels == loops.filters == loops.taps == 1:  # `EpilogueKernel` would recurse.
            return None
        if loops.is_input_gradient and any(axis != Axis(axis.size, axis.size) for axis in axes):
            return None
        return cls(problem)

    def estimate_cycles(self, loops: Loops) -> float:
        c, geometry = loops.coefficients, self.problem.geometry
        cycles = c.rewrite_call + c.rewrite_inner_call * self.call_count
        if loops.src_channels_last:
            # The call for a group reads every cache line of x that contains one of its channels.
            read_count = min(self.call_count, loops.lanes / loops.channels + 1)
            reloaded_lines = max(read_count - 1, 0) * prod(geometry.input_shape) / loops.lanes
            cycles += c.swap_batch_reload * reloaded_lines
        weight_count = prod(geometry.weight_shape)
        cycles += c.swap_batch_llc_miss * weight_count * loops.estimate_llc_miss_ratio(weight_count)
        if self.subproblems[0].batch_last or (loops.is_input_gradient and loops.dst_channels_last):
            cycles += c.swap_batch_scatter * weight_count
        if loops.is_input_gradient and loops.src_channels_last:  # Each block transposes y.
            y_count = loops.position_count * loops.groups * loops.channels
            cycles += c.swap_batch_transpose * (y_count * ceil_div(loops.filters, 128))
        return float(cycles + c.swap_batch_result * prod(get_result_shape(self.problem)))

    def make_kernel(self, device: Device, kernels: Sequence[Kernel]) -> Kernel:
        return _SwapBatchChannelsKernel(device, self, *kernels)


class _SwapBatchChannelsKernel(UnfusedKernel):
    def __init__(self, device: Device, rewrite: SwapBatchChannels, kernel: Kernel) -> None:
        super().__init__(device, rewrite.problem, kernel, rewrite.call_count)
        self.inner_batch = rewrite.subproblems[0].geometry.batch

    def __str__(self) -> str:
        return f"{self.kernel}, with batch and channels swapped"

    def iterate_calls(
        self, first: Array, second: Array, accumulators: Array
    ) -> Iterable[tuple[Array, Array, Array]]:
        call_count, primitive = self.call_count, self.problem.primitive
        x = first.reshape(len(first), -1, self.inner_batch, *first.shape[2:])
        x = (x.swapaxes(0, 1) if call_count > 1 or len(first) > 1 else x).swapaxes(1, 2)
        if primitive is Primitive.WEIGHT_GRADIENT:
            second = split_first_axis(second.swapaxes(0, 1), call_count)
            results = split_first_axis(accumulators, call_count).swapaxes(1, 2)
        else:
            second = split_first_axis(second, call_count)
            second = second.swapaxes(1, 2) if primitive is Primitive.FORWARD else second
            results = split_first_axis(accumulators.swapaxes(0, 1), call_count)
        return zip(x, second, results, strict=True)

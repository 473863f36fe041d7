"""An input gradient with y as the weights and w as the source, on views of the same arrays.

    x[n, c, o * stride + t * dilation - pad_before] += y[n, f, o] * w[f, c, t]

The equation is unchanged by swapping batch with channels, outputs with taps, and stride with
dilation. An engine multiplies every tap for every element of x, so if there are more taps than
outputs, most products of the original problem are with zeros beyond the edge of y.
"""

from collections.abc import Iterable, Sequence
from math import prod

from ..._common.aliases import Array
from ..._common.device import Device, Kernel
from ..._common.geometry import Axis, Geometry, Mode
from ..._common.problem import Problem
from ..plan.loops import Loops
from .rewrite import OptionalRewrite
from .unfused import UnfusedKernel, compute_accumulator_bytes, split_first_axis


class SwapGradientOperands(OptionalRewrite):
    requires_finite_operand = True  # The inner kernel multiplies y by zeros beyond the edge of w.

    def __init__(self, problem: Problem) -> None:
        batch, self.call_count, channels, filters, axes = problem.geometry
        self.buffer_bytes = compute_accumulator_bytes(problem)
        swapped_axes = tuple(map(Axis.swap_taps_and_outputs, axes))
        subproblem = problem._replace(
            geometry=Geometry(channels, 1, batch, filters, swapped_axes),
            x_channels_last=False,
            y_channels_last=False,
            operand_dtype=None,
            is_packed=False,
        )
        super().__init__(problem, [subproblem])

    @classmethod
    def match_problem(cls, loops: Loops) -> "SwapGradientOperands | None":
        axes = loops.problem.geometry.axes
        if (
            not loops.is_input_gradient
            or prod([axis.outputs * axis.stride / (axis.taps * axis.dilation) for axis in axes])
            >= 1
            or loops.parts > 1
            or any(axis.mode is not Mode.ZEROS for axis in axes)
        ):
            return None
        return cls(loops.problem)

    def estimate_cycles(self, loops: Loops) -> float:
        """The subproblem's estimate assumes contiguous channels-first arrays; this corrects it."""
        c, geometry = loops.coefficients, self.problem.geometry
        weight_count = prod(geometry.weight_shape)
        cycles = c.swap_gradient_element * (weight_count + prod(geometry.output_shape))
        if loops.dst_channels_last:
            cycles += c.swap_gradient_scatter * (weight_count + prod(geometry.input_shape))
        product_count = self.call_count * Loops(loops.module, self.subproblems[0]).product_count
        cycles += c.swap_gradient_product * (product_count / loops.lanes)
        return float(cycles + c.rewrite_call + c.rewrite_inner_call * self.call_count)

    def make_kernel(self, device: Device, kernels: Sequence[Kernel]) -> Kernel:
        return _SwapGradientOperandsKernel(device, self.problem, kernels[0], self.call_count)


class _SwapGradientOperandsKernel(UnfusedKernel):
    def __str__(self) -> str:
        return f"{self.kernel}, with the gradient's operands swapped"

    def iterate_calls(
        self, first: Array, second: Array, accumulators: Array
    ) -> Iterable[tuple[Array, Array, Array]]:
        w = split_first_axis(second, self.call_count).swapaxes(1, 2)
        y = split_first_axis(first.swapaxes(0, 1), self.call_count)
        x = split_first_axis(accumulators.swapaxes(0, 1), self.call_count)
        return zip(w, y, x, strict=True)

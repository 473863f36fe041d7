"""A weight gradient with few filters and no padding, as one pointwise weight gradient for each tap.

x and y are swapped, so the vector lanes hold channels, and each call reads x once in memory order.
"""

from collections.abc import Sequence

import numpy as np

from ..._common.aliases import Array
from ..._common.device import Device, Kernel
from ..._common.epilogue import Epilogue
from ..._common.geometry import Axis, Geometry
from ..._common.problem import Problem
from ..._rewrites.buffers import ensure_workspace
from ..._rewrites.rewrite import RewriteKernel
from ..plan.loops import Loops
from .rewrite import OptionalRewrite


def _has_padding(axis: Axis) -> bool:
    return axis.pad_before > 0 or axis.reach - axis.pad_before > axis.size


class SwapWgradOperands(OptionalRewrite):
    def __init__(self, problem: Problem) -> None:
        batch, _, channels, filters, axes = problem.geometry
        self.call_count = problem.geometry.taps
        pointwise_axes = tuple(Axis(axis.outputs, axis.outputs) for axis in axes)
        subproblem = problem._replace(
            geometry=Geometry(batch, 1, filters, channels, pointwise_axes),
            x_channels_last=problem.y_channels_last,
            y_channels_last=problem.x_channels_last,
        )
        super().__init__(problem, [subproblem])

    @classmethod
    def match_problem(cls, loops: Loops) -> "SwapWgradOperands | None":
        if (
            not loops.is_weight_gradient
            or max(loops.parts, loops.groups) > 1
            or loops.filters >= loops.channels
            or any(map(_has_padding, loops.problem.geometry.axes))
        ):
            return None
        return cls(loops.problem)

    def estimate_cycles(self, loops: Loops) -> float:
        c, miss_ratio = loops.coefficients, loops.estimate_l2_miss_ratio
        # The subproblem's estimate assumes that x is contiguous and is read only once.
        x_count = loops.position_count * loops.channels
        is_strided = self.problem.geometry.axes[-1].stride > 1 and not loops.src_channels_last
        read_cycles = c.swap_wgrad_reload * miss_ratio(x_count) + c.copy_element * is_strided
        cycles = c.rewrite_call + c.rewrite_inner_call * self.call_count
        cycles += read_cycles * (self.call_count * x_count)
        if loops.taps > 1 and not (loops.src_channels_last or loops.dst_channels_last):
            # Each call writes a single element in every cache line of the result.
            weight_count = loops.filters * loops.reduction_size
            write_cycles = c.copy_element + c.swap_wgrad_l2_miss * miss_ratio(weight_count)
            cycles += weight_count * write_cycles
        return float(cycles)

    def make_kernel(self, device: Device, kernels: Sequence[Kernel]) -> Kernel:
        return _SwapWgradOperandsKernel(device, self.problem.geometry.axes, *kernels)


class _SwapWgradOperandsKernel(RewriteKernel):
    def __init__(self, device: Device, axes: tuple[Axis, ...], kernel: Kernel) -> None:
        super().__init__(device, kernel)
        self.axes = axes

    def __str__(self) -> str:
        return f"{self.kernel}, tap by tap with the operands swapped"

    @property
    def workspace_bytes(self) -> int:
        return self.kernel.workspace_bytes

    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        workspace = ensure_workspace(self.device, workspace, self.workspace_bytes)
        residual = epilogue.residual
        for taps in np.ndindex(out.shape[2:]):
            x_slices, tap_index = [], (..., *[slice(tap, tap + 1) for tap in taps])
            for tap, axis in zip(taps, self.axes, strict=True):
                start = tap * axis.dilation - axis.pad_before
                x_slices.append(slice(start, start + axis.outputs * axis.stride, axis.stride))
            x, result = first[(..., *x_slices)], out[tap_index].swapaxes(0, 1)
            tap_residual = None if residual is None else residual[tap_index].swapaxes(0, 1)
            self.kernel.run(second, x, result, Epilogue(residual=tap_residual), workspace)

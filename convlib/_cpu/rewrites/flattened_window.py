"""A forward pass with one output position, with channels and taps flattened into one axis.

Each image then multiplies the weights as a vector multiplies a matrix, as in a step of a causal
decoder. Under `SwapBatchChannels`, the stencil reads each filter in place, as one contiguous row.
Packing would cost more than the products, since each weight is used only once for each image.
"""

from collections.abc import Sequence

import numpy as np

from ..._common.aliases import Array
from ..._common.device import Device, Kernel
from ..._common.epilogue import Epilogue
from ..._common.geometry import Axis, Geometry
from ..._common.problem import Primitive, Problem, get_accumulator_dtype
from ..._rewrites.buffers import allocate_buffer, compute_buffer_bytes, ensure_workspace
from ..._rewrites.rewrite import RewriteKernel
from ..plan.loops import Loops
from .rewrite import OptionalRewrite

_MAX_BATCH = 4  # More images amortize packing the weights.


class FlattenedWindow(OptionalRewrite):
    def __init__(self, problem: Problem) -> None:
        batch, _, channels, filters, _ = problem.geometry
        length = channels * problem.geometry.taps
        dtype = get_accumulator_dtype(problem.dtype)
        # An operand is copied only if it is not contiguous.
        self.buffer_bytes = compute_buffer_bytes(dtype, (batch, length), (filters, length))
        subproblem = problem._replace(
            geometry=Geometry(batch, 1, 1, filters, (Axis(length, 1, length),)),
            x_channels_last=False,
            y_channels_last=False,
            causal_axes=(),
            fill=0.0,
        )
        super().__init__(problem, [subproblem])

    @classmethod
    def match_problem(cls, loops: Loops) -> "FlattenedWindow | None":
        problem = loops.problem
        if (
            problem.primitive is not Primitive.FORWARD
            or problem.is_packed
            or max(loops.parts, loops.groups) > 1
            or loops.channels == 1
            or problem.geometry.batch > min(_MAX_BATCH, loops.filters)
            or any(
                axis.outputs > 1 or axis.pad_before or axis.extent > axis.size
                for axis in problem.geometry.axes
            )
        ):
            return None
        return cls(problem)

    def estimate_cycles(self, loops: Loops) -> float:
        return float(loops.coefficients.rewrite_call)

    def make_kernel(self, device: Device, kernels: Sequence[Kernel]) -> Kernel:
        return _FlattenedWindowKernel(device, self, *kernels)


class _FlattenedWindowKernel(RewriteKernel):
    def __init__(self, device: Device, rewrite: FlattenedWindow, kernel: Kernel) -> None:
        super().__init__(device, kernel)
        axes, self.buffer_bytes = rewrite.problem.geometry.axes, rewrite.buffer_bytes
        self.compute_dtype = get_accumulator_dtype(rewrite.problem.dtype)
        self.window_index = (..., *[slice(0, axis.extent, axis.dilation) for axis in axes])
        self.result_index = (..., *[0] * (len(axes) - 1))
        self.channels_last_order = (0, *range(2, len(axes) + 2), 1)

    def __str__(self) -> str:
        return f"{self.kernel}, on a flattened window"

    @property
    def workspace_bytes(self) -> int:
        return self.kernel.workspace_bytes + self.buffer_bytes

    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        operands = [first[self.window_index], second]
        if not second.flags.c_contiguous and second.strides[1] == second.itemsize:
            operands = [operand.transpose(self.channels_last_order) for operand in operands]
        rows = []
        for operand in operands:
            if not operand.flags.c_contiguous:
                workspace = ensure_workspace(self.device, workspace, self.workspace_bytes)
                copy, workspace = allocate_buffer(
                    workspace, operand.shape, self.compute_dtype, False
                )
                with np.errstate(all="ignore"):
                    copy[...] = operand
                operand = copy
            rows.append(operand.reshape(len(operand), 1, -1))
        if epilogue.residual is not None:
            epilogue = epilogue._replace(residual=epilogue.residual[self.result_index])
        self.kernel.run(rows[0], rows[1], out[self.result_index], epilogue, workspace)

"""The correction for NaN and infinity, for a kernel that needs a finite first operand.

Such a kernel multiplies its first operand by zeros that are not part of the problem, so a NaN or an
infinity would spread beyond its window. The correction first computes the result with those values
clamped to the largest finite number. For each combination of the two operands' signs, it then adds
a convolution of indicator arrays, scaled so that each product overflows to the infinity of that
sign. NaN, and a zero in the second operand, count as both signs, and so they produce NaN.
"""

from itertools import product

import numpy as np

from ..._common.aliases import Array
from ..._common.device import Kernel
from ..._common.epilogue import Epilogue
from ..._common.problem import Problem, get_accumulator_dtype
from ..._rewrites.buffers import allocate_buffer, compute_buffer_bytes, ensure_workspace
from ..._rewrites.rewrite import RewriteKernel
from .unfused import UnfusedKernel


def compute_correction_bytes(problem: Problem) -> int:
    """The workspace that the correction adds: one copy of each operand."""
    geometry = problem.geometry
    x, w, y = geometry.input_shape, geometry.weight_shape, geometry.output_shape
    operand_shapes = ((x, w), (y, w), (x, y))[problem.primitive]
    return compute_buffer_bytes(get_accumulator_dtype(problem.dtype), *operand_shapes)


def _write_indicator(out: Array, array: Array, sign: int, threshold: float, value: float) -> None:
    """``out = where(sign * array < threshold, 0, value)``, without temporary arrays."""
    out[...] = array
    out *= sign
    np.less(out, threshold, out=out)
    out -= 1
    out *= -value


class _CorrectedKernel(RewriteKernel):
    kernel: UnfusedKernel

    def __init__(self, kernel: UnfusedKernel) -> None:
        super().__init__(kernel.device, kernel)
        self.correction_bytes = compute_correction_bytes(kernel.problem)

    def __str__(self) -> str:
        return str(self.kernel)

    @property
    def workspace_bytes(self) -> int:
        return self.kernel.workspace_bytes + self.correction_bytes

    @np.errstate(all="ignore")
    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        kernel, dtype = self.kernel, self.kernel.compute_dtype
        if np.isfinite(first.sum(dtype=dtype)):
            kernel.run(first, second, out, epilogue, workspace)
            return
        workspace = ensure_workspace(self.device, workspace, self.workspace_bytes)
        accumulators, workspace = kernel.allocate_accumulators(workspace, out.shape)
        first_copy, workspace = allocate_buffer(workspace, first.shape, dtype, False)
        second_copy, workspace = allocate_buffer(workspace, second.shape, dtype, False)
        max_finite = np.finfo(dtype).max
        first_copy[...] = first
        np.fmin(first_copy, max_finite, out=first_copy)
        np.fmax(first_copy, -max_finite, out=first_copy)
        kernel.compute_accumulators(first_copy, second, accumulators, workspace)
        for first_sign, second_sign in product((1, -1), repeat=2):
            _write_indicator(first_copy, first, first_sign, np.inf, first_sign * max_finite)
            _write_indicator(second_copy, second, second_sign, 0, second_sign * max_finite)
            kernel.compute_accumulators(
                first_copy, second_copy, accumulators, workspace, accumulate=True
            )
        kernel.epilogue_kernel.run(accumulators, out, epilogue, workspace)


def add_nonfinite_correction(kernel: Kernel) -> Kernel:
    assert isinstance(kernel, UnfusedKernel), "the correction must precede the epilogue"
    return _CorrectedKernel(kernel)

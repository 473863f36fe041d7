"""A weight gradient as two halves along the axis with the most taps.

It has no cost, because the planner uses it only if every candidate exceeds the workspace limit.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from ..._common.aliases import Array
from ..._common.device import Device, Kernel
from ..._common.epilogue import Epilogue
from ..._common.problem import Problem, get_accumulator_dtype
from ..._rewrites.rewrite import Rewrite, RewriteKernel


class SplitTaps(Rewrite):
    def __init__(self, problem: Problem) -> None:
        axes = problem.geometry.axes
        axis_index = max(range(len(axes)), key=lambda a: axes[a].taps)
        axis = axes[axis_index]
        subproblems, self.result_indices = [], []
        for start, stop in ((0, axis.taps // 2), (axis.taps // 2, axis.taps)):
            pad_before = axis.pad_before - start * axis.dilation
            half = axis._replace(taps=stop - start, pad_before=pad_before)
            half_axes = (*axes[:axis_index], half, *axes[axis_index + 1 :])
            subproblems.append(problem._replace(geometry=problem.geometry._replace(axes=half_axes)))
            self.result_indices.append((slice(None),) * (2 + axis_index) + (slice(start, stop),))
        super().__init__(problem, subproblems)

    def make_kernel(self, device: Device, kernels: Sequence[Kernel]) -> Kernel:
        return _SplitTapsKernel(device, self, kernels)


class _SplitTapsKernel(RewriteKernel):
    def __init__(self, device: Device, rewrite: SplitTaps, kernels: Sequence[Kernel]) -> None:
        super().__init__(device, kernels[0])
        self.rewrite, self.kernels = rewrite, kernels

    def __str__(self) -> str:
        return f"{self.kernel}, for half of the taps at a time"

    @property
    def workspace_bytes(self) -> int:
        problem = self.rewrite.problem
        scalar_count = prod(problem.geometry.weight_shape) * problem.parts**2
        result_bytes = scalar_count * get_accumulator_dtype(problem.dtype).itemsize
        return result_bytes + max(kernel.workspace_bytes for kernel in self.kernels)

    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        result = np.empty_like(out)  # `out` must not change if the second half raises MemoryError.
        for kernel, index in zip(self.kernels, self.rewrite.result_indices, strict=True):
            half_epilogue = epilogue.select_region(slice(None), index)
            kernel.run(first, second, result[index], half_epilogue, None)
        out[...] = result

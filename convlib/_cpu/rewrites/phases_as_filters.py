"""A strided input gradient with few filters, whose phases along the last axis become filters.

With stride S and M * S taps, output j * S + q multiplies tap m * S + q by source element j - m, for
every phase q. So filter f and phase q are filter f * S + q of a problem with stride 1, which fills
the dense engine's vectors. The inner kernel must be built with `phases`, so that it stores each
filter in its phase of the original destination.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from ..._common.aliases import Array
from ..._common.device import Device, Kernel, Packed
from ..._common.epilogue import Epilogue
from ..._common.geometry import Axis, Mode
from ..._common.problem import Problem, get_accumulator_dtype
from ..._rewrites.rewrite import RewriteKernel
from ..plan.loops import Loops
from .rewrite import OptionalRewrite


class PhasesAsFilters(OptionalRewrite):
    def __init__(self, problem: Problem) -> None:
        geometry = problem.geometry
        *leading_axes, (size, outputs, taps, stride, _, pad_before, _) = geometry.axes
        self.phase_count = stride
        last = Axis(size // stride, outputs, taps // stride, pad_before=pad_before // stride)
        geometry = geometry._replace(
            group_inputs=geometry.group_inputs * stride, axes=(*leading_axes, last)
        )
        super().__init__(problem, [problem._replace(geometry=geometry, x_channels_last=True)])

    @classmethod
    def match_problem(cls, loops: Loops) -> "PhasesAsFilters | None":
        if not loops.is_input_gradient or loops.filters >= loops.lanes or loops.parts > 1:
            return None
        size, _, taps, stride, dilation, pad_before, mode = loops.problem.geometry.axes[-1]
        if stride == 1 or dilation > 1 or mode is not Mode.ZEROS:
            return None
        return None if size % stride or taps % stride or pad_before % stride else cls(loops.problem)

    def estimate_cycles(self, loops: Loops) -> float:
        """The cost of storing the result in short runs, and of copying the weights."""
        c, geometry = loops.coefficients, self.problem.geometry
        scalar_count = prod(geometry.input_shape)
        scalar_count += 0 if self.problem.is_packed else prod(geometry.weight_shape)
        return float(c.phases_call + c.phases_copy * scalar_count)

    def make_kernel(self, device: Device, kernels: Sequence[Kernel]) -> Kernel:
        return _PhasesAsFiltersKernel(device, self, *kernels)


class _PhasesAsFiltersKernel(RewriteKernel):
    def __init__(self, device: Device, rewrite: PhasesAsFilters, kernel: Kernel) -> None:
        super().__init__(device, kernel)
        problem, self.phase_count = rewrite.problem, rewrite.phase_count
        self.compute_dtype = get_accumulator_dtype(problem.dtype)
        self.weight_bytes = prod(problem.geometry.weight_shape) * self.compute_dtype.itemsize

    def __str__(self) -> str:
        return f"{self.kernel}, with {self.phase_count} phases as filters"

    @property
    def workspace_bytes(self) -> int:
        return self.kernel.workspace_bytes + self.weight_bytes

    @property
    def packing(self) -> str | None:
        return (inner := self.kernel.packing) and f"{inner}, {self.phase_count} phases"

    def pack(self, weight: Array) -> Packed:
        reordered = self._reorder_weight(weight, None)
        packed = self.kernel.pack(reordered)
        return packed._replace(nbytes=packed.nbytes + reordered.nbytes)

    def _reorder_weight(self, weight: Array, workspace: Array | None) -> Array:
        """The subproblem's weight, in the first `weight_bytes` of `workspace` if there is one."""
        phased = weight.reshape(*weight.shape[:-1], -1, self.phase_count)
        phased = phased.transpose(0, 1, weight.ndim, *range(2, weight.ndim))
        if workspace is not None:  # Otherwise the final `reshape` allocates the copy.
            copy = workspace[: self.weight_bytes].view(self.compute_dtype).reshape(phased.shape)
            with np.errstate(all="ignore"):
                copy[...] = phased
            phased = copy
        return phased.reshape(len(weight), -1, *phased.shape[3:])

    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        weight = second if isinstance(second, Packed) else self._reorder_weight(second, workspace)
        workspace = None if workspace is None else workspace[self.weight_bytes :]
        if epilogue.bias is not None:
            epilogue = epilogue._replace(bias=epilogue.bias.repeat(self.phase_count))
        self.kernel.run(first, weight, out, epilogue, workspace)

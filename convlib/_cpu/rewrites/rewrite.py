"""The interface of the rewrites among which the CPU planner chooses by cost."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from ..._common.device import Device, Kernel
from ..._rewrites.rewrite import Rewrite
from ..plan.loops import Loops
from .nonfinite import add_nonfinite_correction, compute_correction_bytes


class OptionalRewrite(Rewrite):
    # If true, `make_kernel` returns an `UnfusedKernel` that is correct only if its first operand is
    # finite. `build_kernel` then adds the correction for NaN and infinity.
    requires_finite_operand: ClassVar[bool] = False
    call_count = 1  # how many times one call runs the kernel of each subproblem
    buffer_bytes = 0  # the part of the workspace budget that the rewrite's own buffers consume

    @classmethod
    @abstractmethod
    def match_problem(cls, loops: Loops) -> "OptionalRewrite | None":
        """The rewrite of ``loops.problem``, or None if it does not apply."""

    @abstractmethod
    def estimate_cycles(self, loops: Loops) -> float:
        """The cost in addition to that of the subproblems, by the conventions of plan/costs.py."""

    def make_inner_loops(self, loops: Loops) -> list[Loops]:
        """The loops of each subproblem, with the remainder of the workspace budget of `loops`."""
        budget_bytes = loops.workspace_budget_bytes - self.buffer_bytes
        if self.requires_finite_operand:
            budget_bytes -= compute_correction_bytes(self.problem)
        return [Loops(loops.module, problem, budget_bytes) for problem in self.subproblems]

    def build_kernel(self, device: Device, kernels: Sequence[Kernel]) -> Kernel:
        """`make_kernel`, corrected so that it supports all operands."""
        kernel = self.make_kernel(device, kernels)
        return add_nonfinite_correction(kernel) if self.requires_finite_operand else kernel

"""The interface of a rewrite, which computes one problem with the kernels of other problems."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from .._common.device import BaseKernel, Device, Kernel
from .._common.problem import Problem


class Rewrite(ABC):
    """`problem` in terms of `subproblems`. Creating a rewrite plans no kernel."""

    def __init__(self, problem: Problem, subproblems: Sequence[Problem]) -> None:
        self.problem, self.subproblems = problem, subproblems

    @abstractmethod
    def make_kernel(self, device: Device, kernels: Sequence[Kernel]) -> Kernel:
        """The kernel for `problem`, given one kernel for each of `subproblems`."""


class RewriteKernel(BaseKernel, ABC):
    """The base class of the kernels of rewrites. `kernel` is the inner kernel, or the first one."""

    def __init__(self, device: Device, kernel: Kernel) -> None:
        self.device, self.kernel, self.algorithm = device, kernel, kernel.algorithm

    @property
    @abstractmethod
    def workspace_bytes(self) -> int: ...

    @property
    def reserved_bytes(self) -> int:
        return self.workspace_bytes


def plan_rewrite(
    device: Device, rewrite: Rewrite, plan_subproblem: Callable[[Problem], Kernel]
) -> Kernel:
    return rewrite.make_kernel(device, list(map(plan_subproblem, rewrite.subproblems)))

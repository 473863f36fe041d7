"""The rewrites that all devices share. They reduce a problem to the cases that `Problem` lists."""

from functools import partial

from .._common.device import Device, Kernel
from .._common.problem import Problem
from .borders import FoldedBorders, needs_folding
from .complex import ComplexAsReal
from .rewrite import plan_rewrite


def _plan_real_kernel(device: Device, problem: Problem) -> Kernel:
    if needs_folding(problem):
        return plan_rewrite(device, FoldedBorders(problem), device.plan)
    return device.plan(problem)


def plan_kernel(device: Device, problem: Problem, conjugate: bool) -> Kernel:
    """The kernel for any `problem`. If `conjugate`, it conjugates the weight or its gradient."""
    if problem.parts == 1:
        return _plan_real_kernel(device, problem)
    rewrite = ComplexAsReal(problem, conjugate)
    return plan_rewrite(device, rewrite, partial(_plan_real_kernel, device))

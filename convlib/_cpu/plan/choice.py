"""The choice of algorithm on the CPU, from the geometry, dtype and vector width alone.

Each algorithm that supports a problem and meets the accuracy guarantees yields a candidate, both
directly and under each rewrite. The planner selects the candidate with the fewest estimated cycles
that fits the workspace limit. Nothing is timed, so equal calls always give the same bits.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

from ..._common.device import Device, Kernel
from ..._common.problem import Problem
from ..._core import CpuKernel
from ..._rewrites.rewrite import plan_rewrite
from .. import fft
from ..rewrites.columns import FoldedColumns
from ..rewrites.cropping import Cropping
from ..rewrites.phases_as_filters import PhasesAsFilters
from ..rewrites.rewrite import OptionalRewrite
from ..rewrites.split_taps import SplitTaps
from ..rewrites.swap_batch_channels import SwapBatchChannels
from ..rewrites.swap_gradient_operands import SwapGradientOperands
from ..rewrites.swap_wgrad_operands import SwapWgradOperands
from . import costs, direct_tiling, winograd
from .bfloat16_pairs import make_paired_problem
from .load_balancing import make_balanced_kernel
from .loops import Loops
from .tiling import Tiling
from .winograd_costs import estimate_winograd_cycles

ALGORITHMS = ("dense", "stencil", "channel_stencil", "winograd", "fft")
# Assumed maximum ratio of direct-convolution cycles to `estimate_min_cycles`. Winograd is skipped
# when this ratio times `estimate_min_cycles` does not exceed its fixed cost, `winograd_call`.
_MAX_DIRECT_CYCLE_RATIO = 4
# The subproblems of a rewrite may use the rewrites that follow it in this list.
_REWRITES: list[type[OptionalRewrite]] = [
    Cropping,
    SwapGradientOperands,
    FoldedColumns,
    SwapBatchChannels,
    SwapWgradOperands,
]
_get_cycles = attrgetter("cycles")


class Candidate(NamedTuple):
    """One way to compute a problem."""

    cycles: float
    algorithm: str
    estimate_cycles: Callable[[], float]  # recomputes `cycles`, for fitting the coefficients
    build_kernel: Callable[[], Kernel | None]  # returns None if it exceeds the workspace limit


def _make_tiled_candidate(
    tiling: Tiling, estimate_cycles: Callable[[Tiling], float], **kernel_options: Any
) -> Candidate:
    """`kernel_options` are keyword arguments of `CpuKernel`."""
    build_kernel = partial(make_balanced_kernel, tiling, partial(CpuKernel, **kernel_options))
    estimate = partial(estimate_cycles, tiling)
    return Candidate(estimate(), tiling.algorithm, estimate, build_kernel)


def _make_rewrite_candidate(
    device: Device, loops: Loops, rewrite: OptionalRewrite, inner: Sequence[Candidate]
) -> Candidate:
    """`inner` has one candidate for each of ``rewrite.subproblems``."""

    def add_overhead(inner_cycles: list[float]) -> float:
        return rewrite.estimate_cycles(loops) + rewrite.call_count * sum(inner_cycles)

    def build_kernel() -> Kernel | None:
        kernels = [kernel for candidate in inner if (kernel := candidate.build_kernel())]
        return rewrite.build_kernel(device, kernels) if len(kernels) == len(inner) else None

    return Candidate(
        add_overhead([candidate.cycles for candidate in inner]),
        inner[0].algorithm,
        lambda: add_overhead([candidate.estimate_cycles() for candidate in inner]),
        build_kernel,
    )


def _list_direct_candidates(
    device: Device, loops: Loops, first_rewrite: int, max_cycles: float | None
) -> list[Candidate]:
    """The direct algorithms, alone and under each of ``_REWRITES[first_rewrite:]``.

    Unless `max_cycles` is None, a candidate is omitted if its lower bound is not below both
    `max_cycles` and the cycles of every earlier candidate.
    """
    candidates: list[Candidate] = []

    def can_be_fastest(min_cycles: float) -> bool:
        return max_cycles is None or min_cycles < min([max_cycles, *map(_get_cycles, candidates)])

    if direct_tiling.supports_channel_stencil(loops):
        tiling = direct_tiling.plan_channel_stencil(loops)
        candidates.append(_make_tiled_candidate(tiling, costs.estimate_channel_stencil_cycles))
    if paired := make_paired_problem(loops.problem):
        tiling = direct_tiling.plan_dense(Loops(loops.module, paired, loops.workspace_budget_bytes))
        estimate = costs.estimate_paired_dense_cycles
        candidates.append(_make_tiled_candidate(tiling, estimate, pairs=True))
    if can_be_fastest(costs.estimate_min_dense_cycles(loops)):
        tiling = direct_tiling.plan_dense(loops)
        candidates.append(_make_tiled_candidate(tiling, costs.estimate_dense_cycles))
    if can_be_fastest(costs.estimate_min_stencil_cycles(loops)):
        tiling = direct_tiling.plan_stencil(loops)
        candidates.append(_make_tiled_candidate(tiling, costs.estimate_stencil_cycles))
    if phased := PhasesAsFilters.match_problem(loops):  # Only the dense engine supports its stores.
        tiling = direct_tiling.plan_dense(*phased.make_inner_loops(loops))
        dense = _make_tiled_candidate(
            tiling, costs.estimate_dense_cycles, phases=phased.phase_count
        )
        candidates.append(_make_rewrite_candidate(device, loops, phased, [dense]))
    for index, rewrite_type in enumerate(_REWRITES[first_rewrite:], first_rewrite):
        if not can_be_fastest(loops.coefficients.rewrite_call):
            break
        if not (rewrite := rewrite_type.match_problem(loops)):
            continue
        inner_loops = rewrite.make_inner_loops(loops)
        min_inner_cycles = rewrite.call_count * sum(map(costs.estimate_min_cycles, inner_loops))
        if can_be_fastest(rewrite.estimate_cycles(loops) + min_inner_cycles):
            rankings = [
                sorted(
                    _list_direct_candidates(device, inner, index + 1, max_cycles), key=_get_cycles
                )
                for inner in inner_loops
            ]
            # Combine the fastest candidates of all subproblems, then the second fastest, and so on.
            for inner in zip(*rankings, strict=False):
                candidates.append(_make_rewrite_candidate(device, loops, rewrite, inner))
    return candidates


def _build_fft_kernel(device: Device, problem: Problem, segments: fft.Segments) -> Kernel | None:
    kernel = fft.OverlapSave(device, problem, segments)
    return None if kernel.excess_bytes else kernel


def list_candidates(device: Device, loops: Loops, is_exhaustive: bool) -> list[Candidate]:
    """Unless `is_exhaustive`, the candidates that cannot be the fastest are omitted."""
    problem, candidates = loops.problem, []
    max_direct_cycles = _MAX_DIRECT_CYCLE_RATIO * costs.estimate_min_cycles(loops)
    if is_exhaustive or max_direct_cycles > loops.coefficients.winograd_call:
        for scheme in winograd.select_schemes(loops):
            tiling = winograd.plan_winograd(loops, scheme)
            estimate = partial(estimate_winograd_cycles, scheme.counts)
            candidates.append(_make_tiled_candidate(tiling, estimate))
    max_cycles = None if is_exhaustive else min(map(_get_cycles, candidates), default=inf)
    candidates += _list_direct_candidates(device, loops, 0, max_cycles)
    best_cycles = inf if is_exhaustive else min(map(_get_cycles, candidates))
    min_fft_cycles = costs.estimate_fft_cycles(loops, fft.estimate_min_cycles(problem))
    if min_fft_cycles < best_cycles and (segments := fft.choose_segments(problem)):
        estimate = partial(costs.estimate_fft_cycles, loops, segments.cost)
        build_kernel = partial(_build_fft_kernel, device, problem, segments)
        candidates.append(Candidate(estimate(), "fft", estimate, build_kernel))
    return candidates


def plan_kernel(
    device: Device, module: ModuleType, problem: Problem, forced_algorithm: str | None
) -> Kernel:
    """The fastest kernel for `problem`. `forced_algorithm` has priority if it supports it."""
    loops = Loops(module, problem)
    if problem.is_input_ones:
        return CpuKernel(direct_tiling.plan_bias_gradient(loops))
    # The exhaustive search follows only if every likely candidate exceeds the workspace limit.
    for is_exhaustive in (False, True) if forced_algorithm is None else (True,):
        candidates = list_candidates(device, loops, is_exhaustive)
        candidates.sort(key=lambda each: (each.algorithm != forced_algorithm, each.cycles))
        for candidate in candidates:
            if kernel := candidate.build_kernel():
                return kernel
    if loops.is_weight_gradient and loops.taps > 1:
        return plan_rewrite(device, SplitTaps(problem), device.plan)
    return CpuKernel(direct_tiling.plan_min_workspace(loops))

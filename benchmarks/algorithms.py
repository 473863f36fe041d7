"""Time the CPU planner's candidates on random layers, and show where its choice is not the fastest.

With ``--fit`` it runs on two threads, fits the cost coefficients to the times, and rewrites
cost_coefficients.py. Keep the new coefficients only if they also choose better with another seed.
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from scipy.optimize import minimize

import convlib
from convlib._common.cache import clear_cache
from convlib._cpu.plan import choice, cost_coefficients, winograd

from .libraries import make_cpu_call
from .random_layers import draw_random_rows, draw_typical_layers
from .rows import Row, expand_rows
from .timing import measure_median_seconds

_MAX_ESTIMATE_RATIO = 3  # Candidates with a higher ratio to the lowest estimate are not timed.
_PRIOR_WEIGHT = 1.0  # of a coefficient's current value, in rows; it regularizes rarely used ones
_TEMPERATURE = 0.05  # of the soft minimum, as a relative difference between estimates
# `dense_wide` sets the unit, and the two call costs are also thresholds of the planner.
# `winograd_read_stall` applies to weights that the caches have evicted, as in a model but not here.
_FIXED_COEFFICIENTS = ("dense_wide", "rewrite_call", "winograd_call", "winograd_read_stall")
_WINOGRAD_SCHEME_COUNT = 4  # for each row
_COEFFICIENT_SLOTS = [
    (vars(namespace), name)
    for namespace in cost_coefficients.COEFFICIENTS
    for name in cost_coefficients.TABLE
]


class CandidateTiming(NamedTuple):
    algorithm: str
    details: str
    seconds: float
    estimated_cycles: float
    features: list[float]  # the multiplier of each coefficient in the estimate


def _compute_features(candidate: choice.Candidate) -> list[float]:
    """The estimate is linear, so incrementing a coefficient adds its multiplier."""
    features = []
    for values, name in _COEFFICIENT_SLOTS:
        with patch.dict(values, {name: values[name] + 1}):
            features.append(candidate.estimate_cycles() - candidate.cycles)
    return features


def time_candidates(row: Row) -> list[CandidateTiming]:
    """The planner's choice comes first. Empty if `row` is computed as several problems."""
    call = make_cpu_call(row)
    if row.layer.mode != "zeros" and row.pass_kind == "input":
        return []
    clear_cache()
    with patch.object(choice, "list_candidates", wraps=choice.list_candidates) as spy:
        convlib.explain(call.func, *call.args, **call.keywords)
    device, loops, _ = spy.call_args_list[0].args
    timings: list[CandidateTiming] = []
    with patch.object(winograd, "_MAX_SCHEME_COUNT", _WINOGRAD_SCHEME_COUNT):
        candidates = choice.list_candidates(device, loops, is_exhaustive=True)
    for candidate in sorted(candidates, key=lambda candidate: candidate.cycles):
        if timings and candidate.cycles > _MAX_ESTIMATE_RATIO * timings[0].estimated_cycles:
            break
        if kernel := candidate.build_kernel():
            clear_cache()
            with patch("convlib._cpu.device.plan_kernel", return_value=kernel):
                convlib.explain(call.func, *call.args, **call.keywords)  # This caches `kernel`.
            values = (
                measure_median_seconds(call, 0.005),
                candidate.cycles,
                _compute_features(candidate),
            )
            timings.append(CandidateTiming(candidate.algorithm, str(kernel), *values))
    return timings


def fit_coefficients(rows: list[list[CandidateTiming]]) -> np.ndarray:
    """The coefficients that minimize the expected slowdown of a soft minimum over each row."""
    current = np.array([values[name] for values, name in _COEFFICIENT_SLOTS])
    prior_weights = np.array(
        [1e3 if name in _FIXED_COEFFICIENTS else _PRIOR_WEIGHT for _, name in _COEFFICIENT_SLOTS]
    )
    features = np.array([timing.features for row in rows for timing in row]) * current
    row_indices = np.repeat(range(len(rows)), list(map(len, rows)))
    min_seconds = np.array([min(timing.seconds for timing in row) for row in rows])
    seconds = np.array([timing.seconds for row in rows for timing in row])
    # The exponent penalizes one large slowdown more than many small ones.
    losses = np.minimum(seconds / min_seconds[row_indices], 4) ** 1.5 / 1.5

    def compute_loss_and_gradient(log_ratios: np.ndarray) -> tuple[float, np.ndarray]:
        cycles = features @ np.exp(log_ratios)
        probabilities = cycles ** (-1 / _TEMPERATURE)
        probabilities /= np.bincount(row_indices, probabilities)[row_indices]
        row_losses = np.bincount(row_indices, probabilities * losses)
        grad_cycles = probabilities * (row_losses[row_indices] - losses) / (_TEMPERATURE * cycles)
        gradient = grad_cycles @ features * np.exp(log_ratios) + 2 * prior_weights * log_ratios
        return row_losses.sum() + prior_weights @ log_ratios**2, gradient

    result = minimize(compute_loss_and_gradient, 0 * current, jac=True, method="L-BFGS-B")
    return current * np.exp(result.x)


def update_coefficient_table(rows: list[list[CandidateTiming]]) -> None:
    coefficients = fit_coefficients(rows)

    def estimate_cycles(timing: CandidateTiming) -> float:
        return coefficients @ timing.features

    refitted_rows = [[min(row, key=estimate_cycles), *row] for row in rows]
    _print_summary("with the new coefficients", refitted_rows)
    path = Path(cost_coefficients.__file__)
    text = path.read_text()
    for name, *pair in zip(cost_coefficients.TABLE, *coefficients.reshape(2, -1), strict=True):
        numbers = ", ".join(f"{float(f'{value:.3g}'):g}" for value in pair)
        text = re.sub(rf'"{name}": \([^)]*\)', f'"{name}": ({numbers})', text)
    path.write_text(text)


def _compute_slowdown(row: list[CandidateTiming]) -> float:
    """The time of the first candidate, divided by that of the fastest."""
    return row[0].seconds / min(timing.seconds for timing in row)


def _print_summary(label: str, rows: list[list[CandidateTiming]]) -> None:
    ratios = list(map(_compute_slowdown, rows))
    print(f"{label} over fastest: mean {geometric_mean(ratios):.3f}, worst {max(ratios):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.algorithms", description=__doc__)
    parser.add_argument("--rows", type=int, default=9000, help="half plausible, half of any shape")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    if arguments.fit:
        convlib.set_num_threads(2)
    plausible_rows = expand_rows(draw_typical_layers(arguments.rows // 12, arguments.seed))
    packed_rows = [
        row._replace(layer=row.layer.with_batch_1, is_packed=True)
        for row in plausible_rows
        if row.pass_kind == "forward" and row.layer.is_everyday
    ]
    bfloat16_rows = [
        row._replace(layer=replace(row.layer, dtype="bfloat16"))
        for row in plausible_rows[::3]
        if row.layer.is_everyday
    ]
    arbitrary_rows = draw_random_rows(arguments.rows // 2, arguments.seed)
    timed_rows = []
    for row in plausible_rows + packed_rows + bfloat16_rows + arbitrary_rows:
        if timings := time_candidates(row):
            timed_rows.append(timings)
            label = f"{row}{' packed' * row.is_packed} {row.layer.description}"
            print(f"{_compute_slowdown(timings):5.2f}  {label}", flush=True)
            for timing in timings:
                print(f"{timing.seconds * 1e6:15.0f} us  {timing.algorithm}, {timing.details}")
    _print_summary("chosen", timed_rows)
    if arguments.fit:
        update_coefficient_table(timed_rows)


if __name__ == "__main__":
    main()

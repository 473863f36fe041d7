"""Times a row with each runtime in a separate process, in alternation."""

from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache

import numpy as np

from ..libraries import Call
from ..timing import compute_relative_error, measure_median_seconds, wait_until_idle
from .adapters import ADAPTERS
from .rows import ModelRow

_TOLERANCE = 1e-4  # relative L2


@lru_cache(maxsize=1)
def get_call(runtime: str, row: ModelRow) -> Call:
    call, inputs = ADAPTERS[runtime](row), row.make_timed_inputs()
    return lambda: [call(x) for x in inputs]


def compute_result(runtime: str, row: ModelRow) -> np.ndarray:
    result = np.concatenate([np.asarray(y).ravel() for y in get_call(runtime, row)()])
    wait_until_idle()
    return result


def time_runtime(runtime: str, row: ModelRow, budget: float) -> float:
    seconds = measure_median_seconds(get_call(runtime, row), budget)
    wait_until_idle()
    return seconds


def time_row(
    row: ModelRow, workers: dict[str, ProcessPoolExecutor], repetition_count: int, budget: float
) -> dict[str, float]:
    """Raises if two runtimes' results differ."""
    pending = {name: worker.submit(compute_result, name, row) for name, worker in workers.items()}
    (first_name, expected), *others = [(name, future.result()) for name, future in pending.items()]
    for name, result in others:
        if not (error := compute_relative_error(result, expected)) <= _TOLERANCE:
            raise AssertionError(f"{row}: {name} differs from {first_name} by {error:.1e}")
    seconds = dict.fromkeys(workers, np.inf)
    for _ in range(repetition_count):
        for name, worker in workers.items():
            seconds[name] = min(
                seconds[name], worker.submit(time_runtime, name, row, budget).result()
            )
    return seconds

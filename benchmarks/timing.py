"""Times rows with each library in a separate process, so that no thread pool slows another."""

import multiprocessing
import signal
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import replace
from timeit import timeit
from typing import Any, NamedTuple

import numpy as np

from .libraries import ADAPTERS, Call, make_torch_call
from .rows import Row

_REPETITION_COUNT = (
    2  # The libraries alternate, so that a slow period of the machine affects all of them.
)
_SAMPLE_SIZE = 50_000
_CUTOFF_RATIO = 4  # In a quick run, a baseline this many times slower is timed only once.
_SETUP_SECONDS = 1.0
_TOLERANCE = 1e-4  # relative L2; the baselines' long float32 reductions need this much
# Each library rounds its result to 8 bits, and PyTorch also rounds the gradient of its padding.
_BFLOAT16_TOLERANCE = 2e-2


class Result(NamedTuple):
    row: Row
    seconds: dict[str, float]  # by library

    @property
    def best_baseline(self) -> str:
        return min(
            (name for name in self.seconds if name != "convlib"), key=self.seconds.__getitem__
        )

    @property
    def ratio(self) -> float:
        return self.seconds[self.best_baseline] / self.seconds["convlib"]


def measure_median_seconds(call: Call, budget: float = 0.06) -> float:
    """Returns the median time of `call` over about `budget` seconds, after a third of that for
    warm-up."""
    medians = []
    for seconds, min_repetitions in ((budget / 3, 1), (budget, 3)):
        times: list[float] = []
        while len(times) < min_repetitions or sum(times[-1:]) * len(times) < seconds:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        medians.append(statistics.median(times))
    return medians[-1]


def compute_relative_error(values: np.ndarray, expected: np.ndarray) -> float:
    """Returns the relative L2 error. `numpy.linalg.norm` would leave BLAS threads spinning."""
    return float(
        np.sqrt(np.sum(np.abs(values - expected) ** 2) / (np.sum(np.abs(expected) ** 2) or 1))
    )


def wait_until_idle() -> None:
    """Thread pools spin for a while after a call, which would slow the next library."""
    for _ in range(200):
        start = time.process_time()
        time.sleep(0.005)
        if time.process_time() - start < 0.001:
            return


def _sample_elements(result: Any) -> np.ndarray:
    """Returns a sample of the elements, at positions that do not depend on the layout."""
    is_bfloat16_tensor = str(getattr(result, "dtype", "")) == "torch.bfloat16"
    values = np.asarray(result.float() if is_bfloat16_tensor else result)
    return values.flat[:: values.size // _SAMPLE_SIZE | 1].astype(np.complex128)


def _measure_row(
    library: str, row: Row, threads: int, budget: float, cutoff_seconds: float = np.inf
) -> tuple[float, np.ndarray] | None:
    """Returns the seconds per call and a sample of the result, or None if `library` lacks the row.

    A call of at least `cutoff_seconds` seconds is timed once. SIGALRM ends this process if the
    first call, which may compile a kernel, takes `_SETUP_SECONDS` longer than that.
    """
    call = ADAPTERS[library](row, threads)
    if call is None:
        return None
    signal.setitimer(
        signal.ITIMER_REAL, cutoff_seconds + _SETUP_SECONDS if cutoff_seconds < np.inf else 0
    )
    values = _sample_elements(call())
    signal.setitimer(signal.ITIMER_REAL, 0)
    seconds = timeit(call, number=1)
    if seconds < cutoff_seconds:
        seconds = measure_median_seconds(call, budget)
    del call
    wait_until_idle()
    return seconds, values


class _LibraryWorkers(dict[str, ProcessPoolExecutor]):
    """A process for each library, started when it is first needed."""

    def __missing__(self, library: str) -> ProcessPoolExecutor:
        # Importing PyTorch again would take longer than most rows.
        context = multiprocessing.get_context("forkserver" if library == "torch" else "spawn")
        context.set_forkserver_preload(["torch"])
        return self.setdefault(library, ProcessPoolExecutor(1, context))

    def close(self) -> None:
        for worker in self.values():
            worker.shutdown()


def _compute_float64_sample(row: Row) -> np.ndarray:
    return _sample_elements(
        make_torch_call(row._replace(layer=replace(row.layer, dtype="float64")), 1)()
    )


def _compare_results(
    workers: _LibraryWorkers,
    row: Row,
    baseline: str,
    baseline_values: np.ndarray,
    convlib_values: np.ndarray,
) -> None:
    """Raises if convlib is wrong. oneDNN is wrong on some unusual layers, so PyTorch's float64
    result decides a mismatch in float32."""
    tolerance = _BFLOAT16_TOLERANCE if row.layer.dtype == "bfloat16" else _TOLERANCE
    if (error := compute_relative_error(baseline_values, convlib_values)) <= tolerance:
        return
    if row.layer.dtype == "float32":
        expected = workers["torch"].submit(_compute_float64_sample, row).result()
        if compute_relative_error(convlib_values, expected) <= tolerance:
            print(f"{row}: {baseline} is off by {error:.1e}, and convlib agrees with float64")
            return
    raise AssertionError(f"{row}: {baseline} differs from convlib by {error:.1e}")


def time_rows(
    rows: Sequence[Row],
    baselines: Sequence[str],
    threads: int,
    budget: float,
    *,
    is_quick: bool = False,
) -> Iterator[Result]:
    """Yields each row's times. Raises if results differ, unless the baseline is the wrong one.

    If `is_quick`, a row is repeated only if convlib is slower. A baseline that exceeds the cutoff
    is timed once, or is stopped and assigned the cutoff as its time.
    """
    with closing(_LibraryWorkers()) as workers:
        for row in rows:
            seconds: dict[str, float] = {}
            for repetition in range(_REPETITION_COUNT + is_quick):
                if is_quick and repetition and Result(row, seconds).ratio > 1:
                    break
                fastest = min(
                    (seconds[name] for name in baselines if name in seconds), default=np.inf
                )
                convlib_seconds, convlib_values = (
                    workers["convlib"]
                    .submit(_measure_row, "convlib", row, threads, budget)
                    .result()
                )
                seconds["convlib"] = min(convlib_seconds, seconds.get("convlib", np.inf))
                cutoff_seconds = _CUTOFF_RATIO * convlib_seconds + 0.005 if is_quick else np.inf
                for name in baselines:
                    if repetition and seconds.get(name, np.inf) > 2 * fastest:
                        continue
                    task = workers[name].submit(
                        _measure_row, name, row, threads, budget, cutoff_seconds
                    )
                    if is_quick and isinstance(task.exception(), BrokenProcessPool):
                        workers.pop(name).shutdown()
                        seconds.setdefault(name, cutoff_seconds)
                    elif measured := task.result():
                        seconds[name] = min(measured[0], seconds.get(name, np.inf))
                        _compare_results(workers, row, name, measured[1], convlib_values)
            yield Result(row, seconds)

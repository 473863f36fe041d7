"""Simulate the utilization of 8, 16 and 64 threads under each workload's plan.

``python -m benchmarks.cores [regex]`` prints it beside the measured time on this machine. The
simulation runs the scheduler on the estimated costs of the tasks of every kernel in a call. It
ignores memory bandwidth, and counts the work that smaller tasks repeat as useful.
"""

import argparse
import re
from unittest.mock import patch

import convlib
from convlib._common.cache import clear_cache
from convlib._common.integers import ceil_div
from convlib._core import CpuKernel
from convlib._cpu.plan import choice, costs, load_balancing
from convlib._cpu.plan.tiling import Tiling, count_blocks

from .libraries import make_cpu_call
from .rows import Row, expand_rows, load_workloads
from .timing import measure_median_seconds

THREAD_COUNTS = (8, 16, 64)
_PACK_TASK_REDUCTION_SIZE = 1024  # as in kernels/dense/pack.pxd


def _record_tilings(row: Row) -> list[Tiling]:
    """The tilings of the kernels that one call runs."""
    tilings = []

    class RecordingKernel(CpuKernel):
        def run(self, *arguments: object) -> object:
            tilings.append(self.tiling)
            return super().run(*arguments)

    clear_cache()
    with (
        patch.object(choice, "CpuKernel", RecordingKernel),
        patch.object(load_balancing, "get_thread_count", lambda: 1),
    ):
        call = make_cpu_call(row)
        if convlib.explain(call.func, *call.args, **call.keywords).algorithm != "fft":
            call()
    clear_cache()
    return tilings


def _list_stages(tiling: Tiling) -> list[tuple[float, list[int]]]:
    """(cycles, task costs) of the products, and of packing or storing the weights."""
    loops = tiling.loops
    if loops.is_weight_gradient:
        weight_task_count = count_blocks(loops, *tiling.block)
    elif tiling.algorithm in ("dense", "winograd"):
        panel_count = loops.groups * ceil_div(loops.filters, loops.max_panel_width)
        weight_task_count = panel_count * ceil_div(loops.reduction_size, _PACK_TASK_REDUCTION_SIZE)
    else:
        weight_task_count = 1
    weight_vectors = loops.groups * loops.filters * loops.reduction_size / loops.lanes
    product_cycles = costs.estimate_min_cycles(loops) / (2 if tiling.algorithm == "winograd" else 1)
    return [
        (product_cycles, load_balancing.estimate_task_costs(tiling, tiling.block, tiling.axes)),
        (costs.estimate_weight_cycles(loops, weight_vectors), [1] * weight_task_count),
    ]


def simulate_utilizations(row: Row) -> list[float]:
    """One fraction for each of `THREAD_COUNTS`. Empty for the FFT, which has no tiling."""
    tilings, utilizations = _record_tilings(row), []
    for thread_count in THREAD_COUNTS if tilings else ():
        busy_cycles = elapsed_cycles = 0.0
        for tiling in tilings:
            for cycles, tasks in _list_stages(load_balancing.refine_tiling(tiling, thread_count)):
                busy_cycles += cycles
                elapsed_cycles += cycles / load_balancing.estimate_utilization(tasks, thread_count)
        utilizations.append(busy_cycles / elapsed_cycles)
    return utilizations


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cores", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex on family/name/pass/layout")
    pattern, slow_rows = parser.parse_args().filter, []
    print(f"{'simulated thread utilization':63}" + "".join(f"{count:6}" for count in THREAD_COUNTS))
    for row in expand_rows(load_workloads()):
        if re.search(pattern, str(row)) and (utilizations := simulate_utilizations(row)):
            seconds = measure_median_seconds(make_cpu_call(row), 0.005)
            if seconds >= 1e-3:
                slow_rows.append(utilizations)
            columns = "".join(f"{utilization:6.0%}" for utilization in utilizations)
            print(f"{row!s:50} {seconds * 1e6:9.0f} us{columns}")
    for thread_count, values in zip(THREAD_COUNTS, zip(*slow_rows, strict=True), strict=False):
        print(
            f"{thread_count} threads, {len(values)} rows of 1 ms or more: min {min(values):.0%}, "
            f"mean {sum(values) / len(values):.0%}, {sum(x < 0.8 for x in values)} under 80%"
        )


if __name__ == "__main__":
    main()

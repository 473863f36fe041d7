"""Time frozen models against ONNX Runtime, OpenVINO in float32, and torch.compile with freezing.

The first run exports and compiles each model, and leaves the results in the temporary directory.
"""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from statistics import geometric_mean

from .adapters import ADAPTERS, export_onnx, get_onnx_path
from .rows import ROWS
from .timing import time_row

_SPAWN = multiprocessing.get_context("spawn")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.runtimes", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex on model/batch")
    parser.add_argument("--runtimes", nargs="+", choices=ADAPTERS, default=list(ADAPTERS))
    parser.add_argument("--rounds", type=int, default=4, help="repetitions of each timing")
    parser.add_argument("--budget", type=float, default=0.3, help="seconds for each repetition")
    arguments = parser.parse_args()
    rows = [row for row in ROWS if re.search(arguments.filter, str(row))]
    if not rows:
        parser.error(f"no row matches {arguments.filter!r}")
    if {"onnxruntime", "openvino"} & set(arguments.runtimes):
        with ProcessPoolExecutor(1, _SPAWN) as exporter:
            list(
                exporter.map(export_onnx, [row for row in rows if not get_onnx_path(row).exists()])
            )

    print(f"{'ms':18}", *[f"{name:>11}" for name in arguments.runtimes], " ratio")
    ratios = []
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(ProcessPoolExecutor(1, _SPAWN)) for name in arguments.runtimes
        }
        for row in rows:
            seconds = time_row(row, workers, arguments.rounds, arguments.budget)
            columns = [f"{time * 1e3:11.2f}" for time in seconds.values()]
            if (convlib_seconds := seconds.pop("convlib", None)) and seconds:
                ratios.append(min(seconds.values()) / convlib_seconds)
                columns.append(f"{ratios[-1]:6.2f}")
            print(f"{row!s:18}", *columns, flush=True)
    if ratios:
        print(f"\nGeometric mean {geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x.")


if __name__ == "__main__":
    main()

"""Time convlib against the fastest baseline on each row."""

import argparse
import re
import sys

import convlib

from .awkward import list_awkward_rows
from .libraries import ADAPTERS
from .random_layers import draw_random_rows
from .report import format_row, format_summary
from .rows import expand_rows, list_bfloat16_rows, list_packed_rows, load_workloads
from .timing import time_rows


def main() -> None:
    if "--gpu" in sys.argv:
        from . import gpu

        gpu.main([argument for argument in sys.argv[1:] if argument != "--gpu"])
        return
    baselines = [name for name in ADAPTERS if name != "convlib"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex on family/name/pass/layout")
    parser.add_argument("--torch-only", action="store_true", help="use no other baseline")
    parser.add_argument("--threads", type=int, default=convlib.get_num_threads())
    parser.add_argument("--seconds", type=float, default=0.06, help="the duration of each timing")
    suite = parser.add_mutually_exclusive_group()
    suite.add_argument("--random", type=int, metavar="SEED", help="600 rows of any shape instead")
    suite.add_argument("--awkward", action="store_true", help="samples of awkward shapes")
    suite.add_argument("--bfloat16", action="store_true", help="the everyday families in bfloat16")
    suite.add_argument(
        "--packed", action="store_true", help="their forward pass, at batch 1, with packed weights"
    )
    parser.add_argument(
        "--slice", type=int, nargs=2, default=[None], help="the range of rows to run"
    )
    parser.add_argument("--gpu", action="store_true", help="against cuDNN; see --gpu --help")
    parser.add_argument("--chart", metavar="PNG", help="the path of a chart of the results")
    arguments = parser.parse_args()
    # A quick run uses PyTorch as its only baseline.
    is_quick = arguments.awkward or arguments.random is not None
    if arguments.random is not None:
        rows = draw_random_rows(600, arguments.random)
    elif arguments.awkward:
        rows = list_awkward_rows()
    elif arguments.bfloat16:
        rows = list_bfloat16_rows()
    else:
        rows = list_packed_rows() if arguments.packed else expand_rows(load_workloads())
    rows = [row for row in rows if re.search(arguments.filter, str(row))]
    rows = rows[slice(*arguments.slice)]
    if not rows:
        parser.error(f"no row matches {arguments.filter!r}")
    results = []
    selected_baselines = ["torch"] if arguments.torch_only or is_quick else baselines
    for result in time_rows(
        rows, selected_baselines, arguments.threads, arguments.seconds, is_quick=is_quick
    ):
        results.append(result)
        print(f"[{len(results):3}/{len(rows)}] {format_row(result, is_quick)}", flush=True)
    print(f"\nThe fastest baseline's time over convlib's, on {arguments.threads} threads:\n")
    print(format_summary(results))
    if arguments.chart:
        from .chart import draw_chart

        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()

"""A profile of a frozen model: the time of each step, measured inside whole calls."""

import argparse
import re
import time
from collections import defaultdict
from math import prod
from statistics import median
from typing import Any

import convlib.torch
from convlib.torch._freeze.graph import get_metadata, get_operator_name, get_shape
from convlib.torch._freeze.layer import PackedLayer

from .models import build_model
from .rows import ROWS


def describe_step(node: Any) -> tuple[str, int]:
    """Returns a step's label, and its multiply-add count as a direct convolution."""
    sizes = [list(get_shape(x)) for x in node.all_input_nodes if get_metadata(x) is not None]
    if not isinstance(node.target, PackedLayer):
        return f"{get_operator_name(node)} {sizes[:1]}", 0
    layer, (x, residual) = node.target, node.args
    convolution, weight = layer.convolution, layer.weight.shape
    label = (
        f"{'transposed ' * convolution.transposed}{sizes[0]} * {list(weight)}"
        f" stride {convolution.stride[0]} dilation {convolution.dilation[0]}"
        f"{' + residual' * (residual is not None)} {layer.activation or ''}"
    )
    return label, prod(get_shape(x if convolution.transposed else node)) * prod(weight[1:])


def print_steps(frozen: Any, x: Any, budget: float) -> None:
    (entry,) = frozen._runner.entries.values()
    frozen(x)
    instance = frozen._runner.dispatcher.idle_arenas[-1].instances[entry.program.program._plan]
    times: dict[Any, list[float]] = defaultdict(list)

    def wrap_with_timer(node: Any, step: Any) -> Any:
        def run() -> None:
            start = time.perf_counter()
            step()
            times[node].append(time.perf_counter() - start)

        return run

    instance.steps = {node: wrap_with_timer(node, step) for node, step in instance.steps.items()}
    deadline = time.perf_counter() + budget
    while time.perf_counter() < deadline:
        frozen(x)
    seconds_by_kind = defaultdict(list)
    for node, seconds in times.items():
        seconds_by_kind[describe_step(node)].append(median(seconds))
    for (label, product_count), seconds in seconds_by_kind.items():
        rate = (
            f"{2e-9 * product_count * len(seconds) / sum(seconds):5.0f} GFLOP/s"
            if product_count
            else ""
        )
        print(f"{sum(seconds) * 1e6:8.0f} us {len(seconds):3} x {rate:13} {label}")
    print(f"{sum(map(sum, seconds_by_kind.values())) * 1e6:8.0f} us in all", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.runtimes.steps", description=__doc__)
    parser.add_argument("filter", help="a regex on model/batch")
    parser.add_argument("--budget", type=float, default=0.6, help="seconds for each model")
    arguments = parser.parse_args()
    for row in ROWS:
        if re.search(arguments.filter, str(row)):
            model, x = build_model(row)
            start = time.perf_counter()
            frozen = convlib.torch.freeze(model, x)
            print(f"{row}: frozen in {time.perf_counter() - start:.1f} s")
            print_steps(frozen, x, arguments.budget)


if __name__ == "__main__":
    main()

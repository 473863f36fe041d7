"""Time whole PyTorch models on the CPU: unmodified, under `enable`, and after `convert`."""

import argparse
import multiprocessing
import re
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial
from statistics import geometric_mean, median
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

import convlib.torch
from convlib.torch import _passes

from .models import MODELS
from .timing import measure_median_seconds

StepFunction = Callable[[], object]

INTEGRATION_MODES = ("PyTorch", "enable", "convert")


def list_convolutions(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, nn.modules.conv._ConvNd)]


def apply_integration_mode(integration_mode: str, model: nn.Module) -> None:
    convlib.torch.enable() if integration_mode == "enable" else convlib.torch.disable()
    if integration_mode == "convert":
        convlib.torch.convert(model)


def make_inference_step(model: nn.Module, x: Tensor) -> StepFunction:
    model.eval()
    return torch.no_grad()(lambda: model(x))


def make_training_step(model: nn.Module, x: Tensor) -> StepFunction:
    model.train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


TASKS = {"inference": make_inference_step, "training": make_training_step}
ROWS = [
    f"{name}/{layout}/{task}"
    for name, model in MODELS.items()
    for layout in ("channels-first", "channels-last")[: 2 if model.channels_last else 1]
    for task in TASKS
]


@lru_cache(maxsize=1)
def prepare_row(row: str, integration_mode: str) -> tuple[nn.Module, StepFunction]:
    """Returns the row's model and its step, warmed up. Raises if the wrong library runs it."""
    name, layout, task = row.split("/")
    build, input_shape, channels_last = MODELS[name]
    memory_format = channels_last if layout == "channels-last" else torch.contiguous_format
    torch.manual_seed(0)
    model = build().to(memory_format=memory_format)
    step = TASKS[task](model, torch.randn(input_shape).to(memory_format=memory_format))
    apply_integration_mode(integration_mode, model)
    with patch.object(_passes, "_compute_pass", wraps=_passes._compute_pass) as compute_pass:
        step()
    result_roles = [call.args[0].result_role for call in compute_pass.call_args_list]
    compute_pass.reset_mock()  # The recorded calls hold their arrays.
    convlib_layer_count = result_roles.count("output")
    if convlib_layer_count != (integration_mode != "PyTorch") * len(list_convolutions(model)):
        raise AssertionError(
            f"{row}: {integration_mode} ran {convlib_layer_count} layers on convlib"
        )
    return model, step


def time_step(row: str, integration_mode: str) -> float:
    return measure_median_seconds(prepare_row(row, integration_mode)[1], budget=0.15)


def time_convolutions(row: str, integration_mode: str) -> dict[str, float]:
    """Returns the seconds per step of each kind of convolution, forward and backward."""
    model, step = prepare_row(row, integration_mode)
    totals: list[dict[str, float]] = []
    started = [0.0]

    def start(*_: object) -> None:
        started[0] = time.perf_counter()

    def stop(name: str) -> None:
        totals[-1][name] += time.perf_counter() - started[0]

    def on_forward_end(layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        name = (
            f"{type(layer).__name__} {list(inputs[0].shape)} * {list(layer.weight.shape)}"
            f" stride {layer.stride[0]} dilation {layer.dilation[0]}"
        )
        stop(f"{name} forward")
        if output.requires_grad:
            output.grad_fn.register_prehook(start)
            output.grad_fn.register_hook(lambda *_: stop(f"{name} backward"))

    for layer in list_convolutions(model):
        layer.register_forward_pre_hook(start)
        layer.register_forward_hook(on_forward_end)
    for _ in range(5):
        totals.append(defaultdict(float))
        step()
    return {name: median(total[name] for total in totals) for name in totals[0]}


def time_tiny_layer(task: str, integration_mode: str) -> float:
    """Times a call on 2 channels of 5 x 5 pixels, or its forward and backward passes."""
    layer, x = nn.Conv2d(2, 2, 3), torch.randn(1, 2, 5, 5, requires_grad=True)
    tensors = [x, *layer.parameters()]
    apply_integration_mode(integration_mode, layer)
    if task == "training":
        return measure_median_seconds(lambda: layer(x).sum().backward())
    if task == "arrays":
        return measure_median_seconds(
            partial(convlib.conv2d, *[t.detach().numpy() for t in tensors])
        )
    function = convlib.torch.conv2d if integration_mode == "convert" else torch.conv2d
    return measure_median_seconds(partial(function, *[tensor.detach() for tensor in tensors]))


def print_row(name: str, seconds: Any, unit: str = "ms") -> None:
    scale = {"ms": 1e3, "us": 1e6}[unit]
    times = "".join(f"{value * scale:8.2f} {unit} " for value in seconds)
    ratios = "".join(f"{seconds[0] / value:7.2f}x" for value in seconds[1:])
    print(f"{times}{ratios}  {name}", flush=True)


def print_slower_layers(seconds_by_mode: list[dict[str, float]]) -> None:
    print_row(
        "  all convolutions", [sum(layer_seconds.values()) for layer_seconds in seconds_by_mode]
    )
    baseline, enabled, _ = seconds_by_mode
    for name in sorted(baseline, key=lambda name: baseline[name] - enabled[name]):
        if enabled[name] > baseline[name]:
            print_row(f"  {name}", [layer_seconds[name] for layer_seconds in seconds_by_mode])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.whole_models", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex on model/layout/task")
    parser.add_argument("--rounds", type=int, default=2, help="repetitions of each timing")
    parser.add_argument("--layers", action="store_true", help="also list the slower convolutions")
    arguments = parser.parse_args()
    rows = [row for row in ROWS if re.search(arguments.filter, row)]
    if not rows:
        parser.error(f"no row matches {arguments.filter!r}")
    headers = [f"{integration_mode:>11} " for integration_mode in INTEGRATION_MODES] + [
        f"{integration_mode:>8}" for integration_mode in INTEGRATION_MODES[1:]
    ]
    print(*headers, f"  on {torch.get_num_threads()} threads", sep="")
    # Each mode has its own process: page faults are a large part of these times, and depend on
    # earlier allocations.
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {
            integration_mode: stack.enter_context(ProcessPoolExecutor(1, context))
            for integration_mode in INTEGRATION_MODES
        }

        def measure_each_mode(measure: Callable[[str, str], Any], row: str) -> list[Any]:
            return [
                workers[integration_mode].submit(measure, row, integration_mode).result()
                for integration_mode in INTEGRATION_MODES
            ]

        def measure_minimum(measure: Callable[[str, str], float], row: str) -> list[float]:
            repetitions = [measure_each_mode(measure, row) for _ in range(arguments.rounds)]
            return list(map(min, zip(*repetitions, strict=True)))

        times = []
        for row in rows:
            times.append(measure_minimum(time_step, row))
            print_row(row, times[-1])
            if arguments.layers:
                print_slower_layers(measure_each_mode(time_convolutions, row))
        for task in TASKS:
            print_row(f"a tiny layer/{task}", measure_minimum(time_tiny_layer, task), "us")
        array_seconds = min(measure_minimum(time_tiny_layer, "arrays"))
        print(f"On arrays, that call takes {array_seconds * 1e6:.2f} us.\n")
    for index, integration_mode in enumerate(INTEGRATION_MODES[1:], 1):
        ratios = [seconds[0] / seconds[index] for seconds in times]
        mean = geometric_mean(ratios)
        print(f"{integration_mode}: geometric mean {mean:.2f}x, lowest {min(ratios):.2f}x.")


if __name__ == "__main__":
    main()

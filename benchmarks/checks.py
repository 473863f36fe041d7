"""Performance that the workloads do not show: ``python -m benchmarks.checks [section ...]``.

The sections cover the error checks on real data, narrow dtypes, the fused epilogue, scaling with
size and threads, a busy machine, first calls, and each algorithm's error.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import convlib
from convlib._common.cache import clear_cache
from convlib._cpu.device import CPU
from convlib._cpu.plan.choice import ALGORITHMS

from .libraries import Call, make_cpu_call
from .rows import LAYOUTS, PASSES, Layer, Row, load_workloads
from .timing import compute_relative_error, measure_median_seconds

LAYERS = {layer.name: layer for layer in load_workloads()}
SAMPLE_LAYERS = (
    "resnet-56",
    "mobilenet-project",
    "resnet-stem",
    "mobilenet-3x3",
    "unet3d",
    "image-5x5",
)


def format_time_ratios(base: Call, *calls: Call) -> str:
    """Returns each call's time over that of `base`, measured in alternation, as table columns."""
    repetitions = [
        [measure_median_seconds(call, 0.015) for call in (base, *calls)] for _ in range(3)
    ]
    base_seconds, *call_seconds = np.min(repetitions, 0)
    return "".join(f"{seconds / base_seconds:8.2f}" for seconds in call_seconds)


def replace_operands(call: partial, *operands: object) -> Call:
    return partial(call.func, *operands, **call.keywords)


def time_error_checks() -> None:
    """Time on a pretrained network's operands over that on Gaussian ones: each pass, then all."""
    from .pretrained import record_training_step

    rng = np.random.default_rng(0)
    for model in ("resnet18", "resnet50"):
        seconds = np.zeros((2, 3))
        for _, *pretrained_operands, stride, padding in record_training_step(model):
            x, w, y = buffers = [np.empty_like(array) for array in pretrained_operands]
            noise = [rng.standard_normal(array.shape, np.float32) for array in pretrained_operands]
            calls = [
                partial(convlib.conv2d, x, w, None, stride, padding),
                partial(convlib.grad.conv2d_input, x.shape, w, y, stride, padding),
                partial(convlib.grad.conv2d_weight, x, w.shape, y, stride, padding),
            ]
            repetitions = []
            for operands in (pretrained_operands, noise) * 3:
                for array, values in zip(buffers, operands, strict=True):
                    array[...] = values
                repetitions.append([measure_median_seconds(call, 0.01) for call in calls])
            seconds += np.reshape(repetitions, (3, 2, 3)).min(0)
        time_ratios = [*seconds[0] / seconds[1], seconds[0].sum() / seconds[1].sum()]
        print(f"{model:20}" + "".join(f"{ratio:8.2f}" for ratio in time_ratios))


def time_dtypes() -> None:
    """Time over that of float32: float16, bfloat16, uint8 input, then bias and ReLU fused."""
    from ml_dtypes import bfloat16

    for row in (
        Row(LAYERS[name], "forward", layout) for name in SAMPLE_LAYERS for layout in LAYOUTS
    ):
        call = make_cpu_call(row, 2)
        x, w = call.args
        calls = [
            replace_operands(call, x.astype(dtype), w.astype(dtype)) for dtype in ("f2", bfloat16)
        ]
        calls.append(replace_operands(call, np.abs(x * 50).astype("uint8"), w))
        calls.append(partial(call, np.ones(len(w), "float32"), activation="relu"))
        print(f"{row!s:45}{format_time_ratios(call, *calls)}")


def time_residual() -> None:
    """Time with bias, residual and ReLU fused, over a call without them plus a read of the
    residual."""
    for row in (
        Row(LAYERS[name], "forward", layout) for name in SAMPLE_LAYERS for layout in LAYOUTS
    ):
        call, y = make_cpu_call(row, 2), row.operands()[2]
        fused = partial(call, np.ones(y.shape[1], "float32"), residual=y, activation="relu")
        print(f"{row!s:45}{format_time_ratios(lambda call=call, y=y: (call(), y.max()), fused)}")


def time_scaling() -> None:
    """Time per output at ten times the batch, and at ten times the area; one thread over two."""
    for name in SAMPLE_LAYERS:
        layer = LAYERS[name]
        batch, channels, length, *other_sizes = layer.input
        shapes = [
            layer.input,
            (10 * batch, channels, length, *other_sizes),
            (batch, channels, 10 * length, *other_sizes),
        ]
        for pass_kind in PASSES:
            rows = [
                Row(Layer(**vars(layer) | {"input": shape}), pass_kind, "first") for shape in shapes
            ]
            calls = [make_cpu_call(row, 2) for row in rows]
            two_thread_seconds, *scaled_seconds = (measure_median_seconds(call) for call in calls)
            one_thread_seconds = measure_median_seconds(make_cpu_call(rows[0], 1))
            time_ratios = [
                *[seconds / 10 / two_thread_seconds for seconds in scaled_seconds],
                one_thread_seconds / two_thread_seconds,
            ]
            print(f"{rows[0]!s:45}" + "".join(f"{ratio:8.2f}" for ratio in time_ratios))


def time_activations() -> None:
    """A pointwise layer of 256 channels with each activation, over its time with none."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 28, 28, 256), "float32").transpose(0, 3, 1, 2)
    weight = convlib.pack(rng.standard_normal((256, 256, 1, 1), "float32") / 16)
    call = partial(convlib.conv2d, x, weight, np.ones(256, "float32"))
    for name in ("relu6", "hardswish", "sigmoid", "tanh", "silu", "gelu", ("leaky_relu", 0.1)):
        print(f"{name!s:20}{format_time_ratios(call, partial(call, activation=name))}")


def _count_calls_in_five_seconds(threads: int | None) -> int:
    if threads:
        convlib.set_num_threads(threads)
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, "float32") for shape in ((64, 44, 44), (64, 64, 3, 3)))
    call_count, deadline = 0, time.perf_counter() + 5
    while time.perf_counter() < deadline:
        convlib.conv2d(x, w, padding=1)
        call_count += 1
    return call_count


def time_busy_machine() -> None:
    """Default throughput with a process on each core, over that of one thread each; then that of
    one process, over that of a fixed count of threads."""
    cores = multiprocessing.cpu_count()
    for processes, fixed in ((cores, 1), (1, cores)):
        totals = []
        for threads in (None, fixed):
            with multiprocessing.get_context("spawn").Pool(processes) as pool:
                totals.append(sum(pool.map(_count_calls_in_five_seconds, [threads] * processes, 1)))
        print(f"{processes} at once{totals[0] / totals[1]:8.2f}")


def time_first_calls() -> None:
    """Microseconds for a first call with a new shape, and to plan a few larger layers."""
    for name in ("textbook", "lenet", *SAMPLE_LAYERS):
        call = make_cpu_call(Row(LAYERS[name], "forward", "first"), 2)
        if LAYERS[name].family != "tiny":
            call = partial(convlib.explain, call.func, *call.args, **call.keywords)
        times = []
        for _ in range(50):
            clear_cache()
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        print(f"{name:20}{statistics.median(times) * 1e6:8.0f}")


def measure_errors() -> None:
    """The worst relative L2 error of each algorithm in float32, over the workloads it can run."""
    max_errors: dict[tuple[str, str], float] = {}
    for layer in (layer for layer in LAYERS.values() if layer.dtype == "float32"):
        for pass_kind in PASSES:
            call = make_cpu_call(Row(layer, pass_kind, "first"), 2)
            float64_operands = [
                item if isinstance(item, tuple) else item.astype(float) for item in call.args
            ]
            expected = replace_operands(call, *float64_operands)(precision="strict")
            for CPU.forced_algorithm in ALGORITHMS:
                clear_cache()
                algorithm = convlib.explain(call.func, *call.args, **call.keywords).algorithm
                if algorithm == CPU.forced_algorithm:
                    error = compute_relative_error(call(), expected)
                    max_errors[algorithm, pass_kind] = max(
                        max_errors.get((algorithm, pass_kind), 0), error
                    )
            CPU.forced_algorithm = None
            clear_cache()
    for algorithm in ALGORITHMS:
        print(
            f"{algorithm:16}"
            + "".join(f"{max_errors[algorithm, pass_kind]:9.1e}" for pass_kind in PASSES)
        )


def main() -> None:
    sections: dict[str, Callable[[], None]] = {
        "error_checks": time_error_checks,
        "dtypes": time_dtypes,
        "residual": time_residual,
        "activations": time_activations,
        "scaling": time_scaling,
        "busy": time_busy_machine,
        "first_calls": time_first_calls,
        "errors": measure_errors,
    }
    parser = argparse.ArgumentParser("python -m benchmarks.checks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=" ".join(sections))
    requested = parser.parse_args().sections
    for name, run_section in sections.items():
        if not requested or name in requested:
            print(f"\n{name}: {run_section.__doc__}", flush=True)
            run_section()


if __name__ == "__main__":
    main()

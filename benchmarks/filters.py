"""Time `convlib.ndimage` and `convlib.signal` against SciPy and OpenCV, on default settings.

Run it as ``python -m benchmarks.filters [scipy|opencv] [--only PATTERN]``. Every result is compared
with the baseline's.
"""

import argparse
import re
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

import convlib

from .timing import measure_median_seconds, wait_until_idle

_REPETITION_COUNTS = {
    "scipy": 1,
    "opencv": 3,
}  # OpenCV's times vary severalfold, with its page faults.


class InputSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    axes: tuple[int, ...]  # the axes to filter
    derivative_dtype: str  # the dtype of a derivative


INPUTS = {
    "photo": InputSpec((3000, 4000, 3), "uint8", (0, 1), "int16"),
    "picture": InputSpec((2048, 2048), "float32", (0, 1), "float32"),
    "stack": InputSpec((48, 512, 512), "uint16", (0, 1, 2), "float32"),
    "grid": InputSpec((8, 12, 180, 360), "float64", (2, 3), "float64"),
    "sound": InputSpec((60 * 44100,), "float32", (0,), "float32"),
    "thumbnail": InputSpec((32, 32), "float32", (0, 1), "float32"),
}


class FilterRow(NamedTuple):
    data: str
    label: str
    convlib_call: Callable[[], Any]
    baseline_call: Callable[[], Any]
    kind: str = ""  # "fft" if SciPy uses an FFT; "large" for OpenCV's kernels over 21 x 21


@cache
def get_input(name: str) -> np.ndarray:
    shape, dtype, *_ = INPUTS[name]
    rng = np.random.default_rng(0)
    if dtype.startswith("uint"):
        return rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    array = rng.standard_normal(shape, dtype)
    if name == "grid":
        array[..., 40:90, 100:220] = np.nan  # a continent
    return array


def make_kernel(*shape: int, dtype: str = "float32") -> np.ndarray:
    weights = np.random.default_rng(1).random(shape)
    return (weights / weights.sum()).astype(dtype)


def _generate_scipy_calls(name: str) -> Iterator[tuple[str, str, tuple[Any, ...], dict[str, Any]]]:
    """Yields each call's function name, label, arguments and keyword arguments."""
    x, (_, dtype, axes, derivative_dtype) = get_input(name), INPUTS[name]
    kernel_dtype = "float64" if dtype == "float64" else "float32"
    small_taps, large_taps = {1: (31, 22050), 2: (5, 31), 3: (3, 9)}[len(axes)]
    kernel, kernel_1d, axes_option = (
        make_kernel(*[small_taps] * len(axes)),
        make_kernel(9),
        {"axes": axes},
    )
    yield "ndimage.correlate", f"{small_taps} taps per axis", (x, kernel), axes_option
    yield "ndimage.convolve", f"{small_taps} taps per axis", (x, kernel), axes_option
    yield "ndimage.correlate1d", "9 taps, first axis", (x, kernel_1d, axes[0]), {}
    yield "ndimage.convolve1d", "9 taps, last axis", (x, kernel_1d, axes[-1]), {}
    yield "ndimage.gaussian_filter", "sigma 2", (x, 2.0), axes_option
    if len(axes) < x.ndim:
        yield "ndimage.gaussian_filter", "sigma 1, every axis", (x, 1.0), {}
    yield "ndimage.gaussian_filter1d", "sigma 3", (x, 3.0, axes[-1]), {}
    yield "ndimage.gaussian_laplace", "sigma 1.5", (x, 1.5, kernel_dtype), axes_option
    sigmas = [1.5 * (a in axes) for a in range(x.ndim)]
    yield "ndimage.gaussian_gradient_magnitude", "sigma 1.5", (x, sigmas, kernel_dtype), axes_option
    yield "ndimage.uniform_filter", "size 5", (x, 5), axes_option
    yield "ndimage.uniform_filter", "size 31", (x, 31), axes_option
    yield "ndimage.uniform_filter1d", "size 15", (x, 15, axes[0]), {}
    yield "ndimage.sobel", "", (x, axes[0], derivative_dtype), {}
    yield "ndimage.prewitt", "", (x, axes[-1], derivative_dtype), {}
    yield "ndimage.laplace", "", (x, derivative_dtype), axes_option
    small_kernel, large_kernel = (
        make_kernel(*[taps if a in axes else 1 for a in range(x.ndim)], dtype=kernel_dtype)
        for taps in (small_taps, large_taps)
    )
    yield "signal.convolve", f"{small_taps} taps per axis", (x, small_kernel, "same"), {}
    yield "signal.correlate", f"{small_taps} taps per axis", (x, small_kernel, "valid"), {}
    yield "signal.fftconvolve", f"{large_taps} taps per axis", (x, large_kernel, "same"), {}
    yield "signal.oaconvolve", f"{large_taps} taps per axis", (x, large_kernel), {}
    plane = {"photo": np.s_[..., 1], "stack": 0, "grid": (0, 0), "sound": None}.get(name, ...)
    kernel_2d = make_kernel(*(1, small_taps) if name == "sound" else (5, 5), dtype=kernel_dtype)
    yield "signal.convolve2d", "one plane", (x[plane], kernel_2d), {}
    yield "signal.correlate2d", "one plane", (x[plane], kernel_2d, "same", "symm"), {}
    yield (
        "signal.upfirdn",
        "24 taps, 1 / 3",
        (make_kernel(24, dtype=kernel_dtype), x, 1, 3, axes[-1]),
        {},
    )
    up, down = (160, 147) if name == "sound" else (2, 3)
    yield "signal.resample_poly", f"{up} / {down}", (x, up, down, axes[0]), {}


def generate_scipy_rows(name: str) -> Iterator[FilterRow]:
    for path, note, arguments, options in _generate_scipy_calls(name):
        module, function = path.split(".")
        baseline = import_module(f"scipy.{module}")
        uses_fft = function in ("fftconvolve", "oaconvolve") or (
            path in ("signal.convolve", "signal.correlate")
            and baseline.choose_conv_method(*arguments) == "fft"
        )
        convlib_call, baseline_call = (
            partial(getattr(library, function), *arguments, **options)
            for library in (getattr(convlib, module), baseline)
        )
        yield FilterRow(name, f"{path} {note}", convlib_call, baseline_call, "fft" * uses_fft)


def generate_opencv_rows(name: str) -> Iterator[FilterRow]:
    if name not in ("photo", "picture"):
        return
    cv2, ndimage, x = import_module("cv2"), convlib.ndimage, get_input(name)
    options = {"mode": "mirror", "axes": (0, 1)}

    def make_row(
        function: str, taps: int, convlib_call: Callable[[], Any], *arguments: Any
    ) -> FilterRow:
        baseline_call = partial(getattr(cv2, function), x, *arguments)
        return FilterRow(
            name, f"{function} {taps} x {taps}", convlib_call, baseline_call, "large" * (taps > 21)
        )

    for taps in (3, 5, 9, 19, 41, 101):
        convlib_call = partial(ndimage.gaussian_filter, x, taps / 6, radius=taps // 2, **options)
        yield make_row("GaussianBlur", taps, convlib_call, (taps, taps), taps / 6)
    for taps in (3, 5, 9, 13, 21, 31, 51):
        kernel = make_kernel(taps, taps)
        yield make_row(
            "filter2D", taps, partial(ndimage.correlate, x, kernel, **options), -1, kernel
        )
    for taps in (3, 5, 11, 21, 51, 201):
        yield make_row(
            "blur", taps, partial(ndimage.uniform_filter, x, taps, **options), (taps, taps)
        )
    # `sobel` would smooth across a photograph's colours too, as SciPy's does.
    derivative_dtype = INPUTS[name].derivative_dtype
    convlib_call = partial(ndimage.sobel, x, 1, derivative_dtype, "mirror")
    if x.ndim == 3:
        convlib_call = partial(
            ndimage.correlate, x, np.outer([1, 2, 1], [-1, 0, 1]), derivative_dtype, **options
        )
    yield make_row(
        "Sobel", 3, convlib_call, cv2.CV_16S if derivative_dtype == "int16" else cv2.CV_32F, 1, 0
    )


def check_result(row: FilterRow, actual: np.ndarray, expected: np.ndarray) -> None:
    """Exits if the results differ. The baselines truncate or round integers after each axis, and
    SciPy may spread NaN."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        raise SystemExit(f"{row.data} {row.label}: the shapes or dtypes differ")
    actual_sample, expected_sample = (
        array.flat[:: array.size // 50_000 | 1] * 1.0 for array in (actual, expected)
    )
    is_finite = np.isfinite(expected_sample)
    tolerance = (
        3 if actual.dtype.kind in "iu" else 1e-4 * abs(expected_sample[is_finite]).max(initial=0)
    )
    if not (error := abs(actual_sample - expected_sample)[is_finite].max(initial=0)) <= tolerance:
        raise SystemExit(f"{row.data} {row.label}: the results differ by {error:.2g}")


def time_call(call: Callable[[], Any]) -> tuple[float, np.ndarray]:
    """Returns the seconds per call and the result. A call of over 0.1 s runs only once."""
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    if seconds < 0.1:
        seconds = measure_median_seconds(call, 0.03)
    wait_until_idle()
    return seconds, result


def time_row(row: FilterRow, repetition_count: int) -> tuple[float, float]:
    """Returns the minimum seconds of convlib and of the baseline, measured in alternation."""
    times = []
    for _ in range(repetition_count):
        (convlib_seconds, result), (baseline_seconds, expected) = (
            time_call(row.convlib_call),
            time_call(row.baseline_call),
        )
        check_result(row, result, expected)
        times.append((convlib_seconds, baseline_seconds))
    return min(convlib_seconds for convlib_seconds, _ in times), min(
        baseline_seconds for _, baseline_seconds in times
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baselines", nargs="*", default=["scipy", "opencv"])
    parser.add_argument("--only", default="", help="a pattern that a row's data and label match")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Use of fft convolution on input with NAN")
    for baseline in arguments.baselines:
        generate_rows, ratios = (
            {"scipy": generate_scipy_rows, "opencv": generate_opencv_rows}[baseline],
            [],
        )
        for row in (row for name in INPUTS for row in generate_rows(name)):
            if re.search(arguments.only, f"{row.data} {row.label}"):
                convlib_seconds, baseline_seconds = time_row(row, _REPETITION_COUNTS[baseline])
                ratio = baseline_seconds / convlib_seconds
                ratios.append((row, ratio))
                print(
                    f"{row.data:9} {row.label:45} {convlib_seconds * 1e3:9.3f} ms  {baseline} "
                    f"{baseline_seconds * 1e3:9.3f} ms {ratio:7.2f}x {row.kind}",
                    flush=True,
                )
        counted = [(row, ratio) for row, ratio in ratios if row.kind != "large"]
        for name in (*INPUTS, "all"):
            if data_ratios := [ratio for row, ratio in counted if name in (row.data, "all")]:
                mean = geometric_mean(data_ratios)
                print(f"{baseline}, {name}: {mean:.1f}x, and at least {min(data_ratios):.2f}x")


if __name__ == "__main__":
    main()

"""Estimates of SciPy's time for a call, in nanoseconds, from its arguments alone.

The choice of library never depends on earlier calls, so equal calls give equal bits. The
coefficients were measured on SciPy 1.17. The small jobs of `benchmarks.scipy_jobs` check them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

Arguments = dict[str, Any]

# convlib needs about this long to plan and run a small filter for a new shape.
MIN_SCIPY_NANOSECONDS = 600_000
_PASS_NANOSECONDS = 3.0  # for each element of a pass of `ndimage`, apart from its products
_PRODUCT_NANOSECONDS = 0.5
_CONVOLVE2D_PRODUCT_NANOSECONDS = 2.0
# For each element of the larger operand, in an FFT convolution or in `numpy.convolve`.
_ELEMENT_NANOSECONDS = 20.0
# Up to this many taps, `numpy.convolve` has an unrolled loop that is about as fast as convlib.
_MAX_UNROLLED_TAPS = 11
_LFILTER_ROW_NANOSECONDS = 3000.0
# A resampler takes this many times as long to plan as a filter.
_RESAMPLER_PLANNING_RATIO = 3
_DESIGNED_TAPS_PER_RATE = 20  # in the filter that `resample_poly` designs


def _estimate_correlation(arguments: Arguments) -> Any:
    tap_count = arguments["weights"].size
    return arguments["input"].size * (_PASS_NANOSECONDS + _PRODUCT_NANOSECONDS * tap_count)


def _estimate_separable(arguments: Arguments, has_term_per_axis: bool = False) -> Any:
    input, sigma, axes = arguments["input"], arguments.get("sigma", 0), arguments.get("axes")
    pass_count = input.ndim if axes is None else len(axes) if hasattr(axes, "__len__") else 1
    # A Gaussian has 8 * sigma taps by default, and SciPy multiplies each symmetric pair once.
    product_count = 4 * float(sum(sigma) / len(sigma) if hasattr(sigma, "__len__") else sigma)
    pass_time = _PASS_NANOSECONDS + _PRODUCT_NANOSECONDS * product_count
    return input.size * pass_count ** (1 + has_term_per_axis) * pass_time


def _estimate_single_pass(arguments: Arguments) -> Any:
    return _estimate_separable(arguments) / arguments["input"].ndim


def _estimate_fftconvolve(arguments: Arguments) -> Any:
    sizes = arguments["in1"].size, arguments["in2"].size
    return max(sizes) * _ELEMENT_NANOSECONDS if all(sizes) else 0


def _estimate_convolve(arguments: Arguments) -> Any:
    in1, in2 = arguments["in1"], arguments["in2"]
    is_unrolled = in1.ndim == 1 and min(in1.size, in2.size) <= _MAX_UNROLLED_TAPS
    return 0 if is_unrolled else _estimate_fftconvolve(arguments)


def _estimate_convolve2d(arguments: Arguments) -> Any:
    return arguments["in1"].size * arguments["in2"].size * _CONVOLVE2D_PRODUCT_NANOSECONDS


def _estimate_lfilter(arguments: Arguments) -> Any:
    x, tap_count = arguments["x"], arguments["b"].size
    element_time = _ELEMENT_NANOSECONDS if tap_count > _MAX_UNROLLED_TAPS else 1
    return x.size * (element_time + _LFILTER_ROW_NANOSECONDS / x.shape[arguments["axis"]])


def _estimate_resampling(arguments: Arguments) -> Any:
    up, down = float(arguments["up"]), float(arguments["down"])
    tap_count = arguments["h"].size if "h" in arguments else _DESIGNED_TAPS_PER_RATE * max(up, down)
    product_count = arguments["x"].size * tap_count / down
    return product_count * _PRODUCT_NANOSECONDS / _RESAMPLER_PLANNING_RATIO


_estimate_derivatives = partial(_estimate_separable, has_term_per_axis=True)

ESTIMATORS: dict[str, dict[str, Callable[[Arguments], float]]] = {
    "convlib.ndimage": {
        "convolve": _estimate_correlation,
        "convolve1d": _estimate_correlation,
        "correlate": _estimate_correlation,
        "correlate1d": _estimate_correlation,
        "gaussian_filter": _estimate_separable,
        "gaussian_filter1d": _estimate_single_pass,
        "gaussian_gradient_magnitude": _estimate_derivatives,
        "gaussian_laplace": _estimate_derivatives,
        "laplace": _estimate_separable,
        "prewitt": _estimate_separable,
        "sobel": _estimate_separable,
        "uniform_filter": _estimate_separable,
        "uniform_filter1d": _estimate_single_pass,
    },
    "convlib.signal": {
        "convolve": _estimate_convolve,
        "convolve2d": _estimate_convolve2d,
        "correlate": _estimate_convolve,
        "correlate2d": _estimate_convolve2d,
        "fftconvolve": _estimate_fftconvolve,
        "lfilter": _estimate_lfilter,
        "oaconvolve": _estimate_fftconvolve,
        "resample_poly": _estimate_resampling,
        "upfirdn": _estimate_resampling,
    },
}

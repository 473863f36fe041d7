"""Decides whether convlib or SciPy computes a call of one of SciPy's functions.

convlib computes it only if that is faster, and if the results differ by no more than rounding and
the spread of NaN.
"""

import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from .._common.aliases import Array
from . import costs
from .costs import Arguments

_FLOATING_DTYPES = frozenset(map(np.dtype, "fdFD"))
_OPERAND_DTYPES = _FLOATING_DTYPES | frozenset(map(np.dtype, "?bBhHiIlLqQ"))
_OPERAND_NAMES = frozenset(["input", "weights", "in1", "in2", "h", "x", "b", "a", "zi"])
_CONVERTED_TYPES = (list, tuple, int, float, complex, np.generic)
_EPSILON = float(np.finfo(np.float64).eps)
# SciPy's 1-D filters treat weights as symmetric if they are so to within an absolute `_EPSILON`.
# For weights below this magnitude, that changes results by more than rounding.
_MIN_1D_WEIGHT = 1e-6
# With `output=input`, these functions of SciPy's read elements that they have overwritten.
_OUT_OF_PLACE_FUNCTIONS = frozenset(
    ["convolve", "correlate", "gaussian_gradient_magnitude", "gaussian_laplace", "laplace"]
)


class _ThreadState(threading.local):
    scipy_depth = 0  # the number of patched functions in which this thread runs SciPy's body


_thread_state = _ThreadState()


def _zero_tiny_weights(weights: Array) -> Array:
    """Returns `weights` without the real and imaginary parts that SciPy's N-D filters drop."""
    weights = weights.copy()
    for part in (weights.real, weights.imag)[: 1 + (weights.dtype.kind == "c")]:
        part[(part >= -_EPSILON) & (part <= _EPSILON)] = 0
    return weights


def _prepare_ndimage_call(name: str, arguments: Arguments, operands: list[Array]) -> bool:
    input, output = arguments["input"], arguments["output"]
    if type(output) is np.ndarray:
        is_in_place = output is input and name not in _OUT_OF_PLACE_FUNCTIONS
        if not is_in_place and any(np.may_share_memory(output, array) for array in operands):
            return False
    elif not (output is None or isinstance(output, (type, np.dtype, str))):
        return False
    is_complex = any(array.dtype.kind == "c" for array in operands)
    if output is None:
        if input.dtype.kind != "f" and not is_complex:
            return False
    else:
        dtype = output.dtype if type(output) is np.ndarray else np.dtype(output)
        if dtype not in _FLOATING_DTYPES or (dtype.kind == "c") != is_complex:
            return False
    if name in ("convolve", "correlate"):
        arguments["weights"] = _zero_tiny_weights(arguments["weights"])
    elif "weights" in arguments:
        return bool(abs(arguments["weights"]).max() >= _MIN_1D_WEIGHT)
    return True


def _prepare_signal_call(name: str, arguments: Arguments, operands: list[Array]) -> bool:
    if name == "upfirdn":
        return True
    if name == "resample_poly":
        # SciPy subtracts a background from `x`, and scales `window`, each in its own dtype, in
        # which integers can wrap around.
        window, has_background = arguments["window"], arguments["padtype"] in ("minimum", "maximum")
        if has_background and arguments["x"].dtype not in _FLOATING_DTYPES:
            return False
        if type(window) in (np.ndarray, list):
            return np.asarray(window).dtype in _FLOATING_DTYPES
        return isinstance(window, (str, tuple, int, float))
    if name in ("fftconvolve", "oaconvolve"):
        # Where no axis has a size above 1 in both operands, SciPy multiplies them in their dtypes.
        shapes = np.minimum(*[array.shape for array in operands])
        axes = arguments["axes"]
        return bool(np.max(shapes if axes is None else shapes.take(axes)) > 1)
    if np.result_type(*operands) not in _FLOATING_DTYPES:
        return False
    if name == "lfilter":
        return bool(arguments["a"].size == 1 and arguments["a"].all())
    if name in ("convolve", "correlate"):
        if arguments["method"] == "oa" and import_module("scipy").__version__.startswith("1."):
            return False
        # SciPy warns of a non-finite operand if it chooses an FFT.
        return all(np.isfinite(array).all() for array in operands)
    return True


class Dispatcher:
    """Runs the eligible calls of one of SciPy's functions on convlib's `function`.

    As a context manager, it surrounds SciPy's body. The patched functions that the body calls then
    run on SciPy too, so that the result is SciPy's, bit for bit.
    """

    def __init__(self, function: Callable[..., Any], parameter_names: list[str]) -> None:
        self.function, self.name = function, function.__name__
        self.operand_names = [name for name in parameter_names if name in _OPERAND_NAMES]
        is_ndimage = function.__module__.endswith("ndimage")
        self.prepare_call = _prepare_ndimage_call if is_ndimage else _prepare_signal_call
        self.estimate_time = costs.ESTIMATORS[function.__module__][self.name]

    def __enter__(self) -> None:
        _thread_state.scipy_depth += 1

    def __exit__(self, *exception: object) -> None:
        _thread_state.scipy_depth -= 1

    def run(self, **arguments: Any) -> Any:
        """Returns convlib's result, or None if SciPy must compute the call."""
        if _thread_state.scipy_depth:
            return None
        try:
            return self.function(**arguments) if self._accept_call(arguments) else None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            # convlib checks its arguments before it writes. SciPy raises its own error for them, or
            # computes a call that is beyond convlib's limits.
            return None

    def _accept_call(self, arguments: Arguments) -> bool:
        """Returns whether convlib computes the call, and converts `arguments` for it."""
        operands = []
        for name in self.operand_names:
            operand = arguments[name]
            if type(operand) is not np.ndarray:
                if operand is None and name == "zi":
                    continue
                if not isinstance(operand, _CONVERTED_TYPES):
                    return False
                operand = arguments[name] = np.asarray(operand)
            operands.append(operand)
        return (
            self.estimate_time(arguments) >= costs.MIN_SCIPY_NANOSECONDS
            and all(array.dtype in _OPERAND_DTYPES for array in operands)
            and self.prepare_call(self.name, arguments, operands)
        )

"""`signal.lfilter`: an FIR filter is a causal convolution, and its state is the full convolution's
last outputs."""

from importlib import import_module
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._call.operands import as_aligned_native, as_arrays, as_host_array
from .._common.aliases import Array
from .._common.cache import get_or_create
from .._common.geometry import Axis
from ..errors import ShapeError
from .calls import FilterPlan, make_filter_plan, make_plan_key
from .filter import Filter, check_dtype, is_finite
from .signals import convolve_signals, parse_convolve


def _plan_fir_filter(x: Array, weights: Array, axis: int, extra_count: int) -> FilterPlan:
    """Plans the first ``x.shape[axis] + extra_count`` outputs of the full convolution."""
    axes = [Axis(size, size) for size in x.shape]
    size = x.shape[axis]
    axes[axis] = Axis(size, size + extra_count, weights.size, pad_before=weights.size - 1)
    return make_filter_plan(Filter(tuple(axes), ((np.flip(weights),),)), x, weights.dtype)


def _check_state(zi: Array, x: Array, axis: int, state_size: int) -> None:
    expected_shape = (*x.shape[:axis], state_size, *x.shape[axis + 1 :])
    if zi.ndim != x.ndim:
        raise ShapeError(
            f"Dimensions of parameters x and zi must match, but x.ndim={x.ndim}, zi.ndim={zi.ndim}"
        )
    sizes = zip(zi.shape, expected_shape, strict=True)
    if zi.shape[axis] != state_size or any(size not in (1, expected) for size, expected in sizes):
        raise ShapeError(
            f"Unexpected shape for parameter zi: expected {expected_shape}, found {zi.shape}"
        )


def apply_lfilter(b: Any, a: Any, x: Any, axis: Any, zi: Any) -> Any:
    b, a = np.atleast_1d(as_host_array("b", b)), np.atleast_1d(as_host_array("a", a))
    for name, coefficients in (("b", b), ("a", a)):
        if coefficients.ndim != 1 or not coefficients.size:
            raise ShapeError(
                f"Parameter {name} is not a non-empty 1d array, since "
                f"{name}.shape={coefficients.shape}"
            )
    if a.size > 1:
        return import_module("scipy.signal").lfilter(b, a, x, axis, zi)
    device, arrays = as_arrays({"x": x} if zi is None else {"x": x, "zi": zi})
    x, zi = as_aligned_native(arrays["x"]), arrays.get("zi")
    dtypes = {name: array.dtype for name, array in {"b": b, "a": a, **arrays}.items()}
    for name, dtype in dtypes.items():
        check_dtype(name, dtype)
    dtype = np.result_type(*dtypes.values())
    if dtype.kind in "biu":
        raise NotImplementedError(
            f"Parameter's dtypes produced result type '{dtype}', which is not supported: pass a=1.0"
        )
    if not x.ndim:
        raise ShapeError("x must be at least 1-D, but has shape ()")
    axis = normalize_axis_index(axis, x.ndim)
    size, state_size = x.shape[axis], b.size - 1
    if zi is not None:
        _check_state(zi, x, axis, state_size)
    weights = (b.astype(dtype) / a.astype(dtype)).reshape(-1, *[1] * (x.ndim - 1 - axis))
    weights = weights[(None,) * axis]
    with device.make_current():
        if not x.size:  # An empty block of a stream leaves the state unchanged.
            shape = (*x.shape[:axis], size + state_size, *x.shape[axis + 1 :])
            outputs = device.xp.zeros(shape, dtype)
        elif is_finite(weights):
            options = (axis, 0 if zi is None else state_size)
            key = make_plan_key(_plan_fir_filter, (x,), weights, options)
            outputs = get_or_create(key, _plan_fir_filter, x, weights, *options).execute(x)
        else:  # These weights must not multiply the padding.
            weights = device.xp.asarray(weights)
            outputs = convolve_signals(parse_convolve, x, weights, "full", "direct", 1)
        leading_slices = (slice(None),) * axis
        y = outputs[(*leading_slices, slice(size))]
        if zi is None:
            return y
        outputs[(*leading_slices, slice(state_size))] += zi
        # A view would keep each block of a stream in memory for as long as its state.
        return y, outputs[(*leading_slices, slice(size, None))].copy()

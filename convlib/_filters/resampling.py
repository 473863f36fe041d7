"""Validates the arguments of `upfirdn` and `resample_poly`, with SciPy's rules and exceptions."""

from collections.abc import Callable, Hashable
from importlib import import_module
from math import gcd
from numbers import Real
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._call.operands import as_aligned_native, as_array, as_host_array, get_array_device
from .._common.aliases import Array, DType
from .._common.cache import get_or_create
from .._common.device import Device
from .._common.integers import ceil_div
from ..errors import ShapeError
from .calls import make_plan_key
from .extensions import EXTRAPOLATING_MODES
from .filter import cast_weights, check_dtype, choose_compute_dtype
from .polyphase import PADDED_MODES, PolyphaseFilter, Resampler

_MODES = (*PADDED_MODES, *EXTRAPOLATING_MODES)
_BACKGROUND_REDUCTIONS = {"maximum": "max", "mean": "mean", "median": "median", "minimum": "min"}
_PADTYPES = (*_BACKGROUND_REDUCTIONS, *_MODES)
_LOBE_COUNT = 10  # the lobes of the designed filter's sinc on each side of its center
_MAX_RATE = 2**31 - 1  # the limit on `up` and `down`, as on any stride
_MAX_DESIGNED_RATE = 2**20  # At this rate, the designed filter occupies 160 MiB.


def _check_rates(up: int, down: int, limit: int, condition: str = "") -> None:
    if max(up, down) > limit:
        raise ShapeError(f"up and down must be at most {limit}{condition}, but are {up} and {down}")


def _make_filter(
    key: Hashable, device: Device, h: Array, up: int, down: int, *dtypes: DType
) -> PolyphaseFilter:
    """Returns a filter whose output dtype is the common type of `dtypes` and float32."""
    check_dtype("h", h.dtype)
    if h.ndim != 1 or not h.size:
        raise ShapeError(f"h must be 1-D with non-zero length, but has shape {h.shape}")
    dtype = np.result_type(
        *[np.promote_types(operand_dtype, np.float32) for operand_dtype in dtypes]
    )
    return PolyphaseFilter(
        cast_weights(h, choose_compute_dtype(device, dtype, dtype, h)), up, down, 0, dtype, key
    )


def _plan_resampler(
    make_filter: Callable[..., PolyphaseFilter], x: Array, h: Array, axis: Any, *options: Any
) -> Resampler:
    """Returns a resampler for `x`. Inputs of all shapes share one cached filter."""
    check_dtype("x", x.dtype)
    device = get_array_device(x)
    key = make_plan_key(make_filter, (), h, (device.display_name, x.dtype.num, options))
    filter = get_or_create(key, make_filter, key, device, x.dtype, h, *options)
    axis = normalize_axis_index(axis, x.ndim)
    length = x.shape[axis] * filter.up
    if make_filter is _make_upfirdn_filter:
        length += len(filter.h) - filter.up
    return Resampler(x, filter, axis, max(ceil_div(length, filter.down), 0))


def _get_resampler(make_filter: Any, x: Array, h: Array, *options: Any) -> Resampler:
    """`options` holds the axis, and then the last arguments of `make_filter`."""
    key = make_plan_key(make_filter, (x,), h, options)
    return get_or_create(key, _plan_resampler, make_filter, x, h, *options)


def _convert_cval(cval: Any, dtype: DType) -> complex:
    if isinstance(cval, (str, bytes)):
        raise TypeError(f"cval must be a number, not {type(cval).__name__}")
    if dtype.kind != "c" and isinstance(cval, (complex, np.complexfloating)):
        raise TypeError(f"cval must be real, like the result, but is {cval}")
    return complex(cval) if dtype.kind == "c" else float(cval)


def _make_upfirdn_filter(
    key: Hashable, device: Device, x_dtype: DType, h: Array, up: Any, down: Any
) -> PolyphaseFilter:
    if int(up) < 1 or int(down) < 1:
        raise ShapeError(f"Both up and down must be >= 1, but are {up} and {down}")
    _check_rates(int(up), int(down), _MAX_RATE)
    return _make_filter(key, device, h, int(up), int(down), h.dtype, x_dtype)


def upfirdn(h: Any, x: Any, up: Any, down: Any, axis: Any, mode: Any, cval: Any) -> Array:
    h, x = as_host_array("h", h), as_aligned_native(as_array("x", x))
    resampler = _get_resampler(_make_upfirdn_filter, x, h, axis, up, down)
    if mode.lower() not in _MODES:
        raise ShapeError(f"Unknown mode: {mode!r} is not one of {list(_MODES)}")
    with resampler.device.make_current():
        return resampler(x, mode.lower(), _convert_cval(cval, resampler.dtype))


def _design_low_pass(rate: int, window: Any) -> Array:
    """Returns a windowed sinc of unit sum, with a cutoff of 1 / `rate` of the Nyquist frequency."""
    taps = 2 * _LOBE_COUNT * rate + 1
    is_kaiser = isinstance(window, tuple) and len(window) == 2 and window[0] == "kaiser"
    if not (is_kaiser or isinstance(window, Real)):
        return import_module("scipy.signal").firwin(taps, 1 / rate, window=window)
    weights = np.sinc(np.arange(taps) / rate - _LOBE_COUNT)
    weights *= np.kaiser(taps, float(window[1] if is_kaiser else window))
    return weights / weights.sum()


def _make_centered_filter(
    key: Hashable, device: Device, x_dtype: DType, h: Array, up: int, down: int, *options: Any
) -> PolyphaseFilter:
    window, padtype = options
    is_floating = x_dtype.kind not in "biu"
    if h is None:
        _check_rates(up, down, _MAX_DESIGNED_RATE, " in lowest terms, unless window is an array")
        h = _design_low_pass(max(up, down), window)
        h_dtype = x_dtype if is_floating else h.dtype
    elif h.ndim > 1:
        raise ShapeError(f"window must be 1-D, but has shape {h.shape}")
    else:
        _check_rates(up, down, _MAX_RATE, " in lowest terms")
        h_dtype = h.dtype
    input_dtype = (
        np.dtype(np.float64) if padtype in ("mean", "median") and not is_floating else x_dtype
    )
    filter = _make_filter(key, device, h, up, down, h_dtype, input_dtype)
    return filter._replace(h=filter.h * up, shift=(len(h) - 1) // 2)


def resample_poly(
    x: Any, up: Any, down: Any, axis: Any, window: Any, padtype: Any, cval: Any
) -> Array:
    x = as_aligned_native(as_array("x", x))
    for name, value in (("up", up), ("down", down)):
        if value != int(value):
            raise ShapeError(f"{name} must be an integer, but is {value}")
    if up < 1 or down < 1:
        raise ShapeError(f"up and down must be >= 1, but are {up} and {down}")
    if cval is not None and padtype != "constant":
        raise ShapeError(f"cval has no effect when padtype is {padtype!r}")
    divisor, device = gcd(int(up), int(down)), get_array_device(x)
    up, down, h = int(up) // divisor, int(down) // divisor, None
    if up == down == 1:
        with device.make_current():
            return x.copy()
    if padtype not in _PADTYPES:
        raise ShapeError(f"padtype must be one of: {', '.join(_PADTYPES)}; not {padtype!r}")
    if isinstance(window, list) or getattr(window, "ndim", None):
        h, window = as_host_array("window", window), None
    resampler = _get_resampler(_make_centered_filter, x, h, axis, up, down, window, padtype)
    with device.make_current():
        if padtype in _MODES:
            return resampler(
                x, padtype, _convert_cval(0 if cval is None else cval, resampler.dtype)
            )
        with np.errstate(all="ignore"):
            x = x.astype(resampler.dtype, copy=False)
            background = getattr(device.xp, _BACKGROUND_REDUCTIONS[padtype])(
                x, axis=axis, keepdims=True
            )
            result = resampler(x - background, "constant", 0)
            result += background
        return result

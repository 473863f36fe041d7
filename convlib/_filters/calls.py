"""Cached filter plans, and the steps of an `ndimage` call: operands, `output` and dispatch."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from .. import _dask
from .._call.checks import check_out
from .._call.memory import may_overlap
from .._call.operands import (
    as_aligned_native,
    as_array,
    as_arrays,
    as_host_array,
    get_array_device,
    is_dask,
    replace_dask_arrays,
)
from .._common.aliases import Array, DType, Shape
from .._common.cache import get_or_create, lookup
from .._common.call_key import make_call_key
from .._common.device import Device
from .._common.geometry import Mode
from .._cpu.device import CPU
from ..errors import ShapeError
from . import images
from .filter import (
    Combination,
    Filter,
    check_dtype,
    choose_compute_dtype,
    promote_if_complex,
    resolve_precision,
)
from .rewrites import FilterFunction, plan_filter

# Plans with larger weights are not cached: planning is a small part of their calls' time.
_MAX_KEYED_WEIGHT_BYTES = 8192

# A plan may hold each weight in its key, in two float64 arrays and in a table of the tiled engine.
_PLAN_BYTES_PER_WEIGHT = 96


class FilterPlan(NamedTuple):
    """A planned filter, valid for any source of the planned shape, strides and dtype."""

    device: Device
    shape: Shape
    dtype: DType
    run: FilterFunction
    nbytes: int = 0  # an upper bound on the arrays that `run` holds

    def execute(self, source: Array, out: Array | None = None) -> Array:
        if out is None:
            out = self.device.empty(self.shape, self.dtype, False)
        if self.device is CPU:
            self.run(source, out)
        else:
            with self.device.make_current():
                self.run(source, out)
        return out


def make_plan_key(
    function: object, arrays: tuple[Array, ...], weights: Array, options: Any
) -> Hashable:
    """Returns a cache key that includes the values of `weights`, since a plan holds them. Returns
    None if the plan must not be cached."""
    if type(weights) is list:
        return make_call_key(function, arrays, (options, weights))
    key = make_call_key(function, (*arrays, weights), options)
    if key is None or weights is None:
        return key
    is_keyed = type(weights) is np.ndarray and weights.nbytes <= _MAX_KEYED_WEIGHT_BYTES
    return (key, weights.tobytes()) if is_keyed else None


def make_filter_plan(
    filter: Filter, source: Array, dtype: DType, out: Array | None = None
) -> FilterPlan:
    """Chooses the precision of `filter` and plans it for `out`, or for a new array of `dtype`."""
    device = get_array_device(source)
    filter = resolve_precision(device, filter, source.dtype, dtype)
    if 0 in filter.shape:
        return FilterPlan(device, filter.shape, dtype, lambda source, destination: None)
    with device.make_current():
        destination = device.empty(filter.shape, dtype, False) if out is None else out
        nbytes = _PLAN_BYTES_PER_WEIGHT * sum([factor.size for factor in filter.factors])
        run = plan_filter(device, filter, source, destination)
        return FilterPlan(device, filter.shape, dtype, run, nbytes)


def _convert_operands(input: Any, weights: Any) -> tuple[Array, Array | None]:
    """Returns `input` as a NumPy, CuPy or Dask array, and `weights` as a NumPy array or None."""
    if isinstance(weights, (list, tuple)):  # A list has no device to compare with the input's.
        return _convert_operands(input, None)[0], as_array("weights", weights)
    raw_operands = {"input": input} if weights is None else {"input": input, "weights": weights}
    if is_dask(weights):
        raise TypeError("weights is a Dask array, but must be known now: pass weights.compute()")
    arrays = as_arrays(replace_dask_arrays(raw_operands))[1]
    if weights is not None:
        weights = as_host_array("weights", arrays["weights"])
    return input if is_dask(input) else as_aligned_native(arrays["input"]), weights


def _has_complex_operand(input: Array, weights: Array | None) -> bool:
    return bool(input.dtype.kind == "c" or (weights is not None and weights.dtype.kind == "c"))


def _parse_output(output: Any, is_complex: bool) -> tuple[Array | None, DType]:
    """Returns the array, if any, and the dtype of SciPy's `output`, which may be either."""
    is_type = isinstance(output, (type, np.dtype))
    out = None if is_type or isinstance(output, str) else output
    if out is not None and not is_dask(out):
        out = as_array("output", out)
    dtype = np.dtype(output) if out is None else out.dtype
    if dtype.kind not in "biufc" and dtype.name != "bfloat16":
        raise ShapeError(f"output must have numeric dtype, but has {dtype}")
    if is_complex and dtype.kind != "c":
        if not is_type:
            raise ShapeError(f"output must have complex dtype, like an operand, but has {dtype}")
        warnings.warn("promoting specified output dtype to complex", stacklevel=4)
        dtype = np.promote_types(dtype, np.complex64)
    return out, dtype


def _make_image_filter(
    make_filter: Callable[..., Filter],
    input: Array,
    weights: Array,
    dtype: DType | None,
    options: Any,
) -> tuple[Filter, DType]:
    """Validates an `ndimage` call, and returns its filter and output dtype."""
    cval, skip_nan, *arguments = options
    check_dtype("input", input.dtype)
    if weights is not None:
        check_dtype("weights", weights.dtype)
        arguments.insert(0, weights)
    if dtype is None:
        dtype = input.dtype.newbyteorder("=")
        if _has_complex_operand(input, weights):
            dtype = np.promote_types(dtype, np.complex64)
    check_dtype("output", dtype)
    filter = make_filter(input.shape, *arguments)._replace(must_cancel=True)
    if np.iscomplexobj(cval) and input.dtype.kind != "c":
        error = ShapeError if _has_complex_operand(input, weights) else TypeError
        raise error("Cannot provide a complex-valued cval when the input is real.")
    if isinstance(cval, (str, bytes)):
        raise TypeError(f"cval must be a number, not {type(cval).__name__}")
    fill = complex(cval)
    if any(axis.mode is Mode.ZEROS and axis.taps > 1 for axis in filter.axes):
        filter = filter._replace(fill=fill)
    return _enable_skip_nan(filter) if skip_nan else filter, dtype


def _enable_skip_nan(filter: Filter) -> Filter:
    """Returns `filter` with Combination.SKIP_NAN. Raises if its weights sum to zero."""
    weight_l1_norm = np.prod([np.abs(factor.astype(complex)).sum() for factor in filter.factors])
    if not abs(filter.gain) > 1e-6 * weight_l1_norm:
        raise ShapeError(
            "skip_nan rescales by the weight of the non-NaN inputs, so the weights must be finite "
            f"and must not sum to zero, but they sum to {np.real_if_close(filter.gain)}"
        )
    weights, epsilon = filter.factors[0] if filter.factors else np.ones(1), 0.0
    if weights.dtype.kind == "c" or weights.min() < 0 < weights.max():
        epsilon = float(np.spacing(np.ones((), np.result_type(weights.real, 1.0))))
    return filter._replace(combination=Combination.SKIP_NAN, weight_epsilon=epsilon)


def _plan_image_filter(
    make_filter: Callable[..., Filter], input: Array, weights: Array, out: Array, *arguments: Any
) -> FilterPlan:
    weights = weights if weights is None else as_array("weights", weights)
    filter, dtype = _make_image_filter(make_filter, input, weights, *arguments)
    if out is not None:
        if out.shape != input.shape:
            raise ShapeError(
                f"output shape not correct: input has {input.shape}, and output {out.shape}"
            )
        check_out(get_array_device(input), out, out.shape, dtype.newbyteorder("="))
    if not dtype.isnative and get_array_device(input) is not CPU:
        dtype = dtype.newbyteorder("=")
    return make_filter_plan(filter, input, dtype, out if out is None else as_aligned_native(out))


def _get_image_plan(
    make_filter: Callable[..., Filter],
    input: Array,
    weights: Any,
    out: Any,
    dtype: Any,
    options: Any,
) -> FilterPlan:
    key = make_plan_key(make_filter, (input, out), weights, options)
    key = key and (key, dtype is None, dtype)  # NumPy's float64 dtype compares equal to None.
    return lookup(key) or get_or_create(
        key, _plan_image_filter, make_filter, input, weights, out, dtype, options
    )


def filter_image(
    make_filter: Callable[..., Filter], input: Any, weights: Any, output: Any, *options: Any
) -> Array:
    """Runs an `ndimage` function. `options` holds `cval`, `skip_nan` as an int, and then the
    arguments that `make_filter` accepts after the input's shape and the weights, if any."""
    is_base_ndarray = type(input) is np.ndarray
    # Using a list of weights as a key is faster than converting it to an array.
    is_keyed = type(weights) is np.ndarray or (type(weights) is list and output is None)
    if not (is_base_ndarray and (weights is None or is_keyed)):
        input, weights = _convert_operands(input, weights)
    out = dtype = None
    if output is not None:
        out, dtype = _parse_output(output, _has_complex_operand(input, weights))
    if not is_base_ndarray and is_dask(input):
        return _dask.filter_blocks(
            input, *_make_image_filter(make_filter, input, weights, dtype, options), out
        )
    filter_plan = _get_image_plan(make_filter, input, weights, out, dtype, options)
    if out is None:
        return filter_plan.execute(input)
    device = filter_plan.device
    if device.is_aligned_native(out) and not may_overlap(device, out, input):
        filter_plan.execute(input, out)
    else:
        temporary_plan = _get_image_plan(make_filter, input, weights, None, dtype, options)
        device.copy(temporary_plan.execute(input), out)
    return output if isinstance(output, np.ndarray) else out


def filter_derivatives(
    order: int, input: Any, sigma: Any, output: Any, mode: Any, cval: Any, axes: Any,
    truncate: Any = 4.0, radius: Any = None,
) -> Array:  # fmt: skip
    """Computes a Gaussian Laplacian (`order` 2) or gradient magnitude (`order` 1)."""
    if not isinstance(mode, str):
        modes = images.broadcast_option(
            "mode", mode, len(images.normalize_axes(axes, np.ndim(input)))
        )
        mode = modes[0] if len(set(modes)) == 1 else modes
    if isinstance(mode, str):
        options = (cval, 0, axes, sigma, order, mode, truncate, radius)
        return filter_image(images.make_gaussian_derivatives, input, None, output, *options)
    # Each term applies its own mode to all axes, so the terms cannot share a padded input.
    input, _ = _convert_operands(input, None)
    sigma, orders = images.get_derivative_options(input.ndim, axes, sigma, order)
    out, dtype = _parse_output(
        input.dtype.type if output is None else output, _has_complex_operand(input, None)
    )
    # Derivatives sum to zero, so a GPU uses the CPU's precision too.
    term_dtype = promote_if_complex(choose_compute_dtype(CPU, input.dtype, dtype), input)
    terms = []
    for term_orders, term_mode in zip(orders, mode, strict=True):
        term_options = (cval, 0, None, sigma, term_orders, term_mode, truncate, radius)
        terms.append(filter_image(images.make_gaussian, input, None, term_dtype, *term_options))
    with get_array_device(input).make_current(), np.errstate(all="ignore"):
        if terms:
            input = sum(terms) if order == 2 else sum([term * term for term in terms]) ** 0.5
    return filter_image(images.make_identity, input, None, dtype if out is None else output, 0, 0)

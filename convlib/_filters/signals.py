"""Converts the convolutions of `signal` to filters, with SciPy's rules and exceptions."""

import operator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .._call.operands import as_aligned_native, as_arrays, get_array_device
from .._common.aliases import Array, DType, Shape
from .._common.cache import call_cached, get_or_create, lookup
from .._common.geometry import Axis, Mode
from ..errors import ShapeError
from .calls import FilterPlan, make_filter_plan, make_plan_key
from .filter import Filter, check_dtype, is_finite

_BOUNDARIES = {
    "fill": Mode.ZEROS,
    "pad": Mode.ZEROS,
    "wrap": Mode.CIRCULAR,
    "circular": Mode.CIRCULAR,
    "symm": Mode.SYMMETRIC,
    "symmetric": Mode.SYMMETRIC,
}


class ConvolutionSpec(NamedTuple):
    """A validated call: the part of the full convolution to return, and the operands' roles."""

    # The range of the full convolution on each axis, or None where the operands only broadcast.
    output_ranges: tuple[range | None, ...]
    dtype: DType
    is_same_mode: bool
    swaps_operands: bool  # whether `in1` serves as the weights
    is_padded: bool
    flips: bool = True  # whether `in2` is reversed; if not, it is conjugated
    # Whether swapping the operands conjugates the result, as in SciPy's `correlate2d`.
    conjugates_result: bool = False
    mode: Mode = Mode.ZEROS
    fill: complex = 0.0

    @property
    def pads_with_zeros(self) -> bool:
        return self.is_padded and self.mode is Mode.ZEROS and not self.fill


def _check_operands(in1: Array, in2: Array, mode: Any, first_word: str = "Acceptable") -> DType:
    """Validates the operands and `mode`, and returns the result's dtype. `first_word` starts the
    error message, whose capitalization varies among SciPy's functions."""
    check_dtype("in1", in1.dtype)
    check_dtype("in2", in2.dtype)
    if in1.ndim != in2.ndim:
        raise ShapeError(
            f"in1 and in2 should have the same dimensionality, but have shapes {in1.shape} and "
            f"{in2.shape}"
        )
    if in1.ndim and not (isinstance(mode, str) and mode in ("valid", "same", "full")):
        raise ShapeError(f"{first_word} mode flags are 'valid', 'same', or 'full', not {mode!r}")
    return np.result_type(in1.dtype, in2.dtype)


def _make_spec(
    shape1: Shape, shape2: Shape, mode: str, axes: list[int], dtype: DType
) -> ConvolutionSpec:
    size_pairs = [(shape1[a], shape2[a]) for a in axes]
    if mode == "valid" and any(n < m for n, m in size_pairs) and any(n > m for n, m in size_pairs):
        raise ShapeError(
            "For 'valid' mode, one must be at least as large as the other in every dimension, but "
            f"the shapes are {shape1} and {shape2}"
        )
    output_ranges = {
        a: {
            "full": range(n + m - 1),
            "same": range((m - 1) // 2, (m - 1) // 2 + n),
            "valid": range(min(n, m) - 1, max(n, m)),
        }[mode]
        for a, (n, m) in zip(axes, size_pairs, strict=True)
    }
    swaps_operands = prod(n for n, _ in size_pairs) < prod(m for _, m in size_pairs)
    return ConvolutionSpec(
        tuple(map(output_ranges.get, range(len(shape1)))),
        dtype,
        mode == "same",
        swaps_operands,
        mode != "valid",
    )


def parse_convolve(in1: Array, in2: Array, mode: Any, method: Any, flips: int) -> ConvolutionSpec:
    """Validates the arguments of `convolve` and `correlate`."""
    dtype = _check_operands(in1, in2, mode)
    if not (isinstance(method, str) and method in ("auto", "direct", "fft")):
        raise ShapeError(f"Acceptable method flags are 'auto', 'direct', or 'fft', not {method!r}")
    if not (in1.size and in2.size):
        raise ShapeError(
            f"in1 and in2 cannot be empty, but have shapes {in1.shape} and {in2.shape}"
        )
    return _make_spec(in1.shape, in2.shape, mode, list(range(in1.ndim)), dtype)._replace(
        flips=bool(flips)
    )


def _normalize_axes(axes: Any, rank: int) -> list[int]:
    if axes is None:
        return list(range(rank))
    try:
        axis_indices = [operator.index(axis) for axis in (axes if np.iterable(axes) else [axes])]
    except TypeError:
        raise ShapeError(f"axes must be a scalar or iterable of integers, not {axes!r}") from None
    if not all(-rank <= axis < rank for axis in axis_indices):
        raise ShapeError(
            f"axes exceeds dimensionality of input: {axis_indices} for {rank} dimensions"
        )
    if len({axis % rank for axis in axis_indices}) < len(axis_indices):
        raise ShapeError(f"all axes must be unique, but are {axis_indices}")
    if not axis_indices:
        raise ShapeError("when provided, axes cannot be empty")
    return [axis % rank for axis in axis_indices]


def parse_fftconvolve(in1: Array, in2: Array, mode: Any, axes: Any) -> ConvolutionSpec | None:
    """Validates the arguments of `fftconvolve` and `oaconvolve`, whose result has an FFT's dtype.
    Returns None if an operand is empty."""
    dtype, shape1, shape2 = _check_operands(in1, in2, mode, "acceptable"), in1.shape, in2.shape
    if not (in1.size and in2.size):
        return None
    axis_indices = [a for a in _normalize_axes(axes, in1.ndim) if shape1[a] > 1 and shape2[a] > 1]
    for a in set(range(in1.ndim)) - set(axis_indices):
        if shape1[a] != shape2[a] and 1 not in (shape1[a], shape2[a]):
            raise ShapeError(f"incompatible shapes for in1 and in2: {shape1} and {shape2}")
    if axis_indices:
        floating_dtypes = [np.float64 if x.dtype.kind in "biu" else x.dtype for x in (in1, in2)]
        dtype = np.result_type(
            *[np.promote_types(operand_dtype, np.float32) for operand_dtype in floating_dtypes]
        )
    return _make_spec(shape1, shape2, mode, axis_indices, dtype)


def _convert_fill_value(value: Any, dtype: DType) -> complex:
    fill = np.asarray(value)
    if fill.size != 1:
        raise ShapeError("`fillvalue` must be scalar or an array with one element")
    is_unrepresentable = (
        dtype.kind in "biu" and fill.dtype.kind == "f" and not np.isfinite(fill).all()
    )
    if is_unrepresentable or fill.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf"):
        raise ShapeError(f"could not cast `fillvalue` directly to the output type, {dtype}")
    return int(fill.item()) if dtype.kind in "iu" else complex(fill.item())


def parse_convolve2d(
    in1: Array, in2: Array, mode: Any, boundary: Any, fill: Any, flips: int
) -> ConvolutionSpec:
    """Validates the arguments of `convolve2d` and `correlate2d`."""
    if not in1.ndim == in2.ndim == 2:
        name = "convolve2d" if flips else "correlate2d"
        raise ShapeError(
            f"{name} inputs must both be 2-D arrays, but have shapes {in1.shape} and {in2.shape}"
        )
    spec = _make_spec(in1.shape, in2.shape, mode, [0, 1], _check_operands(in1, in2, mode))
    if not isinstance(boundary, str) or boundary not in _BOUNDARIES:
        raise ShapeError(
            "Acceptable boundary flags are 'fill', 'circular' (or 'wrap'), and 'symmetric' "
            f"(or 'symm'), not {boundary!r}"
        )
    padding = _BOUNDARIES[boundary]
    if mode == "full" and (0, 0) in zip(in1.shape, in2.shape, strict=True):
        raise ShapeError(
            f"negative dimensions are not allowed: in1 and in2, of shapes {in1.shape} and "
            f"{in2.shape}, are empty on the same axis"
        )
    if mode == "full" and padding is not Mode.ZEROS and in2.size and not in1.size:
        raise ShapeError(f"boundary={boundary!r} cannot pad in1 of the empty shape {in1.shape}")
    # The center of an even-sized kernel is one element later than in a convolution.
    if mode == "same" and not flips:
        starts = [taps // 2 for taps in in2.shape]
        spec = spec._replace(
            output_ranges=tuple(map(range, starts, map(operator.add, starts, in1.shape)))
        )
    fill = _convert_fill_value(fill, spec.dtype) if padding is Mode.ZEROS else 0
    if spec.is_padded and (fill or padding is not Mode.ZEROS):
        spec = spec._replace(swaps_operands=False, mode=padding, fill=fill)
    return spec._replace(flips=bool(flips), conjugates_result=not (flips or spec.is_padded))


def _get_same_mode_crops(spec: ConvolutionSpec, shape1: Shape, shape2: Shape) -> list[slice]:
    """Returns the crop of `in2` in "same" mode: its middle element on each broadcast axis where
    `in1` has size 1."""
    return [
        slice((m - 1) // 2, (m + 1) // 2) if output_range is None and n < m else slice(None)
        for output_range, n, m in zip(spec.output_ranges, shape1, shape2, strict=True)
    ]


def _conjugate_if_complex(array: Array) -> Array:
    return array.conj() if array.dtype.kind == "c" else array


def _plan_convolution(
    spec: ConvolutionSpec, source: Array, weights: Array, flips: bool
) -> FilterPlan:
    """Plans the filter. On axes where `weights` has one tap, `source` must have the output's
    size."""
    axes = tuple(
        Axis(size, size)
        if output_range is None or taps == 1
        else Axis(
            size, len(output_range), taps, pad_before=taps - 1 - output_range.start, mode=spec.mode
        )
        for output_range, size, taps in zip(
            spec.output_ranges, source.shape, weights.shape, strict=True
        )
    )
    with get_array_device(source).make_current():
        if flips:
            weights = weights[(..., *[slice(None, None, w and -1) for w in spec.output_ranges])]
        else:
            weights = _conjugate_if_complex(weights)
        integer_weights = weights.copy() if spec.dtype.kind in "iu" else None
        filter = Filter(axes, ((weights,),), spec.fill, integer_weights=integer_weights)
        return make_filter_plan(filter, source, spec.dtype)


def _assign_operands(spec: ConvolutionSpec, in1: Array, in2: Array) -> tuple[Array, Array, bool]:
    """Returns the source, the weights, and whether the weights must still be reversed."""
    device = get_array_device(in1)
    if spec.is_same_mode:
        in2 = in2[(..., *_get_same_mode_crops(spec, in1.shape, in2.shape))]
    source, weights, flips = in1, in2, spec.flips
    with device.make_current():
        if spec.swaps_operands:
            source, weights, flips = in2, in1, True
            if spec.conjugates_result:
                source, weights = device.xp.flip(in2), _conjugate_if_complex(in1)
            elif not spec.flips:
                source = device.xp.flip(_conjugate_if_complex(in2))
    axis_sizes = list(zip(spec.output_ranges, source.shape, weights.shape, strict=True))
    source = device.xp.broadcast_to(source, [n if w else max(n, m) for w, n, m in axis_sizes])
    crops = [slice(w.start, w.stop) if w and m == 1 else slice(None) for w, _, m in axis_sizes]
    return source[(..., *crops)], weights, flips


def _convolve_operands(spec: ConvolutionSpec, in1: Array, in2: Array) -> Array:
    source, weights, flips = _assign_operands(spec, in1, in2)
    key = make_plan_key(_assign_operands, (source,), weights, int(flips))
    return get_or_create(
        key and (key, spec), _plan_convolution, spec, source, weights, flips
    ).execute(source)


def _convolve_nonfinite(spec: ConvolutionSpec, in1: Array, in2: Array) -> Array:
    """Convolves with weights whose NaN and infinity must not multiply the padding.

    The non-finite operand becomes the source. If both are non-finite, each is the source once, and
    the other's non-finite values are replaced by 1 or -1.
    """
    xp, swapped_spec = (
        get_array_device(in1).xp,
        spec._replace(swaps_operands=not spec.swaps_operands),
    )
    if is_finite(in2 if spec.swaps_operands else in1):
        return _convolve_operands(swapped_spec, in1, in2)
    with get_array_device(in1).make_current(), np.errstate(all="ignore"):
        promoted = [x.astype(np.promote_types(x.dtype, np.float32)) for x in (in1, in2)]
        finite_operands = [xp.nan_to_num(x, nan=1, posinf=1, neginf=-1) for x in promoted]
        in1_outputs = _convolve_operands(
            spec._replace(swaps_operands=False), in1, finite_operands[1]
        )
        in2_outputs = _convolve_operands(
            spec._replace(swaps_operands=True), finite_operands[0], in2
        )
        return xp.where(xp.isfinite(in2_outputs), in1_outputs, in1_outputs + in2_outputs)


def _convolve_empty(spec: ConvolutionSpec, in2: Array) -> Array:
    """Computes `convolve2d` or `correlate2d` of an empty operand: every window holds only
    padding."""
    device = get_array_device(in2)
    shape = [len(output_range or ()) for output_range in spec.output_ranges]
    with device.make_current():
        result = device.xp.zeros(shape, spec.dtype)
        if spec.fill and in2.size and spec.is_padded:
            fill = spec.fill if spec.dtype.kind == "c" else spec.fill.real
            padding = device.xp.full(in2.shape, fill, spec.dtype)
            result[...] = convolve_signals(
                parse_convolve, padding, in2, "valid", "auto", int(spec.flips)
            )
    return result


def convolve_signals(parse_arguments: Any, in1: Any, in2: Any, *options: Any) -> Array:
    """Runs a convolution of `signal`. `parse_arguments` validates its arguments."""
    if not type(in1) is type(in2) is np.ndarray:
        in1, in2 = map(as_aligned_native, as_arrays({"in1": in1, "in2": in2})[1].values())
    key = make_plan_key(parse_arguments, (in1,), in2, options)
    if filter_plan := lookup(key):
        return filter_plan.execute(in1)
    spec = call_cached(parse_arguments, (in1, in2), *options)
    if spec is None:
        return get_array_device(in1).empty((0,), np.dtype(np.float64), False)
    if not (in1.size and in2.size):
        return _convolve_empty(spec, in2)
    if spec.pads_with_zeros and in1.ndim and not is_finite(in1 if spec.swaps_operands else in2):
        return _convolve_nonfinite(spec, in1, in2)
    if not spec.swaps_operands and None not in spec.output_ranges and in1.ndim:
        return get_or_create(key, _plan_convolution, spec, in1, in2, spec.flips).execute(in1)
    result = _convolve_operands(spec, in1, in2)
    return result if result.ndim or get_array_device(result).xp is not np else result[()]

"""Converts the arguments of `ndimage`'s functions to filters, with SciPy's rules and exceptions.

Each public `make_` function accepts the input's shape first, and returns a `Filter`.
"""

import operator
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._common.aliases import Array, Shape
from .._common.geometry import Axis, Mode
from ..errors import ShapeError
from .filter import Combination, Filter

_MODES = {
    "reflect": Mode.SYMMETRIC,
    "constant": Mode.ZEROS,
    "nearest": Mode.REPLICATE,
    "mirror": Mode.REFLECT,
    "wrap": Mode.CIRCULAR,
    "grid-mirror": Mode.SYMMETRIC,
    "grid-constant": Mode.ZEROS,
    "grid-wrap": Mode.CIRCULAR,
}
_MIN_SIGMA = 1e-15  # An axis whose sigma is at most this is not filtered.
_MAX_CROSS_RANK = 8  # A Laplacian as a single cross-shaped factor has 3**rank weights.
# These limits are far above practical use. Beyond them, computing the weights alone would need
# gigabytes or minutes.
_MAX_RADIUS = 2**22
_MAX_SIZE = 2**23
_MAX_ORDER = 256


class _AxisPass(NamedTuple):
    """A 1-D factor, with its axis and SciPy's `mode` and `origin`."""

    axis: int
    weights: Array
    mode: Any
    origin: Any = 0


def _make_axis(size: int, taps: int, mode: Any, origin: Any = 0) -> Axis:
    pad_before = taps // 2 + operator.index(origin)
    if not 0 <= pad_before < taps:
        raise ShapeError(
            f"Invalid origin; for {taps} weights, it must be from {-(taps // 2)} to "
            f"{(taps - 1) // 2}"
        )
    if not isinstance(mode, str) or mode not in _MODES:
        raise ShapeError(f"boundary mode not supported: {mode!r} is not one of {list(_MODES)}")
    return Axis(size, size, taps, pad_before=pad_before, mode=_MODES[mode])


def _make_separable(shape: Shape, *terms: Sequence[_AxisPass]) -> Filter:
    """Returns the sum of `terms`, which must all have the same axes, tap counts and modes."""
    axes = [Axis(size, size) for size in shape]
    for axis, weights, mode, origin in terms[0]:
        axes[axis] = _make_axis(shape[axis], len(weights), mode, origin)

    def make_factor(axis_pass: _AxisPass) -> Array:
        return np.asarray(axis_pass.weights).reshape(
            [-1 if a == axis_pass.axis else 1 for a in range(len(shape))]
        )

    return Filter(tuple(axes), tuple([tuple(map(make_factor, term)) for term in terms]))


def broadcast_option(name: str, value: Any, count: int) -> list[Any]:
    """Returns a list with one item of the option `value` for each of `count` axes."""
    if value is None or isinstance(value, (str, int, float)) or not np.iterable(value):
        return [value] * count
    items = list(value)
    if len(items) != count:
        raise ShapeError(
            f"sequence argument must have length equal to input rank: {name} has {len(items)} "
            f"items for {count} axes"
        )
    return items


def normalize_axes(axes: Any, rank: int) -> list[int]:
    if axes is None:
        return list(range(rank))
    if not (np.isscalar(axes) or isinstance(axes, Iterable)):
        raise ShapeError("axes must be an integer, iterable of integers, or None")
    items: Any = axes if isinstance(axes, Iterable) else [axes]
    axis_indices = list(map(operator.index, items))
    for axis in axis_indices:
        if not -rank <= axis < rank:
            raise ShapeError(f"specified axis: {axis} is out of range for {rank} dimensions")
    axis_indices = [axis % rank for axis in axis_indices]
    if len(set(axis_indices)) < len(axis_indices):
        raise ShapeError(f"axes must be unique, but are {axis_indices}")
    return axis_indices


def make_identity(shape: Shape) -> Filter:
    return _make_separable(shape, [])


def _convert_to_correlation(
    weights: Array, origins: list[Any], is_convolution: int
) -> tuple[Array, list[Any]]:
    """Returns the weights and origins that express SciPy's convolution (if `is_convolution`) or
    correlation as a sum of products without reversal or conjugation."""
    if not is_convolution:
        return weights.conj() if weights.dtype.kind == "c" else weights, origins
    pairs = zip(origins, weights.shape, strict=True)
    return np.flip(weights), [taps % 2 - 1 - operator.index(origin) for origin, taps in pairs]


def _mirror_nan_weights(weights: Array) -> Array:
    """Replaces the second half of `weights` with the mirrored first half where SciPy would.

    SciPy reads only the first half of an odd number of weights that it finds symmetric or
    antisymmetric, and NaN passes its symmetry test. NaN in the second half then has no effect.
    """
    if weights.dtype.kind == "c":
        mirrored = np.empty_like(weights)
        mirrored.real, mirrored.imag = map(_mirror_nan_weights, (weights.real, weights.imag))
        return mirrored
    first_half, second_half = weights[: len(weights) // 2], weights[: len(weights) // 2 : -1]
    for sign in (1, -1):
        with np.errstate(all="ignore"):
            if not (abs(second_half - sign * first_half) > np.finfo(float).eps).any():
                return np.concatenate([weights[: len(first_half) + 1], sign * first_half[::-1]])
    return weights


def make_correlation_1d(
    shape: Shape, weights: Array, is_convolution: int, axis: Any, mode: Any, origin: Any
) -> Filter:
    if weights.ndim != 1 or not weights.size:
        raise ShapeError(f"no filter weights given: they must be 1-D, but have {weights.shape}")
    weights, (origin,) = _convert_to_correlation(weights, [origin], is_convolution)
    if len(weights) % 2 and np.count_nonzero(weights != weights):
        weights = _mirror_nan_weights(weights)
    return _make_separable(
        shape, [_AxisPass(normalize_axis_index(axis, len(shape)), weights, mode, origin)]
    )


def make_correlation(
    shape: Shape, weights: Array, is_convolution: int, mode: Any, origin: Any, axes: Any
) -> Filter:
    """Returns the filter of `correlate` or `convolve`. As in SciPy, the axes of `weights` follow
    the input's order, whatever the order of `axes`. So do the origins if `axes` lists every axis.
    """
    axis_indices = normalize_axes(axes, len(shape))
    if weights.ndim != len(axis_indices) or not weights.size:
        raise ShapeError(
            f"weights.ndim ({np.count_nonzero(weights.shape)}) must match len(axes) "
            f"({len(axis_indices)}), and no axis may be empty, but weights has shape "
            f"{weights.shape}"
        )
    origins = broadcast_option("origin", origin, len(axis_indices))
    if len(axis_indices) < len(shape):
        weights = np.expand_dims(weights, [a for a in range(len(shape)) if a not in axis_indices])
        origins = [
            origins[axis_indices.index(a)] if a in axis_indices else 0 for a in range(len(shape))
        ]
    if not isinstance(mode, str) and isinstance(mode, Iterable):
        raise ShapeError("A sequence of modes is not supported")
    weights, origins = _convert_to_correlation(weights, origins, is_convolution)
    axis_options = zip(shape, weights.shape, origins, strict=True)
    filter_axes = tuple(
        [_make_axis(size, taps, mode, origin) for size, taps, origin in axis_options]
    )
    if np.count_nonzero(weights != weights):  # SciPy skips NaN weights, as it does zeros.
        weights = weights.copy()
        for part in (weights.real, weights.imag)[: 1 + (weights.dtype.kind == "c")]:
            part[part != part] = 0
    return Filter(filter_axes, ((np.asarray(weights),),), skips_zero_weights=True)


def _compute_gaussian_weights(sigma: Any, order: Any, truncate: Any, radius: Any) -> Array:
    """Returns a sampled Gaussian of unit sum, times the Hermite polynomial of its derivative."""
    sigma = float(sigma)
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    if not isinstance(radius, Integral) or int(radius) < 0:
        raise ShapeError(f"Radius must be a nonnegative integer, but is {radius!r}")
    if int(radius) > _MAX_RADIUS:
        raise ShapeError(
            f"the radius, by default truncate * sigma, must be at most {_MAX_RADIUS}, but is "
            f"{radius} for sigma={sigma}"
        )
    if not 0 <= order <= _MAX_ORDER:
        raise ShapeError(f"order must be non-negative and at most {_MAX_ORDER}, but is {order}")
    if not sigma:
        raise ZeroDivisionError("sigma must not be zero")
    x = np.arange(-int(radius), int(radius) + 1) / sigma
    with np.errstate(under="ignore"):
        weights = np.exp(-0.5 * x * x)
        weights /= weights.sum()
        previous_weights = np.zeros_like(weights)
        for n in range(order or 0):  # SciPy accepts 0.0, and no other float.
            derivative = (x * weights - n * previous_weights / sigma) / sigma
            previous_weights, weights = weights, derivative
    return weights


def _list_gaussian_passes(
    axis_indices: list[int], sigma: Any, order: Any, mode: Any, truncate: Any, radius: Any
) -> list[_AxisPass]:
    options = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    option_lists = [
        broadcast_option(name, value, len(axis_indices)) for name, value in options.items()
    ]
    passes: list[_AxisPass] = []
    previous_options: tuple[Any, ...] = ()
    for axis, sigma, order, mode, radius in zip(axis_indices, *option_lists, strict=True):
        if sigma > _MIN_SIGMA:
            # Identity, unlike equality, does not accept an invalid 1.0 after a valid 1.
            if not (passes and all(map(operator.is_, previous_options, (sigma, order, radius)))):
                weights = _compute_gaussian_weights(sigma, order, truncate, radius)
                previous_options = sigma, order, radius
            passes.append(_AxisPass(axis, weights, mode))
    return passes


def make_gaussian_1d(
    shape: Shape, axis: Any, sigma: Any, order: Any, mode: Any, *radius_options: Any
) -> Filter:
    axis = normalize_axis_index(axis, len(shape))
    axis_pass = _AxisPass(axis, _compute_gaussian_weights(sigma, order, *radius_options), mode)
    return _make_separable(shape, [axis_pass])._replace(is_smoothing=not order)


def make_gaussian(
    shape: Shape, axes: Any, sigma: Any, order: Any, mode: Any, *radius_options: Any
) -> Filter:
    passes = _list_gaussian_passes(
        normalize_axes(axes, len(shape)), sigma, order, mode, *radius_options
    )
    return _make_separable(shape, passes)._replace(is_smoothing=not np.count_nonzero(order))


def get_derivative_options(rank: int, axes: Any, sigma: Any, order: int) -> tuple[Any, list[Shape]]:
    """Returns the sigma, and each term's derivative orders, of a Laplacian (`order` 2) or gradient
    magnitude (`order` 1). As in SciPy, only the Laplacian leaves axes outside `axes` unfiltered."""
    axis_indices = normalize_axes(axes, rank)
    if order == 2:
        sigmas = dict(
            zip(axis_indices, broadcast_option("sigma", sigma, len(axis_indices)), strict=True)
        )
        if len(axis_indices) < rank:  # Otherwise the sigmas keep the input's axis order.
            sigma = [sigmas.get(a, 0) for a in range(rank)]
    return sigma, [tuple([order * (a == axis) for a in range(rank)]) for axis in axis_indices]


def make_gaussian_derivatives(
    shape: Shape, axes: Any, sigma: Any, order: int, mode: Any, *radius_options: Any
) -> Filter:
    """Returns a Gaussian Laplacian or gradient magnitude whose terms share one `mode`."""
    sigma, orders = get_derivative_options(len(shape), axes, sigma, order)
    terms = [
        _list_gaussian_passes(list(range(len(shape))), sigma, term_orders, mode, *radius_options)
        for term_orders in orders
    ]
    if not terms:
        return make_identity(shape)
    combination = Combination.SUM if order == 2 else Combination.MAGNITUDE
    return _make_separable(shape, *terms)._replace(combination=combination)


def _make_mean(shape: Shape, axis_options: Iterable[tuple[Any, ...]]) -> Filter:
    """Returns a uniform filter. Each item of `axis_options` is (axis, size, mode, origin)."""
    passes = []
    for axis, size, *boundary in axis_options:
        if size > _MAX_SIZE:
            raise ShapeError(f"size must be at most {_MAX_SIZE}, but is {size}")
        passes.append(_AxisPass(axis, np.full(size, 1 / size), *boundary))
    return _make_separable(shape, passes)._replace(is_smoothing=True, is_mean=True)


def make_uniform_1d(shape: Shape, axis: Any, size: Any, mode: Any, origin: Any) -> Filter:
    axis = normalize_axis_index(axis, len(shape))
    if size < 1:
        raise ShapeError(f"incorrect filter size: it must be at least 1, but is {size}")
    return _make_mean(shape, [(axis, operator.index(size), mode, origin)])


def make_uniform(shape: Shape, axes: Any, size: Any, mode: Any, origin: Any) -> Filter:
    axis_indices = normalize_axes(axes, len(shape))
    options = {"size": size, "mode": mode, "origin": origin}
    option_lists = [
        broadcast_option(name, value, len(axis_indices)) for name, value in options.items()
    ]
    axis_options = zip(axis_indices, *option_lists, strict=True)
    return _make_mean(
        shape,
        [(axis, int(size), *boundary) for axis, size, *boundary in axis_options if size > 1],
    )


def make_edge_detector(shape: Shape, axis: Any, center_weight: int, mode: Any) -> Filter:
    """Returns a difference along `axis`, with weights (1, `center_weight`, 1) along every other
    axis."""
    axis, modes = normalize_axis_index(axis, len(shape)), broadcast_option("mode", mode, len(shape))
    smoothing_passes = [
        _AxisPass(a, (1, center_weight, 1), modes[a]) for a in range(len(shape)) if a != axis
    ]
    return _make_separable(shape, [_AxisPass(axis, (-1, 0, 1), modes[axis]), *smoothing_passes])


def make_laplacian(shape: Shape, axes: Any, mode: Any) -> Filter:
    axis_indices = normalize_axes(axes, len(shape))
    if not axis_indices:
        return make_identity(shape)
    pairs = list(zip(axis_indices, broadcast_option("mode", mode, len(axis_indices)), strict=True))
    terms = [
        [_AxisPass(a, (1, -2, 1) if a == axis else (0, 1, 0), mode) for a, mode in pairs]
        for axis in axis_indices
    ]
    filter = _make_separable(shape, *terms)._replace(skips_zero_weights=True)
    if len(axis_indices) > _MAX_CROSS_RANK:
        return filter
    return filter.with_factors(
        sum([np.prod(np.broadcast_arrays(*term), 0) for term in filter.terms])
    )

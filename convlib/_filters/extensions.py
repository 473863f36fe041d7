"""Signal extension for the `upfirdn` modes that the convolution kernels cannot pad with."""

import numpy as np

from .._call.operands import get_array_device
from .._common.aliases import Array, DType

EXTRAPOLATING_MODES = ("smooth", "line", "antisymmetric", "antireflect")


def _list_extension_terms(coordinates: Array, size: int, mode: str) -> list[tuple[Array, Array]]:
    """Returns pairs (indices, coefficients). The sum of ``coefficients * x[indices]`` over the
    pairs is the extended signal at `coordinates`."""
    last = size - 1
    if mode == "antisymmetric":
        reflection_count, indices = np.divmod(coordinates, size)
        return [
            (np.where(reflection_count % 2, last - indices, indices), 1 - reflection_count % 2 * 2)
        ]
    nearest = np.clip(coordinates, 0, last)
    if mode == "constant" or size == 1:
        return [(nearest, (coordinates == nearest) | (mode != "constant"))]
    if mode == "antireflect":
        reflection_count, indices = np.divmod(coordinates, last)
        is_reflected = reflection_count % 2
        mirrored = np.where(is_reflected, last - indices, indices)
        return [
            (mirrored, 1 - 2 * is_reflected),
            (0 * coordinates, is_reflected - reflection_count),
            (0 * coordinates + last, is_reflected + reflection_count),
        ]
    # The slope is measured over this distance, in samples.
    slope_length = 1 if mode == "smooth" else last
    distance = abs(coordinates - nearest) / slope_length
    return [
        (nearest, 1 + distance),
        (np.where(coordinates < 0, slope_length, last - slope_length), -distance),
    ]


def extend_signal(
    x: Array, axis: int, coordinate_range: range, mode: str, cval: complex, dtype: DType
) -> Array:
    """Returns `x` at `coordinate_range` along `axis`: a view, if all are in bounds."""
    size = x.shape[axis]
    if coordinate_range.start >= 0 and coordinate_range.stop <= size:
        return x[(*[slice(None)] * axis, slice(coordinate_range.start, coordinate_range.stop))]
    xp, coordinates = (
        get_array_device(x).xp,
        np.arange(coordinate_range.start, coordinate_range.stop),
    )
    shape = [-1 if a == axis else 1 for a in range(x.ndim)]
    is_filled = (mode == "constant") & ((coordinates < 0) | (coordinates >= size))
    with np.errstate(all="ignore"):
        total = xp.asarray(np.where(is_filled, cval, 0.0).reshape(shape))
        for indices, coefficients in _list_extension_terms(coordinates, size, mode):
            weights = xp.asarray(coefficients.astype(float).reshape(shape))
            products = xp.take(x, xp.asarray(indices), axis) * weights
            total = total + xp.where(weights != 0, products, weights)
        return total.astype(dtype)

"""Finds the weights of a factor that multiply a difference of two elements, not one element.

The subtraction of close values is exact. Under such weights, an offset in the input therefore costs
no accuracy, and a constant input gives exactly zero.
"""

from math import fsum

import numpy as np

from .._common.aliases import Array

# Special entries in a table of subtrahends: the weight multiplies a single element, or is not used.
UNPAIRED, OMITTED = -1, -2


def _can_double(weights: Array) -> bool:
    """Whether `weights` are not all zero, have no NaN, and can be doubled without overflow. The
    tiled engine multiplies half of a difference by twice its weight."""
    return bool(0 < abs(weights).max() < np.finfo(weights.dtype).max / 2)


def _flip_array(array: Array, axis: int | None) -> Array:
    """Equivalent to `np.flip` at a tenth of its cost, which every call with new weights incurs."""
    reverse = slice(None, None, -1)
    return array[(reverse,) * array.ndim if axis is None else (*[slice(None)] * axis, reverse)]


def is_antisymmetric(factor: Array, axis: int | None = None) -> bool:
    """Whether reversing `axis` (all axes if None) of a floating-point NumPy array negates it."""
    mirrored = _flip_array(factor, axis)
    return bool(
        factor.item(0) == -mirrored.item(0) and (factor == -mirrored).all() and _can_double(factor)
    )


def _find_laplacian_center(weights: Array) -> int | None:
    """Returns the index of the weight that cancels all the others, if those share one sign."""
    center = int(abs(weights).argmax())
    same_sign = weights < 0 if weights[center] < 0 else weights > 0
    if np.count_nonzero(same_sign) != 1 or not _can_double(weights):
        return None
    return None if fsum((weights / 2).tolist()) else center


def find_subtrahends(factor: Array, skips_zero_weights: bool, pairs_center: bool) -> Array:
    """Returns, for each weight in C order, the index of the element to subtract from its element.

    Antisymmetric weights pair opposite elements. If `pairs_center`, the weights of a Laplacian pair
    each element with the center.
    """
    weights, subtrahends = factor.ravel(), np.full(factor.size, UNPAIRED)
    filtered_axes = [axis for axis, size in enumerate(factor.shape) if size > 1]
    # A reflection in one axis also cancels data that is constant along that axis alone.
    axes = [*filtered_axes, None] if len(filtered_axes) > 1 else filtered_axes
    if axes := [axis for axis in axes if is_antisymmetric(factor, axis)]:
        indices = np.arange(factor.size)
        opposites = _flip_array(indices.reshape(factor.shape), axes[0]).ravel()
        subtrahends = np.where(indices < opposites, opposites, OMITTED)
        subtrahends[indices == opposites] = UNPAIRED
    elif pairs_center and (center := _find_laplacian_center(weights)) is not None:
        subtrahends[weights != 0] = center
        subtrahends[center] = OMITTED
    if skips_zero_weights:
        subtrahends[weights == 0] = OMITTED
    return subtrahends

"""The outputs that NaN and infinity reach, for an FFT that transforms zeros in their place."""

from collections.abc import Callable

import numpy as np

from .._common.aliases import Array, Shape


def dilate_mask(mask: Array, window_shape: Shape) -> Array:
    """Whether each window that lies inside `mask` contains a true element."""
    for axis, tap_count in enumerate(window_shape):
        window_size, leading = 1, (slice(None),) * axis
        while shift := min(window_size, tap_count - window_size):
            mask = mask[(*leading, slice(None, -shift))] | mask[(*leading, slice(shift, None))]
            window_size += shift
    return mask


def _compute_signs(array: Array) -> Array:
    """The sign of NaN is zero."""
    return (array > 0).view(np.int8) - (array < 0).view(np.int8)


def find_infinite_outputs(
    operand: Array,
    other: Array,
    find_window_outputs: Callable[[Array], Array],
    convolve_signs: Callable[[Array, Array], Array],
) -> tuple[Array, Array]:
    """The outputs to which `operand` contributes +inf, and those with -inf. NaN counts as both.

    `find_window_outputs` gives the outputs that read a mask of `operand`. `convolve_signs`
    convolves stand-ins for the two operands that hold -1, 0 and 1, with an error under one half.
    """
    positive = negative = find_window_outputs(np.isnan(operand))
    if (is_infinite := np.isinf(operand)).any():
        count = convolve_signs(is_infinite, np.ones_like(other, bool))
        # The sum of the signs of those `count` products is +-count only if all have that sign.
        sign_sum = convolve_signs(_compute_signs(operand) * is_infinite, _compute_signs(other))
        positive = positive | (sign_sum > 0.5 - count)
        negative = negative | (sign_sum < count - 0.5)
    return positive, negative


def store_infinite_outputs(outputs: Array, positive: Array, negative: Array) -> None:
    if positive is not negative:
        np.copyto(outputs, np.inf, where=positive)
        np.copyto(outputs, -np.inf, where=negative)
    np.copyto(outputs, np.nan, where=positive & negative)

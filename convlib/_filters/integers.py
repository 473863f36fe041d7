"""Exact integer convolutions with outputs above 2**53, computed from the digits of each operand."""

from collections.abc import Callable
from math import ldexp
from types import ModuleType

import numpy as np

from .._common.aliases import Array, DType

# Maps digits of the source, of the weights and of the fill value to int64 outputs.
CorrelateDigits = Callable[[Array, Array, int], Array]

_EXACT_BITS = 53
_MAX_DIGIT_BITS = 16  # Weights this small are fixed-point, so every algorithm is exact.


def _split_digits(xp: ModuleType, array: Array, digit_bits: int, max_magnitude: int) -> list[Array]:
    """Returns enough digits of `array` for the magnitude `max_magnitude`, least significant first.
    Each digit has the sign of its element."""
    is_negative, bits = array < 0, array.astype(np.uint64)
    magnitudes, signs = xp.where(is_negative, -bits, bits), 1 - 2 * is_negative.astype(np.int32)
    return [
        ((magnitudes >> shift) & (2**digit_bits - 1)).astype(np.int32) * signs
        for shift in range(0, max(max_magnitude.bit_length(), 1), digit_bits)
    ]


def get_max_magnitude(array: Array, fill: int = 0) -> int:
    return max(int(array.max()), -int(array.min()), abs(fill))


def correlate_digits(
    xp: ModuleType,
    correlate: CorrelateDigits,
    source: Array,
    weights: Array,
    fill: int,
    dtype: DType,
) -> Array:
    """Returns the exact correlation, saturated to the integer `dtype`."""
    digit_bits = min((_EXACT_BITS - weights.size.bit_length()) // 2, _MAX_DIGIT_BITS)
    source_digits = _split_digits(xp, source, digit_bits, get_max_magnitude(source, fill))
    weight_digits = _split_digits(xp, weights, digit_bits, get_max_magnitude(weights))
    fill_sign = -1 if fill < 0 else 1
    # Horner's rule is evaluated both modulo 2**64 and in float64. The float64 value is rounded only
    # above 2**53, where the remaining digits cannot cancel it, so it reveals integer overflow.
    wrapped, rounded = xp.zeros((), np.int64), xp.zeros((), np.float64)
    for power in reversed(range(len(source_digits) + len(weight_digits) - 1)):
        partial_outputs = sum(
            correlate(
                digits,
                weight_digits[power - index],
                fill_sign * ((abs(fill) >> index * digit_bits) % 2**digit_bits),
            )
            for index, digits in enumerate(source_digits)
            if 0 <= power - index < len(weight_digits)
        )
        wrapped = (wrapped << digit_bits) + partial_outputs
        rounded = rounded * ldexp(1, digit_bits) + partial_outputs
    result, limits = wrapped.astype(dtype), np.iinfo(dtype)
    excess = rounded - result  # `excess` is close to a multiple of 2**limits.bits.
    result = xp.where(excess > ldexp(0.5, limits.bits), dtype.type(limits.max), result)
    return xp.where(excess < -ldexp(0.5, limits.bits), dtype.type(limits.min), result)

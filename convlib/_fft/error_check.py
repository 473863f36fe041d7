"""The constants of the FFT's a posteriori error check. docs/error-bounds.md derives them.

The error of an FFT output depends on its whole segment, whereas the accuracy guarantees depend on
S, the sum of the magnitudes of that output's own products. The *threshold* is the smallest S for
which the error bound satisfies the guarantees. An output is accepted if its magnitude, or another
lower bound on its S, reaches the threshold. Each device recomputes the rejected outputs.

The *quantum* of an array is the largest power of two that divides all its values. Every exact
output is a multiple of the product of the operands' quanta. If the error bound is well below that
product, the outputs are rounded to multiples of it and need no threshold.
"""

from typing import NamedTuple

UNIT_ROUNDOFF = 2.0**-53  # Both devices transform in float64.

# The weights of a fixed-point filter are at most 2**FIXED_POINT_BITS times their quantum.
FIXED_POINT_BITS = 16
# Outputs are rounded to their quantum if the error bound is below this fraction of it.
MAX_ROUNDABLE_ERROR = 1 / 8


class ErrorLimits(NamedTuple):
    """The accuracy guarantees for one precision, with the margins that the check needs."""

    # The allowed error over S, for filters without and with negative weights: 0.7 times the
    # non-negativity and local error guarantees, since a complex modulus combines two errors.
    tolerances: tuple[float, float]
    # The minimum threshold of a fixed-point filter, in quanta: 8 times the range of the integer
    # exactness guarantee, since each operand's quantum may be underestimated by a factor of 2.
    exact_range: float
    # The allowed error over ``sum(abs(filter)) * max(abs(input))``: the local error guarantee,
    # with a margin for rounding the result. The CPU's error bound is always below it.
    overall_tolerance: float


ERROR_LIMITS = {  # by the accumulator's size in bytes
    4: ErrorLimits((1.4e-4, 3.5e-3), 2.0**27, 4e-5),
    8: ErrorLimits((1.4e-11, 1.4e-11), 2.0**56, 9e-14),
}

# The CPU's error bound is empirical: this coefficient times a sum of operand norms.
# ``python -m tests.adversary`` measures errors of up to half of that bound.
CPU_ERROR_COEFFICIENT = 12 * UNIT_ROUNDOFF
# For float32 data, this factor times ``max(abs(input)) * sum(abs(filter))`` replaces that sum.
CPU_FLOAT32_NORM_FACTOR = 3
# Correlations of -1, 0 and 1 up to this reduction size have an error below 0.5 in float32.
CPU_MAX_FLOAT32_COUNT = 2**17

# The GPU's error bound is a worst case. With twiddle factors that are accurate to one rounding, a
# radix-2 convolution has an error of at most 3 * (2 + sqrt(5)) roundings per stage, times the
# product of the operands' L2 norms (Percival, "Rapid multiplication modulo the sum and difference
# of highly composite numbers", 2003).
STAGE_ROUNDINGS = 13
GPU_SAFETY_FACTOR = 4  # cuFFT's radices and twiddle factors are not documented.

# Squares of values within 2**(+-exponent), and sums of them, neither overflow nor underflow.
CPU_MAX_SAFE_EXPONENT = 480
GPU_MAX_SAFE_EXPONENT = 400

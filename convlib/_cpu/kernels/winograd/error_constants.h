/* The constants of Winograd's error check. docs/error-bounds.md derives each of them.
 * S is sum(abs(x * w)) over the products of one output. */
#ifndef CONVLIB_WINOGRAD_ERROR_CONSTANTS_H
#define CONVLIB_WINOGRAD_ERROR_CONSTANTS_H

/* Maximum error relative to S: the local error guarantee and the non-negativity guarantee. */
#define LOCAL_TOLERANCE (SCALAR_BITS == 32 ? 5e-3 : 2e-11)
#define NONNEGATIVE_TOLERANCE (SCALAR_BITS == 32 ? 2e-4 : 2e-11)

/* The weight of a subtile's largest output in its threshold, relative to the norm term. */
#define MAX_OUTPUT_WEIGHT 3.0

/* Correlated errors multiply the norm term by
 * max(CORRELATION_GROWTH * sqrt(reduction_size), MIN_CORRELATION_FACTOR). */
#define CORRELATION_GROWTH 2.0
#define MIN_CORRELATION_FACTOR 3.0

/* Direct convolution replaces the transforms if the range in which outputs must be exact exceeds
 * this multiple of the largest product. */
#define DIRECT_RANGE_RATIO 8.0

enum {
    /* A filter is correlated if this many weights repeat its running maximum magnitude, or if
     * SIGN_RUN_LENGTH consecutive weights have the same sign. */
    MIN_CORRELATED_COUNT = 3,
    SIGN_RUN_LENGTH = 16,
    /* A filter is fixed-point if no magnitude exceeds 2**FIXED_POINT_BITS times its quantum. */
    FIXED_POINT_BITS = 16,
    /* A threshold is at least 2**UNDERFLOW_MARGIN_BITS / 2**(MAX_EXPONENT + MANTISSA_BITS). */
    UNDERFLOW_MARGIN_BITS = 16,
    /* Products added to the lower bound on S between two comparisons with the threshold. */
    LOWER_BOUND_SAMPLES = 8,
};

#endif

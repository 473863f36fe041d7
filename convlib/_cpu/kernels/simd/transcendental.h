/* The transcendental functions of the activations. Each propagates NaN. */
#ifndef CONVLIB_TRANSCENDENTAL_H
#define CONVLIB_TRANSCENDENTAL_H
#include "simd.h"

/* Polynomials, highest degree first. EXP2_COEFFICIENTS is the Taylor series of (2**f - 1) / f.
 * TAIL_COEFFICIENTS approximates log2 of the normal distribution's tail probability on
 * [0, TAIL_END]. It is a least-squares fit, weighted by the error of GELU. */
#if SCALAR_BITS == 32
static const scalar EXP2_COEFFICIENTS[] = {
    1.5403530e-04, 1.3333558e-03, 9.6181291e-03, 5.5504109e-02, 2.4022651e-01, 6.9314718e-01};
static const scalar TAIL_END = 6, TAIL_COEFFICIENTS[] = {
    2.8911665e-05, -0.0007304378, 0.007945014, -0.05318741, -0.4589512, -1.1511384, -1};
#else
static const scalar EXP2_COEFFICIENTS[] = {
    2.5678435993488196e-11, 4.44553827187081e-10, 7.054911620801121e-09, 1.0178086009239696e-07,
    1.3215486790144305e-06, 1.5252733804059838e-05, 0.00015403530393381606, 0.0013333558146428441,
    0.009618129107628477, 0.055504108664821576, 0.2402265069591007, 0.6931471805599453};
static const scalar TAIL_END = 8.5, TAIL_COEFFICIENTS[] = {
    -1.0648135761863576e-15, 5.803953317357969e-14, -1.4603787269432072e-12, 2.246001785821093e-11,
    -2.3503412613611007e-10, 1.7535921242372832e-09, -9.38686734649422e-09, 3.410896330268436e-08,
    -6.181411833176864e-08, -1.3561243341085142e-07, 1.404905944270513e-06, -4.207996533948809e-06,
    -2.2340298029220775e-06, 7.517766128500793e-05, -0.000305849803164585, 5.333784236235033e-05,
    0.00689913227395293, -0.05242119381279505, -0.45922409422739574, -1.1511040990731225, -1};
#endif
#define LOG2_E ((scalar)1.4426950408889634)

SIMD vec evaluate_polynomial(const scalar *coefficients, int count, vec x) {
    vec sum = splat(coefficients[0]);
    _Pragma("GCC unroll 32") for (int i = 1; i < count; i++) sum = sum * x + coefficients[i];
    return sum;
}
#define POLYNOMIAL(coefficients, x) evaluate_polynomial(coefficients, sizeof coefficients / sizeof(scalar), x)

/* Splits 2**t into `*scale * (1 + result)`, for 2 - MAX_EXPONENT <= t <= MAX_EXPONENT.
 * At the upper limit, `*scale` is infinite. */
SIMD vec split_exp2(vec t, vec *scale) {
    const vec shifted = t + ROUNDING_BIAS, f = t - (shifted - ROUNDING_BIAS);
    *scale = (vec)(((uvec)shifted << (MANTISSA_BITS - 1)) + (uvec)splat(1));
    return f * POLYNOMIAL(EXP2_COEFFICIENTS, f);
}

SIMD vec compute_exp2(vec t) {
    vec scale;
    const vec excess = split_exp2(t, &scale);
    return (excess + 1) * scale;
}

SIMD vec compute_one_plus_exp(vec x) {
    return compute_exp2(minimum(splat(MAX_EXPONENT), maximum(splat(-64), x * LOG2_E))) + 1;
}

/* Returns exp(x) - 1, for abs(x) <= 80. */
SIMD vec compute_expm1(vec x) {
    vec scale;
    const vec excess = split_exp2(x * LOG2_E, &scale);
    return excess * scale + (scale - 1);
}

/* Returns magnitude * P(Z > magnitude) for a standard normal Z and magnitude >= 0. */
SIMD vec compute_weighted_tail(vec magnitude) {
    magnitude = minimum(splat(TAIL_END), magnitude);
    return magnitude * compute_exp2(POLYNOMIAL(TAIL_COEFFICIENTS, magnitude));
}

#endif

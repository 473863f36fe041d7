// The error bound and acceptance threshold for all outputs of one row and one filter.
// docs/error-bounds.md derives them.

#include "fft_statistics.cuh"

// A bound on the norm of the low limbs of at most `count` elements.
DEVICE double bound_low_norm(const Params& params, const OperandStatistics& statistics,
                             Long count) {
    const double quantum = get_high_quantum(params, statistics);
    if (statistics.min_exponent >= get_exponent(quantum)) return 0;
    return min(statistics.get_norm(), quantum / 2 * sqrt(double(count)));
}

// A bound on the error of an FFT output or, if operands are split, of its low limb.
DEVICE double bound_error(const Params& params, const OperandStatistics& inputs,
                          const OperandStatistics& weights) {
    if (!IS_SPLIT) return params.error * inputs.get_norm() * weights.get_norm();
    const double x = bound_low_norm(params, inputs, params.term_count << get_segment_shift(params));
    const double w = bound_low_norm(
        params, weights, params.term_count * params.taps[0] * params.taps[1] * params.taps[2]);
    return params.error * (inputs.get_norm() * w + x * weights.get_norm() + 3 * x * w);
}

DEVICE bool has_safe_range(const Params& params, const OperandStatistics& statistics) {
    return statistics.magnitude_sum == 0 ||
           max<int>(statistics.max_exponent, -statistics.max_exponent) < params.max_safe_exponent;
}

// The exponents of an all-zero operand lie beyond those of any double.
DEVICE double get_clamped_power(int exponent) {
    return get_power_of_two(min(max(exponent, -1022), 1023));
}

struct ErrorThreshold {
    double quantum, high_quantum;  // of the outputs, and of the high limbs' outputs
    double min_magnitude;          // the sum of the products' magnitudes that allows the error
    Long peak;                     // of the weights
    bool is_exact, has_nonfinite, rejects_all;

    METHOD ErrorThreshold(const Params& params, const OperandStatistics& inputs,
                          const OperandStatistics& weights)
        : peak(weights.peak), has_nonfinite(inputs.has_nonfinite) {
        const double error = bound_error(params, inputs, weights);
        quantum = get_clamped_power(inputs.min_exponent + weights.min_exponent);
        high_quantum = get_high_quantum(params, inputs) * get_high_quantum(params, weights);
        is_exact = error < quantum * params.max_roundable_error;
        min_magnitude = error / params.tolerances[weights.has_negative];
        if (weights.max_exponent - weights.min_exponent <= params.fixed_point_bits) {
            min_magnitude = max(min_magnitude, quantum * params.exact_range);
        }
        const double max_error = params.overall_tolerance * weights.magnitude_sum *
                                 get_clamped_power(inputs.max_exponent);
        // In a weight gradient, the zeros that pad grad_output must not meet an infinity.
        rejects_all = weights.has_nonfinite || (params.is_weight_gradient && has_nonfinite) ||
                      !has_safe_range(params, inputs) || !has_safe_range(params, weights) ||
                      (!is_exact && error > max_error);
    }
};

// The a posteriori error check. It writes each FFT output that keeps the accuracy guarantees, and
// REJECTED_SENTINEL for the others, which the direct kernels then recompute.
//
// An output below the threshold is accepted if some of its products reach the threshold. The check
// first tries those at the filter's peak, and then scans the window's non-zero inputs. A scan that
// finishes below the threshold, as on sparse data, has computed the direct sum. One that exceeds
// params.scan_budget rejects the output.

#include "../include/fft_error_threshold.cuh"

// In a scan, one word of a mask costs 1.
enum { PEAK_TAP_COUNT = 8, PRODUCT_COST = 8 };

DEVICE double load_double(const char* array, Long index) {
    return load_global<double>(array + index * sizeof(double));
}

// The inputs and weights of one output.
struct Window {
    const Params& params;
    const char* workspace;
    Long first_input, first_weight;

    METHOD double operator[](Long element) const {
        const char* const segments = workspace + params.offsets.segments;
        const double high = load_double(segments, element);
        if (!IS_SPLIT) return high;
        return high + load_double(segments, element + (count_input_segments(params)
                                                       << get_segment_shift(params)));
    }

    // Inputs beyond the segment's end are zeros.
    METHOD Long count_taps(int axis) const {
        return min(params.taps[axis],
                   (1LL << params.shifts[axis]) - get_axis_index(params, axis, first_input));
    }

    // The sum of the magnitudes of the products with a few weights, from `weight` on.
    METHOD double sum_magnitudes(Long weight) const {
        if (get_axis_index(params, 0, weight) >= count_taps(0) ||
            get_axis_index(params, 1, weight) >= count_taps(1))
            return 0;
        const Long count =
            min<Long>(count_taps(2) - get_axis_index(params, 2, weight), PEAK_TAP_COUNT);
        double sum = 0;
        NO_UNROLL for (Long tap = weight; tap < weight + count; tap++) {
            sum += fabs((*this)[tap - first_weight + first_input] * (*this)[tap]);
        }
        return sum;
    }

    // Calls visit(input element, weight) for the inputs in `mask`, until it returns true. Returns
    // false if the budget runs out.
    template <class Visit>
    METHOD bool scan(Mask mask, Visit visit) const {
        Long budget = params.scan_budget;
        NO_UNROLL for (Long line = 0; line < params.term_count * count_taps(0) * count_taps(1);
                       line++) {
            Long term = line;
            const Long y = extract_index(term, count_taps(1)),
                       z = extract_index(term, count_taps(0));
            const Long row = (((term << params.shifts[0]) + z) << params.shifts[1]) + y;
            const Long begin = first_input + (row << params.shifts[2]), end = begin + count_taps(2);
            NO_UNROLL for (Long word = begin >> 6; word << 6 < end; word++) {
                Bits bits = load_global<Bits>(workspace + get_mask_offset(params, word, mask));
                if (word == begin >> 6) bits &= ~Bits(0) << (begin & 63);
                if (word == end >> 6) bits &= ~(~Bits(0) << (end & 63));
                for (budget--; bits && budget >= 0; bits &= bits - 1, budget -= PRODUCT_COST) {
                    const Long element = (word << 6) + count_trailing_zeros(bits);
                    if (visit(element, (*this)[element - first_input + first_weight])) return true;
                }
                if (budget < 0) return false;
            }
        }
        return true;
    }
};

// Corrects `output` and returns whether it is accepted. If operands are split, it arrives without
// the high limbs' output, `high`.
DEVICE bool check_output(const ErrorThreshold& threshold, const Window& window, double high,
                         double& output) {
    if (threshold.rejects_all) return false;
    double nonfinite_sum = 0;
    NO_UNROLL for (int mask = PLUS_INFINITY; threshold.has_nonfinite && mask <= MINUS_INFINITY;
                   mask++) {
        const double infinity = get_power_of_two(1024) * (mask == PLUS_INFINITY ? 1 : -1);
        auto add_until_nan = [&](Long, double weight) {
            nonfinite_sum += infinity * weight;
            return nonfinite_sum != nonfinite_sum;
        };
        if (!window.scan(Mask(mask), add_until_nan)) return false;
    }
    output = high + (threshold.is_exact ? round_to_quantum(output, threshold.quantum) : output);
    if (nonfinite_sum != 0) {
        output = nonfinite_sum;
    } else if (!threshold.is_exact && fabs(output) < threshold.min_magnitude &&
               window.sum_magnitudes(threshold.peak) < threshold.min_magnitude) {
        double direct_sum = 0, magnitude_sum = 0;
        auto add_until_threshold = [&](Long element, double weight) {
            const double product = window[element] * weight;
            direct_sum += product;
            return (magnitude_sum += fabs(product)) >= threshold.min_magnitude;
        };
        if (!window.scan(NONZERO, add_until_threshold)) return false;
        if (magnitude_sum < threshold.min_magnitude) output = direct_sum;
    }
    return true;
}

KERNEL(THREAD_COUNT, 1)
fft_error_check(BY_VALUE Params params, const char* workspace, char* fft_outputs) {
    const int shift = get_segment_shift(params);
    Long group = get_block_index();
    const Long first = extract_index(group, count_chunks(params)) * get_chunk_size(params);
    const Segment segment(params.array, group);
    const char* const highs =
        workspace + params.offsets.outputs + (group << shift) * sizeof(double);
    const char* const outputs =
        highs + (IS_SPLIT * count_output_segments(params) << shift) * sizeof(double);
    const Long filter = extract_index(group, params.filter_count),
               row = extract_index(group, params.row_count);
    const Long inputs = get_row_segment(params, group, row),
               weights = get_filter_segment(params, group, filter);
    const OperandStatistics input_statistics = load_statistics(params, workspace, inputs);
    const ErrorThreshold threshold(params, input_statistics,
                                   load_statistics(params, workspace, weights));
    NO_UNROLL for (Long element = first + get_thread_index();
                   element < first + get_chunk_size(params); element += THREAD_COUNT) {
        Long offset;
        if (segment.locate(params, element, offset) != IN_ARRAY) continue;
        const double high =
            IS_SPLIT ? round_to_quantum(load_double(highs, element), threshold.high_quantum) : 0;
        double output = load_double(outputs, element);
        const Window window = {params, workspace, (inputs << shift) + element, weights << shift};
        const bool is_accepted = check_output(threshold, window, high, output);
        store_global(fft_outputs + offset + segment.part * sizeof(Scalar),
                     is_accepted ? to_bits(to_scalar(output)) : REJECTED_SENTINEL);
    }
}

// The operand statistics and bit masks that fft_load.cu records for the error check.

#include "fft_segments.cuh"

// A non-finite element is transformed as zero. Each element has one bit in each mask, in words of
// 64 elements, as [word][mask]. NaN is in both masks of infinities.
enum Mask { NONZERO, PLUS_INFINITY, MINUS_INFINITY, MASK_COUNT };

DEVICE Long get_mask_offset(const Params& params, Long word, int mask) {
    return params.offsets.masks + (word * MASK_COUNT + mask) * sizeof(Bits);
}

struct alignas(16) Norms {
    double square_sum = 0, magnitude_sum = 0;
};

struct alignas(16) Extremes {
    Long peak = 0;                                    // an element that has `max_exponent`
    short min_exponent = 2000, max_exponent = -2000;  // of any bit that is set
    short has_negative = false, has_nonfinite = false;
};

// The workspace holds one for each chunk.
struct OperandStatistics : Norms, Extremes {
    METHOD void store(const Params& params, char* workspace, Long chunk) const {
        char* const address =
            workspace + params.offsets.statistics + chunk * sizeof(OperandStatistics);
        store_global<Norms>(address, *this);
        store_global<Extremes>(address + sizeof(Norms), *this);
    }

    METHOD double get_norm() const { return sqrt(square_sum); }
};

DEVICE OperandStatistics merge_statistics(OperandStatistics a, const OperandStatistics& b) {
    a.square_sum += b.square_sum;
    a.magnitude_sum += b.magnitude_sum;
    a.peak = b.max_exponent > a.max_exponent ? b.peak : a.peak;
    a.min_exponent = min<short>(a.min_exponent, b.min_exponent);
    a.max_exponent = max<short>(a.max_exponent, b.max_exponent);
    a.has_negative |= b.has_negative;
    a.has_nonfinite |= b.has_nonfinite;
    return a;
}

DEVICE OperandStatistics merge_over_block(const OperandStatistics& statistics) {
    return reduce_over_lanes(
        statistics, THREAD_COUNT,
        [](OperandStatistics a, const OperandStatistics& b) { return merge_statistics(a, b); });
}

// The statistics of all terms of the row or filter that starts at `segment`. All threads must call.
DEVICE OperandStatistics load_statistics(const Params& params, const char* workspace,
                                         Long segment) {
    OperandStatistics statistics;
    NO_UNROLL for (Long i = get_thread_index(); i < params.term_count * count_chunks(params);
                   i += THREAD_COUNT) {
        const char* address = workspace + params.offsets.statistics +
                              (segment * count_chunks(params) + i) * sizeof(OperandStatistics);
        statistics = merge_statistics(statistics, {load_global<Norms>(address),
                                                   load_global<Extremes>(address + sizeof(Norms))});
    }
    return merge_over_block(statistics);
}

// The quantum of the high limbs. Their norm is at most twice the operand's, so the error of their
// outputs is below `max_roundable_error` times the product of a row's quantum and a filter's.
DEVICE double get_high_quantum(const Params& params, const OperandStatistics& statistics) {
    const double min_quantum =
        statistics.get_norm() * sqrt(4 * params.error / params.max_roundable_error);
    return get_power_of_two(max(get_exponent(min_quantum) + 1, -params.max_safe_exponent - 64));
}

// `quantum` is a power of two.
DEVICE double round_to_quantum(double value, double quantum) {
    return rint(value / quantum) * quantum;
}

// Writes an operand's segments, with their masks and statistics. `config` is the operand's format.

#include "../include/fft_statistics.cuh"

// `value` is finite and not zero. For a subnormal one, `min_exponent` comes out too low.
DEVICE OperandStatistics compute_statistics(Long element, double value) {
    const short max_exponent = get_exponent(value);
    const short min_exponent =
        max_exponent - 52 + count_trailing_zeros(to_bits(value) | 1ULL << 52);
    return {{value * value, fabs(value)}, {element, min_exponent, max_exponent, value < 0, false}};
}

KERNEL(THREAD_COUNT, 1) fft_load(BY_VALUE Params params, const char* array, char* workspace) {
    const Long chunk = params.array.first_segment * count_chunks(params) + get_block_index();
    const Segment segment(params.array, get_block_index() / count_chunks(params));
    OperandStatistics statistics;
#pragma unroll 2
    for (int i = get_thread_index(); i < get_chunk_size(params); i += THREAD_COUNT) {
        const Long element = chunk * get_chunk_size(params) + i;
        Long offset;
        const BoundaryStatus status = segment.locate(params, element, offset);
        Scalar scalar = load_scalar(config, array + offset + segment.part * config.byte_count,
                                    status == IN_ARRAY && (config.is_complex || !segment.part));
        if (status == IN_PADDING && !segment.part) scalar = to_scalar(params.fill);
        const double value = to_double(scalar);
        const bool is_nonfinite = !is_finite(scalar), is_used = !is_nonfinite && value != 0;
        store_global(workspace + params.offsets.segments + element * sizeof(double),
                     is_used ? value : 0.0);
        if (is_used) statistics = merge_statistics(statistics, compute_statistics(element, value));
        statistics.has_nonfinite |= is_nonfinite;
        const bool bits[MASK_COUNT] = {is_used, is_nonfinite && !(value < 0),
                                       is_nonfinite && !(value > 0)};
        UNROLL for (int mask = 0; mask < MASK_COUNT; mask++) {
            const unsigned half_word = collect_votes(bits[mask]);
            if (i % 32) continue;
            store_global(workspace + get_mask_offset(params, element / 64, mask) + i % 64 / 8,
                         half_word);
        }
    }
    statistics = merge_over_block(statistics);
    if (get_thread_index() == 0) statistics.store(params, workspace, chunk);
}

// Splits the segments of both operands into high and low limbs, as fft_segments.cuh describes.

#include "../include/fft_statistics.cuh"

KERNEL(THREAD_COUNT, 1) fft_split(BY_VALUE Params params, char* workspace) {
    const Long chunk = get_block_index();
    const Long first_term = chunk / (params.term_count * count_chunks(params)) * params.term_count;
    const double quantum = get_high_quantum(params, load_statistics(params, workspace, first_term));
    const Long low_offset =
        (count_input_segments(params) << get_segment_shift(params)) * sizeof(double);
#pragma unroll 4
    for (int i = get_thread_index(); i < get_chunk_size(params); i += THREAD_COUNT) {
        char* const address = workspace + params.offsets.segments +
                              (chunk * get_chunk_size(params) + i) * sizeof(double);
        const double value = load_global<double>(address), high = round_to_quantum(value, quantum);
        store_global(address, high);
        store_global(address + low_offset, value - high);
    }
}

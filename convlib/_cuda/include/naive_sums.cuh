// What the two naive kernels share: `lane_count` threads of a warp add the terms of one element.

#include "polyphase.cuh"

enum { NAIVE_THREAD_COUNT = 128 };

// Adjacent lanes have adjacent elements. Threads past the last element repeat it and write nothing.
struct NaiveThread {
    Index element;
    int first_term, lane_stride;
    bool exists;

    METHOD NaiveThread(const Params& params) {
        lane_stride = 32 >> params.lane_shift;
        first_term = get_lane() >> (5 - params.lane_shift);
        element = (get_grid_thread_index() >> 5) * lane_stride + (get_lane() & (lane_stride - 1));
        exists = element < params.element_count;
        element = min(element, params.element_count - 1);
    }

    METHOD bool is_writer() const { return exists && first_term == 0; }
};

// The element's sum, in every one of its lanes. The terms are slices in `workspace` if
// config.reads_partials, and otherwise `add_product(term, sum)` adds each. If
// config.has_fft_outputs, `workspace` starts with those, and only the rejected ones have slices.
template <class AddProduct>
DEVICE Scalar sum_terms(const Params& params, const NaiveThread& thread, const char* workspace,
                        AddProduct add_product) {
    auto load_partial = [&](Long slice) {
        const Long offset = slice * params.element_count + thread.element;
        return load_global<Scalar>(workspace + offset * sizeof(Scalar));
    };
    const bool is_accepted = config.has_fft_outputs && !is_rejected(workspace, thread.element);
    const Index term_count = is_accepted ? 0 : params.term_count;
    CompensatedSum sum;
#pragma unroll 4
    for (Index term = thread.first_term; term < term_count; term += 1 << params.lane_shift) {
        if (config.reads_partials) sum.add_term(load_partial(term + config.has_fft_outputs));
        if (!config.reads_partials) add_product(term, sum);
    }
    const Scalar total = sum_over_warp(sum.total, thread.lane_stride);
    return is_accepted ? load_partial(0) : total;
}

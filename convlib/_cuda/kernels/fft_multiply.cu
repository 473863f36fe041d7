// products[group, row, filter, bin] = sum over term of
//     inputs[group, row, term, bin] * conjugate(weights[group, filter, term, bin]) / length
//
// on the segments' spectra. params.lane_count threads share each sum.

#include "../include/fft_segments.cuh"

struct alignas(16) Complex {
    double real, imaginary;

    METHOD void add_product(const Complex& x, const Complex& w) {
        real += x.real * w.real + x.imaginary * w.imaginary;
        imaginary += x.imaginary * w.real - x.real * w.imaginary;
    }
};

KERNEL(THREAD_COUNT, 1) fft_multiply(BY_VALUE Params params, char* workspace) {
    const int column_count = THREAD_COUNT / int(params.lane_count),
              lane = get_thread_index() / column_count;
    const Long index = Long(get_block_index()) * column_count + get_thread_index() % column_count;
    Long group = index;
    const Long bin = extract_index(group, params.bin_count),
               filter = extract_index(group, params.filter_count);
    const Long row = extract_index(group, params.row_count);
    const bool exists = group < params.group_count;
    auto load_bin = [&](Long segment) {
        return load_global<Complex>(workspace + params.offsets.spectra +
                                    (segment * params.bin_count + bin) * 16);
    };
    Complex sums[2] = {};
#pragma unroll 4
    for (Long term = lane; term < (exists ? params.term_count : 0); term += params.lane_count) {
        const Long inputs = get_row_segment(params, group, row) + term;
        const Long weights = get_filter_segment(params, group, filter) + term;
        const Complex x = load_bin(inputs), w = load_bin(weights);
        sums[0].add_product(x, w);
        if (!IS_SPLIT) continue;
        const Complex x_low = load_bin(inputs + count_input_segments(params));
        const Complex w_low = load_bin(weights + count_input_segments(params));
        sums[1].add_product(x, w_low);
        sums[1].add_product(x_low, w);
        sums[1].add_product(x_low, w_low);
    }
    const double scale = get_power_of_two(-get_segment_shift(params));
    UNROLL for (int limb = 0; limb <= IS_SPLIT; limb++) {
        const Complex sum =
            reduce_over_lanes(sums[limb], params.lane_count, [](Complex a, Complex b) {
                return Complex{a.real + b.real, a.imaginary + b.imaginary};
            });
        if (lane || !exists) continue;
        const Long offset = limb * count_output_segments(params) * params.bin_count + index;
        store_global(workspace + params.offsets.products + offset * 16,
                     Complex{sum.real * scale, sum.imaginary * scale});
    }
}

// A weight gradient with `lane_count` threads of a warp for each weight; `operand` is grad_output.
// If config.reads_partials, it instead adds the split-K slices of another kernel, which `workspace`
// holds as [slice][group][filter block][outer channel][tap][inner channel][filter].

#include "../include/epilogue.cuh"
#include "../include/naive_sums.cuh"

CONVOLUTION_KERNEL(naive_weight_gradient, NAIVE_THREAD_COUNT, 1) {
    const NaiveThread thread(params);
    WeightCoordinate at = {thread.element};
    at.filter = extract_index(at.group, params.block_filters);
    at.channel = extract_index(at.group, params.inner_channels);
    UNROLL for (int axis = 2; axis >= 0; axis--) {
        at.taps[axis] = extract_index(at.group, params.taps[axis]);
    }
    at.channel += extract_index(at.group, params.outer_channels);
    at.filter += extract_index(at.group, params.filters) * params.block_filters.value;

    const Scalar gradient =
        sum_terms(params, thread, workspace, [&](Index term, CompensatedSum& sum) {
            Coordinate output = {term, at.group * params.filter_count + at.filter};
            Coordinate pixel = {0, at.group * params.channel_count + at.channel};
            UNROLL for (int axis = 2; axis >= 0; axis--) {
                const Index position = extract_index(output.image, params.sizes[axis]);
                output.indices[axis] = position;
                pixel.indices[axis] =
                    get_source_coordinate(params, axis, {}, position, at.taps[axis]);
            }
            pixel.image = output.image;
            Scalar grad_output;
            load_run(config.output, params.output, operand, output, AXIS_CHANNEL, 1, &grad_output,
                     [](int) { return true; });
            sum.add_product(load_padded(params, source, pixel, true), grad_output);
        });
    if (thread.is_writer() && at.filter < params.filter_count) {
        write_weight(params, {destination, bias, residual, alpha}, at, gradient);
    }
}

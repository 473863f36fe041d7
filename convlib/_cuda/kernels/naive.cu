// A forward pass or input gradient with `lane_count` threads of a warp for each output. It runs
// tiny calls in one launch. If config.reads_partials, it instead adds the split-K slices of another
// kernel, which `workspace` holds as [slice][output] in the order of this kernel's outputs.

#include "../include/border_outputs.cuh"
#include "../include/epilogue.cuh"
#include "../include/naive_sums.cuh"

CONVOLUTION_KERNEL(naive, NAIVE_THREAD_COUNT, 1) {
    const NaiveThread thread(params);
    Coordinate at;
    at.image = thread.element;
    if (config.is_channels_last) at.channel = extract_index(at.image, params.output_channels);
    UNROLL for (int axis = 2; axis >= 0; axis--) {
        at.indices[axis] = is_unit_axis(axis) ? 0 : extract_index(at.image, params.sizes[axis]);
    }
    if (!config.is_channels_last) at.channel = extract_index(at.image, params.output_channels);

    Index positions[3];
    Subfilter subfilters[3];
    WeightCoordinate weight = {at.channel};
    weight.filter = extract_index(weight.group, params.filters);
    UNROLL for (int axis = 0; axis < 3; axis++) {
        positions[axis] = at.indices[axis];
        const Index phase = extract_index(positions[axis], config.axes[axis].output_stride);
        subfilters[axis] = find_subfilter(axis, phase);
    }
    Scalar output = sum_terms(params, thread, workspace, [&](Index term, CompensatedSum& sum) {
        Coordinate pixel = {at.image};
        bool has_tap = true;
        UNROLL for (int axis = 2; axis >= 0; axis--) {
            const Subfilter& subfilter = subfilters[axis];
            const Index tap = extract_index(term, config.axes[axis].window_taps);
            has_tap &= subfilter.has_tap(tap);
            weight.taps[axis] = get_weight_tap(axis, subfilter, tap);
            pixel.indices[axis] =
                get_source_coordinate(params, axis, subfilter, positions[axis], tap);
        }
        weight.channel = term;
        pixel.channel = weight.group * params.channel_count + term;
        sum.add_product(load_padded(params, source, pixel, has_tap),
                        load_weight(params, operand, weight, has_tap));
    });
    auto locate = [&](int, Coordinate& own) {
        own = at;
        return thread.is_writer();
    };
    correct_border_outputs(params, source, operand, &output, 1, locate);
    write_outputs(params, {destination, bias, residual, alpha}, &output, 1, locate);
}

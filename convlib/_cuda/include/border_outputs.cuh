// In an input gradient, a tap that falls beyond grad_output has no product. The fast kernels give
// it a zero instead, which a non-finite weight turns into NaN. Such outputs are recomputed here.

#include "polyphase.cuh"

DEVICE Index get_weight_dilation(int axis) {
    const AxisConfig& own = config.axes[axis];
    return own.source_dilation * (own.output_stride / own.tap_period);
}

DEVICE bool is_border_output(const Params& params, const Coordinate& at) {
    bool is_border = false;
    UNROLL for (int axis = 0; axis < 3; axis++) {
        const AxisConfig& own = config.axes[axis];
        const Index coordinate = at.indices[axis] + params.axes[axis].pad_before;
        is_border |= coordinate < (own.taps - 1) * get_weight_dilation(axis) ||
                     coordinate / own.output_stride >= params.axes[axis].source_size;
    }
    return is_border;
}

// It stops at the first NaN, so a gradient that is all NaN costs little.
DEVICE Scalar recompute_output(const Params& params, const char* source, const char* weights,
                               const Coordinate& at) {
    WeightCoordinate weight = {at.channel / params.filter_count, at.channel % params.filter_count};
    CompensatedSum sum;
    const Index tap_count = config.axes[0].taps * config.axes[1].taps * config.axes[2].taps;
    NO_UNROLL for (Index tap = 0; tap < tap_count; tap++) {
        Coordinate pixel = {at.image};
        Index rest = tap;
        bool has_product = true;
        UNROLL for (int axis = 2; axis >= 0; axis--) {
            weight.taps[axis] = extract_index(rest, config.axes[axis].taps);
            const Index coordinate = at.indices[axis] + params.axes[axis].pad_before -
                                     weight.taps[axis] * get_weight_dilation(axis);
            pixel.indices[axis] = coordinate / config.axes[axis].output_stride;
            has_product &= coordinate % config.axes[axis].output_stride == 0 &&
                           map_boundary(params, axis, pixel.indices[axis]);
        }
        NO_UNROLL for (weight.channel = 0; has_product && weight.channel < params.channel_count;
                       weight.channel++) {
            pixel.channel = weight.group * params.channel_count + weight.channel;
            sum.add_product(load_padded(params, source, pixel, true),
                            load_weight(params, weights, weight, true));
            if (is_nan(sum.total)) return sum.total;
        }
    }
    return sum.total;
}

// `locate(i, at)` sets the coordinate of output i, and returns whether that exists.
template <class Locate>
DEVICE void correct_border_outputs(const Params& params, const char* source, const char* weights,
                                   Scalar* outputs, int count, Locate locate) {
    if (!config.is_transposed) return;
    replace_nan(outputs, count, [&](int i, Scalar output) {
        Coordinate at;
        return locate(i, at) && is_border_output(params, at)
                   ? recompute_output(params, source, weights, at)
                   : output;
    });
}

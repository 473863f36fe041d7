// The index mapping of polyphase.py, which casts every pass as one correlation.

#include "../../_common/boundary.h"
#include "tensors.cuh"

// The taps that produce one phase of the output on one axis.
struct Subfilter {
    Index index;       // among the axis's subfilters that have taps
    Index first_tap;   // the weight tap under window tap 0
    Index shift;       // of the window along the source
    Index begin, end;  // the window taps that meet a weight

    METHOD bool has_tap(Index window_tap) const { return window_tap >= begin && window_tap < end; }
};

DEVICE Index get_weight_tap(int axis, const Subfilter& subfilter, Index window_tap) {
    const Index step = config.is_transposed ? -config.axes[axis].tap_period : 1;
    return subfilter.first_tap + window_tap * step;
}

// `index` is a phase if the axis has inner phases, and otherwise the subfilter's lowest weight tap.
DEVICE Subfilter make_subfilter(int axis, Index index) {
    const AxisConfig& own = config.axes[axis];
    if (!config.is_transposed) return {0, 0, 0, 0, own.taps};
    const Index first_tap = index + own.first_tap;
    const Index end =
        own.inner_phases > 1 ? (first_tap + own.tap_period) / own.tap_period : own.window_taps;
    return {index, first_tap, 0, first_tap >= own.taps, end};
}

// The subfilter of an output phase that is chosen at run time. It is empty if no tap reaches that
// phase. With inner phases, the result describes the window that they share.
DEVICE Subfilter find_subfilter(int axis, Index phase) {
    const AxisConfig& own = config.axes[axis];
    if (own.inner_phases > 1) return {0, 0, 0, 0, own.window_taps};
    if (own.output_stride == 1) return make_subfilter(axis, 0);
    const Index residue = phase + own.phase_skew, divisor = own.output_stride / own.tap_period;
    const Index tap = residue / divisor * own.inverse_dilation % own.tap_period;
    if (residue % divisor || tap >= own.taps) return {};
    Subfilter subfilter = make_subfilter(axis, tap);
    subfilter.shift = (residue / divisor - tap * own.source_dilation) / own.tap_period;
    return subfilter;
}

DEVICE bool has_outer_phases(int axis) {
    return config.axes[axis].output_stride > config.axes[axis].inner_phases;
}

DEVICE Index get_source_coordinate(const Params& params, int axis, const Subfilter& subfilter,
                                   Index position, Index window_tap) {
    const AxisConfig& own = config.axes[axis];
    if (is_unit_axis(axis)) return 0;
    return params.axes[axis].source_origin + subfilter.shift + position * own.source_stride +
           window_tap * own.source_dilation;
}

DEVICE Index get_output_index(const Params& params, int axis, Index position, Index phase) {
    const AxisConfig& own = config.axes[axis];
    const Index origin = own.inner_phases > 1 ? params.axes[axis].output_origin : 0;
    return origin + position * own.output_stride + phase;
}

DEVICE bool has_output(const Params& params, int axis, Index index) {
    return is_unit_axis(axis) || is_in_range(index, params.axes[axis].output_size);
}

DEVICE bool is_filled_mode(int axis) {
    return config.axes[axis].mode == MODE_ZEROS || config.axes[axis].mode == MODE_CONSTANT;
}

// Replaces a padded `coordinate` by the index that it reads. Returns false if it reads none.
DEVICE bool map_boundary(const Params& params, int axis, Index& coordinate) {
    const Index size = params.axes[axis].source_size;
    if (is_unit_axis(axis) || is_in_range(coordinate, size)) return true;
    if (is_filled_mode(axis)) return false;
    coordinate = map_boundary_run(coordinate, size, config.axes[axis].mode).index;
    return true;
}

DEVICE bool has_constant_padding() {
    return config.axes[0].mode == MODE_CONSTANT || config.axes[1].mode == MODE_CONSTANT ||
           config.axes[2].mode == MODE_CONSTANT;
}

// The value of the padding in `channel`, where `map_boundary` returns false.
DEVICE Scalar get_fill_value(const Params& params, Index channel) {
    return config.parts == 2 && channel & 1 ? 0 : to_scalar(params.fill);
}

// The padded source at `pixel`, or zero unless `is_valid`.
DEVICE Scalar load_padded(const Params& params, const char* source, Coordinate pixel,
                          bool is_valid) {
    bool is_inside = true;
    UNROLL for (int axis = 0; axis < 3; axis++) {
        is_inside &= map_boundary(params, axis, pixel.indices[axis]);
    }
    if (has_constant_padding() && is_valid && !is_inside)
        return get_fill_value(params, pixel.channel);
    Scalar value;
    load_run(config.source, params.source, source, pixel, AXIS_CHANNEL, 1, &value,
             [&](int) { return is_valid && is_inside; });
    return value;
}

// A forward pass or input gradient by multiply-adds on a register tile.
// A thread's accumulators are [row][row phase][column][column phase][group][filter].
//
// A split-K slice writes its outputs as further images. If params.has_fft_outputs, `destination`
// starts with the FFT's outputs, and a thread returns at once unless one of its own is rejected.

#include "../include/border_outputs.cuh"
#include "../include/direct_weights.cuh"
#include "../include/epilogue.cuh"

DEVICE int get_output_extent(int axis) { return get_tile_size(axis) * get_inner_phases(axis); }

struct DirectTile {
    Index image, slice = 0, group, filter, unit, positions[3], phases[3];
    Subfilter subfilters[3];
    bool exists;

    METHOD DirectTile(const Params& params) {
        Index rest = get_grid_thread_index(), subfilter_index = 0;
        exists = rest < params.thread_count;
        group = config.is_channels_last ? extract_index(rest, params.channel_lanes) : 0;
        UNROLL for (int axis = 2; axis >= 0; axis--) {
            phases[axis] = has_outer_phases(axis) ? extract_index(rest, params.phases[axis]) : 0;
            positions[axis] = extract_position(params, axis, rest);
            subfilters[axis] = find_subfilter(axis, phases[axis]);
        }
        group += extract_index(rest, params.lane_blocks) * params.channel_lanes.value;
        exists &= group < params.unit_count;
        UNROLL for (int axis = 0; axis < 3; axis++) {
            subfilter_index =
                subfilter_index * config.axes[axis].subfilter_count + subfilters[axis].index;
        }
        unit = subfilter_index * params.unit_count + group;
        filter = config.has_filter_blocks
                     ? extract_index(group, params.filter_blocks) * config.filters
                     : 0;
        group *= config.groups;
        image = config.writes_partials ? extract_index(rest, params.images) : rest;
        if (config.writes_partials) slice = rest;
    }

    // Sets the coordinate of `accumulator`, and returns whether that output exists.
    METHOD bool locate(const Params& params, int accumulator, Coordinate& at) const {
        const int channel = extract_index(accumulator, get_tile_filters());
        at = {image, group * params.filter_count + filter + channel};
        bool has_pixel = true;
        UNROLL for (int axis = 2; axis >= 0; axis--) {
            const Index phase = phases[axis] + extract_index(accumulator, get_inner_phases(axis));
            const int i = extract_index(accumulator, get_tile_size(axis));
            const Index position = positions[axis] + i * config.windows[axis].tile_step;
            at.indices[axis] = get_output_index(params, axis, position, phase);
            has_pixel &= has_output(params, axis, at.indices[axis]);
        }
        return has_pixel && (!config.has_filter_blocks || filter + channel < params.filter_count);
    }
};

DEVICE void accumulate_iteration(const Params& params, const DirectTile& tile, const char* source,
                                 const char* packed, Index iteration, Scalar* accumulators) {
    Index first_taps[3];
    Coordinate origin = {tile.image, tile.group * params.channel_count};
    origin.channel += decode_iteration(params, iteration, first_taps);
    UNROLL for (int axis = 0; axis < 3; axis++) {
        const Subfilter& subfilter = tile.subfilters[axis];
        if (has_outer_phases(axis) && subfilter.end == 0) return;
        origin.indices[axis] =
            get_source_coordinate(params, axis, subfilter, tile.positions[axis], first_taps[axis]);
    }
    if (!has_block_tap(0, tile.subfilters[0], first_taps[0], 0)) return;
    Scalar weights[MAX_OPERANDS];
    UNROLL for (int i = 0; i < get_vector_count(); i++) {
        const Index vector =
            (iteration * get_vector_count() + i) * params.vector_stride + tile.unit;
        load_scalars({KIND_FLOATING, sizeof(Scalar)}, weights + i * VECTOR_LENGTH,
                     packed + Long(vector) * 16, VECTOR_LENGTH, true);
    }
    auto has_tap = [&](int axis, int phase, int k) {
        const bool is_inner = get_inner_phases(axis) > 1;
        return has_block_tap(axis, is_inner ? make_subfilter(axis, phase) : tile.subfilters[axis],
                             first_taps[axis], k);
    };
    const int filter_count = get_tile_filters(),
              phase_count = get_inner_phases(1) * get_inner_phases(2);
    visit_window(
        params, source, origin, [&](int row, int row_tap, int column_tap, const Scalar* values) {
            UNROLL for (int phase = 0; phase < phase_count; phase++) {
                const int row_phase = phase / get_inner_phases(2),
                          column_phase = phase % get_inner_phases(2);
                if (!has_tap(1, row_phase, row_tap) || !has_tap(2, column_phase, column_tap))
                    continue;
                const int tap = (row_tap * get_block_taps(2) + column_tap) * phase_count + phase;
                const int first_pixel =
                    (row * get_inner_phases(1) + row_phase) * get_output_extent(2) + column_phase;
                UNROLL for (int i = 0; i < config.channels * filter_count; i++) {
                    const int channel = i / filter_count, filter = i % filter_count;
                    const Scalar weight = weights[tap * config.channels * filter_count + i];
                    UNROLL for (int column = 0; column < get_tile_size(2); column++) {
                        const int index =
                            (first_pixel + column * get_inner_phases(2)) * filter_count + filter;
                        const Scalar value =
                            get_window_value(values, column, filter / config.filters, channel);
                        accumulators[index] = multiply_add(value, weight, accumulators[index]);
                    }
                }
            }
        });
}

CONVOLUTION_KERNEL(direct, DIRECT_THREAD_COUNT, config.resident_blocks) {
    const DirectTile tile(params);
    const int pixel_count = get_output_extent(1) * get_output_extent(2);
    const int count = pixel_count * get_tile_filters();
    bool is_needed = !(config.writes_partials && params.has_fft_outputs);
    NO_UNROLL for (int i = 0; i < count && tile.exists && !is_needed; i++) {
        Coordinate at;
        is_needed = tile.locate(params, i, at) &&
                    is_rejected(destination, get_offset(config.output, params.output, at));
    }
    if (!tile.exists || !is_needed) return;

    Accumulators accumulators;
    accumulators.clear(count);
    const Index begin = tile.slice * params.slice_iterations;
    const Index end =
        config.has_one_iteration ? 1 : min(begin + params.slice_iterations, params.iteration_count);
    NO_UNROLL for (Index iteration = config.has_one_iteration ? 0 : begin; iteration < end;
                   iteration++) {
        accumulate_iteration(params, tile, source, workspace + params.packed_start, iteration,
                             accumulators.partials);
        accumulators.end_iteration(count);
    }

    auto get_accumulator_index = [&](int output) {
        if (config.output.vector_axis != AXIS_WIDTH) return output;
        return output % pixel_count * get_tile_filters() + output / pixel_count;
    };
    Scalar outputs[MAX_ACCUMULATORS];
    UNROLL for (int i = 0; i < count; i++) outputs[i] =
        accumulators.get_sum(get_accumulator_index(i));
    auto locate = [&](int i, Coordinate& at) {
        return tile.locate(params, get_accumulator_index(i), at);
    };
    if (!config.writes_partials)
        correct_border_outputs(params, source, operand, outputs, count, locate);
    write_outputs(params, {destination, bias, residual, alpha}, outputs, count,
                  [&](int i, Coordinate& at) {
                      const bool exists = locate(i, at);
                      at.image += (tile.slice + params.has_fft_outputs) * params.images.value;
                      return exists;
                  });
}

// A weight gradient by multiply-adds; `operand` is grad_output. A thread's accumulators are
// [row tap][column tap][group][filter][channel], for one unit: (block of groups, block of filters,
// block of channels). A thread block has config.channel_lanes units, one block of taps and one
// split-K slice of the tiles, and adds its threads' sums in a fixed order.
//
// A slice writes its weights as further groups. If params.has_fft_outputs, `destination` starts
// with the FFT's outputs, and a thread block returns at once unless one of its own is rejected.

#include "../include/direct_window.cuh"
#include "../include/epilogue.cuh"

DEVICE int get_tap_weights() { return get_tile_filters() * config.channels; }
DEVICE int get_weight_count() { return get_block_taps(1) * get_block_taps(2) * get_tap_weights(); }

DEVICE WeightCoordinate decode_unit(const Params& params, Index unit, const Index* first_taps) {
    const Index channel = extract_index(unit, params.channel_blocks) * config.channels;
    const Index filter = extract_index(unit, params.filter_blocks) * config.filters;
    return {unit * config.groups, filter, channel, {first_taps[0], first_taps[1], first_taps[2]}};
}

// Advances a unit's first weight to that of `accumulator`, and returns whether it exists.
DEVICE bool locate_weight(const Params& params, int accumulator, WeightCoordinate& at) {
    at.channel += extract_index(accumulator, config.channels);
    at.filter += extract_index(accumulator, config.filters);
    at.group += extract_index(accumulator, config.groups);
    bool exists = at.group < params.group_count && at.filter < params.filter_count;
    UNROLL for (int axis = 2; axis > 0; axis--) {
        at.taps[axis] +=
            extract_index(accumulator, get_block_taps(axis)) * config.windows[axis].tap_step;
        exists &= at.taps[axis] < config.axes[axis].taps;
    }
    return exists;
}

DEVICE Coordinate decode_tile(const Params& params, Index tile, Index filter) {
    Coordinate first = {tile, filter};
    UNROLL for (int axis = 2; axis >= 0; axis--) first.indices[axis] =
        extract_position(params, axis, first.image);
    return first;
}

// The source element that `weight` multiplies at an output position.
DEVICE Coordinate locate_source(const Params& params, const Coordinate& position,
                                const WeightCoordinate& weight) {
    Coordinate at = {position.image, weight.group * params.channel_count + weight.channel};
    UNROLL for (int axis = 0; axis < 3; axis++) {
        at.indices[axis] =
            get_source_coordinate(params, axis, {}, position.indices[axis], weight.taps[axis]);
    }
    return at;
}

// Adds the products of one tile. Positions past the output's edge have a gradient of zero.
DEVICE void accumulate_tile(const Params& params, const char* source, const char* grad_output,
                            const WeightCoordinate& unit, Index tile, Scalar* accumulators) {
    const Coordinate first =
        decode_tile(params, tile, unit.group * params.filter_count + unit.filter);
    auto has_position = [&](int axis, int i) {
        return has_output(params, axis, first.indices[axis] + i * config.windows[axis].tile_step);
    };
    auto has_filter = [&](int i) {
        return !config.has_filter_blocks || unit.filter + i < params.filter_count;
    };

    const int filter_count = get_tile_filters(), width = get_tile_size(2);
    const bool is_along_rows = get_access_length(config.output, AXIS_WIDTH, width) > 1;
    Scalar gradients[MAX_OPERANDS];  // [row][filter][column] or [row][column][filter]
    UNROLL for (int row = 0; row < get_tile_size(1); row++) {
        const Coordinate at = first.advance(1, row * config.windows[1].tile_step);
        Scalar* const values = gradients + row * width * filter_count;
        UNROLL for (int filter = 0; filter < filter_count * is_along_rows; filter++) {
            load_run(config.output, params.output, grad_output, at.advance(AXIS_CHANNEL, filter),
                     AXIS_WIDTH, width, values + filter * width, [&](int i) {
                         return has_position(1, row) && has_position(2, i) && has_filter(filter);
                     });
        }
        UNROLL for (int column = 0; column < width * !is_along_rows; column++) {
            load_run(config.output, params.output, grad_output,
                     at.advance(2, column * config.windows[2].tile_step), AXIS_CHANNEL,
                     filter_count, values + column * filter_count, [&](int i) {
                         return has_position(1, row) && has_position(2, column) && has_filter(i);
                     });
        }
    }
    visit_window(
        params, source, locate_source(params, first, unit),
        [&](int row, int row_tap, int column_tap, const Scalar* values) {
            Scalar* const sums =
                accumulators + (row_tap * get_block_taps(2) + column_tap) * get_tap_weights();
            UNROLL for (int column = 0; column < width; column++) {
                UNROLL for (int i = 0; i < get_tap_weights(); i++) {
                    const int filter = i / config.channels, channel = i % config.channels;
                    const int index =
                        is_along_rows ? filter * width + column : column * filter_count + filter;
                    const Scalar value =
                        get_window_value(values, column, filter / config.filters, channel);
                    sums[i] =
                        multiply_add(value, gradients[row * width * filter_count + index], sums[i]);
                }
            }
        });
}

// One weight's sum over a thread's tiles, without the positions past the output's edge. Their zeros
// turn a non-finite source value into NaN in `accumulate_tile`.
DEVICE Scalar recompute_sum(const Params& params, const char* source, const char* grad_output,
                            const WeightCoordinate& weight, Index first_tile, Index tile_step) {
    CompensatedSum sum;
    NO_UNROLL for (Index tile = first_tile; tile < params.iteration_count && !is_nan(sum.total);
                   tile += tile_step) {
        const Coordinate first =
            decode_tile(params, tile, weight.group * params.filter_count + weight.filter);
#pragma unroll 4
        for (int i = 0; i < get_tile_size(1) * get_tile_size(2); i++) {
            const Coordinate at =
                first.advance(1, i / get_tile_size(2) * config.windows[1].tile_step)
                    .advance(2, i % get_tile_size(2) * config.windows[2].tile_step);
            const bool exists =
                has_output(params, 1, at.indices[1]) && has_output(params, 2, at.indices[2]);
            Scalar gradient;
            load_run(config.output, params.output, grad_output, at, AXIS_CHANNEL, 1, &gradient,
                     [&](int) { return exists; });
            sum.add_product(load_padded(params, source, locate_source(params, at, weight), exists),
                            gradient);
        }
    }
    return sum.total;
}

CONVOLUTION_KERNEL(direct_weight_gradient, DIRECT_THREAD_COUNT, config.resident_blocks) {
    const int count = get_weight_count(), lane_count = config.channel_lanes;
    Index slice = get_block_index(), first_taps[3];
    extract_tap_block(slice, first_taps);
    const Index first_unit = extract_index(slice, params.lane_blocks) * lane_count;
    // Calls visit(index in shared memory, coordinate) for this thread's part of the block's
    // weights.
    auto visit_weights = [&](auto visit) {
        NO_UNROLL for (int i = get_thread_index(); i < count * lane_count;
                       i += DIRECT_THREAD_COUNT) {
            WeightCoordinate at = decode_unit(params, first_unit + i % lane_count, first_taps);
            if (locate_weight(params, i / lane_count, at)) visit(i, at);
        }
    };
    if (params.has_fft_outputs) {
        bool is_needed = false;
        visit_weights([&](int, const WeightCoordinate& at) {
            is_needed |= is_rejected(destination, get_weight_offset(params.weight, at));
        });
        if (!vote_in_block(is_needed)) return;
    }

    int tile_lane = get_thread_index();
    const int lane = extract_index(tile_lane, lane_count),
              tile_lanes = DIRECT_THREAD_COUNT / lane_count;
    const WeightCoordinate unit = decode_unit(params, first_unit + lane, first_taps);
    const Index tile_count = unit.group < params.group_count ? params.iteration_count : 0;
    const Index first_tile = slice * tile_lanes + tile_lane,
                tile_step = params.slice_count * tile_lanes;
    Accumulators accumulators;
    accumulators.clear(count);
    NO_UNROLL for (Index tile = first_tile; tile < tile_count; tile += tile_step) {
        accumulate_tile(params, source, operand, unit, tile, accumulators.partials);
        accumulators.end_iteration(count);
    }
    Scalar sums[MAX_ACCUMULATORS];
    UNROLL for (int i = 0; i < count; i++) sums[i] = accumulators.get_sum(i);
    replace_nan(sums, count, [&](int i, Scalar sum) {
        WeightCoordinate at = unit;
        const bool is_suspect = params.has_overhang && locate_weight(params, i, at);
        return is_suspect ? recompute_sum(params, source, operand, at, first_tile, tile_step) : sum;
    });

    Scalar* const block_sums = get_shared_array<Scalar>(0);
    UNROLL for (int i = 0; i < count; i++) sums[i] = sum_over_warp(sums[i], lane_count);
    NO_UNROLL for (int warp = 0; warp < DIRECT_THREAD_COUNT / 32; warp++) {
        if (is_in_range(get_thread_index() - 32 * warp, lane_count)) {
            UNROLL for (int i = 0; i < count; i++) {
                Scalar& block_sum = block_sums[i * lane_count + lane];
                block_sum = warp ? add(block_sum, sums[i]) : sums[i];
            }
        }
        sync_block();
    }
    visit_weights([&](int i, WeightCoordinate at) {
        at.group += (slice + params.has_fft_outputs) * params.group_count;
        write_weight(params, {destination, bias, residual, alpha}, at, block_sums[i]);
    });
}

// The register window of the direct kernels, which read global memory with no staging or barrier.
//
// A thread owns a tile of positions, for config.groups groups. An iteration covers one depth tap,
// a block of row and column taps, and config.channels channels of each group. It loads each row of
// the source window once, and uses it for every row of the tile that it can. L1 serves the halo.

#include "polyphase.cuh"

enum {
    DIRECT_THREAD_COUNT = 128,
    MAX_ACCUMULATORS = 128,
    MAX_OPERANDS = 160,
    MAX_ROW_LENGTH = 160
};

DEVICE int get_block_taps(int axis) { return config.windows[axis].block_taps; }
DEVICE int get_tile_size(int axis) { return config.windows[axis].tile_size; }
DEVICE int get_window_channels() { return config.groups * config.channels; }
DEVICE int get_tile_filters() { return config.groups * config.filters; }

// Extracts the first window tap of a block on each axis from `block`.
DEVICE void extract_tap_block(Index& block, Index* first_taps) {
    UNROLL for (int axis = 2; axis >= 0; axis--) {
        const RegisterWindow& window = config.windows[axis];
        const Index index = extract_index(block, window.block_count);
        first_taps[axis] =
            index / window.tap_step * window.tap_step * window.block_taps + index % window.tap_step;
    }
}

// Extracts the first position of a tile on `axis` from `tile`.
DEVICE Index extract_position(const Params& params, int axis, Index& tile) {
    const RegisterWindow& window = config.windows[axis];
    if (is_unit_axis(axis)) return 0;
    const Index residue = window.tile_step > 1 ? extract_index(tile, params.residues[axis]) : 0;
    return extract_index(tile, params.tile_counts[axis]) * window.tile_size * window.tile_step +
           residue;
}

// Whether tap `k` of the block at `first_tap` meets a weight. No product is computed otherwise,
// since a zero weight would turn an infinite source value into NaN.
DEVICE bool has_block_tap(int axis, const Subfilter& subfilter, Index first_tap, int k) {
    const RegisterWindow& window = config.windows[axis];
    if (k >= window.full_begin && k < window.full_end) return true;
    return subfilter.has_tap(first_tap + k * window.tap_step);
}

// Loads one row of the window as [column][channel]. `at` is the row's first element, and `columns`
// has the index that each column reads.
DEVICE void load_window_row(const Params& params, const char* source, Coordinate at,
                            bool is_row_inside, const Index* columns, const bool* is_inside,
                            Scalar* values) {
    const int channel_count = get_window_channels(), width = config.windows[2].window_size;
    const int length = get_access_length(config.source, AXIS_WIDTH, width);
    const Index origin = at.indices[2];
    UNROLL for (int first = 0; first < width; first += length) {
        // A vector lies wholly inside the row or wholly in the padding.
        const bool is_valid = is_row_inside && is_inside[first];
        auto is_access_valid = [&](int) { return is_valid; };
        Scalar* const pixels = values + first * channel_count;
        if (length > 1 &&
            (is_filled_mode(2) || is_in_range(origin + first, params.axes[2].source_size))) {
            at.indices[2] = origin + first;
            UNROLL for (int channel = 0; channel < channel_count; channel++) {
                Scalar run[4];
                load_run(config.source, params.source, source, at.advance(AXIS_CHANNEL, channel),
                         AXIS_WIDTH, length, run, is_access_valid);
                UNROLL for (int i = 0; i < length; i++) pixels[i * channel_count + channel] =
                    run[i];
            }
        } else {
            UNROLL for (int i = 0; i < length; i++) {
                at.indices[2] = columns[first + i];
                load_run(config.source, params.source, source, at, AXIS_CHANNEL, channel_count,
                         pixels + i * channel_count, is_access_valid);
            }
        }
        if (!has_constant_padding()) continue;
        UNROLL for (int i = 0; i < length * channel_count; i++) {
            if (!is_valid) pixels[i] = get_fill_value(params, at.channel + i % channel_count);
        }
    }
}

// Calls visit(row, row_tap, column_tap, values) for each row of the tile and each tap of the block.
// `origin` is the padded coordinate of the window's first element, before the skew that aligns it.
// `get_window_value` indexes `values`.
template <class Visit>
DEVICE void visit_window(const Params& params, const char* source, Coordinate origin, Visit visit) {
    const RegisterWindow &rows = config.windows[1], &row = config.windows[2];
    const bool is_plane_inside = map_boundary(params, 0, origin.indices[0]);
    origin.indices[2] -= row.skew;
    Index columns[MAX_ROW_LENGTH];
    bool is_inside[MAX_ROW_LENGTH];
    UNROLL for (int column = 0; column < row.window_size; column++) {
        columns[column] = origin.indices[2] + column * row.window_step;
        is_inside[column] = map_boundary(params, 2, columns[column]);
    }
    UNROLL for (int y = 0; y < rows.window_size; y++) {
        Coordinate at = origin.advance(1, y * rows.window_step);
        const bool is_row_inside = map_boundary(params, 1, at.indices[1]) && is_plane_inside;
        Scalar values[MAX_ROW_LENGTH];
        load_window_row(params, source, at, is_row_inside, columns, is_inside, values);
        UNROLL for (int i = 0; i < rows.tile_size; i++) {
            const int distance = y - i * rows.position_distance,
                      row_tap = distance / rows.tap_distance;
            if (distance < 0 || distance % rows.tap_distance || row_tap >= rows.block_taps)
                continue;
            UNROLL for (int k = 0; k < row.block_taps; k++) {
                visit(i, row_tap, k,
                      values + (row.skew + k * row.tap_distance) * get_window_channels());
            }
        }
    }
}

DEVICE Scalar get_window_value(const Scalar* values, int column, int group, int channel) {
    const int pixel = column * config.windows[2].position_distance;
    return values[(pixel * config.groups + group) * config.channels + channel];
}

// Register accumulators that are flushed to compensated totals every config.flush_interval
// iterations, or never if that is zero.
struct Accumulators {
    Scalar partials[MAX_ACCUMULATORS], totals[MAX_ACCUMULATORS];
    int iteration_count;

    METHOD void clear(int count) {
        iteration_count = 0;
        UNROLL for (int i = 0; i < count; i++) partials[i] = totals[i] = 0;
    }

    METHOD void end_iteration(int count) {
        if (!config.flush_interval || ++iteration_count < config.flush_interval) return;
        iteration_count = 0;
        UNROLL for (int i = 0; i < count; i++) flush_accumulator(totals[i], partials[i]);
    }

    METHOD Scalar get_sum(int i) const {
        return config.flush_interval ? add(totals[i], partials[i]) : partials[i];
    }
};

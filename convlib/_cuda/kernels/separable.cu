// One or two axes of a separable filter. A block loads a tile with its halo into shared memory,
// filters its rows there, and then filters its columns as it stores them. Sizes, padding modes and
// weights are run-time values, so a new filter needs no compilation.
//
// A pixel is config.channel_count scalars, which are filtered apart. Shared memory holds the source
// offsets of the tile's rows and columns, the tile, and its filtered rows.

#include "../../_common/boundary.h"
#include "../include/scalars.cuh"

enum { THREAD_COUNT = 256, WARP_COUNT = THREAD_COUNT / 32, LOAD_BATCH = 10 };
enum { RUN_LENGTH = 64 / sizeof(Scalar), TAP_BLOCK = 8 };

// outputs[i] = sum over k of weights[k] * values[(i + k) * step], for RUN_LENGTH outputs. It reads,
// but does not use, up to TAP_BLOCK - 1 values past the last window.
DEVICE void correlate_run(const Scalar* values, int step, const Scalar* weights, int tap_count,
                          Scalar* outputs) {
    Scalar window[RUN_LENGTH + TAP_BLOCK - 1];
    UNROLL for (int i = 0; i < RUN_LENGTH; i++) outputs[i] = 0;
    UNROLL for (int i = 0; i < RUN_LENGTH - 1; i++, values += step) window[i] = *values;
    NO_UNROLL for (int first = 0; first < tap_count; first += TAP_BLOCK) {
        UNROLL for (int k = 0; k < TAP_BLOCK; k++, values += step) window[RUN_LENGTH - 1 + k] =
            *values;
        UNROLL for (int k = 0; k < TAP_BLOCK; k++) {
            if (first + k >= tap_count) return;
            const Scalar weight = weights[first + k];
            UNROLL for (int i = 0; i < RUN_LENGTH; i++) outputs[i] =
                multiply_add(window[i + k], weight, outputs[i]);
        }
        UNROLL for (int i = 0; i < RUN_LENGTH - 1; i++) window[i] = window[i + TAP_BLOCK];
    }
}

// The source offset that tile element `i` reads along `axis`, or NO_OFFSET for constant padding.
DEVICE Index map_element(const FilterAxis& axis, Index first, int i) {
    const Index index = map_boundary_run(first + i - axis.pad_before, axis.size, axis.mode).index;
    return index == OUTSIDE ? NO_OFFSET : index * axis.strides.source;
}

KERNEL(THREAD_COUNT, 3)
separable(BY_VALUE Params params, const char* source, const char* previous, char* destination) {
    const FilterAxis &rows = params.rows, &columns = params.columns;
    const int thread = get_thread_index(), channel_count = config.channel_count;
    Index rest = get_block_index(), source_start = 0, destination_start = 0, previous_start = 0;
    const Index first_column = extract_index(rest, columns.tiles) * columns.tile_size;
    const Index first_row = extract_index(rest, rows.tiles) * rows.tile_size;
    UNROLL for (const OuterAxis& axis : params.outer_axes) {
        const Index index = extract_index(rest, axis.size);
        source_start += index * axis.strides.source;
        previous_start += index * axis.strides.previous;
        destination_start += index * axis.strides.destination;
    }

    const int height = params.height.value,
              width = (columns.tile_size + columns.taps - 1) * channel_count;
    Index *const row_offsets = get_shared_array<Index>(0), *const column_offsets =
                                                               row_offsets + height;
    NO_UNROLL for (int i = thread; i < height + width; i += THREAD_COUNT) {
        const int column = i - height;
        Index offset = column < 0 ? map_element(rows, first_row, i)
                                  : map_element(columns, first_column, column / channel_count);
        if (column >= 0 && offset != NO_OFFSET)
            offset += column % channel_count * params.channel_strides.source;
        row_offsets[i] = offset;
    }
    sync_block();

    Scalar* tile = get_shared_array<Scalar>(params.tile_start);
    int row_stride = width | 1;  // Adjacent rows then start in different banks.
    const Scalar fill = to_scalar(params.fill);
    NO_UNROLL for (int column = get_lane(); column < width; column += 32) {
        const Index column_offset = column_offsets[column];
        const char* const start =
            source + (Long(source_start) + column_offset) * config.source.byte_count;
        NO_UNROLL for (int first = thread / 32; first < height; first += LOAD_BATCH * WARP_COUNT) {
            Scalar values[LOAD_BATCH];
            UNROLL for (int i = 0; i < LOAD_BATCH; i++) {
                const int row = first + i * WARP_COUNT;
                const Index offset =
                    row < height && column_offset != NO_OFFSET ? row_offsets[row] : NO_OFFSET;
                values[i] =
                    load_scalar(config.source, start + Long(offset) * config.source.byte_count,
                                offset != NO_OFFSET);
                if (config.has_fill && offset == NO_OFFSET) values[i] = fill;
            }
            UNROLL for (int i = 0; i < LOAD_BATCH; i++) {
                if (const int row = first + i * WARP_COUNT; row < height)
                    tile[row * row_stride + column] = values[i];
            }
        }
    }
    sync_block();

    const Scalar* const weights = reinterpret_cast<const Scalar*>(params.weights);
    const int output_width = params.output_width.value;
    Scalar outputs[RUN_LENGTH];
    if (columns.taps > 1) {
        Scalar* const filtered = get_shared_array<Scalar>(params.filtered_start);
        NO_UNROLL for (int task = thread; task < height * output_width / RUN_LENGTH;
                       task += THREAD_COUNT) {
            int run = task;
            const int row = extract_index(run, params.height);
            const int column =
                run / channel_count * RUN_LENGTH * channel_count + run % channel_count;
            correlate_run(tile + row * row_stride + column, channel_count, weights + rows.taps,
                          columns.taps, outputs);
            UNROLL for (int i = 0; i < RUN_LENGTH; i++)
                filtered[row * (output_width | 1) + column + i * channel_count] = outputs[i];
        }
        sync_block();
        tile = filtered, row_stride = output_width | 1;
    }

    NO_UNROLL for (int task = thread; task < rows.tile_size * output_width / RUN_LENGTH;
                   task += THREAD_COUNT) {
        int run = task;
        const int column = extract_index(run, params.output_width),
                  channel = column % channel_count;
        const Index x = first_column + column / channel_count, y = first_row + run * RUN_LENGTH;
        if (x >= columns.output_size || y >= rows.output_size) continue;
        correlate_run(tile + run * RUN_LENGTH * row_stride + column, row_stride, weights, rows.taps,
                      outputs);
        const Index previous_offset = previous_start + x * columns.strides.previous +
                                      channel * params.channel_strides.previous;
        UNROLL for (int i = 0; i < RUN_LENGTH; i++) {
            const Long offset = previous_offset + (y + i) * rows.strides.previous;
            const Scalar term =
                load_scalar({KIND_FLOATING, sizeof(Scalar)}, previous + offset * sizeof(Scalar),
                            config.has_previous && y + i < rows.output_size);
            if (config.is_squared) outputs[i] = multiply_add(outputs[i], outputs[i], term);
            if (config.has_previous && !config.is_squared) outputs[i] = add(outputs[i], term);
            if (config.takes_root) outputs[i] = square_root(outputs[i]);
        }
        const Index offset = destination_start + x * columns.strides.destination +
                             channel * params.channel_strides.destination;
        UNROLL for (int i = 0; i < RUN_LENGTH; i++) {
            const Long byte_offset =
                Long(offset + (y + i) * rows.strides.destination) * config.destination.byte_count;
            if (y + i < rows.output_size)
                store_scalars(config.destination, destination + byte_offset, outputs + i, 1);
        }
    }
}

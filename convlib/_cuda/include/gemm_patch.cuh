// The halo patch of the implicit GEMM: its geometry, and the table-driven loader.
//
// Positions form strips of columns, and a strip's positions are numbered (image, z, y, x).
// A tile is consecutive positions, so small images waste nothing. The pixels of the padded strip
// are numbered in the same way, and a tile's patch is the range of them that its windows cover:
//
//     . . . . p p p p        # a position's first tap
//     p # # # # # # p        p the rest of the patch
//     p # # # p p p p        A tap is then a constant offset from its position.
//     p p p p p p . .
//
// All geometry and padding modes end in a table with one source offset for each run of pixels.

#include "hardware_gemm.cuh"
#include "polyphase.cuh"

enum { MAX_LOADER_WORDS = 128, MAX_LOADER_TASKS = 8 };

// An axis with one tap in a block loads only the pixels that its stride reaches.
DEVICE Index get_patch_stride(int axis) {
    return config.block_taps[axis] > 1 ? config.axes[axis].source_stride : 1;
}

// How many window taps a block covers, counting those that the loader unfolds into channels.
DEVICE int get_block_span(int axis) {
    return config.block_taps[axis] * (axis == 2 ? config.unfolded_taps : 1);
}

// In pixels of the patch.
DEVICE int get_tap_offset(const Params& params, int row_tap, int column_tap) {
    return row_tap * config.axes[1].source_dilation * params.patch_width.value +
           column_tap * config.axes[2].source_dilation;
}

struct Position {
    Coordinate at;
    Index patch_index;
};

DEVICE Position decode_position(const Params& params, Index strip, Index index) {
    const Index x = extract_index(index, params.strip_width);
    const Index y = config.rank > 1 ? extract_index(index, params.position_height) : 0;
    const Index row = index * params.patch_height.value + y * get_patch_stride(1);
    const Index z = config.rank > 2 ? extract_index(index, params.position_depth) : 0;
    return {{index, 0, {z, y, strip * params.strip_width.value + x}},
            row * params.patch_width.value + x * get_patch_stride(2)};
}

struct PositionTile {
    Index strip, first, last, patch_start;

    METHOD PositionTile(const Params& params, Index index) {
        strip = extract_index(index, params.strips);
        first = index * params.tile_positions;
        last = min(first + params.tile_positions, params.strip_positions) - 1;
        patch_start = decode_position(params, strip, first).patch_index & -config.loader.run_length;
    }

    // Positions past the tile's end repeat its last one.
    METHOD Position get_position(const Params& params, int i) const {
        return decode_position(params, strip, min(first + i, last));
    }
};

// One block of taps, under one subfilter on each axis.
struct TapBlock {
    Subfilter subfilters[3];
    Index first_taps[3];

    METHOD Index get_origin(const Params& params, int axis) const {
        return get_source_coordinate(params, axis, subfilters[axis], 0, first_taps[axis]);
    }

    // The patch starts this many pixels early, so that its runs are aligned in the source.
    METHOD int get_skew(const Params& params) const {
        return get_origin(params, 2) & (config.loader.run_length - 1);
    }

    METHOD bool has_tap(int axis, int k) const {
        return !config.has_missing_taps || subfilters[axis].has_tap(first_taps[axis] + k);
    }
};

DEVICE Index* get_patch_table() { return get_shared_array<Index>(config.table_start); }

// If the loader unfolds column taps, an offset leaves out the column, which is kept here.
DEVICE Index* get_column_table() { return get_patch_table() + config.patch_capacity; }

// Returns the number of runs.
DEVICE int fill_patch_table(const Params& params, int thread, int thread_count,
                            const PositionTile& tile, const TapBlock& block) {
    const int run_length = config.loader.run_length, skew = block.get_skew(params);
    const int last_pixel =
        decode_position(params, tile.strip, tile.last).patch_index - tile.patch_start + skew +
        get_tap_offset(params, config.block_taps[1] - 1, config.block_taps[2] - 1);
    const int run_count = unsigned(last_pixel) / run_length + 1;
    NO_UNROLL for (int run = thread; run < run_count; run += thread_count) {
        Coordinate at = {tile.patch_start + run * run_length};
        at.indices[2] = extract_index(at.image, params.patch_width);
        at.indices[1] = config.rank > 1 ? extract_index(at.image, params.patch_height) : 0;
        at.indices[0] = config.rank > 2 ? extract_index(at.image, params.position_depth) : 0;
        UNROLL for (int axis = 0; axis < 3; axis++) {
            at.indices[axis] *= config.axes[axis].source_stride / get_patch_stride(axis);
            at.indices[axis] += block.get_origin(params, axis);
        }
        at.indices[2] +=
            tile.strip * params.strip_width.value * config.axes[2].source_stride - skew;
        if (config.unfolded_taps > 1) get_column_table()[run] = at.indices[2], at.indices[2] = 0;
        bool is_inside = true;
        UNROLL for (int axis = 0; axis < 3; axis++) is_inside &=
            map_boundary(params, axis, at.indices[axis]);
        get_patch_table()[run] =
            is_inside ? get_pixel_offset(config.source, params.source, at) : NO_OFFSET;
    }
    return run_count;
}

// Copies loader.channel_count channels of the runs in `table` to shared memory at `destination`.
// `locate(run, channel, offset)` adds the channel's part to the run's offset, and returns false if
// the channel is padding.
//
// A warp's task is 32 / loader.channel_lanes runs, and loader.task_items items of channels for each
// lane. loader.task_batch tasks issue their loads together.
template <class Locate>
DEVICE void load_runs(const LoaderConfig& loader, const Format& format, const char* array,
                      const Index* table, int run_count, int warp, int warp_count,
                      unsigned destination, Locate locate) {
    const bool is_channels_first = loader.kind == LOADER_COPY_PLANES,
               is_async = loader.kind != LOADER_TRANSPOSE;
    const unsigned lane = get_lane(), run_lanes = 32 / loader.channel_lanes;
    const int run_lane = is_channels_first ? lane % run_lanes : lane / loader.channel_lanes;
    const int channel_lane = is_channels_first ? lane / run_lanes : lane % loader.channel_lanes;
    const int item_step = loader.channel_lanes * loader.item_channels;
    const unsigned channel_blocks = loader.channel_count / (item_step * loader.task_items);
    const unsigned task_count = (run_count + run_lanes - 1) / run_lanes * channel_blocks;
    const int run_bytes = loader.run_length * format.byte_count, run_words = (run_bytes + 3) / 4;
    NO_UNROLL for (unsigned first_task = warp; first_task < task_count;
                   first_task += warp_count * loader.task_batch) {
        int runs[MAX_LOADER_TASKS], first_channels[MAX_LOADER_TASKS];
        Index offsets[MAX_LOADER_TASKS];
        UNROLL for (int i = 0; i < loader.task_batch; i++) {
            const unsigned task = first_task + i * warp_count;
            runs[i] = task / channel_blocks * run_lanes + run_lane;
            first_channels[i] = task % channel_blocks * item_step * loader.task_items +
                                channel_lane * loader.item_channels;
            offsets[i] = runs[i] < run_count ? table[runs[i]] : NO_OFFSET;
        }
        // Calls visit(task, item, first channel, shared address) for the items of existing runs.
        auto visit_items = [&](bool skips_overhang, auto visit) {
            UNROLL for (int i = 0; i < loader.task_batch; i++) {
                if (skips_overhang && runs[i] >= run_count) continue;
                const unsigned first = first_channels[i];
                const unsigned address = destination +
                                         runs[i] * loader.run_length * loader.pixel_stride +
                                         first / loader.item_channels * loader.item_stride;
                UNROLL for (int item = 0; item < loader.task_items; item++) {
                    visit(i, i * loader.task_items + item, first + item * item_step,
                          address + item * loader.channel_lanes * loader.item_stride);
                }
            }
        };
        auto get_source = [&](int i, int channel, bool& is_valid) {
            Index offset = 0;
            is_valid =
                locate(min(runs[i], run_count - 1), channel, offset) && offsets[i] != NO_OFFSET;
            return array + get_byte_offset(format, offsets[i]) + get_byte_offset(format, offset);
        };
        unsigned words[MAX_LOADER_WORDS];
        visit_items(is_async, [&](int i, int item, int channel, unsigned address) {
            bool is_valid;
            if (is_async) {
                const char* const source = get_source(i, channel, is_valid);
                return copy_async(address, source, run_bytes * loader.item_channels, is_valid);
            }
            UNROLL for (int k = 0; k < 8; k++) {
                unsigned* const run = words + (item * 8 + k) * run_words;
                UNROLL for (int word = 0; word < run_words; word++) run[word] = 0;
                const char* const source = get_source(i, channel + k, is_valid);
                load_words(run, source, run_bytes, is_valid);
            }
        });
        if (is_async) continue;
        visit_items(true, [&](int, int item, int, unsigned address) {
            UNROLL for (int pixel = 0; pixel < loader.run_length; pixel++) {
                unsigned vector[4];
                UNROLL for (int k = 0; k < 4; k++) {
                    const unsigned* const even = words + (item * 8 + 2 * k) * run_words + pixel / 2;
                    vector[k] = interleave_halves(*even, even[run_words], pixel % 2);
                }
                store_shared_vector(address + pixel * loader.pixel_stride, vector);
            }
        });
    }
}

// Loads the patch that the tables describe, from `first_channel` of `group` on.
DEVICE void load_patch(const Params& params, const char* source, const TapBlock& block, Index group,
                       Index first_channel, int run_count, int warp, int warp_count,
                       unsigned destination) {
    const TensorConfig& layout = config.source;
    const Index base =
        get_channel_offset(layout, params.source, group * params.channel_count + first_channel);
    load_runs(config.loader, layout.format, source + get_byte_offset(layout.format, base),
              get_patch_table(), run_count, warp, warp_count, destination,
              [&](int run, int channel, Index& offset) {
                  if (config.unfolded_taps == 1) {
                      offset = get_channel_offset(layout, params.source, channel);
                      return !config.loader.has_overhang ||
                             channel < params.channel_count - first_channel;
                  }
                  const int tap = channel / config.unfolded_channels;
                  Index column = get_column_table()[run] + tap * config.axes[2].source_dilation;
                  const bool is_valid = tap < config.unfolded_taps && block.has_tap(2, tap) &&
                                        map_boundary(params, 2, column);
                  offset =
                      column * get_stride(layout, params.source, 2) +
                      get_channel_offset(layout, params.source, channel % config.unfolded_channels);
                  return is_valid;
              });
}

// A weight gradient as an implicit GEMM with positions as K; `operand` is grad_output.
//
// A warp's row tile is one unit: 16 channels under one tap, gathered from the halo patch into
// registers. B is grad_output in shared memory. Four producer warps load both. A thread block has
// one block of filters, chunk of channels and block of taps, and one split-K slice of the tiles.
// It writes `destination` as [slice][group][filter / 8][tap][channel][filter % 8].
//
// A stage is [flags of each producer warp][patch offset of each position][patch][B].

#include "../include/gemm_multiply.cuh"
#include "../include/gemm_patch.cuh"
#include "../include/gemm_pipeline.cuh"

enum {
    PRODUCER_WARPS = 4,
    PRODUCER_THREADS = 32 * PRODUCER_WARPS,
    OFFSETS_START = 16,
    MAX_QUADS = 4
};

// A position that does not exist has a gradient of zero, which must not meet an infinite input. Its
// patch offset is so negative that clamping sends its loads to zeros, which lie below every stage.
enum { NO_POSITION = -(1 << 24), ZEROS_START = 128, ZEROS_BYTES = 16 };

DEVICE bool is_half() { return !is_float32(); }
DEVICE int get_patch_start() { return OFFSETS_START + 4 * config.stage_positions; }
DEVICE int get_block_tap_count() { return config.block_taps[1] * config.block_taps[2]; }
DEVICE int get_unit_count() { return get_block_tap_count() * config.loader.channel_count / 16; }

struct BlockCoordinates {
    Index filter, channel, group, slice;
    TapBlock taps;

    METHOD BlockCoordinates(const Params& params) {
        slice = get_block_index();
        filter = extract_index(slice, params.filter_blocks) * config.tile_columns;
        channel = extract_index(slice, params.chunks) * config.loader.channel_count;
        UNROLL for (int axis = 2; axis >= 0; axis--) {
            taps.subfilters[axis] = make_subfilter(axis, 0);
            taps.first_taps[axis] =
                extract_index(slice, config.block_counts[axis]) * get_block_span(axis);
        }
        group = extract_index(slice, params.groups);
    }
};

// Loads float32 grad_output through registers, since B must be K-major and rounded or split. A
// thread takes quads of 4 positions x 4 filters, the same ones in every stage. `general_filters`
// marks those of its filters that have shown that they are not fixed-point. Returns B's flags.
template <class Locate>
DEVICE unsigned load_float_gradient(const char* array, const Index* table, int thread,
                                    unsigned destination, unsigned& general_filters,
                                    Locate locate) {
    const LoaderConfig& loader = config.gradient_loader;
    const OperandConfig& b = config.operand;
    const int length = get_access_length(config.output, AXIS_CHANNEL, 4),
              run_length = loader.run_length;
    const int quad_count = config.stage_positions * config.tile_columns / 16;
    const int position_lanes = 32 / loader.channel_lanes;
    RangeCheck check;
    bool is_fixed_point = false;
    NO_UNROLL for (int first = 0; first * PRODUCER_THREADS < quad_count;
                   first += loader.task_batch) {
        unsigned words[MAX_QUADS][4][4];  // [quad][filter][position]
        int positions[MAX_QUADS] = {}, filters[MAX_QUADS];
        auto has_quad = [&](int quad) {
            return quad_count % (PRODUCER_THREADS * loader.task_batch) == 0 ||
                   positions[quad] < config.stage_positions;
        };
        UNROLL for (int quad = 0; quad < loader.task_batch; quad++) {
            int rest = (first + quad) * PRODUCER_THREADS + thread;
            positions[quad] = 4 * extract_index(rest, position_lanes);
            filters[quad] = 4 * extract_index(rest, config.tile_columns / 4);
            positions[quad] += 4 * rest * position_lanes;
            UNROLL for (int position = 0; position < 4; position += run_length) {
                const Index pixel = has_quad(quad)
                                        ? table[unsigned(positions[quad] + position) / run_length]
                                        : NO_OFFSET;
                UNROLL for (int filter = 0; filter < 4; filter += length) {
                    Index offset;
                    const bool is_valid =
                        locate(0, filters[quad] + filter, offset) && pixel != NO_OFFSET;
                    unsigned vector[4] = {};
                    load_words(vector, array + Long(pixel) * 4 + Long(offset) * 4,
                               4 * length * run_length, is_valid);
                    UNROLL for (int i = 0; i < length * run_length; i++) {
                        words[quad][filter + i % length][position + i / length] = vector[i];
                    }
                }
            }
        }
        UNROLL for (int i = 0; i < 4 * loader.task_batch; i++) {
            const unsigned* const values = words[i / 4][i % 4];
            unsigned products[2][4];
            UNROLL for (int k = 0; k < 4; k++) {
                split_b(values[k], products[0][k], products[1][k]);
                check.include(values[k], MAX_EXPONENT_B);
            }
            const unsigned merged_bits = values[0] | values[1] | values[2] | values[3],
                           mask = 1u << (4 * first + i);
            if (merged_bits & LOW_BITS) general_filters |= mask;
            is_fixed_point |= !(general_filters & mask) & may_be_fixed_point(merged_bits);
            const unsigned address =
                destination + positions[i / 4] / 4 * b.k_stride + (filters[i / 4] + i % 4) * 16;
            UNROLL for (int product = 0; product < get_product_count(); product++) {
                if (has_quad(i / 4))
                    store_shared_vector(address + product * b.product_stride, products[product]);
            }
        }
    }
    return FLAG_FIXED_POINT * vote_in_warp(is_fixed_point) |
           FLAG_OUT_OF_RANGE * vote_in_warp(check.has_failed());
}

DEVICE void produce(const Params& params, const char* source, const char* grad_output, int warp) {
    const BlockCoordinates block(params);
    const LoaderConfig& loader = config.gradient_loader;
    const int thread = 32 * warp + get_lane(), skew = block.taps.get_skew(params);
    Index* const gradient_table = get_shared_array<Index>(config.gradient_table_start);
    const Index first_filter = block.group * params.filter_count + block.filter;
    grad_output += get_byte_offset(config.output.format,
                                   get_channel_offset(config.output, params.output, first_filter));
    auto locate_filter = [&](int, int filter, Index& offset) {
        offset = get_channel_offset(config.output, params.output, filter);
        return !loader.has_overhang || filter < params.filter_count - block.filter;
    };
    Ring ring{config.patch_ring};
    unsigned general_filters = 0;
    NO_UNROLL for (Index index = block.slice; index < params.tile_count;
                   index += params.slices.value) {
        const PositionTile tile(params, index);
        const unsigned stage = ring.get_stage_address();
        sync_threads(PRODUCER_THREADS);  // Every warp has finished with the previous tables.
        const int run_count = fill_patch_table(params, thread, PRODUCER_THREADS, tile, block.taps);
        ring.wait_until_empty();
        NO_UNROLL for (unsigned i = thread; i < config.stage_positions; i += PRODUCER_THREADS) {
            const Position position = tile.get_position(params, i);
            const bool exists =
                tile.first + Index(i) <= tile.last && has_output(params, 2, position.at.indices[2]);
            const int pixel = position.patch_index - tile.patch_start + skew;
            store_shared(stage + OFFSETS_START + 4 * i,
                         exists ? pixel * config.loader.pixel_stride : NO_POSITION);
            if (i % loader.run_length) continue;
            gradient_table[i / loader.run_length] =
                exists ? get_pixel_offset(config.output, params.output, position.at) : NO_OFFSET;
        }
        sync_threads(PRODUCER_THREADS);
        load_patch(params, source, block.taps, block.group, block.channel, run_count, warp,
                   PRODUCER_WARPS, stage + get_patch_start());
        const unsigned b = stage + config.operand_start;
        if (is_half()) {
            load_runs(loader, config.output.format, grad_output, gradient_table,
                      config.stage_positions / loader.run_length, warp, PRODUCER_WARPS, b,
                      locate_filter);
        } else {
            const unsigned flags = load_float_gradient(grad_output, gradient_table, thread, b,
                                                       general_filters, locate_filter);
            if (get_lane() == 0) store_shared(stage + 4 * warp, flags);
        }
        arrive_after_copies(ring.get_full_barrier());
        arrive(ring.get_full_barrier());
        ring.advance();
    }
    wait_for_copies();
}

// Adds the accumulators to the slice's totals in `partials`, which only this thread accesses.
DEVICE void flush_accumulators(const Params& params, const BlockCoordinates& block, char* partials,
                               int warp, bool is_first, float* accumulators) {
    const Index tap_count = config.axes[0].taps * config.axes[1].taps * config.axes[2].taps;
    const Index filter_blocks = (params.filter_count + 7) / 8,
                block_stride = tap_count * params.channel_count * 8;
    const Index first_block =
        (block.slice * params.group_count + block.group) * filter_blocks + block.filter / 8;
    UNROLL for (int row = 0; row < 2 * config.row_tiles; row++) {
        int unit = row / 2 * config.consumer_warps + warp;
        bool exists = unit < get_unit_count();
        Index taps[3] = {};
        taps[2] = extract_index(unit, config.block_taps[2]);
        taps[1] = extract_index(unit, config.block_taps[1]);
        Index channel = block.channel + 16 * unit + row % 2 * 8 + get_lane() / 4, tap = 0;
        if (config.unfolded_taps > 1) {
            taps[2] = channel;
            channel = extract_index(taps[2], config.unfolded_channels);
            exists &= taps[2] < config.unfolded_taps;
        }
        UNROLL for (int axis = 0; axis < 3; axis++) {
            taps[axis] += block.taps.first_taps[axis];
            exists &= taps[axis] < config.axes[axis].taps;
            tap = tap * config.axes[axis].taps + taps[axis];
        }
        if (!exists || channel >= params.channel_count) continue;
        char* const first =
            partials + Long(first_block * block_stride +
                            (tap * params.channel_count + channel) * 8 + get_lane() % 4 * 2) *
                           4;
        auto has_column = [&](int j) {
            return !config.gradient_loader.has_overhang || block.filter / 8 + j < filter_blocks;
        };
        UNROLL for (int batch = 0; batch < config.tile_columns / 8; batch += 8) {
            const int count = min(8, config.tile_columns / 8 - batch);
            Words<8> totals[8] = {};
            UNROLL for (int j = 0; j < count; j++) {
                if (!is_first && has_column(batch + j))
                    totals[j] = load_global<Words<8>>(first + Long(batch + j) * block_stride * 4);
            }
            UNROLL for (int j = 0; j < count; j++) {
                UNROLL for (int i = 0; i < 2; i++) {
                    float total = float_from_bits(totals[j].words[i]);
                    flush_accumulator(total, accumulators[row / 2 * get_tile_accumulators() +
                                                          (batch + j) * 4 + row % 2 * 2 + i]);
                    totals[j].words[i] = to_bits(total);
                }
                if (has_column(batch + j))
                    store_global(first + Long(batch + j) * block_stride * 4, totals[j]);
            }
        }
    }
}

DEVICE void multiply_stage(unsigned stage, unsigned flags, const int* origins, bool has_last_tile,
                           float* accumulators) {
    const int lane = get_lane(), step_positions = is_half() ? 16 : 8,
              zeros = get_shared_address() + ZEROS_START;
    const int row_stride =
        config.loader.kind == LOADER_COPY_PLANES ? 8 * config.loader.item_stride : 32;
    NO_UNROLL for (int first = 0; first < config.stage_positions / step_positions;
                   first += config.step_count) {
        int pixels[MAX_STEPS][2];
        UNROLL for (int i = 0; i < config.step_count * (2 - is_half()); i++) {
            const int step = i % config.step_count, half = i / config.step_count;
            const int position = (first + step) * step_positions +
                                 (is_half() ? lane / 16 * 8 + lane % 8 : lane % 4 + 4 * half);
            pixels[step][half] = stage + load_shared(stage + OFFSETS_START + 4 * position);
        }
        const unsigned b = stage + config.operand_start + get_operand_offset(first, 0);
        multiply_tiles(
            accumulators, b, flags, has_last_tile,
            [&](int row_tile, int step, int zero, unsigned* words) {
                if (is_half())
                    return load_matrices(words, max(pixels[step][0] + origins[row_tile], zeros),
                                         true);
                UNROLL for (int i = 0; i < 4; i++) {
                    words[i] = load_shared(
                        max(pixels[step][i / 2] + (origins[row_tile] + zero + i % 2 * row_stride),
                            zeros));
                }
            });
    }
}

DEVICE void consume(const Params& params, char* partials, int warp) {
    const BlockCoordinates block(params);
    const LoaderConfig& loader = config.loader;
    int origins[MAX_ROW_TILES];  // of this lane's rows of A, from a position's pixel in a stage
    UNROLL for (int i = 0; i < config.row_tiles; i++) {
        int unit = min(i * config.consumer_warps + warp, get_unit_count() - 1);
        const int column_tap = extract_index(unit, config.block_taps[2]),
                  row_tap = extract_index(unit, config.block_taps[1]);
        const int channel = 16 * unit + (is_half() ? get_lane() / 8 % 2 * 8 : get_lane() / 4);
        const int channel_stride = loader.item_stride / loader.item_channels;
        origins[i] = get_patch_start() +
                     get_tap_offset(params, row_tap, column_tap) * loader.pixel_stride +
                     channel * channel_stride;
    }
    const int last_unit =
        (config.row_tiles - 1) * config.consumer_warps + (config.has_wgmma ? warp & -4 : warp);
    const bool has_last_tile =
        get_unit_count() % config.consumer_warps == 0 || last_unit < get_unit_count();
    float accumulators[MAX_ACCUMULATORS];
    UNROLL for (int i = 0; i < config.row_tiles * get_tile_accumulators(); i++) accumulators[i] = 0;
    Ring ring{config.patch_ring};
    NO_UNROLL for (Index index = block.slice; index < params.tile_count;) {
        const bool is_first = index == block.slice;
        // Flushing bounds the chain of truncating additions. A fixed-point stage adds twice.
        int pass_count = 0;
        NO_UNROLL for (; pass_count < config.flush_interval && index < params.tile_count;
                       index += params.slices.value) {
            const unsigned stage = ring.get_stage_address();
            ring.wait_until_full();
            fence_async_proxy();
            unsigned flags = 0;
            UNROLL for (int i = 0; i < PRODUCER_WARPS * is_float32(); i++) flags |=
                load_shared(stage + 4 * i);
            multiply_stage(stage, flags, origins, has_last_tile, accumulators);
            pass_count += 1 + (flags & FLAG_FIXED_POINT);
            ring.release();
        }
        // A new shuffle stops the compiler from hoisting the flush's addresses, which would spill.
        flush_accumulators(params, block, partials, get_warp(), is_first, accumulators);
    }
}

CONVOLUTION_KERNEL(gemm_weight_gradient, 32 * (config.consumer_warps + PRODUCER_WARPS),
                   config.resident_blocks) {
    if (get_thread_index() == 0) Ring{config.patch_ring}.init_barriers(2 * PRODUCER_THREADS);
    if (get_thread_index() < ZEROS_BYTES / 4)
        store_shared(get_shared_address() + ZEROS_START + 4 * get_thread_index(), 0);
    sync_block();
    const int warp = get_warp();
    if (warp >= config.consumer_warps) {
        RELEASE_REGISTERS(config.producer_registers);
        produce(params, source, operand, warp - config.consumer_warps);
    } else {
        ACQUIRE_REGISTERS(config.consumer_registers);
        consume(params, destination, warp);
    }
}

// A forward pass or input gradient as an implicit GEMM, persistent and warp-specialised.
//
// A is positions x channels, gathered from a halo patch into registers, so that a tap is an address
// offset and the float32 split costs no shared memory. B is the packed weights.
// Eight warps multiply, three load patches and one streams the weights.
//
// A split-K slice covers some chunks of channels, and writes its outputs as further images.

#include "../include/border_outputs.cuh"
#include "../include/epilogue.cuh"
#include "../include/gemm_multiply.cuh"
#include "../include/gemm_patch.cuh"
#include "../include/gemm_pipeline.cuh"
#include "../include/gemm_weights.cuh"

enum { CONSUMER_WARPS = 8, PATCH_WARPS = 3, PATCH_THREADS = 32 * PATCH_WARPS };

struct Tile {
    Index phases[3], filter_block, group, slice, position_tile;

    METHOD Tile(const Params& params, Index index) {
        UNROLL for (int axis = 2; axis >= 0; axis--) {
            phases[axis] = has_outer_phases(axis) ? extract_index(index, params.phases[axis]) : 0;
        }
        filter_block = extract_index(index, params.filter_blocks);
        group = extract_index(index, params.groups);
        slice = config.writes_partials ? extract_index(index, params.slices) : 0;
        position_tile = index;
    }

    // Calls visit(block, index among the packed blocks) for each tap block that has a tap.
    template <class Visit>
    METHOD void visit_blocks(const Params& params, Visit visit) const {
        TapBlock block;
        Index first_block = group * params.filter_blocks.value + filter_block, block_count = 1;
        UNROLL for (int axis = 0; axis < 3; axis++) {
            block.subfilters[axis] = find_subfilter(axis, phases[axis]);
            first_block =
                first_block * config.axes[axis].subfilter_count + block.subfilters[axis].index;
            block_count *= config.block_counts[axis];
        }
        NO_UNROLL for (Index index = 0; index < block_count; index++) {
            Index rest = index;
            bool has_tap = true;
            UNROLL for (int axis = 2; axis >= 0; axis--) {
                const Index first =
                    extract_index(rest, config.block_counts[axis]) * get_block_span(axis);
                block.first_taps[axis] = first;
                has_tap &= first < block.subfilters[axis].end &&
                           first + get_block_span(axis) > block.subfilters[axis].begin;
            }
            if (has_tap) visit(block, first_block * block_count + index);
        }
    }

    template <class Visit>
    METHOD void visit_chunks(const Params& params, Visit visit) const {
        const Index begin = slice * params.slice_chunks,
                    end = min(begin + params.slice_chunks, params.chunks.value);
        NO_UNROLL for (Index chunk = begin; chunk < end; chunk++) visit(chunk);
    }
};

// Calls visit(index within the chunk, row tap, first column tap) for each slot that has a tap.
// The taps of a slot are all present or all missing.
template <class Visit>
DEVICE void visit_slots(const TapBlock& block, Visit visit) {
    NO_UNROLL for (unsigned slot = 0; slot < config.block_taps[1] * get_row_slots(); slot++) {
        const int row_tap = slot / get_row_slots(),
                  column_tap = slot % get_row_slots() * config.slot_taps;
        if (block.has_tap(1, row_tap) &&
            (config.unfolded_taps > 1 || block.has_tap(2, column_tap))) {
            visit(slot, row_tap, column_tap);
        }
    }
}

template <class Visit>
DEVICE void visit_tiles(const Params& params, Visit visit) {
    NO_UNROLL for (Index index = get_block_index(); index < params.tile_count;
                   index += get_block_count()) {
        visit(Tile(params, index));
    }
}

DEVICE bool is_patch_async() { return config.loader.kind != LOADER_TRANSPOSE; }

DEVICE void produce_patches(const Params& params, const char* source, int warp) {
    Ring ring{config.patch_ring};
    visit_tiles(params, [&](const Tile& tile) {
        const PositionTile positions(params, tile.position_tile);
        tile.visit_blocks(params, [&](const TapBlock& block, Index) {
            sync_threads(PATCH_THREADS);  // Every warp has finished with the previous table.
            const int run_count =
                fill_patch_table(params, 32 * warp + get_lane(), PATCH_THREADS, positions, block);
            sync_threads(PATCH_THREADS);
            tile.visit_chunks(params, [&](Index chunk) {
                ring.wait_until_empty();
                load_patch(params, source, block, tile.group, chunk * config.loader.channel_count,
                           run_count, warp, PATCH_WARPS, ring.get_stage_address());
                is_patch_async() ? arrive_after_copies(ring.get_full_barrier())
                                 : arrive(ring.get_full_barrier());
                ring.advance();
            });
        });
    });
}

DEVICE void produce_weights(const Params& params, const char* packed) {
    Ring ring{config.weight_ring};
    const int slot_bytes = config.weight_ring.stage_bytes;
    visit_tiles(params, [&](const Tile& tile) {
        tile.visit_blocks(params, [&](const TapBlock& block, Index block_index) {
            tile.visit_chunks(params, [&](Index chunk) {
                const Long first_slot = (Long(block_index) * params.chunks.value + chunk) *
                                        config.block_taps[1] * get_row_slots();
                visit_slots(block, [&](int slot, int, int) {
                    const char* const weights = packed + (first_slot + slot) * slot_bytes;
                    ring.wait_until_empty();
                    if (config.has_wgmma) {
                        copy_bulk(ring.get_stage_address(), weights, slot_bytes,
                                  ring.get_full_barrier());
                    } else {
                        const int first = 16 * get_lane();
                        UNROLL for (int i = 0; i < slot_bytes; i += 512) {
                            if (first + i >= slot_bytes) continue;
                            copy_async(ring.get_stage_address() + first + i, weights + first + i,
                                       16, true);
                        }
                        arrive_after_copies(ring.get_full_barrier());
                    }
                    ring.advance();
                });
            });
        });
    });
}

// Channels-first outputs are stored in pairs of pixels, if the arrays are aligned for that.
DEVICE bool has_pixel_pairs() {
    return config.output.vector_axis == AXIS_WIDTH && config.output.vector_length > 1 &&
           config.axes[2].inner_phases == 1;
}

// The position, within the tile, of matrix row `row` of a warp's `row_tile`. With pixel pairs, rows
// g and g + 8 are adjacent pixels. Their order is reversed for g >= 4, so that the 8 rows of one
// load still fall in different banks.
DEVICE int get_row_position(int warp, int row_tile, int row) {
    if (has_pixel_pairs()) row = row % 8 * 2 + (row / 8 ^ row % 8 / 4);
    return (warp * config.row_tiles + row_tile) * 16 + row;
}

DEVICE void write_tile(const Params& params, const char* source, const char* weights,
                       const EpilogueArrays& arrays, const Tile& tile,
                       const PositionTile& positions, int warp, const float* accumulators) {
    const int lane = get_lane(), column_count = config.tile_columns / 4,
              length = 1 + has_pixel_pairs();
    const int row_count = 2 * config.row_tiles / length, count = row_count * column_count * length;
    auto locate_row = [&](int row, Coordinate& at) {
        const int position =
            get_row_position(warp, row * length / 2, lane / 4 + row * length % 2 * 8) & -length;
        at = positions.get_position(params, position).at;
        at.image += tile.slice * params.batch;
        return positions.first + position <= positions.last;
    };
    // Advances the coordinate of a row to that of output `index`.
    auto locate_column = [&](int index, Coordinate& at) {
        const Index column = tile.filter_block * config.tile_columns +
                             get_output_column(lane, index / length % column_count);
        Index phases[3];
        bool exists = decode_column(params, column, at.channel, phases);
        at.channel += tile.group * params.filter_count;
        at.indices[2] += index % length;
        UNROLL for (int axis = 0; axis < 3; axis++) {
            at.indices[axis] =
                get_output_index(params, axis, at.indices[axis], phases[axis] + tile.phases[axis]);
            if (axis == 2 || config.axes[axis].output_stride > 1)
                exists &= has_output(params, axis, at.indices[axis]);
        }
        return exists;
    };

    float outputs[MAX_ACCUMULATORS];  // [row][column][pixel of a pair]
    UNROLL for (int i = 0; i < count; i++) {
        const int row = i / length / column_count, column = i / length % column_count;
        const float* const pair =
            accumulators + row * length / 2 * get_tile_accumulators() + column / 2 * 4 + column % 2;
        const bool is_lower = has_pixel_pairs() ? i % 2 != lane / 16 : row % 2;
        outputs[i] = is_lower ? pair[2] : pair[0];
    }
    if (!config.writes_partials) {
        correct_border_outputs(
            params, source, weights, outputs, count, [&](int index, Coordinate& at) {
                return locate_row(index / length / column_count, at) && locate_column(index, at);
            });
    }
    Coordinate rows[2 * MAX_ROW_TILES];
    bool has_row[2 * MAX_ROW_TILES];
    UNROLL for (int row = 0; row < row_count; row++) has_row[row] = locate_row(row, rows[row]);
    write_outputs(params, arrays, outputs, count, [&](int index, Coordinate& at) {
        at = rows[index / length / column_count];
        return locate_column(index, at) && has_row[index / length / column_count];
    });
}

DEVICE void consume(const Params& params, const char* source, const char* unpacked_weights,
                    const EpilogueArrays& arrays, int warp) {
    Ring patches{config.patch_ring}, weights{config.weight_ring};
    const LoaderConfig& loader = config.loader;
    const bool is_channels_first = loader.kind == LOADER_COPY_PLANES;
    const int lane = get_lane();
    visit_tiles(params, [&](const Tile& tile) {
        const PositionTile positions(params, tile.position_tile);
        unsigned rows[MAX_ROW_TILES][2];  // the byte offsets of this lane's rows of A in the patch
        UNROLL for (int i = 0; i < config.row_tiles * (1 + is_channels_first); i++) {
            const int row_tile = i % config.row_tiles, half = i / config.row_tiles;
            const int position = get_row_position(
                warp, row_tile, is_channels_first ? lane / 4 + 8 * half : lane % 16);
            const int pixel =
                positions.get_position(params, position).patch_index - positions.patch_start;
            rows[row_tile][half] =
                pixel * loader.pixel_stride +
                (is_channels_first ? lane % 4 * loader.item_stride : lane / 16 * 16);
        }
        float accumulators[MAX_ACCUMULATORS];
        UNROLL for (int i = 0; i < config.row_tiles * get_tile_accumulators(); i++)
            accumulators[i] = 0;
        tile.visit_blocks(params, [&](const TapBlock& block, Index) {
            const int skew = block.get_skew(params);
            tile.visit_chunks(params, [&](Index) {
                patches.wait_until_full();
                visit_slots(block, [&](int, int row_tap, int column_tap) {
                    const unsigned patch =
                        patches.get_stage_address() +
                        (skew + get_tap_offset(params, row_tap, column_tap)) * loader.pixel_stride;
                    const unsigned b = weights.get_stage_address();
                    weights.wait_until_full();
                    const unsigned flags = is_float32() ? load_shared(b + get_flags_offset()) : 0;
                    multiply_tiles(accumulators, b, flags, true,
                                   [&](int row_tile, int step, int zero, unsigned* words) {
                                       const unsigned origin =
                                           patch + zero +
                                           get_tap_offset(params, 0, step / get_chunk_steps()) *
                                               loader.pixel_stride +
                                           step % get_chunk_steps() *
                                               (is_channels_first ? 8 * loader.item_stride : 32);
                                       if (!is_channels_first)
                                           load_matrices(words, origin + rows[row_tile][0], false);
                                       UNROLL for (int i = 0; i < 4 * is_channels_first; i++) {
                                           words[i] = load_shared(origin + rows[row_tile][i % 2] +
                                                                  i / 2 * 4 * loader.item_stride);
                                       }
                                   });
                    weights.release();
                });
                patches.release();
            });
        });
        write_tile(params, source, unpacked_weights, arrays, tile, positions, warp, accumulators);
    });
}

CONVOLUTION_KERNEL(gemm, 32 * (CONSUMER_WARPS + PATCH_WARPS + 1), config.resident_blocks) {
    if (get_thread_index() == 0) {
        Ring{config.patch_ring}.init_barriers(PATCH_THREADS);
        Ring{config.weight_ring}.init_barriers(config.has_wgmma ? 1 : 32);
        fence_async_proxy();
    }
    sync_block();
    const int warp = get_warp();
    if (warp >= CONSUMER_WARPS) {
        RELEASE_REGISTERS(config.producer_registers);
        if (warp < CONSUMER_WARPS + PATCH_WARPS) {
            produce_patches(params, source, warp - CONSUMER_WARPS);
        } else if (!config.has_wgmma || get_lane() == 0) {
            produce_weights(params, workspace + params.packed_start);
        }
        wait_for_copies();
    } else {
        ACQUIRE_REGISTERS(config.consumer_registers);
        consume(params, source, operand, {destination, bias, residual, alpha}, warp);
    }
}

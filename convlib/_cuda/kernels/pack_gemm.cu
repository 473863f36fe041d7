// Writes the weights in `source` as gemm_weights.cuh describes. A block writes one slot, with two
// threads for each column.

#include "../include/gemm_split.cuh"
#include "../include/gemm_weights.cuh"

KERNEL(512, 1) pack_gemm(BY_VALUE Params params, const char* source, char* packed) {
    const bool is_half = config.weight.byte_count == 2;
    const int half = get_thread_index() % 2, column = get_thread_index() / 2,
              length = is_half ? 8 : 4;
    char* const slot =
        packed + params.packed_start + Long(get_block_index()) * config.weight_ring.stage_bytes;
    WeightCoordinate at = {get_block_index()};
    Index first_taps[3] = {}, subfilter_indices[3], phases[3];
    first_taps[2] = extract_index(at.group, get_row_slots()) * config.slot_taps;
    first_taps[1] = extract_index(at.group, config.block_taps[1]);
    const Index first_channel =
        extract_index(at.group, params.chunks) * config.loader.channel_count;
    UNROLL for (int axis = 2; axis >= 0; axis--) {
        const int span = config.block_taps[axis] * (axis == 2 ? config.unfolded_taps : 1);
        first_taps[axis] += extract_index(at.group, config.block_counts[axis]) * span;
    }
    UNROLL for (int axis = 2; axis >= 0; axis--) {
        subfilter_indices[axis] = extract_index(at.group, config.axes[axis].subfilter_count);
    }
    const Index first_column = extract_index(at.group, params.filter_blocks) * config.tile_columns;
    const int output_column = get_output_column(column / 2, column / 8 * 2 + column % 2);
    const bool has_column = column < config.tile_columns &&
                            decode_column(params, first_column + output_column, at.filter, phases);

    unsigned words[8][4] = {};
    UNROLL for (int i = 0; i < config.step_count * length; i++) {
        const int step = i / length,
                  channel = (step % get_chunk_steps() * 2 + half) * length + i % length;
        const bool is_unfolded = config.unfolded_taps > 1;
        const int column_tap =
            is_unfolded ? channel / config.unfolded_channels : step / get_chunk_steps();
        at.channel = is_unfolded ? channel % config.unfolded_channels : first_channel + channel;
        bool exists = has_column && at.channel < params.channel_count &&
                      (!is_unfolded || column_tap < config.unfolded_taps);
        UNROLL for (int axis = 0; axis < 3; axis++) {
            const Subfilter subfilter =
                make_subfilter(axis, subfilter_indices[axis] + phases[axis]);
            const Index tap = first_taps[axis] + (axis == 2) * column_tap;
            exists &= subfilter.has_tap(tap);
            at.taps[axis] = get_weight_tap(axis, subfilter, tap);
        }
        unsigned bits = 0;
        load_words(&bits,
                   source + get_byte_offset(config.weight, get_weight_offset(params.weight, at)),
                   config.weight.byte_count, exists);
        words[step][i % length * 4 / length] |= bits << 16 * (is_half && i % 2);
    }

    RangeCheck check;
    unsigned merged_bits = 0;
    UNROLL for (int step = 0; step < config.step_count; step++) {
        unsigned products[2][4];
        UNROLL for (int i = 0; i < 4; i++) {
            const unsigned word = words[step][i];
            split_b(word, products[0][i], products[1][i]);
            check.include(word, MAX_EXPONENT_B);
            merged_bits |= word;
        }
        UNROLL for (int product = 0; product < get_product_count(); product++) {
            const OperandConfig& b = config.operand;
            const int offset =
                step * b.step_stride + product * b.product_stride + half * b.k_stride + column * 16;
            if (column < config.tile_columns) store_words(slot + offset, products[product], 16);
        }
    }
    if (is_half) return;
    merged_bits |= read_lane(merged_bits, get_lane() ^ 1);
    unsigned flags = FLAG_FIXED_POINT * vote_in_block(may_be_fixed_point(merged_bits));
    flags |= FLAG_OUT_OF_RANGE * vote_in_block(check.has_failed());
    if (get_thread_index() == 0) store_global(slot + get_flags_offset(), Words<16>{flags});
}

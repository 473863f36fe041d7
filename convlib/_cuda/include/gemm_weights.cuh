// The packed weights of gemm.cu, in slots that are copied to shared memory whole:
//
//   [group][filter block][subfilter z, y, x][tap block z, y, x][channel chunk][row tap][slot]
//
// A slot is config.slot_taps column taps of one chunk, as [tap][step][product][half of K][column]
// [16 bytes]. In float32, its last 16 bytes start with the flags of gemm_split.cuh.

#include "polyphase.cuh"

DEVICE int get_row_slots() { return config.block_taps[2] / config.slot_taps; }
DEVICE int get_chunk_steps() { return config.step_count / config.slot_taps; }
DEVICE int get_flags_offset() { return config.weight_ring.stage_bytes - 16; }

// The matrix columns are permuted so that a lane's accumulators come in runs of config.column_run
// outputs. This gives the output column of a lane's `index`-th column.
DEVICE int get_output_column(int lane, int index) {
    return (index / config.column_run * 4 + lane % 4) * config.column_run +
           index % config.column_run;
}

// An output column is a filter and an inner phase on each axis, with the one that is adjacent in
// the output's memory fastest. Returns whether the column exists.
DEVICE bool decode_column(const Params& params, Index column, Index& filter, Index* phases) {
    const int phase_count =
        config.axes[0].inner_phases * config.axes[1].inner_phases * config.axes[2].inner_phases;
    const bool exists = column < params.filter_count * phase_count;
    const bool is_filter_fastest = config.is_channels_last && phase_count > 1;
    if (is_filter_fastest) filter = extract_index(column, params.filters);
    UNROLL for (int axis = 2; axis >= 0; axis--) phases[axis] =
        extract_index(column, config.axes[axis].inner_phases);
    if (!is_filter_fastest) filter = column;
    return exists;
}

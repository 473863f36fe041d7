// The packed weights of direct.cu: Scalars in the order [iteration][vector][unit][16 bytes].
//
// A unit is the weights of one thread: (subfilter on each axis, block of groups, block of filters).
// Its vectors for one iteration hold [row tap][column tap][row phase][column phase][channel][group]
// [filter], with zeros where there is no such weight.

#include "direct_window.cuh"

enum { VECTOR_LENGTH = 16 / sizeof(Scalar) };

DEVICE int get_inner_phases(int axis) { return config.axes[axis].inner_phases; }

DEVICE int get_vector_count() {
    const int tap_count = get_block_taps(1) * get_block_taps(2);
    const int phase_count = get_inner_phases(1) * get_inner_phases(2);
    return (tap_count * phase_count * config.channels * get_tile_filters() - 1) / VECTOR_LENGTH + 1;
}

// Sets the first window taps of `iteration`, and returns its first channel within a group. The
// index that is adjacent in the source's memory changes fastest.
DEVICE Index decode_iteration(const Params& params, Index iteration, Index* first_taps) {
    const Index block =
        config.is_channels_last ? extract_index(iteration, params.channel_blocks) : 0;
    extract_tap_block(iteration, first_taps);
    return (config.is_channels_last ? block : iteration) * config.channels;
}

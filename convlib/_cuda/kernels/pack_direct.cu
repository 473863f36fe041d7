// Writes the weights in `source` as direct_weights.cuh describes. A thread writes one scalar.

#include "../include/direct_weights.cuh"

KERNEL(DIRECT_THREAD_COUNT, 1)
pack_direct(BY_VALUE Params params, const char* source, char* packed) {
    const Index index = get_grid_thread_index();
    if (index >= params.thread_count) return;
    Index rest = index, first_taps[3];
    int element = extract_index(rest, VECTOR_LENGTH);
    WeightCoordinate at;
    at.filter = extract_index(rest, params.filter_blocks) * config.filters;
    at.group = extract_index(rest, params.group_blocks) * config.groups;
    Index subfilter_indices[3];
    UNROLL for (int axis = 2; axis >= 0; axis--) {
        subfilter_indices[axis] = extract_index(rest, config.axes[axis].subfilter_count);
    }
    element += extract_index(rest, get_vector_count()) * VECTOR_LENGTH;
    at.filter += extract_index(element, config.filters);
    at.group += extract_index(element, config.groups);
    at.channel =
        extract_index(element, config.channels) + decode_iteration(params, rest, first_taps);
    UNROLL for (int axis = 2; axis >= 0; axis--) {
        subfilter_indices[axis] += extract_index(element, get_inner_phases(axis));
    }
    bool exists = at.filter < params.filter_count;
    UNROLL for (int axis = 2; axis >= 0; axis--) {
        const Subfilter subfilter = make_subfilter(axis, subfilter_indices[axis]);
        const int k = extract_index(element, get_block_taps(axis));
        const Index tap = first_taps[axis] + k * config.windows[axis].tap_step;
        exists &= subfilter.has_tap(tap);
        at.taps[axis] = get_weight_tap(axis, subfilter, tap);
    }
    const Scalar weight = load_weight(params, source, at, exists && element == 0);
    store_global(packed + params.packed_start + Long(index) * sizeof(Scalar), weight);
}

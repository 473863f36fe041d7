// The FFT kernels' view of one block. For any pass, in the form of _fft/segments.py, it computes
//
//   outputs[group, row, filter, i] = sum over term and tap of
//       inputs[group, row, term, i + tap] * weights[group, filter, term, tap]
//
// The last index runs over one segment of doubles, whose three lengths are powers of two. Rows are
// an image's segments and terms its channels. In a weight gradient, rows are channels, terms are
// segments, and grad_output takes the role of the weights.
//
// Doubles have no precision to spare, so they are split into a short high limb and a low limb. The
// high limbs' outputs are rounded to their quantum, which makes them exact, and the other three
// products have a far smaller error. In each array of segments, the low limbs follow all high ones.

#include "../../_common/boundary.h"
#include "scalars.cuh"

enum { THREAD_COUNT = 128, MAX_CHUNK_SIZE = 2048, IS_SPLIT = sizeof(Scalar) == 8 };

// Valid from -1022 on. An exponent of 1024 gives infinity.
DEVICE double get_power_of_two(int exponent) {
    return double_from_bits(Bits(exponent + 1023) << 52);
}
DEVICE int get_exponent(double x) { return int(get_magnitude_bits(x) >> 52) - 1023; }

// The weights' segments follow the inputs'. These two give the segment of the first term.
DEVICE Long get_row_segment(const Params& params, Long group, Long row) {
    return (group * params.row_count + row) * params.term_count;
}

DEVICE Long get_filter_segment(const Params& params, Long group, Long filter) {
    return (params.group_count * params.row_count + group * params.filter_count + filter) *
           params.term_count;
}

DEVICE Long count_input_segments(const Params& params) {
    return get_filter_segment(params, params.group_count, 0);
}
DEVICE Long count_output_segments(const Params& params) {
    return params.group_count * params.row_count * params.filter_count;
}

// log2 of a segment's size.
DEVICE int get_segment_shift(const Params& params) {
    return params.shifts[0] + params.shifts[1] + params.shifts[2];
}

// A thread block processes one chunk of a segment.
DEVICE Long count_chunks(const Params& params) {
    return ((1LL << get_segment_shift(params)) - 1) / MAX_CHUNK_SIZE + 1;
}
DEVICE int get_chunk_size(const Params& params) {
    return min<Long>(1LL << get_segment_shift(params), MAX_CHUNK_SIZE);
}

// The index along `axis` within its segment, of an `element` that counts through all segments.
DEVICE Long get_axis_index(const Params& params, int axis, Long element) {
    const int inner_shift = (axis < 1 ? params.shifts[1] : 0) + (axis < 2 ? params.shifts[2] : 0);
    return element >> inner_shift & ((1LL << params.shifts[axis]) - 1);
}

enum BoundaryStatus { UNUSED, IN_PADDING, IN_ARRAY };

// The location of one segment in params.array.
struct Segment {
    Long offset, origin[3];
    int part;
    bool exists;

    METHOD Segment(const SegmentedArray& array, Long group) {
        Long column = array.is_column_first ? 0 : extract_index(group, array.column_count);
        Long image = extract_index(group, array.position_count);
        if (array.is_column_first) column = extract_index(group, array.column_count);
        UNROLL for (int axis = 2; axis >= 0; axis--) {
            const SegmentedAxis& own = array.axes[axis];
            origin[axis] = extract_index(image, own.phase_count) - own.pad_before;
            origin[axis] += extract_index(image, own.segment_count) * own.hop * own.phase_count;
        }
        const Long channel = extract_index(column, array.channel_count);
        part = column;
        exists = image < array.image_count && group < array.group_count;
        offset = array.start + image * array.strides[0] + group * array.strides[1] +
                 channel * array.strides[2];
    }

    // Sets the byte offset of `element` in the array.
    METHOD BoundaryStatus locate(const Params& params, Long element, Long& byte_offset) const {
        bool is_used = exists, is_inside = true;
        byte_offset = offset;
        UNROLL for (int axis = 0; axis < 3; axis++) {
            const SegmentedAxis& own = params.array.axes[axis];
            const Long j = get_axis_index(params, axis, element);
            Long coordinate = origin[axis] + j * own.phase_count;
            is_used &=
                j < own.used_count && (coordinate < 0 || !extract_index(coordinate, own.spacing));
            const Long index = map_boundary_run(coordinate, own.size, own.mode).index;
            is_inside &= index != OUTSIDE;
            byte_offset += index * own.byte_stride;
        }
        return !is_used ? UNUSED : is_inside ? IN_ARRAY : IN_PADDING;
    }
};

// Combines the values of `lane_count` threads that are THREAD_COUNT / lane_count apart, in a fixed
// order. `lane_count` is a power of two. It needs one T of shared memory for each thread, and all
// threads must call.
template <class T, class Combine>
DEVICE T reduce_over_lanes(const T& value, int lane_count, Combine combine) {
    T* const values = get_shared_array<T>(0);
    const int thread = get_thread_index(), column_count = THREAD_COUNT / lane_count;
    values[thread] = value;
    sync_block();
    NO_UNROLL for (int distance = THREAD_COUNT / 2; distance >= column_count; distance /= 2) {
        if (thread < distance) values[thread] = combine(values[thread], values[thread + distance]);
        sync_block();
    }
    const T result = values[thread & (column_count - 1)];
    sync_block();
    return result;
}

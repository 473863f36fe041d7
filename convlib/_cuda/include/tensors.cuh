// Addressing of the operands. Offsets and strides count scalars.
//
// A complex problem is a real one with twice the channels: channel 2c is the real part of complex
// channel c, and channel 2c + 1 its imaginary part.

#include "scalars.cuh"

// `operand` is the weights, or grad_output in a weight gradient. `workspace` holds what an earlier
// launch wrote: packed weights or split-K slices.
#define CONVOLUTION_KERNEL(name, thread_count, block_count)                                      \
    KERNEL(thread_count, block_count)                                                            \
    name(BY_VALUE Params params, const char* source, const char* operand, const char* workspace, \
         char* destination, const char* bias, const char* residual, double alpha)

struct Coordinate {
    Index image, channel, indices[3];

    METHOD Coordinate advance(int axis, Index distance) const {
        Coordinate next = *this;
        (axis == AXIS_CHANNEL ? next.channel : next.indices[axis]) += distance;
        return next;
    }
};

// Problems of lower rank have leading axes of size one.
DEVICE bool is_unit_axis(int axis) { return axis < 3 - config.rank; }

DEVICE Index get_stride(const TensorConfig& layout, const Tensor& tensor, int axis) {
    return layout.vector_axis == axis ? 1 : is_unit_axis(axis) ? 0 : tensor.strides[axis];
}

DEVICE Index get_channel_offset(const TensorConfig& layout, const Tensor& tensor, Index channel) {
    if (layout.vector_axis == AXIS_CHANNEL) return channel;
    if (config.parts == 1) return channel * tensor.channel_stride;
    return (channel >> 1) * tensor.channel_stride + (channel & 1);
}

DEVICE Index get_pixel_offset(const TensorConfig& layout, const Tensor& tensor,
                              const Coordinate& at) {
    Index offset = at.image * tensor.image_stride;
    UNROLL for (int axis = 0; axis < 3; axis++) {
        offset += at.indices[axis] * get_stride(layout, tensor, axis);
    }
    return offset;
}

DEVICE Index get_offset(const TensorConfig& layout, const Tensor& tensor, const Coordinate& at) {
    return get_pixel_offset(layout, tensor, at) + get_channel_offset(layout, tensor, at.channel);
}

DEVICE Long get_byte_offset(const Format& format, Index offset) {
    return Long(offset) * format.byte_count;
}

// A real array in a complex problem has no imaginary channels, and they read as zero.
DEVICE bool has_channel(const Format& format, Index channel) {
    return config.parts == 1 || format.is_complex || !(channel & 1);
}

// How many of `count` consecutive scalars along `axis` one access covers.
DEVICE int get_access_length(const TensorConfig& layout, int axis, int count) {
    return layout.vector_axis == axis ? min(layout.vector_length, count) : 1;
}

// Loads `count` consecutive scalars along `axis`. `is_valid(i)` applies to the access that starts
// at scalar i, which gives zeros if it is false.
template <class Predicate>
DEVICE void load_run(const TensorConfig& layout, const Tensor& tensor, const char* array,
                     const Coordinate& first, int axis, int count, Scalar* values,
                     Predicate is_valid) {
    const int length = get_access_length(layout, axis, count);
    UNROLL for (int i = 0; i < count; i += length) {
        const Coordinate at = first.advance(axis, i);
        const char* address =
            array + get_byte_offset(layout.format, get_offset(layout, tensor, at));
        load_scalars(layout.format, values + i, address, length,
                     is_valid(i) && has_channel(layout.format, at.channel));
    }
}

// A filter and a channel are those of one group.
struct WeightCoordinate {
    Index group, filter, channel, taps[3];
};

DEVICE Index get_weight_offset(const WeightTensor& tensor, const WeightCoordinate& at) {
    const int shift = config.parts - 1;
    Index offset = at.group * tensor.group_stride;
    offset += (at.filter >> shift) * tensor.filter_stride;
    offset += (at.filter & shift) * tensor.filter_part_stride;
    offset += (at.channel >> shift) * tensor.channel_stride;
    offset += (at.channel & shift) * tensor.channel_part_stride;
    UNROLL for (int axis = 0; axis < 3; axis++) offset += at.taps[axis] * tensor.strides[axis];
    return offset;
}

DEVICE Scalar load_weight(const Params& params, const char* weights, const WeightCoordinate& at,
                          bool is_valid) {
    const Index offset = get_weight_offset(params.weight, at);
    return load_scalar(config.weight, weights + get_byte_offset(config.weight, offset), is_valid);
}

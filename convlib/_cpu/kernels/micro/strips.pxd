# The parameters of the stencil micro-kernels, and their iterator over the patch.
#
# A strip is a sequence of evenly spaced output vectors. A column is up to MAX_COLUMN_TAPS taps with
# the same spacing in the patch as the strip's vectors, so each loaded vector serves every tap:
#
#     accumulators[r] += sum over t of weight[t] * source[r + t]
#
# The lanes are either pixels along WIDTH or channels. For a long one-dimensional filter, the strip
# runs along the lane axis, and a column holds every LANES-th tap.
#
# Vectors of channels are addressed through an indirection table with one pointer per pixel of the
# patch. They hold depthwise channels or whole small groups. In the second case a column reads one
# member (input channel) of each group, and broadcasts it to all filters of the group.

from ..micro.epilogue cimport EpilogueParams
from ..micro.prefetch cimport PrefetchStream
from ..simd.vectors cimport *

cdef enum:
    MAX_COLUMN_TAPS = 7
    MAX_MIXED_TAPS = 4  # longest column that shares a call with shorter ones, as strides produce
    MAX_BFLOAT_TAPS = 5  # longest column that reads bfloat16 in place
    MAX_MEMBER_TAPS = 3  # longest column of kind MEMBERS
    MAX_STRIP_ROWS = REGISTER_COUNT // 2  # output vectors that are accumulated in registers

# What the lanes of a vector hold.
cdef enum LaneKind:
    PIXELS
    CHANNELS
    BFLOAT_CHANNELS  # also grad_output, in a weight gradient; offsets are still in scalars
    MEMBERS

cdef struct Column:
    Py_ssize_t input_offset
    Py_ssize_t tap  # index of the first tap within a filter
    int member

cdef struct Strip:
    Py_ssize_t input_offset, output_offset
    int rows, lanes

# One micro-kernel call, or sweep: columns of one length applied to a list of strips. A slide stride
# is the distance between consecutive vectors of a strip or taps of a column.
cdef struct StencilParams:
    LaneKind kind
    int group_size  # channels per group
    const scalar* source  # the patch, for pixel lanes
    const scalar** pointers  # the indirection table for channel lanes, otherwise NULL
    Py_ssize_t channels  # channels at each pointer
    Py_ssize_t source_slide_stride
    scalar* accumulators  # grad_output, in a weight gradient
    Py_ssize_t output_slide_stride
    const Strip* strips
    Py_ssize_t strip_count
    const Column* columns
    Py_ssize_t column_count
    Py_ssize_t shorter_count  # further columns that have one tap fewer
    scalar* weights  # the gradient's accumulators, in a weight gradient
    Py_ssize_t weight_stride  # elements between consecutive taps of a filter
    Py_ssize_t weight_slide_stride
    bint is_weight_gradient
    bint accumulates
    bint stores_bfloat  # requires BFLOAT_CHANNELS and not `accumulates`
    EpilogueParams epilogue
    PrefetchStream* streams

# An iterator over the source vectors of a strip.
cdef struct StripReader:
    const scalar* address
    const scalar** pointer
    Py_ssize_t offset  # in scalars, from each entry of the indirection table
    Py_ssize_t slide_stride
    int group_size, member


cdef inline Py_ssize_t get_channel_offset(Py_ssize_t channel, bint is_bfloat) noexcept nogil:
    """Return the offset of `channel` in scalars. If `is_bfloat`, a scalar spans two channels."""
    return channel >> is_bfloat


cdef inline StripReader make_strip_reader(
    const StencilParams* sweep, const Strip* strip, const Column* column, Py_ssize_t channel,
    LaneKind kind,
) noexcept nogil:
    cdef Py_ssize_t offset = strip.input_offset + column.input_offset
    return StripReader(
        sweep.source + offset, sweep.pointers + offset,
        get_channel_offset(channel, kind == BFLOAT_CHANNELS), sweep.source_slide_stride,
        sweep.group_size, column.member,
    )


cdef inline const scalar* advance_reader(StripReader* reader) noexcept nogil:
    """Return the address of the next vector of pixels, and advance `reader`."""
    cdef const scalar* address = reader.address
    reader.address = <const scalar*>launder_pointer(address + reader.slide_stride)
    return address


cdef inline vec read_next_vector(StripReader* reader, int lanes, LaneKind kind) noexcept nogil:
    """Load the next vector, and advance `reader`. Lanes from `lanes` on are unspecified."""
    if kind == PIXELS:
        return load(advance_reader(reader))
    cdef const scalar* address = reader.pointer[0] + reader.offset
    reader.pointer = <const scalar**>launder_pointer(reader.pointer + reader.slide_stride)
    if kind == BFLOAT_CHANNELS:
        return load_bfloat(address, lanes)
    if kind == MEMBERS:
        return broadcast_in_groups(
            load_padded(address, make_mask(lanes)), reader.group_size, reader.member
        )
    return load_padded(address, make_mask(lanes))


cdef inline int count_strip_lanes(
    const StencilParams* sweep, const Strip* strip, Py_ssize_t channel, LaneKind kind
) noexcept nogil:
    return strip.lanes if kind == PIXELS else min(sweep.channels - channel, LANES)

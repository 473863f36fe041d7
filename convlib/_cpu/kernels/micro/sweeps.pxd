# The forward stencil micro-kernel, and the loops that apply every stencil micro-kernel to a list of
# strips: see strips.pxd for the terms.
#
# `rows`, `length` and `kind` are compile-time constants in every function that takes them. GCC
# keeps an array in registers only if every loop over it is nested in another loop.

from ..micro.correlations cimport correlate_column, correlate_strip
from ..micro.epilogue cimport EpilogueParams, apply_epilogue
from ..micro.prefetch cimport advance_streams
from ..micro.strips cimport (
    BFLOAT_CHANNELS, CHANNELS, MAX_BFLOAT_TAPS, MAX_COLUMN_TAPS, MAX_MEMBER_TAPS, MAX_MIXED_TAPS,
    MAX_STRIP_ROWS, MEMBERS, PIXELS, Column, LaneKind, StencilParams, Strip, StripReader,
    count_strip_lanes, get_channel_offset, make_strip_reader, read_next_vector,
)
from ..simd.vectors cimport *


cdef inline inline_void accumulate_column(
    const StencilParams* sweep, const Strip* strip, const Column* column, Py_ssize_t channel,
    int lanes, vec* accumulators, int rows, int length, LaneKind kind,
) noexcept nogil:
    cdef StripReader reader = make_strip_reader(sweep, strip, column, channel, kind)
    cdef const scalar* weight = sweep.weights + column.tap * sweep.weight_stride + channel
    cdef vec weights[MAX_COLUMN_TAPS]
    cdef vec loaded
    cdef int i, tap
    for tap in range(length):
        weights[tap] = splat(weight[0]) if kind == PIXELS else load(weight)
        weight = <const scalar*>launder_pointer(weight + sweep.weight_slide_stride)
    for i in range(rows + length - 1):
        loaded = read_next_vector(&reader, lanes, kind)
        for tap in range(length):
            if 0 <= i - tap < rows:
                accumulators[i - tap] = mul_add(loaded, weights[tap], accumulators[i - tap])


cdef inline inline_void convolve_strip(
    const StencilParams* sweep, const Strip* strip, Py_ssize_t channel, int rows, int length,
    LaneKind kind,
) noexcept nogil:
    """Apply all columns to a strip of at most `rows` vectors, and store the outputs."""
    cdef vec accumulators[16]
    cdef vec loaded
    cdef const Column* column = sweep.columns
    cdef const Column* end = column + sweep.column_count
    cdef const scalar* address
    cdef int i, row_count = strip.rows, count = count_strip_lanes(sweep, strip, channel, kind)
    cdef mask lanes = make_mask(count)
    for i in range(rows):
        accumulators[i] = splat(0)
    while True:
        accumulate_column(sweep, strip, column, channel, count, accumulators, rows, length, kind)
        column += 1
        if column == end:
            break
    if 1 < length <= MAX_MIXED_TAPS:
        end += sweep.shorter_count
        while column != end:
            accumulate_column(
                sweep, strip, column, channel, count, accumulators, rows, length - 1, kind
            )
            column += 1
    cdef bint stores_bfloat = kind == BFLOAT_CHANNELS and sweep.stores_bfloat
    cdef scalar* destination = (
        sweep.accumulators + strip.output_offset + get_channel_offset(channel, stores_bfloat)
    )
    cdef Py_ssize_t slide_stride = sweep.output_slide_stride
    if sweep.accumulates:
        address = destination
        for i in range(rows):
            if i < rows - 3 or i < row_count:
                accumulators[i] = add(accumulators[i], load_masked(address, lanes))
                address = <const scalar*>launder_pointer(address + slide_stride)
    cdef const EpilogueParams* epilogue = &sweep.epilogue
    if epilogue.bias != NULL:
        loaded = splat(epilogue.bias[0]) if kind == PIXELS else load(epilogue.bias + channel)
        address = destination
        for i in range(rows):
            if i < rows - 3 or i < row_count:
                accumulators[i] = apply_epilogue(epilogue, accumulators[i], loaded, address, lanes)
                address = <const scalar*>launder_pointer(address + slide_stride)
    if stores_bfloat:
        for i in range(rows):
            if i < rows - 3 or i < row_count:
                store_bfloat(destination, accumulators[i], count)
                destination = <scalar*>launder_pointer(destination + slide_stride)
        return
    for i in range(rows):
        if i < rows - 3 or i < row_count:
            store_masked(destination, accumulators[i], lanes)
            destination = <scalar*>launder_pointer(destination + slide_stride)


cdef inline inline_void compute_strip(
    const StencilParams* sweep, const Strip* strip, Py_ssize_t channel, int rows, int length,
    LaneKind kind, bint is_weight_gradient,
) noexcept nogil:
    if is_weight_gradient:
        correlate_strip(sweep, strip, channel, rows, length, kind)
    else:
        convolve_strip(sweep, strip, channel, rows, length, kind)


cdef inline inline_void sweep_strips(
    const StencilParams* sweep, int length, LaneKind kind, bint is_weight_gradient
) noexcept nogil:
    """Run each strip with a register tile that is at most three rows longer than the strip."""
    cdef const Strip* strip
    cdef Py_ssize_t index, channel
    for index in range(sweep.strip_count):
        strip = sweep.strips + index
        for channel from 0 <= channel < (1 if kind == PIXELS else sweep.channels) by LANES:
            advance_streams(sweep.streams)
            if strip.rows <= 4:
                compute_strip(sweep, strip, channel, 4, length, kind, is_weight_gradient)
            elif strip.rows <= 7:
                compute_strip(sweep, strip, channel, 7, length, kind, is_weight_gradient)
            elif strip.rows == 8 or MAX_STRIP_ROWS == 8:
                compute_strip(sweep, strip, channel, 8, length, kind, is_weight_gradient)
            elif strip.rows <= 11:
                compute_strip(sweep, strip, channel, 11, length, kind, is_weight_gradient)
            elif strip.rows <= 14:
                compute_strip(sweep, strip, channel, 14, length, kind, is_weight_gradient)
            else:
                compute_strip(sweep, strip, channel, 16, length, kind, is_weight_gradient)


cdef inline inline_void sweep_channels(
    const StencilParams* sweep, int length, LaneKind kind
) noexcept nogil:
    if sweep.is_weight_gradient:
        sweep_strips(sweep, length, kind, True)
    else:
        sweep_strips(sweep, length, kind, False)


cdef inline inline_void sweep_columns(const StencilParams* sweep, int length) noexcept nogil:
    cdef Py_ssize_t index
    if HAS_NARROW_MASKS and length <= MAX_BFLOAT_TAPS and sweep.kind == BFLOAT_CHANNELS:
        sweep_channels(sweep, length, BFLOAT_CHANNELS)
    elif HAS_LANE_PERMUTE and length <= MAX_MEMBER_TAPS and sweep.kind == MEMBERS:
        sweep_channels(sweep, length, MEMBERS)
    elif sweep.kind == CHANNELS:
        sweep_channels(sweep, length, CHANNELS)
    elif sweep.is_weight_gradient:
        for index in range(sweep.column_count):
            advance_streams(sweep.streams)
            correlate_column(sweep, sweep.columns + index, length)
    else:
        sweep_strips(sweep, length, PIXELS, False)


cdef inline flatten_void sweep_1_tap(const StencilParams* sweep) noexcept nogil:
    sweep_columns(sweep, 1)


cdef inline flatten_void sweep_2_taps(const StencilParams* sweep) noexcept nogil:
    sweep_columns(sweep, 2)


cdef inline flatten_void sweep_3_taps(const StencilParams* sweep) noexcept nogil:
    sweep_columns(sweep, 3)


cdef inline flatten_void sweep_4_taps(const StencilParams* sweep) noexcept nogil:
    sweep_columns(sweep, 4)


cdef inline flatten_void sweep_5_taps(const StencilParams* sweep) noexcept nogil:
    sweep_columns(sweep, 5)


cdef inline flatten_void sweep_6_taps(const StencilParams* sweep) noexcept nogil:
    sweep_columns(sweep, 6)


cdef inline flatten_void sweep_7_taps(const StencilParams* sweep) noexcept nogil:
    sweep_columns(sweep, 7)


cdef inline void run_sweep(const StencilParams* sweep, int length) noexcept nogil:
    """Dispatch on the column `length`.

    Each length has its own function, because register allocation is poor in a combined one.
    """
    cdef void (*kernels[MAX_COLUMN_TAPS])(const StencilParams*) noexcept nogil
    kernels[:] = [
        sweep_1_tap, sweep_2_taps, sweep_3_taps, sweep_4_taps, sweep_5_taps, sweep_6_taps,
        sweep_7_taps,
    ]
    kernels[length - 1](sweep)

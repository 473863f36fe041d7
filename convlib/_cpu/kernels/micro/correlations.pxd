# The stencil micro-kernels of the weight gradient: see strips.pxd for the terms.
#
# Each kernel keeps several independent sets of accumulators, with one accumulator per tap of a
# column, to hide the latency of the multiply-add.

from ..micro.strips cimport (
    BFLOAT_CHANNELS, MAX_COLUMN_TAPS, PIXELS, Column, LaneKind, StencilParams, Strip, StripReader,
    advance_reader, count_strip_lanes, get_channel_offset, make_strip_reader, read_next_vector,
)
from ..simd.vectors cimport *


cdef inline inline_void accumulate_window(
    vec* accumulators, const vec* window, vec grad_output, int length
) noexcept nogil:
    cdef int tap
    for tap in range(length):
        accumulators[tap] = mul_add(window[tap], grad_output, accumulators[tap])


cdef inline vec add_accumulator_sets(
    const vec* accumulators, int set_count, int length
) noexcept nogil:
    cdef vec total = accumulators[0]
    cdef int i
    for i in range(1, set_count):
        total = add(total, accumulators[i * length])
    return total


cdef inline inline_void correlate_strip(
    const StencilParams* sweep, const Strip* strip, Py_ssize_t channel, int rows, int length,
    LaneKind kind,
) noexcept nogil:
    """For channel lanes: weights[tap] += sum over r of grad_output[r] * source[r + tap].

    The strip of grad_output stays in registers for all columns, so both arrays are read in memory
    order. `rows`, `length` and `kind` are compile-time constants.
    """
    cdef int set_count = (
        3 if length < 4 and REGISTER_COUNT > 16 else 2 if 3 * length + rows < 32 else 1
    )
    cdef vec grad_output[16]
    cdef vec accumulators[14]
    cdef vec window[16 + 7]
    cdef const Column* column = sweep.columns
    cdef const Column* end = column + sweep.column_count
    cdef bint is_bfloat = kind == BFLOAT_CHANNELS
    cdef const scalar* address = (
        sweep.accumulators + strip.output_offset + get_channel_offset(channel, is_bfloat)
    )
    cdef Py_ssize_t slide_stride = sweep.weight_slide_stride
    cdef scalar* weight
    cdef StripReader reader
    cdef int i, tap, row_count = strip.rows, lanes = count_strip_lanes(sweep, strip, channel, kind)
    for i in range(rows):
        grad_output[i] = splat(0)
        if i < rows - 3 or i < row_count:
            grad_output[i] = (
                load_bfloat(address, lanes) if is_bfloat else load_masked(address, make_mask(lanes))
            )
        address = <const scalar*>launder_pointer(address + sweep.output_slide_stride)
    while column != end:
        reader = make_strip_reader(sweep, strip, column, channel, kind)
        for tap in range(set_count * length):
            accumulators[tap] = splat(0)
        for tap in range(length - 1):
            window[tap] = read_next_vector(&reader, lanes, kind)
        for i in range(rows):
            if i >= rows - 3 and i >= row_count:
                break
            window[i + length - 1] = read_next_vector(&reader, lanes, kind)
            accumulate_window(
                accumulators + i % set_count * length, window + i, grad_output[i], length
            )
        weight = sweep.weights + column.tap * sweep.weight_stride + channel
        for tap in range(length):
            store(
                weight,
                add(add_accumulator_sets(accumulators + tap, set_count, length), load(weight)),
            )
            weight = <scalar*>launder_pointer(weight + slide_stride)
        column += 1


cdef inline inline_void correlate_rows(
    vec* accumulators, vec* window, StripReader* source, StripReader* grad_output, mask lanes,
    int rows, int length,
) noexcept nogil:
    """Advance by `rows` vectors, each of which has its own set of accumulators."""
    cdef int r, tap
    for r in range(rows):
        window[length - 1 + r] = load_masked(advance_reader(source), lanes)
        accumulate_window(
            accumulators + r * length, window + r, load_masked(advance_reader(grad_output), lanes),
            length,
        )
    for tap in range(length - 1):
        window[tap] = window[tap + rows]


cdef inline inline_void correlate_column(
    const StencilParams* sweep, const Column* column, int length
) noexcept nogil:
    """For pixel lanes: weights[tap] = sum over strips and r of grad_output[r] * source[r + tap].

    The lanes are not added together. Lanes beyond a partial vector load as zero from both operands,
    so they cannot produce NaN.
    """
    cdef int set_count = max(min((REGISTER_COUNT - 2) // 2 // length, 4), 1)
    cdef vec accumulators[2 * MAX_COLUMN_TAPS + 2]
    cdef vec window[MAX_COLUMN_TAPS + 4]
    cdef const Strip* strip
    cdef StripReader source, grad_output
    cdef Py_ssize_t index
    cdef int i, tap, remaining
    cdef mask lanes
    for i in range(set_count * length):
        accumulators[i] = splat(0)
    grad_output.slide_stride = sweep.output_slide_stride
    for index in range(sweep.strip_count):
        strip = sweep.strips + index
        source = make_strip_reader(sweep, strip, column, 0, PIXELS)
        grad_output.address = sweep.accumulators + strip.output_offset
        lanes = make_mask(strip.lanes)
        remaining = strip.rows
        for tap in range(length - 1):
            window[tap] = load_masked(advance_reader(&source), lanes)
        while not HAS_MASKS and strip.lanes == LANES and remaining >= set_count:
            correlate_rows(
                accumulators, window, &source, &grad_output, make_mask(LANES), set_count, length
            )
            remaining -= set_count
        while HAS_MASKS and remaining >= set_count:
            correlate_rows(accumulators, window, &source, &grad_output, lanes, set_count, length)
            remaining -= set_count
        while remaining:
            correlate_rows(accumulators, window, &source, &grad_output, lanes, 1, length)
            remaining -= 1
    cdef scalar* weight = sweep.weights + column.tap * sweep.weight_stride
    cdef Py_ssize_t slide_stride = sweep.weight_slide_stride
    for tap in range(length):
        store(weight, add_accumulator_sets(accumulators + tap, set_count, length))
        weight = <scalar*>launder_pointer(weight + slide_stride)

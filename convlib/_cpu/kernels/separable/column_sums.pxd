# The arithmetic of a filter stage, on whole vectors. Every function reads an address before it
# writes it, and reads no lower address afterwards, so a stage may run in place.

from ..micro.prefetch cimport PrefetchStream, advance_streams
from ..separable.program cimport DIFFERENCE, GROUP_SIZE, MAX_COLUMN_TAPS, TapColumn
from ..simd.vectors cimport *

cdef enum:
    BLOCK_VECTORS = REGISTER_COUNT // 8  # accumulator registers for each of GROUP_SIZE rows

cdef struct ColumnSumParams:
    const Py_ssize_t* row_offsets  # of the source's rows
    Py_ssize_t destination_stride
    const TapColumn* columns
    Py_ssize_t column_count, block_column_count
    const scalar* weights
    PrefetchStream* streams


cdef inline inline_void add_row(
    const scalar* row, int index, const vec* weights, int count, vec* accumulators, int vector_count
) noexcept nogil:
    cdef vec loaded
    cdef int i, j
    row = <const scalar*>launder_pointer(row)
    for j in range(vector_count):
        loaded = load(row + j * LANES)
        if count > 1:
            loaded = pin_to_register(loaded)
        for i in range(max(index + 1 - count, 0), min(index + 1, GROUP_SIZE)):
            accumulators[i * vector_count + j] = mul_add(
                loaded, weights[index - i], accumulators[i * vector_count + j]
            )


cdef inline inline_void add_taps(
    const ColumnSumParams* rows, const TapColumn* column, const scalar* source, vec* accumulators,
    int count, int vector_count,
) noexcept nogil:
    """Each vector is loaded once and used for every tap that reads it."""
    cdef vec weights[MAX_COLUMN_TAPS]
    cdef const Py_ssize_t* row_offsets = rows.row_offsets + column.row
    cdef int i
    source += column.offset
    for i in range(count):
        weights[i] = splat(rows.weights[column.weight_index + i * column.weight_stride])
    # GCC would not unroll a loop over the rows, and would spill the accumulators.
    add_row(source + row_offsets[0], 0, weights, count, accumulators, vector_count)
    add_row(source + row_offsets[1], 1, weights, count, accumulators, vector_count)
    add_row(source + row_offsets[2], 2, weights, count, accumulators, vector_count)
    add_row(source + row_offsets[3], 3, weights, count, accumulators, vector_count)
    if count > 1:
        add_row(source + row_offsets[4], 4, weights, count, accumulators, vector_count)
    if count > 2:
        add_row(source + row_offsets[5], 5, weights, count, accumulators, vector_count)
    if count > 3:
        add_row(source + row_offsets[6], 6, weights, count, accumulators, vector_count)


cdef inline inline_void add_difference(
    const ColumnSumParams* rows, const TapColumn* column, const scalar* source, vec* accumulators,
    int vector_count,
) noexcept nogil:
    """The subtraction of close values is exact, so an offset in the data costs no accuracy."""
    cdef vec weight = splat(rows.weights[column.weight_index]), half = splat(0.5), difference
    cdef const scalar* minuend
    cdef const scalar* subtrahend
    cdef int i, j
    for i in range(GROUP_SIZE):
        minuend = source + column.offset + rows.row_offsets[column.row + i]
        subtrahend = source + column.subtrahend_offset + rows.row_offsets[column.subtrahend_row + i]
        for j in range(vector_count):
            difference = sub(
                mul(load(minuend + j * LANES), half), mul(load(subtrahend + j * LANES), half)
            )
            accumulators[i * vector_count + j] = mul_add(
                difference, weight, accumulators[i * vector_count + j]
            )


cdef inline inline_void add_columns(
    const ColumnSumParams* rows, Py_ssize_t start, const scalar* source, vec* accumulators,
    int vector_count,
) noexcept nogil:
    """Set `accumulators` to the total of the block of columns that begins at `start`."""
    cdef const TapColumn* column = rows.columns + start
    cdef const TapColumn* end = column + min(rows.block_column_count, rows.column_count - start)
    cdef int i
    for i in range(GROUP_SIZE * vector_count):
        accumulators[i] = splat(0)
    while column != end:
        if column.count == 1:
            add_taps(rows, column, source, accumulators, 1, vector_count)
        elif column.count == DIFFERENCE:
            add_difference(rows, column, source, accumulators, vector_count)
        elif column.count == 2:
            add_taps(rows, column, source, accumulators, 2, vector_count)
        elif column.count == 3:
            add_taps(rows, column, source, accumulators, 3, vector_count)
        else:
            add_taps(rows, column, source, accumulators, 4, vector_count)
        column += 1


cdef inline inline_void sum_group(
    const ColumnSumParams* rows, const scalar* source, scalar* destination, int vector_count
) noexcept nogil:
    cdef vec accumulators[GROUP_SIZE * 4]
    cdef vec memory[GROUP_SIZE * 4]
    # Hiding the pointer keeps `totals` in memory, and leaves the registers to `accumulators`.
    cdef vec* totals = <vec*>launder_pointer(memory)
    cdef Py_ssize_t start = 0
    cdef int i, j
    while True:
        add_columns(rows, start, source, accumulators, vector_count)
        if start:
            for i in range(GROUP_SIZE * vector_count):
                accumulators[i] = add(accumulators[i], totals[i])
        start += rows.block_column_count
        if start >= rows.column_count:
            break
        for i in range(GROUP_SIZE * vector_count):
            totals[i] = accumulators[i]
    for i in range(GROUP_SIZE):
        for j in range(vector_count):
            store(destination + j * LANES, accumulators[i * vector_count + j])
        destination = <scalar*>launder_pointer(destination + rows.destination_stride)


cdef inline flatten_void sum_columns(
    const ColumnSumParams* shared_rows, const scalar* source, scalar* destination, Py_ssize_t length
) noexcept nogil:
    """Compute GROUP_SIZE rows of `length` scalars, rounded up to whole vectors."""
    cdef ColumnSumParams rows = shared_rows[0]
    cdef Py_ssize_t i = 0
    while length - i > (BLOCK_VECTORS - 1) * LANES:
        advance_streams(rows.streams)
        sum_group(&rows, source + i, destination + i, BLOCK_VECTORS)
        i += BLOCK_VECTORS * LANES
    while i < length:
        sum_group(&rows, source + i, destination + i, 1)
        i += LANES


# A window of equal weights is a suffix of one block of `taps` rows plus a prefix of the next (van
# Herk, 1992). Nothing is subtracted, so an element affects only the windows that contain it.


cdef inline noinline_void begin_block(
    scalar* ring, const Py_ssize_t* row_offsets, Py_ssize_t taps, scalar weight, scalar* prefix,
    scalar* destination, Py_ssize_t length,
) noexcept nogil:
    """Replace a block's rows by their suffix sums. The first covers a whole window, and is written
    to `destination`."""
    cdef scalar* next_suffix = prefix
    cdef scalar* row
    cdef scalar* accumulators
    cdef Py_ssize_t i, tap
    fill_zeros(prefix, length)
    for tap in range(taps - 1, -1, -1):
        row = ring + row_offsets[tap]
        accumulators = row if tap else destination
        for i from 0 <= i < length by LANES:
            store(accumulators + i, mul_add(load(row + i), splat(weight), load(next_suffix + i)))
        next_suffix = row


cdef inline noinline_void continue_block(
    const scalar* suffix, const scalar* newest, scalar weight, scalar* prefix, scalar* destination,
    Py_ssize_t length,
) noexcept nogil:
    cdef vec total
    cdef Py_ssize_t i
    for i from 0 <= i < length by LANES:
        total = mul_add(load(newest + i), splat(weight), load(prefix + i))
        store(prefix + i, total)
        store(destination + i, add(total, load(suffix + i)))

# Copies between arrays and the tile that holds one segment.
#
# A tile is a complex matrix. Its columns are the last axis and its rows the other axes; a 1-D
# segment fills it row by row. A real segment has twice as many rows, of which the second half is
# stored as the imaginary part. The matrix is stored as strips of LANES columns:
#
#     tile[strip * strip_stride + row] holds columns strip * LANES, ..., strip * LANES + LANES - 1

from ..base.integers cimport *
from ..fft.butterflies cimport ComplexVector
from ..fft.params cimport *
from ..io.convert cimport *
from ..simd.vectors cimport *

cdef struct RowWindow:
    char* data  # the address of column 0
    Py_ssize_t begin, end


cdef inline Py_ssize_t get_strip_stride(const FftParams* params) noexcept nogil:
    """The stride is odd, so that the strips of one row lie in different cache sets."""
    return round_up(params.column_transform.length, LANES) + 1


cdef inline RowWindow locate_row(
    const FftParams* params, const TileWindow* window, Py_ssize_t row, int part
) noexcept nogil:
    """The elements that are the real (`part` 0) or imaginary (1) part of a row of the tile."""
    cdef const FftOperand* operand = &window.operand
    cdef char* data = operand.data
    cdef Py_ssize_t depth = 0, offset
    if not params.operands[OUTPUT].format.is_complex:
        row += part * params.column_transform.length
    elif part and not operand.format.is_complex:
        return RowWindow(data, 0, 0)
    else:
        data += part * operand.format.size
    if params.twists != NULL:
        offset = row * params.row_transform.length
        data += offset * operand.byte_strides[2]
        return RowWindow(data, window.begin[2] - offset, window.end[2] - offset)
    if params.axes[0].length > 1:
        depth, row = row // params.axes[1].length, row % params.axes[1].length
    if not (window.begin[0] <= depth < window.end[0] and window.begin[1] <= row < window.end[1]):
        return RowWindow(data, 0, 0)
    data += depth * operand.byte_strides[0] + row * operand.byte_strides[1]
    return RowWindow(data, window.begin[2], window.end[2])


cdef inline inline_void load_row(
    scalar* destination, Py_ssize_t strip_stride, Py_ssize_t strip_count, const char* source,
    Py_ssize_t byte_stride, Py_ssize_t count, ElementFormat format, AccessKind access_kind,
) noexcept nogil:
    """Fill a vector of each strip with `count` scalars and then zeros."""
    cdef Py_ssize_t _strip
    for _strip in range(strip_count):
        if count >= LANES and access_kind != ELEMENTWISE:
            store(destination, read_vector(source, byte_stride, LANES, format, access_kind))
        else:
            store(destination, splat(0))
            if count > 0:
                read_scalars(destination, source, byte_stride, min(count, LANES), format)
        destination += strip_stride * 2 * LANES
        source += LANES * byte_stride
        count -= LANES


cdef inline flatten_void load_strips(
    const FftParams* params, const TileWindow* window, ComplexVector* tile, Py_ssize_t first_strip,
    Py_ssize_t last_strip,
) noexcept nogil:
    """Fill those strips from `window`, which begins at zero, and with zeros outside it."""
    cdef ElementFormat format = window.operand.format
    cdef Py_ssize_t byte_stride = window.operand.byte_strides[2], row, count
    cdef Py_ssize_t strip_stride = get_strip_stride(params), strip_count = last_strip - first_strip
    cdef AccessKind access_kind = select_access_kind(byte_stride, format, False)
    cdef RowWindow source
    cdef const char* address
    cdef scalar* destination
    cdef int part
    for row in range(strip_stride - 1):
        for part in range(2):
            source = locate_row(params, window, row, part)
            count = source.end - first_strip * LANES if row < params.column_transform.length else 0
            address = source.data + first_strip * LANES * byte_stride
            destination = <scalar*>(tile + first_strip * strip_stride + row) + part * LANES
            if access_kind == CONTIGUOUS:
                load_row(
                    destination, strip_stride, strip_count, address, byte_stride, count, format,
                    CONTIGUOUS,
                )
            elif access_kind == STRIDE_2:
                load_row(
                    destination, strip_stride, strip_count, address, byte_stride, count, format,
                    STRIDE_2,
                )
            else:
                load_row(
                    destination, strip_stride, strip_count, address, byte_stride, count, format,
                    access_kind,
                )


cdef inline inline_void store_row(
    const FftParams* params, const scalar* source, Py_ssize_t strip_stride, RowWindow destination,
    const FftOperand* operand, int part_count,
) noexcept nogil:
    """Write the columns of `destination`, rounded and clamped, from a row of strip 0."""
    cdef ElementFormat format = operand.format
    cdef Py_ssize_t byte_stride = operand.byte_strides[2], column = destination.begin, count
    cdef bint is_dense = is_native(format) and byte_stride == part_count * format.size
    cdef vec rounding_bias = splat(ROUNDING_BIAS * params.quantum)
    cdef vec min_output = splat(params.min_output)
    cdef vec parts[2]
    cdef scalar values[LANES]
    cdef char* address
    cdef int part, lane = column % LANES
    source += column // LANES * strip_stride * 2 * LANES
    while column < destination.end:
        count = min(destination.end - column, LANES - lane)
        address = destination.data + column * byte_stride
        for part in range(part_count):
            parts[part] = sub(add(load(source + part * LANES), rounding_bias), rounding_bias)
            parts[part] = maximum(min_output, parts[part])
        for part in range(part_count):
            if is_dense and count == LANES:
                store(
                    address + part * sizeof(vec),
                    interleave(parts, 2, part) if part_count == 2 else parts[0],
                )
            else:
                store(values, parts[part])
                write_scalars(
                    values + lane, address + part * format.size, byte_stride, count, format
                )
        source += strip_stride * 2 * LANES
        column, lane = column + count, 0


cdef inline flatten_void store_strips(
    const FftParams* params, const TileWindow* window, ComplexVector* tile, Py_ssize_t first_strip,
    Py_ssize_t last_strip,
) noexcept nogil:
    """Write the elements of those strips that lie in `window`."""
    cdef Py_ssize_t row, strip_stride = get_strip_stride(params)
    cdef bint is_complex = window.operand.format.is_complex
    cdef RowWindow destination
    cdef const scalar* source
    cdef int part
    for row in range(params.column_transform.length):
        for part in range(2 - is_complex):
            destination = locate_row(params, window, row, part)
            destination.begin = max(destination.begin, first_strip * LANES)
            destination.end = min(destination.end, last_strip * LANES)
            source = <scalar*>(tile + row) + part * LANES
            if is_complex:
                store_row(params, source, strip_stride, destination, &window.operand, 2)
            else:
                store_row(params, source, strip_stride, destination, &window.operand, 1)

# The kernels of strided_copy.pxd. Each copies a two-dimensional region between a buffer of scalars
# (`tile`) and an array (`data`), and converts its format.

from libc.string cimport memcpy

from ..base.tensors cimport *
from ..io.convert cimport (
    CONTIGUOUS, CONTIGUOUS_BFLOAT16, CONTIGUOUS_FLOAT16, CONTIGUOUS_FLOAT32, CONTIGUOUS_INT16,
    CONTIGUOUS_PAIRS, CONTIGUOUS_UINT8, ELEMENTWISE, STRIDE_2, STRIDE_2_PAIRS, STRIDE_3, STRIDE_4,
    AccessKind, is_native, read_scalars, read_vector, select_access_kind, write_scalars,
    write_vector,
)
from ..simd.vectors cimport *

# Two axes of a region. The element stride of `columns` is 1.
cdef struct StridedMatrix:
    StridedAxis rows
    StridedAxis columns
    ElementFormat format


cdef inline inline_void transpose(vec* v) noexcept nogil:
    """Transpose LANES vectors in place.

    Lanes are shuffled within 16-byte blocks and then as whole blocks, which are the fast shuffles
    on x86.
    """
    cdef vec shuffled[LANES]
    cdef int stage, i, j, block_lanes = 16 // sizeof(scalar), block_count = LANES // block_lanes
    for stage in range(2):
        if (1 << stage) < block_lanes:
            for i in range(LANES):
                j = i // block_lanes * block_lanes + i % block_lanes // 2
                shuffled[i] = zip_in_blocks(v[j], v[j + block_lanes // 2], i % 2)
            for i in range(LANES):
                v[i] = shuffled[i]
    for stage in range(2):
        if (1 << stage) < block_count:
            for i in range(LANES):
                j = 2 * (i // block_lanes) % block_count * block_lanes + i % block_lanes
                shuffled[i] = deinterleave_blocks(v[j], v[j + block_lanes], 2 * i >= LANES)
            for i in range(LANES):
                v[i] = shuffled[i]


cdef inline inline_void copy_vector(
    scalar* tile, char* address, Py_ssize_t byte_stride, int n, ElementFormat format,
    AccessKind access_kind, bint is_write,
) noexcept nogil:
    if is_write:
        write_vector(address, byte_stride, n, format, access_kind, load_lanes(tile, n))
    else:
        store_lanes(tile, read_vector(address, byte_stride, n, format, access_kind), n)


cdef inline inline_void copy_rows(
    scalar* tile, char* data, const StridedMatrix* matrix, AccessKind access_kind, bint is_write
) noexcept nogil:
    """Copy a matrix with vectors along `columns` in both the tile and the array."""
    cdef StridedAxis rows = matrix.rows, columns = matrix.columns
    cdef ElementFormat format = matrix.format
    cdef int tail_count = columns.count % LANES
    cdef Py_ssize_t tail_start = columns.count - tail_count, i, _row
    for _row in range(rows.count):
        for i from 0 <= i < tail_start by LANES:
            copy_vector(
                tile + i, data + i * columns.byte_stride, columns.byte_stride, LANES, format,
                access_kind, is_write,
            )
        if tail_count:
            copy_vector(
                tile + tail_start, data + tail_start * columns.byte_stride, columns.byte_stride,
                tail_count, format, access_kind, is_write,
            )
        tile += rows.element_stride
        data += rows.byte_stride


cdef inline inline_void copy_transposed_block(
    scalar* tile, char* data, const StridedMatrix* matrix, int rows, int columns,
    AccessKind access_kind, bint is_write,
) noexcept nogil:
    """Copy `rows` by `columns` elements, each at most LANES, through a register transpose."""
    cdef vec v[LANES]
    cdef Py_ssize_t element_stride = matrix.rows.element_stride
    cdef Py_ssize_t row_byte_stride = matrix.rows.byte_stride
    cdef Py_ssize_t column_byte_stride = matrix.columns.byte_stride
    cdef ElementFormat format = matrix.format
    cdef int i
    for i in range(LANES):
        v[i] = splat(0)
        if is_write and i < rows:
            v[i] = load_lanes(tile + i * element_stride, columns)
        elif not is_write and i < columns:
            v[i] = read_vector(
                data + i * column_byte_stride, row_byte_stride, rows, format, access_kind
            )
    transpose(v)
    for i in range(LANES):
        if is_write and i < columns:
            write_vector(
                data + i * column_byte_stride, row_byte_stride, rows, format, access_kind, v[i]
            )
        elif not is_write and i < rows:
            store_lanes(tile + i * element_stride, v[i], columns)


cdef inline inline_void copy_transposed(
    scalar* tile, char* data, const StridedMatrix* matrix, AccessKind access_kind, bint is_write
) noexcept nogil:
    """Copy a matrix with vectors along `rows` in the array and along `columns` in the tile."""
    cdef Py_ssize_t row, column
    cdef int rows, columns
    cdef scalar* tile_address
    cdef char* address
    for column from 0 <= column < matrix.columns.count by LANES:
        columns = min(matrix.columns.count - column, LANES)
        for row from 0 <= row < matrix.rows.count by LANES:
            rows = min(matrix.rows.count - row, LANES)
            tile_address = tile + row * matrix.rows.element_stride + column
            address = data + row * matrix.rows.byte_stride + column * matrix.columns.byte_stride
            if (
                access_kind in (
                    CONTIGUOUS, CONTIGUOUS_BFLOAT16, CONTIGUOUS_PAIRS, CONTIGUOUS_FLOAT32
                )
                and rows == LANES and columns == LANES
            ):
                copy_transposed_block(
                    tile_address, address, matrix, LANES, LANES, access_kind, is_write
                )
            else:
                copy_transposed_block(
                    tile_address, address, matrix, rows, columns, access_kind, is_write
                )


cdef inline flatten_void read_rows(
    scalar* tile, char* data, const StridedMatrix* matrix
) noexcept nogil:
    cdef AccessKind access_kind = select_access_kind(
        matrix.columns.byte_stride, matrix.format, False
    )
    cdef Py_ssize_t row
    if access_kind == CONTIGUOUS:
        copy_rows(tile, data, matrix, CONTIGUOUS, False)
    elif access_kind == STRIDE_2:
        copy_rows(tile, data, matrix, STRIDE_2, False)
    elif access_kind == STRIDE_3:
        copy_rows(tile, data, matrix, STRIDE_3, False)
    elif access_kind == STRIDE_4:
        copy_rows(tile, data, matrix, STRIDE_4, False)
    elif access_kind == CONTIGUOUS_FLOAT16:
        copy_rows(tile, data, matrix, CONTIGUOUS_FLOAT16, False)
    elif access_kind == CONTIGUOUS_BFLOAT16:
        copy_rows(tile, data, matrix, CONTIGUOUS_BFLOAT16, False)
    elif access_kind == CONTIGUOUS_UINT8:
        copy_rows(tile, data, matrix, CONTIGUOUS_UINT8, False)
    elif access_kind == CONTIGUOUS_INT16:
        copy_rows(tile, data, matrix, CONTIGUOUS_INT16, False)
    elif access_kind == CONTIGUOUS_FLOAT32:
        copy_rows(tile, data, matrix, CONTIGUOUS_FLOAT32, False)
    elif access_kind == CONTIGUOUS_PAIRS:
        copy_rows(tile, data, matrix, CONTIGUOUS_PAIRS, False)
    elif access_kind == STRIDE_2_PAIRS:
        copy_rows(tile, data, matrix, STRIDE_2_PAIRS, False)
    else:
        for row in range(matrix.rows.count):
            read_scalars(
                tile + row * matrix.rows.element_stride, data + row * matrix.rows.byte_stride,
                matrix.columns.byte_stride, matrix.columns.count, matrix.format,
            )


cdef inline flatten_void write_rows(
    scalar* tile, char* data, const StridedMatrix* matrix
) noexcept nogil:
    cdef AccessKind access_kind = select_access_kind(
        matrix.columns.byte_stride, matrix.format, True
    )
    cdef Py_ssize_t row
    if access_kind == CONTIGUOUS:
        copy_rows(tile, data, matrix, CONTIGUOUS, True)
    elif access_kind == CONTIGUOUS_FLOAT16:
        copy_rows(tile, data, matrix, CONTIGUOUS_FLOAT16, True)
    elif access_kind == CONTIGUOUS_BFLOAT16:
        copy_rows(tile, data, matrix, CONTIGUOUS_BFLOAT16, True)
    elif access_kind == CONTIGUOUS_UINT8:
        copy_rows(tile, data, matrix, CONTIGUOUS_UINT8, True)
    elif access_kind == CONTIGUOUS_INT16:
        copy_rows(tile, data, matrix, CONTIGUOUS_INT16, True)
    else:
        for row in range(matrix.rows.count):
            write_scalars(
                tile + row * matrix.rows.element_stride, data + row * matrix.rows.byte_stride,
                matrix.columns.byte_stride, matrix.columns.count, matrix.format,
            )


cdef inline flatten_void read_transposed(
    scalar* tile, char* data, const StridedMatrix* matrix
) noexcept nogil:
    cdef AccessKind access_kind = select_access_kind(matrix.rows.byte_stride, matrix.format, False)
    if access_kind == CONTIGUOUS:
        copy_transposed(tile, data, matrix, CONTIGUOUS, False)
    elif access_kind == STRIDE_2:
        copy_transposed(tile, data, matrix, STRIDE_2, False)
    elif access_kind == CONTIGUOUS_FLOAT16:
        copy_transposed(tile, data, matrix, CONTIGUOUS_FLOAT16, False)
    elif access_kind == CONTIGUOUS_BFLOAT16:
        copy_transposed(tile, data, matrix, CONTIGUOUS_BFLOAT16, False)
    elif access_kind == CONTIGUOUS_UINT8:
        copy_transposed(tile, data, matrix, CONTIGUOUS_UINT8, False)
    elif access_kind == CONTIGUOUS_FLOAT32:
        copy_transposed(tile, data, matrix, CONTIGUOUS_FLOAT32, False)
    elif access_kind == CONTIGUOUS_PAIRS:
        copy_transposed(tile, data, matrix, CONTIGUOUS_PAIRS, False)
    else:
        copy_transposed(tile, data, matrix, ELEMENTWISE, False)


cdef inline flatten_void write_transposed(
    scalar* tile, char* data, const StridedMatrix* matrix
) noexcept nogil:
    cdef AccessKind access_kind = select_access_kind(matrix.rows.byte_stride, matrix.format, True)
    if access_kind == CONTIGUOUS:
        copy_transposed(tile, data, matrix, CONTIGUOUS, True)
    elif access_kind == CONTIGUOUS_FLOAT16:
        copy_transposed(tile, data, matrix, CONTIGUOUS_FLOAT16, True)
    elif access_kind == CONTIGUOUS_BFLOAT16:
        copy_transposed(tile, data, matrix, CONTIGUOUS_BFLOAT16, True)
    elif access_kind == CONTIGUOUS_UINT8:
        copy_transposed(tile, data, matrix, CONTIGUOUS_UINT8, True)
    else:
        copy_transposed(tile, data, matrix, ELEMENTWISE, True)


cdef inline inline_void interleave_rows(
    scalar* tile, char* data, const StridedMatrix* matrix, int rows
) noexcept nogil:
    cdef vec v[4]
    cdef Py_ssize_t column, remaining, count = matrix.columns.count
    cdef Py_ssize_t element_stride = matrix.rows.element_stride
    cdef int i
    for column from 0 <= column < count by LANES:
        remaining = min(count - column, LANES)
        for i in range(rows):
            v[i] = load_masked(tile + i * element_stride + column, make_mask(remaining))
        for i in range(rows):
            if remaining * rows > i * LANES:
                store_lanes(
                    data + (column * rows + i * LANES) * sizeof(scalar), interleave(v, rows, i),
                    min(remaining * rows - i * LANES, LANES),
                )


cdef inline flatten_void write_interleaved(
    scalar* tile, char* data, const StridedMatrix* matrix
) noexcept nogil:
    """Write 2 to 4 rows that alternate in the array, such as color channels or stride phases."""
    if matrix.rows.count == 2:
        interleave_rows(tile, data, matrix, 2)
    elif matrix.rows.count == 3:
        interleave_rows(tile, data, matrix, 3)
    else:
        interleave_rows(tile, data, matrix, 4)


cdef inline inline_void copy_column(
    scalar* tile, char* data, const StridedMatrix* matrix, bint is_write
) noexcept nogil:
    """Copy a matrix that has one column."""
    cdef StridedAxis rows = matrix.rows
    cdef Py_ssize_t i
    if not is_native(matrix.format):
        for i in range(rows.count):
            if is_write:
                write_scalars(
                    tile + i * rows.element_stride, data + i * rows.byte_stride, 0, 1, matrix.format
                )
            else:
                read_scalars(
                    tile + i * rows.element_stride, data + i * rows.byte_stride, 0, 1, matrix.format
                )
    elif is_write:
        for i in range(rows.count):
            memcpy(data + i * rows.byte_stride, tile + i * rows.element_stride, sizeof(scalar))
    else:
        for i in range(rows.count):
            memcpy(tile + i * rows.element_stride, data + i * rows.byte_stride, sizeof(scalar))


cdef inline flatten_void read_column(
    scalar* tile, char* data, const StridedMatrix* matrix
) noexcept nogil:
    copy_column(tile, data, matrix, False)


cdef inline flatten_void write_column(
    scalar* tile, char* data, const StridedMatrix* matrix
) noexcept nogil:
    copy_column(tile, data, matrix, True)


cdef inline flatten_void read_repeated(
    scalar* tile, char* data, const StridedMatrix* matrix
) noexcept nogil:
    """Fill each row with one value: padding, a bias or a broadcast operand."""
    cdef StridedAxis rows = matrix.rows
    cdef int tail_count = matrix.columns.count % LANES
    cdef Py_ssize_t tail_start = matrix.columns.count - tail_count, row, i
    cdef scalar value = 0
    for row in range(rows.count):
        if row == 0 or rows.byte_stride:
            read_scalars(&value, data + row * rows.byte_stride, 0, 1, matrix.format)
        for i from 0 <= i < tail_start by LANES:
            store(tile + i, splat(value))
        if tail_count:
            store_masked(tile + tail_start, splat(value), make_mask(tail_count))
        tile += rows.element_stride

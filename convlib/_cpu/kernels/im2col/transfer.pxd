# Copies or adds a strided region of any rank, for gather.pxd and fold.pxd. A transfer is between a
# task's `tile`, which is aligned and whose last axis is innermost, and `data`, an array with
# arbitrary strides.

from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from ..base.accumulation cimport add_compensated
from ..base.tensors cimport *
from ..base.window_params cimport MAX_WINDOW_AXES
from ..io.convert cimport (
    CONTIGUOUS, CONTIGUOUS_BFLOAT16, CONTIGUOUS_FLOAT16, ELEMENTWISE, AccessKind, get_native_format,
    is_native, read_scalar, read_scalars, read_vector, select_access_kind,
)
from ..io.matrix_copy cimport StridedMatrix, copy_rows, read_rows
from ..io.strided_copy cimport copy_region
from ..simd.vectors cimport *

cdef enum:
    WINDOW_TILE_BYTES = 65536

cdef enum TransferKind:
    COPY  # data to tile, as bytes
    FILL  # like COPY, where data is a single element
    READ  # data to tile, converted to scalars
    WRITE  # tile to data, converted from scalars
    ADD  # data to tile
    ADD_COMPENSATED  # like ADD, with the rounding errors stored at tile + WINDOW_TILE_BYTES

cdef struct TransferAxis:
    Py_ssize_t count
    Py_ssize_t tile_byte_stride
    Py_ssize_t data_byte_stride

cdef struct Transfer:
    TransferKind kind
    ElementFormat format  # of the data, unless it is copied as bytes
    Py_ssize_t item_bytes  # in the tile


cdef inline inline_void copy_elements(
    char* tile, const char* data, TransferAxis rows, TransferAxis columns, Py_ssize_t element_bytes
) noexcept nogil:
    cdef Py_ssize_t _row, i
    for _row in range(rows.count):
        if columns.tile_byte_stride == element_bytes and columns.data_byte_stride == 0:
            for i in range(columns.count):
                memcpy(tile + i * element_bytes, data, element_bytes)
        elif (
            columns.tile_byte_stride == element_bytes
            and columns.data_byte_stride == 2 * element_bytes
        ):
            for i in range(columns.count):
                memcpy(tile + i * element_bytes, data + 2 * i * element_bytes, element_bytes)
        elif (
            columns.tile_byte_stride == element_bytes and columns.data_byte_stride == -element_bytes
        ):
            for i in range(columns.count):
                memcpy(tile + i * element_bytes, data - i * element_bytes, element_bytes)
        else:
            for i in range(columns.count):
                memcpy(
                    tile + i * columns.tile_byte_stride, data + i * columns.data_byte_stride,
                    element_bytes,
                )
        tile += rows.tile_byte_stride
        data += rows.data_byte_stride


cdef inline flatten_void copy_matrix(
    char* tile, const char* data, TransferAxis rows, TransferAxis columns, Py_ssize_t element_bytes
) noexcept nogil:
    cdef Py_ssize_t row, length = columns.count * element_bytes
    cdef StridedMatrix matrix = StridedMatrix(
        StridedAxis(
            rows.count, rows.tile_byte_stride // <Py_ssize_t>sizeof(scalar), rows.data_byte_stride
        ),
        StridedAxis(length // sizeof(scalar), 1, sizeof(scalar)), get_native_format(),
    )
    if columns.tile_byte_stride == element_bytes and columns.data_byte_stride == element_bytes:
        if (length | rows.tile_byte_stride | <uintptr_t>tile) % sizeof(scalar):
            for row in range(rows.count):
                memcpy(
                    tile + row * rows.tile_byte_stride, data + row * rows.data_byte_stride, length
                )
        else:
            copy_rows(<scalar*>tile, <char*>data, &matrix, CONTIGUOUS, False)
    elif (
        columns.tile_byte_stride == element_bytes == sizeof(scalar)
        and select_access_kind(columns.data_byte_stride, matrix.format, False) != ELEMENTWISE
    ):
        matrix.columns.byte_stride = columns.data_byte_stride
        read_rows(<scalar*>tile, <char*>data, &matrix)
    elif element_bytes == 1:
        copy_elements(tile, data, rows, columns, 1)
    elif element_bytes == 2:
        copy_elements(tile, data, rows, columns, 2)
    elif element_bytes == 4:
        copy_elements(tile, data, rows, columns, 4)
    elif element_bytes == 8:
        copy_elements(tile, data, rows, columns, 8)
    else:
        copy_elements(tile, data, rows, columns, element_bytes)


cdef inline inline_void add_vectors(
    char* tile, const char* data, TransferAxis rows, TransferAxis columns, ElementFormat format,
    AccessKind access_kind,
) noexcept nogil:
    cdef Py_ssize_t _row, i
    cdef vec terms
    cdef int count
    for _row in range(rows.count):
        for i from 0 <= i < columns.count by LANES:
            count = min(columns.count - i, LANES)
            terms = read_vector(
                data + i * columns.data_byte_stride, columns.data_byte_stride, count, format,
                access_kind,
            )
            store_lanes(<scalar*>tile + i, add(load_lanes(<scalar*>tile + i, count), terms), count)
        tile += rows.tile_byte_stride
        data += rows.data_byte_stride


cdef inline inline_void add_scalars(
    char* tile, const char* data, TransferAxis rows, TransferAxis columns, ElementFormat format,
    bint is_compensated,
) noexcept nogil:
    cdef scalar terms[64]
    cdef Py_ssize_t _row, start, i
    cdef scalar* accumulator
    cdef int count
    for _row in range(rows.count):
        for start in range(0, columns.count, 64):
            count = min(columns.count - start, 64)
            read_scalars(
                terms, data + start * columns.data_byte_stride, columns.data_byte_stride, count,
                format,
            )
            for i in range(count):
                accumulator = <scalar*>(tile + (start + i) * columns.tile_byte_stride)
                if is_compensated:
                    add_compensated(
                        accumulator, accumulator + WINDOW_TILE_BYTES // sizeof(scalar), terms[i]
                    )
                else:
                    accumulator[0] += terms[i]
        tile += rows.tile_byte_stride
        data += rows.data_byte_stride


cdef inline flatten_void add_matrix(
    char* tile, const char* data, TransferAxis rows, TransferAxis columns, const Transfer* transfer
) noexcept nogil:
    cdef AccessKind access_kind = select_access_kind(
        columns.data_byte_stride, transfer.format, False
    )
    cdef bint is_contiguous = columns.tile_byte_stride == sizeof(scalar)
    cdef Py_ssize_t row, i
    cdef scalar* accumulator
    if transfer.kind == ADD_COMPENSATED and is_contiguous:
        # A constant stride lets the compiler vectorize.
        columns.tile_byte_stride = sizeof(scalar)
        add_scalars(tile, data, rows, columns, transfer.format, True)
    elif transfer.kind == ADD_COMPENSATED:
        add_scalars(tile, data, rows, columns, transfer.format, True)
    elif is_contiguous and access_kind == CONTIGUOUS:
        add_vectors(tile, data, rows, columns, transfer.format, CONTIGUOUS)
    elif is_contiguous and access_kind == CONTIGUOUS_FLOAT16:
        add_vectors(tile, data, rows, columns, transfer.format, CONTIGUOUS_FLOAT16)
    elif is_contiguous and access_kind == CONTIGUOUS_BFLOAT16:
        add_vectors(tile, data, rows, columns, transfer.format, CONTIGUOUS_BFLOAT16)
    elif is_native(transfer.format):
        for row in range(rows.count):
            for i in range(columns.count):
                accumulator = <scalar*>(
                    tile + row * rows.tile_byte_stride + i * columns.tile_byte_stride
                )
                accumulator[0] += read_scalar(
                    data + row * rows.data_byte_stride + i * columns.data_byte_stride,
                    get_native_format().kind,
                )
    else:
        add_scalars(tile, data, rows, columns, transfer.format, False)


cdef inline void convert_region(
    const Transfer* transfer, char* tile, char* data, const TransferAxis* axes, int rank
) noexcept nogil:
    cdef Region region
    cdef int i
    for i in range(5):
        region.axes[i] = StridedAxis(1, 0, 0)
    for i in range(rank):
        region.axes[i] = StridedAxis(
            axes[i].count, axes[i].tile_byte_stride // transfer.item_bytes, axes[i].data_byte_stride
        )
    copy_region(<scalar*>tile, data, &region, transfer.format, transfer.kind == WRITE)


cdef inline noinline_void transfer_recursively(
    const Transfer* transfer, char* tile, char* data, const TransferAxis* axes, int rank
) noexcept nogil:
    cdef Py_ssize_t i
    if transfer.kind in (READ, WRITE) and rank <= 5:
        convert_region(transfer, tile, data, axes, rank)
    elif rank > 2:
        for i in range(axes.count):
            transfer_recursively(
                transfer, tile + i * axes.tile_byte_stride, data + i * axes.data_byte_stride,
                axes + 1, rank - 1,
            )
    elif transfer.kind in (COPY, FILL):
        copy_matrix(tile, data, axes[0], axes[1], transfer.item_bytes)
    else:
        add_matrix(tile, data, axes[0], axes[1], transfer)


cdef inline int insert_transfer_axis(
    TransferAxis* axes, int axis_count, TransferAxis axis
) noexcept nogil:
    """Insert `axis` into `axes`, sorted by decreasing tile stride, and return the new count."""
    cdef int i = axis_count
    if axis.count == 1:
        return axis_count
    while i and axes[i - 1].tile_byte_stride < axis.tile_byte_stride:
        axes[i] = axes[i - 1]
        i -= 1
    axes[i] = axis
    return axis_count + 1


cdef inline void swap_in_longest_axis(TransferAxis* axes, int last) noexcept nogil:
    """Swap axis `last` with the longest axis before it, to avoid a short inner loop."""
    cdef int i, longest = last
    for i in range(last):
        if axes[i].count > axes[longest].count:
            longest = i
    axes[last], axes[longest] = axes[longest], axes[last]


cdef inline noinline_void transfer_region(
    Transfer transfer, char* tile, char* data, const TransferAxis* region_axes, int rank
) noexcept nogil:
    """Transfer a region, after coalescing the axes that are contiguous with each other."""
    cdef TransferAxis storage[MAX_WINDOW_AXES + 2]
    cdef TransferAxis* axes = storage + 2
    cdef TransferAxis axis
    cdef int axis_index, axis_count = 0
    storage[0] = storage[1] = TransferAxis(1, 0, 0)
    for axis_index in range(rank):
        axis = TransferAxis(
            region_axes[axis_index].count, region_axes[axis_index].tile_byte_stride,
            0 if transfer.kind == FILL else region_axes[axis_index].data_byte_stride,
        )
        if axis.count == 1:
            continue
        if (
            axis_count
            and axes[axis_count - 1].tile_byte_stride == axis.tile_byte_stride * axis.count
        ):
            if axes[axis_count - 1].data_byte_stride == axis.data_byte_stride * axis.count:
                axis_count -= 1
                axis.count *= axes[axis_count].count
        axes[axis_count] = axis
        axis_count += 1
    if axis_count < 2:
        axes, axis_count = axes + axis_count - 2, 2
    axis = axes[axis_count - 1]
    if transfer.kind == COPY and axis.tile_byte_stride == transfer.item_bytes == sizeof(scalar):
        if axis.count >= 4 and axis.data_byte_stride > 4 * transfer.item_bytes:
            # `read_region` transposes in registers, and preserves every bit.
            transfer.kind, transfer.format = READ, get_native_format()
    if axis.count < 4:
        swap_in_longest_axis(axes, axis_count - 1)
    if axes[axis_count - 2].count < 8 and axes[axis_count - 1].count < 16:
        swap_in_longest_axis(axes, axis_count - 2)
    transfer_recursively(&transfer, tile, data, axes, axis_count)

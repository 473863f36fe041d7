# Copies between a buffer of scalars (`tile`) and a region of an array (`data`) with any strides and
# format. The loader, the weight packing and the output writer all call `copy_region`, which selects
# the copy kernel.

from ..base.integers cimport *
from ..base.tensors cimport *
from ..io.convert cimport CONTIGUOUS, ELEMENTWISE, get_native_format, select_access_kind
from ..io.matrix_copy cimport *
from ..simd.vectors cimport *

ctypedef void (*MatrixCopier)(scalar* tile, char* data, const StridedMatrix* matrix) noexcept nogil


cdef inline int coalesce_axes(const Region* region, StridedAxis* axes) noexcept nogil:
    """Sort the axes of `region` by increasing element stride, and merge contiguous ones.

    `axes` receives six entries, of which the first has element stride 1. Returns how many of them
    are in use; the others have a count of 1.
    """
    cdef int sorted_count = 0, rank = 1, i, j
    for i in range(5):
        if region.axes[i].count != 1:
            j = sorted_count = sorted_count + 1
            while j > 1 and axes[j - 1].element_stride > region.axes[i].element_stride:
                axes[j] = axes[j - 1]
                j -= 1
            axes[j] = region.axes[i]
    axes[0] = StridedAxis(1, 1, 0)
    for i in range(1, sorted_count + 1):
        j = rank - 1
        if i == 1 and axes[i].element_stride == 1:
            axes[0] = axes[i]
        elif (
            axes[i].element_stride == axes[j].element_stride * axes[j].count
            and axes[i].byte_stride == axes[j].byte_stride * axes[j].count
        ):
            axes[j].count *= axes[i].count
        else:
            axes[rank] = axes[i]
            rank += 1
    for i in range(rank, 6):
        axes[i] = StridedAxis(1, 0, 0)
    return rank


cdef inline MatrixCopier select_by_direction(
    MatrixCopier reader, MatrixCopier writer, bint is_write
) noexcept nogil:
    """Return `reader` or `writer`.

    A conditional expression on the kernels themselves would give a function pointer their
    attributes, which Clang rejects.
    """
    return writer if is_write else reader


cdef inline MatrixCopier select_copier(
    StridedAxis* axes, int rank, ElementFormat format, bint is_write
) noexcept nogil:
    """Return the kernel that copies the first two `axes`, after moving the best row axis second."""
    cdef StridedAxis columns = axes[0], rows
    cdef int i, fastest_axis = 1
    if columns.count == 1:
        return select_by_direction(read_column, write_column, is_write)
    if columns.byte_stride == 0:
        return read_repeated
    if (
        rank > 1
        and (
            select_access_kind(columns.byte_stride, format, is_write) == ELEMENTWISE
            or columns.count < 4
        )
    ):
        for i in range(2, rank):
            if absolute_value(axes[i].byte_stride) < absolute_value(axes[fastest_axis].byte_stride):
                fastest_axis = i
        rows = axes[fastest_axis]
        if 0 < absolute_value(rows.byte_stride) < absolute_value(columns.byte_stride):
            axes[fastest_axis] = axes[1]
            axes[1] = rows
            if (
                is_write and rows.count <= 4
                and columns.byte_stride == rows.count * rows.byte_stride
            ):
                if select_access_kind(rows.byte_stride, format, True) == CONTIGUOUS:
                    return write_interleaved
            if min(rows.count, LANES) * min(columns.count, LANES) >= 3 * LANES:
                return select_by_direction(read_transposed, write_transposed, is_write)
    return select_by_direction(read_rows, write_rows, is_write)


cdef inline noinline_void copy_region(
    scalar* tile, char* data, const Region* region, ElementFormat format, bint is_write
) noexcept nogil:
    """Copy `region` from `data` to `tile`, or from `tile` to `data` if `is_write`."""
    cdef StridedAxis axes[6]
    cdef int rank = coalesce_axes(region, axes)
    cdef MatrixCopier copier = select_copier(axes, rank, format, is_write)
    cdef StridedMatrix matrix = StridedMatrix(axes[1], axes[0], format)
    cdef Py_ssize_t start = 0, band_width = axes[0].count, a, b, c, d
    cdef scalar* tile_address
    cdef char* address
    # If columns have a large stride, copy LANES of them completely before the next, to limit the
    # number of concurrent memory streams.
    if rank > 2 and absolute_value(axes[0].byte_stride) > absolute_value(axes[2].byte_stride) > 0:
        band_width = LANES
    while start < axes[0].count:
        matrix.columns.count = min(axes[0].count - start, band_width)
        for d in range(axes[5].count):
            for c in range(axes[4].count):
                for b in range(axes[3].count):
                    tile_address = (
                        tile + start + d * axes[5].element_stride + c * axes[4].element_stride
                    )
                    tile_address += b * axes[3].element_stride
                    address = (
                        data + start * axes[0].byte_stride + d * axes[5].byte_stride
                        + c * axes[4].byte_stride
                    )
                    address += b * axes[3].byte_stride
                    for a in range(axes[2].count):
                        copier(
                            tile_address + a * axes[2].element_stride,
                            address + a * axes[2].byte_stride, &matrix,
                        )
        start += band_width


cdef inline void read_region(
    scalar* tile, const char* data, const Region* region, ElementFormat format
) noexcept nogil:
    copy_region(tile, <char*>data, region, format, False)


cdef inline void write_region(
    const scalar* tile, char* data, const Region* region, ElementFormat format
) noexcept nogil:
    copy_region(<scalar*>tile, data, region, format, True)


cdef inline noinline_void fill_region(scalar* tile, Region region, scalar value) noexcept nogil:
    cdef int i
    for i in range(5):
        region.axes[i].byte_stride = 0
    read_region(tile, <char*>&value, &region, get_native_format())

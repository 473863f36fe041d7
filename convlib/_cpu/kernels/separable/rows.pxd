# Loads the rows of a slab from the source, and stores result rows to the destination.

from libc.math cimport NAN

from ..base.boundary cimport OUTSIDE, IndexRun, map_strided_run
from ..base.tensors cimport FLOAT32, ElementFormat
from ..io.convert cimport *
from ..separable.program cimport MAGNITUDE, RATIO, FilterAxis, Program, ProgramLayout
from ..simd.vectors cimport *


cdef inline inline_void read_vectors(
    scalar* buffer, const char* address, Py_ssize_t byte_stride, Py_ssize_t count,
    ElementFormat format, AccessKind access_kind,
) noexcept nogil:
    cdef Py_ssize_t i = 0
    while i + LANES <= count:
        store(
            buffer + i,
            read_vector(address + i * byte_stride, byte_stride, LANES, format, access_kind),
        )
        i += LANES
    if i < count:
        store_lanes(
            buffer + i,
            read_vector(address + i * byte_stride, byte_stride, count - i, format, access_kind),
            count - i,
        )


cdef inline flatten_void read_run(
    scalar* buffer, const char* address, Py_ssize_t byte_stride, Py_ssize_t count,
    ElementFormat format,
) noexcept nogil:
    """Each AccessKind gets a specialized loop with no branch inside."""
    cdef AccessKind access_kind = select_access_kind(byte_stride, format, False)
    if access_kind == CONTIGUOUS:
        read_vectors(buffer, address, byte_stride, count, format, CONTIGUOUS)
    elif access_kind == CONTIGUOUS_UINT8:
        read_vectors(buffer, address, byte_stride, count, format, CONTIGUOUS_UINT8)
    elif access_kind == CONTIGUOUS_INT16:
        read_vectors(buffer, address, byte_stride, count, format, CONTIGUOUS_INT16)
    elif access_kind == CONTIGUOUS_FLOAT16:
        read_vectors(buffer, address, byte_stride, count, format, CONTIGUOUS_FLOAT16)
    elif access_kind == CONTIGUOUS_BFLOAT16:
        read_vectors(buffer, address, byte_stride, count, format, CONTIGUOUS_BFLOAT16)
    elif access_kind == CONTIGUOUS_FLOAT32:
        read_vectors(buffer, address, byte_stride, count, format, CONTIGUOUS_FLOAT32)
    elif access_kind == STRIDE_2:
        read_vectors(buffer, address, byte_stride, count, format, STRIDE_2)
    elif access_kind == STRIDE_3:
        read_vectors(buffer, address, byte_stride, count, format, STRIDE_3)
    else:
        read_scalars(buffer, address, byte_stride, count, format)


cdef inline inline_void write_vectors(
    const scalar* buffer, char* address, Py_ssize_t byte_stride, Py_ssize_t count,
    ElementFormat format, AccessKind access_kind,
) noexcept nogil:
    cdef Py_ssize_t i = 0
    while i + LANES <= count:
        write_vector(
            address + i * byte_stride, byte_stride, LANES, format, access_kind, load(buffer + i)
        )
        i += LANES
    if i < count:
        write_vector(
            address + i * byte_stride, byte_stride, count - i, format, access_kind, load(buffer + i)
        )


cdef inline flatten_void write_run(
    const scalar* buffer, char* address, Py_ssize_t byte_stride, Py_ssize_t count,
    ElementFormat format,
) noexcept nogil:
    cdef AccessKind access_kind = select_access_kind(byte_stride, format, True)
    if access_kind == CONTIGUOUS:
        write_vectors(buffer, address, byte_stride, count, format, CONTIGUOUS)
    elif access_kind == CONTIGUOUS_UINT8:
        write_vectors(buffer, address, byte_stride, count, format, CONTIGUOUS_UINT8)
    elif access_kind == CONTIGUOUS_INT16:
        write_vectors(buffer, address, byte_stride, count, format, CONTIGUOUS_INT16)
    elif access_kind == ELEMENTWISE:
        write_scalars(buffer, address, byte_stride, count, format)
    else:
        write_vectors(buffer, address, byte_stride, count, format, access_kind)


cdef inline const char* get_axis_address(
    const char* data, const FilterAxis* filter_axis, Py_ssize_t coordinate
) noexcept nogil:
    """Return the address at `coordinate` on the axis. NULL, as `data` or as the result, stands for
    padding that holds the fill value."""
    cdef Py_ssize_t index = map_strided_run(
        coordinate, 1, filter_axis.size, filter_axis.mode, 1
    ).index
    if data == NULL or index == OUTSIDE:
        return NULL
    return data + index * filter_axis.source_byte_stride


cdef inline void load_row(
    const Program* program, const char* data, Py_ssize_t coordinate, Py_ssize_t count,
    scalar* buffer,
) noexcept nogil:
    cdef const FilterAxis* filter_axis = &program.layout.axes[3]
    cdef ElementFormat format = program.source_format
    cdef Py_ssize_t i, channels = filter_axis.element_stride
    cdef Py_ssize_t byte_stride = filter_axis.source_byte_stride
    cdef const char* address
    cdef IndexRun run
    cdef scalar fill = <scalar>program.fill
    while count:
        run = map_strided_run(coordinate, 1, filter_axis.size, filter_axis.mode, count)
        if data == NULL or run.index == OUTSIDE:
            for i in range(run.length * channels):
                buffer[i] = fill
        else:
            address = data + run.index * byte_stride * channels
            if channels == 1 or run.direction == 1:
                read_run(
                    buffer, address, byte_stride * run.direction, run.length * channels, format
                )
            else:
                for i in range(run.length):
                    read_run(buffer + i * channels, address, byte_stride, channels, format)
                    address += run.direction * byte_stride * channels
        buffer += run.length * channels
        coordinate += run.length
        count -= run.length


cdef inline noinline_void mask_nans(
    scalar* buffer, scalar* validity, Py_ssize_t length
) noexcept nogil:
    """Replace NaN in `buffer` by zero. Set `validity` to 0 there and to 1 elsewhere."""
    cdef Py_ssize_t i
    cdef scalar value
    for i in range(length):
        value = buffer[i]
        validity[i] = 1 if value == value else 0
        buffer[i] = value if value == value else 0


cdef inline noinline_void combine_row(
    const Program* program, scalar* row, Py_ssize_t length
) noexcept nogil:
    """Combine the terms of a row and apply the divisor. The result overwrites the first term."""
    cdef const ProgramLayout* layout = &program.layout
    cdef scalar* total = row + layout.result_offsets[0]
    cdef const scalar* term
    cdef vec v, divisor = splat(<scalar>program.divisor)
    cdef Py_ssize_t i, t
    if layout.combination == RATIO:
        term = row + layout.result_offsets[1]
        for i from 0 <= i < length by LANES:
            v = load(term + i)
            store(total + i, select_nonzero(v, divide(load(total + i), v), splat(NAN)))
    elif layout.combination == MAGNITUDE:
        for i from 0 <= i < length by LANES:
            v = splat(0)
            for t in range(layout.term_count):
                v = mul_add(
                    load(row + layout.result_offsets[t] + i),
                    load(row + layout.result_offsets[t] + i), v,
                )
            store(total + i, square_root(v))
    else:
        for t in range(1, layout.term_count):
            term = row + layout.result_offsets[t]
            for i from 0 <= i < length by LANES:
                store(total + i, add(load(total + i), load(term + i)))
    if <scalar>program.divisor == 1:
        return
    if SCALAR_BITS == 64 and program.destination_format.kind == FLOAT32:
        # Rounding to float32 hides the reciprocal's error, and a multiplication is faster.
        v = divide(splat(1), divisor)
        for i from 0 <= i < length by LANES:
            store(total + i, mul(load(total + i), v))
    else:
        for i from 0 <= i < length by LANES:
            store(total + i, divide(load(total + i), divisor))

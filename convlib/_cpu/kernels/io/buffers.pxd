# Tiles of a tensor's scalar channels, either copied to a buffer or addressed in place.

from libc.stdint cimport uintptr_t

from ...runtime.engine cimport CACHE_LINE_BYTES, Arena, allocate
from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Tile
from ..io.convert cimport is_native
from ..io.strided_copy cimport copy_region, fill_region
from ..simd.vectors cimport *

# Scalar channels with a constant stride in a tensor: all channels of a real tensor, the real or
# imaginary parts of one complex group, or the phases of one filter.
cdef struct ChannelRun:
    char* data  # NULL for the imaginary part of a real tensor
    Py_ssize_t count, byte_stride

# Storage for one tile of the destination.
cdef struct TileBuffer:
    scalar* data
    Py_ssize_t element_stride[5]
    Py_ssize_t size  # in elements


cdef inline scalar* allocate_scalars(Arena* arena, Py_ssize_t count) noexcept nogil:
    return <scalar*>allocate(arena, count * sizeof(scalar))


cdef inline Py_ssize_t pad_to_odd_cache_lines(Py_ssize_t element_count) noexcept nogil:
    """Round an element stride up to an odd number of cache lines, to avoid cache set conflicts."""
    cdef Py_ssize_t line_elements = CACHE_LINE_BYTES // sizeof(scalar)
    return (
        element_count if element_count < line_elements
        else (ceil_div(element_count, line_elements) | 1) * line_elements
    )


cdef inline Py_ssize_t compute_layout(
    Py_ssize_t* element_stride, const Py_ssize_t* shape, Py_ssize_t channels, bint is_channels_last,
    Py_ssize_t alignment,
) noexcept nogil:
    """Set `element_stride` for a buffer of `shape` by `channels`, and return its element count.

    The contiguous axis is padded to a multiple of `alignment` elements.
    """
    cdef Py_ssize_t size = 1
    cdef int axis
    if is_channels_last:
        element_stride[CHANNEL] = 1
        size = round_up(channels, alignment)
        size = pad_to_odd_cache_lines(size) if size > 4 * LANES else size
    for axis in range(WIDTH, -1, -1):
        element_stride[axis] = size
        size *= (
            round_up(shape[axis], alignment) if axis == WIDTH and not is_channels_last
            else shape[axis]
        )
    if not is_channels_last:
        element_stride[CHANNEL] = pad_to_odd_cache_lines(size)
        size = element_stride[CHANNEL] * channels
    return size


cdef inline TileBuffer allocate_tile_buffer(
    Arena* arena, const LoopNest* loop_nest, Py_ssize_t channels, bint is_channels_last
) noexcept nogil:
    cdef Py_ssize_t shape[4]
    cdef TileBuffer buffer
    cdef int axis
    for axis in range(4):
        shape[axis] = loop_nest.dims[axis].tile_size
    buffer.size = compute_layout(buffer.element_stride, shape, channels, is_channels_last, LANES)
    buffer.data = allocate_scalars(arena, buffer.size)
    return buffer


cdef inline ChannelRun get_channel_run(
    const LoopNest* loop_nest, const Tensor* tensor, Py_ssize_t group_channels, Py_ssize_t start,
    Py_ssize_t stop,
) noexcept nogil:
    """Return the run that begins at scalar channel `start`, counted across all groups.

    The run ends at `stop` or earlier. `group_channels` is the scalar channel count of a group.
    """
    cdef Py_ssize_t byte_stride = tensor.byte_stride[CHANNEL], phase
    if tensor.phases:
        phase = start % tensor.phases
        return ChannelRun(
            tensor.data + start // tensor.phases * byte_stride + phase * tensor.phase_byte_stride,
            min(stop - start, tensor.phases - phase), tensor.phase_byte_stride,
        )
    if loop_nest.scalars_per_element == 1:
        return ChannelRun(tensor.data + start * byte_stride, stop - start, byte_stride)
    cdef Py_ssize_t complex_channels = group_channels // 2
    cdef Py_ssize_t channel = start // group_channels * complex_channels + start % complex_channels
    cdef ChannelRun run = ChannelRun(
        tensor.data + channel * byte_stride,
        min(stop - start, complex_channels - start % complex_channels), byte_stride,
    )
    if start % group_channels >= complex_channels:
        run.data = run.data + tensor.format.size if tensor.format.is_complex else NULL
    return run


cdef inline noinline_void copy_tile(
    const LoopNest* loop_nest, const Tensor* tensor, const Tile* tile, Py_ssize_t start,
    Py_ssize_t stop, scalar* buffer, const Py_ssize_t* element_stride, bint is_write,
) noexcept nogil:
    """Copy scalar channels `start` to `stop` of `tile` into `buffer`, or back if `is_write`.

    `tensor` has the shape of the destination.
    """
    cdef Py_ssize_t offset = 0
    cdef ChannelRun run
    cdef Region region
    cdef int axis
    for axis in range(4):
        region.axes[axis] = StridedAxis(
            tile.count[axis], element_stride[axis], tensor.byte_stride[axis]
        )
        offset += tile.start[axis] * tensor.byte_stride[axis]
    while start < stop:
        run = get_channel_run(loop_nest, tensor, loop_nest.filters, start, stop)
        region.axes[CHANNEL] = StridedAxis(run.count, element_stride[CHANNEL], run.byte_stride)
        if run.data == NULL:
            fill_region(buffer, region, 0)
        else:
            copy_region(buffer, run.data + offset, &region, tensor.format, is_write)
        buffer += run.count * element_stride[CHANNEL]
        start += run.count


cdef inline bint supports_vector_access(
    const LoopNest* loop_nest, const Tensor* tensor, int lane_axis
) noexcept nogil:
    """Return whether `tensor` holds aligned native scalars that are contiguous on `lane_axis`."""
    cdef uintptr_t misalignment = <uintptr_t>tensor.data
    cdef int axis
    for axis in range(5):
        misalignment |= <uintptr_t>tensor.byte_stride[axis]
    return (
        loop_nest.scalars_per_element == 1 and is_native(tensor.format)
        and misalignment % sizeof(scalar) == 0 and tensor.byte_stride[lane_axis] == sizeof(scalar)
        and not tensor.phases
    )


cdef inline bint supports_bfloat_access(const Tensor* tensor) noexcept nogil:
    """Return whether `tensor` holds contiguous bfloat16 channels that micro-kernels can address.

    Their offsets are in scalars, so the other strides must be multiples of the scalar size.
    """
    cdef const Py_ssize_t* byte_stride = &tensor.byte_stride[0]
    return (
        tensor.format.kind == BFLOAT16 and not tensor.format.is_byteswapped
        and byte_stride[CHANNEL] == 2
        and (
            byte_stride[0] | byte_stride[1] | byte_stride[2] | byte_stride[3]
        ) % sizeof(scalar) == 0
    )


cdef inline TileBuffer get_tile_view(
    const Tensor* tensor, const Tile* tile, Py_ssize_t channel
) noexcept nogil:
    """Return `tile` from `channel` on as a view of `tensor`, with `size` 0.

    `tensor` must satisfy `supports_vector_access` or `supports_bfloat_access`.
    """
    cdef char* data = tensor.data + channel * tensor.byte_stride[CHANNEL]
    cdef TileBuffer buffer
    cdef int axis
    for axis in range(5):
        buffer.element_stride[axis] = tensor.byte_stride[axis] // <Py_ssize_t>sizeof(scalar)
    for axis in range(4):
        data += tile.start[axis] * tensor.byte_stride[axis]
    buffer.data, buffer.size = <scalar*>data, 0
    return buffer

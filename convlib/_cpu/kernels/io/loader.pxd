# The loader copies the patch: the source elements that a tile reads, including the halo.
#
# Along each axis the patch consists of `segment_count` runs of `segment_length` source elements,
# `load_stride` apart. Tap t reads segment t % segment_count. One segment is an ordinary halo. One
# segment per residue of the stride makes strided reads contiguous. One segment per tap omits the
# gaps of a large dilation.
#
#     stride 2, 3 taps, 2 segments     source  0 1 2 3 4 5 6 7 8
#                                      patch   0 2 4 6 8 | 1 3 5 7     taps start at 0, 5 and 1
#
# A tap is then an offset into the patch, so micro-kernels are independent of stride, padding and
# dtype.

from ..base.boundary cimport OUTSIDE, IndexRun, map_strided_run
from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Tile, get_tap_coordinate
from ..io.buffers cimport ChannelRun, compute_layout, get_channel_run, supports_vector_access
from ..io.strided_copy cimport fill_region, read_region
from ..simd.vectors cimport *

cdef struct Patch:
    const LoopNest* loop_nest
    const Tensor* source
    operand* data
    Py_ssize_t element_stride[5]
    bint is_in_place  # whether the patch is a view of the source, with its strides
    bint loads_full_tile  # whether kernels read a full tile of each image, even at an edge
    bint skips_padding  # whether kernels never read zero padding
    scalar fill  # padding value of the channels being loaded
    Tile tile  # the tile that was loaded last
    Py_ssize_t channels  # its channel count


cdef inline Py_ssize_t initialize_patch(
    Patch* patch, const ConvParams* params, Py_ssize_t alignment
) noexcept nogil:
    """Set the layout for one block's channels, and return the element count to allocate."""
    cdef const LoopNest* loop_nest = params.loop_nest
    cdef Py_ssize_t shape[4]
    cdef int axis
    patch.loop_nest, patch.source = loop_nest, &params.source
    for axis in range(4):
        shape[axis] = loop_nest.dims[axis].segment_count * loop_nest.dims[axis].segment_length
    return compute_layout(
        patch.element_stride, shape, loop_nest.group_block * loop_nest.channel_block,
        loop_nest.is_channels_last, alignment,
    )


cdef inline void try_patch_in_place(Patch* patch) noexcept nogil:
    """Make the patch a view of the source, if its format allows and no tap reads padding."""
    cdef const LoopNest* loop_nest = patch.loop_nest
    cdef const Dim* dim
    cdef Py_ssize_t low, high, size = sizeof(operand)
    cdef int axis
    if not supports_vector_access(
        loop_nest, patch.source, CHANNEL if loop_nest.is_channels_last else WIDTH
    ):
        return
    for axis in range(4):
        dim = &loop_nest.dims[axis]
        low = get_tap_coordinate(loop_nest, axis, 0)
        high = get_tap_coordinate(loop_nest, axis, dim.taps - 1)
        low, high = min(low, high), max(low, high)
        high += (
            (dim.output_size - 1) // dim.outputs_per_position * dim.patch_stride * dim.load_stride
        )
        if dim.segment_count > 1 or not patch.skips_padding and (low < 0 or high >= dim.input_size):
            return
    patch.is_in_place = True
    for axis in range(5):
        patch.element_stride[axis] = (
            patch.source.byte_stride[axis] // size
            * (loop_nest.dims[axis].load_stride if axis < 4 else 1)
        )


cdef inline Py_ssize_t get_position_stride(const Patch* patch, int axis) noexcept nogil:
    """Return the element stride in the patch between consecutive positions along `axis`."""
    return patch.loop_nest.dims[axis].patch_stride * patch.element_stride[axis]


cdef inline Py_ssize_t get_segment_coordinate(
    const LoopNest* loop_nest, int axis, Py_ssize_t segment
) noexcept nogil:
    """Return the source coordinate at which `segment` starts for position 0."""
    if loop_nest.is_input_gradient and loop_nest.dims[axis].segment_count == 1:
        segment = loop_nest.dims[axis].taps - 1
    return get_tap_coordinate(loop_nest, axis, segment)


cdef inline Py_ssize_t get_tap_offset(const Patch* patch, int axis, Py_ssize_t tap) noexcept nogil:
    """Return the element offset in the patch that `tap` reads at a tile's first position."""
    cdef const LoopNest* loop_nest = patch.loop_nest
    cdef const Dim* dim = &loop_nest.dims[axis]
    cdef Py_ssize_t segment = 0 if dim.segment_count == 1 else tap % dim.segment_count
    cdef Py_ssize_t index = (
        get_tap_coordinate(loop_nest, axis, tap) - get_segment_coordinate(loop_nest, axis, segment)
    )
    if dim.load_stride > 1:
        index //= dim.load_stride
    return (segment * dim.segment_length + index) * patch.element_stride[axis]


cdef inline Py_ssize_t get_loaded_length(
    const Patch* patch, int axis, const Tile* tile
) noexcept nogil:
    """Return how many elements of each segment along `axis` are read for `tile`."""
    cdef const Dim* dim = &patch.loop_nest.dims[axis]
    if tile.count[axis] == dim.tile_size or patch.loads_full_tile and axis != BATCH:
        return dim.segment_length
    return (
        dim.segment_length
        - dim.patch_stride
        * (
            ceil_div(dim.tile_size, dim.outputs_per_position)
            - ceil_div(tile.count[axis], dim.outputs_per_position)
        )
    )


cdef inline Py_ssize_t get_patch_coordinate(
    const LoopNest* loop_nest, const Tile* tile, int axis, Py_ssize_t segment
) noexcept nogil:
    """Return the source coordinate at which `segment` starts for `tile`."""
    cdef const Dim* dim = &loop_nest.dims[axis]
    cdef Py_ssize_t origin = get_segment_coordinate(loop_nest, axis, segment)
    cdef Py_ssize_t start = tile.start[axis]
    return (
        origin
        + (
            start // dim.outputs_per_position if dim.outputs_per_position > 1
            else start * dim.stride
        )
    )


cdef inline IndexRun map_patch_run(
    const LoopNest* loop_nest, const Tile* tile, int axis, Py_ssize_t segment, Py_ssize_t start,
    Py_ssize_t stop,
) noexcept nogil:
    """Return the first run of source indices for elements `start` to `stop` of `segment`."""
    cdef const Dim* dim = &loop_nest.dims[axis]
    cdef Py_ssize_t origin = (
        get_patch_coordinate(loop_nest, tile, axis, segment) + start * dim.load_stride
    )
    return map_strided_run(origin, dim.load_stride, dim.input_size, dim.mode, stop - start)


cdef inline noinline_void load_axis(
    const Patch* patch, int axis, Region* region, operand* origin, const char* data, bint has_zeros
) noexcept nogil:
    """Load the patch along `axis` and all later axes, one affine region at a time.

    `region` already describes the other axes. If `has_zeros`, the padding needs no writing.
    """
    if axis > WIDTH:
        read_region(origin, data, region, patch.source.format)
        return
    cdef const Dim* dims = &patch.loop_nest.dims[0]
    cdef Py_ssize_t element_stride = patch.element_stride[axis]
    cdef Py_ssize_t byte_stride = patch.source.byte_stride[axis]
    cdef Py_ssize_t segment, loaded_count, length = get_loaded_length(patch, axis, &patch.tile)
    cdef operand* destination
    cdef IndexRun run
    cdef int inner_axis
    for segment in range(dims[axis].segment_count):
        loaded_count = 0
        while loaded_count < length:
            run = map_patch_run(patch.loop_nest, &patch.tile, axis, segment, loaded_count, length)
            region.axes[axis] = StridedAxis(run.length, element_stride, run.direction * byte_stride)
            destination = (
                origin + (segment * dims[axis].segment_length + loaded_count) * element_stride
            )
            if run.index != OUTSIDE and data != NULL:
                load_axis(
                    patch, axis + 1, region, destination, data + run.index * byte_stride, has_zeros
                )
            elif not has_zeros:
                for inner_axis in range(axis + 1, 4):
                    region.axes[inner_axis] = StridedAxis(
                        dims[inner_axis].segment_count * dims[inner_axis].segment_length,
                        patch.element_stride[inner_axis], 0,
                    )
                fill_region(destination, region[0], patch.fill)
            loaded_count += run.length


cdef inline const operand* load_patch(
    Patch* patch, const Tile* tile, Py_ssize_t start, Py_ssize_t channels
) noexcept nogil:
    """Return the patch of `tile` for `channels` scalar channels from `start`, across groups."""
    cdef const char* data = patch.source.data + start * patch.source.byte_stride[CHANNEL]
    cdef int axis
    if patch.is_in_place:
        for axis in range(4):
            data += (
                get_patch_coordinate(patch.loop_nest, tile, axis, 0)
                * patch.source.byte_stride[axis]
            )
        return <const operand*>data
    # If the previous tile had the same padding, its zeros are still in the buffer.
    cdef bint has_zeros = channels <= patch.channels
    for axis in range(4):
        has_zeros &= tile.count[axis] == patch.tile.count[axis]
        has_zeros &= axis == BATCH or tile.start[axis] == patch.tile.start[axis]
    has_zeros = patch.loop_nest.scalars_per_element == 1 and (has_zeros or patch.skips_padding)
    patch.tile, patch.channels = tile[0], channels
    cdef Py_ssize_t loaded_count = 0, element_stride = patch.element_stride[CHANNEL]
    cdef Py_ssize_t group_channels = patch.loop_nest.channels
    cdef ChannelRun run
    cdef bint is_imaginary
    cdef Region region
    while loaded_count < channels:
        run = get_channel_run(
            patch.loop_nest, patch.source, group_channels, start + loaded_count, start + channels
        )
        region.axes[CHANNEL] = StridedAxis(run.count, element_stride, run.byte_stride)
        is_imaginary = (
            patch.loop_nest.scalars_per_element == 2
            and 2 * ((start + loaded_count) % group_channels) >= group_channels
        )
        patch.fill = 0 if is_imaginary else <scalar>patch.loop_nest.fill
        load_axis(
            patch, BATCH, &region, patch.data + loaded_count * element_stride, run.data, has_zeros
        )
        loaded_count += run.count
    return patch.data

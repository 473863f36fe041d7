# Prefetch streams for the regions that the loader and the output writer access next: see
# micro/prefetch.pxd.

from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Tile, WeightBlock, get_tap_coordinate
from ..micro.prefetch cimport PrefetchStream, initialize_stream, reset_streams


cdef inline void set_region_stream(
    const LoopNest* loop_nest, ElementFormat format, const char* data, Region region,
    PrefetchStream* stream,
) noexcept nogil:
    cdef int axis = BATCH if loop_nest.is_weight_gradient else CHANNEL
    if format.kind == BFLOAT16_PAIR:
        region.axes[axis] = StridedAxis(2 * region.axes[axis].count, 0, format.pair_byte_stride)
    initialize_stream(stream, data, &region, format.size * loop_nest.scalars_per_element)


cdef inline void set_patch_stream(
    const ConvParams* params, const Tile* tile, Py_ssize_t start, Py_ssize_t channels,
    PrefetchStream* stream,
) noexcept nogil:
    """Set `stream` to the region that `load_patch` will read, unless it reads that sparsely."""
    cdef const LoopNest* loop_nest = params.loop_nest
    cdef const Tensor* source = &params.source
    cdef const char* data = (
        source.data + start // loop_nest.scalars_per_element * source.byte_stride[CHANNEL]
    )
    cdef const Dim* dim
    cdef Py_ssize_t low, high, position_count, spacing
    cdef Region region
    cdef int axis
    region.axes[CHANNEL] = StridedAxis(
        ceil_div(channels, loop_nest.scalars_per_element), 0, source.byte_stride[CHANNEL]
    )
    for axis in range(4):
        dim = &loop_nest.dims[axis]
        spacing = dim.patch_stride * dim.load_stride
        low = get_tap_coordinate(loop_nest, axis, 0)
        high = get_tap_coordinate(loop_nest, axis, dim.taps - 1)
        if low > high:
            low, high = high, low
        position_count = ceil_div(tile.count[axis], dim.outputs_per_position)
        low = max(low + tile.start[axis] // dim.outputs_per_position * spacing, 0)
        high = min(
            high + (tile.start[axis] // dim.outputs_per_position + position_count - 1) * spacing
            + 1,
            dim.input_size,
        )
        spacing = spacing if dim.taps == 1 else 1
        if not 0 < high - low <= 2 * spacing * dim.segment_count * dim.segment_length:
            return
        region.axes[axis] = StridedAxis(
            ceil_div(high - low, spacing), 0, spacing * source.byte_stride[axis]
        )
        data += low * source.byte_stride[axis]
    set_region_stream(loop_nest, source.format, data, region, stream)


cdef inline void set_tile_stream(
    const LoopNest* loop_nest, const Tensor* tensor, const Tile* tile, Py_ssize_t start,
    Py_ssize_t channels, PrefetchStream* stream,
) noexcept nogil:
    """Set `stream` to the region that `copy_tile` will read or write."""
    cdef const char* data = (
        tensor.data + start // loop_nest.scalars_per_element * tensor.byte_stride[CHANNEL]
    )
    cdef Region region
    cdef int axis
    region.axes[CHANNEL] = StridedAxis(
        ceil_div(channels, loop_nest.scalars_per_element), 0, tensor.byte_stride[CHANNEL]
    )
    for axis in range(4):
        region.axes[axis] = StridedAxis(tile.count[axis], 0, tensor.byte_stride[axis])
        data += tile.start[axis] * tensor.byte_stride[axis]
    set_region_stream(loop_nest, tensor.format, data, region, stream)


cdef inline void set_block_streams(
    const ConvParams* params, Tile tile, const WeightBlock* block, PrefetchStream* streams
) noexcept nogil:
    """Set `streams` to the source, destination and residual of one tile and weight block."""
    cdef const Tensor* residual = &params.epilogue.residual
    cdef Py_ssize_t filters = block.groups * block.filters
    reset_streams(streams)
    set_patch_stream(params, &tile, block.channel, block.groups * block.channels, streams)
    set_tile_stream(
        params.loop_nest, &params.destination, &tile, block.filter, filters, streams + 1
    )
    if (
        not params.loop_nest.is_weight_gradient
        and residual.data not in (NULL, params.destination.data)
    ):
        set_tile_stream(params.loop_nest, residual, &tile, block.filter, filters, streams + 2)

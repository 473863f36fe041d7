# Correction of an input gradient for weights that are NaN or infinite.
#
# The micro-kernels multiply the zeros beyond the source's edges by the weights. A non-finite weight
# turns such a product into a NaN that the exact result does not contain, so the border outputs that
# are NaN are recomputed. The dense, stencil and Winograd engines share this correction through the
# output writer.

from libc.stdint cimport uint32_t

from ..base.accumulation cimport add_compensated
from ..base.boundary cimport OUTSIDE, map_boundary_run
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Tile
from ..io.buffers cimport TileBuffer, get_channel_run
from ..io.convert cimport read_scalars
from ..simd.vectors cimport *


cdef inline void flag_nonfinite_weights(
    const LoopNest* loop_nest, const scalar* weights, Py_ssize_t count, bint* has_nonfinite_weights
) noexcept nogil:
    """In an input gradient, set `has_nonfinite_weights` if any of `count` weights is not finite."""
    cdef Py_ssize_t i
    cdef int is_nonfinite = 0
    if loop_nest.is_input_gradient:
        for i in range(count):
            is_nonfinite |= weights[i] - weights[i] != 0
        for i in range(count if loop_nest.has_bfloat_pairs else 0):
            is_nonfinite |= (<const uint32_t*>weights)[i] & 0x7F80 == 0x7F80
        if is_nonfinite:
            has_nonfinite_weights[0] = True


cdef inline Py_ssize_t get_source_index(
    const Dim* dim, Py_ssize_t output, Py_ssize_t tap
) noexcept nogil:
    """Return the source index that `tap` contributes to index `output`, or OUTSIDE."""
    cdef Py_ssize_t coordinate = output + dim.pad_before - tap * dim.dilation
    if coordinate % dim.stride:
        return OUTSIDE
    return map_boundary_run(coordinate // dim.stride, dim.input_size, dim.mode).index


cdef inline scalar multiply_operands(
    const LoopNest* loop_nest, scalar value, scalar weight
) noexcept nogil:
    if not loop_nest.has_bfloat_pairs:
        return value * weight
    cdef vec product = add_bfloat_products(splat(value), splat(weight), splat(0))
    return (<scalar*>&product)[0]


cdef inline scalar compute_direct_output(
    const ConvParams* params, const Py_ssize_t* coordinates, Py_ssize_t filter
) noexcept nogil:
    """Compute one output by compensated summation of its products, stopping at the first NaN."""
    cdef const LoopNest* loop_nest = params.loop_nest
    cdef Py_ssize_t first_channel = filter // loop_nest.filters * loop_nest.channels
    cdef Py_ssize_t tap, outer_tap, index, source, offset, channel
    cdef const char* weights
    cdef const char* data
    cdef scalar total = 0, error = 0, value, weight
    cdef int axis
    for tap in range(loop_nest.taps):
        outer_tap, offset = tap, 0
        weights = (
            params.weight.data + filter % loop_nest.filters * params.weight.byte_stride[CHANNEL]
        )
        for axis in range(WIDTH, -1, -1):
            index = outer_tap % loop_nest.dims[axis].taps
            outer_tap //= loop_nest.dims[axis].taps
            source = get_source_index(&loop_nest.dims[axis], coordinates[axis], index)
            if source == OUTSIDE:
                break
            offset += source * params.source.byte_stride[axis]
            weights += index * params.weight.byte_stride[axis]
        else:
            for channel in range(first_channel, first_channel + loop_nest.channels):
                data = get_channel_run(
                    loop_nest, &params.source, loop_nest.channels, channel, channel + 1
                ).data
                value = 0
                if data != NULL:
                    read_scalars(&value, data + offset, 0, 1, params.source.format)
                data = weights + channel * params.weight.byte_stride[BATCH]
                read_scalars(&weight, data, 0, 1, params.weight.format)
                add_compensated(&total, &error, multiply_operands(loop_nest, value, weight))
                if total != total:
                    return total
    return total


cdef inline noinline_void recompute_border_nans(
    const ConvParams* params, const Tile* tile, Py_ssize_t start, Py_ssize_t stop,
    const TileBuffer* accumulators,
) noexcept nogil:
    """Recompute the NaN outputs of `tile` for which some tap lies outside the source."""
    cdef const Dim* dim
    cdef Py_ssize_t coordinates[4]
    cdef Py_ssize_t index, outer_index, filter
    cdef bint is_inside
    cdef scalar* value
    cdef int axis
    for index in range(tile.count[0] * tile.count[1] * tile.count[2] * tile.count[3]):
        outer_index, value, is_inside = index, accumulators.data, True
        for axis in range(WIDTH, -1, -1):
            dim = &params.loop_nest.dims[axis]
            coordinates[axis] = tile.start[axis] + outer_index % tile.count[axis]
            value += outer_index % tile.count[axis] * accumulators.element_stride[axis]
            outer_index //= tile.count[axis]
            is_inside &= (
                (dim.taps - 1) * dim.dilation <= coordinates[axis] + dim.pad_before
                < dim.input_size * dim.stride
            )
        for filter in range(start, start if is_inside else stop):
            if value[0] != value[0]:
                value[0] = compute_direct_output(params, coordinates, filter)
            value += accumulators.element_stride[CHANNEL]

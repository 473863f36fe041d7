# The output writer applies the epilogue to a tile's accumulators and stores them.
#
# Where possible, micro-kernels apply the epilogue after their last chunk and store directly to the
# destination. `store_output_tile` performs the steps that they could not.

from libc.math cimport INFINITY
from libc.stdint cimport uintptr_t
from libc.string cimport memcmp

from ...runtime.engine cimport Workspace
from ..base.accumulation cimport MAX_REDUCTION_BLOCKS
from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Tile
from ..io.buffers cimport (
    ChannelRun, TileBuffer, allocate_scalars, allocate_tile_buffer, copy_tile, get_channel_run,
    get_tile_view, supports_bfloat_access, supports_vector_access,
)
from ..io.convert cimport read_scalars
from ..io.nonfinite cimport recompute_border_nans
from ..io.strided_copy cimport coalesce_axes
from ..micro.epilogue cimport EpilogueParams, apply_activation, apply_epilogue
from ..simd.vectors cimport *

cdef struct OutputWriter:
    const ConvParams* params
    # The engine sets these fields to the capabilities of its micro-kernels.
    int lane_axis  # the axis along which their vectors run
    bint can_fuse_epilogue  # whether they know which chunk of a reduction is the last
    bint can_add_residual
    bint can_store_bfloat
    const bint* has_nonfinite_weights  # see nonfinite.pxd
    TileBuffer buffer
    scalar* temporary  # holds the residual; as large as `buffer`
    scalar* compensated  # NULL unless reductions are long: see base/accumulation.pxd
    scalar* bias
    # The current tile covers scalar channels `start` to `stop`, counted across all groups.
    Tile tile
    Py_ssize_t start, stop
    TileBuffer accumulators  # a view of the destination if `is_in_place`, otherwise `buffer`
    EpilogueParams epilogue  # passed to the micro-kernels
    bint is_epilogue_fused, is_in_place, stores_bfloat


cdef inline void initialize_writer(
    OutputWriter* writer, const ConvParams* params, Workspace* workspace, Py_ssize_t channels,
    int lane_axis, Py_ssize_t chunk_count,
) noexcept nogil:
    """Allocate buffers for tiles of `channels` channels and at most `chunk_count` chunks."""
    writer.params, writer.lane_axis = params, lane_axis
    writer.can_fuse_epilogue = writer.can_add_residual = True
    writer.buffer = allocate_tile_buffer(
        &workspace.per_thread, params.loop_nest, channels, lane_axis == CHANNEL
    )
    writer.temporary = allocate_scalars(&workspace.per_thread, writer.buffer.size)
    writer.bias = allocate_scalars(
        &workspace.tables, params.loop_nest.groups * params.loop_nest.filters + LANES
    )
    if workspace.must_fill_tables:
        load_bias(writer)
    if chunk_count > MAX_REDUCTION_BLOCKS:
        writer.compensated = allocate_scalars(&workspace.per_thread, 2 * writer.buffer.size)


cdef inline bint is_identity_epilogue(const Epilogue* epilogue) noexcept nogil:
    """Return whether `apply_epilogue` would leave every value unchanged."""
    cdef bint clips = epilogue.activation.low > -INFINITY or epilogue.activation.high < INFINITY
    return epilogue.bias.data == NULL and epilogue.residual.data == NULL and not clips


cdef inline void load_bias(const OutputWriter* writer) noexcept nogil:
    """Convert the bias into `writer.bias`, or fill that with zeros if there is no bias."""
    cdef const LoopNest* loop_nest = writer.params.loop_nest
    cdef const Tensor* bias = &writer.params.epilogue.bias
    cdef Py_ssize_t start = 0, stop = loop_nest.groups * loop_nest.filters
    cdef ChannelRun run
    fill_zeros(writer.bias, stop + LANES)
    while bias.data != NULL and start < stop:
        run = get_channel_run(loop_nest, bias, loop_nest.filters, start, stop)
        if run.data != NULL:
            read_scalars(writer.bias + start, run.data, run.byte_stride, run.count, bias.format)
        start += run.count


cdef inline bint supports_bfloat_stores(const OutputWriter* writer) noexcept nogil:
    """Return whether the micro-kernels can store directly to a bfloat16 destination."""
    cdef const Epilogue* epilogue = &writer.params.epilogue
    return (
        writer.can_store_bfloat and supports_bfloat_access(&writer.params.destination)
        and epilogue.residual.data == NULL and not epilogue.activation.activation_kind
    )


cdef inline noinline_void begin_output_tile(
    OutputWriter* writer, const Tile* tile, Py_ssize_t start, Py_ssize_t stop, bint writes_once
) noexcept nogil:
    """Choose where the accumulators of `tile` are stored, and whether the epilogue is fused.

    A residual that aliases the destination is fused only if the engine `writes_once` to each
    output, because an earlier chunk would overwrite it.
    """
    cdef const ConvParams* params = writer.params
    cdef const Tensor* residual = &params.epilogue.residual
    cdef EpilogueParams* epilogue = &writer.epilogue
    writer.tile, writer.start, writer.stop = tile[0], start, stop
    writer.is_epilogue_fused = (
        writer.can_fuse_epilogue
        and not (params.loop_nest.has_gaps or writer.has_nonfinite_weights[0])
    )
    writer.is_in_place = writer.is_epilogue_fused and writer.compensated == NULL
    writer.stores_bfloat = writer.is_in_place and supports_bfloat_stores(writer)
    writer.is_in_place &= (
        writer.stores_bfloat
        or supports_vector_access(params.loop_nest, &params.destination, writer.lane_axis)
    )
    epilogue.has_residual = residual.data != NULL
    if epilogue.has_residual:
        writer.is_epilogue_fused = writer.is_in_place = (
            writer.is_in_place and writer.can_add_residual
            and supports_vector_access(params.loop_nest, residual, writer.lane_axis)
            and memcmp(
                residual.byte_stride, params.destination.byte_stride, sizeof(residual.byte_stride)
            ) == 0
            and (residual.data != params.destination.data or writes_once)
        )
    epilogue.bias = (
        writer.bias + start
        if writer.is_epilogue_fused and not is_identity_epilogue(&params.epilogue) else NULL
    )
    epilogue.residual_byte_offset = <uintptr_t>residual.data - <uintptr_t>params.destination.data
    epilogue.alpha = <scalar>params.epilogue.alpha
    epilogue.low = <scalar>params.epilogue.activation.low
    epilogue.high = <scalar>params.epilogue.activation.high
    writer.accumulators = (
        get_tile_view(&params.destination, tile, start) if writer.is_in_place else writer.buffer
    )
    if params.loop_nest.has_gaps:
        fill_zeros(writer.accumulators.data, writer.accumulators.size)


cdef inline flatten_void apply_epilogue_to_buffer(const OutputWriter* writer) noexcept nogil:
    """Apply the epilogue to the buffered accumulators. The residual is in `writer.temporary`."""
    cdef EpilogueParams epilogue = writer.epilogue
    cdef const scalar* bias = writer.bias + writer.start
    cdef Py_ssize_t channels = writer.stop - writer.start, row, i
    cdef bint is_channels_last = writer.lane_axis == CHANNEL
    cdef Py_ssize_t element_stride = (
        writer.accumulators.element_stride[WIDTH if is_channels_last else CHANNEL]
    )
    cdef scalar* accumulators = writer.accumulators.data
    cdef vec biases
    epilogue.residual_byte_offset = <uintptr_t>writer.temporary - <uintptr_t>accumulators
    for row in range(writer.accumulators.size // element_stride if is_channels_last else channels):
        for i from 0 <= i < (channels if is_channels_last else element_stride) by LANES:
            biases = load(bias + i) if is_channels_last else splat(bias[row])
            store(
                accumulators + i,
                apply_epilogue(
                    &epilogue, load(accumulators + i), biases, accumulators + i, make_mask(LANES)
                ),
            )
        accumulators += element_stride


cdef inline void apply_activation_to_tile(const OutputWriter* writer) noexcept nogil:
    cdef const ActivationParams* activation = &writer.params.epilogue.activation
    cdef Py_ssize_t counts[5]
    cdef Py_ssize_t index, outer_index
    cdef StridedAxis axes[6]
    cdef scalar* row
    cdef Region region
    cdef int axis
    for axis in range(5):
        counts[axis] = writer.stop - writer.start if axis == CHANNEL else writer.tile.count[axis]
        region.axes[axis] = StridedAxis(
            counts[axis], absolute_value(writer.accumulators.element_stride[axis]), 0
        )
    cdef scalar* origin = writer.accumulators.data
    for axis in range(5):  # The destination's strides may be negative.
        origin += min(writer.accumulators.element_stride[axis], 0) * (counts[axis] - 1)
    coalesce_axes(&region, axes)
    for index in range(axes[2].count * axes[3].count * axes[4].count * axes[5].count):
        row, outer_index = origin, index
        for axis in range(2, 6):
            row += outer_index % axes[axis].count * axes[axis].element_stride
            outer_index //= axes[axis].count
        apply_activation(
            row, axes[1], axes[0].count, activation.activation_kind, <scalar>activation.slope
        )


cdef inline noinline_void store_output_tile(const OutputWriter* writer) noexcept nogil:
    """Complete the current tile: correct NaNs, apply the remaining epilogue, and copy it out."""
    cdef const ConvParams* params = writer.params
    cdef const Tile* tile = &writer.tile
    cdef const Py_ssize_t* element_stride = &writer.accumulators.element_stride[0]
    cdef Py_ssize_t start = writer.start, stop = writer.stop
    if writer.has_nonfinite_weights[0]:
        recompute_border_nans(params, tile, start, stop, &writer.accumulators)
    if writer.epilogue.has_residual and not writer.is_in_place:
        copy_tile(
            params.loop_nest, &params.epilogue.residual, tile, start, stop, writer.temporary,
            element_stride, False,
        )
    if not (writer.is_epilogue_fused or is_identity_epilogue(&params.epilogue)):
        apply_epilogue_to_buffer(writer)
    if params.epilogue.activation.activation_kind:
        apply_activation_to_tile(writer)
    if not writer.is_in_place:
        copy_tile(
            params.loop_nest, &params.destination, tile, start, stop, writer.accumulators.data,
            element_stride, True,
        )

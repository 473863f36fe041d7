# The state that the passes of the stencil engine share. The engine serves groups with few filters,
# and its lanes are pixels or channels. micro/strips.pxd defines strips and columns.
#
# The engine computes one plane at a time: the pixels of one filter or, with channel lanes, all
# channels of a block. Weights and their gradients have the layout [group][filter][channel][tap]
# with pixel lanes, and [channel][tap][group][filter] with channel lanes.

from ...runtime.engine cimport Workspace, allocate
from ..base.accumulation cimport REDUCTION_BLOCK_SIZE
from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Phase, PositionTableState
from ..io.buffers cimport allocate_scalars
from ..io.loader cimport Patch, get_position_stride, initialize_patch
from ..io.weight_copy cimport set_all_tap_axes
from ..micro.prefetch cimport STREAM_COUNT, PrefetchStream
from ..micro.strips cimport (
    CHANNELS, MAX_COLUMN_TAPS, MAX_MEMBER_TAPS, MEMBERS, PIXELS, Column, StencilParams, Strip
)
from ..micro.sweeps cimport run_sweep
from ..simd.vectors cimport *

cdef struct StencilConfig:
    bint has_channel_lanes  # whether the lanes are channels instead of pixels
    bint prefers_copy  # whether to read an aligned, compact copy instead of the source
    int slide_axis  # the axis along which strips run
    Py_ssize_t tap_spacing  # distance in taps between consecutive taps of a column
    Py_ssize_t vector_spacing  # distance in vectors between consecutive vectors of a strip

# `count` columns of `length` taps, followed by `shorter_count` columns of one tap fewer. They have
# at most REDUCTION_BLOCK_SIZE taps in total.
cdef struct ColumnChunk:
    Py_ssize_t start
    int count, shorter_count, length

cdef struct StencilState:
    const ConvParams* params
    const LoopNest* loop_nest
    StencilConfig config
    int lane_axis
    int max_column_taps
    Py_ssize_t slide_positions  # positions between consecutive vectors of a strip
    Py_ssize_t offset_unit  # patch elements per unit of an input offset: one pixel along WIDTH
    Patch patch
    Py_ssize_t patch_pixel_count  # patch size divided by `offset_unit`
    Phase* phases
    Column* columns
    ColumnChunk* chunks
    Strip* strips
    PositionTableState table_state
    bint has_pointers
    StencilParams sweep
    PrefetchStream streams[STREAM_COUNT]


cdef inline Py_ssize_t count_vector_positions(const StencilState* stencil, int axis) noexcept nogil:
    """Return how many positions along `axis` one vector holds."""
    return LANES if axis == stencil.lane_axis else 1


cdef inline Py_ssize_t get_tap_stride(const LoopNest* loop_nest, int axis) noexcept nogil:
    """Return the stride of `axis` in a filter whose taps are in C order."""
    cdef Py_ssize_t element_stride = 1
    cdef int inner_axis
    for inner_axis in range(axis + 1, 4):
        element_stride *= loop_nest.dims[inner_axis].taps
    return element_stride


cdef inline Py_ssize_t get_signed_tap_spacing(const StencilState* stencil) noexcept nogil:
    """Return the tap spacing of a column, which is negative in an input gradient."""
    return (
        -stencil.config.tap_spacing if stencil.loop_nest.is_input_gradient
        else stencil.config.tap_spacing
    )


cdef inline Py_ssize_t get_max_chunk_count(Py_ssize_t reduction_size) noexcept nogil:
    """Return an upper bound on the chunks of a phase: each column length may add a partial one."""
    return reduction_size // (REDUCTION_BLOCK_SIZE - MAX_COLUMN_TAPS) + MAX_COLUMN_TAPS


cdef inline void initialize_stencil_state(
    StencilState* stencil, const ConvParams* params, Workspace* workspace, Py_ssize_t channels,
    Py_ssize_t weight_stride,
) noexcept nogil:
    """Allocate the patch and the tables for `channels` channels.

    Consecutive taps of the weights are `weight_stride` elements apart.
    """
    cdef const LoopNest* loop_nest = params.loop_nest
    cdef StencilParams* sweep = &stencil.sweep
    stencil.params = params
    stencil.loop_nest = loop_nest
    stencil.config = (<StencilConfig*>params.config)[0]
    cdef int axis, slide_axis = stencil.config.slide_axis
    stencil.lane_axis = CHANNEL if stencil.config.has_channel_lanes else WIDTH
    stencil.slide_positions = (
        stencil.config.vector_spacing * count_vector_positions(stencil, slide_axis)
    )
    sweep.kind, sweep.group_size = PIXELS, loop_nest.channels
    if stencil.config.has_channel_lanes:
        sweep.kind = MEMBERS if loop_nest.channels > 1 else CHANNELS
    stencil.max_column_taps = MAX_MEMBER_TAPS if sweep.kind == MEMBERS else <int>MAX_COLUMN_TAPS
    cdef Py_ssize_t size = initialize_patch(
        &stencil.patch, params, count_vector_positions(stencil, CHANNEL)
    )
    cdef Py_ssize_t unit = stencil.patch.element_stride[WIDTH], strip_count = 1
    stencil.offset_unit, stencil.patch_pixel_count = unit, size // unit
    sweep.source_slide_stride = (
        stencil.slide_positions * get_position_stride(&stencil.patch, slide_axis) // unit
    )
    sweep.weight_stride = weight_stride
    sweep.weight_slide_stride = (
        get_signed_tap_spacing(stencil) * get_tap_stride(loop_nest, slide_axis) * weight_stride
    )
    sweep.is_weight_gradient, sweep.streams = loop_nest.is_weight_gradient, stencil.streams
    # A register tile may load, and then discard, a few vectors beyond the patch.
    if stencil.config.has_channel_lanes:
        stencil.patch.data = allocate_scalars(&workspace.per_thread, size + unit)
        sweep.pointers = <const scalar**>allocate(
            &workspace.per_thread,
            (stencil.patch_pixel_count + 4 * sweep.source_slide_stride) * sizeof(scalar*),
        )
    else:
        stencil.patch.data = allocate_scalars(
            &workspace.per_thread, size + 4 * sweep.source_slide_stride + LANES
        )
    for axis in range(4):
        strip_count *= ceil_div(
            loop_nest.dims[axis].tile_size,
            loop_nest.dims[axis].outputs_per_position * count_vector_positions(stencil, axis),
        )
    sweep.strips = stencil.strips = <Strip*>allocate(
        &workspace.per_thread, strip_count * sizeof(Strip)
    )
    size = (
        get_max_chunk_count(channels * loop_nest.taps)
        + min(loop_nest.phase_count * MAX_COLUMN_TAPS, loop_nest.taps)
    )
    stencil.chunks = <ColumnChunk*>allocate(&workspace.tables, size * sizeof(ColumnChunk))
    stencil.columns = <Column*>allocate(
        &workspace.tables, channels * loop_nest.taps * sizeof(Column)
    )
    stencil.phases = <Phase*>allocate(&workspace.tables, loop_nest.phase_count * sizeof(Phase))


cdef inline Region make_weight_region(
    const StencilState* stencil, Py_ssize_t filters, Py_ssize_t channels
) noexcept nogil:
    """Return the layout of the packed weights, or of a partial of their gradient."""
    cdef bint has_channel_lanes = stencil.config.has_channel_lanes
    cdef Py_ssize_t tap_element_stride = stencil.sweep.weight_stride if has_channel_lanes else 1
    cdef Region region
    set_all_tap_axes(stencil.loop_nest, tap_element_stride, &region)
    region.axes[BATCH] = StridedAxis(
        filters, 1 if has_channel_lanes else channels * stencil.loop_nest.taps, 0
    )
    region.axes[CHANNEL] = StridedAxis(channels, stencil.loop_nest.taps * tap_element_stride, 0)
    return region


cdef inline void sweep_chunk(StencilState* stencil, Py_ssize_t index) noexcept nogil:
    cdef const ColumnChunk* chunk = stencil.chunks + index
    stencil.sweep.columns = stencil.columns + chunk.start
    stencil.sweep.column_count, stencil.sweep.shorter_count = chunk.count, chunk.shorter_count
    run_sweep(&stencil.sweep, chunk.length)

# Weight packing for the forward pass and the input gradient. The packed layout is
# [group][panel][k][filter]. Panel and filter indices count across all groups.

from ...runtime.engine cimport ThreadTeam, Workspace, allocate, run_tasks
from ..base.accumulation cimport REDUCTION_BLOCK_SIZE
from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Phase, count_phase_taps, get_phase
from ..dense.state cimport DenseState, fill_tap_offsets, initialize_dense_state, set_panel_axes
from ..io.convert cimport get_native_format
from ..io.nonfinite cimport flag_nonfinite_weights
from ..io.output_writer cimport OutputWriter, initialize_writer
from ..io.strided_copy cimport read_region
from ..io.weight_copy cimport read_filters, set_all_tap_axes
from ..simd.vectors cimport *

cdef enum:
    PACK_TASK_ROWS = 1024  # panel rows per packing task, unless LANES channels have more

cdef struct DenseForward:
    DenseState dense
    OutputWriter writer
    Py_ssize_t panel_count  # per group
    Py_ssize_t task_channels  # channels per packing task
    operand* packed
    bint* has_nonfinite_weights
    Phase* phases
    Py_ssize_t* k_offsets
    Py_ssize_t loaded_patch  # 1 + index of the loaded patch; 0 if there is none
    const operand* patch_data
    bint prefetches_destination


cdef inline void initialize_dense_forward(
    DenseForward* state, const ConvParams* params, Workspace* workspace, Py_ssize_t width,
    Py_ssize_t alignment,
) noexcept nogil:
    cdef const LoopNest* loop_nest = params.loop_nest
    cdef Py_ssize_t reduction_size = loop_nest.channels * loop_nest.taps
    # A packing task takes a multiple of LANES channels, unless the tap count is large.
    cdef Py_ssize_t channels = max(PACK_TASK_ROWS // loop_nest.taps // LANES, 1) * LANES
    state.task_channels = max(
        min(channels, 4 * PACK_TASK_ROWS // loop_nest.taps, loop_nest.channels), 1
    )
    state.panel_count = ceil_div(loop_nest.filters, width)
    # Packing ends before the first patch is loaded, so it uses the patch as its temporary buffer.
    initialize_dense_state(
        &state.dense, params, workspace, width, alignment,
        state.task_channels * loop_nest.taps * width,
    )
    cdef Py_ssize_t chunk_count = ceil_div(
        loop_nest.channels * loop_nest.max_phase_taps, REDUCTION_BLOCK_SIZE
    )
    initialize_writer(&state.writer, params, workspace, width, CHANNEL, chunk_count)
    state.writer.has_nonfinite_weights = state.has_nonfinite_weights = <bint*>allocate(
        &workspace.packed, sizeof(bint)
    )
    state.packed = <operand*>allocate(
        &workspace.packed,
        loop_nest.groups * state.panel_count * reduction_size * width * sizeof(operand),
    )
    state.phases = <Phase*>allocate(&workspace.tables, loop_nest.phase_count * sizeof(Phase))
    state.k_offsets = <Py_ssize_t*>allocate(&workspace.tables, reduction_size * sizeof(Py_ssize_t))


cdef inline operand* get_packed_panel(const DenseForward* state, Py_ssize_t panel) noexcept nogil:
    """Return the packed weights of `panel`."""
    cdef const LoopNest* loop_nest = state.dense.loop_nest
    return state.packed + panel * loop_nest.channels * loop_nest.taps * state.dense.width


cdef inline Py_ssize_t get_panel_start(const DenseForward* state, Py_ssize_t panel) noexcept nogil:
    """Return the index of the first filter of `panel`."""
    cdef Py_ssize_t group = panel // state.panel_count
    return group * state.dense.loop_nest.filters + panel % state.panel_count * state.dense.width


cdef inline int count_panel_filters(const DenseForward* state, Py_ssize_t panel) noexcept nogil:
    cdef Py_ssize_t width = state.dense.width
    return min(width, state.dense.loop_nest.filters - panel % state.panel_count * width)


cdef inline void fill_phase_tables(const DenseForward* state) noexcept nogil:
    """Fill `state.phases` and `state.k_offsets`."""
    cdef const LoopNest* loop_nest = state.dense.loop_nest
    cdef Py_ssize_t index, offset_count = 0
    cdef Phase* phase
    for index in range(loop_nest.phase_count):
        phase = state.phases + index
        phase[0] = get_phase(loop_nest, index)
        fill_tap_offsets(
            &state.dense.patch, phase, loop_nest.channels, state.k_offsets + offset_count, 1
        )
        phase.start = offset_count
        offset_count += count_phase_taps(phase) * loop_nest.channels
        phase.stop = offset_count


cdef inline void clear_nonfinite_flag(
    void* state, Py_ssize_t _task, Py_ssize_t _round
) noexcept nogil:
    (<DenseForward*>state).has_nonfinite_weights[0] = False


cdef inline void pack_panel(void* context, Py_ssize_t task, Py_ssize_t _round) noexcept nogil:
    """Read some channels of one panel in the weight tensor's order, then scatter them by phase."""
    cdef DenseForward* state = <DenseForward*>context
    cdef const DenseState* dense = &state.dense
    cdef const LoopNest* loop_nest = dense.loop_nest
    cdef const Py_ssize_t* byte_stride = &dense.params.weight.byte_stride[0]
    cdef const Phase* phase = state.phases
    cdef Py_ssize_t tasks_per_panel = ceil_div(loop_nest.channels, state.task_channels)
    cdef Py_ssize_t width = dense.width
    cdef Py_ssize_t panel = task // tasks_per_panel
    cdef Py_ssize_t channel = task % tasks_per_panel * state.task_channels
    cdef Py_ssize_t channels = min(state.task_channels, loop_nest.channels - channel), _index
    cdef Py_ssize_t offset
    cdef operand* packed = get_packed_panel(state, panel)
    cdef operand* loaded = dense.patch.data
    cdef Region read_layout, phase_layout
    cdef int axis
    set_all_tap_axes(loop_nest, width, &read_layout)
    read_layout.axes[CHANNEL] = StridedAxis(channels, width * loop_nest.taps, 0)
    read_layout.axes[BATCH] = StridedAxis(count_panel_filters(state, panel), 1, 0)
    # With one phase, weights that are already in reduction order need no intermediate copy.
    if loop_nest.phase_count == 1 and (not loop_nest.is_channels_last or loop_nest.taps == 1):
        loaded = packed + channel * loop_nest.taps * width
    elif not loop_nest.is_input_gradient and read_layout.axes[BATCH].count == width:
        if absolute_value(byte_stride[CHANNEL]) < absolute_value(byte_stride[WIDTH]):
            set_panel_axes(dense, phase, loop_nest.channels, &read_layout)
            loaded = packed + channel * width
    if read_layout.axes[BATCH].count < width:
        fill_zeros(loaded, channels * loop_nest.taps * width)
    read_filters(
        dense.params, read_layout, panel // state.panel_count, panel % state.panel_count * width,
        channel, loaded,
    )
    flag_nonfinite_weights(
        loop_nest, loaded, channels * loop_nest.taps * width, state.has_nonfinite_weights
    )
    if loaded != dense.patch.data:
        return
    phase_layout.axes[BATCH] = StridedAxis(width, 1, sizeof(operand))
    phase_layout.axes[CHANNEL] = StridedAxis(channels, 0, width * loop_nest.taps * sizeof(operand))
    for _index in range(loop_nest.phase_count):
        set_panel_axes(dense, phase, loop_nest.channels, &phase_layout)
        offset = 0
        for axis in range(DEPTH, 4):
            phase_layout.axes[axis].byte_stride = (
                read_layout.axes[axis].element_stride * loop_nest.dims[axis].phase_period
                * sizeof(operand)
            )
            offset += read_layout.axes[axis].element_stride * phase.first_tap[axis]
        read_region(
            packed + phase.start * width + channel * phase_layout.axes[CHANNEL].element_stride,
            <char*>(loaded + offset), &phase_layout, get_native_format(),
        )
        phase += 1


cdef inline int pack_panels(void* context, ThreadTeam* team) except -1:
    cdef const DenseForward* state = <DenseForward*>context
    cdef const LoopNest* loop_nest = state.dense.loop_nest
    cdef Py_ssize_t panels = loop_nest.groups * state.panel_count
    cdef double cycles = (
        panels * loop_nest.channels * loop_nest.taps * state.dense.width * 8.0 / LANES
    )
    run_tasks(team, clear_nonfinite_flag, 1, 0)
    return run_tasks(
        team, pack_panel, panels * ceil_div(loop_nest.channels, state.task_channels), cycles
    )

# The engine that runs a `Program`, in one pass over the source and the destination.

from ...runtime.engine cimport Engine, ThreadTeam, Workspace, allocate, run_tasks
from ..base.integers cimport *
from ..base.tensors cimport Region, StridedAxis
from ..micro.prefetch cimport (
    STREAM_COUNT, PrefetchStream, initialize_stream, reset_streams, set_stream_rates
)
from ..separable.column_sums cimport (
    BLOCK_VECTORS, ColumnSumParams, begin_block, continue_block, sum_columns
)
from ..separable.program cimport *
from ..separable.rows cimport combine_row, get_axis_address, load_row, mask_nans, write_run
from ..simd.vectors cimport *

cdef struct SeparableState:
    const Program* program
    const FilterAxis* axes
    scalar* buffers
    Py_ssize_t* slab_offsets  # of the ring's slabs, listed twice so that an index needs no modulo
    # The remaining fields describe the current task: its batch item and its tile.
    const char* source
    char* destination
    Py_ssize_t start[4]
    Py_ssize_t count[4]
    PrefetchStream streams[STREAM_COUNT]


cdef inline void initialize_separable(
    void* context, const void* params, Workspace* workspace
) noexcept nogil:
    cdef SeparableState* state = <SeparableState*>context
    state.program = <const Program*>params
    state.axes = &state.program.layout.axes[0]
    state.buffers = <scalar*>allocate(
        &workspace.per_thread, state.program.layout.scalar_count * sizeof(scalar)
    )
    state.slab_offsets = <Py_ssize_t*>allocate(
        &workspace.per_thread, 2 * state.program.layout.slot_count * sizeof(Py_ssize_t)
    )


cdef inline void begin_task(SeparableState* state, Py_ssize_t task) noexcept nogil:
    cdef const Program* program = state.program
    cdef const BatchAxis* batch_axis
    cdef Py_ssize_t axis, slot, tile_count, slot_count = program.layout.slot_count
    for axis in range(3, -1, -1):
        tile_count = ceil_div(state.axes[axis].outputs, state.axes[axis].tile)
        state.start[axis] = task % tile_count * state.axes[axis].tile
        state.count[axis] = min(
            state.axes[axis].tile, state.axes[axis].outputs - state.start[axis]
        )
        task //= tile_count
    state.source, state.destination = program.source, program.destination
    for axis in range(program.batch_rank - 1, -1, -1):
        batch_axis = program.batch + axis
        state.source += task % batch_axis.count * batch_axis.source_byte_stride
        state.destination += task % batch_axis.count * batch_axis.destination_byte_stride
        task //= batch_axis.count
    for axis in range(4):
        state.destination += (
            state.start[axis] * state.axes[axis].destination_byte_stride
            * (state.axes[3].element_stride if axis == 3 else 1)
        )
    for slot in range(slot_count):
        state.slab_offsets[slot] = state.slab_offsets[slot_count + slot] = (
            slot * state.axes[0].element_stride
        )


cdef inline void load_slab(const SeparableState* state, Py_ssize_t slab) noexcept nogil:
    cdef const FilterAxis* axes = state.axes
    cdef const ProgramLayout* layout = &state.program.layout
    cdef const char* data = get_axis_address(
        state.source, axes, state.start[0] - axes[0].pad_before + slab
    )
    cdef const char* plane
    cdef const char* row
    cdef scalar* first_row = state.buffers + state.slab_offsets[slab % layout.slot_count]
    cdef scalar* destination
    cdef Py_ssize_t i, j, width = state.count[3] + axes[3].taps - 1
    for i in range(state.count[1] + axes[1].taps - 1):
        plane = get_axis_address(
            data, axes + 1, state.start[1] - axes[1].pad_before + i
        )
        for j in range(state.count[2] + axes[2].taps - 1):
            row = get_axis_address(
                plane, axes + 2, state.start[2] - axes[2].pad_before + j
            )
            destination = first_row + i * axes[1].element_stride + j * axes[2].element_stride
            load_row(
                state.program, row, state.start[3] - axes[3].pad_before, width, destination
            )
            if layout.combination == RATIO:
                mask_nans(
                    destination, destination + layout.slot_count * axes[0].element_stride,
                    width * axes[3].element_stride,
                )


cdef inline void store_slab(const SeparableState* state, Py_ssize_t slab) noexcept nogil:
    cdef const Program* program = state.program
    cdef const FilterAxis* axes = state.axes
    cdef Py_ssize_t i, j, length = state.count[3] * axes[3].element_stride
    cdef char* data = state.destination + slab * axes[0].destination_byte_stride
    cdef scalar* row
    for i in range(state.count[1]):
        for j in range(state.count[2]):
            row = (
                state.buffers + slab % GROUP_SIZE * axes[0].element_stride
                + i * axes[1].element_stride + j * axes[2].element_stride
            )
            combine_row(program, row, length)
            write_run(
                row + program.layout.result_offsets[0],
                data + i * axes[1].destination_byte_stride + j * axes[2].destination_byte_stride,
                axes[3].destination_byte_stride, length, program.destination_format,
            )


cdef inline void start_prefetch_streams(
    SeparableState* state, Py_ssize_t first_slab
) noexcept nogil:
    """Set up prefetching of this slab group's destination and the next group's source."""
    cdef const FilterAxis* filter_axis
    cdef const char* source = state.source
    cdef Py_ssize_t axis, low, high, channels, block_count = state.program.stage_count
    cdef Region read, written
    reset_streams(state.streams)
    read.axes[4] = written.axes[4] = StridedAxis(1, 0, 0)
    for axis in range(4):
        filter_axis = state.axes + axis
        channels = state.axes[3].element_stride if axis == 3 else 1
        low = state.start[axis] - filter_axis.pad_before
        high = low + state.count[axis] + filter_axis.taps - 1
        written.axes[axis] = StridedAxis(
            state.count[axis] * channels, 0, filter_axis.destination_byte_stride
        )
        if axis == 0:
            low += first_slab + state.program.layout.slot_count
            high = min(high, low + GROUP_SIZE)
            written.axes[axis].count = min(state.count[axis] - first_slab, GROUP_SIZE)
        else:
            block_count *= written.axes[axis].count
        low, high = max(low, 0), min(high, filter_axis.size)
        if low >= high:
            return
        read.axes[axis] = StridedAxis((high - low) * channels, 0, filter_axis.source_byte_stride)
        source += low * channels * filter_axis.source_byte_stride
    initialize_stream(state.streams, source, &read, state.program.source_format.size)
    initialize_stream(
        state.streams + 1, state.destination + first_slab * state.axes[0].destination_byte_stride,
        &written, state.program.destination_format.size,
    )
    set_stream_rates(state.streams, block_count // (BLOCK_VECTORS * LANES))


cdef inline void sum_blocks(
    const SeparableState* state, const FilterStage* stage, Py_ssize_t slab, Py_ssize_t row,
    Py_ssize_t length,
) noexcept nogil:
    cdef const Program* program = state.program
    cdef Py_ssize_t taps = state.axes[0].taps
    cdef const Py_ssize_t* row_offsets = state.slab_offsets + slab % program.layout.slot_count
    cdef scalar weight = (
        (<const scalar*>program.weights)[program.columns[stage.first_column].weight_index]
    )
    cdef scalar* ring = state.buffers + stage.source_offset + row
    cdef scalar* prefix = state.buffers + stage.row_stride + row
    cdef scalar* destination = (
        state.buffers + stage.destination_offset + slab % GROUP_SIZE * state.axes[0].element_stride
        + row
    )
    if slab % taps:
        continue_block(
            ring + row_offsets[0], ring + row_offsets[taps - 1], weight, prefix, destination, length
        )
    else:
        begin_block(ring, row_offsets, taps, weight, prefix, destination, length)


cdef inline void run_filter_stage(
    SeparableState* state, const FilterStage* stage, scalar* buffers, Py_ssize_t first_slab,
    Py_ssize_t slab_count,
) noexcept nogil:
    """The stage's source and destination offsets are relative to `buffers`."""
    cdef const Program* program = state.program
    cdef const FilterAxis* axes = state.axes
    cdef Py_ssize_t row_offsets[GROUP_SIZE + MAX_COLUMN_TAPS - 1]
    cdef Py_ssize_t count[4]
    cdef Py_ssize_t skip[4]
    cdef Py_ssize_t axis, slab, i, j, k, row, length
    cdef ColumnSumParams rows = ColumnSumParams(
        state.slab_offsets, axes[0].element_stride, program.columns + stage.first_column,
        stage.column_count, stage.block_column_count, <const scalar*>program.weights,
        &state.streams[0],
    )
    # One `sum_columns` call computes GROUP_SIZE rows of `length` scalars, and covers `skip`
    # positions of each axis.
    for axis in range(1, 4):
        count[axis], skip[axis] = state.count[axis] + stage.halo[axis], 1
    count[0] = slab_count
    skip[0] = 1 if stage.kind == ALONG or stage.kind == BLOCK_SUMS else GROUP_SIZE
    count[3] = skip[3] = length = count[3] * axes[3].element_stride
    if stage.kind == FROM_RING:
        rows.row_offsets += first_slab % program.layout.slot_count
    elif stage.kind == ALONG:
        for i in range(GROUP_SIZE + MAX_COLUMN_TAPS - 1):
            row_offsets[i] = i * stage.row_stride
        rows.row_offsets, rows.destination_stride = row_offsets, stage.row_stride
        skip[stage.axis] = GROUP_SIZE
        if stage.axis == 3:
            length, skip[3] = stage.row_stride, GROUP_SIZE * stage.row_stride
    for slab from 0 <= slab < count[0] by skip[0]:
        for i from 0 <= i < count[1] by skip[1]:
            for j from 0 <= j < count[2] by skip[2]:
                row = i * axes[1].element_stride + j * axes[2].element_stride
                if stage.kind == BLOCK_SUMS:
                    sum_blocks(state, stage, first_slab + slab, row, length)
                    continue
                row += slab * axes[0].element_stride
                for k from row <= k < row + count[3] by skip[3]:
                    sum_columns(
                        &rows, buffers + stage.source_offset + k,
                        buffers + stage.destination_offset + k, length,
                    )


cdef inline void load_group(
    SeparableState* state, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Load slabs `start` to `stop`, at most GROUP_SIZE, and run the load stages on them."""
    cdef const ProgramLayout* layout = &state.program.layout
    cdef Py_ssize_t i
    for i in range(start, stop):
        load_slab(state, i)
    for i in range(layout.load_stage_count):
        run_filter_stage(
            state, state.program.stages + i,
            state.buffers + state.slab_offsets[start % layout.slot_count], 0, stop - start,
        )


cdef inline void filter_tile(void* context, Py_ssize_t task, Py_ssize_t _round) noexcept nogil:
    cdef SeparableState* state = <SeparableState*>context
    cdef Py_ssize_t first_slab, slab_count, i, required_count, loaded_count = 0
    begin_task(state, task)
    for first_slab from 0 <= first_slab < state.count[0] by GROUP_SIZE:
        slab_count = min(state.count[0] - first_slab, GROUP_SIZE)
        required_count = min(
            first_slab + state.program.layout.slot_count, state.count[0] + state.axes[0].taps - 1
        )
        for i from loaded_count <= i < required_count by GROUP_SIZE:
            load_group(state, i, min(i + GROUP_SIZE, required_count))
        loaded_count = required_count
        if state.program.layout.prefetches:
            start_prefetch_streams(state, first_slab)
        for i in range(state.program.layout.load_stage_count, state.program.stage_count):
            run_filter_stage(state, state.program.stages + i, state.buffers, first_slab, slab_count)
        for i in range(slab_count):
            store_slab(state, first_slab + i)


cdef inline int run_separable(void* state, ThreadTeam* team) except -1:
    cdef const ProgramLayout* layout = &(<SeparableState*>state).program.layout
    return run_tasks(team, filter_tile, layout.task_count, layout.cycles)


cdef inline Engine make_separable_engine() noexcept:
    return Engine(sizeof(SeparableState), initialize_separable, NULL, run_separable)

# The stencil engine's forward pass and input gradient.
#
# With pixel lanes, the phases along WIDTH are computed side by side in a staging buffer, and then
# interleaved.

from ...runtime.engine cimport Arena, Engine, ThreadTeam, Workspace, allocate, run_tasks
from ..base.accumulation cimport begin_reduction_block
from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Phase, Tile, WeightBlock, get_tile, get_weight_block, locate_phase_in_tile
from ..io.buffers cimport TileBuffer, allocate_scalars, compute_layout, pad_to_odd_cache_lines
from ..io.convert cimport get_native_format
from ..io.nonfinite cimport flag_nonfinite_weights
from ..io.output_writer cimport (
    OutputWriter, begin_output_tile, initialize_writer, store_output_tile
)
from ..io.prefetch_streams cimport set_block_streams
from ..io.strided_copy cimport write_region
from ..io.weight_copy cimport copy_weights, read_filters
from ..micro.prefetch cimport reset_streams, set_stream_rates
from ..micro.strips cimport BFLOAT_CHANNELS, StencilParams
from ..simd.vectors cimport *
from ..stencil.state cimport (
    StencilConfig, StencilState, count_vector_positions, get_max_chunk_count,
    initialize_stencil_state, make_weight_region, sweep_chunk,
)
from ..stencil.tables cimport fill_column_chunks, fill_strips, load_block, try_bfloat_lanes

cdef struct StencilForward:
    StencilState stencil
    OutputWriter writer
    scalar* packed
    Py_ssize_t packed_size
    bint* has_nonfinite_weights
    TileBuffer staging  # `data` is NULL if no staging is needed
    Py_ssize_t phase_stride  # elements between phases in `staging`
    Py_ssize_t loaded_patch  # 1 + index of the loaded patch; 0 if there is none


cdef inline void pack_filters(void* context, Py_ssize_t _task, Py_ssize_t _round) noexcept nogil:
    cdef const StencilForward* state = <StencilForward*>context
    cdef const ConvParams* params = state.stencil.params
    cdef const LoopNest* loop_nest = params.loop_nest
    cdef Py_ssize_t group, group_size
    cdef Region region = make_weight_region(
        &state.stencil, loop_nest.groups * loop_nest.filters, loop_nest.channels
    )
    if state.stencil.config.has_channel_lanes:
        fill_zeros(state.packed, state.packed_size)
    if not loop_nest.is_input_gradient or loop_nest.filters == 1 and loop_nest.channels == 1:
        copy_weights(&params.weight, region, 0, 0, state.packed, False)
    else:
        region.axes[BATCH].count = loop_nest.filters
        group_size = loop_nest.filters * region.axes[BATCH].element_stride
        for group in range(loop_nest.groups):
            read_filters(params, region, group, 0, 0, state.packed + group * group_size)
    state.has_nonfinite_weights[0] = False
    flag_nonfinite_weights(loop_nest, state.packed, state.packed_size, state.has_nonfinite_weights)


cdef inline void compute_phase(
    StencilForward* state, const Phase* phase, const WeightBlock* block,
    const TileBuffer* accumulators, Py_ssize_t offset,
) noexcept nogil:
    """Compute `phase` of each plane of `block`. Its first output is at `offset` in a plane."""
    cdef StencilState* stencil = &state.stencil
    cdef const LoopNest* loop_nest = stencil.loop_nest
    cdef const scalar* bias = state.writer.epilogue.bias
    cdef StencilParams* sweep = &stencil.sweep
    cdef Py_ssize_t chunk_count = phase.stop - phase.start, chunk, plane
    cdef bint has_channel_lanes = stencil.config.has_channel_lanes
    sweep.source, sweep.channels = stencil.patch.data, block.groups * block.filters
    for plane in range(1 if has_channel_lanes else block.groups * block.filters):
        if plane and plane % block.filters == 0:
            sweep.source += loop_nest.channels * stencil.patch.element_stride[CHANNEL]
        sweep.accumulators = (
            accumulators.data + offset + plane * accumulators.element_stride[CHANNEL]
        )
        sweep.weights = state.packed
        sweep.weights += (
            (block.filter + plane)
            * (1 if has_channel_lanes else loop_nest.channels * loop_nest.taps)
        )
        for chunk in range(chunk_count):
            if state.writer.compensated != NULL:
                begin_reduction_block(
                    accumulators.data, state.writer.compensated, accumulators.size, chunk,
                    chunk_count,
                )
            sweep.accumulates = chunk > 0
            sweep.epilogue.bias = (
                bias + plane if bias != NULL and chunk == chunk_count - 1 else NULL
            )
            sweep_chunk(stencil, phase.start + chunk)


cdef inline void compute_phases(
    StencilForward* state, const WeightBlock* block, const TileBuffer* accumulators
) noexcept nogil:
    cdef StencilState* stencil = &state.stencil
    cdef const LoopNest* loop_nest = stencil.loop_nest
    cdef const Phase* phase
    cdef Py_ssize_t position_counts[4]
    cdef Py_ssize_t element_stride[4]
    cdef Py_ssize_t position_stride[4]
    cdef Py_ssize_t index, offset
    cdef Py_ssize_t sweep_count = (
        block.groups * block.filters // count_vector_positions(stencil, CHANNEL)
    )
    cdef int axis
    for axis in range(4):
        element_stride[axis] = accumulators.element_stride[axis]
        position_stride[axis] = (
            accumulators.element_stride[axis] * loop_nest.dims[axis].outputs_per_position
        )
    if state.staging.data != NULL:
        element_stride[WIDTH], position_stride[WIDTH] = state.phase_stride, 1
    stencil.sweep.epilogue = state.writer.epilogue
    stencil.sweep.stores_bfloat = state.writer.stores_bfloat
    for index in range(loop_nest.phase_count):
        phase = stencil.phases + index
        if locate_phase_in_tile(
            loop_nest, phase, &state.writer.tile, element_stride, &offset, position_counts
        ):
            fill_strips(stencil, position_counts, position_stride)
            set_stream_rates(
                stencil.streams,
                stencil.sweep.strip_count * sweep_count * (phase.stop - phase.start)
                * loop_nest.phase_count,
            )
            compute_phase(state, phase, block, accumulators, offset)


cdef inline void interleave_phases(const StencilForward* state) noexcept nogil:
    """Copy the staging buffer to the writer's accumulators, interleaving the phases along WIDTH."""
    cdef const Py_ssize_t* count = &state.writer.tile.count[0]
    cdef const TileBuffer* staging = &state.staging
    cdef const TileBuffer* accumulators = &state.writer.accumulators
    cdef Py_ssize_t phases = state.stencil.loop_nest.dims[WIDTH].outputs_per_position
    cdef Py_ssize_t size = sizeof(scalar)
    cdef Py_ssize_t planes = state.writer.stop - state.writer.start, n, position
    cdef Region region
    cdef int is_remainder
    region.axes[HEIGHT] = StridedAxis(
        count[HEIGHT], staging.element_stride[HEIGHT], accumulators.element_stride[HEIGHT] * size
    )
    region.axes[DEPTH] = StridedAxis(
        count[DEPTH], staging.element_stride[DEPTH], accumulators.element_stride[DEPTH] * size
    )
    region.axes[CHANNEL] = StridedAxis(
        planes, staging.element_stride[CHANNEL], accumulators.element_stride[CHANNEL] * size
    )
    for is_remainder in range(2):
        position = count[WIDTH] // phases if is_remainder else 0
        region.axes[WIDTH] = StridedAxis(
            1 if is_remainder else count[WIDTH] // phases, 1, phases * size
        )
        # Axis BATCH of the region enumerates the phases.
        region.axes[BATCH] = StridedAxis(
            count[WIDTH] % phases if is_remainder else phases, state.phase_stride, size
        )
        if region.axes[WIDTH].count and region.axes[BATCH].count:
            for n in range(count[BATCH]):
                write_region(
                    staging.data + n * staging.element_stride[BATCH] + position,
                    <char*>(
                        accumulators.data + n * accumulators.element_stride[BATCH]
                        + position * phases
                    ),
                    &region, get_native_format(),
                )


cdef inline Tile locate_task(
    const ConvParams* params, Py_ssize_t task, WeightBlock* block
) noexcept nogil:
    """Return the tile of `task`, and set its `block`.

    Tasks are ordered by image and then by the source's layout, so consecutive tasks read adjacent
    memory.
    """
    cdef const LoopNest* loop_nest = params.loop_nest
    cdef Py_ssize_t filter_blocks = ceil_div(loop_nest.filters, loop_nest.filter_block)
    cdef Py_ssize_t group_blocks = loop_nest.block_count // filter_blocks
    cdef Py_ssize_t patch_index = task // filter_blocks
    cdef Py_ssize_t inner_tile_count = loop_nest.tile_count // loop_nest.dims[BATCH].tile_count
    if (
        absolute_value(params.source.byte_stride[CHANNEL])
        < absolute_value(params.source.byte_stride[WIDTH])
    ):
        inner_tile_count = 1
    block[0] = get_weight_block(
        loop_nest,
        patch_index // inner_tile_count % group_blocks * filter_blocks + task % filter_blocks,
    )
    return get_tile(
        loop_nest,
        patch_index // (inner_tile_count * group_blocks) * inner_tile_count
        + patch_index % inner_tile_count,
    )


cdef inline void compute_stencil_tile(
    void* context, Py_ssize_t task, Py_ssize_t _round
) noexcept nogil:
    cdef StencilForward* state = <StencilForward*>context
    cdef StencilState* stencil = &state.stencil
    cdef const LoopNest* loop_nest = stencil.loop_nest
    cdef Py_ssize_t patch_index = task // ceil_div(loop_nest.filters, loop_nest.filter_block)
    cdef WeightBlock block
    cdef Tile tile
    reset_streams(stencil.streams)
    if loop_nest.prefetches and task + 1 < loop_nest.block_count * loop_nest.tile_count:
        tile = locate_task(stencil.params, task + 1, &block)
        set_block_streams(stencil.params, tile, &block, stencil.streams)
    tile = locate_task(stencil.params, task, &block)
    if state.loaded_patch != patch_index + 1:
        state.loaded_patch = patch_index + 1
        load_block(stencil, &tile, &block)
    cdef bint writes_once = stencil.phases[loop_nest.phase_count - 1].stop == loop_nest.phase_count
    state.writer.can_store_bfloat = writes_once and stencil.sweep.kind == BFLOAT_CHANNELS
    begin_output_tile(
        &state.writer, &tile, block.filter, block.filter + block.groups * block.filters, writes_once
    )
    if state.staging.data == NULL:
        compute_phases(state, &block, &state.writer.accumulators)
    else:
        fill_zeros(state.staging.data, state.staging.size if loop_nest.has_gaps else 0)
        compute_phases(state, &block, &state.staging)
        interleave_phases(state)
    store_output_tile(&state.writer)


cdef inline void allocate_staging(StencilForward* state, Arena* arena) noexcept nogil:
    cdef const LoopNest* loop_nest = state.stencil.loop_nest
    cdef Py_ssize_t phases = loop_nest.dims[WIDTH].outputs_per_position
    cdef Py_ssize_t planes = loop_nest.group_block * loop_nest.filter_block
    cdef Py_ssize_t shape[4]
    cdef int axis
    for axis in range(4):
        shape[axis] = loop_nest.dims[axis].tile_size
    state.phase_stride = round_up(ceil_div(shape[WIDTH], phases), LANES)
    shape[WIDTH] = min(shape[WIDTH], phases) * state.phase_stride
    state.staging.size = compute_layout(state.staging.element_stride, shape, planes, False, LANES)
    state.staging.data = allocate_scalars(arena, state.staging.size)
    state.writer.can_add_residual = False
    if state.writer.compensated != NULL:
        state.writer.compensated = allocate_scalars(arena, 2 * state.staging.size)


cdef inline void initialize_stencil(
    void* context, const void* raw_params, Workspace* workspace
) noexcept nogil:
    cdef StencilForward* state = <StencilForward*>context
    cdef const ConvParams* params = <const ConvParams*>raw_params
    cdef const LoopNest* loop_nest = params.loop_nest
    cdef bint has_channel_lanes = (<const StencilConfig*>params.config).has_channel_lanes
    cdef Py_ssize_t filters = loop_nest.groups * loop_nest.filters
    cdef Py_ssize_t element_stride = (
        pad_to_odd_cache_lines(round_up(filters, LANES)) if has_channel_lanes else 1
    )
    initialize_stencil_state(&state.stencil, params, workspace, loop_nest.channels, element_stride)
    try_bfloat_lanes(&state.stencil)
    initialize_writer(
        &state.writer, params, workspace, loop_nest.group_block * loop_nest.filter_block,
        state.stencil.lane_axis, get_max_chunk_count(loop_nest.channels * loop_nest.max_phase_taps),
    )
    state.writer.has_nonfinite_weights = state.has_nonfinite_weights = <bint*>allocate(
        &workspace.packed, sizeof(bint)
    )
    state.packed_size = (
        (element_stride if has_channel_lanes else filters) * loop_nest.channels * loop_nest.taps
    )
    state.packed = allocate_scalars(&workspace.packed, state.packed_size)
    if not has_channel_lanes and loop_nest.dims[WIDTH].outputs_per_position > 1:
        allocate_staging(state, &workspace.per_thread)
    if workspace.must_fill_tables:
        fill_column_chunks(&state.stencil, loop_nest.channels)


cdef inline int pack_stencil(void* _state, ThreadTeam* team) except -1:
    return run_tasks(team, pack_filters, 1, 0)


cdef inline int run_stencil(void* state, ThreadTeam* team) except -1:
    cdef const LoopNest* loop_nest = (<StencilState*>state).loop_nest
    return run_tasks(
        team, compute_stencil_tile, loop_nest.block_count * loop_nest.tile_count, loop_nest.cycles
    )


cdef inline Engine make_stencil_engine() noexcept:
    return Engine(sizeof(StencilForward), initialize_stencil, pack_stencil, run_stencil)

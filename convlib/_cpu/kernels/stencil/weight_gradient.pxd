# The stencil engine's weight gradient. The plan limits a tile to REDUCTION_BLOCK_SIZE vectors per
# plane.

from ...runtime.engine cimport Engine, ThreadTeam, Workspace
from ..base.accumulation cimport add_elements, add_lane_sums
from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Tile, WeightBlock, get_tile, get_weight_block
from ..io.buffers cimport (
    TileBuffer, allocate_scalars, allocate_tile_buffer, copy_tile, get_tile_view
)
from ..io.partials cimport (
    Partials, ReductionRound, begin_round, get_merged_partial, initialize_partials, merge_slice,
    run_rounds, write_blocks, write_gradient,
)
from ..io.prefetch_streams cimport set_block_streams
from ..micro.prefetch cimport reset_streams, set_stream_rates
from ..micro.strips cimport MAX_COLUMN_TAPS, StencilParams
from ..simd.vectors cimport *
from ..stencil.state cimport (
    StencilConfig, StencilState, initialize_stencil_state, make_weight_region, sweep_chunk
)
from ..stencil.tables cimport (
    fill_column_chunks, fill_strips, is_read_in_place, load_block, try_bfloat_lanes
)

cdef struct StencilWgrad:
    StencilState stencil
    Partials partials
    TileBuffer grad_output
    scalar* vectors  # the accumulators of one tile


cdef inline void compute_stencil_round(
    void* context, Py_ssize_t task, Py_ssize_t round_index
) noexcept nogil:
    cdef StencilWgrad* state = <StencilWgrad*>context
    cdef StencilState* stencil = &state.stencil
    cdef const ConvParams* params = stencil.params
    cdef const LoopNest* loop_nest = params.loop_nest
    cdef StencilParams* sweep = &stencil.sweep
    cdef ReductionRound round
    if not begin_round(&state.partials, task, round_index, &round):
        return
    cdef const WeightBlock* block = &round.block
    cdef Py_ssize_t start = block.filter, planes = block.groups * block.filters, plane, channel
    cdef Py_ssize_t chunk, chunk_count = stencil.phases.stop
    cdef Py_ssize_t filter_size = block.channels * loop_nest.taps
    cdef Tile tile = get_tile(loop_nest, round.start)
    cdef TileBuffer grad_output = state.grad_output
    reset_streams(stencil.streams)
    if loop_nest.prefetches and round.stop < loop_nest.tile_count:
        set_block_streams(params, get_tile(loop_nest, round.stop), block, stencil.streams)
    load_block(stencil, &tile, block)
    if is_read_in_place(stencil, &params.destination):
        grad_output = get_tile_view(&params.destination, &tile, start)
    else:
        copy_tile(
            loop_nest, &params.destination, &tile, start, start + planes, grad_output.data,
            grad_output.element_stride, False,
        )
    fill_strips(stencil, tile.count, grad_output.element_stride)
    if stencil.config.has_channel_lanes:
        set_stream_rates(stencil.streams, planes // LANES * sweep.strip_count * chunk_count)
        sweep.accumulators, sweep.channels = grad_output.data, planes
        sweep.weights = round.partial if round.is_first else state.vectors
        fill_zeros(sweep.weights, filter_size * sweep.weight_stride)
        for chunk in range(chunk_count):
            sweep_chunk(stencil, chunk)
        if not round.is_first:
            add_elements(round.partial, state.vectors, filter_size * sweep.weight_stride)
        return
    set_stream_rates(
        stencil.streams, planes * block.channels * ceil_div(loop_nest.taps, MAX_COLUMN_TAPS)
    )
    for plane in range(planes):
        sweep.accumulators = grad_output.data + plane * grad_output.element_stride[CHANNEL]
        start = plane // block.filters * block.channels
        for channel in range(block.channels):
            sweep.source = (
                stencil.patch.data + (start + channel) * stencil.patch.element_stride[CHANNEL]
            )
            sweep.weights = state.vectors + channel * loop_nest.taps * LANES
            for chunk in range(chunk_count):
                sweep_chunk(stencil, chunk)
        add_lane_sums(
            round.partial + plane * filter_size, state.vectors, filter_size, round.is_first
        )


cdef inline void merge_filters(void* state, Py_ssize_t task, Py_ssize_t _round) noexcept nogil:
    merge_slice(&(<StencilWgrad*>state).partials, task)


cdef inline void write_filters(void* context, Py_ssize_t index, Py_ssize_t _round) noexcept nogil:
    cdef const StencilWgrad* state = <StencilWgrad*>context
    cdef WeightBlock block = get_weight_block(state.stencil.loop_nest, index)
    write_gradient(
        &state.partials, get_merged_partial(&state.partials, index), state.partials.size,
        make_weight_region(&state.stencil, block.groups * block.filters, block.channels),
        block.filter, block.channel,
    )


cdef inline void initialize_stencil_wgrad(
    void* context, const void* raw_params, Workspace* workspace
) noexcept nogil:
    cdef StencilWgrad* state = <StencilWgrad*>context
    cdef const ConvParams* params = <const ConvParams*>raw_params
    cdef bint has_channel_lanes = (<const StencilConfig*>params.config).has_channel_lanes
    cdef Py_ssize_t planes = params.loop_nest.group_block * params.loop_nest.filter_block
    cdef Py_ssize_t filter_size = params.loop_nest.channel_block * params.loop_nest.taps
    cdef Py_ssize_t element_stride = round_up(planes, LANES) if has_channel_lanes else LANES
    cdef Py_ssize_t table_channels = params.loop_nest.channels if has_channel_lanes else 1
    initialize_stencil_state(&state.stencil, params, workspace, table_channels, element_stride)
    try_bfloat_lanes(&state.stencil)
    state.grad_output = allocate_tile_buffer(
        &workspace.per_thread, params.loop_nest, planes, has_channel_lanes
    )
    state.vectors = allocate_scalars(
        &workspace.per_thread,
        element_stride * (filter_size if has_channel_lanes else round_up(filter_size, LANES)),
    )
    initialize_partials(
        &state.partials, params, workspace,
        (element_stride if has_channel_lanes else planes) * filter_size,
    )
    if workspace.must_fill_tables:
        fill_column_chunks(&state.stencil, table_channels)


cdef inline int run_stencil_wgrad(void* state, ThreadTeam* team) except -1:
    run_rounds(&(<StencilWgrad*>state).partials, team, compute_stencil_round)
    return write_blocks(&(<StencilWgrad*>state).partials, team, merge_filters, write_filters)


cdef inline Engine make_stencil_wgrad_engine() noexcept:
    return Engine(sizeof(StencilWgrad), initialize_stencil_wgrad, NULL, run_stencil_wgrad)

# The dense engine's weight gradient: a GEMM whose rows are taps and channels, whose panels are
# tiles of grad_output, and whose reduction runs over a tile's positions.
#
# A partial has the layout [group][panel][tap and channel][filter]. The plan limits a tile to
# REDUCTION_BLOCK_SIZE positions.

from ...runtime.engine cimport Engine, ThreadTeam, Workspace, allocate
from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport (
    Phase, Tile, WeightBlock, get_phase, get_tile, get_weight_block, update_table_key
)
from ..dense.state cimport (
    DenseConfig, DenseState, fill_position_offsets, fill_tap_offsets, initialize_dense_state,
    queue_streams, set_panel_axes,
)
from ..io.buffers cimport (
    TileBuffer, allocate_tile_buffer, compute_layout, copy_tile, get_tile_view,
    supports_vector_access,
)
from ..io.loader cimport load_patch, try_patch_in_place
from ..io.partials cimport (
    Partials, ReductionRound, begin_round, get_merged_partial, initialize_partials, merge_slice,
    run_rounds, write_blocks, write_gradient,
)
from ..io.prefetch_streams cimport set_block_streams
from ..micro.gemm cimport GemmParams, RowOffsets, make_gemm_params, run_gemm
from ..micro.prefetch cimport STREAM_COUNT, PrefetchStream
from ..simd.vectors cimport *

cdef enum:
    MAX_IN_PLACE_ROWS = 12  # GEMM rows up to which a copy of grad_output is not amortized

cdef struct DenseWgrad:
    DenseState dense
    Partials partials
    Py_ssize_t block_row_count  # taps times channels of a full block
    RowOffsets* rows  # two tables: for a full block of channels, and for a partial block
    Py_ssize_t* k_offsets  # the patch offset of each position of the tile
    TileBuffer grad_output


cdef inline void initialize_dense_wgrad_state(
    DenseWgrad* state, const ConvParams* params, Workspace* workspace, Py_ssize_t width,
    Py_ssize_t alignment,
) noexcept nogil:
    cdef const LoopNest* loop_nest = params.loop_nest
    cdef Py_ssize_t filters = loop_nest.group_block * round_up(loop_nest.filter_block, width)
    initialize_dense_state(&state.dense, params, workspace, width, alignment, 0)
    state.block_row_count = loop_nest.channel_block * loop_nest.taps
    state.rows = <RowOffsets*>allocate(
        &workspace.tables, 2 * state.block_row_count * sizeof(RowOffsets)
    )
    state.k_offsets = <Py_ssize_t*>allocate(
        &workspace.per_thread, loop_nest.tile_position_count * sizeof(Py_ssize_t)
    )
    state.grad_output = allocate_tile_buffer(&workspace.per_thread, loop_nest, width, True)
    initialize_partials(&state.partials, params, workspace, filters * state.block_row_count)


cdef inline Py_ssize_t get_panel_offset(
    const DenseWgrad* state, Py_ssize_t group, Py_ssize_t filter
) noexcept nogil:
    """Return the offset in a partial of the panel that starts at `filter` of `group`.

    Both indices are relative to the weight block.
    """
    cdef Py_ssize_t filters = round_up(state.dense.loop_nest.filter_block, state.dense.width)
    return (group * filters + filter) * state.block_row_count


cdef inline RowOffsets* get_block_rows(const DenseWgrad* state, Py_ssize_t channels) noexcept nogil:
    return state.rows + (channels < state.dense.loop_nest.channel_block) * state.block_row_count


cdef inline void fill_row_offsets(const DenseWgrad* state) noexcept nogil:
    cdef const LoopNest* loop_nest = state.dense.loop_nest
    cdef Phase phase = get_phase(loop_nest, 0)
    cdef Py_ssize_t row, channels
    cdef RowOffsets* rows
    cdef int is_last
    for is_last in range(2):
        channels = (
            loop_nest.channels % loop_nest.channel_block if is_last else loop_nest.channel_block
        )
        rows = get_block_rows(state, channels)
        fill_tap_offsets(&state.dense.patch, &phase, channels, &rows.input_offset, 2)
        for row in range(channels * loop_nest.taps):
            rows[row].output_offset = row * state.dense.width


cdef inline const operand* load_wgrad_patch(
    DenseState* dense, Py_ssize_t index, const Tile* tile, const WeightBlock* block
) noexcept nogil:
    """Load the patch of tile `index`, and queue the operands of the next tile for prefetch."""
    cdef PrefetchStream streams[STREAM_COUNT]
    if dense.queue.lines != NULL and index + 1 < dense.loop_nest.tile_count:
        set_block_streams(dense.params, get_tile(dense.loop_nest, index + 1), block, streams)
        queue_streams(dense, streams, tile, block.groups * ceil_div(block.filters, dense.width))
    return load_patch(&dense.patch, tile, block.channel, block.groups * block.channels)


cdef inline bint is_tile_a_panel(const ConvParams* params, const Tile* tile) noexcept nogil:
    """Return whether `tile` of grad_output has evenly spaced pixels that can be read in place."""
    cdef Py_ssize_t byte_stride = params.destination.byte_stride[WIDTH]
    cdef int axis
    for axis in range(WIDTH, -1, -1):
        if tile.count[axis] > 1 and params.destination.byte_stride[axis] != byte_stride:
            return False
        byte_stride *= tile.count[axis]
    return supports_vector_access(params.loop_nest, &params.destination, CHANNEL)


cdef inline void compute_dense_round(
    void* context, Py_ssize_t task, Py_ssize_t round_index
) noexcept nogil:
    cdef DenseWgrad* state = <DenseWgrad*>context
    cdef DenseState* dense = &state.dense
    cdef const LoopNest* loop_nest = dense.loop_nest
    cdef Py_ssize_t i, group, filter, start
    cdef TileBuffer panel, grad_output = state.grad_output
    cdef ReductionRound round
    if not begin_round(&state.partials, task, round_index, &round):
        return
    cdef const WeightBlock* block = &round.block
    cdef Tile tile = get_tile(loop_nest, round.start)
    compute_layout(grad_output.element_stride, tile.count, dense.width, True, LANES)
    if update_table_key(&dense.table_state, tile.count):
        dense.table_state.count = fill_position_offsets(
            &dense.patch, tile.count, grad_output.element_stride, dense.position_offsets
        )
        for i in range(dense.table_state.count):
            state.k_offsets[i] = dense.position_offsets[i].input_offset
    cdef GemmParams product = make_gemm_params(&dense.queue, dense.width, not round.is_first)
    product.source = load_wgrad_patch(dense, round.start, &tile, block)
    product.row_offsets = get_block_rows(state, block.channels)
    product.rows = block.channels * loop_nest.taps
    product.k_offsets, product.reduction_size = state.k_offsets, dense.table_state.count
    product.is_bfloat = loop_nest.has_bfloat_pairs
    cdef bint is_in_place = (
        product.rows <= MAX_IN_PLACE_ROWS and is_tile_a_panel(dense.params, &tile)
    )
    for group in range(block.groups):
        for filter from 0 <= filter < block.filters by dense.width:
            product.width = min(dense.width, block.filters - filter)
            start = block.filter + group * loop_nest.filters + filter
            panel = grad_output
            if is_in_place and product.width % LANES == 0:
                panel = get_tile_view(&dense.params.destination, &tile, start)
            else:
                copy_tile(
                    loop_nest, &dense.params.destination, &tile, start, start + product.width,
                    grad_output.data, grad_output.element_stride, False,
                )
            product.panel, product.panel_stride = panel.data, panel.element_stride[WIDTH]
            product.accumulators = round.partial + get_panel_offset(state, group, filter)
            run_gemm(&product)
        product.source += loop_nest.channels * dense.patch.element_stride[CHANNEL]


cdef inline void merge_panels(void* state, Py_ssize_t task, Py_ssize_t _round) noexcept nogil:
    merge_slice(&(<DenseWgrad*>state).partials, task)


cdef inline void write_panels(void* context, Py_ssize_t index, Py_ssize_t _round) noexcept nogil:
    cdef const DenseWgrad* state = <DenseWgrad*>context
    cdef const LoopNest* loop_nest = state.dense.loop_nest
    cdef scalar* accumulators = get_merged_partial(&state.partials, index)
    cdef Py_ssize_t group, filter, width = state.dense.width
    cdef WeightBlock block = get_weight_block(loop_nest, index)
    cdef Phase phase = get_phase(loop_nest, 0)
    cdef Region region
    region.axes[CHANNEL].count = block.channels
    set_panel_axes(&state.dense, &phase, block.channels, &region)
    for group in range(block.groups):
        for filter from 0 <= filter < block.filters by width:
            region.axes[BATCH] = StridedAxis(min(width, block.filters - filter), 1, 0)
            write_gradient(
                &state.partials, accumulators + get_panel_offset(state, group, filter),
                state.block_row_count * width, region,
                block.filter + group * loop_nest.filters + filter, block.channel,
            )


cdef inline void initialize_dense_wgrad(
    void* context, const void* raw_params, Workspace* workspace
) noexcept nogil:
    cdef DenseWgrad* state = <DenseWgrad*>context
    cdef const ConvParams* params = <const ConvParams*>raw_params
    initialize_dense_wgrad_state(
        state, params, workspace, (<const DenseConfig*>params.config).width, 1
    )
    try_patch_in_place(&state.dense.patch)
    if workspace.must_fill_tables:
        fill_row_offsets(state)


cdef inline int run_dense_wgrad(void* state, ThreadTeam* team) except -1:
    run_rounds(&(<DenseWgrad*>state).partials, team, compute_dense_round)
    return write_blocks(&(<DenseWgrad*>state).partials, team, merge_panels, write_panels)


cdef inline Engine make_dense_wgrad_engine() noexcept:
    return Engine(sizeof(DenseWgrad), initialize_dense_wgrad, NULL, run_dense_wgrad)

# The dense engine's forward pass and input gradient.

from ...runtime.engine cimport (
    CACHE_LINE_BYTES, Engine, TaskFunction, ThreadTeam, Workspace, run_tasks
)
from ..base.accumulation cimport REDUCTION_BLOCK_SIZE, begin_reduction_block
from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport (
    Phase, Tile, count_phase_taps, get_tap_coordinate, get_tile, locate_phase_in_tile,
    update_table_key,
)
from ..dense.pack cimport (
    DenseForward, count_panel_filters, fill_phase_tables, get_packed_panel, get_panel_start,
    initialize_dense_forward, pack_panels,
)
from ..dense.state cimport DenseConfig, DenseState, fill_position_offsets, queue_streams
from ..io.buffers cimport supports_vector_access
from ..io.loader cimport get_position_stride, load_patch, try_patch_in_place
from ..io.output_writer cimport (
    OutputWriter, begin_output_tile, store_output_tile, supports_bfloat_stores
)
from ..io.prefetch_streams cimport set_patch_stream, set_tile_stream
from ..micro.gemm cimport GemmParams, run_gemm, set_weight_prefetch
from ..micro.prefetch cimport STREAM_COUNT, PrefetchStream, reset_streams
from ..simd.vectors cimport *

cdef enum:
    # The thresholds of `is_copy_faster`.
    MIN_COPY_CHANNELS = 32
    MIN_COPY_CHANNEL_BYTE_STRIDE = 1024

# One task computes one panel of each group of a weight block, on one tile.
cdef struct PanelTask:
    Tile tile
    Py_ssize_t panel  # in the first group
    Py_ssize_t groups


cdef inline bint can_gemm_prefetch_source(const DenseState* dense) noexcept nogil:
    """Return whether the micro-kernel reads the source in memory order, and so can prefetch it."""
    return dense.patch.is_in_place and dense.loop_nest.is_channels_last


cdef inline PanelTask begin_task(DenseForward* state, Py_ssize_t index) noexcept nogil:
    """Load the patch of task `index`, and queue its prefetches.

    Tasks are ordered by block, tile and panel, so consecutive tasks share a patch. Each task
    prefetches its destination, and the last task of a tile also prefetches the next patch.
    """
    cdef DenseState* dense = &state.dense
    cdef const LoopNest* loop_nest = dense.loop_nest
    cdef Py_ssize_t patch_index = index // state.panel_count
    cdef Py_ssize_t group = patch_index // loop_nest.tile_count * loop_nest.group_block
    cdef Py_ssize_t groups = min(loop_nest.group_block, loop_nest.groups - group)
    cdef Py_ssize_t panel = group * state.panel_count + index % state.panel_count
    cdef Py_ssize_t channel = group * loop_nest.channels, channels = groups * loop_nest.channels
    cdef Py_ssize_t filters
    cdef Tile tile = get_tile(loop_nest, patch_index % loop_nest.tile_count), next_tile
    cdef PrefetchStream streams[STREAM_COUNT]
    if state.loaded_patch != patch_index + 1:
        state.loaded_patch = patch_index + 1
        state.patch_data = load_patch(&dense.patch, &tile, channel, channels)
    if dense.queue.lines != NULL:
        reset_streams(streams)
        if state.prefetches_destination:
            filters = (groups - 1) * loop_nest.filters + count_panel_filters(state, panel)
            set_tile_stream(
                loop_nest, &dense.params.destination, &tile, get_panel_start(state, panel), filters,
                streams,
            )
        if (index + 1) % state.panel_count == 0 and (patch_index + 1) % loop_nest.tile_count:
            if not can_gemm_prefetch_source(dense):
                next_tile = get_tile(loop_nest, (patch_index + 1) % loop_nest.tile_count)
                set_patch_stream(dense.params, &next_tile, channel, channels, streams + 1)
        queue_streams(dense, streams, &tile, groups)
    return PanelTask(tile, panel, groups)


cdef inline const operand* get_group_patch(
    const DenseForward* state, Py_ssize_t group
) noexcept nogil:
    """Return the patch of `group`, which is relative to the task's first group."""
    return (
        state.patch_data
        + group * state.dense.loop_nest.channels * state.dense.patch.element_stride[CHANNEL]
    )


cdef inline noinline_void multiply_reduction_range(
    DenseForward* state, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t panel, GemmParams* product
) noexcept nogil:
    """Compute rows `start` to `stop` of the reduction with `panel`, chunk by chunk.

    The caller sets the source, rows and accumulators of `product`. The range is a whole phase or,
    if `skips_padding`, one tap whose products are added to the accumulators.
    """
    cdef DenseState* dense = &state.dense
    cdef const OutputWriter* writer = &state.writer
    cdef Py_ssize_t chunk_count = ceil_div(stop - start, REDUCTION_BLOCK_SIZE), chunk, k
    cdef Py_ssize_t chunk_size = round_up(ceil_div(stop - start, chunk_count), 2)
    product.panel_stride, product.width = dense.width, writer.stop - writer.start
    product.queue, product.epilogue = &dense.queue, writer.epilogue
    product.has_pairs = dense.loop_nest.is_channels_last and dense.loop_nest.channels % 2 == 0
    product.is_bfloat = dense.loop_nest.has_bfloat_pairs
    product.stores_bfloat = writer.stores_bfloat
    product.prefetch_distance = (
        16 * dense.patch.element_stride[WIDTH] if can_gemm_prefetch_source(dense) else 0
    )
    product.prefetches_source = can_gemm_prefetch_source(dense) and dense.loop_nest.prefetches
    for chunk in range(chunk_count):
        if writer.compensated != NULL:
            begin_reduction_block(
                writer.accumulators.data, writer.compensated, writer.accumulators.size, chunk,
                chunk_count,
            )
        k = start + chunk * chunk_size
        product.k_offsets, product.reduction_size = state.k_offsets + k, min(chunk_size, stop - k)
        product.panel = get_packed_panel(state, panel) + k * dense.width
        product.accumulates = chunk > 0 or dense.patch.skips_padding
        product.epilogue.bias = writer.epilogue.bias if chunk == chunk_count - 1 else NULL
        set_weight_prefetch(product, product.panel + product.reduction_size * dense.width)
        run_gemm(product)


cdef inline void multiply_unpadded_taps(
    DenseForward* state, const Phase* phase, const Py_ssize_t* position_counts, Py_ssize_t panel,
    GemmParams base_product,
) noexcept nogil:
    """Compute `phase` tap by tap, each at only the positions where it does not read padding."""
    cdef const LoopNest* loop_nest = state.dense.loop_nest
    cdef const Py_ssize_t* element_stride = state.writer.accumulators.element_stride
    cdef const Dim* dim
    cdef Py_ssize_t unpadded_counts[4]
    cdef Py_ssize_t index, outer_index, origin, source_stride, low, k
    cdef GemmParams product
    cdef int axis
    for index in range(count_phase_taps(phase)):
        product, outer_index = base_product, index
        for axis in range(WIDTH, -1, -1):
            dim = &loop_nest.dims[axis]
            source_stride = dim.stride // dim.outputs_per_position
            origin = get_tap_coordinate(
                loop_nest, axis,
                phase.first_tap[axis] + outer_index % phase.taps[axis] * dim.phase_period,
            )
            origin += state.writer.tile.start[axis] // dim.outputs_per_position * source_stride
            outer_index //= phase.taps[axis]
            low = max(-floor_div(origin, source_stride), 0)
            unpadded_counts[axis] = (
                min(
                    floor_div(dim.input_size - 1 - origin, source_stride) + 1, position_counts[axis]
                )
                - low
            )
            if unpadded_counts[axis] <= 0:
                break
            product.source += low * get_position_stride(&state.dense.patch, axis)
            product.accumulators += low * dim.outputs_per_position * element_stride[axis]
        else:
            product.rows = fill_position_offsets(
                &state.dense.patch, unpadded_counts, element_stride, state.dense.position_offsets
            )
            k = phase.start + index * loop_nest.channels
            multiply_reduction_range(state, k, k + loop_nest.channels, panel, &product)


cdef inline bint has_single_chunk(const LoopNest* loop_nest) noexcept nogil:
    return loop_nest.channels * loop_nest.max_phase_taps <= REDUCTION_BLOCK_SIZE


cdef inline void compute_dense_tile(
    void* context, Py_ssize_t index, Py_ssize_t _round
) noexcept nogil:
    cdef DenseForward* state = <DenseForward*>context
    cdef DenseState* dense = &state.dense
    cdef const LoopNest* loop_nest = dense.loop_nest
    cdef OutputWriter* writer = &state.writer
    cdef PanelTask task = begin_task(state, index)
    cdef const Phase* phase
    cdef Py_ssize_t group, panel, start, offset, i
    cdef Py_ssize_t position_counts[4]
    cdef GemmParams product
    for group in range(task.groups):
        panel = task.panel + group * state.panel_count
        start = get_panel_start(state, panel)
        product.source, product.row_offsets = get_group_patch(state, group), dense.position_offsets
        begin_output_tile(
            writer, &task.tile, start, start + count_panel_filters(state, panel),
            has_single_chunk(loop_nest),
        )
        if dense.patch.skips_padding:
            fill_zeros(writer.accumulators.data, writer.accumulators.size)
        for i in range(loop_nest.phase_count):
            phase = state.phases + i
            if not locate_phase_in_tile(
                loop_nest, phase, &task.tile, writer.accumulators.element_stride, &offset,
                position_counts,
            ):
                continue
            product.accumulators = writer.accumulators.data + offset
            if dense.patch.skips_padding:
                multiply_unpadded_taps(state, phase, position_counts, panel, product)
                continue
            if update_table_key(&dense.table_state, position_counts):
                dense.table_state.count = fill_position_offsets(
                    &dense.patch, position_counts, writer.accumulators.element_stride,
                    dense.position_offsets,
                )
            product.rows = dense.table_state.count
            multiply_reduction_range(state, phase.start, phase.stop, panel, &product)
        store_output_tile(writer)


cdef inline int run_panel_tasks(
    const DenseForward* state, ThreadTeam* team, TaskFunction compute_tile
) except -1:
    cdef const LoopNest* loop_nest = state.dense.loop_nest
    return run_tasks(
        team, compute_tile, loop_nest.block_count * loop_nest.tile_count * state.panel_count,
        loop_nest.cycles,
    )


cdef inline bint is_copy_faster(const ConvParams* params) noexcept nogil:
    """Return whether copying the patch is faster than reading the source in place.

    It is when each reduction step would read a different channel plane, at a large stride. Short
    vectors give narrow panels, which traverse those planes most often.
    """
    cdef const LoopNest* loop_nest = params.loop_nest
    cdef const Dim* width = &loop_nest.dims[WIDTH]
    return (
        sizeof(vec) < CACHE_LINE_BYTES and not loop_nest.is_channels_last
        and loop_nest.max_phase_taps == 1 and width.stride == width.outputs_per_position
        and loop_nest.channels >= MIN_COPY_CHANNELS
        and absolute_value(params.source.byte_stride[CHANNEL]) >= MIN_COPY_CHANNEL_BYTE_STRIDE
    )


cdef inline void initialize_dense(
    void* context, const void* raw_params, Workspace* workspace
) noexcept nogil:
    cdef DenseForward* state = <DenseForward*>context
    cdef const ConvParams* params = <const ConvParams*>raw_params
    cdef const DenseConfig* config = <const DenseConfig*>params.config
    initialize_dense_forward(state, params, workspace, config.width, 1)
    state.dense.patch.skips_padding = config.skips_padding
    state.writer.can_fuse_epilogue = not config.skips_padding
    state.writer.can_store_bfloat = (
        HAS_NARROW_TYPES and params.loop_nest.has_bfloat_pairs
        and has_single_chunk(params.loop_nest)
    )
    # Micro-kernels that store to the destination directly spread their writes, so it needs no
    # prefetch.
    state.prefetches_destination = not (
        supports_vector_access(params.loop_nest, &params.destination, CHANNEL)
        or supports_bfloat_stores(&state.writer)
    )
    if not is_copy_faster(params):
        try_patch_in_place(&state.dense.patch)
    if workspace.must_fill_tables:
        fill_phase_tables(state)


cdef inline int run_dense(void* state, ThreadTeam* team) except -1:
    return run_panel_tasks(<DenseForward*>state, team, compute_dense_tile)


cdef inline Engine make_dense_engine() noexcept:
    return Engine(sizeof(DenseForward), initialize_dense, pack_panels, run_dense)

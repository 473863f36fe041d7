# Winograd's forward pass and input gradient: the three transforms and the GEMMs between them, fused
# over one tile. The task order and the direct fallback are those of the dense engine.

from ...runtime.engine cimport DECLINED, Engine, ThreadTeam, Workspace, allocate, run_tasks
from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Phase, Tile, locate_phase_in_tile
from ..dense.forward cimport (
    PanelTask, begin_task, get_group_patch, multiply_reduction_range, run_panel_tasks
)
from ..dense.pack cimport (
    DenseForward, count_panel_filters, fill_phase_tables, get_packed_panel, get_panel_start,
    initialize_dense_forward,
)
from ..dense.state cimport fill_position_offsets
from ..io.buffers cimport allocate_scalars, supports_vector_access
from ..io.output_writer cimport OutputWriter, begin_output_tile, store_output_tile
from ..micro.dot_products cimport compute_dot_products
from ..micro.gemm cimport GemmParams, make_gemm_params, run_gemm, set_weight_prefetch
from ..simd.vectors cimport *
from ..winograd.domain cimport (
    ReductionChunk, TransformDomain, WinogradConfig, get_chunk, get_chunk_offsets,
    get_patch_alignment, get_source_points, initialize_domain, update_tile_tables,
)
from ..winograd.error_check cimport (
    ErrorChecker, RejectedList, allocate_rejected_rows, set_threshold_coefficients
)
from ..winograd.operand_statistics cimport (
    FilterStatistics, InputStatistics, compute_input_statistics, prefers_direct
)
from ..winograd.pack cimport (
    WinogradForward, count_weight_chunks, get_cached_chunk, pack_winograd, transform_filters
)
from ..winograd.transforms cimport transform_input, transform_output


cdef inline void transform_patch(
    const WinogradForward* state, const Tile* tile, const scalar* patch_data
) noexcept nogil:
    """Apply the input transform for every phase that has outputs in `tile`."""
    cdef const TransformDomain* domain = &state.domain
    cdef Py_ssize_t position_counts[4]
    cdef Py_ssize_t index, offset, transformed_source = -1
    for index in range(domain.loop_nest.phase_count):
        if (
            transformed_source != index // domain.phases_per_source
            and locate_phase_in_tile(
                domain.loop_nest, state.direct.phases + index, tile, domain.entry_stride, &offset,
                position_counts,
            )
        ):
            transformed_source = index // domain.phases_per_source
            transform_input(domain, patch_data, index, domain.loop_nest.channels)


cdef inline inline_void multiply_point(
    const WinogradForward* state, Py_ssize_t phase, Py_ssize_t index, Py_ssize_t point,
    const scalar* weights, const scalar* next_weights, GemmParams* product,
) noexcept nogil:
    """Multiply chunk `index` at one `point`, and prefetch `next_weights`.

    `weights` holds all points of the chunk.
    """
    cdef const TransformDomain* domain = &state.domain
    cdef ReductionChunk chunk = get_chunk(domain, phase, index, domain.loop_nest.channels)
    product.k_offsets = get_chunk_offsets(domain, phase, index)
    product.reduction_size = chunk.count * chunk.channels
    product.accumulates, product.has_pairs = index > 0, chunk.channels % 2 == 0
    product.source = get_source_points(domain, phase) + point * domain.source_stride
    product.panel = weights + point * state.cached_point_stride
    product.accumulators = domain.destination + point * domain.destination_stride
    if domain.config.has_few_filters:
        compute_dot_products(product, chunk.channels)
    else:
        set_weight_prefetch(product, next_weights)
        run_gemm(product)


cdef inline void multiply_points(
    WinogradForward* state, Py_ssize_t panel, Py_ssize_t phase
) noexcept nogil:
    cdef const TransformDomain* domain = &state.domain
    cdef Py_ssize_t chunk_count = ceil_div(domain.subkernel_counts[phase], domain.chunk_subkernels)
    cdef Py_ssize_t index, point
    cdef Py_ssize_t first_chunk = (
        (panel * domain.loop_nest.phase_count + phase) * domain.chunk_count
    )
    cdef GemmParams product = make_gemm_params(
        &state.direct.dense.queue, domain.config.width, False
    )
    cdef ReductionChunk chunk
    cdef const scalar* next_weights
    product.row_offsets, product.rows = domain.subtiles, domain.table_state.count
    product.width = round_up(count_panel_filters(&state.direct, panel), LANES)
    product.prefetch_distance = 12 * domain.entry_stride[WIDTH]
    if domain.config.has_few_filters:
        product.panel_stride, product.width = state.filter_stride, domain.loop_nest.filters
    if domain.config.caches_weights:  # This order keeps the accumulators of a point in cache.
        for point in range(domain.config.points + 1):
            for index in range(chunk_count * domain.slice_count):
                if index + 1 < chunk_count * domain.slice_count:
                    next_weights = (
                        get_cached_chunk(state, first_chunk + index + 1)
                        + point * state.cached_point_stride
                    )
                elif point < domain.config.points:
                    next_weights = (
                        get_cached_chunk(state, first_chunk)
                        + (point + 1) * state.cached_point_stride
                    )
                else:
                    next_weights = get_cached_chunk(state, first_chunk + domain.chunk_count)
                multiply_point(
                    state, phase, index, point, get_cached_chunk(state, first_chunk + index),
                    next_weights, &product,
                )
    else:
        for index in range(chunk_count * domain.slice_count):
            chunk = get_chunk(domain, phase, index, domain.loop_nest.channels)
            transform_filters(state, panel, phase, &chunk, state.points)
            for point in range(domain.config.points + 1):
                multiply_point(state, phase, index, point, state.points, state.points, &product)


cdef inline void compute_panel(
    WinogradForward* state, const Tile* tile, Py_ssize_t group, Py_ssize_t panel
) noexcept nogil:
    """Compute `panel` on `tile`. `group` is relative to the task's first group."""
    cdef DenseForward* direct = &state.direct
    cdef const TransformDomain* domain = &state.domain
    cdef const LoopNest* loop_nest = domain.loop_nest
    cdef const FilterStatistics* statistics = state.statistics + panel
    cdef const scalar* patch_data = get_group_patch(direct, group)
    cdef Py_ssize_t start = get_panel_start(direct, panel), index, offset
    cdef Py_ssize_t position_counts[4]
    cdef const Phase* phase
    cdef RejectedList* rejected = &state.rejected
    cdef OutputWriter* writer = &direct.writer
    cdef InputStatistics input_statistics = InputStatistics(0, 0, True)
    cdef ErrorChecker checker
    cdef GemmParams* product = &checker.product
    begin_output_tile(writer, tile, start, start + count_panel_filters(direct, panel), False)
    if statistics.needs_input_statistics:
        input_statistics = compute_input_statistics(
            domain.patch, tile, patch_data, loop_nest.channels, domain.config.is_causal
        )
    cdef bint is_direct = (
        statistics.needs_input_statistics and prefers_direct(statistics, input_statistics)
    )
    if state.transformed != direct.loaded_patch * loop_nest.groups + group and not is_direct:
        state.transformed = direct.loaded_patch * loop_nest.groups + group
        transform_patch(state, tile, patch_data)
    checker.rejected = rejected
    product.source = patch_data
    product.row_offsets = rejected.row_offsets
    product.panel_stride, product.width = domain.config.width, writer.stop - start
    set_threshold_coefficients(
        &checker, statistics, input_statistics, domain.config.subkernels * loop_nest.channels,
        domain.config.error_bound,
    )
    for index in range(loop_nest.phase_count):
        phase = direct.phases + index
        if not locate_phase_in_tile(
            loop_nest, phase, tile, writer.accumulators.element_stride, &offset, position_counts
        ):
            continue
        product.accumulators = writer.accumulators.data + offset
        if is_direct:
            rejected.count = fill_position_offsets(
                domain.patch, position_counts, writer.accumulators.element_stride,
                rejected.row_offsets,
            )
        else:
            multiply_points(state, panel, index)
            product.k_offsets = direct.k_offsets + phase.start
            product.reduction_size = phase.stop - phase.start
            product.panel = get_packed_panel(direct, panel) + phase.start * product.panel_stride
            product.epilogue, rejected.count = writer.epilogue, 0
            transform_output(domain, position_counts, writer.accumulators.element_stride, &checker)
        if rejected.count:
            product.rows = rejected.count
            multiply_reduction_range(direct, phase.start, phase.stop, panel, product)
    store_output_tile(writer)


cdef inline void compute_winograd_tile(
    void* context, Py_ssize_t index, Py_ssize_t _round
) noexcept nogil:
    cdef WinogradForward* state = <WinogradForward*>context
    cdef PanelTask task = begin_task(&state.direct, index)
    cdef Py_ssize_t group
    update_tile_tables(&state.domain, &task.tile)
    for group in range(task.groups):
        compute_panel(state, &task.tile, group, task.panel + group * state.direct.panel_count)


cdef inline void initialize_winograd(
    void* context, const void* raw_params, Workspace* workspace
) noexcept nogil:
    cdef WinogradForward* state = <WinogradForward*>context
    cdef const ConvParams* params = <const ConvParams*>raw_params
    cdef const WinogradConfig* config = <const WinogradConfig*>params.config
    cdef Py_ssize_t position_count = params.loop_nest.tile_position_count
    initialize_dense_forward(
        &state.direct, params, workspace, config.width, get_patch_alignment(params)
    )
    initialize_domain(&state.domain, &state.direct.dense, workspace)
    # The transform buffers would evict a prefetched channels-first destination.
    state.direct.prefetches_destination = supports_vector_access(
        params.loop_nest, &params.destination, CHANNEL
    )
    state.rejected = RejectedList(
        state.direct.dense.position_offsets,
        allocate_rejected_rows(&workspace.per_thread, position_count), 0,
    )
    state.statistics = <FilterStatistics*>allocate(
        &workspace.packed,
        params.loop_nest.groups * state.direct.panel_count * sizeof(FilterStatistics),
    )
    state.cached_point_stride = state.domain.weight_stride
    if config.has_few_filters:
        state.filter_stride = round_up(state.domain.chunk_row_count, LANES)
        state.cached_point_stride = params.loop_nest.filters * state.filter_stride
    if config.caches_weights:
        state.cached_weights = allocate_scalars(
            &workspace.packed,
            count_weight_chunks(state) * (config.points + 1) * state.cached_point_stride,
        )
    if config.has_few_filters or not config.caches_weights:
        state.points = allocate_scalars(&workspace.per_thread, state.domain.chunk_size)
    if workspace.must_fill_tables:
        fill_phase_tables(&state.direct)


cdef inline void flag_unsupported_weights(
    void* context, Py_ssize_t _task, Py_ssize_t _round
) noexcept nogil:
    cdef WinogradForward* state = <WinogradForward*>context
    cdef Py_ssize_t panel
    for panel in range(state.domain.loop_nest.groups * state.direct.panel_count):
        state.is_unsupported |= state.statistics[panel].needs_input_statistics


cdef inline int run_winograd(void* context, ThreadTeam* team) except -1:
    cdef const WinogradForward* state = <WinogradForward*>context
    run_tasks(team, flag_unsupported_weights, state.domain.config.rejects_input_statistics, 0)
    if state.is_unsupported:
        return DECLINED
    return run_panel_tasks(&state.direct, team, compute_winograd_tile)


cdef inline Engine make_winograd_engine() noexcept:
    return Engine(sizeof(WinogradForward), initialize_winograd, pack_winograd, run_winograd)

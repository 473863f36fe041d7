# Winograd's weight gradient. A round accumulates a few tiles at every point, transforms the
# accumulators back to taps, and adds those to a partial in the dense engine's layout.
#
# Rows (one tap of one channel) that the error check rejects are recomputed directly, in a second
# pass over the round's tiles. That pass ends as soon as a lower bound has accepted every row.

from libc.math cimport INFINITY
from libc.string cimport memcpy

from ...runtime.engine cimport DECLINED, Arena, Engine, ThreadTeam, Workspace, allocate, run_tasks
from ..base.accumulation cimport REDUCTION_BLOCK_SIZE, add_elements
from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Tile, WeightBlock, get_tile, is_full_tile
from ..dense.state cimport fill_position_offsets
from ..dense.weight_gradient cimport (
    DenseWgrad, fill_row_offsets, get_block_rows, get_panel_offset, initialize_dense_wgrad_state,
    load_wgrad_patch, merge_panels, write_panels,
)
from ..io.buffers cimport TileBuffer, allocate_scalars, copy_tile
from ..io.loader cimport get_position_stride
from ..io.partials cimport ReductionRound, begin_round, run_rounds, write_blocks
from ..micro.gemm cimport GemmParams, RowOffsets, make_gemm_params, run_gemm
from ..simd.vectors cimport *
from ..winograd.domain cimport (
    ReductionChunk, Subkernel, TransformDomain, WinogradConfig, get_chunk, get_patch_alignment,
    initialize_domain, update_tile_tables,
)
from ..winograd.error_check cimport (
    ErrorChecker, RejectedList, accept_by_lower_bound, allocate_rejected_rows,
    set_threshold_coefficients,
)
from ..winograd.operand_statistics cimport (
    FilterStatistics, InputStatistics, compute_input_statistics, prefers_direct, reset_statistics,
    update_panel_statistics,
)
from ..winograd.transforms cimport (
    OutputRow, TransformOperand, get_destination_points, get_subkernel_points,
    transform_from_points, transform_input, transform_rows_to_points,
)

# The accumulators of one panel within a round.
cdef struct PanelAccumulators:
    FilterStatistics statistics
    scalar* points  # in the transformed domain
    scalar* taps  # after the output transform
    scalar* direct_results  # the recomputed rejected rows
    RejectedList rejected
    Py_ssize_t subtiles
    InputStatistics input_statistics  # of the tiles for which `statistics` needed them
    bint prefers_direct, has_direct_results

cdef struct WinogradWgrad:
    DenseWgrad direct
    TransformDomain domain
    RowOffsets* rows  # GEMM rows of each chunk, within one point
    const scalar* transformed  # the group's patch whose transform is in `domain.source`
    # The next four fields have one section per panel of a block.
    PanelAccumulators* panels
    scalar* points
    scalar* direct_results
    RejectedList rejected
    bint* unsupported_tasks  # per task: whether `config.rejects_input_statistics` applied
    bint is_unsupported


cdef inline void fill_point_rows(const WinogradWgrad* state) noexcept nogil:
    cdef const TransformDomain* domain = &state.domain
    cdef Py_ssize_t i
    for i in range(domain.chunk_count * domain.chunk_row_count):
        state.rows[i] = RowOffsets(
            domain.k_offsets[i], i % domain.chunk_row_count * domain.config.width
        )


cdef inline void correlate_points(
    WinogradWgrad* state, Py_ssize_t channels, int filters, scalar* points, bint accumulates
) noexcept nogil:
    cdef const TransformDomain* domain = &state.domain
    cdef GemmParams product = make_gemm_params(
        &state.direct.dense.queue, domain.config.width, accumulates
    )
    cdef Py_ssize_t index, point
    cdef ReductionChunk chunk
    product.k_offsets = domain.subtile_input_offsets
    product.reduction_size = domain.table_state.count
    product.width = round_up(filters, LANES)
    for point in range(domain.config.points + 1):
        product.panel = domain.destination + point * domain.destination_stride
        product.source = domain.source + point * domain.source_stride
        for index in range(domain.chunk_count):
            chunk = get_chunk(domain, 0, index, channels)
            product.rows = (chunk.count - 1) * domain.chunk_channels + chunk.channels
            product.row_offsets = state.rows + index * domain.chunk_row_count
            product.accumulators = points + index * domain.chunk_size + point * domain.weight_stride
            run_gemm(&product)


cdef inline void accumulate_tile_points(
    WinogradWgrad* state, const Tile* tile, const scalar* patch_data, Py_ssize_t channels,
    int filters, PanelAccumulators* panel,
) noexcept nogil:
    """Transform both operands of `tile`, and add their products to `panel.points`."""
    cdef const TransformDomain* domain = &state.domain
    cdef const TileBuffer* grad_output = &state.direct.grad_output
    cdef Py_ssize_t width = domain.config.width
    cdef Py_ssize_t size = grad_output.element_stride[BATCH] * tile.count[BATCH]
    cdef InputStatistics input_statistics
    update_panel_statistics(
        &panel.statistics, grad_output.data, size // width, width, filters, False
    )
    if panel.statistics.needs_input_statistics:
        input_statistics = compute_input_statistics(domain.patch, tile, patch_data, channels, False)
        panel.input_statistics.quantum = min(
            panel.input_statistics.quantum, input_statistics.quantum
        )
        panel.input_statistics.has_negative |= input_statistics.has_negative
        panel.prefers_direct |= (
            input_statistics.max_magnitude > 0
            and prefers_direct(&panel.statistics, input_statistics)
        )
    if panel.prefers_direct:
        return
    if state.transformed != patch_data:
        state.transformed = patch_data
        transform_input(domain, patch_data, 0, channels)
    transform_rows_to_points(
        domain, grad_output.data, grad_output.element_stride, get_destination_points(domain),
        ceil_div(filters, LANES), &panel.statistics,
    )
    correlate_points(state, channels, filters, panel.points, panel.subtiles > 0)
    panel.subtiles += domain.table_state.count


cdef inline void transform_to_taps(
    const WinogradWgrad* state, Py_ssize_t channels, PanelAccumulators* panel, ErrorChecker* checker
) noexcept nogil:
    """Apply the output transform and the error check to `panel.points`, writing `panel.taps`."""
    cdef const TransformDomain* domain = &state.domain
    cdef const RowOffsets* rows = get_block_rows(&state.direct, channels)
    cdef Py_ssize_t index, i, width = domain.config.width
    cdef const Subkernel* subkernel
    cdef OutputRow outputs
    cdef ReductionChunk chunk
    cdef TransformOperand points
    cdef int axis
    set_threshold_coefficients(
        checker, &panel.statistics, panel.input_statistics, panel.subtiles,
        domain.config.error_bound,
    )
    outputs.element_stride[BATCH] = RowOffsets(1, width)
    for index in range(domain.chunk_count):
        chunk = get_chunk(domain, 0, index, channels)
        for i in range(chunk.count if chunk.channels else 0):
            subkernel = chunk.subkernels + i
            outputs.origin = rows[subkernel.tap * channels + chunk.channel]
            outputs.subtiles, outputs.last_width = chunk.channels, subkernel.taps[WIDTH]
            for axis in range(DEPTH, 4):
                outputs.extent[axis] = subkernel.taps[axis]
                outputs.element_stride[axis] = RowOffsets(
                    domain.config.variants[axis].output_spacing
                    * get_position_stride(domain.patch, axis),
                    subkernel.tap_stride[axis] * channels * width,
                )
            points = get_subkernel_points(domain, panel.points + index * domain.chunk_size, i)
            transform_from_points(domain, True, subkernel.taps, &points, &outputs, checker)


cdef inline void recompute_rejected_rows(
    WinogradWgrad* state, const Tile* tile, const scalar* patch_data, Py_ssize_t channels,
    int filters, PanelAccumulators* panel,
) noexcept nogil:
    """Accept rows by their lower bounds in `tile`, and add `tile` to the others' direct results.

    The first call of a round runs the output transform, which lists the rejected rows.
    """
    cdef DenseWgrad* direct = &state.direct
    cdef RowOffsets* position_offsets = direct.dense.position_offsets
    cdef scalar* grad_output = direct.grad_output.data
    cdef Py_ssize_t width = direct.dense.width, i
    cdef Py_ssize_t count = fill_position_offsets(
        &direct.dense.patch, tile.count, direct.grad_output.element_stride, position_offsets
    )
    cdef ErrorChecker checker
    cdef GemmParams* product = &checker.product
    for i in range(count):
        direct.k_offsets[i] = position_offsets[i].input_offset
        if position_offsets[i].output_offset != i * width:
            memcpy(
                grad_output + i * width, grad_output + position_offsets[i].output_offset,
                width * sizeof(scalar),
            )
    checker.rejected = &panel.rejected
    checker.product = make_gemm_params(&direct.dense.queue, width, False)
    product.source = patch_data
    product.row_offsets = panel.rejected.row_offsets
    product.accumulators = panel.taps
    product.k_offsets = direct.k_offsets
    product.reduction_size = count
    product.panel = grad_output
    product.width = filters
    if panel.prefers_direct:
        panel.rejected.count = channels * state.domain.loop_nest.taps
        memcpy(
            panel.rejected.row_offsets, get_block_rows(direct, channels),
            panel.rejected.count * sizeof(RowOffsets),
        )
    elif panel.has_direct_results:
        accept_by_lower_bound(product, &panel.rejected, 0)
    else:
        transform_to_taps(state, channels, panel, &checker)
    product.rows, product.accumulators = panel.rejected.count, panel.direct_results
    for i from 0 <= i < count by REDUCTION_BLOCK_SIZE:
        product.k_offsets, product.panel = direct.k_offsets + i, grad_output + i * width
        product.reduction_size = min(count - i, REDUCTION_BLOCK_SIZE)
        product.accumulates = panel.has_direct_results
        run_gemm(product)
        panel.has_direct_results = True


cdef inline void reset_panel(WinogradWgrad* state, Py_ssize_t index, scalar* taps) noexcept nogil:
    cdef PanelAccumulators* panel = state.panels + index
    cdef Py_ssize_t row = index * state.direct.block_row_count
    reset_statistics(&panel.statistics)
    panel.points = state.points + index * state.domain.chunk_count * state.domain.chunk_size
    panel.taps, panel.direct_results = taps, state.direct_results + row * state.direct.dense.width
    panel.rejected = RejectedList(state.rejected.row_offsets + row, state.rejected.rows + row, 0)
    panel.subtiles, panel.input_statistics = 0, InputStatistics(0, INFINITY, False)
    panel.prefers_direct = panel.has_direct_results = False


cdef inline void load_grad_output(
    const DenseWgrad* direct, const Tile* tile, Py_ssize_t start, int filters
) noexcept nogil:
    """Load `tile` of grad_output, padded with zeros to whole subtiles and vectors."""
    cdef const ConvParams* params = direct.dense.params
    cdef const TileBuffer* grad_output = &direct.grad_output
    if filters < direct.dense.width or not is_full_tile(params.loop_nest, tile):
        fill_zeros(grad_output.data, grad_output.element_stride[BATCH] * tile.count[BATCH])
    copy_tile(
        params.loop_nest, &params.destination, tile, start, start + filters, grad_output.data,
        grad_output.element_stride, False,
    )


cdef inline void compute_winograd_round(
    void* context, Py_ssize_t task, Py_ssize_t round_index
) noexcept nogil:
    """Visit the round's tiles in order, then in reverse order while any row is rejected."""
    cdef WinogradWgrad* state = <WinogradWgrad*>context
    cdef DenseWgrad* direct = &state.direct
    cdef const LoopNest* loop_nest = direct.dense.loop_nest
    cdef ReductionRound round
    if round_index == 0:
        state.unsupported_tasks[task] = False
    if (
        state.unsupported_tasks[task]
        or not begin_round(&direct.partials, task, round_index, &round)
    ):
        return
    cdef const WeightBlock* block = &round.block
    cdef scalar* taps = round.partial if round.is_first else direct.partials.temporary
    cdef Py_ssize_t width = direct.dense.width, group_panel_count = ceil_div(block.filters, width)
    cdef Py_ssize_t panel_count = block.groups * group_panel_count, channels = block.channels
    cdef Py_ssize_t rejected_count = 0
    cdef Py_ssize_t visit, index, group, filter, offset, i, stop = round.stop
    cdef PanelAccumulators* panel
    cdef const scalar* patch
    cdef Tile tile
    cdef int filters
    for i in range(panel_count):
        reset_panel(
            state, i,
            taps + get_panel_offset(direct, i // group_panel_count, i % group_panel_count * width),
        )
    for visit in range(round.start, 2 * stop - round.start - 1):
        if visit >= stop and not rejected_count:
            break
        index, rejected_count = min(visit, 2 * stop - 2 - visit), 0
        tile, state.transformed = get_tile(loop_nest, index), NULL
        update_tile_tables(&state.domain, &tile)
        load_wgrad_patch(&direct.dense, index, &tile, block)
        for i in range(panel_count):
            panel = state.panels + i
            group = i // group_panel_count
            filter = i % group_panel_count * width
            if (panel.rejected.count == 0) if visit >= stop else (
                panel.prefers_direct and visit < stop - 1
            ):
                continue
            patch = direct.dense.patch.data + group * loop_nest.channels
            filters = min(width, block.filters - filter)
            load_grad_output(
                direct, &tile, block.filter + group * loop_nest.filters + filter, filters
            )
            if visit < stop:
                accumulate_tile_points(state, &tile, patch, channels, filters, panel)
                if (
                    panel.statistics.needs_input_statistics
                    and state.domain.config.rejects_input_statistics
                ):
                    state.unsupported_tasks[task] = True
                    return
            if visit >= stop - 1:
                recompute_rejected_rows(state, &tile, patch, channels, filters, panel)
                rejected_count += panel.rejected.count
    for i in range(panel_count):
        panel = state.panels + i
        for index in range(panel.rejected.count):
            offset = panel.rejected.row_offsets[index].output_offset
            memcpy(panel.taps + offset, panel.direct_results + offset, width * sizeof(scalar))
        if not round.is_first:
            add_elements(
                round.partial + (panel.taps - taps), panel.taps, channels * loop_nest.taps * width
            )


cdef inline void initialize_winograd_wgrad(
    void* context, const void* raw_params, Workspace* workspace
) noexcept nogil:
    cdef WinogradWgrad* state = <WinogradWgrad*>context
    cdef const ConvParams* params = <const ConvParams*>raw_params
    cdef TransformDomain* domain = &state.domain
    cdef Arena* per_thread = &workspace.per_thread
    cdef Py_ssize_t width = (<const WinogradConfig*>params.config).width
    cdef Py_ssize_t panels = (
        params.loop_nest.group_block * ceil_div(params.loop_nest.filter_block, width)
    )
    initialize_dense_wgrad_state(
        &state.direct, params, workspace, width, get_patch_alignment(params)
    )
    initialize_domain(domain, &state.direct.dense, workspace)
    cdef Py_ssize_t rows = panels * state.direct.block_row_count
    state.rows = <RowOffsets*>allocate(
        &workspace.tables, domain.chunk_count * domain.chunk_row_count * sizeof(RowOffsets)
    )
    state.unsupported_tasks = <bint*>allocate(
        &workspace.shared,
        params.loop_nest.block_count * params.loop_nest.split_count * sizeof(bint),
    )
    state.panels = <PanelAccumulators*>allocate(per_thread, panels * sizeof(PanelAccumulators))
    state.points = allocate_scalars(per_thread, panels * domain.chunk_count * domain.chunk_size)
    state.direct_results = allocate_scalars(per_thread, rows * width)
    state.rejected = RejectedList(
        <RowOffsets*>allocate(per_thread, rows * sizeof(RowOffsets)),
        allocate_rejected_rows(per_thread, rows), 0,
    )
    if workspace.must_fill_tables:
        fill_row_offsets(&state.direct)
        fill_point_rows(state)


cdef inline void collect_unsupported_flags(
    void* context, Py_ssize_t _task, Py_ssize_t _round
) noexcept nogil:
    cdef WinogradWgrad* state = <WinogradWgrad*>context
    cdef Py_ssize_t task
    for task in range(state.domain.loop_nest.block_count * state.domain.loop_nest.split_count):
        state.is_unsupported |= state.unsupported_tasks[task]


cdef inline int run_winograd_wgrad(void* context, ThreadTeam* team) except -1:
    cdef const WinogradWgrad* state = <WinogradWgrad*>context
    run_rounds(&state.direct.partials, team, compute_winograd_round)
    run_tasks(team, collect_unsupported_flags, 1, 0)
    if state.is_unsupported:
        return DECLINED
    return write_blocks(&state.direct.partials, team, merge_panels, write_panels)


cdef inline Engine make_winograd_wgrad_engine() noexcept:
    return Engine(sizeof(WinogradWgrad), initialize_winograd_wgrad, NULL, run_winograd_wgrad)

# The bias gradient: the sum of `grad_output` for each filter. It is planned as the weight gradient
# of one tap on a source of ones, so `params.destination` is `grad_output`, and is only read. The
# plan limits a tile to REDUCTION_BLOCK_SIZE vectors per filter.

from ...runtime.engine cimport Engine, ThreadTeam, Workspace
from ..base.accumulation cimport add_elements, add_lane_sums
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Tile, WeightBlock, get_tile, get_weight_block
from ..io.buffers cimport (
    TileBuffer, allocate_scalars, allocate_tile_buffer, copy_tile, get_tile_view,
    supports_vector_access,
)
from ..io.partials cimport (
    Partials, ReductionRound, begin_round, get_merged_partial, initialize_partials, merge_slice,
    run_rounds, write_blocks, write_gradient,
)
from ..io.weight_copy cimport set_all_tap_axes
from ..simd.vectors cimport *

cdef struct BiasGradientState:
    Partials partials
    TileBuffer grad_output
    scalar* accumulators  # of one tile: a lane per filter if channels-last, else a vector


cdef inline vec sum_vectors(
    const scalar* source, Py_ssize_t count, Py_ssize_t element_stride, mask lanes
) noexcept nogil:
    """Sum `count` vectors. Four accumulators hide the latency of an addition."""
    cdef vec a = splat(0), b = a, c = a, d = a
    cdef Py_ssize_t _i
    for _i in range(count // 4):
        a = add(a, load_masked(source, lanes))
        b = add(b, load_masked(source + element_stride, lanes))
        source += 2 * element_stride
        c = add(c, load_masked(source, lanes))
        d = add(d, load_masked(source + element_stride, lanes))
        source += 2 * element_stride
    for _i in range(count % 4):
        a = add(a, load_masked(source, lanes))
        source += element_stride
    return add(add(a, b), add(c, d))


cdef inline flatten_void add_rows(
    scalar* accumulators, const scalar* source, const Py_ssize_t* element_stride, Py_ssize_t width,
    Py_ssize_t filter_count, bint is_channels_last,
) noexcept nogil:
    """Add one row of each filter to its lane (channels-last) or vector of `accumulators`."""
    cdef Py_ssize_t i, vector_count = width // LANES
    cdef vec total
    for i from 0 <= i < (filter_count if is_channels_last else 0) by LANES:
        total = sum_vectors(
            source + i, width, element_stride[WIDTH], make_mask(min(filter_count - i, LANES))
        )
        store(accumulators + i, add(load(accumulators + i), total))
    for i in range(0 if is_channels_last else filter_count):
        total = sum_vectors(source, vector_count, LANES, make_mask(LANES))
        total = add(total, load_masked(source + vector_count * LANES, make_mask(width % LANES)))
        store(accumulators + i * LANES, add(load(accumulators + i * LANES), total))
        source += element_stride[CHANNEL]


cdef inline void accumulate_round(
    void* context, Py_ssize_t task, Py_ssize_t round_index
) noexcept nogil:
    cdef BiasGradientState* state = <BiasGradientState*>context
    cdef const ConvParams* params = state.partials.params
    cdef const LoopNest* loop_nest = params.loop_nest
    cdef ReductionRound round
    if not begin_round(&state.partials, task, round_index, &round):
        return
    cdef Py_ssize_t start = round.block.filter, filter_count = round.block.filters, n, d, h, row
    cdef Tile tile = get_tile(loop_nest, round.start)
    cdef TileBuffer grad_output = state.grad_output
    if supports_vector_access(
        loop_nest, &params.destination, CHANNEL if loop_nest.is_channels_last else WIDTH
    ):
        grad_output = get_tile_view(&params.destination, &tile, start)
    else:
        copy_tile(
            loop_nest, &params.destination, &tile, start, start + filter_count, grad_output.data,
            grad_output.element_stride, False,
        )
    fill_zeros(
        state.accumulators, state.partials.size * (1 if loop_nest.is_channels_last else LANES)
    )
    for n in range(tile.count[BATCH]):
        for d in range(tile.count[DEPTH]):
            for h in range(tile.count[HEIGHT]):
                row = (
                    n * grad_output.element_stride[BATCH] + d * grad_output.element_stride[DEPTH]
                    + h * grad_output.element_stride[HEIGHT]
                )
                add_rows(
                    state.accumulators, grad_output.data + row, grad_output.element_stride,
                    tile.count[WIDTH], filter_count, loop_nest.is_channels_last,
                )
    fill_zeros(round.partial, state.partials.size if round.is_first else 0)
    if loop_nest.is_channels_last:
        add_elements(round.partial, state.accumulators, filter_count)
    else:
        add_lane_sums(round.partial, state.accumulators, filter_count, False)


cdef inline void merge_bias_gradient(
    void* state, Py_ssize_t task, Py_ssize_t _round
) noexcept nogil:
    merge_slice(<Partials*>state, task)


cdef inline void write_bias_gradient(
    void* state, Py_ssize_t index, Py_ssize_t _round
) noexcept nogil:
    cdef const Partials* partials = <Partials*>state
    cdef WeightBlock block = get_weight_block(partials.params.loop_nest, index)
    cdef Region region
    set_all_tap_axes(partials.params.loop_nest, 1, &region)
    region.axes[BATCH] = StridedAxis(block.filters, 1, 0)
    region.axes[CHANNEL] = StridedAxis(1, 1, 0)
    write_gradient(
        partials, get_merged_partial(partials, index), partials.size, region, block.filter, 0
    )


cdef inline void initialize_bias_gradient(
    void* context, const void* raw_params, Workspace* workspace
) noexcept nogil:
    cdef BiasGradientState* state = <BiasGradientState*>context
    cdef const ConvParams* params = <const ConvParams*>raw_params
    initialize_partials(&state.partials, params, workspace, params.loop_nest.filter_block)
    state.grad_output = allocate_tile_buffer(
        &workspace.per_thread, params.loop_nest, params.loop_nest.filter_block,
        params.loop_nest.is_channels_last,
    )
    state.accumulators = allocate_scalars(&workspace.per_thread, state.partials.size * LANES)


cdef inline int run_bias_gradient(void* state, ThreadTeam* team) except -1:
    run_rounds(<Partials*>state, team, accumulate_round)
    return write_blocks(<Partials*>state, team, merge_bias_gradient, write_bias_gradient)


cdef inline Engine make_bias_gradient_engine() noexcept:
    return Engine(sizeof(BiasGradientState), initialize_bias_gradient, NULL, run_bias_gradient)

# Split-K reduction of a weight gradient.
#
# The tiles are partitioned into `split_count` ranges, which depend only on the shape. A task
# accumulates one weight block over one range into its own partial result, `tiles_per_round` tiles
# per round. A later stage adds the partials of each block in a fixed order, so the result does not
# depend on the thread count.

from ...runtime.engine cimport (
    CACHE_LINE_BYTES, Stage, TaskFunction, ThreadTeam, Workspace, run_tasks
)
from ..base.accumulation cimport MAX_REDUCTION_BLOCKS, add_elements, begin_reduction_block
from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport WeightBlock, get_weight_block
from ..io.buffers cimport allocate_scalars
from ..io.weight_copy cimport copy_weights
from ..simd.vectors cimport *

cdef enum:
    MERGE_SLICE_SIZE = 1024  # elements of a partial that one merge task adds

cdef struct Partials:
    const ConvParams* params
    scalar* accumulators
    Py_ssize_t size  # elements per partial
    Py_ssize_t element_stride  # between partials; includes any compensated accumulators
    Py_ssize_t round_count
    scalar* temporary  # per thread; `size` elements

# One round adds one chunk, the products of tiles `start` to `stop`, to `partial`. The first round
# overwrites it.
cdef struct ReductionRound:
    WeightBlock block
    Py_ssize_t start, stop
    scalar* partial
    bint is_first


cdef inline void initialize_partials(
    Partials* partials, const ConvParams* params, Workspace* workspace, Py_ssize_t size
) noexcept nogil:
    cdef const LoopNest* loop_nest = params.loop_nest
    partials.params, partials.size = params, round_up(size, CACHE_LINE_BYTES // sizeof(scalar))
    partials.round_count = ceil_div(
        loop_nest.tile_count, loop_nest.split_count * loop_nest.tiles_per_round
    )
    partials.element_stride = (
        partials.size * (3 if partials.round_count > MAX_REDUCTION_BLOCKS else 1)
    )
    partials.accumulators = allocate_scalars(
        &workspace.shared, loop_nest.block_count * loop_nest.split_count * partials.element_stride
    )
    partials.temporary = allocate_scalars(&workspace.per_thread, partials.size)


cdef inline int run_rounds(
    const Partials* partials, ThreadTeam* team, TaskFunction compute_round
) except -1:
    """Run `compute_round` for every round of every weight block and split."""
    cdef const LoopNest* loop_nest = partials.params.loop_nest
    return team.run(
        team,
        Stage(
            compute_round, loop_nest.block_count * loop_nest.split_count, partials.round_count,
            loop_nest.cycles,
        ),
    )


cdef inline int write_blocks(
    const Partials* partials, ThreadTeam* team, TaskFunction merge, TaskFunction write_block
) except -1:
    """Merge the splits of each block, then write it. `merge` must call `merge_slice`."""
    cdef const LoopNest* loop_nest = partials.params.loop_nest
    cdef double cycles = loop_nest.block_count * partials.size * 4.0 / LANES
    if loop_nest.split_count > 1:
        run_tasks(
            team, merge, loop_nest.block_count * ceil_div(partials.size, MERGE_SLICE_SIZE),
            cycles * loop_nest.split_count,
        )
    return run_tasks(team, write_block, loop_nest.block_count, 3 * cycles)


cdef inline bint begin_round(
    const Partials* partials, Py_ssize_t task, Py_ssize_t round_index, ReductionRound* round
) noexcept nogil:
    """Describe round `round_index` of `task` in `round`, and return whether it has any tiles."""
    cdef const LoopNest* loop_nest = partials.params.loop_nest
    cdef Py_ssize_t split = task // loop_nest.block_count, block = task % loop_nest.block_count
    cdef Py_ssize_t start = loop_nest.tile_count * split // loop_nest.split_count
    cdef Py_ssize_t stop = loop_nest.tile_count * (split + 1) // loop_nest.split_count
    round.block, round.is_first = get_weight_block(loop_nest, block), round_index == 0
    round.start = start + round_index * loop_nest.tiles_per_round
    round.stop = min(round.start + loop_nest.tiles_per_round, stop)
    round.partial = (
        partials.accumulators + (block * loop_nest.split_count + split) * partials.element_stride
    )
    if round.start < stop and partials.element_stride > partials.size:
        begin_reduction_block(
            round.partial, round.partial + partials.size, partials.size, round_index,
            ceil_div(stop - start, loop_nest.tiles_per_round),
        )
    return round.start < stop


cdef inline scalar* get_merged_partial(const Partials* partials, Py_ssize_t block) noexcept nogil:
    return (
        partials.accumulators
        + block * partials.params.loop_nest.split_count * partials.element_stride
    )


cdef inline void merge_slice(const Partials* partials, Py_ssize_t task) noexcept nogil:
    """Add one slice of each later split's partial to the first split's."""
    cdef Py_ssize_t split, slice_count = ceil_div(partials.size, MERGE_SLICE_SIZE)
    cdef Py_ssize_t start = task % slice_count * MERGE_SLICE_SIZE
    cdef scalar* accumulators = get_merged_partial(partials, task // slice_count) + start
    for split in range(1, partials.params.loop_nest.split_count):
        add_elements(
            accumulators, accumulators + split * partials.element_stride,
            min(partials.size - start, MERGE_SLICE_SIZE),
        )


cdef inline void write_gradient(
    const Partials* partials, scalar* accumulators, Py_ssize_t size, Region region,
    Py_ssize_t filter, Py_ssize_t channel,
) noexcept nogil:
    """Write `region` of the gradient, plus any residual.

    The region lies within the first `size` elements of `accumulators`.
    """
    cdef const ConvParams* params = partials.params
    channel %= params.loop_nest.channels
    if params.epilogue.residual.data != NULL:
        fill_zeros(partials.temporary, round_up(size, LANES))
        copy_weights(&params.epilogue.residual, region, filter, channel, partials.temporary, False)
        add_elements(accumulators, partials.temporary, size)
    copy_weights(&params.weight, region, filter, channel, accumulators, True)

# Weight packing for Winograd: the dense engine's panels, the statistics of each, and their filter
# transforms.

from ...runtime.engine cimport ThreadTeam, run_tasks
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..dense.pack cimport DenseForward, count_panel_filters, get_packed_panel, pack_panels
from ..io.convert cimport get_native_format
from ..io.strided_copy cimport read_region
from ..simd.vectors cimport *
from ..winograd.domain cimport ReductionChunk, Subkernel, TransformDomain, get_chunk
from ..winograd.error_check cimport RejectedList
from ..winograd.operand_statistics cimport (
    FilterStatistics, reset_statistics, update_panel_statistics
)
from ..winograd.transforms cimport TransformOperand, get_subkernel_points, transform_to_points

cdef struct WinogradForward:
    DenseForward direct
    TransformDomain domain
    FilterStatistics* statistics
    scalar* cached_weights  # [panel][phase][chunk], if `config.caches_weights`
    Py_ssize_t cached_point_stride  # elements between points
    Py_ssize_t filter_stride  # within a point, which is transposed if `config.has_few_filters`
    scalar* points  # the transformed weights of one chunk
    RejectedList rejected
    Py_ssize_t transformed  # identifies the patch and group in `domain.source`
    bint is_unsupported  # whether `config.rejects_input_statistics` applies to these weights


cdef inline Py_ssize_t count_weight_chunks(const WinogradForward* state) noexcept nogil:
    cdef const LoopNest* loop_nest = state.domain.loop_nest
    return (
        loop_nest.groups * state.direct.panel_count * loop_nest.phase_count
        * state.domain.chunk_count
    )


cdef inline scalar* get_cached_chunk(const WinogradForward* state, Py_ssize_t chunk) noexcept nogil:
    return (
        state.cached_weights + chunk * (state.domain.config.points + 1) * state.cached_point_stride
    )


cdef inline void compute_weight_statistics(
    void* context, Py_ssize_t panel, Py_ssize_t _round
) noexcept nogil:
    cdef const WinogradForward* state = <WinogradForward*>context
    cdef const LoopNest* loop_nest = state.domain.loop_nest
    reset_statistics(state.statistics + panel)
    update_panel_statistics(
        state.statistics + panel, get_packed_panel(&state.direct, panel),
        loop_nest.channels * loop_nest.taps, state.domain.config.width,
        count_panel_filters(&state.direct, panel), True,
    )


cdef inline void transform_filters(
    const WinogradForward* state, Py_ssize_t panel, Py_ssize_t phase, const ReductionChunk* chunk,
    scalar* points,
) noexcept nogil:
    """Write the filter transform of one `chunk` of `panel` and `phase` to `points`."""
    cdef const TransformDomain* domain = &state.domain
    cdef Py_ssize_t width = domain.config.width, channels = domain.loop_nest.channels, i
    cdef Py_ssize_t k = state.direct.phases[phase].start + chunk.channel
    cdef const Subkernel* subkernel
    cdef TransformOperand taps, transformed
    cdef int axis
    taps.element_stride[BATCH] = width
    for i in range(chunk.count):
        subkernel, transformed = chunk.subkernels + i, get_subkernel_points(domain, points, i)
        taps.data = get_packed_panel(&state.direct, panel) + (k + subkernel.tap * channels) * width
        for axis in range(DEPTH, 4):
            taps.element_stride[axis] = subkernel.tap_stride[axis] * channels * width
        transform_to_points(
            domain, True, subkernel.taps, &taps, &transformed, chunk.channels, width // LANES,
            state.statistics + panel,
        )


cdef inline void cache_weight_chunk(
    void* context, Py_ssize_t task, Py_ssize_t _round
) noexcept nogil:
    cdef const WinogradForward* state = <WinogradForward*>context
    cdef const TransformDomain* domain = &state.domain
    cdef const LoopNest* loop_nest = domain.loop_nest
    cdef Py_ssize_t phase = task // domain.chunk_count % loop_nest.phase_count
    cdef ReductionChunk chunk = get_chunk(
        domain, phase, task % domain.chunk_count, loop_nest.channels
    )
    cdef scalar* points = (
        state.points if domain.config.has_few_filters else get_cached_chunk(state, task)
    )
    cdef Region region
    transform_filters(
        state, task // domain.chunk_count // loop_nest.phase_count, phase, &chunk, points
    )
    if domain.config.has_few_filters and chunk.count:
        region.axes[BATCH] = StridedAxis(loop_nest.filters, state.filter_stride, sizeof(scalar))
        region.axes[DEPTH] = StridedAxis(
            domain.config.points + 1, state.cached_point_stride,
            domain.weight_stride * sizeof(scalar),
        )
        region.axes[HEIGHT] = region.axes[WIDTH] = StridedAxis(1, 0, 0)
        region.axes[CHANNEL] = StridedAxis(chunk.count * chunk.channels, 1, sizeof(vec))
        read_region(get_cached_chunk(state, task), <char*>points, &region, get_native_format())


cdef inline int pack_winograd(void* context, ThreadTeam* team) except -1:
    cdef const WinogradForward* state = <WinogradForward*>context
    cdef Py_ssize_t panels = state.domain.loop_nest.groups * state.direct.panel_count
    cdef Py_ssize_t chunk_count = count_weight_chunks(state)
    pack_panels(context, team)
    run_tasks(team, compute_weight_statistics, panels, panels * 500.0)
    if state.domain.config.caches_weights:
        run_tasks(
            team, cache_weight_chunk, chunk_count,
            chunk_count * state.domain.chunk_size * 4.0 / LANES,
        )
    return 0

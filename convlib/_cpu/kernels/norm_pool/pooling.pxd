# Max pooling. Each task computes one row of outputs. Padding is ignored, and NaN propagates.

from libc.math cimport INFINITY

from ...runtime.engine cimport Engine, ThreadTeam, Workspace, run_tasks
from ..base.integers cimport *
from ..base.norm_pool_params cimport NormPoolParams, PoolAxis
from ..norm_pool.pixel_ranges cimport make_channel_mask
from ..simd.vectors cimport *

cdef struct WindowBounds:
    Py_ssize_t start, stop


cdef inline WindowBounds get_window_bounds(const PoolAxis* axis, Py_ssize_t output) noexcept nogil:
    cdef Py_ssize_t start = output * axis.stride - axis.pad_before
    return WindowBounds(max(start, 0), min(start + axis.taps, axis.size))


cdef inline inline_void pool_vectors(
    const NormPoolParams* params, const scalar* source, scalar* destination,
    const WindowBounds* bounds, mask lanes, int vector_count,
) noexcept nogil:
    """`lanes` masks every vector. The maximum magnitude is NaN if any input is NaN."""
    cdef vec largest[4]
    cdef vec magnitudes[4]
    cdef vec value
    cdef const scalar* row
    cdef Py_ssize_t d, h, w
    cdef int v
    for v in range(vector_count):
        largest[v], magnitudes[v] = splat(-INFINITY), splat(0)
    for d in range(bounds[0].start, bounds[0].stop):
        for h in range(bounds[1].start, bounds[1].stop):
            row = source + (d * params.axes[1].size + h) * params.axes[2].size * params.channels
            for w in range(bounds[2].start, bounds[2].stop):
                for v in range(vector_count):
                    value = load_masked(row + w * params.channels + v * LANES, lanes)
                    largest[v] = maximum(largest[v], value)
                    magnitudes[v] = max_magnitude(magnitudes[v], value)
    for v in range(vector_count):
        store_masked(
            destination + v * LANES,
            select_less(splat(-1), magnitudes[v], largest[v], magnitudes[v]), lanes,
        )


cdef inline flatten_void pool_row(void* state, Py_ssize_t task, Py_ssize_t _round) noexcept nogil:
    cdef NormPoolParams params = (<const NormPoolParams**>state)[0][0]
    cdef Py_ssize_t plane = task // params.axes[1].outputs, channels = params.channels, output
    cdef Py_ssize_t channel
    cdef Py_ssize_t tail_start = channels // (4 * LANES) * (4 * LANES)
    cdef const scalar* source = <scalar*>params.source
    cdef scalar* destination = (
        <scalar*>params.destination + task * params.axes[2].outputs * channels
    )
    cdef WindowBounds bounds[3]
    source += plane // params.axes[0].outputs * params.pixel_count * channels
    bounds[0] = get_window_bounds(&params.axes[0], plane % params.axes[0].outputs)
    bounds[1] = get_window_bounds(&params.axes[1], task % params.axes[1].outputs)
    for output in range(params.axes[2].outputs):
        bounds[2] = get_window_bounds(&params.axes[2], output)
        for channel from 0 <= channel < tail_start by 4 * LANES:
            pool_vectors(
                &params, source + channel, destination + channel, bounds, make_mask(LANES), 4
            )
        for channel from tail_start <= channel < channels by LANES:
            pool_vectors(
                &params, source + channel, destination + channel, bounds,
                make_channel_mask(&params, channel), 1,
            )
        destination += channels


cdef inline void initialize_pooling(
    void* state, const void* params, Workspace* _workspace
) noexcept nogil:
    (<const void**>state)[0] = params


cdef inline int run_pooling(void* state, ThreadTeam* team) except -1:
    cdef const NormPoolParams* params = (<const NormPoolParams**>state)[0]
    cdef double cycles = 2.0 * params.image_count * ceil_div(params.channels, LANES)
    cdef int axis
    for axis in range(3):
        cycles *= params.axes[axis].outputs * min(params.axes[axis].taps, params.axes[axis].size)
    return run_tasks(
        team, pool_row, params.image_count * params.axes[0].outputs * params.axes[1].outputs, cycles
    )


cdef inline Engine make_pooling_engine() noexcept:
    return Engine(sizeof(void*), initialize_pooling, NULL, run_pooling)

# Software prefetch of the data that the next task copies.
#
# The loader and the output writer copy in bursts, during which no arithmetic runs. The
# micro-kernels therefore prefetch the cache lines of the next burst while they compute. The stencil
# kernels prefetch a few lines between strips. That would stall the GEMM kernel, which instead
# prefetches one line from a queue per reduction step. It also prefetches its next weights, which
# are usually not in cache when a whole model runs.

from libc.stdint cimport uintptr_t

from ...runtime.engine cimport CACHE_LINE_BYTES
from ..base.accumulation cimport REDUCTION_BLOCK_SIZE
from ..base.integers cimport *
from ..base.tensors cimport *
from ..simd.vectors cimport *

cdef enum:
    STREAM_COUNT = 3  # source, destination and residual
    QUEUE_LINES = 8192
    QUEUE_BYTES = (QUEUE_LINES + REDUCTION_BLOCK_SIZE) * 8

# An iterator over the cache lines of a region of an array, in runs of consecutive lines.
cdef struct PrefetchStream:
    const char* line
    Py_ssize_t remaining_lines  # in the current run; 0 when the stream has ended
    Py_ssize_t line_count  # in all runs
    Py_ssize_t rate  # lines per call of `advance_streams`
    const char* run
    Py_ssize_t run_bytes
    int rank
    StridedAxis axes[5]  # the loops over runs; `element_stride` holds the current index

cdef struct PrefetchQueue:
    const char** lines  # QUEUE_BYTES bytes, or NULL if prefetch is disabled
    const char** next  # NULL when the queue is empty
    const char** end  # REDUCTION_BLOCK_SIZE entries beyond it are readable
    float rate  # lines consumed per reduction step of a register tile
    const char* weights  # the next address of weights to prefetch
    Py_ssize_t weight_rate  # bytes of weights per reduction step, or 0


cdef inline void begin_run(PrefetchStream* stream) noexcept nogil:
    cdef Py_ssize_t offset = <uintptr_t>stream.run % CACHE_LINE_BYTES
    stream.line = stream.run - offset
    stream.remaining_lines = (offset + stream.run_bytes + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES


cdef inline void advance_run(PrefetchStream* stream) noexcept nogil:
    cdef StridedAxis* axis
    cdef int i
    for i in range(stream.rank):
        axis = &stream.axes[i]
        axis.element_stride += 1
        stream.run += axis.byte_stride
        if axis.element_stride < axis.count:
            begin_run(stream)
            return
        stream.run -= axis.count * axis.byte_stride
        axis.element_stride = 0


cdef inline noinline_void initialize_stream(
    PrefetchStream* stream, const char* data, const Region* region, int item_bytes
) noexcept nogil:
    """Set `stream` to the start of `region` at `data`. The element strides are ignored."""
    cdef StridedAxis axes[5]
    cdef StridedAxis axis
    cdef int i, j
    for i in range(5):
        axis = StridedAxis(region.axes[i].count, 0, absolute_value(region.axes[i].byte_stride))
        data += min(region.axes[i].byte_stride, 0) * (axis.count - 1)
        j = i
        while j and axes[j - 1].byte_stride > axis.byte_stride:
            axes[j] = axes[j - 1]
            j -= 1
        axes[j] = axis
    stream.run, stream.run_bytes, stream.rank, stream.line_count = data, item_bytes, 0, 1
    for i in range(5):
        if stream.rank == 0 and axes[i].byte_stride <= stream.run_bytes + CACHE_LINE_BYTES:
            stream.run_bytes += (axes[i].count - 1) * axes[i].byte_stride
        elif axes[i].count > 1:
            stream.axes[stream.rank] = axes[i]
            stream.line_count *= axes[i].count
            stream.rank += 1
    stream.line_count *= stream.run_bytes // CACHE_LINE_BYTES + 1
    begin_run(stream)


cdef inline void reset_streams(PrefetchStream* streams) noexcept nogil:
    cdef int i
    for i in range(STREAM_COUNT):
        streams[i].line_count = streams[i].remaining_lines = streams[i].rate = 0


cdef inline void set_stream_rates(PrefetchStream* streams, Py_ssize_t call_count) noexcept nogil:
    """Distribute the lines of each stream over `call_count` calls of `advance_streams`."""
    cdef int i
    for i in range(STREAM_COUNT):
        streams[i].rate = ceil_div(streams[i].line_count, max(call_count, 1))


cdef inline noinline_void prefetch_lines(PrefetchStream* stream) noexcept nogil:
    cdef Py_ssize_t remaining = stream.rate, count, i
    while remaining and stream.remaining_lines:
        count = min(remaining, stream.remaining_lines)
        for i in range(count):
            prefetch(stream.line + i * CACHE_LINE_BYTES)
        stream.line += count * CACHE_LINE_BYTES
        stream.remaining_lines -= count
        remaining -= count
        if not stream.remaining_lines:
            advance_run(stream)


cdef inline inline_void advance_streams(PrefetchStream* streams) noexcept nogil:
    """Prefetch the next `rate` lines of each stream."""
    cdef int i
    for i in range(STREAM_COUNT):
        if streams[i].remaining_lines:
            prefetch_lines(streams + i)


cdef inline noinline_void fill_queue(
    PrefetchQueue* queue, PrefetchStream* streams, double step_count
) noexcept nogil:
    """Queue the lines of `streams`, to be prefetched over `step_count` reduction steps."""
    cdef const char** lines = queue.lines
    cdef Py_ssize_t line_count = 0, count, i, j
    cdef PrefetchStream* stream
    for j in range(STREAM_COUNT):
        stream = streams + j
        while stream.remaining_lines and line_count < QUEUE_LINES:
            count = min(stream.remaining_lines, QUEUE_LINES - line_count)
            for i in range(count):
                lines[line_count + i] = stream.line + i * CACHE_LINE_BYTES
            line_count += count
            stream.remaining_lines = 0
            advance_run(stream)
    for i in range(REDUCTION_BLOCK_SIZE):
        lines[line_count + i] = <const char*>queue
    queue.next = lines if line_count else NULL
    queue.end = lines + line_count
    queue.rate = min(line_count / step_count, 1)


cdef inline const char** pop_lines(PrefetchQueue* queue, Py_ssize_t step_count) noexcept nogil:
    """Return a list of `step_count` lines to prefetch, or NULL if the queue is empty.

    Successive lists overlap when `queue.rate` is below 1.
    """
    cdef const char** lines = queue.next
    if lines != NULL:
        queue.next += <Py_ssize_t>(step_count * queue.rate) + 1
        if queue.next >= queue.end:
            queue.next = NULL
    return lines

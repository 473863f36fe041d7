# Work stealing. Each thread starts with an equal range of adjacent tasks, which reuse patches and
# access memory sequentially. Successive layers thus assign a thread the same part of their arrays,
# which is still in its cache. A thread that finishes early steals the second half of the largest
# remaining range.

from libc.stdint cimport uint64_t

from .engine cimport CACHE_LINE_BYTES

cdef extern from "_cpu/runtime/runtime.h" nogil:
    uint64_t load_atomically(const uint64_t* address)
    void store_atomically(uint64_t* address, uint64_t value)
    bint compare_and_swap(uint64_t* address, uint64_t expected, uint64_t desired)

cdef enum:
    MAX_TASK_COUNT = 0x7FFFFFFF  # also the mask of a range's first index

# The tasks that are assigned to one thread and have not started.
cdef struct TaskRange:
    uint64_t bounds  # the first index in the low 32 bits, and the end in the high 32 bits
    # The padding prevents false sharing. Processors fetch cache lines in pairs.
    char padding[2 * CACHE_LINE_BYTES - 8]


cdef inline uint64_t pack_bounds(uint64_t first, uint64_t end) noexcept nogil:
    return first | end << 32


cdef inline Py_ssize_t count_remaining(uint64_t bounds) noexcept nogil:
    return (bounds >> 32) - (bounds & MAX_TASK_COUNT)


cdef inline void partition_tasks(
    TaskRange* ranges, int thread_count, uint64_t task_count
) noexcept nogil:
    """The ends are rounded up, so thread 0, which starts first, gets the largest range."""
    cdef int thread
    cdef uint64_t first = 0, end
    for thread in range(thread_count):
        end = (task_count * (thread + 1) + thread_count - 1) // thread_count
        ranges[thread].bounds, first = pack_bounds(first, end), end


cdef inline bint pop_task(TaskRange* tasks, Py_ssize_t* task) noexcept nogil:
    """Remove the first index of `tasks` and store it in `task`. Return False if there is none."""
    cdef uint64_t bounds = load_atomically(&tasks.bounds)
    while count_remaining(bounds) and not compare_and_swap(&tasks.bounds, bounds, bounds + 1):
        bounds = load_atomically(&tasks.bounds)
    task[0] = bounds & MAX_TASK_COUNT
    return count_remaining(bounds) > 0


cdef inline bint steal_tasks(
    TaskRange* ranges, int thread_count, int thief, double threshold
) noexcept nogil:
    """Refill the empty range of thread `thief`. Return False if no range has more than `threshold`
    remaining tasks."""
    cdef uint64_t bounds, largest, first, middle
    cdef int thread, victim = 0
    while True:
        largest = 0
        for thread in range(thread_count):
            bounds = load_atomically(&ranges[thread].bounds)
            if count_remaining(bounds) > count_remaining(largest):
                largest, victim = bounds, thread
        if count_remaining(largest) <= threshold:
            return False
        first = largest & MAX_TASK_COUNT
        middle = first + count_remaining(largest) // 2
        if compare_and_swap(&ranges[victim].bounds, largest, pack_bounds(first, middle)):
            store_atomically(&ranges[thief].bounds, pack_bounds(middle, largest >> 32))
            return True

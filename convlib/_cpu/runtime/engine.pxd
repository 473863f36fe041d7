# The interface between an engine and the scheduler.
#
# Each thread has a copy of the engine's state, which `initialize` fills with pointers into the
# workspace. `pack` and `run` then submit stages of tasks to the thread team. To compute a plan's
# workspace size, the scheduler calls the same three functions in a *dry run*, in which the arenas
# have no memory and no task is executed.

from libc.stdint cimport uintptr_t

cdef extern from "_cpu/runtime/sanitizer.h" nogil:
    enum:
        IS_SANITIZED
    void poison_bytes(const void* start, size_t byte_count)

cdef enum:
    CACHE_LINE_BYTES = 64

# What an engine's `run` returns, unless it raises an exception.
cdef enum RunStatus:
    COMPLETED = 0
    DECLINED = 1  # The configuration does not support the operands' values. No output was written.

cdef struct Arena:
    uintptr_t start  # zero in a dry run
    Py_ssize_t used_bytes

cdef struct Workspace:
    Arena per_thread
    Arena shared  # by the threads of a call
    # Each thread has a copy of small tables, which is faster than reading them from another core's
    # cache. Large tables are shared. `initialize` fills them only if `must_fill_tables` is set.
    Arena tables
    bint must_fill_tables
    Arena packed  # Only `pack` writes it, so later calls can reuse it.

# Executes one round of one task. A task's rounds run in order, each on any thread.
ctypedef void (*TaskFunction)(void* state, Py_ssize_t task, Py_ssize_t round) noexcept nogil

cdef struct Stage:
    TaskFunction function
    Py_ssize_t task_count
    Py_ssize_t round_count
    double cycles  # the estimated cost of all tasks and rounds

cdef struct ThreadTeam:
    int (*run)(ThreadTeam* team, Stage stage) except -1  # returns COMPLETED

cdef struct Engine:
    Py_ssize_t state_bytes  # The state is zeroed before `initialize`.
    void (*initialize)(void* state, const void* params, Workspace* workspace) noexcept nogil
    int (*pack)(void* state, ThreadTeam* team) except -1  # NULL if there are no weights to pack
    int (*run)(void* state, ThreadTeam* team) except -1  # returns a RunStatus


cdef inline void* allocate(Arena* arena, Py_ssize_t byte_count) noexcept nogil:
    """Return a buffer aligned to a cache line. AddressSanitizer poisons the line after it."""
    cdef uintptr_t buffer = arena.start + arena.used_bytes
    byte_count = (byte_count + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES * CACHE_LINE_BYTES
    arena.used_bytes += byte_count + CACHE_LINE_BYTES
    if IS_SANITIZED and arena.start:
        poison_bytes(<void*>(buffer + byte_count), CACHE_LINE_BYTES)
    return <void*>buffer


cdef inline int run_tasks(
    ThreadTeam* team, TaskFunction function, Py_ssize_t task_count, double cycles
) except -1:
    """Run a stage of one round."""
    return team.run(team, Stage(function, task_count, 1, cycles))

"""Runs an engine's stages on OpenMP threads, in a preallocated workspace.

A long stage is divided into slices, and signals are checked between slices.
"""

from cpython.exc cimport PyErr_CheckSignals
from cython.parallel cimport prange
from libc.stdint cimport uintptr_t
from libc.string cimport memcmp, memset

from contextlib import suppress
from contextvars import ContextVar
from queue import Empty, SimpleQueue

import numpy as np

from .contention cimport ContentionState, is_contended, update_contention
from .engine cimport (
    CACHE_LINE_BYTES, COMPLETED, IS_SANITIZED, Arena, Stage, ThreadTeam, Workspace, allocate
)
from .openmp cimport (
    OpenMpRuntime, get_current_runtime, get_thread_count, has_requested_thread_count,
    set_thread_limit,
)
from .work_stealing cimport MAX_TASK_COUNT, TaskRange, partition_tasks, pop_task, steal_tasks

cdef extern from "_cpu/runtime/runtime.h" nogil:
    ctypedef struct FloatMode:
        pass
    void* allocate_on_stack(size_t byte_count)
    long long get_wall_time_ns()
    long long get_thread_time_ns()
    void add_atomically(long long* address, long long value)
    void get_float_mode(FloatMode* mode)
    void set_float_mode(FloatMode* mode)

cnp.import_array()

# Starting and joining a thread takes about 2 microseconds, so each needs more work than that.
cdef double MIN_CYCLES_PER_THREAD = 15e3
# Signals are checked after about this many cycles on each thread.
cdef double SLICE_CYCLES = 2e8
# A shorter stage holds the GIL, because releasing and reacquiring it would cost more.
cdef double MIN_NOGIL_CYCLES = 4e3
# Less work is not stolen, because its data is in the cache of the thread that owns it.
cdef double MIN_STEAL_CYCLES = 1e5
# Reading a thread's CPU time is a system call, which is negligible in a stage of this size.
cdef double MIN_THREAD_CLOCK_CYCLES = 1e7
# The latest call's workspace is cached up to this size, to avoid the page faults of new memory.
cdef Py_ssize_t MAX_CACHED_BYTES = 0 if IS_SANITIZED else 64 << 20
# The documented limit is 16 MiB per thread. The remainder is for the buffers of rewrites.
cdef Py_ssize_t THREAD_BUDGET_BYTES = 12 << 20
cdef Py_ssize_t PAGE_BYTES = 4096
cdef Py_ssize_t MAX_PER_THREAD_TABLE_BYTES = 64 << 10
cdef double SIGNAL_POLL_SECONDS = 0.05  # On Windows, a signal does not end a wait.

# Inside `map_on_threads`, this is the list of exceptions that its threads have raised.
cdef object map_errors = ContextVar("map_errors", default=())
# It has at most one entry. It is a dict because a dict's `pop` and assignment are atomic.
cdef object workspace_cache = {}
cdef ContentionState contention

# The threads and the workspace of one call. The first cache line of each thread's workspace holds
# a flag that is set once the thread's engine state is initialized.
cdef struct ThreadTeamContext:
    ThreadTeam team
    const Engine* engine  # If it is NULL, `params` is the state of every thread.
    const void* params
    int thread_count
    char* per_thread  # the workspace of thread 0
    Py_ssize_t thread_byte_stride
    uintptr_t shared, packed
    Py_ssize_t table_bytes

cdef struct DryRunContext:
    ThreadTeam team
    double useful_thread_count

# A range of a stage's tasks and rounds, which one parallel region executes.
cdef struct StageSlice:
    const ThreadTeamContext* context
    Stage stage
    int thread_count
    const OpenMpRuntime* runtime
    Py_ssize_t task_start, task_stop, round_start, round_stop
    TaskRange* ranges  # one per thread, with indices relative to `task_start`
    double steal_threshold  # in tasks
    bint uses_thread_clock  # If set, `busy_ns` excludes the time for which a thread is descheduled.
    FloatMode float_mode  # of the calling thread
    long long busy_ns  # the total time for which the threads ran tasks


cdef inline double count_useful_threads(Stage stage) noexcept nogil:
    return max(min(stage.cycles / MIN_CYCLES_PER_THREAD, <double>stage.task_count), 1)


cdef int record_stage(ThreadTeam* team, Stage stage) except -1:
    cdef DryRunContext* dry_run = <DryRunContext*>team
    dry_run.useful_thread_count = max(dry_run.useful_thread_count, count_useful_threads(stage))
    return COMPLETED


cdef ResourceRequirements query_workspace(const Engine* engine, const void* params) except *:
    """Measure the memory and the parallelism of `engine` on `params` in a dry run."""
    cdef bytearray memory = bytearray(engine.state_bytes)
    cdef char* state = memory
    cdef DryRunContext dry_run = DryRunContext(ThreadTeam(record_stage), 1)
    cdef Workspace workspace = Workspace(
        Arena(0, CACHE_LINE_BYTES), Arena(0, 0), Arena(0, 0), False, Arena(0, 0)
    )
    allocate(&workspace.per_thread, engine.state_bytes)
    engine.initialize(state, params, &workspace)
    if engine.pack != NULL:
        engine.pack(state, &dry_run.team)
    engine.run(state, &dry_run.team)
    cdef Py_ssize_t table_bytes = workspace.tables.used_bytes
    if table_bytes <= MAX_PER_THREAD_TABLE_BYTES:
        workspace.per_thread.used_bytes += table_bytes
    else:
        workspace.shared.used_bytes += table_bytes
    # A thread gets whole pages, so that the hardware prefetcher stays out of the next workspace.
    cdef Py_ssize_t page_count = (workspace.per_thread.used_bytes + PAGE_BYTES - 1) // PAGE_BYTES
    return ResourceRequirements(
        page_count * PAGE_BYTES, workspace.shared.used_bytes, workspace.packed.used_bytes,
        table_bytes, dry_run.useful_thread_count, 0,
    )


cdef Py_ssize_t get_workspace_bytes(
    const ResourceRequirements* requirements, int thread_count
) noexcept:
    """The size includes one page for alignment."""
    return (
        PAGE_BYTES + thread_count * requirements.per_thread_bytes + requirements.shared_bytes
        + requirements.packed_bytes
    )


cdef Py_ssize_t get_excess_bytes(const ResourceRequirements* requirements) noexcept:
    """Return by how much the workspace of a single-threaded call exceeds its budget, or zero."""
    cdef Py_ssize_t budget_bytes = THREAD_BUDGET_BYTES + requirements.extra_budget_bytes
    return max(get_workspace_bytes(requirements, 1) - budget_bytes, 0)


cdef int choose_thread_count(const ResourceRequirements* requirements) except -1:
    """If each thread needs more than THREAD_BUDGET_BYTES, as for a very large filter, fewer run."""
    if requirements.useful_thread_count < 2:
        return 1
    cdef int thread_count = get_thread_count()
    cdef double capacity_bytes = (
        <double>thread_count * THREAD_BUDGET_BYTES + requirements.extra_budget_bytes
        - get_workspace_bytes(requirements, 0)
    )
    cdef double fitting_count = capacity_bytes / requirements.per_thread_bytes
    return <int>max(min(requirements.useful_thread_count, thread_count, fitting_count), 1)


cdef void* get_thread_state(const ThreadTeamContext* context, int thread) noexcept nogil:
    """Return the engine state of `thread`, and initialize it on first use. Thread 0 fills the
    shared tables, so its state must be requested first."""
    if context.engine == NULL:
        return <void*>context.params
    cdef char* memory = context.per_thread + thread * context.thread_byte_stride
    cdef bint has_per_thread_tables = context.table_bytes <= MAX_PER_THREAD_TABLE_BYTES
    cdef Workspace workspace = Workspace(
        Arena(<uintptr_t>memory, CACHE_LINE_BYTES), Arena(context.shared, 0), Arena(0, 0),
        has_per_thread_tables or thread == 0, Arena(context.packed, 0),
    )
    cdef void* state = allocate(&workspace.per_thread, context.engine.state_bytes)
    cdef Arena* table_arena = &workspace.per_thread if has_per_thread_tables else &workspace.shared
    workspace.tables.start = table_arena.start + table_arena.used_bytes
    table_arena.used_bytes += context.table_bytes
    if not memory[0]:
        memory[0] = True
        memset(state, 0, context.engine.state_bytes)
        context.engine.initialize(state, context.params, &workspace)
    return state


cdef inline void execute_tasks(
    const StageSlice* part, void* state, Py_ssize_t task_start, Py_ssize_t task_stop
) noexcept nogil:
    cdef Py_ssize_t task, round
    for task in range(task_start, task_stop):
        for round in range(part.round_start, part.round_stop):
            part.stage.function(state, task, round)


cdef inline void drain_range(const StageSlice* part, void* state, int thread) noexcept nogil:
    cdef Py_ssize_t task
    while pop_task(part.ranges + thread, &task):
        execute_tasks(part, state, part.task_start + task, part.task_start + task + 1)


cdef void run_worker(void* shared_part) noexcept nogil:
    """The body of the parallel region that executes the StageSlice at `shared_part`."""
    cdef StageSlice part = (<StageSlice*>shared_part)[0]
    cdef int thread = part.runtime.get_thread_index()
    cdef void* state = get_thread_state(part.context, thread)
    cdef long long start_ns = get_thread_time_ns() if part.uses_thread_clock else get_wall_time_ns()
    # Rounding and flush-to-zero are set per thread, and results must not depend on the thread.
    cdef FloatMode saved_mode
    get_float_mode(&saved_mode)
    cdef bint must_switch_mode = memcmp(&saved_mode, &part.float_mode, sizeof(FloatMode))
    if must_switch_mode:
        set_float_mode(&part.float_mode)
    drain_range(&part, state, thread)
    while steal_tasks(part.ranges, part.thread_count, thread, part.steal_threshold):
        drain_range(&part, state, thread)
    if must_switch_mode:
        set_float_mode(&saved_mode)
    cdef long long stop_ns = get_thread_time_ns() if part.uses_thread_clock else get_wall_time_ns()
    add_atomically(&(<StageSlice*>shared_part).busy_ns, stop_ns - start_ns)


cdef void run_slice(StageSlice* part) noexcept nogil:
    cdef int thread, _thread
    if part.thread_count == 1:
        execute_tasks(part, get_thread_state(part.context, 0), part.task_start, part.task_stop)
        return
    part.ranges = <TaskRange*>allocate_on_stack(part.thread_count * sizeof(TaskRange))
    partition_tasks(part.ranges, part.thread_count, part.task_stop - part.task_start)
    get_float_mode(&part.float_mode)
    if part.runtime.run_parallel != NULL:
        part.runtime.run_parallel(run_worker, part, part.thread_count, 0)
    else:
        for _thread in prange(part.thread_count, schedule="static", num_threads=part.thread_count):
            run_worker(part)
    for thread in range(part.thread_count):  # OpenMP may have started fewer threads.
        drain_range(part, get_thread_state(part.context, 0), thread)


cdef void run_slice_adaptively(StageSlice part) noexcept:
    """Use one thread during a contention backoff, unless the user has requested a thread count."""
    cdef bint is_adaptive = part.thread_count > 1 and not has_requested_thread_count()
    cdef long long start_ns = get_wall_time_ns() if is_adaptive else 0, stop_ns = 0
    # The upper bound ends the backoff if the clock is set back.
    if is_adaptive and 0 < contention.resume_at_ns - start_ns <= contention.backoff_ns:
        part.thread_count, is_adaptive = 1, False
    part.busy_ns = 0
    part.uses_thread_clock = is_adaptive and (
        part.stage.cycles > MIN_THREAD_CLOCK_CYCLES or is_contended(&contention)
    )
    with nogil:
        run_slice(&part)
        stop_ns = get_wall_time_ns() if is_adaptive else 0
    if is_adaptive:
        update_contention(&contention, part.thread_count, part.busy_ns, start_ns, stop_ns)


cdef int run_stage(ThreadTeam* team, Stage stage) except -1:
    cdef Py_ssize_t task, round, slice_tasks = stage.task_count, slice_rounds = stage.round_count
    cdef StageSlice part
    part.context, part.stage = <ThreadTeamContext*>team, stage
    # libgomp terminates the workers that a smaller team omits, so a stage uses all threads or one.
    part.thread_count = part.context.thread_count if count_useful_threads(stage) >= 2 else 1
    if stage.cycles < MIN_NOGIL_CYCLES:
        part.round_start, part.round_stop = 0, stage.round_count
        execute_tasks(&part, get_thread_state(part.context, 0), 0, stage.task_count)
        return COMPLETED
    part.runtime = get_current_runtime()
    cdef double fraction = SLICE_CYCLES * part.thread_count / stage.cycles  # of the stage
    if fraction < 1:
        slice_tasks = <Py_ssize_t>min(
            max(fraction * stage.task_count * stage.round_count, part.thread_count),
            stage.task_count,
        )
        slice_rounds = <Py_ssize_t>max(fraction * stage.round_count, 1)
    slice_tasks = min(slice_tasks, MAX_TASK_COUNT)
    part.steal_threshold = (
        MIN_STEAL_CYCLES * stage.task_count * stage.round_count / (stage.cycles * slice_rounds)
    )
    for task from 0 <= task < stage.task_count by slice_tasks:
        for round from 0 <= round < stage.round_count by slice_rounds:
            part.task_start, part.task_stop = task, min(task + slice_tasks, stage.task_count)
            part.round_start, part.round_stop = round, min(round + slice_rounds, stage.round_count)
            run_slice_adaptively(part)
            PyErr_CheckSignals()
            if map_errors.get():
                raise InterruptedError("another thread of map_on_threads has failed")
    return COMPLETED


cdef void map_items(void* state, Py_ssize_t task, Py_ssize_t _round) noexcept with gil:
    """One thread's part of `map_on_threads`. Task 0 runs on the calling thread, the only one that
    receives signals, so it keeps checking for them until every item is complete."""
    function, items, results, errors, pending, completed = <tuple>state
    cdef int previous_limit = set_thread_limit(1)
    try:
        token = map_errors.set(errors)
        try:
            while not errors and (index := next(pending, None)) is not None:
                results[index] = function(items[index])
                completed.put(index)
            remaining_count = 0 if task else len(items)
            while remaining_count and not errors:
                with suppress(Empty):
                    completed.get(timeout=SIGNAL_POLL_SECONDS)
                    remaining_count -= 1
                PyErr_CheckSignals()
        finally:
            map_errors.reset(token)
    except BaseException as error:
        errors.append(error)
    set_thread_limit(previous_limit)


def map_on_threads(function, list items, int thread_count):
    """Return `function(item)` for each item, computed on `thread_count` OpenMP threads.

    Kernels that `function` calls use one thread each. There is a speedup only if `function`
    releases the GIL. The first exception, such as a `KeyboardInterrupt`, stops the other threads
    after the current slices of their kernels, and is raised here.
    """
    thread_count = min(thread_count, len(items))
    if thread_count == 1:
        return [function(item) for item in items]
    cdef list results = [None] * len(items), errors = []
    pending = iter(list(range(len(items))))
    cdef tuple state = (function, items, results, errors, pending, SimpleQueue())
    cdef ThreadTeamContext context = ThreadTeamContext(
        ThreadTeam(NULL), NULL, <void*>state, thread_count, NULL, 0, 0, 0, 0
    )
    cdef StageSlice part
    part.context, part.thread_count, part.runtime = &context, thread_count, get_current_runtime()
    part.stage = Stage(map_items, thread_count, 1, 0)
    part.task_start, part.task_stop, part.round_start, part.round_stop = 0, thread_count, 0, 1
    part.steal_threshold, part.uses_thread_clock = MAX_TASK_COUNT, False
    with nogil:
        run_slice(&part)
    if errors:
        errors.sort(key=lambda error: isinstance(error, Exception))  # Interrupts come first.
        del errors[1:]
        raise errors.pop()
    return results


cdef cnp.ndarray acquire_workspace(Py_ssize_t byte_count):
    cdef cnp.ndarray workspace = workspace_cache.pop(None, None)
    if workspace is not None and cnp.PyArray_DIM(workspace, 0) >= byte_count:
        return workspace
    workspace = None  # The cached array is freed before a larger one is allocated.
    # Kernels compute on unused lanes, where uninitialized subnormal values would be slow.
    return np.zeros(byte_count, np.uint8)


cdef cnp.ndarray allocate_packed_buffer(const ResourceRequirements* requirements):
    return np.zeros(PAGE_BYTES + requirements.packed_bytes, np.uint8)


cdef inline uintptr_t align_to_page(cnp.ndarray memory) noexcept:
    cdef uintptr_t start = <uintptr_t>cnp.PyArray_BYTES(memory)
    return start + -start % PAGE_BYTES


cdef int run_engine(
    const Engine* engine, const void* params, ResourceRequirements requirements, int flags,
    cnp.ndarray workspace, cnp.ndarray packed,
) except -1:
    """Execute the engine's functions that `flags` selects, and return a RunStatus.

    The size of `workspace` limits the thread count. If it is None or too small for one thread, an
    internal workspace is used. `packed` comes from `allocate_packed_buffer`; if it is None, the
    packed weights are part of the workspace.
    """
    requirements.packed_bytes *= packed is None
    cdef int thread, thread_count = choose_thread_count(&requirements), status = COMPLETED
    cdef Py_ssize_t thread_bytes = requirements.per_thread_bytes
    cdef Py_ssize_t common_bytes = get_workspace_bytes(&requirements, 0)
    cdef Py_ssize_t capacity_bytes = 0 if workspace is None else cnp.PyArray_DIM(workspace, 0)
    cdef bint is_internal = capacity_bytes < common_bytes + thread_bytes
    if not is_internal:
        thread_count = min(thread_count, (capacity_bytes - common_bytes) // thread_bytes)
    if is_internal or IS_SANITIZED:
        workspace = acquire_workspace(common_bytes + thread_count * thread_bytes)
    # If the array is large enough, it is divided evenly. A thread's workspace then has the same
    # address in every call, and so is in no other core's cache.
    cdef Py_ssize_t byte_stride = (cnp.PyArray_DIM(workspace, 0) // PAGE_BYTES - 1) // thread_count
    cdef uintptr_t start = align_to_page(workspace), shared = start + thread_bytes
    byte_stride *= PAGE_BYTES
    if byte_stride < common_bytes + thread_bytes:
        byte_stride, shared = thread_bytes, start + thread_count * thread_bytes
    cdef ThreadTeamContext context = ThreadTeamContext(
        ThreadTeam(run_stage), engine, params, thread_count, <char*>start, byte_stride, shared,
        shared + requirements.shared_bytes if packed is None else align_to_page(packed),
        requirements.table_bytes,
    )
    for thread in range(thread_count):
        context.per_thread[thread * byte_stride] = False
    if flags & PACK and engine.pack != NULL:
        engine.pack(get_thread_state(&context, 0), &context.team)
    if flags & RUN:
        status = engine.run(get_thread_state(&context, 0), &context.team)
    if is_internal and cnp.PyArray_DIM(workspace, 0) <= MAX_CACHED_BYTES:
        workspace_cache[None] = workspace
    return status

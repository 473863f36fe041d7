# Detects CPU contention. On a loaded machine, a parallel region waits whole time slices for a
# descheduled thread, and is slower than one thread. The *loss* of a region is its wall time minus
# the total time for which its threads ran tasks. When the accumulated loss exceeds a budget, calls
# fall back to one thread for a period that doubles on each repetition.

cdef enum:
    LOSS_BUDGET_NS_PER_THREAD = 10_000_000
    MAX_BACKOFF_NS_PER_THREAD = 400_000_000
    MIN_BACKOFF_NS = 100_000_000
    # The loss of one region is capped, because the process may have been suspended during it.
    MAX_REGION_LOSS_NS = 8_000_000
    # The budget that remains after a backoff. It exceeds MAX_REGION_LOSS_NS, because a worker that
    # wakes may start on an occupied core.
    RETRY_BUDGET_NS = 10_000_000
    CONTENDED_LOSS_NS = 1_000_000
    # `loss_ns` decreases by elapsed_ns / LOSS_DECAY_DIVISOR, so a sustained parallel overhead of up
    # to 2% of wall time does not trigger the single-thread fallback.
    LOSS_DECAY_DIVISOR = 50

# The initial state is all zeros.
cdef struct ContentionState:
    long long loss_ns  # accumulated
    long long backoff_ns  # the latest backoff period, or zero if `loss_ns` has since reached zero
    long long updated_at_ns
    long long resume_at_ns  # Calls use one thread until this time.


cdef inline bint is_contended(const ContentionState* state) noexcept nogil:
    """Whether the recent loss exceeds that of small regions on an idle machine."""
    return state.loss_ns > CONTENDED_LOSS_NS


cdef inline void update_contention(
    ContentionState* state, int thread_count, long long busy_ns, long long start_ns,
    long long stop_ns,
) noexcept nogil:
    """Record a region from `start_ns` to `stop_ns`, with a total task time of `busy_ns`."""
    cdef long long loss_budget_ns = <long long>LOSS_BUDGET_NS_PER_THREAD * thread_count
    cdef long long elapsed_ns = max(stop_ns - max(state.updated_at_ns, state.resume_at_ns), 0)
    state.loss_ns -= elapsed_ns // LOSS_DECAY_DIVISOR
    state.updated_at_ns = stop_ns
    state.loss_ns += min(stop_ns - start_ns - busy_ns, <long long>MAX_REGION_LOSS_NS)
    if state.loss_ns <= 0:
        state.loss_ns = state.backoff_ns = 0
    elif state.loss_ns > loss_budget_ns:
        state.backoff_ns = min(
            max(2 * state.backoff_ns, <long long>MIN_BACKOFF_NS),
            <long long>MAX_BACKOFF_NS_PER_THREAD * thread_count,
        )
        state.loss_ns = loss_budget_ns - RETRY_BUDGET_NS
        state.resume_at_ns = stop_ns + state.backoff_ns

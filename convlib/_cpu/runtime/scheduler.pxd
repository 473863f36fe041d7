cimport numpy as cnp

from .engine cimport Engine

# The result of an engine's dry run.
cdef struct ResourceRequirements:
    Py_ssize_t per_thread_bytes, shared_bytes, packed_bytes
    # Small tables are included in `per_thread_bytes`, and large ones in `shared_bytes`.
    Py_ssize_t table_bytes
    double useful_thread_count
    Py_ssize_t extra_budget_bytes  # workspace that a call may use beyond the per-thread budget

# Flags that select which of an engine's functions a call executes.
cdef enum EngineFlags:
    PACK = 1
    RUN = 2

cdef ResourceRequirements query_workspace(const Engine* engine, const void* params) except *
cdef int choose_thread_count(const ResourceRequirements* requirements) except -1
cdef Py_ssize_t get_workspace_bytes(
    const ResourceRequirements* requirements, int thread_count
) noexcept
cdef Py_ssize_t get_excess_bytes(const ResourceRequirements* requirements) noexcept
cdef cnp.ndarray allocate_packed_buffer(const ResourceRequirements* requirements)
cdef int run_engine(
    const Engine* engine, const void* params, ResourceRequirements requirements, int flags,
    cnp.ndarray workspace, cnp.ndarray packed,
) except -1

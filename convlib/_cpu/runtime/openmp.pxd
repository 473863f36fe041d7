# The body of a parallel region, which each of its threads calls once.
ctypedef void (*RegionFunction)(void* data) noexcept nogil

cdef extern from "_cpu/runtime/runtime.h" nogil:
    ctypedef struct OpenMpRuntime:
        void (*run_parallel)(
            RegionFunction function, void* data, int thread_count, int flags
        ) noexcept nogil
        int (*get_thread_index)() noexcept nogil
        int (*get_max_threads)()
        int (*get_processor_count)()
        int (*pause)(int kind)
        bint is_llvm

cdef const OpenMpRuntime* get_current_runtime() except NULL
cpdef int set_thread_limit(int thread_count) noexcept
cpdef int get_thread_count() except -1
cdef bint has_requested_thread_count() noexcept

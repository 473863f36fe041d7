# Selects the OpenMP runtime, the thread count and the instruction sets of a call.
#
# Wheels bundle OpenMP, so a process may hold several runtimes. Idle workers spin for milliseconds,
# so two runtimes that alternate run three times slower than one. convlib therefore uses the first
# of these that exists: the runtime in the global symbol namespace, where PyTorch loads its own;
# scikit-learn's; the one that convlib was linked with. It never changes another library's runtime.

import os
import sys
import threading
from importlib.util import find_spec

from cpython.object cimport PyObject

cdef extern from "Python.h":
    PyObject* PyImport_GetModuleDict()

cdef extern from "_cpu/runtime/runtime.h" nogil:
    enum:
        HAS_OPENMP
        PAUSE_SOFT
    int detect_simd_level()
    const OpenMpRuntime linked_runtime
    bint find_runtime(const char* library_path, OpenMpRuntime* runtime)
    int thread_limit

cdef OpenMpRuntime global_runtime, host_runtime
cdef const OpenMpRuntime* selected_runtime = &linked_runtime
cdef Py_ssize_t known_module_count = 0  # len(sys.modules) at the latest search for a runtime
cdef str host_module_name = None
cdef int requested_thread_count = 0
cdef int default_thread_count = 1
cdef int quota_thread_count = 0
cdef int pytorch_thread_count = 0  # when `requested_thread_count` was set; zero if unknown
cdef bint has_dead_workers = False

has_openmp = bool(HAS_OPENMP)
INSTRUCTION_SETS = ("baseline", "avx2", "avx512", "avx512bf16")


cdef const OpenMpRuntime* get_current_runtime() except NULL:
    """The search is repeated after any import. It never overwrites a struct that is in use."""
    global known_module_count, selected_runtime
    cdef dict modules = <dict>PyImport_GetModuleDict()
    if len(modules) == known_module_count or selected_runtime == &global_runtime:
        return selected_runtime
    known_module_count = len(modules)
    if find_runtime(NULL, &global_runtime):
        selected_runtime = &global_runtime
    elif selected_runtime == &linked_runtime:
        path = getattr(modules.get(host_module_name), "__file__", None)
        if path and find_runtime(os.fsencode(path), &host_runtime):
            selected_runtime = &host_runtime
    return selected_runtime


def share_threads_with(str module_name):
    """Use the runtime of this extension module once it is imported, unless a global one exists."""
    global host_module_name, known_module_count
    host_module_name, known_module_count = module_name, 0


def set_thread_counts(int requested_count, int default_count, int quota_count):
    """`requested_count` comes from `set_num_threads` and `quota_count` from the container; each is
    zero if unset. `default_count` is what OpenMP reports when nothing limits it.
    """
    global requested_thread_count, default_thread_count, quota_thread_count, pytorch_thread_count
    requested_thread_count, default_thread_count = requested_count, default_count
    quota_thread_count = quota_count
    pytorch_thread_count = query_pytorch_thread_count() if requested_count else 0


cdef int query_pytorch_thread_count() except -1:
    """Return PyTorch's count for the process, or zero before it is imported. The query runs on a
    new thread, because threadpoolctl may have limited the calling one."""
    get_count = getattr(sys.modules.get("torch"), "get_num_threads", None)
    if get_count is None:
        return 0
    counts = []
    thread = threading.Thread(target=lambda: counts.append(get_count()))
    thread.start()
    thread.join()
    return counts[0]


cpdef int set_thread_limit(int thread_count) noexcept:
    """Limit the calls that this thread makes to `thread_count`, and return the previous limit."""
    global thread_limit
    previous_limit, thread_limit = thread_limit, thread_count
    return previous_limit


cpdef int get_thread_count() except -1:
    """Return the number of threads that a call from this thread may use now."""
    global pytorch_thread_count
    if has_dead_workers:
        return 1
    cdef int thread_count = get_current_runtime().get_max_threads()
    cdef int linked_count = linked_runtime.get_max_threads()
    # A limit that was set before the current runtime was loaded still applies.
    if linked_count < default_thread_count:
        thread_count = min(thread_count, linked_count)
    if requested_thread_count and HAS_OPENMP:
        # PyTorch lowers OpenMP's count to the physical cores by default, which is not a limit.
        pytorch_thread_count = pytorch_thread_count or query_pytorch_thread_count()
        if thread_count >= default_thread_count or thread_count == pytorch_thread_count:
            thread_count = requested_thread_count
        thread_count = min(thread_count, requested_thread_count)
    elif quota_thread_count:
        thread_count = min(thread_count, quota_thread_count, linked_runtime.get_processor_count())
    return min(thread_count, thread_limit)


cdef bint has_requested_thread_count() noexcept:
    return requested_thread_count != 0


def get_kernel_module_name(str instruction_set, int scalar_bits):
    return f"convlib._cpu.kernels.{instruction_set.removesuffix('bf16')}_f{scalar_bits}"


def list_instruction_sets():
    """Return the instruction sets that were built and that the processor supports, fastest last."""
    names = INSTRUCTION_SETS[:1 + detect_simd_level()]
    return [name for name in names if find_spec(get_kernel_module_name(name, 32))]


def get_processor_count():
    return linked_runtime.get_processor_count()


def prepare_for_fork():
    """Stop libgomp's workers. A forked child does not inherit them, and would wait for them."""
    cdef const OpenMpRuntime* runtime = get_current_runtime()
    if not runtime.is_llvm:
        runtime.pause(PAUSE_SOFT)
    if not linked_runtime.is_llvm:
        linked_runtime.pause(PAUSE_SOFT)


def reset_after_fork():
    """Limit the child to one thread if KMP_INIT_AT_FORK disables the fork handlers of LLVM's
    runtime. Importing scikit-learn sets that variable, and child processes inherit it."""
    global has_dead_workers
    if selected_runtime.is_llvm and os.environ.get("KMP_INIT_AT_FORK", "").upper() == "FALSE":
        has_dead_workers = True

/* Compiler builtins and OpenMP entry points, with stubs for a build without OpenMP. */
#ifndef CONVLIB_RUNTIME_H
#define CONVLIB_RUNTIME_H

#include <limits.h>

#include "processor.h"
#include "system.h"

/* The entry points that the OpenMP runtimes of GCC, LLVM and Intel all export. For the linked
 * runtime, `run_parallel` is NULL, and Cython's `prange` opens the regions. */
typedef struct {
    void (*run_parallel)(void (*function)(void *), void *data, unsigned thread_count, unsigned flags);
    int (*get_thread_index)(void);
    int (*get_max_threads)(void);
    int (*get_processor_count)(void);
    int (*pause)(int kind);
    int is_llvm; /* also set for Intel's runtime, which shares LLVM's code */
} OpenMpRuntime;

enum { PAUSE_SOFT = 1 }; /* omp_pause_soft */

static _Thread_local __attribute__((unused)) int thread_limit = INT_MAX;

#define allocate_on_stack __builtin_alloca
#define load_atomically(address) __atomic_load_n(address, __ATOMIC_RELAXED)
#define store_atomically(address, value) __atomic_store_n(address, value, __ATOMIC_RELAXED)
#define compare_and_swap(address, expected, desired) \
    __sync_bool_compare_and_swap(address, expected, desired)
#define add_atomically(address, value) __atomic_fetch_add(address, value, __ATOMIC_RELAXED)

#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1

#ifdef __clang__
#define IS_LLVM 1
#else
#define IS_LLVM 0
#endif

/* LLVM's runtime counts the processors once, and misses a later change of affinity. */
static int get_linked_processor_count(void) {
    const int allowed_count = IS_LLVM && !omp_get_proc_bind() ? count_allowed_processors() : 0;
    return allowed_count ? allowed_count : omp_get_num_procs();
}

static int pause_linked_runtime(int kind) { return omp_pause_resource_all(kind); }

static const OpenMpRuntime linked_runtime = {
    NULL, omp_get_thread_num, omp_get_max_threads, get_linked_processor_count, pause_linked_runtime,
    IS_LLVM};

/* Fills `runtime` from the loaded library at `library_path`, or from the global namespace if that
 * is NULL, and returns whether it is usable. Under OMP_PROC_BIND, a runtime that was loaded after
 * another detects a single core, and is rejected. */
static int find_runtime(const char *library_path, OpenMpRuntime *runtime) {
    void *handle = find_loaded_library(library_path);
    if (!handle) return 0;
    const int has_all_symbols =
        (runtime->run_parallel = find_symbol(handle, "GOMP_parallel")) &&
        (runtime->get_thread_index = find_symbol(handle, "omp_get_thread_num")) &&
        (runtime->get_max_threads = find_symbol(handle, "omp_get_max_threads")) &&
        (runtime->get_processor_count = find_symbol(handle, "omp_get_num_procs")) &&
        (runtime->pause = find_symbol(handle, "omp_pause_resource_all"));
    runtime->is_llvm = find_symbol(handle, "kmp_get_blocktime") != NULL;
    return has_all_symbols && runtime->get_processor_count() >= get_linked_processor_count();
}
#else
#define HAS_OPENMP 0
#define find_runtime(library_path, runtime) 0
static int return_one(void) { return 1; }
static int skip_pause(int kind) { return 0; }
static const OpenMpRuntime linked_runtime = {NULL, NULL, return_one, return_one, skip_pause, 0};
#endif

#endif

/* The C code that depends on the operating system. system.py has the Python code. */
#ifndef CONVLIB_SYSTEM_H
#define CONVLIB_SYSTEM_H

#include <time.h>

static inline long long convert_to_ns(struct timespec time) {
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

#ifdef _WIN32
static inline long long get_wall_time_ns(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return convert_to_ns(now);
}
/* Windows measures a thread's CPU time only in ticks of many milliseconds. */
#define get_thread_time_ns get_wall_time_ns
/* The OpenMP libraries of Windows lack GCC's entry points, so none can be shared. */
#define find_loaded_library(path) NULL
#define find_symbol(library, name) NULL
#else
#include <dlfcn.h>
static inline long long read_clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return convert_to_ns(now);
}
#define get_wall_time_ns() read_clock_ns(CLOCK_MONOTONIC)
#define get_thread_time_ns() read_clock_ns(CLOCK_THREAD_CPUTIME_ID)
#define find_loaded_library(path) dlopen(path, RTLD_LAZY | RTLD_NOLOAD)
#define find_symbol dlsym
#endif

/* Returns the number of processors in this thread's affinity mask, or zero if it is unknown. */
#ifdef __linux__
#include <sched.h>
static inline int count_allowed_processors(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) ? 0 : CPU_COUNT(&allowed);
}
#else
#define count_allowed_processors() 0
#endif

#endif

/* A fault-injecting allocator for LD_PRELOAD on glibc. Once `remaining_allocations` reaches zero,
 * every request for a page or more fails. Smaller ones, such as Python objects, always succeed. */
#include <errno.h>
#include <stddef.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_memalign(size_t, size_t);

long remaining_allocations = -1, failure_count = 0;

static int should_fail(size_t size) {
    if (size < 4096 || remaining_allocations < 0) return 0;
    if (remaining_allocations) return remaining_allocations--, 0;
    errno = ENOMEM;
    return ++failure_count;
}

void *malloc(size_t size) { return should_fail(size) ? NULL : __libc_malloc(size); }

void *calloc(size_t count, size_t size) {
    return should_fail(count * size) ? NULL : __libc_calloc(count, size);
}

void *aligned_alloc(size_t alignment, size_t size) {
    return should_fail(size) ? NULL : __libc_memalign(alignment, size);
}

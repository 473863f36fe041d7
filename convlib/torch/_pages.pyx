"""Huge pages for results, to reduce page faults. PyTorch's allocator does not request them."""

cimport numpy as cnp

cdef extern from *:
    """
    #ifdef __linux__
    #include <sys/mman.h>
    #include <unistd.h>
    static void advise_huge_pages(char* start, size_t bytes) {
        size_t skipped = -(size_t)start % (size_t)sysconf(_SC_PAGESIZE);
        madvise(start + skipped, bytes - skipped, MADV_HUGEPAGE);
    }
    #else
    static void advise_huge_pages(char* start, size_t bytes) {}
    #endif
    """
    void advise_huge_pages(char* start, size_t bytes)

cnp.import_array()

# NumPy uses the same threshold: a block of 4 MiB always contains an aligned 2 MiB page.
cdef Py_ssize_t MIN_ADVISED_BYTES = 4 << 20


def prefer_huge_pages(cnp.ndarray array not None):
    """Request huge pages for `array`, which must be dense. Call this before writing to it."""
    cdef Py_ssize_t size_bytes = cnp.PyArray_NBYTES(array)
    if size_bytes >= MIN_ADVISED_BYTES:
        advise_huge_pages(cnp.PyArray_BYTES(array), size_bytes)

# Declarations of boundary.h, which maps padded coordinates to source indices.

from ..base.integers cimport *

cdef extern from "_common/boundary.h" nogil:
    enum:
        MODE_ZEROS
        OUTSIDE
    ctypedef struct IndexRun:
        long long index, direction, length
    IndexRun map_boundary_run(long long coordinate, long long size, int mode)


cdef inline IndexRun map_strided_run(
    Py_ssize_t coordinate, Py_ssize_t spacing, Py_ssize_t size, int mode, Py_ssize_t max_length
) noexcept nogil:
    """Apply `map_boundary_run` to at most `max_length` coordinates that are `spacing` apart."""
    cdef IndexRun run = map_boundary_run(coordinate, size, mode)
    if spacing > 1:
        run.length = ceil_div(run.length, spacing)
    run.length = min(run.length, max_length)
    run.direction = run.direction * spacing if run.length > 1 else 0
    return run

# Blocked summation for long reductions.
#
# A register accumulates at most REDUCTION_BLOCK_SIZE products, which are one chunk of the
# reduction. A buffer accumulates at most MAX_REDUCTION_BLOCKS chunks. Longer reductions continue in
# compensated accumulators (Knuth's TwoSum). No chain of uncompensated additions therefore exceeds
# 512, which keeps the worst case within the local error guarantee: 5e-5 in float32 and 1e-13 in
# float64.

from libc.string cimport memcpy

from ..simd.vectors cimport *

cdef enum:
    REDUCTION_BLOCK_SIZE = 256
    MAX_REDUCTION_BLOCKS = 256


cdef inline inline_void add_compensated(scalar* total, scalar* error, scalar term) noexcept nogil:
    """Add `term` to `total`. `error` carries the rounding error, at most half an ulp of `total`."""
    term += error[0]
    cdef scalar rounded = total[0] + term
    cdef scalar added = rounded - total[0]
    cdef scalar residue = (total[0] - (rounded - added)) + (term - added)
    error[0] = residue if residue - residue == 0 else 0  # An infinite total must not turn into NaN.
    total[0] = rounded


cdef inline noinline_void flush_accumulators(
    scalar* accumulators, scalar* compensated, Py_ssize_t count
) noexcept nogil:
    """Add `count` accumulators to `compensated`, and set them to zero.

    `compensated` holds `count` totals followed by their `count` rounding errors.
    """
    cdef Py_ssize_t i
    for i in range(count):
        add_compensated(compensated + i, compensated + count + i, accumulators[i])
        accumulators[i] = 0


cdef inline void restore_accumulators(
    scalar* accumulators, scalar* compensated, Py_ssize_t count
) noexcept nogil:
    """Set `accumulators` to the sum of itself and `compensated`."""
    flush_accumulators(accumulators, compensated, count)
    memcpy(accumulators, compensated, count * sizeof(scalar))


cdef inline void begin_reduction_block(
    scalar* accumulators, scalar* compensated, Py_ssize_t count, Py_ssize_t chunk,
    Py_ssize_t chunk_count,
) noexcept nogil:
    """Prepare `accumulators` for chunk number `chunk` of a long reduction.

    After the last of `chunk_count` chunks is added, `accumulators` holds the complete result.
    """
    if chunk == 0:
        fill_zeros(compensated, 2 * count)
    elif chunk == chunk_count - 1:
        restore_accumulators(accumulators, compensated, count)
    elif chunk % MAX_REDUCTION_BLOCKS == 0:
        flush_accumulators(accumulators, compensated, count)


cdef inline inline_void add_elements(
    scalar* accumulators, const scalar* addends, Py_ssize_t count
) noexcept nogil:
    """Add `count` elements, rounded up to whole vectors."""
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        store(accumulators + i, add(load(accumulators + i), load(addends + i)))


cdef inline vec reduce_lanes(const scalar* vectors) noexcept nogil:
    """Return a vector whose lane i is the pairwise sum of the lanes of vector i."""
    cdef vec v[LANES]
    cdef int i, stage
    for i in range(LANES):
        v[i] = load(vectors + i * LANES)
    for stage in range(1, 5):
        for i in range(LANES >> stage):
            v[i] = add(deinterleave(v + 2 * i, 2, 0), deinterleave(v + 2 * i, 2, 1))
    return v[0]


cdef inline void add_lane_sums(
    scalar* accumulators, const scalar* vectors, Py_ssize_t count, bint is_first
) noexcept nogil:
    """Add the lane sum of each of `count` vectors to an accumulator, or store it if `is_first`."""
    cdef Py_ssize_t i
    cdef vec total
    cdef int n
    for i from 0 <= i < count by LANES:
        n = min(count - i, LANES)
        total = reduce_lanes(vectors + i * LANES)
        store_lanes(
            accumulators + i, total if is_first else add(total, load_lanes(accumulators + i, n)), n
        )

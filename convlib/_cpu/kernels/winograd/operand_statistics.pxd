# The statistics of the operands that Winograd's error check needs. They identify three classes of
# filters:
#
#   - Filters without a negative weight, to which the non-negativity guarantee applies.
#   - Fixed-point filters, to which the integer exactness guarantee may apply.
#   - Correlated filters, which repeat one magnitude, or one sign over many channels. Their products
#     may grow together and then cancel, which leaves a large rounding error in a small output.

from libc.math cimport INFINITY, ldexp
from libc.string cimport memset

from ..base.integers cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Tile
from ..io.loader cimport Patch
from ..micro.gemm cimport PANEL_VECTORS
from ..simd.vectors cimport *
from ..winograd.error_constants cimport *

# Running statistics of the filters of a panel, one filter per lane.
cdef struct FilterStatistics:
    vec max_magnitude[4]
    vec quantum[4]  # the largest power of two that divides every finite value
    vec max_negated[4]  # maximum of 0 and the negated values; nonzero if any is negative
    # Values whose magnitude equaled the running maximum; also set by a sign run.
    vec equal_magnitude_count[4]
    vec scale[4]  # scales the filter so that its squares neither overflow nor underflow
    bint needs_input_statistics  # whether any filter is fixed-point, or nonzero and non-negative

# Statistics of a part of the source. Its `quantum` is a multiple of the whole source's.
cdef struct InputStatistics:
    scalar max_magnitude
    scalar quantum
    bint has_negative


cdef inline vec splat_power_of_two(int exponent) noexcept nogil:
    return splat(<scalar>ldexp(1, exponent))


cdef inline void reset_statistics(FilterStatistics* statistics) noexcept nogil:
    cdef int v
    memset(statistics, 0, sizeof(FilterStatistics))
    for v in range(4):
        statistics.quantum[v] = splat(INFINITY)


cdef inline vec get_fixed_point_quantum(vec max_absolute, vec quantum) noexcept nogil:
    """Return `quantum` in the lanes of fixed-point filters, and 0 in the others."""
    quantum = select_nonzero(max_absolute, quantum, splat(0))
    return select_less(
        mul(quantum, splat_power_of_two(FIXED_POINT_BITS)), max_absolute, splat(0), quantum
    )


cdef inline flatten_void update_vector_statistics(
    FilterStatistics* statistics, int v, const scalar* data, Py_ssize_t rows,
    Py_ssize_t element_stride, int lanes, bint detects_sign_runs,
) noexcept nogil:
    """Update vector `v` of `statistics` with `rows` rows of `data`.

    The scan stops when every lane has a negative value and none is fixed-point, which happens early
    for trained weights. A filter's `scale` is set by the first call that sees a nonzero value.
    """
    cdef vec max_absolute = statistics.max_magnitude[v], quantum = statistics.quantum[v]
    cdef vec max_negated = statistics.max_negated[v]
    cdef vec equal_count = statistics.equal_magnitude_count[v], x, one = splat(1)
    cdef vec signs = splat(0)
    cdef Py_ssize_t row
    for row in range(rows):
        if row % SIGN_RUN_LENGTH == 0:
            signs = splat(0)
            x = select_nonzero(max_negated, get_fixed_point_quantum(max_absolute, quantum), one)
            if find_lanes_below(splat(0), x) & ((1 << lanes) - 1) == 0:
                break
        x = load_masked(data + row * element_stride, make_mask(lanes))
        # The product x * 0 is NaN unless x is finite, so only finite values count.
        max_negated = maximum(sub(mul(x, splat(0)), x), max_negated)
        quantum = min_nonzero_magnitude(quantum, isolate_lowest_bit(x))
        equal_count = select_nonzero(
            sub(absolute(x), max_absolute), equal_count,
            select_nonzero(x, add(equal_count, one), equal_count),
        )
        max_absolute = max_magnitude(max_absolute, x)
        signs = add(signs, select_less(x, splat(0), splat(-1), select_nonzero(x, one, x)))
        if detects_sign_runs and row % SIGN_RUN_LENGTH == SIGN_RUN_LENGTH - 1:
            equal_count = select_less(
                absolute(signs), splat(SIGN_RUN_LENGTH), equal_count, splat(MIN_CORRELATED_COUNT)
            )
    x = maximum(splat_power_of_two(MAX_EXPONENT // 4 + 2 - MAX_EXPONENT), max_absolute)
    x = maximum(
        splat_power_of_two(-MAX_EXPONENT // 4), divide(splat_power_of_two(MAX_EXPONENT // 4), x)
    )
    statistics.scale[v] = select_nonzero(statistics.max_magnitude[v], statistics.scale[v], x)
    statistics.max_magnitude[v], statistics.quantum[v] = max_absolute, quantum
    statistics.max_negated[v], statistics.equal_magnitude_count[v] = max_negated, equal_count


cdef inline void update_panel_statistics(
    FilterStatistics* statistics, const scalar* panel, Py_ssize_t rows, Py_ssize_t element_stride,
    int filters, bint detects_sign_runs,
) noexcept nogil:
    """Update `statistics` with `rows` rows of `panel`.

    `detects_sign_runs` must be false if the rows are pixels, as in a weight gradient.
    """
    cdef vec quantum
    cdef int v
    statistics.needs_input_statistics = False
    for v in range(ceil_div(filters, LANES)):
        update_vector_statistics(
            statistics, v, panel + v * LANES, rows, element_stride, min(filters - v * LANES, LANES),
            detects_sign_runs,
        )
        quantum = get_fixed_point_quantum(statistics.max_magnitude[v], statistics.quantum[v])
        if find_lanes_below(
            splat(0),
            select_nonzero(statistics.max_negated[v], quantum, statistics.max_magnitude[v]),
        ):
            statistics.needs_input_statistics = True


cdef inline InputStatistics compute_input_statistics(
    const Patch* patch, const Tile* tile, const scalar* data, Py_ssize_t channels, bint is_causal
) noexcept nogil:
    cdef Py_ssize_t element_stride = patch.element_stride[WIDTH]
    cdef Py_ssize_t rows = tile.count[BATCH] * patch.element_stride[BATCH] // element_stride
    cdef Py_ssize_t i
    cdef InputStatistics input_statistics = InputStatistics(0, INFINITY, False)
    cdef FilterStatistics statistics
    if is_causal:  # The causality guarantee forbids any dependence on later elements.
        return input_statistics
    reset_statistics(&statistics)
    for i from 0 <= i < channels by LANES:
        update_vector_statistics(
            &statistics, 0, data + i, rows, element_stride, min(channels - i, LANES), False
        )
    input_statistics.has_negative = find_lanes_below(splat(0), statistics.max_negated[0]) != 0
    for i in range(LANES):
        input_statistics.max_magnitude = max(
            input_statistics.max_magnitude, (<scalar*>statistics.max_magnitude)[i]
        )
        input_statistics.quantum = min(input_statistics.quantum, (<scalar*>statistics.quantum)[i])
    return input_statistics


cdef inline vec get_exact_range(
    const FilterStatistics* statistics, int v, scalar quantum
) noexcept nogil:
    """Return twice the sum(abs(x * w)) below which outputs must be exact for a source `quantum`."""
    cdef vec filter_quantum = get_fixed_point_quantum(
        statistics.max_magnitude[v], statistics.quantum[v]
    )
    return select_nonzero(
        filter_quantum,
        mul(mul(filter_quantum, splat(quantum)), splat_power_of_two(MANTISSA_BITS + 1)),
        filter_quantum,
    )


cdef inline bint prefers_direct(
    const FilterStatistics* statistics, InputStatistics input_statistics
) noexcept nogil:
    """Return whether so many outputs must be exact that direct convolution is faster."""
    cdef int v
    for v in range(PANEL_VECTORS):
        if find_lanes_below(
            mul(
                statistics.max_magnitude[v],
                splat(DIRECT_RANGE_RATIO * input_statistics.max_magnitude),
            ),
            get_exact_range(statistics, v, input_statistics.quantum),
        ):
            return True
    return False

# The a posteriori error check that keeps Winograd within the accuracy guarantees.
# docs/error-bounds.md derives it, and error_constants.h defines its constants.
#
# The error of a transform scales with its whole subtile, whereas the guarantees are relative to
# S = sum(abs(x * w)) over the products of one output. Each subtile and filter therefore has a
# threshold: the minimum S for which its error is acceptable. The error scales with the larger of
#
#     sqrt(sum over the reduction of (sum of squared weights) * (sum of squared source elements))
#     the largest output of the subtile, which dominates when many products have the same sign
#
# The first is computed as one extra point of the same GEMM. An output is accepted if a lower bound
# on S reaches the threshold: either its own magnitude, or the summed magnitudes of a sample of its
# products. Rejected outputs are recomputed by direct convolution.
#
# If a value is not finite or may have overflowed, the threshold is NaN, which rejects every output.
# No decision depends on data outside the output's subtile, as the causality guarantee requires.

from libc.math cimport sqrt
from libc.stdint cimport uint64_t

from ...runtime.engine cimport Arena, allocate
from ..base.integers cimport *
from ..micro.epilogue cimport EpilogueParams, apply_epilogue
from ..micro.gemm cimport PANEL_VECTORS, GemmParams, RowOffsets
from ..simd.vectors cimport *
from ..winograd.error_constants cimport *
from ..winograd.operand_statistics cimport (
    FilterStatistics, InputStatistics, get_exact_range, splat_power_of_two
)

# A row of a panel's outputs, at least one of which is below its threshold.
cdef struct RejectedRow:
    const scalar* thresholds
    uint64_t rejected_mask  # 16 bits per vector, one per lane

cdef struct RejectedList:
    RowOffsets* row_offsets
    RejectedRow* rows
    Py_ssize_t count

# One output of a subtile.
cdef struct SubtileOutput:
    Py_ssize_t value_offset  # in the result of the output transform
    RowOffsets offsets

# The error check of one panel.
cdef struct ErrorChecker:
    vec norm_coefficient[4]  # threshold per unit of the square root above
    vec output_coefficient[4]  # threshold per unit of the largest output
    vec min_threshold[4]
    GemmParams product  # the direct convolution, of any reduction size, with the epilogue
    RejectedList* rejected


cdef inline RejectedRow* allocate_rejected_rows(Arena* arena, Py_ssize_t max_count) noexcept nogil:
    return <RejectedRow*>allocate(arena, max_count * sizeof(RejectedRow))


cdef inline void set_threshold_coefficients(
    ErrorChecker* checker, const FilterStatistics* statistics, InputStatistics input_statistics,
    Py_ssize_t reduction_size, double error_bound,
) noexcept nogil:
    """Set the coefficients of `checker` for `reduction_size` products at each point.

    `input_statistics` matters only if `statistics` needs it. The error of a correlated filter, or
    of non-negative data, may grow linearly with `reduction_size` instead of with its square root.
    """
    cdef scalar correlation_factor = max(
        CORRELATION_GROWTH * sqrt(reduction_size), MIN_CORRELATION_FACTOR
    )
    cdef vec coefficient, equal_count, is_signed
    cdef int v
    for v in range(ceil_div(checker.product.width, LANES)):
        is_signed = splat(1) if input_statistics.has_negative else statistics.max_negated[v]
        coefficient = select_nonzero(
            is_signed, splat(error_bound / LOCAL_TOLERANCE),
            splat(error_bound / NONNEGATIVE_TOLERANCE),
        )
        checker.output_coefficient[v] = mul(coefficient, splat(MAX_OUTPUT_WEIGHT))
        equal_count = select_nonzero(
            is_signed, statistics.equal_magnitude_count[v], splat(MIN_CORRELATED_COUNT)
        )
        coefficient = select_less(
            equal_count, splat(MIN_CORRELATED_COUNT), coefficient,
            mul(coefficient, splat(correlation_factor)),
        )
        checker.norm_coefficient[v] = divide(coefficient, statistics.scale[v])
        # Outputs that underflow have an error of several subnormal ulps.
        checker.min_threshold[v] = maximum(
            splat_power_of_two(UNDERFLOW_MARGIN_BITS - MAX_EXPONENT - MANTISSA_BITS),
            get_exact_range(statistics, v, input_statistics.quantum),
        )


# The outputs of consecutive subtiles, for a range of a panel's vectors.
cdef struct OutputBatch:
    const scalar* values
    scalar* accumulators
    scalar* thresholds  # holds the extra point on entry, and the thresholds on return
    Py_ssize_t value_stride  # between subtiles
    Py_ssize_t output_stride
    Py_ssize_t threshold_stride
    int subtiles
    const SubtileOutput* outputs
    int count  # outputs per subtile
    int last_count  # outputs of the last subtile
    int vector  # index of the first vector
    int vectors
    uint64_t* rejected_mask  # per subtile and output, as in `RejectedRow`
    int* rejected_indices  # subtile << 16 | output, for each nonzero mask
    int rejected_count


cdef inline inline_void check_output_vectors(
    const ErrorChecker* checker, OutputBatch* shared_batch, int vectors
) noexcept nogil:
    """Implement `check_outputs` for a compile-time constant `vectors`."""
    cdef OutputBatch batch = shared_batch[0]
    cdef EpilogueParams epilogue = checker.product.epilogue
    cdef int start = batch.vector, n, i, v, count, subtile, rejected_count = 0
    cdef int last_lanes = min(checker.product.width - (start + vectors - 1) * LANES, LANES)
    cdef vec thresholds[4]
    cdef vec y, squares, bias
    cdef const scalar* values
    cdef scalar* accumulators
    cdef uint64_t rejected_mask
    for subtile in range(batch.subtiles):
        count = batch.count if subtile < batch.subtiles - 1 else batch.last_count
        for v in range(vectors):
            thresholds[v] = splat(0)
        for i in range(count):
            values = batch.values + batch.outputs[i].value_offset
            for v in range(vectors):
                thresholds[v] = max_magnitude(thresholds[v], load(values + v * LANES))
        for v in range(vectors):
            squares = load(batch.thresholds + v * LANES)
            y = mul(thresholds[v], checker.output_coefficient[start + v])
            y = max_magnitude(checker.min_threshold[start + v], y)
            y = max_magnitude(
                y, mul(approximate_sqrt(squares), checker.norm_coefficient[start + v])
            )
            # Multiplying by 0 turns an infinity into NaN. All-zero operands give a threshold of 0.
            thresholds[v] = select_nonzero(squares, mul_add(add(y, squares), splat(0), y), squares)
            store(batch.thresholds + v * LANES, thresholds[v])
        for i in range(count):
            values = batch.values + batch.outputs[i].value_offset
            accumulators = batch.accumulators + batch.outputs[i].offsets.output_offset
            rejected_mask = 0
            for v in range(vectors):
                y = load(values + v * LANES)
                rejected_mask |= <uint64_t>find_lanes_below(absolute(y), thresholds[v]) << 16 * v
                n = LANES if v < vectors - 1 else last_lanes
                if epilogue.bias != NULL:
                    bias = load(epilogue.bias + (start + v) * LANES)
                    y = apply_epilogue(&epilogue, y, bias, accumulators + v * LANES, make_mask(n))
                store_lanes(accumulators + v * LANES, y, n)
            batch.rejected_mask[i] = rejected_mask = (
                batch.rejected_mask[i] | rejected_mask << 16 * start if start else rejected_mask
            )
            batch.rejected_indices[rejected_count] = subtile << 16 | i
            rejected_count += rejected_mask != 0
        batch.values += batch.value_stride
        batch.accumulators += batch.output_stride
        batch.thresholds += batch.threshold_stride
        batch.rejected_mask += batch.count
    shared_batch.rejected_count = rejected_count


cdef inline flatten_void check_outputs(
    const ErrorChecker* checker, OutputBatch* batch
) noexcept nogil:
    """Apply the epilogue, store the outputs, and record those that are below their thresholds."""
    if batch.vectors == 1:
        check_output_vectors(checker, batch, 1)
    elif batch.vectors == 2:
        check_output_vectors(checker, batch, 2)
    elif batch.vectors == 3:
        check_output_vectors(checker, batch, min(3, PANEL_VECTORS))
    else:
        check_output_vectors(checker, batch, PANEL_VECTORS)


cdef inline int find_unbounded_lanes(
    const GemmParams* product, const scalar* source, const scalar* panel, vec threshold, int lanes
) noexcept nogil:
    """Return the subset of `lanes` whose sampled lower bound on S does not reach `threshold`.

    The samples are spread over the whole reduction, because adjacent products tend to be small
    together.
    """
    cdef Py_ssize_t sample_stride = product.reduction_size // LOWER_BOUND_SAMPLES, start, k
    cdef vec total = splat(0), weights
    cdef int i
    sample_stride -= sample_stride > 1 and sample_stride % 2 == 0
    for start in range(max(sample_stride // 2, min(sample_stride, 4))):
        for i in range(LOWER_BOUND_SAMPLES):
            k = start + i * sample_stride
            weights = load(panel + k * product.panel_stride)
            total = add(total, absolute(mul(splat(source[product.k_offsets[k]]), weights)))
        lanes &= find_lanes_below(total, threshold)
        if not lanes:
            break
    return lanes


cdef inline flatten_void accept_by_lower_bound(
    const GemmParams* product, RejectedList* rejected, Py_ssize_t start
) noexcept nogil:
    """Remove the rows of `rejected`, from `start` on, whose lower bounds reach their thresholds."""
    cdef Py_ssize_t i, rejected_count = start
    cdef RejectedRow* row
    cdef uint64_t lanes
    cdef int v
    for i in range(start, rejected.count):
        row = rejected.rows + i
        lanes = row.rejected_mask
        while lanes:
            v = count_trailing_zeros(lanes) // 16
            if find_unbounded_lanes(
                product, product.source + rejected.row_offsets[i].input_offset,
                product.panel + v * LANES, load(row.thresholds + v * LANES),
                lanes >> 16 * v & 0xFFFF,
            ):
                row.rejected_mask = lanes
                rejected.row_offsets[rejected_count] = rejected.row_offsets[i]
                rejected.rows[rejected_count] = row[0]
                rejected_count += 1
                break
            lanes &= ~(<uint64_t>0xFFFF << 16 * v)
    rejected.count = rejected_count

# The arguments of the FFT engines. They do not depend on the instruction set.

from ..base.tensors cimport ElementFormat

cdef enum:
    MAX_LEVEL_COUNT = 32
    SCAN_BLOCK_SIZE = 16384
    # The indices of the operands.
    INPUT = 0
    WEIGHT = 1
    OUTPUT = 2

# The levels of a transform, from the first, which splits the whole length by `radices[0]`.
cdef struct LaneTransform:
    Py_ssize_t length
    int level_count
    int radices[MAX_LEVEL_COUNT]
    const void* twiddles  # complex scalars: see butterflies.pxd

# Output o is the sum over the taps t of weight[t] * input[start + o - t], with zero padding.
cdef struct FftAxis:
    Py_ssize_t input_size, tap_count, output_size, start
    Py_ssize_t length  # of a segment, in elements
    Py_ssize_t hop  # the outputs of a segment

cdef struct FftOperand:
    char* data
    Py_ssize_t byte_strides[3]
    ElementFormat format

cdef struct FftBatchAxis:
    Py_ssize_t size
    Py_ssize_t byte_strides[3]  # by operand

# The elements of an operand that have tile coordinates from `begin` to `end`.
cdef struct TileWindow:
    FftOperand operand  # `data` is the address of tile coordinates (0, 0, 0).
    Py_ssize_t begin[3]
    Py_ssize_t end[3]

# What the tasks of a stage work on.
cdef struct Segment:
    TileWindow windows[3]  # by operand
    int loaded_operand  # WEIGHT while the spectrum is computed, and INPUT afterwards
    const char* spectrum_source  # the address of the weight whose spectrum is current

cdef struct FftParams:
    FftAxis axes[3]
    FftOperand operands[3]
    const FftBatchAxis* batch_axes  # The last varies fastest.
    int batch_rank
    LaneTransform column_transform, row_transform
    const void* twists  # NULL unless the convolution is 1-D: see convolution.pxd
    # If it is not NULL, the threads divide each segment, and not the list of segments.
    Segment* shared_segment
    double quantum  # If it is not zero, each output is rounded to a multiple of it.
    double min_output  # Smaller outputs are raised to it.

cdef struct ValueStatistics:
    double max_magnitude  # NaN if a scalar is NaN
    double min_value  # or zero, if no scalar is negative
    double square_sum
    double quantum  # the largest power of two that divides every scalar, or infinity

cdef struct StatisticsParams:
    const char* data  # contiguous
    Py_ssize_t scalar_count
    ElementFormat format
    ValueStatistics* results  # one for each block of SCAN_BLOCK_SIZE scalars


cdef inline void merge_statistics(ValueStatistics* total, ValueStatistics part) noexcept nogil:
    if part.max_magnitude > total.max_magnitude or part.max_magnitude != part.max_magnitude:
        total.max_magnitude = part.max_magnitude
    total.min_value = min(total.min_value, part.min_value)
    total.square_sum += part.square_sum
    total.quantum = min(total.quantum, part.quantum)

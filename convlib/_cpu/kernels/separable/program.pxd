# A filter as a sequence of stages over a task's buffers. `_filters/program.py` generates it.
#
# A task iterates along the first of four axes. A *slab* is the input that its tile reads at one
# position on that axis, including the halo. Each slab is loaded once into a ring buffer, and the
# stages process GROUP_SIZE slabs at a time:
#
#     source -> ring (taps + GROUP_SIZE - 1 slabs) -> stage -> stages in place -> destination
#
# The first `load_stage_count` stages precede the factor along the first axis. They run on each
# group of slabs as it is loaded, and write to a ring, whose size is then a multiple of GROUP_SIZE.
#
# Offsets into the buffers count scalars from the start of the first ring.
#
# `BatchAxis`, `FilterStage` and `TapColumn` are rows of `intp` arrays, in field order.

from ..base.tensors cimport ElementFormat

cdef enum:
    GROUP_SIZE = 4
    MAX_COLUMN_TAPS = 4
    MAX_TERM_COUNT = 4
    DIFFERENCE = 0  # This `count` marks a column that weights the difference of two elements.

cdef enum StageKind:
    FROM_RING  # sums tap columns whose rows are the ring's slabs
    ACROSS  # sums tap columns whose rows are the slabs of another buffer
    ALONG  # sums tap columns whose rows are `row_stride` apart within a slab
    BLOCK_SUMS  # computes moving sums over the ring, for a factor whose weights are all equal

cdef enum Combination:
    SUM
    MAGNITUDE  # the square root of the sum of the squared terms
    RATIO  # the filtered input, with NaN replaced by zero, over the filtered mask of non-NaN inputs

# Up to MAX_COLUMN_TAPS taps on consecutive rows. For each t < count, row r of a stage's result
# receives weights[weight_index + t * weight_stride] * rows[r + row + t][offset:].
# For a DIFFERENCE, it receives weights[weight_index] times half of
# rows[r + row][offset:] - rows[r + subtrahend_row][subtrahend_offset:], which cannot overflow.
cdef struct TapColumn:
    Py_ssize_t row, offset, count, weight_index, weight_stride, subtrahend_row, subtrahend_offset

cdef struct FilterStage:
    Py_ssize_t kind, source_offset, destination_offset
    # ALONG uses both. For BLOCK_SUMS, `row_stride` is the offset of the prefix sums.
    Py_ssize_t axis, row_stride
    Py_ssize_t first_column, column_count
    Py_ssize_t block_column_count  # Blocks of this many columns are summed from zero, then added.
    Py_ssize_t halo[4]  # the positions by which the stage's result exceeds the tile

cdef struct FilterAxis:
    Py_ssize_t size, outputs, taps, pad_before
    int mode
    Py_ssize_t tile
    Py_ssize_t element_stride  # in the buffers; on the last axis, it equals the channel count
    # On the last axis, these strides are between channels.
    Py_ssize_t source_byte_stride, destination_byte_stride

cdef struct BatchAxis:
    Py_ssize_t count, source_byte_stride, destination_byte_stride

cdef struct ProgramLayout:
    FilterAxis axes[4]
    Py_ssize_t slot_count  # slabs per ring
    Py_ssize_t load_stage_count
    Py_ssize_t scalar_count  # the total size of the buffers
    Py_ssize_t task_count
    double cycles
    bint prefetches
    int combination, term_count
    Py_ssize_t result_offsets[MAX_TERM_COUNT]  # the offset of each term's result

cdef struct Program:
    ProgramLayout layout
    const BatchAxis* batch
    const FilterStage* stages
    const TapColumn* columns
    Py_ssize_t batch_rank, stage_count
    const void* weights  # scalars
    double fill, divisor
    const char* source
    char* destination
    ElementFormat source_format, destination_format

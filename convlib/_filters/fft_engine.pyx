"""The compiled entry points of the engines in `_cpu/kernels/fft`."""

cimport numpy as cnp
from libc.string cimport memset

from .._cpu.formats cimport get_element_format
from .._cpu.kernels.base.tensors cimport ElementFormat
from .._cpu.kernels.fft.params cimport *
from .._cpu.runtime.engine_handle cimport EngineHandle
from .._cpu.runtime.scheduler cimport RUN, ResourceRequirements, query_workspace, run_engine

cnp.import_array()


cdef LaneTransform make_transform(tuple radices, cnp.ndarray twiddles) except *:
    cdef LaneTransform transform
    transform.length, transform.level_count = 1, len(radices)
    transform.twiddles = cnp.PyArray_DATA(twiddles)
    for level, radix in enumerate(radices):
        transform.radices[level] = radix
        transform.length *= radix
    return transform


cdef class FftConvolution:
    """An `FftParams` for arrays of the strides that it describes. Nothing is checked."""

    cdef FftParams params
    cdef ResourceRequirements requirements
    cdef bint is_tile_shared
    cdef EngineHandle engine
    cdef tuple retained  # what `params` points into

    def __init__(
        self, EngineHandle engine not None, axes, byte_strides, cnp.ndarray batch_axes not None,
        tables, bint is_tile_shared,
    ):
        cdef FftParams* params = &self.params
        cdef Segment segment
        self.engine = engine
        self.retained = (batch_axes, tables)
        self.is_tile_shared = is_tile_shared
        for index in range(3):
            size, tap_count, output_size, start, length, hop = axes[index]
            params.axes[index] = FftAxis(size, tap_count, output_size, start, length, hop)
            params.operands[index].byte_strides = byte_strides[index]
            # The dry run computes addresses that it never reads, and may not offset NULL.
            params.operands[index].data = <char*>params
        params.batch_axes = <FftBatchAxis*>cnp.PyArray_DATA(batch_axes)
        params.batch_rank = len(batch_axes)
        params.column_transform = make_transform(tables.column_radices, tables.column_twiddles)
        params.row_transform = make_transform(tables.row_radices, tables.row_twiddles)
        params.twists = NULL if tables.twists is None else cnp.PyArray_DATA(tables.twists)
        params.shared_segment = (
            <Segment*>memset(&segment, 0, sizeof(segment)) if is_tile_shared else NULL
        )
        self.requirements = query_workspace(&engine.functions, params)
        self.requirements.extra_budget_bytes = self.requirements.shared_bytes
        params.shared_segment = NULL

    def __call__(
        self, cnp.ndarray input not None, cnp.ndarray weight not None, cnp.ndarray output not None,
        double quantum, double min_output,
    ):
        cdef FftParams params = self.params
        cdef Segment segment
        cdef cnp.ndarray array
        cdef int index
        for index, array in enumerate((input, weight, output)):
            params.operands[index].data = cnp.PyArray_BYTES(array)
            params.operands[index].format = get_element_format(array)
        params.quantum, params.min_output = quantum, min_output
        if self.is_tile_shared:
            params.shared_segment = <Segment*>memset(&segment, 0, sizeof(segment))
        run_engine(&self.engine.functions, &params, self.requirements, RUN, None, None)


def compute_statistics(EngineHandle engine not None, cnp.ndarray array not None):
    """The fields of `ValueStatistics`, for an array that is not empty."""
    cdef cnp.ndarray flat = cnp.PyArray_Ravel(array, cnp.NPY_KEEPORDER)
    cdef ElementFormat format = get_element_format(flat)
    cdef Py_ssize_t block, scalar_count = cnp.PyArray_SIZE(flat) << format.is_complex
    cdef Py_ssize_t block_count = (scalar_count + SCAN_BLOCK_SIZE - 1) // SCAN_BLOCK_SIZE
    cdef bytearray buffer = bytearray(block_count * sizeof(ValueStatistics))
    cdef ValueStatistics* results = <ValueStatistics*><char*>buffer
    cdef StatisticsParams params = StatisticsParams(
        cnp.PyArray_BYTES(flat), scalar_count, format, results
    )
    run_engine(
        &engine.functions, &params, query_workspace(&engine.functions, &params), RUN, None, None
    )
    for block in range(1, block_count):
        merge_statistics(results, results[block])
    return results.max_magnitude, results.min_value, results.square_sum, results.quantum

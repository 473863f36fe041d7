# The `ValueStatistics` of a contiguous array, from which the FFT's caller bounds its error.

from libc.math cimport INFINITY

from ...runtime.engine cimport Engine, ThreadTeam, Workspace, run_tasks
from ..base.integers cimport *
from ..fft.params cimport *
from ..io.convert cimport *
from ..simd.vectors cimport *

cdef enum:
    CONVERTED_BLOCK_SIZE = 512  # in scalars


cdef inline flatten_void scan_block(
    void* state, Py_ssize_t block, Py_ssize_t _round
) noexcept nogil:
    cdef const StatisticsParams* params = (<const StatisticsParams**>state)[0]
    cdef Py_ssize_t start, stop = min((block + 1) * SCAN_BLOCK_SIZE, params.scalar_count)
    cdef vec max_magnitudes = splat(0), min_values = splat(0), square_sums = splat(0)
    cdef vec quanta = splat(INFINITY), value
    cdef scalar converted[CONVERTED_BLOCK_SIZE]
    cdef scalar lanes[4][LANES]
    cdef const char* address
    cdef int i, count
    for start from block * SCAN_BLOCK_SIZE <= start < stop by CONVERTED_BLOCK_SIZE:
        count = min(stop - start, CONVERTED_BLOCK_SIZE)
        address = params.data + start * params.format.size
        if count < CONVERTED_BLOCK_SIZE or not is_native(params.format):
            store(converted + (count - 1) // LANES * LANES, splat(0))
            read_scalars(converted, address, params.format.size, count, params.format)
            address = <const char*>converted
        for i from 0 <= i < count by LANES:
            value = load(address + i * sizeof(scalar))
            max_magnitudes = max_magnitude(max_magnitudes, value)
            min_values = minimum(min_values, value)
            square_sums = mul_add(value, value, square_sums)
            quanta = min_nonzero_magnitude(quanta, isolate_lowest_bit(value))
    store(lanes[0], max_magnitudes)
    store(lanes[1], min_values)
    store(lanes[2], square_sums)
    store(lanes[3], quanta)
    params.results[block] = ValueStatistics(0, 0, 0, INFINITY)
    for i in range(LANES):
        merge_statistics(
            params.results + block,
            ValueStatistics(lanes[0][i], lanes[1][i], lanes[2][i], lanes[3][i]),
        )


cdef inline void initialize_statistics(
    void* state, const void* opaque_params, Workspace* _workspace
) noexcept nogil:
    (<const void**>state)[0] = opaque_params


cdef inline int run_statistics(void* state, ThreadTeam* team) except -1:
    cdef Py_ssize_t count = (<const StatisticsParams**>state)[0].scalar_count
    return run_tasks(team, scan_block, ceil_div(count, SCAN_BLOCK_SIZE), 3.0 * count / LANES)


cdef inline Engine make_statistics_engine() noexcept:
    return Engine(sizeof(void*), initialize_statistics, NULL, run_statistics)

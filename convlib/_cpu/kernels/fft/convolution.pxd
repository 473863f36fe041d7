# Overlap-save convolution of one channel, in 1 to 3-D. tiles.pxd gives a segment's layout.
#
# A segment takes three passes over its tile:
#
# 1. Each strip is loaded and transformed, with one column in each lane.
# 2. Each group of LANES rows is transposed, transformed with one row in each lane, multiplied by
#    the weight's spectrum, transformed back, and transposed again.
# 3. Each strip is transformed back and stored.
#
# A real polynomial modulo z**(2 * n) + 1 is a complex one modulo z**n - 1j, whose imaginary parts
# are the upper n coefficients (R. Crandall's right-angle convolution). So real data needs no pass
# of its own, only other twiddle factors. The outputs that wrap around are discarded anyway.
#
# In 1-D, pass 1 leaves each row modulo z**columns - w**columns, and multiplying column c by the
# *twist* w**c makes it cyclic (the four-step FFT). For each group of rows, `twists` holds w**c for
# c < LANES, and then w**(strip * LANES) for each strip.

from libc.math cimport log2

from ...runtime.engine cimport Arena, Engine, ThreadTeam, Workspace, allocate, run_tasks
from ..base.integers cimport *
from ..fft.butterflies cimport *
from ..fft.params cimport *
from ..fft.tiles cimport get_strip_stride, load_strips, store_strips
from ..io.matrix_copy cimport transpose
from ..simd.vectors cimport *

cdef enum:
    BAND_STRIP_COUNT = 8  # the strips of a task, when threads share a tile

cdef struct FftState:
    const FftParams* params
    Segment own_segment
    Segment* segment
    ComplexVector* tile
    ComplexVector* spectrum  # by group of rows, and then by column
    ComplexVector* rows  # one group, by column
    Py_ssize_t strip_count, row_group_count, segment_count


cdef inline void locate_segment(FftState* state, Py_ssize_t index) noexcept nogil:
    """Set the windows of `state.segment` for the segment with that index."""
    cdef const FftParams* params = state.params
    cdef TileWindow* windows = state.segment.windows
    cdef const FftAxis* axis
    cdef Py_ssize_t count, first_output, first_input, output_count
    cdef int a, operand
    for operand in range(3):
        windows[operand].operand = params.operands[operand]
    for a in range(2, -1, -1):
        axis = &params.axes[a]
        count = ceil_div(axis.output_size, axis.hop)
        index, first_output = index // count, index % count * axis.hop
        output_count = min(axis.hop, axis.output_size - first_output)
        first_input = max(axis.start + first_output - axis.tap_count + 1, 0)
        windows[INPUT].begin[a] = windows[WEIGHT].begin[a] = 0
        windows[INPUT].end[a] = (
            min(axis.start + first_output + output_count, axis.input_size) - first_input
        )
        windows[WEIGHT].end[a] = axis.tap_count
        windows[OUTPUT].begin[a] = axis.start + first_output - first_input
        windows[OUTPUT].end[a] = windows[OUTPUT].begin[a] + output_count
        windows[INPUT].operand.data += first_input * params.operands[INPUT].byte_strides[a]
        windows[OUTPUT].operand.data += (
            (first_input - axis.start) * params.operands[OUTPUT].byte_strides[a]
        )
    for a in range(params.batch_rank - 1, -1, -1):
        index, count = index // params.batch_axes[a].size, index % params.batch_axes[a].size
        for operand in range(3):
            windows[operand].operand.data += count * params.batch_axes[a].byte_strides[operand]


cdef inline void transform_strips(
    FftState* state, Py_ssize_t first_strip, Py_ssize_t last_strip, bint is_inverse
) noexcept nogil:
    """Pass 1 or 3. Strips to the side of the window hold zeros, or are not needed."""
    cdef const FftParams* params = state.params
    cdef int operand = OUTPUT if is_inverse else state.segment.loaded_operand
    cdef const TileWindow* window = &state.segment.windows[operand]
    cdef Py_ssize_t strip, begin = 0 if params.twists != NULL else window.begin[2] // LANES
    if not is_inverse:
        load_strips(params, window, state.tile, first_strip, last_strip)
    for strip in range(max(first_strip, begin), min(last_strip, ceil_div(window.end[2], LANES))):
        transform_lanes(
            &params.column_transform, state.tile + strip * get_strip_stride(params), is_inverse
        )
    if is_inverse:
        store_strips(params, window, state.tile, max(first_strip, begin), last_strip)


cdef inline flatten_void transpose_square(
    const ComplexVector* source, ComplexVector* destination
) noexcept nogil:
    cdef vec square[LANES]
    cdef int part, i
    for part in range(2):
        for i in range(LANES):
            square[i] = source[i].im if part else source[i].re
        transpose(square)
        for i in range(LANES):
            store(<scalar*>(destination + i) + part * LANES, square[i])


cdef inline ComplexVector load_twist(const scalar* twists, Py_ssize_t index) noexcept nogil:
    """The table is not aligned."""
    return make_complex(load(twists + 2 * index * LANES), load(twists + (2 * index + 1) * LANES))


cdef inline inline_void twist_square(
    ComplexVector* square, const scalar* twists, Py_ssize_t strip, bint is_inverse
) noexcept nogil:
    cdef ComplexVector strip_twist = load_twist(twists, LANES + strip)
    cdef int i
    for i in range(LANES):
        square[i] = multiply_complex(
            square[i], multiply_complex(load_twist(twists, i), strip_twist, False), is_inverse
        )


cdef inline flatten_void transform_rows(
    void* opaque_state, Py_ssize_t group, Py_ssize_t _round
) noexcept nogil:
    """Pass 2 for one group of rows. For the weight, it ends by storing the spectrum."""
    cdef FftState* state = <FftState*>opaque_state
    cdef const FftParams* params = state.params
    cdef Py_ssize_t column_count = params.row_transform.length, strip, column
    cdef Py_ssize_t strip_stride = get_strip_stride(params)
    cdef ComplexVector* rows = state.rows
    cdef ComplexVector* tile = state.tile + group * LANES
    cdef ComplexVector* spectrum = state.spectrum + group * column_count
    cdef const scalar* twists = <const scalar*>params.twists
    cdef scalar scale = 1.0 / (column_count * params.column_transform.length)
    if twists != NULL:
        twists += group * (LANES + state.strip_count) * 2 * LANES
    for strip in range(state.strip_count):
        transpose_square(tile + strip * strip_stride, rows + strip * LANES)
        if twists != NULL:
            twist_square(rows + strip * LANES, twists, strip, False)
    transform_lanes(&params.row_transform, rows, False)
    if state.segment.loaded_operand == WEIGHT:
        for column in range(column_count):
            spectrum[column] = scale_complex(scale, rows[column])
        return
    for column in range(column_count):
        rows[column] = multiply_complex(rows[column], spectrum[column], False)
    transform_lanes(&params.row_transform, rows, True)
    for strip in range(state.strip_count):
        if twists != NULL:
            twist_square(rows + strip * LANES, twists, strip, True)
        transpose_square(rows + strip * LANES, tile + strip * strip_stride)


cdef inline void transform_band(FftState* state, Py_ssize_t band, bint is_inverse) noexcept nogil:
    cdef Py_ssize_t strip = band * BAND_STRIP_COUNT
    transform_strips(state, strip, min(strip + BAND_STRIP_COUNT, state.strip_count), is_inverse)


cdef inline void load_band(void* state, Py_ssize_t band, Py_ssize_t _round) noexcept nogil:
    transform_band(<FftState*>state, band, False)


cdef inline void store_band(void* state, Py_ssize_t band, Py_ssize_t _round) noexcept nogil:
    transform_band(<FftState*>state, band, True)


cdef inline bint select_operand(Segment* segment) noexcept nogil:
    """Choose what to load next. Return whether it is the input, whose pass ends the segment."""
    cdef bint has_spectrum = segment.spectrum_source == segment.windows[WEIGHT].operand.data
    segment.spectrum_source = segment.windows[WEIGHT].operand.data
    segment.loaded_operand = INPUT if has_spectrum else WEIGHT
    return has_spectrum


cdef inline void convolve_segment(
    void* opaque_state, Py_ssize_t index, Py_ssize_t _round
) noexcept nogil:
    """A whole segment, on the thread's own tile and spectrum."""
    cdef FftState* state = <FftState*>opaque_state
    cdef Py_ssize_t group
    cdef bint is_input = False
    locate_segment(state, index)
    while not is_input:
        is_input = select_operand(state.segment)
        transform_strips(state, 0, state.strip_count, False)
        for group in range(state.row_group_count):
            transform_rows(state, group, 0)
    transform_strips(state, 0, state.strip_count, True)


cdef inline void initialize_fft(
    void* opaque_state, const void* opaque_params, Workspace* workspace
) noexcept nogil:
    cdef FftState* state = <FftState*>opaque_state
    cdef const FftParams* params = <const FftParams*>opaque_params
    cdef Arena* arena = (
        &workspace.shared if params.shared_segment != NULL else &workspace.per_thread
    )
    cdef Py_ssize_t row_bytes = params.row_transform.length * sizeof(ComplexVector)
    cdef int a
    state.params, state.segment_count = params, 1
    state.strip_count = params.row_transform.length // LANES
    state.row_group_count = ceil_div(params.column_transform.length, LANES)
    for a in range(3):
        state.segment_count *= ceil_div(params.axes[a].output_size, params.axes[a].hop)
    for a in range(params.batch_rank):
        state.segment_count *= params.batch_axes[a].size
    state.segment = params.shared_segment if params.shared_segment != NULL else &state.own_segment
    state.tile = <ComplexVector*>allocate(
        arena, state.strip_count * get_strip_stride(params) * sizeof(ComplexVector)
    )
    state.spectrum = <ComplexVector*>allocate(arena, state.row_group_count * row_bytes)
    state.rows = <ComplexVector*>allocate(&workspace.per_thread, row_bytes)


cdef inline int run_fft(void* opaque_state, ThreadTeam* team) except -1:
    cdef FftState* state = <FftState*>opaque_state
    cdef double vector_count = state.row_group_count * state.params.row_transform.length
    cdef double pass_cycles = vector_count * (10 + log2(vector_count * LANES))
    cdef Py_ssize_t index, band_count = ceil_div(state.strip_count, BAND_STRIP_COUNT)
    cdef bint is_input
    if state.params.shared_segment == NULL:
        return run_tasks(
            team, convolve_segment, state.segment_count, 4 * pass_cycles * state.segment_count
        )
    for index in range(state.segment_count):
        locate_segment(state, index)
        is_input = False
        while not is_input:
            is_input = select_operand(state.segment)
            run_tasks(team, load_band, band_count, pass_cycles)
            run_tasks(team, transform_rows, state.row_group_count, 2 * pass_cycles)
        run_tasks(team, store_band, band_count, pass_cycles)
    return 0


cdef inline Engine make_fft_engine() noexcept:
    return Engine(sizeof(FftState), initialize_fft, NULL, run_fft)

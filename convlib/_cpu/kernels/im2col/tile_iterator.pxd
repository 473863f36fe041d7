# The tiling that gather.pxd and fold.pxd share. Each task iterates over one tile of any rank.
#
# Each axis is traversed tap by tap, in runs over which the source index is affine. One run from
# every axis defines a strided region, which transfer.pxd copies or adds.

from ...runtime.engine cimport CACHE_LINE_BYTES, Workspace, allocate
from ..base.boundary cimport IndexRun, map_strided_run
from ..base.integers cimport *
from ..base.window_params cimport MAX_WINDOW_AXES, WindowAxis, WindowParams
from ..im2col.transfer cimport WINDOW_TILE_BYTES, Transfer, TransferAxis

cdef enum:
    # A gather's patch, or a fold's accumulators and errors.
    WINDOW_BUFFER_BYTES = 2 * WINDOW_TILE_BYTES
    RUN_CYCLES = 50  # the cost of finding and starting one IndexRun

cdef struct WindowState:
    WindowParams* params
    char* buffer

cdef struct TileIterator:
    const WindowParams* params
    Transfer transfer
    Py_ssize_t start[MAX_WINDOW_AXES]
    Py_ssize_t stop[MAX_WINDOW_AXES]
    Py_ssize_t byte_strides[MAX_WINDOW_AXES]  # of a gather's source or a fold's accumulators
    TransferAxis axes[MAX_WINDOW_AXES]


cdef inline IndexRun map_window_run(
    const WindowAxis* axis, Py_ssize_t tap, Py_ssize_t output, Py_ssize_t stop
) noexcept nogil:
    cdef Py_ssize_t coordinate = output * axis.stride + tap * axis.dilation - axis.pad_before
    return map_strided_run(coordinate, axis.stride, axis.size, axis.mode, stop - output)


cdef inline Py_ssize_t get_input_extent(const WindowAxis* axis, Py_ssize_t outputs) noexcept nogil:
    return (outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1


cdef inline void initialize_iterator(
    const WindowParams* params, Py_ssize_t task, TileIterator* iterator
) noexcept nogil:
    cdef const WindowAxis* axis
    cdef Py_ssize_t tile_count
    cdef int axis_index
    iterator.params = params
    for axis_index in range(params.rank - 1, -1, -1):
        axis = &params.axes[axis_index]
        tile_count = ceil_div(axis.stop - axis.start, axis.tile)
        iterator.start[axis_index] = axis.start + task % tile_count * axis.tile
        iterator.stop[axis_index] = min(iterator.start[axis_index] + axis.tile, axis.stop)
        task //= tile_count


cdef inline void choose_tile_sizes(
    WindowParams* params, Py_ssize_t capacity_elements, int contiguous_axis
) noexcept nogil:
    """Choose tiles of at most `capacity_elements`, as long as possible on the innermost axes.
    If `contiguous_axis` is not negative, that axis first gets one cache line of elements."""
    cdef Py_ssize_t extent, line_elements = 1
    cdef WindowAxis* axis
    cdef int axis_index
    if contiguous_axis >= 0:
        line_elements = min(
            ceil_div(CACHE_LINE_BYTES, params.item_bytes), params.axes[contiguous_axis].outputs,
            capacity_elements,
        )
    capacity_elements //= line_elements
    for axis_index in range(params.rank - 1, -1, -1):
        axis = &params.axes[axis_index]
        extent = max(axis.stop - axis.start, 1)
        if axis_index == contiguous_axis:
            axis.tile = min(capacity_elements * line_elements, extent)
            capacity_elements *= line_elements
        else:
            axis.tile = ceil_div(extent, ceil_div(extent, capacity_elements))
        capacity_elements //= axis.tile


cdef inline void count_tasks(WindowParams* params) noexcept nogil:
    cdef const WindowAxis* axis
    cdef int axis_index
    params.task_count, params.cycles = 1, params.item_bytes / 10.0
    for axis_index in range(params.rank):
        # Padding that repeats a short axis is copied in as many short runs. Without their cost,
        # a slice between two checks for signals would take seconds.
        if 0 < 3 * params.axes[axis_index].size < params.axes[axis_index].outputs:
            params.cycles += <double>RUN_CYCLES / params.axes[axis_index].size
    for axis_index in range(params.rank):
        axis = &params.axes[axis_index]
        params.task_count *= ceil_div(axis.stop - axis.start, axis.tile)
        params.cycles *= max(<double>axis.taps * axis.outputs, axis.stop - axis.start)
    params.is_tiled = True


cdef inline void initialize_window_state(
    void* context, const void* params, Workspace* workspace
) noexcept nogil:
    """A gather with one tap on every axis, which only pads, needs no buffer."""
    cdef WindowState* state = <WindowState*>context
    cdef int axis_index
    state.params = <WindowParams*>params
    cdef bint has_buffer = state.params.fill == NULL
    for axis_index in range(state.params.rank):
        has_buffer |= state.params.axes[axis_index].taps > 1
    state.buffer = <char*>allocate(&workspace.per_thread, WINDOW_BUFFER_BYTES if has_buffer else 0)

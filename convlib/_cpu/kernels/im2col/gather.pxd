# pad and im2col compute
#
#     windows[tap, output] = image[boundary(output * stride + tap * dilation - pad_before)]
#
# on every axis. Elements are copied as bytes. A task owns a tile of outputs, with all their taps.

from ...runtime.engine cimport CACHE_LINE_BYTES, Engine, ThreadTeam, run_tasks
from ..base.boundary cimport OUTSIDE, IndexRun
from ..base.window_params cimport WindowAxis, WindowParams
from ..im2col.tile_iterator cimport (
    WINDOW_BUFFER_BYTES, TileIterator, WindowState, choose_tile_sizes, count_tasks,
    get_input_extent, initialize_iterator, initialize_window_state, map_window_run,
)
from ..im2col.transfer cimport (
    COPY, FILL, WINDOW_TILE_BYTES, Transfer, TransferAxis, insert_transfer_axis, transfer_region
)
from ..io.convert cimport get_native_format
from ..simd.vectors cimport *


cdef inline bint has_contiguous_rows(const WindowParams* params) noexcept nogil:
    """Whether the image is contiguous along the innermost axis of the windows."""
    return params.rank == 0 or params.axes[params.rank - 1].image_byte_stride == params.item_bytes


cdef inline bint needs_elementwise_copy(const WindowParams* params) noexcept nogil:
    """Whether elements are read one at a time. Those of a scalar's size are read as vectors."""
    return not has_contiguous_rows(params) and params.item_bytes != sizeof(scalar)


cdef inline noinline_void gather_axis(
    TileIterator* iterator, int axis_index, char* destination, const char* source
) noexcept nogil:
    cdef const WindowParams* params = iterator.params
    if axis_index == params.rank:
        iterator.transfer.kind = FILL if source == params.fill else COPY
        transfer_region(iterator.transfer, destination, <char*>source, iterator.axes, axis_index)
        return
    cdef const WindowAxis* axis = &params.axes[axis_index]
    cdef Py_ssize_t tap, output
    cdef IndexRun run
    for tap in range(axis.taps):
        output = iterator.start[axis_index]
        while output < iterator.stop[axis_index]:
            run = map_window_run(axis, tap, output, iterator.stop[axis_index])
            if source == params.fill:
                run = IndexRun(OUTSIDE, 0, iterator.stop[axis_index] - output)
            iterator.axes[axis_index] = TransferAxis(
                run.length, axis.output_byte_stride, run.direction * axis.image_byte_stride
            )
            gather_axis(
                iterator, axis_index + 1,
                destination + tap * axis.tap_byte_stride + output * axis.output_byte_stride,
                params.fill if run.index == OUTSIDE
                else source + run.index * axis.image_byte_stride,
            )
            output += run.length


cdef inline void stage_patch(const TileIterator* iterator, char* patch) noexcept nogil:
    """Copy the padded input of the tile to `patch`, whose strides are `iterator.byte_strides`."""
    cdef WindowParams params
    cdef TileIterator padding
    cdef WindowAxis* axis
    cdef int axis_index
    params.rank, params.fill = iterator.params.rank, iterator.params.fill
    padding.params, padding.transfer = &params, iterator.transfer
    for axis_index in range(params.rank):
        params.axes[axis_index] = iterator.params.axes[axis_index]
        axis = &params.axes[axis_index]
        padding.start[axis_index] = 0
        padding.stop[axis_index] = get_input_extent(
            axis, iterator.stop[axis_index] - iterator.start[axis_index]
        )
        axis.pad_before -= iterator.start[axis_index] * axis.stride
        axis.taps, axis.stride, axis.output_byte_stride = 1, 1, iterator.byte_strides[axis_index]
    gather_axis(&padding, 0, patch, iterator.params.image)


cdef inline void gather_unpadded(TileIterator* iterator, char* source) noexcept nogil:
    """Copy the tile, with all its taps, as one region. `source` needs no padding, and its strides
    are `iterator.byte_strides`."""
    cdef char* destination = iterator.params.windows
    cdef const WindowAxis* axis
    cdef int axis_index, axis_count = 0
    for axis_index in range(iterator.params.rank):
        axis = &iterator.params.axes[axis_index]
        destination += iterator.start[axis_index] * axis.output_byte_stride
        axis_count = insert_transfer_axis(
            iterator.axes, axis_count,
            TransferAxis(
                axis.taps, axis.tap_byte_stride, axis.dilation * iterator.byte_strides[axis_index]
            ),
        )
        axis_count = insert_transfer_axis(
            iterator.axes, axis_count,
            TransferAxis(
                iterator.stop[axis_index] - iterator.start[axis_index], axis.output_byte_stride,
                axis.stride * iterator.byte_strides[axis_index],
            ),
        )
    iterator.transfer.kind = COPY
    transfer_region(iterator.transfer, destination, source, iterator.axes, axis_count)


cdef inline void gather_tile(void* context, Py_ssize_t task, Py_ssize_t _round) noexcept nogil:
    cdef const WindowState* state = <WindowState*>context
    cdef const WindowParams* params = state.params
    cdef const WindowAxis* axis
    cdef double patch_bytes = params.item_bytes, copied_bytes = params.item_bytes
    cdef Py_ssize_t first, extent, offset = 0
    cdef bint is_inside = True
    cdef TileIterator iterator
    cdef int axis_index
    initialize_iterator(params, task, &iterator)
    iterator.transfer = Transfer(COPY, get_native_format(), params.item_bytes)
    for axis_index in range(params.rank - 1, -1, -1):
        axis = &params.axes[axis_index]
        first = iterator.start[axis_index] * axis.stride - axis.pad_before
        extent = get_input_extent(axis, iterator.stop[axis_index] - iterator.start[axis_index])
        is_inside &= 0 <= first <= axis.size - extent
        offset += first * axis.image_byte_stride if is_inside else 0
        iterator.byte_strides[axis_index] = <Py_ssize_t>min(patch_bytes, WINDOW_BUFFER_BYTES)
        patch_bytes *= extent
        copied_bytes *= <double>axis.taps * (iterator.stop[axis_index] - iterator.start[axis_index])
    if is_inside and has_contiguous_rows(params):
        for axis_index in range(params.rank):
            iterator.byte_strides[axis_index] = params.axes[axis_index].image_byte_stride
        gather_unpadded(&iterator, params.image + offset)
    elif (
        needs_elementwise_copy(params) and patch_bytes <= min(WINDOW_BUFFER_BYTES, copied_bytes / 3)
    ):
        # Elements that are copied several times are first reordered once, to the windows' layout.
        stage_patch(&iterator, state.buffer)
        gather_unpadded(&iterator, state.buffer)
    else:
        gather_axis(&iterator, 0, params.windows, params.image)


cdef inline void plan_gather_tiles(WindowParams* params) noexcept nogil:
    """The tile sizes were tuned with benchmarks.interfaces. They do not affect the result."""
    cdef double position_count = 1, tap_count = 1, stride_product = 1
    cdef double default_size = WINDOW_TILE_BYTES // params.item_bytes, max_size = default_size
    cdef WindowAxis* axis
    cdef int axis_index, contiguous_axis = -1
    for axis_index in range(params.rank):
        axis = &params.axes[axis_index]
        axis.start, axis.stop = 0, axis.outputs
        position_count *= axis.outputs
        tap_count *= axis.taps
        stride_product *= axis.stride
        if (
            axis_index < params.rank - 1 and axis.outputs > 1
            and axis.image_byte_stride == params.item_bytes
        ):
            contiguous_axis = axis_index  # The image and the windows have different innermost axes.
    if tap_count >= 3 * stride_product and needs_elementwise_copy(params):
        max_size /= stride_product  # The tile's patch must fit in the buffer.
    elif (
        params.rank and params.axes[params.rank - 1].outputs * params.item_bytes >= CACHE_LINE_BYTES
    ):
        # Large tiles amortize the iteration, unless short rows are copied in several passes.
        max_size *= 4
    # A small array with many taps is still divided into several tasks.
    choose_tile_sizes(
        params,
        <Py_ssize_t>max(min(max(position_count / 8, default_size / tap_count), max_size), 1),
        contiguous_axis,
    )
    count_tasks(params)


cdef inline int run_gather(void* state, ThreadTeam* team) except -1:
    cdef WindowParams* params = (<WindowState*>state).params
    if not params.is_tiled:
        plan_gather_tiles(params)
    return run_tasks(team, gather_tile, params.task_count, params.cycles)


cdef inline Engine make_gather_engine() noexcept:
    return Engine(sizeof(WindowState), initialize_window_state, NULL, run_gather)

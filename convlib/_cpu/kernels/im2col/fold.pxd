# The adjoint of gather.pxd: each window element is added to the image element that a gather copies
# it from. A task owns a tile of the image, so no two tasks write the same element. It accumulates
# in the image itself if that holds aligned native scalars, and otherwise in the workspace.

from libc.stdint cimport uintptr_t

from ...runtime.engine cimport Engine, ThreadTeam, run_tasks
from ..base.accumulation cimport REDUCTION_BLOCK_SIZE
from ..base.boundary cimport MODE_ZEROS, OUTSIDE, IndexRun
from ..base.integers cimport *
from ..base.tensors cimport *
from ..base.window_params cimport WindowAxis, WindowParams
from ..im2col.tile_iterator cimport (
    TileIterator, WindowState, choose_tile_sizes, count_tasks, get_input_extent,
    initialize_iterator, initialize_window_state, map_window_run,
)
from ..im2col.transfer cimport (
    ADD, ADD_COMPENSATED, FILL, READ, WINDOW_TILE_BYTES, WRITE, Transfer, TransferAxis,
    TransferKind, transfer_region,
)
from ..io.convert cimport get_native_format, is_native
from ..simd.vectors cimport *


cdef inline noinline_void fold_axis(
    TileIterator* iterator, int axis_index, char* destination, char* source, bint is_initial
) noexcept nogil:
    """Add the windows to the tile, recursing over the axes from `axis_index` on.

    `is_initial` is set if the accumulators were initialized from this region, so that it is
    skipped unless a later axis is in the padding.
    """
    if axis_index == iterator.params.rank:
        if not is_initial:
            transfer_region(iterator.transfer, destination, source, iterator.axes, axis_index)
        return
    cdef const WindowAxis* axis = &iterator.params.axes[axis_index]
    cdef Py_ssize_t tap, output, index, direction, skip_count, length, low, high
    cdef IndexRun run
    for tap in range(axis.taps):
        output = 0
        while output < axis.outputs:
            run = map_window_run(axis, tap, output, axis.outputs)
            # Clip the run to the tile.
            index = run.index - iterator.start[axis_index]
            direction = run.direction
            low, high = -index, iterator.stop[axis_index] - 1 - run.index
            if direction < 0:
                low, high = -high, -low
            skip_count, length = 0, run.length if low <= 0 <= high else 0
            if direction:
                skip_count = max(-floor_div(-low, absolute_value(direction)), 0)
                length = (
                    min(floor_div(high, absolute_value(direction)) + 1, run.length) - skip_count
                )
            if length > 0:
                iterator.axes[axis_index] = TransferAxis(
                    length, direction * iterator.byte_strides[axis_index], axis.output_byte_stride
                )
                fold_axis(
                    iterator, axis_index + 1,
                    destination
                    + (index + skip_count * direction) * iterator.byte_strides[axis_index],
                    source + tap * axis.tap_byte_stride
                    + (output + skip_count) * axis.output_byte_stride,
                    is_initial and run.index == output - axis.pad_before,
                )
            output += run.length


cdef inline void transfer_accumulators(
    TileIterator* iterator, TransferKind kind, char* accumulators, char* data, ElementFormat format,
    bint is_image,
) noexcept nogil:
    """Transfer all of the tile's accumulators. `data` is the address that corresponds to the first
    one, in the image if `is_image` is set and otherwise in the windows."""
    cdef const WindowAxis* axes = &iterator.params.axes[0]
    cdef int axis_index
    for axis_index in range(iterator.params.rank):
        iterator.axes[axis_index] = TransferAxis(
            iterator.stop[axis_index] - iterator.start[axis_index],
            iterator.byte_strides[axis_index],
            axes[axis_index].image_byte_stride if is_image else axes[axis_index].output_byte_stride,
        )
    transfer_region(
        Transfer(kind, format, sizeof(scalar)), accumulators, data, iterator.axes,
        iterator.params.rank,
    )


cdef inline char* find_unpadded_tile(const TileIterator* iterator) noexcept nogil:
    """Return the tile's address in the windows if they contain it, as a padded array does.
    Otherwise return NULL."""
    cdef char* windows = iterator.params.windows
    cdef const WindowAxis* axis
    cdef int axis_index
    for axis_index in range(iterator.params.rank):
        axis = &iterator.params.axes[axis_index]
        if axis.taps > 1 or axis.stride > 1:
            return NULL
        if (
            iterator.start[axis_index] + axis.pad_before < 0
            or iterator.stop[axis_index] + axis.pad_before > axis.outputs
        ):
            return NULL
        windows += (iterator.start[axis_index] + axis.pad_before) * axis.output_byte_stride
    return windows


cdef inline void fold_tile(void* context, Py_ssize_t task, Py_ssize_t _round) noexcept nogil:
    cdef const WindowState* state = <WindowState*>context
    cdef const WindowParams* params = state.params
    cdef char* image = params.image
    cdef char* accumulators = state.buffer
    cdef char* unpadded = NULL
    cdef Py_ssize_t element_count = 1, address_bits = <uintptr_t>image
    cdef scalar zero = 0
    cdef TileIterator iterator
    cdef int axis_index
    initialize_iterator(params, task, &iterator)
    for axis_index in range(params.rank - 1, -1, -1):
        iterator.byte_strides[axis_index] = element_count * sizeof(scalar)
        element_count *= iterator.stop[axis_index] - iterator.start[axis_index]
        image += (
            (iterator.start[axis_index] - params.axes[axis_index].start)
            * params.axes[axis_index].image_byte_stride
        )
        address_bits |= params.axes[axis_index].image_byte_stride
    if params.is_long_reduction:
        fill_zeros(<scalar*>(accumulators + WINDOW_TILE_BYTES), element_count)
    elif is_native(params.image_format) and address_bits % sizeof(scalar) == 0:
        accumulators = image
        for axis_index in range(params.rank):
            iterator.byte_strides[axis_index] = params.axes[axis_index].image_byte_stride
    if not params.accumulates:
        unpadded = find_unpadded_tile(&iterator)
        if unpadded:
            transfer_accumulators(
                &iterator, READ, accumulators, unpadded, params.window_format, False
            )
        else:
            transfer_accumulators(
                &iterator, FILL, accumulators, <char*>&zero, get_native_format(), False
            )
    elif accumulators != image:
        transfer_accumulators(&iterator, READ, accumulators, image, params.image_format, True)
    iterator.transfer = Transfer(
        ADD_COMPENSATED if params.is_long_reduction else ADD, params.window_format, sizeof(scalar)
    )
    fold_axis(&iterator, 0, accumulators, params.windows, unpadded != NULL)
    if accumulators != image:
        transfer_accumulators(&iterator, WRITE, accumulators, image, params.image_format, True)


cdef inline double analyze_fold_axis(WindowParams* params, WindowAxis* axis) noexcept nogil:
    """Return an upper bound on the number of terms that `axis` adds to one element. If the fold
    accumulates, also narrow the axis to the elements that receive a term."""
    cdef Py_ssize_t tap, output, last, low = axis.stop, high = axis.start
    cdef double term_count = 0
    cdef IndexRun run
    for tap in range(axis.taps):
        output = 0
        while output < axis.outputs:
            run = map_window_run(axis, tap, output, axis.outputs)
            output += run.length
            if run.index != OUTSIDE:
                last = run.index + (run.length - 1) * run.direction
                low = min(low, run.index, last)
                high = max(high, run.index + 1, last + 1)
                term_count += 1 if run.direction else run.length
    if params.accumulates:
        low = max(low, axis.start)
        params.image += (low - axis.start) * axis.image_byte_stride
        axis.start = low
        axis.stop = max(min(high, axis.stop), low)
    if axis.mode == MODE_ZEROS:  # Only windows that contain an element add to it.
        term_count = min(term_count, axis.outputs, ceil_div(get_input_extent(axis, 1), axis.stride))
    return term_count


cdef inline void plan_fold_tiles(WindowParams* params) noexcept nogil:
    cdef double term_count = 1
    cdef int axis_index
    for axis_index in range(params.rank):
        term_count *= analyze_fold_axis(params, &params.axes[axis_index])
    params.is_long_reduction = term_count > 2 * REDUCTION_BLOCK_SIZE
    choose_tile_sizes(params, WINDOW_TILE_BYTES // sizeof(scalar), -1)
    count_tasks(params)


cdef inline int run_fold(void* state, ThreadTeam* team) except -1:
    cdef WindowParams* params = (<WindowState*>state).params
    if not params.is_tiled:
        plan_fold_tiles(params)
    return run_tasks(team, fold_tile, params.task_count, params.cycles)


cdef inline Engine make_fold_engine() noexcept:
    return Engine(sizeof(WindowState), initialize_window_state, NULL, run_fold)

# The partitions of a loop nest. A tile is a region of the destination, and a weight block is a
# range of groups, filters and channels.
#
# An input gradient with stride S uses the polyphase decomposition: each position produces S
# outputs, one per phase, and each tap belongs to one phase, so no zeros are inserted. The other
# passes have one phase and one output per position.

from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *

cdef struct Tile:
    Py_ssize_t start[4]
    Py_ssize_t count[4]  # entries in the table

# Either whole groups or a part of one group.
cdef struct WeightBlock:
    Py_ssize_t groups, filters, channels
    Py_ssize_t filter, channel  # first indices, counted across all groups

# The taps that write one phase.
cdef struct Phase:
    Py_ssize_t first_output[4]  # offset of the phase's output within a position
    Py_ssize_t first_tap[4]
    Py_ssize_t taps[4]
    Py_ssize_t start, stop  # the phase's range in the engine's table of offsets or chunks

# The tile shape for which a thread last filled its table of positions.
cdef struct PositionTableState:
    Py_ssize_t position_counts[4]
    Py_ssize_t count


cdef inline Tile get_tile(const LoopNest* loop_nest, Py_ssize_t index) noexcept nogil:
    """Return tile `index`, in C order.

    A tile holds whole positions or, if the stride exceeds the tile size, some phases of one
    position.
    """
    cdef const Dim* dim
    cdef Py_ssize_t tile_index, tiles_per_position, first_phase
    cdef Tile tile
    cdef int axis
    for axis in range(WIDTH, -1, -1):
        dim = &loop_nest.dims[axis]
        tile_index = 0
        if dim.tile_count > 1:
            tile_index = index % dim.tile_count
            index //= dim.tile_count
        tile.start[axis] = tile_index * dim.tile_size
        tile.count[axis] = dim.tile_size
        if dim.tile_size < dim.outputs_per_position:
            tiles_per_position = ceil_div(dim.outputs_per_position, dim.tile_size)
            first_phase = tile_index % tiles_per_position * dim.tile_size
            tile.start[axis] = (
                tile_index // tiles_per_position * dim.outputs_per_position + first_phase
            )
            tile.count[axis] = min(dim.tile_size, dim.outputs_per_position - first_phase)
        tile.count[axis] = min(tile.count[axis], dim.output_size - tile.start[axis])
    return tile


cdef inline bint is_full_tile(const LoopNest* loop_nest, const Tile* tile) noexcept nogil:
    """Return whether no edge of the destination truncates `tile`."""
    cdef int axis
    for axis in range(4):
        if tile.count[axis] < loop_nest.dims[axis].tile_size:
            return False
    return True


cdef inline WeightBlock get_weight_block(
    const LoopNest* loop_nest, Py_ssize_t index
) noexcept nogil:
    """Return block `index`, ordered by group, then filter, then channel."""
    cdef Py_ssize_t channel_blocks = ceil_div(loop_nest.channels, loop_nest.channel_block)
    cdef Py_ssize_t filter_blocks = ceil_div(loop_nest.filters, loop_nest.filter_block)
    cdef Py_ssize_t channel = index % channel_blocks * loop_nest.channel_block
    cdef Py_ssize_t filter = index // channel_blocks % filter_blocks * loop_nest.filter_block
    cdef Py_ssize_t group = index // channel_blocks // filter_blocks * loop_nest.group_block
    return WeightBlock(
        min(loop_nest.group_block, loop_nest.groups - group),
        min(loop_nest.filter_block, loop_nest.filters - filter),
        min(loop_nest.channel_block, loop_nest.channels - channel),
        group * loop_nest.filters + filter, group * loop_nest.channels + channel,
    )


cdef inline Phase get_phase(const LoopNest* loop_nest, Py_ssize_t index) noexcept nogil:
    """Return phase `index`. The caller sets its `start` and `stop`."""
    cdef const Dim* dim
    cdef Py_ssize_t tap, offset
    cdef Phase phase
    cdef int axis
    phase.start = phase.stop = 0
    for axis in range(WIDTH, -1, -1):
        dim = &loop_nest.dims[axis]
        phase.first_tap[axis] = phase.first_output[axis] = 0
        phase.taps[axis] = dim.taps
        if dim.outputs_per_position > 1:
            tap = index % min(dim.taps, dim.phase_period)
            index //= min(dim.taps, dim.phase_period)
            offset = tap * dim.dilation - dim.pad_before
            phase.first_tap[axis] = tap
            phase.taps[axis] = ceil_div(dim.taps - tap, dim.phase_period)
            phase.first_output[axis] = (
                offset - floor_div(offset, dim.outputs_per_position) * dim.outputs_per_position
            )
    return phase


cdef inline Py_ssize_t count_phase_taps(const Phase* phase) noexcept nogil:
    return phase.taps[DEPTH] * phase.taps[HEIGHT] * phase.taps[WIDTH]


cdef inline bint locate_phase_in_tile(
    const LoopNest* loop_nest, const Phase* phase, const Tile* tile,
    const Py_ssize_t* element_stride, Py_ssize_t* offset, Py_ssize_t* position_counts,
) noexcept nogil:
    """Return whether `tile` contains outputs of `phase`.

    If so, set `offset` to the offset of the first one in a buffer with `element_stride`, and
    `position_counts` to their count along each axis.
    """
    cdef Py_ssize_t first_output, phase_count
    cdef int axis
    offset[0] = 0
    for axis in range(4):
        phase_count = loop_nest.dims[axis].outputs_per_position
        position_counts[axis] = tile.count[axis]
        if phase_count > 1:
            first_output = phase.first_output[axis] - tile.start[axis] % phase_count
            if not 0 <= first_output < tile.count[axis]:
                return False
            offset[0] += first_output * element_stride[axis]
            position_counts[axis] = ceil_div(tile.count[axis] - first_output, phase_count)
    return True


cdef inline bint update_table_key(
    PositionTableState* table_state, const Py_ssize_t* position_counts
) noexcept nogil:
    """Record `position_counts`, and return whether they changed and the table must be refilled."""
    cdef bint has_changed = False
    cdef int axis
    for axis in range(4):
        has_changed |= table_state.position_counts[axis] != position_counts[axis]
        table_state.position_counts[axis] = position_counts[axis]
    return has_changed


cdef inline Py_ssize_t get_tap_coordinate(
    const LoopNest* loop_nest, int axis, Py_ssize_t tap
) noexcept nogil:
    """Return the source coordinate that `tap` reads at position 0 of `axis`."""
    cdef const Dim* dim = &loop_nest.dims[axis]
    cdef Py_ssize_t offset = tap * dim.dilation - dim.pad_before
    if not loop_nest.is_input_gradient:
        return offset
    return (
        -offset if dim.outputs_per_position == 1 else -floor_div(offset, dim.outputs_per_position)
    )

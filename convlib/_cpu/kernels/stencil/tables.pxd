# The stencil engine's tables of columns, strips and pointers.

from ..base.accumulation cimport REDUCTION_BLOCK_SIZE
from ..base.boundary cimport OUTSIDE, IndexRun
from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Phase, Tile, WeightBlock, get_phase, is_full_tile, update_table_key
from ..io.buffers cimport supports_bfloat_access, supports_vector_access
from ..io.loader cimport (
    Patch, get_loaded_length, get_position_stride, get_tap_offset, load_patch, map_patch_run
)
from ..micro.strips cimport (
    BFLOAT_CHANNELS, CHANNELS, MAX_BFLOAT_TAPS, MAX_MIXED_TAPS, MAX_STRIP_ROWS, Column, Strip
)
from ..simd.vectors cimport *
from ..stencil.state cimport (
    ColumnChunk, StencilState, count_vector_positions, get_signed_tap_spacing, get_tap_stride
)


cdef inline Py_ssize_t fill_columns(
    const StencilState* stencil, const Phase* phase, int requested_length, Column* columns
) noexcept nogil:
    """Write the columns of `phase` that have `requested_length` taps, and return their count.

    The columns are those of the first channel.
    """
    cdef const LoopNest* loop_nest = stencil.loop_nest
    cdef const Patch* patch = &stencil.patch
    cdef int axis = stencil.config.slide_axis
    cdef int outer = HEIGHT if axis == DEPTH else DEPTH, inner = HEIGHT if axis == WIDTH else WIDTH
    cdef Py_ssize_t tap_spacing = stencil.config.tap_spacing, taps = loop_nest.dims[axis].taps
    cdef Py_ssize_t i, j, outer_tap, inner_tap, start, tap, remaining, count, length
    cdef Py_ssize_t column_count = 0
    cdef Column line
    for i in range(phase.taps[outer]):
        outer_tap = phase.first_tap[outer] + i * loop_nest.dims[outer].phase_period
        for j in range(phase.taps[inner]):
            inner_tap = phase.first_tap[inner] + j * loop_nest.dims[inner].phase_period
            line.input_offset = (
                get_tap_offset(patch, outer, outer_tap) + get_tap_offset(patch, inner, inner_tap)
            )
            line.tap = (
                outer_tap * get_tap_stride(loop_nest, outer)
                + inner_tap * get_tap_stride(loop_nest, inner)
            )
            for start from phase.first_tap[axis] <= start < min(
                tap_spacing, taps
            ) by loop_nest.dims[axis].phase_period:
                remaining = ceil_div(taps - start, tap_spacing)
                tap = (
                    start + (remaining - 1) * tap_spacing if get_signed_tap_spacing(stencil) < 0
                    else start
                )
                for count in range(ceil_div(remaining, stencil.max_column_taps), 0, -1):
                    length = ceil_div(remaining, count)
                    if length == requested_length:
                        columns[column_count] = Column(
                            (line.input_offset + get_tap_offset(patch, axis, tap))
                            // stencil.offset_unit,
                            line.tap + tap * get_tap_stride(loop_nest, axis), 0,
                        )
                        column_count += 1
                    tap += length * get_signed_tap_spacing(stencil)
                    remaining -= length
    return column_count


cdef inline int get_max_column_length(const StencilState* stencil) noexcept nogil:
    cdef Py_ssize_t taps = stencil.loop_nest.dims[stencil.config.slide_axis].taps
    return min(ceil_div(taps, stencil.config.tap_spacing), stencil.max_column_taps)


cdef inline void fill_column_chunks(
    const StencilState* stencil, Py_ssize_t channels
) noexcept nogil:
    """Fill the column and chunk tables, with each phase's columns sorted by decreasing length."""
    cdef const LoopNest* loop_nest = stencil.loop_nest
    cdef Column* columns = stencil.columns
    cdef Column previous
    cdef ColumnChunk* chunk
    cdef Phase* phase
    cdef Py_ssize_t index, i, count, start, column_count = 0, chunk_count = 0
    cdef Py_ssize_t channel_stride = (
        0 if stencil.config.has_channel_lanes else stencil.patch.element_stride[CHANNEL]
    )
    cdef int length
    for index in range(loop_nest.phase_count):
        phase = stencil.phases + index
        phase[0] = get_phase(loop_nest, index)
        phase.start = chunk_count
        for length in range(get_max_column_length(stencil), 0, -1):
            start = column_count
            count = fill_columns(stencil, phase, length, columns + start)
            column_count += count * channels
            for i in range(start + count, column_count):
                previous = columns[i - count]
                columns[i] = Column(
                    previous.input_offset + channel_stride, previous.tap + loop_nest.taps,
                    previous.member + 1,
                )
            chunk = stencil.chunks + chunk_count - 1
            if chunk_count > phase.start and not loop_nest.is_weight_gradient:
                if length + 1 == chunk.length <= MAX_MIXED_TAPS:
                    chunk.shorter_count = min(
                        column_count - start, REDUCTION_BLOCK_SIZE // chunk.length - chunk.count
                    )
                    start += chunk.shorter_count
            while start < column_count:
                count = min(column_count - start, REDUCTION_BLOCK_SIZE // length)
                stencil.chunks[chunk_count] = ColumnChunk(start, count, 0, length)
                start += count
                chunk_count += 1
        phase.stop = chunk_count


cdef inline void fill_strips(
    StencilState* stencil, const Py_ssize_t* position_counts, const Py_ssize_t* output_stride
) noexcept nogil:
    """Cover the positions of a tile with strips. `output_stride` is in elements per position."""
    if not update_table_key(&stencil.table_state, position_counts):
        return
    cdef int other_axis, axis = stencil.config.slide_axis
    cdef int outer = HEIGHT if axis == DEPTH else DEPTH, inner = HEIGHT if axis == WIDTH else WIDTH
    cdef Py_ssize_t unit = count_vector_positions(stencil, axis)
    cdef Py_ssize_t vectors = position_counts[axis] // unit, strip_count = 0
    cdef Py_ssize_t input_stride[4]
    cdef Py_ssize_t n, i, j, residue, position, remaining, count
    cdef Py_ssize_t vector_spacing = stencil.config.vector_spacing
    cdef bint uses_register_tiles = (
        stencil.config.has_channel_lanes or not stencil.loop_nest.is_weight_gradient
    )
    cdef Py_ssize_t max_rows = MAX_STRIP_ROWS if uses_register_tiles else REDUCTION_BLOCK_SIZE
    cdef Strip strip
    for other_axis in range(4):
        input_stride[other_axis] = (
            get_position_stride(&stencil.patch, other_axis) // stencil.offset_unit
        )
    for n in range(position_counts[BATCH]):
        for i in range(position_counts[outer]):
            # The extra residue is the final partial vector of a strip that runs along the lane
            # axis.
            for residue in range(vector_spacing + 1):
                position, remaining = residue * unit, ceil_div(vectors - residue, vector_spacing)
                if residue == vector_spacing:
                    position = vectors * unit
                    remaining = position_counts[axis] > position
                for count in range(ceil_div(remaining, max_rows), 0, -1):
                    strip.rows = ceil_div(remaining, count)
                    for j from 0 <= j < (
                        position_counts[inner]
                    ) by count_vector_positions(stencil, inner):
                        strip.lanes = LANES
                        if not stencil.config.has_channel_lanes:
                            strip.lanes = min(
                                position_counts[WIDTH] - (position if axis == WIDTH else j), LANES
                            )
                        strip.input_offset = n * input_stride[BATCH] + i * input_stride[outer]
                        strip.input_offset += (
                            j * input_stride[inner] + position * input_stride[axis]
                        )
                        strip.output_offset = n * output_stride[BATCH] + i * output_stride[outer]
                        strip.output_offset += (
                            j * output_stride[inner] + position * output_stride[axis]
                        )
                        stencil.strips[strip_count] = strip
                        strip_count += 1
                    position += strip.rows * stencil.slide_positions
                    remaining -= strip.rows
    stencil.sweep.strip_count = strip_count
    stencil.sweep.output_slide_stride = stencil.slide_positions * output_stride[axis]


cdef inline noinline_void fill_pointers(
    const StencilState* stencil, const Tile* tile, int axis, const scalar** pointers,
    const char* data,
) noexcept nogil:
    """Fill the indirection table along `axis` and all later axes. `data` is NULL in padding."""
    cdef const Patch* patch = &stencil.patch
    cdef const Dim* dim = &stencil.loop_nest.dims[axis]
    cdef Py_ssize_t element_stride = patch.element_stride[axis] // stencil.offset_unit
    cdef Py_ssize_t byte_stride = patch.source.byte_stride[axis]
    cdef Py_ssize_t length = get_loaded_length(patch, axis, tile), segment, filled_count
    cdef Py_ssize_t run_byte_stride, i
    cdef const scalar** entries
    cdef const char* address
    cdef IndexRun run
    for segment in range(dim.segment_count):
        filled_count = 0
        while filled_count < length:
            run = map_patch_run(stencil.loop_nest, tile, axis, segment, filled_count, length)
            entries = pointers + (segment * dim.segment_length + filled_count) * element_stride
            address, run_byte_stride = NULL, 0
            if data != NULL and run.index != OUTSIDE:
                address = data + run.index * byte_stride
                run_byte_stride = run.direction * byte_stride
            if axis == WIDTH:
                address = <const char*>patch.data if address == NULL else address
                for i in range(run.length):
                    entries[i] = <const scalar*>(address + i * run_byte_stride)
            else:
                for i in range(run.length):
                    fill_pointers(
                        stencil, tile, axis + 1, entries + i * element_stride,
                        address + i * run_byte_stride,
                    )
            filled_count += run.length


cdef inline void try_bfloat_lanes(StencilState* stencil) noexcept nogil:
    """Read bfloat16 channels in place, widening on each load, if few columns load each element."""
    cdef const ConvParams* params = stencil.params
    if (
        HAS_NARROW_MASKS and stencil.sweep.kind == CHANNELS and not params.loop_nest.fill
        and get_max_column_length(stencil) <= MAX_BFLOAT_TAPS and params.loop_nest.taps <= 32
        and supports_bfloat_access(&params.source)
        and (not params.loop_nest.is_weight_gradient or supports_bfloat_access(&params.destination))
    ):
        stencil.sweep.kind = BFLOAT_CHANNELS


cdef inline bint is_read_in_place(const StencilState* stencil, const Tensor* tensor) noexcept nogil:
    cdef const LoopNest* loop_nest = stencil.loop_nest
    if stencil.sweep.kind == BFLOAT_CHANNELS:
        return True
    if stencil.config.has_channel_lanes and not HAS_MASKS and loop_nest.groups % LANES:
        return False  # `load_padded` would read beyond the array.
    return (
        not stencil.config.prefers_copy
        and supports_vector_access(loop_nest, tensor, stencil.lane_axis)
    )


cdef inline void load_block(
    StencilState* stencil, const Tile* tile, const WeightBlock* block
) noexcept nogil:
    """Load the patch of `tile` and `block`, or point the indirection table at the source.

    In the second case, the pointers of padding address the fill value at the start of the patch.
    """
    cdef const scalar** pointers = stencil.sweep.pointers
    cdef const Tensor* source = stencil.patch.source
    cdef scalar* patch = stencil.patch.data
    cdef Py_ssize_t i, pixel_count = stencil.patch_pixel_count
    cdef Py_ssize_t offset = block.channel * source.byte_stride[CHANNEL]
    if pointers != NULL and not stencil.has_pointers:
        stencil.has_pointers = True
        for i in range(stencil.offset_unit):
            patch[i] = <scalar>stencil.loop_nest.fill
        for i in range(pixel_count + 4 * stencil.sweep.source_slide_stride):
            pointers[i] = patch + (i if i < pixel_count else 0) * stencil.offset_unit
    if pointers != NULL and is_read_in_place(stencil, source):
        # A stale pointer could read beyond the source in a partial last block, so reset all
        # pointers for a partial tile.
        for i in range(0 if is_full_tile(stencil.loop_nest, tile) else pixel_count):
            pointers[i] = patch
        fill_pointers(stencil, tile, BATCH, pointers, source.data + offset)
    else:
        load_patch(&stencil.patch, tile, block.channel, block.groups * block.channels)

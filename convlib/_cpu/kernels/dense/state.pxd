# The state that the passes of the dense engine share. The engine is an implicit GEMM of positions
# by panels of filters, which micro/gemm.pxd computes.
#
# A panel has the layout [k][filter]. The reduction index k runs phase by phase. Within a phase it
# follows the patch: tap-major if the patch is channels-last, otherwise channel-major.

from ...runtime.engine cimport Workspace, allocate
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Phase, PositionTableState, Tile, count_phase_taps
from ..io.loader cimport Patch, get_position_stride, get_tap_offset, initialize_patch
from ..io.weight_copy cimport set_tap_axes
from ..micro.gemm cimport RowOffsets, get_register_tile_rows
from ..micro.prefetch cimport QUEUE_BYTES, PrefetchQueue, PrefetchStream, fill_queue
from ..simd.vectors cimport *

# The bytes of this struct are part of the cache key of packed weights, so it must have no padding.
cdef struct DenseConfig:
    Py_ssize_t width  # filters per panel
    Py_ssize_t skips_padding  # whether products with zero padding are omitted

# Winograd's direct fallback also uses this state.
cdef struct DenseState:
    const ConvParams* params
    const LoopNest* loop_nest
    Py_ssize_t width
    Patch patch
    RowOffsets* position_offsets  # one entry per position of the tile
    PositionTableState table_state
    PrefetchQueue queue
    # Approximate reduction steps per position; sets the prefetch rate.
    double reduction_per_position


cdef inline void initialize_dense_state(
    DenseState* dense, const ConvParams* params, Workspace* workspace, Py_ssize_t width,
    Py_ssize_t alignment, Py_ssize_t min_patch_size,
) noexcept nogil:
    """Allocate the per-thread buffers. The patch has at least `min_patch_size` elements."""
    cdef const LoopNest* loop_nest = params.loop_nest
    cdef Py_ssize_t patch_size = max(
        initialize_patch(&dense.patch, params, alignment) + LANES, min_patch_size
    )
    dense.params, dense.loop_nest, dense.width = params, loop_nest, width
    dense.patch.data = <operand*>allocate(&workspace.per_thread, patch_size * sizeof(operand))
    dense.position_offsets = <RowOffsets*>allocate(
        &workspace.per_thread, loop_nest.tile_position_count * sizeof(RowOffsets)
    )
    dense.reduction_per_position = loop_nest.channel_block * loop_nest.taps
    if loop_nest.prefetches and width > LANES:  # A one-vector panel has no free load slot.
        dense.queue.lines = <const char**>allocate(&workspace.per_thread, QUEUE_BYTES)


cdef inline void queue_streams(
    DenseState* dense, PrefetchStream* streams, const Tile* tile, Py_ssize_t panel_count
) noexcept nogil:
    """Queue `streams` to be prefetched while `panel_count` panels are computed on `tile`."""
    cdef double step_count = (
        dense.reduction_per_position * panel_count / get_register_tile_rows(dense.width // LANES)
    )
    cdef int axis
    for axis in range(4):
        step_count *= tile.count[axis] / <double>dense.loop_nest.dims[axis].outputs_per_position
    fill_queue(&dense.queue, streams, step_count)


cdef inline Py_ssize_t fill_position_offsets(
    const Patch* patch, const Py_ssize_t* position_counts, const Py_ssize_t* output_stride,
    RowOffsets* row_offsets,
) noexcept nogil:
    """Write the patch and output offsets of each position of a tile, and return their count."""
    cdef RowOffsets strides[4]
    cdef RowOffsets row
    cdef Py_ssize_t n, d, h, w, row_count = 0
    cdef int axis
    for axis in range(4):
        strides[axis] = RowOffsets(
            get_position_stride(patch, axis),
            patch.loop_nest.dims[axis].outputs_per_position * output_stride[axis],
        )
    for n in range(position_counts[BATCH]):
        for d in range(position_counts[DEPTH]):
            for h in range(position_counts[HEIGHT]):
                row.input_offset = (
                    n * strides[BATCH].input_offset + d * strides[DEPTH].input_offset
                    + h * strides[HEIGHT].input_offset
                )
                row.output_offset = (
                    n * strides[BATCH].output_offset + d * strides[DEPTH].output_offset
                    + h * strides[HEIGHT].output_offset
                )
                for w in range(position_counts[WIDTH]):
                    row_offsets[row_count].input_offset = (
                        row.input_offset + w * strides[WIDTH].input_offset
                    )
                    row_offsets[row_count].output_offset = (
                        row.output_offset + w * strides[WIDTH].output_offset
                    )
                    row_count += 1
    return row_count


cdef inline void fill_tap_offsets(
    const Patch* patch, const Phase* phase, Py_ssize_t channels, Py_ssize_t* k_offsets,
    Py_ssize_t element_stride,
) noexcept nogil:
    """Write the patch offset of each tap and channel of `phase`, `element_stride` entries apart."""
    cdef const Dim* dims = &patch.loop_nest.dims[0]
    cdef Py_ssize_t tap_stride = (
        element_stride * (channels if patch.loop_nest.is_channels_last else 1)
    )
    cdef Py_ssize_t channel_stride = (
        element_stride * (1 if patch.loop_nest.is_channels_last else count_phase_taps(phase))
    )
    cdef Py_ssize_t d, h, w, channel, plane, row, offset
    for d in range(phase.taps[DEPTH]):
        plane = get_tap_offset(patch, DEPTH, phase.first_tap[DEPTH] + d * dims[DEPTH].phase_period)
        for h in range(phase.taps[HEIGHT]):
            row = get_tap_offset(
                patch, HEIGHT, phase.first_tap[HEIGHT] + h * dims[HEIGHT].phase_period
            )
            for w in range(phase.taps[WIDTH]):
                offset = get_tap_offset(
                    patch, WIDTH, phase.first_tap[WIDTH] + w * dims[WIDTH].phase_period
                )
                offset += plane + row
                for channel in range(channels):
                    k_offsets[channel * channel_stride] = (
                        offset + channel * patch.element_stride[CHANNEL]
                    )
                k_offsets += tap_stride


cdef inline void set_panel_axes(
    const DenseState* dense, const Phase* phase, Py_ssize_t channels, Region* region
) noexcept nogil:
    """Set the strides of `region` to those of a panel with `channels` channels of `phase`."""
    cdef bint is_channels_last = dense.loop_nest.is_channels_last
    set_tap_axes(phase.taps, dense.width * (channels if is_channels_last else 1), region)
    region.axes[CHANNEL].element_stride = (
        dense.width * (1 if is_channels_last else count_phase_taps(phase))
    )

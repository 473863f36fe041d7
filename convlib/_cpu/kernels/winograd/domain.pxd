# The layout of Winograd's three operands in the transformed domain, for any rank, stride and
# dilation.
#
# Along an axis, taps that are `subfilter_period` apart read the patch `subfilter_dilation`
# positions apart, so they form a subfilter of the polyphase decomposition. Each subfilter is
# partitioned into subkernels of equal length, the last of which is padded with zeros. Subkernels
# are reduced like additional channels. A subtile is the set of outputs of one transform.
#
# An axis with one point is not transformed. Each of its taps is a subkernel, and they all read the
# same polyphase component of the transformed source, at different offsets. A component has one
# entry per subtile along the transformed axes, and one per source element along the others.
#
# The reduction over subkernels and channels is partitioned into chunks, each of which holds whole
# subkernels or one slice of the channels. Each buffer has one extra point for error_check.pxd.
#
#     source       [point][slice][component][entry][channel]
#     weights      [chunk][point][subkernel][channel][filter of the panel]
#     destination  [point][subtile][filter of the panel]

from libc.stdint cimport uint64_t
from libc.string cimport memset

from ...runtime.engine cimport Arena, Workspace, allocate
from ..base.integers cimport *
from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..base.tiles cimport Phase, PositionTableState, Tile, get_phase, update_table_key
from ..dense.state cimport DenseState
from ..io.buffers cimport allocate_scalars, pad_to_odd_cache_lines
from ..io.loader cimport Patch, get_tap_offset
from ..micro.gemm cimport RowOffsets
from ..simd.vectors cimport *
from ..winograd.error_check cimport SubtileOutput

cdef enum:
    INTERMEDIATE_VECTORS = 192  # size of the buffer between two passes, chosen to fit in L1

# The transform F(outputs, taps) along one axis.
cdef struct TransformVariant:
    int points, outputs, taps
    Py_ssize_t output_spacing  # positions between consecutive outputs of a subtile
    Py_ssize_t subfilters, subkernels  # maximum counts in a phase
    Py_ssize_t subtiles  # in a full tile

cdef struct WinogradConfig:
    Py_ssize_t width  # filters per panel
    TransformVariant variants[4]
    Py_ssize_t points, subkernels, subtiles  # products over all axes
    Py_ssize_t reduction_block_size  # maximum reduction size of a chunk
    double error_bound  # error of the transforms: see error_check.pxd
    bint caches_weights  # whether weights are transformed once instead of per tile
    bint has_flat_rows  # whether the input transform treats a row's pixels and channels as one run
    bint has_few_filters  # whether the products use micro/dot_products.pxd
    bint is_causal  # whether outputs must be independent of later source elements
    bint rejects_input_statistics  # whether to reject weights that need input statistics

cdef struct Subkernel:
    Py_ssize_t component_offset  # of its component within a slice
    Py_ssize_t input_offset  # of its component within the patch
    Py_ssize_t entry_offset  # at which it reads its component
    bint starts_component  # whether it is the first subkernel that reads its component
    Py_ssize_t tap  # index of its first tap among the phase's taps, in C order
    Py_ssize_t tap_stride[4]
    int taps[4]

cdef struct ReductionChunk:
    const Subkernel* subkernels
    Py_ssize_t count  # subkernels
    Py_ssize_t channel, channels

# A run of consecutive subtiles, or of entries of a component, along WIDTH.
cdef struct SubtileRow:
    Py_ssize_t position[4]
    Py_ssize_t entry_offset  # within a component
    Py_ssize_t count

cdef struct TransformDomain:
    const LoopNest* loop_nest
    const Patch* patch
    WinogradConfig config
    Py_ssize_t chunk_count, slice_count, chunk_channels, chunk_subkernels
    Py_ssize_t phases_per_source  # consecutive phases that read the same components
    Py_ssize_t entry_stride[4]
    Py_ssize_t component_stride, slice_stride
    Py_ssize_t source_stride, destination_stride, weight_stride  # between points
    Py_ssize_t chunk_size  # elements per chunk of transformed weights
    Py_ssize_t chunk_row_count  # entries per chunk in `k_offsets`
    # Tables with one section per phase.
    Py_ssize_t* subkernel_counts
    Subkernel* subkernels
    Py_ssize_t* k_offsets  # source offsets of each chunk's reduction, within one point
    scalar* source
    scalar* destination
    # Temporary buffers of the transforms.
    scalar* intermediate
    SubtileOutput* outputs
    uint64_t* rejected_mask
    # Tables for the thread's current tile.
    PositionTableState table_state  # `count` is the number of subtiles
    SubtileRow* rows[2]  # indexed by `is_source`
    Py_ssize_t row_counts[2]
    RowOffsets* subtiles  # offsets in a component and in the destination
    Py_ssize_t* subtile_input_offsets  # the input offsets of `subtiles`, contiguous


cdef inline void compute_component_layout(TransformDomain* domain) noexcept nogil:
    cdef const LoopNest* loop_nest = domain.loop_nest
    cdef const TransformVariant* variant
    cdef Py_ssize_t size = round_up(domain.chunk_channels, LANES), component_count = 1
    cdef int axis
    if domain.config.has_flat_rows:
        size = domain.patch.element_stride[WIDTH]
    elif loop_nest.is_weight_gradient:
        size = pad_to_odd_cache_lines(size)
    for axis in range(WIDTH, -1, -1):
        variant = &domain.config.variants[axis]
        domain.entry_stride[axis] = size
        size *= (
            variant.subtiles if variant.points > 1
            else loop_nest.dims[axis].segment_count * loop_nest.dims[axis].segment_length
        )
        size = round_up(size, LANES)
        component_count *= variant.subkernels if variant.points > 1 else 1
    domain.component_stride = pad_to_odd_cache_lines(size)
    domain.slice_stride = component_count * domain.component_stride
    domain.source_stride = pad_to_odd_cache_lines(domain.slice_count * domain.slice_stride)


cdef inline Py_ssize_t get_patch_alignment(const ConvParams* params) noexcept nogil:
    """Return the patch's channel alignment: transforms load whole vectors of a pixel or row."""
    return 1 if (<const WinogradConfig*>params.config).has_flat_rows else LANES


cdef inline void initialize_domain(
    TransformDomain* domain, DenseState* dense, Workspace* workspace
) noexcept nogil:
    cdef const WinogradConfig* config = <const WinogradConfig*>dense.params.config
    cdef const LoopNest* loop_nest = dense.loop_nest
    cdef Py_ssize_t channels = loop_nest.channel_block, subkernels = config.subkernels
    cdef Py_ssize_t points = config.points + 1, subtiles = config.subtiles
    cdef Py_ssize_t vectors = ceil_div(channels, LANES)
    cdef Py_ssize_t intermediate_vectors = max(INTERMEDIATE_VECTORS, points)
    cdef int axis
    domain.loop_nest, domain.patch, domain.config = loop_nest, &dense.patch, config[0]
    dense.patch.loads_full_tile = True
    dense.reduction_per_position = channels * loop_nest.phase_count * subkernels * config.points
    for axis in range(4):
        dense.reduction_per_position /= config.variants[axis].outputs
    domain.phases_per_source = 1
    if config.variants[WIDTH].points == 1:
        domain.phases_per_source = min(
            loop_nest.dims[WIDTH].taps, loop_nest.dims[WIDTH].phase_period
        )
    vectors = ceil_div(vectors, ceil_div(vectors, max(config.reduction_block_size // LANES, 1)))
    domain.chunk_channels = min(vectors * LANES, channels)
    domain.chunk_subkernels = ceil_div(
        subkernels, ceil_div(subkernels, max(config.reduction_block_size // channels, 1))
    )
    domain.chunk_row_count = domain.chunk_subkernels * domain.chunk_channels
    domain.slice_count = ceil_div(channels, domain.chunk_channels)
    domain.chunk_count = ceil_div(subkernels, domain.chunk_subkernels) * domain.slice_count
    compute_component_layout(domain)
    domain.destination_stride = pad_to_odd_cache_lines(subtiles * config.width)
    domain.weight_stride = pad_to_odd_cache_lines(domain.chunk_row_count * config.width)
    domain.chunk_size = points * domain.weight_stride
    cdef Arena* tables = &workspace.tables
    cdef Arena* per_thread = &workspace.per_thread
    cdef Py_ssize_t phases = loop_nest.phase_count, offset_bytes = sizeof(Py_ssize_t), phase
    domain.subkernel_counts = <Py_ssize_t*>allocate(tables, phases * offset_bytes)
    domain.subkernels = <Subkernel*>allocate(tables, phases * subkernels * sizeof(Subkernel))
    domain.k_offsets = <Py_ssize_t*>allocate(
        tables, phases * domain.chunk_count * domain.chunk_row_count * offset_bytes
    )
    domain.source = allocate_scalars(
        per_thread, phases // domain.phases_per_source * points * domain.source_stride
    )
    domain.destination = allocate_scalars(per_thread, points * domain.destination_stride)
    domain.intermediate = allocate_scalars(per_thread, intermediate_vectors * LANES)
    domain.outputs = <SubtileOutput*>allocate(per_thread, points * sizeof(SubtileOutput))
    domain.rejected_mask = <uint64_t*>allocate(per_thread, intermediate_vectors * sizeof(uint64_t))
    domain.rows[0] = <SubtileRow*>allocate(per_thread, subtiles * sizeof(SubtileRow))
    domain.rows[1] = <SubtileRow*>allocate(
        per_thread, domain.component_stride // LANES * sizeof(SubtileRow)
    )
    domain.subtiles = <RowOffsets*>allocate(per_thread, subtiles * sizeof(RowOffsets))
    domain.subtile_input_offsets = <Py_ssize_t*>allocate(per_thread, subtiles * offset_bytes)
    for phase in range(phases if workspace.must_fill_tables else 0):
        fill_subkernel_tables(domain, phase)


cdef inline ReductionChunk get_chunk(
    const TransformDomain* domain, Py_ssize_t phase, Py_ssize_t index, Py_ssize_t channels
) noexcept nogil:
    """Return chunk `index` of `phase` for a block of `channels` channels.

    The chunk may be empty if the block or the phase is smaller than the maximum.
    """
    cdef Py_ssize_t start = index // domain.slice_count * domain.chunk_subkernels
    cdef Py_ssize_t channel = index % domain.slice_count * domain.chunk_channels
    return ReductionChunk(
        domain.subkernels + phase * domain.config.subkernels + start,
        max(min(domain.chunk_subkernels, domain.subkernel_counts[phase] - start), 0),
        channel, max(min(domain.chunk_channels, channels - channel), 0),
    )


cdef inline Py_ssize_t* get_chunk_offsets(
    const TransformDomain* domain, Py_ssize_t phase, Py_ssize_t chunk
) noexcept nogil:
    return domain.k_offsets + (phase * domain.chunk_count + chunk) * domain.chunk_row_count


cdef inline scalar* get_source_points(
    const TransformDomain* domain, Py_ssize_t phase
) noexcept nogil:
    phase //= domain.phases_per_source
    return domain.source + phase * (domain.config.points + 1) * domain.source_stride


cdef inline Py_ssize_t count_subkernels(
    const TransformDomain* domain, const Phase* phase, int axis
) noexcept nogil:
    """Return the subkernel count of `phase` along `axis`. Phases may differ in tap count."""
    cdef const TransformVariant* variant = &domain.config.variants[axis]
    cdef bint has_phases = domain.loop_nest.dims[axis].outputs_per_position > 1
    return ceil_div(phase.taps[axis], variant.taps) if has_phases else variant.subkernels


cdef inline Subkernel make_subkernel(
    const TransformDomain* domain, const Phase* phase, Py_ssize_t index
) noexcept nogil:
    cdef const Dim* dim
    cdef const TransformVariant* variant
    cdef Py_ssize_t element_stride = 1, component_stride = domain.component_stride
    cdef Py_ssize_t axis_subkernel, tap, length, start, offset
    # In an input gradient, later taps read earlier elements of the patch.
    cdef int axis, direction = -1 if domain.loop_nest.is_input_gradient else 1
    cdef Subkernel subkernel
    memset(&subkernel, 0, sizeof(Subkernel))
    subkernel.starts_component = True
    for axis in range(WIDTH, BATCH, -1):
        dim = &domain.loop_nest.dims[axis]
        variant = &domain.config.variants[axis]
        axis_subkernel = index % count_subkernels(domain, phase, axis)
        index //= count_subkernels(domain, phase, axis)
        tap = phase.first_tap[axis] + axis_subkernel % variant.subfilters
        length = ceil_div(dim.taps - tap, dim.subfilter_period)
        start = axis_subkernel // variant.subfilters * variant.taps
        subkernel.taps[axis] = min(length - start, variant.taps)
        tap += (start if direction > 0 else length - 1 - start) * dim.subfilter_period
        offset = get_tap_offset(domain.patch, axis, tap)
        if variant.points > 1:
            subkernel.input_offset += offset
            subkernel.component_offset += axis_subkernel * component_stride
            component_stride *= variant.subkernels
        else:
            subkernel.entry_offset += (
                offset // domain.patch.element_stride[axis] * domain.entry_stride[axis]
            )
            subkernel.starts_component &= axis_subkernel == 0
        subkernel.tap += tap // dim.phase_period * element_stride
        subkernel.tap_stride[axis] = (
            direction * (dim.subfilter_period // dim.phase_period) * element_stride
        )
        element_stride *= phase.taps[axis]
    return subkernel


cdef inline void fill_subkernel_tables(
    const TransformDomain* domain, Py_ssize_t phase_index
) noexcept nogil:
    """Fill the section of `subkernel_counts`, `subkernels` and `k_offsets` for one phase."""
    cdef Phase phase = get_phase(domain.loop_nest, phase_index)
    cdef Py_ssize_t count = 1, index, i, channel, offset
    cdef Py_ssize_t* k_offsets
    cdef ReductionChunk chunk
    cdef int axis
    for axis in range(DEPTH, 4):
        count *= count_subkernels(domain, &phase, axis)
    domain.subkernel_counts[phase_index] = count
    for i in range(count):
        domain.subkernels[phase_index * domain.config.subkernels + i] = make_subkernel(
            domain, &phase, i
        )
    for index in range(domain.chunk_count):
        chunk = get_chunk(domain, phase_index, index, domain.loop_nest.channel_block)
        k_offsets = get_chunk_offsets(domain, phase_index, index)
        for i in range(chunk.count):
            offset = index % domain.slice_count * domain.slice_stride
            offset += chunk.subkernels[i].component_offset + chunk.subkernels[i].entry_offset
            for channel in range(chunk.channels):
                k_offsets[i * domain.chunk_channels + channel] = offset + channel


cdef inline Py_ssize_t get_entry_stride(
    const TransformDomain* domain, int axis, bint is_source
) noexcept nogil:
    """Return the element stride in a component between consecutive items along `axis`."""
    cdef bint is_dense = is_source or domain.config.variants[axis].points > 1
    return domain.entry_stride[axis] * (1 if is_dense else domain.loop_nest.dims[axis].patch_stride)


cdef inline noinline_void fill_subtile_rows(
    TransformDomain* domain, const Tile* tile, int axis, bint is_source, SubtileRow row
) noexcept nogil:
    """Append the rows of `tile` along `axis` and all later axes to ``domain.rows[is_source]``.

    Along an axis that is not transformed, source rows count elements and destination rows count
    positions.
    """
    cdef const Dim* dim = &domain.loop_nest.dims[axis]
    cdef const TransformVariant* variant = &domain.config.variants[axis]
    cdef Py_ssize_t position_count = ceil_div(tile.count[axis], dim.outputs_per_position), residue
    cdef Py_ssize_t i
    cdef Py_ssize_t span = variant.outputs * variant.output_spacing, origin = row.entry_offset
    if is_source and variant.points == 1:
        position_count = (
            dim.segment_count * dim.segment_length
            - (variant.subtiles - position_count) * dim.patch_stride
        )
    for residue in range(min(variant.output_spacing, position_count)):
        row.count = ceil_div(position_count - residue, span)
        for i in range(1 if axis == WIDTH else row.count):
            row.position[axis] = residue + i * span
            row.entry_offset = residue * variant.subtiles // variant.output_spacing + i
            row.entry_offset = origin + row.entry_offset * get_entry_stride(domain, axis, is_source)
            if axis == WIDTH:
                domain.rows[is_source][domain.row_counts[is_source]] = row
                domain.row_counts[is_source] += 1
            else:
                fill_subtile_rows(domain, tile, axis + 1, is_source, row)


cdef inline void update_tile_tables(TransformDomain* domain, const Tile* tile) noexcept nogil:
    """Fill the row and subtile tables for `tile`, unless the previous tile had the same shape."""
    cdef Py_ssize_t index, i, subtile_count = 0
    cdef SubtileRow row
    if not update_table_key(&domain.table_state, tile.count):
        return
    row.entry_offset = 0
    for i in range(2):
        domain.row_counts[i] = 0
        fill_subtile_rows(domain, tile, BATCH, i, row)
    for index in range(domain.row_counts[0]):
        row = domain.rows[0][index]
        for i in range(row.count):
            domain.subtile_input_offsets[subtile_count] = (
                row.entry_offset + i * get_entry_stride(domain, WIDTH, False)
            )
            domain.subtiles[subtile_count] = RowOffsets(
                domain.subtile_input_offsets[subtile_count], subtile_count * domain.config.width
            )
            subtile_count += 1
    domain.table_state.count = subtile_count

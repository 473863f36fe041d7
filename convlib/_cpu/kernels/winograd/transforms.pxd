# Winograd's input, filter and output transforms, applied one axis at a time.

from ..base.integers cimport *
from ..base.tensors cimport *
from ..io.loader cimport get_position_stride
from ..micro.gemm cimport RowOffsets
from ..micro.toom_cook cimport (
    FILTER, INPUT, MAX_POINTS, OUTPUT, TransformKind, TransformLoop, TransformPass,
    run_transform_pass,
)
from ..simd.vectors cimport *
from ..winograd.domain cimport (
    INTERMEDIATE_VECTORS, ReductionChunk, Subkernel, SubtileRow, TransformDomain, TransformVariant,
    get_chunk, get_source_points,
)
from ..winograd.error_check cimport (
    ErrorChecker, OutputBatch, RejectedRow, SubtileOutput, accept_by_lower_bound, check_outputs
)
from ..winograd.operand_statistics cimport FilterStatistics

# The source or the destination of a transform.
cdef struct TransformOperand:
    scalar* data
    Py_ssize_t element_stride[4]  # entry BATCH is the stride between subtiles or channels

# The passes of one transform along all its axes.
cdef struct TransformPassList:
    TransformPass passes[3]
    int count
    TransformOperand intermediate
    Py_ssize_t batch_size  # subtiles per run of the passes
    int vectors  # vectors per run of the passes

# The outputs of a row of subtiles, as row offsets of the direct GEMM.
cdef struct OutputRow:
    RowOffsets origin
    RowOffsets element_stride[4]  # entry BATCH is the stride between subtiles
    Py_ssize_t subtiles
    int extent[4]  # outputs to store per subtile, along each axis
    int last_width  # the last subtile's extent along WIDTH


cdef inline TransformOperand make_point_operand(
    const TransformDomain* domain, scalar* data, Py_ssize_t element_stride, Py_ssize_t batch_stride
) noexcept nogil:
    """Return an operand whose points are in C order, `element_stride` elements apart."""
    cdef TransformOperand points
    cdef int axis
    points.data, points.element_stride[BATCH] = data, batch_stride
    for axis in range(WIDTH, BATCH, -1):
        points.element_stride[axis] = element_stride
        element_stride *= domain.config.variants[axis].points
    return points


cdef inline TransformOperand get_destination_points(const TransformDomain* domain) noexcept nogil:
    return make_point_operand(
        domain, domain.destination, domain.destination_stride, domain.config.width
    )


cdef inline TransformOperand get_subkernel_points(
    const TransformDomain* domain, scalar* chunk, Py_ssize_t subkernel
) noexcept nogil:
    chunk += subkernel * domain.chunk_channels * domain.config.width
    return make_point_operand(domain, chunk, domain.weight_stride, domain.config.width)


cdef inline void plan_transform_passes(
    const TransformDomain* domain, TransformKind transform, bint is_scaled,
    const int* coefficient_counts, const TransformOperand* source,
    const TransformOperand* destination, int vectors, TransformPassList* pass_list,
) noexcept nogil:
    """Fill `pass_list` with one pass per transformed axis.

    `coefficient_counts` is indexed by axis. If `destination` is NULL, the results stay in the
    intermediate buffer.
    """
    cdef const TransformVariant* variants = &domain.config.variants[0]
    cdef Py_ssize_t extent[4]
    cdef const TransformOperand* pass_source
    cdef const TransformOperand* pass_destination
    cdef TransformPass* transform_pass
    cdef Py_ssize_t points = domain.config.points
    cdef int axis, other_axis, last_axis = 0, loop
    for axis in range(DEPTH, 4):
        extent[axis] = coefficient_counts[axis] if transform == FILTER else variants[axis].points
        last_axis = axis if variants[axis].points > 1 else last_axis
    while vectors > 1 and vectors * points > INTERMEDIATE_VECTORS:
        vectors = (vectors + 1) // 2
    pass_list.vectors, pass_list.count = vectors, 0
    pass_list.batch_size = max(INTERMEDIATE_VECTORS // (vectors * points), 1)
    pass_list.intermediate = make_point_operand(
        domain, domain.intermediate, vectors * LANES, points * vectors * LANES
    )
    for axis in range(DEPTH, 4):
        if variants[axis].points == 1:
            continue
        pass_source = (
            <const TransformOperand*>&pass_list.intermediate if pass_list.count else source
        )
        pass_destination = (
            destination if axis == last_axis and destination != NULL
            else <const TransformOperand*>&pass_list.intermediate
        )
        transform_pass = pass_list.passes + pass_list.count
        transform_pass.transform = transform
        transform_pass.is_scaled = is_scaled
        transform_pass.squares = NULL
        transform_pass.points = variants[axis].points
        transform_pass.coefficient_count = coefficient_counts[axis]
        transform_pass.has_leading_coefficient = (
            not is_scaled or coefficient_counts[axis] == variants[axis].taps
        )
        transform_pass.source_stride = pass_source.element_stride[axis]
        transform_pass.destination_stride = pass_destination.element_stride[axis]
        transform_pass.loops[0] = TransformLoop(
            0, pass_source.element_stride[BATCH], pass_destination.element_stride[BATCH]
        )
        loop = 1
        for other_axis in range(DEPTH, 4):
            if other_axis != axis:
                transform_pass.loops[loop] = TransformLoop(
                    extent[other_axis], pass_source.element_stride[other_axis],
                    pass_destination.element_stride[other_axis],
                )
                loop += 1
        extent[axis] = coefficient_counts[axis] if transform == OUTPUT else variants[axis].points
        pass_list.count += 1


cdef inline inline_void run_transform_passes(
    TransformPassList* pass_list, const scalar* source, scalar* results, Py_ssize_t count,
    int vectors,
) noexcept nogil:
    cdef scalar* intermediate = pass_list.intermediate.data
    cdef int i
    for i in range(pass_list.count):
        pass_list.passes[i].loops[0].count, pass_list.passes[i].vectors = count, vectors
        run_transform_pass(
            <const scalar*>intermediate if i else source,
            intermediate if i < pass_list.count - 1 else results, pass_list.passes + i,
        )


cdef inline noinline_void transform_to_points(
    const TransformDomain* domain, bint is_scaled, const int* coefficient_counts,
    const TransformOperand* source, const TransformOperand* points, Py_ssize_t count, int vectors,
    const FilterStatistics* statistics,
) noexcept nogil:
    """Transform `count` items of `vectors` vectors each from `source` to `points`.

    This is the filter transform if `statistics` is given, and the input transform if it is NULL.
    """
    cdef TransformPassList pass_list
    cdef Py_ssize_t first_subtile
    cdef scalar* results
    cdef int vector
    plan_transform_passes(
        domain, INPUT if statistics == NULL else FILTER, is_scaled, coefficient_counts, source,
        points, vectors, &pass_list,
    )
    if pass_list.count == 1:
        pass_list.batch_size = count
    pass_list.passes[0].squares_stride = points.element_stride[BATCH]
    for first_subtile from 0 <= first_subtile < count by pass_list.batch_size:
        for vector from 0 <= vector < vectors by pass_list.vectors:
            results = points.data + first_subtile * points.element_stride[BATCH] + vector * LANES
            pass_list.passes[0].squares = (
                results + domain.config.points * points.element_stride[WIDTH]
            )
            if statistics != NULL:
                pass_list.passes[0].scales = <const scalar*>(statistics.scale + vector)
            run_transform_passes(
                &pass_list,
                source.data + first_subtile * source.element_stride[BATCH] + vector * LANES,
                results, min(count - first_subtile, pass_list.batch_size),
                min(vectors - vector, pass_list.vectors),
            )


cdef inline noinline_void transform_from_points(
    const TransformDomain* domain, bint is_scaled, const int* coefficient_counts,
    const TransformOperand* points, const OutputRow* row, ErrorChecker* checker,
) noexcept nogil:
    """Apply the output transform to `row`, store the outputs, and list the rejected ones."""
    cdef SubtileOutput* outputs = domain.outputs
    cdef int vectors = ceil_div(checker.product.width, LANES), vector
    cdef int rejected_indices[MAX_POINTS * MAX_POINTS * MAX_POINTS]
    cdef int d, h, w, i, rejected_index, output_count = 0
    cdef Py_ssize_t first_subtile, subtile, rejected_count = checker.rejected.count
    cdef Py_ssize_t start = rejected_count
    cdef Py_ssize_t last_point = domain.config.points * points.element_stride[WIDTH]
    cdef RowOffsets* row_offsets = checker.rejected.row_offsets
    cdef RejectedRow* rejected_rows = checker.rejected.rows
    cdef const RowOffsets* output_stride = &row.element_stride[0]
    cdef scalar* data
    cdef RowOffsets origin
    cdef TransformPassList pass_list
    plan_transform_passes(
        domain, OUTPUT, is_scaled, coefficient_counts, points, NULL, vectors, &pass_list
    )
    cdef const Py_ssize_t* element_stride = pass_list.intermediate.element_stride
    for w in range(row.extent[WIDTH]):
        for d in range(row.extent[DEPTH]):
            for h in range(row.extent[HEIGHT]):
                outputs[output_count].value_offset = (
                    d * element_stride[DEPTH] + h * element_stride[HEIGHT]
                    + w * element_stride[WIDTH]
                )
                outputs[output_count].offsets = RowOffsets(
                    d * output_stride[DEPTH].input_offset + h * output_stride[HEIGHT].input_offset
                    + w * output_stride[WIDTH].input_offset,
                    d * output_stride[DEPTH].output_offset + h * output_stride[HEIGHT].output_offset
                    + w * output_stride[WIDTH].output_offset,
                )
                output_count += 1
    cdef OutputBatch batch
    batch.values, batch.rejected_mask = pass_list.intermediate.data, domain.rejected_mask
    batch.outputs, batch.count, batch.rejected_indices = outputs, output_count, rejected_indices
    batch.value_stride, batch.threshold_stride = element_stride[BATCH], points.element_stride[BATCH]
    batch.output_stride = output_stride[BATCH].output_offset
    for first_subtile from 0 <= first_subtile < row.subtiles by pass_list.batch_size:
        batch.subtiles = min(row.subtiles - first_subtile, pass_list.batch_size)
        batch.last_count = output_count
        if first_subtile + batch.subtiles == row.subtiles:
            batch.last_count = row.last_width * row.extent[DEPTH] * row.extent[HEIGHT]
        for vector from 0 <= vector < vectors by pass_list.vectors:
            data = points.data + first_subtile * points.element_stride[BATCH] + vector * LANES
            batch.vector, batch.vectors = vector, min(vectors - vector, pass_list.vectors)
            batch.accumulators = (
                checker.product.accumulators + row.origin.output_offset
                + first_subtile * batch.output_stride
            )
            batch.accumulators += vector * LANES
            batch.thresholds = data + last_point
            run_transform_passes(
                &pass_list, data, pass_list.intermediate.data, batch.subtiles, batch.vectors
            )
            check_outputs(checker, &batch)
        for rejected_index in range(batch.rejected_count):
            subtile = rejected_indices[rejected_index] >> 16
            i = rejected_indices[rejected_index] & 0xFFFF
            rejected_rows[rejected_count].rejected_mask = (
                batch.rejected_mask[subtile * output_count + i]
            )
            subtile += first_subtile
            rejected_rows[rejected_count].thresholds = (
                points.data + subtile * points.element_stride[BATCH] + last_point
            )
            origin = outputs[i].offsets
            row_offsets[rejected_count].input_offset = (
                row.origin.input_offset + subtile * output_stride[BATCH].input_offset
                + origin.input_offset
            )
            row_offsets[rejected_count].output_offset = (
                row.origin.output_offset + subtile * output_stride[BATCH].output_offset
                + origin.output_offset
            )
            rejected_count += 1
    checker.rejected.count = rejected_count
    accept_by_lower_bound(&checker.product, checker.rejected, start)


cdef inline void transform_rows_to_points(
    const TransformDomain* domain, scalar* data, const Py_ssize_t* position_stride,
    TransformOperand points, int vectors, const FilterStatistics* statistics,
) noexcept nogil:
    """Transform all subtiles of a tile of grad_output, or of the source if `statistics` is NULL.

    `position_stride` is the element stride of `data` per position along each axis.
    """
    cdef bint is_source = statistics == NULL
    cdef const SubtileRow* row = domain.rows[is_source]
    cdef scalar* origin = points.data
    cdef int coefficient_counts[4]
    cdef TransformOperand subtiles
    cdef Py_ssize_t _index, count
    cdef int axis
    for axis in range(DEPTH, 4):
        coefficient_counts[axis] = domain.config.variants[axis].outputs
        subtiles.element_stride[axis] = (
            domain.config.variants[axis].output_spacing * position_stride[axis]
        )
    subtiles.element_stride[BATCH] = coefficient_counts[WIDTH] * subtiles.element_stride[WIDTH]
    for _index in range(domain.row_counts[is_source]):
        count, subtiles.data = row.count, data
        for axis in range(4):
            subtiles.data += row.position[axis] * position_stride[axis]
        if is_source:
            points.data = origin + row.entry_offset
            if domain.config.has_flat_rows:
                count, vectors = 1, ceil_div(count * position_stride[WIDTH], LANES)
        transform_to_points(
            domain, False, coefficient_counts, &subtiles, &points, count, vectors, statistics
        )
        points.data += count * points.element_stride[BATCH]
        row += 1


cdef inline void transform_input(
    const TransformDomain* domain, const scalar* patch_data, Py_ssize_t phase, Py_ssize_t channels
) noexcept nogil:
    """Transform `channels` channels of the patch into the components that `phase` reads."""
    cdef const Subkernel* subkernel
    cdef Py_ssize_t position_stride[4]
    cdef Py_ssize_t index, slice, entry_stride = domain.entry_stride[WIDTH]
    cdef ReductionChunk chunk
    cdef scalar* points
    cdef int axis
    for axis in range(4):
        position_stride[axis] = domain.patch.element_stride[axis]
        position_stride[axis] *= (
            domain.loop_nest.dims[axis].patch_stride if domain.config.variants[axis].points > 1
            else 1
        )
    for slice in range(ceil_div(channels, domain.chunk_channels)):
        chunk = get_chunk(domain, phase, slice, channels)
        points = get_source_points(domain, phase) + slice * domain.slice_stride
        for index in range(domain.subkernel_counts[phase]):
            subkernel = chunk.subkernels + index
            if subkernel.starts_component:
                transform_rows_to_points(
                    domain, <scalar*>patch_data + subkernel.input_offset + chunk.channel,
                    position_stride,
                    make_point_operand(
                        domain, points + subkernel.component_offset, domain.source_stride,
                        entry_stride,
                    ),
                    ceil_div(chunk.channels, LANES), NULL,
                )


cdef inline void transform_output(
    const TransformDomain* domain, const Py_ssize_t* position_counts,
    const Py_ssize_t* element_stride, ErrorChecker* checker,
) noexcept nogil:
    """Compute and check the outputs of a phase that has `position_counts` positions in the tile."""
    cdef const TransformVariant* variants = &domain.config.variants[0]
    cdef const SubtileRow* row = domain.rows[0]
    cdef TransformOperand points = get_destination_points(domain)
    cdef RowOffsets position_stride[4]
    cdef Py_ssize_t remaining[4]
    cdef int coefficient_counts[4]
    cdef OutputRow outputs
    cdef Py_ssize_t _index
    cdef int axis
    for axis in range(4):
        position_stride[axis] = RowOffsets(
            get_position_stride(domain.patch, axis),
            domain.loop_nest.dims[axis].outputs_per_position * element_stride[axis],
        )
        coefficient_counts[axis] = variants[axis].outputs
        outputs.element_stride[axis] = RowOffsets(
            variants[axis].output_spacing * position_stride[axis].input_offset,
            variants[axis].output_spacing * position_stride[axis].output_offset,
        )
    outputs.element_stride[BATCH].input_offset = (
        coefficient_counts[WIDTH] * outputs.element_stride[WIDTH].input_offset
    )
    outputs.element_stride[BATCH].output_offset = (
        coefficient_counts[WIDTH] * outputs.element_stride[WIDTH].output_offset
    )
    for _index in range(domain.row_counts[0]):
        outputs.origin = RowOffsets(0, 0)
        for axis in range(4):
            outputs.origin.input_offset += row.position[axis] * position_stride[axis].input_offset
            outputs.origin.output_offset += row.position[axis] * position_stride[axis].output_offset
            remaining[axis] = position_counts[axis] - row.position[axis]
            if variants[axis].output_spacing > 1:
                remaining[axis] = ceil_div(remaining[axis], variants[axis].output_spacing)
            outputs.extent[axis] = min(remaining[axis], coefficient_counts[axis])
        outputs.subtiles = (
            row.count - (remaining[WIDTH] <= (row.count - 1) * coefficient_counts[WIDTH])
        )
        outputs.last_width = min(
            remaining[WIDTH] - (outputs.subtiles - 1) * coefficient_counts[WIDTH],
            coefficient_counts[WIDTH],
        )
        transform_from_points(domain, False, coefficient_counts, &points, &outputs, checker)
        points.data += row.count * points.element_stride[BATCH]
        row += 1

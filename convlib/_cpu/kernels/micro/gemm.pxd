# The dense micro-kernel: a matrix product whose left operand is addressed through offset tables.
#
#     accumulators[row_offsets[r].output_offset + f] (+)=
#         sum over k of source[row_offsets[r].input_offset + k_offsets[k]] * panel[k][f]
#
# Source elements are broadcast against vectors of the panel, so the source may have any layout. In
# the forward pass, r is a position and k is a tap and channel. The weight gradient swaps them.
#
# If the panel is one vector wide, each multiply-add needs its own load, and loads limit the
# throughput. If `has_pairs`, one load therefore broadcasts two adjacent elements against two
# vectors of interleaved weights.

from libc.string cimport memset

from ...runtime.engine cimport CACHE_LINE_BYTES
from ..base.integers cimport ceil_div
from ..micro.epilogue cimport EpilogueParams, apply_epilogue
from ..micro.prefetch cimport PrefetchQueue, pop_lines
from ..simd.vectors cimport *

cdef enum:
    PANEL_VECTORS = REGISTER_COUNT // 8

# Element offsets of one row in the source and in the accumulators.
cdef struct RowOffsets:
    Py_ssize_t input_offset, output_offset

cdef struct GemmParams:
    const operand* source
    const RowOffsets* row_offsets
    Py_ssize_t rows
    const Py_ssize_t* k_offsets
    Py_ssize_t reduction_size  # at most REDUCTION_BLOCK_SIZE
    const operand* panel  # readable to the end of its last vector
    Py_ssize_t panel_stride
    int width  # at most PANEL_VECTORS * LANES
    scalar* accumulators
    bint accumulates  # whether to add to `accumulators` instead of overwriting them
    EpilogueParams epilogue
    Py_ssize_t prefetch_distance  # in elements, from a register tile's first source element
    bint prefetches_source  # whether narrow tiles prefetch too, as the source is not in cache
    bint has_pairs  # whether k_offsets[k + 1] == k_offsets[k] + 1 for each even k
    bint is_bfloat  # whether each source element and weight holds two bfloat16 values
    bint stores_bfloat  # requires `is_bfloat` and not `accumulates`
    PrefetchQueue* queue


cdef inline GemmParams make_gemm_params(
    PrefetchQueue* queue, Py_ssize_t panel_stride, bint accumulates
) noexcept nogil:
    """Return parameters with no epilogue, no pairs and no source prefetch."""
    cdef GemmParams product
    memset(&product, 0, sizeof(GemmParams))
    product.queue, product.panel_stride, product.accumulates = queue, panel_stride, accumulates
    return product


cdef inline inline_void multiply_register_tile(
    const GemmParams* product, const RowOffsets* row_offsets, int row_count, int rows,
    int vector_count, bint in_pairs, bint is_bfloat, bint prefetches_source,
) noexcept nogil:
    """Compute a register tile of `rows` by `vector_count`, and store its first `row_count` rows.

    `rows` and the later parameters are compile-time constants. With `in_pairs`, a `vector_count` of
    0 denotes half a vector, so that the weights of a pair fill one vector.
    """
    cdef vec accumulators[9][4]
    cdef vec weights[4]
    cdef const operand* sources[9]
    cdef const operand* panel = product.panel
    cdef const Py_ssize_t* k_offset = product.k_offsets
    cdef const Py_ssize_t* end = k_offset + product.reduction_size
    cdef Py_ssize_t element_stride = product.panel_stride
    cdef int r, v, last_lanes = product.width - max(vector_count - 1, 0) * LANES
    cdef scalar* destination
    cdef vec value
    for r in range(rows):
        sources[r] = <const operand*>launder_pointer(
            product.source + row_offsets[min(r, row_count - 1)].input_offset
        )
        for v in range(vector_count + in_pairs):
            accumulators[r][v] = splat(0)
    # Tiles of three or more vectors have a free load slot to prefetch the source of a later tile.
    # That slows narrower tiles by a few percent, so they do it only if `prefetches_source`.
    cdef const operand* next_source = sources[0] + product.prefetch_distance
    cdef const char** lines = (
        pop_lines(product.queue, product.reduction_size) if vector_count > 1 else NULL
    )
    cdef Py_ssize_t weight_rate = product.queue.weight_rate
    cdef const char* next_weights = product.queue.weights if weight_rate else <const char*>panel
    product.queue.weights += weight_rate * product.reduction_size
    while True:
        if vector_count > 1:
            prefetch(next_weights)
            next_weights += weight_rate
        if lines != NULL:
            prefetch(lines[0])
            lines += 1
        if vector_count > 2 or prefetches_source:
            prefetch(next_source)
            next_source += rows << in_pairs
        for v in range(vector_count + in_pairs):
            if not vector_count:
                weights[0], weights[1] = load(panel), load(panel + element_stride)
                weights[0] = interleave(weights, 2, 0)
            elif in_pairs:
                weights[v] = zip_in_blocks(load(panel), load(panel + element_stride), v)
            else:
                weights[v] = load(panel + v * LANES)
        for r in range(rows):
            if in_pairs:
                value = splat_pair(sources[r] + k_offset[0])
            else:
                value = (
                    splat(sources[r][k_offset[0]]) if is_bfloat
                    else load_multiplier(sources[r] + k_offset[0])
                )
            for v in range(vector_count + in_pairs):
                if is_bfloat:
                    accumulators[r][v] = add_bfloat_products(value, weights[v], accumulators[r][v])
                elif in_pairs:
                    accumulators[r][v] = mul_add(value, weights[v], accumulators[r][v])
                else:
                    accumulators[r][v] = mul_add_scalar(value, weights[v], accumulators[r][v])
        panel += element_stride << in_pairs
        k_offset += 1 + in_pairs
        if k_offset == end:
            break
    for r in range(rows if in_pairs else 0):
        if vector_count:
            value = unzip_in_blocks(accumulators[r][0], accumulators[r][1], 0)
            accumulators[r][0] = add(
                value, unzip_in_blocks(accumulators[r][0], accumulators[r][1], 1)
            )
        else:
            accumulators[r][1] = accumulators[r][0]
            accumulators[r][0] = add(
                deinterleave(accumulators[r], 2, 0), deinterleave(accumulators[r], 2, 1)
            )
    vector_count = max(vector_count, 1)
    if product.accumulates:
        for r in range(rows):
            destination = product.accumulators + row_offsets[min(r, row_count - 1)].output_offset
            for v in range(vector_count):
                value = load_lanes(
                    destination + v * LANES, LANES if v < vector_count - 1 else last_lanes
                )
                accumulators[r][v] = add(accumulators[r][v], value)
    if product.epilogue.bias != NULL:
        for r in range(rows):
            destination = product.accumulators + row_offsets[min(r, row_count - 1)].output_offset
            for v in range(vector_count):
                accumulators[r][v] = apply_epilogue(
                    &product.epilogue, accumulators[r][v], load(product.epilogue.bias + v * LANES),
                    destination + v * LANES,
                    make_mask(LANES if v < vector_count - 1 else last_lanes),
                )
    cdef scalar* origin = product.accumulators
    if is_bfloat and HAS_NARROW_TYPES and product.stores_bfloat:
        for r in range(rows):
            destination = origin + row_offsets[min(r, row_count - 1)].output_offset
            for v in range(vector_count):
                store_bfloat(
                    destination + v * LANES // 2, accumulators[r][v],
                    LANES if v < vector_count - 1 else last_lanes,
                )
        return
    for r in range(rows):
        if r < row_count:
            destination = origin + row_offsets[r].output_offset
            for v in range(vector_count):
                store_lanes(
                    destination + v * LANES, accumulators[r][v],
                    LANES if v < vector_count - 1 else last_lanes,
                )


cdef inline int get_register_tile_rows(int vector_count) noexcept nogil:
    """Return the row count that the vector registers allow, at most 8 for the address registers."""
    return min(REGISTER_COUNT * 3 // 4 // vector_count, 8)


cdef inline void set_weight_prefetch(const GemmParams* product, const void* panel) noexcept nogil:
    """Make `product` prefetch as many bytes from `panel` as it reads from its own panel."""
    cdef int tile_count = product.rows // get_register_tile_rows(ceil_div(product.width, LANES)) + 1
    cdef int row_bytes = product.panel_stride * sizeof(scalar)
    product.queue.weights = <const char*>panel
    product.queue.weight_rate = min((row_bytes + tile_count - 1) // tile_count, CACHE_LINE_BYTES)


cdef inline inline_void multiply_panel(
    const GemmParams* product, int vector_count, bint in_pairs, bint is_bfloat,
    bint prefetches_source,
) noexcept nogil:
    """Cover all rows with register tiles. The parameters after `product` are constants."""
    cdef int rows = get_register_tile_rows(vector_count + in_pairs)
    cdef const RowOffsets* row_offsets = product.row_offsets
    cdef Py_ssize_t remaining = product.rows
    # A tile of two rows cannot hide the multiply-add latency, so 7 or 8 rows become two tiles of
    # four.
    while remaining > 4 and not (rows == 6 and 6 < remaining <= 8):
        multiply_register_tile(
            product, row_offsets, min(remaining, rows), rows, vector_count, in_pairs, is_bfloat,
            prefetches_source,
        )
        row_offsets += rows
        remaining -= rows
    while remaining > 0:
        multiply_register_tile(
            product, row_offsets, min(remaining, 4), 4, vector_count, in_pairs, is_bfloat,
            prefetches_source,
        )
        row_offsets += 4
        remaining -= 4


cdef inline flatten_void multiply_pairs(const GemmParams* product) noexcept nogil:
    multiply_panel(product, 1, SCALAR_BITS == 32, False, False)


cdef inline flatten_void multiply_half_pairs(const GemmParams* product) noexcept nogil:
    multiply_panel(product, SCALAR_BITS != 32, SCALAR_BITS == 32, False, False)


cdef inline flatten_void multiply_1_vector(const GemmParams* product) noexcept nogil:
    cdef Py_ssize_t row
    if product.rows % 9:
        multiply_panel(product, 1, False, False, False)
    else:  # A weight gradient with 3 x 3 taps has a multiple of 9 rows.
        for row from 0 <= row < product.rows by 9:
            multiply_register_tile(product, product.row_offsets + row, 9, 9, 1, False, False, False)


cdef inline flatten_void multiply_2_vectors(const GemmParams* product) noexcept nogil:
    multiply_panel(product, 2, False, False, False)


cdef inline flatten_void multiply_3_vectors(const GemmParams* product) noexcept nogil:
    multiply_panel(product, min(3, PANEL_VECTORS), False, False, False)


cdef inline flatten_void multiply_4_vectors(const GemmParams* product) noexcept nogil:
    multiply_panel(product, PANEL_VECTORS, False, False, False)


cdef inline flatten_void multiply_half_pairs_with_prefetch(
    const GemmParams* product
) noexcept nogil:
    multiply_panel(product, SCALAR_BITS != 32, SCALAR_BITS == 32, False, True)


cdef inline flatten_void multiply_pairs_with_prefetch(const GemmParams* product) noexcept nogil:
    multiply_panel(product, 1, SCALAR_BITS == 32, False, True)


cdef inline flatten_void multiply_2_vectors_with_prefetch(const GemmParams* product) noexcept nogil:
    multiply_panel(product, 2, False, False, True)


cdef inline flatten_void multiply_bfloat_pairs(const GemmParams* product) noexcept nogil:
    multiply_panel(product, 1, True, True, False)


cdef inline flatten_void multiply_bfloat_1_vector(const GemmParams* product) noexcept nogil:
    multiply_panel(product, 1, False, True, False)


cdef inline flatten_void multiply_bfloat_2_vectors(const GemmParams* product) noexcept nogil:
    multiply_panel(product, 2, False, True, False)


cdef inline flatten_void multiply_bfloat_3_vectors(const GemmParams* product) noexcept nogil:
    multiply_panel(product, min(3, PANEL_VECTORS), False, True, False)


cdef inline flatten_void multiply_bfloat_4_vectors(const GemmParams* product) noexcept nogil:
    multiply_panel(product, PANEL_VECTORS, False, True, False)


cdef inline void run_bfloat_gemm(const GemmParams* product) noexcept nogil:
    if PANEL_VECTORS > 3 and product.width > 3 * LANES:
        multiply_bfloat_4_vectors(product)
    elif PANEL_VECTORS > 2 and product.width > 2 * LANES:
        multiply_bfloat_3_vectors(product)
    elif product.width > LANES:
        multiply_bfloat_2_vectors(product)
    elif product.has_pairs:
        multiply_bfloat_pairs(product)
    else:
        multiply_bfloat_1_vector(product)


cdef inline void run_gemm(const GemmParams* product) noexcept nogil:
    """Dispatch on `product.width`.

    Each width has its own function, because a combined one spills the row addresses.
    """
    if SCALAR_BITS == 32 and product.is_bfloat:
        run_bfloat_gemm(product)
    elif product.width > 3 * LANES:
        multiply_4_vectors(product)
    elif product.width > 2 * LANES:
        multiply_3_vectors(product)
    elif product.width > LANES:
        if product.prefetches_source:
            multiply_2_vectors_with_prefetch(product)
        else:
            multiply_2_vectors(product)
    elif not product.has_pairs:
        multiply_1_vector(product)
    elif 2 * product.width > LANES:
        if product.prefetches_source:
            multiply_pairs_with_prefetch(product)
        else:
            multiply_pairs(product)
    else:
        if product.prefetches_source:
            multiply_half_pairs_with_prefetch(product)
        else:
            multiply_half_pairs(product)

# The micro-kernel for few filters, whose lanes are channels:
#
#     accumulators[row_offsets[r].output_offset + f] (+)= sum over j and c of
#         source[row_offsets[r].input_offset + k_offsets[j * channels] + c] * panel[f][j][c]
#
# Each lane accumulates separately, and the lanes are added at the end. The panel is transposed,
# with `panel_stride` elements between filters, and `width` is at most LANES / 2.

from ..base.accumulation cimport reduce_lanes
from ..base.integers cimport *
from ..micro.gemm cimport GemmParams, RowOffsets
from ..simd.vectors cimport *

cdef enum:
    DOT_ROWS = REGISTER_COUNT // 4


cdef inline inline_void compute_dot_tile(
    const GemmParams* product, const RowOffsets* row_offsets, int row_count, Py_ssize_t channels,
    int filter, int filters, scalar* vectors,
) noexcept nogil:
    """Compute a register tile of DOT_ROWS by `filters`, a compile-time constant.

    `vectors` receives the accumulators as [row][filter][lane].
    """
    cdef vec accumulators[8][3]
    cdef vec weights[3]
    cdef const scalar* sources[8]
    cdef const scalar* panel = product.panel + filter * product.panel_stride
    cdef const Py_ssize_t* k_offsets = product.k_offsets
    cdef const scalar* weight
    cdef Py_ssize_t reduction_size = product.reduction_size, element_stride = product.panel_stride
    cdef Py_ssize_t k, channel
    cdef Py_ssize_t offset
    cdef mask lanes
    cdef vec value
    cdef int r, f
    for r in range(DOT_ROWS):
        sources[r] = <const scalar*>launder_pointer(
            product.source + row_offsets[min(r, row_count - 1)].input_offset
        )
        for f in range(filters):
            accumulators[r][f] = splat(0)
    for channel from 0 <= channel < channels by LANES:
        lanes = make_mask(min(channels - channel, LANES))
        for k from channel <= k < reduction_size by channels:
            offset = k_offsets[k]
            weight = panel + k
            for f in range(filters):
                weights[f] = load_masked(weight, lanes)
                weight = <const scalar*>launder_pointer(weight + element_stride)
            for r in range(DOT_ROWS):
                value = load_masked(sources[r] + offset, lanes)
                for f in range(filters):
                    accumulators[r][f] = mul_add(value, weights[f], accumulators[r][f])
    for r in range(DOT_ROWS):
        for f in range(filters):
            store(vectors + (r * product.width + filter + f) * LANES, accumulators[r][f])


cdef inline flatten_void compute_dot_products(
    const GemmParams* product, Py_ssize_t channels
) noexcept nogil:
    """Run the micro-kernel. It stores whole vectors, with zeros in the lanes beyond `width`."""
    cdef scalar vectors[64 * 16]
    cdef scalar totals[64 + 16]
    cdef const RowOffsets* row_offsets
    cdef Py_ssize_t row
    cdef int width = product.width, count = round_up(DOT_ROWS * width, LANES), row_count, i
    cdef scalar* destination
    cdef vec total
    fill_zeros(vectors + DOT_ROWS * width * LANES, (count - DOT_ROWS * width) * LANES)
    for row from 0 <= row < product.rows by DOT_ROWS:
        row_offsets = product.row_offsets + row
        row_count = min(product.rows - row, DOT_ROWS)
        i = 0
        while i < width:
            if width - i == 1:
                compute_dot_tile(product, row_offsets, row_count, channels, i, 1, vectors)
                i += 1
            elif width - i == 2 or width - i == 4:
                compute_dot_tile(product, row_offsets, row_count, channels, i, 2, vectors)
                i += 2
            else:
                compute_dot_tile(product, row_offsets, row_count, channels, i, 3, vectors)
                i += 3
        for i from 0 <= i < count by LANES:
            store(totals + i, reduce_lanes(vectors + i * LANES))
        for i in range(row_count):
            destination = product.accumulators + row_offsets[i].output_offset
            total = load_masked(totals + i * width, make_mask(width))
            store(destination, add(total, load(destination)) if product.accumulates else total)

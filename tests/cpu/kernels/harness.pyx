"""Python wrappers of the micro-kernels. Arrays have the scalar type of the build."""

cimport numpy as cnp
from libc.string cimport memset

from convlib._cpu.kernels.micro.dot_products cimport compute_dot_products
from convlib._cpu.kernels.micro.epilogue cimport EpilogueParams
from convlib._cpu.kernels.micro.gemm cimport (
    PANEL_VECTORS, GemmParams, RowOffsets, make_gemm_params, run_gemm
)
from convlib._cpu.kernels.micro.prefetch cimport (
    STREAM_COUNT, PrefetchQueue, PrefetchStream, reset_streams
)
from convlib._cpu.kernels.micro.strips cimport (
    CHANNELS, MAX_STRIP_ROWS, PIXELS, Column, StencilParams, Strip
)
from convlib._cpu.kernels.micro.sweeps cimport run_sweep
from convlib._cpu.kernels.micro.toom_cook cimport (
    TransformKind, TransformLoop, TransformPass, run_transform_pass
)
from convlib._cpu.kernels.simd.vectors cimport LANES, scalar

lanes, panel_vectors, max_strip_rows = LANES, PANEL_VECTORS, MAX_STRIP_ROWS


cdef scalar* get_data(cnp.ndarray array):
    return NULL if array is None else <scalar*>array.data


cdef EpilogueParams make_epilogue(accumulators, bias, residual):
    """Return ``relu(accumulators + bias + 2 * residual)``, or the identity if `bias` is None."""
    cdef Py_ssize_t byte_offset = <char*>get_data(residual) - <char*>get_data(accumulators)
    return EpilogueParams(
        get_data(bias), has_residual=True, residual_byte_offset=byte_offset, alpha=2, low=0,
        high=1e30,
    )


def call_gemm(
    source, row_offsets, k_offsets, panel, width, accumulators, accumulates, bias, residual,
    has_pairs, channels=0,
):
    """Run the GEMM micro-kernel or, if `channels` is nonzero, the dot-product micro-kernel."""
    cdef PrefetchQueue queue
    queue.next, queue.weights, queue.weight_rate = NULL, NULL, 0
    cdef GemmParams params = make_gemm_params(&queue, panel.shape[1], accumulates)
    params.source = get_data(source)
    params.row_offsets = <RowOffsets*>get_data(row_offsets)
    params.rows = len(row_offsets)
    params.k_offsets, params.reduction_size = <Py_ssize_t*>get_data(k_offsets), len(k_offsets)
    params.panel, params.width, params.accumulators = get_data(panel), width, get_data(accumulators)
    params.epilogue, params.has_pairs = make_epilogue(accumulators, bias, residual), has_pairs
    if channels:
        compute_dot_products(&params, channels)
    else:
        run_gemm(&params)


def call_stencil(
    source, weights, accumulators, int width, bint has_channel_lanes, bint is_weight_gradient, bias,
    residual,
):
    """Apply one column to one strip. Every array has one row per vector."""
    cdef PrefetchStream streams[STREAM_COUNT]
    cdef const scalar* pointers[64]
    cdef Column column = Column(0, 0, 0)
    cdef Strip strip = Strip(0, 0, len(accumulators), width)
    cdef StencilParams params
    memset(&params, 0, sizeof(StencilParams))
    params.kind = CHANNELS if has_channel_lanes else PIXELS
    reset_streams(streams)
    for i in range(64):
        pointers[i] = get_data(source) + <int>min(i, len(source) - 1) * LANES
    if has_channel_lanes:
        params.pointers, params.channels = pointers, width
    params.source, params.source_slide_stride = get_data(source), 1 if has_channel_lanes else LANES
    params.accumulators = get_data(accumulators)
    params.output_slide_stride = LANES
    params.streams = streams
    params.strips, params.strip_count, params.columns, params.column_count = &strip, 1, &column, 1
    params.weights = get_data(weights)
    params.weight_slide_stride = LANES
    params.is_weight_gradient = is_weight_gradient
    params.epilogue = make_epilogue(accumulators, bias, residual)
    run_sweep(&params, len(weights))


def call_transform(
    int kind, int points, int coefficient_count, bint is_scaled, source, destination
):
    """Transform one line of vectors."""
    cdef TransformPass params
    memset(&params, 0, sizeof(TransformPass))
    params.transform = <TransformKind>kind
    params.points = points
    params.coefficient_count = coefficient_count
    params.has_leading_coefficient, params.is_scaled, params.vectors = True, is_scaled, 1
    params.source_stride = params.destination_stride = LANES
    params.loops[0] = params.loops[1] = params.loops[2] = TransformLoop(1, 0, 0)
    run_transform_pass(get_data(source), get_data(destination), &params)

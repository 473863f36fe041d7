# The arithmetic of the CPU epilogue.
#
# Micro-kernels inline `apply_epilogue`: bias, residual and clipping. The other activations are too
# large to inline in each, so `apply_activation` runs afterward, while the outputs are in cache.

from libc.stdint cimport uintptr_t

from ..base.tensors cimport *
from ..simd.vectors cimport *

cdef extern from "_common/activation.h":
    enum:
        ACTIVATION_LEAKY_RELU, ACTIVATION_HARDSWISH, ACTIVATION_SIGMOID
        ACTIVATION_TANH, ACTIVATION_SILU, ACTIVATION_GELU

cdef extern from "_cpu/kernels/simd/transcendental.h" nogil:
    vec compute_one_plus_exp(vec x)
    vec compute_expm1(vec x)
    vec compute_weighted_tail(vec magnitude)

cdef struct EpilogueParams:
    const scalar* bias  # readable in whole vectors; NULL disables the whole epilogue
    bint has_residual
    Py_ssize_t residual_byte_offset  # from an output's address to its residual's
    scalar alpha
    scalar low, high


cdef inline vec clip(vec v, scalar low, scalar high) noexcept nogil:
    return minimum(splat(high), maximum(splat(low), v))


cdef inline vec apply_epilogue(
    const EpilogueParams* epilogue, vec total, vec bias, const scalar* address, mask lanes
) noexcept nogil:
    """Return clip(total + bias + alpha * residual) for `lanes` of the outputs at `address`."""
    total = add(total, bias)
    if epilogue.has_residual:
        address = <const scalar*>(<uintptr_t>address + epilogue.residual_byte_offset)
        total = mul_add(splat(epilogue.alpha), load_masked(address, lanes), total)
    return clip(total, epilogue.low, epilogue.high)


cdef inline vec compute_activation(vec x, int activation_kind, scalar slope) noexcept nogil:
    cdef vec zero = splat(0), y
    if activation_kind == ACTIVATION_LEAKY_RELU:
        return select_less(x, zero, mul(x, splat(slope)), x)
    if activation_kind == ACTIVATION_HARDSWISH:
        return mul(x, mul(clip(add(x, splat(3)), 0, 6), splat(1 / 6.0)))
    if activation_kind == ACTIVATION_TANH:
        y = compute_expm1(clip(add(x, x), -40, 40))
        return divide(y, add(y, splat(2)))
    if activation_kind == ACTIVATION_GELU:
        y = mul(x, splat(0.5))
        return sub(add(y, absolute(y)), compute_weighted_tail(absolute(x)))
    return divide(
        x if activation_kind == ACTIVATION_SILU else splat(1), compute_one_plus_exp(sub(zero, x))
    )


cdef inline inline_void apply_activation_to_rows(
    scalar* data, StridedAxis rows, Py_ssize_t count, int activation_kind, scalar slope
) noexcept nogil:
    cdef int tail_count = count % LANES
    cdef Py_ssize_t tail_start = count - tail_count, i, _row
    for _row in range(rows.count):
        for i from 0 <= i < tail_start by LANES:
            store(data + i, compute_activation(load(data + i), activation_kind, slope))
        if tail_count:
            store_masked(
                data + tail_start,
                compute_activation(
                    load_masked(data + tail_start, make_mask(tail_count)), activation_kind, slope
                ),
                make_mask(tail_count),
            )
        data += rows.element_stride


cdef inline flatten_void apply_activation(
    scalar* data, StridedAxis rows, Py_ssize_t count, int activation_kind, scalar slope
) noexcept nogil:
    """Apply the activation in place to `rows` of `count` contiguous elements."""
    if activation_kind == ACTIVATION_LEAKY_RELU:
        apply_activation_to_rows(data, rows, count, ACTIVATION_LEAKY_RELU, slope)
    elif activation_kind == ACTIVATION_HARDSWISH:
        apply_activation_to_rows(data, rows, count, ACTIVATION_HARDSWISH, slope)
    elif activation_kind == ACTIVATION_SIGMOID:
        apply_activation_to_rows(data, rows, count, ACTIVATION_SIGMOID, slope)
    elif activation_kind == ACTIVATION_TANH:
        apply_activation_to_rows(data, rows, count, ACTIVATION_TANH, slope)
    elif activation_kind == ACTIVATION_SILU:
        apply_activation_to_rows(data, rows, count, ACTIVATION_SILU, slope)
    else:
        apply_activation_to_rows(data, rows, count, ACTIVATION_GELU, slope)

# A mixed-radix FFT, in place, with one independent transform in each lane.
#
# A block of n elements is a polynomial modulo z**n - w**p. A level of radix p replaces it by its p
# remainders modulo z**(n / p) - w * exp(2j * pi * k / p). The twiddle factors w, ..., w**(p - 1)
# are therefore constant within a block, and the first modulus need not be z**n - 1. The spectrum
# is left in the order of that tree, since a convolution only multiplies it. See D. J. Bernstein,
# "Multidigit multiplication for mathematicians" (2001), section 7.
#
# Block i of a level with m blocks has its factors at index (m - 1) + i * (p - 1) of `twiddles`.
# The inverse transform is not divided by the length.

from ..fft.params cimport LaneTransform
from ..simd.vectors cimport *

cdef struct ComplexVector:
    vec re, im

cdef enum:
    L1_BLOCK_BYTES = 16384  # A smaller block is transformed level by level, and not depth first.


cdef inline ComplexVector make_complex(vec re, vec im) noexcept nogil:
    cdef ComplexVector value
    value.re = re
    value.im = im
    return value


cdef inline ComplexVector multiply_complex(
    ComplexVector a, ComplexVector b, bint conjugates_b
) noexcept nogil:
    if conjugates_b:
        return make_complex(
            mul_add(a.re, b.re, mul(a.im, b.im)), sub(mul(a.im, b.re), mul(a.re, b.im))
        )
    return make_complex(
        sub(mul(a.re, b.re), mul(a.im, b.im)), mul_add(a.im, b.re, mul(a.re, b.im))
    )


cdef inline ComplexVector add_complex(ComplexVector a, ComplexVector b) noexcept nogil:
    return make_complex(add(a.re, b.re), add(a.im, b.im))


cdef inline ComplexVector subtract_complex(ComplexVector a, ComplexVector b) noexcept nogil:
    return make_complex(sub(a.re, b.re), sub(a.im, b.im))


cdef inline ComplexVector scale_complex(scalar scale, ComplexVector a) noexcept nogil:
    return make_complex(mul(splat(scale), a.re), mul(splat(scale), a.im))


cdef inline inline_void store_conjugate_pair(
    ComplexVector* values, int radix, int k, ComplexVector even, ComplexVector odd, bint is_inverse
) noexcept nogil:
    """Store ``even + 1j * odd`` at `k` and ``even - 1j * odd`` at ``radix - k``, or the reverse."""
    k = radix - k if is_inverse else k
    values[k] = make_complex(sub(even.re, odd.im), add(even.im, odd.re))
    values[radix - k] = make_complex(add(even.re, odd.im), sub(even.im, odd.re))


cdef inline inline_void compute_butterfly(
    ComplexVector* v, int radix, bint is_inverse
) noexcept nogil:
    """The discrete Fourier transform of `radix` values, from 2 to 5."""
    cdef ComplexVector head = v[0]
    cdef ComplexVector outer_sum = add_complex(v[1], v[radix - 1])
    cdef ComplexVector outer_difference = subtract_complex(v[1], v[radix - 1])
    cdef ComplexVector inner_sum, inner_difference, even, odd
    cdef int k
    if radix == 2:
        v[0], v[1] = add_complex(head, v[1]), subtract_complex(head, v[1])
    elif radix == 3:
        v[0] = add_complex(head, outer_sum)
        even = add_complex(head, scale_complex(-0.5, outer_sum))
        odd = scale_complex(0.86602540378443865, outer_difference)  # sin(2 pi / 3)
        store_conjugate_pair(v, 3, 1, even, odd, is_inverse)
    elif radix == 4:
        inner_sum, even = add_complex(head, v[2]), subtract_complex(head, v[2])
        v[0], v[2] = add_complex(inner_sum, outer_sum), subtract_complex(inner_sum, outer_sum)
        store_conjugate_pair(v, 4, 1, even, outer_difference, is_inverse)
    else:
        inner_sum, inner_difference = add_complex(v[2], v[3]), subtract_complex(v[2], v[3])
        v[0] = add_complex(head, add_complex(outer_sum, inner_sum))
        for k in range(1, 3):  # The constants are cosines and sines of 2 pi / 5 and 4 pi / 5.
            even = add_complex(
                add_complex(
                    head, scale_complex(0.30901699437494742, outer_sum if k == 1 else inner_sum)
                ),
                scale_complex(-0.80901699437494742, inner_sum if k == 1 else outer_sum),
            )
            odd = add_complex(
                scale_complex(
                    0.95105651629515357 if k == 1 else 0.58778525229247313, outer_difference
                ),
                scale_complex(
                    0.58778525229247313 if k == 1 else -0.95105651629515357, inner_difference
                ),
            )
            store_conjugate_pair(v, 5, k, even, odd, is_inverse)


cdef inline inline_void transform_blocks(
    ComplexVector* data, Py_ssize_t block_count, Py_ssize_t stride, const scalar* twiddles,
    int radix, bint is_inverse,
) noexcept nogil:
    """One level of `block_count` adjacent blocks, each of ``radix * stride`` elements."""
    cdef ComplexVector factors[5]
    cdef ComplexVector values[5]
    cdef Py_ssize_t _block, _index
    cdef int j
    for _block in range(block_count):
        for j in range(1, radix):
            factors[j] = make_complex(splat(twiddles[2 * j - 2]), splat(twiddles[2 * j - 1]))
        for _index in range(stride):
            for j in range(radix):
                values[j] = make_complex(data[j * stride].re, data[j * stride].im)
                if j and not is_inverse:
                    values[j] = multiply_complex(values[j], factors[j], False)
            compute_butterfly(values, radix, is_inverse)
            for j in range(radix):
                if j and is_inverse:
                    values[j] = multiply_complex(values[j], factors[j], True)
                data[j * stride].re, data[j * stride].im = values[j].re, values[j].im
            data += 1
        data += (radix - 1) * stride
        twiddles += 2 * (radix - 1)


cdef inline inline_void select_radix(
    ComplexVector* data, Py_ssize_t block_count, Py_ssize_t stride, const scalar* twiddles,
    int radix, bint is_inverse,
) noexcept nogil:
    if radix == 4:
        transform_blocks(data, block_count, stride, twiddles, 4, is_inverse)
    elif radix == 2:
        transform_blocks(data, block_count, stride, twiddles, 2, is_inverse)
    elif radix == 3:
        transform_blocks(data, block_count, stride, twiddles, 3, is_inverse)
    else:
        transform_blocks(data, block_count, stride, twiddles, 5, is_inverse)


cdef inline flatten_void transform_level(
    ComplexVector* data, Py_ssize_t block_count, Py_ssize_t stride, const scalar* twiddles,
    int radix, bint is_inverse,
) noexcept nogil:
    """`transform_blocks`, compiled for each radix and direction."""
    if is_inverse:
        select_radix(data, block_count, stride, twiddles, radix, True)
    else:
        select_radix(data, block_count, stride, twiddles, radix, False)


cdef inline void transform_subtree(
    const LaneTransform* transform, ComplexVector* data, int level, Py_ssize_t level_block_count,
    Py_ssize_t first_block, Py_ssize_t block_count, Py_ssize_t block_size, bint is_inverse,
) noexcept nogil:
    """All levels from `level` on, for `block_count` of the `level_block_count` blocks there."""
    if level == transform.level_count:
        return
    cdef int child, radix = transform.radices[level]
    cdef Py_ssize_t stride = <unsigned>block_size // <unsigned>radix
    cdef const scalar* twiddles = <const scalar*>transform.twiddles
    twiddles += 2 * (level_block_count - 1 + first_block * (radix - 1))
    if not is_inverse:
        transform_level(data, block_count, stride, twiddles, radix, False)
    if block_size * sizeof(ComplexVector) > L1_BLOCK_BYTES:
        for child in range(radix):
            transform_subtree(
                transform, data + child * stride, level + 1, level_block_count * radix,
                first_block * radix + child, 1, stride, is_inverse,
            )
    else:
        transform_subtree(
            transform, data, level + 1, level_block_count * radix, first_block * radix,
            block_count * radix, stride, is_inverse,
        )
    if is_inverse:
        transform_level(data, block_count, stride, twiddles, radix, True)


cdef inline void transform_lanes(
    const LaneTransform* transform, ComplexVector* data, bint is_inverse
) noexcept nogil:
    transform_subtree(transform, data, 0, 1, 0, 1, transform.length, is_inverse)

# Conversion between scalars and elements of any supported format, by element or by vector.

from libc.float cimport FLT_MAX
from libc.math cimport copysign, fabs, ldexp, rint
from libc.stdint cimport int16_t, int32_t, int64_t, int8_t, uint16_t, uint32_t, uint64_t, uint8_t
from libc.string cimport memcpy

from ..base.tensors cimport *
from ..simd.vectors cimport *

cdef union ScalarBits:
    uint8_t raw[8]
    int8_t i8
    int16_t i16
    int32_t i32
    int64_t i64
    uint8_t u8
    uint16_t u16
    uint32_t u32
    uint64_t u64
    float f32
    double f64

# How a run of elements is read or written. Each kind but ELEMENTWISE takes a few instructions per
# vector.
cdef enum AccessKind:
    CONTIGUOUS  # native scalars
    STRIDE_2  # native scalars with an element stride of 2, 3 or 4; read only
    STRIDE_3
    STRIDE_4
    CONTIGUOUS_FLOAT16
    CONTIGUOUS_BFLOAT16
    CONTIGUOUS_UINT8
    CONTIGUOUS_PAIRS  # BFLOAT16_PAIR
    STRIDE_2_PAIRS
    CONTIGUOUS_INT16  # signed or unsigned
    CONTIGUOUS_FLOAT32  # read only, in the float64 build
    ELEMENTWISE


cdef inline ElementFormat get_native_format() noexcept nogil:
    return ElementFormat(FLOAT32 if SCALAR_BITS == 32 else FLOAT64, sizeof(scalar), False, False, 0)


cdef inline bint is_native(ElementFormat format) noexcept nogil:
    return format.kind == get_native_format().kind and not format.is_byteswapped


cdef inline float convert_half_to_float(uint16_t half) noexcept nogil:
    cdef uint32_t exponent = (half >> 10) & 31, fraction = half & 1023
    cdef ScalarBits bits
    if exponent == 0:
        bits.f32 = <float>fraction * <float>5.9604644775390625e-08  # 2**-24
    else:
        bits.u32 = ((255 if exponent == 31 else exponent + 112) << 23) | (fraction << 13)
    bits.u32 |= <uint32_t>(half & 0x8000) << 16
    return bits.f32


cdef inline uint16_t convert_float_to_half(float value) noexcept nogil:
    """Round to nearest, with ties to even."""
    cdef ScalarBits bits
    bits.f32 = value
    cdef uint16_t sign = (bits.u32 >> 16) & 0x8000
    bits.u32 &= 0x7FFFFFFF
    if bits.u32 >= 0x47800000:  # 65536
        return sign | (0x7E00 if bits.u32 > 0x7F800000 else 0x7C00)
    # The result is subnormal: adding 0.5 rounds it to a multiple of 2**-24.
    if bits.u32 < 0x38800000:
        bits.f32 += <float>0.5
        return sign | (bits.u32 & 0x7FF)
    return sign | ((bits.u32 - (112 << 23) + 0xFFF + ((bits.u32 >> 13) & 1)) >> 13)


cdef inline uint16_t convert_float_to_bfloat(float value) noexcept nogil:
    """Round to nearest, with ties to even. NaN becomes a quiet NaN."""
    cdef ScalarBits bits
    bits.f32 = value
    if value != value:
        return (bits.u32 >> 16) | 0x40
    return (bits.u32 + 0x7FFF + ((bits.u32 >> 16) & 1)) >> 16


cdef inline float round_to_float32(scalar value) noexcept nogil:
    """Round to nearest, but clamp magnitudes within a factor 1 + 2**-20 of FLT_MAX to FLT_MAX.

    Normalized float32 weights sum to 1 only within that factor, and -FLT_MAX is a common nodata
    value, which must stay finite.
    """
    if SCALAR_BITS == 64 and (fabs(value) > FLT_MAX) & (fabs(value) < FLT_MAX * (1 + 2.0**-20)):
        value = copysign(FLT_MAX, value)
    return <float>value


cdef inline scalar read_scalar(const char* address, ScalarKind kind) noexcept nogil:
    cdef ScalarBits bits
    if kind == FLOAT64 or kind == INT64 or kind == UINT64:
        memcpy(&bits, address, 8)
        if kind == FLOAT64:
            return <scalar>bits.f64
        return <scalar>bits.i64 if kind == INT64 else <scalar>bits.u64
    if kind == FLOAT32 or kind == INT32 or kind == UINT32:
        memcpy(&bits, address, 4)
        if kind == FLOAT32:
            return bits.f32
        return <scalar>bits.i32 if kind == INT32 else <scalar>bits.u32
    if kind == BOOL:
        return <scalar>((<uint8_t>address[0] + 255) >> 8)  # A comparison would become a branch.
    if kind == INT8 or kind == UINT8:
        return <scalar><int8_t>address[0] if kind == INT8 else <scalar><uint8_t>address[0]
    memcpy(&bits, address, 2)
    if kind == FLOAT16:
        return convert_half_to_float(bits.u16)
    if kind == BFLOAT16:
        bits.u32 = <uint32_t>bits.u16 << 16
        return bits.f32
    return <scalar>bits.i16 if kind == INT16 else <scalar>bits.u16


cdef inline inline_void read_scalars_of_kind(
    scalar* values, const char* address, Py_ssize_t byte_stride, Py_ssize_t count, ScalarKind kind
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        values[i] = read_scalar(address + i * byte_stride, kind)


cdef inline inline_void read_widening(
    scalar* values, const char* address, Py_ssize_t byte_stride, Py_ssize_t count, ScalarKind kind,
    int size,
) noexcept nogil:
    """Read elements of `size` bytes, with a constant stride where possible.

    The float64 build has few vector loads for narrower types, and a constant stride lets the
    compiler vectorize the loop.
    """
    if SCALAR_BITS == 64 and byte_stride == size:
        read_scalars_of_kind(values, address, size, count, kind)
    # Real or imaginary parts, or one channel of stereo audio.
    elif SCALAR_BITS == 64 and byte_stride == 2 * size:
        read_scalars_of_kind(values, address, 2 * size, count, kind)
    else:
        read_scalars_of_kind(values, address, byte_stride, count, kind)


cdef inline flatten_void read_scalars(
    scalar* values, const char* address, Py_ssize_t byte_stride, Py_ssize_t count,
    ElementFormat format,
) noexcept nogil:
    """Convert `count` elements of `format` at `address` into `values`."""
    cdef ScalarBits bits
    cdef Py_ssize_t i
    cdef int byte, swap = format.is_byteswapped
    if format.kind == BFLOAT16_PAIR:
        for i in range(count):
            for byte in range(4):
                bits.raw[byte] = address[
                    i * byte_stride + byte // 2 * format.pair_byte_stride + (byte + swap) % 2
                ]
            values[i] = bits.f32
    elif format.is_byteswapped:
        for i in range(count):
            for byte in range(format.size):
                bits.raw[byte] = address[i * byte_stride + format.size - 1 - byte]
            values[i] = read_scalar(<char*>bits.raw, format.kind)
    # Each common kind has a specialized loop without branches.
    elif format.kind == FLOAT32:
        read_widening(values, address, byte_stride, count, FLOAT32, 4)
    elif format.kind == FLOAT64:
        read_scalars_of_kind(values, address, byte_stride, count, FLOAT64)
    elif format.kind == UINT8:
        read_widening(values, address, byte_stride, count, UINT8, 1)
    elif format.kind == UINT16:
        read_widening(values, address, byte_stride, count, UINT16, 2)
    elif format.kind == INT16:
        read_widening(values, address, byte_stride, count, INT16, 2)
    elif format.kind == BOOL:
        read_scalars_of_kind(values, address, byte_stride, count, BOOL)
    elif format.kind == INT32:
        read_scalars_of_kind(values, address, byte_stride, count, INT32)
    elif format.kind == INT64:
        read_scalars_of_kind(values, address, byte_stride, count, INT64)
    else:
        read_scalars_of_kind(values, address, byte_stride, count, format.kind)


cdef inline uint64_t round_to_integer(double value, double low, double limit) noexcept nogil:
    """Return the nearest integer in [low, limit), in two's complement. NaN gives 0."""
    if limit <= 2.0**32 and fabs(value) < 2.0**62:  # Integer clamping needs no branch.
        return <uint64_t>min(max(<int64_t>rint(value), <int64_t>low), <int64_t>limit - 1)
    value = max(rint(value), low) if value == value else 0
    if value >= limit:
        return <uint64_t>(limit / 2) * 2 - 1
    return <uint64_t><int64_t>value if value < 2.0**63 else <uint64_t>value


cdef inline inline_void write_scalars_of_kind(
    const scalar* values, char* address, Py_ssize_t byte_stride, Py_ssize_t count, ScalarKind kind,
    int size, bint is_byteswapped,
) noexcept nogil:
    cdef ScalarBits bits
    cdef Py_ssize_t i
    cdef int byte
    cdef bint is_signed = kind < UINT8
    cdef double limit = ldexp(1, 8 * size - is_signed) if kind >= INT8 else 0
    for i in range(count):
        if kind >= INT8:
            bits.u64 = round_to_integer(values[i], -limit * is_signed, limit)
            if size == 4:
                bits.u32 = <uint32_t>bits.u64
            elif size == 2:
                bits.u16 = <uint16_t>bits.u64
            elif size == 1:
                bits.u8 = <uint8_t>bits.u64
        elif kind == BOOL:
            bits.u8 = values[i] != 0
        elif kind == FLOAT16:
            bits.u16 = convert_float_to_half(<float>values[i])
        elif kind == BFLOAT16:
            bits.u16 = convert_float_to_bfloat(<float>values[i])
        elif kind == FLOAT32:
            bits.f32 = round_to_float32(values[i])
        else:
            bits.f64 = values[i]
        if is_byteswapped:
            for byte in range(size):
                address[i * byte_stride + byte] = bits.raw[size - 1 - byte]
        else:
            memcpy(address + i * byte_stride, &bits, size)


cdef inline bint write_finite_float32(
    const scalar* values, char* address, Py_ssize_t count
) noexcept nogil:
    """Write contiguous float32 values in a vectorizable loop, and return whether none is infinite.

    Otherwise the caller must write them again with `round_to_float32`.
    """
    cdef ScalarBits bits
    cdef Py_ssize_t i
    cdef uint32_t infinite_count = 0
    for i in range(count):
        bits.f32 = <float>values[i]
        infinite_count += bits.u32 << 1 == 0xFF000000U
        memcpy(address + 4 * i, &bits, 4)
    return infinite_count == 0


cdef inline flatten_void write_scalars(
    const scalar* values, char* address, Py_ssize_t byte_stride, Py_ssize_t count,
    ElementFormat format,
) noexcept nogil:
    """Convert `count` values to `format`. Each common kind has a specialized loop."""
    if format.is_byteswapped:
        write_scalars_of_kind(values, address, byte_stride, count, format.kind, format.size, True)
    elif format.kind == FLOAT32:
        if not (
            SCALAR_BITS == 64 and byte_stride == 4 and write_finite_float32(values, address, count)
        ):
            write_scalars_of_kind(values, address, byte_stride, count, FLOAT32, 4, False)
    elif format.kind == FLOAT64:
        write_scalars_of_kind(values, address, byte_stride, count, FLOAT64, 8, False)
    elif format.kind == UINT8:
        write_scalars_of_kind(values, address, byte_stride, count, UINT8, 1, False)
    elif format.kind == UINT16:
        write_scalars_of_kind(values, address, byte_stride, count, UINT16, 2, False)
    elif format.kind == INT16:
        write_scalars_of_kind(values, address, byte_stride, count, INT16, 2, False)
    elif format.kind == INT32:
        write_scalars_of_kind(values, address, byte_stride, count, INT32, 4, False)
    elif format.kind == INT64:
        write_scalars_of_kind(values, address, byte_stride, count, INT64, 8, False)
    elif format.size == 1:
        write_scalars_of_kind(values, address, byte_stride, count, format.kind, 1, False)
    else:
        write_scalars_of_kind(values, address, byte_stride, count, format.kind, format.size, False)


cdef inline AccessKind select_access_kind(
    Py_ssize_t byte_stride, ElementFormat format, bint is_write
) noexcept nogil:
    if is_native(format):
        if byte_stride == format.size:
            return CONTIGUOUS
        if (
            not is_write and byte_stride % sizeof(scalar) == 0
            and format.size < byte_stride <= 4 * format.size
        ):
            return <AccessKind>(byte_stride // sizeof(scalar) - 1)
    elif (
        HAS_FLOAT32_LOADS and format.kind == FLOAT32 and byte_stride == 4
        and not (is_write or format.is_byteswapped)
    ):
        return CONTIGUOUS_FLOAT32
    elif HAS_NARROW_TYPES and format.kind == BFLOAT16_PAIR and not format.is_byteswapped:
        return (
            CONTIGUOUS_PAIRS if byte_stride == 2 else STRIDE_2_PAIRS if byte_stride == 4
            else ELEMENTWISE
        )
    elif HAS_NARROW_TYPES and byte_stride == format.size and not format.is_byteswapped:
        if format.kind == FLOAT16:
            return CONTIGUOUS_FLOAT16
        if format.kind == BFLOAT16:
            return CONTIGUOUS_BFLOAT16
        if format.kind == UINT8:
            return CONTIGUOUS_UINT8
        if format.kind == INT16 or format.kind == UINT16:
            return CONTIGUOUS_INT16
    return ELEMENTWISE


cdef inline vec load_strided(const char* address, int count, int element_stride) noexcept nogil:
    """Load `count` native scalars with an `element_stride` from 2 to 4."""
    cdef vec parts[4]
    cdef int j, span = (count - 1) * element_stride + 1
    for j in range(element_stride):
        parts[j] = load_masked(
            address + j * sizeof(vec), make_mask(max(min(span - j * LANES, LANES), 0))
        )
    return deinterleave(parts, element_stride, 0)


cdef inline vec read_vector(
    const char* address, Py_ssize_t byte_stride, int count, ElementFormat format,
    AccessKind access_kind,
) noexcept nogil:
    """Load `count` elements, 1 <= count <= LANES. The other lanes are unspecified."""
    cdef scalar values[LANES]
    if access_kind == CONTIGUOUS:
        return load_lanes(address, count)
    if access_kind <= STRIDE_4:
        return load_strided(address, count, <int>access_kind + 1)
    if access_kind == CONTIGUOUS_FLOAT16:
        return load_half(address, count)
    if access_kind == CONTIGUOUS_BFLOAT16:
        return load_bfloat(address, count)
    if access_kind == CONTIGUOUS_UINT8:
        return load_uint8(address, count)
    if access_kind == CONTIGUOUS_PAIRS or access_kind == STRIDE_2_PAIRS:
        return load_bfloat_pairs(
            address, address + format.pair_byte_stride, count, access_kind != CONTIGUOUS_PAIRS
        )
    if access_kind == CONTIGUOUS_INT16:
        return load_short(address, count, format.kind == INT16)
    if access_kind == CONTIGUOUS_FLOAT32:
        return load_float32(address, count)
    store(values, splat(0))
    read_scalars(values, address, byte_stride, count, format)
    return load(values)


cdef inline inline_void write_vector(
    char* address, Py_ssize_t byte_stride, int count, ElementFormat format, AccessKind access_kind,
    vec v,
) noexcept nogil:
    """Store the first `count` lanes of `v`, 1 <= count <= LANES."""
    cdef scalar values[LANES]
    if access_kind == CONTIGUOUS:
        store_lanes(address, v, count)
    elif access_kind == CONTIGUOUS_FLOAT16:
        store_half(address, v, count)
    elif access_kind == CONTIGUOUS_BFLOAT16:
        store_bfloat(address, v, count)
    elif access_kind == CONTIGUOUS_UINT8:
        store_uint8(address, v, count)
    elif access_kind == CONTIGUOUS_INT16:
        store_short(address, v, count, format.kind == INT16)
    else:
        store(values, v)
        write_scalars(values, address, byte_stride, count, format)

# Cython declarations of simd.h, which documents each primitive.

from libc.string cimport memset

cdef extern from *:
    # Every function of a .pxd must be declared `inline`, so these aliases of `void` select the
    # actual inlining. A micro-kernel is `flatten_void` and its helpers are `inline_void`: its
    # arrays stay in registers only if every helper sees the compile-time sizes.
    ctypedef void flatten_void "__attribute__((flatten, noinline)) void"
    ctypedef void inline_void "__attribute__((always_inline)) void"
    ctypedef void noinline_void "__attribute__((noinline)) void"

cdef extern from "_cpu/kernels/simd/simd.h" nogil:
    ctypedef double scalar  # float or double, as the build defines
    # A GEMM input: one scalar, or two bfloat16 values.
    ctypedef scalar operand "scalar"
    ctypedef struct vec:
        pass
    ctypedef struct mask:
        pass
    enum:
        LANES
        REGISTER_COUNT
        SCALAR_BITS
        MAX_EXPONENT  # finite values are below 2**MAX_EXPONENT
        MANTISSA_BITS
        HAS_MASKS
        HAS_NARROW_TYPES
        HAS_NARROW_MASKS
        HAS_LANE_PERMUTE
        HAS_FLOAT32_LOADS
    vec load(const void* p)
    void store(void* p, vec v)
    vec splat(scalar x)
    vec add(vec a, vec b)
    vec sub(vec a, vec b)
    vec mul(vec a, vec b)
    vec mul_add(vec a, vec b, vec c)
    vec load_multiplier(const scalar* p)
    vec mul_add_scalar(vec multiplier, vec v, vec addend)
    vec add_bfloat_products(vec a, vec b, vec addend)
    vec maximum(vec floor, vec v)
    vec minimum(vec ceiling, vec v)
    vec max_magnitude(vec magnitude, vec v)
    vec min_nonzero_magnitude(vec magnitude, vec v)
    vec absolute(vec v)
    vec divide(vec a, vec b)
    vec square_root(vec v)
    vec approximate_sqrt(vec v)
    vec bitwise_or(vec a, vec b)
    vec select_nonzero(vec test, vec a, vec b)
    vec select_less(vec x, vec y, vec a, vec b)
    vec isolate_lowest_bit(vec v)
    int find_lanes_below(vec a, vec b)
    int count_trailing_zeros(unsigned long long bits)
    void prefetch(const void* p)
    const void* launder_pointer(const void* p)
    vec pin_to_register(vec v)
    mask make_mask(int n)
    vec load_masked(const void* p, mask m)
    vec load_padded(const void* p, mask m)
    void store_masked(void* p, vec v, mask m)
    vec deinterleave(const vec* v, int n, int start)
    vec interleave(const vec* v, int n, int index)
    vec zip_in_blocks(vec a, vec b, int high)
    vec unzip_in_blocks(vec a, vec b, int odd)
    vec broadcast_in_groups(vec v, int size, int member)
    vec splat_pair(const void* p)
    vec deinterleave_blocks(vec a, vec b, int odd)
    vec load_uint8(const void* p, int n)
    vec load_float32(const void* p, int n)
    vec load_half(const void* p, int n)
    vec load_bfloat(const void* p, int n)
    vec load_bfloat_pairs(const void* p, const void* pair_byte_stride, int n, bint are_apart)
    vec load_short(const void* p, int n, bint is_signed)
    void store_short(void* p, vec v, int n, bint is_signed)
    void store_uint8(void* p, vec v, int n)
    void store_half(void* p, vec v, int n)
    void store_bfloat(void* p, vec v, int n)


cdef inline vec load_lanes(const void* p, int n) noexcept nogil:
    """Load the first `n` lanes, 0 <= n <= LANES. The other lanes are zero."""
    return load(p) if n == LANES else load_masked(p, make_mask(n))


cdef inline inline_void store_lanes(void* p, vec v, int n) noexcept nogil:
    if n == LANES:
        store(p, v)
    else:
        store_masked(p, v, make_mask(n))


cdef inline void fill_zeros(scalar* data, Py_ssize_t count) noexcept nogil:
    memset(data, 0, count * sizeof(scalar))

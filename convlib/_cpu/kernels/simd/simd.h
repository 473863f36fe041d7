/* The vector type and its primitives, which are the kernels' only interface to an instruction set.
 * The build defines SCALAR_BITS (32 or 64), and the compiler flags select the instruction set.
 *
 * The header of an instruction set defines REGISTER_COUNT, HAS_MASKS, the type `mask`, and:
 *   make_mask(n)               selects the first n lanes, 0 <= n <= LANES
 *   load_masked, store_masked  access no memory for unselected lanes, which load as zero
 *   maximum, minimum           take (bound, v), and propagate a NaN in v
 *   square_root(v)
 *   find_lanes_below(a, b)     returns a bit for each lane in which a >= b is false
 * It may also define:
 *   SELECT_BY_BITS             a minimum or maximum of the lanes as signed integers
 *   HAS_LANE_MULTIPLY          with load_multiplier and mul_add_scalar
 *   HAS_BFLOAT_PRODUCTS        with add_bfloat_products
 *   HAS_LANE_PERMUTE           with permute_lanes
 *   HAS_NARROW_TYPES           with loads and stores of n 8-bit or 16-bit elements
 *   HAS_NARROW_MASKS           if those are fast for bfloat16 at any n
 *   HAS_FLOAT32_LOADS          with load_float32, in the float64 build */
#ifndef CONVLIB_SIMD_H
#define CONVLIB_SIMD_H
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#define ISA_HEADER "avx512.h"
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#define ISA_HEADER "avx2.h"
#elif defined(__aarch64__)
#define VECTOR_BYTES 16
#define ISA_HEADER "neon.h"
#else
#define VECTOR_BYTES 16
#define ISA_HEADER "portable.h"
#endif

#if SCALAR_BITS == 32
typedef float scalar;
enum { MAX_EXPONENT = 128, MANTISSA_BITS = 24 };
typedef int32_t lane_index;
typedef uint32_t lane_bits;
#define TYPED(name) name##_ps
#else
typedef double scalar;
enum { MAX_EXPONENT = 1024, MANTISSA_BITS = 53 };
typedef int64_t lane_index;
typedef uint64_t lane_bits;
#define TYPED(name) name##_pd
#endif
#define LANES (VECTOR_BYTES * 8 / SCALAR_BITS)
/* Adding this to a value of magnitude below 2**22 leaves the nearest integer in the low bits. */
#define ROUNDING_BIAS ((scalar)(3LL << (MANTISSA_BITS - 2)))
#define SIMD static inline __attribute__((always_inline))

typedef scalar vec __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t bytes __attribute__((vector_size(LANES)));
typedef uint16_t words __attribute__((vector_size(2 * LANES)));
typedef lane_bits uvec __attribute__((vector_size(VECTOR_BYTES)));
typedef lane_index ivec __attribute__((vector_size(VECTOR_BYTES)));

SIMD vec load(const void *p) { vec v; memcpy(&v, p, sizeof v); return v; }
SIMD void store(void *p, vec v) { memcpy(p, &v, sizeof v); }
SIMD vec splat(scalar x) { return x - (vec){0}; }
SIMD vec add(vec a, vec b) { return a + b; }
SIMD vec sub(vec a, vec b) { return a - b; }
SIMD vec mul(vec a, vec b) { return a * b; }
SIMD vec mul_add(vec a, vec b, vec c) { return a * b + c; }
SIMD vec blend(ivec select_a, vec a, vec b) { return (vec)((select_a & (ivec)a) | (~select_a & (ivec)b)); }
SIMD ivec get_lane_indices(void) {
    static const lane_index indices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ivec)load(indices);
}
/* Hides the origin of `p` from the optimizer, which would otherwise replace a chain of pointer
 * additions with a table of offsets on the stack. */
SIMD const void *launder_pointer(const void *p) { __asm__("" : "+r"(p)); return p; }

#include ISA_HEADER

/* The unselected lanes are unspecified. Without HAS_MASKS, their memory must be readable. */
SIMD vec load_padded(const void *p, mask m) { return HAS_MASKS ? load_masked(p, m) : load(p); }

/* load_multiplier returns one scalar in the representation that mul_add_scalar uses fastest. */
#ifndef HAS_LANE_MULTIPLY
#define load_multiplier(p) splat(*(p))
#define mul_add_scalar mul_add
#endif

/* Each lane of a and b holds two bfloat16 values. This emulation serves only the tests. */
#ifndef HAS_BFLOAT_PRODUCTS
SIMD vec add_bfloat_products(vec a, vec b, vec addend) {
    addend += (vec)((uvec)a >> 16 << 16) * (vec)((uvec)b >> 16 << 16);
    return addend + (vec)((uvec)a << 16) * (vec)((uvec)b << 16);
}
#endif

/* Fills each group of `size` lanes, a power of two, with its lane `member`. */
#ifdef HAS_LANE_PERMUTE
SIMD vec broadcast_in_groups(vec v, int size, int member) {
    return permute_lanes(v, (get_lane_indices() & -size) + member);
}
#else
#define HAS_LANE_PERMUTE 0
#define broadcast_in_groups(v, size, member) (v)
#endif

/* load_float32 converts n contiguous floats to doubles. */
#ifndef HAS_FLOAT32_LOADS
#define HAS_FLOAT32_LOADS 0
#define load_float32(p, n) splat(0)
#endif

#ifndef HAS_NARROW_MASKS
#define HAS_NARROW_MASKS 0
#define widen_to_high_halves(w) (widen(w) << 16)
#define extract_high_halves(v) __builtin_convertvector((v) >> 16, words)
#define select_nan(test, a, b) blend((test) == (test), b, a)
#endif

/* Magnitudes are compared as integers, so NaN exceeds infinity. `magnitude` is non-negative. */
#ifndef SELECT_BY_BITS
#define SELECT_BY_BITS(operation, comparison, a, b) blend((ivec)(a) comparison (ivec)(b), a, b)
#endif
SIMD vec absolute(vec v) { return (vec)((ivec)v & ~(ivec)splat(-0.0)); }
SIMD vec max_magnitude(vec magnitude, vec v) { return SELECT_BY_BITS(max, >, magnitude, absolute(v)); }
SIMD vec min_nonzero_magnitude(vec magnitude, vec v) {
    v = blend((ivec)absolute(v) == 0, splat(__builtin_inf()), absolute(v));
    return SELECT_BY_BITS(min, <, magnitude, v);
}
SIMD vec divide(vec a, vec b) { return a / b; }
SIMD vec bitwise_or(vec a, vec b) { return (vec)((ivec)a | (ivec)b); }
/* NaN counts as nonzero. */
SIMD vec select_nonzero(vec test, vec a, vec b) { return blend((ivec)absolute(test) != 0, a, b); }
SIMD vec select_less(vec x, vec y, vec a, vec b) { return blend(x < y, a, b); }
#define count_trailing_zeros __builtin_ctzll
/* For a positive normal v, halves the bit pattern. The result is at most 1/16 too large. */
SIMD vec approximate_sqrt(vec v) { return (vec)(((ivec)v >> 1) + ((ivec)splat(1) >> 1)); }
/* Returns the value of the lowest set bit of each lane's significand. */
SIMD vec isolate_lowest_bit(vec v) {
    const ivec magnitude = (ivec)absolute(v), fraction = magnitude & ~(ivec)splat(__builtin_inf());
    return (vec)magnitude - blend(fraction == 0, splat(0), (vec)(magnitude & (magnitude - 1)));
}
SIMD void prefetch(const void *p) { __builtin_prefetch(p, 0, 2); }
/* Hides the origin of `v` from the optimizer, so that it is not reloaded for each use. */
SIMD vec pin_to_register(vec v) {
#ifdef __AVX2__
    __asm__("" : "+v"(v));
#endif
    return v;
}

/* Lane i of the result is lane `indices[i]` of a followed by b. */
SIMD vec permute(vec a, vec b, ivec indices) {
#ifdef __clang__
    vec v;
    _Pragma("unroll") for (int i = 0; i < LANES; i++)
        v[i] = indices[i] < LANES ? a[indices[i]] : b[indices[i] - LANES];
    return v;
#else
    return __builtin_shuffle(a, b, indices);
#endif
}

/* Lane i of the result is lane `lane[i]` of v[source[i]], for 2 <= n <= 4 vectors. */
SIMD vec gather_lanes(const vec *v, int n, ivec source, ivec lane) {
    vec result = permute(v[0], v[1], lane + ((source == 1) & LANES));
    for (int j = 2; j < n; j++) {
        ivec indices = ((source == j) & (lane + LANES)) | ((source != j) & get_lane_indices());
        result = permute(result, v[j], indices);
    }
    return result;
}

/* Returns every n-th element of n vectors, from element `start`. */
SIMD vec deinterleave(const vec *v, int n, int start) {
    ivec element = get_lane_indices() * n + start;
    return gather_lanes(v, n, element / LANES, element % LANES);
}

/* Returns vector `index` of the element-wise interleaving of n vectors. */
SIMD vec interleave(const vec *v, int n, int index) {
    ivec element = get_lane_indices() + index * LANES;
    return gather_lanes(v, n, element % n, element / n);
}

/* Interleaves the low or high halves of a and b within each 16-byte block. */
#define BLOCK_LANES (128 / SCALAR_BITS)
SIMD vec zip_in_blocks(vec a, vec b, int high) {
    ivec i = get_lane_indices();
    return permute(a, b, i / BLOCK_LANES * BLOCK_LANES + i % BLOCK_LANES / 2 + high * BLOCK_LANES / 2 + i % 2 * LANES);
}

/* Inverts zip_in_blocks: each block has the even or odd lanes of a, followed by those of b. */
SIMD vec unzip_in_blocks(vec a, vec b, int odd) {
    ivec i = get_lane_indices();
    return permute(a, b, i / BLOCK_LANES * BLOCK_LANES + i * 2 % BLOCK_LANES + odd + i * 2 / BLOCK_LANES % 2 * LANES);
}

/* Broadcasts two adjacent floats. */
SIMD vec splat_pair(const void *p) {
    typedef int64_t pairs __attribute__((vector_size(VECTOR_BYTES)));
    int64_t pair;
    memcpy(&pair, p, sizeof pair);
    return (vec)(pair - (pairs){0});
}

/* Returns the even or odd 16-byte blocks of a, followed by those of b. */
SIMD vec deinterleave_blocks(vec a, vec b, int odd) {
    ivec i = get_lane_indices();
    return permute(a, b, (i / BLOCK_LANES * 2 + odd) * BLOCK_LANES + i % BLOCK_LANES);
}

#if HAS_NARROW_TYPES
SIMD void store_bfloat(void *p, vec v, int n) {
    const uvec b = (uvec)v;
    vec rounded = select_nan(v, (vec)(b | 0x400000), (vec)(b + 0x7FFF + (b >> 16 & 1)));
    store_words(p, extract_high_halves((uvec)rounded), n);
}
SIMD vec load_short(const void *p, int n, int is_signed) {
    const uvec integers = widen(load_words(p, n));
    return __builtin_convertvector(is_signed ? (ivec)(integers << 16) >> 16 : (ivec)integers, vec);
}
/* Returns the nearest integers in [low, high], in the low bits of each lane. NaN gives 0. */
SIMD uvec saturate_to_integer(vec v, scalar low, scalar high) {
    return (uvec)(minimum(splat(high), maximum(splat(low), blend(v == v, v, splat(0)))) + ROUNDING_BIAS);
}
SIMD void store_short(void *p, vec v, int n, int is_signed) {
    const uvec integers = saturate_to_integer(v, -32768 * is_signed, 65535 - 32768 * is_signed);
    store_words(p, __builtin_convertvector(integers, words), n);
}
SIMD void store_uint8(void *p, vec v, int n) { store_bytes(p, extract_low_bytes(saturate_to_integer(v, 0, 255)), n); }
SIMD vec load_bfloat_pairs(const void *p, const void *pair_byte_stride, int n, int is_strided) {
    if (is_strided) return (vec)(load_alternate_words(p, n) | load_alternate_words(pair_byte_stride, n) << 16);
    return (vec)(widen(load_words(p, n)) | widen_to_high_halves(load_words(pair_byte_stride, n)));
}
SIMD vec load_bfloat(const void *p, int n) { return (vec)widen_to_high_halves(load_words(p, n)); }
#else
#define HAS_NARROW_TYPES 0
#define load_uint8(p, n) splat(0)
#define load_half(p, n) splat(0)
#define load_bfloat(p, n) splat(0)
#define load_bfloat_pairs(p, pair_byte_stride, n, is_strided) splat(0)
#define load_short(p, n, is_signed) splat(0)
#define store_short(p, v, n, is_signed) (void)0
#define store_uint8(p, v, n) (void)0
#define store_half(p, v, n) (void)0
#define store_bfloat(p, v, n) (void)0
#endif

#endif

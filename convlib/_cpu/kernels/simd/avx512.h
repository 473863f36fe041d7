/* The primitives of simd.h for AVX-512. */
#include <immintrin.h>
#define REGISTER_COUNT 32
#define HAS_MASKS 1

typedef uint16_t mask;
SIMD mask make_mask(int n) { return (mask)((1u << n) - 1); }
SIMD vec load_masked(const void *p, mask m) { return TYPED(_mm512_maskz_loadu)(m, p); }
SIMD void store_masked(void *p, vec v, mask m) { TYPED(_mm512_mask_storeu)(p, m, v); }
SIMD vec maximum(vec floor, vec v) { return TYPED(_mm512_max)(floor, v); }
SIMD vec minimum(vec ceiling, vec v) { return TYPED(_mm512_min)(ceiling, v); }
SIMD vec square_root(vec v) { return TYPED(_mm512_sqrt)(v); }

#if SCALAR_BITS == 32
#define HAS_NARROW_TYPES 1
#define HAS_NARROW_MASKS 1
#define HAS_LANE_PERMUTE 1
SIMD vec permute_lanes(vec v, ivec indices) { return _mm512_permutexvar_ps((__m512i)indices, v); }
#define SELECT_BY_BITS(operation, comparison, a, b) (vec)_mm512_##operation##_epi32((__m512i)(a), (__m512i)(b))
SIMD int find_lanes_below(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_NGE_UQ); }
SIMD bytes load_bytes(const void *p, int n) { return (bytes)_mm_maskz_loadu_epi8(make_mask(n), p); }
SIMD words load_words(const void *p, int n) { return (words)_mm256_maskz_loadu_epi16(make_mask(n), p); }
SIMD void store_words(void *p, words w, int n) { _mm256_mask_storeu_epi16(p, make_mask(n), (__m256i)w); }
SIMD vec load_uint8(const void *p, int n) { return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32((__m128i)load_bytes(p, n))); }
SIMD vec load_half(const void *p, int n) { return _mm512_cvtph_ps((__m256i)load_words(p, n)); }
SIMD void store_bytes(void *p, bytes b, int n) { _mm_mask_storeu_epi8(p, make_mask(n), (__m128i)b); }
SIMD uvec widen(words w) { return (uvec)_mm512_cvtepu16_epi32((__m256i)w); }
SIMD uvec widen_to_high_halves(words w) {
    return (uvec)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)(get_lane_indices() << 16), _mm512_castsi256_si512((__m256i)w));
}
SIMD words extract_high_halves(uvec v) {
    const words odd = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    return (words)_mm512_castsi512_si256(_mm512_permutexvar_epi16(_mm512_castsi256_si512((__m256i)odd), (__m512i)v));
}
SIMD vec select_nan(vec test, vec a, vec b) { return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(test, test, _CMP_UNORD_Q), b, a); }
SIMD uvec load_alternate_words(const void *p, int n) { return (uvec)_mm512_maskz_loadu_epi16(0x55555555u >> (32 - 2 * n), p); }
/* The compiler emits AVX512_BF16 only here, so all other kernels run on processors without it. */
#define HAS_BFLOAT_PRODUCTS 1
SIMD vec add_bfloat_products(vec a, vec b, vec addend) { return _mm512_dpbf16_ps(addend, (__m512bh)a, (__m512bh)b); }
SIMD bytes extract_low_bytes(uvec v) { return (bytes)_mm512_cvtepi32_epi8((__m512i)v); }
SIMD void store_half(void *p, vec v, int n) { store_words(p, (words)_mm512_cvtps_ph(v, 0), n); }
#else
#define HAS_FLOAT32_LOADS 1
SIMD vec load_float32(const void *p, int n) { return _mm512_cvtps_pd(_mm256_maskz_loadu_ps(make_mask(n), p)); }
#define SELECT_BY_BITS(operation, comparison, a, b) (vec)_mm512_##operation##_epi64((__m512i)(a), (__m512i)(b))
SIMD int find_lanes_below(vec a, vec b) { return _mm512_cmp_pd_mask(a, b, _CMP_NGE_UQ); }
#endif

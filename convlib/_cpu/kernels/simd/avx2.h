/* The primitives of simd.h for AVX2 with FMA and F16C. */
#include <immintrin.h>
#define REGISTER_COUNT 16
#define HAS_MASKS 1

typedef int mask;
SIMD mask make_mask(int n) { return n; }
SIMD vec load_masked(const void *p, mask m) { return TYPED(_mm256_maskload)(p, (__m256i)(get_lane_indices() < m)); }
/* Stores 16, 8 and 4 bytes separately. The masked store is microcoded on AMD processors, where it
 * makes depthwise layers up to three times slower. */
SIMD void store_masked(void *p, vec v, mask m) {
    if (__builtin_expect(m == LANES, 1)) { store(p, v); return; }
    const int byte_count = m * sizeof(scalar);
    char *address = p;
    __m128 remaining = _mm256_castps256_ps128((__m256)v);
    if (byte_count & 16) memcpy(address, &remaining, 16), address += 16, remaining = _mm256_extractf128_ps((__m256)v, 1);
    if (byte_count & 8) memcpy(address, &remaining, 8), address += 8, remaining = _mm_movehl_ps(remaining, remaining);
    if (byte_count & 4) memcpy(address, &remaining, 4);
}
SIMD vec maximum(vec floor, vec v) { return TYPED(_mm256_max)(floor, v); }
SIMD vec minimum(vec ceiling, vec v) { return TYPED(_mm256_min)(ceiling, v); }
SIMD vec square_root(vec v) { return TYPED(_mm256_sqrt)(v); }
SIMD int find_lanes_below(vec a, vec b) { return TYPED(_mm256_movemask)((vec)~(a >= b)); }

#if SCALAR_BITS == 32
#define HAS_NARROW_TYPES 1
#define HAS_LANE_PERMUTE 1
SIMD vec permute_lanes(vec v, ivec indices) { return _mm256_permutevar8x32_ps(v, (__m256i)indices); }
#define SELECT_BY_BITS(operation, comparison, a, b) (vec)_mm256_##operation##_epi32((__m256i)(a), (__m256i)(b))
#include "narrow_copies.h"
SIMD vec load_uint8(const void *p, int n) { return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)load_bytes(p, n)))); }
SIMD vec load_half(const void *p, int n) { return _mm256_cvtph_ps((__m128i)load_words(p, n)); }
SIMD uvec widen(words w) { return (uvec)_mm256_cvtepu16_epi32((__m128i)w); }
SIMD void store_half(void *p, vec v, int n) { store_words(p, (words)_mm256_cvtps_ph(v, 0), n); }
#else
#define HAS_FLOAT32_LOADS 1
SIMD vec load_float32(const void *p, int n) {
    const __m128i selected = _mm_cmpgt_epi32(_mm_set1_epi32(n), _mm_setr_epi32(0, 1, 2, 3));
    return _mm256_cvtps_pd(n == LANES ? _mm_loadu_ps(p) : _mm_maskload_ps(p, selected));
}
#endif

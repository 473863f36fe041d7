/* The primitives of simd.h for Arm NEON. */
#include <arm_neon.h>

#include "mask_emulation.h"
#define REGISTER_COUNT 32

#if SCALAR_BITS == 32
#define NEON(name) name##_f32
#define add_lanes(v) vaddvq_s32((int32x4_t)(v))
#else
#define NEON(name) name##_f64
#define add_lanes(v) vaddvq_s64((int64x2_t)(v))
#endif

/* These avoid fmax and fmin, which would change the sign of a zero. */
SIMD vec maximum(vec floor, vec v) { return blend(v < floor, floor, v); }
SIMD vec minimum(vec ceiling, vec v) { return blend(v > ceiling, ceiling, v); }
SIMD int find_lanes_below(vec a, vec b) { return add_lanes(~(a >= b) & (1 << get_lane_indices())); }
SIMD vec square_root(vec v) { return NEON(vsqrtq)(v); }

/* A broadcasting load occupies a vector unit, so mul_add_scalar multiplies by lane 0 instead. */
#define HAS_LANE_MULTIPLY 1
#ifdef __clang__
SIMD vec load_multiplier(const scalar *p) { scalar x = *p; __asm__("" : "+w"(x)); return splat(x); }
#else
SIMD vec load_multiplier(const scalar *p) { vec v; __asm__("" : "=w"(v) : "0"(*p)); return v; }
#endif
SIMD vec mul_add_scalar(vec multiplier, vec v, vec addend) { return NEON(vfmaq_laneq)(addend, v, multiplier, 0); }

#if SCALAR_BITS == 32
#define HAS_NARROW_TYPES 1
#include "narrow_copies.h"
SIMD uvec widen(words w) { return (uvec)vmovl_u16((uint16x4_t)w); }
SIMD vec load_uint8(const void *p, int n) { return vcvtq_f32_u32((uint32x4_t)widen(__builtin_convertvector(load_bytes(p, n), words))); }
SIMD vec load_half(const void *p, int n) { return vcvt_f32_f16((float16x4_t)load_words(p, n)); }
SIMD void store_half(void *p, vec v, int n) { store_words(p, (words)vcvt_f16_f32(v), n); }
#endif

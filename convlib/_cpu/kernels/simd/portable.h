/* The primitives of simd.h for any processor, using only compiler vector extensions. */
#include "mask_emulation.h"
#define REGISTER_COUNT 16

SIMD vec maximum(vec floor, vec v) { return blend(v < floor, floor, v); }
SIMD vec minimum(vec ceiling, vec v) { return blend(v > ceiling, ceiling, v); }
SIMD vec square_root(vec v) {
    for (int i = 0; i < LANES; i++) v[i] = (scalar)__builtin_sqrt(v[i]);
    return v;
}
SIMD int find_lanes_below(vec a, vec b) {
    const ivec bits = ~(a >= b) & (1 << get_lane_indices());
    int lanes = 0;
    for (int i = 0; i < LANES; i++) lanes |= bits[i];
    return lanes;
}

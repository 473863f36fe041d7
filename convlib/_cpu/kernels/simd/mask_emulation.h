/* Masks for instruction sets that have none: a mask is a lane count. Each lane of a partial vector
 * selects its address, because a branch per lane would keep register tiles from unrolling. */
#define HAS_MASKS 0

typedef int mask;
SIMD mask make_mask(int n) { return n; }

SIMD vec load_masked(const void *p, mask m) {
    static const scalar zeros[LANES];
    if (__builtin_expect(m == LANES, 1)) return load(p);
    vec v = {0};
    for (int i = 0; i < LANES - 1; i++) {
        scalar x;
        memcpy(&x, (const char *)launder_pointer(i < m ? p : zeros) + i * sizeof x, sizeof x);
        v[i] = x;
    }
    return v;
}

SIMD void store_masked(void *p, vec v, mask m) {
    scalar discarded[LANES];
    if (__builtin_expect(m == LANES, 1)) store(p, v);
    else for (int i = 0; i < LANES - 1; i++) {
        const scalar x = v[i];
        memcpy((char *)launder_pointer(i < m ? p : discarded) + i * sizeof x, &x, sizeof x);
    }
}

/* Loads and stores of n 8-bit or 16-bit elements, for instruction sets that cannot mask them. */
SIMD bytes load_bytes(const void *p, int n) { bytes b = {0}; memcpy(&b, p, n); return b; }
SIMD words load_words(const void *p, int n) { words w = {0}; memcpy(&w, p, 2 * n); return w; }
SIMD void store_bytes(void *p, bytes b, int n) { memcpy(p, &b, n); }
SIMD void store_words(void *p, words w, int n) { memcpy(p, &w, 2 * n); }
SIMD uvec load_alternate_words(const void *p, int n) { uvec v = {0}; memcpy(&v, p, 4 * n - 2); return v & 0xFFFF; }
SIMD bytes extract_low_bytes(uvec v) { return __builtin_convertvector(__builtin_convertvector(v, words), bytes); }

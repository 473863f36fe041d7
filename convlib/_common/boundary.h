/* The one definition of the padding modes, for the C and CUDA builds.
 *
 *   coordinate  -3 -2 -1 | 0 1 2 3 | 4 5 6
 *   zeros        .  .  . | 0 1 2 3 | . . .
 *   reflect      3  2  1 | 0 1 2 3 | 2 1 0
 *   replicate    0  0  0 | 0 1 2 3 | 3 3 3
 *   circular     1  2  3 | 0 1 2 3 | 0 1 2
 *   symmetric    2  1  0 | 0 1 2 3 | 3 2 1
 *
 * The constant mode is zeros with another value, so no product with it may be omitted.
 */
#ifndef CONVLIB_BOUNDARY_H
#define CONVLIB_BOUNDARY_H

#ifdef __CUDACC__
#define BOUNDARY_FUNCTION static __device__ __forceinline__
#else
#define BOUNDARY_FUNCTION static inline
#endif

enum { MODE_ZEROS, MODE_REFLECT, MODE_REPLICATE, MODE_CIRCULAR, MODE_SYMMETRIC, MODE_CONSTANT };
enum { OUTSIDE = -1 };

/* Coordinates c, c + 1, ..., c + length - 1 read index, index + direction, ... */
typedef struct {
    long long index; /* OUTSIDE where the padding is zeros or a constant */
    long long direction;
    long long length;
} IndexRun;

/* The run that starts at `coordinate` on an axis of `size` elements. */
BOUNDARY_FUNCTION IndexRun map_boundary_run(long long coordinate, long long size, int mode) {
    const long long max_length = 1LL << 62;
    IndexRun run = {coordinate, 1, size - coordinate};
    if (coordinate >= 0 && coordinate < size) return run;
    const int is_filled = mode == MODE_ZEROS || mode == MODE_CONSTANT;
    if (is_filled || mode == MODE_REPLICATE || size == 1) {
        run.index = is_filled ? (long long)OUTSIDE : coordinate < 0 ? 0 : size - 1;
        run.direction = 0;
        run.length = coordinate < 0 ? -coordinate : max_length;
        return run;
    }
    const long long period =
        mode == MODE_CIRCULAR ? size : mode == MODE_REFLECT ? 2 * size - 2 : 2 * size;
    long long phase = coordinate < 0 ? coordinate + period : coordinate;
    if (phase < 0 || phase >= period) phase = (phase % period + period) % period;
    const int is_rising = phase < size;
    run.index = is_rising ? phase : period - phase - (mode == MODE_SYMMETRIC);
    run.direction = is_rising ? 1 : -1;
    run.length = (is_rising ? size : period) - phase;
    return run;
}

#endif

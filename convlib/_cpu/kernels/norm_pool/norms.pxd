# Per-channel scaling, global mean, group normalization and layer normalization.
#
# The moments of a pixel range are computed about its first pixel, the *origin*, so a large mean
# causes no cancellation. They are merged in double precision and in a fixed order.

from libc.math cimport sqrt

from ...runtime.engine cimport Engine, TaskFunction, ThreadTeam, Workspace, allocate, run_tasks
from ..base.integers cimport *
from ..base.norm_pool_params cimport NormPoolParams
from ..norm_pool.pixel_ranges cimport (
    PixelRange, count_ranges_per_image, get_pixel_range, make_channel_mask, run_per_range,
    scale_pixels,
)
from ..simd.vectors cimport *

cdef struct NormState:
    const NormPoolParams* params
    Py_ssize_t channel_stride  # the channel count, rounded up to whole vectors
    scalar* moments  # [task][origin, sum, sum of squares][channel]
    scalar* coefficients  # [image][mean, scale, shift][channel]
    double* statistics  # [2][channel]


cdef inline void initialize_norm(
    void* context, const void* raw_params, Workspace* workspace
) noexcept nogil:
    cdef NormState* state = <NormState*>context
    cdef const NormPoolParams* params = <const NormPoolParams*>raw_params
    state.params, state.channel_stride = params, round_up(params.channels, LANES)
    cdef Py_ssize_t row_bytes = params.image_count * state.channel_stride * sizeof(scalar)
    state.moments = <scalar*>allocate(
        &workspace.shared, 3 * count_ranges_per_image(params) * row_bytes
    )
    state.coefficients = <scalar*>allocate(&workspace.shared, 3 * row_bytes)
    state.statistics = <double*>allocate(
        &workspace.per_thread, 2 * state.channel_stride * sizeof(double)
    )


cdef inline flatten_void compute_moments(
    void* context, Py_ssize_t task, Py_ssize_t _round
) noexcept nogil:
    """For a global mean, `groups` is zero and the origin is zero, so an infinity stays infinite."""
    cdef const NormState* state = <NormState*>context
    cdef NormPoolParams params = state.params[0]
    cdef PixelRange pixels = get_pixel_range(&params, task)
    cdef Py_ssize_t channel_stride = state.channel_stride, pixel, count, channel, offset
    cdef scalar* origins = state.moments + 3 * task * channel_stride
    cdef vec origin, total, squares, v
    cdef mask lanes
    fill_zeros(origins, 3 * channel_stride)
    for channel from 0 <= channel < (params.channels if params.groups else 0) by LANES:
        store(
            origins + channel,
            load_masked(pixels.source + channel, make_channel_mask(&params, channel)),
        )
    for pixel from 0 <= pixel < pixels.pixel_count by 8:
        count = min(8, pixels.pixel_count - pixel) * params.channels
        for channel from 0 <= channel < params.channels by LANES:
            lanes, origin = make_channel_mask(&params, channel), load(origins + channel)
            total = squares = splat(0)
            for offset from channel <= offset < count by params.channels:
                v = sub(load_masked(pixels.source + offset, lanes), origin)
                total, squares = add(total, v), mul_add(v, v, squares)
            store(
                origins + channel_stride + channel,
                add(load(origins + channel_stride + channel), total),
            )
            store(
                origins + 2 * channel_stride + channel,
                add(load(origins + 2 * channel_stride + channel), squares),
            )
        pixels.source += count


cdef inline void merge_moments(
    const NormState* state, Py_ssize_t image, const double* means, double* statistics
) noexcept nogil:
    """Write each channel's mean to `statistics` if `means` is NULL, and otherwise its mean squared
    deviation from `means`."""
    cdef const NormPoolParams* params = state.params
    cdef Py_ssize_t range_count = count_ranges_per_image(params)
    cdef Py_ssize_t channel_stride = state.channel_stride, task, channel
    cdef const scalar* origin
    # Means are summed relative to the image's first origin, so a constant's mean is exact.
    cdef const scalar* base = state.moments + 3 * image * range_count * channel_stride
    cdef double count, offset
    for channel in range(channel_stride):
        statistics[channel] = 0
    for task in range(image * range_count, (image + 1) * range_count):
        origin = state.moments + 3 * task * channel_stride
        count = get_pixel_range(params, task).pixel_count
        if means == NULL:
            for channel in range(channel_stride):
                statistics[channel] += (
                    count * (<double>origin[channel] - base[channel])
                    + origin[channel_stride + channel]
                )
        else:
            for channel in range(channel_stride):
                offset = origin[channel] - means[channel]
                statistics[channel] += origin[2 * channel_stride + channel]
                statistics[channel] += (
                    offset * (2 * origin[channel_stride + channel] + count * offset)
                )
    for channel in range(channel_stride):
        statistics[channel] = (
            statistics[channel] / params.pixel_count + (base[channel] if means == NULL else 0)
        )


cdef inline void average_groups(const NormPoolParams* params, double* values) noexcept nogil:
    cdef Py_ssize_t group_size = params.channels // params.groups, start, channel
    cdef double base, total
    for start from 0 <= start < params.channels by group_size:
        base, total = values[start], 0
        for channel in range(start + 1, start + group_size):
            total += values[channel] - base
        for channel in range(start, start + group_size):
            values[channel] = base + total / group_size


cdef inline void write_means(void* context, Py_ssize_t image, Py_ssize_t _round) noexcept nogil:
    cdef const NormState* state = <NormState*>context
    cdef Py_ssize_t channels = state.params.channels, channel
    merge_moments(state, image, NULL, state.statistics)
    for channel in range(channels):
        (<scalar*>state.params.destination)[image * channels + channel] = (
            <scalar>state.statistics[channel]
        )


cdef inline void compute_coefficients(
    void* context, Py_ssize_t image, Py_ssize_t _round
) noexcept nogil:
    cdef const NormState* state = <NormState*>context
    cdef const NormPoolParams* params = state.params
    cdef double* means = state.statistics
    cdef double* variances = means + state.channel_stride
    cdef scalar* coefficients = state.coefficients + 3 * image * state.channel_stride
    cdef Py_ssize_t channel
    cdef double scale
    merge_moments(state, image, NULL, means)
    average_groups(params, means)
    merge_moments(state, image, means, variances)
    average_groups(params, variances)
    for channel in range(params.channels):
        scale = (<scalar*>params.scale)[channel] / sqrt(max(variances[channel], 0) + params.epsilon)
        coefficients[channel] = <scalar>means[channel]
        coefficients[state.channel_stride + channel] = <scalar>scale
        # The shift compensates for the rounding of the mean.
        coefficients[2 * state.channel_stride + channel] = <scalar>(
            (<scalar*>params.shift)[channel] - (means[channel] - coefficients[channel]) * scale
        )


cdef inline void normalize_groups(void* context, Py_ssize_t task, Py_ssize_t _round) noexcept nogil:
    cdef const NormState* state = <NormState*>context
    cdef PixelRange pixels = get_pixel_range(state.params, task)
    cdef const scalar* coefficients = state.coefficients + 3 * pixels.image * state.channel_stride
    scale_pixels(
        state.params, pixels, coefficients, coefficients + state.channel_stride,
        coefficients + 2 * state.channel_stride,
    )


cdef inline void scale_range(void* context, Py_ssize_t task, Py_ssize_t _round) noexcept nogil:
    cdef const NormPoolParams* params = (<NormState*>context).params
    cdef PixelRange pixels = get_pixel_range(params, task)
    cdef const scalar* scale = <scalar*>params.scale + pixels.image * params.scale_stride
    scale_pixels(params, pixels, NULL, scale, <scalar*>params.shift)


cdef inline scalar sum_lanes_pairwise(vec v) noexcept nogil:
    cdef scalar lanes[LANES]
    cdef vec copies[2]
    cdef int stage
    for stage in range(1, 5):
        if LANES >> stage:
            copies[0] = copies[1] = v
            v = add(deinterleave(copies, 2, 0), deinterleave(copies, 2, 1))
    store(lanes, v)
    return lanes[0]


cdef inline flatten_void normalize_pixels(
    void* context, Py_ssize_t task, Py_ssize_t _round
) noexcept nogil:
    """Normalize each pixel over its channels. Each pass covers 8 pixels, to hide its latency.

    The mean is summed relative to the first channel, so it is exact for a constant pixel.
    """
    cdef NormPoolParams params = (<NormState*>context).params[0]
    cdef PixelRange pixels = get_pixel_range(&params, task)
    cdef Py_ssize_t channels = params.channels, tail_start = channels // LANES * LANES, pixel
    cdef Py_ssize_t channel, i, count
    cdef mask tail_mask = make_mask(channels - tail_start), lanes
    cdef scalar ones[LANES]
    cdef scalar means[8]
    cdef scalar scales[8]
    cdef const scalar* source
    cdef vec origin, total, v, scale, shift
    store(ones, splat(1))
    for pixel from 0 <= pixel < pixels.pixel_count by 8:
        count = min(8, pixels.pixel_count - pixel)
        for i in range(count):
            source = pixels.source + i * channels
            origin = splat(source[0])
            total = sub(
                load_masked(source + tail_start, tail_mask),
                mul(origin, load_masked(ones, tail_mask)),
            )
            for channel from 0 <= channel < tail_start by LANES:
                total = add(total, sub(load(source + channel), origin))
            means[i] = source[0] + sum_lanes_pairwise(total) / channels
        for i in range(count):
            source = pixels.source + i * channels
            v = sub(
                load_masked(source + tail_start, tail_mask),
                mul(splat(means[i]), load_masked(ones, tail_mask)),
            )
            total = mul(v, v)
            for channel from 0 <= channel < tail_start by LANES:
                v = sub(load(source + channel), splat(means[i]))
                total = mul_add(v, v, total)
            scales[i] = <scalar>(1 / sqrt(sum_lanes_pairwise(total) / channels + params.epsilon))
        for channel from 0 <= channel < channels by LANES:
            lanes = make_channel_mask(&params, channel)
            scale = load_masked(<scalar*>params.scale + channel, lanes)
            shift = load_masked(<scalar*>params.shift + channel, lanes)
            for i in range(count):
                v = sub(load_masked(pixels.source + i * channels + channel, lanes), splat(means[i]))
                v = mul_add(mul(v, splat(scales[i])), scale, shift)
                store_masked(pixels.destination + i * channels + channel, v, lanes)
        pixels.source += count * channels
        pixels.destination += count * channels


cdef inline int run_per_image(
    const NormPoolParams* params, ThreadTeam* team, TaskFunction function
) except -1:
    return run_tasks(
        team, function, params.image_count,
        params.image_count * count_ranges_per_image(params) * params.channels,
    )


cdef inline int run_mean(void* state, ThreadTeam* team) except -1:
    run_per_range((<NormState*>state).params, team, compute_moments)
    return run_per_image((<NormState*>state).params, team, write_means)


cdef inline int run_group_norm(void* state, ThreadTeam* team) except -1:
    run_per_range((<NormState*>state).params, team, compute_moments)
    run_per_image((<NormState*>state).params, team, compute_coefficients)
    return run_per_range((<NormState*>state).params, team, normalize_groups)


cdef inline int run_layer_norm(void* state, ThreadTeam* team) except -1:
    return run_per_range((<NormState*>state).params, team, normalize_pixels)


cdef inline int run_scale(void* state, ThreadTeam* team) except -1:
    return run_per_range((<NormState*>state).params, team, scale_range)


cdef inline Engine make_norm_engine(int (*run)(void*, ThreadTeam*) except -1) noexcept:
    return Engine(sizeof(NormState), initialize_norm, NULL, run)

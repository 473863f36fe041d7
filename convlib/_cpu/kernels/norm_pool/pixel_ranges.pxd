# A task processes a range of one image's pixels. Tasks are in memory order, like those of a
# convolution, so a thread mostly reads data that it wrote itself.

from ...runtime.engine cimport TaskFunction, ThreadTeam, run_tasks
from ..base.accumulation cimport REDUCTION_BLOCK_SIZE
from ..base.integers cimport *
from ..base.norm_pool_params cimport NormPoolParams
from ..base.tensors cimport StridedAxis
from ..micro.epilogue cimport apply_activation, clip
from ..simd.vectors cimport *

cdef struct PixelRange:
    Py_ssize_t image, pixel_count
    const scalar* source
    scalar* destination


cdef inline Py_ssize_t count_ranges_per_image(const NormPoolParams* params) noexcept nogil:
    """The count is even, unless it equals the number of pixels. A range has at most
    REDUCTION_BLOCK_SIZE pixels, the longest reduction that one accumulator may hold."""
    return min(round_up(ceil_div(params.pixel_count, REDUCTION_BLOCK_SIZE), 2), params.pixel_count)


cdef inline PixelRange get_pixel_range(
    const NormPoolParams* params, Py_ssize_t task
) noexcept nogil:
    cdef Py_ssize_t range_count = count_ranges_per_image(params), image = task // range_count
    cdef Py_ssize_t index = task % range_count
    cdef Py_ssize_t count = params.pixel_count // range_count
    cdef Py_ssize_t remainder = params.pixel_count % range_count
    cdef Py_ssize_t offset = (
        (image * params.pixel_count + index * count + min(index, remainder)) * params.channels
    )
    return PixelRange(
        image, count + (index < remainder), <scalar*>params.source + offset,
        <scalar*>params.destination + offset,
    )


cdef inline int run_per_range(
    const NormPoolParams* params, ThreadTeam* team, TaskFunction function
) except -1:
    cdef double vector_count = (
        <double>params.image_count * params.pixel_count * ceil_div(params.channels, LANES)
    )
    return run_tasks(
        team, function, params.image_count * count_ranges_per_image(params), 8 * vector_count
    )


cdef inline mask make_channel_mask(const NormPoolParams* params, Py_ssize_t channel) noexcept nogil:
    return make_mask(min(params.channels - channel, LANES))


cdef inline flatten_void scale_pixels(
    const NormPoolParams* shared_params, PixelRange pixels, const scalar* mean, const scalar* scale,
    const scalar* shift,
) noexcept nogil:
    """destination = activation((source - mean) * scale + shift). A NULL `mean` stands for zeros.

    Pixels are processed in small batches, so that `apply_activation` reads them from the L1 cache.
    """
    cdef NormPoolParams params = shared_params[0]
    cdef const scalar* slopes = <const scalar*>params.slopes
    cdef Py_ssize_t batch_size = max(min(4096 // params.channels, 16), 2), pixel, count, channel
    cdef Py_ssize_t offset
    cdef scalar low = <scalar>params.activation.low, high = <scalar>params.activation.high
    cdef vec origin, multiplier, addend, slope, v
    cdef mask lanes
    for pixel from 0 <= pixel < pixels.pixel_count by batch_size:
        count = min(batch_size, pixels.pixel_count - pixel) * params.channels
        for channel from 0 <= channel < params.channels by LANES:
            lanes = make_channel_mask(&params, channel)
            multiplier = load_masked(scale + channel, lanes)
            addend = load_masked(shift + channel, lanes)
            origin = splat(0) if mean == NULL else load_masked(mean + channel, lanes)
            slope = splat(1) if slopes == NULL else load_masked(slopes + channel, lanes)
            for offset from channel <= offset < count by params.channels:
                v = sub(load_masked(pixels.source + offset, lanes), origin)
                v = clip(mul_add(v, multiplier, addend), low, high)
                store_masked(
                    pixels.destination + offset, select_less(v, splat(0), mul(v, slope), v), lanes
                )
        if params.activation.activation_kind:
            apply_activation(
                pixels.destination, StridedAxis(1, 0, 0), count, params.activation.activation_kind,
                <scalar>params.activation.slope,
            )
        pixels.source += count
        pixels.destination += count

# Copies of regions of the weight tensor or of its gradient.

from ..base.loop_nest cimport *
from ..base.tensors cimport *
from ..io.strided_copy cimport copy_region
from ..simd.vectors cimport *


cdef inline void set_tap_axes(
    const Py_ssize_t* taps, Py_ssize_t element_stride, Region* region
) noexcept nogil:
    """Set the spatial axes of `region` to `taps` in C order, `element_stride` apart."""
    cdef int axis
    for axis in range(WIDTH, BATCH, -1):
        region.axes[axis] = StridedAxis(taps[axis], element_stride, 0)
        element_stride *= taps[axis]


cdef inline void set_all_tap_axes(
    const LoopNest* loop_nest, Py_ssize_t element_stride, Region* region
) noexcept nogil:
    """Apply `set_tap_axes` to all taps of `loop_nest`."""
    cdef int axis
    for axis in range(WIDTH, BATCH, -1):
        region.axes[axis] = StridedAxis(loop_nest.dims[axis].taps, element_stride, 0)
        element_stride *= loop_nest.dims[axis].taps


cdef inline void copy_weights(
    const Tensor* tensor, Region region, Py_ssize_t row, Py_ssize_t column, scalar* buffer,
    bint is_write,
) noexcept nogil:
    """Copy the region that starts at ``tensor[row, column]`` to `buffer`, or back if `is_write`.

    Axis BATCH of `region` is axis 0 of `tensor`, and axis CHANNEL is axis 1.
    """
    cdef Py_ssize_t offset = row * tensor.byte_stride[BATCH] + column * tensor.byte_stride[CHANNEL]
    cdef int axis
    for axis in range(5):
        region.axes[axis].byte_stride = tensor.byte_stride[axis]
    copy_region(buffer, tensor.data + offset, &region, tensor.format, is_write)


cdef inline void read_filters(
    const ConvParams* params, Region region, Py_ssize_t group, Py_ssize_t filter,
    Py_ssize_t channel, scalar* buffer,
) noexcept nogil:
    """Read a region whose axis CHANNEL is the loop nest's channels, and BATCH its filters."""
    if params.loop_nest.is_input_gradient:
        region.axes[BATCH], region.axes[CHANNEL] = region.axes[CHANNEL], region.axes[BATCH]
        copy_weights(
            &params.weight, region, group * params.loop_nest.channels + channel, filter, buffer,
            False,
        )
    else:
        copy_weights(
            &params.weight, region, group * params.loop_nest.filters + filter, channel, buffer,
            False,
        )

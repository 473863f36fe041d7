# The arguments of one gather (pad or im2col) or fold.

from ..base.tensors cimport *

cdef enum:
    MAX_WINDOW_AXES = 65  # NumPy's maximum rank, plus an axis for real and imaginary parts

cdef struct WindowAxis:
    Py_ssize_t size, outputs, taps, stride, dilation, pad_before
    int mode
    Py_ssize_t start, stop  # the range of this axis that `image` contains
    Py_ssize_t image_byte_stride, tap_byte_stride, output_byte_stride
    Py_ssize_t tile

cdef struct WindowParams:
    int rank
    WindowAxis axes[MAX_WINDOW_AXES]  # ordered by decreasing stride in the result
    char* image
    char* windows
    ElementFormat image_format, window_format
    Py_ssize_t item_bytes
    const char* fill  # the padding element of a gather; NULL for a fold
    bint accumulates  # whether a fold adds to the contents of `image`
    # The engine sets these fields, and `tile` of each axis, in its first run.
    bint is_tiled, is_long_reduction
    Py_ssize_t task_count
    double cycles

# The arguments of one normalization, scaling or pooling call: see norm_pool.pyx. All arrays are
# C-contiguous and have type `scalar`.

from ..base.loop_nest cimport ActivationParams

cdef struct PoolAxis:
    Py_ssize_t size, outputs, taps, stride, pad_before

cdef struct NormPoolParams:
    const void* source  # [image][pixel][channel]
    void* destination  # same layout; may alias `source`, except in pooling
    Py_ssize_t image_count, pixel_count, channels  # `pixel_count` is per source image
    # After any normalization, destination = activation(source * scale + shift). `scale`, `shift`
    # and `slopes` are indexed by channel.
    const void* scale
    const void* shift
    const void* slopes  # PReLU slopes that replace `activation`, or NULL
    Py_ssize_t scale_stride  # elements between the scales of two images; 0 if they share one
    ActivationParams activation
    Py_ssize_t groups
    double epsilon
    PoolAxis axes[3]

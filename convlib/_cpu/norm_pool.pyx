"""The compiled entry point of the normalization, scaling and pooling kernels of frozen models."""

cimport numpy as cnp

from .kernels.base.norm_pool_params cimport NormPoolParams, PoolAxis
from .runtime.engine_handle cimport EngineHandle
from .runtime.scheduler cimport RUN, ResourceRequirements, query_workspace, run_engine

from .._common.epilogue import IDENTITY_ACTIVATION

cnp.import_array()


cdef void* get_data_pointer(cnp.ndarray array) noexcept:
    return NULL if array is None else cnp.PyArray_DATA(array)


cdef class NormPoolKernel:
    """An engine of a kernel module's `norm_pool`, bound to fixed arrays. Each call runs it once.

    The arguments are not validated. The arrays must be C-contiguous and of the module's scalar
    type. `source` must have shape ``(images, ..., channels)`` and must not be empty.
    norm_pool_params.pxd describes the other parameters.
    """

    cdef NormPoolParams params
    cdef ResourceRequirements requirements
    cdef EngineHandle engine
    cdef tuple arrays  # keeps alive the memory that `params` points to

    def __init__(
        self, EngineHandle engine not None, source, destination, scale=None, shift=None,
        slopes=None, activation=IDENTITY_ACTIVATION, groups=0, epsilon=0, axes=(),
    ):
        cdef NormPoolParams* params = &self.params
        cdef int axis
        self.engine, self.arrays = engine, (source, destination, scale, shift, slopes)
        params.source, params.destination = get_data_pointer(source), get_data_pointer(destination)
        params.scale = get_data_pointer(scale)
        params.shift = get_data_pointer(shift)
        params.slopes = get_data_pointer(slopes)
        params.image_count, params.channels = len(source), source.shape[-1]
        params.pixel_count = source.size // (params.image_count * params.channels)
        params.groups, params.epsilon = groups, epsilon
        if scale is not None and scale.size > params.channels:
            params.scale_stride = params.channels
        params.activation = activation._asdict()
        for axis, (size, outputs, taps, stride, pad_before) in enumerate(axes):
            params.axes[axis] = PoolAxis(size, outputs, taps, stride, pad_before)
        self.requirements = query_workspace(&engine.functions, params)
        self.requirements.extra_budget_bytes = self.requirements.shared_bytes

    def __call__(self):
        run_engine(&self.engine.functions, &self.params, self.requirements, RUN, None, None)

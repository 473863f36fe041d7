"""The compiled CPU entry point. It converts arrays to kernel parameters and runs the engines."""

cimport numpy as cnp
from libc.string cimport memset

from ._cpu.formats cimport get_element_format
from ._cpu.kernels.base.integers cimport absolute_value
from ._cpu.kernels.base.loop_nest cimport ActivationParams, ConvParams, LoopNest
from ._cpu.kernels.base.tensors cimport *
from ._cpu.kernels.base.window_params cimport WindowAxis, WindowParams
from ._cpu.runtime cimport scheduler
from ._cpu.runtime.engine cimport DECLINED
from ._cpu.runtime.engine_handle cimport EngineHandle
from ._cpu.runtime.openmp cimport get_thread_count
from ._cpu.runtime.scheduler cimport PACK, RUN, ResourceRequirements, query_workspace, run_engine

from ._common.device import Packed

cnp.import_array()


cdef void describe_array(Tensor* tensor, cnp.ndarray array, const LoopNest* loop_nest) noexcept:
    """Fill `tensor`. `array` is None, a bias, or has two leading and up to three spatial axes."""
    if array is None:
        return
    cdef int axis_index, rank = cnp.PyArray_NDIM(array)
    cdef cnp.npy_intp* strides = cnp.PyArray_STRIDES(array)
    tensor.data = cnp.PyArray_BYTES(array)
    tensor.format = get_element_format(array)
    tensor.byte_stride[CHANNEL] = strides[rank > 1]
    if rank > 1:
        tensor.byte_stride[BATCH] = strides[0]
        for axis_index in range(DEPTH, 4):
            if loop_nest.dims[axis_index].axis_index + rank - 4 >= 2:
                tensor.byte_stride[axis_index] = (
                    strides[loop_nest.dims[axis_index].axis_index + rank - 4]
                )


cdef inline void split_phases(Tensor* tensor, Py_ssize_t phases) noexcept:
    """View the width axis as positions of `phases` consecutive elements each."""
    tensor.phases, tensor.phase_byte_stride = phases, tensor.byte_stride[WIDTH]
    tensor.byte_stride[WIDTH] *= phases


cdef int merge_bfloat_pairs(Tensor* tensor, int axis) except -1:
    """Treat two bfloat16 elements along `axis` as one. A contiguous pair is copied as a float32."""
    cdef ElementFormat* format = &tensor.format
    if format.kind != BFLOAT16:
        raise TypeError("this kernel was planned for bfloat16 operands")
    format.kind, format.pair_byte_stride = BFLOAT16_PAIR, tensor.byte_stride[axis]
    tensor.byte_stride[axis] *= 2
    if format.pair_byte_stride == 2 and not format.is_byteswapped:
        format.kind, format.size = FLOAT32, 4
    return 0


cdef class CpuKernel:
    """The `Kernel` of a `Tiling`.

    If `phases` is not zero, the filters compute that many interleaved stride phases of the output.
    If `pairs` is set, the operands are bfloat16, and are multiplied two elements at a time.
    """

    cdef LoopNest loop_nest
    cdef EngineHandle engine
    cdef ResourceRequirements requirements
    cdef Py_ssize_t phases
    cdef readonly object tiling

    def __init__(self, tiling, phases=0, pairs=False):
        self.tiling, self.phases = tiling, phases
        self.loop_nest = (
            tiling.make_loop_nest() | {"fill": tiling.loops.problem.fill, "has_bfloat_pairs": pairs}
        )
        self.engine = <EngineHandle?>tiling.engine
        cdef ConvParams params = self.make_params()
        self.requirements = query_workspace(&self.engine.functions, &params)
        self.requirements.extra_budget_bytes = tiling.loops.workspace_budget_bytes

    cdef ConvParams make_params(self) noexcept:
        cdef ConvParams params
        memset(&params, 0, sizeof(ConvParams))
        params.loop_nest, params.config = &self.loop_nest, <const char*>self.engine.config
        return params

    cdef int describe_weight(self, ConvParams* params, cnp.ndarray weight) except -1:
        describe_array(&params.weight, weight, &self.loop_nest)
        if self.loop_nest.has_bfloat_pairs and not self.loop_nest.is_weight_gradient:
            merge_bfloat_pairs(
                &params.weight, BATCH if self.loop_nest.is_input_gradient else CHANNEL
            )
        return 0

    def __str__(self):
        return f"{self.tiling}{', in pairs of bfloat16' * self.loop_nest.has_bfloat_pairs}"

    @property
    def algorithm(self):
        return self.tiling.algorithm

    @property
    def workspace_bytes(self):
        return scheduler.get_workspace_bytes(
            &self.requirements, scheduler.choose_thread_count(&self.requirements)
        )

    @property
    def reserved_bytes(self):
        return self.workspace_bytes

    @property
    def nbytes(self):
        return 0

    @property
    def excess_bytes(self):
        return scheduler.get_excess_bytes(&self.requirements)

    @property
    def packing(self):
        return f"{self.tiling.packing} {self.loop_nest.has_bfloat_pairs}"

    def pack(self, cnp.ndarray weight not None):
        cdef ConvParams params = self.make_params()
        self.describe_weight(&params, weight)
        packed = scheduler.allocate_packed_buffer(&self.requirements)
        run_engine(&self.engine.functions, &params, self.requirements, PACK, None, packed)
        return Packed(weight, packed, packed.nbytes)

    def run(
        self, cnp.ndarray first not None, second not None, cnp.ndarray out not None, epilogue,
        cnp.ndarray workspace=None,
    ):
        if self.execute(first, second, out, epilogue, workspace) == DECLINED:
            raise RuntimeError(f"the kernel with {self} declined its operands: use try_run")

    def try_run(
        self, cnp.ndarray first not None, second not None, cnp.ndarray out not None, epilogue,
        cnp.ndarray workspace=None,
    ):
        """Like `run`, but return False, with `out` unchanged, if the engine declines the operands.

        Only a Winograd tiling that was refined for load balancing can decline.
        """
        return self.execute(first, second, out, epilogue, workspace) != DECLINED

    cdef int execute(
        self, cnp.ndarray first, second, cnp.ndarray out, epilogue, cnp.ndarray workspace
    ) except -1:
        """Return the engine's RunStatus."""
        cdef ConvParams params = self.make_params()
        cdef const LoopNest* loop_nest = &self.loop_nest
        cdef ActivationParams* activation = &params.epilogue.activation
        packed = None
        if isinstance(second, tuple):
            second, packed, _ = <tuple>second
        bias, residual, params.epilogue.alpha, activation_values = <tuple>epilogue
        activation.activation_kind, activation.slope, activation.low, activation.high = (
            <tuple>activation_values
        )
        describe_array(&params.source, first, loop_nest)
        self.describe_weight(&params, out if loop_nest.is_weight_gradient else second)
        describe_array(
            &params.destination, second if loop_nest.is_weight_gradient else out, loop_nest
        )
        describe_array(&params.epilogue.bias, bias, loop_nest)
        describe_array(&params.epilogue.residual, residual, loop_nest)
        if loop_nest.has_bfloat_pairs:
            merge_bfloat_pairs(&params.source, BATCH if loop_nest.is_weight_gradient else CHANNEL)
            if loop_nest.is_weight_gradient:
                merge_bfloat_pairs(&params.destination, BATCH)
        if self.phases:
            split_phases(&params.destination, self.phases)
            split_phases(&params.epilogue.residual, self.phases)
        cdef int flags = PACK | RUN if packed is None else RUN
        return run_engine(
            &self.engine.functions, &params, self.requirements, flags, workspace, packed
        )


cdef void insert_axis(WindowParams* params, WindowAxis axis) noexcept:
    """Insert `axis`, keeping the axes sorted by decreasing absolute stride in the destination."""
    cdef int axis_index = params.rank
    cdef bint is_fold = params.fill == NULL
    while (
        axis_index
        and (
            absolute_value(params.axes[axis_index - 1].image_byte_stride)
            < absolute_value(axis.image_byte_stride)
            if is_fold
            else absolute_value(params.axes[axis_index - 1].output_byte_stride)
            < absolute_value(axis.output_byte_stride)
        )
    ):
        params.axes[axis_index] = params.axes[axis_index - 1]
        axis_index -= 1
    params.axes[axis_index] = axis
    params.rank += 1


def gather_or_fold(
    module, cnp.ndarray image not None, cnp.ndarray windows not None, tuple axes, bytes fill,
    tuple origin, bint add, cnp.ndarray workspace,
):
    """Implement `Device.fold` if `fill` is None, and `Device.gather` otherwise."""
    cdef WindowParams params
    cdef WindowAxis axis
    cdef int axis_index, rank = cnp.PyArray_NDIM(image), leading_rank = rank - len(axes)
    cdef int tap_rank = cnp.PyArray_NDIM(windows) - rank
    params.rank, params.is_tiled = 0, False
    params.image = cnp.PyArray_BYTES(image)
    params.windows = cnp.PyArray_BYTES(windows)
    params.item_bytes = cnp.PyArray_ITEMSIZE(image)
    params.fill = NULL
    if fill is not None:
        params.fill = fill
    params.accumulates = add
    for axis_index in range(rank):
        axis.size = axis.outputs = axis.stop = cnp.PyArray_DIM(image, axis_index)
        axis.taps = axis.stride = axis.dilation = 1
        axis.pad_before = axis.mode = axis.start = axis.tap_byte_stride = axis.tile = 0
        axis.image_byte_stride = cnp.PyArray_STRIDE(image, axis_index)
        axis.output_byte_stride = cnp.PyArray_STRIDE(
            windows, axis_index if axis_index < leading_rank else axis_index + tap_rank
        )
        if axis_index >= leading_rank:
            (
                axis.size, axis.outputs, axis.taps, axis.stride, axis.dilation, axis.pad_before,
                axis.mode,
            ) = axes[axis_index - leading_rank]
            axis.tap_byte_stride = cnp.PyArray_STRIDE(windows, axis_index) if tap_rank else 0
            axis.start = origin[axis_index - leading_rank] if origin else 0
            axis.stop += axis.start
        insert_axis(&params, axis)
    if fill is None:
        params.image_format = get_element_format(image)
        params.window_format = get_element_format(windows)
        if params.image_format.is_complex:
            axis = WindowAxis(
                2, 2, 1, 1, 1, 0, 0, 0, 2, params.item_bytes // 2, 0, params.item_bytes // 2, 0
            )
            insert_axis(&params, axis)
    cdef EngineHandle engine = <EngineHandle?>(module.fold if fill is None else module.gather)
    cdef ResourceRequirements requirements = query_workspace(&engine.functions, &params)
    run_engine(&engine.functions, &params, requirements, RUN, workspace, None)


def get_window_workspace_bytes(module):
    """Return a workspace size that suffices for any gather or fold on all threads."""
    cdef WindowParams params
    memset(&params, 0, sizeof(WindowParams))
    cdef EngineHandle engine = <EngineHandle?>module.fold
    cdef ResourceRequirements requirements = query_workspace(&engine.functions, &params)
    return scheduler.get_workspace_bytes(&requirements, get_thread_count())

"""The GPU: CuPy arrays, and kernels that NVRTC compiles on first use."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from math import inf, prod
from types import ModuleType
from typing import Any

import numpy as np

from .._common.aliases import Array, DType, Shape
from .._common.cache import get_or_create
from .._common.device import Kernel
from .._common.geometry import Axis
from .._common.problem import Problem
from . import fft
from .device_properties import BORDER_BYTES, get_device_properties
from .kernel import Context, GpuKernel, get_layout
from .launch import CompiledLaunch, Launch, Variant
from .upload import plan_upload
from .windows import is_aligned, make_fold_launch, make_gather_launch

ALGORITHMS = ("plain", "stencil", "dense", "fft")


class Cuda:
    """The `Device` of the CuPy arrays on one GPU."""

    name = "cuda"
    window_workspace_bytes = 0
    border_bytes = BORDER_BYTES
    spare_element_count = inf  # Strips take three or four launches each, and do not fill a GPU.

    def __init__(self, cupy: ModuleType, index: int) -> None:
        self.xp, self.index, self.properties = cupy, index, get_device_properties(cupy, index)
        self._max_shared_bytes = self.properties.shared_bytes
        self.forced_algorithm: str | None = None  # for tests and benchmarks
        self._current_index = cupy.cuda.runtime.getDevice
        self._kernels: dict[Variant, Any] = {}
        self.display_name = f"GPU {index}"

    def __str__(self) -> str:
        name = self.xp.cuda.runtime.getDeviceProperties(self.index)["name"].decode()
        capability = self.properties.capability / 10
        return f"{name}, compute capability {capability}, CuPy {self.xp.__version__}"

    def is_current(self) -> bool:
        return bool(self._current_index() == self.index)

    def make_current(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self.xp.cuda.Device(self.index)
        return context

    def empty(self, shape: Shape, dtype: DType, channels_last: bool) -> Array:
        if not self.is_current():
            with self.make_current():
                return self.empty(shape, dtype, channels_last)
        if not dtype.isnative:  # CuPy views big-endian memory, but allocates none.
            return self.empty(shape, dtype.newbyteorder(), channels_last).view(dtype)
        if prod(filter(None, shape)) * dtype.itemsize > 2**62:
            raise MemoryError(f"Unable to allocate an array of shape {shape} and dtype {dtype}")
        if not channels_last:
            return self.xp.empty(shape, dtype)
        last = len(shape) - 1
        array = self.xp.empty((shape[0], *shape[2:], shape[1]), dtype)
        return array.transpose(0, last, *range(1, last))

    def is_aligned_native(self, array: Array) -> bool:
        return array.dtype.isnative and is_aligned(array, array.itemsize)

    def ones(self, shape: Shape) -> Array:
        with self.make_current():
            return self.xp.broadcast_to(self.xp.ones((), "uint8"), shape)

    def get_address(self, array: Array) -> int:
        return int(array.data.ptr)

    def get_arithmetic_dtype(self, dtype: DType) -> DType:
        return np.dtype(np.float64)

    def cast(self, array: Array, dtype: DType) -> Array:
        if array.dtype == dtype and self.is_aligned_native(array):
            return array
        result = self.xp.empty_like(array, dtype)
        if array.size:
            self.fold(array, result, (), (), False)
        return result

    def add(self, destination: Array, source: Array) -> None:
        self.fold(source, destination, (), (), True)

    def plan_upload(self, array: Array) -> Callable[[], Array]:
        return plan_upload(self.xp, self.compile_launch, array)

    def plan(self, problem: Problem) -> Kernel:
        context, algorithm = (
            Context(self.xp, self.compile_launch, self.properties),
            self.forced_algorithm,
        )
        kernel = GpuKernel(context, problem, None if algorithm == "fft" else algorithm)
        if algorithm not in (None, "fft"):
            return kernel
        max_cycles = inf if algorithm else kernel.engine.cycles
        return fft.plan_overlap_save(context, problem, max_cycles) or kernel

    def gather(self, image: Array, windows: Array, axes: tuple[Axis, ...], fill: bytes) -> None:
        self._move(make_gather_launch, image, windows, axes, fill)

    def fold(
        self,
        windows: Array,
        image: Array,
        axes: tuple[Axis, ...],
        origin: Shape,
        add: bool,
        workspace: Array | None = None,
    ) -> None:
        self._move(make_fold_launch, image, windows, axes, origin, add)

    def copy(self, source: Array, destination: Array) -> None:
        if source.size:
            self.gather(source, destination, (), bytes(source.itemsize))

    def _move(self, plan: Callable[..., Launch], image: Array, windows: Array, *rest: Any) -> None:
        key = (self, plan, image.shape, get_layout(image), get_layout(windows), rest)
        with self.make_current():
            get_or_create(key, lambda: self.compile_launch(plan(image, windows, *rest)))(
                (image, windows)
            )

    def compile_launch(self, launch: Launch) -> CompiledLaunch:
        variant, params = launch.encode()
        kernel = self._kernels.get(variant)
        if kernel is None:
            kernel = self.xp.RawKernel(variant.source, variant.name, variant.options)
            # This compiles it, or finds it in CuPy's disk cache.
            kernel.max_dynamic_shared_size_bytes = self._max_shared_bytes
            self._kernels[variant] = kernel
        return CompiledLaunch(launch, kernel, params)


@cache
def get_cuda_device(cupy: ModuleType, index: int) -> Cuda:
    return Cuda(cupy, index)


def current_device() -> Cuda:
    """CuPy's current GPU, or a `RuntimeError` that says how to get one."""
    try:
        cupy = import_module("cupy")
    except ImportError as error:
        raise RuntimeError(
            "CuPy cannot be imported. Install convlib's extra for your driver's CUDA version, "
            "cuda12 or cuda13, as in: pip install -e '.[cuda13]'"
        ) from error
    try:
        index = cupy.cuda.runtime.getDevice()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"CuPy {cupy.__version__} finds no usable GPU ({error}). Check that nvidia-smi lists "
            "one and that CUDA_VISIBLE_DEVICES does not hide it; the CUDA version that nvidia-smi "
            "shows must be at least CuPy's, or else update the driver"
        ) from error
    return get_cuda_device(cupy, index)

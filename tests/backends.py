"""The backends on which the shared tests run. To test a new device, add it to `BACKENDS`."""

import shutil
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import convlib
from convlib import _cuda, _rewrites
from convlib._common.cache import clear_cache
from convlib._cpu.device import CPU
from convlib._cpu.plan.choice import ALGORITHMS
from convlib._cpu.runtime import openmp

from .gpu.emulator import COMPILER
from .gpu.host_cupy import A100, H100, T4, DeviceArray, HostCupy


class CannotRunError(AssertionError):
    """A forced algorithm does not support the problem."""


class CpuBackend:
    """The CPU kernels of one instruction set."""

    algorithms = ALGORITHMS

    def __init__(self, instruction_set):
        self.name = instruction_set

    def put(self, array):
        """`array` on this backend's device, with the same strides."""
        return array

    def get(self, array):
        """`array` as a NumPy array with the same order of axes in memory."""
        return array

    @contextmanager
    def activate(self):
        with _override_setting(CPU, "instruction_set", self.name):
            yield self

    def force_algorithm(self, algorithm):
        """Within this context, a call uses `algorithm` or raises `CannotRunError`."""
        return _force_algorithm(CPU, algorithm)

    def prefer_algorithm(self, algorithm):
        """Within this context, a call uses `algorithm` if that supports it, as Dask blocks need."""
        return _override_setting(CPU, "forced_algorithm", algorithm)


class _GpuBackend:
    algorithms = _cuda.ALGORITHMS

    def force_algorithm(self, algorithm):
        return _force_algorithm(_cuda.current_device(), algorithm)


class EmulatedBackend(_GpuBackend):
    """The GPU's plan, launch code and kernels, run on the host for a GPU of `properties`."""

    def __init__(self, name, properties, **options):
        self.name, self.cupy = name, HostCupy(properties, **options)

    def put(self, array):
        return array.view(DeviceArray)

    def get(self, array):
        assert type(array) is DeviceArray
        return array.get()

    def hook_allocations(self, hook):
        """Within this context, `hook` receives the byte count of each new array, and may raise."""
        return patch.object(self.cupy, "before_allocation", hook)

    @contextmanager
    def activate(self):
        if not shutil.which(COMPILER):
            pytest.skip(f"the GPU emulator needs {COMPILER}")
        with self.cupy.imported(), _isolate_plan_cache():
            yield self


@cache
def get_gpu_skip_reason():
    try:
        _cuda.current_device()
    except RuntimeError as error:
        return str(error).partition(". ")[0]
    return None


class RealGpuBackend(_GpuBackend):
    """CuPy's current GPU. A transfer copies the bytes that an array spans, with its strides."""

    def __init__(self, name, **properties):
        """The planner sees the GPU with these `properties` replaced."""
        self.name, self.properties = name, properties

    @property
    def cupy(self):
        return _cuda.current_device().xp

    def put(self, array):
        if not array.size:
            return _cuda.current_device().empty(array.shape, array.dtype, False)
        low, high = byte_bounds(array)
        memory = self.cupy.empty(high - low + 16, np.uint8).data + low % 16
        self.cupy.cuda.runtime.deviceSynchronize()
        memory.copy_from_host(low, high - low)
        self.cupy.cuda.runtime.deviceSynchronize()
        start = memory + (array.ctypes.data - low)
        return self.cupy.ndarray(array.shape, array.dtype, start, array.strides)

    def get(self, array):
        if not array.size:
            return np.empty(array.shape, array.dtype)
        spans = [
            (size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)
        ]
        first_element_offset = -sum(span for span in spans if span < 0)
        memory = np.empty(sum(map(abs, spans)) + array.itemsize, np.uint8)
        self.cupy.cuda.runtime.deviceSynchronize()
        (array.data - first_element_offset).copy_to_host(memory.ctypes.data, memory.size)
        return np.ndarray(array.shape, array.dtype, memory, first_element_offset, array.strides)

    def hook_allocations(self, hook):
        allocator = self.cupy.cuda.get_allocator()

        def allocate(size):
            hook(size)
            return allocator(size)

        return self.cupy.cuda.using_allocator(allocate)

    @contextmanager
    def activate(self):
        if reason := get_gpu_skip_reason():
            pytest.skip(f"not run on a GPU: {reason}")
        device = _cuda.current_device()
        with _override_setting(device, "properties", device.properties._replace(**self.properties)):
            yield self
        self.cupy.get_default_memory_pool().free_all_blocks()  # Other processes share the GPU.


@contextmanager
def _isolate_plan_cache():
    """Each mock of CuPy has a different GPU 0, which the plan cache's keys do not distinguish."""
    clear_cache()
    try:
        yield
    finally:
        clear_cache()


@contextmanager
def _override_setting(device, setting, value):
    with patch.object(device, setting, value), _isolate_plan_cache():
        yield


@contextmanager
def _force_algorithm(device, algorithm):
    def plan_kernel(*arguments):
        kernel = _rewrites.plan_kernel(*arguments)
        if algorithm not in (None, kernel.algorithm):
            raise CannotRunError(f"{algorithm} is unsupported here; planned {kernel.algorithm}")
        return kernel

    with (
        _override_setting(device, "forced_algorithm", algorithm),
        patch("convlib._call.checks.plan_kernel", plan_kernel),
    ):
        yield


@contextmanager
def use_threads(count):
    previous = convlib.get_num_threads()
    convlib.set_num_threads(count)
    try:
        yield
    finally:
        convlib.set_num_threads(previous)


# avx512bf16 replaces avx512 where it is available: they differ only in the bfloat16 instruction.
_INSTRUCTION_SETS = {name.removesuffix("bf16"): name for name in openmp.list_instruction_sets()}
CPU_BACKENDS = [CpuBackend(name) for name in _INSTRUCTION_SETS.values()]
# With two multiprocessors, small layers use the tiles and split-K slices of large ones.
EMULATED = EmulatedBackend("emulated", H100._replace(multiprocessor_count=2))
EMULATED_AMPERE = EmulatedBackend("emulated_ampere", A100._replace(multiprocessor_count=2))
EMULATED_TURING = EmulatedBackend("emulated_turing", T4._replace(multiprocessor_count=2))
REAL_GPU = RealGpuBackend("real_gpu")
# Every GPU from Ampere on can run Ada's kernels, which multiply with mma.sync.
REAL_GPU_WITH_MMA = RealGpuBackend("real_gpu_with_mma", capability=89, shared_bytes=99 << 10)
GPU_BACKENDS = [EMULATED, REAL_GPU]
BACKENDS = [*CPU_BACKENDS, *GPU_BACKENDS]

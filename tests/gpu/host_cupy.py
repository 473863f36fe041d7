"""A mock of the `cupy` module, whose GPUs are host memory and the emulator."""

import ctypes
import sys
import threading
from contextlib import contextmanager
from functools import partial
from math import prod
from types import ModuleType, SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from convlib._cuda.device_properties import DeviceProperties

from .emulator import HostKernel

H100 = DeviceProperties(90, 132, 227 << 10)
A100 = DeviceProperties(80, 108, 163 << 10)
RTX4090 = DeviceProperties(89, 128, 99 << 10)
T4 = DeviceProperties(75, 40, 64 << 10)


class _ThreadState(threading.local):
    index = 0  # of the current GPU
    host_read_count = 0  # Each would synchronise with a real GPU.
    stream = 0
    is_capturing = False


state = _ThreadState()


def _count_host_read():
    state.host_read_count += 1


class Stream:
    """The stream that is current when this object is created."""

    def __init__(self):
        self.ptr, self.synchronize = state.stream, _count_host_read

    def is_capturing(self):
        return state.is_capturing

    def __enter__(self):
        self.previous, state.stream = state.stream, self.ptr

    def __exit__(self, *error):
        state.stream = self.previous


class Device:
    def __init__(self, index, properties=H100):
        self.id, self.compute_capability = index, str(properties.capability)
        self.attributes = {
            "MultiProcessorCount": properties.multiprocessor_count,
            "MaxSharedMemoryPerBlockOptin": properties.shared_bytes,
        }

    def __enter__(self):
        self.previous, state.index = state.index, self.id

    def __exit__(self, *error):
        state.index = self.previous


def _flush_subnormals(value):
    """`value` as CuPy's kernels see it: they are compiled to flush float32's subnormal numbers."""
    if not isinstance(value, np.ndarray):
        return value
    array = np.asarray(value)
    if array.dtype.name not in ("bfloat16", "float32", "complex64"):
        return array
    array = array.copy("K")
    for part in (array.real, array.imag)[: 1 + (array.dtype.kind == "c")]:
        with np.errstate(invalid="ignore"):
            part[np.abs(part) < np.finfo("float32").tiny] = 0
    return array


def _cast(array, dtype):
    """Only casts to or from double precision flush."""
    if (array.dtype.char in "dD") == (np.dtype(dtype).char in "dD"):
        return np.asarray(array).astype(dtype)
    return _flush_subnormals(_flush_subnormals(array).astype(dtype))


class DeviceArray(np.ndarray):
    def __array_finalize__(self, parent):
        self.index = getattr(parent, "index", state.index)

    @property
    def data(self):
        start = self.ctypes.data if self.size else 0
        memset = partial(ctypes.memset, start)
        return SimpleNamespace(ptr=start, device_id=self.index, memset_async=memset)

    @property
    def device(self):
        return Device(self.index)

    def _check_access(self):
        assert self.index == state.index
        assert self.flags.aligned
        assert self.dtype.isnative

    def __setitem__(self, key, value):
        self._check_access()
        super().__setitem__(key, _cast(value, self.dtype) if type(value) is DeviceArray else value)

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **options):
        for array in inputs:
            if isinstance(array, np.ndarray):
                array._check_access()
        result = _flush_subnormals(
            np.asarray(getattr(ufunc, method)(*map(_flush_subnormals, inputs), **options))
        )
        if out is None:
            return result.view(DeviceArray)
        out[0][...] = result
        return out[0]

    def astype(self, dtype, copy=True):
        self._check_access()
        return _cast(self, dtype).view(DeviceArray) if copy or dtype != self.dtype else self

    def get(self):
        _count_host_read()
        return np.array(self)

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())


class HostPlan:
    """A cuFFT plan, on `numpy.fft`. It has a work area, which ties it to one stream and thread."""

    def __init__(self, cupy, array, shape, axes, value_type):
        assert not state.is_capturing
        assert array.flags.c_contiguous
        self.cupy, self.shape, self.axes, self.value_type = cupy, shape, axes, value_type
        self.work_area, self.context = (
            cupy.empty((array.nbytes,), "uint8"),
            self._get_context(array),
        )
        self.threads = set()

    def _get_context(self, array):
        return array.shape, array.dtype, state.index, state.stream

    def fft(self, array, out, direction):
        assert not state.is_capturing
        assert self._get_context(array) == self.context
        self.threads.add(threading.get_ident())
        assert len(self.threads) == 1
        assert array.data.ptr % 16 == out.data.ptr % 16 == 0
        assert not np.may_share_memory(array, out)
        self.cupy.launched.append("cufft")
        array, out = np.asarray(array), np.asarray(out)
        if self.value_type == "R2C":
            np.fft.rfftn(array, self.shape, self.axes, out=out)
        else:
            out[...] = np.fft.irfftn(array, self.shape, self.axes, "forward")
            array[...] = np.nan  # cuFFT overwrites it.


class HostCupy(ModuleType):
    """Any name that is not defined here is NumPy's function, giving arrays of the current GPU."""

    __version__ = "on the host"
    ndarray = DeviceArray
    lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=partial(as_strided, subok=True)))

    def __init__(self, properties, kernel=HostKernel):
        super().__init__("cupy")
        self.properties, self.kernel, self.launched = properties, kernel, []
        self.before_allocation = lambda size: None
        runtime = SimpleNamespace(
            is_hip=False,
            getDevice=lambda: state.index,
            getDeviceProperties=lambda index: {"name": b"emulator"},
        )
        self.cuda = SimpleNamespace(
            Device=lambda index: Device(index, properties),
            get_current_stream=Stream,
            runtime=runtime,
        )

    def empty(self, shape, dtype):
        """Aligned as CuPy's pool aligns, and full of the poison of emulator.cpp."""
        if not np.dtype(dtype).isnative:
            raise ValueError(f"Unsupported dtype {dtype} with big-endian byte-order")
        size = prod(shape) * np.dtype(dtype).itemsize
        self.before_allocation(size)
        memory = np.full(size + 512, 0x5B, np.uint8)
        start = -memory.ctypes.data % 512
        return memory[start : start + size].view(dtype).reshape(shape).view(DeviceArray)

    def RawKernel(self, code, name, options):  # noqa: N802
        module, index = self, state.index

        class CheckedKernel(self.kernel):
            def __call__(self, grid, block, args, shared_mem):
                arrays = [array for array in args[1:] if type(array) not in (int, float)]
                assert {array.index for array in arrays} == {index} == {state.index}
                assert self.max_dynamic_shared_size_bytes <= module.properties.shared_bytes
                module.launched.append(name)
                super().__call__(grid, block, args, shared_mem)

        return CheckedKernel(code, name, options)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        function = getattr(np, name)
        return lambda *args, **options: np.asarray(function(*args, **options)).view(DeviceArray)

    @contextmanager
    def imported(self):
        fft = SimpleNamespace(get_fft_plan=partial(HostPlan, self))
        modules = {"cupy": self, "cupyx.scipy.fft": fft}
        previous = {name: sys.modules[name] for name in modules if name in sys.modules}
        sys.modules.update(modules)
        try:
            yield self
        finally:
            for name in modules:
                del sys.modules[name]
            sys.modules.update(previous)

"""CuPy arrays at the public calls: which GPU runs them, what raises, and what is cached."""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import convlib
from convlib import __main__ as report
from convlib import _cuda, grad
from convlib._common.call_key import make_call_key

from ..backends import EmulatedBackend
from . import host_cupy
from .calls import make_calls

X, W = np.ones((2, 4, 5, 5), "float32"), np.ones((6, 4, 3, 3), "float32")


def test_mixing_numpy_and_cupy_raises(gpu):
    x, w = gpu.put(X), gpu.put(W)
    with pytest.raises(TypeError, match=r"weight is on the host.*cupy\.asarray\(weight\)"):
        convlib.conv2d(x, W)
    with pytest.raises(TypeError, match="weight is a CuPy array, but input is on the host"):
        convlib.conv2d(X, w)
    with pytest.raises(TypeError, match="out must be a cupy array"):
        convlib.conv2d(x, w, out=np.ones((2, 6, 3, 3), "float32"))
    with pytest.raises(TypeError, match="out must be a numpy array"):
        convlib.conv2d(X, W, out=convlib.conv2d(x, w))


def test_lists_use_the_device_and_dtype_of_the_arrays(gpu):
    x = gpu.put(np.array([[1, 2, 3]], "float16"))
    result = gpu.get(convlib.conv1d(x, [[[2049.0, -2048.0]]], [2048]))
    np.testing.assert_array_equal(result, np.array([[1, 2]], "float16"), strict=True)
    assert gpu.get(convlib.conv_tbc(x[..., None], [[[2]]], [1])).tolist() == [[[3], [5], [7]]]
    with pytest.raises(convlib.DTypeError, match="weight must hold numbers"):
        convlib.conv1d(x, [[["a"]]])


def test_empty_operands_work_with_out(gpu):
    """An empty CuPy array has a null pointer."""
    x, w, y = map(gpu.put, (X[:0], W.copy(), np.ones((0, 6, 3, 3), "float32")))
    assert convlib.conv2d(x, w, out=y) is y
    assert not gpu.get(grad.conv2d_weight(x, w.shape, y, out=w)).any()


def test_numpy_calls_while_another_thread_imports_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", ModuleType("cupy"))
    assert convlib.conv1d([[1, 2]], [[[3, 4]]]) == 11


def test_invalid_arguments_raise_as_on_the_cpu(gpu):
    x, w = gpu.put(X), gpu.put(W)
    with pytest.raises(convlib.DTypeError, match=r"weight\.astype\('float32'\)"):
        convlib.conv2d(x, gpu.put(W.astype("float64")))
    with pytest.raises(convlib.ShapeError, match="overlaps itself"):
        convlib.conv2d(
            x, w, out=gpu.put(np.lib.stride_tricks.as_strided(X, (2, 6, 3, 3), (4,) * 4))
        )
    with pytest.raises(MemoryError):
        convlib.conv_transpose2d(x, w[:4], stride=2**31 - 1)


def test_repeated_calls_plan_nothing_compile_nothing_and_read_nothing_back(emulated, monkeypatch):
    calls = make_calls(emulated)
    expected = [emulated.get(call()) for call in calls]
    read_count = host_cupy.state.host_read_count
    monkeypatch.setattr("convlib._call.plans._create_plan", None)
    monkeypatch.setattr(_cuda.kernel.GpuKernel, "_plan_steps", None)
    monkeypatch.setattr(_cuda.Cuda, "compile_launch", None)
    results = [call() for call in calls]
    assert host_cupy.state.host_read_count == read_count
    for result, values in zip(results, expected, strict=True):
        np.testing.assert_array_equal(emulated.get(result), values)


def test_a_packed_call_is_one_launch_and_no_wait(emulated):
    x, packed = emulated.put(X), convlib.pack(emulated.put(W))
    with emulated.force_algorithm("dense"):
        convlib.conv2d(x, packed)
        emulated.cupy.launched.clear()
        read_count = host_cupy.state.host_read_count
        result = convlib.conv2d(x, packed)
    assert (emulated.cupy.launched, host_cupy.state.host_read_count) == (["gemm"], read_count)
    assert (emulated.get(result) == 36).all()


def test_work_goes_to_the_operands_gpu(emulated):
    """The mock of CuPy rejects a launch or an assignment on any GPU but the current one."""
    with emulated.cupy.cuda.Device(1):
        calls, w = make_calls(emulated), emulated.put(W)
    for call in calls * 2:
        assert call().device.id == 1
        assert emulated.cupy.cuda.runtime.getDevice() == 0
    with pytest.raises(TypeError, match="input is on GPU 0, but weight is on GPU 1"):
        convlib.conv2d(emulated.put(X), w)
    with pytest.raises(TypeError, match="on GPU 1, but out is on GPU 0"):
        grad.conv2d_bias(w, out=emulated.put(np.ones(4, "float32")))


def test_the_cache_key_of_real_cupy_arrays():
    """CuPy makes an array over memory that it does not own even without a driver."""
    cupy = pytest.importorskip("cupy")

    def make_key(address=4096, dtype="float32", strides=(12, 4), index=0):
        memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, 64, None, index), 0)
        return make_call_key(make_key, (cupy.ndarray((2, 3), dtype, memory, strides),), ())

    assert make_key() == make_key(address=8196)
    others = [make_key(), make_key(dtype="int32"), make_key(strides=(4, 8)), make_key(index=1)]
    assert len({*others, make_call_key(make_key, (np.ones((2, 3), "float32"),), ()), None}) == 6
    assert make_key(address=4097) is make_key(strides=(13, 4)) is make_key(dtype=">f4") is None


def test_the_report_checks_the_gpu(gpu, capsys):
    assert report.main() == 0
    output = capsys.readouterr().out
    assert "compute capability" in output
    for engine in ("filter", *_cuda.ALGORITHMS):
        assert f"check on cuda, {engine}: ok" in output


def test_without_cupy_the_report_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert report.main() == 0
    assert "cuda12 or cuda13" in capsys.readouterr().out


def test_a_missing_driver_is_explained(monkeypatch):
    def get_device():
        raise OSError("cudaErrorInsufficientDriver")

    runtime = SimpleNamespace(getDevice=get_device, CUDARuntimeError=OSError)
    cupy = SimpleNamespace(__version__="14", cuda=SimpleNamespace(runtime=runtime))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with pytest.raises(RuntimeError, match=r"cudaErrorInsufficientDriver.*update the driver"):
        _cuda.current_device()


def test_unsupported_compute_capability_raises():
    pascal = EmulatedBackend("pascal", host_cupy.T4._replace(capability=61))
    with (
        pascal.activate(),
        pytest.raises(RuntimeError, match=r"7\.5 \(Turing\).*has 6\.1.*get\(\)"),
    ):
        convlib.conv2d(pascal.put(X), pascal.put(W))

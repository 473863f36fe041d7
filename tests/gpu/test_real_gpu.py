"""Tests that need a real GPU: streams, graphs, large arrays, cuFFT, CuPy's pool and caches."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import convlib
from convlib._cuda.fft.launches import bound_error
from convlib._cuda.fft.transforms import get_transforms
from convlib._cuda.fft.workspace import BlockSizes
from convlib._fft.error_check import GPU_SAFETY_FACTOR

from ..adversary import generate_patterns
from .calls import make_calls

_SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (const long long start = clock64(); clock64() - start < cycles;) {}
}"""


def test_work_goes_to_the_current_stream(real_gpu):
    """The input is filled late, on a stream that the default stream does not wait for."""
    cupy = real_gpu.cupy
    x, w = cupy.zeros((8, 32, 40, 40), "float32"), cupy.ones((32, 32, 3, 3), "float32")

    def run_passes():
        y = convlib.conv2d(convlib.pad(x, (1, 1), "wrap"), w)
        return y, convlib.grad.conv2d_weight(x, w.shape, y, padding=1, padding_mode="wrap")

    run_passes()
    spin = cupy.RawKernel(_SPIN, "spin")
    spin.compile()
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        spin((1,), (1,), (np.int64(10**9),))
        x.fill(1)
        y, gradient = run_passes()
    stream.synchronize()
    assert (real_gpu.get(y) == 288).all()
    assert (real_gpu.get(gradient) == 288 * 8 * 40 * 40).all()


def test_calls_can_be_captured_in_a_graph(real_gpu):
    """Capture fails at any host synchronisation, and records without running."""
    cupy, calls = real_gpu.cupy, make_calls(real_gpu)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        expected = [real_gpu.get(call()) for call in calls]
        stream.begin_capture()
        try:
            with cupy.cuda.using_allocator(pool.malloc):
                results = [call() for call in calls]
        finally:
            graph = stream.end_capture()
        later = [cupy.zeros(2**bits, "uint8") for bits in range(9, 23)]
        for _ in range(2):
            for result in results:
                result.fill(np.nan)
            graph.launch(stream)
            for result, values in zip(results, expected, strict=True):
                np.testing.assert_array_equal(real_gpu.get(result), values)
        assert not any(real_gpu.get(array).any() for array in later)


def test_an_fft_on_two_streams_and_in_a_graph(real_gpu):
    """The data are integers, so that the FFT and the graph's direct convolution agree."""
    cupy, rng = real_gpu.cupy, np.random.default_rng(0)
    signals, w = (
        rng.integers(-3, 4, shape).astype("f4") for shape in [(2, 1, 2**20), (1, 1, 9999)]
    )
    expected, w = convlib.conv1d(signals, w), real_gpu.put(w)
    calls = [lambda x=real_gpu.put(x): convlib.conv1d(x, w) for x in signals]  # noqa: B008
    assert convlib.explain(convlib.conv1d, real_gpu.put(signals[0]), w).algorithm == "fft"
    streams, results = [cupy.cuda.Stream(non_blocking=True) for _ in calls], []
    for stream, call in [*zip(streams, calls, strict=True)] * 10:
        with stream:
            results.append(call())
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        try:
            results += [call() for call in calls]
        finally:
            graph = stream.end_capture()
    graph.launch(stream)
    for index, result in enumerate(results):
        np.testing.assert_array_equal(real_gpu.get(result), expected[index % 2])


@pytest.mark.parametrize(
    "lengths",
    [(128,), (4096,), (64, 128), (8, 16, 32), (2**15,), (2**18,), (512, 512), (2**21,)],
    ids=str,
)
def test_cufft_meets_the_assumptions_of_the_fft(gpu, rng, lengths):
    """cuFFT's error is within the bound even without the margin, it does not modify the segments,
    and its work areas are no larger than planned."""
    sizes = BlockSizes(lengths, 1, 1, 1, 1, 4)
    if gpu.name != "real_gpu" and sizes.segment_size > 2**13:
        pytest.skip("the emulator's transforms are NumPy's")
    offsets, axes = sizes.offsets, range(len(lengths))
    workspace = gpu.cupy.empty((offsets.end,), "uint8")
    transforms = get_transforms(gpu.cupy, sizes, workspace)
    work_areas = [transform.func.__self__.work_area for transform in transforms]
    assert (
        sum(area.size if gpu.name != "real_gpu" else area.mem.size for area in work_areas)
        <= sizes.plan_bytes
    )

    def write(start, values):
        workspace[start : start + values.nbytes] = gpu.put(values.ravel().view("uint8"))

    def read(start, shape, dtype):
        size = np.prod(shape) * np.dtype(dtype).itemsize
        return gpu.get(workspace[start : start + size]).view(dtype).reshape(shape)

    operands = [(x, np.fft.rfftn(x.astype(np.longdouble))) for x in generate_patterns(rng, lengths)]
    for (x, x_exact), (w, w_exact) in product(operands, repeat=2):
        write(offsets.segments, segments := np.stack([x, w]))
        transforms.forward()
        assert (read(offsets.segments, segments.shape, float) == segments).all()
        spectra = read(offsets.spectra, (2, *sizes.spectrum_shape), complex)
        write(offsets.products, spectra[0] * spectra[1].conj() / sizes.segment_size)
        transforms.inverse()
        expected = np.fft.irfftn(x_exact * w_exact.conj(), lengths, axes)
        error = np.abs(read(offsets.outputs, lengths, float) - expected).max()
        assert error <= bound_error(sizes) / GPU_SAFETY_FACTOR * np.linalg.norm(x) * np.linalg.norm(
            w
        )


def test_a_full_pool_is_a_memory_error(real_gpu):
    cupy, pool = real_gpu.cupy, real_gpu.cupy.cuda.MemoryPool()
    x, w = cupy.ones((4, 32, 30, 30), "float32"), cupy.ones((32, 32, 3, 3), "float32")
    out = cupy.zeros((4, 32, 28, 28), "float32")
    pool.set_limit(512)
    with cupy.cuda.using_allocator(pool.malloc), pytest.raises(MemoryError):
        convlib.conv2d(x, w, out=out)
    assert not real_gpu.get(out).any()
    assert (real_gpu.get(convlib.conv2d(x, w, out=out)) == 288).all()


def test_threads_on_separate_streams_agree(real_gpu):
    calls = make_calls(real_gpu)

    def run(_):
        with real_gpu.cupy.cuda.Stream(non_blocking=True):
            return [real_gpu.get(call()) for call in calls[:12]]

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(run, range(4))
    for other in others:
        for result, values in zip(other, first, strict=True):
            np.testing.assert_array_equal(result, values)


@pytest.mark.parametrize("algorithm", ["stencil", "dense"])
def test_more_than_2_to_the_31_elements(real_gpu, algorithm):
    cupy, size = real_gpu.cupy, 2**28 + 2**12
    if cupy.cuda.Device().mem_info[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    rng = np.random.default_rng(0)
    end, w = (rng.integers(-2, 3, shape).astype("float16") for shape in [(1, 8, 64), (8, 8, 3)])
    end[..., :4] = 0
    x = cupy.zeros((1, 8, size), "float16")
    x[..., -64:] = real_gpu.put(end)
    strict_options = {"padding": 1, "precision": "strict"}  # for the references, on the CPU
    y_end = convlib.conv1d(end, w, **strict_options)

    def assert_ends_with(result, expected):
        assert result.size > 2**31
        np.testing.assert_array_equal(result[..., -expected.shape[-1] :].get(), expected)
        assert not result[..., : -expected.shape[-1]].any()

    with real_gpu.force_algorithm(algorithm):
        y = convlib.conv1d(x, real_gpu.put(w), padding=1)
        assert_ends_with(y, y_end)
        np.testing.assert_array_equal(
            real_gpu.get(convlib.grad.conv1d_weight(x, w.shape, y, padding=1)),
            convlib.grad.conv1d_weight(end, w.shape, y_end, **strict_options),
        )
        convlib.grad.conv1d_input(x.shape, real_gpu.put(w), y, padding=1, out=x)
        assert_ends_with(x, convlib.grad.conv1d_input(end.shape, w, y_end, **strict_options))
    del x
    padded = convlib.pad(y, [(0, 2)], "reflect")
    assert_ends_with(padded, convlib.pad(y_end, [(0, 2)], "reflect"))


def test_the_next_process_finds_the_kernels_cached(real_gpu, tmp_path):
    def run():
        environment = os.environ | {"CUPY_CACHE_DIR": str(tmp_path), "CUPY_CACHE_IN_MEMORY": "0"}
        root = Path(convlib.__file__).parents[1]
        subprocess.run([sys.executable, "-m", "convlib"], env=environment, cwd=root, check=True)
        return {path.name: path.stat().st_mtime_ns for path in tmp_path.iterdir()}

    compiled = run()
    assert compiled
    assert run() == compiled


def test_operands_on_another_gpu(real_gpu):
    cupy = real_gpu.cupy
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    expected = [real_gpu.get(call()) for call in make_calls(real_gpu)]
    with cupy.cuda.Device(1):
        calls = make_calls(real_gpu)
    for call, values in zip(calls, expected, strict=True):
        result = call()
        assert result.device.id == 1
        with result.device:
            np.testing.assert_allclose(real_gpu.get(result), values, rtol=2e-3, atol=1e-3)

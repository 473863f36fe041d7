"""The GPU versions of the tests in ../test_known_faults.py."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count, product

import numpy as np
import pytest

import convlib
from convlib import ShapeError, _cuda, grad
from convlib._common.cache import clear_cache

from .. import test_known_faults as shared
from ..checker import PASSES, check_pass, draw_array, make_layer
from ..views import VIEWS
from .calls import CASES, make_calls

_BUFFER_BYTES = 2**32 + 2**21  # On the emulator, untouched pages use no memory.

each_pass = pytest.mark.parametrize("pass_kind", PASSES)
ENGINES = [name for name in _cuda.ALGORITHMS if name != "fft"]  # They support any kernel size.
each_algorithm = pytest.mark.parametrize("algorithm", ENGINES)


def make_ones(backend, *shape, dtype="float32"):
    return backend.put(np.ones(shape, dtype))


def test_overflowing_sizes_raise_under_a_memory_limit(gpu):
    def limit_allocation(size):
        if size > 2**30:
            raise MemoryError

    x, w, image, max_size = (
        make_ones(gpu, 3, 5, 7),
        make_ones(gpu, 5, 3, 2),
        make_ones(gpu, 32, 64, 3, 3),
        2**31 - 1,
    )
    failing_calls = [
        (MemoryError, lambda: convlib.conv_transpose1d(x, w, stride=max_size)),
        (ShapeError, lambda: convlib.conv_transpose1d(x, w, stride=max_size + 1)),
        (ShapeError, lambda: convlib.im2col(image, 2**63 - 2)),
        (MemoryError, lambda: convlib.im2col(image, max_size, padding=max_size)),
        (MemoryError, lambda: convlib.pad(x, [max_size] * 3, "reflect")),
        (MemoryError, lambda: convlib.conv1d(x, x, padding=max_size, padding_mode="wrap")),
        (MemoryError, lambda: grad.conv1d_input((3, 3, 2**33), w, x[..., :5], max_size)),
    ]
    with gpu.hook_allocations(limit_allocation):
        for error, call in failing_calls:
            with pytest.raises(error):
                call()


def make_large_stride_view(backend, array, axis):
    """`array` as a view whose ends on `axis` are over 2**32 bytes apart."""
    rows = np.moveaxis(array, axis, 0)
    element_stride = 2**32 // array.itemsize // (len(rows) - 1) + 1
    buffer = backend.cupy.zeros(_BUFFER_BYTES // array.itemsize, array.dtype)
    strides = [element_stride * array.itemsize, *np.empty_like(rows[0], order="C").strides]
    strides.insert(axis, strides.pop(0))
    view = backend.cupy.lib.stride_tricks.as_strided(buffer, array.shape, strides)
    view[...] = backend.put(array)
    return view


def check_large_stride(backend, rng, pass_kind, index, axis):
    """Check a pass whose array `index` (first, second or `out`) has a large stride on `axis`."""
    layer_config = make_layer((2, 9, 6, 7), (10, 9, 3, 2), (1, 2), 1, mode="reflect")
    arrays = [
        draw_array(rng, shape, "float32", integers=True)
        for shape in layer_config.get_shapes(pass_kind)
    ]
    expected = layer_config.compute_expected(pass_kind, *arrays[:2]) + arrays[2]
    first, second, out = (
        make_large_stride_view(backend, array, axis) if i == index else backend.put(array)
        for i, array in enumerate(arrays)
    )
    accumulation = {"residual": out} if pass_kind == "forward" else {"accumulate": True}
    function, arguments, options = layer_config.make_call(
        pass_kind, first, second, out=out, **accumulation
    )
    function(*arguments, **options)
    np.testing.assert_array_equal(backend.get(out.copy()), expected)


def test_offsets_beyond_2_to_the_32_in_every_array(gpu, rng):
    """One test, so that parallel workers do not each allocate 4 GiB of GPU memory."""
    for algorithm, pass_kind, index, axis in product(ENGINES, PASSES, range(3), range(4)):
        with gpu.force_algorithm(algorithm):
            check_large_stride(gpu, rng, pass_kind, index, axis)
    x = draw_array(rng, (2, 4, 9), "float32", integers=True)
    windows = [
        lambda x: convlib.pad(x, [2], "reflect"),
        lambda x: grad.pad(x, [2], "reflect"),
        lambda x: convlib.im2col(x, 3),
        lambda x: convlib.col2im(x, 10, 2),
    ]
    for call, axis in product(windows, range(3)):
        np.testing.assert_array_equal(gpu.get(call(make_large_stride_view(gpu, x, axis))), call(x))


def test_coordinates_beyond_2_to_the_32(gpu):
    signal = gpu.cupy.zeros((1, _BUFFER_BYTES), "uint8")
    start = 2**32 + 2**20
    signal[0, start], signal[0, start + 1] = 3, 5
    weight = gpu.put(np.array([[[1, 10]]], "float32"))
    for algorithm in ("plain", "stencil"):
        with gpu.force_algorithm(algorithm):
            result = convlib.conv1d(signal, weight, stride=2**20)
            gradient = grad.conv1d_weight(signal, weight.shape, result, stride=2**20)
        assert gpu.get(result)[0, -1] == gpu.get(result).sum() == 53
        assert gpu.get(gradient).tolist() == [[[3 * 53, 5 * 53]]]
    assert gpu.get(convlib.im2col(signal[None], 2, 2**20))[0, :, -1].tolist() == [3, 5]


def test_long_strided_transpose_allocates_only_output_and_workspace(gpu):
    x, w, sizes = make_ones(gpu, 1, 1, 5160), make_ones(gpu, 1, 1, 4096), []
    with gpu.hook_allocations(sizes.append):
        y = convlib.conv_transpose1d(x, w, stride=1024)
    workspace_bytes = convlib.explain(convlib.conv_transpose1d, x, w, stride=1024).workspace_bytes
    assert y.nbytes <= sum(sizes) <= y.nbytes + workspace_bytes
    assert workspace_bytes <= (256 << 20) + 16 * w.nbytes
    expected = np.convolve(np.ones(5160), np.ones(4)).repeat(1024)
    np.testing.assert_array_equal(gpu.get(y).ravel(), expected)


@each_algorithm
def test_memory_is_bounded_when_each_call_has_a_new_length(gpu, monkeypatch, algorithm):
    """Every leaked array, plan or kernel would add to the interpreter's allocated blocks."""
    monkeypatch.setattr("convlib._common.cache._MAX_ENTRY_COUNT", 10)
    x, w, block_counts = make_ones(gpu, 1, 2, 1200), make_ones(gpu, 2, 2, 5), []
    with gpu.force_algorithm(algorithm):
        for length in range(1200, 200, -1):
            y = convlib.conv1d(convlib.pad(x[..., :length], [2], "reflect"), w)
            if length % 200 == 1:
                gc.collect()
                block_counts.append(sys.getallocatedblocks())
    assert (gpu.get(y) == 10).all()
    assert block_counts[-1] - block_counts[1] < 300


@each_algorithm
def test_ambiguous_layouts_and_geometry_edge_cases(gpu, algorithm):
    with gpu.force_algorithm(algorithm):
        shared.test_geometry_edge_cases(gpu)
        for pass_kind in PASSES:
            views = ("contiguous", "channels_last", "contiguous", "contiguous")
            check_pass(
                gpu,
                make_layer((2, 1, 9, 10), (64, 1, 3, 3)),
                pass_kind,
                views=views,
                exact=True,
                precision="auto",
            )
            if algorithm != "dense":  # Tensor cores support neither "strict" nor float64.
                shared.test_layouts_with_ambiguous_strides(gpu, pass_kind)


def test_eight_threads_on_cold_caches_get_the_bits_of_a_serial_run(gpu):
    def run(calls):
        return [gpu.get(call()).tobytes() for call in calls]

    serial, *threaded = (make_calls(gpu) for _ in range(9))
    expected = run(serial)
    clear_cache()
    for cached in (
        _cuda.get_cuda_device,
        _cuda.gemm_costs.choose_tiling,
        _cuda.direct_costs.choose_tilings,
    ):
        cached.cache_clear()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, threaded)) == [expected] * 8


@each_pass
@pytest.mark.parametrize("view", ["contiguous", "unaligned"])
@pytest.mark.parametrize(("layer_config", "dtype"), CASES, ids=[dtype for _, dtype in CASES])
def test_any_failed_allocation_leaves_out_unchanged(gpu, rng, layer_config, dtype, view, pass_kind):
    first, second, before = (
        draw_array(rng, shape, dtype) for shape in layer_config.get_shapes(pass_kind)
    )
    expected = layer_config.run(gpu, pass_kind, first, second)
    first, second, out = (gpu.put(VIEWS[view](array)) for array in (first, second, before))
    function, arguments, options = layer_config.make_call(pass_kind, first, second, out=out)
    for max_allocation_count in count():
        allocation_indices = iter(range(max_allocation_count))

        def allocate(size, allocation_indices=allocation_indices):
            if next(allocation_indices, None) is None:
                raise MemoryError

        try:
            with gpu.hook_allocations(allocate):
                function(*arguments, **options)
            break
        except MemoryError:
            np.testing.assert_array_equal(gpu.get(out), before)
    np.testing.assert_array_equal(gpu.get(out), expected)
    assert (
        max_allocation_count or not convlib.explain(function, *arguments, **options).workspace_bytes
    )

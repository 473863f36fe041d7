"""`pack` and the cache of packed buffers."""

import gc
import pickle
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest

import convlib
from convlib._call.packed import PackedWeightCache


def assert_close(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert np.linalg.norm(actual - expected) <= 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("algorithm", ["dense", "stencil", "winograd", "fft"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
def test_packed_weight_is_reused_across_calls(cpu, rng, algorithm, dtype):
    """The range of sizes is small, so that calls reuse buffers that earlier calls packed."""
    real, imaginary = rng.standard_normal((2, 20, 20, 3, 5))
    w = (real + 1j * imaginary if dtype == "c8" else real).astype(dtype)
    packed = convlib.pack(w)
    with cpu.prefer_algorithm(algorithm):
        for _ in range(40):
            batch, *sizes = rng.integers([1, 9, 9], [3, 30, 30]).tolist()
            x = np.moveaxis(rng.standard_normal((batch, *sizes, 20)).astype(dtype), -1, 1)
            x = x.copy() if rng.random() < 0.5 else x
            options = {"stride": int(rng.integers(1, 3)), "padding": int(rng.integers(2))}
            function = [convlib.conv2d, convlib.conv_transpose2d][rng.integers(2)]
            y = function(x, packed, **options)
            assert_close(y, function(x, w, precision="strict", **options))
            gradient = getattr(convlib.grad, f"{function.__name__}_input")
            assert_close(
                gradient(x.shape, packed, y, **options), gradient(x.shape, w, y, **options)
            )


def test_packed_weight_does_not_share_memory(backend, rng):
    x, w = rng.standard_normal((2, 6, 9), "f4"), rng.standard_normal((8, 6, 3), "f4")
    device_weight = backend.put(w.astype(">f4")[::-1].copy()[::-1])
    packed = convlib.pack(device_weight)
    device_weight.view("u4")[...] = 0
    packed.array()[...] = 0
    assert (packed.shape, packed.dtype) == (w.shape, w.dtype)
    np.testing.assert_array_equal(backend.get(packed.array()), w)
    for _ in range(2):
        assert_close(backend.get(convlib.conv1d(backend.put(x), packed)), convlib.conv1d(x, w))


def test_result_has_the_layout_of_the_packed_weight():
    x, w = np.ones((1, 3, 5, 5)), np.ones((4, 2, 2, 3)).transpose(0, 3, 1, 2)
    assert convlib.conv2d(x, convlib.pack(w)).strides == convlib.conv2d(x, w).strides


def test_conv_tbc_and_conv1d_use_separate_packed_buffers(rng):
    x, w = rng.standard_normal((3, 3, 3)), rng.standard_normal((3, 3, 3))
    packed = convlib.pack(w)
    for function in (convlib.conv1d, convlib.conv_tbc) * 2:
        assert_close(function(x, packed), function(x, w))


def test_input_lengths_share_one_packed_buffer(rng):
    packed = convlib.pack(rng.standard_normal((64, 64, 1), "f4"))
    for length in range(100, 140):
        convlib.conv1d(np.ones((64, length), "f4"), packed)
    assert len(packed._cache.entries) == 1


@pytest.mark.parametrize("shape", [(128, 128, 3), (1, 4096, 9)])
def test_packed_buffers_are_bounded_and_freed(cpu, shape):
    w, x = np.ones(shape, "f2"), np.ones((shape[1], 4), "f2")
    with cpu.force_algorithm("dense"):
        packed = convlib.pack(w)
        convlib.conv1d(x, w, padding=40)
        tracemalloc.start()
        for padding in range(4, 40):
            convlib.conv1d(x, packed, padding=padding)
        gc.collect()
        retained_bytes, reference = tracemalloc.get_traced_memory()[0], weakref.ref(packed)
        del packed
        gc.collect()
        retained_bytes -= tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert reference() is None
    assert 0 < retained_bytes <= max(16 * w.nbytes, 1 << 20)


def test_threads_share_a_packed_weight(rng):
    w = rng.standard_normal((32, 32, 3), "f4")
    packed, x = convlib.pack(w), rng.standard_normal((32, 200), "f4")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: convlib.conv1d(x, packed, padding=i % 50), range(200)))
    for i, result in enumerate(results):
        assert_close(result, convlib.conv1d(x, w, padding=i % 50))


def test_pickle_of_a_packed_weight_holds_only_its_values(rng):
    w = rng.standard_normal((32, 32, 3), "f4")
    packed = convlib.pack(w)
    convlib.conv1d(np.ones((32, 50), "f4"), packed)
    pickled = pickle.dumps(packed)
    assert len(pickled) < w.nbytes + 300
    assert b"_call" not in pickled
    np.testing.assert_array_equal(pickle.loads(pickled).array(), w)


def test_explain_does_not_pack_the_weight():
    with patch.object(PackedWeightCache, "get_or_pack", side_effect=AssertionError):
        plan = convlib.explain(convlib.conv1d, np.ones((4, 9)), convlib.pack(np.ones((8, 4, 3))))
    assert plan.device == "cpu"


def test_packed_weight_is_rejected_as_another_operand():
    packed = convlib.pack(np.ones((1, 1, 3)))
    with pytest.raises(TypeError, match="Pass it as the `weight` argument"):
        convlib.conv1d(packed, packed)
    with pytest.raises(TypeError, match="Pass it as the `weight` argument"):
        convlib.grad.conv1d_weight(np.ones((1, 1, 3)), (1, 1, 1), packed)
    with pytest.raises(convlib.DTypeError, match="weight has dtype"):
        convlib.pack(np.array(["a"]))

"""The plan cache is bounded in bytes, and evicts its oldest entries."""

import gc
import tracemalloc

import numpy as np
import pytest

from convlib import ndimage, signal
from convlib._common.cache import clear_cache, get_or_create, lookup

SAMPLES = np.ones(50_000)


@pytest.fixture(autouse=True)
def _empty_cache():
    clear_cache()
    yield
    clear_cache()


def measure_cached_bytes(call, call_count):
    tracemalloc.start()
    for index in range(call_count):
        call(index)
    gc.collect()
    cached_bytes = tracemalloc.get_traced_memory()[0]
    clear_cache()
    gc.collect()
    cached_bytes -= tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return cached_bytes


@pytest.mark.parametrize(
    ("call", "call_count"),
    [
        (lambda i: signal.resample_poly(SAMPLES[:9000], 1, 4000 + i), 100),
        (lambda i: signal.upfirdn(SAMPLES[:1000] * i, SAMPLES[:3000], 1000, 1001), 200),
        (lambda i: ndimage.gaussian_filter(SAMPLES[:2], 20_000 + i, mode="constant"), 80),
    ],
)
def test_large_plans_stay_within_the_limit(call, call_count):
    assert 1 << 20 < measure_cached_bytes(call, call_count) <= 32 << 20


def test_inputs_of_every_length_share_a_resampling_filter():
    def resample(index):
        signal.resample_poly(SAMPLES[: 44100 + index], 16000, 44100)

    assert measure_cached_bytes(resample, 50) < 4 << 20  # One filter needs 0.3 MiB.


@pytest.mark.parametrize(("nbytes", "capacity"), [(8, 2048), (8 << 20, 4)])
def test_only_the_oldest_entries_are_evicted(nbytes, capacity):
    plan = np.broadcast_to(np.uint8(0), nbytes)
    for key in range(capacity + 3):
        get_or_create(key, plan.view)
    assert [key for key in range(capacity + 3) if lookup(key) is None] == [0, 1, 2]


def test_a_plan_over_the_limit_evicts_nothing():
    get_or_create("small", np.ones, 10_000)
    assert get_or_create("large", np.broadcast_to, 1.0, 2**30).size == 2**30
    assert lookup("large") is None
    assert lookup("small") is not None

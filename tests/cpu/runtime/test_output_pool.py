"""The output pool reuses a bounded amount of freed memory."""

import tracemalloc

import numpy as np

from convlib._cpu.runtime.output_pool import empty, reset_pool

BYTE = np.dtype("u1")


def test_pool_does_not_reuse_memory_that_a_view_references():
    reset_pool()
    empty((1 << 20,), BYTE, False)
    view = empty((1 << 20,), BYTE, False)[::2]
    view[...] = 1
    other = empty((1 << 20,), BYTE, False)
    other[...] = 2
    assert (view == 1).all()


def test_pool_retains_at_most_its_capacity():
    reset_pool()
    tracemalloc.start()
    results = [empty((size << 20,), BYTE, False) for size in (1, 5, 30, 60, 61, 62, 200, 3) * 2]
    del results
    retained_bytes = tracemalloc.get_traced_memory()[0]
    reset_pool()
    assert tracemalloc.get_traced_memory()[0] < 1 << 20
    tracemalloc.stop()
    assert 64 << 20 < retained_bytes < 129 << 20

"""Shared state (plans, workspace, output pool) under many threads, with or without a GIL."""

import sysconfig
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convlib
from convlib._common.cache import clear_cache
from tests.processes import capture_stdout


def test_results_are_correct_while_other_threads_clear_the_cache():
    w = np.ones((8, 2, 1), "f4")

    def run_calls(worker_index):
        for repetition in range(60):
            if repetition % 20 == worker_index:
                clear_cache()
            y = convlib.conv1d(np.full((2, 5000 + 900 * (repetition % 5)), worker_index, "f4"), w)
            assert (y == 2 * worker_index).all()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_calls, range(16)))


@pytest.mark.parametrize("limit", ["1", "3", "64"])
def test_each_task_runs_once_under_an_openmp_thread_limit(limit):
    code = """
        import convlib
        convlib.set_num_threads(7)
        w = np.ones((40, 8, 1), "f4")
        for size in (3_000, 20_000, 400_000):
            y = np.zeros((40, size), "f4")
            for _ in range(5):
                convlib.conv1d(np.ones((8, size), "f4"), w, residual=y, out=y)
            print(y.min(), y.max())
    """
    output = capture_stdout(code, OMP_THREAD_LIMIT=limit, OMP_WAIT_POLICY="passive")
    assert output.split() == ["40.0"] * 6


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="has a GIL")
def test_import_and_call_keep_the_gil_disabled():
    code = "import sys, convlib; convlib.conv1d([[1]], [[[1]]]); print(sys._is_gil_enabled())"
    assert capture_stdout(code) == "False"

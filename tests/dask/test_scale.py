"""A call creates no tasks, and a slice creates only its own, with or without query planning."""

import pickle
from unittest.mock import patch

import numpy as np
import pytest

import convlib
from convlib import grad, ndimage

from ..processes import run_python

da = pytest.importorskip("dask.array")

BOX_FILTER = np.ones((1, 1, 3, 3))
CALLS = {
    "conv": lambda x: convlib.conv2d(x, BOX_FILTER, padding=1, padding_mode="wrap"),
    "input gradient": lambda x: grad.conv2d_input(
        x.shape, BOX_FILTER, x, padding=1, padding_mode="wrap"
    ),
    "pad": lambda x: convlib.pad(9 * x, (2, 2), "wrap"),
    "filter": lambda x: ndimage.correlate(x, BOX_FILTER[0]),
}


def spy_on_task_creation():
    from convlib._dask.graph import TaskGraphBuilder

    return patch.object(
        TaskGraphBuilder, "_add_task", autospec=True, side_effect=TaskGraphBuilder._add_task
    )


@pytest.mark.parametrize("name", CALLS)
def test_small_slice_creates_few_tasks(name):
    x = da.ones((1, 320, 320), chunks=8)
    with spy_on_task_creation() as spy:
        result = CALLS[name](x)
        assert spy.call_count == 0
        corner = pickle.loads(pickle.dumps(result))[0, :12, -4:].compute(scheduler="sync")
    assert 0 < spy.call_count < 200
    np.testing.assert_array_equal(corner, np.full((12, 4), 9))


def test_weight_and_bias_gradients_create_no_tasks_until_computed():
    x = da.ones((1, 80, 80), chunks=8)
    with spy_on_task_creation() as spy:
        gradients = grad.conv2d_weight(x, (1, 1, 1, 1), x), grad.conv2d_bias(x)
        assert spy.call_count == 0
    assert [gradient.compute().item() for gradient in gradients] == [6400, 6400]


def test_tasks_are_created_on_demand_with_query_planning():
    """It needs a subprocess, since Dask reads the setting once, at import."""
    code = """if True:
        import dask.array as da, numpy as np
        from tests.dask import test_scale as tests
        assert hasattr(da.ones(1), "expr")
        for name in tests.CALLS:
            tests.test_small_slice_creates_few_tasks(name)
        tests.test_weight_and_bias_gradients_create_no_tasks_until_computed()
        x = np.random.default_rng(0).random((1, 20, 30))
        lazy = (da.from_array(x, 9) + 0).rechunk(7)
        for call in tests.CALLS.values():
            np.testing.assert_allclose(call(call(lazy)).compute(), call(call(x)))
            result, expected = call(lazy), call(x)
            shared = (result[:, :3].sum() + result).compute()
            np.testing.assert_allclose(shared, expected[:, :3].sum() + expected)
    """
    process = run_python("-c", code, DASK_ARRAY__QUERY_PLANNING="True")
    assert process.returncode == 0, process.stderr

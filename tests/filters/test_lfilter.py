"""`signal.lfilter` against SciPy's, in one call and block by block."""

import numpy as np
import pytest

from convlib import ShapeError, signal

from ..backends import GPU_BACKENDS
from .cases import (
    DTYPES,
    assert_matches,
    draw_array,
    draw_choice,
    draw_shape,
    draw_view,
    fits_float32,
    promote_to_float64,
    scipy,
)


def check_random_call(rng, put=lambda array: array, get=lambda array: array, max_elements=3000):
    shape = draw_shape(rng, draw_choice(rng, [1, 1, 2, 3, 4]), max_elements)
    x = draw_view(rng, draw_array(rng, shape, draw_choice(rng, DTYPES)))
    axis = int(rng.integers(-x.ndim, x.ndim))
    dtype = np.dtype(draw_choice(rng, "ffddD"))
    b = draw_array(rng, (draw_choice(rng, [1, 2, 5, 33, 200, 700]),), dtype)
    a = np.array([draw_choice(rng, [1, -2.5])], dtype)
    state_shape = [draw_choice(rng, [1, size]) for size in shape]
    state_shape[axis] = b.size - 1
    zi = draw_array(rng, state_shape, np.dtype(draw_choice(rng, "fffdD")))
    label = f"x {x.dtype}{shape}, b {b.dtype}{b.shape}, axis {axis}, zi {zi.dtype}{zi.shape}"
    b64, a64, x64, zi64 = map(promote_to_float64, (b, a, x, zi))
    actual = [signal.lfilter(b, a, put(x), axis), *signal.lfilter(b, a, put(x), axis, put(zi))]
    expected = [scipy.signal.lfilter(b64, a64, x64, axis)]
    expected += scipy.signal.lfilter(b64, a64, x64, axis, zi64)
    dtypes = [np.result_type(b, x), *[np.result_type(b, x, zi)] * 2]
    for result, expected_result, dtype in zip(map(get, actual), expected, dtypes, strict=True):
        assert result.dtype == dtype, label
        assert_matches(result, expected_result, fits_float32(dtype), label)


def test_random_calls_match_scipy(rng):
    for _ in range(150):
        check_random_call(rng)


@pytest.mark.sweep
@pytest.mark.parametrize("gpu", GPU_BACKENDS, ids=lambda backend: backend.name)
def test_random_calls_match_scipy_on_gpu(gpu, rng):
    with gpu.activate():
        for _ in range(5):
            check_random_call(rng, gpu.put, gpu.get, 150)


@pytest.mark.parametrize("tap_count", [1, 4, 101])
def test_blocks_of_any_length_match_one_call(rng, tap_count):
    x, b = rng.integers(-99, 99, (2, 1000)), rng.integers(-9, 9, tap_count)
    state, blocks = np.zeros((2, tap_count - 1)), []
    for block in np.split(x, [1, 1, 3, 50, 600], axis=1):
        outputs, state = signal.lfilter(b, 1.0, block, zi=state)
        blocks.append(outputs)
    expected = np.array([np.convolve(row, b) for row in x])
    np.testing.assert_array_equal(np.concatenate([*blocks, state], axis=1), expected)


def test_nonfinite_values_propagate_as_in_scipy():
    finite, nonfinite = np.arange(1.0, 9), np.array([1, 2, np.inf, 4, 5, 6, np.nan, 8])
    for b, x in ((finite[:3], nonfinite), (nonfinite[:3], finite)):
        np.testing.assert_array_equal(signal.lfilter(b, 1, x), scipy.signal.lfilter(b, 1, x))


def test_feedback_is_computed_by_scipy(rng):
    arguments = ([0.2, 0.3], [1, -0.5], rng.standard_normal((3, 50)), 0, np.ones((1, 50)))
    for actual, expected in zip(
        signal.lfilter(*arguments), scipy.signal.lfilter(*arguments), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"b": []}, ShapeError, "Parameter b is not a non-empty 1d array"),
        ({"a": [[1.0]]}, ShapeError, "Parameter a is not a non-empty 1d array"),
        ({"x": 1.0}, ShapeError, "x must be at least 1-D"),
        ({"axis": 2}, IndexError, "axis 2 is out of bounds"),
        ({"zi": [0, 0]}, ShapeError, "x and zi must match"),
        ({"zi": np.zeros((4, 1))}, ShapeError, r"expected \(4, 2\), found \(4, 1\)"),
        ({"zi": np.zeros((3, 2))}, ShapeError, r"expected \(4, 2\), found \(3, 2\)"),
        ({"a": 1}, NotImplementedError, "result type 'int64'"),
    ],
)
def test_invalid_arguments_raise_as_in_scipy(options, error, message):
    arguments = {"b": [1, 2, 3], "a": 1.0, "x": np.ones((4, 5), "int64")} | options
    with pytest.raises(error, match=message):
        signal.lfilter(**arguments)
    with pytest.raises(ValueError if error is ShapeError else error):
        scipy.signal.lfilter(**arguments)

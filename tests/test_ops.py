"""`convlib.ops` and its gradients, compared with their definitions on Python integers."""

import math
import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from convlib import DTypeError, ShapeError, grad, ops

from .checker import draw_array, widen

BOUNDARY_VALUES = [
    -np.inf,
    -6e4,
    -129,
    -128.5,
    -128,
    -127.5,
    -0.25,
    0,
    0.75,
    3,
    4,
    123,
    124,
    127,
    128,
    6e4,
]
each_real_dtype = pytest.mark.parametrize(
    "dtype", ["float16", ml_dtypes.bfloat16, "float32", "float64"]
)


def quantize(value):
    return math.floor(min(max(float(value), -128), 127))


def assert_same(result, expected, dtype):
    assert result.dtype == dtype
    np.testing.assert_array_equal(widen(result), widen(expected), strict=True)


@each_real_dtype
@pytest.mark.parametrize("shift", [0, 1, 2, 3, 5, 40, 2000])
def test_converting_relu_saturates_at_both_ends(dtype, shift):
    x = np.array([*BOUNDARY_VALUES, np.inf], dtype)
    expected = [min(max(quantize(value) >> shift, 0), 31) for value in x]
    assert_same(ops.converting_relu(x, shift), expected, dtype)


@each_real_dtype
def test_converting_relu_gradient_ignores_saturation(dtype):
    x, grad_output = np.array([-3, 0, 0.25, 500], dtype), np.array([8, 8, -2, 16], dtype)
    assert_same(grad.converting_relu(x, grad_output), [0, 0, -0.5, 4], dtype)
    assert_same(grad.converting_relu(x, grad_output, shift=0), [0, 0, -2, 16], dtype)


@each_real_dtype
def test_add_saturates_operands_and_sum(dtype):
    x = np.array(BOUNDARY_VALUES, dtype)
    assert_same(
        ops.add(x[:, None], x), [[quantize(quantize(a) + quantize(b)) for b in x] for a in x], dtype
    )


def test_operands_without_a_precision_are_floored_before_they_are_cast():
    zero = np.zeros(2, "float16")
    assert_same(ops.add(zero, [0.99999999, -1e-30]), [0, -1], "float16")
    assert_same(ops.add(zero, np.array([10**9, -(10**9)])), [127, -128], "float16")
    assert_same(ops.add(2.5, zero), [2, 2], "float16")
    assert_same(ops.add(np.array([100], "int8"), np.array([200], "uint8")), [127], "float64")
    assert_same(ops.add(1, 2), 3, "float64")


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_operands_are_not_modified(shape):
    x, w = np.full(shape, 200.5), np.eye(3)
    results = [ops.converting_relu(x), ops.add(x, x), ops.argmax(x), grad.converting_relu(x, x)]
    if shape:
        results += [ops.matmul(x, w, 2), *grad.matmul(x, w, x, 2)]
    assert (x == 200.5).all()
    assert not any(np.shares_memory(x, result) for result in results)
    assert_same(results[0], np.full(shape, 31), "float64")


def test_converting_relu_and_add_propagate_nan():
    assert np.isnan(ops.converting_relu([np.nan])).all()
    assert np.isnan(ops.add([np.nan], 1)).all()


@given(mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_dims=4))
def test_add_gradients_are_the_adjoints_of_broadcasting(shapes):
    grad_output = draw_array(
        np.random.default_rng(0), shapes.result_shape, "float32", integers=True
    )
    gradients = grad.add(*shapes.input_shapes, grad_output)
    for shape, gradient in zip(shapes.input_shapes, gradients, strict=True):
        source_indices = np.broadcast_to(
            np.arange(math.prod(shape)).reshape(shape), grad_output.shape
        )
        expected = np.bincount(
            source_indices.ravel(), grad_output.ravel(), math.prod(shape)
        ).reshape(shape)
        assert_same(gradient, expected, "float32")
        assert not np.shares_memory(gradient, grad_output)


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float32", "complex128"])
@pytest.mark.parametrize("rows", ["", "m", "bm"])
@pytest.mark.parametrize("columns", ["", "n"])
def test_matmul_and_its_gradients_match_einsum(rng, dtype, rows, columns):
    sizes = {"b": 2, "m": 3, "k": 4, "n": 5}
    a, b, c = rows + "k", "k" + columns, rows + columns
    x, w, grad_output = (
        draw_array(rng, [sizes[axis] for axis in axes[::-1]], dtype, integers=True).T
        for axes in (a, b, c)
    )
    result = ops.matmul(x, w, gain=0.5)
    assert result.flags.c_contiguous
    assert_same(result, np.einsum(f"{a},{b}->{c}", widen(x), widen(w)) / 2, dtype)
    grad_x, grad_w = grad.matmul(x, w, grad_output, gain=0.5)
    assert_same(grad_x, np.einsum(f"{c},{b}->{a}", widen(grad_output), widen(w).conj()) / 2, dtype)
    assert_same(grad_w, np.einsum(f"{c},{a}->{b}", widen(grad_output), widen(x).conj()) / 2, dtype)


def test_half_types_are_accumulated_in_float32():
    x = np.full(1000, 100, "float16")
    assert ops.matmul(x, x, gain=2.0**-10) == np.float16(1e7 / 1024)
    assert (grad.add((2,), (1000, 2), np.ones((1000, 2), ml_dtypes.bfloat16))[0] == 1000).all()


def test_add_gradients_are_exact_for_large_integers():
    grad_input, grad_other = grad.add((2,), (), np.array([2**40 + 1, 2]))
    assert (grad_input.tolist(), grad_other.tolist()) == ([2**40 + 1, 2], 2**40 + 3)


@given(st.lists(st.sampled_from([*BOUNDARY_VALUES, 3.5, 127.5]), min_size=1, max_size=12))
def test_argmax_returns_the_first_of_equal_maxima(values):
    quantized = [quantize(value) for value in values]
    assert ops.argmax(values) == quantized.index(max(quantized))


def test_argmax_follows_dim_and_keepdim():
    x = np.array([[1.2, 1.9, 0], [0, 200, 900]], "float32")
    assert ops.argmax(x).dtype == np.int64
    assert ops.argmax(x).tolist() == 4
    assert ops.argmax(x, keepdim=True).tolist() == [[4]]
    assert ops.argmax(x, 0).tolist() == [0, 1, 1]
    assert ops.argmax(x, -1, keepdim=True).tolist() == [[0], [1]]


X = np.ones((2, 3), "float32")
ERROR_CASES = [
    (lambda: ops.converting_relu(X, -1), ShapeError, "negative shift"),
    (lambda: ops.converting_relu(X, 1.5), TypeError, "'shift' takes integers"),
    (lambda: ops.converting_relu(X * 1j), DTypeError, "real operands"),
    (lambda: ops.converting_relu(None), TypeError, "'input' must be an array"),
    (lambda: ops.add(X, X.T), ShapeError, "[2, 3] and other of size [3, 2] do not broadcast"),
    (lambda: ops.add(X, X.astype("float64")), DTypeError, "should be the same"),
    (lambda: ops.matmul(X, X), ShapeError, "other of size [2, 3]"),
    (lambda: ops.matmul(X, X.T[..., None]), ShapeError, "other (k,) or (k, n)"),
    (lambda: ops.matmul(2.0, X), ShapeError, "input of size []"),
    (lambda: ops.matmul(X, X.T, gain="2"), TypeError, "'gain'"),
    (lambda: ops.argmax(X, 2), ShapeError, "dim=2 is out of range"),
    (lambda: ops.argmax(X[:0], 0), ShapeError, "no maximum"),
    (lambda: grad.converting_relu(X, X[0]), ShapeError, "but got grad_output of size [3]"),
    (lambda: grad.add((3,), (1,), X), ShapeError, "expected grad_output of size [3]"),
    (lambda: grad.add(X, (3,), X), TypeError, "'input_size' must be a shape"),
    (lambda: grad.matmul(X, X.T, X), ShapeError, "expected grad_output of size [2, 2]"),
]


@pytest.mark.parametrize(
    ("call", "error", "message"), ERROR_CASES, ids=[row[2] for row in ERROR_CASES]
)
def test_error_message_names_the_cause(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()

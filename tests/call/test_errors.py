"""Invalid calls raise an error that names the cause, and write nothing."""

import builtins
import json
import re
from pathlib import Path

import numpy as np
import pytest

import convlib
from convlib import DTypeError, ShapeError, grad

CASES = json.loads((Path(__file__).parents[1] / "data/errors.json").read_text())
FUNCTION_CASES = [case for case in CASES if hasattr(convlib, case["call"])]

X, W, Y = (np.ones(shape, "float32") for shape in [(2, 4, 5, 5), (6, 4, 3, 3), (2, 6, 3, 3)])


def expect_error(case):
    """Return a context manager that expects the exception type and message of `case`."""
    message = re.escape(case["contains"]) if case["contains"] else None
    return pytest.raises(getattr(builtins, case["raises"]), match=message)


def make_operand(case, name):
    return case[name] and np.ones(case[name], case.get("dtypes", {}).get(name, "float32"))


@pytest.mark.parametrize("case", FUNCTION_CASES, ids=lambda case: case["name"])
def test_function_raises_the_recorded_pytorch_error(backend, case):
    names = ("input", "weight", "bias")
    operands = {name: case[name] and backend.put(make_operand(case, name)) for name in names}
    if case["call"].startswith("check_"):
        operands = {"input_shape": case["input"], "weight_shape": case["weight"]}
    with expect_error(case):
        getattr(convlib, case["call"])(**operands | case["args"])


@pytest.mark.parametrize(
    "case",
    [
        case
        for case in FUNCTION_CASES
        if case["call"].startswith("conv") and case["input"] and not case["bias"]
        if "dtypes" not in case and len(case["weight"]) == int(case["call"][-2]) + 2
    ],
    ids=lambda case: case["name"],
)
def test_shape_function_raises_the_error_of_its_convolution(case):
    shape_function = getattr(convlib, case["call"][:-2] + "_out_shape")
    with expect_error(case):
        shape_function(case["input"], case["weight"], **case["args"])


def test_error_types_subclass_those_of_numpy_and_pytorch():
    assert {ValueError, RuntimeError} <= set(ShapeError.__mro__)
    assert {TypeError, RuntimeError} <= set(DTypeError.__mro__)


class OnDisk:
    chunks = (1, 1, 1, 1)


ERROR_CASES = [
    (lambda: convlib.conv2d(np.ones((8, 8, 3)), np.ones((2, 3, 3, 3))), ShapeError, "moveaxis"),
    (lambda: convlib.conv2d(np.ones((3, 8, 8)), np.ones((3, 1, 3, 3))), ShapeError, "groups=3"),
    (lambda: convlib.conv2d(X, np.ones((3, 3))), ShapeError, "weight[None, None]"),
    (lambda: convlib.conv2d(X, W.astype("float64")), DTypeError, "weight.astype('float32')"),
    (lambda: convlib.conv2d(X, W.astype("complex128")), DTypeError, "astype('complex64')"),
    (lambda: convlib.conv2d(X, W.astype("m8[s]")), DTypeError, "weight has dtype"),
    (lambda: convlib.conv2d(X.astype(str), W), DTypeError, "input has dtype"),
    (
        lambda: convlib.conv1d(np.ones((1, 3), "float16"), [[[1j]]]),
        DTypeError,
        "no complex counterpart",
    ),
    (lambda: convlib.conv1d([[1, 2], [3]], [[[1]]]), ShapeError, "not a rectangular array"),
    (lambda: convlib.conv2d(np.ma.array(X), W), TypeError, "input.filled(0)"),
    (lambda: convlib.conv2d(OnDisk(), W), TypeError, "on-disk"),
    (lambda: convlib.conv2d(X, None), TypeError, "'weight' must be an array"),
    (lambda: convlib.conv2d(X, W, stride=True), TypeError, "'stride' takes integers"),
    (lambda: convlib.conv2d(X, W, stride=2**31), ShapeError, "above 2**31 - 1"),
    (lambda: convlib.conv2d(X, W, padding=[(0, 2**64)]), ShapeError, "above 2**31 - 1"),
    (lambda: convlib.conv2d(X, W, padding=[1, 2, 3, 4]), ShapeError, "(before, after)"),
    (lambda: convlib.conv2d(X, W, padding=[(1, 2, 3)]), ShapeError, "(before, after)"),
    (lambda: convlib.conv2d(X, W, padding_mode="mirror"), ShapeError, "'mirror' is 'reflect'"),
    (lambda: convlib.conv2d(X, W, activation="mish"), ShapeError, "activation must be one of"),
    (lambda: convlib.conv2d(X, W, activation="leaky_relu"), ShapeError, "'leaky_relu', slope"),
    (lambda: convlib.conv2d(X, W, activation=("clip", 0)), ShapeError, "'clip', low, high"),
    (lambda: convlib.conv2d(X, W, activation=("clip", 0, "1")), TypeError, "real number"),
    (lambda: convlib.conv2d(X, W, activation=("clip", 0, np.nan)), ShapeError, "NaN"),
    (lambda: convlib.conv2d(X, W, precision="fast"), ShapeError, "precision must be one of"),
    (lambda: convlib.conv2d(X * 1j, W, activation="relu"), DTypeError, "complex"),
    (lambda: convlib.conv2d(X, W, residual=Y[0]), ShapeError, "residual of size [6, 3, 3]"),
    (lambda: convlib.conv2d(X, W, residual=Y, alpha="1"), TypeError, "'alpha'"),
    (lambda: convlib.conv2d(X, W, out=Y[0]), ShapeError, "out of size [6, 3, 3]"),
    (lambda: convlib.conv2d(X, W, out=Y.astype("float64")), DTypeError, "out type (float64)"),
    (lambda: convlib.conv2d(X, W, out=Y.tolist()), TypeError, "out must be a numpy array"),
    (lambda: convlib.conv2d(X, W, out=np.broadcast_to(Y, Y.shape)), ShapeError, "read-only"),
    (lambda: convlib.conv_transpose2d(Y, W, padding="full"), ShapeError, "Invalid padding string"),
    (
        lambda: convlib.conv_transpose2d(Y, W, stride=2, padding="same", output_padding=1),
        ShapeError,
        "takes no output_padding",
    ),
    (
        lambda: convlib.conv_transpose2d(Y, W, stride=2, output_size=(9, 8)),
        ShapeError,
        "valid sizes range from [7, 7] to [8, 8]",
    ),
    (lambda: convlib.conv_transpose2d(Y, W, output_size=[5]), ShapeError, "2 or 4 elements"),
    (lambda: convlib.conv_tbc(X[0], W[0]), ShapeError, "(time, batch, in_channels)"),
    (lambda: grad.conv2d_input(X.shape, W, X), ShapeError, "grad_output of size [2, 6, 3, 3]"),
    (lambda: grad.conv2d_input(X, W, Y), TypeError, "'input_size' must be a shape"),
    (lambda: grad.conv2d_weight(X, (6, 4, -3, 3), Y), ShapeError, "negative dimension"),
    (lambda: grad.conv2d_weight(X, W.shape, Y, accumulate=True), ShapeError, "no out was given"),
    (lambda: grad.conv2d_bias(np.ones(3)), ShapeError, "grad_output to conv2d_bias"),
    (lambda: grad.conv2d_bias(Y, out=np.ones(5, "float32")), ShapeError, "result's size [6]"),
    (lambda: convlib.pad(X, 2), ShapeError, "(2, 2) the last two"),
    (lambda: convlib.pad(X, [-1]), ShapeError, "negative padding"),
    (lambda: convlib.pad(X, [1] * 5), ShapeError, "has 4 axes"),
    (lambda: convlib.pad(np.ones(0), [1], "reflect"), ShapeError, "cannot pad axis 0"),
    (lambda: convlib.pad(X, [1], value=2), ShapeError, "needs mode='constant'"),
    (lambda: convlib.pad(np.ones(2, "uint8"), [1], "constant", value=-1), DTypeError, "uint8"),
    (lambda: convlib.pad(np.ones(2, "int32"), [1], "constant", value=0.5), DTypeError, "int32"),
    (lambda: convlib.pad(X, [1], "constant", value=1e300), DTypeError, "cannot be represented"),
    (lambda: convlib.pad(X, [1], "constant", value=1j), DTypeError, "cannot be represented"),
    (lambda: convlib.pad(X.astype(object), [1]), DTypeError, "numbers or booleans"),
    (lambda: convlib.unpad(X, [3]), ShapeError, "wider than the padded array"),
    (lambda: convlib.im2col(np.ones((4, 4)), 2), ShapeError, "Expected batched input"),
    (lambda: convlib.im2col(X, 2**63 - 2), ShapeError, "kernel_size above"),
    (lambda: convlib.col2im(np.ones((1, 5, 4)), (3, 3), 2), ShapeError, "divisible"),
    (lambda: convlib.col2im(np.ones((1, 4, 5)), (3, 3), 2), ShapeError, "[2, 2] = 4, but got 5"),
    (lambda: convlib.explain(print), TypeError, "explain takes a convlib function"),
    (lambda: convlib.set_num_threads(0), ValueError, "from 1 to"),
]


@pytest.mark.parametrize(
    ("call", "error", "message"), ERROR_CASES, ids=[row[2] for row in ERROR_CASES]
)
def test_error_message_names_the_cause(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


def test_cached_plan_does_not_accept_an_equal_argument_of_another_type():
    convlib.conv2d(X, W, stride=(1, 1))
    for stride in [(1.0, 1), (True, 1)]:
        with pytest.raises(TypeError):
            convlib.conv2d(X, W, stride=stride)


def test_rejected_call_does_not_write_out():
    out = np.full_like(Y, 7)
    with pytest.raises(ShapeError):
        convlib.conv2d(X, W, np.ones(5, "float32"), out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("stride", [2**31 - 1, (2**31 - 1, 2**20)])
def test_unaddressable_result_raises_memory_error(stride):
    with pytest.raises(MemoryError):
        convlib.conv_transpose2d(Y, W, stride=stride)


def test_long_double_is_rejected_unless_it_is_a_double():
    x = np.full((1, 1, 3), 0.1, np.longdouble)
    if x.itemsize == 8:
        np.testing.assert_allclose(convlib.conv1d(x, x), [[[0.03]]], rtol=1e-14)
    else:
        with pytest.raises(DTypeError, match="input has dtype"):
            convlib.conv1d(x, x)

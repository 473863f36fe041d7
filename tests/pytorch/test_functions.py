"""The adapter's functions: values, errors, memory formats and dtypes."""

import doctest
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convlib

from .. import strategies
from ..call.test_errors import CASES, FUNCTION_CASES, expect_error, make_operand
from ..checker import assert_accurate, draw_array
from ..test_nn import LAYER_CASES, check_layer_error
from .common import F, assert_close, pytestmark, randn, torch  # noqa: F401

adapter = convlib.torch


def as_tensor(array, grad=False):
    return None if array is None else torch.from_numpy(array).requires_grad_(grad)


@pytest.mark.parametrize(("name", "count"), [("functional", 7), ("layers", 8), ("_enable", 2)])
def test_docstring_examples(name, count):
    results = doctest.testmod(
        getattr(adapter, name), extraglobs={"convlib": convlib, "torch": torch}
    )
    assert (results.failed, results.attempted) == (0, count)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "layer_config",
    [layer_config for layer_config in FUNCTION_CASES if layer_config["call"].startswith("conv")],
    ids=lambda layer_config: layer_config["name"],
)
def test_functions_raise_documented_errors(layer_config, grad):
    operands = {
        name: as_tensor(make_operand(layer_config, name)) for name in ("input", "weight", "bias")
    }
    operands["weight"].requires_grad_(grad)
    with expect_error(layer_config):
        getattr(adapter, layer_config["call"])(**operands | layer_config["args"])


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("layer_config", LAYER_CASES, ids=lambda layer_config: layer_config["name"])
@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
def test_layers_raise_documented_errors(layer_config, grad):
    with torch.set_grad_enabled(grad):
        check_layer_error(layer_config, adapter, as_tensor)


def test_second_backward_raises():
    (layer_config,) = [
        layer_config for layer_config in CASES if layer_config["call"] == "backward_twice"
    ]
    loss = adapter.Conv2d(**layer_config["init"])(torch.ones(layer_config["input"])).sum()
    loss.backward()
    with expect_error(layer_config):
        loss.backward()


X, W = torch.ones(2, 4, 5, 5), torch.ones(6, 4, 3, 3)
INVALID_CALLS = [
    (lambda w: adapter.conv2d(X.numpy(), w), TypeError, "'input' must be a Tensor, not ndarray"),
    (lambda w: adapter.conv2d(X, w, [0] * 6), TypeError, "'bias' must be a Tensor"),
    (
        lambda w: adapter.conv2d(X.to("meta"), w),
        RuntimeError,
        "input is on meta and weight is on cpu",
    ),
    (lambda w: adapter.conv2d(X.to(torch.float8_e5m2), w), TypeError, "float8_e5m2"),
    (lambda w: adapter.conv2d(X.to_sparse(), w), NotImplementedError, "Sparse"),
    (lambda w: adapter.conv2d(X, w, stride=(1.0, 1)), TypeError, "'stride' takes integers"),
    (lambda w: adapter.conv2d(X, w, activation="mish"), ValueError, "activation must be one of"),
    (lambda w: adapter.conv2d(X, w, activation=("clip", 0, w)), TypeError, "must be a real number"),
    (
        lambda w: adapter.conv2d(X + 0j, w, activation="silu"),
        TypeError,
        "not supported for complex",
    ),
    (lambda w: adapter.conv2d(X, w, precision="fast"), ValueError, "precision must be one of"),
    (lambda w: adapter.conv2d(X, w, residual=X), ValueError, "residual of size [2, 4, 5, 5]"),
    (lambda w: adapter.conv2d(X, w, alpha=w.sum()), TypeError, "'alpha' must be a real number"),
    (lambda w: adapter.conv_tbc(X, w), ValueError, "[2, 4, 5, 5] and [6, 4, 3, 3]"),
    (lambda w: adapter.conv_tbc(X[0], w[0]), ValueError, "[4, 5, 5] and [4, 3, 3]"),
]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("call", "error", "message"), INVALID_CALLS, ids=[row[2] for row in INVALID_CALLS]
)
def test_error_message_names_the_cause(call, error, message, grad):
    with pytest.raises(error, match=re.escape(message)):
        call(W.clone().requires_grad_(grad))


@given(strategies.layers(), st.sampled_from(["float32", "float64", "complex64"]), st.booleans())
def test_passes_match_the_reference(layer_config, dtype, channels_last):
    rng = np.random.default_rng(0)
    x, w, y = (draw_array(rng, shape, dtype) for shape in layer_config.get_shapes("forward"))
    pass_kind, adjoint = ("input", "forward") if layer_config.transposed else ("forward", "input")
    input, grad_output = (y, x) if layer_config.transposed else (x, y)
    function, _, options = layer_config.make_call(pass_kind, input, w)
    function = getattr(adapter, function.__name__)
    tensor = as_tensor(input)
    if channels_last:
        tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    leaves = tensor.requires_grad_(), as_tensor(w, grad=True)
    result = function(*leaves, **options)
    grad_input, grad_weight = torch.autograd.grad(result, leaves, as_tensor(grad_output))
    assert_accurate(result.numpy(force=True), layer_config.compute_expected(pass_kind, input, w))
    assert_accurate(grad_input.numpy(), layer_config.compute_expected(adjoint, grad_output, w))
    assert_accurate(grad_weight.numpy(), layer_config.compute_expected("weight", x, y))
    with torch.no_grad():
        assert torch.equal(function(*leaves, **options), result)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize("channels_last_operand", ["input", "weight", "neither"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_layout_and_dtype_follow_pytorch(name, channels_last_operand, dtype):
    shapes = {"input": (2, 4, 6, 5), "weight": (4, 4, 3, 3), "bias": (4,)}
    operands = {key: torch.randint(-2, 3, shape).float() for key, shape in shapes.items()}
    if channels_last_operand in operands:
        operands[channels_last_operand] = operands[channels_last_operand].contiguous(
            memory_format=torch.channels_last
        )
    expected = getattr(F, name)(**operands).to(dtype)
    cast_operands = {key: tensor.to(dtype) for key, tensor in operands.items()}
    result = getattr(adapter, name)(**cast_operands, precision="strict")
    torch.testing.assert_close(result, expected, rtol=0, atol=0, check_stride=True)


def test_conv1d_of_a_transposed_sequence_is_contiguous_as_in_pytorch():
    x, w = randn(2, 9, 4).transpose(1, 2), randn(3, 4, 2)
    torch.testing.assert_close(adapter.conv1d(x, w), F.conv1d(x, w), check_stride=True)


def test_conv_tbc_matches_reference():
    operands = randn(9, 3, 4), randn(3, 4, 5), randn(5)
    torch.testing.assert_close(
        adapter.conv_tbc(*operands, 2), torch.conv_tbc(*operands, 2), check_stride=True
    )


class FusedConv(torch.nn.Module):
    def forward(self, x, w):
        return adapter.conv1d(x, w, padding="causal", activation=("leaky_relu", 0.5))


@pytest.mark.parametrize("tool", ["export", "fx", "jit"])
def test_captured_functions_run_on_convlib_and_follow_autocast(tool):
    if tool == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("torch.jit.trace is not available")
    tensors = [randn(*shape, dtype=torch.float32) for shape in [(2, 2, 5), (3, 2, 2)]]
    zeros = tuple(map(torch.zeros_like, tensors))
    captured = {
        "export": lambda: torch.export.export(FusedConv(), zeros).module(),
        "fx": lambda: torch.fx.symbolic_trace(FusedConv()),
        "jit": lambda: torch.jit.trace(FusedConv(), zeros),
    }[tool]()
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            assert_close(captured(*tensors), FusedConv()(*tensors))


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_flop_count_matches_pytorch(name):
    def count_flops(function):
        x, w = randn(2, 4, 6, 5, grad=True), randn(4, 4, 3, 2, grad=True)
        with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
            function(x, w, stride=2).sum().backward()
        return counter.get_total_flops()

    assert count_flops(getattr(adapter, name)) == count_flops(getattr(F, name)) > 0


def test_functions_support_conjugate_negative_and_broadcast_views():
    z, w = randn(1, 2, 7, dtype=torch.complex128), randn(3, 2, 2, dtype=torch.complex128)
    for x, weight in [(z.conj(), w), (z.conj().imag, w.real), (z[:, :1].expand(4, 2, 7), w.conj())]:
        assert_close(adapter.conv1d(x, weight), F.conv1d(x.clone(), weight.clone()))


def test_derivatives_and_vmap_accept_zero_channels_and_samples():
    x, w, b = randn(2, 0, 5), randn(3, 0, 2), randn(3, grad=True)
    assert_close(*[torch.autograd.grad(f(x, w, b).sum(), b) for f in (adapter.conv1d, F.conv1d)])
    assert torch.func.jvp(lambda b: adapter.conv1d(x, w, b), (b,), (b,))[1].shape == (2, 0, 4)
    assert torch.vmap(adapter.conv1d)(randn(0, 2, 5), randn(0, 3, 2, 2)).shape == (0, 3, 4)


def test_functions_accept_empty_batches_and_meta_tensors():
    x, w = randn(0, 2, 5, grad=True), randn(3, 2, 2, grad=True)
    adapter.conv1d(x, w).sum().backward()
    assert x.grad.shape == x.shape
    assert torch.equal(w.grad, torch.zeros_like(w))
    assert adapter.conv2d(X.to("meta"), W.to("meta")).shape == (2, 6, 3, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_operands_are_passed_without_copies(monkeypatch, dtype):
    x, w = X.to(dtype).clone()[:, :, 1:], W.to(dtype).clone()
    addresses = []
    plan_convolution = adapter._passes.plan_convolution

    def record_addresses(operation, convolution, operands, *arguments):
        addresses.extend(array.ctypes.data for array in operands if array is not None)
        return plan_convolution(operation, convolution, operands, *arguments)

    monkeypatch.setattr(adapter._passes, "plan_convolution", record_addresses)
    result = adapter.conv2d(x, w)
    assert addresses == [x.data_ptr(), w.data_ptr(), result.data_ptr()]
    assert x.untyped_storage().resizable()

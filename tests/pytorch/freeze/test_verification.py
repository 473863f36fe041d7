"""The comparison with the eager model rejects incorrect programs, and accepts rounding errors."""

import random

import numpy as np
import pytest

from ..common import F, torch
from .common import FunctionModel, assert_near, compute_reference, nn

# isort: split
from convlib.torch import freeze
from convlib.torch._freeze import dispatcher
from convlib.torch._freeze.graph import aten, iterate_calls


def make_model(function, **attributes):
    return FunctionModel(function, conv=nn.Conv2d(3, 8, 3), **attributes)


def make_image():
    return torch.rand(1, 3, 8, 8)


def check_unless_compiling(condition):
    return not torch.compiler.is_compiling() and bool(condition)


def check_in_try_block(condition):
    try:
        return bool(condition)
    except Exception:
        return False


@pytest.mark.parametrize("check", [check_unless_compiling, check_in_try_block])
@pytest.mark.parametrize(
    ("condition", "example_scale"),
    [
        (lambda x: x.max() > 1, 255),
        (lambda x: x.max() > 1, 1),
        (lambda x: x.max() <= 1, 255),
        (lambda x: x.min() < 0, 1),
        (lambda x: (x == 0).all(), 0),
    ],
    ids=["example", "larger", "smaller", "negative", "example only"],
)
def test_verifier_rejects_dropped_branch(check, condition, example_scale):
    model = make_model(lambda m, x: m.conv(x) * (1.01 if check(condition(x)) else 1))
    with pytest.raises(RuntimeError, match="graph and the eager model give different results"):
        freeze(model, make_image() * example_scale)


@pytest.mark.parametrize(
    ("eager_only", "dtype"),
    [
        (lambda x, y: y / 2, torch.bfloat16),
        (lambda x, y: y * (1 + 1e-7), torch.float64),
        (lambda x, y: y.double(), torch.float32),
        (lambda x, y: y[..., 1:], torch.float32),
        (lambda x, y: y.masked_fill(y < 0, -torch.inf), torch.float32),
        (lambda x, y: (x.zero_(), y)[1], torch.float32),
    ],
    ids=["half", "double", "dtype", "shape", "infinity", "argument"],
)
def test_verifier_rejects_every_kind_of_difference(eager_only, dtype):
    def function(m, x):
        return m.conv(x) if torch.compiler.is_compiling() else eager_only(x, m.conv(x))

    with pytest.raises(RuntimeError, match="cannot freeze"):
        freeze(make_model(function).to(dtype), make_image().to(dtype))


def test_verifier_rejects_branch_on_integer_mask():
    def function(m, x, mask):
        return m.conv(x * mask if check_unless_compiling(~mask.all()) else x)

    with pytest.raises(RuntimeError, match="on values other than the example"):
        freeze(make_model(function), make_image(), torch.ones(8, 8, dtype=torch.long))


def test_verifier_rejects_incorrect_rewrite(monkeypatch):
    def replace_sine(graph):
        (node,) = iterate_calls(graph, aten.sin.default)
        node.target = aten.tanh.default

    monkeypatch.setattr(dispatcher, "PASSES", (replace_sine, *dispatcher.PASSES))
    with pytest.raises(RuntimeError, match="different results"):
        freeze(make_model(lambda m, x: m.conv(x).sin()), make_image())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "draw",
    [lambda m: random.random(), lambda m: np.random.rand(), lambda m: m.generator.random()],
    ids=["python", "numpy", "attribute"],
)
def test_verifier_rejects_branch_on_random_number(draw, seed):
    random.seed(seed)
    np.random.seed(seed)
    model = make_model(lambda m, x: m.conv(x.flip(-1) if draw(m) < 0.2 else x))
    model.generator = np.random.default_rng(seed)
    with pytest.raises(RuntimeError, match="different results"):
        freeze(model, make_image())


def require_probabilities(m, x):
    if check_unless_compiling(x.min() < 0):
        raise ValueError("x must not be negative")
    return m.conv(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.conv(x) * ((m.training and random.random() < 0.5) or random.random() < 2),
        require_probabilities,
        lambda m, x: m.conv(x.log()).exp(),
        lambda m, x: m.conv(x).masked_fill(x[:, :1, :6, :6] < 0.5, -torch.inf),
    ],
    ids=["unused random number", "invalid values", "nan", "infinity"],
)
def test_verifier_accepts_correct_models_with_restricted_inputs(function):
    model, x = make_model(function), make_image() + 0.1
    torch.testing.assert_close(freeze(model, x)(x), model(x))


def test_rounding_that_the_model_amplifies_is_accepted():
    def cancel(m, x):
        return m.conv(x) / 3 - m.conv(x / 3) + m.conv.bias[:, None, None] * (2 / 3)

    x = make_image()
    assert freeze(make_model(cancel), x)(x).abs().max() < 1e-6
    model = make_model(lambda m, x: (m.conv(x) * 1e4).sin())
    assert_near(freeze(model, x)(x), compute_reference(model, x), 1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ties_that_rounding_breaks_are_accepted(dtype):
    def select(m, x):
        y = m.wide(m.conv(x).tanh())
        return y.flatten(1).topk(5), y.argmax(1), y[y > 0.1]

    model = FunctionModel(select, conv=nn.Conv2d(3, 64, 1), wide=nn.Conv2d(64, 64, 3)).to(dtype)
    x = torch.randn(1, 3, 40, 40).to(dtype)
    actual = freeze(model, torch.zeros_like(x))(x)[0].values
    assert_near(actual, compute_reference(model, x)[0].values, 100 * torch.finfo(dtype).eps)


def test_verifier_accepts_pytorch_random_numbers_but_not_large_differences():
    def sample(m, x):
        return F.dropout(m.conv(x), 0.1) + torch.randn(())

    frozen = freeze(make_model(sample), x := make_image())
    assert not torch.equal(frozen(x), frozen(x))
    with pytest.raises(RuntimeError, match="different results"):
        freeze(make_model(lambda m, x: sample(m, x) + 100 * torch.compiler.is_compiling()), x)


def test_verifier_accepts_transformer_with_fast_path():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, is_padding = nn.TransformerEncoder(layer, 1), torch.arange(5) > torch.tensor([[2], [4]])
    inputs = torch.randn(2, 5, 16), None, is_padding
    assert_near(freeze(model, *inputs)(*inputs), model.eval()(*inputs))

"""The layers of `convlib.nn`. `tests/pytorch` compares them with those of `torch.nn`."""

import copy
import pickle
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import convlib
from convlib import DTypeError, ShapeError, nn

from . import strategies
from .call.test_errors import CASES, expect_error, make_operand
from .checker import assert_accurate, draw_array, make_layer, widen

DATA = Path(__file__).parent / "data"
LAYER_CASES = [case for case in CASES if case["call"].startswith("nn.")]


def check_layer_error(case, namespace, convert=lambda array: array):
    """Check that `case` raises where PyTorch's layer does: in the constructor, or in the call."""
    layer_type = getattr(namespace, case["call"].removeprefix("nn."))
    if case["input"] is None and not case["args"]:
        with expect_error(case):
            layer_type(**case["init"])
        return
    module = layer_type(**case["init"])
    with expect_error(case):
        module(**{"input": convert(make_operand(case, "input"))} | case["args"])


@pytest.mark.parametrize("case", LAYER_CASES, ids=lambda case: case["name"])
def test_layer_raises_the_recorded_pytorch_error(case):
    check_layer_error(case, nn)


def check_passes(module, layer_config, **options):
    """Compare a layer's result and gradients with the reference for `layer_config`."""
    rng = np.random.default_rng(0)
    x, y = (
        draw_array(rng, shape, module.dtype)
        for shape in (layer_config.x_shape, layer_config.y_shape)
    )
    passes = [
        layer_config.compute_expected("forward", x, module.weight),
        layer_config.compute_expected("input", y, module.weight),
    ]
    (output, grad_input), (input, grad_output) = (
        (passes[::-1], (y, x)) if layer_config.transposed else (passes, (x, y))
    )
    spatial = tuple(range(2, x.ndim))
    bias = np.expand_dims(widen(module.bias), (0, *spatial))
    assert_accurate(module(input, **options), output + bias)
    gradients = module.backward(input, grad_output)
    assert_accurate(gradients.input, grad_input)
    assert_accurate(gradients.weight, layer_config.compute_expected("weight", x, y))
    assert_accurate(gradients.bias, widen(grad_output).sum((0, *spatial)))


@given(strategies.layers())
def test_passes_match_the_reference(layer_config):
    window = layer_config.window
    channels = (layer_config.x_shape[1], layer_config.y_shape[1])[
        :: -1 if layer_config.transposed else 1
    ]
    layer_type = getattr(nn, f"Conv{'Transpose' * layer_config.transposed}{len(window.sizes)}d")
    module = layer_type(
        *channels, window.taps, window.stride, window.padding, dilation=window.dilation,
        groups=layer_config.groups, padding_mode=window.modes, rng=0,
    )  # fmt: skip
    check_passes(
        module, layer_config, **({"output_size": window.sizes} if layer_config.transposed else {})
    )


@pytest.mark.parametrize("size", [12, 13, 14, 15])
def test_backward_is_correct_for_same_padding_with_an_output_size(rng, size):
    module = nn.ConvTranspose1d(1, 1, 2, stride=4, padding="same", dtype="float64", rng=0)
    x, grad_output = rng.standard_normal((1, 3)), rng.standard_normal((1, size))
    assert module(x, output_size=size).shape == grad_output.shape
    used_grad_output = grad_output[0, :12].reshape(3, 4)[:, :2]
    gradients = module.backward(x, grad_output)
    np.testing.assert_allclose(gradients.input[0], used_grad_output @ module.weight[0, 0])
    np.testing.assert_allclose(gradients.weight[0], x @ used_grad_output)
    np.testing.assert_allclose(gradients.bias, grad_output.sum())


def test_backward_gives_lists_and_integers_the_layers_dtype():
    gradients = nn.Conv1d(1, 1, 2).backward(np.array([[1, 2, 3]], "uint8"), [[1, 1]])
    assert [gradient.dtype for gradient in gradients] == ["float32"] * 3
    assert gradients.weight.tolist() == [[[3, 5]]]
    assert nn.Conv1d(1, 1, 2, bias=False).backward([[1, 2]], [[1]]).bias is None


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(
    ("layer_type", "fan_in"), [(nn.Conv2d, 100 * 9), (nn.ConvTranspose2d, 400 * 9)]
)
def test_initial_values_are_uniform_within_the_fan_in_bound(layer_type, fan_in, dtype):
    for array in layer_type(200, 800, 3, groups=2, dtype=dtype, rng=0).state_dict().values():
        values = array.view("float32") * fan_in**0.5
        assert np.abs(values).max() <= 1 + 1e-6
        np.testing.assert_allclose(np.quantile(values, [0, 0.25, 1]), [-1, -0.5, 1], atol=0.1)


def test_backward_does_not_round_integers_to_a_half_type():
    module = nn.Conv1d(1, 1, 1, dtype="float16")
    gradients = module.backward(np.array([[100_001, 100_000]]), np.array([[1, -1]], "float16"))
    np.testing.assert_array_equal(gradients.weight, np.ones((1, 1, 1), "float16"), strict=True)


def test_a_layer_without_input_channels_has_zero_gradients():
    module, x = nn.Conv1d(0, 3, 2), np.ones((2, 0, 5), "float32")
    assert module.backward(x, module(x)).bias.tolist() == [0, 0, 0]


def test_rng_is_a_seed_or_a_generator():
    generator = np.random.default_rng(7)
    seeded, first, second = (nn.Conv1d(2, 2, 3, rng=rng) for rng in (7, generator, generator))
    assert (seeded.weight == first.weight).all()
    assert (first.weight != second.weight).all()


def test_load_state_dict_casts_into_the_existing_arrays():
    module, source = nn.Conv2d(2, 3, 2, dtype=ml_dtypes.bfloat16), nn.Conv2d(2, 3, 2, rng=1)
    weight = module.weight
    module.load_state_dict(source.state_dict())
    assert module.weight is weight
    assert (weight == source.weight.astype(ml_dtypes.bfloat16)).all()


WEIGHT, BIAS = np.ones((3, 2, 2)), np.ones(3)


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        ({"weight": WEIGHT}, ShapeError, "missing keys ['bias']"),
        ({"weight": WEIGHT, "bias": BIAS, "g": BIAS}, ShapeError, "unexpected keys ['g']"),
        ({"weight": WEIGHT, "bias": BIAS[:1]}, ShapeError, "size mismatch for bias"),
        ({"weight": WEIGHT, "bias": BIAS * 1j}, DTypeError, "bias is complex128"),
        ({"weight": WEIGHT, "bias": BIAS * 1e300}, DTypeError, "bias holds values too large"),
        ({"weight": WEIGHT, "bias": BIAS.astype(str)}, DTypeError, "bias has dtype"),
        ({"weight": WEIGHT, "bias": None}, TypeError, "'bias' must be an array"),
        ([WEIGHT, BIAS], TypeError, "must be a mapping"),
    ],
)
def test_invalid_state_dict_leaves_the_layer_unchanged(state, error, message):
    module = nn.Conv1d(2, 3, 2, rng=0)
    with pytest.raises(error, match=re.escape(message)):
        module.load_state_dict(state)
    np.testing.assert_equal(module.state_dict(), nn.Conv1d(2, 3, 2, rng=0).state_dict())


def test_to_casts_and_returns_the_layer():
    module = nn.Conv1d(2, 3, 2)
    weight = module.weight
    assert module.to("cpu").weight is weight
    assert module.to(dtype="complex128") is module
    assert (module.weight == weight).all()
    for options, message in [
        ({"dtype": "float64"}, "imaginary"),
        ({"dtype": "int8"}, "floating"),
        ({"device": "tpu"}, "device must be one of"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            module.to(**options)
    assert (module.weight.dtype, module.bias.dtype) == ("complex128", "complex128")


def test_repr_is_the_constructor_call():
    text = (
        "Conv2d(4, 6, kernel_size=(3, 1), stride=(1, 1), padding='causal', dilation=(2, 2), "
        "groups=2, bias=False, padding_mode='wrap', dtype='float64')"
    )
    assert repr(eval(text, vars(nn))) == text


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_copies_are_equal_and_separate(clone):
    module = nn.ConvTranspose1d(4, 2, 3, 2, 1, 1, groups=2, bias=False, dtype="float16")
    duplicate = clone(module)
    assert repr(duplicate) == repr(module)
    np.testing.assert_equal(duplicate.state_dict(), module.state_dict())
    assert not np.shares_memory(duplicate.weight, module.weight)


def test_precision_applies_to_every_pass_and_is_pickled(rng):
    x = rng.standard_normal((2, 32, 24, 24), "float32")
    module = pickle.loads(pickle.dumps(nn.Conv2d(32, 32, 3, rng=0, precision="strict")))
    assert "precision='strict'" in repr(module)
    y, w, options = module(x), module.weight, {"precision": "strict"}
    np.testing.assert_array_equal(y, convlib.conv2d(x, w, module.bias, **options))
    assert (y != convlib.conv2d(x, w, module.bias)).any()
    input, weight, _ = module.backward(x, y)
    np.testing.assert_array_equal(input, convlib.grad.conv2d_input(x.shape, w, y, **options))
    np.testing.assert_array_equal(weight, convlib.grad.conv2d_weight(x, w.shape, y, **options))
    with pytest.raises(convlib.ShapeError, match="precision"):
        nn.ConvTranspose1d(1, 1, 1, precision="fast")


def test_pickled_layer_of_format_2_loads():
    module = pickle.loads((DATA / "layer_format_2.pickle").read_bytes())
    assert module.precision == "strict"
    check_passes(module, make_layer((2, 2, 10), (3, 2, 3), padding=1))


def test_pickled_layers_and_state_dict_of_format_1_load():
    """These files were written by version 0.1.0. Never regenerate them."""
    conv, transposed = pickle.loads((DATA / "layers.pickle").read_bytes())
    layer_config = make_layer((2, 4, 9, 8), (6, 2, 3, 2), (2, 1), (1, 2), (1, 2), 2, "reflect")
    assert conv.precision == transposed.precision == "auto"
    check_passes(conv, layer_config)
    check_passes(transposed, make_layer((2, 2, 10), (3, 2, 3), 2, 1, transposed=True))
    loaded = nn.Conv2d(4, 6, (3, 2), groups=2)
    with np.load(DATA / "state_dict.npz") as state:
        loaded.load_state_dict(state)
    np.testing.assert_equal(loaded.state_dict(), conv.state_dict())
    np.testing.assert_array_equal(conv.weight.ravel(), np.arange(72) / 64 - 0.5)

"""The bf16x2 dot-product kernels. Narrower instruction sets emulate them on any processor."""

import ml_dtypes
import numpy as np
import pytest

import convlib
from tests.backends import CPU_BACKENDS, CpuBackend
from tests.checker import PASSES, assert_accurate, draw_array, make_layer
from tests.views import VIEWS

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
BACKEND_NAMES = [backend.name.removesuffix("bf16") + "bf16" for backend in CPU_BACKENDS]
if CPU_BACKENDS[-1].name == "avx512":
    BACKEND_NAMES.pop()
LAYERS = {
    "wide": make_layer((2, 36, 9, 21), (70, 36, 3, 3), padding=1),
    "narrow": make_layer((4, 12, 7, 40), (8, 6, 3, 2), padding=2, dilation=2, groups=2),
    "pointwise": make_layer((2, 300, 5, 7), (44, 300, 1, 1)),
    "strided pointwise": make_layer((2, 20, 9, 37), (30, 20, 1, 1), stride=2),
    "reflect padding": make_layer((2, 4, 50), (20, 4, 5), stride=3, padding=4, mode="reflect"),
    "transposed": make_layer(
        (2, 18, 4, 6, 7), (6, 18, 2, 3, 3), stride=2, padding=1, transposed=True
    ),
    "mostly padding": make_layer((2, 128, 3, 3), (128, 128, 3, 3), padding=1),
}


@pytest.fixture(params=BACKEND_NAMES)
def bf16_backend(request):
    backend = CpuBackend(request.param)
    with backend.activate(), backend.force_algorithm("dense"):
        yield backend


def sample_operands(rng, layer_config, pass_kind, **options):
    return [
        draw_array(rng, shape, BFLOAT16, **options)
        for shape in layer_config.get_shapes(pass_kind)[:2]
    ]


def uses_bf16x2(layer_config, pass_kind, arrays, **options):
    function, arguments, options = layer_config.make_call(pass_kind, *arrays, **options)
    return "in pairs" in str(convlib.explain(function, *arguments, **options))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("view", VIEWS)
def test_bf16x2_matches_reference_in_any_layout(bf16_backend, rng, name, pass_kind, view):
    layer_config = LAYERS[name]
    arrays = [VIEWS[view](array) for array in sample_operands(rng, layer_config, pass_kind)]
    assert uses_bf16x2(layer_config, pass_kind, arrays)
    assert_accurate(
        layer_config.run(bf16_backend, pass_kind, *arrays),
        layer_config.compute_expected(pass_kind, *arrays),
    )


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("pass_kind", PASSES)
def test_bf16x2_is_exact_on_integers_and_infinities(bf16_backend, rng, name, pass_kind):
    layer_config = LAYERS[name]
    first, second = sample_operands(rng, layer_config, pass_kind, integers=True)
    # Zero padding times infinity is unspecified, so infinities go in the operand that is padded
    # or, for the input gradient, in `grad_output`.
    nonfinite_operand = second if pass_kind == "input" else first
    nonfinite_operand.flat[rng.integers(nonfinite_operand.size, size=3)] = np.inf
    with np.errstate(invalid="ignore"):
        expected = (
            layer_config.compute_expected(pass_kind, first, second).astype("f4").astype(BFLOAT16)
        )
    actual = layer_config.run(bf16_backend, pass_kind, first, second)
    np.testing.assert_array_equal(actual.astype("f4"), expected.astype("f4"))


@pytest.mark.parametrize("activation", [None, "relu", "tanh"])
@pytest.mark.parametrize("alpha", [0, 2])
@pytest.mark.parametrize("filters", [40, 41, 70])
def test_bf16x2_applies_epilogue_to_channels_last_result(
    bf16_backend, rng, filters, alpha, activation
):
    shapes = (2, 33, 12), (filters, 12, 1), (filters,), (2, 33, filters)
    x, w, bias, residual = [draw_array(rng, shape, BFLOAT16, integers=True) for shape in shapes]
    accumulators = x.astype(float) @ w[..., 0].astype(float).T + bias.astype(float)
    accumulators += alpha * residual.astype(float)
    expected = {
        None: accumulators,
        "relu": np.maximum(accumulators, 0),
        "tanh": np.tanh(accumulators),
    }[activation]
    options = {"residual": residual.swapaxes(1, 2), "alpha": alpha} if alpha else {}
    actual = convlib.conv1d(x.swapaxes(1, 2), w, bias, activation=activation, **options)
    assert_accurate(actual.swapaxes(1, 2), expected)


def test_strict_precision_keeps_subnormal_operands(bf16_backend):
    x, w = np.full((2, 4), 2.0**-130, BFLOAT16), np.full((16, 2, 1), 2.0**100, BFLOAT16)
    assert (convlib.conv1d(x, w, precision="strict") == 2.0**-29).all()


def test_bf16x2_is_not_used_for_odd_channels_or_integer_operands(bf16_backend, rng):
    odd, even = make_layer((2, 3, 30), (32, 3, 3)), make_layer((2, 4, 30), (32, 4, 3))
    assert not uses_bf16x2(odd, "forward", sample_operands(rng, odd, "forward"))
    x, w = sample_operands(rng, even, "forward")
    assert not uses_bf16x2(even, "forward", (x.astype("i2"), w))


def test_packed_weight_separates_bf16x2_and_float32_buffers(bf16_backend, rng):
    layer_config = LAYERS["wide"]
    x, w = sample_operands(rng, layer_config, "forward")
    packed, expected = convlib.pack(w), layer_config.compute_expected("forward", x, w)
    for precision in ("auto", "strict", "auto"):
        assert_accurate(
            layer_config.run(bf16_backend, "forward", x, packed, precision=precision), expected
        )

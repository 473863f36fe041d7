"""Activations, integer results and constant padding, in every algorithm."""

from math import erfc, sqrt

import numpy as np
import pytest

import convlib

from ..constant_padding import convolve_filled

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * np.vectorize(erfc)(-x / sqrt(2)) / 2,
    ("leaky_relu", 0.2): lambda x: np.where(x < 0, 0.2 * x, x),
    ("leaky_relu", -3): lambda x: np.where(x < 0, -3 * x, x),
    ("clip", -0.5, 2): lambda x: np.clip(x, -0.5, 2),
    ("clip", 1, -1): lambda x: np.clip(x, 1, -1),
}
INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i2", ">u4"]
# (algorithm, input, weight, groups)
LAYERS = [
    ("dense", (2, 5, 9, 11), (70, 5, 3, 3), 1),
    ("stencil", (2, 4, 9, 37), (4, 2, 3, 3), 2),
    ("channel_stencil", (2, 21, 9, 11), (21, 1, 3, 3), 21),
    ("winograd", (2, 16, 13, 11), (20, 16, 3, 3), 1),
    ("fft", (2, 2, 40, 45), (2, 1, 17, 19), 2),
]
each_algorithm = pytest.mark.parametrize("layer_spec", LAYERS, ids=lambda layer_spec: layer_spec[0])
each_layout = pytest.mark.parametrize(
    "is_channels_last", [False, True], ids=["first", "is_channels_last"]
)


def with_layout(array, is_channels_last):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if is_channels_last else array


def apply_epilogue(backend, values, **options):
    """Apply the epilogue to `values`, through a convolution with a single weight of one."""
    x, one = backend.put(values[None]), backend.put(np.ones((1, 1, 1), values.dtype))
    return backend.get(convlib.conv1d(x, one, precision="strict", **options))[0]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-6), ("f8", 1e-14)])
def test_activation_is_accurate_over_the_floating_range(backend, activation, dtype, tolerance):
    magnitudes = np.r_[
        np.linspace(0, 12, 1201), np.geomspace(1e-30, 1e37, 600), 88.7, 709.7, np.inf
    ]
    x = np.r_[magnitudes, -magnitudes, np.nan].astype(dtype)
    with np.errstate(all="ignore"):
        expected = ACTIVATIONS[activation](x.astype(float))
    actual = apply_epilogue(backend, x, activation=activation)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def test_tanh_has_a_small_relative_error_near_zero(backend):
    x = np.geomspace(1e-30, 1, 300, dtype="f4")
    np.testing.assert_allclose(apply_epilogue(backend, x, activation="tanh"), np.tanh(x), rtol=1e-6)


@each_algorithm
@each_layout
@pytest.mark.parametrize("activation", ["relu6", "silu"])
@pytest.mark.parametrize("order", [1, -1])
def test_activation_is_applied_once_after_bias_and_residual(
    cpu, rng, layer_spec, is_channels_last, activation, order
):
    algorithm, input, weight, groups = layer_spec
    x, w = (
        with_layout(rng.standard_normal(input, "f4"), is_channels_last),
        rng.standard_normal(weight, "f4"),
    )
    options = {"bias": rng.standard_normal(len(w), "f4"), "groups": groups, "alpha": 0.5}
    with cpu.force_algorithm(algorithm):
        residual = convlib.conv2d(x, w, groups=groups)
        outputs = convlib.conv2d(x, w, residual=residual, **options)
        out = np.empty_like(outputs)[::order, :, ::order]
        convlib.conv2d(x, w, residual=residual, activation=activation, out=out, **options)
    np.testing.assert_allclose(out, ACTIVATIONS[activation](outputs.astype(float)), 1e-5, 1e-5)


@pytest.mark.parametrize("integer_dtype", INTEGERS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("element_stride", [1, 3])
def test_an_integer_out_is_rounded_and_saturated(backend, integer_dtype, dtype, element_stride):
    boundaries = [2.0**power + offset for power in range(66) for offset in (-1.5, -1, -0.5, 0, 0.5)]
    x = np.r_[boundaries, np.negative(boundaries), 0.49999, 1e30, np.inf, -np.inf, np.nan].astype(
        dtype
    )
    limits = np.iinfo(integer_dtype)
    finite = np.nan_to_num(x, nan=0).tolist()
    expected = [min(max(round(value), limits.min), limits.max) for value in finite]
    out = backend.put(np.ones((1, element_stride * len(x)), integer_dtype))[:, ::element_stride]
    assert apply_epilogue(backend, x, out=out).tolist() == expected


@each_algorithm
@each_layout
def test_every_algorithm_writes_integers(cpu, rng, layer_spec, is_channels_last):
    algorithm, input, weight, groups = layer_spec
    x, w = (
        with_layout(rng.integers(0, 256, input, "u1"), is_channels_last),
        rng.standard_normal(weight, "f4") / 4,
    )
    with cpu.force_algorithm(algorithm):
        outputs = convlib.conv2d(x, w, groups=groups)
        out = convlib.conv2d(x, w, groups=groups, out=np.empty_like(outputs, "u1"))
    np.testing.assert_array_equal(out, np.clip(np.rint(outputs), 0, 255))


def test_an_integer_image_is_filtered_in_place(backend, rng):
    image = rng.integers(0, 256, (1, 20, 30), "u1")
    w, x = backend.put(np.full((1, 1, 1, 2), 0.5, "f4")), backend.put(image.copy())
    convlib.conv2d(x, w, padding="same", padding_mode="circular", out=x)
    np.testing.assert_array_equal(backend.get(x), np.rint(image / 2 + np.roll(image, -1, 2) / 2))


def test_a_transposed_call_writes_integers(backend):
    x, w = backend.put(np.full((1, 3), 1.3, "f4")), backend.put(np.ones((1, 1, 4), "f4"))
    out = convlib.conv_transpose1d(x, w, stride=2, out=backend.put(np.empty((1, 8), "i2")))
    assert backend.get(out).tolist() == [[1, 1, 3, 3, 3, 3, 1, 1]]


def test_gradients_and_complex_results_reject_an_integer_out():
    x, w, out = np.ones((1, 4)), np.ones((1, 1, 1)), np.zeros((1, 4), int)
    with pytest.raises(convlib.DTypeError, match="out type"):
        convlib.conv1d(x * 1j, w, out=out)
    with pytest.raises(convlib.DTypeError, match="out type"):
        convlib.grad.conv1d_input(x.shape, w, x, out=out)
    assert not out.any()


@each_algorithm
@each_layout
@pytest.mark.parametrize("dtype", ["u1", "f4", "c8"])
@pytest.mark.parametrize("fill", [-2.5, np.nan])
def test_constant_padding_matches_a_padded_copy(
    cpu, rng, layer_spec, is_channels_last, dtype, fill
):
    algorithm, input, weight, groups = layer_spec
    x = with_layout((rng.random(input) * 9).astype(dtype), is_channels_last)
    w = rng.standard_normal(weight, "f4")
    padded = np.pad(x.astype(np.result_type(x, "f8")), [(0, 0), (0, 0), (2, 2), (0, 0)], "wrap")
    padded = np.pad(padded, [(0, 0), (0, 0), (0, 0), (3, 1)], constant_values=fill)
    expected = convlib.conv2d(padded, w.astype(float), groups=groups, precision="strict")
    if dtype == "c8" and algorithm == "channel_stencil":
        algorithm = "stencil"
    with cpu.force_algorithm(algorithm):
        modes = ["circular", "zeros"]
        actual = convolve_filled(fill, x, w, padding=[2, (3, 1)], padding_mode=modes, groups=groups)
    np.testing.assert_allclose(actual.real, expected.real, atol=1e-3)
    np.testing.assert_allclose(actual.imag[~np.isnan(actual)], 0, atol=1e-3)

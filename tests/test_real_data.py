"""Common calls, with default settings, on which Winograd or the FFT needs its error check."""

from math import comb

import numpy as np
import pytest

import convlib

from .checker import make_layer
from .guarantees import assert_guarantees


def run_on_backend(backend, function, *operands, **options):
    return backend.get(function(*map(backend.put, operands), **options))


def draw_disk_mask(rng, size):
    rows, columns = np.indices((size, size))
    centres = rng.integers(0, size, (6, 2))
    disks = [np.hypot(rows - row, columns - column) < 14 for row, column in centres]
    return np.any(disks, 0).astype("float32")[None]


def compute_radii(taps):
    return np.hypot(*np.indices((taps, taps)) - taps // 2)[None, None]


def test_error_is_local_with_channels_of_different_scale(backend, rng):
    x = (rng.standard_normal((1, 16, 96, 96)) * 1e-3).astype("float32")
    x[:, 0], x[:, 1:, 30:61, 21:70] = 288, -9999
    w = rng.standard_normal((16, 16, 3, 3)) / 12
    w = (w * np.array([1 / 288] + [1e3] * 15)[:, None, None]).astype("float32")
    layer_config = make_layer(x.shape, w.shape)
    result, is_clear = layer_config.run(backend, "forward", x, w), np.ones((94, 94), bool)
    assert_guarantees(layer_config, "forward", x, w, result)
    is_clear[28:61, 19:70] = False
    assert (
        np.abs(result - layer_config.compute_expected("forward", x, w))[..., is_clear].max() < 1e-4
    )


def test_convolution_of_ones_is_exact(cpu):
    y = convlib.conv2d(np.ones((2, 64, 64, 64), "float32"), np.ones((64, 64, 3, 3), "float32"))
    assert (y == 576).all()


def test_uint8_input_with_quantised_weights_is_exact(cpu, rng):
    x = rng.integers(0, 256, (1, 64, 56, 56), "uint8")
    w = rng.integers(-128, 128, (64, 64, 3, 3)).astype("float32")
    expected = make_layer(x.shape, w.shape).compute_expected("forward", x, w)
    np.testing.assert_array_equal(convlib.conv2d(x, w), expected)


def test_binomial_blur_is_exact(cpu, rng):
    x, row = rng.integers(0, 256, (1, 3, 224, 224), "uint8"), [comb(6, k) / 64 for k in range(7)]
    w = np.broadcast_to(np.outer(row, row), (16, 3, 7, 7)).astype("float32")
    expected = make_layer(x.shape, w.shape).compute_expected("forward", x, w)
    np.testing.assert_array_equal(convlib.conv2d(x, w), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scale", [1, 0.1])
def test_a_dilated_mask_has_no_false_pixel(cpu, rng, dtype, scale):
    mask, disk = (
        draw_disk_mask(rng, 512).astype(dtype),
        (compute_radii(51) <= 25).astype(dtype) * scale,
    )
    assert convlib.explain(convlib.conv2d, mask, disk, padding="same").algorithm == "fft"
    counts = convlib.conv2d(mask > 0, disk > 0, padding="same")  # Integers use direct convolution.
    np.testing.assert_array_equal(convlib.conv2d(mask, disk, padding="same") > 0, counts > 0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 4e-4), ("float64", 4e-11)])
def test_a_normalised_blur_of_a_constant_is_that_constant(cpu, rng, dtype, tolerance):
    mask, blur = (
        draw_disk_mask(rng, 512).astype(dtype),
        np.exp(-(compute_radii(65) ** 2) / 128).astype(dtype),
    )
    assert convlib.explain(convlib.conv2d, mask, blur, padding="same").algorithm == "fft"
    blurred, weights = (convlib.conv2d(x, blur, padding="same") for x in (288 * mask, mask))
    np.testing.assert_allclose(blurred[weights > 0] / weights[weights > 0], 288, tolerance)
    assert not blurred[weights == 0].any()


def test_input_gradient_is_zero_at_masked_taps(cpu, rng):
    w = rng.standard_normal((64, 64, 5, 5), "float32")
    w[:, :, 3:], w[:, :, 2, 2:] = 0, 0
    y = np.zeros((4, 64, 32, 32), "float32")
    y[:, :, 17, 14] = rng.standard_normal((4, 64))
    x = convlib.grad.conv2d_input(y.shape, w, y, padding=2)
    np.testing.assert_array_equal(x.any((0, 1)), np.pad(w.any((0, 1)), ((15, 12), (12, 15))))


@pytest.mark.parametrize("scale", [3, 1e9, np.inf, 1e-36])
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "stride"),
    [
        ((1, 64, 2000), (64, 64, 7), 1),
        ((1, 16, 400), (16, 16, 11), 2),
        ((1, 1, 400), (1, 1, 61), 1),
        ((1, 16, 6, 20, 20), (16, 16, 3, 3, 3), 1),
        ((1, 1, 100, 100), (1, 1, 9, 25), 1),
    ],
)
def test_later_inputs_change_no_earlier_bit(backend, rng, x_shape, w_shape, stride, mode, scale):
    x, w = (rng.standard_normal(shape, "float32") for shape in (x_shape, w_shape))
    convolve, first_changed_index = getattr(convlib, f"conv{x.ndim - 2}d"), x_shape[2] // 2 + 1
    options = {"stride": stride, "padding": "causal", "padding_mode": mode}
    before = run_on_backend(backend, convolve, x, w, **options)
    x[:, :, first_changed_index:] *= scale
    earlier = np.s_[:, :, : -(-first_changed_index // stride)]
    assert (
        run_on_backend(backend, convolve, x, w, **options)[earlier].tobytes()
        == before[earlier].tobytes()
    )


def test_causality_holds_across_dask_blocks(rng):
    da = pytest.importorskip("dask.array")
    x, w = (rng.standard_normal(shape, "float32") for shape in ((1, 64, 4000), (64, 64, 7)))
    before = convlib.conv1d(da.from_array(x, (1, 64, 2000)), w, padding="causal").compute()
    x[..., 3001:] *= 3
    after = convlib.conv1d(da.from_array(x, (1, 64, 2000)), w, padding="causal").compute()
    assert after[..., :3001].tobytes() == before[..., :3001].tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_subnormal_tails_raise_nothing(cpu, rng, dtype):
    x = rng.standard_normal((1, 50_000)).astype(dtype)
    w = np.exp(-(np.linspace(-28, 28, 4001) ** 2)).astype(dtype)[None, None]
    with cpu.force_algorithm("fft"), np.errstate(all="raise"):
        y = convlib.conv1d(x, w)
        convlib.grad.conv1d_weight(x, w.shape, y * (np.abs(y) > 1))
        convlib.grad.conv1d_input(x.shape, w, y)
    np.testing.assert_allclose(y[0], np.correlate(x[0].astype(float), w[0, 0]), 0, 1e-5)


@pytest.mark.parametrize(
    "nest_in_list",
    [
        lambda row: [row, row],
        lambda row: ([row], [[1.0, 2.0, 3.0]]),
        lambda row: [[1.0, np.ma.masked, 3.0]],
    ],
)
def test_list_of_masked_arrays_raises(nest_in_list):
    masked = nest_in_list(np.ma.array([1.0, -9999, 3.0], mask=[0, 1, 0]))
    for function, other in ((convlib.conv1d, np.ones((1, 1, 2))), (convlib.pad, [1])):
        with pytest.raises(TypeError, match=r"holds masked values.*filled"):
            function(masked, other)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("taps", [240_000, 600_000])
def test_fft_is_accurate_with_a_very_long_filter(rng, dtype, taps):
    x, w = (rng.standard_normal((1, 1, size)).astype(dtype) for size in (700_000, taps))
    spectra = [np.fft.rfft(array.astype(np.longdouble), 2**20) for array in (x, w[..., ::-1])]
    expected = np.fft.irfft(spectra[0] * spectra[1])[..., taps - 1 : 700_000].astype("float64")
    assert convlib.explain(convlib.conv1d, x, w).algorithm == "fft"
    error = np.linalg.norm(convlib.conv1d(x, w) - expected) / np.linalg.norm(expected)
    assert error < (3e-6 if dtype == "float32" else 1e-14)

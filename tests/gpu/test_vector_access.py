"""Loads and stores of up to 16 bytes: their results are correct, and aligned arrays use them."""

import ml_dtypes
import numpy as np
import pytest

import convlib

from ..checker import PASSES, check_pass, draw_array, make_layer, widen
from ..constant_padding import convolve_filled
from .traffic import TrafficBackend

MODES = ["zeros", "zeros", "reflect", "replicate", "circular", "symmetric"]
DTYPES = ["float32", "float32", "float16", "float16", ml_dtypes.bfloat16, "float64", "complex64"]


def embed_in_buffer(array, is_channels_last, rng):
    """Copy `array` into a NaN-filled buffer, with rows that are often aligned to 16 bytes."""
    moved = np.moveaxis(array, 1, -1) if is_channels_last else array
    length = moved.shape[-1] if rng.random() < 0.7 else moved.shape[-1] // 16 * 16 + 16
    size, start = moved[..., 0].size * length, rng.choice([0, 0, 0, 0, 1, 2, 4])
    memory = np.full(size + 32, 99 if array.dtype.kind in "iu" else np.nan, array.dtype)
    start += -memory.ctypes.data % 16 // array.itemsize
    view = memory[start : start + size].reshape(*moved.shape[:-1], length)[..., : moved.shape[-1]]
    view[...] = moved
    return np.moveaxis(view, -1, 1) if is_channels_last else view


def draw_layer(rng, modes):
    rank = rng.choice([1, 2, 2, 3])
    sizes = [*rng.integers(2, 6, rank - 1).tolist(), int(rng.choice([7, 8, 16, 24, 30, 48, 72]))]
    taps = [*rng.integers(1, 3, rank - 1).tolist(), int(rng.choice([1, 1, 2, 3, 4, 7]))]
    stride = [*rng.integers(1, 3, rank - 1).tolist(), int(rng.choice([1, 1, 1, 2, 2, 3, 4]))]
    dilation = [*[1] * (rank - 1), int(rng.choice([1, 1, 1, 2]))]
    padding = [
        (count - 1) * spacing // 2 + (count > 2)
        for count, spacing in zip(taps, dilation, strict=True)
    ]
    groups, inputs, outputs = [
        (1, 1, 1), (1, 3, 8), (1, 8, 3), (1, 16, 24), (3, 1, 1), (8, 1, 1), (24, 1, 2), (6, 4, 2),
    ][rng.integers(8)]  # fmt: skip
    x, w = (int(rng.integers(1, 4)), groups * inputs, *sizes), (groups * outputs, inputs, *taps)
    return make_layer(
        x, w, stride, padding, dilation, groups, [str(rng.choice(modes)) for _ in sizes]
    )


@pytest.mark.parametrize("algorithm", ["dense", "stencil"])
@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("seed", range(2))
def test_random_layers_at_any_alignment(gpu, algorithm, pass_kind, seed):
    """Small integers make every multiply exact."""
    rng = np.random.default_rng([seed, len(algorithm), len(pass_kind)])
    for _ in range(12):
        layer_config, dtype = draw_layer(rng, MODES), DTYPES[rng.integers(len(DTYPES))]
        first, second, residual = (
            draw_array(rng, s, dtype, integers=True) for s in layer_config.get_shapes(pass_kind)
        )
        if algorithm == "dense" and dtype == "float64":
            continue
        if rng.random() < 0.2 and algorithm == "stencil":
            first = draw_array(rng, first.shape, rng.choice(["uint8", "int16", "int64"]))
        expected = layer_config.compute_expected(pass_kind, first, second) + widen(residual)
        layouts = rng.random(4) < rng.choice([0, 0, 0.5, 1, 1])
        first, second, out, residual = (
            embed_in_buffer(array, is_channels_last, rng)
            for array, is_channels_last in zip(
                [first, second, residual, residual], layouts, strict=True
            )
        )
        options = {"accumulate": True}
        if pass_kind == "forward":
            options = {
                "residual": residual,
                "bias": draw_array(rng, out.shape[1:2], dtype, integers=True),
            }
            expected += widen(options["bias"]).reshape(-1, *[1] * (out.ndim - 2))
        with gpu.force_algorithm(algorithm):
            result = layer_config.run(gpu, pass_kind, first, second, out=out, **options)
        np.testing.assert_array_equal(
            widen(result), widen(expected.astype(dtype)), str(layer_config)
        )


@pytest.mark.parametrize("algorithm", ["dense", "stencil"])
@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize(("taps", "stride"), [(131, 1), (128, 1), (150, 2)])
def test_each_block_of_a_long_kernel_has_its_own_row(gpu, algorithm, pass_kind, taps, stride):
    layer_config = make_layer((2, 3, 160), (2, 3, taps), stride, 13, mode="reflect")
    with gpu.force_algorithm(algorithm):
        for view in ("contiguous", "channels_last"):
            check_pass(
                gpu, layer_config, pass_kind, views=(view,) * 4, exact=True, precision="auto"
            )


@pytest.mark.parametrize("algorithm", ["stencil", "plain"])
@pytest.mark.parametrize("fill", [-2.5, 2049, np.nan])
def test_constant_padding_matches_a_padded_copy(gpu, algorithm, fill):
    rng = np.random.default_rng([len(algorithm), len(str(fill))])
    for _ in range(8):
        layer_config, dtype = draw_layer(rng, ["zeros"]), DTYPES[rng.integers(len(DTYPES))]
        x, w = (
            draw_array(rng, shape, dtype, integers=True)
            for shape in (layer_config.x_shape, layer_config.w_shape)
        )
        x = draw_array(rng, x.shape, "uint8") if rng.random() < 0.3 else x
        options = layer_config.make_call("forward", x, w)[2]
        modes = ["zeros" if rng.random() < 0.8 else "wrap" for _ in x.shape[2:]]
        padded = widen(x)
        for axis, mode in enumerate(modes):
            pad_sizes = [(0, 0)] * x.ndim
            pad_sizes[axis + 2] = options["padding"][axis]
            kind = {"mode": "wrap"} if mode == "wrap" else {"constant_values": fill}
            padded = np.pad(padded, pad_sizes, **kind)
        window = layer_config.window
        unpadded = make_layer(
            padded.shape, w.shape, window.stride, 0, window.dilation, layer_config.groups
        )
        expected = unpadded.compute_expected("forward", padded, w).astype(dtype)
        x = embed_in_buffer(x, rng.random() < 0.5, rng)
        with gpu.force_algorithm(algorithm):
            result = convolve_filled(
                fill, gpu.put(x), gpu.put(w), **options | {"padding_mode": modes}
            )
        np.testing.assert_array_equal(widen(gpu.get(result)), widen(expected), str(layer_config))


@pytest.mark.parametrize("algorithm", ["dense", "stencil"])
@pytest.mark.parametrize("integer", ["u1", "i2", "u4", "i8"])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_integer_results_follow_the_activation(gpu, rng, algorithm, integer, is_channels_last):
    layer_config = make_layer((2, 3, 5, 32), (3, 1, 3, 3), padding=1, groups=3)
    x, w = (
        rng.integers(0, 256, layer_config.x_shape).astype("f4" if algorithm == "dense" else "u1"),
        rng.integers(-4, 8, layer_config.w_shape).astype("f4") / 8,
    )
    accumulators, limits = layer_config.compute_expected("forward", x, w), np.iinfo(integer)
    expected = np.clip(
        np.rint(np.where(accumulators < 0, accumulators / 2, accumulators)), limits.min, limits.max
    )
    x, out = (
        embed_in_buffer(array, is_channels_last, rng)
        for array in (x, np.zeros(layer_config.y_shape, integer))
    )
    with gpu.force_algorithm(algorithm):
        result = layer_config.run(gpu, "forward", x, w, activation=("leaky_relu", 0.5), out=out)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("algorithm", ["dense", "stencil"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_aligned_arrays_are_accessed_in_vectors(algorithm, dtype, is_channels_last):
    backend = TrafficBackend()
    groups = 32 if algorithm == "stencil" else 1
    with backend.activate(), backend.force_algorithm(algorithm):
        shape = (1, 16, 32, 32) if is_channels_last else (1, 32, 16, 32)
        x, residual = (backend.cupy.empty(shape, dtype) for _ in range(2))
        x, residual = (
            np.moveaxis(array, -1, 1) if is_channels_last else array for array in (x, residual)
        )
        x[...] = residual[...] = 1
        w = backend.put(np.ones((32, 32 // groups, 3, 3), dtype))
        y = convlib.conv2d(x, w, padding=1, groups=groups, residual=residual)
        convlib.grad.conv2d_weight(x, w.shape, y, padding=1, groups=groups)
    kernel = "gemm" if algorithm == "dense" else "direct"
    (read, written), (gradient_read, _) = (
        backend.moved_bytes[kernel],
        backend.moved_bytes[f"{kernel}_weight_gradient"],
    )
    # Vectors hold at least two outputs, and the GEMM's hold 16 bytes of a channels-last array.
    min_size = 16 if is_channels_last and algorithm == "dense" else 2 * x.itemsize
    assert written[min_size:].sum() == written.sum() == y.nbytes
    assert read[min_size:].sum() == read.sum() >= 2 * x.nbytes
    assert gradient_read[min_size:].sum() == gradient_read.sum() >= 2 * x.nbytes

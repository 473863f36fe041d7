"""``python -m tests.adversary``: search for the data on which the error checks are tightest.

It prints the largest error as a fraction of its bound: the local error guarantee for each Winograd
variant, and the error check's own bound for the FFT.
"""

from itertools import product
from math import prod
from unittest.mock import patch

import numpy as np

import convlib
from convlib._cpu.fft.filters import FftFilters, compute_norms
from convlib._cpu.fft.transforms import FftPlan
from convlib._cpu.plan import winograd

from .backends import CPU_BACKENDS, CannotRunError
from .checker import make_layer
from .guarantees import compute_error_bound

# The tap count and the number of interpolation points along each axis.
WINOGRAD_VARIANTS = [
    ((3,), (6,)), ((3,), (8,)), ((7,), (8,)), ((3, 3), (6, 6)), ((3, 3), (8, 6)), ((2, 2), (5, 5)),
    ((5, 5), (6, 8)), ((3, 3, 3), (4, 6, 6)), ((3, 3, 3), (5, 5, 6)),
]  # fmt: skip
SEGMENTS = [((4096,), (700,)), ((138_240,), (50_000,)), ((288, 360), (101, 65))]


def draw_impulse(rng, shape):
    """One nonzero element in each image or filter, with one channel that stands for all."""
    values = np.zeros((shape[0], 1, prod(shape[2:])))
    values[np.arange(shape[0]), 0, rng.integers(0, values.shape[2], shape[0])] = 1
    return (values * rng.uniform(1, 2, (shape[0], 1, 1))).reshape(shape[0], 1, *shape[2:])


def draw_channel_scales(rng, channels):
    """Per-channel scales that make the products equal, cancelling or random."""
    signs = np.where(np.arange(channels) < channels / 2, 1, -1)
    thirds = np.where(np.arange(channels) < channels * 2 // 3, 1, -2.03)
    jitter = rng.uniform(0.99, 1.01, channels)
    return [signs**2, jitter, signs * jitter, thirds, rng.standard_normal(channels)]


def measure_winograd_error_ratio(rng, taps, points, channels, image_count):
    """Each image is one Winograd tile, with a large element that some outputs do not read."""
    layer_config, max_ratio = (
        make_layer((image_count, channels, *points), (32, channels, *taps)),
        0.0,
    )
    list_variants = winograd._list_variants

    def list_requested_variants(loops, dim):
        count = points[dim.axis_index - 4] if dim.taps > 1 else 1
        return [variant for variant in list_variants(loops, dim) if variant.points == count]

    for scales, is_dense in product(draw_channel_scales(rng, channels), (False, True)):
        level = 10 ** rng.uniform(-4, -0.5, (image_count, *[1] * (len(taps) + 1)))
        x = draw_impulse(rng, layer_config.x_shape) + level * rng.uniform(
            1, 1.1, (image_count, 1, *points)
        )
        w = (
            rng.standard_normal((32, 1, *taps))
            if is_dense
            else draw_impulse(rng, layer_config.w_shape)
        )
        x, w = x.repeat(channels, 1), w * scales.reshape(-1, *[1] * len(taps))
        x, w = x.astype("float32"), w.astype("float32")
        with (
            patch.object(winograd, "_list_variants", list_requested_variants),
            CPU_BACKENDS[-1].force_algorithm("winograd"),
        ):
            result = getattr(convlib, f"conv{len(taps)}d")(x, w)
        error = np.abs(result - layer_config.compute_expected("forward", x, w))
        max_ratio = max(
            max_ratio,
            (error / (compute_error_bound(layer_config, "forward", x, w, "f") + 1e-300)).max(),
        )
    return max_ratio


def generate_patterns(rng, shape):
    index = np.indices(shape).sum(0)
    yield rng.standard_normal(shape)
    yield draw_impulse(rng, (1, 1, *shape))[0, 0]
    yield np.full(shape, 0.7)
    yield 0.7 * (-1.0) ** index
    yield np.cos(np.pi / 4 * index + 1)
    yield np.cos(index**2 * (np.pi / 4 / max(shape)))
    yield 0.7 * (index % 16 == 0)


def measure_fft_error_ratio(rng, lengths, taps, dtype):
    max_ratio, axes = 0.0, range(len(lengths))
    for x, w in product(generate_patterns(rng, lengths), generate_patterns(rng, taps)):
        x = x.astype(dtype).astype(float)
        spectra = [np.fft.rfftn(array.astype(np.longdouble), lengths, axes) for array in (x, w)]
        expected = np.fft.irfftn(spectra[0] * spectra[1].conj(), lengths, axes)
        segments, filters = x[None, None, None], FftFilters(w[None, None, None], FftPlan(lengths))
        actual = filters.compute_outputs(segments, compute_norms(segments)).outputs[0, 0, 0]
        segments = segments.astype(dtype)
        bound = filters.compute_outputs(segments, compute_norms(segments)).error_bounds.item()
        max_ratio = max(
            max_ratio, np.abs(actual - expected[tuple(map(slice, actual.shape))]).max() / bound
        )
    return max_ratio


def main():
    rng = np.random.default_rng(0)
    for (taps, points), channels in product(WINOGRAD_VARIANTS, (3, 16, 64, 512)):
        try:
            ratio = measure_winograd_error_ratio(
                rng, taps, points, channels, 100_000 // channels >> len(taps)
            )
        except CannotRunError:
            continue
        print(f"{ratio:5.2f}  Winograd, {taps} taps at {points} points, {channels} channels")
    for (lengths, taps), dtype in product(SEGMENTS, ("float32", "float64")):
        ratio = measure_fft_error_ratio(rng, lengths, taps, dtype)
        print(f"{ratio:5.2f}  FFT, {taps} taps in {lengths}, {dtype}")


if __name__ == "__main__":
    main()

"""Generators of float64 data with the structure of real inputs, which Gaussian noise lacks."""

import numpy as np


def _draw_region(rng, shape):
    return (..., *[slice(*sorted(rng.choice(size + 1, 2, False))) for size in shape[2:]])


def _compute_radii(shape):
    """The distance of each position from the centre, which is 1 at the end of each axis."""
    axes = np.meshgrid(
        *[np.linspace(-1, 1, size) * (size > 1) for size in shape[2:]], indexing="ij"
    )
    return np.broadcast_to(np.sqrt(sum(axis**2 for axis in axes)), shape)


def _align_to_axis(values, shape, axis):
    return values.reshape(-1, *[1] * (len(shape) - 1 - axis))


def draw_noise(rng, shape):
    return rng.standard_normal(shape)


def draw_scaled_channels(rng, shape):
    return draw_noise(rng, shape) * _align_to_axis(10 ** rng.uniform(-5, 5, shape[1]), shape, 1)


def draw_fill_region(rng, shape):
    """Noise with a region of one fill value, in half of the channels or in all."""
    values = draw_noise(rng, shape) * 10 ** rng.uniform(-3, 0) + rng.choice([0, 0, 288])
    fill = rng.choice([-9999, 10 ** rng.uniform(0, 9), 1e20, 1e-30, 0])
    values[:, rng.choice([0, shape[1] // 2]) :][_draw_region(rng, shape)] = fill
    return values


def draw_mask(rng, shape):
    values = np.zeros(shape)
    for _ in range(3):
        values[_draw_region(rng, shape)] = 1
    return values * rng.choice([1, 255, 288.15])


def draw_signs(rng, shape):
    return np.sign(draw_noise(rng, shape))


def draw_counts(rng, shape):
    return rng.poisson(10 ** rng.uniform(-2, 4), shape).astype(float)


def draw_decay(rng, shape):
    levels = np.logspace(0, -rng.uniform(3, 14), shape[-1])[:: rng.choice([1, -1])]
    return draw_noise(rng, shape) * levels


def draw_impulses(rng, shape):
    """Impulses over a zero or small background, independent or identical across channels."""
    drawn_shape = (shape[0], rng.choice([1, shape[1]]), *shape[2:])
    values = rng.uniform(1, 2, drawn_shape) * (rng.random(drawn_shape) < 10 ** rng.uniform(-3, -1))
    background = rng.choice([0, 10 ** rng.uniform(-7, -1)]) * rng.uniform(1, 1.1, drawn_shape)
    return np.broadcast_to(values + background, shape).copy()


def draw_activations(rng, shape):
    return np.maximum(draw_noise(rng, shape) - rng.uniform(0, 2), 0) ** rng.choice([1, 4])


def draw_sparse_taps(rng, shape):
    return draw_noise(rng, shape) * (rng.random(shape[2:]) < rng.choice([0.1, 0.5]))


def draw_peaked_filter(rng, shape):
    """A Gaussian or a power law, whose tails are far smaller than its peak."""
    squares = (_compute_radii(shape) * rng.uniform(1, 6)) ** 2
    return np.exp(-squares) if rng.random() < 0.5 else (1 + 20 * squares) ** -2.5


def draw_disk(rng, shape):
    return (_compute_radii(shape) <= 1) * rng.choice([1, 1 / 16, 0.1])


def draw_integers(rng, shape):
    max_value = rng.choice([2, 128, 4097])
    return rng.integers(-max_value, max_value + 1, shape) * 2.0 ** rng.choice([0, 0, -9])


def draw_cancelling_filter(rng, shape):
    """The same taps for every channel, scaled so that their sum over channels cancels."""
    values = np.broadcast_to(draw_sparse_taps(rng, (shape[0], 1, *shape[2:])), shape).copy()
    positive_count = shape[1] * 2 // 3
    values[:, positive_count:] *= -positive_count / (shape[1] - positive_count)
    return values * (1 + rng.choice([0, 0.01]) * draw_noise(rng, shape))


INPUTS = (
    draw_noise,
    draw_scaled_channels,
    draw_fill_region,
    draw_mask,
    draw_signs,
    draw_counts,
    draw_decay,
    draw_impulses,
    draw_activations,
)
FILTERS = (
    draw_noise,
    draw_scaled_channels,
    draw_sparse_taps,
    draw_peaked_filter,
    draw_disk,
    draw_integers,
    draw_cancelling_filter,
    draw_activations,
)


def draw_operands(rng, layer_config, pass_kind, dtype, input=None, filter=None):
    """The operands of `pass_kind`, from the generators `input` and `filter` or random ones."""
    shapes = layer_config.get_shapes(pass_kind)
    first, second = (input or rng.choice(INPUTS)), (filter or rng.choice(FILTERS))
    return first(rng, shapes[0]).astype(dtype), second(rng, shapes[1]).astype(dtype)

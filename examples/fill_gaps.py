"""Fill the gaps that clouds and a satellite's orbit leave in a synthetic field of temperatures.

Run it as ``python -m examples.fill_gaps [--output gaps.png]``.
"""

import argparse
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from convlib import ndimage

from .devices import get_array_module, to_numpy

SHAPE = (360, 720)  # half a degree per element
MODES = ("nearest", "wrap")  # Longitude is periodic.


def make_noise(rng: np.random.Generator, sigma: float) -> np.ndarray:
    smooth = ndimage.gaussian_filter(rng.standard_normal(SHAPE), sigma, mode=("reflect", "wrap"))
    return smooth / smooth.std()


def make_fields() -> tuple[np.ndarray, np.ndarray]:
    """Returns the true field, and the observed one, which is NaN in the gaps."""
    rng, (rows, columns) = np.random.default_rng(0), np.indices(SHAPE)
    field = (
        24 * np.sin(np.pi * rows / SHAPE[0]) ** 2 + 2.5 * make_noise(rng, 20) + make_noise(rng, 7)
    )
    is_hidden = (make_noise(rng, 6) + 0.5 * make_noise(rng, 1.5) > 0.8) | (
        (columns + rows // 3) % 120 < 9
    )
    return field, np.where(is_hidden, np.nan, field)


def fill_gaps(field: Any) -> Any:
    """Fills each gap with the narrowest blur that reaches data. Known elements are unchanged."""
    xp, result, sigma = get_array_module(), field, 1.5
    while xp.isnan(result).any() and sigma < max(field.shape):
        blurred = ndimage.gaussian_filter(result, sigma, mode=MODES, truncate=2, skip_nan=True)
        result, sigma = xp.where(xp.isnan(result), blurred, result), sigma * 1.5
    for _ in range(10):  # Smooth the seams where the two sides of a gap meet.
        result = xp.where(xp.isnan(field), ndimage.gaussian_filter(result, 1.5, mode=MODES), field)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="gaps.png")
    output = parser.parse_args().output
    truth, observations = make_fields()
    result, gaps = (
        to_numpy(fill_gaps(get_array_module().asarray(observations))),
        np.isnan(observations),
    )
    error = np.sqrt(np.mean((result - truth)[gaps] ** 2))
    titles = f"Before: {gaps.mean():.0%} is NaN", f"After: the gaps are off by {error:.2f} °C (RMS)"
    figure = Figure(figsize=(8, 7.6), layout="constrained")
    style = {"cmap": colormaps["RdYlBu_r"].with_extremes(bad="0.25"), "vmin": -5, "vmax": 30}
    for axes, field, title in zip(figure.subplots(2), (observations, result), titles, strict=True):
        image = axes.imshow(field, extent=(-180, 180, -90, 90), **style)
        axes.set(title=title, xticks=range(-180, 181, 60), yticks=range(-90, 91, 45))
    figure.colorbar(image, ax=figure.axes, label="°C", shrink=0.6)
    figure.savefig(output)
    print(*titles, f"wrote {output}", sep="\n")


if __name__ == "__main__":
    main()

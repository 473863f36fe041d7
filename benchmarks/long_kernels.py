"""Long kernels on realistic data: ``python -m benchmarks.long_kernels [regex]``.

A row's ratio is the time of the faster of SciPy's `fftconvolve` and `oaconvolve` over convlib's.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from statistics import geometric_mean

import numpy as np
from scipy import fft, ndimage, signal

import convlib

from .timing import compute_relative_error, measure_median_seconds, wait_until_idle

IMAGE_SIZE, SAMPLE_COUNT = 1024, 960_000
InputFactory = Callable[[np.random.Generator], np.ndarray]


def make_star_field(rng: np.random.Generator, star_value: float = 1e5) -> np.ndarray:
    image = np.full((IMAGE_SIZE, IMAGE_SIZE), 100.0)
    image.flat[rng.choice(image.size, 20)] = star_value
    return image


def make_blob_mask(rng: np.random.Generator) -> np.ndarray:
    field = ndimage.gaussian_filter(rng.standard_normal((IMAGE_SIZE, IMAGE_SIZE)), 40)
    return field > np.quantile(field, 0.95)


def make_noise(rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal(SAMPLE_COUNT)


def compute_radii(taps: int) -> np.ndarray:
    return np.hypot(*np.indices((taps, taps)) - taps // 2)


def make_moffat(taps: int) -> np.ndarray:
    """A point-spread function with a power-law tail."""
    values = (1 + (compute_radii(taps) / 3) ** 2) ** -2.5
    return values / values.sum()


def make_reverb(taps: int) -> np.ndarray:
    """Noise that decays by 60 dB."""
    return np.random.default_rng(1).standard_normal(taps) * np.logspace(0, -3, taps)


IMAGES: dict[str, InputFactory] = {
    "stars": make_star_field,
    "nan": lambda rng: make_star_field(rng, np.nan),
    "counts": lambda rng: rng.poisson(make_star_field(rng) / 200),
    "mask": make_blob_mask,
}
SOUNDS: dict[str, InputFactory] = {
    "noise": make_noise,
    "fading": lambda rng: make_noise(rng) * np.logspace(0, -6, SAMPLE_COUNT),
    "bursts": lambda rng: make_noise(rng) * (np.arange(SAMPLE_COUNT) % 300_000 < 20_000),
    "faint": lambda rng: make_noise(rng) * 1e-12,
}
KERNELS = {
    "moffat": make_moffat,
    "disk": lambda taps: compute_radii(taps) <= taps // 2,
    "reverb": make_reverb,
}


def generate_rows() -> Iterator[tuple[str, str, int, str, str]]:
    """Yields each row's data, kernel, taps per axis, dtype and padding."""
    images = product(IMAGES, ("moffat", "disk"), (41, 131, 255))
    sounds = product(SOUNDS, ["reverb"], (1001, 48_001, 192_001))
    for row, dtype, padding in product([*images, *sounds], ("f4", "f8"), ("same", "full")):
        yield (*row, dtype, padding)


def measure_ratio(
    data: str, kernel: str, taps: int, dtype: str, padding: str, workers: int
) -> float:
    x = (IMAGES | SOUNDS)[data](np.random.default_rng(0)).astype(dtype)
    w = KERNELS[kernel](taps).astype(dtype)
    convolve = getattr(convlib, f"conv{x.ndim}d")
    convlib_call = partial(convolve, x[None], np.flip(w)[None, None].copy(), padding=padding)
    result = convlib_call()[0]
    finite = np.isfinite(result)
    expected = signal.fftconvolve(np.nan_to_num(x).astype(float), w.astype(float), padding)
    if not compute_relative_error(result[finite], expected[finite]) < 1e-6:
        raise AssertionError("convlib and SciPy differ")
    baselines = [
        partial(baseline, x, w, padding) for baseline in (signal.fftconvolve, signal.oaconvolve)
    ]
    repetitions = []
    with fft.set_workers(workers), np.errstate(all="ignore"):
        for _ in range(2):
            repetitions.append(
                [measure_median_seconds(call, 0.02) for call in (*baselines, convlib_call)]
            )
            wait_until_idle()
    *baseline_seconds, convlib_seconds = np.min(repetitions, 0)
    return min(baseline_seconds) / convlib_seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.long_kernels", description=__doc__)
    parser.add_argument(
        "filter", nargs="?", default="", help="a regex on data/kernel/taps/dtype/padding"
    )
    parser.add_argument("--workers", type=int, default=1, help="SciPy's threads; 1 is its default")
    arguments = parser.parse_args()
    ratios: dict[str, list[float]] = {"f4": [], "f8": []}
    for row in generate_rows():
        if re.search(arguments.filter, name := "/".join(map(str, row))):
            ratios[row[3]].append(measure_ratio(*row, arguments.workers))
            print(f"{ratios[row[3]][-1]:6.2f}  {name}", flush=True)
    for dtype, values in ratios.items():
        if values:
            print(f"{dtype}: mean {geometric_mean(values):.2f}, worst {min(values):.2f}")


if __name__ == "__main__":
    main()

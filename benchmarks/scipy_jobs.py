"""Time unchanged scikit-image and SciPy jobs with and without `convlib.scipy.enable`.

Run it as ``python -m benchmarks.scipy_jobs [--only PATTERN]``. The images are scikit-image's
samples. Every result is compared with SciPy's.
"""

import argparse
import re
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import numpy as np
from scipy import ndimage, signal
from skimage import color, data, feature, filters, metrics, restoration, transform, util

import convlib

from .timing import compute_relative_error, measure_median_seconds, wait_until_idle

Jobs = dict[str, Callable[[], Any]]

_TOLERANCE = 1e-5  # on the relative L2 difference, which float32 jobs approach


def make_image_jobs() -> Jobs:
    photo = data.retina()  # 1411 x 1411 x 3 uint8
    gray = color.rgb2gray(photo)
    gray32, crop = gray.astype("float32"), gray[300:1000, 300:1000]
    camera, galaxies = util.img_as_float(data.camera()), color.rgb2gray(data.hubble_deep_field())
    shifted, psf = np.roll(gray, 1, 0), np.outer(*[signal.windows.gaussian(9, 2)] * 2)
    psf /= psf.sum()
    # scikit-image ships no volume, so this one is a photograph that drifts from slice to slice.
    volume = np.stack([gray32[z + 400 : z + 656, 2 * z + 400 : 2 * z + 656] for z in range(64)])
    return {
        "gaussian, sigma 2": lambda: filters.gaussian(gray, 2),
        "gaussian, sigma 10, float32": lambda: filters.gaussian(gray32, 10),
        "gaussian, RGB uint8": lambda: filters.gaussian(photo, 3, channel_axis=-1),
        "gaussian, volume": lambda: filters.gaussian(volume, 2),
        "difference_of_gaussians": lambda: filters.difference_of_gaussians(gray, 2, 8),
        "unsharp_mask": lambda: filters.unsharp_mask(gray, 5),
        "threshold_local": lambda: filters.threshold_local(gray, 51),
        "threshold_local, mean": lambda: filters.threshold_local(gray, 51, "mean"),
        "sobel": lambda: filters.sobel(gray),
        "gabor": lambda: filters.gabor(camera, 0.3, theta=0.5),
        "structure_tensor": lambda: feature.structure_tensor(gray, 2),
        "structure_tensor, volume": lambda: feature.structure_tensor(volume, 2),
        "corner_harris": lambda: feature.corner_harris(gray),
        "frangi": lambda: filters.frangi(crop, (1, 3, 5)),
        "sato": lambda: filters.sato(crop, (1, 3, 5)),
        "blob_log": lambda: feature.blob_log(galaxies[:500, :500], 2, 16, 6, 0.1),
        "blob_dog": lambda: feature.blob_dog(galaxies[:500, :500], 2, 16, threshold=0.1),
        "canny": lambda: feature.canny(gray, 3, 0.01, 0.03),
        "SSIM": lambda: metrics.structural_similarity(gray, shifted, data_range=1),
        "SSIM, Gaussian": lambda: metrics.structural_similarity(
            gray, shifted, data_range=1, gaussian_weights=True
        ),
        "richardson_lucy": lambda: restoration.richardson_lucy(camera, psf, 10),
        "pyramid_gaussian": lambda: list(transform.pyramid_gaussian(gray, 4)),
    }


def make_signal_jobs() -> Jobs:
    samples = np.random.default_rng(0).standard_normal(60 * 44100)
    fir = signal.firwin(101, 0.2)

    def filter_stream() -> list[np.ndarray]:
        state, blocks = np.zeros(len(fir) - 1), []
        for block in np.split(samples, 60):
            outputs, state = signal.lfilter(fir, 1, block, zi=state)
            blocks.append(outputs)
        return blocks

    return {
        "lfilter, 101 taps": lambda: signal.lfilter(fir, 1, samples),
        "lfilter, blocks of 44100": filter_stream,
        "filtfilt, 101 taps": lambda: signal.filtfilt(fir, 1, samples),
        "savgol_filter, 51 taps": lambda: signal.savgol_filter(samples, 51, 3),
        "decimate, FIR": lambda: signal.decimate(samples, 4, ftype="fir"),
    }


def make_small_jobs() -> Jobs:
    """Returns jobs near the size below which calls go to SciPy. They are not in the mean."""
    camera, rng = util.img_as_float(data.camera()), np.random.default_rng(0)

    def filter_new_shapes(min_size: int) -> None:
        for height, width in rng.integers(min_size, 2 * min_size, (50, 2)):
            ndimage.gaussian_filter(camera[:height, :width], 2)

    return {
        "one call on 32 x 32": lambda: ndimage.gaussian_filter(camera[:32, :32], 2),
        "new shapes, sides 60 to 120": lambda: filter_new_shapes(60),
        "new shapes, sides 120 to 240": lambda: filter_new_shapes(120),
        "new shapes, sides 240 to 480": lambda: filter_new_shapes(240),
    }


def _flatten_result(result: Any) -> np.ndarray:
    parts = result if isinstance(result, (list, tuple)) else [1 if result is None else result]
    return np.concatenate([np.ravel(part) for part in parts]).astype(float)


def measure_job(name: str, job: Callable[[], Any]) -> float:
    """Prints the job's times and its results' relative L2 difference, and returns the speedup."""
    wait_until_idle()
    expected, scipy_seconds = _flatten_result(job()), measure_median_seconds(job)
    with convlib.scipy.enable():
        actual, convlib_seconds = _flatten_result(job()), measure_median_seconds(job)
    difference, speedup = compute_relative_error(actual, expected), scipy_seconds / convlib_seconds
    times = f"{scipy_seconds * 1e3:9.2f} ms {convlib_seconds * 1e3:9.2f} ms"
    print(f"{name:30} {times} {speedup:7.2f}x {difference:11.0e}", flush=True)
    if not difference <= _TOLERANCE:
        raise AssertionError(f"{name}: the relative L2 difference exceeds {_TOLERANCE}")
    return speedup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN", help="selects jobs by name")
    pattern = re.compile(parser.parse_args().only)
    print(f"{'job':30} {'SciPy':>12} {'enabled':>12} {'speedup':>8} {'difference':>11}")
    jobs = make_image_jobs() | make_signal_jobs()
    speedups = [measure_job(name, job) for name, job in jobs.items() if pattern.search(name)]
    if speedups:
        print(f"geometric mean {geometric_mean(speedups):.2f}x, minimum {min(speedups):.2f}x\n")
    for name, job in make_small_jobs().items():
        if pattern.search(name):
            measure_job(name, job)


if __name__ == "__main__":
    main()

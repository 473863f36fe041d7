"""Segment the vessels of a retina with scikit-image, with and without `convlib.scipy.enable`.

Run it as ``python -m examples.skimage_pipeline``.
"""

import time

import numpy as np
from skimage import color, data, filters

import convlib


def segment_vessels(photo: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the strength of the ridges, and the mask of the vessels. It uses no convlib name."""
    contrast = filters.difference_of_gaussians(color.rgb2gray(photo), 1, 20)
    ridges = filters.sato(contrast, sigmas=(2, 4))
    return ridges, ridges > filters.threshold_local(ridges, 101, offset=-0.001)


def time_pipeline(photo: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    start = time.perf_counter()
    ridges, mask = segment_vessels(photo)
    return time.perf_counter() - start, ridges, mask


def main() -> None:
    photo = data.retina()
    segment_vessels(photo[:32, :32])  # scikit-image imports its modules on first use.
    scipy_seconds, scipy_ridges, scipy_mask = time_pipeline(photo)
    with convlib.scipy.enable():
        seconds, ridges, mask = time_pipeline(photo)
    print(f"SciPy:   {scipy_seconds:.2f} s")
    print(f"enabled: {seconds:.2f} s, {scipy_seconds / seconds:.1f}x as fast")
    difference = abs(ridges - scipy_ridges).max()
    print(f"largest difference: {difference:.1e}, in ridges of up to {ridges.max():.2f}")
    print(f"vessel pixels: {mask.sum()}, changed pixels: {(mask != scipy_mask).sum()}")


if __name__ == "__main__":
    main()

"""Filter a photograph with a bank of filters, compare with SciPy, and draw the results.

It uses the GPU if CuPy finds one.
Run it as ``python -m examples.filter_bank [photo] [--output demo.png]``.
"""

import argparse
import timeit

import numpy as np
from scipy import ndimage
from skimage import color, data, io, util

import convlib

from .devices import get_array_module, to_numpy

TAPS = 9


def make_filter_bank() -> np.ndarray:
    """A blur, a sharpening, a Laplacian of Gaussian and four oriented edges: (7, TAPS, TAPS)."""
    y, x = np.indices((TAPS, TAPS)) - TAPS // 2
    blur = np.exp(-(x**2 + y**2) / 8)
    blur /= blur.sum()
    narrow = blur**3 / (blur**3).sum()
    sharpen = 3 * ((x == 0) & (y == 0)) - 2 * blur
    edges = [3 * (x * np.cos(a) + y * np.sin(a)) * narrow for a in np.radians([0, 45, 90, 135])]
    return np.stack([blur, sharpen, 8 * (narrow - blur), *edges]).astype(np.float32)


def read_photo(path: str | None) -> np.ndarray:
    """An (H, W, 3) photograph of 8-bit values; by default NASA's portrait of Eileen Collins."""
    photo = util.img_as_ubyte(io.imread(path) if path else data.astronaut())
    return (
        photo[..., :3]
        if photo.ndim == 3 and photo.shape[2] >= 3
        else color.gray2rgb(np.atleast_3d(photo)[..., 0])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?")
    parser.add_argument("--output", default="demo.png")
    arguments = parser.parse_args()
    try:
        photo, bank = read_photo(arguments.photo), make_filter_bank()
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {arguments.photo} as a picture: {error}")

    # Each colour is one image of the batch. The view copies nothing, and stays 8-bit.
    colours = photo.transpose(2, 0, 1)[:, None]
    xp = get_array_module()
    options = {"input": xp.asarray(colours), "weight": xp.asarray(bank[:, None])}
    options |= {"padding": "same", "padding_mode": "reflect"}

    def run_convlib() -> np.ndarray:
        result = convlib.conv2d(**options)
        if xp is not np:
            result.device.synchronize()  # A call only queues the work.
        return result

    def run_scipy() -> list[list[np.ndarray]]:
        # SciPy's "mirror" is the "reflect" of convlib, NumPy and PyTorch.
        return [
            [ndimage.correlate(plane, kernel, np.float32, "mirror") for kernel in bank]
            for plane in colours[:, 0]
        ]

    result = to_numpy(run_convlib())
    seconds = [
        min(timeit.repeat(call, number=1, repeat=n))
        for call, n in ((run_convlib, 20), (run_scipy, 2))
    ]
    print(f"{photo.shape[1]} x {photo.shape[0]} photograph, {len(bank)} filters of {TAPS} x {TAPS}")
    print(f"plan: {convlib.explain(convlib.conv2d, **options)}")
    print(f"convlib {seconds[0] * 1e3:.1f} ms, SciPy {seconds[1] * 1e3:.1f} ms")
    print(f"largest difference: {np.abs(result - run_scipy()).max():.1e} on a scale of 0 to 255")

    grey = 128 * (np.abs(bank.sum((1, 2))) < 0.5)  # Filters that sum to zero are shown about grey.
    panels = [photo, *(result.transpose(1, 2, 3, 0) + grey[:, None, None, None])]
    mosaic = np.vstack([np.hstack(panels[:4]), np.hstack(panels[4:])])
    io.imsave(arguments.output, mosaic.clip(0, 255).astype(np.uint8), check_contrast=False)
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    main()

"""`convlib.signal.fftconvolve` beside SciPy: ``python -m benchmarks.fft_convolutions [regex]``.

A row's ratio is the time of the faster of SciPy's `fftconvolve` and `oaconvolve` over convlib's.
"""

import argparse
import re
from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

import numpy as np
from scipy import signal

import convlib

from .long_kernels import IMAGES, KERNELS, SOUNDS
from .timing import compute_relative_error, measure_median_seconds, wait_until_idle


def generate_rows() -> Iterator[tuple[str, np.ndarray, np.ndarray, str]]:
    """Yields each row's name, operands in double precision, and mode."""
    rng = np.random.default_rng(0)
    for name, make_sound in SOUNDS.items():
        for tap_count in (1001, 48_001):
            yield f"sound/{name}/{tap_count}", make_sound(rng), KERNELS["reverb"](tap_count), "full"
    for name, make_image in IMAGES.items():
        for kernel, size in (("moffat", 201), ("disk", 41)):
            yield f"image/{name}/{kernel}", make_image(rng), KERNELS[kernel](size), "same"
    for shapes in [(1000, 200), (30_000, 3000), ((128, 128, 128), (15, 15, 15))]:
        yield f"noise/{shapes[0]}/{shapes[1]}", *map(rng.standard_normal, shapes), "same"
    for shape in (1000, 20_000, 1_000_000, (300, 300), (64, 64, 64)):
        yield f"equal/{shape}", rng.standard_normal(shape), rng.standard_normal(shape), "full"
    for shapes in [(200_000, 4096), ((512, 512), (65, 65))]:
        in1, in2 = (rng.standard_normal(n) + 1j * rng.standard_normal(n) for n in shapes)
        yield f"complex/{shapes[0]}", in1, in2, "full"


def measure_ratio(in1: np.ndarray, in2: np.ndarray, mode: str) -> float:
    functions = signal.fftconvolve, signal.oaconvolve, convlib.signal.fftconvolve
    calls = [partial(function, in1, in2, mode) for function in functions]
    actual, expected = calls[-1](), signal.fftconvolve(np.nan_to_num(in1), in2, mode)
    is_finite = np.isfinite(actual)
    if not compute_relative_error(actual[is_finite], expected[is_finite]) < 1e-5:
        raise AssertionError("convlib and SciPy differ")
    repetitions = []
    for _ in range(2):
        repetitions.append([measure_median_seconds(call, 0.02) for call in calls])
        wait_until_idle()
    *baseline_seconds, convlib_seconds = np.min(repetitions, 0)
    return float(min(baseline_seconds) / convlib_seconds)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fft_convolutions", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex on the row's name")
    pattern = parser.parse_args().filter
    ratios = []
    print("single  double")
    for name, in1, in2, mode in generate_rows():
        if re.search(pattern, name):
            dtypes = "FD" if in1.dtype.kind == "c" else "fd"
            ratios.append([measure_ratio(in1.astype(t), in2.astype(t), mode) for t in dtypes])
            print(f"{ratios[-1][0]:6.2f}  {ratios[-1][1]:6.2f}  {name}", flush=True)
    for name, summarize in (("geometric mean", geometric_mean), ("minimum", min)):
        print(
            *[f"{summarize(column):6.2f}" for column in zip(*ratios, strict=True)], name, sep="  "
        )


if __name__ == "__main__":
    main()

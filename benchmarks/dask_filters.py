"""Time 3-D filters on a Dask array in memory, against ``dask_image.ndfilters.correlate``.

Run it as ``python -m benchmarks.dask_filters``. Both use Dask's threaded scheduler, and the time
includes building the graph.
"""

import argparse
import timeit
from functools import partial

import dask.array as da
import numpy as np
from dask_image import ndfilters

import convlib


def filter_with_convlib(volume: da.Array, kernel: np.ndarray) -> da.Array:
    options = {"padding": "same", "padding_mode": "symmetric"}
    return convlib.conv3d(volume[None], kernel[None, None], **options)[0].persist()


def filter_with_dask_image(volume: da.Array, kernel: np.ndarray) -> da.Array:
    return ndfilters.correlate(volume, kernel, mode="reflect").persist()


def time_call(call: partial[da.Array], repeat: int) -> tuple[float, da.Array]:
    """Returns the minimum seconds of `repeat` calls, and the last result."""
    results: dict[str, da.Array] = {}
    seconds = timeit.repeat(
        lambda: results.update(last=call()), results.clear, repeat=repeat, number=1
    )
    return min(seconds), results["last"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--chunk", type=int, default=128)
    parser.add_argument("--repeat", type=int, default=2)
    arguments = parser.parse_args()
    shape, rng = (arguments.size,) * 3, da.random.default_rng(0)
    volume = rng.standard_normal(shape, dtype="float32", chunks=arguments.chunk).persist()
    print("| Filter | convlib | dask-image | Ratio |\n| --- | --- | --- | --- |")
    for taps in (3, 7):
        kernel = np.random.default_rng(taps).standard_normal((taps,) * 3, "float32")
        (convlib_seconds, result), (baseline_seconds, expected) = (
            time_call(partial(function, volume, kernel), arguments.repeat)
            for function in (filter_with_convlib, filter_with_dask_image)
        )
        error = da.sqrt(((result - expected) ** 2).sum() / (expected**2).sum()).compute()
        if not error <= 3e-6:
            raise SystemExit(f"the results differ by {error:.1e}")
        name = f"{taps} x {taps} x {taps}"
        times = f"{convlib_seconds:.2f} s | {baseline_seconds:.2f} s"
        print(f"| {name} | {times} | {baseline_seconds / convlib_seconds:.1f}x |", flush=True)


if __name__ == "__main__":
    main()

"""Time calls on Dask arrays of very many chunks, and the computing of one corner of each result.

Run it as ``python -m benchmarks.dask_scale``, with or without DASK_ARRAY__QUERY_PLANNING=True.
"""

import argparse
import time
from collections.abc import Callable

import dask.array as da
import numpy as np

import convlib
from convlib import grad, ndimage


def make_calls(rank: int) -> dict[str, Callable[[da.Array], da.Array]]:
    conv, weight = getattr(convlib, f"conv{rank}d"), np.ones((1, 1, *[3] * rank), "float32")
    input_gradient = getattr(grad, f"conv{rank}d_input")
    options = {"padding": 1, "padding_mode": "circular"}
    return {
        "Dask's own `x + 1`": lambda x: x + 1,
        f"`conv{rank}d`": lambda x: conv(x, weight, **options),
        "its input gradient": lambda x: input_gradient(x.shape, weight, x, **options),
        "`gaussian_filter`": lambda x: ndimage.gaussian_filter(x, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=100_000)
    chunk_count = parser.parse_args().chunks
    print("| Chunks | Call | Returns in | One corner |\n| --- | --- | --- | --- |")
    for rank in (3, 1):
        chunks_per_axis = int(np.ceil(chunk_count ** (1 / rank)))
        x = da.ones((1, *[32 * chunks_per_axis] * rank), dtype="float32", chunks=32)
        for name, call in make_calls(rank).items():
            call(da.ones((1,) * x.ndim, dtype="float32")).compute()  # Imports are not timed.
            start = time.perf_counter()
            result = call(x)
            graph_built = time.perf_counter()
            result[(slice(8),) * x.ndim].compute()
            seconds = f"{graph_built - start:.3f} s | {time.perf_counter() - graph_built:.3f} s"
            print(f"| {x.numblocks[1:]} | {name} | {seconds} |", flush=True)


if __name__ == "__main__":
    main()

"""Filter a Zarr volume larger than the workers' memory, disk to disk, and kill a worker midway.

Run it as ``python -m benchmarks.dask_volume``. It needs three times the volume's size in the
temporary directory. The values are small integers, so every element must equal SciPy's.
"""

import argparse
import logging
import os
import signal
import tempfile
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import zarr
from distributed import Client, LocalCluster
from scipy import ndimage

import convlib

KERNEL = np.random.default_rng(0).integers(-3, 4, (3, 3, 3)).astype("float32")


def make_local_cluster(directory: Path, memory: str) -> LocalCluster:
    """Two worker processes of one thread each, with every port on loopback."""
    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=memory,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=str(directory),
        silence_logs=logging.ERROR,
    )


def create_volume(path: Path, size: int, chunk: int) -> zarr.Array:
    """Creates an uncompressed volume. Elements that are never written read as NaN."""
    return zarr.create_array(
        path,
        shape=(size,) * 3,
        chunks=(chunk,) * 3,
        dtype="float32",
        compressors=None,
        fill_value=np.nan,
    )


def filter_volume(
    client: Client, source: zarr.Array, destination: zarr.Array, kills_worker: bool
) -> None:
    volume = da.from_zarr(source)[None]
    result = convlib.conv3d(volume, KERNEL[None, None], padding="same", padding_mode="circular")
    future = client.compute(da.store(result[0], destination, lock=False, compute=False))
    while (
        kills_worker
        and destination.nchunks_initialized < destination.nchunks // 2
        and not future.done()
    ):
        time.sleep(0.25)
    if kills_worker:
        if future.done():
            raise SystemExit("the computation ended before a worker was killed; use more chunks")
        os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
        written_count = destination.nchunks_initialized
        print(f"killed a worker after {written_count} of {destination.nchunks} chunks")
    future.result()


def count_mismatches(source: zarr.Array, destination: zarr.Array, start: int) -> int:
    """Counts the elements that differ from SciPy's in the slab of chunks at index `start`."""
    size, stop = source.shape[0], min(start + source.chunks[0], source.shape[0])
    slab = np.concatenate([source[start - 1][None], source[start:stop], source[stop % size][None]])
    expected = ndimage.correlate(slab, KERNEL, mode="wrap")[1:-1]
    return int(np.count_nonzero(expected != destination[start:stop]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--chunk", type=int, default=128)
    parser.add_argument("--memory", default="512MB", help="the memory limit of each worker")
    parser.add_argument("--keep-workers", action="store_true", help="do not kill a worker")
    arguments = parser.parse_args()
    size, chunk = arguments.size, arguments.chunk
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        source, destination = (
            create_volume(directory / f"{part}.zarr", size, chunk) for part in ("in", "out")
        )
        print(f"writing {source.nbytes / 1e9:.1f} GB", flush=True)
        values = da.random.default_rng(0).integers(-8, 8, source.shape, "int8", chunks=chunk)
        da.store(values, source, lock=False)
        with make_local_cluster(directory, arguments.memory) as cluster, Client(cluster) as client:
            start = time.perf_counter()
            filter_volume(client, source, destination, not arguments.keep_workers)
            print(f"filtered in {time.perf_counter() - start:.1f} s; checking", flush=True)
        checks = [
            dask.delayed(count_mismatches)(source, destination, index)
            for index in range(0, size, chunk)
        ]
        mismatch_count = sum(dask.compute(*checks, num_workers=2))
    print(f"{mismatch_count} of {size**3:,} elements differ from SciPy's")
    raise SystemExit(bool(mismatch_count))


if __name__ == "__main__":
    main()

"""Times jobs in which no size repeats, against SciPy and PyTorch: python -m benchmarks.new_sizes

Each job starts with an empty plan cache, so its time includes all planning. The last column is the
median time that a new size adds to a call once the size's class has been planned.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.ndimage
import scipy.signal
import torch
from torch.nn import functional

import convlib
import convlib.torch
from convlib import ndimage, signal
from convlib._common.cache import clear_cache

from .timing import compute_relative_error, wait_until_idle

_CALL_COUNT = 200


class Job(NamedTuple):
    name: str
    run_convlib: Callable[[Any], Any]
    run_baseline: Callable[[Any], Any]
    arguments: Sequence[Any]  # of which no two have the same size
    make_context: Callable[[], AbstractContextManager[Any]] = nullcontext  # for `run_convlib`


def _draw_integers(rng: np.random.Generator, start: int, stop: int) -> list[int]:
    return (start + rng.choice(stop - start, 4 * _CALL_COUNT, replace=False)).tolist()


def _draw_crops(rng: np.random.Generator, image: Any, min_size: int) -> list[Any]:
    """Returns views of the last two axes of the square `image`."""
    count = image.shape[-1] - min_size
    sizes = [divmod(index, count) for index in _draw_integers(rng, 0, count * count)]
    return [image[..., : min_size + height, : min_size + width] for height, width in sizes]


def _generate_filter_jobs(rng: np.random.Generator) -> Iterator[Job]:
    sound = rng.standard_normal(4 * 44100, np.float32)
    image = rng.standard_normal((256, 256), np.float32)
    taps = scipy.signal.firwin(41, 0.1).astype(np.float32)
    clips = [sound[:length] for length in _draw_integers(rng, 22050, len(sound))]
    blocks = [sound[:length] for length in _draw_integers(rng, 256, 8192)]
    crops, sigmas = _draw_crops(rng, image[:160, :160], 32), rng.uniform(0.5, 4, 2 * _CALL_COUNT)
    signal_jobs = {
        "`resample_poly`, clips of 0.5 to 4 s": (lambda m, x: m.resample_poly(x, 160, 441), clips),
        "`convolve`, 41 taps, 256 to 8192 samples": (lambda m, x: m.convolve(x, taps), blocks),
    }
    image_jobs = {
        "`gaussian_filter`, crops of 32 to 160": (lambda m, x: m.gaussian_filter(x, 2), crops),
        "`sobel`, the same crops": (lambda m, x: m.sobel(x), crops),
        "`gaussian_filter`, sigmas of 0.5 to 4": (
            lambda m, sigma: m.gaussian_filter(image[:128, :128], sigma),
            sigmas.tolist(),
        ),
    }
    for modules, jobs in (
        ((signal, scipy.signal), signal_jobs),
        ((ndimage, scipy.ndimage), image_jobs),
    ):
        for name, (run, arguments) in jobs.items():
            yield Job(name, partial(run, modules[0]), partial(run, modules[1]), arguments)


def _generate_layer_jobs(rng: np.random.Generator) -> Iterator[Job]:
    draw = partial(rng.standard_normal, dtype=np.float32)
    sequence = draw((1, 64, 1000))
    sequences = [sequence[..., :length] for length in _draw_integers(rng, 100, 1000)]
    photos, maps = (_draw_crops(rng, draw((1, c, n, n)), n // 4) for c, n in ((3, 256), (32, 96)))
    layers = [
        ("64 to 64 channels, 5 taps", sequences, (64, 64, 5), {"padding": 2}),
        ("3 to 32 channels, stride 2", photos, (32, 3, 3, 3), {"padding": 1, "stride": 2}),
        ("32 to 32 channels, 3 x 3", maps, (32, 32, 3, 3), {"padding": 1}),
        ("32 channels, depthwise", maps, (32, 1, 3, 3), {"padding": 1, "groups": 32}),
    ]
    for description, views, weight_shape, options in layers:
        name, weight = f"conv{len(weight_shape) - 2}d", draw(weight_shape)
        run_array = partial(getattr(convlib, name), weight=weight, **options)
        convolve = partial(getattr(functional, name), weight=torch.from_numpy(weight), **options)

        def run_tensor(x: Any, convolve: Any = convolve) -> Any:
            return convolve(torch.from_numpy(x))

        # PyTorch also caches plans, so the two jobs must not share a size.
        inputs = [view.copy() for view in views[::2]]
        yield Job(f"`{name}`, {description}", run_array, run_tensor, inputs)
        inputs = [view.copy() for view in views[1::2]]
        yield Job("the same under `enable`", run_tensor, run_tensor, inputs, convlib.torch.enable)


def _measure_seconds(run: Callable[[Any], Any], argument: Any) -> float:
    start = time.perf_counter()
    run(argument)
    return time.perf_counter() - start


def measure_job(job: Job) -> tuple[float, float, float]:
    """Returns the mean seconds of the baseline and of convlib, and the seconds that a size adds."""
    warm_up, *timed = job.arguments[:_CALL_COUNT]
    expected = np.asarray(job.run_baseline(warm_up))
    baseline_seconds = statistics.mean([_measure_seconds(job.run_baseline, x) for x in timed])
    wait_until_idle()
    with job.make_context():
        if compute_relative_error(np.asarray(job.run_convlib(warm_up)), expected) > 1e-5:
            raise RuntimeError(f"the result of {job.name} differs from the baseline's")
        clear_cache()
        seconds = statistics.mean([_measure_seconds(job.run_convlib, x) for x in timed])
        added_seconds = []
        for argument in job.arguments[_CALL_COUNT : _CALL_COUNT * 3 // 2]:
            first_seconds = _measure_seconds(job.run_convlib, argument)
            added_seconds.append(first_seconds - _measure_seconds(job.run_convlib, argument))
    wait_until_idle()
    return baseline_seconds, seconds, statistics.median(added_seconds)


def generate_jobs() -> Iterator[Job]:
    rng = np.random.default_rng(0)
    yield from _generate_filter_jobs(rng)
    yield from _generate_layer_jobs(rng)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=convlib.get_num_threads())
    thread_count = parser.parse_args().threads
    convlib.set_num_threads(thread_count)
    torch.set_num_threads(thread_count)
    print("| Job | Baseline, µs | convlib, µs | Speedup | A new size adds, µs |")
    print("| --- | --- | --- | --- | --- |")
    speedups = []
    for job in generate_jobs():
        baseline, seconds, added = (1e6 * value for value in measure_job(job))
        speedups.append(baseline / seconds)
        print(
            f"| {job.name} | {baseline:.0f} | {seconds:.0f} | {speedups[-1]:.1f}x | {added:.0f} |"
        )
    print(f"Geometric mean {statistics.geometric_mean(speedups):.2f}x, worst {min(speedups):.2f}x")


if __name__ == "__main__":
    main()

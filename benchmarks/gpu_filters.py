"""Time convlib's filters on CuPy arrays beside cupyx.scipy, with the host's time included."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import convlib.ndimage
import convlib.signal

_BATCH_COUNT, _BATCH_SECONDS = 5, 0.01

# The function, the input's shape and dtype, any second operand's shape, and other arguments.
CASES = [
    ("ndimage.gaussian_filter", (4096, 4096), "float32", None, {"sigma": 2}),
    ("ndimage.gaussian_filter", (4096, 4096), "float32", None, {"sigma": 10}),
    ("ndimage.gaussian_filter", (512, 512), "float32", None, {"sigma": 1.5}),
    ("ndimage.gaussian_filter", (2160, 3840, 3), "uint8", None, {"sigma": (3, 3, 0)}),
    ("ndimage.gaussian_filter", (256, 256, 256), "float32", None, {"sigma": 2}),
    ("ndimage.gaussian_filter", (2048, 2048), "float64", None, {"sigma": 3}),
    ("ndimage.gaussian_gradient_magnitude", (4096, 4096), "float32", None, {"sigma": 2}),
    ("ndimage.gaussian_laplace", (2048, 2048), "float32", None, {"sigma": 3}),
    ("ndimage.uniform_filter", (4096, 4096), "float32", None, {"size": 15}),
    ("ndimage.sobel", (4096, 4096), "float32", None, {}),
    ("ndimage.laplace", (256, 256, 256), "float32", None, {}),
    ("ndimage.correlate", (4096, 4096), "float32", (5, 5), {}),
    ("ndimage.correlate", (2048, 2048), "float32", (21, 21), {}),
    ("ndimage.correlate1d", (64, 262144), "float32", (65,), {}),
    ("signal.convolve2d", (2048, 2048), "float32", (9, 9), {"mode": "same"}),
    ("signal.fftconvolve", (4194304,), "float32", (48001,), {}),
    ("signal.fftconvolve", (2048, 2048), "float32", (201, 201), {"mode": "same"}),
]


def time_call(call: Callable[[], object], synchronize: Callable[[], None]) -> float:
    """The median seconds of one call, in batches of consecutive calls."""

    def time_batch(count: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize()
        return (time.perf_counter() - start) / count

    call()
    count = int(_BATCH_SECONDS / time_batch(2)) + 1
    return statistics.median(time_batch(count) for _ in range(_BATCH_COUNT))


def main() -> None:
    import cupy
    import cupyx.scipy.ndimage
    import cupyx.scipy.signal

    rng, ratios = cupy.random.default_rng(0), []
    print(
        "| Call | Input | convlib, µs | cupyx.scipy, µs | Ratio |\n"
        "| --- | --- | ---: | ---: | ---: |"
    )
    for name, shape, dtype, weight_shape, options in CASES:
        operands = [(rng.random(shape, "float32") * 255).astype(dtype)]
        operands += [rng.random(weight_shape, dtype)] if weight_shape else []
        module, function = name.split(".")
        calls = [
            partial(getattr(getattr(package, module), function), *operands, **options)
            for package in (convlib, cupyx.scipy)
        ]
        actual, expected = (call().astype("float64") for call in calls)
        # CuPy truncates an integer result after each axis.
        tolerance = 2 if dtype == "uint8" else 1e-4 * float(abs(expected).max())
        assert float(abs(actual - expected).max()) <= tolerance, name
        seconds = [time_call(call, cupy.cuda.Device().synchronize) for call in calls]
        ratios.append(seconds[1] / seconds[0])
        arguments = ", ".join(
            [str(weight_shape)] * bool(weight_shape) + [f"{k}={v}" for k, v in options.items()]
        )
        times = " | ".join(f"{1e6 * each:.0f}" for each in seconds)
        print(
            f"| `{function}` {arguments} | {shape} {dtype} | {times} | {ratios[-1]:.1f} |",
            flush=True,
        )
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}")


if __name__ == "__main__":
    main()

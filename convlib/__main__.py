"""``python -m convlib``: print the available hardware, and run a self-test on each device."""

import sys
from collections.abc import Callable

import numpy as np

from . import __version__, conv2d, get_num_threads, grad, ndimage
from ._common.aliases import Array
from ._common.cache import clear_cache
from ._cpu.device import CPU
from ._cpu.runtime.openmp import has_openmp
from ._cuda import ALGORITHMS, Cuda, current_device


def _make_operands(dtype: str, tap_count: int = 3) -> list[Array]:
    """An input, a weight and a grad_output of small integers, on which every algorithm is exact."""
    rng, size = np.random.default_rng(0), 21 - tap_count
    shapes = [(2, 16, 20, 20), (24, 16, tap_count, tap_count), (2, 24, size, size)]
    return [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]


def _check_cpu() -> bool:
    x, w, _ = _make_operands("float32")
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    return np.array_equal(conv2d(x, w), np.einsum("nchwij,kcij->nkhw", windows, w))


def _run_passes(x: Array, w: Array, y: Array) -> list[Array]:
    return [conv2d(x, w), grad.conv2d_input(x.shape, w, y), grad.conv2d_weight(x, w.shape, y)]


def _run_filter(x: Array, *_others: Array) -> list[Array]:
    return [ndimage.sobel(x[0, 0])]


def _matches_cpu(gpu: Cuda, run: Callable[..., list[Array]], operands: list[Array]) -> bool:
    pairs = zip(run(*map(gpu.xp.asarray, operands)), run(*operands), strict=True)
    return all(np.array_equal(actual.get(), expected) for actual, expected in pairs)


def _check_gpu(gpu: Cuda) -> dict[str, bool]:
    """Whether each engine gives the CPU's results."""
    results = {"filter": _matches_cpu(gpu, _run_filter, _make_operands("float32"))}
    for gpu.forced_algorithm in ALGORITHMS:
        clear_cache()
        dtypes = ["float32", "float16"] if gpu.forced_algorithm == "dense" else ["float32"]
        cases = [
            _make_operands(dtype, 9 if gpu.forced_algorithm == "fft" else 3) for dtype in dtypes
        ]
        try:
            results[gpu.forced_algorithm] = all(
                _matches_cpu(gpu, _run_passes, case) for case in cases
            )
        except ImportError as error:  # Only long filters need cuFFT.
            print(f"check on cuda, {gpu.forced_algorithm}: skipped. {error}")
    gpu.forced_algorithm = None
    clear_cache()
    return results


def main() -> int:
    print(f"convlib {__version__} on NumPy {np.__version__}")
    print(f"instruction set: {CPU.instruction_set}")
    print(f"threads: {get_num_threads()}{'' if has_openmp else ' (built without OpenMP)'}")
    results = {"cpu": _check_cpu()}
    try:
        gpu = current_device()
    except RuntimeError as error:
        print(f"GPU: none. {error}")
    else:
        print(f"GPU: {gpu}")
        results |= {f"cuda, {name}": is_correct for name, is_correct in _check_gpu(gpu).items()}
    for name, is_correct in results.items():
        print(f"check on {name}: {'ok' if is_correct else 'WRONG RESULT'}")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())

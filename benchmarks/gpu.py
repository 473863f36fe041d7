"""Time convlib on CuPy arrays beside PyTorch with cuDNN in benchmark mode, on the same memory."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod
from typing import Any, NamedTuple

from .gpu_rows import MODES, Mode, list_rows, make_convlib_call
from .libraries import Call, make_torch_pass
from .report import format_row, format_summary
from .rows import Row
from .timing import Result

_MAX_SEARCHED_TAP_COUNT = 1000  # Above this, cuDNN's search for an algorithm takes minutes.
_REPETITION_COUNT = 5


class Machine(NamedTuple):
    """The device that holds the tensors, with its conversions."""

    device: str
    as_array: Callable[[Any], Any]  # a tensor as an array that convlib takes, without a copy
    as_tensor: Callable[[Any], Any]
    synchronize: Callable[[], None]


class Mismatch(NamedTuple):
    """Each library's relative error from float64, on a row where they differ from each other."""

    row: Row
    errors: dict[str, float]

    def __str__(self) -> str:
        errors = ", ".join(f"{name} by {error:.1e}" for name, error in self.errors.items())
        return f"{self.row}: the results differ. From float64, {errors}"

    def is_convlib_wrong(self, mode: Mode) -> bool:
        """Two results that are both within half the tolerance would agree."""
        return not self.errors["convlib"] <= mode.tolerance / 2


def _make_tensors(row: Row, mode: Mode, machine: Machine) -> list[Any]:
    """As `Row.operands`, but drawn on the device: the host would take a second for each row."""
    import torch

    layer, generator = row.layer, torch.Generator(machine.device).manual_seed(0)
    dtype = getattr(torch, mode.get_dtype(layer))
    draw = partial(torch.randn, generator=generator, dtype=dtype, device=machine.device)
    return [
        draw(shape)
        if row.layout == "first"
        else draw((shape[0], *shape[2:], shape[1])).movedim(-1, 1)
        for shape in (layer.input, layer.weight, layer.output)
    ]


def _time_first_call(mode: Mode, machine: Machine, row: Row) -> float:
    call = make_convlib_call(row, mode, *map(machine.as_array, _make_tensors(row, mode, machine)))
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    machine.synchronize()  # before the operands are freed
    return seconds


def _time_calls(call: Call, count: int, machine: Machine) -> float:
    """Seconds per call over `count` calls: the longer of the host's time and the GPU's."""
    machine.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    machine.synchronize()
    return (time.perf_counter() - start) / count


def _compute_relative_error(result: Any, reference: Any) -> float:
    import torch

    wide = torch.promote_types(reference.dtype, torch.float32)
    return float((result.to(wide) - reference.to(wide)).norm() / reference.to(wide).norm())


def _find_mismatch(
    row: Row, mode: Mode, tensors: list[Any], results: dict[str, Any]
) -> Mismatch | None:
    import torch

    if _compute_relative_error(results["convlib"], results["cudnn"]) <= mode.tolerance:
        return None
    wide = torch.promote_types(tensors[0].dtype, torch.float64)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        exact = make_torch_pass(row, *[tensor.detach().to(wide) for tensor in tensors])().detach()
    return Mismatch(
        row, {name: _compute_relative_error(result, exact) for name, result in results.items()}
    )


def time_rows(
    rows: Sequence[Row], mode: Mode, machine: Machine, budget: float
) -> Iterator[Result | Mismatch]:
    """Time each row for `budget` seconds, unless convlib's result is wrong."""
    import torch

    for row in rows:
        is_searched = prod(row.layer.weight[2:]) <= _MAX_SEARCHED_TAP_COUNT
        is_tf32 = mode.precision == "tf32"
        with torch.backends.cudnn.flags(enabled=True, benchmark=is_searched, allow_tf32=is_tf32):
            tensors = _make_tensors(row, mode, machine)
            calls = {"convlib": make_convlib_call(row, mode, *map(machine.as_array, tensors))}
            calls["cudnn"] = make_torch_pass(row, *[tensor.detach() for tensor in tensors])
            results = {"convlib": machine.as_tensor(calls["convlib"]()), "cudnn": calls["cudnn"]()}
            mismatch = _find_mismatch(row, mode, tensors, results)
            del results
            if mismatch:
                yield mismatch
                if mismatch.is_convlib_wrong(mode):
                    continue
            counts = {
                name: int(budget / _REPETITION_COUNT / _time_calls(call, 2, machine)) + 1
                for name, call in calls.items()
            }
            # The libraries alternate, so that a change of clock speed affects both.
            repetitions = [
                {name: _time_calls(call, counts[name], machine) for name, call in calls.items()}
                for _ in range(_REPETITION_COUNT)
            ]
        yield Result(row, {name: statistics.median(t[name] for t in repetitions) for name in calls})


def _open_gpu() -> Machine:
    import cupy
    import torch

    print(
        f"{torch.cuda.get_device_name()}, CuPy {cupy.__version__}, PyTorch {torch.__version__}, "
        f"cuDNN {torch.backends.cudnn.version()}"
    )
    return Machine("cuda", cupy.from_dlpack, torch.from_dlpack, torch.cuda.synchronize)


def _time_modes(modes: dict[str, list[Row]], machine: Machine, budget: float) -> bool:
    """Returns whether all of convlib's results were right."""
    tables, is_right = [], True
    for name, rows in modes.items():
        # NVRTC releases the GIL, so threads compile the kernels in parallel.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            slowest = max(pool.map(partial(_time_first_call, MODES[name], machine), rows))
        results, mismatches = [], []
        for outcome in time_rows(rows, MODES[name], machine, budget):
            if isinstance(outcome, Mismatch):
                is_convlib_wrong = outcome.is_convlib_wrong(MODES[name])
                is_right &= not is_convlib_wrong
                mismatches.append(
                    f"{outcome}. convlib is {'WRONG' if is_convlib_wrong else 'right'}."
                )
                print(mismatches[-1], flush=True)
            else:
                results.append(outcome)
                print(f"[{name} {len(results):3}/{len(rows)}] {format_row(outcome)}", flush=True)
        heading = f"cuDNN's time over convlib's, in {name} (slowest first call: {slowest:.1f} s):"
        tables += [f"\n{heading}\n\n{format_summary(results)}"] if results else []
        tables += mismatches
    print(*tables, sep="\n")
    return is_right


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex on family/name/pass/layout")
    parser.add_argument("--mode", choices=MODES, action="append", help="all three by default")
    parser.add_argument("--seconds", type=float, default=0.05, help="for each timing")
    parser.add_argument("--held-out", action="store_true", help="layers that nothing was fitted to")
    options = parser.parse_args(arguments)
    modes = {
        name: rows
        for name in options.mode or MODES
        if (rows := list_rows(name, options.filter, options.held_out))
    }
    if not modes:
        parser.error(f"no row matches {options.filter!r}")
    try:
        machine = _open_gpu()
    except (ImportError, RuntimeError, AssertionError) as error:
        parser.error(f"this needs CuPy, PyTorch built with CUDA, and a GPU: {error}")
    return int(not _time_modes(modes, machine, options.seconds))


if __name__ == "__main__":
    sys.exit(main())

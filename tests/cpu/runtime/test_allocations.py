"""Each allocation of a call fails in turn. `out` must be either unchanged or correct."""

import ctypes
import os
import platform
import shutil
import subprocess
import traceback
from pathlib import Path

import numpy as np
import pytest

import convlib
from convlib._common.epilogue import Epilogue
from convlib._common.geometry import Axis, Geometry
from convlib._common.problem import Primitive, Problem
from convlib._cpu.device import CPU
from convlib._cpu.fft import costs
from convlib._cpu.rewrites.split_taps import SplitTaps
from convlib._rewrites.rewrite import plan_rewrite

from ...backends import CPU_BACKENDS
from ...checker import assert_accurate, draw_array, make_layer, widen
from ...processes import capture_stdout

SIGNAL = make_layer((1, 1, 20_000), (1, 1, 200), padding=100, mode="reflect")
SPARSE = make_layer((2, 2, 5000), (2, 1, 80), 3, 50, 2, groups=2)
IMAGE = make_layer((2, 8, 40, 44), (8, 8, 5, 5), padding=2, mode="reflect")
STRIDED = make_layer((1, 2, 4096), (256, 2, 64), 8, 32, mode="reflect")
CASES = {
    "fft": ("fft", SIGNAL, "forward", "float32"),
    "fft, weight gradient": ("fft", SIGNAL, "weight", "float32"),
    "fft, borders": ("fft", SIGNAL, "input", "float32"),
    "fft, float16 borders": ("fft", SIGNAL, "input", "float16"),
    "fft, complex": ("fft", SPARSE, "forward", "complex64"),
    "fft, strided gradient": ("fft", SPARSE, "input", "float64"),
    "borders": ("stencil", IMAGE, "input", "float32"),
    "complex borders": ("winograd", IMAGE, "input", "complex64"),
    "phases as filters": ("dense", STRIDED, "input", "float32"),
    "float16 borders": ("dense", IMAGE, "input", "float16"),
    "complex weight gradient": ("dense", IMAGE, "weight", "complex64"),
}
OUT_UNCHANGED, RECOVERED, NO_FAILURE = 10, 11, 12


def run_with_allocation_limit(run, out, expected, allocation_limit):
    """Return the outcome of `run` when all allocations after `allocation_limit` fail."""
    remaining_allocations, failure_count = (
        ctypes.c_long.in_dll(ctypes.CDLL(None), name)
        for name in ("remaining_allocations", "failure_count")
    )
    initial = out.copy()
    try:
        remaining_allocations.value = allocation_limit
        run()
        outcome = RECOVERED if failure_count.value else NO_FAILURE
    except MemoryError:
        outcome = OUT_UNCHANGED
    finally:
        remaining_allocations.value = -1
    if outcome == OUT_UNCHANGED:
        np.testing.assert_array_equal(out, initial)
        run()
    assert_accurate(out, expected)
    return outcome


def fail_each_allocation(run, out, expected):
    """Return how many attempts left `out` unchanged, and how many recovered from the failure.

    Each attempt runs in a forked child, so that it finds no workspace cached by an earlier one.
    """
    np.setbufsize(64)  # NumPy 2.4 crashes if it cannot allocate a ufunc's buffer.
    outcomes = []
    while NO_FAILURE not in outcomes:
        if os.fork() == 0:
            try:
                os._exit(run_with_allocation_limit(run, out, expected, len(outcomes)))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        outcomes.append(os.waitstatus_to_exitcode(os.wait()[1]))
        assert outcomes[-1] in (OUT_UNCHANGED, RECOVERED, NO_FAILURE), outcomes
    return outcomes.count(OUT_UNCHANGED), outcomes.count(RECOVERED)


def check_case(name):
    """The call adds to `out`, so an element that is written twice is detected."""
    algorithm, layer_config, pass_kind, dtype = CASES[name]
    costs._MAX_BLOCK_BYTES = CPU.border_bytes = 16 << 10  # A small layer then has several blocks.
    rng = np.random.default_rng(0)
    first, second, out = (
        draw_array(rng, shape, dtype) for shape in layer_config.get_shapes(pass_kind)
    )
    first[..., 100:110] *= 1000  # The error checks then reject some outputs.
    expected = layer_config.compute_expected(pass_kind, first, second) + widen(out)
    accumulate_options = (
        {"residual": out} if layer_config.has_epilogue(pass_kind) else {"accumulate": True}
    )
    function, arguments, options = layer_config.make_call(
        pass_kind, first, second, out=out, **accumulate_options
    )
    with CPU_BACKENDS[-1].force_algorithm(algorithm):
        assert convlib.explain(function, *arguments, **options).algorithm == algorithm
        return fail_each_allocation(lambda: function(*arguments, **options), out, expected)


def check_split_taps():
    """The planner splits only very large filters, so the kernel is built directly."""
    layer_config, rng = make_layer((1, 1, 3000), (1, 1, 2049)), np.random.default_rng(0)
    x, y, out = (draw_array(rng, shape, "float32") for shape in layer_config.get_shapes("weight"))
    geometry = Geometry(1, 1, 1, 1, (Axis(3000, 952, 2049),))
    problem = Problem(Primitive.WEIGHT_GRADIENT, geometry, out.dtype, "auto", False, False)
    with CPU_BACKENDS[-1].force_algorithm("fft"):
        kernel = plan_rewrite(CPU, SplitTaps(problem), CPU.plan)
    expected = layer_config.compute_expected("weight", x, y) + out
    return fail_each_allocation(
        lambda: kernel.run(x, y, out, Epilogue(residual=out), None), out, expected
    )


@pytest.fixture(scope="module")
def run_with_failing_malloc(tmp_path_factory):
    """A function that evaluates a call under failing_malloc.c, and returns its two counts."""
    if platform.libc_ver()[0] != "glibc" or not shutil.which("cc"):
        pytest.skip("needs glibc and a C compiler")
    library = tmp_path_factory.mktemp("failing_malloc") / "failing_malloc.so"
    source = Path(__file__).with_name("failing_malloc.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)

    def run(call):
        code = f"from {__name__} import *; print(*{call})"
        environment = {"LD_PRELOAD": str(library), "PYTHONPATH": str(source.parents[3])}
        return map(int, capture_stdout(code, OMP_NUM_THREADS="1", **environment).split())

    return run


@pytest.mark.parametrize("name", CASES)
def test_allocation_failure_leaves_out_unchanged_or_correct(run_with_failing_malloc, name):
    unchanged_count, recovered_count = run_with_failing_malloc(f"check_case({name!r})")
    algorithm, _, pass_kind, _ = CASES[name]
    assert unchanged_count
    assert recovered_count or algorithm != "fft" or pass_kind == "weight"


def test_split_taps_writes_no_partial_result_on_allocation_failure(run_with_failing_malloc):
    unchanged_count, _ = run_with_failing_malloc("check_split_taps()")
    assert unchanged_count

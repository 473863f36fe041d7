"""Tests of the micro-kernels at their edge sizes, on small integers so that results are exact."""

import runpy
import subprocess
import sys
import sysconfig
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from convlib._cpu.runtime import openmp

ROOT = Path(__file__).parents[3]
INSTRUCTION_SETS = [name for name in openmp.list_instruction_sets() if not name.endswith("bf16")]
INPUT, FILTER, OUTPUT = range(3)  # `TransformKind` in toom_cook.pxd
pytest.importorskip("Cython")
pytestmark = pytest.mark.xdist_group("micro")  # One process builds the harnesses.


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((name, bits), id=f"{name}-{bits}", marks=[pytest.mark.sweep] * is_sweep)
        for name in INSTRUCTION_SETS
        for bits in (32, 64)
        for is_sweep in [(name, bits) != (INSTRUCTION_SETS[-1], 32)]
    ],
)
def micro(request, tmp_path_factory):
    """harness.pyx, compiled for one instruction set and scalar type."""
    name, bits = request.param
    setup, directory = runpy.run_path(str(ROOT / "setup.py")), tmp_path_factory.mktemp("harness")
    source, library = directory / "harness.c", directory / "harness.so"
    cython = [sys.executable, "-m", "cython", "-3", "-I.", "-Xcdivision=True", "-o", source]
    subprocess.run([*cython, Path(__file__).with_name("harness.pyx")], check=True, cwd=ROOT)
    flags = [*setup["FLAGS"], *setup["KERNEL_FLAGS"], *setup["INSTRUCTION_SETS"][name], "-w"]
    includes = [ROOT / "convlib", np.get_include(), sysconfig.get_path("include")]
    flags += [f"-DSCALAR_BITS={bits}", *[f"-I{path}" for path in includes]]
    link = sysconfig.get_config_var("LDSHARED").split()
    subprocess.run([*link, "-fPIC", *flags, source, "-o", library], check=True)
    module = module_from_spec(
        spec_from_loader("harness", ExtensionFileLoader("harness", str(library)))
    )
    module.__spec__.loader.exec_module(module)
    rng = np.random.default_rng(0)
    module.draw_integers = lambda *shape: rng.integers(-4, 5, shape).astype(f"float{bits}")
    return module


def test_gemm_is_exact_at_edge_sizes(micro):
    lanes, max_width = micro.lanes, micro.panel_vectors * micro.lanes
    widths = {1, *[n + e for n in range(lanes, max_width + 1, lanes) for e in (-1, 0, 1)]} - {
        max_width + 1
    }
    for rows, width, reduction_size, accumulates, has_epilogue in product(
        range(1, 20), widths, (1, 2, 7, 256), (False, True), (False, True)
    ):
        source, panel, bias = (
            micro.draw_integers(rows, reduction_size + 3),
            micro.draw_integers(reduction_size, max_width),
            micro.draw_integers(max_width),
        )
        outputs, residual = micro.draw_integers(2, rows + 1, max_width + 1)
        row_offsets = np.arange(rows)[:, None] * [reduction_size + 3, max_width + 1]
        expected = outputs.copy()
        expected_tile = expected[:rows, :width]
        expected_tile[...] = accumulates * expected_tile + source[:, 3:] @ panel[:, :width]
        if has_epilogue:
            expected_tile[...] = np.maximum(
                expected_tile + bias[:width] + 2 * residual[:rows, :width], 0
            )
        k_offsets, bias, has_pairs = (
            np.arange(reduction_size) + 3,
            bias if has_epilogue else None,
            reduction_size % 2 == 0,
        )
        micro.call_gemm(
            source,
            row_offsets,
            k_offsets,
            panel,
            width,
            outputs,
            accumulates,
            bias,
            residual,
            has_pairs,
        )
        np.testing.assert_array_equal(outputs, expected, f"{rows} x {width} x {reduction_size}")


def test_dot_products_are_exact_at_edge_sizes(micro):
    lanes = micro.lanes
    for rows, filters, channels, accumulates in product(
        range(1, 18), range(1, lanes // 2 + 1), (lanes, lanes + 1, 3 * lanes - 1), (False, True)
    ):
        source, panel = (
            micro.draw_integers(rows, 2 * channels),
            micro.draw_integers(filters, 2 * channels),
        )
        outputs, row_offsets = (
            micro.draw_integers(rows, lanes),
            np.arange(rows)[:, None] * [2 * channels, lanes],
        )
        expected = accumulates * outputs + np.pad(source @ panel.T, ((0, 0), (0, lanes - filters)))
        k_offsets = np.arange(2 * channels)
        micro.call_gemm(
            source,
            row_offsets,
            k_offsets,
            panel,
            filters,
            outputs,
            accumulates,
            None,
            None,
            False,
            channels,
        )
        np.testing.assert_array_equal(outputs, expected)


def generate_strips(micro):
    """Yield each strip size with a source and its windows, indexed as [tap][row][lane]."""
    sizes = range(1, micro.max_strip_rows + 1), range(1, 8), {1, micro.lanes - 1, micro.lanes}
    for rows, taps, width in product(*sizes):
        source = micro.draw_integers(rows + taps + 2, micro.lanes)
        yield rows, taps, width, source, np.stack([source[t : t + rows] for t in range(taps)])


@pytest.mark.parametrize("has_channel_lanes", [False, True])
def test_stencil_is_exact_at_edge_sizes(micro, has_channel_lanes):
    for rows, taps, width, source, windows in generate_strips(micro):
        weights, (outputs, residual) = (
            micro.draw_integers(taps, micro.lanes),
            micro.draw_integers(2, rows, micro.lanes),
        )
        bias, weight_lanes = (
            micro.draw_integers(micro.lanes),
            slice(None if has_channel_lanes else 1),
        )
        expected = outputs.copy()
        total = (
            (windows * weights[:, None, weight_lanes]).sum(0) + bias[weight_lanes] + 2 * residual
        )
        expected[:, :width] = np.maximum(total, 0)[:, :width]
        micro.call_stencil(
            source, weights, outputs, width, has_channel_lanes, False, bias, residual
        )
        np.testing.assert_array_equal(outputs, expected)


@pytest.mark.parametrize("has_channel_lanes", [False, True])
def test_stencil_weight_gradient_ignores_unused_lanes(micro, has_channel_lanes):
    for rows, taps, width, source, windows in generate_strips(micro):
        grad_output, weights = (
            micro.draw_integers(rows, micro.lanes),
            0 * micro.draw_integers(taps, micro.lanes),
        )
        grad_output[:, width:] = np.nan
        micro.call_stencil(source, weights, grad_output, width, has_channel_lanes, True, None, None)
        np.testing.assert_array_equal(weights, np.nan_to_num((windows * grad_output).sum(1)))


@pytest.mark.parametrize("points", [4, 5, 6, 8])
def test_toom_cook_transforms_compose_to_a_correlation(micro, points):
    for taps in range(OUTPUT, points):
        outputs = points - taps + 1
        x, w, y, u, v = (
            micro.draw_integers(n, micro.lanes) for n in (points, taps, outputs, points, points)
        )
        micro.call_transform(INPUT, points, 0, False, x, u)
        micro.call_transform(FILTER, points, taps, True, w, v)
        micro.call_transform(OUTPUT, points, outputs, False, u * v, y)
        expected = [(x[i : i + taps] * w).sum(0) for i in range(outputs)]
        np.testing.assert_allclose(y, expected, 0, 2000 * np.finfo(y.dtype).eps)

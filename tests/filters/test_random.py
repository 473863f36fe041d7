"""Random calls compared with SciPy: every mode, origin, axis, dtype and view, and large kernels."""

from unittest.mock import patch
from zlib import crc32

import numpy as np
import pytest

from ..backends import GPU_BACKENDS
from ..call.test_edges import copy_with_guard_pages
from .cases import (
    NDIMAGE_FUNCTIONS,
    SIGNAL_FUNCTIONS,
    UPFIRDN_MODES,
    FilterCase,
    check_image,
    check_signal,
    draw_array,
    make_image_case,
    make_signal_case,
)
from .code_paths import CODE_PATHS

BATCHES = [0, pytest.param(1, marks=pytest.mark.sweep), pytest.param(2, marks=pytest.mark.sweep)]


def make_rng(*seed_parts):
    return np.random.default_rng(crc32(repr(seed_parts).encode()))


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("code_path", CODE_PATHS)
def test_random_calls_match_scipy(code_path, batch):
    rng = make_rng(code_path, batch)
    with CODE_PATHS[code_path]():
        for name in NDIMAGE_FUNCTIONS * 15:
            check_image(make_image_case(rng, name), rng, use_output_views=True)
        for name in SIGNAL_FUNCTIONS * 20:
            check_signal(make_signal_case(rng, name))


def test_small_tiles_access_only_array_memory(cpu):
    rng = make_rng(cpu.name)
    slowdowns = {4000: 1, 40000: 30, 8 << 20: 1e3}  # These costs favor the smallest tiles.
    with patch("convlib._filters.tiles._SLOWDOWN_BY_WORKSPACE_BYTES", slowdowns):
        for name in NDIMAGE_FUNCTIONS * 8:
            case = make_image_case(rng, name, ranks=(1, 2, 2, 3, 3, 4), max_elements=20000)
            x = copy_with_guard_pages(case.operands[0], rng.random() < 0.5, "contiguous")
            check_image(case._replace(operands=(x, *case.operands[1:])), rng)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("mode", UPFIRDN_MODES[:5])
def test_upfirdn_with_nonfinite_input_and_many_phases_matches_scipy(rng, mode, value):
    x, h = rng.standard_normal((2, 40, 3), "float32"), rng.standard_normal(3 * 70)
    x[0, 1, 2] = x[1, 20:23, 0] = value
    check_signal(
        FilterCase("signal", "upfirdn", (h, x), {"up": 70, "down": 9, "axis": 1, "mode": mode})
    )


@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
@pytest.mark.parametrize("dtype", ["int16", "complex64"])
@pytest.mark.parametrize(
    ("shape1", "shape2", "modes"),
    [
        ((0, 3), (2, 2), ["full", "same"]),
        ((0, 0), (2, 3), ["full", "same", "valid"]),
        ((3, 3), (0, 2), ["full", "same", "valid"]),
        ((0, 3), (0, 2), ["same", "valid"]),
    ],
)
def test_2d_convolution_of_empty_operand_matches_scipy(rng, name, dtype, shape1, shape2, modes):
    operands = tuple(draw_array(rng, shape, np.dtype(dtype)) for shape in (shape1, shape2))
    for mode in modes:
        check_signal(FilterCase("signal", name, operands, {"mode": mode, "fillvalue": 2}))


@pytest.mark.parametrize("name", ["correlate", "convolve", "correlate1d", "convolve1d"])
@pytest.mark.parametrize(
    "weights",
    [[1, 2, np.nan], [1, np.nan, 1], [2, np.nan], [1, 3, 2, np.nan, -1], [1j, 2, np.nan]],
)
def test_nan_weights_match_scipy(name, weights):
    case = FilterCase("ndimage", name, (np.arange(7.0) ** 2, np.array(weights)), {})
    np.testing.assert_array_equal(case.run(), case.run_scipy(*case.operands))


def test_gaussian_filter_accepts_float_zero_order(rng):
    case = FilterCase(
        "ndimage", "gaussian_filter", (rng.random((9, 9)),), {"sigma": 1, "order": 0.0}
    )
    np.testing.assert_allclose(case.run(), case.compute_expected(), 1e-14)


@pytest.mark.sweep
@pytest.mark.parametrize("gpu", GPU_BACKENDS, ids=lambda backend: backend.name)
def test_signal_with_nan_input_matches_scipy_on_gpu(gpu):
    x, h = np.where(np.arange(9) == 6, np.nan, 2), np.arange(24.0)
    with gpu.activate():
        for name, operands, options in (("upfirdn", (h, x), {"up": 12}), ("convolve", (x, x), {})):
            case = FilterCase("signal", name, operands, options)
            np.testing.assert_allclose(gpu.get(case.run(gpu.put)), case.compute_expected())


@pytest.mark.sweep
@pytest.mark.parametrize("gpu", GPU_BACKENDS, ids=lambda backend: backend.name)
def test_random_calls_match_scipy_on_gpu(gpu):
    rng = make_rng()
    with gpu.activate():
        for name in NDIMAGE_FUNCTIONS * 3:
            check_image(make_image_case(rng, name, max_elements=150), rng, gpu.put, gpu.get)
        for name in SIGNAL_FUNCTIONS * 3:
            check_signal(make_signal_case(rng, name, max_elements=150), gpu.put, gpu.get)

"""The filters' GPU code paths: the fused separable kernel, and the upload of weights."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from convlib import ndimage, signal
from convlib._cuda import current_device

from ..backends import EMULATED

MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
FILTERS = {
    "gaussian_filter": {"sigma": 1.7},
    "gaussian_filter1d": {"sigma": 2.2, "axis": 0, "order": 1},
    "uniform_filter": {"size": 4, "origin": 1},
    "sobel": {"axis": 0},
    "laplace": {},
    "gaussian_laplace": {"sigma": 1.1},
    "gaussian_gradient_magnitude": {"sigma": 0.9},
}


def list_launches(call):
    EMULATED.cupy.launched.clear()
    call()
    return list(EMULATED.cupy.launched)


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
@pytest.mark.parametrize("shape", [(37, 70), (14, 19, 21), (33, 30, 3)], ids=str)
def test_separable_filters_match_scipy(gpu, name, dtype, shape):
    rng = np.random.default_rng(0)
    image = (rng.random(shape) * 255).astype(dtype)
    for mode in MODES:
        options = FILTERS[name] | {"mode": mode, "cval": 7.0}
        options |= {"axes": (0, 1)} if shape[-1] == 3 and "axis" not in options else {}
        actual = gpu.get(getattr(ndimage, name)(gpu.put(image), **options))
        expected = getattr(ndimage, name)(image.astype("float64"), **options)
        assert_allclose(
            expected, getattr(scipy.ndimage, name)(image.astype("float64"), **options), atol=1e-9
        )
        if dtype == "uint8":
            assert abs(actual - expected.clip(0, 255)).max() <= 0.501
        else:
            assert_allclose(
                actual, expected, 0, 8 * np.finfo(dtype).eps * max(abs(expected).max(), 255)
            )


@given(st.integers(0, 2**32))
def test_separable_filters_accept_any_strides_and_sizes(seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(2, 5)
    shape = [*rng.integers(1, 4, rank - 2), *rng.integers(12, 70, 2)]
    order, slices = (
        rng.permutation(rank),
        [slice(None, None, n) for n in rng.choice([1, -1, 2], rank)],
    )
    image = rng.standard_normal(shape, "float32")
    sigmas, mode = rng.choice([0, 0.6, 2, 7], rank), MODES[rng.integers(5)]
    with EMULATED.activate():
        view = EMULATED.put(image)[tuple(slices)].transpose(order)
        actual = EMULATED.get(ndimage.gaussian_filter(view, sigmas, mode=mode, cval=2))
    view = image[tuple(slices)].transpose(order)
    assert_allclose(actual, scipy.ndimage.gaussian_filter(view, sigmas, mode=mode, cval=2), 0, 3e-6)


def test_a_2d_gaussian_is_one_launch_of_one_variant_for_every_sigma():
    with EMULATED.activate():
        image, device = EMULATED.put(np.ones((60, 80), "float32")), current_device()
        ndimage.gaussian_filter(image, 1)
        variant_count = len(device._kernels)
        for sigma in (0.7, 2, 4.5):
            assert list_launches(lambda: ndimage.gaussian_filter(image, sigma)) == ["separable"]  # noqa: B023
        assert len(device._kernels) == variant_count


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_element_reaches_only_its_windows(gpu, value):
    image = np.ones((50, 60), "float32")
    image[20, 31] = value
    actual = gpu.get(ndimage.gaussian_filter(gpu.put(image), 1.3))
    assert_allclose(actual, scipy.ndimage.gaussian_filter(image, 1.3), 1e-6)


NINE_POINT_LAPLACIAN = (np.array([[1, 4, 1], [4, -20, 4], [1, 4, 1]]) / 6).tolist()
ZERO_SUM_FILTERS = {
    "laplace": lambda module, x: module.laplace(x),
    "sobel": lambda module, x: module.sobel(x, 0),
    "gaussian_laplace": lambda module, x: module.gaussian_laplace(x, 2),
    "correlate": lambda module, x: module.correlate(x, NINE_POINT_LAPLACIAN),
}
PRESSURE = (101325 + np.random.default_rng(0).standard_normal((40, 50))).astype("float32")


@pytest.mark.parametrize("name", ZERO_SUM_FILTERS)
def test_an_offset_costs_no_accuracy_under_weights_that_sum_to_zero(gpu, name):
    actual = gpu.get(ZERO_SUM_FILTERS[name](ndimage, gpu.put(PRESSURE)))
    expected = ZERO_SUM_FILTERS[name](scipy.ndimage, PRESSURE.astype("float64"))
    assert actual.dtype == "float32"
    assert np.linalg.norm(actual - expected) < 1e-7 * np.linalg.norm(expected)


def test_an_offset_costs_upfirdn_no_accuracy_under_taps_that_sum_to_zero(gpu):
    taps = np.array([0.3, -0.6, 0.3], "float32")
    actual = gpu.get(signal.upfirdn(gpu.put(taps), gpu.put(PRESSURE), mode="edge"))
    expected = scipy.signal.upfirdn(taps, PRESSURE.astype("float64"), mode="edge")
    assert np.linalg.norm(actual - expected) < 1e-7 * np.linalg.norm(expected)


@pytest.mark.parametrize("size", [3, 45, 190], ids=["one launch", "three launches", "a transfer"])
def test_upload_preserves_the_weights(gpu, size):
    weights = np.random.default_rng(0).standard_normal((size, 1, size), "float32").T
    weights = np.broadcast_to(weights, (size, 2, size))
    assert_array_equal(gpu.get(current_device().plan_upload(weights)()), weights, strict=True)


def test_a_cached_plan_uploads_its_weights_in_every_call():
    """Memory that a plan retained could be read early by another stream, or freed under a graph."""
    with EMULATED.activate():
        image = EMULATED.put(np.ones((20, 30), "float32"))
        for _ in range(2):
            launches = list_launches(lambda: ndimage.correlate(image, [[1, 2], [3, 4]]))
        assert launches[0] == "upload"

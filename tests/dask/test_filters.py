"""`ndimage` on Dask arrays in any chunking, and through xarray."""

import numpy as np
import pytest

from convlib import ndimage, signal

from ..filters.cases import NDIMAGE_FUNCTIONS, check_image, make_image_case, scipy
from .test_calls import chunk_randomly, compute_checked, da


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.sweep)])
def test_ndimage_functions_match_scipy_for_any_chunking(seed):
    rng = np.random.default_rng(seed)
    for name in NDIMAGE_FUNCTIONS * 5:
        case = make_image_case(rng, name, max_elements=1500)

        def put(array, image=case.operands[0]):
            return chunk_randomly(rng, array, 8) if array is image else array

        check_image(case, rng, put, compute_checked)


@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_skip_nan_preserves_chunks_and_matches_in_memory_call(rng, mode):
    x = np.where(rng.random((30, 40)) < 0.6, np.nan, rng.random((30, 40)))
    lazy = da.from_array(x, (7, 16))
    result = ndimage.gaussian_filter(lazy, 2, mode=mode, skip_nan=True)
    assert result.chunks == lazy.chunks
    expected = ndimage.gaussian_filter(x, 2, mode=mode, skip_nan=True)
    np.testing.assert_allclose(compute_checked(result), expected, 1e-13)


def test_different_calls_have_different_keys():
    x = da.ones(9, chunks=3)
    calls = [([1, 2], {}), ([1, 3], {}), ([1, 2], {"output": "f4"}), ([1, 2], {"skip_nan": True})]
    calls += [([1, 2], {"mode": "constant", "cval": cval}) for cval in (1, 2)]
    names = {ndimage.correlate1d(x, weights, **options).name for weights, options in calls * 2}
    assert len(names) == len(calls)


@pytest.mark.parametrize("name", ["correlate", "convolve"])
def test_weights_and_their_transpose_have_different_keys(rng, name):
    x, weights = rng.random((20, 20)), rng.standard_normal((3, 3))
    views = [weights, weights.T, weights[::-1], weights.reshape(1, 9), weights.reshape(9, 1)]
    results = da.compute(*[getattr(ndimage, name)(da.from_array(x, 10), w) for w in views])
    for actual, view in zip(results, views, strict=True):
        np.testing.assert_allclose(actual, getattr(scipy.ndimage, name)(x, view), atol=1e-14)


def test_unsupported_lazy_arguments_raise():
    x = da.ones(9, chunks=3)
    with pytest.raises(TypeError, match="store"):
        ndimage.sobel(x, output=np.empty(9))
    with pytest.raises(TypeError, match=r"weights\.compute"):
        ndimage.correlate(np.ones(9), x)
    with pytest.raises(TypeError, match=r"in1\.compute"):
        signal.convolve(x, [1])
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        ndimage.sobel(x[x > 0])
    with pytest.raises(ValueError, match=r"2\*\*53"):
        ndimage.sobel(x.astype(int) * 2**60).compute()


def test_gaussian_filter_accepts_xarray_data(rng):
    xarray = pytest.importorskip("xarray")
    field = xarray.DataArray(rng.random((3, 20, 30)), dims=("time", "y", "x"))
    options = {"sigma": 2, "axes": (1, 2)}
    expected = ndimage.gaussian_filter(field.values, **options)
    np.testing.assert_array_equal(ndimage.gaussian_filter(field, **options), expected)
    for array in (field, field.chunk(y=7, x=11)):
        result = xarray.apply_ufunc(ndimage.gaussian_filter, array, kwargs=options, dask="allowed")
        assert (result.dims, result.chunks) == (array.dims, array.chunks)
        np.testing.assert_allclose(result, expected, 1e-13)
    with pytest.raises(TypeError, match="apply_ufunc"):
        ndimage.gaussian_filter(field.chunk(y=7), **options)

"""Arrays of one size class share a program, and arrays of all sizes share the work on weights."""

from unittest.mock import patch

import numpy as np
import pytest

from convlib import ndimage, signal
from convlib._common.cache import clear_cache
from convlib._filters import calls, program

scipy_ndimage = pytest.importorskip("scipy.ndimage")

FILTERS = {
    "gaussian_filter": (1.5,),
    "gaussian_laplace": (1.0,),
    "uniform_filter": (9,),
    "sobel": (),
}


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("shape", [(5000,), (70, 700), (40, 50, 45), (90, 100, 3)])
def test_crops_match_scipy_and_do_not_depend_on_earlier_calls(name, shape):
    rng = np.random.default_rng(0)
    array, arguments = rng.standard_normal(shape), FILTERS[name]
    crops = [array[tuple(slice(n - rng.integers(n // 3 + 1)) for n in shape)] for _ in range(6)]
    crops += [crops[0].copy(), np.asfortranarray(crops[0]), crops[0][::-1]]
    clear_cache()
    results = [getattr(ndimage, name)(crop, *arguments) for crop in crops]
    for crop, result in zip(crops, results, strict=True):
        expected = getattr(scipy_ndimage, name)(crop, *arguments)
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-13)
        clear_cache()
        assert getattr(ndimage, name)(crop, *arguments).tobytes() == result.tobytes()


@pytest.mark.parametrize(
    "run_filter",
    [
        lambda n: ndimage.gaussian_filter(np.ones((n - 20, n)), 2),
        lambda n: signal.convolve(np.ones(n), np.arange(9.0), "same"),
    ],
)
def test_sizes_of_one_class_share_weights_and_program(run_filter):
    clear_cache()
    with (
        patch.object(calls, "resolve_precision", wraps=calls.resolve_precision) as weight_spy,
        patch.object(program, "choose_tiling", wraps=program.choose_tiling) as program_spy,
    ):
        for size in range(97, 113):
            run_filter(size)
    assert (weight_spy.call_count, program_spy.call_count) == (1, 1)


def test_sigmas_of_one_radius_share_a_program():
    clear_cache()
    image = np.random.default_rng(0).standard_normal((30, 40))
    with patch.object(program, "choose_tiling", wraps=program.choose_tiling) as spy:
        for sigma in (1.9, 2.0, 2.1):
            expected = scipy_ndimage.gaussian_filter(image, sigma)
            np.testing.assert_allclose(ndimage.gaussian_filter(image, sigma), expected, atol=1e-14)
    assert spy.call_count == 1


def test_weights_that_change_in_place_are_prepared_again():
    weights = np.array([1.0, 2.0, 3.0])
    for length in (20, 21, 22):
        x = np.arange(float(length))
        assert (signal.convolve(x, weights) == np.convolve(x, weights)).all()
        assert (ndimage.correlate1d(x, weights) == scipy_ndimage.correlate1d(x, weights)).all()
        weights += 1

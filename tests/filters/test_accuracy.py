"""Floating-point results are as accurate as SciPy's, on offset, constant and extreme data.

The expected values are computed with 100-digit decimals.
"""

from collections.abc import Callable
from decimal import Decimal, localcontext
from functools import reduce
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import convlib
from convlib import ndimage

from .cases import MODES, scipy

PAD_MODES = dict(zip(MODES, ["symmetric", "constant", "edge", "reflect", "wrap"], strict=True))
NODATA = float(np.finfo("float32").min)
NINE_POINT = np.array([[1, 4, 1], [4, -20, 4], [1, 4, 1]]) / 6
SOBEL = np.outer([1, 2, 1], [1, 0, -1]) / 4


@pytest.fixture(autouse=True)
def _decimal_precision():
    with localcontext() as context:
        context.prec = 100
        yield


def to_decimal(array):
    return np.frompyfunc(Decimal, 1, 1)(np.asarray(array, float))


def correlate_exactly(x, weights, mode=None):
    """Correlates arrays of decimals. Without a `mode`, returns only the unpadded outputs."""
    if mode:
        x = np.pad(x, [(taps // 2, (taps - 1) // 2) for taps in weights.shape], PAD_MODES[mode])
    shape = np.subtract(x.shape, weights.shape) + 1
    return sum(
        weights[index] * x[tuple(map(slice, index, index + shape))]
        for index in np.ndindex(weights.shape)
    )


def make_gaussian(sigma, order):
    radius, sigma = int(4 * sigma + 0.5), Decimal(sigma)
    t = to_decimal(range(-radius, radius + 1)) / sigma
    gaussian = np.exp(-t * t / 2)
    return gaussian / gaussian.sum() * [1, t / sigma, (t * t - 1) / sigma**2][order]


def make_term(*axis_weights):
    """Returns the factors of a separable filter, given 1-D weights for each axis."""
    return list(
        np.ix_(
            *[
                weights if weights.dtype == object else to_decimal(weights)
                for weights in axis_weights
            ]
        )
    )


class ReferenceCall(NamedTuple):
    run: Callable  # called with the library (convlib or scipy) and the input
    terms: list  # lists of factors, in decimals
    mode: str | None = None
    is_magnitude: bool = False

    def __repr__(self):
        return f"factors of shapes {[[f.shape for f in term] for term in self.terms]}, {self.mode}"

    def compute_exactly(self, x, convert=np.positive):
        def apply_factor(values, factor):
            return correlate_exactly(values, convert(factor), self.mode)

        terms = [reduce(apply_factor, term, convert(to_decimal(x))) for term in self.terms]
        return np.sqrt(sum(term * term for term in terms)) if self.is_magnitude else sum(terms)


def compute_norm(values):
    return sum((values * values).ravel(), Decimal(0)).sqrt()


def assert_as_accurate_as_scipy(run, x, expected, magnitudes):
    """Asserts that convlib's L2 error is at most twice SciPy's.

    `magnitudes` is each output's sum(abs(x * w)) if the input has constant regions, and otherwise
    None. In such a region all outputs share one rounding error, which in SciPy's result may be zero
    by chance, so two units in the last place of a float64 accumulator are not counted.
    """
    with np.errstate(all="ignore"):
        actual, baseline = run(convlib, x), run(scipy, x)
    assert actual.dtype == baseline.dtype
    is_finite = np.isfinite(baseline)
    assert np.isfinite(actual[is_finite]).all()
    actual_error, baseline_error = (
        compute_norm(to_decimal(result[is_finite]) - expected[is_finite])
        for result in (actual, baseline)
    )
    bound = 2 * baseline_error
    if actual.dtype == np.float32:
        bound += Decimal("1e-7") * compute_norm(expected[is_finite])
    if magnitudes is not None:
        bound += compute_norm(magnitudes[is_finite]) / 2**51
    assert actual_error <= bound


def check_call(call, x, has_constant_regions):
    magnitudes = call.compute_exactly(x, np.abs) if has_constant_regions else None
    assert_as_accurate_as_scipy(call.run, x, call.compute_exactly(x), magnitudes)


generators = st.integers(0, 2**32).map(np.random.default_rng)


@st.composite
def arrays(draw, shape, dtype):
    """Draws an array, and returns it with whether it has constant regions."""
    kind = draw(st.sampled_from(["noise", "offset", "smooth", "constant", "nodata", "extreme"]))
    x = draw(generators).standard_normal(shape)
    offset = draw(st.sampled_from([0.2, 255, -101325, 1.7e9]))
    if kind == "smooth":
        x = scipy.ndimage.gaussian_filter(x, 3)
    if kind in ("offset", "smooth", "nodata"):
        x = offset * (1 + x / 2000)
    if kind == "nodata":
        x[(slice(None),) * draw(st.integers(0, len(shape) - 1)) + (slice(8),)] = NODATA
    elif kind == "constant":
        x[...] = draw(st.sampled_from([offset, NODATA]))
    elif kind == "extreme":
        x *= draw(st.sampled_from([1e-30, NODATA / 2])) / abs(x).max()
    order = draw(st.sampled_from("CF"))
    return x.astype(dtype, order), kind in ("constant", "nodata")


@st.composite
def kernels(draw, shapes):
    weights = draw(generators).standard_normal(draw(st.sampled_from(shapes)))
    return draw(
        st.sampled_from(
            [
                weights,
                weights - weights.mean(),
                weights - np.flip(weights),
                abs(weights) / abs(weights).sum(),
                *[NINE_POINT, SOBEL, SOBEL.T] * (weights.ndim == 2),
            ]
        )
    )


@st.composite
def image_calls(draw, name):
    mode, axis = draw(st.sampled_from(MODES)), draw(st.integers(0, 1))
    sigma, unit_weights = draw(st.sampled_from([0.7, 1.0, 2.0, 3.5])), np.ones(1)

    def make_axis_term(weights, other_weights):
        return make_term(*[weights, other_weights][:: 1 - 2 * axis])

    if name == "correlate":
        arguments = [draw(kernels([(3, 3), (2, 5), (9, 9)]))]
        terms = [[to_decimal(arguments[0])]]
    elif name == "correlate1d":
        arguments = [draw(kernels([(3,), (4,), (21,)])), axis]
        terms = [make_axis_term(arguments[0], unit_weights)]
    elif name == "gaussian_filter":
        arguments = [sigma, draw(st.tuples(*[st.integers(0, 2)] * 2))]
        terms = [make_term(*[make_gaussian(sigma, order) for order in arguments[1]])]
    elif name.startswith("gaussian"):
        arguments, gaussian = [sigma], make_gaussian(sigma, 0)
        derivative = make_gaussian(sigma, 2 if name == "gaussian_laplace" else 1)
        terms = [make_term(derivative, gaussian), make_term(gaussian, derivative)]
    elif name == "uniform_filter":
        arguments = [size := draw(st.sampled_from([3, 6, 11, 20]))]
        terms = [make_term(*[np.full(size, 1 / Decimal(size))] * 2)]
    elif name == "laplace":
        arguments, terms = [], [[to_decimal([[0, 1, 0], [1, -4, 1], [0, 1, 0]])]]
    else:
        smoothing = np.array([1, 2 if name == "sobel" else 1, 1])
        arguments, terms = [axis], [make_axis_term(np.array([-1, 0, 1]), smoothing)]

    def run(library, x):
        return getattr(library.ndimage, name)(x, *arguments, mode=mode)

    return ReferenceCall(run, terms, mode, name.endswith("magnitude"))


parametrize_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
IMAGE_FUNCTIONS = ["correlate", "correlate1d", "gaussian_filter", "gaussian_laplace", "laplace"]
IMAGE_FUNCTIONS += ["gaussian_gradient_magnitude", "uniform_filter", "sobel", "prewitt"]


@parametrize_dtype
@pytest.mark.parametrize("name", IMAGE_FUNCTIONS)
@given(data=st.data())
def test_ndimage_is_as_accurate_as_scipy(data, name, dtype):
    check_call(data.draw(image_calls(name)), *data.draw(arrays((22, 25), dtype)))


@parametrize_dtype
@pytest.mark.filterwarnings("ignore:Use of fft convolution")  # SciPy's FFT overflows on nodata.
@pytest.mark.parametrize("name", ["convolve", "fftconvolve", "oaconvolve", "convolve2d"])
@given(data=st.data())
def test_signal_convolution_is_as_accurate_as_scipy(data, name, dtype):
    weights = data.draw(kernels([(3, 3), (1, 8), (7, 7)])).astype(dtype)

    def run(library, x):
        return getattr(library.signal, name)(x, weights, "valid")

    check_call(
        ReferenceCall(run, [[to_decimal(np.flip(weights))]]), *data.draw(arrays((24, 27), dtype))
    )


@parametrize_dtype
@given(data=st.data(), up=st.integers(1, 3), down=st.integers(1, 4))
def test_upfirdn_is_as_accurate_as_scipy(data, up, down, dtype):
    h = data.draw(kernels([(7,), (24,)])).astype(dtype)
    x, has_constant_regions = data.draw(arrays((600,), dtype))
    upsampled = np.zeros((len(x) - 1) * up + 1)
    upsampled[::up] = x
    operands = to_decimal(upsampled), to_decimal(h)
    assert_as_accurate_as_scipy(
        lambda library, x: library.signal.upfirdn(h, x, up, down),
        x,
        np.convolve(*operands)[::down],
        np.convolve(*map(abs, operands))[::down] if has_constant_regions else None,
    )


@given(data=st.data(), rates=st.sampled_from([(2, 3), (3, 1), (160, 147)]))
def test_resample_poly_is_as_accurate_as_scipy(data, rates):
    x, _ = data.draw(arrays((200,), "float32"))
    expected = to_decimal(scipy.signal.resample_poly(x.astype(float), *rates))
    assert_as_accurate_as_scipy(
        lambda library, x: library.signal.resample_poly(x, *rates), x, expected, None
    )


@parametrize_dtype
@pytest.mark.parametrize("algorithm", ["stencil", "winograd", "fft"])
@pytest.mark.parametrize("name", ["ndimage.convolve", "signal.fftconvolve", "signal.convolve2d"])
def test_large_kernel_is_as_accurate_as_scipy(cpu, rng, name, algorithm, dtype):
    x = (101325 + 50 * rng.standard_normal((40, 44))).astype(dtype)
    weights = rng.standard_normal((25, 23))
    weights = (weights - weights.mean()).astype(dtype)
    module, function = name.split(".")
    mode = "reflect" if module == "ndimage" else None

    def run(library, x):
        return getattr(getattr(library, module), function)(x, weights, mode=mode or "valid")

    with cpu.force_algorithm(algorithm):
        check_call(ReferenceCall(run, [[to_decimal(np.flip(weights))]], mode), x, False)


@given(
    value=st.floats(width=32, allow_nan=False, allow_infinity=False),
    width=st.sampled_from([0.5, 1, 1.75, 2, 3.25, 10, 70]),
    mode=st.sampled_from(MODES),
    skip_nan=st.booleans(),
)
def test_float32_smoothing_preserves_constant(value, width, mode, skip_nan):
    x, options = np.full((9, 21), value, "float32"), {"mode": mode, "cval": value}
    assert_array_equal(ndimage.gaussian_filter(x, width, skip_nan=skip_nan, **options), x)
    assert_array_equal(ndimage.uniform_filter(x, int(8 * width), skip_nan=skip_nan, **options), x)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "complex128"])
@given(data=st.data(), taps=st.sampled_from([2, 3, 8, 41, 1001]), axis=st.integers(0, 1))
def test_antisymmetric_weights_give_zero_on_a_constant(data, taps, axis, dtype):
    value = data.draw(st.sampled_from([0.2, 255.1, np.finfo(dtype).min]))
    x = np.full((9, 21), value, dtype, data.draw(st.sampled_from("CF")))
    real, imaginary = data.draw(generators).standard_normal((2, taps))
    weights = real + 1j * imaginary if x.dtype.kind == "c" else real
    assert not ndimage.correlate1d(x, weights - weights[::-1], axis).any()
    assert not ndimage.gaussian_filter(x, taps / 8, (axis, 1 - axis)).any()
    assert not ndimage.sobel(x, axis).any()
    assert not ndimage.convolve(x, np.rot90(SOBEL / 3, axis)).any()


@pytest.mark.parametrize("shape", [(3,), (3, 40), (40, 3)])
def test_derivative_wider_than_tile_is_zero_on_constant(shape):
    assert not ndimage.gaussian_filter1d(np.full(shape, 0.2), 10_000, 0, order=1).any()


@parametrize_dtype
@pytest.mark.parametrize("rank", [1, 2, 3, 4])
def test_laplacian_of_constant_is_zero(rank, dtype):
    for value in (0.1, 101325.3, np.finfo(dtype).min):
        assert not ndimage.laplace(np.full((5,) * rank, value, dtype)).any()


@pytest.mark.parametrize("step", [1, 2])
def test_nodata_stays_finite_under_weights_that_sum_to_one_in_float32(step):
    weights = np.full((5, 5), np.nextafter(np.float32(1 / 25), 1))
    assert weights.sum(dtype=float) > 1 + 2**-24
    x, output = np.full((20, 20), NODATA, "float32"), np.empty((20, 20 * step), "float32")
    assert_array_equal(ndimage.correlate(x, weights, output[:, ::step]), x)
    assert_array_equal(convlib.signal.convolve2d(x, weights, "same", "symm"), x)
    assert_array_equal(ndimage.correlate(x, 1.001 * weights, output[:, ::step]), -np.inf)


def test_difference_overflows_only_if_output_does():
    max_finite = np.finfo(float).max
    result = convlib.signal.convolve([max_finite, 0, -max_finite], [0.25, 0, -0.25], "valid")
    assert_array_equal(result, [-max_finite / 2])


@pytest.mark.parametrize("name", ["sobel", "gaussian_gradient_magnitude", "gaussian_laplace"])
@pytest.mark.parametrize("shape", [(150, 700), (41, 30, 70), (9, 10, 11, 20)])
def test_factors_before_ring_buffer_match_scipy(cpu, rng, name, shape):
    x = rng.standard_normal(shape).T
    expected = getattr(scipy.ndimage, name)(x, 0 if name == "sobel" else 0.8)
    actual = getattr(ndimage, name)(x, 0 if name == "sobel" else 0.8)
    np.testing.assert_allclose(actual, expected, 0, 1e-14 * abs(expected).max())

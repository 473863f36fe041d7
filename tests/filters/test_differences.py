"""The filters' guarantees beyond SciPy's, checked against a reference on both code paths."""

import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from convlib import DTypeError, ndimage, signal

from ..backends import use_threads
from ..processes import capture_stdout
from .code_paths import CODE_PATHS


@pytest.fixture(params=CODE_PATHS)
def _code_path(request):
    with CODE_PATHS[request.param]():
        yield


on_each_code_path = pytest.mark.usefixtures("_code_path")


def correlate_reference(x, weights, skips_zeros=False, **padding):
    """Returns the correlation in float64, with the default origin."""
    pad_sizes = [(taps // 2, (taps - 1) // 2) for taps in weights.shape]
    padded = np.pad(
        x.astype(np.result_type(x, float)), pad_sizes, **padding or {"mode": "symmetric"}
    )
    with np.errstate(invalid="ignore"):
        products = sliding_window_view(padded, weights.shape) * weights
        is_included = weights != 0 if skips_zeros else True
        return products.sum(tuple(range(x.ndim, 2 * x.ndim)), where=is_included)


def draw_with_special_values(rng, shape, values=(np.nan, np.inf, -np.inf), dtype="float32"):
    """Returns Gaussian data in which each of `values` is written to two random positions."""
    x = rng.standard_normal(shape).astype(dtype)
    x.flat[rng.integers(x.size, size=2 * len(values))] = values * 2
    return x


@on_each_code_path
@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32", "uint64"])
def test_integers_are_rounded_once_and_saturate(rng, dtype):
    limits = np.iinfo(dtype)
    x = rng.integers(max(limits.min, -(2**14)), min(limits.max, 2**14), (9, 40), dtype)
    weights = np.array([[1, -6.5, 0.25], [2, 4, 0.5]])
    expected = np.clip(np.rint(correlate_reference(x, weights)), limits.min, limits.max)
    assert_array_equal(ndimage.correlate(x, weights), expected.astype(dtype), strict=True)
    for size in (2, 3, 9):
        expected = np.rint(correlate_reference(x, np.ones((size, size))) / size**2)
        assert_array_equal(ndimage.uniform_filter(x, size), expected)


@on_each_code_path
def test_gaussian_filter_preserves_constant_uint8_image():
    for value in range(0, 256, 17):
        photo = np.full((20, 30, 3), value, "uint8")
        assert_array_equal(ndimage.gaussian_filter(photo, 2.3), photo)


@pytest.mark.parametrize("size", [3, 7, 41, 49, 600])
@pytest.mark.parametrize("value", [1, 2.0**127])
def test_uniform_filter_of_constant_is_exact_without_overflow(size, value):
    x = np.full((50, 60), value, "float32")
    assert_array_equal(ndimage.uniform_filter(x, size), x)


@on_each_code_path
@pytest.mark.parametrize(("dtype", "weight"), [("uint16", 999), ("int32", 10**5), ("int64", 2**30)])
def test_integer_weights_give_exact_outputs(rng, dtype, weight):
    x = rng.integers(60000, 65536, 700).astype(dtype)
    half = rng.integers(weight // 2, weight, 30)
    weights = np.concatenate([half, [1], -half[::-1]])
    x[300:400] = 65535
    expected = np.correlate(x.astype(object), weights.astype(object))
    limits = np.iinfo(dtype)
    assert_array_equal(
        ndimage.correlate1d(x, weights)[30:-30], expected.clip(limits.min, limits.max)
    )
    assert_array_equal(signal.correlate(x, weights, "valid"), expected)


def test_long_integer_convolutions_are_exact(rng):
    in1, in2 = rng.integers(-(2**20), 2**20, (2, 3000))
    assert_array_equal(signal.convolve(in1, in2), np.convolve(in1, in2))


def test_differences_of_int64_timestamps_are_exact(backend):
    timestamps = 1_700_000_000_123_456_789 + np.arange(50) ** 3
    actual = signal.convolve(backend.put(timestamps), [1, -1])
    assert_array_equal(backend.get(actual), np.convolve(timestamps, [1, -1]), strict=True)


@pytest.mark.parametrize("sizes", [(40, 1), (40, 2), (3, 40), (900, 700)])
@pytest.mark.parametrize(
    ("dtype", "bits"),
    [
        ("int64", (63, 1)),
        ("int64", (30, 29)),
        ("int64", (3, 60)),
        ("int64", (63, 63)),
        ("uint64", (62, 2)),
        ("int32", (31, 31)),
        ("uint32", (32, 32)),
    ],
)
def test_signal_is_exact_past_53_bits_and_saturates(rng, dtype, bits, sizes):
    limits = np.iinfo(dtype)
    in1, in2 = (
        rng.integers(max(-(2**count), limits.min), 2**count, size, dtype)
        for count, size in zip(bits, sizes, strict=True)
    )
    expected = np.convolve(in1.astype(object), in2.astype(object)).clip(limits.min, limits.max)
    assert_array_equal(signal.convolve(in1, in2), expected.astype(dtype), strict=True)


def test_products_past_64_bits_may_cancel():
    large, weights = 2**63 - 1, [[2**62, -(2**62), 1]]
    assert signal.correlate([[large, large, 5]], weights, "valid").tolist() == [[5]]
    actual = signal.correlate2d([[-large]], weights, fillvalue=-large)
    assert actual.tolist() == [[-large] * 3]


def test_ndimage_rejects_outputs_that_may_exceed_53_bits():
    assert_array_equal(signal.convolve([2**52, 2**52 - 1], [1, 1]), [2**52, 2**53 - 1, 2**52 - 1])
    for x, weights in (([2**52 + 1, 0], [1, 1]), ([-(2**63), 0], [1, 1]), ([1, 1], [2**53 + 1])):
        output = np.full(2, 7)
        with pytest.raises(ValueError, match=r"2\*\*53"):
            ndimage.correlate1d(x, weights, output=output)
        assert_array_equal(output, 7)
    assert ndimage.gaussian_filter(np.array([2**60 + 1]), 0)[0] == 2**60 + 1


@on_each_code_path
def test_boolean_output_is_true_where_nonzero():
    x = np.array([0, 1, 1, 0, 0, 0], bool)
    assert_array_equal(
        ndimage.correlate1d(x, [1, -1]), np.array([0, 1, 0, 1, 0, 0], bool), strict=True
    )
    assert_array_equal(ndimage.uniform_filter(x), [1, 1, 1, 1, 0, 0])


@on_each_code_path
@pytest.mark.parametrize("taps", [(3, 4), (25, 23), (2, 3, 2, 3), (2, 1, 2, 2, 3, 2)])
@pytest.mark.parametrize("cval", [0, np.nan, -np.inf])
def test_zero_weight_ignores_nonfinite_input(rng, taps, cval):
    x = draw_with_special_values(rng, [n + 3 + 30 * (len(taps) == 2) for n in taps])
    weights = rng.standard_normal(taps) * (rng.random(taps) < max(0.02, 4 / np.prod(taps)))
    actual = ndimage.correlate(x, weights, mode="constant", cval=cval)
    assert_allclose(actual, correlate_reference(x, weights, True, constant_values=cval), atol=1e-5)


@on_each_code_path
@pytest.mark.parametrize("size", [(3, 4), (9, 40), (35, 8), (1, 600), (600, 1)])
def test_uniform_filter_confines_special_values_to_their_windows(rng, size):
    shape = [2 * n + 5 for n in size]
    x = abs(draw_with_special_values(rng, shape, (np.nan, np.inf, 1e30)))
    x[: size[0] + 1, : size[1] + 1] = 0
    expected = correlate_reference(x, np.full(size, 1 / np.prod(size)))
    assert_allclose(ndimage.uniform_filter(x, size), expected, 2e-5)


@pytest.mark.parametrize("taps", [5, 3000])
def test_nan_reaches_only_its_windows_in_either_operand_order(rng, taps):
    x, weights = draw_with_special_values(rng, 40, (np.nan,), "float64"), rng.standard_normal(taps)
    assert_allclose(signal.fftconvolve(x, weights), np.convolve(x, weights), atol=1e-11)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("sizes", [(30, 7), (30, 30), (8, 30)])
@pytest.mark.parametrize("in1_values", [(1,), (np.nan,), (np.inf, -np.inf)])
@pytest.mark.parametrize("in2_values", [(np.nan,), (np.inf,)])
def test_nonfinite_values_in_second_or_both_operands_stay_local(
    rng, mode, sizes, in1_values, in2_values
):
    (n, m), x, y = (
        sizes,
        draw_with_special_values(rng, sizes[0], in1_values),
        draw_with_special_values(rng, sizes[1], in2_values),
    )
    start, count = {"full": (0, n + m - 1), "same": ((m - 1) // 2, n)}.get(
        mode, (min(sizes) - 1, abs(n - m) + 1)
    )
    with np.errstate(invalid="ignore"):
        products = np.outer(x, y)[::-1]
        expected = [products.trace(k + 1 - n) for k in range(start, start + count)]
    assert_allclose(signal.convolve(x, y, mode), expected, atol=1e-5)
    assert_allclose(signal.correlate(x[None], y[None, ::-1], mode)[0], expected, atol=1e-5)


@pytest.mark.parametrize(("up", "down"), [(1, 3), (3, 2), (4, 6), (160, 147), (9, 1)])
def test_nan_reaches_only_its_windows_in_resampling(rng, up, down):
    x = draw_with_special_values(rng, 300, (np.nan,), "float64")
    h = rng.standard_normal(7 if up == 9 else 5 * up + 1)
    expected = np.zeros((len(x) - 1) * up + len(h))
    for k, sample in enumerate(x):
        expected[k * up : k * up + len(h)] += sample * h
    assert_allclose(signal.upfirdn(h, x, up, down), expected[::down], atol=1e-12)


def make_gaussian(sigma):
    weights = np.exp(-0.5 * (np.arange(-4 * sigma, 4 * sigma + 1) / sigma) ** 2)
    return weights / weights.sum()


KERNEL = np.array([[0.0, 2, 1], [3, 0, 5]])
SKIP_NAN_CASES = {
    "correlate": ((KERNEL,), KERNEL),
    "convolve": ((np.ones((3, 3)) * 1j,), np.ones((3, 3)) * 1j),
    "correlate1d": (([1, 2, 4],), np.array([[1, 2, 4]])),
    "convolve1d": (([1, 2, 4], 0), np.array([[4], [2], [1]])),
    "gaussian_filter": (((1, 2),), np.outer(make_gaussian(1), make_gaussian(2))),
    "gaussian_filter1d": ((1,), make_gaussian(1)[None]),
    "uniform_filter": (((11, 9),), np.full((11, 9), 1 / 99)),
    "uniform_filter1d": ((4, 0), np.full((4, 1), 1 / 4)),
}


@on_each_code_path
@pytest.mark.parametrize("cval", [None, 2.5, np.nan])
@pytest.mark.parametrize("name", SKIP_NAN_CASES)
def test_skip_nan_rescales_by_valid_weight(rng, name, cval):
    arguments, weights = SKIP_NAN_CASES[name]
    x = np.where(rng.random((30, 50)) < 0.3, np.nan, rng.standard_normal((30, 50)))
    x[:14, 10:40] = np.nan
    options = {} if cval is None else {"mode": "constant", "cval": cval}
    paddings = (
        [{}, {}]
        if cval is None
        else [{"constant_values": v} for v in (np.nan_to_num(cval), cval == cval)]
    )
    unscaled = correlate_reference(np.nan_to_num(x), weights, **paddings[0])
    valid_weight = correlate_reference(x == x, weights, **paddings[1])
    with np.errstate(invalid="ignore"):
        expected = unscaled / valid_weight * weights.sum()
    assert np.isnan(expected).any()
    actual = getattr(ndimage, name)(x, *arguments, **options, skip_nan=True)
    assert_allclose(actual, expected, atol=1e-11)


@on_each_code_path
def test_skip_nan_keeps_infinity_and_gives_integers_zero():
    x = np.array([np.nan, np.nan, np.nan, 4, np.inf])
    assert_array_equal(
        ndimage.uniform_filter(x, skip_nan=True), [np.nan, np.nan, 4, np.inf, np.inf]
    )
    assert_array_equal(ndimage.uniform_filter(x, 3, "uint8", skip_nan=True), [0, 0, 4, 255, 255])


@on_each_code_path
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scale", [1, 0.1, np.float32(0.1), 1e-12, 0.1j])
def test_skip_nan_gives_nan_where_valid_weight_cancels(dtype, scale):
    x = np.array([1, 2, 4, np.nan, 3, 5, 6], dtype)
    integers = np.array([-3, 1, 2, 5, 0])
    unscaled, valid_weight = (
        correlate_reference(np.nan_to_num(x), integers),
        correlate_reference(x == x, integers),
    )
    assert np.count_nonzero(valid_weight == 0) == 1
    expected = (
        unscaled
        / np.where(valid_weight == 0, np.nan, valid_weight)
        * integers.sum()
        * np.conj(scale)
    )
    weights = integers.astype(type(scale)) * scale
    assert_allclose(ndimage.correlate1d(x, weights, skip_nan=True), expected, 1e-6)


def test_skip_nan_accepts_tiny_valid_weight():
    x = np.array([np.nan, 2, np.nan])
    assert_allclose(ndimage.correlate1d(x, [3, 1e-30, -1], skip_nan=True)[1], 4)


def test_skip_nan_rejects_weights_that_sum_to_zero():
    with pytest.raises(ValueError, match="sum to zero"):
        ndimage.correlate([1.0, 2], [0.1, 0.2, -0.3], skip_nan=True)
    with pytest.raises(ValueError, match="sum to zero"):
        ndimage.gaussian_filter([1.0, 2], 1, 2, skip_nan=True)


@on_each_code_path
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_are_rounded_once(rng, dtype):
    pytest.importorskip("ml_dtypes")
    x = rng.integers(0, 200, (20, 40)).astype(dtype)
    expected = correlate_reference(x.astype(float), np.outer([-1, 0, 1], [1, 2, 1])).astype(dtype)
    assert_array_equal(ndimage.sobel(x, 0), expected, strict=True)


@pytest.mark.parametrize("rank", [5, 9])
def test_laplace_supports_high_rank(rng, rank):
    x = rng.integers(-99, 99, (3, *[2] * (rank - 1)))
    expected = sum(np.roll(x, 1, a) + np.roll(x, -1, a) - 2 * x for a in range(rank))
    assert_array_equal(ndimage.laplace(x, mode="wrap"), expected)


def test_correlate_applies_tiny_weight():
    assert_array_equal(ndimage.correlate([1e20], [1e-20]), [1])


@on_each_code_path
@pytest.mark.parametrize("weight", [1e-50, 1e50])
def test_weights_outside_float32_range_apply_to_float32_input(weight):
    x = np.full(4, weight**-0.6, "float32")
    assert_allclose(ndimage.correlate1d(x, [weight, weight]), 2 * weight**0.4, 1e-6)


@pytest.mark.parametrize("dtype", [object, np.longdouble, str])
def test_unsupported_dtype_raises_dtype_error(dtype):
    x = np.ones(3).astype(dtype)
    for function, *arguments in (
        (ndimage.sobel, x),
        (signal.convolve, [1], x),
        (signal.upfirdn, [1], x),
    ):
        with pytest.raises(DTypeError, match="has dtype"):
            function(*arguments)


@on_each_code_path
def test_output_may_be_the_input_or_overlap_it(rng):
    x = rng.standard_normal((41, 70))
    expected = correlate_reference(x[1:], np.outer(make_gaussian(1), make_gaussian(1)))
    for rows in (slice(1, None), slice(-1), slice(None, 0, -1)):
        copy = x.copy()
        output = copy[rows]
        assert ndimage.gaussian_filter(copy[1:], 1, output=output) is output
        assert_allclose(output, expected, atol=1e-14)


def test_plan_cache_distinguishes_weights_and_output_dtypes():
    x, weights = np.arange(5.0), np.ones(3)
    for scale in (1, 2, 0, 1):
        weights[:] = 1, scale, 0
        assert_array_equal(ndimage.correlate(x, weights), correlate_reference(x, weights))
        assert_array_equal(ndimage.correlate(x, weights.tolist()), correlate_reference(x, weights))
        assert_array_equal(signal.convolve(x, weights), np.convolve(x, weights))
        assert_array_equal(signal.convolve(weights, x), np.convolve(x, weights))
        assert_array_equal(signal.upfirdn(weights, x), np.convolve(x, weights))
    outputs = (None, float, "float32", ">f4", None)
    dtypes = [ndimage.laplace(x.astype("int16"), output).dtype for output in outputs]
    assert dtypes == ["int16", "float64", "float32", ">f4", "int16"]


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 4, 2), ()])
def test_filters_accept_empty_arrays_and_scalars(shape):
    x = np.full(shape, 3, "int16")
    assert_array_equal(ndimage.gaussian_filter(x, 2), x, strict=True)
    assert_array_equal(ndimage.uniform_filter(x, 2), x, strict=True)
    assert_array_equal(ndimage.correlate(x, np.full((1,) * x.ndim, 2)), 2 * x, strict=True)
    assert signal.fftconvolve(x, x).tolist() == ([] if shape else 9)
    if shape:
        assert signal.resample_poly(x, 3, 2, -1).shape == (*shape[:-1], -(-shape[-1] * 3 // 2))


@pytest.mark.parametrize(
    "name", ["gaussian_filter", "gaussian_gradient_magnitude", "uniform_filter"]
)
def test_large_input_needs_no_temporary_and_is_reproducible(rng, name):
    x, function = rng.random((1500, 700, 3), "float32"), getattr(ndimage, name)
    size = (11, 11, 0) if name == "uniform_filter" else (2, 2, 0)
    with use_threads(1):
        expected = function(x, size)
    output = np.empty_like(x)
    with use_threads(3):
        tracemalloc.start()
        function(x, size, output=output)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes / 4
    assert_array_equal(output, expected)


@pytest.mark.parametrize(
    ("up", "down", "taps"), [(64, 1_000_001, 31), (64, 40_001, 5000), (2**31 - 1, 2**31 - 2, 31)]
)
def test_upfirdn_memory_is_bounded_at_large_rates(rng, up, down, taps):
    x, h = rng.standard_normal(200_000), rng.standard_normal(taps)
    tracemalloc.start()
    actual = signal.upfirdn(h, x, up, down)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20
    assert len(actual) == ((len(x) - 1) * up + taps - 1) // down + 1
    expected = [
        sum(
            h[tap] * x[k]
            for tap in range(n * down % up, taps, up)
            if 0 <= (k := (n * down - tap) // up) < len(x)
        )
        for n in range(len(actual))
    ]
    assert_allclose(actual, expected, atol=1e-13)


def test_filters_run_without_scipy():
    code = """
        import sys
        sys.modules["scipy"] = None
        from convlib import ndimage, signal
        print(signal.resample_poly(ndimage.gaussian_filter(np.ones(99), 2), 2, 1)[100].round(2))
    """
    assert capture_stdout(code) == "1.0"

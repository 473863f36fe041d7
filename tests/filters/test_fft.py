"""The FFT convolutions of `signal`, against direct sums and SciPy's own error."""

from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal as scipy_signal

from convlib import signal
from convlib._cpu.runtime.threads import limit_to_one_thread
from convlib._filters import fft, fft_plan

MODES = ("full", "same", "valid")
SHAPES = [
    ((5000,), (300,)),
    ((700,), (700,)),
    ((200,), (1300,)),
    ((70, 90), (13, 12)),
    ((300, 5), (70, 3)),
    ((18, 15, 40), (5, 6, 7)),
]


@pytest.fixture
def fft_results(monkeypatch):
    """Whether each call of the FFT convolver returned a result."""
    results, convolve = [], fft.FftConvolver.convolve

    def record(*arguments):
        result = convolve(*arguments)
        results.append(result is not None)
        return result

    monkeypatch.setattr(fft.FftConvolver, "convolve", record)
    return results


def make_noise(rng, shape, dtype):
    real, imaginary = rng.standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def convolve_directly(in1, in2, mode="full"):
    """A sum of shifted copies in extended precision, cropped as SciPy crops it."""
    dtype = np.result_type(in1, in2, np.longdouble)
    small, large = sorted([in1.astype(dtype), in2.astype(dtype)], key=np.size)
    full = np.zeros(np.add(in1.shape, in2.shape) - 1, dtype)
    with np.errstate(invalid="ignore"):
        for index in np.ndindex(small.shape):
            full[tuple(map(slice, index, np.add(index, large.shape)))] += small[index] * large
    valid_shape = np.abs(np.subtract(in1.shape, in2.shape)) + 1
    shape = {"full": full.shape, "same": in1.shape, "valid": valid_shape}[mode]
    starts = np.subtract(full.shape, shape) // 2
    return full[tuple(map(slice, starts, starts + shape))]


def assert_as_accurate_as_scipy(actual, baseline, expected):
    assert (actual.shape, actual.dtype) == (baseline.shape, baseline.dtype)
    allowed = 2 * np.linalg.norm(baseline - expected)
    allowed += 1e-7 * np.linalg.norm(expected) * (actual.dtype.char in "fF")
    assert np.linalg.norm(actual - expected) <= allowed


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_fftconvolve_is_as_accurate_as_scipy(cpu, shapes, dtype, fft_results):
    rng = np.random.default_rng(0)
    in1, in2 = (make_noise(rng, shape, dtype) for shape in shapes)
    for mode in ("full", "same"):
        assert_as_accurate_as_scipy(
            signal.fftconvolve(in1, in2, mode),
            scipy_signal.fftconvolve(in1, in2, mode),
            convolve_directly(in1, in2, mode),
        )
    assert fft_results == [True, True]


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "shapes", [((40, 44), (25, 23)), ((300,), (2000,)), ((9, 14, 30), (5, 6, 7))]
)
def test_an_offset_costs_no_more_accuracy_than_in_scipy(shapes, mode, dtype):
    for rng in map(np.random.default_rng, range(4)):
        small, large = sorted([make_noise(rng, shape, dtype) for shape in shapes], key=np.size)
        operands = (101325 + 50 * large, small - small.mean())[
            :: 1 if large.shape == shapes[0] else -1
        ]
        assert_as_accurate_as_scipy(
            signal.fftconvolve(*operands, mode),
            scipy_signal.fftconvolve(*operands, mode),
            convolve_directly(*operands, mode),
        )


def test_an_offset_is_restored_for_each_filter_of_a_bank():
    rng = np.random.default_rng(0)
    input, bank = rng.integers(30_000, 30_100, (1, 3000), "int16"), rng.random((3, 200))
    expected = [np.convolve(input[0], weight) for weight in bank]
    np.testing.assert_allclose(signal.fftconvolve(input, bank, axes=1), expected, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("length", [2, 3, 4, 5, 6, 20, 27, 50, 128, 480, 1080])
def test_every_radix_matches_the_cyclic_convolution_of_numpy(cpu, length, dtype, monkeypatch):
    """One segment, with no padding, is a cyclic convolution along its first axis."""
    lengths = (length, 48)

    def choose_segments(axes, *_):
        return [a._replace(length=n, hop=n) for a, n in zip(axes, lengths, strict=True)]

    monkeypatch.setattr(fft_plan, "_choose_segments", choose_segments)
    input, weight = make_noise(np.random.default_rng(0), (2, *lengths), dtype)
    actual = np.empty(lengths, dtype)
    plan = fft_plan.plan_fft((0, 0), input, weight, actual, actual.dtype)
    plan.run(input, weight, actual, 0, -np.inf)
    spectra = np.fft.fft2(np.array([input, weight], np.clongdouble))
    expected = np.fft.ifft2(spectra[0] * spectra[1])
    assert np.linalg.norm(actual - expected) < 4 * np.finfo(dtype).eps * np.linalg.norm(expected)


@given(data=st.data(), mode=st.sampled_from(MODES), seed=st.integers(0, 2**32))
def test_any_axes_dtypes_and_strides_match_scipy(data, mode, seed):
    rng = np.random.default_rng(seed)
    min_size = data.draw(st.sampled_from([128, 12, 6]))
    rank = {128: 1, 12: 2, 6: 3}[min_size]
    pairs = [(int(n + rng.integers(4 * n)), n) for n in rng.integers(min_size, 2 * min_size, rank)]
    batches = data.draw(st.lists(st.sampled_from([(1, 1), (3, 1), (1, 3), (2, 2)]), max_size=2))
    order = rng.permutation(rank + len(batches))
    shapes = np.array(pairs + batches)[order].T[:: rng.choice([1, -1])]
    dtypes = st.sampled_from(["f4", "f4", "f8", ">f4", "f2", "c8", "c16", "i2", "u1", "?"])
    operands = []
    for shape in shapes:
        operand = np.abs(10 * rng.standard_normal(2 * shape)).astype(data.draw(dtypes))
        steps = rng.choice([1, -1, 2], len(shape))
        operand = operand[tuple([slice(None, None, step) for step in steps])]
        operand = operand[tuple(map(slice, shape))]
        operands.append(operand.copy() if rng.random() < 0.3 else operand)
    axes = np.flatnonzero(order < rank).tolist()
    actual = signal.oaconvolve(*operands, mode, axes)
    expected = scipy_signal.fftconvolve(*[x.astype(complex) for x in operands], mode, axes)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= 20 * np.finfo(actual.dtype).eps * np.linalg.norm(
        expected
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "shapes", [((90, 80), (20, 15)), ((20, 15), (90, 80)), ((60, 3, 50), (14, 1, 12))]
)
def test_correlate_reverses_and_conjugates_in2(shapes, mode, fft_results):
    rng = np.random.default_rng(0)
    in1, in2 = (make_noise(rng, shape, "complex128") for shape in shapes)
    expected = convolve_directly(in1, np.flip(in2).conj(), mode)
    np.testing.assert_allclose(signal.correlate(in1, in2, mode), expected, atol=1e-12)
    assert fft_results == [True]


@pytest.mark.parametrize(
    "shapes", [((400_000,), (300_000,)), ((900, 800), (300, 200)), ((300_000,), (500,))]
)
def test_large_results_do_not_depend_on_the_thread_count(shapes):
    rng = np.random.default_rng(0)
    in1, in2 = (make_noise(rng, shape, "float64") for shape in shapes)
    actual = signal.fftconvolve(in1, in2)
    np.testing.assert_allclose(actual, scipy_signal.fftconvolve(in1, in2), atol=1e-10)
    with limit_to_one_thread():
        np.testing.assert_array_equal(signal.fftconvolve(in1, in2), actual)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("max_value", [1, 255, 2**40])
@pytest.mark.parametrize("shapes", SHAPES[3:], ids=str)
def test_integer_data_is_exact(shapes, max_value, dtype):
    """Only the windows without the large element are within the guarantee in float32."""
    rng = np.random.default_rng(0)
    in1, in2 = (rng.integers(-1, min(max_value, 255) + 1, shape) for shape in shapes)
    in1.flat[0] = min(max_value, 2**20) if dtype == "int32" else max_value
    actual = signal.convolve(in1.astype(dtype), in2.astype(dtype))
    is_covered = convolve_directly(abs(in1), abs(in2)) < (2**24 if dtype == "float32" else 2**53)
    np.testing.assert_array_equal(actual[is_covered], convolve_directly(in1, in2)[is_covered])


def test_a_fixed_point_filter_in_a_bank_is_exact():
    rng = np.random.default_rng(0)
    input = rng.integers(0, 100, (1, 3000)).astype("float32")
    bank = np.array([rng.standard_normal(200), rng.integers(-9, 9, 200)], "float32")
    actual = signal.fftconvolve(input, bank, axes=1)
    np.testing.assert_array_equal(actual[1], np.convolve(input[0].astype(int), bank[1].astype(int)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_point_sources_under_a_gaussian_give_no_negative_output(dtype, fft_results):
    image = np.zeros((200, 200), dtype)
    image[[20, 150], [30, 170]] = 1e5, 0.3
    gaussian = np.exp(-np.sum((np.indices((41, 41)) - 20) ** 2, 0) / 8).astype(dtype)
    actual = signal.fftconvolve(image, gaussian, "same")
    assert actual.min() >= 0
    assert fft_results == [True]
    baseline = scipy_signal.fftconvolve(image, gaussian, "same")
    assert_as_accurate_as_scipy(actual, baseline, convolve_directly(image, gaussian, "same"))


@given(
    shapes=st.sampled_from(SHAPES),
    dtype=st.sampled_from(["float32", "float64"]),
    values=st.lists(
        st.tuples(st.booleans(), st.sampled_from([np.nan, np.inf, -np.inf, 0])), max_size=4
    ),
    is_positive=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_nan_and_infinity_reach_the_outputs_of_direct_sums(
    shapes, dtype, values, is_positive, seed
):
    rng = np.random.default_rng(seed)
    operands = [make_noise(rng, shape, dtype) + 5 * is_positive for shape in shapes]
    for index, value in values:
        operands[index].flat[rng.integers(operands[index].size)] = value
    with np.errstate(invalid="ignore"):
        expected = convolve_directly(*[x.astype(float) for x in operands]).astype(float)
    np.testing.assert_allclose(signal.fftconvolve(*operands), expected, atol=0.02)


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [("float32", (3e37, 1e-5)), ("float32", (1e-30, 1e20)), ("float64", (1e300, 1e-290))],
)
def test_extreme_magnitudes_keep_their_accuracy(dtype, scales):
    rng = np.random.default_rng(0)
    in1, in2 = ((s * rng.random(n)).astype(dtype) for s, n in zip(scales, (3000, 400), strict=True))
    expected = convolve_directly(in1, in2)
    error = np.linalg.norm(signal.fftconvolve(in1, in2) - expected)
    assert error < 4 * np.finfo(dtype).eps * np.linalg.norm(expected)


def test_method_direct_keeps_the_local_error_bound(fft_results):
    decay = np.logspace(0, -30, 20_000).astype("float32")
    actual = signal.convolve(decay, decay[:3000], method="direct")
    np.testing.assert_allclose(actual, np.convolve(decay.astype(float), decay[:3000]), rtol=2e-4)
    assert not fft_results


@given(mode=st.sampled_from(MODES), rank=st.integers(1, 3), seed=st.integers(0, 2**32))
def test_convolve_takes_the_fft_bound_only_where_scipy_does(mode, rank, seed):
    rng = np.random.default_rng(seed)
    for _ in range(20):
        shapes = np.sort((2 ** rng.uniform(0, 20 / rank, (2, rank))).astype(int), 0)
        in1, in2 = (np.broadcast_to(1.0, shape) for shape in shapes[:: rng.choice([1, -1])])
        sizes = {"full": shapes.sum(0) - 1, "same": in1.shape, "valid": np.ptp(shapes, 0) + 1}
        if fft.is_fft_in_scipy(in1.shape, in2.shape, int(prod(sizes[mode]))):
            assert scipy_signal.choose_conv_method(in1, in2, mode) == "fft"


def test_method_oa_matches_method_fft():
    in1, in2 = (make_noise(np.random.default_rng(0), (n,), "float64") for n in (20_000, 2000))
    expected = scipy_signal.convolve(in1, in2, method="fft")
    np.testing.assert_allclose(signal.convolve(in1, in2, method="oa"), expected, atol=1e-11)

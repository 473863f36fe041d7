"""pad, unpad, im2col, col2im and grad.pad."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convlib

from .. import reference, strategies
from ..checker import draw_array, widen
from ..views import VIEWS, to_channels_last

any_dtype = st.sampled_from(strategies.FLOATS + strategies.INTEGERS)
fold_dtype = st.sampled_from((*strategies.FLOATS, "int16"))
leading = st.tuples(st.integers(1, 3), st.integers(1, 5))


def make_window_options(window):
    names = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
    fields = (window.taps, window.stride, window.padding, window.dilation, window.modes)
    return dict(zip(names, fields, strict=True))


def make_padding_window(window):
    ones = (1,) * len(window.sizes)
    return replace(window, taps=ones, stride=ones, dilation=ones)


def assert_fold_equal(result, expected, dtype):
    dtype = np.float64 if np.dtype(dtype).kind == "i" else dtype
    assert result.dtype == dtype
    np.testing.assert_array_equal(widen(result), widen(expected.astype(dtype)))


@given(strategies.windows(), leading, any_dtype, strategies.views)
def test_im2col_matches_the_reference(backend, window, leading, dtype, view):
    x = VIEWS[view](draw_array(np.random.default_rng(0), leading + window.sizes, dtype))
    result = backend.get(convlib.im2col(backend.put(x), **make_window_options(window)))
    assert result.dtype.type is x.dtype.type
    np.testing.assert_array_equal(widen(result), reference.im2col(widen(x), window))


@given(strategies.windows(), leading, fold_dtype, strategies.views)
def test_col2im_matches_the_reference(backend, window, leading, dtype, view):
    shape = (leading[0], leading[1] * np.prod(window.taps), np.prod(window.outputs))
    columns = VIEWS[view](draw_array(np.random.default_rng(0), shape, dtype, integers=True))
    result = convlib.col2im(backend.put(columns), window.sizes, **make_window_options(window))
    assert_fold_equal(backend.get(result), reference.col2im(columns, window), dtype)


@given(strategies.windows().map(make_padding_window), leading, any_dtype, strategies.views)
def test_pad_matches_the_reference_and_unpad_inverts_it(backend, window, leading, dtype, view):
    x = VIEWS[view](draw_array(np.random.default_rng(0), leading + window.sizes, dtype))
    padded = convlib.pad(backend.put(x), window.padding, window.modes)
    expected = reference.im2col(widen(x), window).reshape(leading + window.outputs)
    np.testing.assert_array_equal(widen(backend.get(padded)), expected)
    assert padded.dtype.type is x.dtype.type
    np.testing.assert_array_equal(
        widen(backend.get(convlib.unpad(padded, window.padding))), widen(x)
    )


@given(strategies.windows().map(make_padding_window), leading, fold_dtype, strategies.views)
def test_pad_gradient_matches_the_reference(backend, window, leading, dtype, view):
    y = VIEWS[view](
        draw_array(np.random.default_rng(0), leading + window.outputs, dtype, integers=True)
    )
    result = backend.get(convlib.grad.pad(backend.put(y), window.padding, window.modes))
    assert_fold_equal(result, reference.col2im(y.reshape(*leading, -1), window), dtype)


@pytest.mark.parametrize("mode", reference.NUMPY_MODES)
@pytest.mark.parametrize("shape", [(70_000,), (300, 200), (2, 3, 1, 4, 2, 5)])
def test_pad_and_its_gradient_are_exact_for_many_tiles_and_axes(backend, rng, shape, mode):
    x = draw_array(rng, shape, "float64", integers=True)
    padding_sizes = [(2, 3)] * (len(shape) - 1) + [(shape[-1] + 7, 1)]
    padded = backend.get(convlib.pad(backend.put(x), padding_sizes, mode))
    np.testing.assert_array_equal(padded, np.pad(x, padding_sizes, reference.NUMPY_MODES[mode]))
    y = draw_array(rng, padded.shape, "float64", integers=True)
    assert np.vdot(
        backend.get(convlib.grad.pad(backend.put(y), padding_sizes, mode)), x
    ) == np.vdot(y, padded)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
@pytest.mark.parametrize("shape", [(2, 37, 19, 67), (1, 3, 150, 211), (3, 500, 5, 6)])
def test_pad_and_im2col_preserve_bits_across_many_tiles(cpu, rng, shape, dtype, view):
    """Among random integers are the bits of signalling NaNs and of subnormal numbers."""
    x = VIEWS[view](rng.integers(0, np.iinfo(dtype).max, shape, dtype))
    padded = np.pad(x, [(0, 0), (0, 0), (1, 2), (3, 4)], "reflect")
    np.testing.assert_array_equal(convlib.pad(x, [(1, 2), (3, 4)], "reflect"), padded)
    for stride in (1, 3, 5):
        windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (2, 3))
        expected = windows[:, :, :, ::stride].transpose(0, 1, 4, 5, 2, 3)
        columns = convlib.im2col(x, (2, 3), (1, stride), [(1, 2), (3, 4)], padding_mode="reflect")
        np.testing.assert_array_equal(columns.reshape(expected.shape), expected)


@pytest.mark.parametrize("view", ["contiguous", "channels_last", "reversed", "swapped"])
@pytest.mark.parametrize("dtype", strategies.FLOATS)
@pytest.mark.parametrize("mode", reference.NUMPY_MODES)
def test_pad_gradient_is_exact_across_many_tiles(cpu, rng, mode, dtype, view):
    shape, padding_sizes = (2, 19, 23, 41), [(0, 0), (0, 0), (3, 1), (2, 17)]
    source_indices = np.pad(
        np.arange(1, np.prod(shape) + 1).reshape(shape), padding_sizes, reference.NUMPY_MODES[mode]
    )
    y = VIEWS[view](draw_array(rng, source_indices.shape, dtype, integers=True))
    expected = np.zeros(np.prod(shape) + 1, widen(y).dtype)
    np.add.at(expected, source_indices, widen(y))
    assert_fold_equal(
        convlib.grad.pad(y, padding_sizes[2:], mode), expected[1:].reshape(shape), dtype
    )


@pytest.mark.parametrize(
    ("dtype", "value"), [("float32", np.nan), (">i2", -7), ("bool", True), ("complex64", 1 - 2j)]
)
def test_constant_mode_pads_an_empty_axis(backend, dtype, value):
    x = np.zeros((2, 0), dtype)
    result = backend.get(convlib.pad(backend.put(x), [(1, 2)], "constant", value=value))
    np.testing.assert_array_equal(result, np.full((2, 3), value, dtype), strict=True)


def test_padding_keeps_channels_last_and_unpad_is_a_view(rng):
    padded = convlib.pad(
        to_channels_last(draw_array(rng, (2, 3, 4, 5), "float32")), (4, 2), "reflect"
    )
    assert padded.shape == (2, 3, 12, 9)
    assert padded.transpose(0, 2, 3, 1).flags.c_contiguous
    assert np.shares_memory(convlib.unpad(padded, (4, 2)), padded)


def test_pad_of_no_axes_is_the_identity(backend):
    number = backend.put(np.array(3, "float32"))
    assert backend.get(convlib.pad(number, [])) == backend.get(convlib.grad.pad(number, [])) == 3
    assert convlib.pad(np.float32(3), []) == convlib.grad.pad(np.float32(3), []) == 3


def test_a_list_of_arrays_is_summed_in_float64():
    rows = [np.ones(2, "float32")]
    results = convlib.grad.pad(rows, [0]), convlib.col2im([rows], [2], 1)
    for result in (*results, 0.5 * convlib.grad.conv1d_bias(rows)):
        assert result.dtype == np.float64
        assert (result == 1).all()


def test_cached_check_does_not_accept_an_equal_float():
    x = np.ones((1, 1, 4))
    calls = [
        lambda n: convlib.unpad(x, [n]),
        lambda n: convlib.im2col(x, n),
        lambda n: convlib.conv_out_shape(x.shape, (1, 1, 1), stride=n),
    ]
    for call in calls:
        call(1)
        with pytest.raises(TypeError, match="takes integers"):
            call(1.0)


@pytest.mark.parametrize("taps", [23, 40])
def test_col2im_is_accurate_for_many_overlapping_windows(cpu, taps):
    columns = np.full((1, taps * taps, 30 * 30), 0.1, "float32")
    windows = np.convolve(np.ones(taps), np.ones(30))
    result = convlib.col2im(columns, [len(windows)] * 2, taps)
    np.testing.assert_allclose(
        result[0, 0], np.outer(windows, windows) * widen(columns).max(), 2e-7
    )


def test_pad_gradient_is_accurate_for_a_long_reduction(backend):
    y = np.full(400_000, 0.1, "float32")
    result = backend.get(convlib.grad.pad(backend.put(y), [(0, 399_999)], "replicate"))
    assert result[0] == pytest.approx(widen(y).sum(), rel=3e-6)

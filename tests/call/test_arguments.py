"""The accepted values of each argument, and the shape functions."""

import numpy as np
import pytest

import convlib

from ..checker import draw_array, make_layer


@pytest.mark.parametrize(
    ("padding", "stride", "padding_sizes"),
    [
        ("valid", 1, [(0, 0), (0, 0)]),
        ("same", 1, [(1, 2), (2, 2)]),
        ("same_upper", 2, [(1, 2), (1, 2)]),
        ("same_lower", 2, [(2, 1), (2, 1)]),
        ("same_lower", 5, [(0, 0), (1, 1)]),
        ("causal", 1, [(3, 0), (2, 2)]),
        ("causal", 2, [(3, 0), (1, 2)]),
        ("full", 3, [(3, 3), (4, 4)]),
        (2, 1, [(2, 2), (2, 2)]),
        ([3], [1], [(3, 3), (3, 3)]),
        ((1, [0, 2]), np.int64(2), [(1, 1), (0, 2)]),
        (np.array([[1, 0], [2, 3]]), np.array([1, 1]), [(1, 0), (2, 3)]),
    ],
)
def test_conv2d_resolves_each_padding_argument(rng, padding, stride, padding_sizes):
    layer_config = make_layer(
        (1, 2, 9, 8), (3, 2, 4, 3), int(np.max(stride)), padding_sizes, (1, 2)
    )
    x, w = (
        draw_array(rng, shape, "float64", integers=True)
        for shape in (layer_config.x_shape, layer_config.w_shape)
    )
    options = {"stride": stride, "padding": padding, "dilation": (1, 2)}
    np.testing.assert_array_equal(
        convlib.conv2d(x, w, **options), layer_config.compute_expected("forward", x, w)
    )
    assert convlib.conv_out_shape(x.shape, w.shape, **options) == layer_config.y_shape


@pytest.mark.parametrize(
    ("spelling", "mode"),
    [
        ("zero", "constant"),
        ("reflective", "reflect"),
        ("replicative", "edge"),
        ("edge", "edge"),
        ("wrap", "wrap"),
    ],
)
def test_padding_mode_aliases_match_numpy_pad(spelling, mode):
    signal = np.arange(4)
    result = convlib.conv1d(signal[None], [[[1]]], padding=5, padding_mode=spelling)
    np.testing.assert_array_equal(result[0], np.pad(signal, 5, mode))


@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(3, 2, 1), (4, 2, 1), (2, 5, 1), (3, 2, 3)]
)
def test_transposed_same_is_the_adjoint_of_same_upper(rng, taps, stride, dilation):
    x, w = draw_array(rng, (2, 3, 6), "float64"), draw_array(rng, (3, 4, taps), "float64")
    options = {"stride": stride, "dilation": dilation}
    result = convlib.conv_transpose1d(x, w, padding="same", **options)
    other = draw_array(rng, (2, 4, 6 * stride), "float64")
    forward = convlib.conv1d(other, w, padding="same_upper", **options)
    assert np.vdot(result, other) == pytest.approx(np.vdot(x, forward), rel=1e-12)


@pytest.mark.parametrize("output_size", [(12, 13), [2, 4, 12, 13]])
def test_output_size_overrides_output_padding(rng, output_size):
    x, w = draw_array(rng, (2, 3, 4, 4), "float32"), draw_array(rng, (3, 4, 2, 2), "float32")
    options = {"stride": 3, "output_padding": 0, "output_size": output_size}
    expected = convlib.conv_transpose2d(x, w, stride=3, output_padding=(1, 2))
    np.testing.assert_array_equal(convlib.conv_transpose2d(x, w, **options), expected)
    assert convlib.conv_transpose_out_shape(x.shape, w.shape, **options) == (2, 4, 12, 13)


def test_output_padding_may_exceed_the_stride_below_the_dilation():
    result = convlib.conv_transpose1d(
        [[1, 2]], [[[1, 10]]], dilation=3, padding=2, output_padding=2
    )
    assert result.tolist() == [[0, 10, 20]]


def test_conv_tbc_matches_a_sum_of_matrix_products(backend, rng):
    x, w, bias = (
        draw_array(rng, shape, "float32", integers=True) for shape in [(9, 2, 3), (4, 3, 5), 5]
    )
    result = backend.get(convlib.conv_tbc(*map(backend.put, (x, w, bias)), pad=2))
    padded = np.pad(x, [(2, 2), (0, 0), (0, 0)])
    np.testing.assert_array_equal(result, bias + sum(padded[t : t + 10] @ w[t] for t in range(4)))
    assert result.flags.c_contiguous
    assert convlib.conv_tbc(x, w.astype(float).tolist()).dtype == np.float32


def test_conv_out_shape_accepts_sizes_too_large_to_allocate():
    assert convlib.conv_out_shape((3, 2**70), (8, 3, 2)) == (8, 2**70 - 1)


def test_check_conv_args_and_check_groups_args_validate_separate_conditions():
    assert convlib.check_conv_args((1, 2, 4, 4), (1, 5, 2, 2)) is None
    assert convlib.check_groups_args([3, 3, 10, 10], [3, 3, 3, 3], 3) is None
    with pytest.raises(convlib.ShapeError, match="Kernel size"):
        convlib.check_conv_args((1, 2, 4, 4), (1, 2, 3, 3), dilation=2)
    with pytest.raises(convlib.ShapeError, match="weight to be divisible by 3"):
        convlib.check_groups_args([3, 3, 10, 10], [4, 3, 3, 3], 3)

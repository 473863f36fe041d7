"""Very small, very large, infinite and fixed-point values: special cases of the float32 split."""

import ml_dtypes
import numpy as np
import pytest

import convlib

from ..checker import PASSES, assert_accurate, draw_array, make_layer, widen

RAGGED = make_layer((2, 16, 12, 15), (24, 16, 3, 3), stride=(1, 2))


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("scales", [(1e-42, 1e30), (1e30, 1e-42), (1e-32, 1), (1e25, 1), (1, 1e20)])
def test_values_outside_the_range_of_the_split_are_accurate(tensor_cores, rng, pass_kind, scales):
    arrays = [
        (rng.standard_normal(shape) * scale).astype("float32")
        for shape, scale in zip(RAGGED.get_shapes(pass_kind), scales, strict=False)
    ]
    with tensor_cores.force_algorithm("dense"):
        assert_accurate(
            RAGGED.run(tensor_cores, pass_kind, *arrays),
            RAGGED.compute_expected(pass_kind, *arrays),
        )


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("operand", [0, 1])
def test_an_overflowing_product_has_its_sign(tensor_cores, rng, pass_kind, operand):
    arrays = [np.zeros(shape, "float32") for shape in RAGGED.get_shapes(pass_kind)[:2]]
    arrays[operand][...] = rng.standard_normal(arrays[operand].shape) * 1e25
    arrays[1 - operand][0, 0, 1, 1] = 1.2345e25
    with tensor_cores.force_algorithm("dense"), np.errstate(over="ignore"):
        expected = RAGGED.compute_expected(pass_kind, *arrays).astype("float32")
        np.testing.assert_array_equal(RAGGED.run(tensor_cores, pass_kind, *arrays), expected)


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("filter_bits", range(1, 18, 2))
def test_products_of_24_bits_are_exact(tensor_cores, rng, pass_kind, filter_bits):
    """Each output has at most one product, and many are just below 2**24."""
    layer_config = make_layer((1, 16, 16), (16, 16, 1))
    first_shape, second_shape, _ = layer_config.get_shapes(pass_kind)
    weights = rng.integers(2 ** (filter_bits - 1), 2**filter_bits, 16)
    second = np.diag(weights).reshape(second_shape).astype("float32")
    limits = (2**24 - 1) // weights.reshape((1, 1, 16) if pass_kind == "weight" else (1, 16, 1))
    first = (limits - rng.integers(0, np.minimum(limits, 5000), first_shape)) * rng.choice(
        [-1, 1], first_shape
    )
    with tensor_cores.force_algorithm("dense"):
        result = layer_config.run(tensor_cores, pass_kind, first.astype("float32"), second)
    np.testing.assert_array_equal(result, layer_config.compute_expected(pass_kind, first, second))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_long_weight_gradient_of_ones_is_accurate(tensor_cores, rng, dtype):
    """As from ``y.sum().backward()``. Its fixed-point stages add twice as often."""
    layer_config = make_layer((1, 16, 40_000), (16, 16, 1))
    x, grad_output = (
        draw_array(rng, layer_config.x_shape, dtype),
        np.ones(layer_config.y_shape, dtype),
    )
    with tensor_cores.force_algorithm("dense"):
        result = layer_config.run(tensor_cores, "weight", x, grad_output)
    assert_accurate(result, layer_config.compute_expected("weight", x, grad_output))


def test_a_later_extreme_value_changes_no_bit_of_a_causal_layer(gpu, rng):
    x, w = draw_array(rng, (1, 24, 64), "float32"), gpu.put(draw_array(rng, (16, 24, 3), "float32"))
    with gpu.force_algorithm("dense"):
        before = gpu.get(convlib.conv1d(gpu.put(x), w, padding="causal"))
        x[..., 40:] = [1e-40, np.inf, 1e30, np.nan] * 6
        after = gpu.get(convlib.conv1d(gpu.put(x), w, padding="causal"))
    assert before[..., :40].tobytes() == after[..., :40].tobytes()


@pytest.mark.parametrize("algorithm", ["dense", "stencil"])
@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [("f4", "auto"), ("f4", "tf32"), ("f2", "auto"), (ml_dtypes.bfloat16, "auto"), ("f8", "auto")],
)
def test_weight_gradient_propagates_infinities(gpu, rng, algorithm, operand, dtype, precision):
    """As after a loss scale has overflowed. Those in the corners also meet a tile's overhang."""
    algorithm = "stencil" if dtype == "f8" else algorithm
    arrays = [draw_array(rng, shape, dtype) for shape in RAGGED.get_shapes("weight")[:2]]
    infinite = arrays[operand]
    infinite[0, 0, 0, 0] = infinite[1, 1, -1, -1] = infinite[0, 2, 3, 3] = infinite[0, 9, -1, 2] = (
        np.inf
    )
    infinite[1, 2, 4, 4] = infinite[1, 3, 5, -1] = -np.inf
    with np.errstate(invalid="ignore"):
        expected = RAGGED.compute_expected("weight", *arrays)
    with gpu.force_algorithm(algorithm):
        result = widen(RAGGED.run(gpu, "weight", *arrays, precision=precision))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(result), finite)
    np.testing.assert_array_equal(result[~finite], expected[~finite])

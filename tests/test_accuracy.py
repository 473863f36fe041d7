"""The accuracy guarantees, for every algorithm and pass."""

import ml_dtypes
import numpy as np
import pytest

import convlib

from . import structured
from .backends import BACKENDS, EMULATED
from .checker import PASSES, assert_accurate, draw_array, make_layer, widen
from .guarantees import assert_guarantees

# The layers are unpadded, since zero padding times a non-finite value is unspecified.
LAYERS = {
    "dense": make_layer((2, 20, 15, 19), (24, 20, 3, 3)),
    "strided": make_layer((1, 9, 16, 21), (17, 9, 3, 5), stride=2),
    "depthwise": make_layer((2, 19, 13, 21), (19, 1, 3, 3), groups=19),
    "signal": make_layer((1, 1, 1000), (1, 1, 200)),
}
each_case = pytest.mark.parametrize(
    ("layer_config", "pass_kind"),
    [
        pytest.param(LAYERS[name], pass_kind, id=f"{name}-{pass_kind}")
        for name in LAYERS
        for pass_kind in PASSES
    ],
)
each_real_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
# For tests that take tens of seconds on the emulator.
emulate_in_sweeps_only = pytest.mark.parametrize(
    "backend",
    [
        pytest.param(backend, id=backend.name, marks=[pytest.mark.sweep] * (backend is EMULATED))
        for backend in BACKENDS
    ],
    indirect=True,
)


def run_each_algorithm(backend, layer_config, pass_kind, first, second):
    """The result of each algorithm that can run the layer."""
    for algorithm in layer_config.list_algorithms(backend, pass_kind, second.dtype):
        with backend.force_algorithm(algorithm):
            yield layer_config.run(backend, pass_kind, first, second)


def draw_operands(rng, layer_config, pass_kind, dtype):
    return [draw_array(rng, shape, dtype) for shape in layer_config.get_shapes(pass_kind)[:2]]


@emulate_in_sweeps_only
@each_real_dtype
@pytest.mark.parametrize(
    ("layer_config", "pass_kind"),
    [
        (make_layer((1, 100_000, 13), (10, 100_000, 4)), "forward"),
        (make_layer((1, 10, 13), (100_000, 10, 4)), "input"),
        (make_layer((4, 6, 100_002), (6, 6, 3)), "weight"),
    ],
)
def test_reductions_of_400_000_terms_are_accurate(backend, rng, layer_config, pass_kind, dtype):
    # Float32 values with quantum 2**-12 make the float64 reference exact in any summation order.
    first, second = (
        np.round(array * 4096) / 4096
        for array in draw_operands(rng, layer_config, pass_kind, dtype)
    )
    second = second + np.asarray(2.0**-40 if dtype == "float64" else 0, dtype)
    expected = layer_config.compute_expected(pass_kind, first, np.round(second * 4096) / 4096)
    if dtype == "float64":
        expected += layer_config.compute_expected(pass_kind, first, np.ones_like(second)) * 2.0**-40
    for result in run_each_algorithm(backend, layer_config, pass_kind, first, second):
        assert_accurate(result, expected)


@emulate_in_sweeps_only
@each_real_dtype
@pytest.mark.parametrize("pass_kind", ["forward", "weight"])
def test_equal_terms_do_not_drift(backend, pass_kind, dtype):
    layer_config = make_layer(
        (1, 2, 3_000_001), (2, 1, 3_000_000 if pass_kind == "forward" else 2), groups=2
    )
    first, second = (np.full(shape, 0.1, dtype) for shape in layer_config.get_shapes(pass_kind)[:2])
    expected = 3_000_000 * float(first.flat[0]) ** 2
    for result in run_each_algorithm(backend, layer_config, pass_kind, first, second):
        np.testing.assert_allclose(result, expected, rtol=1e-13 if dtype == "float64" else 5e-5)


@each_real_dtype
@each_case
@pytest.mark.parametrize("fill", [-9999, 1e20, 0])
def test_error_is_local(backend, rng, layer_config, pass_kind, dtype, fill):
    first, second = draw_operands(rng, layer_config, pass_kind, dtype)
    first[..., first.shape[-1] // 3 : 2 * first.shape[-1] // 3] = fill
    for result in run_each_algorithm(backend, layer_config, pass_kind, first, second):
        assert_guarantees(layer_config, pass_kind, first, second, result)


@each_case
@pytest.mark.parametrize("filter", structured.FILTERS)
def test_structured_data_meets_the_guarantees(backend, layer_config, pass_kind, filter):
    rng = np.random.default_rng([structured.FILTERS.index(filter), PASSES.index(pass_kind)])
    first, second = structured.draw_operands(rng, layer_config, pass_kind, "float32", filter=filter)
    for result in run_each_algorithm(backend, layer_config, pass_kind, first, second):
        assert_guarantees(layer_config, pass_kind, first, second, result)


@each_case
@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_values_reach_exactly_their_outputs(
    backend, rng, layer_config, pass_kind, operand, value
):
    operands = draw_operands(rng, layer_config, pass_kind, "float32")
    operands[operand].flat[[rng.integers(operands[operand].size), -1]] = value
    with np.errstate(invalid="ignore"):
        expected = layer_config.compute_expected(pass_kind, *operands)
    finite = np.isfinite(expected)
    for result in run_each_algorithm(backend, layer_config, pass_kind, *operands):
        np.testing.assert_array_equal(result[~finite], expected[~finite])
        assert_accurate(result[finite], expected[finite])


@each_case
def test_non_negative_operands_give_non_negative_outputs(backend, rng, layer_config, pass_kind):
    operands = [
        np.maximum(array - 1.5, 0) ** 4
        for array in draw_operands(rng, layer_config, pass_kind, "float32")
    ]
    for result in run_each_algorithm(backend, layer_config, pass_kind, *operands):
        assert_guarantees(layer_config, pass_kind, *operands, result)


@each_case
@pytest.mark.parametrize(("input", "weight"), [(255, 8), (4097, 257), (3, 2**16), (2**22, 1)])
def test_integers_are_exact(backend, rng, layer_config, pass_kind, input, weight):
    """Large values are sparse, about one per output, which keeps the outputs below 2**24."""
    first, second = (
        rng.choice([-max_value, max_value - 1, max_value], shape).astype("float32")
        for max_value, shape in zip(
            (input, weight), layer_config.get_shapes(pass_kind), strict=False
        )
    )
    reduction_size = layer_config.compute_expected(
        pass_kind, np.ones_like(first), np.ones_like(second)
    ).max()
    first *= rng.random(first.shape) < 2**22 / (reduction_size * input * weight)
    is_covered = layer_config.compute_expected(pass_kind, np.abs(first), np.abs(second)) < 2**24
    assert is_covered.mean() > 0.8
    expected = layer_config.compute_expected(pass_kind, first, second)
    for result in run_each_algorithm(backend, layer_config, pass_kind, first, second):
        np.testing.assert_array_equal(result[is_covered], expected[is_covered])


def test_relu_propagates_nan(backend):
    x, w = (
        backend.put(np.array([[np.nan, -1, 2]], "float32")),
        backend.put(np.ones((1, 1, 1), "float32")),
    )
    for options in ({}, {"residual": x}):
        result = backend.get(convlib.conv1d(x, w, activation="relu", alpha=0, **options))
        np.testing.assert_array_equal(result, [[np.nan, 0, 2]])


def test_half_types_accumulate_in_float32(backend):
    ones = backend.put(np.ones((1, 40, 40), ml_dtypes.bfloat16))
    assert widen(backend.get(convlib.grad.conv2d_bias(ones))) == 1600

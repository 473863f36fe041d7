"""Winograd and the FFT, forced, on data for which transforms need their error check."""

import numpy as np
import pytest

import convlib

from .. import adversary, structured
from ..backends import CPU_BACKENDS, CannotRunError
from ..campaign import scale_fft_cost
from ..checker import PASSES, assert_accurate, check_pass, draw_array, make_layer, widen
from ..guarantees import assert_guarantees, compute_error_bound

# These layers have no padding, since zero padding times a non-finite value is unspecified.
LAYERS = {
    "3x3": ("winograd", make_layer((2, 20, 23, 29), (24, 20, 3, 3))),
    "5x5 grouped": ("winograd", make_layer((1, 24, 21, 26), (27, 8, 5, 5), groups=3)),
    "dilated": ("winograd", make_layer((1, 9, 30, 33), (17, 9, 3, 3), dilation=(2, 3))),
    "strided": ("winograd", make_layer((1, 16, 41, 38), (16, 16, 5, 4), stride=2)),
    "1-D": ("winograd", make_layer((1, 70, 420), (70, 70, 7))),
    "3-D": ("winograd", make_layer((1, 10, 12, 14, 18), (12, 10, 3, 3, 3))),
    "stem": ("winograd", make_layer((1, 3, 37, 45), (20, 3, 7, 7), stride=2)),
    "3-D stem": ("winograd", make_layer((1, 2, 10, 27, 25), (35, 2, 3, 7, 5), stride=(1, 2, 2))),
    "head": ("winograd", make_layer((1, 37, 24, 27), (5, 37, 5, 5))),
    "signal": ("fft", make_layer((2, 1, 2500), (1, 1, 200))),
    "channels": ("fft", make_layer((1, 4, 900), (6, 2, 70), groups=2)),
    "strided signal": ("fft", make_layer((2, 1, 2501), (2, 1, 200), stride=3)),
    "dilated signal": ("fft", make_layer((2, 2, 2500), (2, 1, 100), dilation=3, groups=2)),
    "sparse image": ("fft", make_layer((1, 1, 110, 141), (1, 1, 9, 13), (2, 3), dilation=(2, 2))),
    "image": ("fft", make_layer((1, 1, 90, 100), (2, 1, 9, 13))),
}
each_real_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])


@pytest.fixture(params=[(name, pass_kind) for name in LAYERS for pass_kind in PASSES], ids="-".join)
def forced(request, cpu, rng):
    """(layer_config, pass_kind, draw, run), with the layer's algorithm forced.

    ``draw(dtype)`` returns Gaussian operands, and ``run(first, second)`` computes the pass.
    """
    name, pass_kind = request.param
    algorithm, layer_config = LAYERS[name]

    def draw(dtype="float32"):
        return [draw_array(rng, shape, dtype) for shape in layer_config.get_shapes(pass_kind)[:2]]

    def run(first, second):
        return layer_config.run(cpu, pass_kind, first, second)

    with cpu.force_algorithm(algorithm), scale_fft_cost(0):
        yield layer_config, pass_kind, draw, run


def draw_operands(forced, dtype="float32"):
    _, _, draw, _ = forced
    return draw(dtype)


def run_and_check(forced, first, second):
    """Run the pass, assert the per-element accuracy guarantees, and return the result."""
    layer_config, pass_kind, _, run = forced
    result = run(first, second)
    assert_guarantees(layer_config, pass_kind, first, second, result)
    return result


def get_interior_region(array):
    return (..., *[slice(size // 4, size // 2) for size in array.shape[2:]])


@each_real_dtype
def test_l2_error_is_bounded_on_gaussian_data(forced, dtype):
    layer_config, pass_kind, draw, run = forced
    operands = draw(dtype)
    assert_accurate(run(*operands), layer_config.compute_expected(pass_kind, *operands))


@each_real_dtype
@pytest.mark.parametrize("fill", [-9999, 1e20, 0])
def test_error_is_local_beside_fill_value(forced, dtype, fill):
    first, second = draw_operands(forced, dtype)
    first *= 1e-3
    first[get_interior_region(first)] = fill
    run_and_check(forced, first, second)


@each_real_dtype
def test_guarantees_hold_on_structured_data(forced, dtype):
    """Every kind of input is tested. The kind of filter depends on the layer."""
    layer_config, pass_kind, _, _ = forced
    rng = np.random.default_rng(
        [*layer_config.x_shape, PASSES.index(pass_kind), np.dtype(dtype).itemsize]
    )
    for input in structured.INPUTS:
        run_and_check(forced, *structured.draw_operands(rng, layer_config, pass_kind, dtype, input))


def test_error_is_local_around_spike_or_isolated_region(forced):
    first, second = draw_operands(forced)
    spiked = first.copy()
    spiked[(..., *[size // 2 for size in first.shape[2:]])] = 1e7
    run_and_check(forced, spiked, second)
    isolated_region = np.zeros_like(first)
    isolated_region[get_interior_region(first)] = first[get_interior_region(first)]
    run_and_check(forced, isolated_region, second)


def test_error_is_local_when_spike_is_multiplied_by_zeros(forced):
    first, second = draw_operands(forced)
    first[..., -1] = 1e9
    second[..., -1] = 0
    run_and_check(forced, first, second)


@pytest.mark.parametrize("pattern", ["constant", "alternating", "ramp"])
def test_guarantees_hold_for_one_tap_filters_on_periodic_data(forced, pattern):
    first, second = draw_operands(forced)
    index = np.indices(first.shape[2:]).sum(0)
    patterns = {"constant": 0.1, "alternating": 0.1 * (-1) ** index, "ramp": 1.7 ** (index % 40)}
    first[...] = patterns[pattern]
    second[..., 1:] = 0
    run_and_check(forced, first, np.full_like(second, 0.7) * (second != 0))


@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_values_propagate_as_in_direct_convolution(forced, rng, operand, value):
    layer_config, pass_kind, draw, run = forced
    operands = draw()
    operands[0][get_interior_region(operands[0])] = 0
    operands[operand].flat[[rng.integers(operands[operand].size), -1]] = value
    with np.errstate(invalid="ignore"):
        expected = layer_config.compute_expected(pass_kind, *operands)
    result, finite = run(*operands), np.isfinite(expected)
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    assert_accurate(result[finite], expected[finite])


def test_non_negative_operands_give_non_negative_result(forced):
    first, second = (np.where(array > 1.8, array, -0.0) for array in draw_operands(forced))
    assert (run_and_check(forced, first, second) >= 0).all()


@each_real_dtype
@pytest.mark.parametrize(
    "exponent_fractions",
    [(0.97, -0.5), (-0.5, 0.97), (0.45, 0.45), (-1.03, 0.5), (0.5, -1.03), (-0.45, -0.45)],
)
def test_guarantees_hold_near_overflow_and_underflow(forced, dtype, exponent_fractions):
    scales = [2.0 ** int(fraction * np.finfo(dtype).maxexp) for fraction in exponent_fractions]
    first, second = (
        (widen(array) * scale).astype(dtype)
        for array, scale in zip(draw_operands(forced, dtype), scales, strict=True)
    )
    layer_config, pass_kind, _, run = forced
    # Scaling by powers of two is exact, and keeps the reference and the bound in range.
    unscaled = widen(first) / scales[0], widen(second) / scales[1]
    error = np.abs(
        widen(run(first, second)) / (scales[0] * scales[1])
        - layer_config.compute_expected(pass_kind, *unscaled)
    )
    assert (error <= compute_error_bound(layer_config, pass_kind, *unscaled, dtype)).all()


@pytest.mark.parametrize(
    ("dtype", "view", "extra"),
    [
        ("float32", "channels_last", "out"),
        ("float64", "contiguous", "residual"),
        ("float16", "channels_last", "residual"),
        ("complex64", "contiguous", "out"),
    ],
)
@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize(
    ("algorithm", "layer_config"),
    [
        ("winograd", make_layer((2, 140, 11, 21), (135, 140, 3, 3), padding=1, mode="reflect")),
        ("winograd", make_layer((2, 16, 24, 28), (32, 16, 4, 4), 2, 1, transposed=True)),
        (
            "fft",
            make_layer((2, 2, 70_000), (2, 1, 66), padding=((60, 5),), groups=2, mode="circular"),
        ),
        ("fft", make_layer((1, 2, 90_000), (2, 2, 66), 3, 70, 2, mode="reflect")),
        ("fft", make_layer((1, 2, 90_001), (4, 1, 66), 2, 9, 4, groups=2, transposed=True)),
    ],
)
def test_transforms_match_reference_with_padding_and_epilogue(
    cpu, algorithm, layer_config, pass_kind, dtype, view, extra
):
    with cpu.force_algorithm(algorithm):
        check_pass(
            cpu,
            layer_config,
            pass_kind,
            dtype=dtype,
            views=(view,) * 4,
            extras=("bias", "relu", extra),
        )


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("value", [1e20, 1e20j, complex(1, np.inf), np.nan])
def test_fft_error_is_local_around_complex_outlier(cpu, rng, pass_kind, value):
    layer_config = LAYERS["strided signal"][1]
    first, second = (
        draw_array(rng, shape, "complex64") for shape in layer_config.get_shapes(pass_kind)[:2]
    )
    first[0, 0, 100] = value
    with cpu.force_algorithm("fft"):
        result = layer_config.run(cpu, pass_kind, first, second)
    assert_guarantees(layer_config, pass_kind, first, second, result)


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize(
    ("taps", "stride", "dilation", "dtype"),
    [(4096, 1, 1, "complex64"), (8192, 2, 1, "f4"), (4096, 1, 4, "f4"), (50_000, 1, 1, "f4")],
)
def test_planner_chooses_fft_for_long_kernels(cpu, pass_kind, taps, stride, dilation, dtype):
    layer_config = make_layer((1, 1, 2**20), (1, 1, taps), stride, 0, dilation)
    operands = [np.empty(shape, dtype) for shape in layer_config.get_shapes(pass_kind)[:2]]
    function, arguments, options = layer_config.make_call(pass_kind, *operands)
    assert convlib.explain(function, *arguments, **options).algorithm == "fft"


@each_real_dtype
@pytest.mark.parametrize(
    ("algorithm", "layer_config", "pass_kind"),
    [
        ("winograd", make_layer((4, 8, 318, 322), (8, 8, 3, 3)), "weight"),
        ("winograd", make_layer((1, 7000, 10, 10), (8, 7000, 3, 3)), "forward"),
        ("fft", make_layer((1, 1, 400_200), (1, 1, 201)), "weight"),
        ("fft", make_layer((1, 4000, 300), (1, 4000, 100)), "forward"),
    ],
)
def test_l2_error_is_bounded_for_long_reductions(
    cpu, rng, algorithm, layer_config, pass_kind, dtype
):
    # On multiples of 2**-12 the float64 reference is exact.
    first, second = (
        np.round(draw_array(rng, shape, dtype) * 4096) / 4096
        for shape in layer_config.get_shapes(pass_kind)[:2]
    )
    with cpu.force_algorithm(algorithm):
        assert_accurate(
            layer_config.run(cpu, pass_kind, first, second),
            layer_config.compute_expected(pass_kind, first, second),
        )


@pytest.mark.parametrize("scale", [1, 1 / 16])
@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("name", ["stem", "head"])
def test_winograd_is_exact_for_fixed_point_filters(cpu, rng, name, pass_kind, scale):
    layer_config = LAYERS[name][1]
    first, second = (
        rng.integers(low, 128, shape).astype("float32")
        for low, shape in zip((0, -127), layer_config.get_shapes(pass_kind), strict=False)
    )
    with cpu.force_algorithm("winograd"):
        result = layer_config.run(cpu, pass_kind, first, second * scale)
    np.testing.assert_array_equal(
        result, layer_config.compute_expected(pass_kind, first, second * scale)
    )


def test_winograd_is_exact_for_one_integer_filter_among_gaussian_ones(cpu, rng):
    layer_config = LAYERS["stem"][1]
    image = rng.integers(0, 256, layer_config.x_shape).astype("float32")
    weight = draw_array(rng, layer_config.w_shape, "float32")
    weight[17] = rng.integers(-9, 10, weight.shape[1:])
    with cpu.force_algorithm("winograd"):
        result = layer_config.run(cpu, "forward", image, weight)
    np.testing.assert_array_equal(
        result[:, 17], layer_config.compute_expected("forward", image, weight)[:, 17]
    )


@pytest.mark.parametrize("name", LAYERS)
def test_transforms_are_unavailable_for_strict_and_integer_calls(cpu, name):
    algorithm, layer_config = LAYERS[name]
    x, w = np.ones(layer_config.x_shape, "uint8"), np.ones(layer_config.w_shape, "float32")
    for weight, precision in [(w, "strict"), (w.astype(int), "auto")]:
        with cpu.force_algorithm(algorithm), pytest.raises(CannotRunError):
            layer_config.run(cpu, "forward", x, weight, precision=precision)


@pytest.mark.parametrize("taps", [(3, 3), (2, 2)])
@pytest.mark.parametrize("channels", [16, 64, 512])
def test_winograd_error_is_bounded_when_equal_terms_cancel(rng, taps, channels):
    assert (
        adversary.measure_winograd_error_ratio(rng, taps, (6, 6), channels, 4000 // channels) <= 1
    )


@each_real_dtype
@pytest.mark.parametrize("cost_fraction", [0, 0.01, 0.05, 0.2])
@pytest.mark.parametrize("seed", range(6))
def test_successive_fft_fallbacks_preserve_accepted_outputs(seed, cost_fraction, dtype):
    """The operands span 16 decades, so that several fallbacks run on one segment."""
    layer_config, rng = (
        make_layer((1, 1, 60, 57), (1, 1, 11, 11), padding=7),
        np.random.default_rng(seed),
    )
    x, w = (
        (10 ** rng.uniform(-15, 1, shape) * (rng.random(shape) < density)).astype(dtype)
        for shape, density in ((layer_config.x_shape, 0.08), (layer_config.w_shape, 0.3))
    )
    with CPU_BACKENDS[-1].force_algorithm("fft"), scale_fft_cost(cost_fraction):
        assert_guarantees(
            layer_config, "forward", x, w, layer_config.run(CPU_BACKENDS[-1], "forward", x, w)
        )


@each_real_dtype
@pytest.mark.parametrize("padding", [(0, 0), (40, 40), (80, 80), (80, 3), (0, 100), (100, 90)])
@pytest.mark.parametrize("pass_kind", PASSES)
def test_fft_matches_reference_when_zero_padding_wraps(cpu, rng, pass_kind, padding, dtype):
    layer_config = make_layer((2, 1, 150), (1, 1, 81), padding=(padding,))
    with cpu.force_algorithm("fft"):
        check_pass(cpu, layer_config, pass_kind, dtype=dtype)

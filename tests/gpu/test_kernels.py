"""Each GPU engine and multiply type, at tile edges and on special values."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

import convlib
from convlib._cuda.gemm_costs import rank_tilings

from ..checker import PASSES, assert_accurate, check_pass, draw_array, make_layer, widen
from ..guarantees import assert_guarantees
from ..views import VIEWS

LAYERS = {
    "padded": make_layer((2, 24, 13, 19), (40, 24, 3, 3), padding=1),
    "phases": make_layer((3, 16, 11, 14), (72, 8, 5, 4), (2, 3), 2, (1, 2), 2, "symmetric"),
    "volume": make_layer((1, 17, 5, 6, 9), (9, 17, 2, 3, 3), (3, 1, 1), 1, mode="circular"),
    "stem": make_layer((2, 3, 14, 16), (16, 3, 7, 7), 2, 3),
    "pointwise": make_layer((3, 40, 4, 8), (24, 40, 1, 1)),
    "upsampling": make_layer((2, 8, 8, 12), (16, 8, 2, 4), (2, 4), (0, 2), transposed=True),
    "depthwise": make_layer((2, 8, 8, 12), (8, 1, 3, 3), 2, 1, groups=8),
}
LARGE = make_layer((8, 64, 32, 32), (64, 64, 3, 3))
DTYPES = ["float32", "float16", ml_dtypes.bfloat16, "complex64"]
UNPADDED = make_layer((2, 16, 9, 13), (24, 16, 3, 3), stride=(1, 2))

each_pass = pytest.mark.parametrize("pass_kind", PASSES)
each_engine = pytest.mark.parametrize("algorithm", ["dense", "stencil"])


def draw_operands(rng, layer_config, pass_kind, dtype="float32"):
    return [draw_array(rng, shape, dtype) for shape in layer_config.get_shapes(pass_kind)[:2]]


def explain_pass(backend, layer_config, pass_kind, dtype, **options):
    arrays = [
        backend.put(np.zeros(shape, dtype)) for shape in layer_config.get_shapes(pass_kind)[:2]
    ]
    function, arguments, options = layer_config.make_call(pass_kind, *arrays, **options)
    return convlib.explain(function, *arguments, **options)


def check_layouts(backend, layer_config, pass_kind, dtype):
    for view in ("contiguous", "channels_last"):
        check_pass(
            backend,
            layer_config,
            pass_kind,
            dtype=dtype,
            views=(view,) * 4,
            extras=("out", "bias", "residual"),
        )


@each_pass
@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.parametrize("name", LAYERS)
def test_gemm_matches_the_reference(tensor_cores, name, dtype, pass_kind):
    with tensor_cores.force_algorithm("dense"):
        check_layouts(tensor_cores, LAYERS[name], pass_kind, dtype)


@each_pass
@pytest.mark.parametrize("dtype", ["float64", *DTYPES], ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.parametrize("name", LAYERS)
def test_direct_kernels_match_the_reference(gpu, name, dtype, pass_kind):
    with gpu.force_algorithm("stencil"):
        check_layouts(gpu, LAYERS[name], pass_kind, dtype)


@pytest.mark.parametrize("algorithm", ["dense", "stencil", "plain"])
@each_pass
@pytest.mark.parametrize("name", ["padded", "phases", "stem"])
def test_64_bit_indices_match_the_reference(gpu, monkeypatch, name, pass_kind, algorithm):
    monkeypatch.setattr("convlib._cuda.operands.MAX_NARROW_INDEX", 0)
    with gpu.force_algorithm(algorithm):
        check_layouts(gpu, LAYERS[name], pass_kind, "float32")


@each_pass
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_strict_precision_and_turing_use_no_tensor_cores(any_generation, pass_kind, dtype):
    precision = "auto" if "turing" in any_generation.name else "strict"
    assert (
        explain_pass(any_generation, LARGE, pass_kind, dtype, precision=precision).algorithm
        == "stencil"
    )
    check_pass(
        any_generation,
        LAYERS["padded"],
        pass_kind,
        dtype=dtype,
        views=("channels_last",) * 4,
        exact=True,
    )


@each_pass
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("view", ["contiguous", "channels_last"])
@pytest.mark.parametrize("name", ["padded", "stem"])
def test_every_gemm_tiling_is_exact_on_integers(
    tensor_cores, monkeypatch, rng, name, view, dtype, pass_kind
):
    """Other layers choose other tilings than these would, so each run uses a random one."""

    def choose_tiling(layer, device):
        tilings = rank_tilings(layer, device)
        return tilings[rng.integers(len(tilings))]

    monkeypatch.setattr("convlib._cuda.choice.choose_tiling", choose_tiling)
    rng = np.random.default_rng([len(name), len(view), len(dtype), len(pass_kind)])
    for _ in range(3):
        with tensor_cores.force_algorithm("dense"):
            check_pass(
                tensor_cores,
                LAYERS[name],
                pass_kind,
                dtype=dtype,
                views=(view,) * 4,
                exact=True,
                precision="auto",
            )


@each_pass
def test_tf32_rounds_the_operands_and_nothing_else(tensor_cores, rng, pass_kind):
    gpu = tensor_cores

    def round_to_tf32(array):
        return ((array.view("uint32") + 0x1000) & 0xFFFFE000).view("float32")

    layer_config = UNPADDED
    # A set lowest bit rules out ties, which GPUs break in different ways.
    arrays = [
        (array.view("uint32") | 1).view("float32")
        for array in draw_operands(rng, layer_config, pass_kind)
    ]
    with gpu.force_algorithm("dense"):
        result = layer_config.run(gpu, pass_kind, *arrays, precision="tf32")
    assert_accurate(result, layer_config.compute_expected(pass_kind, *map(round_to_tf32, arrays)))


@each_engine
@each_pass
@pytest.mark.parametrize(
    "scales", [(1e-42, 1e30), (1e30, 1e-42), (1e-36, 1e10), (1e-31, 1), (1e-19, 1e-17)]
)
def test_tiny_and_subnormal_operands_are_accurate(gpu, rng, algorithm, pass_kind, scales):
    arrays = draw_operands(rng, UNPADDED, pass_kind)
    arrays = [
        (widen(array) * scale).astype("float32")
        for array, scale in zip(arrays, scales, strict=True)
    ]
    with gpu.force_algorithm(algorithm):
        assert_accurate(
            UNPADDED.run(gpu, pass_kind, *arrays), UNPADDED.compute_expected(pass_kind, *arrays)
        )


@each_pass
@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize("precision", ["auto", "tf32"])
def test_the_largest_float_does_not_round_to_infinity(gpu, rng, pass_kind, operand, precision):
    arrays = [np.sign(array) / 1024 for array in draw_operands(rng, UNPADDED, pass_kind)]
    arrays[operand].flat[100] = np.finfo("float32").max
    with gpu.force_algorithm("dense"):
        result = UNPADDED.run(gpu, pass_kind, *arrays, precision=precision)
    np.testing.assert_allclose(result, UNPADDED.compute_expected(pass_kind, *arrays), rtol=3e-6)


@each_pass
@pytest.mark.parametrize(
    ("algorithm", "dtype"),
    [*product(["dense", "stencil"], ["float32", "float16"]), ("stencil", "float64")],
)
def test_a_nan_with_any_payload_reaches_exactly_its_outputs(gpu, rng, algorithm, pass_kind, dtype):
    first, second = draw_operands(rng, UNPADDED, pass_kind, dtype)
    first.view(f"i{first.itemsize}").flat[[40, 500]] = -1, np.iinfo(f"i{first.itemsize}").max
    expected = np.isnan(UNPADDED.compute_expected(pass_kind, first, second))
    with gpu.force_algorithm(algorithm):
        for precision in ("auto", "tf32"):
            result = UNPADDED.run(gpu, pass_kind, first, second, precision=precision)
            np.testing.assert_array_equal(np.isnan(result), expected)


@each_pass
@pytest.mark.parametrize("integer_filter_index", [0, 13, 39])
def test_one_integer_filter_among_learnt_ones_is_exact(gpu, rng, pass_kind, integer_filter_index):
    """4097 x 257 is too small by one as a split product."""
    layer_config = make_layer((2, 40, 9, 13), (40, 40, 3, 3))
    first, second = draw_operands(rng, layer_config, pass_kind)
    first = np.where(first > 2.4, 4097, 0).astype("float32")
    filter = (
        np.s_[integer_filter_index] if pass_kind == "forward" else np.s_[:, integer_filter_index]
    )
    second[filter] = np.where(second[filter] > 0, 257, -1)
    with gpu.force_algorithm("dense"):
        result = layer_config.run(gpu, pass_kind, first, second)
    assert_guarantees(layer_config, pass_kind, first, second, result)
    filter_outputs = (
        np.s_[integer_filter_index] if pass_kind == "weight" else np.s_[:, integer_filter_index]
    )
    np.testing.assert_array_equal(
        result[filter_outputs],
        layer_config.compute_expected(pass_kind, first, second)[filter_outputs],
    )


@each_pass
def test_integer_operands_are_not_rounded_to_the_half_type(gpu, rng, pass_kind):
    first_shape, second_shape, _ = UNPADDED.get_shapes(pass_kind)
    first = rng.integers(2049, 4000, first_shape, "int16")
    second = draw_array(rng, second_shape, "float16") / 256
    result = UNPADDED.run(gpu, pass_kind, first, second)
    assert_accurate(result, UNPADDED.compute_expected(pass_kind, first, second))


@each_engine
def test_a_residual_in_place_is_added_once_in_gaps_and_infinite_outputs(gpu, rng, algorithm):
    layer_config = make_layer((2, 9, 14, 17), (8, 9, 2, 2), stride=(3, 5), transposed=True)
    y, w = draw_operands(rng, layer_config, "input")
    y.flat[7] = np.inf
    previous = draw_array(rng, layer_config.x_shape, "float32")
    with np.errstate(invalid="ignore"):
        expected = layer_config.compute_expected("input", y, w) + previous
    out = gpu.put(previous)
    function, arguments, options = layer_config.make_call("input", gpu.put(y), gpu.put(w))
    with gpu.force_algorithm(algorithm):
        function(*arguments, **options, residual=out, out=out)
    np.testing.assert_allclose(gpu.get(out), expected, atol=1e-5)


@each_engine
@pytest.mark.parametrize("pass_kind", PASSES[:2])
@pytest.mark.parametrize("dtype", ["float32", "float16", "complex64"])
@pytest.mark.parametrize("view", ["contiguous", "channels_last"])
def test_a_small_image_is_summed_in_slices(full_size_gpu, algorithm, pass_kind, dtype, view):
    """The input gradient has gaps."""
    inputs, filters = (1600, 10) if pass_kind == "forward" else (10, 1600)
    shapes = (1, inputs, 3, 9), (filters, inputs, 3, 3)
    layer_config = make_layer(*shapes, (1, 4), (1, 0), transposed=pass_kind == "input")
    extras = ("out", "bias", "residual", "relu")
    with full_size_gpu.force_algorithm(algorithm):
        assert "slices" in explain_pass(full_size_gpu, layer_config, pass_kind, dtype).details
        check_pass(
            full_size_gpu, layer_config, pass_kind, dtype=dtype, views=(view,) * 4, extras=extras
        )


def test_infinities_in_slices_reach_exactly_their_outputs(full_size_gpu, rng):
    layer_config = make_layer((1, 700, 5, 5), (9, 700, 3, 3))
    x, w = draw_operands(rng, layer_config, "forward")
    x[0, 3, 0, 0], x[0, 666, 1, 1] = np.inf, -np.inf
    with full_size_gpu.force_algorithm("dense"):
        assert "slices" in explain_pass(full_size_gpu, layer_config, "forward", "float32").details
        assert_guarantees(
            layer_config, "forward", x, w, layer_config.run(full_size_gpu, "forward", x, w)
        )


@each_engine
@each_pass
@pytest.mark.parametrize("taps", [(1, 1, 1), (3, 1, 1)])
def test_pointwise_axes_merge_where_strides_allow(gpu, algorithm, pass_kind, taps):
    layer_config = make_layer((3, 8, 4, 3, 6), (136, 8, *taps))
    with gpu.force_algorithm(algorithm):
        for view, reversed_index in product(["contiguous", "channels_last"], range(5)):
            views = ["reversed" if index == reversed_index else view for index in range(4)]
            check_pass(
                gpu,
                layer_config,
                pass_kind,
                views=views,
                extras=("out", "residual"),
                exact=True,
                precision="auto",
            )


@pytest.mark.parametrize("pass_kind", PASSES[:2])
@pytest.mark.parametrize("dtype", ["float32", "float16", "complex64"])
def test_packed_weights_give_the_same_bits(full_size_gpu, rng, pass_kind, dtype):
    """At any size, in slices or not, and without packing again."""
    w = draw_array(rng, (40, 40, 3, 3), dtype)
    packed = convlib.pack(full_size_gpu.put(w))
    with full_size_gpu.force_algorithm("dense"):
        for size in (3, 9):
            layer_config = make_layer((1, 40, size, size), w.shape, padding=1)
            first = draw_operands(rng, layer_config, pass_kind, dtype)[0]
            function, arguments, options = layer_config.make_call(
                pass_kind, full_size_gpu.put(first), packed
            )
            result = full_size_gpu.get(function(*arguments, **options))
            np.testing.assert_array_equal(
                result, layer_config.run(full_size_gpu, pass_kind, first, w)
            )
    assert len(packed._cache.entries) == 1


@each_pass
def test_dilation_larger_than_the_input_is_exact(gpu, pass_kind):
    layer_config = make_layer((1, 2, 40), (3, 2, 3), 2, 100_001, 100_001)
    for algorithm in layer_config.list_algorithms(gpu, pass_kind):
        with gpu.force_algorithm(algorithm):
            check_pass(gpu, layer_config, pass_kind, exact=True, precision="auto")


@each_pass
@pytest.mark.parametrize("view", ["unaligned", "swapped"])
@pytest.mark.parametrize("dtype", ["float16", "complex64"])
def test_unaligned_and_byteswapped_arrays_match_the_reference(gpu, pass_kind, view, dtype):
    layer_config = make_layer((2, 3, 9), (4, 3, 3), 2, 2, mode="reflect")
    for views in (("contiguous",) * 4, (view,) * 4):  # The second must not reuse the first's plan.
        check_pass(
            gpu,
            layer_config,
            pass_kind,
            dtype=dtype,
            views=views,
            extras=("out", "bias", "residual"),
        )


@each_engine
@each_pass
def test_results_are_bitwise_reproducible_at_any_alignment(gpu, rng, algorithm, pass_kind):
    def make_offset_copy(array):
        moved = np.moveaxis(array, 1, -1)
        buffer = np.empty(moved.size + 1, array.dtype)[1:].reshape(moved.shape)
        buffer[...] = moved
        return np.moveaxis(buffer, -1, 1)

    layer_config = LAYERS["padded"]
    arrays = [
        VIEWS["channels_last"](array) for array in draw_operands(rng, layer_config, pass_kind)
    ]
    with gpu.force_algorithm(algorithm):
        first = layer_config.run(gpu, pass_kind, *arrays)
        np.testing.assert_array_equal(layer_config.run(gpu, pass_kind, *arrays), first)
        np.testing.assert_array_equal(
            layer_config.run(gpu, pass_kind, *map(make_offset_copy, arrays)), first
        )

"""The GPU's FFT: its accuracy guarantees, its direct fallback, and its use of cuFFT."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import prod
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest

import convlib
from convlib._cuda.fft import costs, transforms

from .. import structured
from ..backends import CannotRunError
from ..checker import PASSES, check_pass, draw_array, make_layer
from ..constant_padding import convolve_filled
from ..cpu import test_fast_algorithms as shared
from ..guarantees import assert_guarantees
from ..views import VIEWS
from . import host_cupy
from .recording import Recorder
from .traffic import TrafficBackend

LAYERS = {
    name: layer_config
    for name, (algorithm, layer_config) in shared.LAYERS.items()
    if algorithm == "fft"
}
SIGNAL, IMAGE = make_layer((1, 1, 9000), (1, 1, 1000)), make_layer((1, 1, 100, 120), (1, 1, 21, 33))
DTYPES = ["float32", "float64", "float16", ml_dtypes.bfloat16, "complex64", "complex128"]

each_pass = pytest.mark.parametrize("pass_kind", PASSES)
each_real_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])


def draw_operands(rng, layer_config, pass_kind, dtype="float32", **options):
    return [
        draw_array(rng, shape, dtype, **options) for shape in layer_config.get_shapes(pass_kind)[:2]
    ]


@pytest.fixture(params=LAYERS)
def fft_layer(request):
    return LAYERS[request.param]


@pytest.fixture(params=PASSES)
def forced(request, gpu, rng, fft_layer):
    """The GPU version of the fixture that the CPU tests, imported below, use."""
    layer_config, pass_kind = fft_layer, request.param
    with gpu.force_algorithm("fft"):
        yield (
            layer_config,
            pass_kind,
            lambda dtype="float32": draw_operands(rng, layer_config, pass_kind, dtype),
            lambda first, second: layer_config.run(gpu, pass_kind, first, second),
        )


test_l2_error_is_bounded_on_gaussian_data = shared.test_l2_error_is_bounded_on_gaussian_data
test_fill_values = shared.test_error_is_local_beside_fill_value
test_guarantees_hold_on_structured_data = shared.test_guarantees_hold_on_structured_data
test_spikes = shared.test_error_is_local_around_spike_or_isolated_region
test_non_finite_values = shared.test_non_finite_values_propagate_as_in_direct_convolution
test_no_negative_result = shared.test_non_negative_operands_give_non_negative_result
test_extreme_values = shared.test_guarantees_hold_near_overflow_and_underflow


@contextmanager
def limit_workspace(size):
    with patch.object(costs, "get_workspace_limit", lambda problem: costs.FALLBACK_BYTES + size):
        yield


def draw_layer(rng):
    taps = [[70], [130], [9, 11], [66, 1], [1, 67], [4, 3, 6], [9, 1, 8]][rng.integers(7)]
    stride = rng.choice([1, 1, 2, 3], len(taps)).tolist()
    dilation = rng.permutation([rng.choice([1, 2, 3]), *[1] * (len(taps) - 1)]).tolist()
    extents = (np.array(taps) - 1) * dilation + 1
    # Two outputs at least, since a block must span a stride.
    sizes = extents + stride + rng.integers(0, [0, 900, 16, 4][len(taps)], len(taps))
    # Never causal, which may rule the FFT out.
    padding = [tuple(rng.integers(0, max(extent - 1, 1), 2).tolist()) for extent in extents]
    mode = rng.choice(["zeros"] * 4 + ["reflect", "replicate", "circular", "symmetric"]).item()
    batch, groups, inputs, outputs = rng.integers(1, 4 if len(taps) == 1 else 3, 4).tolist()
    return make_layer(
        (batch, groups * inputs, *sizes.tolist()), (groups * outputs, inputs, *taps), stride,
        padding, dilation, groups, mode, transposed=mode == "zeros" and rng.random() < 0.2,
    )  # fmt: skip


@each_pass
@pytest.mark.parametrize(
    "seed", [*range(8), *[pytest.param(n, marks=pytest.mark.sweep) for n in range(8, 20)]]
)
def test_any_geometry_dtype_view_and_epilogue_in_several_blocks(gpu, seed, pass_kind):
    rng = np.random.default_rng(seed)
    layer_config, dtype = draw_layer(rng), DTYPES[seed % len(DTYPES)]
    views = rng.choice(["contiguous", "channels_last", *VIEWS], 4).tolist()
    extras = rng.choice(["out", "bias", "residual", "relu"], 2).tolist()
    for bits in range(14, 30):
        try:
            with limit_workspace(1 << bits), gpu.force_algorithm("fft"):
                return check_pass(
                    gpu, layer_config, pass_kind, dtype=dtype, views=views, extras=extras, seed=seed
                )
        except CannotRunError:
            continue
    pytest.fail("the FFT supports this layer at no workspace limit")


@each_real_dtype
@each_pass
def test_rejected_outputs_in_several_blocks_are_recomputed(gpu, rng, pass_kind, dtype):
    layer_config = make_layer((3, 4, 1500), (6, 2, 70), stride=2, groups=2)
    first, second = structured.draw_operands(
        rng, layer_config, pass_kind, dtype, structured.draw_noise, structured.draw_noise
    )
    first[1, 2, 300], first[2, 0, 500] = 1e30, np.inf
    with limit_workspace(1 << 19), gpu.force_algorithm("fft"):
        assert_guarantees(
            layer_config, pass_kind, first, second, layer_config.run(gpu, pass_kind, first, second)
        )


@each_pass
def test_a_layer_of_many_channels_recomputes_rejected_outputs(gpu, rng, pass_kind):
    layer_config = make_layer((1, 16, 300), (24, 16, 65))
    first, second = draw_operands(rng, layer_config, pass_kind)
    first[0, 3, 100] = 1e30
    function, arguments, options = layer_config.make_call(
        pass_kind, gpu.put(first), gpu.put(second)
    )
    with gpu.force_algorithm("fft"):
        assert_guarantees(
            layer_config, pass_kind, first, second, gpu.get(function(*arguments, **options))
        )


@pytest.mark.parametrize(("dtype", "bits"), [("float32", 12), ("float64", 41)])
@pytest.mark.parametrize("peak_exponent", [0, 60])
def test_integers_are_exact_up_to_the_type_s_range(gpu, rng, dtype, bits, peak_exponent):
    """A large element makes the FFT's error too large for rounding to the quantum."""
    layer_config = make_layer((1, 1, 3000), (1, 1, 256))
    x, w = (
        rng.integers(-(2**bits), 2**bits, layer_config.x_shape),
        rng.integers(-15, 16, layer_config.w_shape),
    )
    expected = np.correlate(x[0, 0], w[0, 0])
    x = x.astype(dtype)
    x[..., 0] = 2.0**peak_exponent
    with gpu.force_algorithm("fft"):
        result = layer_config.run(gpu, "forward", x, w.astype(dtype))
    np.testing.assert_array_equal(result[0, 0, 1:], expected[1:])


@pytest.mark.parametrize("fill", [2.5, np.nan])
def test_constant_padding_meets_the_guarantees(gpu, rng, fill):
    x, w = rng.integers(0, 256, (1, 1, 700), "uint8"), draw_array(rng, (2, 1, 90), "float32")
    padded = np.pad(x.astype("float32"), [(0, 0), (0, 0), (30, 30)], constant_values=fill)
    with gpu.force_algorithm("fft"):
        result = gpu.get(convolve_filled(fill, gpu.put(x), gpu.put(w), padding=30))
    assert_guarantees(make_layer(padded.shape, w.shape), "forward", padded, w, result)


def count_recomputed_bytes(layer_config, pass_kind, first, second):
    """Check the guarantees, and return the byte count that the direct fallback writes."""
    with TrafficBackend().activate() as backend, backend.force_algorithm("fft"):
        assert_guarantees(
            layer_config,
            pass_kind,
            first,
            second,
            layer_config.run(backend, pass_kind, first, second),
        )
    assert backend.moved_bytes.keys() & {"direct", "direct_weight_gradient"}
    return (backend.moved_bytes["direct"] + backend.moved_bytes["direct_weight_gradient"])[1].sum()


def draw_sparse_noise(rng, shape):
    return structured.draw_noise(rng, shape) * (rng.random(shape) < 1e-3)


def draw_noise_with_zero_run(rng, shape):
    return structured.draw_noise(rng, shape) * (np.indices(shape)[-1] * 3 // shape[-1] != 1)


def draw_non_finite(rng, shape):
    values = structured.draw_noise(rng, shape)
    values.flat[rng.integers(values.size, size=6)] = [np.nan, np.inf, -np.inf] * 2
    return values


def make_gaussian(rng, shape):
    return np.broadcast_to(np.exp(-(np.linspace(-5, 5, shape[-1]) ** 2)), shape)


@each_real_dtype
@pytest.mark.parametrize("layer_config", [SIGNAL, IMAGE], ids=["signal", "image"])
@pytest.mark.parametrize(
    ("pass_kind", "input", "filter"),
    [
        *[(pass_kind, structured.draw_noise, structured.draw_noise) for pass_kind in PASSES],
        ("forward", structured.draw_noise, make_gaussian),
        ("forward", draw_sparse_noise, make_gaussian),
        ("input", draw_noise_with_zero_run, structured.draw_noise),
        ("forward", draw_non_finite, structured.draw_sparse_taps),
        ("forward", structured.draw_mask, structured.draw_disk),
        ("forward", structured.draw_counts, structured.draw_integers),
    ],
)
def test_typical_data_needs_no_fallback(rng, layer_config, pass_kind, input, filter, dtype):
    assert not count_recomputed_bytes(
        layer_config,
        pass_kind,
        *structured.draw_operands(rng, layer_config, pass_kind, dtype, input, filter),
    )


def test_fallback_recomputes_only_the_tiles_near_a_large_value(rng):
    layer_config = make_layer((1, 1, 40_000), (1, 1, 200))
    first, second = draw_operands(rng, layer_config, "forward")
    first[..., 20_000] = 1e30
    assert 0 < count_recomputed_bytes(layer_config, "forward", first, second) < first.nbytes / 4


@each_real_dtype
@each_pass
def test_no_data_makes_the_host_wait_or_changes_the_launches(emulated, rng, pass_kind, dtype):
    layer_config, launched = LAYERS["signal"], []
    with emulated.force_algorithm("fft"):
        for input in (
            structured.draw_noise,
            draw_sparse_noise,
            draw_non_finite,
            structured.draw_decay,
        ):
            operands = structured.draw_operands(
                rng, layer_config, pass_kind, dtype, input, structured.draw_noise
            )
            function, arguments, options = layer_config.make_call(
                pass_kind, *map(emulated.put, operands)
            )
            emulated.cupy.launched.clear()
            read_count = host_cupy.state.host_read_count
            with patch.object(host_cupy.DeviceArray, "__array_ufunc__", None):
                function(*arguments, **options)
            assert host_cupy.state.host_read_count == read_count
            launched.append(tuple(emulated.cupy.launched))
    assert len(set(launched)) == 1
    assert launched[0].count("cufft") == 2


@each_pass
def test_a_graph_holds_no_plan_and_compiles_nothing(emulated, rng, monkeypatch, pass_kind):
    """The mock's cuFFT plans fail if they are created or run during capture."""
    layer_config = LAYERS["channels"]
    first, second = draw_operands(rng, layer_config, pass_kind)
    with emulated.force_algorithm("fft"):
        layer_config.run(emulated, pass_kind, first, second)
        monkeypatch.setattr("convlib._cuda.CompiledLaunch", None)
        monkeypatch.setattr(host_cupy.state, "is_capturing", True)
        assert_guarantees(
            layer_config,
            pass_kind,
            first,
            second,
            layer_config.run(emulated, pass_kind, first, second),
        )


def test_each_stream_and_thread_has_a_separate_cufft_plan(emulated, rng, monkeypatch):
    """The mock's cuFFT plans fail on a second stream or thread."""
    layer_config = LAYERS["signal"]
    operands = draw_operands(rng, layer_config, "forward")

    def run():
        return layer_config.run(emulated, "forward", *operands).tobytes()

    with emulated.force_algorithm("fft"), ThreadPoolExecutor(1) as pool:
        expected = run()
        assert pool.submit(run).result() == expected
        monkeypatch.setattr(host_cupy.state, "stream", 1)
        assert run() == expected


@each_pass
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_failed_allocation_leaves_out_unchanged_or_falls_back(gpu, rng, pass_kind, mode):
    layer_config = make_layer((2, 1, 900), (1, 1, 80), padding=20, mode=mode)
    first, second = draw_operands(rng, layer_config, pass_kind, integers=True)
    expected = layer_config.compute_expected(pass_kind, first, second)
    for max_allocation_count in range(6):
        out, sizes = gpu.put(np.full(expected.shape, 0.5, "float32")), []
        function, arguments, options = layer_config.make_call(
            pass_kind, gpu.put(first), gpu.put(second), out=out
        )

        def allocate(size, sizes=sizes, max_allocation_count=max_allocation_count):
            if len(sizes) == max_allocation_count:
                raise MemoryError
            sizes.append(size)

        transforms._get_plans.cache_clear()
        with gpu.force_algorithm("fft"):
            workspace_bytes = convlib.explain(function, *arguments, **options).workspace_bytes
            try:
                with gpu.hook_allocations(allocate):
                    function(*arguments, **options)
            except MemoryError:
                assert max_allocation_count < 5
                assert (gpu.get(out) == 0.5).all()
            else:
                np.testing.assert_array_equal(gpu.get(out), expected)
        assert sum(sizes) <= workspace_bytes


@each_pass
@pytest.mark.parametrize("properties", [host_cupy.H100, host_cupy.T4], ids=["h100", "t4"])
@pytest.mark.parametrize(
    ("x", "w", "dtype", "is_long"),
    [
        ((1, 1, 2**20), (1, 1, 16384), "float32", True),
        ((1, 1, 2**20), (1, 1, 16384), "float64", True),
        ((8, 2, 2**21), (2, 2, 50_000), "float16", True),
        ((1, 1, 2048, 2048), (1, 1, 201, 201), "float32", True),
        ((64, 1, 65536), (1, 1, 129), "float32", False),
        ((1, 1, 2000), (1, 1, 1000), "float32", False),
    ],
)
def test_fft_is_chosen_for_long_filters_within_the_workspace_limit(
    properties, x, w, dtype, is_long, pass_kind
):
    backend = Recorder(properties)
    with backend.activate():
        plan = backend.launch_pass(make_layer(x, w), pass_kind, dtype)
        assert (
            backend.launch_pass(make_layer(x, w), pass_kind, dtype, precision="strict").algorithm
            != "fft"
        )
    assert (plan.algorithm == "fft") == is_long
    assert plan.workspace_bytes <= (256 << 20) + 64 * prod(w) * np.dtype(dtype).itemsize

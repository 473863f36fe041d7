"""Kinds of fault that users of other convolution libraries have reported."""

import random
import sys
from math import prod

import numpy as np
import pytest

import convlib
from convlib import grad

from .backends import use_threads
from .checker import PASSES, LayerConfig, check_pass, draw_array, make_layer
from .processes import capture_stdout
from .reference import WindowConfig
from .views import VIEWS

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MEMORY_LIMIT_CODE = """
    import resource, convlib

    def get_used_bytes():
        return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()

    def limit_memory(extra_bytes):
        limits = (get_used_bytes() + extra_bytes, resource.RLIM_INFINITY)
        resource.setrlimit(resource.RLIMIT_AS, limits)
"""


@needs_linux
def test_overflowing_sizes_raise_under_a_memory_limit():
    code = """
    limit_memory(2**30)
    x, w = np.ones((3, 5, 7), "f"), np.ones((5, 3, 2), "f")
    for call in (
        lambda: convlib.conv_transpose1d(x, w, stride=2**31 - 1),
        lambda: convlib.conv_transpose1d(x, w, stride=2**31),
        lambda: convlib.im2col(np.ones((32, 64, 3, 3), "f"), 2**63 - 2),
        lambda: convlib.im2col(np.ones((32, 64, 3, 3), "f"), 2**31 - 1, padding=2**31 - 1),
        lambda: convlib.pad(x, [2**31 - 1] * 3, "reflect"),
        lambda: convlib.conv1d(x, w.reshape(3, 5, 2), padding=2**31 - 1, padding_mode="wrap"),
        lambda: convlib.grad.conv1d_input((3, 3, 2**33), w, x[..., :5], 2**31 - 1),
        lambda: convlib.grad.conv1d_input(
            (3, 3, 2**33), w.astype("e"), x[..., :5].astype("e"), 2**31 - 1, 1, padding_mode="edge"
        ),
    ):
        try:
            call()
        except (MemoryError, convlib.ShapeError) as error:
            print(type(error).__name__[0], end="")
    """
    assert capture_stdout(MEMORY_LIMIT_CODE + code) == "MSSMMMMM"


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize("rank", [2, 3])
def test_a_result_of_more_than_2_to_the_63_elements_is_a_memory_error(rank, mode):
    x, w = np.ones((1, 1, *[2] * rank)), np.ones((1, 1, *[1] * rank))
    with pytest.raises(MemoryError):
        getattr(convlib, f"conv{rank}d")(x, w, padding=2**31 - 1, padding_mode=mode)


@needs_linux
@pytest.mark.parametrize("taps", [3, 101])
def test_failed_workspace_allocation_leaves_out_unchanged(taps):
    code = f"""
    convlib.set_num_threads(1)
    x, w = np.ones((1, 3000, 1100), "f"), np.ones((3000 // {taps}, 3000, {taps}), "f")
    out = np.full(convlib.conv_out_shape(x.shape, w.shape), 7, "f")
    convlib.explain(convlib.conv1d, x, w, out=out)
    limit_memory(2**20)
    try:
        convlib.conv1d(x, w, out=out)
    except MemoryError:
        limit_memory(2**32)
        print(out.min(), out.max(), round(convlib.conv1d(x, w, out=out).mean() / {taps}))
    """
    assert capture_stdout(MEMORY_LIMIT_CODE + code) == "7.0 7.0 3000"


@needs_linux
def test_memory_is_bounded_when_each_call_has_a_new_length():
    code = """
    x, w, sizes = np.ones((1, 8, 9000), "f"), np.ones((8, 8, 5), "f"), []
    for length in range(8999, 999, -1):
        y = convlib.conv1d(x[..., :length], w, padding=2)
        convlib.grad.conv1d_input(y.shape, w, y, padding=2, padding_mode="reflect")
        sizes.append(get_used_bytes())
    print(max(sizes[2000:]) - max(sizes[:2000]))
    """
    assert int(capture_stdout(MEMORY_LIMIT_CODE + code)) < 2**21


@pytest.mark.parametrize("channels_last", [False, True])
def test_every_plan_is_within_the_workspace_limit(cpu, channels_last):
    """The extreme layers are only planned, so they allocate no memory."""
    rng = random.Random(0)
    for _ in range(400):
        axes = []
        for _ in range(rank := rng.randint(1, 3)):
            taps = rng.choice([1, 2, 3, 3, 5, 7, 16, 31, round(400_000 ** (1 / rank))])
            stride, dilation = (rng.choice([1, 1, 1, 1, 2, 2, 4, 16, 100]) for _ in range(2))
            pad_size = rng.choice([0, taps // 2 * dilation])
            size = (taps - 1) * dilation - 2 * pad_size + rng.choice([2, 7, 50, 300])
            axes.append((max(size, 1), taps, stride, (pad_size, pad_size), dilation, "zeros"))
        channel_counts = [rng.choice([1, 1, 1, 3, 9, 17, 64, 600, 5000]) for _ in range(3)]
        layer_config = LayerConfig(
            rng.choice([1, 8]), *channel_counts, WindowConfig(*zip(*axes, strict=True))
        )
        if max(map(prod, layer_config.get_shapes("forward"))) > 2**36:
            continue
        dtype = np.dtype(rng.choice(["float16", "float32", "float64", "complex64"]))
        for pass_kind in PASSES:
            operands = [
                make_unallocated_array(shape, dtype, channels_last)
                for shape in layer_config.get_shapes(pass_kind)[:2]
            ]
            function, arguments, options = layer_config.make_call(pass_kind, *operands)
            for count in (1, 64):
                with use_threads(count):
                    plan = convlib.explain(function, *arguments, **options)
                weight_multiple = 64 if plan.algorithm == "fft" else 16
                limit = (
                    count * 2**24 + weight_multiple * prod(layer_config.w_shape) * dtype.itemsize
                )
                assert plan.workspace_bytes <= limit, (layer_config, str(plan))


def make_unallocated_array(shape, dtype, channels_last):
    """An array of this shape and layout whose elements are not allocated and must not be read."""
    order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
    strides = [prod(shape[b] for b in order[order.index(a) + 1 :]) for a in range(len(shape))]
    return np.lib.stride_tricks.as_strided(
        np.zeros(1, dtype), shape, np.multiply(strides, dtype.itemsize)
    )


@pytest.mark.parametrize("pass_kind", PASSES)
def test_an_input_past_2_to_the_31_bytes_matches_its_crop(rng, pass_kind):
    x = np.zeros((1, 1, 2**14 + 40, 2**15), "float32")  # Untouched pages use no memory.
    crop = x[..., -40:, :]
    crop[...] = draw_array(rng, crop.shape, "float32", integers=True)
    w = draw_array(rng, (2, 1, 3, 3), "float32", integers=True)
    options = {"stride": (16, 64), "precision": "strict"}
    y = draw_array(
        rng, convlib.conv_out_shape(x.shape, w.shape, stride=(16, 64)), "float32", integers=True
    )
    tail = y[..., -3:, :]
    if pass_kind == "forward":
        actual, expected = (
            convlib.conv2d(x, w, **options)[..., -3:, :],
            convlib.conv2d(crop, w, **options),
        )
    elif pass_kind == "weight":
        actual = grad.conv2d_weight(x, w.shape, y, **options)
        expected = grad.conv2d_weight(crop, w.shape, tail, **options)
    else:
        actual = grad.conv2d_input(x.shape, w, y, out=x, **options)[..., -40:, :]
        expected = grad.conv2d_input(crop.shape, w, tail, **options)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("pass_kind", PASSES)
def test_layouts_with_ambiguous_strides(backend, pass_kind):
    views = ("contiguous", "channels_last", "contiguous", "contiguous")
    check_pass(
        backend, make_layer((2, 1, 9, 10), (64, 1, 3, 3)), pass_kind, views=views, exact=True
    )
    check_pass(
        backend,
        make_layer((1, 1, 31), (1, 1, 4)),
        pass_kind,
        dtype="float64",
        views=("reversed",) * 4,
        exact=True,
    )


def test_one_nan_reaches_exactly_its_windows(backend):
    x = np.ones((1, 1000), "float32")
    x[0, 100] = np.nan
    for algorithm in make_layer((1, 1, 1000), (1, 1, 200)).list_algorithms(backend, "forward"):
        with backend.force_algorithm(algorithm):
            y = convlib.conv1d(backend.put(x), backend.put(np.ones((1, 1, 200), "float32")))
        assert np.flatnonzero(np.isnan(backend.get(y))).tolist() == list(range(101))


@pytest.mark.parametrize("pass_kind", PASSES)
def test_sparse_non_negative_operands_with_many_channels(backend, rng, pass_kind):
    layer_config = make_layer((1, 512, 8, 8), (16, 512, 3, 3), padding=1)
    operands = [
        np.maximum(draw_array(rng, shape, "float32") - 2.5, 0)
        for shape in layer_config.get_shapes(pass_kind)[:2]
    ]
    for algorithm in layer_config.list_algorithms(backend, pass_kind):
        with backend.force_algorithm(algorithm):
            assert layer_config.run(backend, pass_kind, *operands).min() == 0


def test_geometry_edge_cases(backend):
    def make_ones(*shape):
        return backend.put(np.ones(shape, "float32"))

    y = convlib.conv_transpose1d(make_ones(1, 6), make_ones(1, 1, 3), None, 2, 1, 1, dilation=2)
    assert backend.get(y).tolist() == [[0, 2, 0, 3, 0, 3, 0, 3, 0, 3, 0, 2, 0, 1]]
    padded = convlib.pad(backend.put(VIEWS["reversed"](np.arange(4))), [(5, 2)], "circular")
    assert backend.get(padded).tolist() == [3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    x = backend.get(
        grad.conv2d_input((1, 32, 32), make_ones(1, 1, 5, 5), make_ones(1, 10, 10), 3, 1)
    )[0]
    assert x[:-1, :-1].all()
    assert not x[-1].any()
    assert not x[:, -1].any()


@pytest.mark.parametrize("package", ["torch", "sklearn.cluster"])
def test_results_do_not_depend_on_another_openmp_library(package):
    pytest.importorskip(package.partition(".")[0])
    code = """
        import hashlib, {}, {}
        rng = np.random.default_rng(0)
        x, w = rng.random((4, 32, 40, 40), "f") * 1e-38, rng.random((32, 32, 3, 3), "f")
        results = [convlib.conv2d(scaled, w).tobytes() for scaled in (x, x * 1e30)]
        print(hashlib.sha256(b"".join(results)).hexdigest())
    """
    orders = [("convlib", "convlib"), ("convlib", package), (package, "convlib")]
    assert len({capture_stdout(code.format(*order)) for order in orders}) == 1


def test_workers_adopt_the_callers_flush_to_zero():
    torch = pytest.importorskip("torch")
    x, w = np.full((8, 16, 64, 64), 1e-40, "float32"), np.ones((16, 16, 1, 1), "float32")
    with use_threads(2):
        assert convlib.conv2d(x, w).all()
        if not torch.set_flush_denormal(True):
            pytest.skip("PyTorch cannot set flush-to-zero on this processor")
        try:
            flushed = convlib.conv2d(x, w)
        finally:
            torch.set_flush_denormal(False)
        assert not flushed.any()
        assert convlib.conv2d(x, w).all()

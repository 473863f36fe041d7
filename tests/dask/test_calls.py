"""Calls on randomly chunked Dask arrays, against the reference implementation."""

import threading
from dataclasses import dataclass
from itertools import pairwise, product
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convlib
from convlib import DTypeError, ShapeError, grad

from .. import reference, strategies
from ..backends import CPU_BACKENDS, use_threads
from ..checker import PASSES, assert_accurate, check_pass, draw_array, make_layer
from ..test_layers import LAYERS

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

X, W = np.ones((2, 4, 8, 8), "float32"), np.ones((6, 4, 3, 3), "float32")


def chunk_randomly(rng, array, max_block_count=16):
    """`array` in at most `max_block_count` unequal blocks, some of which have size 0 or 1."""
    chunks = [(size,) for size in array.shape]
    for axis in rng.permutation(array.ndim):
        count = rng.integers(1, min(max_block_count, 5) + 1)
        max_block_count //= count
        edges = np.sort(rng.integers(0, array.shape[axis] + 1, count - 1)).tolist()
        chunks[axis] = tuple(b - a for a, b in pairwise([0, *edges, array.shape[axis]]))
    # from_array would copy the array, and so lose the strides under test.
    name = f"blocks-{rng.integers(2**62)}"
    regions = zip(np.ndindex(*map(len, chunks)), da.core.slices_from_chunks(chunks), strict=True)
    graph = {(name, *index): array[region] for index, region in regions}
    return da.Array(graph, name, tuple(chunks), dtype=array.dtype)


def compute_checked(lazy):
    """Compute `lazy`, and assert that each block has the declared shape and dtype."""
    assert isinstance(lazy, da.Array)
    lazy = lazy.persist(scheduler="sync")
    for index in np.ndindex(lazy.numblocks):
        block = lazy.dask[(lazy.name, *index)]
        assert block.shape == tuple(sizes[i] for sizes, i in zip(lazy.chunks, index, strict=True))
        assert block.dtype == lazy.dtype
    return lazy.compute(scheduler="sync")


@dataclass
class RandomChunkingBackend:
    """A backend for the checker that chunks each operand independently."""

    rng: np.random.Generator

    def put(self, array):
        return chunk_randomly(self.rng, array)

    get = staticmethod(compute_checked)


@pytest.mark.parametrize("pass_kind", PASSES)
@given(
    layer_config=strategies.layers(),
    dtype=st.sampled_from(("float32",) * 3 + strategies.FLOATS),
    first_dtype=st.sampled_from((None,) * 18 + strategies.INTEGERS),
    views=st.tuples(*[strategies.views] * 4),
    extras=st.sets(st.sampled_from(["bias", "residual", "relu"])),
    exact=st.booleans(),
    seed=st.integers(0, 2**32),
    algorithm=st.sampled_from((None, *CPU_BACKENDS[-1].algorithms)),
)
def test_convolution_matches_reference_for_any_chunking(
    pass_kind, layer_config, dtype, first_dtype, views, extras, exact, seed, algorithm
):
    extras = extras if layer_config.has_epilogue(pass_kind) else ()
    options = {"first_dtype": first_dtype, "views": views, "extras": extras, "exact": exact}
    with CPU_BACKENDS[-1].prefer_algorithm(algorithm):
        check_pass(
            RandomChunkingBackend(np.random.default_rng(seed)),
            layer_config,
            pass_kind,
            dtype=dtype,
            **options,
        )


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("name", LAYERS)
def test_common_layers_match_reference(rng, name, pass_kind):
    check_pass(RandomChunkingBackend(rng), LAYERS[name], pass_kind)


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("mode", strategies.MODES)
@pytest.mark.parametrize("padding", [4, 23])
def test_convolution_is_exact_with_chunks_of_one_element(rng, mode, padding, pass_kind):
    layer_config = make_layer(
        (1, 2, 9), (2, 1, 5), padding=padding, dilation=2, groups=2, mode=mode
    )
    operands = [
        draw_array(rng, shape, "float32", integers=True)
        for shape in layer_config.get_shapes(pass_kind)[:2]
    ]
    function, arguments, options = layer_config.make_call(
        pass_kind, *[da.from_array(a, 1) for a in operands]
    )
    result = compute_checked(function(*arguments, **options, precision="strict"))
    np.testing.assert_array_equal(result, layer_config.compute_expected(pass_kind, *operands))


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("lazy_index", [0, 1])
def test_unbatched_call_accepts_one_lazy_operand(rng, pass_kind, transposed, lazy_index):
    layer_config = make_layer((1, 4, 11, 9), (6, 2, 3, 2), 2, 1, groups=2, transposed=transposed)
    operands = [
        draw_array(rng, shape, "float64") for shape in layer_config.get_shapes(pass_kind)[:2]
    ]
    expected = layer_config.compute_expected(pass_kind, *operands)
    operands = [operands[0][0], operands[1][0] if pass_kind == "weight" else operands[1]]
    operands[lazy_index] = da.from_array(operands[lazy_index], 3)
    function, arguments, options = layer_config.make_call(pass_kind, *operands)
    if pass_kind != "weight":
        expected = expected[0]
        arguments = [a[1:] if isinstance(a, tuple) else a for a in arguments]
    assert_accurate(compute_checked(function(*arguments, **options)), expected)


@pytest.mark.parametrize("pass_kind", PASSES)
def test_nan_propagates_as_in_direct_convolution(rng, pass_kind):
    layer_config = make_layer((1, 2, 12, 12), (2, 1, 3, 3), padding=1, groups=2, mode="circular")
    first, second = (
        draw_array(rng, shape, "float32") for shape in layer_config.get_shapes(pass_kind)[:2]
    )
    first[0, 1, 0, 5] = np.nan
    result = layer_config.run(RandomChunkingBackend(rng), pass_kind, first, second)
    np.testing.assert_array_equal(
        np.isnan(result), np.isnan(layer_config.compute_expected(pass_kind, first, second))
    )


@given(
    window=strategies.windows(),
    dtype=st.sampled_from(strategies.FLOATS + strategies.INTEGERS),
    seed=st.integers(0, 2**32),
)
def test_pad_and_its_gradient_match_reference(window, dtype, seed):
    rng = np.random.default_rng(seed)
    x = draw_array(rng, (3, *window.sizes), dtype, integers=True)
    ones = (1,) * len(window.sizes)
    one_tap = reference.WindowConfig(window.sizes, ones, ones, window.padding, ones, window.modes)
    padded = compute_checked(convlib.pad(chunk_randomly(rng, x), window.padding, window.modes))
    assert padded.dtype == x.dtype
    np.testing.assert_array_equal(padded.ravel(), reference.im2col(x[None], one_tap).ravel())
    folded = compute_checked(grad.pad(chunk_randomly(rng, padded), window.padding, window.modes))
    expected = reference.col2im(padded.reshape(1, 3, -1), one_tap)[0]
    np.testing.assert_array_equal(folded, expected.astype(folded.dtype))


@pytest.mark.parametrize("shape", [(5, 7), (5, 0)])
def test_constant_pad_matches_numpy(rng, shape):
    x = draw_array(rng, shape, "int16")
    result = compute_checked(convlib.pad(da.from_array(x, 2), [1, (9, 2)], "constant", value=7))
    np.testing.assert_array_equal(result, np.pad(x, [(1, 1), (9, 2)], constant_values=7))


@pytest.mark.parametrize("dtype", [*strategies.FLOATS, "uint8"])
def test_bias_gradient_is_exact_on_integers(rng, dtype):
    y = draw_array(rng, (3, 5, 20, 20), dtype, integers=True)
    for array, axes in ((y, (0, 2, 3)), (y[0], (1, 2))):
        result = compute_checked(grad.conv2d_bias(chunk_randomly(rng, array, 40)))
        assert result.dtype == ("float64" if dtype == "uint8" else dtype)
        np.testing.assert_array_equal(result, reference.widen(array).sum(axes).astype(result.dtype))


def test_conv_tbc_and_nn_layer_accept_lazy_input(rng):
    x, w = draw_array(rng, (30, 3, 2), "float32"), draw_array(rng, (3, 2, 4), "float32")
    result = compute_checked(convlib.conv_tbc(da.from_array(x, 7), w.tolist(), [1, 2, 3, 4], pad=1))
    padded = np.pad(reference.widen(x), [(1, 1), (0, 0), (0, 0)])
    assert result.dtype == "float32"
    assert_accurate(result, sum(padded[t : t + 30] @ w[t] for t in range(3)) + np.arange(1, 5))
    conv = convlib.nn.Conv1d(3, 2, 2, rng=0)
    np.testing.assert_allclose(compute_checked(conv(da.from_array(x, 7))), conv(x), atol=1e-6)


def test_empty_batch_gives_zero_gradients():
    x = da.from_array(X[:0])
    y = convlib.conv2d(x, W)
    assert compute_checked(y).shape == (0, 6, 6, 6)
    np.testing.assert_array_equal(compute_checked(grad.conv2d_weight(x, W.shape, y)), 0 * W)
    np.testing.assert_array_equal(compute_checked(grad.conv2d_bias(y)), np.zeros(6))


def test_call_does_not_invoke_scheduler():
    def fail_on_compute(*args, **kwargs):
        raise AssertionError("the call invoked the Dask scheduler")

    x = da.ones((1, 4, 10**6, 10**6), chunks=(1, 4, 10**5, 10**6), dtype="float16")
    with dask.config.set(scheduler=fail_on_compute):
        y = convlib.conv2d(x, W.astype("float16"), padding="same", padding_mode="reflect")
        assert y.chunks[2:] == x.chunks[2:]
        options = {"padding": 1, "padding_mode": "reflect"}
        assert grad.conv2d_input(x.shape, W.astype("float16"), y, **options).chunks == x.chunks
        assert grad.conv2d_weight(x, W.shape, y, **options).shape == W.shape
        assert convlib.explain(convlib.pad, x, [1]).device == "dask"


def test_operand_and_its_transpose_give_different_keys(rng):
    x, w = rng.standard_normal((3, 3, 3, 3)), rng.standard_normal((3, 3, 3, 3))
    y, lazy = rng.standard_normal(x.shape), da.from_array(x, 2)
    calls = [
        lambda x, permute: convlib.conv2d(x, permute(w), padding=1),
        lambda x, permute: convlib.conv_transpose2d(x, permute(w), padding=1),
        lambda x, permute: convlib.conv2d(permute(y), x, padding=1),
        lambda x, permute: convlib.conv2d(x, w, padding=1, residual=permute(y)),
        lambda x, permute: grad.conv2d_input(x.shape, permute(w), x, padding=1),
        lambda x, permute: grad.conv2d_weight(x, w.shape, permute(y), padding=1),
    ]
    cases = list(product(calls, [np.asarray, np.transpose]))
    results = dask.compute(*[call(lazy, permute) for call, permute in cases])
    for actual, (call, permute) in zip(results, cases, strict=True):
        np.testing.assert_allclose(actual, call(x, permute), atol=1e-13)


def test_calls_share_keys_only_if_arguments_are_equal():
    x, w = da.from_array(X, 4), W.copy()
    calls = [{}, {"activation": "relu"}, {"padding": 1}, {"padding": 1, "padding_mode": "wrap"}]
    assert len({convlib.conv2d(x, w, **options).name for options in calls * 2}) == len(calls)
    original = convlib.conv2d(x, w)
    w *= 2
    assert (convlib.conv2d(x, w) - original).min().compute() == 36


@pytest.mark.parametrize("pass_kind", PASSES)
def test_graph_size_is_linear_in_block_count(pass_kind):
    def measure_graph(count):
        layer_config = make_layer(
            (1, 1, 8 * count, 8 * count), (1, 1, 3, 3), padding=1, mode="circular"
        )
        operands = [da.ones(shape, chunks=8) for shape in layer_config.get_shapes(pass_kind)[:2]]
        function, arguments, options = layer_config.make_call(pass_kind, *operands)
        graph = function(*arguments, **options).dask
        dependency_counts = list(map(len, graph.get_all_dependencies().values()))
        return len(graph) / count**2, sum(dependency_counts) / count**2, max(dependency_counts)

    assert all(
        large <= 1.2 * small for small, large in zip(*map(measure_graph, (8, 24)), strict=True)
    )


def test_tasks_run_on_one_thread_each(monkeypatch):
    from convlib._dask import tasks

    observations, get_or_create = set(), tasks.get_or_create

    def spy(*arguments):
        observations.add(
            (convlib.get_num_threads(), threading.current_thread() is threading.main_thread())
        )
        return get_or_create(*arguments)

    monkeypatch.setattr(tasks, "get_or_create", spy)
    thread_count = convlib.get_num_threads()
    for scheduler in ("sync", "threads"):
        convlib.conv2d(da.from_array(X, 4), W).compute(scheduler=scheduler)
        with use_threads(5):
            convlib.conv2d(da.from_array(X, 4), W).compute(scheduler=scheduler)
    assert observations == {(1, True), (1, False)}
    assert convlib.get_num_threads() == thread_count


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: convlib.conv2d(x, W[:, :3]), ShapeError, "to have 3 channels"),
        (lambda x: convlib.conv2d(x, W, stride=0), ShapeError, "non-positive stride"),
        (lambda x: convlib.conv2d(x, W, [1]), ShapeError, "expected bias"),
        (lambda x: convlib.conv2d(x, W, residual=x), ShapeError, "expected residual"),
        (lambda x: convlib.conv2d(x, W.astype("float64")), DTypeError, "should be the same"),
        (lambda x: convlib.conv2d(x, W, alpha="1"), TypeError, "'alpha'"),
        (lambda x: convlib.conv2d(x, W, out=X), TypeError, "dask.array.store"),
        (lambda x: convlib.conv2d(X, W, out=x), TypeError, "dask.array.store"),
        (lambda x: grad.conv2d_bias(x, out=W), TypeError, "dask.array.store"),
        (lambda x: grad.conv1d_bias(x), ShapeError, "Expected 2D"),
        (lambda x: convlib.conv2d(x[x[:, 0, 0, 0] > 0], W), ShapeError, "compute_chunk_sizes"),
        (lambda x: convlib.pad(x[x > 0], [1]), ShapeError, "input.compute_chunk_sizes"),
        (lambda x: convlib.conv2d(da.ma.masked_array(x), W), TypeError, "masked array"),
        (lambda x: convlib.pad(x, 1), ShapeError, "which axes"),
        (lambda x: convlib.pad(x.astype(object), [1]), DTypeError, "numbers or booleans"),
        (lambda x: grad.pad(x, [5]), ShapeError, "wider than"),
        (lambda x: convlib.im2col(x, 3), TypeError, "input.compute()"),
    ],
)
def test_invalid_arguments_raise_before_compute(call, error, message):
    with pytest.raises(error) as error_info:
        call(da.from_array(X, 4))
    assert message in str(error_info.value)


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("mode", strategies.MODES)
def test_graph_stays_small_when_dilation_exceeds_input_size(rng, pass_kind, mode):
    layer_config = make_layer((1, 1, 12, 5), (2, 1, 3, 2), 1, (2000, 0), (2000, 1), mode=mode)
    operands = [
        draw_array(rng, shape, "float64") for shape in layer_config.get_shapes(pass_kind)[:2]
    ]
    function, arguments, options = layer_config.make_call(
        pass_kind, *[da.from_array(a, 4) for a in operands]
    )
    result = function(*arguments, **options)
    assert len(result.dask) < 500
    assert_accurate(compute_checked(result), layer_config.compute_expected(pass_kind, *operands))


@pytest.mark.parametrize("taps", [1, 2, 5])
def test_transposed_same_padding_accepts_lazy_input_or_residual(rng, taps):
    x, w, residual = (
        draw_array(rng, shape, "float64") for shape in ((2, 9), (2, 3, taps), (3, 29))
    )
    options = {"bias": [1, 2, 3], "stride": 3, "padding": "same", "output_size": 29}
    expected = convlib.conv_transpose1d(x, w, residual=residual, **options)
    for operands in ((da.from_array(x, 2), residual), (x, da.from_array(residual, 1))):
        result = convlib.conv_transpose1d(operands[0], w, residual=operands[1], **options)
        assert_accurate(compute_checked(result), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: convlib.pad(x, [1]),
        lambda x: grad.pad(x, [1]),
        lambda x: convlib.conv1d(x, [[[1, 1]]]),
        grad.conv1d_bias,
    ],
)
@pytest.mark.parametrize("actual", ["float64", "complex64", "longdouble", "object"])
def test_block_with_undeclared_dtype_raises_dtype_error(call, actual):
    x = da.ones((1, 8), chunks=4).map_blocks(lambda block: block.astype(actual), dtype="float32")
    with pytest.raises(DTypeError, match=f"dtype float32 has a block of {np.dtype(actual)}"):
        call(x).compute(scheduler="sync")


def test_pad_accepts_blocks_with_another_byte_order():
    x = da.ones(4, chunks=2).map_blocks(lambda block: block.astype("<i2"), dtype=">i2")
    assert convlib.pad(x, [1], "constant", value=7).compute().tolist() == [7, 1, 1, 1, 1, 7]


def test_blocks_with_equal_shapes_share_plan(monkeypatch):
    from convlib._dask import tasks

    spy = Mock(wraps=tasks.plan_call)
    monkeypatch.setattr(tasks, "plan_call", spy)
    y = convlib.conv1d(da.ones((1, 2, 1001), chunks=(1, 2, 10)), np.ones((3, 2, 2)))
    assert (y.compute(scheduler="sync") == 4).all()
    assert 0 < spy.call_count <= 3

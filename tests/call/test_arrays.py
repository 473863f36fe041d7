"""Dtypes, layouts, empty and unbatched operands, and `out`."""

import mmap
import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import convlib
from convlib import grad

from ..checker import PASSES, assert_accurate, draw_array, make_layer, widen
from ..strategies import FLOATS
from ..views import VIEWS, to_channels_last

CASE = make_layer((2, 4, 6, 7), (4, 4, 3, 3), padding=1)


@pytest.fixture
def operands(rng):
    return draw_array(rng, CASE.x_shape, "float32"), draw_array(rng, CASE.w_shape, "float32")


@pytest.mark.parametrize(
    ("input", "weight", "result"),
    [
        ("uint8", "float32", "float32"),
        ("float16", "int64", "float16"),
        ("bool", "int8", "float64"),
        ("float32", "complex64", "complex64"),
        ("complex128", "float64", "complex128"),
        (">f4", "<f4", "float32"),
        ("float32", [[[0.5]]], "float32"),
        ("float32", [[[1j]]], "complex64"),
        ("int16", [[[0.5]]], "float64"),
        ("int16", [[[1j]]], "complex128"),
    ],
)
def test_result_dtype_follows_the_floating_operands(backend, input, weight, result):
    weight = np.ones((1, 1, 1), weight) if isinstance(weight, str) else weight
    weight_argument = weight if isinstance(weight, list) else backend.put(weight)
    actual = backend.get(convlib.conv1d(backend.put(np.ones((1, 3), input)), weight_argument))
    assert actual.dtype == np.dtype(result)
    assert (actual == np.asarray(weight).item()).all()


def test_lists_and_integers_are_not_rounded_to_a_half_type():
    assert convlib.conv1d(np.array([[2049, -2048]]), np.ones((1, 1, 2), "float16")) == 1
    assert convlib.conv1d(np.ones((1, 2), "float16"), [[[2049.0, -2048.0]]]) == 1


def test_a_list_does_not_share_a_plan_with_an_array():
    x = np.ones((1, 3), "float32")
    convlib.conv1d(x, [[[0.5]]])
    with pytest.raises(convlib.DTypeError):
        convlib.conv1d(x, np.array([[[0.5]]]))


@pytest.mark.parametrize("view", ["contiguous", "every_third"])
@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
def test_every_half_value_converts_and_rounds_as_numpy_does(backend, dtype, view):
    values = np.arange(2**16, dtype="uint16").view(dtype).reshape(1, -1)
    for factor in (1, 1.5, 0.3125):
        out = backend.put(VIEWS[view](np.zeros_like(values)))
        weight = backend.put(np.full((1, 1, 1), factor, dtype))
        convlib.conv1d(backend.put(VIEWS[view](values)), weight, out=out, precision="strict")
        with np.errstate(all="ignore"):
            expected = widen((values.astype("float32") * np.float32(factor)).astype(dtype))
            np.testing.assert_array_equal(widen(backend.get(out)), expected)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("channels_last_indices", [(), (0,), (1,)])
def test_result_is_channels_last_when_an_operand_is(
    backend, rng, rank, pass_kind, channels_last_indices
):
    layer_config = make_layer((2, 3, *[5] * rank), (4, 3, *[2] * rank))
    arrays = [draw_array(rng, shape, "float32") for shape in layer_config.get_shapes(pass_kind)[:2]]
    arrays = [
        to_channels_last(array) if i in channels_last_indices else array
        for i, array in enumerate(arrays)
    ]
    result = layer_config.run(backend, pass_kind, *arrays)
    assert (np.moveaxis(result, 1, -1) if channels_last_indices else result).flags.c_contiguous


@pytest.mark.parametrize("batch", [np.s_[...], np.s_[None]])
def test_conv2d_of_a_transposed_image_is_channels_last(backend, rng, batch):
    image, w = draw_array(rng, (20, 30, 3), "uint8"), draw_array(rng, (3, 1, 3, 3), "float32")
    x = backend.put(image).transpose(2, 0, 1)[batch]
    result = backend.get(convlib.conv2d(x, backend.put(w), groups=3))
    assert np.moveaxis(result, -3, -1).flags.c_contiguous


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("transposed", [False, True])
def test_unbatched_operands_give_the_batched_result(backend, rng, pass_kind, transposed):
    layer_config = make_layer((1, 2, 7, 6), (3, 2, 3, 2), stride=2, transposed=transposed)
    first, second = (
        draw_array(rng, shape, "float64") for shape in layer_config.get_shapes(pass_kind)[:2]
    )
    function, arguments, options = layer_config.make_call(
        pass_kind, backend.put(first), backend.put(second)
    )
    expected = backend.get(function(*arguments, **options))

    def remove_batch_axis(item):
        if getattr(item, "shape", item) == layer_config.w_shape:
            return item
        return item[1:] if isinstance(item, tuple) else item[0]

    actual = backend.get(function(*map(remove_batch_axis, arguments), **options))
    np.testing.assert_array_equal(
        actual, expected if pass_kind == "weight" else expected[0], strict=True
    )


def test_every_algorithm_reads_broadcast_operands(backend, rng):
    x = np.broadcast_to(draw_array(rng, (4, 6, 1), "float32"), CASE.x_shape)
    w = np.broadcast_to(draw_array(rng, (4, 1, 3, 3), "float32"), CASE.w_shape)
    for algorithm in CASE.list_algorithms(backend, "forward"):
        with backend.force_algorithm(algorithm):
            assert_accurate(
                CASE.run(backend, "forward", x, w), CASE.compute_expected("forward", x, w)
            )


def test_conv2d_accepts_read_only_and_memory_mapped_arrays(cpu, rng, tmp_path):
    x = np.broadcast_to(draw_array(rng, (4, 6, 1), "float32"), CASE.x_shape)
    w = np.broadcast_to(draw_array(rng, (4, 1, 3, 3), "float32"), CASE.w_shape)
    np.save(tmp_path / "x.npy", x)
    out = np.memmap(tmp_path / "y", "float32", "w+", shape=CASE.y_shape)
    assert convlib.conv2d(np.load(tmp_path / "x.npy", "r"), w, padding=1, out=out) is out
    assert_accurate(out, CASE.compute_expected("forward", x, w))
    np.testing.assert_array_equal(convlib.conv2d(x, w, padding=1), out)


def test_conv1d_indexes_more_than_2_to_the_31_elements(cpu):
    signal = np.zeros((1, 2**31 + 2**21), "uint8")  # Untouched pages use no memory.
    signal[0, 2**31 + 2**20 : 2**31 + 2**20 + 2] = 3, 5
    result = convlib.conv1d(signal, [[[1, 10]]], stride=2**20)
    assert result[0, -1] == result.sum() == 53


def test_an_empty_batch_gives_empty_results_and_zero_gradients(backend, operands):
    x, w = backend.put(operands[0][:0]), backend.put(operands[1])
    y = convlib.conv2d(x, w)
    assert y.shape == (0, 4, 4, 5)
    assert convlib.conv_transpose2d(y, w).shape == grad.conv2d_input(x.shape, w, y).shape == x.shape
    assert not backend.get(grad.conv2d_weight(x, w.shape, y)).any()
    assert backend.get(grad.conv2d_bias(y)).tolist() == [0] * 4
    accumulated = grad.conv2d_weight(
        x, w.shape, y, out=backend.put(operands[1].copy()), accumulate=True
    )
    np.testing.assert_array_equal(backend.get(accumulated), operands[1])
    assert convlib.explain(convlib.conv2d, x, w).algorithm == "empty"


def test_zero_input_channels_give_no_output_channels():
    x, w = np.ones((2, 0, 5, 5)), np.ones((4, 0, 3, 3))
    y = convlib.conv2d(x, w, np.ones(4))
    assert y.shape == (2, 0, 3, 3)
    assert grad.conv2d_weight(x, w.shape, y).shape == w.shape


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("view", ["contiguous", "channels_last"])
def test_bias_gradient_is_exact_for_small_integers(backend, rng, dtype, view):
    y = VIEWS[view](draw_array(rng, (3, 37, 9, 11), dtype, integers=True))
    expected = widen(y).sum((0, 2, 3))
    out = backend.put(np.ones(37, dtype))
    assert grad.conv2d_bias(backend.put(y), out=out, accumulate=True) is out
    np.testing.assert_array_equal(backend.get(out), (expected + 1).astype(dtype), strict=True)
    unbatched = backend.get(grad.conv3d_bias(backend.put(y.swapaxes(0, 1))))
    np.testing.assert_array_equal(unbatched, expected.astype(dtype), strict=True)


@given(
    st.sampled_from(
        [(1, 1, 70_001), (300, 3, 2), (2, 1100, 5), (3, 17, 33, 50), (1, 5, 4, 9, 300)]
    ),
    st.sampled_from(list(VIEWS)),
    st.sampled_from(["float32", "float64"]),
)
def test_bias_gradient_is_exact_for_any_strides(cpu, shape, view, dtype):
    y = draw_array(np.random.default_rng(0), shape, dtype, integers=True)
    actual = getattr(grad, f"conv{len(shape) - 2}d_bias")(VIEWS[view](y))
    np.testing.assert_array_equal(actual, y.sum((0, *range(2, y.ndim))), strict=True)


@pytest.mark.parametrize("view", ["contiguous", "channels_last"])
def test_bias_gradient_is_accurate_for_a_long_reduction(cpu, view):
    y = VIEWS[view](np.full((2, 2, 3_000_000), 0.1, "float32"))
    np.testing.assert_allclose(grad.conv1d_bias(y), 6e6 * float(y[0, 0, 0]), 5e-6)


def test_bias_gradient_does_not_propagate_inf_between_complex_parts(backend):
    y = backend.put(np.array([[complex(np.inf, 1), 2j]], "complex64"))
    assert backend.get(grad.conv1d_bias(y)).tolist() == [complex(np.inf, 3)]


@pytest.mark.parametrize(
    "operand_name", ["input", "residual", "shifted residual", "weight", "bias"]
)
def test_out_may_overlap_an_operand(backend, rng, operands, operand_name):
    memory = backend.put(draw_array(rng, 400, "float32"))
    out = memory[:336].reshape(CASE.y_shape)
    arguments = {"input": backend.put(operands[0]), "weight": backend.put(operands[1])}
    arguments[operand_name.split()[-1]] = {
        "shifted residual": memory[7:343].reshape(CASE.y_shape),
        "weight": memory[:144].reshape(CASE.w_shape),
        "bias": memory[:4],
    }.get(operand_name, out)
    expected = backend.get(convlib.conv2d(**arguments, padding=1))
    assert convlib.conv2d(**arguments, padding=1, out=out) is out
    np.testing.assert_array_equal(backend.get(out), expected)


def test_elements_adjacent_to_out_are_not_written(backend, operands):
    buffer = backend.put(np.full((2, 6, 8, 9), 7, "float32"))
    convlib.conv2d(*map(backend.put, operands), padding=1, out=buffer[:, 1:-1, 1:-1, 1:-1])
    assert (backend.get(buffer) == 7).sum() == buffer.size - np.prod(CASE.y_shape)


def test_out_is_rejected_only_if_its_elements_overlap():
    x, w, memory = np.ones((3, 2)), np.eye(3)[:, :, None], np.zeros(16)
    assert convlib.conv1d(x, w, out=as_strided(memory, (3, 2), (16, 24))).sum() == 6
    for strides in [(0, 8), (16, 32), (4, 64)]:
        with pytest.raises(convlib.ShapeError, match="overlaps itself"):
            convlib.conv1d(x, w, out=as_strided(memory, (3, 2), strides))


def map_twice(path, values, kind):
    """Store `values`, and return two writable views of them through different memory maps."""
    values.tofile(path)
    first = np.asarray(np.memmap(path, values.dtype, shape=values.shape))[...]
    if kind == "buffer":
        with path.open("r+b") as file:
            second = np.frombuffer(mmap.mmap(file.fileno(), 0), values.dtype)
    else:
        if kind == "link":
            os.link(path, path := path.with_name("link"))
        second = np.memmap(path, values.dtype)
    return first, second.reshape(values.shape)


@pytest.mark.parametrize("kind", ["memmap", "link", "buffer"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, w, out: convlib.conv2d(x, w, padding=1, out=out),
        lambda x, w, out: convlib.conv2d(x * 2, w, padding=1, residual=x[:, ::-1], out=out),
        lambda x, w, out: convlib.conv_transpose2d(x, convlib.pack(w), padding=1, out=out),
        lambda x, w, out: grad.conv2d_input(x.shape, w, x, padding=1, out=out, accumulate=True),
        lambda x, w, out: convlib.ndimage.gaussian_filter(x, (0, 1.5, 1.5), output=out),
        lambda x, w, out: convlib.ndimage.correlate(x, w[0], output=out),
    ],
)
def test_out_may_be_a_second_map_of_an_operands_file(tmp_path, rng, call, kind):
    x, w = rng.standard_normal((1, 600, 700)), rng.standard_normal((1, 1, 3, 3))
    expected = call(x, w, x.copy())
    mapped, out = map_twice(tmp_path / "x", x, kind)
    call(mapped, w, out)
    np.testing.assert_array_equal(mapped, expected)


def test_maps_of_different_files_need_no_temporary(tmp_path):
    x, out = (np.memmap(tmp_path / name, float, "w+", shape=(2000, 1000)) for name in "xy")
    x[...] = 3
    tracemalloc.start()
    convlib.ndimage.uniform_filter(x, output=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2
    assert (out == 3).all()


@pytest.mark.parametrize("size", [10, 5000, 500_000])
def test_a_result_can_be_made_writeable_again(size):
    result = convlib.conv1d(np.ones((1, size)), np.ones((1, 1, 1)))
    for array in (result, convlib.pad(result, [1])):
        array.flags.writeable = False
        array.flags.writeable = True
        array[...] = 2
        assert (array == 2).all()


def test_a_memory_mapped_out_is_planned_once(tmp_path, monkeypatch):
    x, w = np.ones((1, 2, 9)), np.ones((3, 2, 2))
    out = np.memmap(tmp_path / "out", float, "w+", shape=(1, 3, 8))
    convlib.conv1d(x, w, out=out)
    monkeypatch.setattr("convlib._call.checks.plan_kernel", None)
    assert convlib.conv1d(2 * x, w, out=out) is out
    assert (out == 8).all()

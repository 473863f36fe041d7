"""CuPy's own kernels flush float32's subnormal numbers. No result may pass through one of them."""

import ml_dtypes
import numpy as np
import pytest

from convlib import grad, nn, ops

from ..checker import PASSES, draw_array, make_layer, widen
from ..views import VIEWS

TINY = 2.0**-132  # Small multiples of it are subnormal, and exact even in bfloat16.
CASE = make_layer((2, 4, 5), (4, 2, 2), padding=1, groups=2, mode="reflect")


def draw_subnormals(rng, shape, dtype):
    return (widen(draw_array(rng, shape, dtype, integers=True)) * TINY).astype(dtype)


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("dtype", ["float32", "complex64", ml_dtypes.bfloat16])
@pytest.mark.parametrize("is_list", [False, True])
def test_passes_preserve_subnormals(gpu, rng, pass_kind, dtype, is_list):
    shapes = CASE.get_shapes(pass_kind)
    first = draw_array(rng, shapes[0], dtype, integers=True)
    second, before = (draw_subnormals(rng, shape, dtype) for shape in shapes[1:])
    out = gpu.put(before.copy())
    accumulation = {"residual": out} if pass_kind == "forward" else {"accumulate": True}
    raw_second = widen(second).tolist() if is_list else gpu.put(second)
    function, arguments, options = CASE.make_call(
        pass_kind, gpu.put(first), raw_second, out=out, **accumulation
    )
    function(*arguments, **options, precision="strict")
    expected = CASE.compute_expected(pass_kind, first, second) + widen(before)
    np.testing.assert_array_equal(widen(gpu.get(out)), expected)


def test_layer_gradients_from_a_list_preserve_subnormals(gpu):
    module = nn.Conv1d(1, 1, 1, device="cuda")
    assert gpu.get(module.backward([[1]], [[TINY]]).bias).tolist() == [TINY]


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
@pytest.mark.parametrize("view", ["contiguous", "unaligned", "swapped"])
def test_ops_preserve_subnormals(gpu, dtype, view):
    x = gpu.put(VIEWS[view](np.array([-TINY, 4 * TINY], dtype)))
    for result, expected in [
        (ops.add(x, 0), [-1, 0]),
        (ops.argmax(x), 1),
        (grad.converting_relu(x, x), [0, TINY]),
        (grad.add((1,), (2,), x)[0], [3 * TINY]),
    ]:
        assert widen(gpu.get(result)).tolist() == expected


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_matmul_preserves_subnormals(gpu, dtype):
    x, other = (gpu.put(np.array(values, dtype)) for values in ([TINY, 3 * TINY], [1, 2]))
    assert gpu.get(ops.matmul(x, other, gain=2.0**100)) == 7 * 2.0**-32
    assert gpu.get(grad.matmul(x, other, 2)[1]).tolist() == [2 * TINY, 6 * TINY]

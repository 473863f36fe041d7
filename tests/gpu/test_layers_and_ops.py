"""`convlib.nn` and `convlib.ops` on CuPy arrays: on a real GPU and on the emulator."""

import pickle

import ml_dtypes
import numpy as np
import pytest

from convlib import grad, nn, ops

from ..checker import assert_accurate, draw_array, make_layer, widen


def test_layer_forward_and_backward_match_the_reference(gpu, rng):
    layer_config = make_layer((2, 4, 9, 8), (6, 2, 3, 3), 2, 1, groups=2, mode="reflect")
    module = nn.Conv2d(4, 6, 3, 2, 1, groups=2, padding_mode="reflect", device="cuda", rng=0)
    x, grad_output = (
        draw_array(rng, shape, "float32") for shape in (layer_config.x_shape, layer_config.y_shape)
    )
    weight, bias = gpu.get(module.weight), gpu.get(module.bias)
    expected = layer_config.compute_expected("forward", x, weight) + bias[:, None, None]
    assert_accurate(gpu.get(module(gpu.put(x))), expected)
    gradients = module.backward(gpu.put(x), gpu.put(grad_output))
    assert_accurate(
        gpu.get(gradients.input), layer_config.compute_expected("input", grad_output, weight)
    )
    assert_accurate(
        gpu.get(gradients.weight), layer_config.compute_expected("weight", x, grad_output)
    )
    assert_accurate(gpu.get(gradients.bias), widen(grad_output).sum((0, 2, 3)))


def test_layers_move_load_and_pickle(gpu):
    source, module = nn.ConvTranspose1d(2, 3, 2, rng=0), nn.ConvTranspose1d(2, 3, 2).to("cuda")
    module.load_state_dict(source.state_dict())
    unpickled = pickle.loads(pickle.dumps(module)).to(dtype="float64")
    assert (unpickled.device, unpickled.dtype) == ("cuda", "float64")
    np.testing.assert_array_equal(gpu.get(unpickled.weight), source.weight)
    np.testing.assert_equal(module.to("cpu").state_dict(), source.state_dict())
    assert type(module.weight) is np.ndarray


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float32"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: [ops.converting_relu(x), grad.converting_relu(x, x)],
        lambda x: [ops.add(x, x[0]), ops.add(100, x), *grad.add((2, 1), (2, 2), x)],
        lambda x: [ops.matmul(x, x[0], 0.125), *grad.matmul(x, x, x, 0.125)],
        lambda x: [ops.argmax(x), ops.argmax(x, 1, keepdim=True)],
    ],
    ids=["converting_relu", "add", "matmul", "argmax"],
)
def test_ops_match_the_cpu(gpu, call, dtype):
    x = np.array([[-200, 7.5], [128, 192]], dtype)
    for result, expected in zip(call(gpu.put(x)), call(x), strict=True):
        assert result.dtype == expected.dtype
        np.testing.assert_array_equal(widen(gpu.get(result)), widen(expected), strict=True)

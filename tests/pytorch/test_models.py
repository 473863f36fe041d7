"""The benchmark's models at reduced width: agreement in float64 and accuracy in float32."""

import copy
from importlib import import_module

import pytest

import convlib

from .common import pytestmark, randn, record_passes, torch  # noqa: F401
from .test_memory import run_on_convlib

MODELS = import_module("benchmarks.models").MODELS
SMALL_MODELS = {  # width and input shape
    "resnet18": (16, (2, 3, 96, 96)),
    "mobilenet_v2": (16, (2, 3, 96, 96)),
    "unet3d": (8, (1, 1, 24, 24, 24)),
    "vocoder": (128, (1, 80, 4)),
}
each_model = pytest.mark.parametrize(
    ("name", "channels_last"),
    [
        (name, channels_last)
        for name in SMALL_MODELS
        for channels_last in (False, True)
        if MODELS[name].channels_last or not channels_last
    ],
)


def make_model(name, channels_last, dtype):
    width, shape = SMALL_MODELS[name]
    layout = MODELS[name].channels_last if channels_last else torch.contiguous_format
    model = MODELS[name].build(width).to(dtype, memory_format=layout)
    return model, randn(*shape, dtype=dtype).to(memory_format=layout).requires_grad_()


@each_model
@pytest.mark.parametrize(
    "integration_mode", ["enable", pytest.param("convert", marks=pytest.mark.sweep)]
)
def test_float64_outputs_and_gradients_agree(name, channels_last, integration_mode):
    def compute_passes(model):
        y = model(x)
        return y, *torch.autograd.grad(y.square().mean(), [x, *model.parameters()])

    original, x = make_model(name, channels_last, torch.float64)
    with run_on_convlib(integration_mode, original) as model, record_passes() as executed_passes:
        results = compute_passes(model)
    layers = [layer for layer in original.modules() if hasattr(layer, "transposed")]
    assert len(executed_passes) == 3 * len(layers)
    torch.testing.assert_close(results, compute_passes(original), rtol=0, atol=1e-9)


def compute_layer_passes(layer, x, weight, grad_output):
    """Return the output without bias, and the gradients of the input and weight."""
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = torch.func.functional_call(layer, {"weight": leaves[1], "bias": None}, leaves[0])
    return y.detach(), *torch.autograd.grad(y, leaves, grad_output)


def compute_local_error_bounds(layer, x, weight, grad_output):
    """Return lower bounds on the local error guarantee's limits, for the three passes of `layer`.

    The eighth root of a window's mean eighth power replaces its maximum, which is no smaller.
    """

    def estimate_window_maxima(index, values):
        peak, ones = values.abs().max(), torch.ones_like(weight)
        operands = [x, ones, grad_output]
        operands[2 * index] = (values / peak) ** 8
        window_sums = compute_layer_passes(layer, *operands)[index]
        reduction_size = weight.numel() / window_sums.shape[1]
        return peak * (256 * (window_sums / reduction_size) ** (1 / 8)).clamp(max=1)

    x_maxima, grad_output_maxima = (
        estimate_window_maxima(0, x),
        estimate_window_maxima(1, grad_output),
    )
    filters = compute_layer_passes(
        layer, torch.ones_like(x), weight.abs(), torch.ones_like(grad_output)
    )
    spatial = tuple(range(2, x.dim()))
    weight_magnitudes = (
        (x.abs() * grad_output_maxima) if layer.transposed else (grad_output.abs() * x_maxima)
    )
    return [
        5e-5 * filters[0].amax(spatial, keepdim=True) * x_maxima,
        5e-5 * filters[1].amax(spatial, keepdim=True) * grad_output_maxima,
        5e-5 * weight_magnitudes.sum((0, *spatial), keepdim=True).transpose(0, 1),
    ]


@each_model
def test_float32_layers_meet_local_error_guarantee_on_model_activations(name, channels_last):
    original, x = make_model(name, channels_last, torch.float32)
    converted, records = convlib.torch.convert(copy.deepcopy(original)), []
    originals = dict(zip(converted.modules(), original.modules(), strict=True))

    def record_operands(layer, inputs, output):
        output.register_hook(lambda grad_output: records.append((layer, inputs[0], grad_output)))

    layers = [layer for layer in converted.modules() if hasattr(layer, "precision")]
    for layer in layers:
        layer.register_forward_hook(record_operands)
    converted(x).square().mean().backward()
    assert len(records) == len(layers) > 0
    for layer, input, grad_output in list(records):
        operands = [tensor.detach() for tensor in (input, layer.weight, grad_output)]
        reference = (originals[layer], *[tensor.double() for tensor in operands])
        for result, expected, bound in zip(
            compute_layer_passes(layer, *operands),
            compute_layer_passes(*reference),
            compute_local_error_bounds(*reference),
            strict=True,
        ):
            assert ((result - expected).abs() <= bound).all(), layer

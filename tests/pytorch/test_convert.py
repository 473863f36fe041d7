"""`convert` and `revert`: converted models compared with their originals."""

import copy
import inspect
import io

import numpy as np
import pytest

import convlib

from ..processes import run_python
from ..test_nn import DATA
from .common import (
    assert_close,
    compute_passes,
    make_network,
    nn,
    pytestmark,  # noqa: F401
    randn,
    record_passes,
    torch,
)

adapter = convlib.torch
parametrize, parametrizations = nn.utils.parametrize, nn.utils.parametrizations

LAYERS = [
    ("Conv1d", {"padding": "same", "dilation": 2, "padding_mode": "circular"}),
    ("Conv2d", {"padding": (1, 2), "stride": (2, 1), "groups": 2, "padding_mode": "reflect"}),
    ("Conv3d", {"padding": "same", "bias": False, "padding_mode": "replicate"}),
    ("ConvTranspose1d", {"stride": 3, "output_padding": 2, "groups": 2}),
    ("ConvTranspose2d", {"stride": 2, "padding": 1, "dilation": (1, 2)}),
    ("ConvTranspose3d", {"bias": False}),
]
each_layer = pytest.mark.parametrize(("name", "options"), LAYERS, ids=[row[0] for row in LAYERS])


@pytest.fixture
def model_pair():
    original = make_network()
    return original, adapter.convert(copy.deepcopy(original))


def assert_runs_on_convlib(model, original, x):
    with record_passes() as executed_passes:
        results = compute_passes(model, x)
    layers = [layer for layer in original.modules() if hasattr(layer, "kernel_size")]
    assert sorted(executed_passes) == sorted(["output", "input", "weight"] * len(layers))
    assert_close(results, compute_passes(original, x))


@each_layer
def test_layers_match_pytorch_layers(name, options):
    layers = []
    for namespace in (adapter, nn):
        torch.manual_seed(1)
        layers.append(getattr(namespace, name)(4, 6, 2, dtype=torch.float64, **options))
    assert isinstance(layers[0], type(layers[1]))
    arguments = [
        [(p.name, p.default) for p in inspect.signature(type(layer)).parameters.values()]
        for layer in layers
    ]
    assert arguments[0] == [*arguments[1], ("precision", "auto")]
    assert_runs_on_convlib(*layers, randn(2, 4, *[5] * int(name[-2])))


@each_layer
@pytest.mark.parametrize("saved_dtype", [torch.float64, torch.bfloat16], ids=str)
def test_array_layers_load_pytorchs_state_dicts(name, options, saved_dtype):
    pytorch_layer = getattr(nn, name)(4, 6, 2, dtype=saved_dtype, **options)
    layer = getattr(convlib.nn, name)(4, 6, 2, dtype="float64", **options)
    layer.load_state_dict(pytorch_layer.state_dict(keep_vars=True))
    x = randn(2, 4, *[5] * int(name[-2]))
    result = layer(x.numpy())
    arrays = [result, *layer.backward(x.numpy(), np.cos(result))]
    assert_close(
        [torch.from_numpy(a) for a in arrays if a is not None],
        compute_passes(pytorch_layer.double(), x),
    )


def test_transposed_layer_accepts_output_size(model_pair):
    x = randn(1, 4, 3, 3)
    assert_close(
        *[compute_passes(model[2], x, output_size=torch.Size([1, 2, 7, 6])) for model in model_pair]
    )


def test_convert_keeps_modules_parameters_and_hooks():
    model, hook_calls = make_network(), []
    model[0].register_forward_hook(lambda *_: hook_calls.append("forward"))
    model[0].register_full_backward_hook(lambda *_: hook_calls.append("backward"))
    members = [*model.modules(), *model.parameters()]
    assert adapter.convert(model, precision="strict") is model
    assert list(map(id, members)) == list(map(id, [*model.modules(), *model.parameters()]))
    assert list(model.state_dict()) == list(make_network().state_dict())
    assert [(type(layer), layer.precision) for layer in model[::2]] == [
        (adapter.Conv2d, "strict"),
        (adapter.ConvTranspose2d, "strict"),
    ]
    compute_passes(model, randn(1, 2, 4, 4))
    assert hook_calls == ["forward", "backward"]
    assert adapter.convert(model)[0].precision == "auto"


def test_convert_skips_subclasses():
    class Scaled(nn.Conv1d):
        pass

    model = adapter.convert(
        nn.Sequential(Scaled(1, 1, 1), parametrizations.weight_norm(Scaled(1, 1, 1)))
    )
    assert [parametrize.type_before_parametrizations(layer) for layer in model] == [Scaled] * 2


def test_convert_with_invalid_arguments_leaves_model_unchanged():
    model = make_network()
    with pytest.raises(ValueError, match="precision must be one of"):
        adapter.convert(model, precision="fast")
    with pytest.raises(TypeError, match="not OrderedDict"):
        adapter.convert(model.state_dict())
    assert type(model[0]) is nn.Conv2d


@pytest.mark.parametrize(
    "wrap",
    [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.weight_norm],
    ids=["weight_norm", "spectral_norm", "weight_norm hook"],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_convert_supports_parametrized_layers(wrap):
    models = []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(nn.Sequential(*map(wrap, make_network()[::2])))
    assert_runs_on_convlib(adapter.convert(models[0]), models[1], randn(1, 2, 4, 4))


def test_convert_of_parametrized_copy_is_independent_and_removable():
    original, x = parametrizations.weight_norm(nn.Conv1d(2, 3, 2).double()), randn(2, 5)
    converted = adapter.convert(copy.deepcopy(original))
    assert not isinstance(original, adapter.Conv1d)
    assert_runs_on_convlib(copy.deepcopy(converted), original, x)
    parametrize.remove_parametrizations(converted, "weight")
    assert type(converted) is adapter.Conv1d
    assert_close(converted(x), original(x))


def test_convert_applies_to_lazy_layers_after_initialization():
    model = adapter.convert(nn.Sequential(nn.LazyConv1d(3, 2), nn.LazyConvTranspose1d(2, 2)))
    model(torch.ones(1, 2, 5))
    assert [type(layer) for layer in model] == [adapter.Conv1d, adapter.ConvTranspose1d]


def test_converted_model_supports_deepcopy_and_save(model_pair):
    file = io.BytesIO()
    torch.save(model_pair[1], file)
    file.seek(0)
    for model in (copy.deepcopy(model_pair[1]), torch.load(file, weights_only=False)):
        assert_runs_on_convlib(model, model_pair[0], randn(1, 2, 4, 4))


def test_saved_model_of_version_0_1_loads():
    """This file was written by version 0.1.0. Never regenerate it."""
    model, original = torch.load(DATA / "converted_model.pt", weights_only=False), make_network()
    original.load_state_dict(model.state_dict())
    assert model[0].precision == "strict"
    assert_runs_on_convlib(model, original, randn(1, 2, 4, 4))


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning")
def test_exported_program_of_version_0_1_loads():
    """This file was exported from the stored model by version 0.1.0. Never regenerate it."""
    program, original = torch.export.load(DATA / "exported_model.pt2").module(), make_network()
    original.load_state_dict(program.state_dict())
    assert_runs_on_convlib(program, original, randn(1, 2, 4, 4))


def test_revert_undoes_convert():
    def make_model():
        torch.manual_seed(1)
        normed = parametrizations.weight_norm(nn.Conv1d(3, 2, 2))
        return nn.Sequential(nn.Conv1d(2, 3, 2), normed, nn.LazyConvTranspose1d(2, 2))

    def describe_model(model):
        classes = [(type(module).__mro__[1:], sorted(vars(module))) for module in model.modules()]
        return repr(model), classes

    model, original, x = adapter.convert(make_model(), "strict"), make_model(), torch.ones(1, 2, 5)
    assert adapter.revert(adapter.revert(model)) is model
    assert describe_model(model) == describe_model(original)
    with record_passes() as executed_passes:
        model(x), original(x)
    assert not executed_passes
    assert describe_model(model) == describe_model(original)
    assert describe_model(adapter.revert(adapter.convert(model))) == describe_model(original)
    assert (
        type(adapter.revert(adapter.convert(nn.LazyConv1d(1, 1)).eval())).__name__ == "LazyConv1d"
    )
    with pytest.raises(TypeError, match="revert: model must be a torch"):
        adapter.revert(None)


def test_converted_model_follows_bfloat16_autocast(model_pair):
    x = randn(2, 2, 6, 6).float()
    with torch.autocast("cpu"):
        expected, results = (compute_passes(model.float(), x) for model in model_pair)
    assert_close(results, expected, 4 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("unsupported_kind", ["integers", "mkldnn", "meta", "constant padding"])
def test_converted_layer_falls_back_for_unsupported_calls(unsupported_kind):
    original, x = nn.Conv2d(2, 3, 2, padding=1).requires_grad_(False), torch.ones(1, 2, 4, 4)
    if unsupported_kind == "integers":
        original.weight.data, original.bias, x = (9 * original.weight).long(), None, x.long()
    elif unsupported_kind == "meta":
        original, x = original.to("meta"), x.to("meta")
    elif unsupported_kind == "constant padding":
        original.padding_mode = "constant"
    elif torch.backends.mkldnn.is_available():
        x = x.to_mkldnn()
    assert_close(
        adapter.convert(copy.deepcopy(original))(x).to_dense(), original(x).to_dense(), 1e-6
    )


def test_padding_mode_uses_pytorch_padding_widths(model_pair):
    for model in model_pair:
        model[0].padding, model[0]._reversed_padding_repeated_twice = (0, 0), [1, 2, 0, 3]
    assert_runs_on_convlib(model_pair[1], model_pair[0], randn(1, 2, 4, 4))


@pytest.mark.parametrize(
    "x", [torch.ones(1, 1, 2), torch.ones(1, 1, 9).byte()], ids=["wide", "int"]
)
def test_export_uses_convlib_for_calls_that_pytorch_rejects(x):
    layer = adapter.Conv1d(1, 2, 3, padding=2, padding_mode="reflect")
    assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_checkpoint_recomputes_under_dispatch_mode():
    layer, x = adapter.Conv1d(2, 3, 2), torch.ones(1, 2, 5)
    loss = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False).sum()
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        loss.backward()
    assert layer.weight.grad.unique().tolist() == [4]


def test_compile_does_not_recompile_for_new_input_shape(model_pair):
    torch.compiler.reset()
    compiled = torch.compile(model_pair[1], fullgraph=True, dynamic=True, backend="aot_eager")
    compute_passes(compiled, randn(3, 2, 6, 8))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = randn(5, 2, 11, 14)
        assert_close(compute_passes(compiled, x), compute_passes(model_pair[0], x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_compile_does_not_recompile_for_new_output_size(model_pair, layout):
    def run_layers(model, x):
        return model[2](model[0](x), output_size=x.size())

    for model in model_pair:
        # These allow both odd and even output sizes.
        model[2].padding, model[2].dilation = (1, 1), (2, 2)
    torch.compiler.reset()
    compiled = torch.compile(run_layers, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, sizes in enumerate([(6, 8), (11, 14), (12, 9), (7, 13)]):
        x = randn(3, 2, *sizes).contiguous(memory_format=layout).requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = compiled(model_pair[1], x), run_layers(model_pair[0], x)
        assert_close(*[(y, *torch.autograd.grad(y.sin().sum(), x)) for y in results])


def test_compiled_functions_accept_every_argument():
    def function(x, w, residual):
        with torch.autocast("cpu"):
            y = adapter.conv_transpose1d(x, w, stride=2, padding="same", output_size=residual.shape)
        y = adapter.conv1d(
            y.float(), w, None, 1, [(2, 0)], padding_mode="wrap", residual=residual, alpha=2,
            activation="relu",
        )  # fmt: skip
        return adapter.conv_tbc(y.permute(2, 0, 1), w.permute(2, 1, 0), pad=1).view(-1)

    shapes = [(3, 2, 4), (2, 2, 3), (3, 2, 9)]
    tensors = [randn(*shape, dtype=torch.float32, grad=True) for shape in shapes]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    results = [run(*tensors) for run in (compiled, function)]
    assert_close(*[(y, *torch.autograd.grad(y.square().sum(), tensors)) for y in results])


def test_transforms_inside_compiled_code(model_pair):
    def compute_derivatives(model, x):
        gradient = torch.vmap(torch.func.grad(lambda sample: model(sample).sum()))(x)
        return gradient, torch.func.jvp(model, (x,), (x.cos(),))[1]

    torch.compiler.reset()
    compiled = torch.compile(compute_derivatives, fullgraph=True, backend="aot_eager")
    x = randn(3, 2, 4, 4)
    assert_close(compiled(model_pair[1], x), compute_derivatives(model_pair[0], x))


def test_compiled_layer_accepts_data_dependent_batch_size(model_pair):
    def run_on_selection(layer, x):
        return layer(x[x[:, 0, 0, 0] < x[:, 0, 0, 0].max()])

    torch.compiler.reset()
    compiled = torch.compile(run_on_selection, fullgraph=True, backend="aot_eager")
    x = randn(3, 4, 4, 4).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        assert_close(compiled(model_pair[1][2], x), run_on_selection(model_pair[0][2], x))


@pytest.mark.parametrize(
    ("import_order", "setup_call"),
    [("convlib, torch", "convert(model)"), ("torch, convlib", "enable()")],
)
def test_thread_pool_is_shared_with_pytorch_and_works_in_forked_loader(import_order, setup_call):
    code = f"""if True:
        import {import_order}
        import os
        from concurrent.futures import ThreadPoolExecutor

        torch.set_num_threads(2)
        model = torch.nn.Conv2d(16, 16, 3).requires_grad_(False)
        convlib.torch.{setup_call}
        x = torch.randn(4, 16, 64, 64).exp()
        before = set(os.listdir("/proc/self/task"))
        expected = model(x)
        arrays = [tensor.numpy() for tensor in (x, model.weight, model.bias)]
        assert (expected.numpy() == convlib.conv2d(*arrays)).all()
        assert convlib.get_num_threads() == 2
        assert set(os.listdir("/proc/self/task")) == before

        options = dict(num_workers=1, multiprocessing_context="fork", timeout=30)
        loader = torch.utils.data.DataLoader([x, x], None, collate_fn=model, **options)
        assert [torch.equal(y, expected) and torch.equal(y, model(x)) for y in loader] == [True] * 2

        torch.set_num_threads(1)
        count = ThreadPoolExecutor().submit(lambda: (model(x), convlib.get_num_threads())[1])
        assert count.result() == 1
    """
    process = run_python("-c", code)
    assert process.returncode == 0, process.stderr

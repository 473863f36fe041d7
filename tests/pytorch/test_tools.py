"""PyTorch's tools on convlib, compared with the same run on unmodified PyTorch.

Under `enable` every tool runs convlib's kernels. A converted layer runs them too, unless the tool
intercepts the call, in which case the layer calls PyTorch's convolution.
"""

import copy
import io
import operator
from importlib import import_module

import pytest

import convlib

from .common import F, assert_close, compute_passes, make_network, nn, randn, record_passes, torch

adapter = convlib.torch
pytestmark = [
    pytest.mark.filterwarnings(f"ignore::{kind}")
    for kind in ("DeprecationWarning", "FutureWarning")
] + [pytest.mark.filterwarnings("ignore::UserWarning:torch")]

SCENARIOS = []


def register_scenario(converted_backend, *marks, tolerance=1e-12):
    """Register a scenario for `test_tool_matches_pytorch`.

    `converted_backend` names the library whose kernels a converted model runs: ``"convlib"``,
    ``"pytorch"``, or None if the tool needs the model to be reverted.
    """

    def register(run):
        for integration_mode in ("enable", "convert"):
            arguments = (run, integration_mode, converted_backend, tolerance)
            SCENARIOS.append(
                pytest.param(
                    *arguments,
                    id=f"{run.__name__.removeprefix('run_')}-{integration_mode}",
                    marks=marks,
                )
            )
        return run

    return register


def requires_jit(name):
    return pytest.mark.skipif(
        not hasattr(torch.jit, name), reason=f"torch.jit.{name} is not available"
    )


def list_operators(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


@register_scenario("convlib", tolerance=2**-8)
def run_autocast(model, x):
    with torch.autocast("cpu", torch.float16):
        assert model(x).dtype == torch.float64
        results = compute_passes(model.float(), x.float())
    assert (results[0].dtype, results[1].dtype) == (torch.float16, torch.float32)
    return results


@register_scenario("convlib")
def run_autocast_cache(model, x):
    """Return the number of weight copies saved, and the output after the weights change."""
    layer, x, saved = model[0].float(), torch.ones(x.shape), []
    with (
        torch.autocast("cpu", torch.float16),
        torch.autograd.graph.saved_tensors_hooks(saved.append, operator.pos),
    ):
        for _ in range(20):
            layer(x)
    layer.weight.data.fill_(1)
    layer.bias.data.zero_()
    with torch.autocast("cpu", torch.float16):
        return len({t.data_ptr() for t in saved if t.shape == layer.weight.shape}), layer(x)


@register_scenario("convlib")
def run_transforms(model, x):
    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample).square().sum()

    per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
    return per_sample, torch.func.jvp(model, (x,), (x.cos(),)), torch.func.functionalize(model)(x)


@register_scenario("pytorch")
def run_per_sample_gradients(model, x):
    call = import_module("torch.nn.utils._per_sample_grad").call_for_per_sample_grads
    call(model[0])(x).square().sum().backward()
    return [parameter.grad_sample for parameter in model[0].parameters()]


@register_scenario("convlib")
def run_inference_mode(model, x):
    with torch.inference_mode():
        return model(x)


@register_scenario("convlib")
def run_default_device(model, x):
    with torch.device("cpu"):
        return compute_passes(model, x)


@register_scenario("convlib")
def run_checkpointing(model, x):
    checkpoint = import_module("torch.utils.checkpoint").checkpoint
    for reentrant in (False, True):
        checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).square().sum().backward()
    return [tensor.grad for tensor in (x, *model.parameters())]


@register_scenario("convlib")
def run_profiler(model, x):
    with torch.autograd.profiler.profile() as profile:
        results = compute_passes(model, x)
    assert any("convolution" in event.name for event in profile.function_events)
    return results


@register_scenario("convlib")
def run_compile_with_graph_breaks(model, x):
    """Skipped frames still run under Dynamo's frame hook, which must not trace the kernels."""
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def step(x):
        torch.compiler.disable(F.conv2d, recursive=False)(x, model[0].weight).sum().backward()
        return model(x)

    torch.compiler.reset()
    result = torch.compile(step, backend=backend)(x)
    assert not [name for graph in graphs for name in list_operators(graph.graph) if "empty" in name]
    return result, model[0].weight.grad


@register_scenario("convlib", pytest.mark.sweep, tolerance=1e-4)
def run_inductor(model, x):
    """Inductor asserts the strides of each result."""
    torch.compiler.reset()
    model[0].padding_mode = "zeros"  # Inductor of PyTorch 2.11 gives `pad` another memory format.
    x = x.float().contiguous(memory_format=torch.channels_last)
    results = compute_passes(torch.compile(model.float(), fullgraph=True), x)
    return results, results[0].stride()


@register_scenario("pytorch")
def run_export(model, x):
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    return compute_passes(program.module(), x[1:]), hash(tuple(list_operators(program.graph)))


@register_scenario("pytorch")
def run_strict_export(model, x):
    return torch.export.export(model, (x,), strict=True).module()(x)


class DataDependentModel(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.down, self.up = model[0], model[2]

    def forward(self, x):
        selected = x[x[:, 0, 0, 0] < x[:, 0, 0, 0].max()]
        return self.up(self.down(x), output_size=x.size()), self.up(selected.repeat(1, 2, 1, 1))


@register_scenario("pytorch")
def run_export_with_computed_sizes(model, x):
    sizes = [{2: torch.export.Dim.AUTO}]
    exported = torch.export.export(DataDependentModel(model), (x,), dynamic_shapes=sizes).module()
    return exported(torch.cat([x, x], 2))


@register_scenario("pytorch", tolerance=2**-8)
def run_autocast_after_capture(model, x):
    model, x = model.float(), x.float()
    captured = torch.fx.symbolic_trace(model), torch.export.export(model, (x,)).module()
    with torch.autocast("cpu", torch.float16):
        return [module(x) for module in captured] + [captured[0](x.half())]


@register_scenario("pytorch")
def run_fx(model, x):
    model[2].padding = (1, 1)  # `output_size` then adds one output on each axis.
    return torch.fx.symbolic_trace(DataDependentModel(model))(x[..., :5, :5])


@register_scenario("pytorch", requires_jit("trace"))
def run_jit_trace(model, x):
    return compute_passes(torch.jit.trace(model, x[:1], check_trace=False), x)


@register_scenario(None, requires_jit("script"))
def run_jit_script(model, x):
    return compute_passes(torch.jit.script(model), x)


def append_batch_norm(model):
    norm = nn.BatchNorm2d(4, dtype=torch.float64)
    nn.init.normal_(norm.running_mean)
    return nn.Sequential(model[0], norm, nn.ReLU()).eval()


@register_scenario(None)
def run_fusers(model, x):
    by_fx = import_module("torch.fx.experimental.optimization").fuse(append_batch_norm(model))
    by_name = torch.ao.quantization.fuse_modules(append_batch_norm(model), [["0", "1", "2"]])
    for fused in (by_fx, by_name):
        assert not any(isinstance(module, nn.BatchNorm2d) for module in fused.modules())
    return by_fx(x), by_name(x)


@register_scenario(None, tolerance=1e-6)
def run_quantization(model, x):
    """Calibration runs the float layer."""
    quantization = torch.ao.quantization
    model = quantization.QuantWrapper(model[0].float()).eval()
    model.qconfig = quantization.default_qconfig
    observed = quantization.prepare(model)
    observed(x.float())
    return quantization.convert(observed)(x.float())


@register_scenario("pytorch")
def run_flop_counter(model, x):
    with import_module("torch.utils.flop_counter").FlopCounterMode(display=False) as counter:
        model(x.requires_grad_()).square().sum().backward()
    assert counter.get_total_flops()
    return x.grad, counter.get_total_flops()


@register_scenario("pytorch")
def run_function_modes_and_subclasses(model, x):
    intercepted_functions = []

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            intercepted_functions.append(function)
            return function(*args, **kwargs or {})

    class Tagged(torch.Tensor):
        pass

    with Mode():
        result = model(x)
    assert {torch.conv2d, torch.conv_transpose2d} <= set(intercepted_functions)
    tagged = compute_passes(model, x.as_subclass(Tagged))
    assert type(tagged[0]) is Tagged
    return result, [tensor.as_subclass(torch.Tensor) for tensor in tagged]


@register_scenario("pytorch", pytest.mark.sweep)
def run_dtensor(model, x):
    tensors = pytest.importorskip("torch.distributed.tensor")
    store = import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    torch.distributed.init_process_group("fake", store=store, rank=0, world_size=1)
    try:
        mesh = tensors.init_device_mesh("cpu", (1,))
        model[0].padding_mode, model[0].stride = "zeros", (1, 1)
        layer = tensors.distribute_module(model[0], mesh)
        return [t.full_tensor() for t in compute_passes(layer, tensors.distribute_tensor(x, mesh))]
    finally:
        torch.distributed.destroy_process_group()


def export_and_run_onnx(model, x, **options):
    """Export to ONNX, and return the runtime's output and a hash of the operator types.

    The model is also run, since only one of the two exporters runs it.
    """
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, x, file = model.float().eval(), x.float(), io.BytesIO()
    if program := torch.onnx.export(model, (x,), None if options["dynamo"] else file, **options):
        file.write(program.model_proto.SerializeToString())
    graph = onnx.load_from_string(file.getvalue()).graph
    session = runtime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
    (result,) = session.run(None, {graph.input[0].name: x.numpy()})
    with torch.overrides.BaseTorchFunctionMode():
        assert_close(torch.from_numpy(result), model(x), 1e-5)
    return result, hash(tuple(node.op_type for node in graph.node))


@register_scenario("pytorch", pytest.mark.sweep, tolerance=1e-5)
def run_onnx_by_export(model, x):
    pytest.importorskip("onnxscript")
    return export_and_run_onnx(model, x, dynamo=True, verbose=False)


@register_scenario("pytorch", pytest.mark.sweep, requires_jit("trace"), tolerance=1e-5)
def run_onnx_by_trace(model, x):
    return export_and_run_onnx(model, x, dynamo=False)


@pytest.mark.parametrize(("run", "integration_mode", "converted_backend", "tolerance"), SCENARIOS)
def test_tool_matches_pytorch(run, integration_mode, converted_backend, tolerance):
    def run_scenario(prepare):
        torch.manual_seed(0)
        return run(prepare(make_network()), randn(3, 2, 6, 6))

    def convert_and_revert(model):
        return adapter.revert(adapter.convert(model))

    with (
        adapter.enable(devices=["cpu"] * (integration_mode == "enable")),
        record_passes() as executed_passes,
    ):
        results = run_scenario(
            copy.copy
            if integration_mode == "enable"
            else adapter.convert
            if converted_backend
            else convert_and_revert
        )
    assert bool(executed_passes) == (integration_mode == "enable" or converted_backend == "convlib")
    assert_close(results, run_scenario(copy.copy), tolerance)

"""The adapter on CUDA tensors, against PyTorch in float64 on the CPU."""

import copy

import pytest

import convlib

from ..processes import capture_stdout
from .common import (
    F,
    assert_close,
    compute_passes,
    make_network,
    pytestmark,  # noqa: F401
    randn,
    record_passes,
    torch,
)
from .test_convert import each_layer
from .test_derivatives import check_derivatives, each_call, make_function_and_tensors


@pytest.fixture(autouse=True)
def _real_gpu():
    if not torch.cuda.is_available():
        pytest.skip("not run on a GPU: PyTorch finds none")
    pytest.importorskip("cupy", reason="CUDA tensors need cupy")


def copy_to_host(tensors):
    return [tensor.double().cpu() for tensor in tensors]


@each_layer
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.float32, 1e-4), (torch.bfloat16, 2**-7)],
    ids=str,
)
@pytest.mark.parametrize("integration_mode", ["enable", "convert"])
def test_cuda_layers_match_cpu_reference(name, options, dtype, tolerance, integration_mode):
    original = getattr(torch.nn, name)(4, 6, 2, dtype=dtype, **options)
    layer = copy.deepcopy(original).cuda()
    convlib.torch.enable(
        devices=["cuda"]
    ) if integration_mode == "enable" else convlib.torch.convert(layer)
    x = randn(3, 4, *[5] * int(name[-2]), dtype=dtype, grad=True)
    expected = original.double()(x.double()[1:])
    grad_output = torch.randn_like(expected).to(dtype)
    with record_passes() as executed_passes:
        result = layer(x.cuda()[1:])
        gradients = torch.autograd.grad(result, [x, *layer.parameters()], grad_output.cuda())
    assert (result.is_cuda, result.dtype, executed_passes) == (
        True,
        dtype,
        ["output", "input", "weight"],
    )
    references = torch.autograd.grad(expected, [x, *original.parameters()], grad_output.double())
    assert_close(
        copy_to_host([result, *gradients]), copy_to_host([expected, *references]), tolerance
    )


@each_call
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_derivatives_match_finite_differences(call, dtype):
    function, tensors = make_function_and_tensors(call, dtype, fused=True)
    check_derivatives(function, [tensor.detach().cuda().requires_grad_() for tensor in tensors])


def test_channels_last_vmap_compile_and_autocast():
    original, x = make_network(), randn(2, 2, 6, 6)
    model = convlib.torch.convert(copy.deepcopy(original)).cuda()
    channels_last_x = x.cuda().contiguous(memory_format=torch.channels_last)
    assert (
        model(channels_last_x).stride() == copy.deepcopy(original).cuda()(channels_last_x).stride()
    )
    for variant in (model, torch.vmap(model), torch.compile(model, fullgraph=True)):
        (grad_input,) = torch.autograd.grad(
            variant(channels_last_x.requires_grad_()).sin().sum(), channels_last_x
        )
        assert_close(grad_input.cpu(), compute_passes(original, x)[1])
    with torch.autocast("cuda"):
        assert model.float()(channels_last_x.float()).dtype == torch.float16


def test_calls_run_on_pytorch_current_stream():
    x, w = torch.zeros(1, 1, 8, device="cuda"), torch.ones(1, 1, 2, device="cuda")
    convlib.torch.conv1d(x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert convlib.torch.conv1d(x.fill_(3), w).tolist() == [[[6] * 7]]


def test_a_stream_set_in_cupy_stays_current():
    cuda = pytest.importorskip("cupy").cuda
    stream = cuda.Stream().use()
    try:
        convlib.torch.conv1d(torch.ones(1, 4, device="cuda"), torch.ones(1, 1, 2, device="cuda"))
        assert cuda.get_current_stream() == stream
    finally:
        cuda.Stream.null.use()


def test_enable_excludes_cuda_by_default():
    with convlib.torch.enable(), record_passes() as executed_passes:
        make_network().cuda()(randn(1, 2, 4, 4).cuda())
    assert not executed_passes


def test_enable_gives_no_warning_and_restores_pytorchs_kernel():
    """This needs a new process, since PyTorch warns about overridden kernels only once."""
    code = """
        import warnings, cupy, torch, convlib.torch
        layer, x = torch.nn.Conv1d(1, 1, 2, bias=False).cuda(), torch.ones(1, 1, 4).cuda()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            block = convlib.torch.enable(devices="cuda")
        with block:
            layer(x).sum().backward()
        layer(x).sum().backward()
        print(layer.weight.grad.tolist())
    """
    assert capture_stdout(code) == "[[[6.0, 6.0]]]"


def test_cuda_graph_replays_call_with_workspace():
    """The capture would fail if CuPy's pool requested the workspace from the driver."""
    x, w = randn(4, 32, 20, 20).cuda(), randn(32, 32, 3, 3).cuda()
    convlib.torch.conv2d(x, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = convlib.torch.conv2d(x, w)
    w.neg_()
    graph.replay()
    assert_close(result.cpu(), F.conv2d(x.cpu(), w.cpu()))


def test_empty_batch_gives_zero_weight_gradient():
    x, w = randn(0, 2, 5).cuda().requires_grad_(), randn(3, 2, 2).cuda().requires_grad_()
    convlib.torch.conv1d(x, w).sum().backward()
    assert x.grad.shape == x.shape
    assert torch.equal(w.grad, torch.zeros_like(w))


def test_mixed_devices_raise():
    with pytest.raises(RuntimeError, match="input is on cuda:0 and weight is on cpu"):
        convlib.torch.conv1d(torch.ones(1, 4, device="cuda:0"), torch.ones(1, 1, 2))

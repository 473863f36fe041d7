"""`enable` and `disable`: the scope of the setting, and the calls that fall back to PyTorch."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import convlib

from ..call.test_errors import FUNCTION_CASES, make_operand
from ..processes import capture_stdout, needs_openmp, run_python
from .common import (
    F,
    assert_close,
    compute_passes,
    make_network,
    nn,
    pytestmark,  # noqa: F401
    randn,
    record_passes,
    torch,
)
from .test_convert import each_layer

adapter = convlib.torch
X, W = torch.ones(2, 4, 5, 5), torch.ones(6, 4, 3, 3)


def get_active_precision():
    """Return the precision with which convlib runs a convolution now, or None if PyTorch does."""
    precisions, plan_convolution = [None], adapter._passes.plan_convolution

    def record_precision(operation, convolution, *arguments):
        precisions.append(convolution.precision)
        return plan_convolution(operation, convolution, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapter._passes, "plan_convolution", record_precision)
        assert F.conv2d(X, W).unique().tolist() == [36]
    return precisions[-1]


def test_enable_block_restores_previous_setting():
    original_kernels = torch._C._dispatch_dump("aten::_convolution")
    assert get_active_precision() is None
    adapter.enable()
    assert get_active_precision() == "auto"
    with adapter.enable("strict", "cpu"):
        assert get_active_precision() == "strict"
        with adapter.enable(devices=()):
            assert get_active_precision() is None
        assert get_active_precision() == "strict"
        adapter.disable()
        assert get_active_precision() is None
    with pytest.raises(ZeroDivisionError), adapter.enable("tf32"):
        _ = 1 / 0
    assert get_active_precision() == "auto"
    adapter.disable()
    adapter.disable()
    assert torch._C._dispatch_dump("aten::_convolution") == original_kernels


@pytest.mark.parametrize("exit_order", list(itertools.permutations(["auto", "strict", "tf32"])))
def test_enable_blocks_may_exit_in_any_order(exit_order):
    blocks = {precision: adapter.enable(precision) for precision in ("auto", "strict", "tf32")}
    for precision in exit_order:
        assert get_active_precision() == list(blocks)[-1]
        blocks.pop(precision).__exit__(None, None, None)
    assert get_active_precision() is None


def test_enable_without_block_persists_and_does_not_grow_stack():
    with adapter.enable("strict"):
        for _ in range(100):
            adapter.enable("tf32")
    assert get_active_precision() == "tf32"
    assert len(adapter._enable._SETTING_STACK._settings) <= 2
    adapter.disable()
    assert get_active_precision() is None


def test_registering_over_pytorchs_cuda_kernel_gives_no_warning():
    """A PyTorch build without CUDA has no such kernel, so the test registers a stub."""
    code = """
        import sys, types, warnings, torch, convlib.torch
        sys.modules["cupy"] = types.ModuleType("cupy")
        library, name = torch.library.Library("aten", "IMPL"), "aten::convolution_backward"
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            library.impl(name, print, "CUDA")
        before = torch._C._dispatch_dump(name)
        warnings.simplefilter("error")
        with convlib.torch.enable(devices="cuda"):
            print(torch._C._dispatch_dump(name) == before)
        print(torch._C._dispatch_dump(name) == before)
    """
    assert capture_stdout(code).split() == ["False", "True"]


@needs_openmp
@pytest.mark.parametrize(
    "setup_code",
    ["import torch; convlib.set_num_threads(3)", "convlib.set_num_threads(3); import torch"],
)
def test_convlib_thread_count_is_limited_only_by_later_settings(setup_code):
    """MKL_NUM_THREADS lowers PyTorch's default below OpenMP's, as hardware threads do."""
    pytest.importorskip("threadpoolctl")
    code = f"""
        import convlib, threadpoolctl
        {setup_code}
        print(convlib.get_num_threads())
        with threadpoolctl.threadpool_limits(1):
            convlib.set_num_threads(3)
            print(convlib.get_num_threads())
        print(convlib.get_num_threads())
        torch.set_num_threads(1)
        print(convlib.get_num_threads())
    """
    assert capture_stdout(code, OMP_NUM_THREADS="4", MKL_NUM_THREADS="2").split() == [
        "3",
        "1",
        "3",
        "1",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fast"}, "precision must be one of"),
        ({"precision": nn.ReLU()}, "precision must be one of"),
        ({"devices": ["cpu", "mps"]}, "devices='mps'"),
        ({"devices": None}, "devices=None"),
    ],
    ids=str,
)
def test_enable_with_invalid_arguments_keeps_setting(options, message):
    with adapter.enable("strict"):
        with pytest.raises(ValueError, match=message):
            adapter.enable(**options)
        assert get_active_precision() == "strict"


@each_layer
def test_enable_runs_subclasses_forward_and_backward(name, options):
    class Scaled(getattr(nn, name)):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = Scaled(4, 6, 2, dtype=torch.float64, **options), randn(2, 4, *[5] * int(name[-2]))
    with adapter.enable(), record_passes() as executed_passes:
        results = compute_passes(layer, x)
    assert executed_passes == ["output", "input", "weight"]
    assert_close(results, compute_passes(layer, x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("function", [F.conv1d, F.conv_transpose1d], ids=["regular", "transposed"])
def test_derivatives_match_finite_differences(function, dtype):
    tensors = [randn(*shape, dtype=dtype, grad=True) for shape in [(2, 2, 5), (2, 2, 2), (2,)]]
    with adapter.enable(), record_passes() as executed_passes:
        assert torch.autograd.gradcheck(function, (*tensors, 2, 1), check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, (*tensors, 2, 1), fast_mode=True)
    assert set(executed_passes) == {"output", "input", "weight"}


def test_only_needed_gradients_are_computed():
    layer = nn.Conv2d(4, 6, 3)
    with adapter.enable(), record_passes() as executed_passes:
        layer(X).sum().backward()
        assert_close(
            nn.grad.conv2d_input(X.shape, W, torch.ones(2, 6, 3, 3))[0, 0, 2, 2].item(), 54.0
        )
    assert executed_passes == ["output", "weight", "input"]


UNSUPPORTED_CALLS = {
    "integers": lambda: F.conv2d(X.long(), W.long()),
    "mkldnn": lambda: F.conv2d(X.to_mkldnn(), W).to_dense(),
    "conv_tbc": lambda: torch.conv_tbc(X[0], W[0].transpose(0, 1).new_ones(2, 5, 3), W[0, 0, 0]),
    "no samples": lambda: compute_passes(nn.Conv2d(4, 6, 3), X[:0])[1:],
    "no channels": lambda: F.conv2d(X[:, :0], W[:, :0]),
    "meta": lambda: F.conv2d(X.to("meta"), W.to("meta")).shape,
}


@pytest.mark.parametrize("name", UNSUPPORTED_CALLS)
def test_enable_falls_back_for_unsupported_calls(name):
    if name == "mkldnn" and not torch.backends.mkldnn.is_available():
        pytest.skip("PyTorch was built without oneDNN")
    with adapter.enable(), record_passes() as executed_passes:
        result = UNSUPPORTED_CALLS[name]()
    assert not executed_passes
    assert_close(result, UNSUPPORTED_CALLS[name](), 0)


@pytest.mark.parametrize("has_amx", [False, True])
def test_enable_falls_back_for_bfloat16_with_amx(monkeypatch, has_amx):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": has_amx})
    convlib._common.cache.clear_cache()
    with adapter.enable(), record_passes() as executed_passes:
        assert F.conv2d(X.bfloat16(), W.bfloat16()).unique().tolist() == [36]
    convlib._common.cache.clear_cache()
    assert executed_passes == ([] if has_amx else ["output"])


def get_shape_or_error(function, *args, **kwargs):
    try:
        return function(*args, **kwargs).shape
    except Exception as error:
        return type(error), str(error)


def test_enable_preserves_pytorch_errors():
    calls = [
        (F.conv2d, (X, W.double()), {}),
        (F.conv2d, (X, W, torch.ones(1, 6)), {}),
        (F.conv2d, (X.to(torch.float8_e5m2), W.to(torch.float8_e5m2)), {}),
        (torch.convolution, (X[0], W, None, [1], [0], [1], False, [0], 1), {}),
        (torch.convolution, (X, W, None, [1], [0], [1], False, [-1], 1), {}),
        (torch.convolution, (X.cfloat(), W.cfloat(), None, [1], [0], [1], False, [0], 1), {}),
        (nn.grad.conv2d_weight, (X, W.shape, torch.ones(2, 6, 3)), {}),
    ]
    for layer_config in FUNCTION_CASES:
        if layer_config["call"].startswith("conv") and layer_config["torch_says"]:
            arrays = {
                name: make_operand(layer_config, name) for name in ("input", "weight", "bias")
            }
            tensors = {n: a if a is None else torch.from_numpy(a) for n, a in arrays.items()}
            calls.append((getattr(F, layer_config["call"]), (), tensors | layer_config["args"]))
    for function, args, kwargs in calls:
        with adapter.enable():
            actual = get_shape_or_error(function, *args, **kwargs)
        assert actual == get_shape_or_error(function, *args, **kwargs)
    assert len(calls) > 100


def test_enable_supports_conjugate_negative_and_broadcast_views():
    z, w = randn(1, 2, 7, dtype=torch.complex128), randn(3, 2, 2, dtype=torch.complex128)
    for x, weight in [(z.conj(), w), (z.conj().imag, w.real), (z[:, :1].expand(4, 2, 7), w.conj())]:
        with adapter.enable(), record_passes() as executed_passes:
            result = F.conv1d(x, weight)
        assert executed_passes
        assert_close(result, F.conv1d(x, weight))


def test_enable_rejects_freed_storage():
    weight = W.clone()
    weight.untyped_storage().resize_(0)
    with adapter.enable(), pytest.raises(RuntimeError, match=r"freed|not allocated"):
        F.conv2d(X, weight)


def test_enable_applies_to_all_threads_and_is_thread_safe():
    model, x, stop = make_network(), randn(1, 2, 4, 4), threading.Event()
    expected = compute_passes(model, x)

    def run_until_stopped():
        while not stop.is_set():
            assert_close(compute_passes(model, x), expected)

    with ThreadPoolExecutor(2) as pool:
        with adapter.enable():
            assert pool.submit(get_active_precision).result() == "auto"
        futures = [pool.submit(run_until_stopped) for _ in range(2)]
        for _ in range(20):
            with adapter.enable():
                stop.wait(0.002)
        stop.set()
        assert [future.result() for future in futures] == [None] * 2


def test_adapter_works_without_dynamo_or_private_fast_path():
    code = """
        import sys, torch
        del torch._C._dispatch_tls_local_include_set, torch._C._will_engine_execute_node
        import convlib.torch
        layer, x = torch.nn.Conv1d(1, 1, 2, bias=False), torch.ones(1, 1, 4)
        convlib.torch.enable()
        layer(x).sum().backward()
        convlib.torch.convert(layer)(x).sum().backward()
        print(layer.weight.grad.tolist(), "torch._dynamo" in sys.modules)
    """
    assert capture_stdout(code) == "[[[6.0, 6.0]]] False"


@pytest.mark.sweep
def test_enable_passes_opinfo_samples_and_error_inputs():
    pytest.importorskip("expecttest")
    process = run_python("-m", "tests.pytorch.opinfo_samples")
    assert process.returncode == 0, process.stderr
    samples, errors = map(int, process.stdout.split())
    assert samples > 300
    assert errors > 20

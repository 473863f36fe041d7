"""The memory formats and storage of results, compared with PyTorch's."""

import copy
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import convlib

from .common import F, assert_close, nn, pytestmark, randn, record_passes, torch  # noqa: F401

adapter = convlib.torch
each_integration_mode = pytest.mark.parametrize("integration_mode", ["enable", "convert"])


@contextmanager
def run_on_convlib(integration_mode, model):
    """Yield `model` on convlib's kernels, and assert on exit that one of them has run."""
    with (
        adapter.enable(devices=["cpu"] * (integration_mode == "enable")),
        record_passes() as executed_passes,
    ):
        yield model if integration_mode == "enable" else adapter.convert(copy.deepcopy(model))
    assert executed_passes


LAYOUTS = {
    "channels_first": lambda tensor: tensor,
    "channels_last": lambda tensor: (
        tensor.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
    ),
    "from_hwc": lambda tensor: tensor[0].movedim(0, -1).contiguous().movedim(-1, 0)[None],
    "cropped": lambda tensor: LAYOUTS["channels_last"](torch.cat([tensor, tensor], -1))[
        ..., : tensor.shape[-1]
    ],
    "transposed": lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
}


@st.composite
def layers_and_inputs(draw):
    def choose(*values):
        return draw(st.sampled_from(values))

    rank, groups, stride = choose(1, 2, 3), choose(1, 2), choose(1, 2)
    dtype = choose(torch.float32, torch.float64, torch.complex64)
    options = {"padding": choose(0, 1), "dilation": choose(1, 2), "groups": groups, "dtype": dtype}
    kind = choose("Conv", "Conv", "ConvTranspose")
    if kind == "Conv":
        options["padding_mode"] = choose("zeros", "reflect", "replicate", "circular")
        options["padding"] = choose(options["padding"], "same" if stride == 1 else "valid")
    layer = getattr(nn, f"{kind}{rank}d")(
        2 * groups, 3 * groups, choose(1, 2, 4), stride, **options
    )
    layer.weight.data = LAYOUTS[choose("channels_first", "channels_last")](layer.weight.data)
    x = LAYOUTS[choose(*LAYOUTS)](randn(choose(1, 2), 2 * groups, *[7] * rank, dtype=dtype))
    return (
        layer,
        x[0] if choose(False, False, True) else x,
        choose("channels_first", "channels_last"),
    )


def get_significant_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@each_integration_mode
@given(layers_and_inputs(), st.booleans())
@settings(max_examples=3 * settings().max_examples // 2)
@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:TF32 acceleration")
def test_results_and_gradients_have_pytorchs_strides(integration_mode, example, has_onednn):
    layer, x, grad_output_layout = example

    def compute_passes(layer):
        y = layer(x.requires_grad_())
        grad_output = LAYOUTS[grad_output_layout](
            torch.arange(y.numel()).view(y.shape).cos().to(y.dtype)
        )
        return y, *torch.autograd.grad(y, [x, layer.weight], grad_output)

    with torch.backends.mkldnn.flags(enabled=has_onednn):
        expected = compute_passes(layer)
        with run_on_convlib(integration_mode, layer) as model:
            results = compute_passes(model)
    assert list(map(get_significant_strides, results)) == list(
        map(get_significant_strides, expected)
    )
    assert_close(results, expected, 1e-3)


@each_integration_mode
def test_results_and_a_gradient_penalty_can_be_viewed(integration_mode):
    image = torch.rand(5, 5, 3).permute(2, 0, 1)[None]
    x = torch.rand(2, 3, 5, 5, requires_grad=True)
    with run_on_convlib(integration_mode, nn.Conv2d(3, 2, 3)) as layer:
        assert layer(image).view(1, -1).shape == (1, 18)
        grad_output = torch.ones(2, 3, 3, 2).permute(0, 3, 1, 2)
        (gradient,) = torch.autograd.grad(layer(x), x, grad_output, create_graph=True)
        assert gradient.view(2, -1).shape == (2, 75)


@each_integration_mode
def test_cached_memory_format_tracks_backend_flags_and_thread_count(integration_mode):
    """Only oneDNN keeps a 3-D result channels-last, and PyTorch skips oneDNN here on one thread."""
    layer, x = nn.Conv3d(2, 3, 1), LAYOUTS["channels_last"](torch.ones(2, 2, 3, 3, 3))
    thread_count = torch.get_num_threads()
    try:
        for threads, has_onednn in [(2, True), (1, True), (2, False)]:
            torch.set_num_threads(threads)
            with torch.backends.mkldnn.flags(has_onednn, allow_tf32=None):
                expected = layer(x).stride()
                with run_on_convlib(integration_mode, layer) as model:
                    assert model(x).stride() == expected
    finally:
        torch.set_num_threads(thread_count)


def test_conv_tbc_gradients_are_contiguous():
    tensors = [randn(*shape, grad=True) for shape in [(9, 3, 4), (3, 4, 5), (5,)]]
    results = [
        torch.autograd.grad(f(*tensors).sum(), tensors) for f in (adapter.conv_tbc, F.conv_tbc)
    ]
    torch.testing.assert_close(*results, check_stride=True)


@each_integration_mode
def test_results_come_from_pytorchs_allocator(integration_mode):
    x = torch.ones(1, 1, 1024, 1025)  # large enough for huge pages
    with run_on_convlib(integration_mode, nn.Conv2d(1, 1, 1).requires_grad_(False)) as layer:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            result = layer(x)
        assert_close(result, x * layer.weight + layer.bias, 1e-6)
    assert sum(event.self_cpu_memory_usage for event in profile.function_events) == result.nbytes
    assert result.resize_(2 * x.numel()).shape == x.resize_(2 * x.numel()).shape


def test_configure_cupy_restores_current_stream(monkeypatch):
    """The mock `Stream`, like CuPy's, discards the stream selected by `use` in `__exit__`."""
    current = ["default"]

    class Stream:
        from_external = classmethod(lambda cls, _: cls())

        def use(self):
            current[0] = self

        def __enter__(self):
            self.use()

        def __exit__(self, *_):
            current[0] = "default"

    null_context = contextmanager(lambda _: (yield))
    cuda = SimpleNamespace(
        Device=null_context,
        using_allocator=null_context,
        Stream=Stream,
        get_current_stream=lambda: current[0],
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    (previous_stream := Stream()).use()
    with adapter._arrays.configure_cupy(torch.device("cuda", 0)):
        assert current[0] not in (previous_stream, "default")
    assert current[0] is previous_stream

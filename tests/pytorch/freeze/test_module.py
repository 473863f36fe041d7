"""The behavior of the module that `freeze` returns."""

import copy
import dataclasses
import os
import pickle
from collections import deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from ...processes import capture_stdout
from ..common import F, pytestmark, torch  # noqa: F401
from .common import FunctionModel, assert_near, compute_reference, nn, randomize_norm

# isort: split
from torch.fx.experimental.proxy_tensor import make_fx

import convlib.torch
from convlib.torch import freeze

Pair = namedtuple("Pair", "first second")


def make_network():
    block = (
        nn.Conv2d(3, 16, 3, padding=1),
        randomize_norm(nn.BatchNorm2d(16)),
        nn.ReLU(),
        nn.Dropout(),
    )
    return nn.Sequential(
        *block, nn.MaxPool2d(2), nn.Conv2d(16, 16, 3), nn.SiLU(), nn.Conv2d(16, 9, 1)
    )


def make_image(batch=1, size=10):
    return torch.randn(batch, 3, size, size)


def make_model(function, **attributes):
    return FunctionModel(function, c=nn.Conv2d(3, 8, 1), **attributes)


def test_freeze_takes_snapshot_and_leaves_model_unchanged():
    model, x = make_network(), make_image()
    state, expected = copy.deepcopy(model.state_dict()), compute_reference(model, x)
    frozen, larger = freeze(model, x), make_image(2, 12)
    assert all(part.training for part in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    expected_larger = compute_reference(model, larger)
    nn.init.zeros_(model[0].weight)
    assert_near(frozen(x), expected)
    assert_near(frozen.train().double()(larger), expected_larger)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 2e-3), (torch.float64, 1e-13)]
)
def test_freeze_supports_16_bit_and_64_bit_dtypes(dtype, tolerance):
    model, x = make_network().to(dtype), make_image().to(dtype)
    y = freeze(model, x)(x)
    assert y.dtype == dtype
    assert_near(y, compute_reference(model, x), tolerance)


def test_strict_precision_reaches_the_layers():
    model, x = nn.Conv2d(64, 64, 3), torch.randn(1, 64, 30, 30)
    weight, bias = convlib.pack(model.weight.detach().numpy()), model.bias.detach().numpy()
    for precision in ("auto", "strict"):
        expected = convlib.conv2d(x.numpy(), weight, bias, precision=precision)
        np.testing.assert_array_equal(freeze(model, x, precision=precision)(x), expected)
    with pytest.raises(ValueError, match="precision must be one of"):
        freeze(model, x, precision="exact")
    with pytest.raises(TypeError, match="Module, not function"):
        freeze(lambda x: x, x)


def test_frozen_module_accepts_pytrees_and_non_tensor_arguments():
    def function(m, images, flip, *, gain=1):
        y = m.c(images["a"]) * gain - m.c(images["b"][0])
        return {"pair": Pair(y.flip(1) if flip else y, None), "name": "y", "best": [y.argmax(1)]}

    model, images = make_model(function), {"a": make_image(), "b": [make_image()]}
    frozen = freeze(model, {"a": images["a"], "b": [images["a"]]}, True)
    for flip, keywords in ((True, {}), (False, {"gain": 2.5})):
        result, expected = frozen(images, flip, **keywords), model(images, flip, **keywords)
        assert isinstance(result["pair"], Pair)
        assert result.pop("name") == expected.pop("name")
        torch.testing.assert_close(result, expected)


def test_results_do_not_alias_buffers_or_constants():
    model = make_model(lambda m, x: (y := m.c(x), y.clone(), x.clone(), m.c.bias * 2, y[0].relu()))
    x = make_image()
    frozen, expected = freeze(model, x), compute_reference(model, x)
    results = frozen(x)
    frozen(make_image())
    for result, value in zip(results, expected, strict=True):
        assert_near(result, value)
        result.fill_(7)
    for result, value in zip(frozen(x), expected, strict=True):
        assert_near(result, value)


def test_autograd_inference_mode_and_autocast_change_nothing():
    model, x = (
        nn.Sequential(make_network(), nn.Flatten(2), FunctionModel(lambda _, y: y @ y.mT)),
        make_image(),
    )
    with torch.inference_mode():
        frozen = freeze(model, x.clone())
        first = frozen(x)
    with torch.autocast("cpu"):
        second = frozen(x.requires_grad_())
    assert torch.equal(first, second)
    assert not second.requires_grad
    assert not second.is_inference()


def test_other_sizes_follow_shape_branches_and_propagates_model_errors():
    model = make_model(lambda m, x: m.c(x) * x.shape[-1] if len(x) > 1 else -m.c(x))
    frozen = freeze(model, make_image())
    for x in (
        make_image(2, 4),
        make_image(0),
        make_image(2)[..., ::2],
        make_image()[..., :1].expand(-1, -1, -1, 3),
    ):
        assert_near(frozen(x), compute_reference(model, x))
    with pytest.raises(RuntimeError, match=r"^Given groups=1.*3 channels"):
        frozen(torch.randn(1, 4, 5, 5))


@pytest.mark.sweep
def test_freeze_supports_data_dependent_shapes_and_branches():
    def function(m, x):
        y = m.c(x).relu()
        chosen = y[y.sum((1, 2, 3)) > 250]
        flat = torch.cond(x.sum() > 0, lambda y: y.view(-1) * 2, lambda y: -y.view(-1), (y,))
        return chosen.flatten(2).sin(), flat

    model = make_model(function).requires_grad_(False)
    frozen = freeze(model, make_image(3))
    for x in (make_image(3) * torch.tensor([9, 0, 9]).view(3, 1, 1, 1), -make_image(3).abs() / 9):
        torch.testing.assert_close(frozen(x), model(x))


@pytest.mark.sweep
@pytest.mark.skipif(
    torch.__version__ < "2.13", reason="torch.export of PyTorch 2.11 cannot trace the index"
)
def test_freeze_supports_data_dependent_view_offset():
    model = make_model(lambda m, x: m.c(x).relu()[0][x.sum().gt(0).long()])
    frozen = freeze(model, make_image())
    for x in (make_image().abs(), -make_image().abs()):
        assert_near(frozen(x), compute_reference(model, x))


def test_threads_run_and_add_programs_concurrently():
    model = make_network()
    frozen, inputs = (
        freeze(model, make_image()),
        [make_image(1 + (n % 25 == 10)) for n in range(60)],
    )
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(frozen, inputs))
    for x, result in zip(inputs, results, strict=True):
        assert_near(result, compute_reference(model, x))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_freeze_supports_hooks_converted_layers_and_masked_weights():
    def apply_mask(m, x):
        m.c.weight.mul_(m.mask)
        return m.c(x)

    normed = nn.utils.weight_norm(nn.Conv2d(8, 8, 1))
    model = nn.Sequential(make_model(apply_mask, mask=torch.rand(8, 3, 1, 1).round()), normed)
    model.register_forward_hook(lambda _, inputs, y: y + 1)
    x = make_image()
    assert_near(freeze(convlib.torch.convert(model), x)(x), torch.no_grad()(model)(x))


def test_noise_is_drawn_on_each_call():
    frozen = freeze(make_model(lambda m, x: m.c(x) + torch.randn(8, 1, 1)), x := make_image())
    assert not torch.equal(frozen(x), frozen(x))


def count_calls_in_attribute(m, x):
    m.calls += 1
    return m.c(x) * (m.calls > 9)


def count_calls_in_default(m, x, calls=iter(range(99))):  # noqa: B008
    return F.scaled_dot_product_attention(*[m.c(x)] * 3) * next(calls)


def average_frames(m, x):
    m.memory.frames.append(x)
    return m.c(sum(m.memory.frames) / len(m.memory.frames))


def store_input_in_object(m, x):
    y, m.memory.last = m.c(x - getattr(m.memory, "last", x)), x
    return y


def store_first_input(m, x):
    return m.c(x - vars(m.memory).setdefault("first", x))


def store_input_in_data(m, x):
    y, m.total.data = m.c(x - m.total), x.mean()[None]
    return y


def store_input_in_attribute(m, x):
    y, m.previous = m.c(x - m.previous), x
    return y


def accumulate_in_buffer(m, x):
    return m.c(x) + m.total.add_(x.sum())


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Unknown:
    y: torch.Tensor


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda m, x: m.c(x) if x.sum() > 0 else x, "data-dependent"),
        (lambda m, x: m.c(torch.from_numpy(np.sin(x.numpy()))), r"numpy\(\)"),
        (lambda m, x: Unknown(m.c(x)), "returns a Unknown"),
        (lambda m, x: m.c(x).as_subclass(Tagged), "returns a Tagged"),
        (count_calls_in_attribute, "each call changes calls"),
        (count_calls_in_default, "different results"),
        (store_first_input, "different results"),
        (average_frames, "each call changes memory.frames"),
        (store_input_in_object, "keeps a tensor from one call"),
        (store_input_in_data, "keeps a tensor from one call"),
        (store_input_in_attribute, "keeps a tensor from one call"),
        (accumulate_in_buffer, "each call changes total"),
    ],
)
def test_freeze_rejects_uncapturable_model_and_names_the_cause(function, cause):
    model = make_model(function, calls=0, previous=torch.zeros(1), total=nn.Buffer(torch.zeros(1)))
    model.memory = SimpleNamespace(frames=deque(maxlen=5))
    with pytest.raises(
        RuntimeError, match=f"(?s)cannot freeze.*{cause}.*encoder.*convlib.torch.enable"
    ):
        freeze(model, torch.zeros(1, 3, 4, 4))


def test_freeze_rejects_mutated_containers_and_lazy_layers():
    with pytest.raises(RuntimeError, match="changes a list or dictionary"):
        freeze(
            make_model(lambda m, x, state: state.update(h=m.c(x))),
            make_image(),
            {"h": make_image()},
        )
    with pytest.raises(RuntimeError, match="lazy layers"):
        freeze(nn.LazyConv2d(4, 1), make_image())


def test_freeze_accepts_cache_filled_by_first_call():
    def add_cached_ramp(m, x):
        return m.c(x) + m.ramps.setdefault(x.shape[-1], torch.arange(x.shape[-1]))

    model = make_model(add_cached_ramp, ramps={})
    frozen = freeze(model, make_image())
    assert_near(frozen(x := make_image(1, 7)), compute_reference(model, x))


def test_scale_is_not_folded_if_float16_weights_would_underflow():
    model = FunctionModel(lambda m, x: m.c(x / 60000), c=nn.Conv2d(3, 8, 5, bias=False)).half()
    x = (9000 * make_image()).half()
    assert_near(freeze(model, x)(x), compute_reference(model, x), 2e-3)
    pool, x = nn.AvgPool1d(1_200_000), torch.ones(1, 1, 1_200_000).half()
    assert freeze(pool, x)(x) == 1


def test_frozen_module_rejects_aliased_mutated_argument():
    x = make_image()
    frozen = freeze(make_model(lambda m, x, y: m.c(F.relu(x, inplace=True) + y)), x, x)
    assert x.min() < 0
    with pytest.raises(RuntimeError, match="shares memory with another"):
        frozen(x, x)


def test_frozen_module_rejects_pickle_and_supports_deepcopy():
    frozen = freeze(nn.Conv2d(3, 4, 1), x := make_image())
    with pytest.raises(TypeError, match="store the model"):
        pickle.dumps(frozen)
    assert torch.equal(copy.deepcopy(frozen)(x), frozen(x))


TRACERS = {
    "jit.trace": lambda frozen, x: torch.jit.trace(frozen, x),
    "make_fx": lambda frozen, x: make_fx(frozen)(x),
    "make_fx before dispatch": lambda frozen, x: make_fx(frozen, pre_dispatch=True)(x),
    "export": lambda frozen, x: torch.export.export(nn.Sequential(frozen), (x,)).module(),
    "compile": lambda frozen, x: torch.compile(frozen, backend="aot_eager"),
    "vmap": lambda frozen, x: lambda x: torch.vmap(frozen)(x[None])[0],
    "functionalize": lambda frozen, x: torch.func.functionalize(frozen),
    "freeze": lambda frozen, x: freeze(nn.Sequential(frozen), x),
}


@pytest.mark.parametrize("name", TRACERS)
def test_traced_frozen_module_depends_on_its_input(name):
    model = make_network()
    frozen = freeze(model, example := make_image())
    program = TRACERS[name](frozen, example)
    for x in (make_image(), make_image()):
        assert_near(program(x), compute_reference(model, x))
        assert_near(frozen(x), compute_reference(model, x))


def test_a_tensor_subclass_keeps_its_type():
    model, x = make_model(lambda m, x: (m.c(x), m.c.bias)), make_image()
    frozen, expected = freeze(model, x.as_subclass(Tagged)), compute_reference(model, x)
    for tensor_type in (Tagged, Tagged, torch.Tensor):
        y, bias = frozen(x.as_subclass(tensor_type))
        assert type(y) is tensor_type
        assert not y.requires_grad
        torch.testing.assert_close((y.double(), bias.double()), expected, rtol=0, atol=1e-6)
        bias.zero_()


@pytest.mark.parametrize("size", [4, 100])
def test_results_are_ordinary_tensors(size):
    def function(m, x):
        return m.c(x), m.linear(x), *m.c(x).sin().chunk(2, 1), m.norm(m.c(x))

    model = make_model(function, linear=nn.Linear(size, 40), norm=nn.GroupNorm(2, 8))
    frozen, x = freeze(model, make_image(1, size)), make_image(1, size)
    with torch.no_grad():
        results = frozen(x)
    for y, expected in zip(results, compute_reference(model, x), strict=True):
        assert y.untyped_storage().resizable()
        y += (parameter := nn.Parameter(torch.ones(())))
        y.sum().backward()
        assert parameter.grad == y.numel()
        assert_near(y, expected + 1)


def test_the_default_device_changes_nothing():
    def function(m, x):
        return m.c(m.norm(x.repeat(1, 3, 1, 1))[:, :3] * 2) + torch.arange(x.shape[-1]), m.c(x)

    model, x = make_model(function, norm=nn.GroupNorm(3, 9)), make_image(2)
    with torch.device("meta"):
        frozen = freeze(model, x)
        results = frozen(x), frozen(x[:1])
    torch.testing.assert_close(results, (model(x), model(x[:1])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_means_of_integer_data_are_exact(dtype):
    def function(m, x):
        pools = [F.avg_pool2d(x, size, 1) for size in (2, 3, 5, 7, (3, 7))]
        return *pools, F.conv2d(x, m.box) / 49, F.conv2d(x * 255 / 255, m.box)

    model = FunctionModel(function, box=torch.ones(1, 1, 7, 7, dtype=dtype))
    mask = torch.ones(2, 1, 19, 19, dtype=dtype)
    mask[1].bernoulli_(0.9)
    torch.testing.assert_close(freeze(model, mask)(mask), model(mask), rtol=0, atol=0)


@pytest.mark.sweep
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_child_forked_during_capture_can_capture():
    code = """
        import os, signal, threading, torch, convlib.torch
        exporting, forking = threading.Event(), threading.Event()
        os.register_at_fork(before=forking.set)
        export = torch.export.export

        def export_during_fork(*args, **kwargs):
            exporting.set()
            forking.wait()
            return export(*args, **kwargs)

        model, x = torch.nn.Conv2d(3, 8, 3), torch.ones(3, 3, 8, 8)
        frozen = convlib.torch.freeze(model, x[:1])
        torch.export.export = export_during_fork
        threading.Thread(target=convlib.torch.freeze, args=(model, x[:2])).start()
        exporting.wait()
        if os.fork() == 0:
            signal.alarm(120)
            os._exit(7 * torch.allclose(convlib.torch.freeze(model, x)(x), model(x), atol=1e-5))
        print(os.waitstatus_to_exitcode(os.wait()[1]), len(frozen(x)))
    """
    assert capture_stdout(code) == "7 3"


@pytest.mark.sweep
def test_pytorchs_thread_count_limits_a_call_in_a_new_thread():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        import torch, convlib.torch
        torch.set_num_threads(1)
        x = torch.ones(1, 16, 64, 64).contiguous(memory_format=torch.channels_last)
        frozen = convlib.torch.freeze(torch.nn.Conv2d(16, 16, 3), x)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(frozen, x).result()
            print(pool.submit(convlib.get_num_threads).result())
    """
    assert capture_stdout(code, OMP_NUM_THREADS="2") == "1"

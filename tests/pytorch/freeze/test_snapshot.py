"""`freeze` copies what hooks, closures and methods reach, and leaves the originals unchanged."""

import copy
import functools
import io
import sys
import threading
import weakref
from collections import defaultdict
from types import FunctionType, MethodType, ModuleType, SimpleNamespace

import pytest

from ..common import F, pytestmark, torch  # noqa: F401
from .common import FunctionModel, assert_near, nn, randomize_norm

# isort: split
from convlib.torch import freeze
from convlib.torch._freeze.snapshot import take_snapshot

ACTIVATIONS = {}
SETTINGS = SimpleNamespace(scale=1.0)
OFFSET = 0.0
global_model = latest_output = None


@pytest.fixture(autouse=True)
def _clear_activations():
    ACTIVATIONS.clear()


def make_image(batch_size=2):
    return torch.randn(batch_size, 3, 8, 8)


class Slotted:
    __slots__ = ("function",)

    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)


def call_global_model(x):
    return global_model.body(x)


def wrap_in_method(model):
    forward = model.body.forward
    return MethodType(lambda _, x: forward(x), model)


def wrap_in_weak_reference(model):
    reference = weakref.ref(model)
    return lambda x: reference().body(x)


def wrap_in_container(make_container, model):
    functions = make_container([lambda x: model.body(x)])
    return lambda x: next(iter(functions))(x)


# Each returns a function that calls `model.body` through a reference that `deepcopy` shares.
WRAPPERS = {
    "closure": lambda model: lambda x: model.body(x),
    "default": lambda model: lambda x, body=model.body: body(x),
    "keyword default": lambda model: lambda x, *, body=model.body: body(x),
    "global": lambda model: call_global_model,
    "partial": lambda model: functools.partial(lambda f, x: f(x), lambda x: model.body(x)),
    "method": wrap_in_method,
    "decorator": lambda model: torch.no_grad()(model.body.forward),
    "cache": lambda model: functools.lru_cache(0)(lambda x: model.body(x)),
    "slot": lambda model: Slotted(lambda x: model.body(x)),
    "weak reference": wrap_in_weak_reference,
    "tuple": functools.partial(wrap_in_container, tuple),
    "set": functools.partial(wrap_in_container, set),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_functions_reach_the_snapshot_and_not_the_model(name, monkeypatch):
    body = nn.Sequential(nn.Conv2d(3, 8, 3), randomize_norm(nn.BatchNorm2d(8)), nn.Dropout())
    model, x = FunctionModel(lambda m, x: m.encode(x), body=body), make_image()
    model.encode = WRAPPERS[name](model)
    monkeypatch.setitem(globals(), "global_model", model)
    state, expected = copy.deepcopy(model.state_dict()), copy.deepcopy(body).eval()(x)
    frozen = freeze(model, make_image())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(layer.training for layer in model.modules())
    nn.init.zeros_(body[0].weight)
    assert_near(frozen(x), expected)
    assert_near(frozen(x[:1]), expected[:1])


def test_a_hook_that_is_a_closure_over_the_model_follows_the_input():
    model = FunctionModel(lambda m, x: (m.conv(x), m.features["conv"])[1], conv=nn.Conv2d(3, 8, 3))
    model.features = {}
    model.conv.register_forward_hook(lambda _, inputs, y: model.features.update(conv=y.relu()))
    previous, x = model(make_image()), make_image()
    frozen = freeze(model, make_image())
    assert model.features["conv"] is previous
    assert_near(frozen(x), model(x))


def store_in_global(_layer, _inputs, output):
    ACTIVATIONS["conv"] = output


def assign_to_global(_layer, _inputs, output):
    global latest_output
    latest_output = output


class Recorder:
    def __init__(self):
        self.lock, self.outputs = threading.Lock(), []

    def record(self, output):
        with self.lock:
            self.outputs.append(output)


def test_freeze_leaves_hook_destinations_unchanged():
    model, outputs, recorder, call_count = nn.Conv2d(3, 8, 3), [], Recorder(), 0
    append = outputs.append

    def record(_layer, _inputs, output):
        nonlocal call_count
        call_count += 1
        append(output)
        recorder.record(output)

    for hook in (record, store_in_global, assign_to_global):
        model.register_forward_hook(hook)
    expected = model(x := make_image())
    assert_near(freeze(model, make_image())(x), expected)
    stored = [*outputs, *recorder.outputs, *ACTIVATIONS.values(), latest_output]
    assert (call_count, list(map(id, stored))) == (1, [id(expected)] * 4)


class Scaled(nn.Conv2d):
    def scale(self, y):
        return y * SETTINGS.scale

    def forward(self, x):
        ACTIVATIONS["input"] = x
        return self.scale(super().forward(x)) + OFFSET


def test_global_variables_have_the_same_values_for_every_size(monkeypatch):
    model, x = Scaled(3, 8, 3), make_image()
    frozen = freeze(model, x)
    assert not ACTIVATIONS
    expected = model(x)
    monkeypatch.setattr(SETTINGS, "scale", 3.0)
    monkeypatch.setitem(globals(), "OFFSET", 1.0)
    assert_near(frozen(x), expected)
    assert_near(frozen(x[:1]), expected[:1])


class GlobalReader(nn.Sequential):
    def forward(self, x):
        super().forward(x)
        return ACTIVATIONS["conv"].relu()


class ReaderThroughSuper(GlobalReader):
    def forward(self, x):
        return 2 * super().forward(x)


class ReaderThroughProperty(nn.Sequential):
    features = property(lambda self: ACTIVATIONS["conv"])

    def forward(self, x):
        return super().forward(x) * self.features


class ReaderThroughModule(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * this_module.ACTIVATIONS["conv"]


class CallableHook:
    def __call__(self, *arguments):
        store_in_global(*arguments)


this_module: ModuleType = sys.modules[__name__]


@pytest.mark.parametrize(
    ("model_class", "hook"),
    [
        (GlobalReader, store_in_global),
        (GlobalReader, CallableHook()),
        (ReaderThroughSuper, store_in_global),
        (ReaderThroughProperty, store_in_global),
        (ReaderThroughModule, store_in_global),
    ],
)
def test_a_hook_and_the_model_still_share_a_global_variable(model_class, hook):
    model, x = model_class(nn.Conv2d(3, 8, 3)), make_image()
    model[0].register_forward_hook(hook)
    model(make_image())
    previous = ACTIVATIONS["conv"]
    frozen = freeze(model, make_image())
    assert ACTIVATIONS["conv"] is previous
    for inputs in (x, x[:1]):
        assert_near(frozen(inputs), model(inputs))


def test_shared_variables_are_restored_and_caches_are_not():
    class Hook:
        outputs, cache = defaultdict(list), {}

        def __call__(self, *arguments):
            assign_to_global(*arguments)
            self.outputs["conv"].append(arguments[-1])
            return arguments[-1] * self.cache.setdefault("scale", torch.tensor(2.0))

    model, previous = nn.Conv2d(3, 8, 3), latest_output
    model.register_forward_hook(Hook())
    frozen = freeze(model, x := make_image())
    assert (Hook.outputs, Hook.cache, latest_output is previous) == ({}, {"scale": 2}, True)
    assert_near(frozen(x), model(x))


def test_the_globals_of_an_installed_hook_are_restored():
    namespace = {"__name__": "probe", "__file__": "/site-packages/probe.py", "ACTIVATIONS": {}}
    model = nn.Conv2d(3, 8, 3)
    model.register_forward_hook(FunctionType(store_in_global.__code__, namespace))
    assert_near(freeze(model, x := make_image())(x), F.conv2d(x, model.weight, model.bias))
    assert namespace["ACTIVATIONS"] == {}


def test_freeze_rejects_assignment_to_shared_variable():
    class Reader(nn.Sequential):
        features = property(lambda self: latest_output)

        def forward(self, x):
            return super().forward(x) * self.features

    model = Reader(nn.Conv2d(3, 8, 3))
    model[0].register_forward_hook(assign_to_global)
    with pytest.raises(RuntimeError, match="assigns to the shared variable latest_output"):
        freeze(model, make_image())


def test_an_object_that_cannot_be_copied_is_shared_unless_it_holds_a_tensor():
    model, state = nn.Conv2d(3, 8, 3), {"log": io.TextIOWrapper(io.BytesIO())}
    model.register_forward_hook(lambda *_: print("called", file=state["log"]))
    assert_near(freeze(model, x := make_image())(x), model(x))
    state["output"] = x
    with pytest.raises(RuntimeError, match="cannot be copied"):
        freeze(model, x)


def test_library_functions_and_sentinels_keep_their_identity():
    model = FunctionModel(F.max_pool2d, activation=F.relu, missing=object(), library=torch)
    copied = take_snapshot(model).model
    for name in ("function", "activation", "missing", "library"):
        assert getattr(copied, name) is getattr(model, name)


def test_a_compiled_function_still_works_in_the_model_and_in_the_snapshot():
    activation = torch.compile(lambda y: y.cos() * SETTINGS.scale, backend="eager")
    model = FunctionModel(lambda m, x: activation(m.conv(x)), conv=nn.Conv2d(3, 8, 3))
    frozen, x = freeze(model, make_image()), make_image()
    with torch.no_grad():
        assert_near(frozen(x), model(x))


def test_a_reference_that_setstate_makes_is_not_copied_again():
    model = nn.Conv2d(3, 8, 3)
    model.register_load_state_dict_pre_hook(print)  # PyTorch keeps a weak reference to the layer.
    snapshot = take_snapshot(model)
    assert [item for item in snapshot.objects if isinstance(item, nn.Module)] == [snapshot.model]

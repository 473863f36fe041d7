"""Each graph pass, after its prerequisite passes: the remaining operators, and the results."""

import math

import pytest

from ..common import F, assert_close, randn, torch
from .common import FunctionModel, nn, randomize_norm

# isort: split
from torch.utils._pytree import tree_flatten

from convlib.torch._freeze import passes
from convlib.torch._freeze.capture import capture_model
from convlib.torch._freeze.graph import evaluate_node, get_operator_name, iterate_calls

LOWERING_PASSES = (passes.lower_batch_norms, passes.lower_layers)


def apply_rewrites(rewrites, model, *shapes):
    """Apply `rewrites`, check the graph against `model`, and return the names of its operators."""
    model, inputs = model.double().eval(), [randn(*shape) for shape in shapes]
    with torch.no_grad():
        graph = capture_model(model, *tree_flatten((tuple(inputs), {})), False).graph
        for rewrite in rewrites:
            rewrite(graph)
        values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in iterate_calls(graph):
            values[node] = evaluate_node(node, values.__getitem__)
            if node.meta["val"] is not None:
                assert values[node].shape == node.meta["val"].shape
        assert_close(values[graph.output_node().args[0][0]], model(*inputs))
    return " ".join(map(get_operator_name, iterate_calls(graph)))


def make_model(function, layer=None, **attributes):
    """Return a model that computes ``function(model, x)``. ``model.c`` is an 8-channel layer."""
    return FunctionModel(function, c=layer or nn.Conv2d(8, 8, 3, padding=1), **attributes)


IMAGE_SHAPE = (2, 8, 6, 5)


def convolve_standardized(m, x):
    w = m.c.weight
    return F.conv2d(x, (w - w.mean((1, 2, 3), keepdim=True)) / w.std((1, 2, 3), keepdim=True))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda: make_model(convolve_standardized), "conv2d"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 1)), "conv2d"),
        (lambda: make_model(lambda m, x: x + sum(m.c.bias.chunk(8)) * torch.arange(5)), "add"),
    ],
)
def test_constants_are_folded(model, expected):
    assert apply_rewrites([], model(), IMAGE_SHAPE) == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: F.dropout(F.pad(x.clone() / 1.0, (0, 0)), 0.5, False)[..., 0:9].sin(), "sin"),
        (lambda x: F.pad(x, (1, -1)), "pad"),
        (lambda x: (x > 0) / 1, "gt div"),
        (lambda x: x.float().double(), "_to_copy _to_copy"),
    ],
)
def test_identities_are_removed(function, expected):
    assert (
        apply_rewrites(
            [passes.remove_identities], FunctionModel(lambda _, x: function(x)), IMAGE_SHAPE
        )
        == expected
    )


def test_duplicate_calls_are_merged():
    model = FunctionModel(lambda _, x: x**2 * x**2 * x**3)
    assert apply_rewrites([passes.merge_duplicates], model, IMAGE_SHAPE) == "pow mul pow mul"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"dim": (1, 2), "keepdim": True}, "mul sum sqrt"),
        ({"dim": 0}, "mul sum sqrt"),
        ({"dim": (1, -1)}, "linalg_vector_norm"),
        ({"dim": 1, "ord": 1}, "linalg_vector_norm"),
        ({}, "linalg_vector_norm"),
    ],
)
def test_l2_norms_over_outer_axes_are_expanded(options, expected):
    model = FunctionModel(lambda _, x: torch.linalg.vector_norm(x, **options))
    assert apply_rewrites([passes.expand_norms], model, IMAGE_SHAPE) == expected


def test_silu_pattern_is_fused():
    model = FunctionModel(lambda _, x, y: x.sigmoid() * x * y.sigmoid())
    assert apply_rewrites([passes.fuse_silu], model, IMAGE_SHAPE, IMAGE_SHAPE) == "silu sigmoid mul"


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.view(2, -1),
        lambda y: y.as_strided((3, 4), (7, 2), 5),
        lambda y: y[1:, 2:].as_strided((3, 4), (7, 2)),
        lambda y: torch.view_as_complex(y.view(2, 120, 2)).abs(),
    ],
)
def test_stride_dependent_operators_are_correct_after_layout_change(function):
    def make_channels_last(graph):
        (node,) = iterate_calls(graph, torch.ops.aten.sin.default)
        node.target = lambda x: x.sin().contiguous(memory_format=torch.channels_last)

    apply_rewrites(
        [passes.relax_layouts, make_channels_last],
        FunctionModel(lambda _, x: function(x.sin())),
        IMAGE_SHAPE,
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("layer", "shape", "expected"),
    [
        (lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=3), (4, 20), "run_layer"),
        (
            lambda: nn.Conv2d(8, 4, (2, 3), (2, 1), (0, 2), groups=2, bias=False),
            IMAGE_SHAPE,
            "run_layer",
        ),
        (lambda: nn.Conv3d(2, 3, 2, padding="valid"), (1, 2, 3, 4, 5), "run_layer"),
        (
            lambda: nn.ConvTranspose2d(8, 6, 3, 2, 1, (1, 0), 2, dilation=2),
            IMAGE_SHAPE,
            "run_layer",
        ),
        (lambda: nn.Linear(5, 9), (3, 5), "permute run_layer permute"),
        (lambda: nn.Linear(5, 9, bias=False), IMAGE_SHAPE, "permute run_layer permute"),
        (lambda: nn.Linear(5, 9), (5,), "linear"),
        (lambda: FunctionModel(lambda _, x: F.conv2d(x, x)), IMAGE_SHAPE, "conv2d"),
        (lambda: nn.Conv1d(4, 6, 1), (0, 4, 3), "conv1d"),
    ],
)
def test_layers_with_constant_weights_are_lowered(layer, shape, expected):
    assert apply_rewrites([passes.lower_layers], layer(), shape) == expected


def test_batch_norms_are_lowered():
    for affine in (True, False):
        norm = randomize_norm(nn.BatchNorm2d(8, affine=affine))
        assert apply_rewrites([passes.lower_batch_norms], norm, IMAGE_SHAPE) == "scale_and_shift"
    norm = nn.BatchNorm2d(8, track_running_stats=False)
    assert "scale_and_shift" not in apply_rewrites([passes.lower_batch_norms], norm, IMAGE_SHAPE)


def test_permutes_sink_below_pointwise_operators():
    def block(m, x):
        return x + (x.permute(0, 2, 3, 1).tanh() * m.scale).transpose(1, 3).transpose(-1, -2)

    model = FunctionModel(block, scale=randn(8))
    assert apply_rewrites([passes.sink_permutes], model, IMAGE_SHAPE) == "tanh mul add"


ACTIVATIONS = [
    *[F.relu, F.relu6, F.hardswish, torch.sigmoid, torch.tanh, F.silu, F.gelu, F.leaky_relu],
    *[F.hardtanh, lambda y: y.clamp(max=0.3), lambda y: y.clamp_min(-0.2)],
    lambda y: F.prelu(y, torch.full([8], -0.4, dtype=y.dtype)),
]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_fused(activation):
    model = make_model(lambda m, x: activation(m.c(x) * 5))
    assert (
        apply_rewrites([*LOWERING_PASSES, passes.fuse_epilogues], model, IMAGE_SHAPE) == "run_layer"
    )


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: F.gelu(m.c(x)[..., :-2].flatten(2).mT), "run_layer gelu slice"),
        (lambda m, x: (y := m.c(x))[..., 1:].relu() + y[..., 1:], "run_layer slice relu"),
        (lambda m, x: (y := m.c(x)[..., 1:]).relu() + y, "run_layer slice relu"),
    ],
)
def test_activations_are_hoisted_only_past_single_use_views(function, expected):
    rewrites = passes.PASSES[: passes.PASSES.index(passes.hoist_activations) + 1]
    assert apply_rewrites(rewrites, make_model(function), IMAGE_SHAPE).startswith(expected)


def read_twice(m, x):
    y = m.c(x)
    return y.relu() * y


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: (m.norm(m.c(x)) + x).relu(), "run_layer"),
        (lambda m, x: (m.channels - (m.c(x) * m.channels - x) / 3 + 2).neg(), "run_layer"),
        (lambda m, x: torch.add(m.c(x), m.c(x), alpha=3), "run_layer run_layer"),
        (lambda m, x: x - m.c(x), "run_layer sub"),
        (lambda m, x: m.norm(m.c(x) + x), "run_layer scale_and_shift"),
        (lambda m, x: m.c(x) + x + x, "run_layer add"),
        (lambda m, x: m.c(x) + x[:1], "run_layer slice add"),
        (lambda m, x: m.c(x).relu() + x, "run_layer add"),
        (lambda m, x: m.c(x) * m.channels[:5, 0, 0], "run_layer mul"),
        (lambda m, x: (m.c(x) * math.inf).sign(), "run_layer mul sign"),
        (lambda m, x: F.gelu(m.c(x), approximate="tanh"), "run_layer gelu"),
        (lambda m, x: F.prelu(m.c(x), m.channels.flatten()), "run_layer prelu"),
        (lambda m, x: m.c(x).clamp(1, 0), "run_layer clamp"),
        (read_twice, "run_layer relu mul"),
    ],
)
def test_epilogues_are_fused_only_if_equivalent(function, expected):
    layer = nn.ConvTranspose2d(8, 8, 3, padding=1, groups=2)
    model = make_model(
        function, layer, norm=randomize_norm(nn.BatchNorm2d(8)), channels=randn(8, 1, 1)
    )
    assert apply_rewrites([*LOWERING_PASSES, passes.fuse_epilogues], model, IMAGE_SHAPE) == expected


@pytest.mark.parametrize(
    ("before", "padding", "expected"),
    [
        (lambda x: F.pad(x, (0, 1, 2, 3)), 1, ""),
        (lambda x: F.pad(F.pad(x, (0, 0, 1, 2), "circular"), (2, 1, 0, 0), "reflect"), 0, ""),
        (lambda x: F.pad(x, (1, 1, 0, 0), "replicate"), (1, 0), ""),
        (lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), 1, "pad "),
        (lambda x: F.pad(F.pad(x, (2, 2, 0, 0), "reflect"), (2, 2, 0, 0), "reflect"), 0, "pad "),
        (lambda x: F.pad(x, (1, 1), value=2), 0, "pad "),
        (lambda x: F.pad(x, (1, -1)), 0, "pad "),
        (lambda x: F.pad(x, (1, 1, 0, 0, 0, 0, 1, 0)), 0, "pad "),
        (lambda x: F.pad(x * torch.arange(8.0)[:, None, None], (1, 1)), 1, ""),
        (lambda x: x + 1, 1, "add "),
        (lambda x: F.interpolate(x, scale_factor=2), 1, ""),
        (lambda x: F.pad(F.interpolate(x, (6, 20)), (0, 2, 1, 0)), 0, ""),
        (lambda x: F.interpolate(x, scale_factor=2), 3, "upsample_nearest2d "),
        (lambda x: F.interpolate(x, scale_factor=2.1), 1, "upsample_nearest2d "),
        (
            lambda x: F.pad(F.interpolate(x, (12, 10)), (1,) * 4, "reflect"),
            0,
            "upsample_nearest2d ",
        ),
    ],
)
def test_input_operators_are_fused_only_if_equivalent(before, padding, expected):
    model = make_model(lambda m, x: m.c(before(x)), nn.Conv2d(8, 6, 3, padding=padding, groups=2))
    assert (
        apply_rewrites([*LOWERING_PASSES, passes.fuse_inputs], model, IMAGE_SHAPE)
        == f"{expected}run_layer"
    )


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        (nn.AvgPool2d(2), "run_layer"),
        (nn.AvgPool3d(3, (2, 1, 2), 1), "run_layer div"),
        (nn.AvgPool2d(3, 1, 1, count_include_pad=False), "avg_pool2d"),
        (nn.AvgPool2d(2, ceil_mode=True), "avg_pool2d"),
        (nn.AvgPool2d(2, divisor_override=1), "avg_pool2d"),
    ],
)
def test_average_pools_are_lowered(pool, expected):
    assert apply_rewrites([passes.lower_average_pools], pool, IMAGE_SHAPE) == expected


def make_sequential_factory(*layers):
    return lambda: nn.Sequential(*[randomize_norm(layer) for layer in layers])


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (make_sequential_factory(nn.GroupNorm(2, 8), nn.SiLU()), IMAGE_SHAPE, "ChannelNorm"),
        (
            make_sequential_factory(nn.InstanceNorm3d(9), nn.PReLU(9), nn.PReLU()),
            (1, 9, 2, 3, 4),
            "ChannelNorm ChannelNorm",
        ),
        (
            make_sequential_factory(nn.BatchNorm1d(8), nn.ReLU6(), nn.ReLU()),
            (2, 8, 3),
            "ChannelNorm relu",
        ),
        (make_sequential_factory(nn.GroupNorm(2, 4)), (2, 4, 3), "group_norm"),
        (make_sequential_factory(nn.LayerNorm(9, bias=False)), (3, 9), "LayerNorm"),
        (make_sequential_factory(nn.LayerNorm((2, 9))), (3, 2, 9), "layer_norm"),
        (
            make_sequential_factory(nn.MaxPool2d((3, 2), 2, (1, 0), ceil_mode=True)),
            IMAGE_SHAPE,
            "MaxPool",
        ),
        (make_sequential_factory(nn.MaxPool1d(2)), (1, 8, 9), "MaxPool"),
        (make_sequential_factory(nn.MaxPool2d(2)), (3, 8, 9), "max_pool2d"),
        (make_sequential_factory(nn.MaxPool2d(2, dilation=2)), IMAGE_SHAPE, "max_pool2d"),
        (make_sequential_factory(nn.AdaptiveAvgPool2d(1)), IMAGE_SHAPE, "Mean"),
        (make_sequential_factory(nn.AdaptiveAvgPool2d((1, 2))), IMAGE_SHAPE, "adaptive_avg_pool2d"),
        (make_sequential_factory(nn.AvgPool2d(9, ceil_mode=True)), IMAGE_SHAPE, "Mean"),
        (make_sequential_factory(nn.AvgPool2d(5)), IMAGE_SHAPE, "avg_pool2d"),
        (lambda: FunctionModel(lambda _, x: x.mean((-1, 2))), IMAGE_SHAPE, "Mean"),
        (lambda: FunctionModel(lambda _, x: x.mean(-1)), IMAGE_SHAPE, "mean"),
    ],
)
def test_norms_and_pools_are_lowered(model, shape, expected):
    assert (
        apply_rewrites([passes.lower_batch_norms, passes.lower_norms_and_pools], model(), shape)
        == expected
    )


@pytest.mark.parametrize(
    ("gate", "expected"), [((2, 8, 1, 1), "Gate"), ((1, 8, 1, 1), "mul"), ((2, 8, 6, 1), "mul")]
)
def test_gates_are_lowered(gate, expected):
    assert (
        apply_rewrites(
            [passes.lower_gates], FunctionModel(lambda _, x, y: y * x), IMAGE_SHAPE, gate
        )
        == expected
    )


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (lambda y: F.max_pool2d(torch.cat([y, y.exp()], 2), (2, 1)), "SubBatchRunner getitem"),
        (
            lambda y: F.layer_norm(y.movedim(1, -1), [8]).movedim(-1, 1) * 2,
            "SubBatchRunner getitem",
        ),
        (lambda y: y * torch.arange(4.0).view(4, 1, 1, 1), "PackedLayer mul PackedLayer"),
        (lambda y: y.transpose(0, 2), "PackedLayer permute PackedLayer"),
        (lambda y: y.flip(0), "PackedLayer flip PackedLayer"),
    ],
)
def test_batches_are_split_only_if_images_are_independent(between, expected, monkeypatch):
    def pack_layers(graph):
        passes.pack_layers(graph, "auto")

    monkeypatch.setattr(passes.batches, "_MAX_OPERAND_BYTES", 1000)
    rewrites = [*passes.PASSES, pack_layers, lambda graph: passes.split_batches(graph, [])]
    model = make_model(lambda m, x: m.c(between(m.c(x))), nn.Conv2d(8, 8, 1))
    assert apply_rewrites(rewrites, model, (4, 8, 4, 5)) == expected

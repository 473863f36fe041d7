"""Seeded random models with views, in-place operations and shared layers, against PyTorch."""

import random

import pytest

from ..common import F, torch
from .common import FunctionModel, assert_near, compute_reference, nn, randomize_norm

# isort: split
from convlib.torch import freeze
from convlib.torch._freeze.passes import batches

CHANNELS = 8


def mutate_through_view(y, z):
    y[:, 2:5].mul_(0.5)
    y[..., 0] += z[..., -1]
    return y


def mutate_through_alias(y, _):
    y.contiguous().flatten(2).tanh_()
    return y


# Each operation takes the model and two tensors of one shape, and returns one of that shape.
OPERATIONS = [
    *[lambda m, y, _: m.dense(y)] * 3,
    lambda m, y, _: m.norm(m.dense(y)),
    lambda m, y, z: m.pointwise(y) + z,
    lambda m, y, z: z.add_(m.depthwise(y)),
    lambda m, y, z: m.dense(y).sub_(z, alpha=0.5).relu_(),
    lambda m, y, _: m.pointwise(F.pad(y, (1, 0, 0, 1), "replicate"))[..., 1:, :-1],
    lambda m, y, _: m.strided(F.pad(m.transposed(y), (0, 1, 1, 0))),
    lambda m, y, _: F.avg_pool2d(m.dense(F.interpolate(y, scale_factor=2)), 2),
    lambda m, y, _: F.gelu(m.linear(y.movedim(1, -1))).movedim(-1, 1),
    lambda m, y, z: m.narrowing(torch.cat([m.dense(y), z], 1)),
    lambda m, y, z: torch.cat([m.dense(y).chunk(2, 1)[1], z[:, 4:]], 1),
    lambda m, y, z: m.dense(y) * m.pointwise(z.mean((2, 3), keepdim=True)).sigmoid(),
    lambda m, y, _: F.silu(m.groups(m.dense(y))),
    lambda m, y, _: F.leaky_relu(F.instance_norm(m.pointwise(y)), 0.2, inplace=True),
    lambda m, y, _: m.norm(y),
    lambda m, y, _: y * m.scale + 0.25,
    lambda m, y, _: F.prelu(y, m.scale.flatten()),
    lambda _, y, z: y + z,
    lambda _, y, z: y * z.sigmoid(),
    lambda _, y, z: F.hardswish(y, inplace=True),
    lambda _, y, z: y.relu_(),
    lambda _, y, z: y.tanh(),
    lambda _, y, z: y.clone(),
    lambda _, y, z: F.max_pool2d(y, 3, 1, 1),
    lambda _, y, z: y.contiguous(memory_format=torch.channels_last),
    lambda _, y, z: y.unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2),
    lambda _, y, z: y + y.mT.contiguous().view(y.shape),
    lambda m, y, _: m.pointwise(y) if y.shape[-1] > 3 else y.flip(-1),
    lambda _, y, z: y / z.shape[-2] if len(y) < 3 else -z,
    lambda _, y, z: mutate_through_view(y, z.clone()),
    lambda _, y, z: mutate_through_alias(y, z),
]


def make_random_model(seed):
    rng = random.Random(seed)

    def draw_recent_index(count):
        return count - 1 - min(int(rng.expovariate(0.6)), count - 1)

    steps = [
        (rng.choice(OPERATIONS), draw_recent_index(n), draw_recent_index(n)) for n in range(2, 14)
    ]
    outputs = [13, draw_recent_index(14), rng.randrange(14)]

    def run(model, *inputs):
        values = list(inputs)
        for operation, first, second in steps:
            values.append(operation(model, values[first], values[second]))
        return [values[index] for index in outputs]

    torch.manual_seed(seed)
    return FunctionModel(
        run,
        dense=nn.Conv2d(
            CHANNELS, CHANNELS, 3, padding=1, padding_mode=rng.choice(["zeros", "circular"])
        ),
        pointwise=nn.Conv2d(CHANNELS, CHANNELS, 1, bias=False),
        depthwise=nn.Conv2d(CHANNELS, CHANNELS, 3, padding=2, dilation=2, groups=CHANNELS),
        transposed=nn.ConvTranspose2d(CHANNELS, 3, 2, 2),
        strided=nn.Conv2d(3, CHANNELS, 3, 2),
        narrowing=nn.Conv2d(2 * CHANNELS, CHANNELS, 1),
        linear=nn.Linear(CHANNELS, CHANNELS),
        norm=randomize_norm(nn.BatchNorm2d(CHANNELS)),
        groups=randomize_norm(nn.GroupNorm(2, CHANNELS)),
        scale=nn.Parameter(torch.randn(CHANNELS, 1, 1)),
    )


@pytest.mark.parametrize(
    "seed", [*range(4), *[pytest.param(n, marks=pytest.mark.sweep) for n in range(4, 40)]]
)
def test_a_random_graph_gives_the_models_results(seed, monkeypatch):
    if seed % 3 == 0:
        monkeypatch.setattr(batches, "_MAX_OPERAND_BYTES", 1000)
    model = make_random_model(seed).eval()
    formats = [torch.contiguous_format, torch.channels_last]
    # After the example, the sizes lie on both sides of the conditions in `OPERATIONS`.
    batch_size = 1 + seed % 2
    sizes = [(batch_size, 5, 7)] * 2 + [(batch_size, 6, 4)] * 3 + [(batch_size, 9, 3), (3, 4, 4)]
    sizes += [(2, 1, 5), (1, 3, 1), (1, 7, 7)]
    shapes = [(size[0], CHANNELS, *size[1:]) for size in sizes]
    frozen, comparisons = None, []
    for shape in shapes:
        inputs = [torch.randn(shape).to(memory_format=formats[seed >> i & 1]) for i in (1, 2)]
        frozen = frozen or freeze(model, *inputs)
        expected, copies = compute_reference(model, *inputs), [x.clone() for x in inputs]
        with torch.no_grad():
            eager_results = model(*copies)
        results = frozen(*inputs)
        for y, eager in zip(results, eager_results, strict=True):
            if shape == shapes[0]:
                assert y.stride() == eager.stride()
            # At other sizes, a result that the model returns as a slice may be dense.
            assert (
                torch.empty_like(y).squeeze().stride() == torch.empty_like(eager).squeeze().stride()
            )
        comparisons += zip(results + inputs, expected + copies, strict=True)
    for result, expected in comparisons:
        assert_near(result, expected)

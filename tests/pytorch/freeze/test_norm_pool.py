"""The normalization and pooling kernels on every instruction set, against PyTorch in float64."""

import math
import random

import pytest

from ..common import F, torch
from .common import assert_near

# isort: split
from convlib._cpu.device import CPU
from convlib._cpu.runtime.openmp import list_instruction_sets
from convlib.torch._freeze.norm_pool import ChannelNorm, Gate, LayerNorm, MaxPool, Mean


@pytest.fixture(params=list_instruction_sets())
def _kernels(request, monkeypatch):
    monkeypatch.setattr(CPU, "instruction_set", request.param)


pytestmark = [
    pytest.mark.usefixtures("_kernels"),
    pytest.mark.parametrize(
        ("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-14)]
    ),
]


def generate_images(dtype):
    """Yield tensors with channel and pixel counts on both sides of the kernels' block sizes."""
    rng = random.Random(0)
    for channels in (2, 8, 15, 16, 18, 63, 64, 66, 300):
        sizes = rng.randint(1, 3), channels, rng.choice([1, 3, 17]), rng.choice([2, 7, 31])
        layout = rng.choice([torch.contiguous_format, torch.channels_last])
        yield torch.randn(sizes, dtype=dtype).contiguous(memory_format=layout)


def test_norms_match_pytorch(dtype, tolerance):
    for x in generate_images(dtype):
        channels, x_float64 = x.shape[1], x.double()
        scale, shift, slopes = factors = torch.randn(3, channels, dtype=dtype).double()
        arrays = factors.to(dtype).numpy()
        for groups in (1, channels // 2 if channels % 2 == 0 else 3, channels):
            expected = F.silu(F.group_norm(x_float64, groups, scale, shift, 0.01))
            assert_near(ChannelNorm(*arrays[:2], groups, 0.01, "silu")(x), expected, tolerance)
        expected = F.prelu(x_float64 * scale[:, None, None] + shift[:, None, None], slopes)
        assert_near(ChannelNorm(*arrays[:2], slopes=arrays[2])(x), expected, tolerance)
        expected = F.layer_norm(x_float64.movedim(1, -1), [channels], scale, shift, 0.01)
        assert_near(LayerNorm(*arrays[:2], 0.01)(x.movedim(1, -1)), expected, tolerance)


def test_group_norm_variance_is_accurate_with_large_mean(dtype, tolerance):
    x = torch.randn(1, 16, 100, 100, dtype=dtype) + 1000
    factors = torch.ones(16, dtype=dtype).numpy(), torch.zeros(16, dtype=dtype).numpy()
    assert_near(
        ChannelNorm(*factors, 16)(x).std((2, 3), correction=0), torch.ones(1, 16), tolerance * 9
    )


def test_mean_and_gate_match_pytorch(dtype, tolerance):
    for x in generate_images(dtype):
        gate = Mean(True)(x)
        assert_near(gate, x.double().mean((2, 3), keepdim=True), tolerance)
        assert torch.equal(Gate()(x, gate), x * gate)
    x[0, 0, 0, 0] = math.inf
    assert Mean(False)(x)[0, 0] == math.inf


def test_max_pool_propagates_nan_and_ignores_padding(dtype, tolerance):
    for x in generate_images(dtype):
        x -= 3
        for value in (math.nan, math.inf, -math.inf):
            x[torch.rand(x.shape) < 0.02] = value
        expected = F.max_pool2d(x, (3, 2), (2, 3), (1, 0), ceil_mode=True)
        rows, columns = expected.shape[2:]
        result = MaxPool(((rows, 3, 2, 1), (columns, 2, 3, 0)))(x)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("channels", [9, 64, 768])
def test_the_norm_of_a_constant_is_the_shift(dtype, tolerance, channels):
    rows = torch.tensor([[0.1], [3.3], [77.7], [-101325.1]], dtype=dtype).repeat(1, channels)
    scale, shift = torch.randn(2, channels, dtype=dtype)
    assert torch.equal(LayerNorm(scale.numpy(), shift.numpy(), 1e-12)(rows), shift.expand(4, -1))
    for groups in (1, channels):
        actual = ChannelNorm(scale.numpy(), shift.numpy(), groups, 1e-5)(
            rows[..., None].repeat(1, 1, 50)
        )
        assert_near(actual, shift[:, None].expand_as(actual), tolerance)

"""The assignment of buffers to intermediate results."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ..common import torch
from .common import FunctionModel, assert_near, compute_reference, nn

# isort: split
from convlib.torch import freeze
from convlib.torch._freeze.arena import BufferLifetime, assign_offsets

lifetimes = st.builds(
    lambda first, length, size: BufferLifetime(first, first + length, size),
    *[st.integers(0, 9), st.integers(0, 4), st.integers(1, 500)],
)


@given(st.lists(lifetimes, max_size=12))
def test_buffers_with_overlapping_lifetimes_are_disjoint(buffers):
    offsets, size = assign_offsets(buffers)
    assignments = list(zip(buffers, offsets, strict=True))
    assert all(
        offset % 64 == 0 and offset + buffer.size_bytes <= size for buffer, offset in assignments
    )
    for (a, offset_a), (b, offset_b) in combinations(assignments, 2):
        if a.first_step <= b.last_step and b.first_step <= a.last_step:
            assert offset_a + a.size_bytes <= offset_b or offset_b + b.size_bytes <= offset_a


def test_a_chain_needs_two_buffers():
    assert assign_offsets([BufferLifetime(step, step + 1, 128) for step in range(9)])[1] == 256


def test_buffers_in_one_slot_are_centered():
    assert assign_offsets([BufferLifetime(0, 1, 1024), BufferLifetime(2, 3, 256)]) == (
        [0, 384],
        1024,
    )


def test_a_repeated_call_allocates_only_its_result():
    layers = [layer for _ in range(3) for layer in (nn.Conv2d(8, 8, 1), nn.ReLU(), nn.ELU())]
    x = torch.randn(1, 8, 9, 9)
    frozen = freeze(nn.Sequential(*layers, nn.Conv2d(8, 2, 1)), x)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        y = frozen(x)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.function_events) == y.nbytes


@pytest.mark.parametrize(
    "function",
    [
        lambda m, y: y.chunk(2, 1)[1].as_strided((3, 4), (7, 2), 5),
        lambda m, y: m.c(torch.complex(y, y).mul(2).conj().imag),
        lambda m, y: m.longer(y),
        lambda m, y: nn.functional.max_pool3d(y, 2),
    ],
)
def test_frozen_model_supports_strided_and_negative_views_of_buffers(function):
    longer = nn.ConvTranspose2d(8, 8, 1, dilation=2, output_padding=1)
    model = FunctionModel(
        lambda m, x: function(m, m.c(x)).sin(), c=nn.Conv2d(8, 8, 1), longer=longer
    )
    frozen, x = freeze(model, torch.randn(2, 8, 5, 5)), torch.randn(2, 8, 5, 5)
    assert_near(frozen(x), compute_reference(model, x))

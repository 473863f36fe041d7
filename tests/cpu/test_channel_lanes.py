"""The channel stencil with several small groups in a vector, or with bfloat16 loads and stores."""

import random

import numpy as np
import pytest
from ml_dtypes import bfloat16

from ..backends import CPU_BACKENDS
from ..call.test_edges import copy_with_guard_pages
from ..campaign import draw_axis
from ..checker import PASSES, LayerConfig, check_pass, draw_array, make_layer, widen
from ..reference import WindowConfig

LANE_PERMUTE_BACKENDS = [backend for backend in CPU_BACKENDS if backend.name != "baseline"]
EXTRAS = ("out", "bias", "residual", "relu")


def draw_layer(rng, groups, group_size):
    rank, transposed = rng.choice([1, 2, 2, 3]), rng.random() < 0.3
    size = {1: 90, 2: 20, 3: 6}[rank]
    axes = [draw_axis(rng, None, rank, size, not transposed) for _ in range(rank)]
    window = WindowConfig(*zip(*axes, strict=True))
    return LayerConfig(rng.choice([1, 2]), groups, group_size, group_size, window, transposed)


def check_random_layout(rng, backend, layer_config, pass_kind, dtype):
    views = rng.choices(["channels_last", "contiguous", "swapped"], (6, 1, 1), k=4)
    with backend.activate(), backend.force_algorithm("channel_stencil"):
        extras = rng.sample(EXTRAS, rng.randint(0, 3))
        check_pass(
            backend, layer_config, pass_kind, dtype=dtype, views=views, extras=extras, exact=True
        )


@pytest.mark.parametrize("backend", LANE_PERMUTE_BACKENDS, ids=lambda backend: backend.name)
@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("group_size", [2, 4, 8])
def test_small_groups_are_exact(backend, pass_kind, group_size):
    rng = random.Random(f"{pass_kind}/{group_size}")
    for _ in range(12):
        check_random_layout(
            rng, backend, draw_layer(rng, rng.randint(1, 11), group_size), pass_kind, "float32"
        )


@pytest.mark.parametrize("backend", LANE_PERMUTE_BACKENDS, ids=lambda backend: backend.name)
@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("nan_operand_index", [0, 1])
def test_nan_stays_in_its_group(backend, rng, pass_kind, nan_operand_index):
    layer_config = make_layer((2, 28, 9, 17), (28, 4, 3, 3), stride=2, groups=7)
    operands = [
        draw_array(rng, shape, "float32", integers=True)
        for shape in layer_config.get_shapes(pass_kind)[:2]
    ]
    operands[nan_operand_index][1, 2, 0, 1] = np.nan
    with backend.activate(), backend.force_algorithm("channel_stencil"):
        actual = layer_config.run(backend, pass_kind, *operands)
    np.testing.assert_array_equal(actual, layer_config.compute_expected(pass_kind, *operands))


@pytest.mark.parametrize("pass_kind", PASSES)
def test_depthwise_bfloat16_is_rounded_once(pass_kind):
    rng = random.Random(pass_kind)
    for _ in range(40):
        layer_config = draw_layer(rng, rng.choice([2, 7, 16, 18, 38, 64]), 1)
        check_random_layout(rng, CPU_BACKENDS[-1], layer_config, pass_kind, bfloat16)


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("at_end", [False, True])
def test_bfloat16_channel_access_stays_in_bounds(cpu, rng, pass_kind, at_end):
    layer_config = make_layer((1, 22, 5, 19), (22, 1, 3, 3), padding=1, groups=22)
    arrays = [
        draw_array(rng, shape, bfloat16, integers=True)
        for shape in layer_config.get_shapes(pass_kind)
    ]
    first, second, out = (copy_with_guard_pages(array, at_end, "channels_last") for array in arrays)
    with cpu.force_algorithm("channel_stencil"):
        actual = layer_config.run(cpu, pass_kind, first, second, out=out)
    np.testing.assert_array_equal(
        widen(actual), layer_config.compute_expected(pass_kind, first, second)
    )

"""Problems of one size class share a search, and are correct for their exact sizes."""

import random
from unittest.mock import patch

import numpy as np
import pytest

from benchmarks import plan_table
from convlib._common.cache import clear_cache
from convlib._common.integers import round_up_to_size_class
from convlib._cpu.plan import choice
from convlib._cpu.runtime.openmp import list_instruction_sets

from ..backends import CPU_BACKENDS
from ..checker import PASSES, check_pass, draw_array, make_layer
from .test_shapes import explain_layer


@pytest.mark.parametrize("instruction_set", plan_table.INSTRUCTION_SETS)
def test_workload_plans_match_the_committed_table(instruction_set):
    """After an intended change, run ``python -m benchmarks.plan_table``."""
    if instruction_set not in list_instruction_sets():
        pytest.skip(f"the processor lacks {instruction_set}")
    lines = plan_table.TABLE_PATH.read_text().splitlines()
    expected = [line for line in lines if line.startswith(f"{instruction_set} ")]
    assert plan_table.list_plan_lines(instruction_set) == expected


def test_size_classes_divide_each_octave_equally():
    assert {round_up_to_size_class(size, 4) for size in range(33, 65)} == {40, 48, 56, 64}
    assert [round_up_to_size_class(size, 1) for size in (1, 2, 3, 64, 65)] == [1, 2, 4, 64, 128]


@pytest.mark.parametrize(("stride", "min_length"), [(1, 300), (2, 600), (50, 15_000)])
def test_lengths_of_one_class_share_a_search(stride, min_length):
    clear_cache()
    with patch.object(choice, "list_candidates", wraps=choice.list_candidates) as spy:
        for length in range(min_length, min_length + 60):
            explain_layer(make_layer((1, 8, length), (16, 8, 3), stride, 1), "forward")
    assert spy.call_count == 1


@pytest.mark.parametrize("pass_kind", PASSES)
def test_tiny_call_needs_no_search(cpu, monkeypatch, pass_kind):
    clear_cache()
    monkeypatch.setattr(choice, "list_candidates", None)
    check_pass(cpu, make_layer((1, 3, 6, 7), (2, 3, 3, 3), padding=1), pass_kind)


def draw_class_members(rng):
    """Returns two layers whose sizes differ slightly, so that they are usually in one class."""
    rank, groups = rng.choice([1, 2]), rng.choice([1, 1, 1, 4])
    channels, filters = (rng.choice([1, 3, 16, 32]) for _ in range(2))
    batch = rng.choice([1, 2, 34] if rank == 1 else [1])
    taps = [rng.choice([1, 3, 3, 4]) for _ in range(rank)]
    options = {
        "stride": rng.choice([1, 1, 2, 4]),
        "padding": rng.choice([0, 1, 12]),
        "dilation": rng.choice([1, 1, 2]),
        "groups": groups,
        "mode": rng.choice(["zeros", "zeros", "reflect", "circular"]),
    }
    sizes = [rng.randint(33, 150 if rank == 1 else 50) for _ in range(rank)]
    weight_shape = (groups * filters, channels, *taps)
    return [
        make_layer(
            (batch + (batch > 2) * n, groups * channels, *[size + n for size in sizes]),
            weight_shape,
            **options,
        )
        for n in (0, rng.randint(1, 4))
    ]


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("seed", range(16))
def test_result_is_correct_and_independent_of_earlier_sizes(pass_kind, seed):
    rng = random.Random(f"size classes/{pass_kind}/{seed}")
    backend, view = rng.choice(CPU_BACKENDS), rng.choice(["contiguous", "channels_last"])
    layer_config, other_config = draw_class_members(rng)
    shapes = layer_config.get_shapes(pass_kind)[:2]
    operands = [draw_array(np.random.default_rng(seed), shape, "float32") for shape in shapes]
    with backend.activate():
        clear_cache()
        expected = layer_config.run(backend, pass_kind, *operands)
        clear_cache()
        explain_layer(other_config, pass_kind)
        assert layer_config.run(backend, pass_kind, *operands).tobytes() == expected.tobytes()
        check_pass(backend, layer_config, pass_kind, views=(view,) * 4)


@pytest.mark.parametrize(
    "layer_config",
    [
        make_layer((1, 400, 7), (300, 400, 7)),
        make_layer((2, 300, 6, 3), (333, 300, 3, 3), stride=2, dilation=(2, 1)),
    ],
)
@pytest.mark.parametrize("view", ["contiguous", "channels_last", "reversed"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
@pytest.mark.parametrize("extras", [(), ("out", "bias", "residual", "relu")])
def test_single_window_is_flattened_and_matches_reference(layer_config, view, dtype, extras):
    assert "flattened window" in explain_layer(layer_config, "forward").details
    check_pass(
        CPU_BACKENDS[-1], layer_config, "forward", dtype=dtype, views=(view,) * 4, extras=extras
    )

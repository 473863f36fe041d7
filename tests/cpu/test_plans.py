"""The refinement of tilings into smaller tasks for more threads."""

import random
from unittest.mock import patch

import numpy as np
import pytest

import convlib
from convlib._cpu.plan import load_balancing
from convlib._cpu.plan.tiling import Tiling

from .. import campaign, structured
from ..backends import CPU_BACKENDS, use_threads
from ..checker import PASSES, draw_array, make_layer
from ..views import VIEWS


def simulate_thread_count(thread_count):
    """Refines plans of any size for `thread_count` threads, without changing the real count."""
    return patch.multiple(load_balancing, get_thread_count=lambda: thread_count, MIN_TASK_VECTORS=1)


def test_estimate_utilization_models_work_stealing():
    assert load_balancing.estimate_utilization([1] * 24, 16) == 0.75
    assert load_balancing.estimate_utilization([5], 4) == 0.25
    # The second thread finishes its short tasks, and then steals a long one.
    assert load_balancing.estimate_utilization([3, 3, 1, 1], 2) == 8 / 10
    assert load_balancing.estimate_utilization([4, 1, 1, 1, 1, 0], 2) == 1


@pytest.mark.parametrize("algorithm", ["dense", "stencil", "channel_stencil", "winograd"])
@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("seed", range(4))
def test_refined_tiling_gives_identical_bits(algorithm, pass_kind, seed):
    rng, numpy_rng = random.Random(f"{algorithm}/{pass_kind}/{seed}"), np.random.default_rng(seed)
    with patch.object(
        Tiling, "resize_tasks", autospec=True, side_effect=Tiling.resize_tasks
    ) as spy:
        while spy.call_count < 8:
            backend, dtype = rng.choice(CPU_BACKENDS), rng.choice(["float32", "float32", "float64"])
            with backend.activate():
                layer_config = campaign.draw_supported_layer(
                    rng, backend, algorithm, pass_kind, dtype, False
                )
            operands = [
                draw_array(numpy_rng, shape, dtype)
                for shape in layer_config.get_shapes(pass_kind)[:2]
            ]
            if rng.random() < 0.4:
                operands = structured.draw_operands(numpy_rng, layer_config, pass_kind, dtype)
            operands = list(map(VIEWS[rng.choice(["contiguous", "channels_last"])], operands))
            results = set()
            for thread_count in (1, rng.choice([2, 3, 8, 16, 64])):
                with (
                    backend.activate(),
                    backend.force_algorithm(algorithm),
                    simulate_thread_count(thread_count),
                ):
                    results.add(layer_config.run(backend, pass_kind, *operands).tobytes())
            assert len(results) == 1, layer_config


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("data_kind", ["gaussian", "positive", "integers"])
def test_winograd_gives_identical_bits_on_sixteen_threads(rng, pass_kind, data_kind):
    """A refined kernel rejects data that needs input statistics before it accumulates to `out`."""
    layer_config = make_layer((2, 64, 20, 20), (128, 64, 3, 3), padding=1)
    first, second, initial_out = (
        draw_array(rng, shape, "float32", integers=data_kind == "integers")
        for shape in layer_config.get_shapes(pass_kind)
    )
    first[0, 32:, :10] *= np.float32(np.pi)
    if data_kind == "positive":
        first[0, :32], second = np.abs(first[0, :32]), np.abs(second)
    results = set()
    for thread_count in (1, 16):
        out = initial_out.copy()
        accumulation = {"residual": out} if pass_kind == "forward" else {"accumulate": True}
        with CPU_BACKENDS[-1].force_algorithm("winograd"), use_threads(thread_count):
            function, arguments, options = layer_config.make_call(
                pass_kind, first, second, out=out, **accumulation
            )
            results.add(function(*arguments, **options).tobytes())
            assert "points" in convlib.explain(function, *arguments, **options).details
    assert len(results) == 1


@pytest.mark.parametrize("pass_kind", PASSES)
def test_refine_tiling_utilizes_sixteen_threads_on_a_typical_layer(pass_kind):
    layer_config = make_layer((8, 192, 20, 20), (256, 192, 3, 3), padding=1)
    operands = [np.empty(shape, "float32") for shape in layer_config.get_shapes(pass_kind)[:2]]
    function, arguments, options = layer_config.make_call(pass_kind, *operands)
    with (
        CPU_BACKENDS[-1].activate(),
        patch.object(load_balancing, "refine_tiling", wraps=load_balancing.refine_tiling) as spy,
    ):
        convlib.explain(function, *arguments, **options)
    tiling = load_balancing.refine_tiling(spy.call_args.args[0], 16)
    task_costs = load_balancing.estimate_task_costs(tiling, tiling.block, tiling.axes)
    assert load_balancing.estimate_utilization(task_costs, 16) >= 0.8

"""The CPU planner's rewrites for shapes that the direct algorithms handle inefficiently."""

import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from unittest.mock import patch

import numpy as np
import pytest

import convlib
from convlib._common.cache import clear_cache
from convlib._cpu.device import CPU
from convlib._cpu.plan import choice, cost_coefficients
from convlib._cpu.rewrites import columns, cropping

from .. import campaign
from ..backends import CPU_BACKENDS, use_threads
from ..checker import PASSES, check_pass, draw_array, make_layer
from ..guarantees import assert_guarantees

REWRITES = {
    "cropping": "cropped to the data",
    "swap_gradient_operands": "with the gradient's operands swapped",
    "columns": "as columns that are folded",
    "swap_batch_channels": "with batch and channels swapped",
    "swap_wgrad_operands": "tap by tap with the operands swapped",
}


@contextmanager
def prefer_rewrites(*names, buffer_bytes=columns._PREFERRED_BUFFER_BYTES):
    """Within this context, the planner chooses the rewrites in `names` wherever they apply."""
    chosen = [
        type(rewrite.__name__, (rewrite,), {"estimate_cycles": lambda *_: -1e15})
        for rewrite in choice._REWRITES
        if rewrite.__module__.rpartition(".")[2] in names
    ]
    clear_cache()
    with (
        patch.object(choice, "_REWRITES", chosen),
        patch.object(cost_coefficients.COEFFICIENTS[0], "rewrite_call", -1e18),
        patch.object(cost_coefficients.COEFFICIENTS[1], "rewrite_call", -1e18),
        patch.multiple(cropping, _CALL_PRODUCTS=0, _ELEMENT_PRODUCTS=0),
        patch.multiple(
            columns, _PREFERRED_BUFFER_BYTES=buffer_bytes, _MAX_BUFFER_BYTES=2 * buffer_bytes
        ),
    ):
        yield
    clear_cache()


def explain_layer(layer_config, pass_kind, **options):
    operands = [np.empty(shape, "float32") for shape in layer_config.get_shapes(pass_kind)[:2]]
    function, arguments, options = layer_config.make_call(pass_kind, *operands, **options)
    return convlib.explain(function, *arguments, **options)


@pytest.mark.parametrize("start", range(0, 720, 20))
def test_campaign_passes_with_rewrites_preferred(start):
    for number in range(start, start + 20):
        rng = random.Random(f"rewrites/{number}")
        names = rng.sample(list(REWRITES), rng.randint(1, 3))
        with (
            prefer_rewrites(*names, buffer_bytes=rng.choice([4 << 20, 20_000])),
            patch.object(campaign, "ALGORITHMS", ("dense", "stencil") * 20),
        ):
            campaign.run_call(rng, Counter())


CASES = {
    "cropping": make_layer((2, 6, 5, 3), (8, 3, 5, 9), (2, 1), (6, 8), (3, 2), groups=2),
    "swap_gradient_operands": make_layer(
        (3, 4, 30, 41), (10, 2, 13, 33), (2, 3), (2, 4), (2, 1), groups=2
    ),
    "columns": make_layer((3, 4, 30, 41), (10, 2, 5, 12), (3, 5), (2, 4), (2, 1), groups=2),
    "swap_batch_channels": make_layer(
        (3, 40, 9, 20), (18, 20, 4, 17), (2, 5), (1, 3), groups=2, mode="reflect"
    ),
    "swap_wgrad_operands": make_layer((3, 37, 9, 20), (2, 37, 2, 3), (2, 3), dilation=(3, 1)),
}
APPLICABLE_PASSES = [
    *[("cropping", pass_kind) for pass_kind in PASSES],
    ("swap_gradient_operands", "input"),
    ("columns", "input"),
    ("swap_batch_channels", "forward"),
    ("swap_batch_channels", "weight"),
    ("swap_wgrad_operands", "weight"),
]


@pytest.mark.parametrize(("name", "pass_kind"), APPLICABLE_PASSES)
@pytest.mark.parametrize("view", ["contiguous", "channels_last", "reversed"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
@pytest.mark.parametrize("extras", [(), ("out", "bias", "residual", "relu")])
def test_preferred_rewrite_is_chosen_and_matches_reference(name, pass_kind, view, dtype, extras):
    layer_config = replace(CASES[name], transposed=name in ("columns", "swap_gradient_operands"))
    with prefer_rewrites(name, buffer_bytes=20_000):
        assert REWRITES[name] in explain_layer(layer_config, pass_kind).details
        check_pass(
            CPU_BACKENDS[-1], layer_config, pass_kind, dtype=dtype, views=(view,) * 4, extras=extras
        )


@pytest.mark.parametrize(("name", "pass_kind"), APPLICABLE_PASSES)
def test_rewrite_is_independent_of_thread_count_and_propagates_infinity(rng, name, pass_kind):
    layer_config = replace(CASES[name], window=replace(CASES[name].window, modes=("zeros",) * 2))
    first, second = (
        draw_array(rng, shape, "float32") for shape in layer_config.get_shapes(pass_kind)[:2]
    )
    (second if pass_kind == "input" else first).flat[::97] = np.inf
    with prefer_rewrites(name):
        with use_threads(1):
            result = layer_config.run(CPU_BACKENDS[-1], pass_kind, first, second)
        with use_threads(3):
            assert (
                layer_config.run(CPU_BACKENDS[-1], pass_kind, first, second).tobytes()
                == result.tobytes()
            )
    assert_guarantees(layer_config, pass_kind, first, second, result)


@pytest.mark.parametrize("nonfinite", [np.nan, np.inf])
def test_swapped_gradient_operands_keep_nan_in_its_window(nonfinite):
    x, w = np.ones((1, 1, 3), "float32"), np.ones((1, 1, 40), "float32")
    x[0, 0, 1] = nonfinite
    with prefer_rewrites("swap_gradient_operands"):
        assert (
            REWRITES["swap_gradient_operands"]
            in convlib.explain(convlib.conv_transpose1d, x, w).details
        )
        result = convlib.conv_transpose1d(x, w)
    np.testing.assert_array_equal(result[0, 0], [1, *[nonfinite] * 40, 1])


@pytest.mark.parametrize(
    ("inner", "input_size"), [((), 5), (("columns",), 4), (("swap_batch_channels",), 1)]
)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("precision", ["auto", "strict"])
def test_swapped_gradient_operands_propagate_infinity_as_direct_sum(
    rng, inner, input_size, dtype, precision
):
    for stride, dilation in [(1, 1), (1, 2 if input_size > 1 else 1), (min(input_size, 3), 1)] * 10:
        x = rng.integers(-2, 3, (3, 4, input_size)).astype(dtype)
        w = rng.integers(-2, 3, (4, 2, 21)).astype(dtype)
        for array, count in ((x, 4), (w, rng.integers(3))):
            indices = rng.integers(array.size, size=count)
            array.flat[indices] = rng.choice([np.inf, -np.inf, np.nan], count, p=[0.4, 0.4, 0.2])
        expected = np.zeros((3, 4, (input_size - 1) * stride + 20 * dilation + 1))
        with np.errstate(invalid="ignore"):
            for channel, position, tap in np.ndindex(4, input_size, 21):
                terms = x[:, channel, position, None] * w[channel, :, tap]
                start = channel // 2 * 2
                expected[:, start : start + 2, position * stride + tap * dilation] += terms
        options = {"stride": stride, "dilation": dilation, "groups": 2, "precision": precision}
        with prefer_rewrites("swap_gradient_operands", *inner):
            plan = convlib.explain(convlib.conv_transpose1d, x, w, **options)
            assert all(
                REWRITES[name] in plan.details for name in ("swap_gradient_operands", *inner)
            )
            np.testing.assert_array_equal(convlib.conv_transpose1d(x, w, **options), expected)


@pytest.mark.parametrize(
    "name", ["cropping", "swap_gradient_operands", "columns", "swap_batch_channels"]
)
def test_rewrite_accepts_packed_weight_and_integer_out(rng, name):
    layer_config = replace(CASES[name], transposed=name in ("columns", "swap_gradient_operands"))
    pass_kind, backend = "input" if layer_config.transposed else "forward", CPU_BACKENDS[-1]
    first, weight, _ = (
        draw_array(rng, s, "float32", integers=True) for s in layer_config.get_shapes(pass_kind)
    )
    expected, packed = (
        layer_config.compute_expected(pass_kind, first, weight * 0.3),
        convlib.pack(weight * 0.3),
    )
    with prefer_rewrites(name):
        for _ in range(2):
            out = np.empty(expected.shape, "int8")
            layer_config.run(backend, pass_kind, first, packed, out=out)
            assert np.abs(out - expected.clip(-128, 127)).max() < 0.501


@pytest.mark.parametrize(
    ("layer_config", "pass_kind", "name"),
    [
        (make_layer((8, 1, 40, 200), (64, 1, 3, 200)), "input", "columns"),
        (make_layer((1, 1, 100_000), (1026, 1, 1024), stride=256), "input", "columns"),
        (
            make_layer((2, 3, 40, 40, 40), (5, 3, 17, 17, 17), dilation=2),
            "input",
            "swap_gradient_operands",
        ),
        (make_layer((1, 64, 30_000), (64, 64, 2048), stride=512), "forward", "swap_batch_channels"),
        (
            make_layer((4, 256, 20, 20), (256, 256, 3, 3), padding=24, dilation=24),
            "input",
            "cropping",
        ),
    ],
)
def test_planner_chooses_rewrite_for_inefficient_shape(cpu, layer_config, pass_kind, name):
    assert REWRITES[name] in explain_layer(layer_config, pass_kind).details


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_dilated_padding_mode_gradient_covers_only_reachable_elements(rank):
    x, w = (1, 4, *[12] * rank), (4, 4, *[3] * rank)
    layer_config = make_layer(x, w, padding=256, dilation=256, mode="replicate")
    clear_cache()
    with patch.object(CPU, "plan", wraps=CPU.plan) as spy:
        explain_layer(layer_config, "input")
    element_counts = [prod(call.args[0].geometry.input_shape) for call in spy.call_args_list]
    assert sum(element_counts) <= 3**rank * prod(x)
    if rank < 3:  # The reference pads the whole image.
        check_pass(CPU_BACKENDS[-1], layer_config, "input", exact=True)

"""A seeded differential campaign: ``python -m tests.campaign [calls] [--seed N]``.

Each call draws its geometry, dtype, views, values, algorithm, instruction set and threads. The
result is compared with the reference implementation, and with PyTorch in float64 if that is
installed and supports the call. Some calls get an invalid argument, and must raise without writing.
"""

import argparse
import importlib.util
import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from math import prod
from unittest.mock import patch

import numpy as np
import pytest

import convlib
from convlib._cpu.fft import error_check
from convlib._cpu.plan.choice import ALGORITHMS

from . import structured
from .backends import CPU_BACKENDS, CannotRunError, use_threads
from .checker import PASSES, LayerConfig, check_pass, draw_array, widen
from .guarantees import assert_guarantees
from .reference import WindowConfig
from .strategies import FLOATS, INTEGERS, MODES
from .views import VIEWS

HAS_TORCH = importlib.util.find_spec("torch") is not None
INVALID_ARGUMENTS = {
    "stride": [0, -1, 2**31, 1.0, "2", [1] * 4],
    "dilation": [0, -2, 2**63, None],
    "padding": [-1, "all", [(1, 2, 3)], 2**31, 0.5],
    "groups": [0, -1, 1009, 2.0],
    "precision": ["fast", None, 1],
}


def scale_fft_cost(cost_fraction):
    """Scale the FFT's estimated cost by `cost_fraction`, so that its error check tries its other
    fallbacks before direct convolution, which is otherwise the cheapest on small layers."""
    return patch.multiple(
        error_check,
        _FFT_STAGE_COST=error_check._FFT_STAGE_COST * max(cost_fraction, 1e-3),
        _DIRECT_CALL_COST=int(error_check._DIRECT_CALL_COST * max(cost_fraction, 1e-3) ** 2),
    )


def draw_axis(rng, algorithm, rank, size, has_modes):
    taps = rng.choice([1, 2, 3, 3, 3, 4, 5, 7, 9][: 9 if rank < 3 else 6])
    stride, dilation = rng.choice([1, 1, 1, 2, 2, 3, 4, 8]), rng.choice([1, 1, 1, 2, 3, 5])
    if algorithm == "fft":
        taps = rng.randint(*{1: (65, 130), 2: (8, 11), 3: (4, 5)}[rank])
        stride, dilation = (rng.choice([1] * 8 + [2, 3]) for _ in range(2))
    elif algorithm == "winograd" and rng.random() < 0.7:
        stride = min(stride, 2)
    elif rng.random() < 0.1:
        taps = min(stride * rng.randint(1, 2), 8)
    pad_sizes = [0, taps // 2 * dilation, rng.randint(0, 6), (taps - 1) * dilation]
    before, after = rng.choices(pad_sizes, (3, 3, 3, 1), k=2)
    size = max(rng.randint(size // 3, size), 1)
    size += max((taps - 1) * dilation + 1 - size - before - after, 0)
    return (
        size,
        taps,
        stride,
        (before, after),
        dilation,
        rng.choice(MODES) if has_modes else "zeros",
    )


def draw_layer(rng, algorithm):
    rank, is_large = rng.choice([1, 2, 2, 3]), rng.random() < 0.35
    size = {1: (120, 3000), 2: (16, 70), 3: (7, 18)}[rank][is_large]
    transposed = rng.random() < 0.3
    has_modes = not transposed and rng.random() < 0.4
    axes = [draw_axis(rng, algorithm, rank, size, has_modes) for _ in range(rank)]
    window = WindowConfig(*zip(*axes, strict=True))
    groups, inputs, outputs = rng.choice([1, 1, 2, 3]), rng.randint(1, 24), rng.randint(1, 40)
    if algorithm == "channel_stencil":
        inputs = outputs = rng.choice([1, 1, 1, 2, 4, 8, 16])
        groups = rng.randint(1, 70 // inputs)
    elif algorithm == "winograd":
        inputs, outputs = (rng.choice([1, 2, 3, 4, 6, 8, 9, 16, 17, 33, 70]) for _ in range(2))
    min_channel_count = 8 if algorithm == "winograd" else 1
    product_count = max(prod(window.outputs) * prod(window.taps), prod(window.sizes)) * groups
    while product_count * inputs * outputs > 1e6 and max(inputs, outputs) > min_channel_count:
        inputs, outputs = (max(n * 2 // 3, min(n, min_channel_count)) for n in (inputs, outputs))
    return LayerConfig(rng.choice([1, 1, 2, 3]), groups, inputs, outputs, window, transposed)


def draw_supported_layer(rng, backend, algorithm, pass_kind, dtype, is_causal):
    """A random layer that `algorithm` supports."""
    while True:
        layer_config = draw_layer(rng, algorithm)
        layer_config = make_causal(rng, layer_config) if is_causal else layer_config
        operands = [np.empty(shape, dtype) for shape in layer_config.get_shapes(pass_kind)[:2]]
        function, arguments, options = layer_config.make_call(pass_kind, *operands)
        with backend.force_algorithm(algorithm), suppress(CannotRunError):
            convlib.explain(function, *arguments, **options)
            return layer_config


def check_structured_values(rng, backend, layer_config, pass_kind, dtype):
    """Check the local error, NaN propagation, non-negativity and integer exactness guarantees."""
    numpy_rng = np.random.default_rng(rng.getrandbits(32))
    first, second = structured.draw_operands(numpy_rng, layer_config, pass_kind, dtype)
    if rng.random() < 0.15:
        first.flat[rng.randrange(first.size)] = rng.choice([np.nan, np.inf, -np.inf])
    assert_guarantees(
        layer_config, pass_kind, first, second, layer_config.run(backend, pass_kind, first, second)
    )


def check_causality(rng, backend, layer_config, dtype):
    """Check the causality guarantee on the first spatial axis."""
    numpy_rng = np.random.default_rng(rng.getrandbits(32))
    x, w = structured.draw_operands(numpy_rng, layer_config, "forward", dtype)
    before = layer_config.run(backend, "forward", x, w)
    first_changed_index = rng.randrange(x.shape[2])
    other = structured.draw_operands(numpy_rng, layer_config, "forward", dtype)[0]
    x[:, :, first_changed_index:] = other[:, :, first_changed_index:] * rng.choice(
        [1, 1, 1e9, np.nan]
    )
    earlier = np.s_[:, :, : -(-first_changed_index // layer_config.window.stride[0])]
    assert (
        layer_config.run(backend, "forward", x, w)[earlier].tobytes() == before[earlier].tobytes()
    )


def make_causal(rng, layer_config):
    window = layer_config.window
    padding = (((window.taps[0] - 1) * window.dilation[0], 0), *window.padding[1:])
    modes = (rng.choice(["zeros", "replicate"]), *window.modes[1:])
    return replace(
        layer_config, window=replace(window, padding=padding, modes=modes), transposed=False
    )


def check_with_torch(rng, backend, layer_config, pass_kind):
    import torch

    numpy_rng = np.random.default_rng(rng.getrandbits(32))
    x, w, y = (
        draw_array(numpy_rng, shape, "float64") for shape in layer_config.get_shapes("forward")
    )
    window, leaves = (
        layer_config.window,
        [torch.from_numpy(array).requires_grad_() for array in (x, w)],
    )
    padded = torch.nn.functional.pad(leaves[0], [n for pair in window.padding[::-1] for n in pair])
    convolve = getattr(torch, f"conv{len(window.sizes)}d")
    output = convolve(
        padded, leaves[1], None, window.stride, 0, window.dilation, layer_config.groups
    )
    results = (output, *torch.autograd.grad(output, leaves, torch.from_numpy(y)))
    operands = {"forward": (x, w), "input": (y, w), "weight": (x, y)}[pass_kind]
    expected = results[PASSES.index(pass_kind)].detach().numpy()
    np.testing.assert_allclose(
        layer_config.run(backend, pass_kind, *operands), expected, rtol=0, atol=1e-10
    )


def check_invalid_argument(rng, layer_config, pass_kind):
    first, second, out = (np.ones(shape, "float32") for shape in layer_config.get_shapes(pass_kind))
    function, arguments, options = layer_config.make_call(pass_kind, first, second, out=out)
    name = rng.choice(list(INVALID_ARGUMENTS))
    with pytest.raises((convlib.ShapeError, TypeError)):
        function(*arguments, **options | {name: rng.choice(INVALID_ARGUMENTS[name])})
    assert (widen(out) == 1).all()


def run_call(rng, counts):
    backend, pass_kind = rng.choice(CPU_BACKENDS), rng.choice(PASSES)
    algorithm, kind = rng.choice((*ALGORITHMS, "winograd", "fft")), rng.random()
    # channel_stencil does not support complex dtypes.
    supported_dtypes = FLOATS[:4] if algorithm == "channel_stencil" else FLOATS
    dtype = rng.choice(
        ("float32", "float32", "float64") if kind < 0.6 else ("float32",) * 4 + supported_dtypes
    )
    is_causal = 0.05 <= kind < 0.12 and algorithm != "fft"
    is_exact = kind >= 0.6 and algorithm not in ("winograd", "fft") and rng.random() < 0.2
    pass_kind, precision = "forward" if is_causal else pass_kind, "strict" if is_exact else "auto"
    with backend.activate():
        layer_config = draw_supported_layer(rng, backend, algorithm, pass_kind, dtype, is_causal)
    with (
        backend.activate(),
        backend.force_algorithm(algorithm),
        use_threads(rng.choice([1, 2, 2, 3])),
        scale_fft_cost(rng.choice([0, 0, 0.05, 1])),
    ):
        if kind < 0.05:
            check_invalid_argument(rng, layer_config, pass_kind)
            counts["invalid"] += 1
            return
        if is_causal:
            check_causality(rng, backend, layer_config, dtype)
            counts["causal"] += 1
        elif kind < 0.6:
            check_structured_values(rng, backend, layer_config, pass_kind, dtype)
            counts["structured"] += 1
        else:
            check_pass(
                backend,
                layer_config,
                pass_kind,
                dtype=dtype,
                first_dtype=rng.choice(INTEGERS) if rng.random() < 0.1 else None,
                views=rng.choices(["contiguous", "channels_last"] * 4 + list(VIEWS), k=4),
                extras=[name for name in ("out", "bias", "residual", "relu") if rng.random() < 0.4],
                exact=is_exact,
                seed=rng.getrandbits(32),
            )
        operands = [np.empty(shape, dtype) for shape in layer_config.get_shapes(pass_kind)[:2]]
        function, arguments, options = layer_config.make_call(
            pass_kind, *operands, precision=precision
        )
        plan = convlib.explain(function, *arguments, **options)
        counts[plan.algorithm, pass_kind, backend.name] += 1
        with use_threads(1):
            is_parallel = convlib.explain(function, *arguments, **options) != plan
        counts["on several tiles and threads"] += is_parallel
        if HAS_TORCH and kind >= 0.6 and set(layer_config.window.modes) == {"zeros"}:
            with backend.force_algorithm(algorithm if dtype == "float64" else None):
                check_with_torch(rng, backend, layer_config, pass_kind)
            counts["also compared with PyTorch"] += 1


def run_campaign(numbers, seed=0):
    counts = Counter()
    for number in numbers:
        try:
            run_call(random.Random(f"{seed}/{number}"), counts)
        except BaseException:
            print(f"repeat it with: python -m tests.campaign 1 --seed {seed} --start {number}")
            raise
        if number % 5000 == 4999:
            print(f"{number + 1} calls", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser("python -m tests.campaign", description=__doc__)
    parser.add_argument("calls", type=int, nargs="?", default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=int, default=0)
    arguments = parser.parse_args()
    counts = run_campaign(range(arguments.start, arguments.start + arguments.calls), arguments.seed)
    for name in sorted(counts, key=str):
        print(f"{counts[name]:7}  {name if isinstance(name, str) else ', '.join(name)}")
    print(f"{arguments.calls} calls, no mismatch")


if __name__ == "__main__":
    main()

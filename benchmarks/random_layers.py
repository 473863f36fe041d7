"""Seeded random layers: typical ones of every family, and arbitrary shapes that find slow cases."""

import random
from math import prod

from .rows import LAYOUTS, PASSES, Layer, Row, load_workloads

_CHANNEL_COUNTS = (
    13,
    16,
    19,
    24,
    31,
    32,
    37,
    48,
    53,
    64,
    67,
    80,
    96,
    101,
    128,
    160,
    192,
    251,
    256,
    384,
    512,
)
_SIZE_RANGES = {1: (100, 20_000), 2: (7, 200), 3: (6, 56)}
_MAX_PRODUCT_COUNT = 1.5e9
_MAX_ELEMENT_COUNT = 6e6
_MAX_AXIS_SIZES = {
    1: 2**18,
    2: 1024,
    3: 128,
}  # the maximum axis size of an arbitrary layer, by rank


def _draw_typical_layer(rng: random.Random, family: str, name: str) -> Layer:
    rank = {"1d": 1, "3d": 3}.get(
        family, rng.choice([1, 2, 2]) if family in ("transposed", "filter") else 2
    )
    in_channels = rng.choice(_CHANNEL_COUNTS)
    out_channels = rng.choice([in_channels, in_channels, rng.choice(_CHANNEL_COUNTS)])
    taps = rng.choice([3, 3, 3, 5, 7] if rank == 2 else [3, 3, 5, 7, 11][: 2 if rank == 3 else 5])
    stride, dilation, groups, (low, high) = 1, 1, 1, _SIZE_RANGES[rank]
    args, dtype = {}, "float32"
    if family in ("dense", "1d") and rng.random() < 0.3:
        dilation = rng.choice([2, 3, 4, 6])
    if family in ("1d", "3d", "precise") and rng.random() < 0.3:
        family_of_shape = "depthwise"
    else:
        family_of_shape = family
    if family_of_shape == "depthwise":
        out_channels, groups, stride = in_channels, in_channels, rng.choice([1, 1, 2])
    elif family == "pointwise":
        taps, stride = 1, rng.choice([1, 1, 1, 2])
    elif family == "strided":
        in_channels = rng.choice([1, 3, 3, 4, in_channels, in_channels, in_channels])
        taps, stride = rng.choice(
            [(3, 2), (3, 2), (4, 2), (5, 2), (7, 2), (2, 2), (4, 4), (11, 4), (14, 14)]
        )
        if in_channels <= 4:  # A network's first layer has a full-size image as its input.
            low, high = high // 2, 3 * high
    elif family == "grouped":
        groups = rng.choice([2, 3, 4, 8, 16, 32])
        in_channels, out_channels = (
            groups * rng.choice([2, 3, 4, 8, 12, 16, 24, 32]) for _ in range(2)
        )
    elif family == "transposed":
        out_channels = rng.choice([1, 3, out_channels, out_channels, out_channels, out_channels])
        taps, stride = rng.choice([(2, 2), (3, 2), (4, 2), (5, 2), (3, 1), (8, 4)])
    elif family == "padded":
        out_channels = rng.choice([3, out_channels, out_channels])
        args["padding_mode"] = rng.choice(["reflect", "replicate", "circular"])
    elif family == "filter":
        in_channels, out_channels = 1, rng.choice([1, 1, 1, 2, 8])
        taps = rng.choice([3, 5, 9, 15, 27] if rank == 2 else [9, 33, 127, 601, 2001])
        low, high = 8 * high // 5, 8 * high
    elif family == "precise":
        dtype = rng.choice(["float64", "float64", "complex64"])
    elif family == "tiny":
        in_channels, out_channels, low, high = rng.randint(1, 9), rng.randint(1, 17), 7, 20
    size = low * (high / low) ** rng.random()
    sizes = [max(round(size * rng.uniform(0.8, 1.25)), taps) for _ in range(rank)]
    padding = 0 if taps == stride else dilation * (taps - 1) // 2
    args |= {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    weight = (
        (in_channels, out_channels)
        if family == "transposed"
        else (out_channels, in_channels // groups)
    )
    op = f"conv{'_transpose' * (family == 'transposed')}{rank}d"
    shape = (rng.choice([1, 1, 1, 2, 3, 4, 8, 16]), in_channels, *sizes)
    return Layer(family, name, op, shape, (*weight, *[taps] * rank), args, dtype)


def draw_typical_layers(count: int, seed: int) -> list[Layer]:
    """Returns typical layers, cycling through the families. Layers too large to time quickly are
    redrawn."""
    rng, families = (
        random.Random(seed),
        list(dict.fromkeys(layer.family for layer in load_workloads())),
    )
    layers: list[Layer] = []
    while len(layers) < count:
        layer = _draw_typical_layer(
            rng, families[len(layers) % len(families)], f"random-{len(layers)}"
        )
        element_count = max(prod(layer.input), prod(layer.output))
        if layer.product_count <= _MAX_PRODUCT_COUNT and element_count <= _MAX_ELEMENT_COUNT:
            layers.append(layer)
    return layers


def _draw_log_uniform(rng: random.Random, maximum: int) -> int:
    """Returns a log-uniform integer from 1 to `maximum`."""
    return int((maximum + 1) ** rng.random())


def _draw_axis(rng: random.Random, rank: int, is_dilated: bool, is_padded: bool) -> tuple[int, ...]:
    """Returns the size, taps, stride, padding and dilation of a forward convolution's axis."""
    size = _draw_log_uniform(rng, _MAX_AXIS_SIZES[rank])
    taps = _draw_log_uniform(rng, size)
    dilation = _draw_log_uniform(rng, size) if is_dilated and taps > 1 else 1
    halo = (taps - 1) * dilation
    padding = rng.choice([halo // 2, _draw_log_uniform(rng, halo + 1) - 1]) if is_padded else 0
    return size, taps, _draw_log_uniform(rng, max(taps, 2)), padding, dilation


def _draw_arbitrary_layer(rng: random.Random, rank: int, name: str) -> Layer | None:
    axis_flags = (rng.random() < 0.25, rng.random() < 0.6)
    axes = [_draw_axis(rng, rank, *axis_flags) for _ in range(rank)]
    axes = rng.choice([axes, axes[:1] * rank])  # Most real kernels are square.
    sizes, taps, *window_options = zip(*axes, strict=True)
    groups = rng.choice([1, 1, _draw_log_uniform(rng, 2048)])
    in_channels, out_channels = (_draw_log_uniform(rng, 2048 // groups) for _ in range(2))
    args = dict(zip(("stride", "padding", "dilation"), window_options, strict=True), groups=groups)
    shapes = (
        (_draw_log_uniform(rng, 256), groups * in_channels, *sizes),
        (groups * out_channels, in_channels, *taps),
    )
    layer = Layer(f"{rank}d", name, f"conv{rank}d", *shapes, args)
    if min(layer.output) < 1:
        return None
    if rng.random() < 0.25:
        layer = Layer("transposed", name, f"conv_transpose{rank}d", layer.output, shapes[1], args)
    element_count = sum(map(prod, (layer.input, layer.weight, layer.output)))
    is_timed = (
        min(layer.output) > 0
        and 0.02e9 <= 2 * layer.product_count <= 5e9
        and 4 * element_count <= 100e6
    )
    return layer if is_timed else None


def draw_random_rows(count: int, seed: int) -> list[Row]:
    """Returns layers with log-uniform sizes, cycling through the ranks, each in one pass and
    layout. A layer outside 0.02 to 5 GFLOP, or over 100 MB, is redrawn."""
    rng, rows = random.Random(seed), []
    while len(rows) < count:
        if layer := _draw_arbitrary_layer(rng, len(rows) % 3 + 1, f"random-{len(rows)}"):
            rows.append(Row(layer, rng.choice(PASSES), rng.choice(LAYOUTS)))
    return rows

"""The benchmarked cases. A row is one layer, one pass and one layout."""

import json
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

PASSES = ("forward", "input", "weight")
LAYOUTS = ("first", "last")
_SPECIAL_FAMILIES = ("filter", "precise", "tiny")
_RANDOM_POOL_SIZE = 1_000_003  # a prime, so that no row or channel of an operand repeats another


@dataclass(frozen=True)
class Layer:
    family: str
    name: str
    op: str
    input: tuple[int, ...]
    weight: tuple[int, ...]
    args: dict[str, Any] = field(default_factory=dict)
    dtype: str = "float32"

    @property
    def is_everyday(self) -> bool:
        return self.family not in _SPECIAL_FAMILIES

    @property
    def with_batch_1(self) -> "Layer":
        return replace(self, input=(1, *self.input[1:]))

    @property
    def rank(self) -> int:
        return len(self.weight) - 2

    @property
    def transposed(self) -> bool:
        return "transpose" in self.op

    @property
    def groups(self) -> int:
        return self.args.get("groups", 1)

    @property
    def mode(self) -> str:
        return self.args.get("padding_mode", "zeros")

    @property
    def filters(self) -> int:
        return self.weight[1] * self.groups if self.transposed else self.weight[0]

    @property
    def description(self) -> str:
        defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
        args = [
            f"{name}={value}"
            for name, value in self.args.items()
            if value not in (defaults.get(name), (defaults.get(name),) * self.rank)
        ]
        return " ".join([self.op, self.dtype, str(self.input), str(self.weight), *args])

    def get_per_axis(self, name: str) -> list[int]:
        value = self.args.get(name, 0 if name == "padding" else 1)
        return [value] * self.rank if isinstance(value, int) else list(value)

    @property
    def output(self) -> tuple[int, ...]:
        window_options = map(self.get_per_axis, ("stride", "padding", "dilation"))
        sizes = [
            (size - 1) * stride - 2 * padding + dilation * (taps - 1) + 1
            if self.transposed
            else (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for size, taps, stride, padding, dilation in zip(
                self.input[2:], self.weight[2:], *window_options, strict=True
            )
        ]
        return (self.input[0], self.filters, *sizes)

    @property
    def product_count(self) -> int:
        positions = self.input if self.transposed else self.output
        return prod(positions) // positions[1] * prod(self.weight)


@cache
def _get_random_pool(seed: int) -> np.ndarray:
    """Returns Gaussian values that are repeated to fill an operand. Drawing every element of a
    large operand would take longer than timing its row."""
    return np.random.default_rng(seed).standard_normal(_RANDOM_POOL_SIZE, np.float32)


def _make_operand(seed: int, shape: tuple[int, ...], dtype: str, layout: str) -> np.ndarray:
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401 - the import registers the dtype's name with NumPy

    if layout == "last":
        return np.moveaxis(
            _make_operand(seed, (shape[0], *shape[2:], shape[1]), dtype, "first"), -1, 1
        )
    array = np.empty(shape, dtype)
    scalars = array.reshape(-1).view(array.real.dtype)
    for start in range(0, scalars.size, _RANDOM_POOL_SIZE):
        scalars[start : start + _RANDOM_POOL_SIZE] = _get_random_pool(seed)[: scalars.size - start]
    return array


class Row(NamedTuple):
    layer: Layer
    pass_kind: str
    layout: str
    is_packed: bool = False  # whether convlib gets its weights from `convlib.pack`

    def __str__(self) -> str:
        return f"{self.layer.family}/{self.layer.name}/{self.pass_kind}/{self.layout}"

    def operands(self) -> list[np.ndarray]:
        """Seeded Gaussian input, weight and output gradient, in the row's layout."""
        layer = self.layer
        shapes = (layer.input, layer.weight, layer.output)
        return [_make_operand(i, shape, layer.dtype, self.layout) for i, shape in enumerate(shapes)]


def load_workloads(device: str = "cpu") -> list[Layer]:
    layers = []
    for entry in json.loads((Path(__file__).parent / "workloads.json").read_text()):
        entry["input"] = (entry.pop("batch")[device], *entry["input"])
        entry["weight"] = tuple(entry["weight"])
        layers.append(Layer(**entry))
    return layers


def expand_rows(layers: list[Layer]) -> list[Row]:
    return [
        Row(layer, pass_kind, layout)
        for layer in layers
        for pass_kind in PASSES
        for layout in LAYOUTS
    ]


def list_bfloat16_rows() -> list[Row]:
    return expand_rows(
        [replace(layer, dtype="bfloat16") for layer in load_workloads() if layer.is_everyday]
    )


def list_packed_rows() -> list[Row]:
    """Returns the everyday layers as in inference: forward, at batch 1, with packed weights."""
    return [
        Row(layer.with_batch_1, "forward", layout, is_packed=True)
        for layer in load_workloads()
        if layer.is_everyday
        for layout in LAYOUTS
    ]

"""The input sizes at which a graph has been compared with the eager model.

Export records no guard for a branch on sizes that it does not see, such as one behind
`is_compiling()`. It also assumes that no size is 1, and that the inputs have the example's memory
formats. Calls are therefore grouped into cases, and the graph serves a call without a comparison
only if it agreed with the eager model on a smaller and on a larger call of the same case.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .metadata import TensorMetadata, is_static

AxisOrder = tuple[int, ...]  # the axes of a tensor, from the outermost to the innermost

# The factors by which a probe scales a sequence, and each axis of an image or volume.
_SEQUENCE_FACTORS = (1 / 8, 4)
_IMAGE_FACTORS = (1 / 2, 2)


def get_axis_order(x: Tensor) -> AxisOrder:
    keys = [(-stride, size == 1) for size, stride in zip(x.shape, x.stride(), strict=True)]
    return tuple(sorted(range(x.ndim), key=keys.__getitem__))


def describe_memory_format(x: Tensor) -> Hashable:
    order = get_axis_order(x)
    return order, x.permute(order).is_contiguous(), 0 in x.stride()


class _VerifiedRange(NamedTuple):
    minima: list[int]
    maxima: list[int]
    result_orders: list[AxisOrder | None]  # memory formats of the eager model's results


def _get_coordinates(inputs: Sequence[Tensor]) -> list[int]:
    return [number for x in inputs for number in (*x.shape, x.numel())]


class Coverage:
    """The range of verified input sizes of each case."""

    def __init__(self) -> None:
        self._ranges: dict[Hashable, _VerifiedRange] = {}
        # After one mismatch, agreement at two sizes says nothing about the sizes between them.
        self.has_mismatch = False

    def add_call(self, case: Hashable, inputs: Sequence[Tensor], results: Sequence[Any]) -> None:
        minima = maxima = _get_coordinates(inputs)
        orders = [get_axis_order(y) if isinstance(y, Tensor) else None for y in results]
        if verified := self._ranges.get(case):
            minima = list(map(min, minima, verified.minima))
            maxima = list(map(max, maxima, verified.maxima))
        self._ranges[case] = _VerifiedRange(minima, maxima, orders)

    def find_result_orders(self, case: Hashable, inputs: Sequence[Tensor]) -> list[Any] | None:
        """Return the axis order of each result, or None if the call needs a comparison."""
        if self.has_mismatch or not (verified := self._ranges.get(case)):
            return None
        bounds = zip(verified.minima, _get_coordinates(inputs), verified.maxima, strict=True)
        return verified.result_orders if all(low <= n <= high for low, n, high in bounds) else None


def list_probe_shapes(inputs: Sequence[TensorMetadata]) -> list[list[list[int]]]:
    """Return the input shapes of a smaller and of a larger call, with the example's batch size."""
    scaled_axes = [
        {
            axis
            for axis, size in enumerate(x.shape)
            if not is_static(size) and size.example_value > 1 and (axis > 0 or x.ndim == 1)
        }
        for x in inputs
    ]
    axis_count = max(map(len, scaled_axes), default=0)
    factors = {0: (), 1: _SEQUENCE_FACTORS}.get(axis_count, _IMAGE_FACTORS)
    shapes = [[getattr(size, "example_value", size) for size in x.shape] for x in inputs]
    return [
        [
            [
                max(int(size * factor), 2) if axis in axes else size
                for axis, size in enumerate(shape)
            ]
            for shape, axes in zip(shapes, scaled_axes, strict=True)
        ]
        for factor in factors
    ]


def resize_periodically(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Crop or repeat `x` to `shape`, and keep its memory format."""
    result = torch.empty_permuted(shape, get_axis_order(x), dtype=x.dtype)
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = x.index_select(axis, torch.arange(size) % x.shape[axis])
    return result.copy_(x)

"""The shapes, strides and dtypes of a graph's values, which may depend on the input sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch


@dataclass(frozen=True)
class SymbolicSize:
    """An integer that depends on the sizes of the inputs.

    Two objects are equal only if their expressions are, so an equality that a pass relies on holds
    for all inputs. Arithmetic and ordering raise `TypeError`, so no pass can assume a value.
    """

    expression: str  # Python source code, whose variables are the symbols of the input sizes
    example_value: int = field(compare=False)


def is_static(*sizes: Any) -> bool:
    return not any(isinstance(size, SymbolicSize) for size in sizes)


def get_example_value(size: int | SymbolicSize) -> int:
    return size.example_value if isinstance(size, SymbolicSize) else size


@dataclass(frozen=True)
class TensorMetadata:
    """The attributes of a tensor that the passes read, with the names that `Tensor` gives them.

    Each size and stride is an int or a `SymbolicSize`. A symbolic size is never 0.
    """

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]  # the strides that export recorded
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return int(prod(self.shape)) * self.itemsize

    def permute(self, order: Sequence[int]) -> "TensorMetadata":
        shape, strides = (tuple(x[axis] for axis in order) for x in (self.shape, self.strides))
        return TensorMetadata(shape, strides, self.dtype)

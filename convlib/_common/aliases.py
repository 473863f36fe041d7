"""Type aliases of the public signatures."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

# An array of any device, or nested lists where it is an operand. CuPy ships no types to name.
Array: TypeAlias = Any
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Ints: TypeAlias = int | Sequence[int]
Sizes: TypeAlias = Sequence[int]
PaddingSizes: TypeAlias = Sequence[int | Sequence[int]]
Padding: TypeAlias = int | str | PaddingSizes
PaddingMode: TypeAlias = str | Sequence[str]
Precision: TypeAlias = Literal["auto", "strict", "tf32"]
Activation: TypeAlias = (
    Literal["relu", "relu6", "hardswish", "sigmoid", "tanh", "silu", "gelu"]
    | tuple[Literal["leaky_relu"], float]
    | tuple[Literal["clip"], float, float]
    | None
)

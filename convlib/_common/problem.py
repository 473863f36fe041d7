"""What a device is asked to compute."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from .aliases import DType
from .geometry import Geometry

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Primitive(IntEnum):
    """The three bilinear maps of a geometry with input x, weight w and output y."""

    FORWARD = 0  # (x, w) -> y
    INPUT_GRADIENT = 1  # (y, w) -> x
    WEIGHT_GRADIENT = 2  # (x, y) -> w


def get_accumulator_dtype(dtype: DType) -> DType:
    """The real dtype in which results of `dtype` are accumulated. The checks accept a long double
    only where it is a double, as on Windows and Apple silicon."""
    return _FLOAT64 if dtype.char in "dDgG" else _FLOAT32


def get_partial_dtype(dtype: DType) -> DType:
    """The dtype of partial results: half types are rounded once, at the end."""
    return dtype if dtype.kind == "c" else get_accumulator_dtype(dtype)


class Problem(NamedTuple):
    """All that a device's choice of kernel may depend on. No size in it is zero.

    `_rewrites` leaves a device only these forms:

    - With a complex `dtype`, the weight operand or result is real, of shape
      ``(groups * 2 * group_outputs, 2 * group_inputs, *taps)``. Within a group, its channels are
      the real parts and then the imaginary ones. A real x or y has zero imaginary parts.
    - An input gradient's axes have zero padding, or are circular with stride 1, which there means
      that reads of y wrap: element ``i`` reads
      ``y[(i + pad_before - t * dilation) % outputs]``.
    """

    primitive: Primitive
    geometry: Geometry
    dtype: DType  # the result's, in native byte order
    precision: str
    x_channels_last: bool  # whether channels are adjacent in memory: a hint for speed only
    y_channels_last: bool
    operand_dtype: str | None = None  # the name of the operands' dtype, if they share one
    causal_axes: tuple[int, ...] = ()  # along which no output's bits may depend on later inputs
    algorithm: str | None = None  # The CPU must use this algorithm if it supports the problem.
    is_packed: bool = False  # whether the kernel's `pack`, if it has one, runs outside the call
    fill: float = 0.0  # If it is not zero, no axis that has padding is in the mode ZEROS.
    batch_last: bool = False  # whether images are adjacent in x and y: a hint for speed only
    is_input_ones: bool = False  # whether x is one channel of ones under one tap: also a hint

    @property
    def parts(self) -> int:
        """The number of scalars in one element: two if it is complex."""
        return 2 if self.dtype.kind == "c" else 1

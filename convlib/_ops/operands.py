"""The operands and argument checks of `convlib.ops` and its gradients."""

from collections.abc import Hashable
from math import prod
from typing import Any

import numpy as np

from .._call.arguments import check_range, parse_int
from .._call.operands import as_arrays, compute_result_dtype
from .._common.aliases import Array, DType, Shape
from .._common.cache import get_or_create, lookup
from .._common.call_key import make_call_key
from .._common.device import Device
from ..errors import DTypeError, ShapeError


def _select_dtypes(
    device: Device, raw_operands: dict[str, Any], arrays: dict[str, Array]
) -> tuple[Device, DType, DType]:
    """Return `device`, the dtype of the result, and the dtype of the arithmetic."""
    dtype = compute_result_dtype(raw_operands, arrays)[0]
    real_dtype = device.get_arithmetic_dtype(dtype)
    return device, dtype, np.promote_types(real_dtype, dtype) if dtype.kind == "c" else real_dtype


class OperandContext:
    """The arrays of a call, their device, and the dtypes of the result and of the arithmetic.

    As a context manager, it makes that device current.
    """

    device: Device
    dtype: DType
    compute_dtype: DType

    def __init__(self, **raw_operands: Any) -> None:
        self.arrays = tuple(raw_operands.values())
        key = make_call_key(OperandContext, self.arrays, None)
        self.device, self.dtype, self.compute_dtype = lookup(key) or self._convert_arrays(
            key, raw_operands
        )
        self.xp, self._device_context = self.device.xp, self.device.make_current()

    def _convert_arrays(
        self, key: Hashable, raw_operands: dict[str, Any]
    ) -> tuple[Device, DType, DType]:
        # A Python number is converted like a list: it has no device or precision.
        numbers = [
            name for name in raw_operands if type(raw_operands[name]) in (bool, int, float, complex)
        ]
        raw_operands |= {name: [raw_operands[name]] for name in numbers}
        device, arrays = as_arrays(raw_operands)
        self.arrays = tuple(
            arrays[name].reshape(()) if name in numbers else arrays[name] for name in raw_operands
        )
        return get_or_create(key, _select_dtypes, device, raw_operands, arrays)

    def __enter__(self) -> "OperandContext":
        self._device_context.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._device_context.__exit__(*error)

    def get_real_arrays(self) -> tuple[Array, ...]:
        if self.dtype.kind == "c":
            raise DTypeError(f"8-bit saturation needs real operands, but got {self.dtype}")
        return self.arrays

    def cast_to_compute_dtype(self) -> list[Array]:
        return [self.device.cast(array, self.compute_dtype) for array in self.arrays]

    def cast_to_arithmetic_dtype(self) -> list[Array]:
        """Return each real operand in float32 or float64, exactly within the 8-bit range."""
        device = self.device
        return [
            device.cast(array, device.get_arithmetic_dtype(array.dtype))
            for array in self.get_real_arrays()
        ]

    def quantize(self) -> list[Array]:
        """Return ``clip(floor(x), -128, 127)`` of each operand, as a new array."""
        return [self.saturate(self.xp.floor(array)) for array in self.cast_to_arithmetic_dtype()]

    def saturate(self, temporary: Array) -> Array:
        """Clip `temporary` in place to the range of int8, and return it."""
        array = self.xp.asarray(temporary)
        return array.clip(-128, 127, array)

    def make_result(self, values: Array) -> Array:
        return self.xp.asarray(self.device.cast(values, self.dtype), order="C")


def compute_shift_scale(shift: Any) -> float:
    return 0.5 ** check_range("shift", (parse_int("shift", shift),), 0)[0]


def compute_broadcast_shape(input: Shape, other: Shape) -> Shape:
    if input == other:
        return input
    try:
        return np.broadcast_shapes(input, other)
    except ValueError:
        raise ShapeError(
            f"input of size {list(input)} and other of size {list(other)} do not broadcast"
        ) from None


def compute_matmul_shape(input: Shape, other: Shape) -> Shape:
    if not input or len(other) not in (1, 2) or input[-1] != other[0]:
        raise ShapeError(
            "matmul takes input (..., k) and other (k,) or (k, n), "
            f"but got input of size {list(input)} and other of size {list(other)}"
        )
    return input[:-1] + other[1:]


def flatten_to_matrix(array: Array, column_axis_count: int) -> Array:
    """Merge the last `column_axis_count` axes into columns, and the others into rows. One product
    of this matrix is faster than NumPy's loop over a stack of matrices."""
    split = array.ndim - column_axis_count
    return array.reshape(prod(array.shape[:split]), prod(array.shape[split:]))

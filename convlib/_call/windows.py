"""`pad` and `im2col` as one gather kernel, and their adjoints as one fold kernel.

Padding is a window of one tap that slides over the padded coordinates.
"""

from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._common.aliases import Array, DType, Ints, Padding, PaddingMode, PaddingSizes, Shape
from .._common.cache import call_cached
from .._common.device import Device
from .._common.geometry import Axis
from ..errors import DTypeError, ShapeError
from .arguments import is_sequence, parse_axis_padding, parse_int, parse_positive_ints, parse_shape
from .explain import Plan
from .memory import is_channels_last
from .operands import (
    as_array,
    as_reduction_input,
    check_numeric,
    get_array_device,
    get_floating_dtype,
    is_numeric,
)
from .sizes import check_spatial_sizes, compute_unpadded_shape, make_pad_axes, make_window_axes

# (kernel_size, stride, padding, dilation, padding_mode), unvalidated
WindowOptions: TypeAlias = tuple[Ints, Ints, Padding, Ints, PaddingMode]


class _WindowPlan(NamedTuple):
    """A validated gather or fold."""

    algorithm: str
    device: Device
    axes: tuple[Axis, ...]
    shape: Shape  # of the result
    dtype: DType
    channels_last: bool = False
    columns_shape: Shape | None = None  # (batch, channels, *taps, *outputs), for im2col and col2im

    def describe(self) -> Plan:
        algorithm = "empty" if 0 in self.shape else self.algorithm
        has_workspace = algorithm == "fold" or (algorithm == "gather" and self.columns_shape)
        workspace_bytes = self.device.window_workspace_bytes if has_workspace else 0
        details = f"to {self.dtype.name} {list(self.shape)}"
        return Plan(self.device.name, algorithm, workspace_bytes, details)


def _parse_trailing_padding(padding: Any, shape: Shape) -> list[tuple[int, int]]:
    """Return (before, after) for each of the trailing axes of `shape` that `padding` lists."""
    if not is_sequence(padding):
        size = parse_int("padding", padding)
        raise ShapeError(
            f"padding={size} does not say which axes to pad. Give one item per trailing axis: "
            f"({size},) pads the last axis, and ({size}, {size}) the last two"
        )
    if len(padding) > len(shape):
        raise ShapeError(
            f"padding has {len(padding)} items, one per trailing axis, but the array of size "
            f"{list(shape)} has {len(shape)} axes. To pad the two ends of an axis differently, "
            "give a (before, after) pair"
        )
    return [parse_axis_padding(item) for item in padding]


def _is_result_channels_last(array: Array) -> bool:
    return 3 <= array.ndim <= 5 and is_channels_last(array, array.ndim - 2)


def check_pad(input: Array, padding: PaddingSizes, mode: PaddingMode) -> _WindowPlan:
    check_numeric("input", input)
    axes = make_pad_axes(input.shape, _parse_trailing_padding(padding, input.shape), mode)
    shape = (*input.shape[: input.ndim - len(axes)], *[axis.outputs for axis in axes])
    channels_last = _is_result_channels_last(input)
    return _WindowPlan("gather", get_array_device(input), axes, shape, input.dtype, channels_last)


def check_fold_padding(grad_output: Array, padding: PaddingSizes, mode: PaddingMode) -> _WindowPlan:
    padding_sizes = _parse_trailing_padding(padding, grad_output.shape)
    shape = compute_unpadded_shape(grad_output.shape, padding_sizes)
    dtype = get_floating_dtype("grad_output", grad_output)
    axes = make_pad_axes(shape, padding_sizes, mode)
    channels_last = _is_result_channels_last(grad_output)
    return _WindowPlan("fold", get_array_device(grad_output), axes, shape, dtype, channels_last)


def _make_unpad_index(shape: Shape, padding: PaddingSizes) -> tuple[Any, ...]:
    padding_sizes = _parse_trailing_padding(padding, shape)
    sizes = compute_unpadded_shape(shape, padding_sizes)[len(shape) - len(padding_sizes) :]
    axes = zip(padding_sizes, sizes, strict=True)
    return (..., *[slice(before, before + size) for (before, _), size in axes])


def _make_column_axes(
    sizes: Shape, options: WindowOptions
) -> tuple[tuple[Axis, ...], Shape, Shape]:
    """Return the axes, and the tap count and output count of each."""
    kernel_size, stride, padding, dilation, padding_mode = options
    taps = parse_positive_ints("kernel_size", kernel_size, len(sizes))
    axes = make_window_axes(sizes, taps, stride, padding, dilation, padding_mode)
    return axes, taps, tuple(axis.outputs for axis in axes)


def _plan_im2col(input: Array, options: WindowOptions) -> _WindowPlan:
    check_numeric("input", input)
    if not 3 <= input.ndim <= 5:
        raise ShapeError(
            "Expected batched input (N, C, *spatial) to im2col, with 1 to 3 spatial axes, "
            f"but got input of size: {list(input.shape)}"
        )
    batch, channels = input.shape[:2]
    axes, taps, outputs = _make_column_axes(input.shape[2:], options)
    check_spatial_sizes(input.shape)
    shape = (batch, channels * prod(taps), prod(outputs))
    columns_shape = (batch, channels, *taps, *outputs)
    return _WindowPlan(
        "gather", get_array_device(input), axes, shape, input.dtype, False, columns_shape
    )


def _plan_col2im(columns: Array, output_size: Ints, options: WindowOptions) -> _WindowPlan:
    sizes = parse_shape("output_size", output_size if is_sequence(output_size) else [output_size])
    if columns.ndim != 3 or not 1 <= len(sizes) <= 3:
        raise ShapeError(
            "Expected batched columns (N, C * prod(kernel_size), positions) and 1 to 3 spatial "
            f"sizes to col2im, but got columns of size {list(columns.shape)} and "
            f"output_size={list(sizes)}"
        )
    axes, taps, outputs = _make_column_axes(sizes, options)
    batch, row_count, position_count = columns.shape
    channels, remainder = divmod(row_count, prod(taps))
    if remainder:
        raise ShapeError(
            "Expected size of columns' dimension 1 to be divisible by the product of "
            f"kernel_size, but got {row_count} and kernel_size={list(taps)}"
        )
    if position_count != prod(outputs):
        raise ShapeError(
            f"Given output_size={list(sizes)}, expected size of columns' dimension 2 to match the "
            f"number of window positions {list(outputs)} = {prod(outputs)}, "
            f"but got {position_count}"
        )
    shape = (batch, channels, *sizes)
    check_spatial_sizes(shape)
    dtype = get_floating_dtype("columns", columns)
    columns_shape = (batch, channels, *taps, *outputs)
    return _WindowPlan("fold", get_array_device(columns), axes, shape, dtype, False, columns_shape)


def encode_fill_value(value: Any, dtype: DType, mode: Any) -> bytes:
    """Return `value` as one element of `dtype`. Only a floating dtype may round it."""
    if type(value) is int and value == 0:
        return bytes(dtype.itemsize)
    number = np.asarray(value)
    if number.ndim or not is_numeric(number.dtype):
        raise TypeError(f"argument 'value' must be one number, not {value!r}")
    if number != 0 and "constant" not in (mode if is_sequence(mode) else [mode]):
        raise ShapeError(f"value={value!r} needs mode='constant', but got mode={mode!r}")
    requested = number if dtype.kind == "c" else number.real
    with np.errstate(all="ignore"):
        element = requested.astype(dtype)
        is_overflow = np.isfinite(requested) and not np.isfinite(element)
    is_inexact_integer = dtype.kind in "biu" and element.item() != requested.item()
    if is_overflow or is_inexact_integer or (dtype.kind != "c" and number.imag != 0):
        raise DTypeError(f"value={value!r} cannot be represented in the input's dtype, {dtype}")
    return bytes(element.tobytes())


def pad(input: Array, padding: PaddingSizes, mode: PaddingMode, value: complex) -> Array:
    input = as_array("input", input)
    plan = call_cached(check_pad, (input,), padding, mode)
    fill = encode_fill_value(value, plan.dtype, mode)
    result = plan.device.empty(plan.shape, plan.dtype, plan.channels_last)
    if result.size:
        plan.device.gather(input, result, plan.axes, fill)
    return result


def unpad(input: Array, padding: PaddingSizes) -> Array:
    input = as_array("input", input)
    return input[call_cached(_make_unpad_index, (), input.shape, padding)]


def im2col(input: Array, options: WindowOptions) -> Array:
    input = as_array("input", input)
    plan = call_cached(_plan_im2col, (input,), options)
    result = plan.device.empty(plan.shape, plan.dtype, plan.channels_last)
    if result.size:
        columns = result.reshape(plan.columns_shape)
        plan.device.gather(input, columns, plan.axes, bytes(input.itemsize))
    return result


def _run_fold(plan: _WindowPlan, source: Array) -> Array:
    result = plan.device.empty(plan.shape, plan.dtype, plan.channels_last)
    if result.size:
        windows = source if plan.columns_shape is None else source.reshape(plan.columns_shape)
        plan.device.fold(windows, result, plan.axes, (0,) * len(plan.axes), False)
    return result


def fold_padding(grad_output: Array, padding: PaddingSizes, mode: PaddingMode) -> Array:
    grad_output = as_reduction_input("grad_output", grad_output)
    return _run_fold(call_cached(check_fold_padding, (grad_output,), padding, mode), grad_output)


def col2im(columns: Array, output_size: Ints, options: WindowOptions) -> Array:
    columns = as_reduction_input("columns", columns)
    return _run_fold(call_cached(_plan_col2im, (columns,), output_size, options), columns)


def describe_pad(input: Array, padding: PaddingSizes, mode: PaddingMode, value: complex) -> Plan:
    plan = call_cached(check_pad, (as_array("input", input),), padding, mode)
    encode_fill_value(value, plan.dtype, mode)
    return plan.describe()


def describe_pad_gradient(grad_output: Array, padding: PaddingSizes, mode: PaddingMode) -> Plan:
    grad_output = as_reduction_input("grad_output", grad_output)
    return call_cached(check_fold_padding, (grad_output,), padding, mode).describe()


def describe_im2col(input: Array, options: WindowOptions) -> Plan:
    return call_cached(_plan_im2col, (as_array("input", input),), options).describe()


def describe_col2im(columns: Array, output_size: Ints, options: WindowOptions) -> Plan:
    columns = as_reduction_input("columns", columns)
    return call_cached(_plan_col2im, (columns,), output_size, options).describe()

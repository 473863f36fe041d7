"""The entry points for Dask arrays. Each validates its arguments and returns a lazy result."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from .._call import bias, windows
from .._call.checks import Operation, check_call, name_operands
from .._call.operands import as_arrays, is_dask, replace_dask_arrays
from .._call.options import Operands, Options
from .._common.aliases import Array, DType, Shape
from .._common.geometry import Axis
from .._common.problem import Primitive
from .._cpu.device import CPU
from .._filters.filter import Filter, resolve_precision
from . import padding, passes, tasks
from .axis_blocks import compute_input_edges
from .graph import get_edges
from .windows import map_windows


def _as_dask_array(value: Any) -> Array:
    return value if value is None or is_dask(value) else da.from_array(np.asarray(value), chunks=-1)


def _reject_out(out: Array | None) -> None:
    if out is not None:
        raise TypeError(
            "out= is not supported with Dask operands, because the result is lazy. "
            "Write it with dask.array.store(result, out), or add it to an earlier result"
        )


def convolve(operation: Operation, operands: Operands, alpha: float, options: Options) -> Array:
    """Validate a convolution or gradient that has a Dask operand, and build its graph."""
    *inputs, out = operands
    raw_operands = name_operands(operation, inputs)
    arrays = as_arrays(replace_dask_arrays(raw_operands))[1]
    call = check_call(operation, raw_operands, arrays, options)
    request = call.request
    _reject_out(out)
    operand_sizes = arrays[operation.first_name].shape + arrays[operation.second_name].shape
    if 0 in operand_sizes + request.shape:
        return da.zeros(request.shape, dtype=call.dtype)
    first, second, bias, residual = map(_as_dask_array, inputs)
    if request.primitive is Primitive.WEIGHT_GRADIENT:
        return passes.compute_weight_gradient(call, first, second)
    return passes.compute_images(call, alpha, (first, second, bias, residual))


def _get_metadata(name: str, array: Array) -> Array:
    return replace_dask_arrays({name: array})[name]


def compute_bias_gradient(rank: int, grad_output: Array, out: Array | None) -> Array:
    checked = bias.check_bias_gradient(_get_metadata("grad_output", grad_output), rank)
    _reject_out(out)
    return passes.compute_bias_gradient(grad_output, rank, checked.dtype)


def _complete_axes(shape: Shape, trailing: Sequence[Axis]) -> list[Axis]:
    """One `Axis` for each axis of `shape`: the identity, except for the `trailing` ones."""
    return [*[Axis(size, size) for size in shape[: len(shape) - len(trailing)]], *trailing]


def pad(input: Array, padding_sizes: Any, mode: Any, value: Any) -> Array:
    checked = windows.check_pad(_get_metadata("input", input), padding_sizes, mode)
    fill = windows.encode_fill_value(value, checked.dtype, mode)
    if 0 in input.shape:
        return da.full(checked.shape, np.frombuffer(fill, checked.dtype)[0], dtype=checked.dtype)
    return padding.pad(input, _complete_axes(input.shape, checked.axes), fill)


def filter_blocks(input: Array, filter: Filter, dtype: DType, out: Array | None) -> Array:
    if out is not None:
        raise TypeError(
            "output cannot be an array if input is a Dask array, because the result is lazy. "
            "Pass a dtype, and write the result with dask.array.store(result, output)"
        )
    if 0 in input.shape:
        return da.zeros(input.shape, dtype=dtype, chunks=input.chunks)
    filter = resolve_precision(CPU, filter, input.dtype, dtype)
    # Some releases of Dask hash an array's bytes in memory order, as for its transpose.
    weights = [[(w.shape, w.dtype.str, w.tobytes()) for w in term] for term in filter.terms]
    token = tokenize(weights, repr(filter._replace(terms=())))
    function = partial(tasks.filter_block, filter, dtype)
    return map_windows("filter", input, filter.axes, function, token, dtype)


def fold_padding(grad_output: Array, padding_sizes: Any, mode: Any) -> Array:
    checked = windows.check_fold_padding(
        _get_metadata("grad_output", grad_output), padding_sizes, mode
    )
    if 0 in checked.shape:
        return da.zeros(checked.shape, dtype=checked.dtype)
    axes = _complete_axes(grad_output.shape, checked.axes)
    edges = list(map(compute_input_edges, axes, get_edges(grad_output)))
    return padding.fold(grad_output, axes, edges, checked.dtype)

"""The functions that run on Dask's workers.

No task modifies its arguments, so Dask may share them and repeat tasks. Each uses one thread,
since Dask already runs a task on every core.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from .._call.bias import compute_bias_gradient
from .._call.checks import CheckedCall, plan_call
from .._call.memory import is_channels_last
from .._call.operands import as_array
from .._common.aliases import Array, DType, Shape
from .._common.cache import get_or_create
from .._common.call_key import make_call_key
from .._common.epilogue import Epilogue
from .._common.geometry import Axis
from .._common.problem import Primitive, get_partial_dtype
from .._cpu.device import CPU
from .._cpu.runtime.threads import limit_to_one_thread
from .._filters.filter import Filter
from .._filters.rewrites import plan_filter
from ..errors import DTypeError
from .axis_blocks import AxisSlices


def _round_to_dtype(array: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return array.astype(dtype, copy=False)


def _make_index(region: Sequence[range]) -> tuple[object, ...]:
    return (..., *[slice(indices.start, indices.stop) for indices in region])


def view_region(block: Array, dtype: DType, region: Sequence[range]) -> Array:
    """``block[region]``. If `region` has one more axis than `block`, that is a batch of size 1.

    The call was validated for the array's `dtype`, and Dask does not check that its blocks have it.
    """
    block = as_array("a block", block)
    if not np.can_cast(block.dtype, dtype, "equiv"):
        raise DTypeError(
            f"a Dask array of dtype {dtype} has a block of {block.dtype}. Pass the blocks' dtype "
            "where the array is created, as in map_blocks(..., dtype=...)"
        )
    block = block[None] if len(region) > block.ndim else block
    return block[_make_index(region)].astype(dtype, copy=False)


def copy_region(block: Array, dtype: DType, region: Sequence[range]) -> Array:
    """A copy, since a view would keep the whole block in memory."""
    return view_region(block, dtype, region).copy("K")


def assemble_parts(axis_slices: Sequence[AxisSlices], *parts: Array) -> Array:
    """One array from `parts`, which has one entry for each combination of `axis_slices`."""
    shape = tuple(slices[-1].destination_range.stop for slices in axis_slices)
    is_single = len(parts) == 1 and parts[0].shape == shape
    if is_single and not any(block_slice.is_mirrored for (block_slice,) in axis_slices):
        return parts[0]
    result = np.empty_like(max(parts, key=np.size), shape=shape)
    for slices, part in zip(product(*axis_slices), parts, strict=True):
        flips = [slice(None, None, -1 if block_slice.is_mirrored else 1) for block_slice in slices]
        region = [block_slice.destination_range for block_slice in slices]
        result[_make_index(region)] = part[tuple(flips)]
    return result


def convolve_block(
    call: CheckedCall,
    alpha: float,
    first: Array,
    second: Array,
    bias: Array | None = None,
    residual: Array | None = None,
) -> Array:
    request = call.request
    is_weight_gradient = request.primitive is Primitive.WEIGHT_GRADIENT
    channels_last = not is_weight_gradient and is_channels_last(first, len(request.geometry.axes))
    result = CPU.empty(request.shape, call.dtype, channels_last)
    with limit_to_one_thread():
        key = (call, make_call_key(convolve_block, (first, second), None))
        kernel = get_or_create(key, plan_call, CPU, call, first, second, channels_last)
        kernel.run(first, second, result, Epilogue(bias, residual, alpha, call.activation), None)
    return result


def drop_batch_axis(block: Array, is_unbatched: bool) -> Array:
    return block[0] if is_unbatched else block


def filter_block(filter: Filter, dtype: DType, axes: tuple[Axis, ...], input: Array) -> Array:
    filter = filter._replace(axes=axes)
    result = CPU.empty(filter.shape, dtype, False)
    with limit_to_one_thread():
        plan_filter(CPU, filter, input, result)(input, result)
    return result


def pad_block(fill: bytes, axes: tuple[Axis, ...], input: Array) -> Array:
    result = CPU.empty(tuple(axis.outputs for axis in axes), input.dtype, False)
    with limit_to_one_thread():
        CPU.gather(input, result, axes, fill)
    return result


def fold_block(
    region: Sequence[range], dtype: DType, fold_axes: list[tuple[Axis, ...]], *parts: Array
) -> Array:
    """A `region` of the unpadded array: the sum of `parts`, each folded along its `fold_axes`."""
    accumulators = np.zeros([len(indices) for indices in region], get_partial_dtype(dtype))
    origin: Shape = tuple(indices.start for indices in region)
    with limit_to_one_thread():
        for axes, part in zip(fold_axes, parts, strict=True):
            CPU.fold(part, accumulators, axes, origin, True)
    return _round_to_dtype(accumulators, dtype)


def sum_per_channel(dtype: DType, block: Array) -> Array:
    with limit_to_one_thread():
        return compute_bias_gradient(
            block.ndim - 2, _round_to_dtype(block, get_partial_dtype(dtype))
        )


def sum_terms(dtype: DType, *terms: Array) -> Array:
    total = terms[0].astype(np.promote_types(terms[0].dtype, np.float64))
    with np.errstate(all="ignore"):
        for term in terms[1:]:
            total += term
    return _round_to_dtype(total, dtype)

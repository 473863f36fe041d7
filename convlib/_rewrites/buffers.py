"""Allocation of a rewrite's buffers from its workspace."""

from math import prod

import numpy as np

from .._common.aliases import Array, DType, Shape
from .._common.device import Device
from .._common.integers import round_up

_CACHE_LINE_BYTES = 64


def compute_buffer_bytes(dtype: DType, *shapes: Shape) -> int:
    """The workspace that `allocate_buffer` consumes for one buffer of each of `shapes`."""
    return sum([round_up(prod(shape) * dtype.itemsize, _CACHE_LINE_BYTES) for shape in shapes])


def ensure_workspace(device: Device, workspace: Array | None, size_bytes: int) -> Array:
    """`workspace`, or a new one if it is None, so that no later stage can run out of memory."""
    if workspace is None:
        return device.empty((size_bytes,), np.dtype(np.uint8), False)
    return workspace


def allocate_buffer(
    workspace: Array, shape: Shape, dtype: DType, channels_last: bool
) -> tuple[Array, Array]:
    """Returns (an array at the start of `workspace`, the remainder of `workspace`)."""
    size_bytes = prod(shape) * dtype.itemsize
    flat = workspace[:size_bytes].view(dtype)
    remainder = workspace[round_up(size_bytes, _CACHE_LINE_BYTES) :]
    if not channels_last:
        return flat.reshape(shape), remainder
    last = len(shape) - 1
    array = flat.reshape(shape[0], *shape[2:], shape[1]).transpose(0, last, *range(1, last))
    return array, remainder

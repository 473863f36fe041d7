"""Tests of the memory layout and overlap of arrays. No function here reads an element."""

import os
from mmap import mmap
from types import SimpleNamespace

import numpy as np

from .._common.aliases import Array
from .._common.device import Device

# Exact overlap tests are NP-hard; after this many candidates, NumPy reports a possible overlap.
_MAX_OVERLAP_WORK = 10_000


def is_channels_last(array: Array, rank: int) -> bool:
    """Whether `array`, with `rank` spatial axes, is channels-last by PyTorch's stride rule.

    The stride of a batch of one is ignored: NumPy's ``x[None]`` sets it to zero.
    """
    sizes, strides = array.shape, array.strides
    channel_stride = min_stride = abs(strides[-rank - 1])
    if not min_stride or 0 in sizes:
        return False
    for axis in (-rank - 1, *range(-1, -rank - 1, -1)):
        if abs(strides[axis]) < min_stride:
            return False
        min_stride = abs(strides[axis]) * sizes[axis]
    if min_stride == channel_stride:
        return False
    return len(sizes) == rank + 1 or sizes[0] == 1 or bool(abs(strides[0]) >= min_stride)


def channels_are_adjacent(array: Array, rank: int) -> bool:
    """Whether the byte stride of the channel axis is smaller than that of every spatial axis."""
    sizes, strides = array.shape, array.strides
    channel_stride = abs(strides[-rank - 1])
    if sizes[-rank - 1] == 1 or not channel_stride:
        return False
    return all(sizes[axis] == 1 or channel_stride < abs(strides[axis]) for axis in range(-rank, 0))


def _make_address_view(device: Device, array: Array) -> Array:
    """Return a NumPy array with the addresses of `array`, for NumPy's overlap solver only."""
    if device.xp is np:
        return array
    interface = {
        "version": 3,
        "data": (device.get_address(array), True),
        "typestr": f"|V{array.itemsize}",
        "shape": array.shape,
        "strides": array.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _may_share_memory(first: Array, second: Array) -> bool:
    return np.may_share_memory(first, second, _MAX_OVERLAP_WORK)  # type: ignore[arg-type]


def _find_mapping(array: Array) -> tuple[mmap | None, str | None]:
    """Return the memory map that holds `array` and its file name. Each is None if not found."""
    owner, filename = array, None
    while owner is not None and not isinstance(owner, mmap):
        if isinstance(owner, np.memmap):
            filename = owner.filename
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner, filename


def _may_map_same_file(first: Array, second: Array) -> bool:
    """Whether the arrays are in two different memory maps that may map the same file."""
    first_map, first_filename = _find_mapping(first)
    if first_map is None:
        return False
    second_map, second_filename = _find_mapping(second)
    if second_map is None or second_map is first_map:
        return False
    try:
        return os.path.samefile(first_filename or "", second_filename or "")
    except OSError:  # A map has no name, or its file has since been moved or deleted.
        return True


def may_overlap(device: Device, first: Array, second: Array) -> bool:
    # An empty CuPy array has a null address, which NumPy before 2.4 treats as a missing array.
    if not (first.size and second.size):
        return False
    are_views = device.xp is np and first.base is not None and second.base is not None
    if are_views and _may_map_same_file(first, second):
        return True
    return _may_share_memory(_make_address_view(device, first), _make_address_view(device, second))


def is_same_view(device: Device, first: Array, second: Array) -> bool:
    """Whether two arrays of equal shape have the same dtype and element addresses."""
    return first is second or (
        first.dtype == second.dtype
        and first.strides == second.strides
        and device.get_address(first) == device.get_address(second)
    )


def has_internal_overlap(device: Device, array: Array) -> bool:
    if array.size == 0 or array.flags.c_contiguous:
        return False
    # Two elements with one address can be shifted until the first axis on which they differ
    # has index 0 for one of them, and all earlier axes have index 0 for both.
    subarray = _make_address_view(device, array)
    while subarray.ndim:
        if _may_share_memory(subarray[:1], subarray[1:]):
            return True
        subarray = subarray[0, ...]
    return False

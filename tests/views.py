"""Copies of an array in each memory layout that callers may pass."""

import numpy as np


def to_channels_last(array):
    if array.ndim < 3:
        return array.copy()
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def _make_strided(array, element_stride):
    """A view with `element_stride` on the last axis. The elements in between are poisoned."""
    poison = np.nan if array.dtype.kind not in "biu" else 1
    buffer = np.full((*array.shape[:-1], array.shape[-1] * element_stride + 1), poison, array.dtype)
    view = buffer[..., 1::element_stride]
    view[...] = array
    return view


def _make_unaligned(array):
    view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def _make_byteswapped(array):
    # NumPy cannot swap the bytes of a user-defined dtype, such as bfloat16.
    return array.copy() if array.dtype.kind == "V" else array.astype(array.dtype.newbyteorder())


VIEWS = {
    "contiguous": np.ndarray.copy,
    "channels_last": to_channels_last,
    "fortran": lambda array: np.array(array, order="F"),
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "every_second": lambda array: _make_strided(array, 2),
    "every_third": lambda array: _make_strided(array, 3),
    "every_fifth": lambda array: _make_strided(array, 5),
    "unaligned": _make_unaligned,
    "swapped": _make_byteswapped,
}

"""Padding and sliding windows."""

from . import _dask
from ._call import windows
from ._call.operands import is_dask
from ._common.aliases import Array, Ints, Padding, PaddingMode, PaddingSizes


def pad(
    input: Array, padding: PaddingSizes, mode: PaddingMode = "zeros", *, value: complex = 0
) -> Array:
    """Pad the trailing axes of `input`, keeping its dtype.

    Args:
        input: Any numeric or boolean array.
        padding: One item per trailing axis, in axis order, each an int or ``(before, after)``.
            This is a convolution's `padding`, not that of ``F.pad`` or ``numpy.pad``.
        mode: A convolution's `padding_mode`, or ``"constant"``; for all axes or for each.
        value: The padding value of the mode ``"constant"``.

    >>> convlib.pad([0, 1, 2, 3], [(2, 1)], "reflect")
    array([2, 1, 0, 1, 2, 3, 2])
    """
    if is_dask(input):
        return _dask.pad(input, padding, mode, value)
    return windows.pad(input, padding, mode, value)


def unpad(input: Array, padding: PaddingSizes) -> Array:
    """A view of `input` without the elements that `pad` would have added.

    >>> convlib.unpad(np.arange(7), [(2, 1)])
    array([2, 3, 4, 5])
    """
    return windows.unpad(input, padding)


def im2col(
    input: Array,
    kernel_size: Ints,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    *,
    padding_mode: PaddingMode = "zeros",
) -> Array:
    """The windows of ``(N, C, *spatial)`` as columns ``(N, C * prod(kernel_size), positions)``.

    >>> convlib.im2col([[[1, 2, 3, 4]]], 2)
    array([[[1, 2, 3],
            [2, 3, 4]]])
    """
    return windows.im2col(input, (kernel_size, stride, padding, dilation, padding_mode))


def col2im(
    columns: Array,
    output_size: Ints,
    kernel_size: Ints,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    *,
    padding_mode: PaddingMode = "zeros",
) -> Array:
    """The adjoint of `im2col`: sums the columns onto ``(N, C, *output_size)``.

    >>> convlib.col2im(np.ones((1, 2, 3)), [4], 2)
    array([[[1., 2., 2., 1.]]])
    """
    options = (kernel_size, stride, padding, dilation, padding_mode)
    return windows.col2im(columns, output_size, options)

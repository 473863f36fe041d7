"""Shape inference and validation. These functions take shapes, and allocate no array."""

from ._call import requests
from ._call.arguments import parse_groups, parse_shape
from ._call.sizes import check_filter_count, make_window_axes
from ._common.aliases import Ints, Padding, Shape, Sizes
from ._common.cache import call_cached
from .errors import ShapeError


def _parse_shapes(input_shape: Sizes, weight_shape: Sizes) -> tuple[Shape, Shape]:
    return parse_shape("input_shape", input_shape), parse_shape("weight_shape", weight_shape)


def _get_spatial_rank(name: str, shape: Shape) -> int:
    if not 3 <= len(shape) <= 5:
        raise ShapeError(
            f"{name} should have three to five dimensions, the last one to three of them "
            f"spatial, but got {name} of size {list(shape)}"
        )
    return len(shape) - 2


def _compute_conv_shape(
    input_shape: Sizes,
    weight_shape: Sizes,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
) -> Shape:
    input, weight = _parse_shapes(input_shape, weight_shape)
    rank = _get_spatial_rank("weight", weight)
    return requests.make_forward_request(
        input, weight, rank, stride, padding, dilation, groups
    ).shape


def _compute_transposed_shape(
    input_shape: Sizes,
    weight_shape: Sizes,
    stride: Ints,
    padding: Padding,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
    output_size: Ints | None,
) -> Shape:
    input, weight = _parse_shapes(input_shape, weight_shape)
    rank = _get_spatial_rank("weight", weight)
    return requests.make_transposed_request(
        input, weight, rank, stride, padding, output_padding, groups, dilation, output_size
    ).shape


def conv_out_shape(
    input_shape: Sizes,
    weight_shape: Sizes,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Shape:
    """The shape of a convolution's result. Raises the same errors as the convolution.

    >>> convlib.conv_out_shape((8, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3)
    (8, 64, 112, 112)
    """
    options = (stride, padding, dilation, groups)
    return call_cached(_compute_conv_shape, (), input_shape, weight_shape, *options)


def conv_transpose_out_shape(
    input_shape: Sizes,
    weight_shape: Sizes,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    output_size: Ints | None = None,
) -> Shape:
    """The shape of a transposed convolution's result. Raises the same errors as the convolution.

    >>> convlib.conv_transpose_out_shape((8, 16, 5, 5), (16, 4, 4, 4), stride=2, padding=1)
    (8, 4, 10, 10)
    """
    options = (stride, padding, output_padding, groups, dilation, output_size)
    return call_cached(_compute_transposed_shape, (), input_shape, weight_shape, *options)


def check_conv_args(
    input_shape: Sizes,
    weight_shape: Sizes,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
) -> None:
    """Check ranks, argument lengths and that the kernel fits a batched input, but not channels.

    >>> convlib.check_conv_args((1, 2, 4, 4), (1, 2, 2))
    Traceback (most recent call last):
    convlib.errors.ShapeError: error: invalid kernel's shape [1, 2, 2] for 2d convolution
    """
    input, weight = _parse_shapes(input_shape, weight_shape)
    rank = _get_spatial_rank("input", input)
    if len(weight) != len(input) or 0 in weight[2:]:
        raise ShapeError(f"error: invalid kernel's shape {list(weight)} for {rank}d convolution")
    make_window_axes(input[2:], weight[2:], stride, padding, dilation, "zeros")


def check_groups_args(input_shape: Sizes, weight_shape: Sizes, groups: int) -> None:
    """Check only that a batched input's channels and the weight's filters divide by `groups`.

    >>> convlib.check_groups_args((3, 3, 10, 10), (3, 3, 3, 3), 3)
    """
    input, weight = _parse_shapes(input_shape, weight_shape)
    _get_spatial_rank("input", input)
    _get_spatial_rank("weight", weight)
    groups = parse_groups(groups)
    if input[1] % groups:
        raise ShapeError(
            f"Given groups={groups}, expected input to be divisible by {groups} at dimension 1, "
            f"but got input of size {list(input)} instead"
        )
    check_filter_count(weight, groups)

"""The output-size formulas of convolution, transposed convolution and padding."""

import operator
from typing import Any

from .._common.aliases import Shape
from .._common.geometry import Axis, Geometry, Mode, compute_window_extent
from .._common.integers import ceil_div
from ..errors import ShapeError
from .arguments import (
    MODE_SPELLINGS,
    check_range,
    expand_per_axis,
    is_sequence,
    parse_axis_padding,
    parse_groups,
    parse_int,
    parse_ints,
    parse_modes,
    parse_positive_ints,
)

_PAD_SPELLINGS = MODE_SPELLINGS | {"constant": Mode.ZEROS}


def _format_sizes(sizes: Any) -> str:
    return " x ".join(map(str, sizes))


def compute_transposed_size(input_size: Any, stride: int, extent: int, total_padding: int) -> Any:
    """Return an axis's output size without `output_padding`. `input_size` may be symbolic."""
    return (input_size - 1) * stride + extent - total_padding


def _compute_same_padding(
    size: int, extent: int, stride: int, *, is_lower: bool = False
) -> tuple[int, int]:
    """Return the padding for ceil(size / stride) outputs. `is_lower` puts an odd element before."""
    total = max((ceil_div(size, stride) - 1) * stride + extent - size, 0)
    before = (total + is_lower) // 2
    return before, total - before


def _parse_padding(
    padding: Any, sizes: Shape, extents: Shape, strides: Shape
) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        return [
            parse_axis_padding(item) for item in expand_per_axis("padding", padding, len(sizes))
        ]
    strings = ["valid", "same", "same_upper", "same_lower", "causal", "full"]
    if padding not in strings:
        raise ShapeError(f"Invalid padding string {padding!r}, should be one of {strings}")
    if padding == "same" and max(strides) > 1:
        raise ShapeError(
            "padding='same' is not supported for strided convolutions, but got "
            f"stride={list(strides)}. 'same_upper' and 'same_lower' take any stride"
        )
    if padding in ("valid", "full"):
        padding_sizes = [(0, 0) if padding == "valid" else (extent - 1,) * 2 for extent in extents]
    else:
        is_lower = padding == "same_lower"
        padding_sizes = [
            _compute_same_padding(*axis, is_lower=is_lower)
            for axis in zip(sizes, extents, strides, strict=True)
        ]
        if padding == "causal":
            padding_sizes[0] = (extents[0] - 1, 0)
    return [parse_axis_padding(pair) for pair in padding_sizes]


def make_window_axes(
    sizes: Shape, taps: Shape, stride: Any, padding: Any, dilation: Any, padding_mode: Any
) -> tuple[Axis, ...]:
    """Validate the arguments of a window of `taps` that slides over `sizes`; return its axes."""
    rank = len(sizes)
    strides = parse_positive_ints("stride", stride, rank)
    dilations = parse_positive_ints("dilation", dilation, rank)
    modes = parse_modes("padding_mode", padding_mode, rank)
    extents = tuple(map(compute_window_extent, taps, dilations))
    padding_sizes = _parse_padding(padding, sizes, extents, strides)
    padded = [size + sum(pair) for size, pair in zip(sizes, padding_sizes, strict=True)]
    if any(map(operator.lt, padded, extents)):
        raise ShapeError(
            f"Calculated padded input size per channel: ({_format_sizes(padded)}). Kernel size: "
            f"({_format_sizes(extents)}). Kernel size can't be greater than actual input size"
        )
    axes = []
    for i in range(rank):
        outputs = (padded[i] - extents[i]) // strides[i] + 1
        mode = modes[i] if padded[i] > sizes[i] else Mode.ZEROS
        axes.append(
            Axis(sizes[i], outputs, taps[i], strides[i], dilations[i], padding_sizes[i][0], mode)
        )
    return tuple(axes)


def _check_ranks(name: str, rank: int, input_shape: Shape, weight_shape: Shape) -> Shape:
    """Check the ranks of both operands, and return `input_shape` with a batch axis."""
    if len(input_shape) not in (rank + 1, rank + 2):
        message = (
            f"Expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input to {name}, "
            f"but got input of size: {list(input_shape)}"
        )
        if len(input_shape) == rank:
            message += ". For one channel, add its axis: input[None]"
        raise ShapeError(message)
    if len(weight_shape) != rank + 2:
        message = (
            f"Expected {rank + 2}-dimensional weight for {name}, with two channel axes before "
            f"the kernel's, but got weight of size {list(weight_shape)}"
        )
        if len(weight_shape) == rank:
            message += ". For a kernel without channel axes, add them: weight[None, None]"
        raise ShapeError(message)
    if 0 in weight_shape[2:]:
        raise ShapeError(
            f"kernel size should be greater than zero, but got weight of size {list(weight_shape)}"
        )
    return input_shape if len(input_shape) == rank + 2 else (1, *input_shape)


def check_filter_count(weight_shape: Shape, groups: int) -> None:
    filter_count = weight_shape[0]
    if filter_count < groups or filter_count % groups:
        raise ShapeError(
            f"Given groups={groups}, expected weight to be "
            f"{'at least' if filter_count < groups else 'divisible by'} {groups} at dimension 0, "
            f"but got weight of size {list(weight_shape)} instead"
        )


def _check_channels(condition: str, shape: Shape, weight_shape: Shape, channels: int) -> None:
    if shape[1] == channels:
        return
    message = (
        f"Given {condition}, weight of size {list(weight_shape)}, expected input{list(shape)} "
        f"to have {channels} channels, but got {shape[1]} channels instead"
    )
    if shape[-1] == channels or (shape[-1] in (3, 4) and shape[1] > 16):
        message += (
            ". If the channels come last, as in an (H, W, C) image, pass "
            f"numpy.moveaxis(input, -1, {1 - len(shape)}), which copies nothing"
        )
    elif condition == "groups=1" and weight_shape[:2] == (shape[1], 1):
        message += f". To filter each channel by itself, pass groups={shape[1]}"
    raise ShapeError(message)


def check_spatial_sizes(shape: Shape) -> None:
    if 0 in shape[2:] and 0 not in shape[:2]:
        raise ShapeError(
            "Only zero batch or zero channel inputs are supported, "
            f"but got input shape: {list(shape)}"
        )


def make_conv_geometry(
    rank: int,
    input_shape: Shape,
    weight_shape: Shape,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    padding_mode: Any = "zeros",
) -> Geometry:
    shape = _check_ranks(f"conv{rank}d", rank, input_shape, weight_shape)
    groups = parse_groups(groups)
    check_filter_count(weight_shape, groups)
    _check_channels(f"groups={groups}", shape, weight_shape, weight_shape[1] * groups)
    axes = make_window_axes(shape[2:], weight_shape[2:], stride, padding, dilation, padding_mode)
    check_spatial_sizes(shape)
    return Geometry(shape[0], groups, weight_shape[1], weight_shape[0] // groups, axes)


def _parse_transposed_padding(
    padding: Any, sizes: Shape, extents: Shape, strides: Shape
) -> list[tuple[int, int]]:
    """Return the sizes cropped from each end of the full result; a negative size extends it."""
    if not isinstance(padding, str) or padding == "valid":
        return _parse_padding(padding, sizes, extents, strides)
    if padding != "same":
        raise ShapeError(
            f"Invalid padding string {padding!r}, should be 'valid' or 'same' "
            "for a transposed convolution"
        )
    padding_sizes = []
    for extent, stride in zip(extents, strides, strict=True):
        before = parse_axis_padding(_compute_same_padding(stride, extent, stride))[0]
        padding_sizes.append((before, extent - stride - before))
    return padding_sizes


def _parse_output_size(
    output_size: Any, leading: Shape, min_sizes: list[int], max_sizes: list[int]
) -> Shape:
    """Return the spatial part of `output_size`. `leading` has the batch and channel sizes."""
    rank = len(min_sizes)
    items = output_size if is_sequence(output_size) else [output_size]
    requested = tuple(parse_int("output_size", item) for item in items)
    if len(requested) not in (rank, rank + len(leading)):
        raise ShapeError(
            f"for {rank + len(leading)}D input, output_size must have {rank} or "
            f"{rank + len(leading)} elements (got {len(requested)})"
        )
    # As in PyTorch, the batch and channel sizes of a full shape are not compared.
    sizes = requested[-rank:]
    if any(
        not low <= size <= high for low, size, high in zip(min_sizes, sizes, max_sizes, strict=True)
    ):
        raise ShapeError(
            f"requested an output size of {list(sizes)}, but valid sizes range from "
            f"{min_sizes} to {max_sizes}"
        )
    return sizes


def make_transposed_geometry(
    rank: int,
    input_shape: Shape,
    weight_shape: Shape,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: Any,
    dilation: Any,
    output_size: Any = None,
) -> Geometry:
    shape = _check_ranks(f"conv_transpose{rank}d", rank, input_shape, weight_shape)
    groups = parse_groups(groups)
    if shape[1] or weight_shape[0]:
        check_filter_count(weight_shape, groups)
    _check_channels("transposed=1", shape, weight_shape, weight_shape[0])
    if shape[1] and not weight_shape[1]:
        raise ShapeError(
            "expected weight to be at least 1 at dimension 1, "
            f"but got weight of size {list(weight_shape)} instead"
        )
    check_spatial_sizes(shape)
    input_sizes, taps = shape[2:], weight_shape[2:]
    strides = parse_positive_ints("stride", stride, rank)
    dilations = parse_positive_ints("dilation", dilation, rank)
    extents = tuple(map(compute_window_extent, taps, dilations))
    padding_sizes = _parse_transposed_padding(padding, input_sizes, extents, strides)
    min_sizes = [
        compute_transposed_size(input_sizes[i], strides[i], extents[i], sum(padding_sizes[i]))
        for i in range(rank)
    ]
    output_paddings = check_range(
        "output_padding", parse_ints("output_padding", output_padding, rank), 0
    )
    if output_size is not None:
        max_sizes = [
            size + axis_stride - 1 for size, axis_stride in zip(min_sizes, strides, strict=True)
        ]
        sizes = _parse_output_size(output_size, input_shape[:-rank], min_sizes, max_sizes)
    elif any(output_paddings[i] >= max(strides[i], dilations[i]) for i in range(rank)):
        raise ShapeError(
            "output padding must be smaller than either stride or dilation, but got "
            f"output_padding={list(output_paddings)}, stride={list(strides)}, "
            f"dilation={list(dilations)}"
        )
    elif any(output_paddings) and isinstance(padding, str) and padding == "same":
        raise ShapeError("padding='same' fixes the output size, so it takes no output_padding")
    else:
        sizes = tuple(map(operator.add, min_sizes, output_paddings))
    if any(size < 1 for size in sizes):  # `min` would compare symbolic sizes with each other.
        raise ShapeError(
            f"Given input size per channel: ({_format_sizes(input_sizes)}). Calculated output "
            f"size per channel: ({_format_sizes(sizes)}). Output size is too small"
        )
    axes = tuple(
        Axis(sizes[i], input_sizes[i], taps[i], strides[i], dilations[i], padding_sizes[i][0])
        for i in range(rank)
    )
    group_inputs = weight_shape[1] if shape[1] else 0
    return Geometry(shape[0], groups, group_inputs, weight_shape[0] // groups, axes)


def derive_transposed_padding(axis: Axis) -> tuple[tuple[int, int], int, int]:
    """Return the `padding` and `output_padding` that give a transposed convolution's `axis`, and
    the output size that results from them.

    That size is less than `axis.size` only for ``padding="same"`` with an `output_size`, which can
    leave `stride` or more outputs that no tap writes.
    """
    crop_after = axis.reach - axis.pad_before - axis.size
    output_padding = min(max(-crop_after, 0), axis.stride - 1)
    output_size = axis.size + min(crop_after + output_padding, 0)
    return (axis.pad_before, max(crop_after, 0)), output_padding, output_size


def compute_unpadded_shape(shape: Shape, padding_sizes: list[tuple[int, int]]) -> Shape:
    """Return `shape` without the (before, after) `padding_sizes` of its trailing axes."""
    first_axis = len(shape) - len(padding_sizes)
    sizes = [size - sum(pair) for size, pair in zip(shape[first_axis:], padding_sizes, strict=True)]
    if min(sizes, default=0) < 0:
        raise ShapeError(
            f"padding {padding_sizes} is wider than the padded array of size {list(shape)}"
        )
    return (*shape[:first_axis], *sizes)


def make_pad_axes(
    shape: Shape, padding_sizes: list[tuple[int, int]], mode: Any
) -> tuple[Axis, ...]:
    """Return the one-tap axes that add `padding_sizes` to the trailing axes of `shape`."""
    modes = parse_modes("mode", mode, len(padding_sizes), _PAD_SPELLINGS)
    first_axis = len(shape) - len(padding_sizes)
    axes = []
    for index, (pair, axis_mode) in enumerate(zip(padding_sizes, modes, strict=True), first_axis):
        size = shape[index]
        if not size and any(pair) and axis_mode is not Mode.ZEROS:
            raise ShapeError(
                f"mode={axis_mode.name.lower()!r} cannot pad axis {index} of input with shape "
                f"{list(shape)} by {pair}: the axis has size 0"
            )
        axes.append(Axis(size, size + sum(pair), pad_before=pair[0], mode=axis_mode))
    return tuple(axes)

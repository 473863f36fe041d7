"""The convolutions. As in every deep-learning library, they are cross-correlations."""

import numpy as np

from ._call.operands import (
    as_arrays,
    compute_result_dtype,
    get_list_operand_names,
    is_dask,
    replace_dask_arrays,
)
from ._call.options import Operands
from ._call.packed import PackedWeight
from ._call.requests import check_time_major
from ._common.aliases import Activation, Array, Ints, Padding, PaddingMode, Precision
from ._convolution import OUTPUT, Convolution, ConvolutionPlan, plan_convolution
from .shapes import conv_out_shape

_TBC_AXIS_ORDERS = {"input": (1, 2, 0), "weight": (2, 1, 0), "bias": ()}


def conv1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    residual: Array | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
    precision: Precision = "auto",
    out: Array | None = None,
) -> Array:
    """Convolve signals ``(N, C, L)`` or ``(C, L)``. The arguments are those of `conv2d`.

    >>> convlib.conv1d([[1, 2, 3, 4]], [[[1, 1]]], padding="causal")
    array([[1., 3., 5., 7.]])
    """
    fields = (1, False, stride, padding, dilation, groups, padding_mode, 0, None, precision)
    operands = (input, weight, bias, residual, out)
    return plan_convolution(OUTPUT, fields, operands, activation).run(operands, alpha)


def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    residual: Array | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
    precision: Precision = "auto",
    out: Array | None = None,
) -> Array:
    """Convolve images: ``activation(conv(input, weight) + bias + alpha * residual)``.

    Args:
        input: ``(N, C, H, W)`` or ``(C, H, W)``, with any strides.
        weight: ``(out_channels, C / groups, kH, kW)``, or the `pack` of that.
        bias: ``(out_channels,)``.
        stride: The distance between windows, for all axes or for each.
        padding: An int; one item per axis, each an int or ``(before, after)``; or ``"valid"``,
            ``"same"``, ``"same_upper"``, ``"same_lower"``, ``"causal"`` or ``"full"``.
        dilation: The distance between taps, for all axes or for each.
        groups: The number of independent convolutions into which the channels are split.
        padding_mode: ``"zeros"``, ``"reflect"``, ``"replicate"``, ``"circular"`` or
            ``"symmetric"``, for all axes or for each.
        residual: An array of the result's shape, added after scaling by `alpha`.
        alpha: The scale of `residual`.
        activation: None, ``"relu"``, ``"relu6"``, ``"hardswish"``, ``"sigmoid"``, ``"tanh"``,
            ``"silu"``, ``"gelu"``, ``("leaky_relu", slope)`` or ``("clip", low, high)``.
        precision: ``"auto"``, ``"strict"`` (direct convolution only) or ``"tf32"``.
        out: Where to write the result: a view of its shape and dtype. A real result may also go to
            integers: it is rounded, ties to even, and saturated, and NaN gives 0.

    Returns:
        The result, channels-last in memory if an operand is.

    >>> convlib.conv2d(np.ones((8, 3, 32, 32)), np.ones((16, 3, 3, 3)), stride=2, padding=1).shape
    (8, 16, 16, 16)
    """
    fields = (2, False, stride, padding, dilation, groups, padding_mode, 0, None, precision)
    operands = (input, weight, bias, residual, out)
    return plan_convolution(OUTPUT, fields, operands, activation).run(operands, alpha)


def conv3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    residual: Array | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
    precision: Precision = "auto",
    out: Array | None = None,
) -> Array:
    """Convolve volumes ``(N, C, D, H, W)`` or ``(C, D, H, W)``. The arguments are `conv2d`'s.

    >>> convlib.conv3d(np.ones((1, 4, 4, 4)), np.ones((2, 1, 3, 3, 3)), padding="same").shape
    (2, 4, 4, 4)
    """
    fields = (3, False, stride, padding, dilation, groups, padding_mode, 0, None, precision)
    operands = (input, weight, bias, residual, out)
    return plan_convolution(OUTPUT, fields, operands, activation).run(operands, alpha)


def conv_transpose1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    output_size: Ints | None = None,
    residual: Array | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
    precision: Precision = "auto",
    out: Array | None = None,
) -> Array:
    """Transposed convolution of signals. The arguments are those of `conv_transpose2d`.

    >>> convlib.conv_transpose1d([[1, 2]], [[[1, 1, 1]]], stride=2)
    array([[1., 1., 3., 2., 2.]])
    """
    fields = (
        1, True, stride, padding, dilation, groups, "zeros", output_padding, output_size, precision
    )  # fmt: skip
    operands = (input, weight, bias, residual, out)
    return plan_convolution(OUTPUT, fields, operands, activation).run(operands, alpha)


def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    output_size: Ints | None = None,
    residual: Array | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
    precision: Precision = "auto",
    out: Array | None = None,
) -> Array:
    """Transposed convolution of images. Arguments not listed here are those of `conv2d`.

    Args:
        weight: ``(C, out_channels / groups, kH, kW)``.
        padding: The sizes cropped from the result: numbers as in `conv2d`, ``"valid"``, or
            ``"same"``, which gives ``input * stride`` outputs.
        output_padding: Elements added at the end of each axis, fewer than its stride or dilation.
        output_size: The result's spatial sizes or full shape. It overrides `output_padding`.

    >>> x, w = np.ones((8, 16, 5, 5)), np.ones((16, 4, 4, 4))
    >>> convlib.conv_transpose2d(x, w, stride=2, padding="same").shape
    (8, 4, 10, 10)
    """
    fields = (
        2, True, stride, padding, dilation, groups, "zeros", output_padding, output_size, precision
    )  # fmt: skip
    operands = (input, weight, bias, residual, out)
    return plan_convolution(OUTPUT, fields, operands, activation).run(operands, alpha)


def conv_transpose3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    output_size: Ints | None = None,
    residual: Array | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
    precision: Precision = "auto",
    out: Array | None = None,
) -> Array:
    """Transposed convolution of volumes. The arguments are those of `conv_transpose2d`.

    >>> convlib.conv_transpose3d(np.ones((2, 3, 3, 3)), np.ones((2, 1, 2, 2, 2)), stride=2).shape
    (1, 6, 6, 6)
    """
    fields = (
        3, True, stride, padding, dilation, groups, "zeros", output_padding, output_size, precision
    )  # fmt: skip
    operands = (input, weight, bias, residual, out)
    return plan_convolution(OUTPUT, fields, operands, activation).run(operands, alpha)


def conv_tbc(input: Array, weight: Array, bias: Array | None = None, pad: int = 0) -> Array:
    """Convolve ``(time, batch, in)`` with ``(k, in, out)``, giving ``(time, batch, out)``.

    It is `conv1d` on ``input.transpose(1, 2, 0)`` and ``weight.transpose(2, 1, 0)``, and its
    gradients are `conv1d`'s on those views.

    >>> convlib.conv_tbc(np.ones((10, 4, 2)), np.ones((3, 2, 6)), pad=1).shape
    (10, 4, 6)
    """
    plan, operands, result = _plan_time_major(input, weight, bias, pad)
    channels_first = plan.run(operands)
    return channels_first.transpose(2, 0, 1) if result is None else result


def _plan_time_major(
    input: Array, weight: Array, bias: Array | None, pad: int
) -> tuple[ConvolutionPlan, Operands, Array | None]:
    """Plan `conv_tbc` as `conv1d` on transposed views.

    Returns the plan, its operands, and the array of which their `out` is a view (None for Dask).
    """
    raw_operands = {"input": input, "weight": weight} | ({} if bias is None else {"bias": bias})
    if isinstance(weight, PackedWeight):
        raw_operands["weight"] = weight._values
    device, arrays = as_arrays(replace_dask_arrays(raw_operands))
    check_time_major(arrays["input"].shape, arrays["weight"].shape)
    dask_arrays = {name: value for name, value in raw_operands.items() if is_dask(value)}
    views = {
        name: array.transpose(*_TBC_AXIS_ORDERS[name])
        for name, array in (arrays | dask_arrays).items()
    }
    batch, channels, time = conv_out_shape(views["input"].shape, views["weight"].shape, padding=pad)
    # Lists stay lists, so that they still adopt the other operands' precision.
    for name in get_list_operand_names(raw_operands):
        views[name] = np.asarray(raw_operands[name]).transpose(*_TBC_AXIS_ORDERS[name]).tolist()
    if isinstance(weight, PackedWeight):
        views["weight"] = weight._wrap_view(views["weight"])
    result = out = None
    if not dask_arrays:
        result = device.empty(
            (time, batch, channels), compute_result_dtype(raw_operands, arrays)[0], False
        )
        out = result.transpose(1, 2, 0)
    operands = (views["input"], views["weight"], views.get("bias"), None, out)
    return plan_convolution(OUTPUT, Convolution(1, False, padding=pad), operands), operands, result

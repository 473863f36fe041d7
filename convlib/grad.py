"""Gradients: each is the exact adjoint of its convolution, or of `convlib.pad`.

They take the convolution's arguments, and exclude its fused activation: multiply
`grad_output` by its derivative first, which for ReLU is ``y > 0``. Complex operands are conjugated
as PyTorch does. ``accumulate=True`` adds the gradient to `out`.
"""

from . import _dask
from ._call import bias, windows
from ._call.arguments import check_accumulate
from ._call.checks import Operation
from ._call.operands import is_dask
from ._call.options import ConvolutionFields
from ._common.aliases import Array, Ints, Padding, PaddingMode, PaddingSizes, Precision, Sizes
from ._convolution import (
    INPUT_GRADIENT,
    TRANSPOSED_WEIGHT_GRADIENT,
    WEIGHT_GRADIENT,
    plan_convolution,
)
from ._ops.gradients import add as add
from ._ops.gradients import converting_relu as converting_relu
from ._ops.gradients import matmul as matmul


def _compute_gradient(
    operation: Operation,
    fields: ConvolutionFields,
    shape: Sizes,
    first: Array,
    second: Array,
    out: Array | None,
    accumulate: bool,
) -> Array:
    if accumulate:
        check_accumulate(out, accumulate)
    operands = (first, second, None, out if accumulate else None, out)
    return plan_convolution(operation, fields, operands, None, shape).run(operands)


def _compute_bias_gradient(
    rank: int, grad_output: Array, out: Array | None, accumulate: bool
) -> Array:
    check_accumulate(out, accumulate)
    if is_dask(grad_output):
        return _dask.compute_bias_gradient(rank, grad_output, out)
    return bias.compute_bias_gradient(rank, grad_output, out, accumulate)


def conv1d_input(
    input_size: Sizes,
    weight: Array,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    precision: Precision = "auto",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The input gradient of `convlib.conv1d`, whose shape is `input_size`.

    >>> weight, grad_output = np.ones((4, 2, 3)), np.ones((1, 4, 3))
    >>> convlib.grad.conv1d_input((1, 2, 5), weight, grad_output).shape
    (1, 2, 5)
    """
    fields = (1, False, stride, padding, dilation, groups, padding_mode, 0, None, precision)
    return _compute_gradient(
        INPUT_GRADIENT, fields, input_size, grad_output, weight, out, accumulate
    )


def conv1d_weight(
    input: Array,
    weight_size: Sizes,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    precision: Precision = "auto",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The weight gradient of `convlib.conv1d`, whose shape is `weight_size`.

    >>> input, grad_output = np.ones((1, 2, 5)), np.ones((1, 4, 3))
    >>> convlib.grad.conv1d_weight(input, (4, 2, 3), grad_output).shape
    (4, 2, 3)
    """
    fields = (1, False, stride, padding, dilation, groups, padding_mode, 0, None, precision)
    return _compute_gradient(
        WEIGHT_GRADIENT, fields, weight_size, input, grad_output, out, accumulate
    )


def conv2d_input(
    input_size: Sizes,
    weight: Array,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    precision: Precision = "auto",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The input gradient of `convlib.conv2d`, whose shape is `input_size`.

    >>> weight, grad_output = np.ones((4, 2, 3, 3)), np.ones((1, 4, 3, 3))
    >>> convlib.grad.conv2d_input((1, 2, 5, 5), weight, grad_output).shape
    (1, 2, 5, 5)
    """
    fields = (2, False, stride, padding, dilation, groups, padding_mode, 0, None, precision)
    return _compute_gradient(
        INPUT_GRADIENT, fields, input_size, grad_output, weight, out, accumulate
    )


def conv2d_weight(
    input: Array,
    weight_size: Sizes,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    precision: Precision = "auto",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The weight gradient of `convlib.conv2d`, whose shape is `weight_size`.

    >>> input, grad_output = np.ones((1, 2, 5, 5)), np.ones((1, 4, 3, 3))
    >>> convlib.grad.conv2d_weight(input, (4, 2, 3, 3), grad_output).shape
    (4, 2, 3, 3)
    """
    fields = (2, False, stride, padding, dilation, groups, padding_mode, 0, None, precision)
    return _compute_gradient(
        WEIGHT_GRADIENT, fields, weight_size, input, grad_output, out, accumulate
    )


def conv3d_input(
    input_size: Sizes,
    weight: Array,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    precision: Precision = "auto",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The input gradient of `convlib.conv3d`, whose shape is `input_size`.

    >>> weight, grad_output = np.ones((4, 2, 3, 3, 3)), np.ones((1, 4, 3, 3, 3))
    >>> convlib.grad.conv3d_input((1, 2, 5, 5, 5), weight, grad_output).shape
    (1, 2, 5, 5, 5)
    """
    fields = (3, False, stride, padding, dilation, groups, padding_mode, 0, None, precision)
    return _compute_gradient(
        INPUT_GRADIENT, fields, input_size, grad_output, weight, out, accumulate
    )


def conv3d_weight(
    input: Array,
    weight_size: Sizes,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    precision: Precision = "auto",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The weight gradient of `convlib.conv3d`, whose shape is `weight_size`.

    >>> input, grad_output = np.ones((1, 2, 5, 5, 5)), np.ones((1, 4, 3, 3, 3))
    >>> convlib.grad.conv3d_weight(input, (4, 2, 3, 3, 3), grad_output).shape
    (4, 2, 3, 3, 3)
    """
    fields = (3, False, stride, padding, dilation, groups, padding_mode, 0, None, precision)
    return _compute_gradient(
        WEIGHT_GRADIENT, fields, weight_size, input, grad_output, out, accumulate
    )


def conv_transpose1d_input(
    input_size: Sizes,
    weight: Array,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    precision: Precision = "auto",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The input gradient of `convlib.conv_transpose1d`, whose shape is `input_size`.

    >>> weight, grad_output = np.ones((2, 4, 3)), np.ones((1, 4, 7))
    >>> convlib.grad.conv_transpose1d_input((1, 2, 5), weight, grad_output).shape
    (1, 2, 5)
    """
    fields = (1, True, stride, padding, dilation, groups, "zeros", output_padding, None, precision)
    return _compute_gradient(
        INPUT_GRADIENT, fields, input_size, grad_output, weight, out, accumulate
    )


def conv_transpose1d_weight(
    input: Array,
    weight_size: Sizes,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    precision: Precision = "auto",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The weight gradient of `convlib.conv_transpose1d`, whose shape is `weight_size`.

    >>> input, grad_output = np.ones((1, 2, 5)), np.ones((1, 4, 7))
    >>> convlib.grad.conv_transpose1d_weight(input, (2, 4, 3), grad_output).shape
    (2, 4, 3)
    """
    fields = (1, True, stride, padding, dilation, groups, "zeros", output_padding, None, precision)
    return _compute_gradient(
        TRANSPOSED_WEIGHT_GRADIENT, fields, weight_size, grad_output, input, out, accumulate
    )


def conv_transpose2d_input(
    input_size: Sizes,
    weight: Array,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    precision: Precision = "auto",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The input gradient of `convlib.conv_transpose2d`, whose shape is `input_size`.

    >>> weight, grad_output = np.ones((2, 4, 3, 3)), np.ones((1, 4, 7, 7))
    >>> convlib.grad.conv_transpose2d_input((1, 2, 5, 5), weight, grad_output).shape
    (1, 2, 5, 5)
    """
    fields = (2, True, stride, padding, dilation, groups, "zeros", output_padding, None, precision)
    return _compute_gradient(
        INPUT_GRADIENT, fields, input_size, grad_output, weight, out, accumulate
    )


def conv_transpose2d_weight(
    input: Array,
    weight_size: Sizes,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    precision: Precision = "auto",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The weight gradient of `convlib.conv_transpose2d`, whose shape is `weight_size`.

    >>> input, grad_output = np.ones((1, 2, 5, 5)), np.ones((1, 4, 7, 7))
    >>> convlib.grad.conv_transpose2d_weight(input, (2, 4, 3, 3), grad_output).shape
    (2, 4, 3, 3)
    """
    fields = (2, True, stride, padding, dilation, groups, "zeros", output_padding, None, precision)
    return _compute_gradient(
        TRANSPOSED_WEIGHT_GRADIENT, fields, weight_size, grad_output, input, out, accumulate
    )


def conv_transpose3d_input(
    input_size: Sizes,
    weight: Array,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    precision: Precision = "auto",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The input gradient of `convlib.conv_transpose3d`, whose shape is `input_size`.

    >>> weight, grad_output = np.ones((2, 4, 3, 3, 3)), np.ones((1, 4, 7, 7, 7))
    >>> convlib.grad.conv_transpose3d_input((1, 2, 5, 5, 5), weight, grad_output).shape
    (1, 2, 5, 5, 5)
    """
    fields = (3, True, stride, padding, dilation, groups, "zeros", output_padding, None, precision)
    return _compute_gradient(
        INPUT_GRADIENT, fields, input_size, grad_output, weight, out, accumulate
    )


def conv_transpose3d_weight(
    input: Array,
    weight_size: Sizes,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    precision: Precision = "auto",
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The weight gradient of `convlib.conv_transpose3d`, whose shape is `weight_size`.

    >>> input, grad_output = np.ones((1, 2, 5, 5, 5)), np.ones((1, 4, 7, 7, 7))
    >>> convlib.grad.conv_transpose3d_weight(input, (2, 4, 3, 3, 3), grad_output).shape
    (2, 4, 3, 3, 3)
    """
    fields = (3, True, stride, padding, dilation, groups, "zeros", output_padding, None, precision)
    return _compute_gradient(
        TRANSPOSED_WEIGHT_GRADIENT, fields, weight_size, grad_output, input, out, accumulate
    )


def conv1d_bias(grad_output: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """The bias gradient of `convlib.conv1d` or `convlib.conv_transpose1d`.

    >>> convlib.grad.conv1d_bias(np.ones((1, 2, 3))).tolist()
    [3.0, 3.0]
    """
    return _compute_bias_gradient(1, grad_output, out, accumulate)


def conv2d_bias(grad_output: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """The bias gradient of `convlib.conv2d` or `convlib.conv_transpose2d`.

    >>> convlib.grad.conv2d_bias(np.ones((1, 2, 3, 3))).tolist()
    [9.0, 9.0]
    """
    return _compute_bias_gradient(2, grad_output, out, accumulate)


def conv3d_bias(grad_output: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """The bias gradient of `convlib.conv3d` or `convlib.conv_transpose3d`.

    >>> convlib.grad.conv3d_bias(np.ones((1, 2, 3, 3, 3))).tolist()
    [27.0, 27.0]
    """
    return _compute_bias_gradient(3, grad_output, out, accumulate)


def pad(grad_output: Array, padding: PaddingSizes, mode: PaddingMode = "zeros") -> Array:
    """The gradient of `convlib.pad`: each padding element is added to its source element.

    >>> convlib.grad.pad(np.ones(6), [(2, 1)], "replicate")
    array([3., 1., 2.])
    """
    if is_dask(grad_output):
        return _dask.fold_padding(grad_output, padding, mode)
    return windows.fold_padding(grad_output, padding, mode)

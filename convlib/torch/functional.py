"""Convolutions on tensors. Each takes the arguments of the `convlib` function, except `out`."""

from torch import Tensor

from .._call.requests import check_time_major
from .._common.aliases import Activation, Ints, Padding, PaddingMode, Precision
from .._convolution import Convolution
from ._dispatch import check_tensors, dispatch_convolution
from ._passes import ConvolutionPass


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
    precision: Precision = "auto",
) -> Tensor:
    """Compute `convlib.conv1d` on tensors, with autograd.

    >>> convlib.torch.conv1d(torch.ones(2, 8), torch.ones(4, 2, 3), padding="causal").shape
    torch.Size([4, 8])
    """
    convolution = Convolution(
        1, False, stride, padding, dilation, groups, padding_mode, 0, None, precision
    )
    conv_pass = ConvolutionPass(convolution, alpha=alpha, activation=activation)
    return dispatch_convolution(conv_pass, (input, weight, bias, residual))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
    precision: Precision = "auto",
) -> Tensor:
    """Compute `convlib.conv2d` on tensors, with autograd.

    >>> convlib.torch.conv2d(torch.ones(1, 2, 8, 8), torch.ones(4, 2, 3, 3), stride=2).shape
    torch.Size([1, 4, 3, 3])
    """
    convolution = Convolution(
        2, False, stride, padding, dilation, groups, padding_mode, 0, None, precision
    )
    conv_pass = ConvolutionPass(convolution, alpha=alpha, activation=activation)
    return dispatch_convolution(conv_pass, (input, weight, bias, residual))


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
    precision: Precision = "auto",
) -> Tensor:
    """Compute `convlib.conv3d` on tensors, with autograd.

    >>> convlib.torch.conv3d(torch.ones(2, 4, 4, 4), torch.ones(1, 2, 3, 3, 3)).shape
    torch.Size([1, 2, 2, 2])
    """
    convolution = Convolution(
        3, False, stride, padding, dilation, groups, padding_mode, 0, None, precision
    )
    conv_pass = ConvolutionPass(convolution, alpha=alpha, activation=activation)
    return dispatch_convolution(conv_pass, (input, weight, bias, residual))


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    output_size: Ints | None = None,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
    precision: Precision = "auto",
) -> Tensor:
    """Compute `convlib.conv_transpose1d` on tensors, with autograd.

    >>> convlib.torch.conv_transpose1d(torch.ones(2, 8), torch.ones(2, 4, 2), stride=2).shape
    torch.Size([4, 16])
    """
    convolution = Convolution(
        1, True, stride, padding, dilation, groups, "zeros", output_padding, output_size, precision
    )
    conv_pass = ConvolutionPass(convolution, alpha=alpha, activation=activation)
    return dispatch_convolution(conv_pass, (input, weight, bias, residual))


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    output_size: Ints | None = None,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
    precision: Precision = "auto",
) -> Tensor:
    """Compute `convlib.conv_transpose2d` on tensors, with autograd.

    >>> convlib.torch.conv_transpose2d(torch.ones(2, 4, 4), torch.ones(2, 1, 3, 3)).shape
    torch.Size([1, 6, 6])
    """
    convolution = Convolution(
        2, True, stride, padding, dilation, groups, "zeros", output_padding, output_size, precision
    )
    conv_pass = ConvolutionPass(convolution, alpha=alpha, activation=activation)
    return dispatch_convolution(conv_pass, (input, weight, bias, residual))


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    output_size: Ints | None = None,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    activation: Activation = None,
    precision: Precision = "auto",
) -> Tensor:
    """Compute `convlib.conv_transpose3d` on tensors, with autograd.

    >>> convlib.torch.conv_transpose3d(torch.ones(2, 1, 1, 1), torch.ones(2, 1, 2, 2, 2)).shape
    torch.Size([1, 2, 2, 2])
    """
    convolution = Convolution(
        3, True, stride, padding, dilation, groups, "zeros", output_padding, output_size, precision
    )
    conv_pass = ConvolutionPass(convolution, alpha=alpha, activation=activation)
    return dispatch_convolution(conv_pass, (input, weight, bias, residual))


def conv_tbc(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    pad: int = 0,
    *,
    precision: Precision = "auto",
) -> Tensor:
    """Compute `convlib.conv_tbc` on tensors, with autograd.

    >>> convlib.torch.conv_tbc(torch.ones(10, 4, 2), torch.ones(3, 2, 6), pad=1).shape
    torch.Size([10, 4, 6])
    """
    check_tensors((input, weight))
    check_time_major(input.shape, weight.shape)
    conv_pass = ConvolutionPass(
        Convolution(1, False, 1, pad, 1, 1, precision=precision), time_major=True
    )
    views = (input.permute(1, 2, 0), weight.permute(2, 1, 0), bias, None)
    return dispatch_convolution(conv_pass, views).permute(2, 0, 1)

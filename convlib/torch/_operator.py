"""The operator ``convlib::convolution``, through which PyTorch's transforms see every pass."""

from math import prod
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .._call.arguments import (
    expand_per_axis,
    is_sequence,
    parse_axis_padding,
    parse_groups,
    parse_int,
    parse_ints,
    parse_modes,
    parse_real,
)
from .._common.aliases import Precision
from .._convolution import Convolution
from ._activations import split_activation
from ._passes import ConvolutionPass, infer_result_spec, run_pass
from ._untraced import disable_tracing

# Exported and traced programs store this schema: add only arguments with defaults, at the end.
LIBRARY: Any = torch.library.Library("convlib", "DEF")  # type: ignore[no-untyped-call]
LIBRARY.define(
    "convolution(Tensor first, Tensor second, Tensor? bias, Tensor? residual, str result, "
    "SymInt[]? size, float alpha, str? activation, bool time_major, bool transposed, int[] stride, "
    "int[] widths, str? padding_word, int[] dilation, int groups, str padding_modes, "
    "int[] output_padding, SymInt[]? output_size, str precision, SymInt[]? strides=None, "
    "float[]? activation_parameters=None) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
OPERATOR = torch.ops.convlib.convolution.default


def call_operator(conv_pass: ConvolutionPass, tensors: Any) -> Tensor:
    """Run a pass through PyTorch's dispatcher."""
    rank, transposed, stride, padding, dilation, groups, mode = conv_pass.convolution[:7]
    output_padding, output_size, precision = conv_pass.convolution[7:]
    padding_word = padding if isinstance(padding, str) else None
    axis_paddings = [] if padding_word is not None else expand_per_axis("padding", padding, rank)
    activation, *parameters = split_activation(conv_pass.activation)
    result: Tensor = OPERATOR(
        *tensors,
        conv_pass.result_role,
        conv_pass.result_shape,
        parse_real("alpha", conv_pass.alpha),
        activation,
        conv_pass.time_major,
        transposed,
        parse_ints("stride", stride, rank),
        [width for axis_padding in axis_paddings for width in parse_axis_padding(axis_padding)],
        padding_word,
        parse_ints("dilation", dilation, rank),
        parse_groups(groups),
        ",".join([item.name.lower() for item in parse_modes("padding_mode", mode, rank)]),
        parse_ints("output_padding", output_padding, rank),
        None if output_size is None else _parse_output_size(output_size),
        precision,
        conv_pass.primal_strides,
        parameters or None,
    )
    return result


def _parse_output_size(output_size: Any) -> list[Any]:
    # A symbolic size, and the tensor that represents a size in a trace, are passed unchanged.
    return [
        size if isinstance(size, (torch.SymInt, Tensor)) else parse_int("output_size", size)
        for size in (output_size if is_sequence(output_size) else [output_size])
    ]


def unpack_arguments(arguments: Any) -> tuple[ConvolutionPass, Any]:
    """Convert the operator's `arguments` to a pass and its tensors, inverting `call_operator`."""
    result_role, result_shape, alpha, activation, time_major, transposed = arguments[4:10]
    stride, widths, padding_word, dilation, groups, modes = arguments[10:16]
    output_padding, output_size, precision = arguments[16:19]
    # The dispatcher omits trailing defaults.
    primal_strides, parameters = (*arguments[19:], None, None)[:2]
    padding = (
        list(zip(widths[::2], widths[1::2], strict=True)) if padding_word is None else padding_word
    )
    convolution = Convolution(
        len(stride), transposed, stride, padding, dilation, groups, modes.split(","),
        output_padding, output_size, cast(Precision, precision),
    )  # fmt: skip
    result_shape = result_shape and tuple(result_shape)
    primal_strides = primal_strides and tuple(primal_strides)
    activation = (activation, *parameters) if parameters else activation
    conv_pass = ConvolutionPass(
        convolution, result_role, result_shape, primal_strides, time_major, alpha, activation
    )
    return conv_pass, arguments[:4]


def _run_kernel(*arguments: Any) -> Tensor:
    return run_pass(*unpack_arguments(arguments))


def _run_fake_kernel(*arguments: Any) -> Tensor:
    return infer_result_spec(*unpack_arguments(arguments)).allocate()


def _count_flops(*shapes: Any, out_shape: Any) -> Any:
    """Count as PyTorch does. `FlopCounterMode` passes shapes in place of the tensors."""
    conv_pass, operands = unpack_arguments(shapes)
    shapes_by_role = dict(zip(conv_pass.operand_roles, operands, strict=True))
    shapes_by_role[conv_pass.result_role] = out_shape
    image_shape = shapes_by_role["input" if conv_pass.convolution.transposed else "output"]
    return 2 * prod(image_shape) * prod(shapes_by_role["weight"][1:])


LIBRARY.impl(OPERATOR, disable_tracing(_run_kernel), "CPU")
LIBRARY.impl(OPERATOR, disable_tracing(_run_kernel), "CUDA")
torch.library.register_fake(OPERATOR, _run_fake_kernel, lib=LIBRARY)
register_flop_formula(torch.ops.convlib.convolution)(_count_flops)

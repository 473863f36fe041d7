"""The operator's autograd rule. Each pass is bilinear, so its derivatives are other passes.

``torch.library.register_autograd`` would drop forward-mode tangents and fail under ``torch.func``.
A single-level function at the Autograd key behaves like the rule of a built-in operator: every
transform calls it once for its own level, in eager and in compiled code.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _private
from ._activations import apply_activation, multiply_by_derivative, needs_preactivation
from ._operator import LIBRARY, OPERATOR, call_operator, unpack_arguments
from ._passes import OPERAND_ROLES, ConvolutionPass, compute_bias_gradient, run_pass
from ._untraced import disable_tracing


def _get_requested_roles(ctx: Any) -> set[str]:
    """Return the roles of the operands whose gradients the running backward pass needs."""
    edges = zip(ctx.is_complex, ctx.next_functions, strict=True)
    return {
        role for role, (node, _) in edges if node is not None and _private.will_execute_node(node)
    }


def _unpack_dual(tensor: Tensor) -> Any:
    return forward_ad.unpack_dual(tensor, level=0)  # type: ignore[no-untyped-call]


def _run_adjoint(conv_pass: ConvolutionPass, tensors: Any) -> Tensor:
    if _private.may_skip_dispatcher(tensors):
        return run_with_autograd(conv_pass, tensors)
    return call_operator(conv_pass, tensors)


class ConvlibConvolution(_private.SingleLevelFunction):
    """The autograd function of one pass.

    Its arguments are the four tensors, the `ConvolutionPass`, and `modes`: the caller's
    `get_autograd_modes()`, or None if the call bypasses the dispatcher.
    """

    apply: ClassVar[Callable[..., Tensor]]

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        *tensors, conv_pass, modes = inputs
        if modes is None:
            return run_pass(conv_pass, tensors)
        # Autograd disables both modes in `forward`, but lower transforms need the caller's.
        with _private.bypass_autograd(modes):
            return call_operator(conv_pass, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        first, second, bias, residual, ctx.conv_pass, _ = inputs
        role_pairs = zip(ctx.conv_pass.operand_roles, (first, second, bias, residual), strict=True)
        ctx.is_complex = {
            role: tensor.is_complex() for role, tensor in role_pairs if tensor is not None
        }
        ctx.bias_shape = bias if bias is None else bias.shape
        ctx.set_materialize_grads(False)
        # These are the tensors that PyTorch's convolution saves, because checkpointing may
        # recompute the layer with PyTorch's convolution.
        ctx.save_for_backward(first, second, output if ctx.conv_pass.activation else None)
        ctx.save_for_forward(first, second, output)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        (grad_output,) = grad_outputs
        if grad_output is None:
            return (None,) * 6
        conv_pass: ConvolutionPass = ctx.conv_pass
        first, second, output = ctx.saved_tensors
        grad_output = multiply_by_derivative(conv_pass.activation, grad_output, output)
        roles, requested_roles = conv_pass.operand_roles, _get_requested_roles(ctx)
        tensors_by_role = {roles[0]: first, roles[1]: second, conv_pass.result_role: grad_output}
        gradients = {}
        for role in roles[:2]:
            if role in requested_roles:
                primal = tensors_by_role[role]
                shape, strides = (
                    (None, None) if role == "output" else (primal.shape, primal.stride())
                )
                adjoint_pass = ConvolutionPass(
                    conv_pass.convolution, role, shape, strides, conv_pass.time_major
                )
                operands = [tensors_by_role[operand] for operand in OPERAND_ROLES[role]]
                gradients[role] = _run_adjoint(adjoint_pass, (*operands, None, None))
        if "bias" in requested_roles:
            # An input with zero channels gives an output with zero channels, for any bias size.
            has_channels = grad_output.shape[-conv_pass.convolution.rank - 1]
            gradients["bias"] = (
                compute_bias_gradient(grad_output, conv_pass.convolution.rank)
                if has_channels
                else grad_output.new_zeros(ctx.bias_shape)
            )
        if "residual" in requested_roles:
            gradients["residual"] = (
                grad_output if conv_pass.alpha == 1 else conv_pass.alpha * grad_output
            )
        if grad_output.is_complex():
            gradients |= {
                role: gradient.real
                for role, gradient in gradients.items()
                if not ctx.is_complex[role]
            }
        return (*[gradients.get(role) for role in roles], None, None)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        conv_pass: ConvolutionPass = ctx.conv_pass
        linear_pass = conv_pass._replace(activation=None)
        first_tangent, second_tangent, bias_tangent, residual_tangent = tangents[:4]
        # Autograd disables forward mode in `jvp`, which would silently zero nested derivatives.
        with _private.set_forward_mode(True):
            first, second, output = [_unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
            tangent = torch.zeros_like(output)
            if first_tangent is not None:
                tangent = tangent + call_operator(linear_pass, (first_tangent, second, None, None))
            if second_tangent is not None:
                tangent = tangent + call_operator(linear_pass, (first, second_tangent, None, None))
            if bias_tangent is not None and output.numel():
                tangent = tangent + bias_tangent[(..., *[None] * conv_pass.convolution.rank)]
            if residual_tangent is not None:
                tangent = tangent + conv_pass.alpha * residual_tangent
            return multiply_by_derivative(conv_pass.activation, tangent, output)


def _needs_gradient(tensors: Any) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _must_unfuse_activation(conv_pass: ConvolutionPass, tensors: Any) -> bool:
    """Return whether the activation must run separately so that its derivative is available."""
    if not needs_preactivation(conv_pass.activation):
        return False
    operands = [tensor for tensor in tensors if tensor is not None]
    if any(tensor.is_complex() for tensor in operands):
        return False  # The fused call raises the error for complex operands.
    return _needs_gradient(operands) or any(
        _unpack_dual(tensor).tangent is not None for tensor in operands
    )


@disable_tracing
def _record_in_graph(
    conv_pass: ConvolutionPass, tensors: Any, modes: tuple[bool, bool] | None
) -> Tensor:
    if _must_unfuse_activation(conv_pass, tensors):
        preactivation = _record_in_graph(conv_pass._replace(activation=None), tensors, modes)
        return apply_activation(conv_pass.activation, preactivation)
    return ConvlibConvolution.apply(*tensors, conv_pass, modes)


def run_with_autograd(conv_pass: ConvolutionPass, tensors: Any) -> Tensor:
    """Run a pass without the dispatcher. `tensors` must satisfy `may_skip_dispatcher`."""
    if _needs_gradient(tensors):
        return _record_in_graph(conv_pass, tensors, None)
    return run_pass(conv_pass, tensors)


@disable_tracing
def _run_autograd_kernel(*arguments: Any) -> Tensor:
    with _private.enable_single_level_autograd_function():
        return _record_in_graph(*unpack_arguments(arguments), _private.get_autograd_modes())


LIBRARY.impl(OPERATOR, _run_autograd_kernel, "Autograd")

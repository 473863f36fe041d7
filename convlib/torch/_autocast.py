"""Autocast of the operands, by the rules that PyTorch applies to its built-in convolutions."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._operator import LIBRARY, OPERATOR
from ._private import is_eager
from ._untraced import disable_tracing


def _get_cached_cast(parameter: Tensor) -> Tensor:
    """Return autocast's cached copy of `parameter`, so that repeated calls save only one copy.

    Only built-in operators can access that cache. This function calls a cheap one, `prelu`, and
    intercepts the tensor that it saves for the backward pass.
    """
    saved_tensors: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, lambda tensor: tensor):
        torch.prelu(parameter, parameter.new_ones(1))
    return next(tensor for tensor in saved_tensors if tensor.requires_grad)


def _cast_operand(tensor: Any, is_weight: bool) -> Any:
    if tensor is None or not tensor.is_floating_point() or tensor.dtype is torch.float64:
        return tensor
    device = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else None
    if not device or not torch.is_autocast_enabled(device):
        return tensor
    is_trainable = is_weight and tensor.requires_grad and torch.is_grad_enabled()
    if is_trainable and tensor.dtype is torch.float32 and tensor.is_leaf and is_eager((tensor,)):
        return _get_cached_cast(tensor)
    return tensor.to(torch.get_autocast_dtype(device))


def autocast_operands(tensors: Any) -> Any:
    """Cast ``(input, weight, bias, residual)`` to the autocast dtype if autocast is enabled."""
    if not torch.is_autocast_enabled("cpu" if tensors[0].is_cpu else "cuda"):
        return tensors
    return [_cast_operand(tensor, index == 1) for index, tensor in enumerate(tensors)]


def _run_autocast_kernel(device: str, *arguments: Any) -> Any:
    """Implement the operator's Autocast key, so that captured programs follow autocast too."""
    tensors = autocast_operands(arguments[:4]) if arguments[4] == "output" else arguments[:4]
    with torch.autocast(device, enabled=False):
        return OPERATOR(*tensors, *arguments[4:])


LIBRARY.impl(OPERATOR, disable_tracing(partial(_run_autocast_kernel, "cpu")), "AutocastCPU")
LIBRARY.impl(OPERATOR, disable_tracing(partial(_run_autocast_kernel, "cuda")), "AutocastCUDA")

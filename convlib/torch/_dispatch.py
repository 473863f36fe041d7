"""Routing of a public call: directly to the kernels, or through PyTorch's dispatcher."""

from typing import Any

from torch import Tensor
from torch.overrides import has_torch_function

from . import _batching  # noqa: F401 - it registers the operator's rule
from ._autocast import autocast_operands
from ._derivatives import run_with_autograd
from ._operator import call_operator
from ._passes import ConvolutionPass
from ._private import may_skip_dispatcher


def check_tensors(tensors: Any) -> None:
    """Check the types of ``(input, weight, bias, residual)``. The last two may be None."""
    for index, tensor in enumerate(tensors):
        if not (
            isinstance(tensor, Tensor)
            or (index > 1 if tensor is None else has_torch_function((tensor,)))
        ):
            name = ("input", "weight", "bias", "residual")[index]
            raise TypeError(f"argument '{name}' must be a Tensor, not {type(tensor).__name__}")


def dispatch_convolution(conv_pass: ConvolutionPass, tensors: Any) -> Tensor:
    """Compute the result of a public call from ``tensors = (input, weight, bias, residual)``."""
    check_tensors(tensors)
    if may_skip_dispatcher(tensors):
        return run_with_autograd(conv_pass, autocast_operands(tensors))
    return call_operator(conv_pass, tensors)

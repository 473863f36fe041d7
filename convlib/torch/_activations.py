"""PyTorch's equivalents of the fused activations, and their derivatives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._call.arguments import parse_activation
from .._common.aliases import Activation

_aten: Any = torch.ops.aten

# PyTorch's backward functions that take (gradient, activation output, *parameters).
_BACKWARD_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "relu": lambda gradient, result: _aten.threshold_backward(gradient, result, 0),
    "relu6": lambda gradient, result: _aten.hardtanh_backward(gradient, result, 0, 6),
    "sigmoid": _aten.sigmoid_backward,
    "tanh": _aten.tanh_backward,
    "leaky_relu": lambda *arguments: _aten.leaky_relu_backward(*arguments, True),
}


def split_activation(activation: Activation) -> tuple[Any, ...]:
    """Validate `activation`, and return ``(name, *parameters)`` with float parameters."""
    parse_activation(activation)
    if activation is None or isinstance(activation, str):
        return (activation,)
    return (activation[0], *map(float, activation[1:]))


def needs_preactivation(activation: Activation) -> bool:
    """Return whether the derivative needs the activation's input, which a fused call discards."""
    name, *parameters = split_activation(activation)
    return name is not None and (
        name not in _BACKWARD_FUNCTIONS or any(value < 0 for value in parameters)
    )


def apply_activation(activation: Activation, tensor: Tensor) -> Tensor:
    name, *parameters = split_activation(activation)
    result: Tensor = (torch.clamp if name == "clip" else getattr(functional, name))(
        tensor, *parameters
    )
    return result


def multiply_by_derivative(activation: Activation, gradient: Tensor, result: Tensor) -> Tensor:
    """Multiply `gradient` by the activation's derivative, computed from its output `result`."""
    name, *parameters = split_activation(activation)
    return gradient if name is None else _BACKWARD_FUNCTIONS[name](gradient, result, *parameters)

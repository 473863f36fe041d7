"""Matching and folding of the operators that scale and shift each channel by constants."""

from typing import Any

import torch
from torch import Tensor

from ..graph import Node, aten, get_shape, have_same_shape_and_dtype
from ..layer import FusedLayer
from ..metadata import is_static
from ..operators import scale_and_shift

_FIXED_POINT_SCALE = 256  # The weights of a 5 x 5 binomial filter are multiples of 1 / 256.


def broadcast_along_axis(constant: Any, node: Node, axis: int) -> Tensor | None:
    """Return the values of `constant` along the negative `axis` of `node`.

    Returns None if `constant` varies along another axis, or if `axis` has a symbolic size.
    """
    values = torch.as_tensor(constant, dtype=torch.float64)
    if not is_static(get_shape(node)[axis]):
        return None
    if values.numel() != (values.shape[axis] if values.ndim >= -axis else 1):
        return None
    return values.reshape(-1).expand(get_shape(node)[axis])


def _match_scale_and_shift(node: Node, x: Node) -> tuple[Any, Any] | None:
    if node.target is scale_and_shift:
        return node.args[1], node.args[2]
    if node.target is aten.neg.default:
        return -1, 0
    if len(node.args) != 2 or node.args[0] is node.args[1]:
        return None
    is_first, alpha = node.args[0] is x, node.kwargs.get("alpha", 1)
    other: Any = node.args[is_first]
    other = torch.as_tensor(other, dtype=torch.float64)
    if node.target is aten.mul.Tensor:
        return other, 0
    if node.target is aten.div.Tensor and is_first:
        return 1 / other, 0
    alpha = -alpha if node.target is aten.sub.Tensor else alpha
    if node.target in (aten.add.Tensor, aten.sub.Tensor):
        return (1, alpha * other) if is_first else (alpha, other)
    return None


_AFFINE_OPERATORS = (
    scale_and_shift,
    aten.add.Tensor,
    aten.div.Tensor,
    aten.mul.Tensor,
    aten.neg.default,
    aten.sub.Tensor,
)


def match_channel_affine(node: Node, axis: int) -> tuple[Tensor, Tensor] | None:
    """Return the per-channel ``(scale, shift)`` if `node` applies only those to one operand."""
    if node.target not in _AFFINE_OPERATORS or len(node.all_input_nodes) != 1:
        return None
    (x,) = node.all_input_nodes
    if (
        not have_same_shape_and_dtype(node, x)
        or (factors := _match_scale_and_shift(node, x)) is None
    ):
        return None
    scale, shift = (broadcast_along_axis(factor, node, axis) for factor in factors)
    return None if scale is None or shift is None else (scale, shift)


def scale_weight(layer: FusedLayer, scale: Tensor, scales_inputs: bool) -> Tensor:
    """Return the weight of `layer`, with each input channel or each output channel scaled."""
    weight, groups = layer.weight, layer.convolution.groups
    sizes = (
        (groups, -1, 1, 1) if scales_inputs == layer.convolution.transposed else (groups, 1, -1, 1)
    )
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return (grouped * scale.to(weight.dtype).reshape(sizes)).reshape(weight.shape)


def loses_exactness(layer: FusedLayer, scale: Tensor) -> bool:
    """Return whether folding `scale` would round fixed-point weights, such as a box filter's.

    Such weights give exact results for integer data, so the scale must stay a separate operation.
    """
    is_power_of_two = (torch.frexp(scale).mantissa.abs() == 0.5).all()
    # Testing the first filter rejects trained weights without reading the whole tensor.
    return not is_power_of_two and not any(
        (weight * _FIXED_POINT_SCALE).frac().any() for weight in (layer.weight[0], layer.weight)
    )


def is_representable(layer: FusedLayer, node: Node) -> bool:
    """Return whether the constants of `layer` are within the range of the dtype of `node`."""
    limits = torch.finfo(node.meta["val"].dtype)
    if limits.dtype == "float16":  # Common scales make float16 weights subnormal.
        kernel_maxima = layer.weight.abs().flatten(2).amax(2)
        channel_maxima = torch.cat([kernel_maxima.amax(0), kernel_maxima.amax(1)])
        if ((channel_maxima > 0) & (channel_maxima < limits.tiny)).any():
            return False
    constants = (layer.weight, layer.bias, torch.tensor(layer.alpha))
    return all(constant.abs().max() <= limits.max for constant in constants if constant is not None)

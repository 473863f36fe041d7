"""Fusion of the operators after a layer: scales, shifts, a residual and an activation."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from ..graph import (
    Node,
    aten,
    get_arguments,
    have_same_shape_and_dtype,
    insert_call,
    is_node,
    iterate_calls,
    replace_node,
)
from ..layer import FusedLayer, run_layer
from .scales import is_representable, loses_exactness, match_channel_affine, scale_weight

_ACTIVATION_NAMES = {
    aten.relu.default: "relu",
    aten.relu6.default: "relu6",
    aten.hardswish.default: "hardswish",
    aten.sigmoid.default: "sigmoid",
    aten.tanh.default: "tanh",
    aten.silu.default: "silu",
}
_CLIP_OPERATORS = (aten.hardtanh.default, aten.clamp.default, aten.clamp_min.default)
_VIEW_OPERATORS = (aten.permute.default, aten.reshape.default, aten.slice.Tensor, aten.squeeze.dim)


def match_activation(node: Node) -> Any:
    """Return convlib's `activation` argument that is equivalent to `node`, or None."""
    is_unary = node.all_input_nodes == list(node.args[:1])
    if not (is_unary and have_same_shape_and_dtype(node, node.args[0])):
        return None
    if node.target is aten.gelu.default:
        return "gelu" if get_arguments(node)["approximate"] == "none" else None
    if node.target in (aten.leaky_relu.default, aten.prelu.default):
        slopes = torch.unique(
            torch.as_tensor([*get_arguments(node).values()][1], dtype=torch.float64)
        )
        return ("leaky_relu", slopes.item()) if len(slopes) == 1 and slopes.isfinite() else None
    if node.target in _CLIP_OPERATORS:
        _, low, high, *_ = *get_arguments(node).values(), None
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        return ("clip", float(low), float(high)) if low <= high else None
    return _ACTIVATION_NAMES.get(node.target)


def _fold_scale_and_shift(
    layer: FusedLayer, has_residual: bool, scale: Tensor, shift: Tensor
) -> FusedLayer | None:
    if (has_residual and len(torch.unique(scale)) > 1) or loses_exactness(layer, scale):
        return None
    bias = shift if layer.bias is None else shift + scale * layer.bias
    return dataclasses.replace(
        layer,
        weight=scale_weight(layer, scale, scales_inputs=False),
        bias=bias.to(layer.weight.dtype),
        alpha=layer.alpha * scale[0].item() if has_residual else 1.0,
    )


def _match_residual(node: Node, user: Node) -> tuple[Any, float] | None:
    """Return ``(residual, alpha)`` if `user` computes ``node + alpha * residual``, or None."""
    is_addition = user.target in (aten.add.Tensor, aten.sub.Tensor)
    if not (is_addition and have_same_shape_and_dtype(*user.args)):
        return None
    first, second = user.args
    alpha = get_arguments(user)["alpha"] * (-1 if user.target is aten.sub.Tensor else 1)
    if first is second or (second is node and alpha != 1):
        return None
    return second if first is node else first, float(alpha)


def _fuse_user(node: Node, user: Node) -> tuple[FusedLayer, Any] | None:
    """Return the layer and residual that compute `user` from the input of `node`, or None."""
    _, layer, residual = node.args
    if activation := match_activation(user):
        return dataclasses.replace(layer, activation=activation), residual
    if factors := match_channel_affine(user, layer.channel_axis):
        folded = _fold_scale_and_shift(layer, residual is not None, *factors)
        return (folded, residual) if folded and is_representable(folded, node) else None
    if residual is None and (match := _match_residual(node, user)):
        return dataclasses.replace(layer, alpha=match[1]), match[0]
    return None


def hoist_activations(graph: Graph) -> None:
    """Move each activation before reshapes and slices, next to a layer that has no other user."""
    for node in iterate_calls(graph):
        source = (
            node.args[0]
            if match_activation(node) and node.target is not aten.prelu.default
            else None
        )
        while source and source.target in _VIEW_OPERATORS and len(source.users) == 1:
            view, source = source, source.args[0]
            if not is_node(source):
                break
            if source.target is run_layer and len(source.users) == 1:
                moved = insert_call(view, node.target, source, *node.args[1:], like=source)
                moved.kwargs = node.kwargs
                view.replace_input_with(source, moved)
                replace_node(node, node.args[0])


def fuse_epilogues(graph: Graph) -> None:
    """Fuse each operator into the preceding layer, if it is the only user of that layer."""
    for user in iterate_calls(graph):
        # If two layers are added, the later one gets the residual, so that neither moves far.
        for node in sorted(user.all_input_nodes, reverse=True):
            is_fusable = node.target is run_layer and node.args[1].activation is None
            if is_fusable and len(node.users) == 1 and (fused := _fuse_user(node, user)):
                replace_node(user, insert_call(user, run_layer, node.args[0], *fused))
                break

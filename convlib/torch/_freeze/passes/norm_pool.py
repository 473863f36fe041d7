"""Lowering of normalization, gating and pooling, for tensors that will be channels-last."""

import dataclasses
from math import prod
from typing import Any

import torch
from torch.fx import Graph

from ...._common.aliases import Array
from ..graph import (
    Node,
    aten,
    expand_per_axis,
    get_arguments,
    get_shape,
    have_same_shape_and_dtype,
    insert_call,
    is_float,
    is_node,
    iterate_calls,
    replace_node,
)
from ..metadata import is_static
from ..norm_pool import ChannelNorm, Gate, LayerNorm, MaxPool, Mean
from ..operators import MIN_CHANNELS_LAST_CHANNELS, KernelOperator, as_array, scale_and_shift
from .epilogue import match_activation
from .scales import broadcast_along_axis

# The layer norm kernel sums each SIMD lane in one accumulator, which limits the channel count.
_MAX_LAYER_NORM_CHANNELS = 8192


def _expand_to_channels(node: Node, axis: int, constant: Any, default: float = 0) -> Array:
    values = torch.as_tensor(default if constant is None else constant)
    return as_array(
        values.to(node.meta["val"].dtype).flatten().expand(get_shape(node)[axis]).contiguous()
    )


def _get_affine_parameters(node: Node, axis: int) -> tuple[Array, Array]:
    node_arguments = get_arguments(node)
    return _expand_to_channels(node, axis, node_arguments["weight"], 1), _expand_to_channels(
        node, axis, node_arguments["bias"]
    )


def _lower_group_norm(node: Node) -> KernelOperator | None:
    node_arguments = get_arguments(node)
    if node_arguments.get("running_mean") is not None:
        return None
    return ChannelNorm(
        *_get_affine_parameters(node, 1),
        node_arguments.get("num_groups", get_shape(node)[1]),
        node_arguments["eps"],
    )


def _lower_layer_norm(node: Node) -> KernelOperator | None:
    node_arguments = get_arguments(node)
    if (
        len(node_arguments["normalized_shape"]) > 1
        or get_shape(node)[-1] > _MAX_LAYER_NORM_CHANNELS
    ):
        return None
    return LayerNorm(*_get_affine_parameters(node, -1), node_arguments["eps"])


def _lower_scale(node: Node) -> KernelOperator | None:
    factors = [
        broadcast_along_axis(factor, node, 1 - len(get_shape(node))) for factor in node.args[1:]
    ]
    if any(factor is None for factor in factors):
        return None
    return ChannelNorm(
        _expand_to_channels(node, 1, factors[0]), _expand_to_channels(node, 1, factors[1])
    )


def _lower_prelu(node: Node) -> KernelOperator | None:
    return ChannelNorm(
        _expand_to_channels(node, 1, 1), _expand_to_channels(node, 1, 0), slopes=_get_slopes(node)
    )


def _get_slopes(prelu: Node) -> Array:
    return _expand_to_channels(prelu, 1, prelu.args[1])


def _lower_mean(node: Node) -> KernelOperator | None:
    node_arguments, ndim = get_arguments(node), len(get_shape(node.args[0]))
    if node_arguments["dtype"] or sorted(axis % ndim for axis in node_arguments["dim"] or ()) != [
        *range(2, ndim)
    ]:
        return None
    return Mean(node_arguments["keepdim"])


def _lower_pool(node: Node, rank: int) -> KernelOperator | None:
    node_arguments, input_sizes, output_sizes = (
        get_arguments(node),
        get_shape(node.args[0])[2:],
        get_shape(node)[2:],
    )
    if len(input_sizes) != rank:
        return None
    if "output_size" in node_arguments:
        return Mean(True) if {*output_sizes} == {1} else None
    if not is_static(*input_sizes, *output_sizes):
        return None
    kernel_size, padding = (
        expand_per_axis(node_arguments["kernel_size"], rank),
        expand_per_axis(node_arguments["padding"], rank),
    )
    if "dilation" in node_arguments:
        axes = zip(
            output_sizes,
            kernel_size,
            expand_per_axis(node_arguments["stride"] or kernel_size, rank),
            padding,
            strict=True,
        )
        return MaxPool(tuple(axes)) if {*node_arguments["dilation"]} == {1} else None
    is_global = prod(output_sizes) == 1 and all(map(int.__ge__, kernel_size, input_sizes))
    return (
        Mean(True)
        if is_global and not (any(padding) or node_arguments.get("divisor_override"))
        else None
    )


_POOL_RANKS = {
    getattr(aten, f"{name}{rank}d").default: rank
    for name in ("max_pool", "avg_pool", "adaptive_avg_pool")
    for rank in (1, 2, 3)
}
_LOWERING_RULES = {
    aten.group_norm.default: _lower_group_norm,
    aten.instance_norm.default: _lower_group_norm,
    aten.layer_norm.default: _lower_layer_norm,
    aten.mean.dim: _lower_mean,
    aten.prelu.default: _lower_prelu,
    scale_and_shift: _lower_scale,
}


def _is_supported(x: Node, axis: int) -> bool:
    """Return whether the kernels support `x` with its channels on `axis`."""
    if not (is_node(x) and is_float(x) and x.meta["val"].dtype in (torch.float32, torch.float64)):
        return False
    if len(shape := get_shape(x)) <= (2 if axis == 1 else 1):
        return False
    return is_static(shape[axis]) and shape[axis] >= MIN_CHANNELS_LAST_CHANNELS


def _replace_with_operator(node: Node, operator: KernelOperator) -> None:
    """Replace `node` with `operator`.

    A `ChannelNorm` also absorbs an activation that is its only user.
    """
    last_node = node
    if isinstance(operator, ChannelNorm) and operator.slopes is None and len(node.users) == 1:
        (user,) = node.users
        if activation := match_activation(user):
            operator, last_node = dataclasses.replace(operator, activation=activation), user
        elif user.target is aten.prelu.default and user.all_input_nodes == [user.args[0]]:
            operator, last_node = dataclasses.replace(operator, slopes=_get_slopes(user)), user
    replace_node(last_node, insert_call(node, operator, node.args[0]))


def lower_norms_and_pools(graph: Graph) -> None:
    for node in iterate_calls(graph, *_LOWERING_RULES, *_POOL_RANKS):
        x, axis = node.args[0], -1 if node.target is aten.layer_norm.default else 1
        if node.all_input_nodes == [x] and _is_supported(x, axis):
            rank = _POOL_RANKS.get(node.target)
            if operator := _lower_pool(node, rank) if rank else _LOWERING_RULES[node.target](node):
                _replace_with_operator(node, operator)


def lower_gates(graph: Graph) -> None:
    for node in iterate_calls(graph, aten.mul.Tensor):
        for x, gate in (node.args, node.args[::-1]):
            if (
                _is_supported(x, 1)
                and have_same_shape_and_dtype(x, node)
                and _is_supported(gate, 1)
            ):
                shape = get_shape(x)
                pixel = dataclasses.replace(x.meta["val"], shape=shape[:2] + (1,) * len(shape[2:]))
                if have_same_shape_and_dtype(gate, pixel):
                    replace_node(node, insert_call(node, Gate(), x, gate))
                    break

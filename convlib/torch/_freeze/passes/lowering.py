"""Lowering of PyTorch's operators to convlib's layers."""

import dataclasses
import operator
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from ...._common.aliases import Precision
from ...._convolution import Convolution
from ..graph import (
    Node,
    aten,
    expand_per_axis,
    get_arguments,
    get_metadata,
    get_outputs,
    get_shape,
    insert_call,
    is_float,
    is_node,
    iterate_calls,
    replace_node,
)
from ..layer import FusedLayer, PackedLayer, pack_layer, run_layer
from ..metadata import get_example_value, is_static
from ..operators import scale_and_shift
from .layouts import insert_permutation, invert_permutation
from .scales import is_representable

_CONVOLUTION_OPERATORS = (
    aten.conv1d.default,
    aten.conv2d.default,
    aten.conv3d.default,
    aten.conv1d.padding,
    aten.conv2d.padding,
    aten.conv3d.padding,
    aten.convolution.default,
    aten._convolution.default,
)
_TRANSPOSED_OPERATORS = (
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
)
_AVERAGE_POOL_RANKS = {getattr(aten, f"avg_pool{rank}d").default: rank for rank in (1, 2, 3)}


def _get_parameter_dtype(operand: Any) -> torch.dtype:
    return torch.promote_types(get_metadata(operand).dtype, torch.float32)


def promote_to_float32(tensor: Tensor) -> Tensor:
    return tensor.to(_get_parameter_dtype(tensor))


def make_pointwise_convolution(rank: int, groups: int = 1) -> Convolution:
    ones = (1,) * rank
    return Convolution(rank, False, ones, ((0, 0),) * rank, ones, groups, ("zeros",) * rank)


def _parse_convolution(node: Node) -> Convolution:
    node_arguments = get_arguments(node)
    kernel_size = node_arguments["weight"].shape[2:]

    def get_sizes(name: str) -> tuple[int, ...]:
        return expand_per_axis(node_arguments.get(name, [0]), len(kernel_size))

    if isinstance(node_arguments["padding"], str):
        spans = [
            dilation * (size - 1)
            for dilation, size in zip(get_sizes("dilation"), kernel_size, strict=True)
        ]
        padding = [(span // 2, span - span // 2) for span in spans]
        padding = padding if node_arguments["padding"] == "same" else [(0, 0)] * len(kernel_size)
    else:
        padding = [(width, width) for width in get_sizes("padding")]
    return make_pointwise_convolution(len(kernel_size), node_arguments["groups"])._replace(
        transposed=node.target in _TRANSPOSED_OPERATORS or node_arguments.get("transposed", False),
        stride=get_sizes("stride"),
        padding=tuple(padding),
        dilation=get_sizes("dilation"),
        output_padding=get_sizes("output_padding"),
    )


def _make_layer(node: Node, convolution: Convolution, weight: Tensor) -> FusedLayer:
    bias = get_arguments(node)["bias"]
    bias = None if bias is None else promote_to_float32(bias).reshape(-1)
    return FusedLayer(convolution, promote_to_float32(weight), bias)


def _is_lowerable(node: Node) -> bool:
    """Return whether the weights of `node` are constants, and all operands have its real dtype."""
    node_arguments = get_arguments(node)
    operands = [
        node,
        *[
            node_arguments[name]
            for name in ("input", "weight", "bias")
            if node_arguments[name] is not None
        ],
    ]
    return (
        node.all_input_nodes == [node_arguments["input"]]
        and isinstance(node_arguments["weight"], Tensor)
        and all(map(is_float, operands))
        and len({get_metadata(operand).dtype for operand in operands}) == 1
    )


def _lower_linear(node: Node) -> None:
    """Lower to a pointwise layer over the last axis. A matrix becomes an unbatched 1-D input."""
    x, weight, bias = get_arguments(node).values()
    ndim = len(get_shape(x))
    if not (
        2 <= ndim <= 5 and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    ):
        return
    rank, order = max(ndim - 2, 1), list(range(ndim - 1))
    order.insert(ndim - 1 - rank, ndim - 1)
    layer = _make_layer(node, make_pointwise_convolution(rank), weight[(..., *[None] * rank)])
    like = node.meta["val"].permute(order)
    result = insert_call(
        node, run_layer, insert_permutation(node, x, order), layer, None, like=like
    )
    replace_node(node, insert_permutation(node, result, invert_permutation(order)))


def lower_layers(graph: Graph) -> None:
    """Lower the convolutions and linear layers whose weights are constants."""
    for node in iterate_calls(
        graph, *_CONVOLUTION_OPERATORS, *_TRANSPOSED_OPERATORS, aten.linear.default
    ):
        if not _is_lowerable(node):
            continue
        if node.target is aten.linear.default:
            _lower_linear(node)
        else:
            layer = _make_layer(node, _parse_convolution(node), get_arguments(node)["weight"])
            replace_node(node, insert_call(node, run_layer, node.args[0], layer, None))


def lower_batch_norms(graph: Graph) -> None:
    """Lower each batch norm that has constant statistics to `scale_and_shift`."""
    for node in iterate_calls(graph, operator.getitem):
        norm = node.args[0]
        if getattr(norm, "target", None) is not aten._native_batch_norm_legit_no_training.default:
            continue
        x, weight, bias, mean, variance, _, epsilon = get_arguments(norm).values()
        if node.args[1] == 0 and norm.all_input_nodes == [x] and is_float(x):
            scale = (1 if weight is None else weight) / (variance.double() + epsilon).sqrt()
            shift = (0 if bias is None else bias) - mean * scale
            sizes, dtype = ((1, -1, *[1] * (len(get_shape(x)) - 2)), _get_parameter_dtype(x))
            factors = [factor.to(dtype).view(sizes) for factor in (scale, shift)]
            replace_node(node, insert_call(node, scale_and_shift, x, *factors))


def _is_lowerable_pool(node: Node, rank: int) -> bool:
    if not (is_float(node) and node.all_input_nodes == [node.args[0]]):
        return False
    channels, *output_sizes = get_shape(node)[-1 - rank :]
    # A pool that is global for the example is left to `lower_norms_and_pools`.
    is_global = not is_static(*output_sizes) and {*map(get_example_value, output_sizes)} == {1}
    return is_static(channels) and not is_global


def lower_average_pools(graph: Graph) -> None:
    """Lower each average pool whose windows all have the same divisor to a depthwise layer.

    If the divisor has no exact reciprocal, a separate division follows, so that the mean of ones is
    exactly 1. A 16-bit dtype would round before that division, so such a pool is not lowered.
    """
    for node in iterate_calls(graph, *_AVERAGE_POOL_RANKS):
        node_arguments, rank = get_arguments(node), _AVERAGE_POOL_RANKS[node.target]
        if not _is_lowerable_pool(node, rank):
            continue
        kernel_size, padding = (
            expand_per_axis(node_arguments["kernel_size"], rank),
            expand_per_axis(node_arguments["padding"], rank),
        )
        has_constant_divisor = not node_arguments["ceil_mode"] and (
            node_arguments["count_include_pad"] or not any(padding)
        )
        if not has_constant_divisor or node_arguments.get("divisor_override"):
            continue
        channels, divisor = get_shape(node)[-1 - rank], prod(kernel_size)
        needs_division = divisor.bit_count() > 1
        convolution = make_pointwise_convolution(rank, channels)._replace(
            stride=expand_per_axis(node_arguments["stride"] or kernel_size, rank),
            padding=tuple((width, width) for width in padding),
        )
        value = 1 if needs_division else 1 / divisor
        weight = torch.full((channels, 1, *kernel_size), value, dtype=_get_parameter_dtype(node))
        layer = FusedLayer(convolution, weight)
        if is_representable(layer, node) and not (
            needs_division and get_metadata(node).itemsize == 2
        ):
            result = insert_call(node, run_layer, node.args[0], layer, None)
            if needs_division:
                result = insert_call(node, aten.div.Tensor, result, divisor)
            replace_node(node, result)


def pack_layers(graph: Graph, precision: Precision) -> None:
    packed_weights: dict[Any, Any] = {}
    for node in iterate_calls(graph, run_layer):
        x, layer, residual = node.args
        node.target = pack_layer(layer, get_metadata(node).dtype, precision, packed_weights)
        node.args = x, residual


def set_output_strides(graph: Graph, strides: list[Any]) -> None:
    """Make each layer that is a graph output write its required `strides`, which saves a copy."""
    for node, output_strides in zip(get_outputs(graph), strides, strict=True):
        if is_node(node) and isinstance(node.target, PackedLayer):
            node.target = dataclasses.replace(node.target, strides=output_strides)

"""Fusion of the operators before a layer: padding, scales and upsampling."""

import dataclasses
import operator
from typing import Any, TypeVar

import torch
from torch.fx import Graph

from ..graph import (
    Node,
    aten,
    erase_if_unused,
    get_arguments,
    get_shape,
    is_float,
    is_node,
    iterate_calls,
)
from ..layer import FusedLayer, PackedLayer, run_layer
from ..metadata import is_static
from .scales import is_representable, loses_exactness, match_channel_affine, scale_weight

_Layer = TypeVar("_Layer", FusedLayer, PackedLayer)

_UPSAMPLINGS = (
    aten.upsample_nearest1d.vec,
    aten.upsample_nearest2d.vec,
    aten.upsample_nearest3d.vec,
    aten._upsample_nearest_exact1d.vec,
    aten._upsample_nearest_exact2d.vec,
    aten._upsample_nearest_exact3d.vec,
)
# The maximum size of a weight that is fused with upsampling, since each output phase gets separate
# weights. With a 3 x 3 kernel the fused layer takes 0.6 of the unfused time at 64 channels, 0.9 at
# 256, and 1.6 at 512, where loading the weights dominates.
_MAX_UPSAMPLING_WEIGHT_BYTES = 4 << 20


def _fuse_padding(layer: _Layer, source: Node) -> _Layer | None:
    convolution: Any = layer.convolution
    if source.target not in (aten.pad.default, aten.constant_pad_nd.default):
        return None
    node_arguments = get_arguments(source)
    widths, mode = (
        node_arguments["pad"],
        node_arguments.get("mode", "constant").replace("constant", "zeros"),
    )
    if convolution.transposed or node_arguments["value"] or min(widths) < 0:
        return None
    if any(widths[2 * convolution.rank :]):
        return None
    padding, modes = list(convolution.padding), list(convolution.padding_mode)
    for axis in range(1, convolution.rank + 1):  # PyTorch's widths begin at the last axis.
        if any(axis_widths := widths[2 * axis - 2 : 2 * axis]):
            if any(padding[-axis]) and not mode == modes[-axis] == "zeros":
                return None
            padding[-axis] = (
                padding[-axis][0] + axis_widths[0],
                padding[-axis][1] + axis_widths[1],
            )
            modes[-axis] = mode
    padded = convolution._replace(padding=tuple(padding), padding_mode=tuple(modes))
    return dataclasses.replace(layer, convolution=padded)


def _fuse_scale(layer: FusedLayer, source: Node) -> FusedLayer | None:
    """Fold a per-channel scale into the weight.

    A shift is not folded: it would not apply to the padding, and a large mean would cause
    cancellation.
    """
    factors = match_channel_affine(source, layer.channel_axis)
    if factors is None or factors[1].any() or loses_exactness(layer, factors[0]):
        return None
    folded = dataclasses.replace(layer, weight=scale_weight(layer, factors[0], scales_inputs=True))
    return folded if is_representable(folded, source) else None


def _fuse_upsampling(layer: FusedLayer, source: Node) -> FusedLayer | None:
    """Fuse nearest upsampling, which is a transposed convolution with a box filter."""
    convolution: Any = layer.convolution
    rank, groups, weight = convolution.rank, convolution.groups, layer.weight
    if source.target not in _UPSAMPLINGS or len(get_shape(source)) != rank + 2:
        return None
    if convolution.transposed or {*convolution.stride, *convolution.dilation} != {1}:
        return None
    if weight.nbytes > _MAX_UPSAMPLING_WEIGHT_BYTES:
        return None
    output_sizes, input_sizes = get_shape(source)[2:], get_shape(source.args[0])[2:]
    factors = get_arguments(source)["scale_factors"]
    if factors is None and is_static(*output_sizes, *input_sizes):
        factors = list(map(operator.truediv, output_sizes, input_sizes))
    padding = tuple(
        (kernel_size - 1 - before, kernel_size - 1 - after)
        for kernel_size, (before, after) in zip(weight.shape[2:], convolution.padding, strict=True)
    )
    # PyTorch computes source indices in float32 from the factors, exactly for powers of two.
    if factors is None or not {*factors} <= {1, 2, 4, 8}:
        return None
    if min(map(min, padding)) < 0 or {*convolution.padding_mode} != {"zeros"}:
        return None
    weight = torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    for axis, factor in enumerate(map(int, factors), 2):
        margins = (0, 0) * (weight.ndim - 1 - axis) + (factor - 1, factor - 1)
        weight = torch.nn.functional.pad(weight.flip(axis), margins).unfold(axis, factor, 1).sum(-1)
    transposed = convolution._replace(
        transposed=True, stride=tuple(map(int, factors)), padding=padding, output_padding=0
    )
    return dataclasses.replace(layer, convolution=transposed, weight=weight)


def fuse_inputs(graph: Graph) -> None:
    for node in iterate_calls(graph, run_layer):
        while len((source := node.args[0]).all_input_nodes) == 1:
            (x,), layer = source.all_input_nodes, node.args[1]
            rules = (_fuse_padding, _fuse_scale, _fuse_upsampling) if is_float(x) else ()
            if not (fused := next(filter(None, (rule(layer, source) for rule in rules)), None)):
                break
            node.args = (x, fused, node.args[2])
            erase_if_unused(source)


def fuse_packed_padding(graph: Graph) -> None:
    """Fuse the padding whose widths were symbolic when the layers were packed."""
    for node in iterate_calls(graph):
        if isinstance(node.target, PackedLayer):
            source = node.args[0]
            inputs = source.all_input_nodes if is_node(source) else []
            has_one_input = len(inputs) == 1 and is_float(inputs[0])
            if has_one_input and (fused := _fuse_padding(node.target, source)):
                node.target = fused
                node.update_arg(0, inputs[0])
                erase_if_unused(source)

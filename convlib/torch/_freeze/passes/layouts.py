"""Passes that make the graph independent of memory formats, and that move permutations."""

from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from ..._private import OperatorBase
from ..graph import (
    Node,
    aten,
    get_arguments,
    get_metadata,
    get_operator_name,
    get_shape,
    has_tag,
    insert_call,
    is_aten,
    is_node,
    is_view,
    iterate_calls,
    replace_node,
)
from ..operators import copy_with_strides, scale_and_shift

_STRIDE_DEPENDENT_OPERATORS = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
    aten.view.dtype,
    aten.view_as_complex.default,
)


def reads_strides(node: Node) -> bool:
    """Return whether `node` may depend on strides, as custom operators and subgraphs may."""
    is_custom = isinstance(node.target, OperatorBase) and not is_aten(node)
    # PyTorch's 3-D pools reject an unbatched (4-D) channels-last tensor.
    is_unbatched_pool = (
        "pool3d" in get_operator_name(node) and getattr(get_metadata(node.args[0]), "ndim", 0) == 4
    )
    return is_custom or is_unbatched_pool or node.target in _STRIDE_DEPENDENT_OPERATORS


def _find_view_base(node: Node) -> Node:
    """Return the base of a chain of views, which may include the list that a split returns."""
    while is_view(view := node.args[0] if node.target is getitem else node):
        if not is_node(view.args[0]):
            break
        node = view.args[0]
    return node


def relax_layouts(graph: Graph) -> None:
    """Replace views with reshapes, and give stride-dependent operators the captured strides."""
    dependent_nodes = filter(reads_strides, iterate_calls(graph))
    for base in {
        _find_view_base(operand) for node in dependent_nodes for operand in node.all_input_nodes
    }:
        if base.op != "placeholder" and (value := get_metadata(base)) is not None:
            users = list(base.users)
            restrided = insert_call(base.next, copy_with_strides, base, value.strides, like=base)
            for user in users:
                user.replace_input_with(base, restrided)
    for node in iterate_calls(graph, aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default


def invert_permutation(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _get_permutation(node: Any) -> list[int] | None:
    """Return the axis order if `node` is a permutation, or None."""
    if not is_node(node) or get_metadata(node) is None or not get_shape(node):
        return None
    order = list(range(len(get_shape(node))))
    if node.target is aten.permute.default:
        return [order[axis] for axis in get_arguments(node)["dims"]]
    if node.target is aten.transpose.int:
        first, second = get_arguments(node)["dim0"], get_arguments(node)["dim1"]
        order[first], order[second] = order[second], order[first]
        return order
    return None


def insert_permutation(anchor: Node, x: Any, order: Sequence[int]) -> Any:
    """Return `x` permuted by `order`, inserted before `anchor`. Consecutive permutations merge."""
    if isinstance(x, Tensor):
        return x[(None,) * (len(order) - x.ndim)].permute(*order)
    if previous_order := _get_permutation(x):
        return insert_permutation(anchor, x.args[0], [previous_order[axis] for axis in order])
    if list(order) == sorted(order):
        return x
    like = x.meta["val"].permute(order)
    return insert_call(anchor, aten.permute.default, x, list(order), like=like)


def _sink_permute(node: Node) -> None:
    rank = len(get_shape(node))
    orders = [
        _get_permutation(x)
        for x in node.all_input_nodes
        if len(x.users) == 1 and _get_permutation(x)
    ]
    operands = node.all_input_nodes
    if not orders or any(get_metadata(x) is None or len(get_shape(x)) != rank for x in operands):
        return
    inverse_order = invert_permutation(orders[0] or ())
    args = [
        insert_permutation(node, x, inverse_order)
        if get_metadata(x) is not None and get_shape(x)
        else x
        for x in node.args
    ]
    moved = insert_call(node, node.target, *args, like=node.meta["val"].permute(inverse_order))
    moved.kwargs = node.kwargs
    replace_node(node, insert_permutation(node, moved, invert_permutation(inverse_order)))


def sink_permutes(graph: Graph) -> None:
    """Move permutations after pointwise operators, which become adjacent to their layers."""
    for node in iterate_calls(graph):
        if order := _get_permutation(node):
            replace_node(node, insert_permutation(node, node.args[0], order))
        elif node.target is scale_and_shift or has_tag(node, torch.Tag.pointwise):
            has_named_tensors = any(
                get_metadata(value) is not None for value in node.kwargs.values()
            )
            if get_metadata(node) is not None and not has_named_tensors:
                _sink_permute(node)

"""Simplifications that make a layer adjacent to the operators that it can fuse."""

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.node import map_aggregate

from ..graph import (
    Node,
    aten,
    get_arguments,
    get_metadata,
    get_shape,
    has_tag,
    have_same_shape_and_dtype,
    insert_call,
    is_float,
    is_node,
    is_random,
    iterate_calls,
    replace_node,
)

# These operators are identities unless they change the shape or dtype.
_COPY_OPERATORS = (
    aten._to_copy.default,
    aten.alias.default,
    aten.clone.default,
    aten.detach.default,
    aten.expand.default,
    aten.reshape.default,
    aten.slice.Tensor,
)


def _is_identity(node: Node) -> bool:
    if node.target in (aten.mul.Tensor, aten.div.Tensor):
        return isinstance(node.args[1], int | float) and node.args[1] == 1
    if node.target in (aten.pad.default, aten.constant_pad_nd.default):
        return not any(get_arguments(node)["pad"])
    return node.target in _COPY_OPERATORS


def remove_identities(graph: Graph) -> None:
    for node in iterate_calls(graph):
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif _is_identity(node) and have_same_shape_and_dtype(node, node.args[0]):
            replace_node(node, node.args[0])


def merge_duplicates(graph: Graph) -> None:
    """Merge identical pointwise calls. Parallel branches often begin with the same activation."""
    nodes_by_key: dict[str, Node] = {}
    for node in iterate_calls(graph):
        if has_tag(node, torch.Tag.pointwise) and not is_random(node):
            operands = map_aggregate(
                (node.args, node.kwargs),
                lambda item: id(item) if is_node(item) or isinstance(item, Tensor) else repr(item),
            )
            first = nodes_by_key.setdefault(f"{node.target} {operands}", node)
            if first is not node:
                replace_node(node, first)


def fuse_silu(graph: Graph) -> None:
    """Replace ``x * sigmoid(x)`` with ``silu(x)``."""
    for node in iterate_calls(graph, aten.mul.Tensor):
        for x, gate in (node.args, node.args[::-1]):
            is_gate = is_node(gate) and gate.target is aten.sigmoid.default
            if is_gate and gate.args[0] is x and is_float(x):
                replace_node(node, insert_call(node, aten.silu.default, x))
                break


def expand_norms(graph: Graph) -> None:
    """Replace an L2 norm over outer axes with ``sqrt(sum(x * x))``.

    PyTorch vectorizes its norm only along the contiguous axis, but its sum along any axis.
    """
    for node in iterate_calls(graph, aten.linalg_vector_norm.default):
        x, order, axes, keeps_axes, dtype = get_arguments(node).values()
        is_expandable = (
            order == 2 and dtype is None and is_float(x) and get_metadata(x).itemsize > 2
        )
        if is_expandable and axes and not {-1, len(get_shape(x)) - 1} & {*axes}:
            squares = insert_call(node, aten.mul.Tensor, x, x, like=x)
            sum_of_squares = insert_call(node, aten.sum.dim_IntList, squares, axes, keeps_axes)
            replace_node(node, insert_call(node, aten.sqrt.default, sum_of_squares))

"""Batch splitting: run consecutive layers on a few images at a time, to stay in the cache."""

import dataclasses
import operator
from itertools import groupby
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from ..graph import (
    Node,
    aten,
    get_arguments,
    get_metadata,
    get_operator_name,
    get_shape,
    has_tag,
    insert_call,
    is_random,
    iterate_calls,
)
from ..layer import PackedLayer
from ..operators import KernelOperator, make_dense_layout
from ..program import Arena, GraphProgram

# The maximum size of one operand of a sub-batch. A few such operands and the weights fit in a
# last-level cache.
_MAX_OPERAND_BYTES = 4 << 20


class SubBatchRunner:
    """A node target that runs `program`, built for `sub_batch_size` images, on a whole batch."""

    def __init__(self, program: GraphProgram, sub_batch_size: int) -> None:
        self.program, self.sub_batch_size = program, sub_batch_size

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        batch_size, results = len(inputs[0]), list[Tensor]()
        for start in range(0, batch_size, self.sub_batch_size):
            sub_batch = [x[start : start + self.sub_batch_size] for x in inputs]
            sub_results = self.program.run(sub_batch)
            results = results or [
                _allocate_full_batch(sub_result, batch_size) for sub_result in sub_results
            ]
            for result, sub_result in zip(results, sub_results, strict=True):
                result[start : start + self.sub_batch_size] = sub_result
        return results


def _allocate_full_batch(sub_result: Tensor, batch_size: int) -> Tensor:
    strides = sub_result.stride()[1:]
    return make_dense_layout(
        1 + strides.index(min(strides)), (batch_size, *sub_result.shape[1:]), sub_result.dtype
    ).allocate()


def _get_splittable_batch_size(node: Node) -> int:
    """Return the batch size if `node` processes each index of axis 0 independently, or else 0."""
    values = [get_metadata(x) for x in (node, *node.all_input_nodes)]
    if any(x is None or x.ndim < 2 or x.shape[0] != values[0].shape[0] for x in values):
        return 0
    if isinstance(node.target, KernelOperator):
        is_independent = not isinstance(node.target, PackedLayer) or (
            values[0].ndim == node.target.convolution.rank + 2
        )
        is_independent &= not any(isinstance(x, Tensor) for x in node.args)
    elif node.target is aten.permute.default:
        is_independent = node.args[1][0] == 0
    elif node.target is aten.cat.default:
        has_constant = any(isinstance(x, Tensor) for x in node.args[0])
        is_independent = get_arguments(node)["dim"] % values[0].ndim > 0 and not has_constant
    elif has_tag(node, torch.Tag.pointwise) and not is_random(node):
        rank = values[0].ndim
        constants = [x for x in get_arguments(node).values() if isinstance(x, Tensor)]
        is_independent = all(x.ndim == rank for x in values)
        is_independent &= all(x.ndim < rank or len(x) == 1 for x in constants)
    else:
        is_independent = get_operator_name(node).startswith("upsample_")
    return values[0].shape[0] if is_independent else 0


def _get_max_operand_bytes(node: Node) -> int:
    return max(int(get_metadata(x).nbytes) for x in (node, *node.all_input_nodes))


def _benefits_from_split(node: Node) -> bool:
    """Return whether splitting is profitable, given that each sub-batch rereads the weights."""
    weight: Any = getattr(node.target, "weight", None)
    weight_bytes = 0 if weight is None else prod(weight.shape) * weight.dtype.itemsize
    operand_bytes = _get_max_operand_bytes(node)
    return (
        operand_bytes > 2 * _MAX_OPERAND_BYTES
        and operand_bytes // _get_splittable_batch_size(node) > weight_bytes
    )


def _replace_with_sub_batches(
    nodes: list[Node], sub_batch_size: int, idle_arenas: list[Arena]
) -> None:
    split_nodes, graph, copies = set(nodes), Graph(), dict[Node, Node]()
    inputs = list(
        dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in split_nodes)
    )
    outputs = [node for node in nodes if not split_nodes.issuperset(node.users)]
    for node in inputs + nodes:
        is_split = node in split_nodes
        copies[node] = (
            graph.node_copy(node, copies.__getitem__) if is_split else graph.placeholder("x")
        )
        shape = (sub_batch_size, *get_shape(node)[1:])
        copies[node].meta = {"val": dataclasses.replace(get_metadata(node), shape=shape)}
    graph.output([copies[node] for node in outputs])
    anchor = nodes[-1].next
    program = GraphProgram(graph, [None] * len(outputs), idle_arenas)
    results = insert_call(anchor, SubBatchRunner(program, sub_batch_size), *inputs)
    results.meta["val"] = None
    for index, node in enumerate(outputs):
        node.replace_all_uses_with(insert_call(anchor, operator.getitem, results, index, like=node))
    for node in reversed(nodes):
        node.graph.erase_node(node)


def split_batches(graph: Graph, idle_arenas: list[Arena]) -> None:
    groups = groupby(iterate_calls(graph), _get_splittable_batch_size)
    for batch_size, group in [(key, list(nodes)) for key, nodes in groups]:
        if batch_size <= 1:
            continue
        large_indices = [index for index, node in enumerate(group) if _benefits_from_split(node)]
        if len(large_indices) > 1:
            nodes = group[large_indices[0] : large_indices[-1] + 1]
            operand_bytes = max(map(_get_max_operand_bytes, nodes))
            max_size = max(batch_size * _MAX_OPERAND_BYTES // operand_bytes, 1)
            sub_batch_size = max(size for size in range(1, max_size + 1) if batch_size % size == 0)
            _replace_with_sub_batches(nodes, sub_batch_size, idle_arenas)

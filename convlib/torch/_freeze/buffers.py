"""Assignment of reusable buffers to intermediate results.

This is the last rewrite, and the graph is no longer functional after it: each operator that accepts
`out` gets a buffer there. PyTorch determines strides, and whether a reshape is a view, only at run
time. The graph is therefore executed once, and the assignment uses the observed strides and
aliases.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from .._private import OpOverload, get_schema_arguments, get_storage_id, pytree
from .arena import BufferLifetime
from .graph import (
    Node,
    aten,
    get_metadata,
    get_outputs,
    has_tag,
    insert_call,
    is_node,
    is_view,
    iterate_calls,
)
from .operators import KernelOperator, TensorLayout, copy_with_strides, get_layout

# An output up to this size is computed in a buffer and copied, which is faster than an unbound call
# that writes to a new tensor.
_MAX_COPIED_BYTES = 64 << 10


class BufferAssignment(NamedTuple):
    layout: TensorLayout
    lifetime: BufferLifetime


class AliasAnalysis:
    """The layout of each value, and its owners: the nodes whose storage it may alias.

    The owner None represents the constants.
    """

    def __init__(self, graph: Graph) -> None:
        self.layouts: dict[Node, TensorLayout] = {}
        self.owners: dict[Node | None, set[Node | None]] = {None: {None}}
        self.owners |= {node: {node} for node in graph.find_nodes(op="placeholder")}

    def record_node(self, node: Node, values: dict[Node, Any]) -> None:
        """Record `node`. `values` holds its value and the values of its operands."""
        operands = {None: (node.args, node.kwargs)} | {x: values[x] for x in node.all_input_nodes}
        has_static_shapes = all(get_metadata(x) is not None for x in (node, *node.all_input_nodes))
        result_storages = _get_storage_ids(values[node])
        aliased_operands = [
            x
            for x in operands
            if result_storages & _get_storage_ids(operands[x]) or not has_static_shapes
        ]
        owners = [owner for x in aliased_operands for owner in self.owners[x] if result_storages]
        self.owners[node] = {*owners} if owners and has_static_shapes else {node, *owners}
        if get_metadata(node) is not None:
            self.layouts[node] = get_layout(values[node])


def _get_storage_ids(value: Any) -> set[int]:
    tensors = [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]
    return {
        id(tensor) if tensor.layout is not torch.strided else get_storage_id(tensor)
        for tensor in tensors
    }


@cache
def _find_out_overload(operator: OpOverload) -> OpOverload | None:
    """Return the ``out`` overload of `operator`, unless it lacks a CPU kernel and would copy."""
    expected = [(argument.name, str(argument.type)) for argument in get_schema_arguments(operator)]
    for name in operator.overloadpacket.overloads():
        overload: OpOverload = getattr(operator.overloadpacket, name)
        actual = [
            (argument.name, str(argument.type)) for argument in get_schema_arguments(overload)
        ]
        if actual == [*expected, ("out", "Tensor")]:
            return overload if overload.has_kernel_for_dispatch_key(torch.DispatchKey.CPU) else None
    return None


def _get_out_operator(node: Node) -> Any:
    """Return the variant of the node's operator that accepts `out`, or None."""
    if isinstance(node.target, KernelOperator):
        return node.target
    is_candidate = has_tag(node, torch.Tag.pointwise) or node.target is aten.cat.default
    return _find_out_overload(node.target) if is_candidate else None


def _find_overwritable_operands(node: Node) -> list[Node]:
    """Return the operands that may be `out`: each element is read only for the same position."""
    if isinstance(node.target, KernelOperator) and node.target.in_place_operand_index is not None:
        operand = node.args[node.target.in_place_operand_index]
        return [operand] if is_node(operand) and sum(x is operand for x in node.args) == 1 else []
    return node.all_input_nodes if has_tag(node, torch.Tag.pointwise) else []


def _copy_outputs(graph: Graph, analysis: AliasAnalysis, strides: list[Any]) -> set[Node | None]:
    """Insert a copy of each output that has the wrong strides or lacks exclusive storage.

    Returns the nodes whose storage is returned to the caller.
    """
    output, returned_owners = graph.output_node(), set[Node | None]()
    results = get_outputs(graph)
    for index, (result, required_strides) in enumerate(zip(results, strides, strict=True)):
        if is_node(result):
            (owner, *others), layout = analysis.owners[result], analysis.layouts.get(result)
            is_exclusive = (
                not others and owner and owner.op != "placeholder" and owner not in returned_owners
            )
            if (
                is_exclusive
                and layout
                and isinstance(getattr(owner, "target", None), KernelOperator)
            ):
                is_exclusive = layout.nbytes > _MAX_COPIED_BYTES
            if is_exclusive and (layout is None or required_strides in (None, layout.strides)):
                returned_owners.add(owner)
                if owner is not result and get_metadata(result) is not None:
                    # Autograd restricts in-place operations on a view, unless it is detached.
                    results[index] = insert_call(output, aten.detach.default, result, like=result)
                    analysis.owners[results[index]] = {owner}
                continue
        if is_node(result) or isinstance(result, Tensor):
            required_strides = None if get_metadata(result) is None else required_strides
            results[index] = insert_call(
                output, copy_with_strides, result, required_strides, like=result
            )
            analysis.owners[results[index]] = {results[index]}
            returned_owners.add(results[index])
    output.args = (results,)
    return returned_owners


def assign_buffers(
    graph: Graph, analysis: AliasAnalysis, strides: list[Any]
) -> tuple[dict[Node, BufferAssignment], set[Node]]:
    """Return the buffer of each node that needs a new one, and the set of nodes that are views.

    `strides` holds the required strides of each output. A node that gets the keyword argument `out`
    overwrites that operand.
    """
    returned_owners = _copy_outputs(graph, analysis, strides)
    step_indices = {node: step for step, node in enumerate(graph.nodes)}
    last_use_steps = {
        owner: step_indices[user]
        for user in graph.nodes
        for x in (user, *user.all_input_nodes)
        for owner in analysis.owners.get(x, ())
    }
    buffers: dict[Node, BufferAssignment] = {}
    buffer_owners: dict[Node, Node] = {}  # for each node, the node whose buffer it writes to
    for node in iterate_calls(graph):
        layout = analysis.layouts.get(node)
        if (
            not layout
            or node in returned_owners
            or analysis.owners[node] != {node}
            or 0 in layout.shape
        ):
            continue
        if not (out_operator := _get_out_operator(node)):
            continue
        for x in _find_overwritable_operands(node):
            is_unaliased = sum(x in analysis.owners[other] for other in node.all_input_nodes) == 1
            if (
                x in buffer_owners
                and last_use_steps[x] == step_indices[node]
                and analysis.layouts[x] == layout
                and is_unaliased
            ):
                buffer_owner = buffer_owners[node] = buffer_owners[x]
                buffers[buffer_owner] = BufferAssignment(
                    layout, buffers[buffer_owner].lifetime._replace(last_step=last_use_steps[node])
                )
                node.update_kwarg("out", x)
                break
        else:
            lifetime = BufferLifetime(step_indices[node], last_use_steps[node], layout.nbytes)
            buffers[node], buffer_owners[node] = BufferAssignment(layout, lifetime), node
        node.target = out_operator
    return buffers, {
        node for node in iterate_calls(graph) if node not in analysis.owners[node] and is_view(node)
    }

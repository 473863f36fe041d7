"""Utilities for the graph that the passes rewrite.

The graph is an fx graph of functional operators, so no node mutates another node's value. Constants
are inlined in the arguments. ``meta["val"]`` is the node's `TensorMetadata`, or None if the value
is not a tensor or has a data-dependent shape. Sizes may be symbolic until the graph is specialized.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.fx import Graph, map_arg

from .._private import OpOverload, get_schema_arguments, is_erased
from .metadata import SymbolicSize, TensorMetadata

# fx types an argument as a union of twenty types, which each use would have to narrow.
Node: TypeAlias = Any
aten = torch.ops.aten
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_node(operand: Any) -> bool:
    """Return whether `operand` is a node, as opposed to a constant."""
    return isinstance(operand, torch.fx.Node)


def get_size(size: SymbolicSize) -> NoReturn:
    """The target of a node whose value is `size`. Specialization replaces the node with an int."""
    raise TypeError(f"the graph is not specialized for {size}")


def get_metadata(operand: Any) -> Any:
    """Return the `TensorMetadata` of a node, a constant tensor itself, or else None."""
    value = operand.meta["val"] if is_node(operand) else operand
    return value if isinstance(value, TensorMetadata | Tensor) else None


def get_shape(operand: Any) -> tuple[Any, ...]:
    return tuple(get_metadata(operand).shape)


def is_float(operand: Any) -> bool:
    """Return whether `operand` is a non-empty real floating-point tensor with metadata."""
    value = get_metadata(operand)
    return value is not None and value.dtype in FLOAT_DTYPES and 0 not in value.shape


def have_same_shape_and_dtype(first: Any, second: Any) -> bool:
    """Return whether both operands are tensors with the same shape and dtype."""
    first_meta, second_meta = get_metadata(first), get_metadata(second)
    return (
        first_meta is not None
        and second_meta is not None
        and (first_meta.shape, first_meta.dtype) == (second_meta.shape, second_meta.dtype)
    )


def get_operator_name(node: Node) -> str:
    """Return the name of the node's operator, without the overload."""
    return str(getattr(node.target, "__name__", type(node.target).__name__)).partition(".")[0]


def is_aten(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "aten"


def is_view(node: Node) -> bool:
    """Return whether the node's operator may return a view."""
    return isinstance(node.target, OpOverload) and node.target.is_view


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return isinstance(node.target, OpOverload) and tag in node.target.tags


def is_random(node: Node) -> bool:
    """Return whether `node` draws random numbers.

    Attention and recurrent operators have the tag even if their dropout is disabled.
    """
    if not has_tag(node, torch.Tag.nondeterministic_seeded):
        return False
    node_arguments = get_arguments(node)
    return node_arguments.get("dropout_p") != 0 and node_arguments.get("train") is not False


def iterate_calls(graph: Graph, *targets: Any) -> Iterator[Node]:
    """Yield the calls of `targets`, or all calls, in order. The caller may edit the graph."""
    for node in list(graph.nodes):
        is_selected = node.target in targets if targets else node.op == "call_function"
        if is_selected and not is_erased(node):
            yield node


def get_arguments(node: Node) -> dict[str, Any]:
    """Return the arguments of `node` by name, including the defaults of its operator."""
    declared = get_schema_arguments(node.target)
    positional = {
        argument.name: value for argument, value in zip(declared, node.args, strict=False)
    }
    defaults = {argument.name: argument.default_value for argument in declared}
    return {**defaults, **positional, **node.kwargs}


def expand_per_axis(sizes: Sequence[int], rank: int) -> tuple[int, ...]:
    """Expand an ATen size argument to `rank` values. A single value applies to every axis."""
    return tuple(sizes) * (rank if len(sizes) == 1 else 1)


def get_outputs(graph: Graph) -> list[Any]:
    output: Node = graph.output_node()
    return list(output.args[0])


def insert_call(anchor: Node, target: Callable[..., Any], *args: Any, like: Any = None) -> Node:
    """Insert a call before `anchor`, with the shape and dtype of `like`, or else of `anchor`."""
    with anchor.graph.inserting_before(anchor):
        node = anchor.graph.create_node("call_function", target, args, name="rewritten")
    node.meta["val"] = get_metadata(anchor if like is None else like)
    return node


def replace_node(node: Node, value: Any) -> None:
    """Replace each use of `node` with `value`, a node or a constant, and erase unused nodes."""
    for user in list(node.users):
        user.args, user.kwargs = map_arg(
            (user.args, user.kwargs), lambda operand: value if operand is node else operand
        )
    erase_if_unused(node)


def erase_if_unused(node: Node) -> None:
    pending = [node]
    while pending:
        node = pending.pop()
        if node.op != "placeholder" and not (node.users or is_erased(node)):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def find_last_uses(graph: Graph) -> dict[Node, list[Node]]:
    """Map each node to those of its operands that no later node uses."""
    last_users = {operand: node for node in graph.nodes for operand in node.all_input_nodes}
    return {
        node: [x for x in node.all_input_nodes if last_users[x] is node] for node in graph.nodes
    }


def evaluate_node(node: Node, get_value: Callable[[Node], Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), get_value)
    return node.target(*args, **kwargs)


def evaluate_graph(
    graph: Graph,
    inputs: list[Any],
    observe: Callable[[Node, dict[Node, Any]], None] | None = None,
) -> list[Any]:
    """Return the outputs of `graph`. ``observe(node, values)`` is called after each operator."""
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    last_uses = find_last_uses(graph)
    for node in iterate_calls(graph):
        values[node] = evaluate_node(node, values.__getitem__)
        if observe:
            observe(node, values)
        for unused_node in last_uses[node]:
            del values[unused_node]
    return list(map_arg(get_outputs(graph), values.__getitem__))

"""Specialization of a graph with symbolic sizes for the sizes of one call."""

from functools import cache
from typing import Any

from torch.fx import Graph
from torch.fx.node import map_aggregate

from .conditions import SizeValues
from .graph import Node, get_size, is_node
from .metadata import TensorMetadata


def specialize_graph(graph: Graph, sizes: SizeValues) -> Graph:
    """Return a copy of `graph` in which all symbolic sizes are ints. It shares the constants."""
    specialized, values = Graph(), dict[Node, Any]()

    def substitute_operand(operand: Any) -> Any:
        return values[operand] if is_node(operand) else sizes.substitute(operand)

    @cache
    def substitute_metadata(metadata: TensorMetadata) -> TensorMetadata:
        shape, strides = (
            tuple(map(sizes.substitute, x)) for x in (metadata.shape, metadata.strides)
        )
        return TensorMetadata(shape, strides, metadata.dtype)

    for node in graph.nodes:
        args, kwargs = map_aggregate((node.args, node.kwargs), substitute_operand)
        if node.target is get_size:
            values[node] = args[0]
            continue
        values[node] = specialized.create_node(node.op, node.target, args, kwargs, node.name)
        metadata = node.meta["val"]
        is_symbolic = isinstance(metadata, TensorMetadata)
        values[node].meta["val"] = substitute_metadata(metadata) if is_symbolic else metadata
    return specialized

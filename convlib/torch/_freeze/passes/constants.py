"""Constant folding: evaluate the nodes that do not depend on an input."""

from torch import Tensor
from torch.fx import Graph

from ..._private import OperatorBase
from ..graph import (
    aten,
    evaluate_node,
    get_arguments,
    get_size,
    is_aten,
    is_random,
    iterate_calls,
    replace_node,
)


def fold_constants(graph: Graph) -> None:
    """Evaluate ATen operators, convlib's operators and Python's arithmetic on constants."""
    for node in iterate_calls(graph):
        if node.all_input_nodes or node.target is get_size:
            continue
        if not isinstance(node.target, OperatorBase) or (is_aten(node) and not is_random(node)):
            replace_node(node, evaluate_node(node, lambda operand: operand))


def remove_attention_masks(graph: Graph) -> None:
    """Remove each constant attention mask that masks nothing. transformers adds them in export."""
    for node in iterate_calls(graph, aten.scaled_dot_product_attention.default):
        mask = get_arguments(node)["attn_mask"]
        if isinstance(mask, Tensor) and (
            not mask.any() if mask.is_floating_point() else mask.all()
        ):
            if "attn_mask" in node.kwargs:
                node.update_kwarg("attn_mask", None)
            else:
                node.update_arg(3, None)

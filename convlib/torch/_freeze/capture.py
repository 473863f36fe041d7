"""Capture of a model as a graph, whose input sizes are symbolic or are those of the example."""

import dataclasses
import operator
import warnings
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, map_arg
from torch.nn import functional as F  # noqa: N812
from torch.overrides import TorchFunctionMode

from .._private import keep_unit_sizes_symbolic, pytree, suppress_backend_guards
from .conditions import SizeConditions
from .errors import make_freeze_error
from .graph import (
    Node,
    aten,
    erase_if_unused,
    get_metadata,
    get_outputs,
    get_size,
    has_tag,
    is_node,
    iterate_calls,
)
from .leaves import CONSTANT_TYPES, call_model, copy_leaves
from .metadata import get_example_value, is_static
from .operators import get_layout
from .passes.constants import fold_constants
from .snapshot import take_snapshot
from .state import ModelState, get_storages

_SIZE_QUERIES = (
    aten.sym_size.int,
    aten.sym_numel.default,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
)


class CapturedCall(NamedTuple):
    """A captured call.

    `graph` takes the tensors among the arguments. It returns the leaves of the result, followed by
    the new values of the arguments that the model mutates.
    """

    graph: Graph
    structure: pytree.TreeSpec  # structure of the model's result
    conditions: SizeConditions
    mutated_indices: list[int]  # indices of the graph inputs that the model mutates


class _FlatModel(nn.Module):
    """A wrapper that calls `model`, with its hooks, on leaves and returns leaves."""

    def __init__(self, model: nn.Module, structure: pytree.TreeSpec) -> None:
        super().__init__()
        self.model, self.structure = model, structure

    def forward(self, *leaves: Any) -> list[Any]:
        return pytree.tree_leaves(call_model(self.model, self.structure, leaves))


class _SymbolicPooling(TorchFunctionMode):
    """Replaces ``max_pool1d``, which makes export specialize on the length, with ``max_pool2d``."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_pool_as_image if func is F.max_pool1d else func)(*args, **(kwargs or {}))


def _pool_as_image(x: Tensor, kernel_size: Any, **options: Any) -> Tensor:
    """Compute `F.max_pool1d`, which passes its options to a mode by keyword."""

    def add_height(value: Any, height: int) -> list[int]:
        return [height, value[0] if isinstance(value, tuple | list) else value]

    return torch.max_pool2d(
        x.unsqueeze(-2),
        add_height(kernel_size, 1),
        add_height(options["stride"] or kernel_size, 1),
        add_height(options["padding"], 0),
        add_height(options["dilation"], 1),
        options["ceil_mode"],
    ).squeeze(-2)


def _check_leaves(leaves: list[Any], verb: str) -> None:
    for leaf in leaves:
        if not (isinstance(leaf, CONSTANT_TYPES) or type(leaf) in (Tensor, nn.Parameter)):
            raise make_freeze_error(
                f"it {verb} a {type(leaf).__name__}, and only base tensors, numbers, strings and "
                "None can be captured, alone or in tuples, lists and dictionaries"
            )
        if isinstance(leaf, Tensor) and not (leaf.is_cpu and leaf.layout is torch.strided):
            raise make_freeze_error(
                f"it {verb} a {leaf.layout} tensor on {leaf.device}, not a strided CPU tensor"
            )


def _export_model(flat_model: _FlatModel, leaves: list[Any], is_dynamic: bool) -> Any:
    dynamic_shapes = tuple(
        [torch.export.Dim.AUTO] * x.ndim if isinstance(x, Tensor) else None for x in leaves
    )
    # The warnings concern PyTorch's deprecations, and state, which `capture_model` checks.
    pooling = _SymbolicPooling() if is_dynamic else nullcontext()
    with warnings.catch_warnings(), keep_unit_sizes_symbolic(), suppress_backend_guards(), pooling:
        warnings.simplefilter("ignore")
        try:
            return torch.export.export(
                flat_model,
                tuple(copy_leaves(leaves)),
                dynamic_shapes=(dynamic_shapes,) if is_dynamic else None,
                strict=False,
            ).run_decompositions({})
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise make_freeze_error(
                f"torch.export raised {type(error).__name__}: {cause}"
            ) from error


def _convert_graph(
    program: torch.export.ExportedProgram, state: dict[Any, Any]
) -> tuple[Graph, SizeConditions]:
    """Return a copy of the graph of `program`, with constants and sizes inlined as arguments.

    A size query would count as a use of its tensor, which would prevent fusion.
    """
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    user_inputs = {
        node: node.meta["val"]
        for node in program.graph.find_nodes(op="placeholder")
        if specs[node.name].kind is InputKind.USER_INPUT
    }
    conditions = SizeConditions([x for x in user_inputs.values() if isinstance(x, Tensor)])
    graph, values, queried_nodes = Graph(), dict[Node, Any](), list[Node]()
    for node in program.graph.nodes:
        value = node.meta.get("val")
        if node.op == "get_attr":  # the subgraph of a branch or loop
            values[node] = program.graph_module.get_submodule(node.target)
        elif node in user_inputs and not isinstance(value, Tensor):
            values[node] = specs[node.name].arg.value
        elif node.op == "placeholder" and node not in user_inputs:
            if not isinstance(constant := state.get(specs[node.name].target), Tensor):
                raise make_freeze_error(
                    f"its graph has an input of kind {specs[node.name].kind.name}"
                )
            values[node] = constant.detach()
        elif node.target in _SIZE_QUERIES and (size := conditions.convert_size(value)) is not None:
            queried_nodes += filter(is_node, [values[node.args[0]]])
            values[node] = size
            if not is_static(size):
                values[node] = graph.create_node("call_function", get_size, (values[node],))
                values[node].meta["val"] = None
        else:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = graph.create_node(node.op, node.target, args, kwargs, node.name)
            values[node].meta["val"] = conditions.convert_tensor(value)
    for node in queried_nodes:
        erase_if_unused(node)
    return graph, conditions


def _unify_sizes(graph: Graph, conditions: SizeConditions) -> None:
    """Give one expression to the sizes that a pointwise operator requires to be equal.

    The two branches of a U-Net, for example, have equal sizes with different expressions.
    """
    replacements: dict[Any, Any] = {}

    def resolve_size(size: Any) -> Any:
        return resolve_size(replacements[size]) if size in replacements else size

    for node in iterate_calls(graph):
        if not has_tag(node, torch.Tag.pointwise) or (result := get_metadata(node)) is None:
            continue
        for operand in (x for x in map(get_metadata, node.args) if x is not None):
            for sizes in zip(operand.shape[::-1], result.shape[::-1], strict=False):
                old, new = sorted(map(resolve_size, sizes), key=is_static)
                if old != new and get_example_value(old) == get_example_value(new) > 1:
                    conditions.require_equal(old, new)
                    replacements[old] = new
    for node in graph.nodes:
        if replacements and (value := get_metadata(node)) is not None:
            shape = tuple(map(resolve_size, value.shape))
            node.meta["val"] = dataclasses.replace(value, shape=shape)


def _share_parameters(state: dict[Any, Any], model: nn.Module, excluded: set[Any]) -> None:
    """Make the copies in `state` share the memory of the equal parameters of `model`.

    Tensors whose storage is in `excluded` stay.
    """
    for name, original in model.named_parameters("model", remove_duplicate=False):
        copied = state.get(name)
        if (
            isinstance(copied, Tensor)
            and get_storages([copied]) - excluded
            and get_layout(copied) == get_layout(original)
            and torch.equal(copied, original)
        ):
            copied.data = original.data  # Export's reference cycles keep `copied` itself alive.


def _call_checking_arguments(flat_model: _FlatModel, leaves: list[Any]) -> Any:
    copied_leaves = copy_leaves(leaves)
    args, kwargs = pytree.tree_unflatten(copied_leaves, flat_model.structure)
    result = flat_model.model(*args, **kwargs)
    leaves_after_call, structure = pytree.tree_flatten((args, kwargs))
    if structure != flat_model.structure or not all(
        map(operator.is_, leaves_after_call, copied_leaves)
    ):
        raise make_freeze_error("it changes a list or dictionary among its arguments")
    return result


def _call_twice(flat_model: _FlatModel, leaves: list[Any]) -> tuple[Any, set[torch.UntypedStorage]]:
    """Return the first call's result, and the storages that the second call added to the model.

    The first call may fill caches. Any later change is state, which a comparison of results would
    miss if it affects them only after many calls.
    """
    result = _call_checking_arguments(flat_model, leaves)
    first_state = ModelState(flat_model.model)
    flat_model(*copy_leaves(leaves))
    second_state = ModelState(flat_model.model)
    if changed_paths := second_state.find_changed_paths(first_state):
        raise make_freeze_error(f"each call changes {changed_paths[0]}")
    return result, second_state.storages - first_state.storages


def capture_model(
    model: nn.Module, leaves: list[Any], structure: pytree.TreeSpec, is_dynamic: bool
) -> CapturedCall:
    """Capture a copy of `model` for the call whose ``(args, kwargs)`` flatten to `leaves`.

    If `is_dynamic`, each axis of an input has a symbolic size unless the model fixes it.
    Exceptions that the model raises for this call propagate unchanged.
    """
    _check_leaves(leaves, "takes")
    flat_model = _FlatModel(take_snapshot(model).model, structure)
    result, new_storages = _call_twice(flat_model, leaves)
    results, result_structure = pytree.tree_flatten(result)
    _check_leaves(results, "returns")
    program = _export_model(flat_model, leaves, is_dynamic)
    state: dict[Any, Any] = program.state_dict | program.constants
    _share_parameters(state, model, new_storages)
    graph, conditions = _convert_graph(program, state)
    if new_storages & get_storages(pytree.tree_leaves([(x.args, x.kwargs) for x in graph.nodes])):
        raise make_freeze_error("it keeps a tensor from one call for the next")
    fold_constants(graph)
    _unify_sizes(graph, conditions)

    output, names = graph.output_node(), [node.name for node in graph.find_nodes(op="placeholder")]
    returned_values, mutated_values = [], {}
    for spec, value in zip(program.graph_signature.output_specs, get_outputs(graph), strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            returned_values.append(value)
        elif spec.kind is OutputKind.USER_INPUT_MUTATION:
            mutated_values[names.index(spec.target)] = value
        elif not (isinstance(value, Tensor) and torch.equal(value, state[spec.target])):
            raise make_freeze_error(f"each call changes {str(spec.target).removeprefix('model.')}")
    output.args = ([*returned_values, *mutated_values.values()],)
    return CapturedCall(graph, result_structure, conditions, list(mutated_values))

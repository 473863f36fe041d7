"""The capture of a model, and the selection of a program for each call."""

import dataclasses
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._common.aliases import Precision
from .._private import pytree
from .arguments import ArgumentMatcher
from .capture import CapturedCall, capture_model
from .conditions import SizeValues
from .coverage import Coverage, describe_memory_format, list_probe_shapes, resize_periodically
from .errors import FreezeError, make_freeze_error
from .graph import get_metadata, get_outputs, get_shape, iterate_calls
from .leaves import copy_leaves
from .passes import PASSES, SPECIALIZED_PASSES, pack_layers, set_output_strides, split_batches
from .passes.layouts import reads_strides
from .program import Arena, GraphProgram
from .shared_state import SharedState
from .specialization import specialize_graph
from .verification import Verifier

# A probe is skipped if it needs a larger tensor, so that it cannot exhaust the memory.
_MAX_PROBE_TENSOR_BYTES = 256 << 20


@dataclasses.dataclass(slots=True)
class CallProgram:
    """A program for one signature, as a function from the leaves of a call to its result."""

    program: GraphProgram
    input_indices: list[int]  # for each input of the graph, its index among the leaves
    structure: pytree.TreeSpec | None  # structure of the result; None for a single leaf
    mutated_indices: list[int]  # indices of the graph inputs that the model mutates

    def __call__(self, leaves: Any) -> Any:
        inputs = [x.detach() if (x := leaves[i]).requires_grad else x for i in self.input_indices]
        if self.mutated_indices:
            _check_no_aliasing(inputs, self.mutated_indices)
        results = self.program.run(inputs)
        for index in reversed(self.mutated_indices):
            inputs[index].copy_(results.pop())
        return pytree.tree_unflatten(results, self.structure) if self.structure else results[0]


def _check_no_aliasing(inputs: list[Tensor], mutated_indices: list[int]) -> None:
    """Raise if a mutated argument aliases another argument, which the graph assumes it does not."""
    addresses = [x.untyped_storage().data_ptr() for x in inputs]
    if any(addresses.count(addresses[index]) > 1 for index in mutated_indices):
        raise make_freeze_error("it mutates an argument that shares memory with another argument")


@dataclasses.dataclass(slots=True)
class MatchedCall:
    """A call that satisfies the conditions of the graph."""

    leaves: list[Any]
    structure: pytree.TreeSpec  # structure of ``(args, kwargs)``
    input_indices: list[int]
    sizes: SizeValues
    case: Hashable  # the key of the call in `Coverage`

    @property
    def inputs(self) -> list[Tensor]:
        return [self.leaves[index] for index in self.input_indices]


def _is_constant(x: Tensor) -> bool:
    return x.is_floating_point() and x.numel() > 0 and bool(x.min() == x.max())


class Dispatcher:
    """The optimized graph of ``model(*args, **kwargs)``, and the programs that are made from it.

    The constructor and the methods that verify run the model's Python code.
    """

    def __init__(
        self,
        model: nn.Module,
        example: tuple[Any, Any],
        precision: Precision,
        shared_state: SharedState,
        is_dynamic: bool,
    ) -> None:
        with shared_state.restore_on_exit():
            self._captured: CapturedCall = capture_model(
                model, *pytree.tree_flatten(example), is_dynamic
            )
        graph = self._captured.graph
        self._matcher = ArgumentMatcher(model, *example)
        self._verifier = Verifier(model, graph)
        self._reads_strides = any(map(reads_strides, iterate_calls(graph)))
        self._shared_state = shared_state
        self.coverage = Coverage()
        # A decorator of `forward` can distinguish positional from keyword arguments.
        self._verified_structures: set[pytree.TreeSpec] = set()
        self.idle_arenas: list[Arena] = []
        for rewrite in PASSES:
            rewrite(graph)
        pack_layers(graph, precision)

    def match_call(self, args: Any, kwargs: Any) -> MatchedCall | str:
        """Return the matched call, or the reason why the graph is not valid for it."""
        if isinstance(indices := self._matcher.match_call(args, kwargs), str):
            return indices
        leaves, structure = pytree.tree_flatten((args, kwargs))
        inputs, conditions = [leaves[index] for index in indices], self._captured.conditions
        if isinstance(sizes := conditions.evaluate(inputs), str):
            return sizes
        unit_sizes = tuple(sizes.substitute(size) == 1 for size in conditions.axis_sizes)
        layouts = [
            (x.shape, x.stride()) if self._reads_strides else describe_memory_format(x)
            for x in inputs
        ]
        return MatchedCall(leaves, structure, indices, sizes, (unit_sizes, *layouts))

    def _make_program(self, call: MatchedCall, get_strides: Any) -> CallProgram:
        """Specialize the graph. ``get_strides(index, shape)`` gives the strides of a result."""
        captured = self._captured
        graph = specialize_graph(captured.graph, call.sizes)
        for rewrite in SPECIALIZED_PASSES:
            rewrite(graph)
        strides = [
            get_strides(index, get_shape(y))
            if index < captured.structure.num_leaves and get_metadata(y) is not None
            else None
            for index, y in enumerate(get_outputs(graph))
        ]
        set_output_strides(graph, strides)
        split_batches(graph, self.idle_arenas)
        return CallProgram(
            GraphProgram(graph, strides, self.idle_arenas),
            call.input_indices,
            None if captured.structure.is_leaf() else captured.structure,
            captured.mutated_indices,
        )

    def make_covered_program(self, call: MatchedCall) -> CallProgram | None:
        """Return a program for `call`, or None if the call must be verified."""
        orders = self.coverage.find_result_orders(call.case, call.inputs)
        if orders is None or call.structure not in self._verified_structures:
            return None
        return self._make_program(
            call, lambda i, shape: torch.empty_permuted(shape, orders[i], device="meta").stride()
        )

    def make_verified_program(
        self, call: MatchedCall, is_example: bool = False
    ) -> tuple[CallProgram, Any]:
        """Return a program for `call`, and its result on a copy of the arguments.

        Raises `FreezeError` if the program does not give the eager model's results.
        """
        verifier, leaves = self._verifier, call.leaves
        with self._shared_state.restore_on_exit():
            expected = verifier.run_model(call.structure, leaves, shares_tensors=not is_example)
            try:
                verifier.check_structure(self._captured.structure, expected.structure)
                program = self._make_program(
                    call, partial(_get_eager_strides, results=expected.leaves)
                )
                # A constant input, as in a warm-up call, would hide most differences.
                if is_example or any(map(_is_constant, call.inputs)):
                    for _ in range(GraphProgram.UNBUFFERED_RUN_COUNT if is_example else 0):
                        program(copy_leaves(leaves))
                    verifier.check_program(program, call.structure, leaves)
                result = verifier.check_call(program, call.structure, leaves, expected)
            except FreezeError:
                self.coverage.has_mismatch = True
                raise
        self.coverage.add_call(call.case, call.inputs, expected.leaves)
        self._verified_structures.add(call.structure)
        return program, result

    def verify_probes(self, example: MatchedCall) -> None:
        """Verify a smaller and a larger call, so that the sizes between need no comparison."""
        for shapes in list_probe_shapes(self._captured.conditions.inputs):
            shapes_by_index = dict(zip(example.input_indices, shapes, strict=True))
            try:
                self._verify_probe(example, shapes_by_index)
            # The model or the graph rejects these sizes, as it would in a real call.
            except Exception:
                continue

    def _verify_probe(self, example: MatchedCall, shapes: dict[int, list[int]]) -> None:
        if any(
            torch.Size(shape).numel() * example.leaves[index].itemsize > _MAX_PROBE_TENSOR_BYTES
            for index, shape in shapes.items()
        ):
            return
        leaves = [
            resize_periodically(x, shapes[index]) if index in shapes else x
            for index, x in enumerate(example.leaves)
        ]
        call = self.match_call(*pytree.tree_unflatten(leaves, example.structure))
        if isinstance(call, MatchedCall):
            values = map(get_metadata, specialize_graph(self._captured.graph, call.sizes).nodes)
            if all(x is None or x.nbytes <= _MAX_PROBE_TENSOR_BYTES for x in values):
                self.make_verified_program(call)


def _get_eager_strides(index: int, shape: Any, results: list[Any]) -> tuple[int, ...] | None:
    """Return the strides of an eager result, or None if the graph gives it another `shape`."""
    result = results[index]
    if not isinstance(result, Tensor) or result.shape != shape:
        return None
    return (torch.empty_like(result) if 0 in result.stride() else result).stride()

"""The frozen module, which caches one program for each recently used input signature."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._call.arguments import PRECISIONS, check_choice
from ..._common.aliases import Precision
from ..._cpu.runtime.system import make_fork_safe_lock
from .._dlpack import encode_layouts
from .._private import call_unpatched_module, is_intercepted_in_thread, is_transforming, pytree
from .._untraced import disable_tracing
from ..layers import convert
from .dispatcher import CallProgram, Dispatcher, MatchedCall
from .errors import FreezeError, make_freeze_error
from .leaves import copy_leaves
from .shared_state import SharedState
from .snapshot import take_snapshot

_LOGGER = logging.getLogger("convlib")
_MAX_PROGRAM_COUNT = 16
_MODEL_LOCK = make_fork_safe_lock()
_CALL_COUNTER = itertools.count()


@contextmanager
def _enter_model_context() -> Iterator[None]:
    """Provide the context for running a model's Python code.

    The lock admits one thread at a time and delays a fork, because `torch.export` temporarily sets
    global flags and patches `nn.Module`.

    The device context is a function mode, so it also disables the fast path of PyTorch's
    transformer layers, as export and autograd do. That path gives zeros at padded positions.
    """
    with _MODEL_LOCK, torch.no_grad(), torch.device("cpu"):
        yield


@dataclass(slots=True)
class _CacheEntry:
    program: CallProgram | None  # None if the calls of this signature run eagerly
    last_call_index: int


def _make_leaf_key(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.layout is torch.strided:
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.is_cpu
    return type(leaf), repr(leaf)


def _make_call_key(args: Any, kwargs: Any) -> tuple[Any, ...]:
    leaves, structure = pytree.tree_flatten((args, kwargs))
    return structure, *map(_make_leaf_key, leaves)


class _Runner:
    """The snapshot of a model, its graph, and the programs of recent signatures."""

    # With slots, the capture of an enclosing model does not mistake the cache for its state.
    __slots__ = ("dispatcher", "entries", "has_logged", "model", "precision", "shared_state")

    def __init__(self, model: nn.Module, example: tuple[Any, Any], precision: Precision) -> None:
        snapshot = take_snapshot(model)
        for parameter in snapshot.model.parameters():
            # `torch.jit.trace` rejects constants that require gradients.
            parameter.requires_grad = False
        self.model, self.precision, self.has_logged = snapshot.model, precision, False
        self.shared_state = SharedState(snapshot.shared_variables)
        # An insertion replaces the dictionary, so calls read it without a lock.
        self.entries: dict[Any, _CacheEntry] = {}
        try:
            self._capture_model(example, is_dynamic=True)
        # Some code accepts only ints as sizes. Any other cause raises again in the second capture.
        except Exception as error:
            _LOGGER.info("freeze: the graph is valid for the example's sizes only: %s", error)
        if not self.entries:
            self._capture_model(example, is_dynamic=False)

    def _capture_model(self, example: tuple[Any, Any], is_dynamic: bool) -> None:
        dispatcher = Dispatcher(self.model, example, self.precision, self.shared_state, is_dynamic)
        if isinstance(call := dispatcher.match_call(*example), str):
            raise make_freeze_error(f"the example violates a condition of its own graph: {call}")
        program, _ = dispatcher.make_verified_program(call, is_example=True)
        self.shared_state.discard_unwritten()
        dispatcher.verify_probes(call)
        self.dispatcher = dispatcher
        args, kwargs = example
        is_flat = not kwargs and all(isinstance(argument, Tensor) for argument in args)
        key = encode_layouts(args) if is_flat else None
        self._add_entry(_make_call_key(*example) if key is None else key, program)

    def _add_entry(self, key: Any, program: CallProgram | None) -> None:
        entries = sorted(self.entries.items(), key=lambda item: -item[1].last_call_index)
        new_entry = _CacheEntry(program, next(_CALL_COUNTER))
        self.entries = dict(entries[: _MAX_PROGRAM_COUNT - 1]) | {key: new_entry}

    def run_eagerly(self, args: Any, kwargs: Any) -> Any:
        """Run a new copy of the snapshot on convlib's kernels, so no state outlives the call."""
        with _enter_model_context(), self.shared_state.restore_on_exit():
            model = convert(take_snapshot(self.model, shares_tensors=True).model, self.precision)
            return pytree.tree_map_only(Tensor, lambda y: y.clone(), model(*args, **kwargs))

    def run_new_signature(self, key: Any, args: Any, kwargs: Any) -> Any:
        """Run a call whose signature has no cache entry, and add one."""
        reason = call = self.dispatcher.match_call(args, kwargs)
        if isinstance(call, MatchedCall):
            try:
                program, get_result = self._make_program(call)
                result = get_result()
            # The eager model decides whether this call is an error, and which one.
            except Exception as error:
                reason = str(error).partition("\n")[0]
                if isinstance(error, FreezeError) and self.dispatcher.coverage.has_mismatch:
                    self.entries = {}  # Some were created without a comparison.
            else:
                self._add_entry(key, program)
                return result
        result = self.run_eagerly(args, kwargs)
        self._add_entry(key, None)
        if not self.has_logged:
            self.has_logged = True
            name = type(self.model).__name__
            _LOGGER.warning("A call of the frozen %s ran eagerly, and slower: %s", name, reason)
        return result

    def _make_program(self, call: MatchedCall) -> tuple[CallProgram, Callable[[], Any]]:
        """Return a program for `call`, and a function that gives the result of the call."""
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
            program = self.dispatcher.make_covered_program(call)
        if program is None:
            with torch.inference_mode(False), _enter_model_context():
                program, result = self.dispatcher.make_verified_program(call)
            if not program.mutated_indices:
                return program, lambda: result
        return program, partial(program, call.leaves)


class Frozen(nn.Module):
    """The module that `freeze` returns."""

    __call__ = call_unpatched_module

    def __init__(self, runner: _Runner) -> None:
        super().__init__()
        self.training = False
        self._runner = runner  # It is no module, which hides the snapshot from `to` and `train`.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # The weights evict this code from the CPU caches in each call, so the common path is short.
        if torch.compiler.is_dynamo_compiling():
            return _forward_untraced(self, args, kwargs)
        if torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return self.forward(*args, **kwargs)
        runner = self._runner
        is_flat = not kwargs and all(isinstance(argument, Tensor) for argument in args)
        leaves = args if is_flat else pytree.tree_leaves((args, kwargs))
        tensors = args if is_flat else [x for x in leaves if isinstance(x, Tensor)]
        # A tracer, mode or subclass cannot see a program's kernels.
        if is_intercepted_in_thread(tensors) or is_transforming():
            return runner.run_eagerly(args, kwargs)
        key: Any = encode_layouts(args) if is_flat else None
        if key is None:
            key = _make_call_key(args, kwargs)
        # In a new thread, this copies PyTorch's thread count to the OpenMP state.
        torch.get_num_threads()
        if (entry := runner.entries.get(key)) is None:
            return runner.run_new_signature(key, args, kwargs)
        entry.last_call_index = next(_CALL_COUNTER)
        return entry.program(leaves) if entry.program else runner.run_eagerly(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """Read a missing attribute from the snapshot, so that this module can replace the model."""
        with suppress(AttributeError):
            return super().__getattr__(name)
        if name.startswith("__") or name == "_runner":
            raise AttributeError(f"'Frozen' object has no attribute {name!r}")
        return getattr(self._runner.model, name)

    def extra_repr(self) -> str:
        return f"{type(self._runner.model).__name__}, precision={self._runner.precision!r}"

    def __deepcopy__(self, _memo: Any) -> "Frozen":
        return self  # The module is immutable.

    def __reduce_ex__(self, _protocol: Any) -> NoReturn:
        raise TypeError(
            "a frozen module cannot be pickled: store the model, and freeze it after loading"
        )


@disable_tracing
def _forward_untraced(frozen: Frozen, args: Any, kwargs: Any) -> Any:
    return frozen.forward(*args, **kwargs)


def freeze(
    model: nn.Module, *example_inputs: Any, precision: Precision = "auto", **example_keywords: Any
) -> nn.Module:
    """Return a module for CPU inference that computes ``model.eval()`` with the current weights.

    Batch norms are folded into packed weights, padding, residuals and activations are fused, and
    buffers are reused. ``model(*example_inputs, **example_keywords)`` is exported once, with
    dynamic sizes. A call for which that graph is not valid runs a copy of the model eagerly.

    Raises:
        RuntimeError: If `torch.export` cannot capture the model, or the captured program does not
            give the eager model's results, or the model keeps state between calls.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))
    >>> frozen = convlib.torch.freeze(model, torch.ones(1, 3, 9, 9))
    >>> frozen(torch.ones(1, 3, 9, 9)).shape
    torch.Size([1, 8, 7, 7])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze: model must be a torch.nn.Module, not {type(model).__name__}")
    check_choice("precision", precision, PRECISIONS)
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), _enter_model_context():
        example = (example_inputs, example_keywords)
        example = pytree.tree_map_only(Tensor, lambda x: x.as_subclass(Tensor), example)
        return Frozen(_Runner(model, copy_leaves(example), precision))

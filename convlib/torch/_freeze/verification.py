"""Comparison of a program with the eager model, before the program's first use.

Export drops a branch that is hidden behind `is_compiling()` or in a `try` block, and treats state
and Python's random numbers as constants. Each of these makes the results differ.
"""

import math
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Graph

from .._private import pytree
from .errors import make_freeze_error
from .graph import get_metadata, is_random, iterate_calls
from .leaves import call_model, copy_leaves, map_storages
from .snapshot import take_snapshot

_ModelCall = Callable[[list[Any]], Any]  # from the leaves of the arguments to the model's result
_Perturbation = Callable[[Tensor], Tensor]

# The relative L2 error that always counts as rounding, by the least precise dtype in the graph.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# A larger error counts as rounding if it is at most this factor times the change of the eager
# result under a relative perturbation of the tolerance divided by this factor.
_SENSITIVITY_FACTOR = 4
_PERTURBATION_COUNT = 4
# This many trials fail to detect a branch of probability 1/2 once in 2**32 captures.
_RANDOM_TRIAL_COUNT = 32
# This value exceeds the usual limits of range checks, such as 1 and 255.
_LARGE_VALUE = 300.0


class Outcome(NamedTuple):
    result: Any
    leaves: list[Any]  # leaves of the result, followed by the arguments after the call
    structure: pytree.TreeSpec  # structure of the result


def _compute_outcome(run: _ModelCall, inputs: list[Any]) -> Outcome:
    arguments = copy_leaves(inputs)
    leaves, structure = pytree.tree_flatten(result := run(arguments))
    leaves = [torch.tensor(x, dtype=torch.float64) if type(x) is float else x for x in leaves]
    return Outcome(result, leaves + arguments, structure)


def _is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _widen(x: Tensor) -> Tensor:
    """Return a double-precision copy of `x`."""
    return x.to(torch.complex128 if x.is_complex() else torch.float64, copy=True)


def _compute_norm(leaf: Any) -> float:
    """Return the L2 norm of the finite elements, or 0 for integers, which are not rounded."""
    return float(_widen(leaf).nan_to_num_(0, 0, 0).norm()) if _is_inexact(leaf) else 0


def _compute_distance(actual: Any, expected: Any, ignores_nonfinite: bool) -> float:
    """Return the L2 norm of the difference. Each unequal pair of integers contributes 1."""
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return 0 if repr(actual) == repr(expected) else math.inf
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if not _is_inexact(expected):
        return math.sqrt((actual != expected).sum())
    difference = _widen(actual).sub_(_widen(expected))
    if not math.isfinite(distance := float(difference.norm())):
        is_ignored = ~_widen(expected).isfinite() & (~_widen(actual).isfinite() | ignores_nonfinite)
        distance = float(difference.masked_fill_(is_ignored, 0).norm())
    return math.inf if math.isnan(distance) else distance


def _make_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _make_other_values(generator: torch.Generator, is_wide: bool, x: Tensor) -> Tensor:
    """Return random values that a model is likely to accept if it accepts `x`.

    Floating-point values span a wider range of both signs if `is_wide`, and otherwise [0, 1).
    Integers may be indices or masks, so they stay in a range similar to that of `x`.
    """
    if not x.numel():
        return x.clone()
    uniform = torch.rand(x.shape, dtype=torch.float64, generator=generator)
    if _is_inexact(x):
        magnitude = max(float(_widen(x).abs().nan_to_num(0, 0, 0).max()), _LARGE_VALUE)
        return ((2 * uniform - 1) * magnitude if is_wide else uniform).to(x.dtype)
    if not is_wide:
        return x.flip(0)
    low, high = min(float(_widen(x).min()), 0), max(float(_widen(x).max()), 1)
    return (low + uniform * (high - low + 1)).floor().to(x.dtype)


def _perturb(generator: torch.Generator, relative_size: float, x: Tensor) -> Tensor:
    """Add relative noise to `x`. Zeros change too, to break the ties that rounding may break."""
    if not (x.is_floating_point() and x.numel()):
        return x.clone()
    wide = _widen(x)
    magnitudes = wide.abs().nan_to_num(0, 0, 0)
    magnitudes = magnitudes.where(magnitudes > 0, float(magnitudes.mean()) or 1)
    noise = torch.randn(x.shape, dtype=torch.float64, generator=generator)
    return (wide + relative_size * magnitudes * noise).to(x.dtype)


def _perturb_inputs(run: _ModelCall, inputs: list[Any], perturb: _Perturbation) -> Outcome:
    return _compute_outcome(run, map_storages(perturb, inputs))


def _serialize_generators(objects: list[Any]) -> bytes:
    """Serialize the global random generators of Python and NumPy, and those in `objects`."""
    generator_types = (random.Random, np.random.RandomState, np.random.BitGenerator)
    generators = [item for item in objects if isinstance(item, generator_types)]
    return pickle.dumps((random.getstate(), np.random.get_state(), generators))


class Verifier:
    """A checker for the programs compiled from `graph`, a capture of `model`.

    In each method, `structure` is the pytree structure of the call's ``(args, kwargs)``.
    """

    def __init__(self, model: nn.Module, graph: Graph) -> None:
        self.model = model
        dtypes = {x.dtype.to_real() for x in map(get_metadata, graph.nodes) if x is not None}
        self.tolerance = max((_TOLERANCES.get(dtype, 0) for dtype in dtypes), default=0)
        self.is_random = any(node.users and is_random(node) for node in iterate_calls(graph))

    def run_model(
        self, structure: pytree.TreeSpec, inputs: list[Any], shares_tensors: bool
    ) -> Outcome:
        """Run a new copy of the model on a copy of `inputs`."""
        model = take_snapshot(self.model, shares_tensors=shares_tensors).model
        return _compute_outcome(partial(call_model, model, structure), inputs)

    def check_structure(self, actual: pytree.TreeSpec, expected: pytree.TreeSpec) -> None:
        if actual != expected:
            raise make_freeze_error(
                "the structure of its result depends on values or on earlier calls"
            )

    def check_call(
        self, program: _ModelCall, structure: pytree.TreeSpec, inputs: list[Any], expected: Outcome
    ) -> Any:
        """Return the result of `program` on a copy of `inputs`, if it agrees with `expected`."""
        actual = _compute_outcome(program, inputs)
        errors = self._find_errors(actual, expected, is_example=True)
        self._check_errors(errors, program, structure, inputs, "the example")
        return actual.result

    def check_program(
        self, program: _ModelCall, structure: pytree.TreeSpec, example: list[Any]
    ) -> None:
        """Raise `FreezeError` unless `program` gives the eager results within rounding error."""
        # The example runs last, to detect a value that a new copy retains from its first call.
        reference = take_snapshot(self.model)
        eager = partial(call_model, reference.model, structure)
        generator_states = _serialize_generators(reference.objects)
        for is_wide in (True, False):
            inputs = map_storages(partial(_make_other_values, _make_generator(0), is_wide), example)
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    actual, expected = (_compute_outcome(run, inputs) for run in (program, eager))
            # The model or the program rejects these inputs, as a real call would.
            except Exception:
                continue
            errors = self._find_errors(actual, expected, is_example=False)
            self._check_errors(errors, program, structure, inputs, "values other than the example")
        expected = _compute_outcome(eager, example)
        self.check_call(program, structure, example, expected)
        if self.is_random:
            return
        has_drawn = generator_states != _serialize_generators(reference.objects)
        for _ in range(_RANDOM_TRIAL_COUNT if has_drawn else 1):
            if self._find_errors(_compute_outcome(eager, example), expected, is_example=True):
                raise make_freeze_error("it gives different results for the same input")

    def _find_errors(
        self, actual: Outcome, expected: Outcome, is_example: bool
    ) -> dict[int, float]:
        """Return the distances that exceed the tolerance, by leaf index.

        Unless `is_example`, non-finite eager values are ignored: only the eager model may overflow.
        """
        self.check_structure(actual.structure, expected.structure)
        pairs = zip(actual.leaves, expected.leaves, strict=True)
        distances = [_compute_distance(*pair, not is_example) for pair in pairs]
        return {
            index: distance
            for index, distance in enumerate(distances)
            if distance and distance > self.tolerance * _compute_norm(expected.leaves[index])
        }

    def _check_errors(
        self,
        errors: dict[int, float],
        program: _ModelCall,
        structure: pytree.TreeSpec,
        inputs: list[Any],
        description: str,
    ) -> None:
        changes = self._measure_sensitivity(program, structure, inputs)
        while errors and (change := next(changes, None)):
            errors = {i: x for i, x in errors.items() if x > _SENSITIVITY_FACTOR * change[i]}
        if errors:
            raise make_freeze_error(
                "the exported graph and the eager model give different results on "
                f"{description}. The model may keep state between calls, draw Python's random "
                "numbers, or branch on a tensor's values behind is_compiling() or in a try block"
            )

    def _measure_sensitivity(
        self, program: _ModelCall, structure: pytree.TreeSpec, inputs: list[Any]
    ) -> Iterator[list[float]]:
        """Yield, for each trial, the change of each leaf under a small perturbation.

        The changes account for cancellation, thresholds and PyTorch's random numbers. Parameters
        are perturbed in the first call of a new copy, so that state does not contribute. Inputs are
        perturbed in `program`, so that a branch which export dropped does not contribute either.
        """
        runs = (
            partial(self._perturb_parameters, structure, inputs),
            partial(_perturb_inputs, program, inputs),
        )
        baselines = [run(partial(_perturb, _make_generator(0), 0)) for run in runs]
        for trial in range(_RANDOM_TRIAL_COUNT if self.is_random else _PERTURBATION_COUNT):
            # One of two opposite perturbations crosses a nearby threshold.
            relative_size = (-1) ** trial * self.tolerance / _SENSITIVITY_FACTOR
            for run, baseline in zip(runs, baselines, strict=True):
                with suppress(Exception):  # The perturbed values may not be valid.
                    outcome = run(partial(_perturb, _make_generator(trial // 2), relative_size))
                    pairs = zip(outcome.leaves, baseline.leaves, strict=True)
                    yield [_compute_distance(*pair, ignores_nonfinite=True) for pair in pairs]

    def _perturb_parameters(
        self, structure: pytree.TreeSpec, inputs: list[Any], perturb: _Perturbation
    ) -> Outcome:
        model = take_snapshot(self.model).model
        for parameter in model.parameters():
            parameter.copy_(perturb(parameter))
        return _compute_outcome(partial(call_model, model, structure), inputs)

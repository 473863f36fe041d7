"""Matching of a call's arguments to the example's, whether passed by position or by keyword."""

import inspect
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._private import has_forward_hooks, pytree
from .leaves import CONSTANT_TYPES


class _Argument(NamedTuple):
    description: tuple[pytree.TreeSpec, list[Any]]  # the structure, and each leaf's description
    tensor_indices: list[int]  # indices of its tensors among the leaves of the call


def _describe_leaf(leaf: Any) -> Any:
    return Tensor if isinstance(leaf, Tensor) else (type(leaf), repr(leaf))


class ArgumentMatcher:
    """The arguments of the example call ``model(*args, **kwargs)``, by parameter name."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        # A hook can distinguish positional from keyword arguments, and defaults from omitted ones.
        signature = None if has_forward_hooks(model) else inspect.signature(model.forward)
        parameters = list(signature.parameters.values()) if signature else []
        self._names = {
            index: parameter.name
            for index, parameter in enumerate(parameters)
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        }
        self._defaults: dict[Any, Any] = {
            parameter.name: _describe_leaf(parameter.default)
            for parameter in parameters
            if isinstance(parameter.default, CONSTANT_TYPES)
        }
        self._example = dict(self._iterate_arguments(args, kwargs))

    def _iterate_arguments(self, args: Any, kwargs: Any) -> Iterator[tuple[Any, _Argument]]:
        """Yield the name, or else the index, of each argument that differs from its default."""
        leaf_count = 0
        for key, value in (*enumerate(args), *kwargs.items()):
            name, (leaves, structure) = self._names.get(key, key), pytree.tree_flatten(value)
            descriptions = list(map(_describe_leaf, leaves))
            if not (structure.is_leaf() and descriptions == [self._defaults.get(name)]):
                indices = [i for i, x in enumerate(descriptions, leaf_count) if x is Tensor]
                yield name, _Argument((structure, descriptions), indices)
            leaf_count += len(leaves)

    def match_call(self, args: Any, kwargs: Any) -> list[int] | str:
        """Return, for each tensor of the example, its index among the leaves of this call.

        If anything but the tensors differs from the example, return a description of that.
        """
        if any(self._names.get(index) in kwargs for index in range(len(args))):
            return "an argument is passed both by position and by keyword"
        actual, expected = dict(self._iterate_arguments(args, kwargs)), self._example
        if names := [
            name
            for name in expected | actual
            if name not in actual.keys() & expected.keys()
            or actual[name].description != expected[name].description
        ]:
            values = {self._names.get(index, index): x for index, x in enumerate(args)} | kwargs
            shown = {
                name: reprlib.repr(values[name]) if name in values else "omitted" for name in names
            }
            listing = ", ".join(f"{name}={value}" for name, value in shown.items())
            return f"these arguments differ from those that freeze received: {listing}"
        return [index for name in expected for index in actual[name].tensor_indices]

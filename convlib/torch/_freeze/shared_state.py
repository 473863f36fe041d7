"""Rollback of the model's writes to the variables that a snapshot shares with the model."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._private import is_fake
from .snapshot import iterate_references
from .variables import Variable

_CONTAINER_TYPES = (dict, OrderedDict, defaultdict, list, deque, set)


def _get_members(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


class SharedState:
    """The shared `variables`, and the containers that are reachable from them.

    Only a variable or container that has received one of export's fake tensors is restored, since
    the model's code writes there in every call. Caches and writes by other threads are preserved.
    """

    def __init__(self, variables: list[Variable]) -> None:
        self.variables = variables
        self.containers: dict[int, Any] = {
            id(container): container
            for item in iterate_references([variable.get_value() for variable in variables])
            for container in (item, getattr(item, "__dict__", None))
            if type(container) in _CONTAINER_TYPES
        }
        self.written_ids: set[int] = set()

    def discard_unwritten(self) -> None:
        """Stop saving what has received no fake tensor so far."""
        self.variables = [x for x in self.variables if id(x) in self.written_ids]
        self.containers = {key: x for key, x in self.containers.items() if key in self.written_ids}

    @contextmanager
    def restore_on_exit(self) -> Iterator[None]:
        values = [(variable, variable.get_value()) for variable in self.variables]
        contents = [(container, copy.copy(container)) for container in self.containers.values()]
        try:
            yield
        finally:
            for variable, value in values:
                if self._is_written(variable, [variable.get_value()], [value]):
                    variable.set_value(value)
            for container, saved in contents:
                if self._is_written(container, _get_members(container), _get_members(saved)):
                    container.clear()
                    (container.update if isinstance(saved, dict | set) else container.extend)(saved)

    def _is_written(self, holder: Any, members: list[Any], saved_members: list[Any]) -> bool:
        saved_ids = set(map(id, saved_members))
        new_members = [member for member in members if id(member) not in saved_ids]
        if any(map(is_fake, iterate_references(new_members))):
            self.written_ids.add(id(holder))
        return id(holder) in self.written_ids

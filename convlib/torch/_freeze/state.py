"""Detection of changes to a model's Python attributes, which export treats as constants."""

from collections import deque
from collections.abc import Iterable, Mapping
from logging import Logger
from numbers import Number
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_VALUE_TYPES = (Tensor, np.ndarray, np.generic, Number, str, type(None))
_GLOBAL_TYPES = (type, ModuleType, Logger)  # objects shared by the whole process


def _iterate_children(item: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(item, Mapping):
        return item.items()
    if isinstance(item, (list, tuple, deque)):
        return enumerate(item)
    return () if isinstance(item, _GLOBAL_TYPES) else getattr(item, "__dict__", {}).items()


def _find_values(model: nn.Module) -> dict[str, Any]:
    """Return the tensors, arrays and scalars in the attributes of `model`, by dotted path."""
    values, visited_ids, pending = {}, set(), deque[tuple[str, Any]]([("", model)])
    while pending:
        path, item = pending.popleft()
        if isinstance(item, _VALUE_TYPES):
            values[path[1:].replace("_modules.", "")] = item
        elif id(item) not in visited_ids:
            visited_ids.add(id(item))
            pending += [(f"{path}.{key}", child) for key, child in _iterate_children(item)]
    return values


def get_storages(values: Iterable[Any]) -> set[torch.UntypedStorage]:
    """Return the storages of the strided tensors in `values`.

    A storage keeps the same Python object while it is referenced, so the sets can be compared.
    """
    strided_tensors = (x for x in values if isinstance(x, Tensor) and x.layout is torch.strided)
    return {tensor.untyped_storage() for tensor in strided_tensors}


def _compute_fingerprint(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return Tensor if isinstance(value, Tensor) else repr(value)


class ModelState:
    """A record of the attributes of a model at one time."""

    def __init__(self, model: nn.Module) -> None:
        values = _find_values(model)
        self.storages = get_storages(values.values())
        self.fingerprints = {(path, _compute_fingerprint(value)) for path, value in values.items()}

    def find_changed_paths(self, earlier: "ModelState") -> list[str]:
        """Return the paths that were added, removed or changed. Tensor contents are ignored."""
        return sorted({path for path, _ in self.fingerprints ^ earlier.fingerprints})

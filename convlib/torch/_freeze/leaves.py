"""Functions on the pytree leaves of a call's ``(args, kwargs)``."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._private import pytree

CONSTANT_TYPES = (bool, int, float, str, type(None))


def call_model(model: nn.Module, structure: pytree.TreeSpec, leaves: Any) -> Any:
    args, kwargs = pytree.tree_unflatten(leaves, structure)
    return model(*args, **kwargs)


def map_storages(function: Callable[[Tensor], Tensor], leaves: Any) -> Any:
    """Apply `function` to the storage range of each tensor, keeping the shape and strides."""

    def map_storage(x: Tensor) -> Tensor:
        span = 1 + sum(
            (size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)
        )
        elements = x.detach().as_strided([span if x.numel() else 0], [1])
        return function(elements).as_strided(x.shape, x.stride())

    return pytree.tree_map_only(Tensor, map_storage, leaves)


def copy_leaves(leaves: Any) -> Any:
    """Copy each tensor, since a model may mutate it and export merges identical inputs."""
    return map_storages(Tensor.clone, leaves)

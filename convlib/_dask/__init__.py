"""Public calls on Dask arrays: validated at once, like in-memory calls, and computed lazily.

`calls` validates the arguments, and `axis_blocks` partitions one axis. `passes`, `padding` and
`windows` combine the axes into the tasks of one block, which `graph` collects when `collection`
requests that block. `tasks` has the functions that run on the workers. All these modules import
Dask, so they are loaded by the first call that has a Dask operand.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from .._common.aliases import Array


def _defer_import(name: str) -> Callable[..., Array]:
    def call(*arguments: Any) -> Array:
        return getattr(import_module(".calls", __name__), name)(*arguments)

    return call


convolve = _defer_import("convolve")
compute_bias_gradient = _defer_import("compute_bias_gradient")
filter_blocks = _defer_import("filter_blocks")
pad = _defer_import("pad")
fold_padding = _defer_import("fold_padding")

"""The cache of checks and plans, which cost several times as much as a small call's work.

It holds at most 64 MiB: half for `_MAX_ENTRY_COUNT` entries of up to `_ENTRY_BYTES` each, and half
for larger plans, which state their size as `nbytes`. The oldest entries are evicted. Each
update is one atomic operation, so there is no lock for a forked child to inherit.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

from .aliases import Array
from .call_key import make_call_key

_Value = TypeVar("_Value")

_MAX_ENTRY_COUNT = 2048
_ENTRY_BYTES = 16 << 10
_MAX_LARGE_BYTES = 32 << 20
_entries: OrderedDict[Hashable, Any] = OrderedDict()
_large_sizes: OrderedDict[Hashable, int] = OrderedDict()  # of the large entries of `_entries`
lookup = _entries.get


def clear_cache() -> None:
    _entries.clear()
    _large_sizes.clear()


def get_nbytes(plan: object) -> int:
    """The bytes that `plan` holds, besides a few small objects."""
    return getattr(plan, "nbytes", 0)


def _store_entry(key: Hashable, plan: Any) -> None:
    nbytes = get_nbytes(plan)
    if nbytes > _MAX_LARGE_BYTES:
        return
    with suppress(KeyError):  # Other threads may have emptied a table.
        if nbytes > _ENTRY_BYTES // 2:
            _large_sizes[key] = nbytes
            while sum(list(dict.values(_large_sizes))) > _MAX_LARGE_BYTES:
                _entries.pop(_large_sizes.popitem(last=False)[0], None)
        _entries[key] = plan
        while len(_entries) > _MAX_ENTRY_COUNT:
            _large_sizes.pop(_entries.popitem(last=False)[0], None)


def get_or_create(key: Hashable, make: Callable[..., _Value], *arguments: Any) -> _Value:
    """``make(*arguments)``, or the result cached for an equal key. The key None is not cached."""
    value: _Value | None = lookup(key)
    if value is None:
        value = make(*arguments)
        if key is not None:
            _store_entry(key, value)
    return value


def call_cached(check: Callable[..., _Value], arrays: tuple[Array, ...], *options: Any) -> _Value:
    """``check(*arrays, *options)``, reused for arrays of the same device, shape, strides and dtype.

    `check` is a module's function, reads no element, and returns nothing that can change.
    """
    key = make_call_key(check, arrays, options)
    return lookup(key) or get_or_create(key, check, *arrays, *options)

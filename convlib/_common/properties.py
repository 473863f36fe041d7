"""A cached property that is safe across `fork`."""

import functools
from typing import Any, TypeVar, overload

_Value = TypeVar("_Value")


class cached_property(functools.cached_property[_Value]):  # noqa: N801 - a decorator
    """Before Python 3.12, `functools.cached_property` holds one lock for all instances while it
    computes a value, and a child that is forked meanwhile deadlocks. This one takes no lock, so
    threads may each compute the value; all get the first that is stored."""

    @overload
    def __get__(self, instance: None, owner: Any = None) -> "cached_property[_Value]": ...

    @overload
    def __get__(self, instance: object, owner: Any = None) -> _Value: ...

    def __get__(self, instance: object, owner: Any = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(str(self.attrname), self.func(instance))

"""Resolves the names that `convlib.ndimage` and `convlib.signal` lack to SciPy's objects.

Each function takes the globals of one of those modules. SciPy is imported on first use.
"""

from importlib import import_module
from inspect import isfunction
from types import ModuleType
from typing import Any


def list_function_names(namespace: dict[str, Any]) -> list[str]:
    """Returns the names of the public functions that the module defines itself."""
    return [
        name
        for name, value in namespace.items()
        if isfunction(value) and value.__module__ == namespace["__name__"] and name[0] != "_"
    ]


def import_scipy_module(namespace: dict[str, Any]) -> ModuleType:
    """Returns SciPy's module of the same name."""
    return import_module(f"scipy.{namespace['__name__'].rpartition('.')[2]}")


def list_public_names(namespace: dict[str, Any]) -> list[str]:
    """Returns the module's own functions, and SciPy's public names if it is installed."""
    try:
        scipy_names = import_scipy_module(namespace).__all__
    except ModuleNotFoundError:
        scipy_names = []
    return sorted({*list_function_names(namespace), *scipy_names})


def get_attribute(namespace: dict[str, Any], name: str) -> Any:
    """The module's `__getattr__`. It also supplies `__all__`, which depends on SciPy's version."""
    if name == "__all__":
        return list_public_names(namespace)
    message = f"module {namespace['__name__']!r} has no attribute {name!r}"
    if name.startswith("_"):
        raise AttributeError(message)
    try:
        module = import_scipy_module(namespace)
    except ModuleNotFoundError as error:
        raise AttributeError(
            f"{message}. Names that convlib does not implement come from SciPy: install it with "
            "`pip install scipy`"
        ) from error
    return getattr(module, name)

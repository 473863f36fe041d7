"""The global and closure variables that Python code uses, found without running it.

Application code is all code outside the standard library and the installed packages. Library
globals hold process-wide registries and settings, so they are never copied.
"""

import dis
import gc
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from inspect import unwrap
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

# convlib, NumPy and PyTorch may also be imported from a source checkout.
_LIBRARIES = sys.stdlib_module_names | {"convlib", "numpy", "torch"}


@dataclass(eq=False, slots=True)
class Variable:
    scope: Any  # a dictionary of globals, or a closure cell
    name: str

    @property
    def key(self) -> tuple[int, str]:
        return id(self.scope), self.name

    @property
    def is_bound(self) -> bool:
        """Whether `scope` holds a value. It does not for a builtin or an unassigned variable."""
        if isinstance(self.scope, CellType):
            return bool(gc.get_referents(self.scope))
        return self.name in self.scope

    def is_assigned_by(self, function: Any) -> bool:
        operation = "STORE_DEREF" if isinstance(self.scope, CellType) else "STORE_GLOBAL"
        return self.name in _find_names(function, operation)

    def get_value(self) -> Any:
        """Return the value, or None if the variable is not bound."""
        if not self.is_bound:
            return None
        return (
            self.scope.cell_contents if isinstance(self.scope, CellType) else self.scope[self.name]
        )

    def set_value(self, value: Any) -> None:
        if isinstance(self.scope, CellType):
            self.scope.cell_contents = value
        else:
            self.scope[self.name] = value


def is_application_module(namespace: Mapping[str, Any]) -> bool:
    """Return whether `namespace`, the globals of a module, belongs to application code."""
    package = str(namespace.get("__name__")).partition(".")[0]
    path = str(namespace.get("__file__"))
    return not (package in _LIBRARIES or "site-packages" in path or "dist-packages" in path)


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def _find_names(function: Any, *operations: str) -> set[str]:
    """Return the operands of the bytecode `operations` in `function` and its nested functions."""
    instructions = (
        _iterate_instructions(function.__code__) if type(function) is FunctionType else ()
    )
    return {item.argval for item in instructions if item.opname in operations}


def find_attribute_names(function: Any) -> set[str]:
    function = unwrap(function) if type(function) is FunctionType else function
    return _find_names(function, "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


def find_global_variables(function: FunctionType) -> list[Variable]:
    names = _find_names(function, "LOAD_GLOBAL", "STORE_GLOBAL")
    return [Variable(function.__globals__, name) for name in sorted(names)]


def find_variables(function: FunctionType) -> list[Variable]:
    """Return the closure variables of `function` and, in application code, the globals it uses."""
    variables = list(map(Variable, function.__closure__ or (), function.__code__.co_freevars))
    if is_application_module(function.__globals__):
        variables += find_global_variables(function)
    return variables


def find_members(cls: type) -> list[tuple[str, Any]]:
    """Return the attributes that application code defines for `cls`, in method resolution order."""
    return [
        member
        for base in cls.__mro__
        if is_application_module(getattr(sys.modules.get(base.__module__), "__dict__", {}))
        for member in vars(base).items()
    ]


def find_reachable_variables(roots: Iterable[Any], attribute_names: set[str]) -> list[Variable]:
    """Return the variables reachable from `roots` through functions, classes and imported modules.

    `attribute_names` holds the attributes that other code reads. Subclasses of `nn.Module` are not
    searched: the caller handles them.
    """
    variables: list[Variable] = []
    attributes: list[Variable] = []  # attributes of the classes and modules visited so far
    names, visited, pending = set(attribute_names), set(), list(roots)
    while pending:
        item, new_variables = pending.pop(), []
        item_type = type(item)
        if id(item) in visited:
            pass
        elif item_type is FunctionType:
            new_variables = find_variables(item)
            names |= find_attribute_names(item)
        elif item_type is ModuleType and is_application_module(vars(item)):
            attributes += [Variable(vars(item), x) for x in dir(item) if not x.startswith("__")]
        elif item_type in (MethodType, classmethod, staticmethod, property):
            pending.append(item.fget if item_type is property else item.__func__)
        elif not issubclass(item_type, type):
            pending.append(item_type)
        elif not issubclass(item, nn.Module):
            attributes += [Variable({name: member}, name) for name, member in find_members(item)]
        visited.add(id(item))
        if not pending:
            new_variables += [x for x in attributes if x.name in names or x.name.startswith("__")]
            attributes = [x for x in attributes if not (x.name in names or x.name.startswith("__"))]
        variables += new_variables
        pending += [variable.get_value() for variable in new_variables]
    return variables

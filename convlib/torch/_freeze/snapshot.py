"""A copy of a model that includes what its hooks, closures and methods reach.

`copy.deepcopy` shares functions, so a copied hook would still act on the original model. Here each
function in the deep copy is replaced by one whose variables hold copies.
"""

import copy
import functools
import gc
import mmap
import sys
import threading
import weakref
from collections import deque
from collections.abc import Container, Iterator
from contextlib import suppress
from inspect import getattr_static, isclass
from itertools import islice, repeat
from logging import Logger
from operator import is_not
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .errors import make_freeze_error
from .variables import (
    Variable,
    find_attribute_names,
    find_global_variables,
    find_members,
    find_reachable_variables,
    find_variables,
    is_application_module,
)

# Sentinels, modules and locks are useful only through their identity, so they are shared.
_IDENTITY_TYPES = (object, ModuleType, type(threading.Lock()), type(threading.RLock()))
_LEAF_TYPES = (Tensor, type, FunctionType, Logger, ModuleType)
# `deepcopy` shares the bound builtin methods of these types.
_MUTABLE_TYPES = (Tensor, dict, list, set, deque)
_CACHE_TYPE = type(functools.cache(int))
_MIN_MAPPED_BYTES = 256 << 10


class Snapshot(NamedTuple):
    model: nn.Module
    objects: list[Any]  # every object that was copied
    shared_variables: list[Variable]  # variables that the copy uses and that could not be copied


def iterate_references(value: Any, skipped_ids: Container[int] = ()) -> Iterator[Any]:
    """Yield `value` and the objects reachable from it, without entering any of `_LEAF_TYPES`."""
    visited, pending = set(), [value]
    while pending:
        item = pending.pop()
        if id(item) not in visited and id(item) not in skipped_ids:
            visited.add(id(item))
            pending += () if issubclass(type(item), _LEAF_TYPES) else gc.get_referents(item)
            yield item


@functools.lru_cache
def _find_slots(item_type: type) -> list[Any]:
    members = (member for base in item_type.__mro__ for member in vars(base).values())
    return [member for member in members if type(member) is MemberDescriptorType]


def _is_large_parameter(item: Any) -> bool:
    if type(item) is not nn.Parameter or item.layout is not torch.strided or item.is_quantized:
        return False
    return item.is_cpu and item.is_contiguous() and item.nbytes >= _MIN_MAPPED_BYTES


def _copy_to_memory_map(parameter: nn.Parameter) -> nn.Parameter:
    """Copy `parameter`. Unlike `malloc`, a map returns a temporary copy's pages to the system."""
    memory = mmap.mmap(-1, parameter.nbytes, access=mmap.ACCESS_COPY)
    values = torch.frombuffer(memory, dtype=parameter.dtype).view(parameter.shape)
    return nn.Parameter(values.copy_(parameter.detach()), parameter.requires_grad)


def _copy_code(code: CodeType) -> CodeType:
    """Copy `code`, because `torch.compile` ties each code object's cache to one set of globals."""
    constants = [_copy_code(x) if isinstance(x, CodeType) else x for x in code.co_consts]
    return code.replace(co_consts=tuple(constants))


def _is_library_attribute(function: FunctionType) -> bool:
    namespace = getattr(sys.modules.get(function.__module__), "__dict__", {})
    return namespace.get(function.__name__) is function and not is_application_module(namespace)


def _has_data(function: FunctionType) -> bool:
    """Return whether `function` uses a variable whose value is neither a class nor a module."""
    bound = [variable for variable in find_variables(function) if variable.is_bound]
    return any(not isinstance(variable.get_value(), type | ModuleType) for variable in bound)


class _ModelCopier:
    """The state of one `take_snapshot` call."""

    def __init__(self, shares_tensors: bool) -> None:
        self.shares_tensors = shares_tensors
        # `deepcopy` maps the id of each original to its copy, and keeps the originals alive in a
        # list under the id of the memo itself.
        self.memo: dict[int, Any] = {}
        self.memo[id(self.memo)] = []
        self.objects: list[Any] = []
        self.replacements: dict[int, tuple[Any, Any]] = {}  # (original, copy) by the id of either
        self.scopes: dict[int, Any] = {}  # the copied globals and cells, by the original's id
        self.variables: dict[tuple[int, str], tuple[Variable, Variable]] = {}  # (original, copy)
        self.shared_variables: list[Variable] = []
        self.attribute_names = {"forward"}  # attributes that a call of the model may read

    def copy_model(self, model: nn.Module) -> Snapshot:
        objects = self._deepcopy(model)
        model_ids = set(self.memo)
        self._replace_members(objects)
        self._share_variables(self._bind_methods(), model_ids)
        return Snapshot(self.memo.get(id(model), model), self.objects, self.shared_variables)

    def _deepcopy(self, value: Any) -> list[Any]:
        """Add the deep copy of `value` to the memo, unless that fails. Returns the new objects."""
        memo, old_count = self.memo, len(self.memo)
        try:
            for item in iterate_references(value, self.memo):
                is_tensor = issubclass(type(item), Tensor)
                if type(item) in _IDENTITY_TYPES or (is_tensor and self.shares_tensors):
                    memo[id(item)] = item
                elif is_tensor and not item.is_leaf:
                    # `deepcopy` rejects non-leaf tensors, such as the weight of `weight_norm`.
                    memo[id(item)] = item.detach().clone()
                    memo[id(memo)].append(item)
                elif _is_large_parameter(item):
                    memo[id(item)] = _copy_to_memory_map(item)
                    memo[id(memo)].append(item)
            copy.deepcopy(value, memo)
        except Exception:
            while len(memo) > old_count:
                memo.popitem()
            raise
        entries = islice(reversed(memo.items()), len(memo) - old_count)
        objects = [item for key, item in entries if key != id(item)]
        # `__setstate__` may have made a closure or a weak reference that reaches a new object.
        memo.update({id(item): item for item in objects})
        self.objects += objects
        return objects

    def _copy_value(self, value: Any) -> Any:
        """Return a copy of `value`. An uncopyable value that holds no tensor is shared."""
        try:
            objects = self._deepcopy(value)
        except Exception:
            if any(issubclass(type(item), Tensor) for item in iterate_references(value, self.memo)):
                raise
            return value
        self._replace_members(objects)
        return self._replace_reference(self.memo.get(id(value), value))

    def _replace_members(self, objects: list[Any]) -> None:
        """Apply `_replace_reference` in place to the members of the newly copied `objects`."""
        for holder in objects:
            if isinstance(holder, functools.partial):
                state = (
                    *self._replace_reference((holder.func, holder.args)),
                    holder.keywords,
                    vars(holder),
                )
                holder.__setstate__(state)  # type: ignore[attr-defined]
            elif isinstance(holder, set):
                members = list(map(self._replace_reference, holder))
                holder.clear()
                holder.update(members)
            for container in (holder, getattr(holder, "__dict__", None)):
                if isinstance(container, dict | list | deque):
                    keys = container if isinstance(container, dict) else range(len(container))
                    for key in list(keys):
                        if (result := self._replace_reference(item := container[key])) is not item:
                            container[key] = result
            for slot in _find_slots(holder.__class__):
                with suppress(AttributeError):  # A slot may be empty or read-only.
                    if (
                        result := self._replace_reference(item := slot.__get__(holder))
                    ) is not item:
                        slot.__set__(holder, result)

    def _replace_reference(self, item: Any) -> Any:
        """Copy `item` if `deepcopy` shares it: a function, or a reference to an original object.

        Any other `item` is returned unchanged.
        """
        item_type, result = type(item), item
        if id(item) in self.replacements:
            return self.replacements[id(item)][1]
        if item_type is FunctionType:
            return self._copy_function(item)
        if item_type is MethodType:
            result = MethodType(self._replace_reference(item.__func__), item.__self__)
        elif item_type is BuiltinMethodType and isinstance(item.__self__, _MUTABLE_TYPES):
            result = getattr(self._copy_value(item.__self__), item.__name__)
        elif (
            item_type is _CACHE_TYPE
            and (inner := self._replace_reference(item.__wrapped__)) != item.__wrapped__
        ):
            result = functools.lru_cache(**item.cache_parameters())(inner)
        elif item_type is weakref.ref:
            # The reference becomes a strong one, since nothing else may keep the copy alive.
            result = functools.partial(next, repeat(self._copy_value(item())))
        elif issubclass(item_type, tuple):
            members = list(map(self._replace_reference, item))
            if any(map(is_not, members, item)):
                result = tuple.__new__(item_type, members)
        if result is not item:
            self._record_replacement(item, result)
        return result

    def _record_replacement(self, original: Any, result: Any) -> None:
        self.replacements[id(original)] = self.replacements[id(result)] = original, result

    def _copy_function(self, function: FunctionType) -> FunctionType:
        code, namespace, cells = function.__code__, function.__globals__, function.__closure__ or ()
        if is_application_module(namespace):
            code, namespace = _copy_code(code), self.scopes.setdefault(id(namespace), {**namespace})
        else:
            self.shared_variables += find_global_variables(function)
            if not cells or _is_library_attribute(function):
                self._record_replacement(function, function)
                return function
        closure = tuple(self.scopes.setdefault(id(cell), CellType()) for cell in cells)
        result = FunctionType(code, namespace, function.__name__, closure=closure)
        self._record_replacement(function, result)
        self.attribute_names |= find_attribute_names(function)
        for name in ("__defaults__", "__kwdefaults__", "__dict__", "__module__"):
            setattr(result, name, self._copy_value(getattr(function, name)))
        for variable in find_variables(function):
            if variable.key not in self.variables:
                copied_variable = Variable(self.scopes[id(variable.scope)], variable.name)
                self.variables[variable.key] = variable, copied_variable
                if variable.is_bound:
                    copied_variable.set_value(self._copy_value(variable.get_value()))
        return result

    def _bind_methods(self) -> list[Any]:
        """Give each layer copies of the methods that a call may reach, as instance attributes.

        Returns the members that stay shared. An instance cannot override a property, a special
        method, or a method that is reached through `super`.
        """
        shared: dict[int, Any] = {}
        visited = set()
        while pending := [
            (layer, name, member)
            for layer in self.objects
            if isinstance(layer, nn.Module)
            for name, member in find_members(type(layer))
            if name in self.attribute_names or (name.startswith("__") and name != "__init__")
            if (id(layer), id(member)) not in visited
        ]:
            for layer, name, member in pending:
                visited.add((id(layer), id(member)))
                is_method = type(member) is FunctionType and not name.startswith("__")
                if is_method and getattr_static(type(layer), name) is member and _has_data(member):
                    if name not in vars(layer):
                        vars(layer)[name] = self._replace_reference(MethodType(member, layer))
                elif id(member) not in shared:
                    shared[id(member)] = member
                    self.shared_variables.append(Variable({name: member}, name))
                    self.attribute_names |= find_attribute_names(member)
        return list(shared.values())

    def _share_variables(self, shared_members: list[Any], model_ids: set[int]) -> None:
        """Make copied code use the original of each variable that uncopied code also uses.

        The objects in `model_ids`, which belong to the model itself, are never shared.
        """
        values = [original.get_value() for original, _ in self.variables.values()]
        holders = [item if type(item) is ModuleType else type(item) for item in values]
        holders += [*filter(isclass, values), *set(map(type, self.objects))]
        variables = find_reachable_variables(shared_members + holders, self.attribute_names)
        self.shared_variables += variables
        shared_keys = {variable.key for variable in variables}
        shared_values = [variable.get_value() for variable in variables]
        shared_ids = set(map(id, shared_values)) - model_ids
        functions = [original for original, _ in self.replacements.values()]
        functions += shared_members + shared_values
        for key, (original, copied_variable) in self.variables.items():
            if key in shared_keys and any(original.is_assigned_by(item) for item in functions):
                raise RuntimeError(f"its code assigns to the shared variable {original.name}")
            if original.is_bound and id(original.get_value()) in shared_ids:
                copied_variable.set_value(original.get_value())
            elif copied_variable.get_value() is original.get_value():
                self.shared_variables.append(original)


def take_snapshot(model: nn.Module, *, shares_tensors: bool = False) -> Snapshot:
    """Return a copy of `model` in evaluation mode, whose calls do not modify the original.

    If `shares_tensors` is true, the copy references the tensors of `model`, and no tensor operation
    is executed.
    """
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        raise make_freeze_error("it has lazy layers with uninitialized weights: call it once first")
    try:
        snapshot = _ModelCopier(shares_tensors).copy_model(model)
    except Exception as error:
        raise make_freeze_error(f"it cannot be copied: {error}") from error
    snapshot.model.eval()
    return snapshot

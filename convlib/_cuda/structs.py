"""C++ structs that are generated from NamedTuples, so that each has one definition.

A field is an `Index`, an `int`, `bool` or enum (a C++ int), a `float` (a double), another such
struct, or a tuple of one of these (an array). A first field named `base` is a base class.
"""

import re
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Annotated, Any, NamedTuple, get_args

Index = Annotated[int, "Index"]
Struct = tuple[Any, ...]

_CODES = {"int": "i", "unsigned": "I", "double": "d"}


class Divisor(NamedTuple):
    """Division of a 31-bit number by a multiplication (Granlund and Montgomery, 1994)."""

    value: Index = 1
    multiplier: Annotated[int, "unsigned"] = 1
    shift: int = 0


def make_divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, (2**32 * (2**shift - value)) // value + 1 & 0xFFFFFFFF, shift)


def flatten(fields: Struct) -> Iterator[Any]:
    for field in fields:
        if isinstance(field, tuple):
            yield from flatten(field)
        else:
            yield field


def format_initializer(value: Any) -> str:
    if isinstance(value, tuple):
        return f"{{{', '.join(map(format_initializer, value))}}}"
    return str(int(value))


def declare_enum(enum: type[IntEnum]) -> str:
    """Each member's prefix is the last word of the class's name, as in AXIS_WIDTH."""
    prefix = re.findall("[A-Z][a-z]*", enum.__name__)[-1].upper()
    names = ", ".join(f"{prefix}_{item.name} = {item.value}" for item in enum)
    return f"enum {{ {names} }};\n"


class StructLayout(NamedTuple):
    """One type in C++."""

    name: str
    codes: str  # for the `struct` module, with explicit padding
    alignment: int
    declarations: tuple[str, ...] = ()  # of it and of its fields' types, in order


def _get_size(codes: str) -> int:
    return struct.calcsize(f"<{codes}")


def _pad(codes: str, alignment: int) -> str:
    return codes + "x" * (-_get_size(codes) % alignment)


def _describe_struct(value: Struct, index_code: str) -> StructLayout:
    name, base, lines, codes, alignment = type(value).__name__, "", [], "", 1
    declarations: list[str] = []
    for (field, annotation), item in zip(type(value).__annotations__.items(), value, strict=True):
        is_array = getattr(annotation, "__origin__", None) is tuple
        if is_array:
            layout = describe(item[0], index_code, get_args(annotation)[0])
        else:
            layout = describe(item, index_code, annotation)
        codes = _pad(codes, layout.alignment) + layout.codes * (len(item) if is_array else 1)
        alignment = max(alignment, layout.alignment)
        declarations += layout.declarations
        if field == "base":
            base = f" : {layout.name}"
        else:
            lines.append(f"    {layout.name} {field}{f'[{len(item)}]' if is_array else ''};\n")
    codes = _pad(codes, alignment)
    declarations.append(
        f"struct {name}{base} {{\n{''.join(lines)}}};\n"
        f"static_assert(sizeof({name}) == {_get_size(codes)});\n"
    )
    return StructLayout(name, codes, alignment, tuple(dict.fromkeys(declarations)))


def describe(value: Any, index_code: str, annotation: Any = None) -> StructLayout:
    """The layout of `value`'s type, where an `Index` has the `struct` code `index_code`."""
    if isinstance(value, tuple):
        return _describe_struct(value, index_code)
    name = "double" if annotation is float else getattr(annotation, "__metadata__", ["int"])[0]
    code = _CODES.get(name, index_code)
    return StructLayout(name, code, _get_size(code))

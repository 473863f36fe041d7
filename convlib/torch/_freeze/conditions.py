"""The conditions on the input sizes under which an exported graph is valid."""

from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from .._private import (
    format_expression,
    get_example_size,
    get_expression_globals,
    get_size_guards,
    get_symbol_name,
)
from .metadata import SymbolicSize, TensorMetadata


@lru_cache(maxsize=4096)
def _compile_expression(expression: str) -> CodeType:
    return compile(expression, "<size expression>", "eval")


class SizeValues(dict[str, Any]):
    """The values of size expressions for one call. Each is evaluated when it is first read."""

    def __init__(self, symbols: dict[str, int]) -> None:
        self._namespace = get_expression_globals() | symbols

    def __missing__(self, expression: str) -> Any:
        value = self[expression] = eval(_compile_expression(expression), self._namespace)
        return value

    def substitute(self, item: Any) -> Any:
        """Return the value of `item` if it is a `SymbolicSize`, and otherwise `item`."""
        return self[item.expression] if type(item) is SymbolicSize else item


def _get_layout_numbers(x: Tensor) -> tuple[Any, ...]:
    return (*x.shape, *x.stride(), x.storage_offset())


class SizeConditions:
    """Export's guards for the fake tensors `inputs`, and the assumptions that the passes make."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        # For each symbol: the index of an input, and an index into its `_get_layout_numbers`.
        self._sources: dict[str, tuple[int, int]] = {}
        for input_index, x in enumerate(inputs):
            for index, number in enumerate(_get_layout_numbers(x)):
                if symbol := get_symbol_name(number):
                    self._sources.setdefault(symbol, (input_index, index))
        self._expressions = dict.fromkeys(get_size_guards(inputs, self._sources))
        # The symbolic sizes of the axes of all tensors in the graph.
        self.axis_sizes: dict[SymbolicSize, None] = {}
        self.inputs: list[Any] = [self.convert_tensor(x) for x in inputs]

    def require_equal(self, first: int | SymbolicSize, second: int | SymbolicSize) -> None:
        left, right = (getattr(size, "expression", size) for size in (first, second))
        self._expressions[f"({left}) == ({right})"] = None

    def convert_size(self, size: int | torch.SymInt) -> int | SymbolicSize | None:
        """Convert one of export's integers. Returns None if it depends on tensor values."""
        if type(size) is int or (example_value := get_example_size(size)) is None:
            return size if type(size) is int else None
        expression = format_expression(size)
        is_constant = expression == str(example_value)
        return example_value if is_constant else SymbolicSize(expression, example_value)

    def convert_tensor(self, value: Any) -> TensorMetadata | None:
        """Return the metadata of `value`, unless it is no strided tensor or is data-dependent."""
        if not isinstance(value, Tensor) or value.layout is not torch.strided:
            return None
        shape, strides = (list(map(self.convert_size, x)) for x in (value.shape, value.stride()))
        if None in shape + strides:
            return None
        for axis, size in enumerate(shape):
            if isinstance(size, SymbolicSize) and size.example_value == 0:
                self.require_equal(size, 0)
                shape[axis] = 0
            elif isinstance(size, SymbolicSize):
                self._expressions[f"({size.expression}) > 0"] = self.axis_sizes[size] = None
        return TensorMetadata(tuple(shape), tuple(strides), value.dtype)

    def evaluate(self, inputs: Sequence[Tensor]) -> SizeValues | str:
        """Return the sizes for `inputs`, or a description of a condition that they violate."""
        for x, expected in zip(inputs, self.inputs, strict=True):
            is_cpu_array = x.is_cpu and x.layout is torch.strided
            if not (is_cpu_array and (x.ndim, x.dtype) == (expected.ndim, expected.dtype)):
                return f"an input must be a strided {expected.ndim}-D {expected.dtype} CPU tensor"
        numbers = list(map(_get_layout_numbers, inputs))
        symbols = {name: numbers[i][index] for name, (i, index) in self._sources.items()}
        values = SizeValues(symbols)
        for x, expected in zip(inputs, self.inputs, strict=True):
            if x.shape != (shape := tuple(map(values.substitute, expected.shape))):
                return f"an input must have shape {list(shape)}, not {list(x.shape)}"
        for expression in self._expressions:
            try:
                is_satisfied = values[expression]
            except ArithmeticError:
                is_satisfied = False
            if not is_satisfied:
                return f"{expression} must hold, and the input sizes are {symbols}"
        return values

"""Parsing of single arguments, with PyTorch's wording in the error messages."""

import operator
from collections.abc import Sequence
from math import isnan
from numbers import Real
from typing import Any, get_args

import numpy as np

from .._common.aliases import Precision, Shape
from .._common.epilogue import IDENTITY_ACTIVATION, ActivationParams
from .._common.geometry import Mode
from .._common.headers import ACTIVATION_KINDS
from ..errors import ShapeError

_MAX_ARGUMENT = 2**31 - 1
PRECISIONS = get_args(Precision)

_ACTIVATIONS = {
    None: IDENTITY_ACTIVATION,
    "relu": ActivationParams(low=0.0),
    "relu6": ActivationParams(low=0.0, high=6.0),
} | {
    name: ActivationParams(activation_kind)
    for name, activation_kind in ACTIVATION_KINDS.items()
    if name and name != "leaky_relu"
}

_MODES = {mode.name.lower(): mode for mode in Mode if mode is not Mode.CONSTANT}
MODE_SPELLINGS = _MODES | {
    "zero": Mode.ZEROS,
    "reflective": Mode.REFLECT,
    "replicative": Mode.REPLICATE,
    "edge": Mode.REPLICATE,
    "wrap": Mode.CIRCULAR,
}


def is_sequence(value: object) -> bool:
    """Whether `value` is a sequence or an array with at least one axis. A string is not."""
    if isinstance(value, (int, str, bytes)):
        return False
    return isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0)


def parse_int(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, (bool, np.bool_)):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"argument '{name}' takes integers, not {type(value).__name__} ({value!r})")


def parse_real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, Real):
        raise TypeError(f"argument '{name}' must be a real number, not {type(value).__name__}")
    return float(value)


def parse_shape(name: str, value: Any) -> Shape:
    if not is_sequence(value) or getattr(value, "ndim", 1) > 1:
        raise TypeError(
            f"argument '{name}' must be a shape, such as x.shape, not {type(value).__name__}"
        )
    shape = tuple([parse_int(name, size) for size in value])
    if shape and min(shape) < 0:
        raise ShapeError(f"{name} has a negative dimension: {list(shape)}")
    return shape


def check_accumulate(out: object, accumulate: bool) -> None:
    if accumulate and out is None:
        raise ShapeError("accumulate=True adds to out, but no out was given")


def check_grad_output(shape: Shape, expected: Shape) -> None:
    if shape != expected:
        raise ShapeError(
            f"expected grad_output of size {list(expected)}, the size of the forward call's "
            f"result, but got grad_output of size {list(shape)} instead"
        )


def expand_per_axis(name: str, value: Any, rank: int, noun: str = "integer value") -> list[Any]:
    """Return one item per axis. `value` is a single item, or a sequence of 1 or `rank` items."""
    items = list(value) if is_sequence(value) else [value]
    if len(items) == 1:
        return items * rank
    if len(items) != rank:
        message = (
            f"expected {name} to be a single {noun} or a list of {rank} values to match the "
            f"convolution dimensions, but got {name}={items}"
        )
        if name == "padding" and len(items) == 2 * rank:
            message += ". For uneven padding give one (before, after) pair per axis: [(1, 2), ...]"
        raise ShapeError(message)
    return items


def parse_ints(name: str, value: Any, rank: int) -> Shape:
    return tuple([parse_int(name, item) for item in expand_per_axis(name, value, rank)])


def check_range(name: str, values: Shape, minimum: int) -> Shape:
    """Return `values`, which must lie between `minimum` (0 or 1) and `_MAX_ARGUMENT`."""
    if min(values) < minimum:
        problem = f"{'non-positive' if minimum else 'negative'} {name} is not supported"
        advice = f"{name} should be {'greater than zero' if minimum else 'zero or more'}"
        raise ShapeError(f"{problem}: {advice}, but got {list(values)}")
    if max(values) > _MAX_ARGUMENT:
        raise ShapeError(f"{name} above 2**31 - 1 is not supported, but got {list(values)}")
    return values


def parse_positive_ints(name: str, value: Any, rank: int) -> Shape:
    """Parse a stride, dilation or kernel size into one positive integer per axis."""
    return check_range(name, parse_ints(name, value, rank), 1)


def parse_groups(value: Any) -> int:
    return check_range("groups", (parse_int("groups", value),), 1)[0]


def parse_axis_padding(item: Any) -> tuple[int, int]:
    """Parse the padding of one axis, an integer or a pair, into (before, after)."""
    pair = list(item) if is_sequence(item) else [item, item]
    if len(pair) != 2:
        raise ShapeError(
            f"the padding of an axis must be an integer or (before, after), but got {pair}"
        )
    sizes = parse_int("padding", pair[0]), parse_int("padding", pair[1])
    check_range("padding", sizes, 0)
    return sizes


def parse_modes(
    name: str, value: Any, rank: int, spellings: dict[str, Mode] = MODE_SPELLINGS
) -> list[Mode]:
    names = expand_per_axis(name, value, rank, "string")
    for mode_name in names:
        if not (isinstance(mode_name, str) and mode_name in spellings):
            message = f"{name} must be one of {list(_MODES)}, but got {name}={value!r}"
            if isinstance(mode_name, str) and mode_name in ("mirror", "nearest"):
                message += ". SciPy's 'mirror' is 'reflect' here, and its 'nearest' is 'replicate'"
            raise ShapeError(message)
    return [spellings[mode_name] for mode_name in names]


def parse_activation(value: Any) -> ActivationParams:
    if (value is None or isinstance(value, str)) and value in _ACTIVATIONS:
        return _ACTIVATIONS[value]
    name, *parameters = value if isinstance(value, (tuple, list)) and value else [None]
    if not isinstance(name, str) or (name, len(parameters)) not in (("leaky_relu", 1), ("clip", 2)):
        raise ShapeError(
            f"activation must be one of {list(_ACTIVATIONS)}, ('leaky_relu', slope) or "
            f"('clip', low, high), but got activation={value!r}"
        )
    numbers = [parse_real("activation", number) for number in parameters]
    if any(map(isnan, numbers)):
        raise ShapeError(f"activation={value!r} would make every result NaN")
    if name == "clip":
        return ActivationParams(low=numbers[0], high=numbers[1])
    return ActivationParams(ACTIVATION_KINDS[name], numbers[0])


def check_choice(name: str, value: Any, choices: tuple[str | None, ...]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ShapeError(f"{name} must be one of {list(choices)}, but got {name}={value!r}")

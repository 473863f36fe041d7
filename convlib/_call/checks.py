"""Validation of the operands of a convolution or gradient, and selection of its kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._common.aliases import Array, DType, Shape
from .._common.device import Device, Kernel
from .._common.epilogue import ActivationParams
from .._common.problem import Primitive, Problem
from .._cpu.runtime.output_pool import check_addressable
from .._rewrites import plan_kernel
from ..errors import DTypeError, ShapeError
from .arguments import PRECISIONS, check_choice, parse_activation
from .memory import channels_are_adjacent, has_internal_overlap
from .operands import (
    as_array,
    check_same_device,
    compute_result_dtype,
    get_array_device,
    get_shared_dtype_name,
)
from .options import Operands, Options
from .requests import Request


class Operation(NamedTuple):
    """The forward call or a gradient. Its first and second operands are required."""

    first_name: str
    second_name: str
    make_request: Callable[[Shape, Shape, Options], Request]  # takes the operands' shapes
    # Builds the graph of a call on Dask arrays. The float is `alpha`.
    build_dask_graph: Callable[["Operation", Operands, float, Options], Array] | None = None
    is_forward: bool = False


class CheckedCall(NamedTuple):
    """A validated call. It does not depend on the device or memory layout of the operands."""

    request: Request
    dtype: DType
    precision: str
    activation: ActivationParams
    causal_axes: tuple[int, ...]


def name_operands(operation: Operation, inputs: Sequence[Any]) -> dict[str, Any]:
    """Return `inputs`, (first, second, bias, residual), by name. An absent bias or residual
    is omitted."""
    names = (operation.first_name, operation.second_name, "bias", "residual")
    return {
        name: value
        for name, value in zip(names, inputs, strict=True)
        if value is not None or name in names[:2]
    }


def check_call(
    operation: Operation, raw_operands: dict[str, Any], arrays: dict[str, Array], options: Options
) -> CheckedCall:
    """Validate all arguments but `out`. `arrays` are the converted `raw_operands`, and only their
    shapes and dtypes are read."""
    precision, activation = options.convolution.precision, options.activation
    check_choice("precision", precision, PRECISIONS)
    activation_params = parse_activation(activation)
    first, second = arrays[operation.first_name], arrays[operation.second_name]
    request = operation.make_request(first.shape, second.shape, options)
    dtype, is_floating = compute_result_dtype(raw_operands, arrays)
    if activation and dtype.kind == "c":
        raise DTypeError(
            f"activation={activation!r} is not supported for complex results ({dtype})"
        )
    if "bias" in arrays:
        _check_bias(arrays["bias"], second.shape, request)
    if "residual" in arrays:
        _check_shape("residual", arrays["residual"], request.shape)
    precision = precision if is_floating else "strict"
    return CheckedCall(request, dtype, precision, activation_params, request.causal_axes)


def plan_call(
    device: Device,
    call: CheckedCall,
    first: Array,
    second: Array,
    is_result_channels_last: bool,
    is_packed: bool = False,
    algorithm: str | None = None,
) -> Kernel:
    """Select the kernel of a non-empty call. `is_packed` and `algorithm` are as in `Problem`."""
    primitive, geometry, shape, conjugate, fill, is_input_ones = call.request
    check_addressable(shape, call.dtype)  # Plans hold sizes as C integers.
    rank = len(geometry.axes)
    is_first_channels_last = channels_are_adjacent(first, rank)
    if primitive is Primitive.FORWARD:
        layouts = is_first_channels_last, is_result_channels_last
    elif primitive is Primitive.INPUT_GRADIENT:
        layouts = is_result_channels_last, is_first_channels_last
    else:
        layouts = is_first_channels_last, channels_are_adjacent(second, rank)
    problem = Problem(
        primitive,
        geometry,
        call.dtype,
        call.precision,
        *layouts,
        operand_dtype=get_shared_dtype_name(first, second),
        causal_axes=call.causal_axes,
        algorithm=algorithm,
        is_packed=is_packed,
        fill=fill,
        is_input_ones=is_input_ones,
    )
    return plan_kernel(device, problem, conjugate)


def _check_bias(bias: Array, weight_shape: Shape, request: Request) -> None:
    geometry = request.geometry
    channels = weight_shape[1] * geometry.groups if request.conjugate else weight_shape[0]
    if bias.shape != (channels,):
        raise ShapeError(
            f"Given weight of size {list(weight_shape)}, expected bias to be 1-dimensional with "
            f"{channels} elements, but got bias of size {list(bias.shape)} instead"
        )


def _check_shape(name: str, array: Array, shape: Shape) -> None:
    if array.shape != shape:
        raise ShapeError(
            f"expected {name} to have the result's size {list(shape)}, "
            f"but got {name} of size {list(array.shape)} instead"
        )


def check_out(
    device: Device, out: Array, shape: Shape, dtype: DType, allow_integers: bool = False
) -> None:
    """Validate `out`. With `allow_integers`, it may have an integer dtype if `dtype` is real."""
    if not isinstance(out, device.xp.ndarray) or get_array_device(out).name != device.name:
        type_name = f"{type(out).__module__}.{type(out).__name__}".removeprefix("builtins.")
        raise TypeError(
            f"out must be a {device.xp.__name__} array, like the operands, not {type_name}"
        )
    check_same_device(device, "input", "out", out)
    out = as_array("out", out)
    _check_shape("out", out, shape)
    is_rounded = allow_integers and out.dtype.kind in "iu" and dtype.kind != "c"
    if out.dtype.newbyteorder("=") != dtype and not is_rounded:
        raise DTypeError(f"out type ({out.dtype}) and result type ({dtype}) should be the same")
    if not getattr(out.flags, "writeable", True):
        raise ShapeError("out is read-only: out.flags.writeable is False")
    if has_internal_overlap(device, out):
        raise ShapeError(
            f"out overlaps itself: with size {list(out.shape)} and strides {list(out.strides)}, "
            "several elements share one memory location"
        )

"""The bias gradient, as the weight gradient of a one-tap convolution of one channel of ones."""

from math import prod
from operator import attrgetter
from typing import NamedTuple

from .._common.aliases import Array, DType, Shape
from .._common.cache import call_cached
from .._common.device import Device
from .._common.geometry import Axis, Geometry
from .._common.problem import Primitive
from ..errors import ShapeError
from .checks import Operation, check_out
from .explain import Plan
from .operands import as_reduction_input, get_array_device, get_floating_dtype
from .options import ConvolutionFields, Operands, Options
from .plans import plan_convolution
from .requests import Request


class BiasGradientResult(NamedTuple):
    """The device, shape and dtype of a validated bias gradient."""

    device: Device
    shape: Shape
    dtype: DType


def check_bias_gradient(grad_output: Array, rank: int) -> BiasGradientResult:
    shape = grad_output.shape
    if len(shape) not in (rank + 1, rank + 2):
        raise ShapeError(
            f"Expected {rank + 1}D (unbatched) or {rank + 2}D (batched) grad_output to "
            f"conv{rank}d_bias, but got grad_output of size: {list(shape)}"
        )
    dtype = get_floating_dtype("grad_output", grad_output)
    return BiasGradientResult(get_array_device(grad_output), (shape[-rank - 1],), dtype)


def _make_request(_ones_shape: Shape, grad_output_shape: Shape, _options: Options) -> Request:
    batch, channels, *sizes = grad_output_shape
    geometry = Geometry(batch, 1, 1, channels, tuple(Axis(size, size) for size in sizes))
    return Request(
        Primitive.WEIGHT_GRADIENT, geometry, geometry.weight_shape, False, is_input_ones=True
    )


_BIAS_GRADIENT = Operation("ones", "grad_output", _make_request)
# Only the precision is used: `_make_request` derives the geometry from `grad_output`.
_STRICT: ConvolutionFields = (1, False, 1, 0, 1, 1, "zeros", 0, None, "strict")


def _merge_spatial_axes(array: Array) -> Array:
    """Return a view with one spatial axis if the strides allow it: long rows reduce fastest."""
    sizes, strides = array.shape, array.strides
    for axis in range(3, array.ndim):
        if strides[axis - 1] != strides[axis] * sizes[axis]:
            return array
    return array.reshape(*sizes[:2], prod(sizes[2:]))


def _make_operands(
    rank: int, grad_output: Array, out: Array | None, accumulate: bool
) -> tuple[Array, list[Operands], Array | None]:
    """Return `out`, the operands of each weight gradient, and a complex call's temporary result."""
    grad_output = as_reduction_input("grad_output", grad_output)
    device, shape, dtype = call_cached(check_bias_gradient, (grad_output,), rank)
    if out is None:
        out = device.empty(shape, dtype, False)
    else:
        check_out(device, out, shape, dtype)
    if grad_output.ndim == rank + 1:
        grad_output = grad_output[None]
    grad_output = _merge_spatial_axes(grad_output)
    ones = device.ones((len(grad_output), 1, *grad_output.shape[2:]))
    destination = out[(..., *[None] * (grad_output.ndim - 1))]
    if dtype.kind != "c":
        residual = destination if accumulate else None
        return out, [(ones, grad_output, None, residual, destination)], None
    # The parts are reduced separately: a complex product with one would turn inf into NaN.
    temporary = device.empty(destination.shape, dtype, False)
    calls: list[Operands] = [
        (ones, part(grad_output), None, part(destination) if accumulate else None, part(temporary))
        for part in (attrgetter("real"), attrgetter("imag"))
    ]
    return out, calls, temporary


def compute_bias_gradient(
    rank: int, grad_output: Array, out: Array | None = None, accumulate: bool = False
) -> Array:
    result, calls, temporary = _make_operands(rank, grad_output, out, accumulate)
    for operands in calls:
        plan_convolution(_BIAS_GRADIENT, _STRICT, operands).run(operands)
    if temporary is not None:
        get_array_device(temporary).copy(temporary, result[(..., *[None] * (temporary.ndim - 1))])
    return result


def describe_bias_gradient(
    rank: int, grad_output: Array, out: Array | None, accumulate: bool
) -> Plan:
    operands = _make_operands(rank, grad_output, out, accumulate)[1][0]
    return plan_convolution(_BIAS_GRADIENT, _STRICT, operands).describe()

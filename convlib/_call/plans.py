"""`plan_convolution`, through which every front end plans a convolution or one of its gradients."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from .._common.aliases import Activation, Array, Sizes
from .._common.cache import get_or_create, lookup
from .._common.call_key import make_call_key
from .._common.device import Device, Kernel
from .._common.epilogue import IDENTITY_ACTIVATION, IDENTITY_EPILOGUE, Epilogue
from .._common.problem import Primitive
from ..errors import ShapeError
from .arguments import parse_real
from .checks import Operation, check_call, check_out, name_operands, plan_call
from .explain import Plan
from .memory import channels_are_adjacent, is_channels_last, is_same_view, may_overlap
from .operands import as_aligned_native, as_array, as_arrays, get_list_operand_names, is_dask
from .options import Convolution, ConvolutionFields, Operands, Options
from .packed import PackedWeight


class ConvolutionPlan(Protocol):
    """A validated call. It runs on any operands that have the types, devices, shapes, strides and
    dtypes of those that it was planned for, and does not check that they do."""

    def run(self, operands: Operands, alpha: float = 1.0) -> Array:
        """Return the result, which is `out` unless that is None. `alpha` scales the residual."""

    def bind(self, operands: Operands, alpha: float = 1.0) -> Callable[[], object]:
        """Return a function that reads these NumPy operands and writes `out` on each call."""

    def describe(self) -> Plan:
        """Return the description that `explain` gives."""


def plan_convolution(
    operation: Operation,
    convolution: ConvolutionFields,
    operands: Operands,
    activation: Activation = None,
    gradient_shape: Sizes | None = None,
) -> ConvolutionPlan:
    """Validate a call and select its kernel, or return the cached plan of an equivalent call.

    `gradient_shape` is the shape of the result if `operation` is a gradient.
    """
    key_owner: object = operation
    key_operands = operands
    if type(operands[1]) is PackedWeight and operation.second_name == "weight":
        # Packed weights have separate plans, because the cost of packing is not counted for them.
        first, weight, bias, residual, out = operands
        key_owner, key_operands = (
            operation.make_request,
            (first, weight._values, bias, residual, out),
        )
    key = make_call_key(key_owner, key_operands, (convolution, activation, gradient_shape))
    plan: ConvolutionPlan | None = lookup(key)
    if plan is None:
        options = Options(Convolution._make(convolution), activation, gradient_shape)
        return _create_plan(operation, options, operands, key_owner, key is not None)
    return plan


def _create_plan(
    operation: Operation, options: Options, operands: Operands, key_owner: object, has_key: bool
) -> ConvolutionPlan:
    """Plan a call that has no cached plan, or no cache key until its operands are converted."""
    is_packed = key_owner is not operation
    unpacked = _unpack_weight(operands) if is_packed else operands
    if operation.build_dask_graph and any(map(is_dask, unpacked)):
        return _DaskPlan(operation.build_dask_graph, operation, options, operands)
    raw_operands = name_operands(operation, unpacked[:4])
    arrays = as_arrays(raw_operands)[1]
    converted = _order_operands(operation, arrays, unpacked[4])
    # Lists have no precision of their own, so they must not share a cache entry with arrays.
    list_names = get_list_operand_names(raw_operands)
    key = make_call_key(key_owner, converted, (options, list_names) if list_names else options)
    inputs = arrays | {name: raw_operands[name] for name in list_names}
    plan = get_or_create(key, _KernelPlan, operation, options, inputs, converted[4], is_packed)
    return plan if has_key else _ConvertingPlan(plan, operation, operands, converted)


def _unpack_weight(operands: Operands) -> Operands:
    """Replace a `PackedWeight` by its values."""
    first, second, bias, residual, out = operands
    return first, second._values if type(second) is PackedWeight else second, bias, residual, out


def _order_operands(operation: Operation, arrays: dict[str, Array], out: Array | None) -> Operands:
    """Return the named `arrays` as a tuple, with `out` as a base array."""
    return (
        arrays[operation.first_name],
        arrays[operation.second_name],
        arrays.get("bias"),
        arrays.get("residual"),
        as_array("out", out) if isinstance(out, np.ndarray) else out,
    )


class _KernelPlan:
    """The cached plan, for base arrays that the device's kernels can address."""

    def __init__(
        self,
        operation: Operation,
        options: Options,
        inputs: dict[str, Array],
        out: Array | None,
        is_packed: bool,
    ) -> None:
        device, arrays = as_arrays(inputs)
        first, second = arrays[operation.first_name], arrays[operation.second_name]
        call = check_call(operation, inputs, arrays, options)
        request, dtype = call.request, call.dtype
        rank = len(request.geometry.axes)
        if out is not None:
            check_out(device, out, request.shape, dtype, operation.is_forward)
            dtype = out.dtype.newbyteorder("=")

        self.device: Device = device
        self.request = request
        self.dtype = dtype
        self.activation = call.activation
        self.is_packed = is_packed
        self.is_unbatched = first.ndim == rank + 1
        self.is_result_unbatched = (
            self.is_unbatched and request.primitive is not Primitive.WEIGHT_GRADIENT
        )
        self.batched_shape = (1, *request.shape) if self.is_result_unbatched else request.shape
        self.channels_last = is_channels_last(first, rank) or is_channels_last(second, rank)
        self.kernel: Kernel | None = None  # None if an operand or the result is empty
        self.packing_key: str | None = None  # None unless the kernel takes a packed buffer
        if 0 not in first.shape + second.shape + request.shape:
            channels_last = self.channels_last if out is None else channels_are_adjacent(out, rank)
            self.kernel = plan_call(device, call, first, second, channels_last, is_packed)
            if is_packed and (layout := self.kernel.packing):
                self.packing_key = f"{layout} of {second.shape} {second.strides}"
        self.nbytes = self.kernel.nbytes if self.kernel else 0

    def run(self, operands: Operands, alpha: float = 1.0) -> Array:
        device = self.device
        if not device.is_current():
            with device.make_current():
                return self.run(operands, alpha)
        if type(alpha) is not float:
            alpha = parse_real("alpha", alpha)
        first, second, bias, residual, out = operands
        if self.is_packed:
            second = second._get_kernel_operand(self.kernel, self.packing_key)
        if out is not None:
            inputs = (first, bias) if self.packing_key else (first, second, bias)
            if not _may_overwrite_input(device, out, inputs, residual):
                self._run_kernel(first, second, bias, residual, alpha, out)
                return out
        result = device.empty(self.batched_shape, self.dtype, self.channels_last)
        if self.is_result_unbatched:
            result = result[0]
        self._run_kernel(first, second, bias, residual, alpha, result)
        if out is None:
            return result
        out[...] = result
        return out

    def bind(self, operands: Operands, alpha: float = 1.0) -> Callable[[], object]:
        first, second, bias, residual, out = _unpack_weight(operands)
        if _may_overwrite_input(self.device, out, (first, second, bias), residual):
            raise ShapeError("out of a bound call may overlap only residual, as the same view")
        if self.is_packed:
            second = operands[1]._get_kernel_operand(self.kernel, self.packing_key)
        alpha = parse_real("alpha", alpha)
        return partial(self._run_kernel, first, second, bias, residual, alpha, out)

    def describe(self) -> Plan:
        primitive_name = self.request.primitive.name.lower().replace("_", " ")
        details = f"{primitive_name} to {self.dtype.name} {list(self.request.shape)}"
        kernel = self.kernel
        if kernel is None:
            return Plan(self.device.name, "empty", 0, details)
        return Plan(
            self.device.name, kernel.algorithm, kernel.workspace_bytes, f"{details}, {kernel}"
        )

    def _run_kernel(
        self, first: Array, second: Array, bias: Array, residual: Array, alpha: float, out: Array
    ) -> None:
        if self.kernel is None:
            # Only a gradient can have elements while an operand is empty. Its reduction is zero.
            if residual is None:
                out[...] = 0
            elif residual is not out:
                out[...] = residual
            return
        if self.is_unbatched:
            first = first[None]
            if self.is_result_unbatched:
                out = out[None]
                residual = None if residual is None else residual[None]
            else:
                second = second[None]
        if bias is None and residual is None and self.activation is IDENTITY_ACTIVATION:
            epilogue = IDENTITY_EPILOGUE
        else:
            epilogue = Epilogue(bias, residual, alpha, self.activation)
        self.kernel.run(first, second, out, epilogue, None)


def _may_overwrite_input(
    device: Device, out: Array, inputs: tuple[Array, ...], residual: Array
) -> bool:
    """Whether writing `out` could change an element that the kernel has yet to read."""
    if residual is not None and not is_same_view(device, out, residual):
        inputs = (*inputs, residual)
    return any(array is not None and may_overlap(device, out, array) for array in inputs)


class _ConvertingPlan:
    """A `_KernelPlan` for operands that need a conversion or an aligned copy in each run."""

    def __init__(
        self, plan: _KernelPlan, operation: Operation, operands: Operands, converted: Operands
    ) -> None:
        self._plan, self._operation = plan, operation
        # The first run on `operands` reuses the conversion that planning needed.
        self._conversion: tuple[Operands, Operands] | None = (operands, converted)

    def run(self, operands: Operands, alpha: float = 1.0) -> Array:
        plan, device = self._plan, self._plan.device
        *inputs, out = self._convert(operands)
        with device.make_current():
            first, second, bias, residual = map(as_aligned_native, inputs)
            if plan.is_packed:
                second = operands[1]
            if out is None or device.is_aligned_native(out):
                result = plan.run((first, second, bias, residual, out), alpha)
            else:
                device.copy(plan.run((first, second, bias, residual, None), alpha), out)
        return result if out is None else operands[4]

    def bind(self, operands: Operands, alpha: float = 1.0) -> Callable[[], object]:
        return partial(self.run, operands, alpha)

    def describe(self) -> Plan:
        return self._plan.describe()

    def _convert(self, operands: Operands) -> Operands:
        conversion, self._conversion = self._conversion, None
        if conversion and conversion[0] is operands:
            return conversion[1]
        *inputs, out = _unpack_weight(operands)
        return _order_operands(
            self._operation, as_arrays(name_operands(self._operation, inputs))[1], out
        )


class _DaskPlan:
    """A call on Dask arrays. `run` validates it and builds the graph, whose tasks plan kernels."""

    def __init__(
        self,
        build_graph: Callable[[Operation, Operands, float, Options], Array],
        operation: Operation,
        options: Options,
        operands: Operands,
    ) -> None:
        self._build_graph, self._operation = build_graph, operation
        self._options, self._operands = options, operands

    def run(self, operands: Operands, alpha: float = 1.0) -> Array:
        if self._operation.second_name == "weight":
            operands = _unpack_weight(operands)
        alpha = parse_real("alpha", alpha)
        return self._build_graph(self._operation, operands, alpha, self._options)

    def bind(self, operands: Operands, alpha: float = 1.0) -> Callable[[], object]:
        raise TypeError("a call on Dask arrays cannot be bound, because it does not write to out")

    def describe(self) -> Plan:
        return describe_dask_result(self.run(self._operands))


def describe_dask_result(result: Array) -> Plan:
    details = (
        f"to {result.dtype.name} {list(result.shape)}; each block is planned when it is computed"
    )
    return Plan("dask", "empty" if 0 in result.shape else "blocks", 0, details)

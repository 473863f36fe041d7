"""Conversion of operands to arrays, and selection of the call's device and result dtype."""

import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from .._common.aliases import Array, DType
from .._common.device import Device
from .._cpu.device import CPU
from .._cuda import get_cuda_device
from ..errors import DTypeError, ShapeError

_MAX_NDIM = 64  # of a NumPy array
_COMPLEX_NAMES = {"float32": "complex64", "float64": "complex128"}
_REAL_NAMES = {name: name for name in ("float16", "bfloat16", "float32", "float64")} | {
    complex_name: real for real, complex_name in _COMPLEX_NAMES.items()
}
_NAMES_BY_CHAR = {
    "e": "float16",
    "f": "float32",
    "d": "float64",
    "F": "complex64",
    "D": "complex128",
}


def _get_dtype_name(dtype: DType) -> str:
    # `dtype.name` is computed in Python, and costs more than a small convolution.
    return _NAMES_BY_CHAR.get(dtype.char) or dtype.name


def get_shared_dtype_name(first: Array, second: Array) -> str | None:
    return _get_dtype_name(first.dtype) if first.dtype.type is second.dtype.type else None


def is_numeric(dtype: DType) -> bool:
    return dtype.kind in "biufc" or dtype.name == "bfloat16"


def check_numeric(name: str, array: Array) -> None:
    if not is_numeric(array.dtype):
        raise DTypeError(f"{name} must hold numbers or booleans, but has dtype {array.dtype}")


def is_dask(value: Any) -> bool:
    # No Dask array can exist unless its module has been imported.
    module = sys.modules.get("dask.array")
    return module is not None and isinstance(value, getattr(module, "Array", ()))


def replace_dask_arrays(operands: Mapping[str, Any]) -> Mapping[str, Any]:
    """Replace each Dask array by a broadcast NumPy scalar of its shape and dtype, to validate."""
    lazy = {name: value for name, value in operands.items() if is_dask(value)}
    if not lazy:
        return operands
    for name, value in operands.items():
        if as_arrays({name: value._meta if name in lazy else value})[0] is not CPU:
            raise TypeError(f"{name} is on a GPU, but convlib takes Dask arrays only on the CPU")
    for name, value in lazy.items():
        if np.isnan(value.shape).any():
            raise ShapeError(
                f"{name} has unknown chunk sizes, so its size {list(value.shape)} cannot be "
                f"checked. Call {name}.compute_chunk_sizes() first"
            )
        lazy[name] = np.broadcast_to(np.zeros((), value.dtype), value.shape)
    return {**operands, **lazy}


def _has_masked_items(value: Any) -> bool:
    """Whether a nested list has a masked array, or the masked constant, at any depth."""
    masked = sys.modules.get("numpy.ma")  # None exists unless this module has been imported.
    level = [value] if masked and isinstance(value, (list, tuple)) else []
    for _ in range(_MAX_NDIM):
        types = set(map(type, chain.from_iterable(level)))
        if masked and any(issubclass(item_type, masked.MaskedArray) for item_type in types):
            return True
        if not any(issubclass(item_type, (list, tuple)) for item_type in types):
            break
        items = chain.from_iterable(level)
        level = list({id(item): item for item in items if isinstance(item, (list, tuple))}.values())
    return False


def _as_numpy_array(name: str, value: Any) -> Array:
    """Convert `value` to a base `ndarray`. Raises for masked arrays, tensors and lazy arrays."""
    if type(value) is np.ndarray:
        return value
    value_type = type(value)
    packages = {base.__module__.partition(".")[0] for base in value_type.__mro__}
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(
            f"{name} is a masked array; replace its masked values with {name}.filled(0)"
        )
    if _has_masked_items(value):
        raise TypeError(
            f"{name} is a {value_type.__name__} that holds masked values; replace them with "
            f"numpy.ma.array({name}).filled(0)"
        )
    if "torch" in packages:
        raise TypeError(f"{name} is a PyTorch tensor; use convlib.torch, or pass {name}.numpy()")
    if is_dask(value):
        raise TypeError(
            f"{name} is a Dask array, which only the convolutions, their gradients, pad and "
            f"ndimage take; load it with {name}.compute()"
        )
    if "xarray" in packages and getattr(value, "chunks", None):
        raise TypeError(
            f"{name} is a lazy xarray {value_type.__name__}; pass its Dask array, {name}.data, "
            "or call through xarray.apply_ufunc(..., dask='allowed')"
        )
    if getattr(value, "chunks", None) is not None or packages & {"h5py", "zarr"}:
        raise TypeError(
            f"{name} is a chunked or on-disk {value_type.__name__}; wrap it with "
            f"dask.array.from_array({name}), or load it with numpy.asarray({name})"
        )
    if value is None or isinstance(value, (str, Mapping, set)):
        raise TypeError(f"argument '{name}' must be an array, not {value_type.__name__}")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"{name} is not a rectangular array: {error}") from None


def check_same_device(device: Device, reference_name: str, name: str, array: Array) -> None:
    if (other := get_array_device(array)) is not device:
        raise TypeError(
            f"{reference_name} is on {device.display_name}, but {name} is on {other.display_name}. "
            f"Move it with cupy.asarray({name}) inside `with {reference_name}.device:`"
        )


def _as_gpu_array(gpu: Device, reference_name: str, name: str, value: Any) -> Array:
    """Return `value` on `gpu`, where `reference_name` is. Only lists and numbers are uploaded."""
    if isinstance(value, gpu.xp.ndarray):
        check_same_device(gpu, reference_name, name, value)
        return value
    array = _as_numpy_array(name, value)
    if not isinstance(value, (list, tuple, int, float, complex, np.generic)):
        raise TypeError(
            f"{reference_name} is a CuPy array, but {name} is on the host. "
            f"Move one: cupy.asarray({name}), or {reference_name}.get()"
        )
    check_numeric(name, array)
    with gpu.make_current():
        return gpu.xp.asarray(array)


def get_array_device(value: Any) -> Device:
    # No CuPy array exists unless CuPy is imported. Another thread may still be importing it.
    cupy = sys.modules.get("cupy")
    if cupy and hasattr(cupy, "ndarray") and isinstance(value, cupy.ndarray):
        return get_cuda_device(cupy, value.data.device_id)
    return CPU


def as_arrays(operands: Mapping[str, Any]) -> tuple[Device, dict[str, Array]]:
    """Return the device of `operands`, and each operand as an array on that device."""
    for name, value in operands.items():
        if type(value) is not np.ndarray and (gpu := get_array_device(value)) is not CPU:
            return gpu, {
                other: _as_gpu_array(gpu, name, other, operands[other]) for other in operands
            }
    return CPU, {name: _as_numpy_array(name, value) for name, value in operands.items()}


def as_array(name: str, value: Any) -> Array:
    """Convert the only operand of a call to a base NumPy array, unless it is a CuPy array."""
    if type(value) is np.ndarray or get_array_device(value) is not CPU:
        return value
    return _as_numpy_array(name, value)


def as_aligned_native(array: Array) -> Array:
    """Return `array`, which may be None, or a copy if its device's kernels cannot address it."""
    device = get_array_device(array)
    if device.is_aligned_native(array):
        return array
    copy = device.empty(array.shape, array.dtype.newbyteorder("="), False)
    device.copy(array, copy)
    return copy


def as_host_array(name: str, value: Any) -> Array:
    """Convert `value` to a NumPy array, with a copy to the host if it is on a GPU."""
    array = as_array(name, value)
    return array if type(array) is np.ndarray else as_aligned_native(array).get()


def as_reduction_input(name: str, value: Any) -> Array:
    """Convert `value` as `as_array` does, and cast a list to the dtype of the call's result."""
    array = as_array(name, value)
    if isinstance(value, (list, tuple)):
        return array.astype(compute_result_dtype({name: value}, {name: array})[0], copy=False)
    return array


def get_list_operand_names(operands: Mapping[str, Any]) -> list[str]:
    """Return the names of the operands that are nested lists, which have no precision."""
    return [name for name, value in operands.items() if isinstance(value, (list, tuple))]


def compute_result_dtype(
    operands: Mapping[str, Any], arrays: Mapping[str, Array]
) -> tuple[DType, bool]:
    """Return the floating dtype of a call's result, and whether a floating array determined it.

    Lists and integer or boolean arrays adopt the precision of the others.
    """
    reference: tuple[str, DType] | None = None  # the name and dtype of the first floating array
    is_complex = False
    list_names = get_list_operand_names(operands)
    for name, array in arrays.items():
        dtype = array.dtype
        if dtype.kind in "biu":
            continue
        real_name = _REAL_NAMES.get(_get_dtype_name(dtype))
        if real_name is None:
            raise DTypeError(
                f"{name} has dtype {dtype}, but convlib takes {', '.join(_REAL_NAMES)}, "
                "integers and booleans"
            )
        is_complex |= dtype.kind == "c"
        if name in list_names:
            continue
        if reference is None:
            reference = name, dtype
        elif real_name != (expected := _REAL_NAMES[_get_dtype_name(reference[1])]):
            suggestion = _COMPLEX_NAMES.get(expected, expected) if dtype.kind == "c" else expected
            raise DTypeError(
                f"{reference[0].capitalize()} type ({reference[1].name}) and {name} type "
                f"({dtype.name}) should be the same. Cast one, as in {name}.astype('{suggestion}')"
            )
    dtype = np.dtype(reference[1].type if reference else np.float64)
    if is_complex and dtype.kind != "c":
        if dtype.name not in _COMPLEX_NAMES:
            raise DTypeError(
                f"{dtype.name} has no complex counterpart; cast the operands to float32"
            )
        dtype = np.dtype(_COMPLEX_NAMES[dtype.name])
    return dtype, reference is not None


def get_floating_dtype(name: str, array: Array) -> DType:
    """Return the dtype of the result of a call whose only operand is `array`."""
    return compute_result_dtype({name: array}, {name: array})[0]

"""Conversion of PyTorch dtypes to NumPy dtypes, and of CUDA tensors to CuPy views."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._common.aliases import Array, DType
from ..errors import DTypeError


@cache
def to_numpy_dtype(dtype: torch.dtype) -> DType:
    if dtype is torch.bfloat16:
        bfloat16: DType = np.dtype(import_module("ml_dtypes").bfloat16)
        return bfloat16
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise DTypeError(f"convlib does not support tensors of dtype {dtype}") from None


def _make_cuda_pointer(tensor: Tensor) -> Any:
    """Return a CuPy pointer to the first element of `tensor`. The pointer keeps `tensor` alive."""
    cuda, storage = import_module("cupy").cuda, tensor.untyped_storage()
    memory = cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), tensor, tensor.get_device())
    return cuda.MemoryPointer(memory, tensor.storage_offset() * tensor.itemsize)


def as_cupy_array(tensor: Tensor) -> Array:
    """Return a CuPy view of `tensor`. Unlike DLPack, this does not synchronize streams."""
    cupy = import_module("cupy")
    dtype = to_numpy_dtype(tensor.dtype)
    if not tensor.numel():
        return cupy.empty(tensor.shape, dtype)
    byte_strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
    return cupy.ndarray(tensor.shape, dtype, _make_cuda_pointer(tensor), byte_strides)


@contextmanager
def configure_cupy(device: torch.device) -> Iterator[None]:
    """Make CuPy use `device`, with PyTorch's current stream and allocator.

    A PyTorch CUDA graph retains a call's workspace only if PyTorch's allocator provided it.
    """

    def allocate_memory(size_bytes: int) -> Any:
        return _make_cuda_pointer(torch.empty(size_bytes, dtype=torch.uint8, device=device))

    cuda = import_module("cupy").cuda
    with cuda.Device(device.index), cuda.using_allocator(allocate_memory):
        # The stream is not used as a context manager, because its `__exit__` would not restore a
        # stream that the caller selected with `Stream.use`.
        previous_stream = cuda.get_current_stream()
        cuda.Stream.from_external(torch.cuda.current_stream(device)).use()
        try:
            yield
        finally:
            previous_stream.use()

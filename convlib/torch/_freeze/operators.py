"""The operators that the passes add to the graph, and the tensor layouts that they use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._common.aliases import Array
from ..._cpu.device import CPU
from .._dlpack import as_host_array
from .._pages import prefer_huge_pages

ProgramStep = Callable[[], object]

# A result with fewer channels is channels-first, since channels-last would leave most SIMD lanes
# empty.
MIN_CHANNELS_LAST_CHANNELS = 8


class TensorLayout(NamedTuple):
    shape: Sequence[int]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        last_offset = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return 0 if 0 in self.shape else (last_offset + 1) * self.dtype.itemsize

    def view_memory(self, memory: Array) -> Tensor:
        """Return a tensor with this layout at the start of the byte array `memory`."""
        elements = torch.from_numpy(memory[: self.nbytes]).view(self.dtype)
        return elements.as_strided(self.shape, self.strides)

    def allocate(self) -> Tensor:
        """Return a new tensor from PyTorch's allocator, which the caller may resize or mutate."""
        result = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
        prefer_huge_pages(as_host_array(result))
        return result


def allocate_bytes(size_bytes: int) -> Array:
    """Allocate from convlib's pool, which has huge pages and often reuses mapped memory."""
    return CPU.empty((size_bytes,), np.dtype(np.uint8), False)


def get_layout(x: Tensor) -> TensorLayout:
    return TensorLayout(x.shape, x.stride(), x.dtype)


def make_dense_layout(axis: int, shape: Sequence[int], dtype: torch.dtype) -> TensorLayout:
    """Return the dense layout in which `axis` is innermost and the other axes are in order."""
    order = list(range(len(shape)))
    order.append(order.pop(axis))
    return get_layout(torch.empty_permuted(shape, order, dtype=dtype, device="meta"))


class KernelOperator(ABC):
    """A node target that runs on convlib's kernels and accepts `out`."""

    in_place_operand_index: int | None = None  # index of the operand that may also be `out`

    @abstractmethod
    def infer_result_layout(self, x: Tensor) -> TensorLayout:
        """Return the layout of the result for the first operand `x`."""

    @abstractmethod
    def bind(self, *operands: Any, out: Tensor) -> ProgramStep:
        """Return a function that runs the operator on these tensors, for repeated calls."""

    def write_result(self, *operands: Any, out: Tensor) -> None:
        self.bind(*operands, out=out)()

    def __call__(self, *operands: Any, out: Tensor | None = None) -> Tensor:
        out = self.infer_result_layout(operands[0]).allocate() if out is None else out
        self.write_result(*operands, out=out)
        return out


def as_array(tensor: Tensor | None) -> Array:
    return None if tensor is None else as_host_array(tensor.resolve_neg())


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Apply a batch norm. `scale` and `shift` have the rank of `x`, and are float32 or wider."""
    return torch.addcmul(shift, x, scale).to(x.dtype)


def copy_with_strides(x: Any, strides: tuple[int, ...] | None) -> Any:
    """Return a copy of `x` with `strides`, or with any strides if that is None."""
    if strides is None:
        return x.clone() if isinstance(x, Tensor) else x
    return x.new_empty_strided(x.shape, strides).copy_(x)

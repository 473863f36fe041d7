"""The memory format that PyTorch's convolution gives to its output and gradients."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from .._call.arguments import parse_ints, parse_modes
from .._call.memory import is_channels_last
from .._common.aliases import Shape
from .._common.geometry import Mode
from .._convolution import Convolution
from ._private import get_backend_memory_format


def compute_dense_strides(shape: Shape, order: Any) -> Shape:
    """Return the element strides of a dense tensor whose axes are in `order`, outermost first."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride
        stride = stride * torch.sym_max(shape[axis], 1)  # type: ignore[no-untyped-call]
    return tuple(strides)


class StridedShape(NamedTuple):
    shape: Shape
    strides: Shape

    def insert_axis(self, axis: int) -> "StridedShape":
        """Return the shape and strides after ``unsqueeze(axis)``."""
        shape, strides = self
        stride = shape[axis] * strides[axis]
        return StridedShape(
            (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], stride, *strides[axis:])
        )

    @property
    def is_contiguous(self) -> bool:
        dense = compute_dense_strides(self.shape, range(len(self.shape)))
        axes = zip(self.shape, self.strides, dense, strict=True)
        return all(stride == expected or size == 1 for size, stride, expected in axes)

    @property
    def suggests_channels_last(self) -> bool:
        """The result of `is_channels_last`, except that a batch axis of size 1 is not ignored."""
        shape, strides = self.insert_axis(2) if len(self.shape) == 3 else self
        array = SimpleNamespace(shape=(2, *shape[1:]), strides=strides)
        return is_channels_last(array, len(shape) - 2)


def is_result_channels_last(
    convolution: Convolution,
    result_role: str,
    input: StridedShape,
    weight: StridedShape,
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    """Return whether PyTorch's result would be channels-last. `convolution` must be valid.

    `result_role` is ``"output"``, or ``"input"`` or ``"weight"`` for the gradient of that tensor.
    """
    rank = convolution.rank
    is_batched = len(input.shape) == rank + 2
    input = input if is_batched else input.insert_axis(0)
    is_input_channels_last = input.suggests_channels_last
    if rank == 1:  # PyTorch copies a non-contiguous 1-D input, and each part of a complex one.
        is_input_channels_last = (
            is_input_channels_last and input.is_contiguous and not dtype.is_complex
        )
    modes = parse_modes("padding_mode", convolution.padding_mode, rank)
    is_padded = set(modes) != {Mode.ZEROS}
    if is_padded:  # PyTorch convolves the copy that `pad` returns.
        is_input_channels_last = (
            is_input_channels_last and is_batched and rank > 1 and Mode.CIRCULAR not in modes
        )
        if result_role == "input":
            return is_input_channels_last
    if dtype.is_complex and result_role != "output":
        return False  # PyTorch assembles a complex gradient from its real and imaginary parts.
    if not (is_input_channels_last or weight.suggests_channels_last):
        return False
    return _backend_keeps_channels_last(
        convolution, input.shape, weight.shape, is_padded, dtype.to_real(), device
    )


def _replace_unbacked_size(size: Any) -> Any:
    """Return `size`, or 2 if it is a data-dependent symbolic size, which cannot be compared."""
    if not isinstance(size, torch.SymInt):
        return size
    # The import is slow, but the compiler has already done it if `size` is symbolic.
    shapes = import_module("torch.fx.experimental.symbolic_shapes")
    return 2 if shapes.has_free_unbacked_symbols(size) else size


def _backend_keeps_channels_last(
    convolution: Convolution,
    input_shape: Shape,
    weight_shape: Shape,
    is_padded: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    """Query PyTorch's backend selection, which depends on sizes, dtype, thread count and flags."""
    rank, transposed = convolution[:2]
    geometry = (
        convolution._replace(output_size=None).make_request(input_shape, weight_shape).geometry
    )
    batch_size, sizes, padding = (
        _replace_unbacked_size(input_shape[0]),
        list(input_shape[2:]),
        [0] * rank,
    )
    for axis_index, axis in enumerate(() if transposed else geometry.axes):
        asymmetric_padding = torch.sym_max(axis.reach - axis.size - 2 * axis.pad_before, 0)  # type: ignore[no-untyped-call]
        sizes[axis_index] += asymmetric_padding + 2 * axis.pad_before * is_padded
        padding[axis_index] = 0 if is_padded else axis.pad_before

    one, zero = [1] * (rank == 1), [0] * (rank == 1)  # PyTorch runs a 1-D call as a 2-D call.
    memory_format = torch.channels_last_3d if rank == 3 else torch.channels_last
    dummy_tensors = [
        torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format)
        for shape in (
            [batch_size, input_shape[1], *one, *sizes],
            [*weight_shape[:2], *one, *weight_shape[2:]],
        )
    ]
    return memory_format == get_backend_memory_format(
        dummy_tensors[0],
        dummy_tensors[1],
        one + [axis.stride for axis in geometry.axes],
        zero + padding,
        one + [axis.dilation for axis in geometry.axes],
        transposed,
        [*zero, *parse_ints("output_padding", convolution.output_padding, rank)],
        geometry.groups,
    )

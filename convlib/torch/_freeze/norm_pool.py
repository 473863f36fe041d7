"""Normalization, gating and pooling operators on channels-last float32 and float64 tensors.

PyTorch's operators would allocate, change the memory format, or take several passes over the data.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ..._call.arguments import parse_activation
from ..._common.aliases import Activation, Array
from ..._cpu.device import CPU
from ..._cpu.norm_pool import NormPoolKernel
from .operators import KernelOperator, ProgramStep, TensorLayout, as_array, make_dense_layout


def _run_steps(*steps: ProgramStep) -> None:
    for step in steps:
        step()


class _ChannelsLastOperator(KernelOperator):
    axis = 1  # index of the channel axis

    def infer_result_layout(self, x: Tensor) -> TensorLayout:
        return make_dense_layout(self.axis, x.shape, x.dtype)

    def get_kernel_arguments(self, x: Array, *other_operands: Array) -> tuple[str, dict[str, Any]]:
        """Return the kernel's name and keyword arguments, for channels-last arrays."""
        raise NotImplementedError

    def bind(self, *operands: Any, out: Tensor) -> ProgramStep:
        arrays, copies = [], []
        for operand in operands:
            pixels = operand.movedim(self.axis, -1)
            if pixels.is_neg() or not pixels.is_contiguous():
                pixels, source = pixels.new_empty(pixels.shape), pixels
                copies.append(partial(pixels.copy_, source))
            arrays.append(as_array(pixels))
        name, keywords = self.get_kernel_arguments(*arrays)
        engine = CPU.get_kernel_module(arrays[0].dtype).norm_pool[name]
        step = NormPoolKernel(engine, arrays[0], as_array(out), **keywords)
        return partial(_run_steps, *copies, step) if copies else step


@dataclass(frozen=True, eq=False)
class ChannelNorm(_ChannelsLastOperator):
    """``activation(x * scale + shift)``, after group normalization of `x` if `groups` is not 0."""

    scale: Array
    shift: Array
    groups: int = 0
    epsilon: float = 0
    activation: Activation = None
    slopes: Array | None = None  # per-channel PReLU slopes, which replace `activation`
    in_place_operand_index = 0

    def get_kernel_arguments(self, x: Array, *other_operands: Array) -> tuple[str, dict[str, Any]]:
        keywords = vars(self) | {"activation": parse_activation(self.activation)}
        return "group_norm" if self.groups else "scale", keywords


@dataclass(frozen=True, eq=False)
class LayerNorm(_ChannelsLastOperator):
    scale: Array
    shift: Array
    epsilon: float
    axis = -1
    in_place_operand_index = 0

    def get_kernel_arguments(self, x: Array, *other_operands: Array) -> tuple[str, dict[str, Any]]:
        return "layer_norm", vars(self)


class Gate(_ChannelsLastOperator):
    """Multiplication by one factor for each image and channel."""

    in_place_operand_index = 0

    def get_kernel_arguments(self, x: Array, *other_operands: Array) -> tuple[str, dict[str, Any]]:
        return "scale", {"scale": other_operands[0], "shift": CPU.xp.zeros(x.shape[-1], x.dtype)}


@dataclass(frozen=True, eq=False)
class Mean(_ChannelsLastOperator):
    """The mean over all spatial axes."""

    keeps_axes: bool

    def infer_result_layout(self, x: Tensor) -> TensorLayout:
        return make_dense_layout(-1, [*x.shape[:2], *[1] * (x.ndim - 2) * self.keeps_axes], x.dtype)

    def get_kernel_arguments(self, x: Array, *other_operands: Array) -> tuple[str, dict[str, Any]]:
        return "mean", {}


@dataclass(frozen=True, eq=False)
class MaxPool(_ChannelsLastOperator):
    # For each spatial axis: (output size, kernel size, stride, padding).
    axes: tuple[tuple[int, int, int, int], ...]

    def infer_result_layout(self, x: Tensor) -> TensorLayout:
        return make_dense_layout(1, [*x.shape[:2], *[axis[0] for axis in self.axes]], x.dtype)

    def get_kernel_arguments(self, x: Array, *other_operands: Array) -> tuple[str, dict[str, Any]]:
        axes = [(size, *axis) for size, axis in zip(x.shape[1:-1], self.axes, strict=True)]
        return "max_pool", {"axes": [(1, 1, 1, 1, 0)] * (3 - len(axes)) + axes}

"""A convolution with constant weights and a fused epilogue, before and after packing."""

from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import PackedWeight, pack
from ..._common.aliases import Activation, Array, Precision
from ..._convolution import OUTPUT, Convolution, ConvolutionPlan, plan_convolution
from .operators import (
    MIN_CHANNELS_LAST_CHANNELS,
    KernelOperator,
    ProgramStep,
    TensorLayout,
    as_array,
    make_dense_layout,
)


@dataclass(frozen=True, eq=False)
class FusedLayer:
    """The parameters of ``activation(convolution(x, weight) + bias + alpha * residual)``.

    `weight` and `bias` have at least single precision until they are packed, so that a 16-bit dtype
    is rounded only once. The sizes and padding modes of `convolution` are tuples.
    """

    convolution: Convolution
    weight: Tensor
    bias: Tensor | None = None
    alpha: float = 1.0
    activation: Activation = None

    @property
    def channel_axis(self) -> int:
        """The negative index of the channel axis, since the batch axis is optional."""
        return -1 - self.convolution.rank


def run_layer(x: Tensor, layer: FusedLayer, residual: Tensor | None) -> Tensor:
    """Run `layer`. This is the target of the layer's node until `pack_layers` replaces it."""
    return pack_layer(layer, x.dtype, "auto", {})(x, residual)


def pack_layer(
    layer: FusedLayer,
    dtype: torch.dtype,
    precision: Precision,
    packed_weights: dict[Any, PackedWeight],
) -> "PackedLayer":
    """Pack `layer`. `packed_weights` is a cache by content, for repeated uses of one weight."""
    weight = layer.weight.to(dtype).contiguous()
    key = (sha256(as_array(weight.view(-1).view(torch.uint8))).digest(), weight.shape, dtype)
    if key not in packed_weights:
        # The copy that `pack` makes is dropped: `weight` is private, or belongs to the snapshot.
        packed_weights[key] = pack(values := as_array(weight))._wrap_view(values)
    return PackedLayer(
        layer.convolution._replace(precision=precision),
        packed_weights[key],
        None if layer.bias is None else as_array(layer.bias.to(dtype).contiguous()),
        layer.alpha,
        layer.activation,
    )


@dataclass(frozen=True, eq=False)
class PackedLayer(KernelOperator):
    """A layer with packed weights, whose operands are the input and the residual."""

    convolution: Convolution
    weight: PackedWeight
    bias: Array
    alpha: float
    activation: Activation
    strides: tuple[int, ...] | None = None  # the required strides, if the result is a graph output
    in_place_operand_index = 1

    def infer_result_layout(self, x: Tensor) -> TensorLayout:
        sizes = self.convolution.make_request(tuple(x.shape), self.weight.shape).shape
        if self.strides is not None:
            return TensorLayout(sizes, self.strides, x.dtype)
        axis = -1 - self.convolution.rank
        return make_dense_layout(
            axis if sizes[axis] >= MIN_CHANNELS_LAST_CHANNELS else -1, sizes, x.dtype
        )

    def _plan_call(
        self, x: Tensor, residual: Tensor | None, out: Tensor
    ) -> tuple[ConvolutionPlan, tuple[Array, Array, Array, Array, Array]]:
        """Return the plan for these tensors, and the operands on which to run it."""
        operands = (as_array(x), self.weight, self.bias, as_array(residual), as_array(out))
        return plan_convolution(OUTPUT, self.convolution, operands, self.activation), operands

    def bind(self, *operands: Any, out: Tensor) -> ProgramStep:
        plan, arrays = self._plan_call(*self._flatten_pixels(*operands, out))
        return plan.bind(arrays, self.alpha)

    def _flatten_pixels(self, *tensors: Any) -> Any:
        """View the pixels of a pointwise layer's `tensors` as one row, which tiles evenly."""
        convolution: Any = self.convolution
        present_tensors = [x for x in tensors if x is not None]
        sizes = {*self.weight.shape[2:], *convolution.stride}
        is_padded = any(map(any, convolution.padding)) or np.any(convolution.output_padding)
        if sizes != {1} or is_padded or convolution.groups > 1:
            return tensors
        axis = -1 - convolution.rank
        if not all(x.movedim(axis, -1).is_contiguous() for x in present_tensors):
            return tensors
        ones = [1] * convolution.rank
        return [
            x if x is None else x.movedim(axis, -1).view(*ones, -1, x.shape[axis]).movedim(-1, 1)
            for x in tensors
        ]

    def write_result(self, *operands: Any, out: Tensor) -> None:
        plan, arrays = self._plan_call(*self._flatten_pixels(*operands, out))
        plan.run(arrays, self.alpha)

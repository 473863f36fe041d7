"""The typed arguments of a convolution call. They are validated when the call is planned."""

from typing import NamedTuple, TypeAlias

from .._common.aliases import (
    Activation,
    Array,
    Ints,
    Padding,
    PaddingMode,
    Precision,
    Shape,
    Sizes,
)
from . import requests


class Convolution(NamedTuple):
    """The unvalidated arguments that a convolution shares with its gradients."""

    rank: int  # the number of spatial axes
    transposed: bool
    stride: Ints = 1
    padding: Padding = 0
    dilation: Ints = 1
    groups: int = 1
    padding_mode: PaddingMode = "zeros"  # ignored if `transposed`
    output_padding: Ints = 0  # ignored unless `transposed`, as is `output_size`
    output_size: Ints | None = None
    precision: Precision = "auto"

    def make_request(self, input_shape: Shape, weight_shape: Shape) -> requests.Request:
        """Validate the arguments, and return the geometry and result shape of the forward call."""
        if self.transposed:
            return requests.make_transposed_request(
                input_shape, weight_shape, self.rank, self.stride, self.padding,
                self.output_padding, self.groups, self.dilation, self.output_size,
            )  # fmt: skip
        return requests.make_forward_request(
            input_shape, weight_shape, self.rank, self.stride, self.padding, self.dilation,
            self.groups, self.padding_mode,
        )  # fmt: skip


# A `Convolution`, or its fields as a base tuple. The public functions pass the base tuple, because
# the constructor of a named tuple would add a tenth to the time of the smallest calls.
ConvolutionFields: TypeAlias = tuple[
    int, bool, Ints, Padding, Ints, int, PaddingMode, Ints, Ints | None, Precision
]

# (first, second, bias, residual, out). The call's `Operation` names `first` and `second`.
Operands: TypeAlias = tuple[Array, Array, Array | None, Array | None, Array | None]


class Options(NamedTuple):
    """The arguments, other than arrays, on which a plan depends."""

    convolution: Convolution
    activation: Activation = None
    gradient_shape: Sizes | None = None  # a gradient's `input_size` or `weight_size`

"""The mapping of a forward or transposed convolution to one primitive on one geometry."""

from typing import NamedTuple

from .._common.aliases import Ints, Padding, PaddingMode, Shape
from .._common.geometry import Geometry
from .._common.problem import Primitive
from ..errors import ShapeError
from .sizes import make_conv_geometry, make_transposed_geometry


class Request(NamedTuple):
    """The primitive and the validated geometry that compute a call's result."""

    primitive: Primitive
    geometry: Geometry
    shape: Shape  # of the result, without a batch axis if the operands have none
    conjugate: bool  # whether the primitive reads, or writes, the weight's complex conjugate
    fill: float = 0.0  # the value of the constant padding mode
    is_input_ones: bool = False  # as in `Problem`

    @property
    def causal_axes(self) -> tuple[int, ...]:
        """The indices of the axes that the causality guarantee covers.

        An axis with one tap is included only if it is the first, which "causal" padding applies to.
        """
        if self.primitive is not Primitive.FORWARD or self.conjugate:
            return ()
        axes = enumerate(self.geometry.axes)
        return tuple([i for i, axis in axes if axis.is_causal and (axis.taps > 1 or i == 0)])


def check_time_major(input_shape: Shape, weight_shape: Shape) -> None:
    """Check that `conv_tbc` can transpose operands of these shapes into those of `conv1d`."""
    if len(input_shape) != 3 or len(weight_shape) != 3 or input_shape[2] != weight_shape[1]:
        raise ShapeError(
            "conv_tbc takes input (time, batch, in_channels) and weight (kernel_width, "
            f"in_channels, out_channels), but got {list(input_shape)} and {list(weight_shape)}"
        )


def make_forward_request(
    input_shape: Shape,
    weight_shape: Shape,
    rank: int,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
    padding_mode: PaddingMode = "zeros",
) -> Request:
    geometry = make_conv_geometry(
        rank, input_shape, weight_shape, stride, padding, dilation, groups, padding_mode
    )
    result_shape = geometry.output_shape[-len(input_shape) :]
    return Request(Primitive.FORWARD, geometry, result_shape, conjugate=False)


def make_transposed_request(
    input_shape: Shape,
    weight_shape: Shape,
    rank: int,
    stride: Ints,
    padding: Padding,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
    output_size: Ints | None,
) -> Request:
    geometry = make_transposed_geometry(
        rank, input_shape, weight_shape, stride, padding, output_padding, groups, dilation,
        output_size,
    )  # fmt: skip
    result_shape = geometry.input_shape[-len(input_shape) :]
    return Request(Primitive.INPUT_GRADIENT, geometry, result_shape, conjugate=True)

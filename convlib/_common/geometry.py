"""The validated geometry of a convolution."""

from enum import IntEnum
from math import prod
from typing import NamedTuple

from .aliases import Shape
from .headers import MODES


class Mode(IntEnum):
    """The padding modes of boundary.h."""

    ZEROS = MODES["zeros"]
    REFLECT = MODES["reflect"]
    REPLICATE = MODES["replicate"]
    CIRCULAR = MODES["circular"]
    SYMMETRIC = MODES["symmetric"]
    CONSTANT = MODES["constant"]  # Padding reads `Problem.fill`. Only the forward pass has it.


class Axis(NamedTuple):
    """One spatial axis: output ``o`` and tap ``t`` read coordinate
    ``o * stride + t * dilation - pad_before``, which `mode` maps onto `size` input elements.

    `pad_before` is negative where an axis describes a part of a larger problem.
    """

    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad_before: int = 0
    mode: Mode = Mode.ZEROS

    @property
    def extent(self) -> int:
        """How many consecutive coordinates one window spans."""
        return compute_window_extent(self.taps, self.dilation)

    @property
    def reach(self) -> int:
        """How many consecutive coordinates the windows span together."""
        return (self.outputs - 1) * self.stride + self.extent

    @property
    def is_causal(self) -> bool:
        """Whether the causality guarantee covers a forward call along this axis."""
        return (
            self.pad_before == self.extent - 1
            and self.reach - self.pad_before <= self.size
            and self.mode in (Mode.ZEROS, Mode.REPLICATE)
            and self.taps <= 64
        )

    def swap_taps_and_outputs(self) -> "Axis":
        """The axis that reads the same coordinates, with outputs for taps and taps for outputs."""
        size, outputs, taps, stride, dilation, pad_before, mode = self
        return Axis(size, taps, outputs, dilation, stride, pad_before, mode)


UNIT_AXIS = Axis(1, 1)


class Geometry(NamedTuple):
    """A forward convolution; it also describes that convolution's gradients.

    A transposed convolution has the geometry of the convolution that it is the input gradient of.
    """

    batch: int
    groups: int
    group_inputs: int
    group_outputs: int
    axes: tuple[Axis, ...]

    @property
    def input_shape(self) -> Shape:
        return (self.batch, self.groups * self.group_inputs, *[axis.size for axis in self.axes])

    @property
    def weight_shape(self) -> Shape:
        filters = self.groups * self.group_outputs
        return (filters, self.group_inputs, *[axis.taps for axis in self.axes])

    @property
    def output_shape(self) -> Shape:
        # PyTorch gives an input without channels an output without channels.
        channels = self.groups * self.group_outputs if self.group_inputs else 0
        return (self.batch, channels, *[axis.outputs for axis in self.axes])

    @property
    def taps(self) -> int:
        return prod([axis.taps for axis in self.axes])

    @property
    def axes_3d(self) -> tuple[Axis, ...]:
        """The axes, with leading unit axes added to make three."""
        return (UNIT_AXIS,) * (3 - len(self.axes)) + self.axes


def make_identity_geometry(shape: Shape) -> Geometry:
    """With weights of one, its forward pass applies an epilogue to an array of `shape`."""
    batch, channels, *sizes = shape
    return Geometry(batch, channels, 1, 1, tuple(Axis(size, size) for size in sizes))


def compute_window_extent(taps: int, dilation: int) -> int:
    return (taps - 1) * dilation + 1

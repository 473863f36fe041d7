"""The division of a problem into overlap-save segments.

A *segment* is the input of one transform: `length` elements along each axis, which give `hop`
outputs. A *block* is the set of segments that are loaded and transformed together. All sizes refer
to the *unit-stride form* of the problem, which is a real, undilated forward convolution:

- The real and imaginary parts of a complex array are channels, as in `Problem`.
- With dilation d, each phase (the elements that lie d apart) is a separate image.
- With stride s, the convolution's output is upsampled: each element is followed by s - 1 others,
  which are zeros when that array is read and are dropped when it is written.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from .._common.aliases import Shape
from .._common.geometry import Axis, Geometry, Mode
from .._common.integers import ceil_div, compute_balanced_block_size
from .._common.problem import Primitive, Problem

_MIN_TAP_COUNT = 65  # With fewer taps, direct convolution is always faster.
_get_cost = attrgetter("cost")


class Overlap(NamedTuple):
    """The size of a segment along one axis."""

    length: int  # of the transform
    hop: int  # the number of valid outputs


class Segments(NamedTuple):
    geometry: Geometry  # from `make_forward_geometry`
    overlaps: tuple[Overlap, ...]
    block: tuple[int, ...]  # counts of images, of groups, and of segments along each axis
    block_bytes: int  # the workspace of each block in progress
    shared_bytes: int  # the workspace that all blocks share
    cost: float  # in the device's cycles

    def __str__(self) -> str:
        lengths = " x ".join([str(overlap.length) for overlap in self.overlaps])
        return f"overlap-save in segments of {lengths} elements"

    @property
    def extents(self) -> list[int]:
        """The number of unit-stride outputs of a block along each axis."""
        axes = zip(self.block[2:], self.overlaps, self.geometry.axes, strict=True)
        return [count * overlap.hop * axis.dilation for count, overlap, axis in axes]


def make_forward_geometry(problem: Problem) -> Geometry:
    """The geometry of `problem` as a real forward convolution with stride 1.

    An input gradient convolves the upsampled `grad_output` with the flipped and transposed weight.
    """
    batch, groups, channels, filters, _ = problem.geometry
    is_input_gradient = problem.primitive is Primitive.INPUT_GRADIENT
    axes = []
    for size, outputs, taps, stride, dilation, pad_before, mode in problem.geometry.axes:
        outputs = (outputs - 1) * stride + 1
        if is_input_gradient:
            size, outputs, pad_before = outputs, size, (taps - 1) * dilation - pad_before
        axes.append(Axis(size, outputs, taps, 1, dilation if taps > 1 else 1, pad_before, mode))
    if is_input_gradient:
        channels, filters = filters, channels
    return Geometry(batch, groups, channels * problem.parts, filters * problem.parts, tuple(axes))


# Chooses a device's blocks for these overlaps. It returns None if one segment exceeds the device's
# workspace limit.
FitSegments = Callable[[Problem, Geometry, tuple[Overlap, ...]], Segments | None]


def is_fft_allowed(problem: Problem) -> bool:
    geometry = problem.geometry
    is_causal = any(geometry.axes[axis].taps > 1 for axis in problem.causal_axes)
    return geometry.taps >= _MIN_TAP_COUNT and problem.precision != "strict" and not is_causal


def round_up_length(lengths: Sequence[int], min_length: int) -> int:
    """The first of the sorted `lengths` that is at least `min_length`."""
    return lengths[bisect_left(lengths, min_length)]


def _list_overlaps(axis: Axis, lengths: Sequence[int]) -> list[Overlap]:
    """The shortest of `lengths` for each segment count, in ascending order.

    Lengths range from 1.25 to 12 times the tap count, or to the whole axis if that is shorter.
    """
    if axis.taps == 1:
        return [Overlap(1, 1)]
    outputs = ceil_div(axis.outputs, axis.dilation)
    padded_size = outputs + axis.taps - 1
    min_length = round_up_length(lengths, min(5 * axis.taps // 4, padded_size))
    max_length = round_up_length(lengths, min(12 * axis.taps, padded_size))
    overlaps = [
        Overlap(length, length - axis.taps + 1)
        for length in reversed(lengths)
        if min_length <= length <= max_length
    ]
    if axis.mode is Mode.ZEROS and axis.dilation == 1 and axis.pad_before >= 0:
        # The transform is cyclic, so the padding after the data may wrap onto that before it.
        size = max(axis.pad_before + axis.size, padded_size - axis.pad_before, outputs, axis.taps)
        period = round_up_length(lengths, size)
        overlaps += [Overlap(period, outputs)] if period <= max_length else []
    return sorted({ceil_div(outputs, overlap.hop): overlap for overlap in overlaps}.values())


def count_segments(geometry: Geometry, overlaps: tuple[Overlap, ...]) -> Shape:
    """The numbers of images, of groups, and of segments along each axis."""
    pairs = zip(geometry.axes, overlaps, strict=True)
    counts = [ceil_div(axis.outputs, overlap.hop * axis.dilation) for axis, overlap in pairs]
    return (geometry.batch, geometry.groups, *counts)


def choose_block_shape(counts: Shape, max_segment_count: int) -> Shape:
    """A block that divides `counts` evenly and has at most `max_segment_count` segments."""
    block = []
    for count in reversed(counts):
        block.append(compute_balanced_block_size(count, max_segment_count))
        max_segment_count //= block[-1]
    return tuple(reversed(block))


def find_cheapest_segments(
    problem: Problem, lengths: Sequence[int], fit_segments: FitSegments
) -> Segments | None:
    """A greedy search, which lengthens one axis at a time until it reaches the workspace limit.

    It returns None if the shortest lengths already exceed that limit.
    """
    geometry = make_forward_geometry(problem)
    strides = [axis.stride for axis in problem.geometry.axes]

    def try_overlaps(overlaps: tuple[Overlap, ...]) -> Segments | None:
        segments = fit_segments(problem, geometry, overlaps)
        return segments if segments and all(map(int.__ge__, segments.extents, strides)) else None

    choices = [_list_overlaps(axis, lengths) for axis in geometry.axes]
    best = current = try_overlaps(tuple([overlaps[0] for overlaps in choices]))
    while best and current:
        successors = [
            (
                *current.overlaps[:axis],
                overlaps[overlaps.index(overlap) + 1],
                *current.overlaps[axis + 1 :],
            )
            for axis, (overlaps, overlap) in enumerate(zip(choices, current.overlaps, strict=True))
            if overlap != overlaps[-1]
        ]
        candidates = filter(None, [try_overlaps(overlaps) for overlaps in successors])
        if (current := min(candidates, key=_get_cost, default=None)) is not None:
            best = min(best, current, key=_get_cost)
    return best

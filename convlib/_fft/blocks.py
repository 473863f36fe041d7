"""The partition of a problem into blocks. Each block is a smaller problem on operand regions.

"Input" and "output" refer to the equivalent forward convolution: an input gradient reads
`grad_output` as its input, and a weight gradient reads `grad_output` in place of its output.
"""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from .._common.aliases import Array, Shape
from .._common.epilogue import Epilogue
from .._common.geometry import Geometry
from .._common.integers import ceil_div
from .._common.problem import Primitive, Problem
from .segments import Segments


class FftBlock(NamedTuple):
    number: int  # in iteration order
    images: slice
    groups: slice
    region: tuple[slice, ...]  # of the output's spatial axes

    @property
    def shape(self) -> Shape:
        return tuple([span.stop - span.start for span in self.region])

    def get_channels(self, group_channel_count: int) -> slice:
        """The block's channels in an array that has `group_channel_count` channels per group."""
        start, stop = self.groups.start, self.groups.stop
        return slice(start * group_channel_count, stop * group_channel_count)


def _combine_slices(axis_slices: list[list[slice]]) -> Iterator[FftBlock]:
    """One block for each combination of an image slice, a group slice and spatial slices."""
    combinations = enumerate(product(*axis_slices))
    return (FftBlock(number, spans[0], spans[1], spans[2:]) for number, spans in combinations)


class BlockPartition:
    def __init__(self, problem: Problem, segments: Segments) -> None:
        self.problem, self.segments = problem, segments
        geometry = problem.geometry
        self.is_input_gradient = problem.primitive is Primitive.INPUT_GRADIENT
        # Of the input and the output.
        self.group_channel_counts = geometry.group_inputs, geometry.group_outputs
        strides, ones = [axis.stride for axis in geometry.axes], [1] * len(geometry.axes)
        # A spacing is the distance between an array's adjacent elements in the unit-stride form.
        self.input_spacings, self.output_spacings, shape = ones, strides, geometry.output_shape
        if self.is_input_gradient:
            self.input_spacings, self.output_spacings, shape = strides, ones, geometry.input_shape
            self.group_channel_counts = self.group_channel_counts[::-1]
        # Both count images, groups, and output elements along each spatial axis.
        self.total_sizes = (geometry.batch, geometry.groups, *shape[2:])
        self.block_sizes = list(segments.block[:2])
        for size, total_size, stride in zip(segments.extents, shape[2:], strides, strict=True):
            if not self.is_input_gradient:
                size = ceil_div(size, stride)
            elif size < total_size:  # With whole strides, blocks of one shape share a plan.
                size -= size % stride
            self.block_sizes.append(size)
        self.block_count = prod(map(ceil_div, self.total_sizes, self.block_sizes))

    def _iterate_blocks(self, groups: range) -> Iterator[FftBlock]:
        ranges = list(map(range, self.total_sizes))
        ranges[1] = groups
        axis_slices = [
            [slice(start, min(start + size, indices.stop)) for start in indices[::size]]
            for indices, size in zip(ranges, self.block_sizes, strict=True)
        ]
        return _combine_slices(axis_slices)

    def __iter__(self) -> Iterator[FftBlock]:
        return self._iterate_blocks(range(self.total_sizes[1]))

    def iterate_by_groups(self) -> Iterator[Iterator[FftBlock]]:
        """For each range of groups, the blocks whose partial weight gradients add up to its own."""
        groups, count = range(self.total_sizes[1]), self.block_sizes[1]
        return (self._iterate_blocks(groups[start : start + count]) for start in groups[::count])

    def iterate_distinct_shapes(self) -> Iterator[FftBlock]:
        """One block of each shape that occurs, moved to the origin."""
        axis_slices = [
            [slice(0, length) for length in {min(size, total), (total - 1) % size + 1}]
            for total, size in zip(self.total_sizes, self.block_sizes, strict=True)
        ]
        return _combine_slices(axis_slices)

    def make_block_geometry(self, block: FftBlock) -> Geometry:
        """The problem's original geometry, restricted to `block`."""
        geometry = self.problem.geometry
        axes = tuple(
            axis._replace(size=size, pad_before=axis.pad_before + span.start)
            if self.is_input_gradient
            else axis._replace(outputs=size, pad_before=axis.pad_before - span.start * axis.stride)
            for axis, span, size in zip(geometry.axes, block.region, block.shape, strict=True)
        )
        batch, groups = (span.stop - span.start for span in (block.images, block.groups))
        return geometry._replace(batch=batch, groups=groups, axes=axes)

    def select_input(self, array: Array, block: FftBlock) -> Array:
        return array[block.images, block.get_channels(self.group_channel_counts[0])]

    def select_output(self, array: Array, block: FftBlock) -> Array:
        channels = block.get_channels(self.group_channel_counts[1])
        return array[(block.images, channels, *block.region)]

    def select_weight(self, array: Array, block: FftBlock) -> Array:
        return array[block.get_channels(len(array) // self.total_sizes[1])]

    def select_result(
        self, out: Array, epilogue: Epilogue, block: FftBlock
    ) -> tuple[Array, Epilogue]:
        """The block's region of `out` and its epilogue, for a forward pass or input gradient."""
        channels = block.get_channels(self.group_channel_counts[1])
        region = (block.images, channels, *block.region)
        return out[region], epilogue.select_region(channels, region)

"""Conversion between a block of an array and segments in the layouts of transforms.py."""

from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..._common.aliases import Array, Shape
from ..._common.device import Device
from ..._common.geometry import Axis, Mode
from ..._common.integers import ceil_div
from ..._common.problem import Problem, get_accumulator_dtype, get_partial_dtype
from ..._fft.blocks import BlockPartition, FftBlock
from ..._fft.segments import Segments
from .transforms import crop


class SegmentLayout(BlockPartition):
    def __init__(self, device: Device, problem: Problem, segments: Segments) -> None:
        super().__init__(problem, segments)
        self.device = device
        self.compute_dtype = get_accumulator_dtype(problem.dtype)
        self.dilations = [axis.dilation for axis in segments.geometry.axes]
        self.hops = [overlap.hop for overlap in segments.overlaps]
        pairs = zip(self.hops, segments.geometry.axes, strict=True)
        self.lengths = [hop + axis.taps - 1 for hop, axis in pairs]

    def _count_outputs(self, block: FftBlock) -> Shape:
        """The spatial shape of one phase of `block`, in the unit-stride form."""
        axes = zip(block.shape, self.output_spacings, self.dilations, strict=True)
        return tuple([(size - 1) * spacing // dilation + 1 for size, spacing, dilation in axes])

    def load_inputs(self, input: Array, block: FftBlock) -> Array:
        """The segments of `input` that `block` reads, with their padding."""
        input, output_counts = self.select_input(input, block), self._count_outputs(block)
        sizes, data_slices, axes = [], [], []
        for i, axis in enumerate(self.segments.geometry.axes):
            hop, spacing = self.hops[i], self.input_spacings[i]
            phase_size = ceil_div(output_counts[i], hop) * hop + axis.taps - 1
            sizes.append(phase_size * axis.dilation)
            start = block.region[i].start * self.output_spacings[i]
            pad_before, offset = divmod(axis.pad_before - start, spacing)
            data_slices.append(slice(offset, None, spacing))
            count = ceil_div(sizes[i] - offset, spacing)
            axes.append(Axis(input.shape[2 + i], count, pad_before=pad_before, mode=axis.mode))
        allocate = np.zeros if max(self.input_spacings) > 1 else np.empty
        padded: Array = allocate((*input.shape[:2], *sizes), input.dtype)
        if (destination := padded[(..., *data_slices)]).size:
            self.device.gather(input, destination, tuple(axes), bytes(input.itemsize))
        if fill := self.problem.fill:  # The dtype of `input` may not represent `fill`.
            padded = padded.astype(get_partial_dtype(self.problem.dtype), copy=False)
            for i, axis in enumerate(axes):
                if axis.mode is Mode.CONSTANT:
                    view = np.moveaxis(padded, 2 + i, 0)
                    view[: max(axis.pad_before, 0)] = fill
                    view[max(axis.pad_before + axis.size, 0) :] = fill
        return self._split_segments(
            self._split_phases_and_parts(padded, self.group_channel_counts[0]),
            output_counts,
            self.lengths,
        )

    def load_grad_output(self, grad_output: Array, block: FftBlock) -> Array:
        """The block's region of `grad_output`, padded with zeros to whole segments."""
        grad_output = self.select_output(grad_output, block)
        phases = self._split_phases_and_parts(
            self._upsample(grad_output, block), self.group_channel_counts[1]
        )
        return self._split_segments(phases, self._count_outputs(block), self.hops)

    def make_output_mask(self, block: FftBlock) -> Array:
        """Which of the segments' outputs belong to the result, for one group and filter."""
        ones = np.broadcast_to(True, (block.images.stop - block.images.start, 1, *block.shape))
        phases = self._split_phases(self._upsample(ones, block), 1)
        return self._split_segments(phases, self._count_outputs(block), self.hops)

    def assemble_result(self, outputs: Array, block: FftBlock) -> Array:
        """The segments' `outputs` as (complex part, image, channel, *spatial)."""
        outputs = self._join_segments(outputs, self._count_outputs(block))
        rank, parts, (_, groups, _, *sizes) = len(self.dilations), self.problem.parts, outputs.shape
        filters = self.group_channel_counts[1]
        outputs = outputs.reshape(-1, *self.dilations, groups, parts, filters, *sizes)
        pairs = [axis for phase in range(1, rank + 1) for axis in (phase + rank + 3, phase)]
        outputs = outputs.transpose(rank + 2, 0, rank + 1, rank + 3, *pairs)
        upsampled_sizes = map(int.__mul__, sizes, self.dilations)
        return self._downsample(outputs.reshape(*outputs.shape[:2], -1, *upsampled_sizes), block)

    def _upsample(self, array: Array, block: FftBlock) -> Array:
        axes = zip(self._count_outputs(block), self.hops, self.dilations, strict=True)
        sizes = [ceil_div(size, hop) * hop * dilation for size, hop, dilation in axes]
        upsampled = np.zeros((*array.shape[:2], *sizes), array.dtype)
        self._downsample(upsampled, block)[...] = array
        return upsampled

    def _downsample(self, upsampled: Array, block: FftBlock) -> Array:
        """A view of the elements that the strided convolution has."""
        slices = [slice(None, None, spacing) for spacing in self.output_spacings]
        return crop(upsampled[(..., *slices)], block.shape)

    def _split_segments(self, phases: Array, output_counts: Shape, sizes: list[int]) -> Array:
        """(..., group, channel, *spatial) as (segment, group, channel, *sizes)."""
        phases = phases.reshape(-1, *phases.shape[-len(sizes) - 2 :])
        counts, strides = map(ceil_div, output_counts, self.hops), phases.strides
        shape = (len(phases), *counts, *phases.shape[1:3], *sizes)
        hop_strides = map(int.__mul__, strides[3:], self.hops)
        segments = as_strided(phases, shape, (strides[0], *hop_strides, *strides[1:]))
        segment_count = prod(segments.shape[: len(sizes) + 1])
        segments = np.array(segments, order="C", copy=segment_count > 1 or None)
        return segments.reshape(-1, *phases.shape[1:3], *sizes)

    def _join_segments(self, outputs: Array, output_counts: Shape) -> Array:
        """The inverse of `_split_segments`, in `compute_dtype`."""
        rank, counts = len(output_counts), list(map(ceil_div, output_counts, self.hops))
        outputs = outputs.reshape(-1, *counts, *outputs.shape[1:])
        pairs = [axis for count in range(1, rank + 1) for axis in (count, count + rank + 2)]
        outputs = outputs.transpose(0, rank + 1, rank + 2, *pairs)
        outputs = outputs.astype(self.compute_dtype, "C", copy=False)
        sizes = map(int.__mul__, counts, self.hops)
        return crop(outputs.reshape(*outputs.shape[:3], *sizes), output_counts)

    def _split_phases(self, array: Array, group_channel_count: int) -> Array:
        """(image, channel, *spatial) as (image, *phases, group, channel, *spatial)."""
        sizes = map(int.__floordiv__, array.shape[2:], self.dilations)
        pairs = [size for pair in zip(sizes, self.dilations, strict=True) for size in pair]
        array = array.reshape(len(array), -1, group_channel_count, *pairs)
        return array.transpose(0, *range(4, array.ndim, 2), 1, 2, *range(3, array.ndim, 2))

    def _split_phases_and_parts(self, array: Array, group_channel_count: int) -> Array:
        """`_split_phases` in `compute_dtype`, with complex parts as separate channels."""
        array = self._split_phases(array, group_channel_count)
        if self.problem.parts == 1:
            return array.astype(self.compute_dtype, copy=False)
        parts, channel_axis = (array.real, array.imag), len(self.dilations) + 2
        return np.concatenate(parts, channel_axis, dtype=self.compute_dtype, casting="unsafe")

"""The sizes of a block in include/fft_segments.cuh, and the layout of its workspace."""

from itertools import accumulate
from math import prod
from typing import NamedTuple

from ..._common.aliases import Shape
from ..._common.geometry import Geometry
from ..._common.integers import ceil_div, round_up
from ..._common.problem import Primitive, Problem, get_accumulator_dtype
from ..._fft.segments import Overlap
from ..structs import Index

THREAD_COUNT, _MAX_CHUNK_SIZE, _MASK_COUNT, STATISTICS_BYTES = 128, 2048, 3, 32  # as in the kernels
ALIGNMENT = 256


class WorkspaceOffsets(NamedTuple):
    """In bytes."""

    segments: Index
    spectra: Index
    products: Index
    outputs: Index
    masks: Index
    statistics: Index
    end: Index


class BlockSizes(NamedTuple):
    lengths: Shape  # of a segment, without those that are one
    group_count: int
    row_count: int
    filter_count: int
    term_count: int
    scalar_bytes: int

    @property
    def segment_size(self) -> int:
        return prod(self.lengths)

    @property
    def spectrum_shape(self) -> Shape:
        return (*self.lengths[:-1], self.lengths[-1] // 2 + 1)

    @property
    def chunk_count(self) -> int:
        return ceil_div(self.segment_size, _MAX_CHUNK_SIZE)

    @property
    def input_count(self) -> int:
        """The segments of both operands."""
        return self.group_count * (self.row_count + self.filter_count) * self.term_count

    @property
    def output_count(self) -> int:
        return self.group_count * self.row_count * self.filter_count

    @property
    def limb_count(self) -> int:
        return self.scalar_bytes // 4

    @property
    def plan_bytes(self) -> int:
        """The assumed work areas of cuFFT's two plans: as much again as their spectra."""
        return (
            self.limb_count
            * (self.input_count + self.output_count)
            * prod(self.spectrum_shape)
            * 16
        )

    @property
    def offsets(self) -> WorkspaceOffsets:
        """The outputs overwrite the spectra."""
        spectrum_bytes = self.limb_count * 16 * prod(self.spectrum_shape)
        segment_bytes = self.limb_count * 8 * self.segment_size
        sizes = [
            self.input_count * segment_bytes,
            max(self.input_count * spectrum_bytes, self.output_count * segment_bytes),
            self.output_count * spectrum_bytes,
            self.input_count * self.segment_size * _MASK_COUNT // 8,
            self.input_count * self.chunk_count * STATISTICS_BYTES,
        ]
        spectra, products, *rest = accumulate([round_up(size, ALIGNMENT) for size in sizes])
        return WorkspaceOffsets(0, spectra, products, spectra, *rest)


def get_block_sizes(
    problem: Problem, geometry: Geometry, overlaps: tuple[Overlap, ...], block: Shape
) -> BlockSizes:
    """The last three arguments are fields of `Segments`."""
    image_count, group_count, *counts = block
    row_count = image_count * prod(counts) * prod([axis.dilation for axis in geometry.axes])
    term_count = geometry.group_inputs
    if problem.primitive is Primitive.WEIGHT_GRADIENT:
        row_count, term_count = term_count, row_count
    lengths = tuple([overlap.length for overlap in overlaps if overlap.length > 1])
    scalar_bytes = get_accumulator_dtype(problem.dtype).itemsize
    return BlockSizes(
        lengths, group_count, row_count, geometry.group_outputs, term_count, scalar_bytes
    )

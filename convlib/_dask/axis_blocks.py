"""One axis of a chunked array: the result's blocks, and the operand elements that each reads.

The `Edges` of an axis are the start offsets of its blocks, followed by its size.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise
from operator import sub
from typing import NamedTuple, TypeAlias

from .._common.geometry import Axis, Mode
from .._common.headers import list_boundary_runs

Edges: TypeAlias = tuple[int, ...]


class BlockSlice(NamedTuple):
    """A copy from one block into a task's operand. A source of one element is broadcast."""

    block_index: int
    source_range: range  # relative to the block
    destination_range: range
    is_mirrored: bool = False


# The copies that fill one axis of a task's operand, in the order of their destinations.
AxisSlices: TypeAlias = tuple[BlockSlice, ...]


def get_block_range(edges: Edges, block_index: int) -> range:
    return range(edges[block_index], edges[block_index + 1])


def make_edges(size: int, offsets: Iterable[int]) -> Edges:
    """Edges at those `offsets` that lie strictly inside the axis, so that no block is empty."""
    return (0, *sorted({offset for offset in offsets if 0 < offset < size}), size)


def _make_result_edges(size: int, offsets: list[int]) -> Edges:
    """`make_edges` for an operand's edges, mapped to `offsets` along the result's axis.

    Padding that is longer than the longest block gets blocks of its own.
    """
    if len(offsets) <= 2:
        return (0, size)
    max_length = max(*map(sub, offsets[1:], offsets), 1)
    leading = range(offsets[0], 0, -max_length) if offsets[0] > max_length else ()
    trailing = range(offsets[-1], size, max_length) if size - offsets[-1] > max_length else ()
    return make_edges(size, [*leading, *offsets[1:-1], *trailing])


def _get_leading_gap(axis: Axis) -> int:
    """The distance from the first window's last tap to the first input, if that tap is padding."""
    return max(axis.pad_before + 1 - axis.extent, 0)


def compute_output_edges(axis: Axis, input_edges: Edges) -> Edges:
    """Output blocks that are aligned with the input's. Size-preserving padding preserves them."""
    gap, stride = _get_leading_gap(axis), axis.stride
    return _make_result_edges(axis.outputs, [-(-(edge + gap) // stride) for edge in input_edges])


def compute_input_edges(axis: Axis, output_edges: Edges) -> Edges:
    """The inverse of `compute_output_edges`."""
    gap, stride = _get_leading_gap(axis), axis.stride
    return _make_result_edges(axis.size, [edge * stride - gap for edge in output_edges])


def _split_run(
    edges: Edges, index: int, direction: int, destination: range
) -> Iterator[BlockSlice]:
    """The copies that fill `destination` from the elements ``index + i * direction``."""
    while destination:
        block_index = bisect_right(edges, index) - 1
        offset = index - edges[block_index]
        max_counts = {1: edges[block_index + 1] - index, 0: len(destination), -1: offset + 1}
        count = min(max_counts[direction], len(destination))
        first, last = sorted((offset, offset + direction * (count - 1)))
        yield BlockSlice(block_index, range(first, last + 1), destination[:count], direction < 0)
        index, destination = index + direction * count, destination[count:]


def _split_padded_range(edges: Edges, axis: Axis, coordinates: range) -> Iterator[BlockSlice]:
    """The copies of `coordinates`, which may lie in the padding unless its mode is zeros."""
    offset = 0
    for index, direction, length in list_boundary_runs(
        coordinates.start, coordinates.stop, axis.size, axis.mode
    ):
        yield from _split_run(edges, index, direction, range(offset, offset + length))
        offset += length


def split_range(edges: Edges, indices: range) -> AxisSlices:
    """The copies of `indices`, which lie inside the axis."""
    return tuple(_split_run(edges, indices.start, 1, range(len(indices))))


def _clip_range(start: int, stop: int, size: int) -> range:
    """The result has at least one element, since kernels do not accept empty operands."""
    start = min(max(start, 0), size - 1)
    return range(start, max(min(stop, size), start + 1))


def find_window_inputs(input_edges: Edges, axis: Axis, outputs: range) -> tuple[Axis, AxisSlices]:
    """`axis` restricted to `outputs`, and the inputs that their windows read, halo included."""
    pad_before = axis.pad_before - outputs.start * axis.stride
    block_axis = axis._replace(outputs=len(outputs), pad_before=pad_before)
    start, stop = -pad_before, block_axis.reach - pad_before
    if axis.mode is Mode.ZEROS or 0 <= start <= stop <= axis.size:
        inputs = _clip_range(start, stop, axis.size)
        block_axis = block_axis._replace(
            size=len(inputs), pad_before=pad_before + inputs.start, mode=Mode.ZEROS
        )
        return block_axis, split_range(input_edges, inputs)
    if block_axis.reach >= axis.size:
        return block_axis, split_range(input_edges, range(axis.size))
    slices = tuple(_split_padded_range(input_edges, axis, range(start, stop)))
    return block_axis._replace(size=block_axis.reach, pad_before=0, mode=Mode.ZEROS), slices


def find_dependent_outputs(
    output_edges: Edges, axis: Axis, inputs: range
) -> tuple[Axis, AxisSlices]:
    """`axis` restricted to `inputs`, and the outputs whose windows overlap them.

    Unless the padding mode is zeros, `inputs` must be the whole axis.
    """
    if axis.mode is not Mode.ZEROS:
        return axis, split_range(output_edges, range(axis.outputs))
    start = inputs.start + axis.pad_before
    first, last = (start - axis.extent) // axis.stride + 1, (start + len(inputs) - 1) // axis.stride
    outputs = _clip_range(first, last + 1, axis.outputs)
    pad_before = start - outputs.start * axis.stride
    block_axis = axis._replace(size=len(inputs), outputs=len(outputs), pad_before=pad_before)
    return block_axis, split_range(output_edges, outputs)


def find_padded_runs(input_edges: Edges, axis: Axis) -> list[list[range]]:
    """For each input block, the runs of outputs of the one-tap `axis` that copy its elements."""
    if len(input_edges) == 2:
        return [[range(axis.outputs)]]
    if axis.mode is Mode.ZEROS:
        output_edges = [edge + axis.pad_before for edge in input_edges]
        return [[range(start, stop)] for start, stop in pairwise(output_edges)]
    runs: list[list[range]] = [[] for _ in input_edges[1:]]
    coordinates = range(-axis.pad_before, axis.outputs - axis.pad_before)
    for block_index, _, run, _ in _split_padded_range(input_edges, axis, coordinates):
        block_runs = runs[block_index]
        if block_runs and block_runs[-1].stop == run.start:
            run = range(block_runs.pop().start, run.stop)
        block_runs.append(run)
    return runs

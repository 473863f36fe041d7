"""The GPU's choice of segments and blocks: their workspace, and their multiprocessor cycles.

Transforms are bound by memory, so their cost follows from the bytes that they move.
"""

from bisect import bisect_right
from functools import partial
from math import prod

from ..._common.geometry import Geometry
from ..._common.integers import ceil_div
from ..._common.problem import Primitive, Problem
from ..._fft.segments import (
    Overlap,
    Segments,
    choose_block_shape,
    count_segments,
    find_cheapest_segments,
    is_fft_allowed,
)
from ..device_properties import BORDER_BYTES, LAUNCH_CYCLES, DeviceProperties
from .workspace import BlockSizes, get_block_sizes

_LENGTHS = [1 << bits for bits in range(42)]  # The error bound is that of radix 2.
FALLBACK_BYTES = 48 << 20  # reserved for the slices of the direct fallback
_MAX_ONE_PASS_SIZE = 4096  # the longest transform that fits a block's shared memory
_BLOCK_LAUNCH_COUNT = 9
_OUTPUT_ACCESS_COUNT = 6  # An FFT output is written, read twice and stored, one scalar at a time.
# The costs are rough, and data with many rejected outputs pays for both algorithms.
_MIN_SPEEDUP = 1.5


def get_workspace_limit(problem: Problem) -> int:
    """The guaranteed 256 MiB plus 64 times the weights, which may be of a half type, less what the
    rewrites need."""
    border_bytes = 2 * BORDER_BYTES * (problem.primitive is Primitive.INPUT_GRADIENT)
    return (256 << 20) - border_bytes + 112 * prod(problem.geometry.weight_shape)


def _count_moved_bytes(sizes: BlockSizes) -> int:
    input_count, output_count = sizes.input_count, sizes.output_count
    pass_count = max(len(sizes.lengths), 1 + (sizes.segment_size > _MAX_ONE_PASS_SIZE))
    transforms = 16 * pass_count * (input_count + output_count)
    # Loading, the error check, and the product, which finds one of its two factors in a cache.
    others = 12 * input_count + 8 * output_count + 8 * output_count * (sizes.term_count + 1)
    splitting = 24 * input_count * (sizes.limb_count - 1)
    return sizes.segment_size * (sizes.limb_count * (transforms + others) + splitting)


def _fit_segments(
    device: DeviceProperties, problem: Problem, geometry: Geometry, overlaps: tuple[Overlap, ...]
) -> Segments | None:
    counts = count_segments(geometry, overlaps)
    is_gradient = problem.primitive is Primitive.WEIGHT_GRADIENT
    segment_outputs = geometry.taps if is_gradient else prod([overlap.hop for overlap in overlaps])

    def get_sizes(segment_count: int) -> BlockSizes:
        return get_block_sizes(
            problem, geometry, overlaps, choose_block_shape(counts, segment_count)
        )

    def count_block_bytes(segment_count: int) -> int:
        """With the FFT outputs, and one slice of the fallback."""
        sizes = get_sizes(segment_count)
        output_bytes = sizes.scalar_bytes * sizes.output_count * segment_outputs
        return sizes.offsets.end + sizes.plan_bytes + 2 * output_bytes

    limit = get_workspace_limit(problem) - FALLBACK_BYTES
    count = bisect_right(range(1, min(prod(counts), limit) + 1), limit, key=count_block_bytes)
    if not count:
        return None
    block, sizes = choose_block_shape(counts, count), get_sizes(count)
    output_bytes = sizes.scalar_bytes * sizes.output_count * segment_outputs
    moving = device.estimate_dram_cycles(
        _count_moved_bytes(sizes) + _OUTPUT_ACCESS_COUNT * output_bytes
    )
    cycles = prod(map(ceil_div, counts, block)) * (moving + _BLOCK_LAUNCH_COUNT * LAUNCH_CYCLES)
    return Segments(geometry, overlaps, block, count_block_bytes(count), 0, cycles)


def choose_segments(
    problem: Problem, device: DeviceProperties, max_cycles: float
) -> Segments | None:
    """None unless an FFT is clearly faster than `max_cycles`."""
    if not is_fft_allowed(problem) or max_cycles < _BLOCK_LAUNCH_COUNT * LAUNCH_CYCLES:
        return None
    segments = find_cheapest_segments(problem, _LENGTHS, partial(_fit_segments, device))
    return segments if segments and _MIN_SPEEDUP * segments.cost < max_cycles else None

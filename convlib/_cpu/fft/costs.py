"""The CPU's choice of segments and blocks, from their workspace and their estimated cycles."""

from math import inf, log2, prod

from ..._common.geometry import Geometry
from ..._common.integers import ceil_div
from ..._common.problem import Primitive, Problem, get_accumulator_dtype
from ..._fft.segments import (
    Overlap,
    Segments,
    choose_block_shape,
    count_segments,
    find_cheapest_segments,
    is_fft_allowed,
    make_forward_geometry,
)
from .transforms import FAST_LENGTHS, MAX_SINGLE_ROW_LENGTH

# The preferred size of a block's inputs and outputs. With smaller blocks, threads contend for the
# GIL.
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 2 << 20, 8 << 20
_PREFERRED_BLOCK_COUNT = 4
_THREAD_WORKSPACE_BYTES = 16 << 20
# The numbers of segment-sized arrays that are live at once, by the accumulator's size in bytes.
_SEGMENT_COPIES = {4: 1.3, 8: 1.75}  # for each channel and filter of a block
_FALLBACK_COPIES = {4: 0.55, 8: 3}  # for the one segment whose rejected outputs are recomputed
_WEIGHT_SPECTRUM_COPIES = {4: 1, 8: 4}
# These costs were measured on two cores, in the cycles of the direct algorithms' cost model.
_CALL_CYCLES = 9e5
_BLOCK_CYCLES = 8e5
_TRANSFORM_CYCLES = 0.62  # per element and FFT stage
_FOUR_STEP_COEFFICIENT = 1.6
_WEIGHT_GRADIENT_COEFFICIENT = 1.4  # Each block also analyses and transforms `grad_output`.
_TWIDDLE_CYCLES = 25  # per element of a row: NumPy recomputes its twiddle factors in each call
_COPY_CYCLES = 3.0  # per element
_SPLIT_CYCLES = 4.0  # per element, to split or join phases or complex parts
_PRODUCT_CYCLES = 3.0  # per element, channel and filter


def _estimate_cycles(
    problem: Problem,
    geometry: Geometry,
    overlaps: tuple[Overlap, ...],
    segment_count: int,
    block_count: int,
) -> float:
    _, groups, channels, filters, axes = geometry
    segment_size = prod([overlap.length for overlap in overlaps])
    phase_count = prod([axis.dilation for axis in axes])
    transform_cycles = log2(segment_size) * _TRANSFORM_CYCLES  # per element
    is_1d = max(overlaps).length == segment_size
    is_four_step = is_1d and segment_size > MAX_SINGLE_ROW_LENGTH
    if is_four_step:
        transform_cycles *= _FOUR_STEP_COEFFICIENT
    copy_cycles = _COPY_CYCLES + _SPLIT_CYCLES * (phase_count * problem.parts > 1)
    element_cycles = (channels + filters) * (transform_cycles + copy_cycles)
    element_cycles += _PRODUCT_CYCLES * channels * filters
    cycles = segment_size * phase_count * segment_count * element_cycles
    if problem.primitive is Primitive.WEIGHT_GRADIENT:  # Each block has its own inverse transform.
        cycles *= _WEIGHT_GRADIENT_COEFFICIENT
        transform_cycles *= max(block_count / groups, 1)
    cycles += _TWIDDLE_CYCLES * segment_size * block_count * (is_1d and not is_four_step)
    cycles *= (block_count + block_count % 2) / block_count  # An odd count leaves a thread idle.
    cycles += 2 * groups * channels * filters * segment_size * transform_cycles
    return _CALL_CYCLES + _BLOCK_CYCLES * block_count + cycles


def _fit_segments(
    problem: Problem, geometry: Geometry, overlaps: tuple[Overlap, ...]
) -> Segments | None:
    _, groups, channels, filters, axes = geometry
    scalar_bytes = get_accumulator_dtype(problem.dtype).itemsize
    counts = count_segments(geometry, overlaps)
    segment_count = prod(counts)
    segment_size = prod([overlap.length for overlap in overlaps])
    phase_count = prod([axis.dilation for axis in axes])
    segment_bytes = 8 * phase_count * segment_size * (channels + filters)
    spectrum_bytes = 8 * channels * filters * segment_size  # of one group's weights
    spectrum_copies = _WEIGHT_SPECTRUM_COPIES[scalar_bytes]
    weight_count = channels * filters * geometry.taps  # of one group
    fallback_bytes = int(_FALLBACK_COPIES[scalar_bytes] * spectrum_bytes) + 16 * weight_count
    if max(channels, filters) > 1:  # The products cannot overwrite the input spectra.
        segment_bytes = 3 * segment_bytes // 2
    if problem.primitive is Primitive.WEIGHT_GRADIENT:
        group_bytes = spectrum_bytes * 3  # a block's products
        # The pairwise sums of earlier blocks' partial gradients.
        shared_bytes = 8 * groups * weight_count * (segment_count // groups).bit_length()
        segment_bytes += 8 * phase_count * segment_size * filters * spectrum_copies
        stencil_bytes = 0
    else:
        group_bytes = 0
        shared_bytes = groups * (spectrum_bytes + 8 * weight_count) * spectrum_copies
        # An estimate of `OverlapSave.reserved_bytes`: packed weights and a patch of a few windows.
        stencil_element_count = groups * weight_count + 5 * weight_count // filters
        stencil_bytes = (1 << 20) + stencil_element_count * scalar_bytes
    # The limit must allow one block on one thread, and one block on each of two threads.
    capacity_bytes = min(
        (get_workspace_limit(problem, thread_count) - shared_bytes - stencil_bytes) // thread_count
        for thread_count in (1, 2)
    )
    live_segment_bytes = int(_SEGMENT_COPIES[scalar_bytes] * segment_bytes)
    max_count = (capacity_bytes - fallback_bytes) // (live_segment_bytes + group_bytes)
    if max_count < 1:
        return None
    preferred_bytes = max(segment_count * segment_bytes // _PREFERRED_BLOCK_COUNT, _MIN_BLOCK_BYTES)
    preferred_count = max(min(preferred_bytes, _MAX_BLOCK_BYTES) // segment_bytes, 1)
    block = choose_block_shape(counts, min(preferred_count, max_count))
    block_count = prod(map(ceil_div, counts, block))
    cycles = _estimate_cycles(problem, geometry, overlaps, segment_count, block_count)
    block_bytes = live_segment_bytes * prod(block) + group_bytes * block[1] + fallback_bytes
    return Segments(geometry, overlaps, block, block_bytes, shared_bytes, cycles)


def estimate_min_cycles(problem: Problem) -> float:
    """A cheap lower bound on `Segments.cost`, or infinity if `problem` does not allow an FFT."""
    if not is_fft_allowed(problem):
        return inf
    batch, groups, channels, filters, axes = make_forward_geometry(problem)
    position_count = batch * groups * prod([axis.outputs for axis in axes])
    position_cycles = _COPY_CYCLES * (channels + filters) + channels * filters
    return _CALL_CYCLES + 2 * position_count * position_cycles


def get_workspace_limit(problem: Problem, thread_count: int = 1) -> int:
    """The documented limit in bytes for `thread_count` threads, less what the rewrites need."""
    itemsize = problem.dtype.itemsize
    # The gradient of a padding mode requests float32 outputs for half-precision weights, and the
    # limit follows the weights' size.
    if problem.primitive is Primitive.INPUT_GRADIENT and problem.operand_dtype != "float32":
        itemsize = 2 if itemsize == 4 else itemsize
    rewrite_bytes = (6 if problem.primitive is Primitive.INPUT_GRADIENT else 1) << 20
    weight_bytes = prod(problem.geometry.weight_shape) * itemsize
    return thread_count * _THREAD_WORKSPACE_BYTES - rewrite_bytes + 60 * weight_bytes


def choose_segments(problem: Problem) -> Segments | None:
    return find_cheapest_segments(problem, FAST_LENGTHS, _fit_segments)

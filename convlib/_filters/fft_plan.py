"""Segment lengths and twiddle factors for the engine in `_cpu/kernels/fft`."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import product
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from .._common.aliases import Array, DType, Shape
from .._common.cache import get_or_create
from .._common.integers import ceil_div
from .._cpu.device import CPU
from .fft_engine import FftConvolution

# Transform lengths with the prime factors 2, 3 and 5, about an eighth apart.
_LENGTHS = sorted({odd << shift for odd, shift in product((1, 3, 5, 9, 15, 25, 27), range(40))})
_MAX_TAP_MULTIPLE = 16  # A longer segment saves under 7% of the overlap.
# A tile and the spectrum of up to this size each stay in a core's L2 cache.
_L2_TILE_BYTES = 384 << 10
_MAX_OWN_TILE_BYTES = 2 << 20


class ConvolvedAxis(NamedTuple):
    """The fields of `FftAxis`, in `_cpu/kernels/fft/params.pxd`."""

    input_size: int = 1
    tap_count: int = 1
    output_size: int = 1
    start: int = 0
    length: int = 1
    hop: int = 1


class FftTables(NamedTuple):
    column_radices: Shape
    column_twiddles: Array
    row_radices: Shape
    row_twiddles: Array
    twists: Array | None
    nbytes: int


def _compute_roots(numerators: Array, denominator: int) -> Array:
    """``exp(2j * pi * numerators / denominator)``. Whole quarter turns are taken off in integers,
    since the rounding error of a larger angle would exceed that of its sine."""
    quarters = (8 * numerators + denominator) // (2 * denominator)
    angles = (4 * numerators - quarters * denominator) * (np.pi / 2 / denominator)
    return np.exp(1j * angles) * np.array([1, 1j, -1, -1j])[quarters % 4]


def _factorize(length: int) -> list[int]:
    radices = []
    for radix in (5, 3, 4, 2):
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return sorted(radices, key=lambda radix: radix == 4)


def _make_twiddles(lengths: Sequence[int], is_folded: bool) -> tuple[Shape, Array, Array, int]:
    """The radices and twiddle factors of consecutive axes, and the angles of the last level's
    moduli, as numerators and a denominator in turns. `is_folded` starts at ``z**n - 1j``."""
    radices, twiddles = [], [np.empty(0, complex)]
    numerators, denominator = np.array([int(is_folded)]), 4
    for index, length in enumerate(lengths):
        if index:  # Another axis is cyclic in every block.
            numerators, denominator = np.zeros_like(numerators), 1
        for radix in _factorize(length):
            powers = numerators[:, None] * np.arange(1, radix)
            twiddles.append(_compute_roots(powers.ravel(), denominator * radix))
            numerators = (numerators[:, None] + denominator * np.arange(radix)).ravel()
            denominator *= radix
            radices.append(radix)
    return tuple(radices), np.concatenate(twiddles), numerators, denominator


def _make_tables(lengths: Shape, dtype: DType, lane_count: int) -> FftTables:
    """For segments of `lengths` elements of `dtype`."""
    is_real, complex_dtype = dtype.kind != "c", np.promote_types(dtype, np.complex64)
    matrix = [lengths[0] >> is_real, *lengths[1:]]
    if len(lengths) == 1:
        matrix = _fold_length(matrix[0], lane_count)
    column_radices, column_twiddles, numerators, denominator = _make_twiddles(matrix[:-1], is_real)
    row_radices, row_twiddles, _, _ = _make_twiddles(matrix[-1:], False)
    arrays = [column_twiddles.astype(complex_dtype), row_twiddles.astype(complex_dtype)]
    twists = None
    if len(lengths) == 1:
        columns = np.concatenate([np.arange(lane_count), np.arange(0, matrix[1], lane_count)])
        groups = np.resize(numerators, (ceil_div(matrix[0], lane_count), 1, lane_count))
        roots = _compute_roots(groups * columns[:, None], denominator * matrix[1])
        twists = np.stack([roots.real, roots.imag], 2).astype(np.finfo(dtype).dtype)
        arrays.append(twists)
    nbytes = sum([array.nbytes for array in arrays])
    return FftTables(column_radices, arrays[0], row_radices, arrays[1], twists, nbytes)


def _fold_length(length: int, lane_count: int) -> list[int]:
    """The row and column counts of a nearly square tile, both multiples of `lane_count`."""
    square_count = length // lane_count**2
    rows = next(n for n in range(isqrt(square_count), 0, -1) if square_count % n == 0)
    return [rows * lane_count, square_count // rows * lane_count]


def _list_segments(axis: ConvolvedAxis, multiple: int) -> list[tuple[int, int, int]]:
    """Lengths that are multiples of `multiple`, each with its hop and number of segments."""
    input_size, tap_count, output_size, start = axis[:4]
    # In a single segment, the padding after the input may wrap onto the padding before it.
    input_stop = min(start + output_size, input_size)
    first_input = max(start - tap_count + 1, 0)
    whole = max(start + output_size - first_input, input_stop - start + tap_count - 1, tap_count)
    first, last, single = (
        bisect_left(_LENGTHS, ceil_div(length, multiple))
        for length in (tap_count * 5 // 4, tap_count * _MAX_TAP_MULTIPLE + 4096, whole)
    )
    segments = {1: (_LENGTHS[single] * multiple, output_size, 1)} if single <= last else {}
    for length in reversed(_LENGTHS[first : min(last + 1, single)]):
        hop = length * multiple - tap_count + 1
        segments[ceil_div(output_size, hop)] = (length * multiple, hop, ceil_div(output_size, hop))
    return list(segments.values())


def _choose_segments(
    axes: list[ConvolvedAxis], image_count: int, dtype: DType, lane_count: int
) -> list[ConvolvedAxis]:
    """The lengths and hops that cost least, if `image_count` inputs share each weight. They do not
    depend on the thread count, so neither does the result."""
    multiples = [1] * (len(axes) - 1) + [lane_count ** (2 if len(axes) == 1 else 1)]
    multiples[0] *= 1 if dtype.kind == "c" else 2
    candidates = list(map(_list_segments, axes, multiples))
    sizes = counts = np.ones(())
    for table in map(np.array, candidates):
        sizes, counts = (
            np.multiply.outer(sizes, table[:, 0]),
            np.multiply.outer(counts, table[:, 2]),
        )
    if len(axes) > 1:  # A tile has whole groups of rows.
        row_multiple = table[:, 0] * multiples[0] * lane_count
        sizes = np.ceil(sizes / row_multiple) * row_multiple
    cache_levels = np.log2(np.maximum(sizes * (dtype.itemsize / _L2_TILE_BYTES), 1))
    # The weight's spectrum costs half a segment, on each of at least two threads.
    costs = (counts * image_count + 1) * sizes * (8 + np.log2(sizes) + 4 * cache_levels)
    indices = np.unravel_index(costs.argmin(), costs.shape)
    return [
        ConvolvedAxis(*axis[:4], *segments[index][:2])
        for axis, segments, index in zip(axes, candidates, indices, strict=True)
    ]


class FftPlan(NamedTuple):
    run: FftConvolution
    segment_size: int
    nbytes: int


def plan_fft(starts: Shape, input: Array, weight: Array, output: Array, dtype: DType) -> FftPlan:
    """A convolution in `dtype` over the 1 to 3 axes on which `starts` is not negative.

    On those, `output` begins at that index of the full convolution. On the others, `input` and
    `weight` broadcast to its size.
    """
    arrays = input, weight, output
    convolved = [index for index, start in enumerate(starts) if start >= 0]
    batch = [
        (size, *[array.strides[index] * (array.shape[index] > 1) for array in arrays])
        for index, size in enumerate(output.shape)
        if starts[index] < 0 and size > 1
    ]
    batch.sort(key=lambda axis: axis[2] == 0)  # Inputs that share a weight are consecutive.
    image_count = prod([axis[0] for axis in batch if axis[2] == 0])
    module = CPU.get_kernel_module(dtype)
    axes = [
        ConvolvedAxis(input.shape[index], weight.shape[index], output.shape[index], starts[index])
        for index in convolved
    ]
    axes = _choose_segments(axes, image_count, dtype, module.lanes)
    lengths = tuple([axis.length for axis in axes])
    key = lengths, dtype, module.lanes
    tables = get_or_create((_make_tables, key), _make_tables, *key)
    segment_count = prod([ceil_div(axis.output_size, axis.hop) for axis in axes])
    segment_count *= prod([axis[0] for axis in batch])
    tile_bytes = prod(lengths) * dtype.itemsize
    is_tile_shared = segment_count == 1 or tile_bytes > (
        _MAX_OWN_TILE_BYTES if segment_count > 6 else _L2_TILE_BYTES
    )
    missing_count = 3 - len(axes)
    run = FftConvolution(
        module.fft,
        [ConvolvedAxis()] * missing_count + axes,
        [[0] * missing_count + [array.strides[index] for index in convolved] for array in arrays],
        np.array(batch, np.intp),
        tables,
        is_tile_shared,
    )
    return FftPlan(run, prod(lengths), tables.nbytes)

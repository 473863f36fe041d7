"""Separable filters on kernels/separable.cu, which fuses two axes."""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from types import ModuleType
from typing import Annotated, NamedTuple

import numpy as np

from .._common.aliases import Array, DType, Shape
from .._common.geometry import Axis
from .._common.integers import ceil_div, round_up
from .launch import CompiledLaunch, Launch
from .operands import MAX_NARROW_INDEX
from .params import Format, get_format
from .structs import Divisor, Index, make_divisor

_THREAD_COUNT, _TAP_BLOCK, _RUN_BYTES = 256, 8, 64  # as in the kernel
_WEIGHT_WORDS, _OUTER_AXIS_COUNT, _MAX_CHANNEL_COUNT = 512, 3, 4
_MAX_SHARED_BYTES = 62 << 10  # Three blocks are resident, and Turing allows it.
# With more taps, the row pass repeats more work on the halo than a second launch costs.
_MAX_FUSED_TAPS = 41
_MIN_SIZE = 12  # Smaller images would leave most of a tile empty.


class Strides(NamedTuple):
    """In scalars."""

    source: Index = 0
    previous: Index = 0  # of the earlier terms' sum
    destination: Index = 0


class OuterAxis(NamedTuple):
    size: Divisor = Divisor()
    strides: Strides = Strides()


class FilterAxis(NamedTuple):
    size: Index
    output_size: Index
    taps: int
    pad_before: Index
    mode: int
    tile_size: int
    tiles: Divisor
    strides: Strides


class SeparableConfig(NamedTuple):
    source: Format
    destination: Format
    channel_count: int
    has_fill: bool
    has_previous: bool
    is_squared: bool
    takes_root: bool


class SeparableParams(NamedTuple):
    fill: float
    weights: tuple[Annotated[int, "unsigned"], ...]  # the bits of the rows' and the columns'
    rows: FilterAxis
    columns: FilterAxis
    channel_strides: Strides
    outer_axes: tuple[OuterAxis, ...]
    height: Divisor  # of a tile with its halo
    output_width: Divisor  # of a tile, in scalars
    tile_start: int  # in bytes of shared memory
    filtered_start: int


class _TileLayout(NamedTuple):
    """An array, without its memory."""

    shape: Shape
    strides: Shape  # in scalars
    dtype: DType


class _Dimension(NamedTuple):
    axis: Axis
    strides: Strides
    weights: Array


def _get_layout(array: Array) -> _TileLayout:
    return _TileLayout(
        array.shape, tuple([stride // array.itemsize for stride in array.strides]), array.dtype
    )


def _make_contiguous_layout(shape: Shape, dtype: DType) -> _TileLayout:
    return _TileLayout(shape, tuple([prod(shape[i + 1 :]) for i in range(len(shape))]), dtype)


def _merge_dimensions(dimensions: list[_Dimension]) -> list[_Dimension]:
    """Fastest first, with adjacent unfiltered ones as one."""
    merged: list[_Dimension] = []
    for dimension in sorted(dimensions, key=lambda each: abs(each.strides.destination)):
        axis, strides, _ = dimension
        if merged and axis.taps * merged[-1].axis.taps == 1:
            size = merged[-1].axis.size
            if strides == tuple([size * stride for stride in merged[-1].strides]):
                merged[-1] = merged[-1]._replace(axis=Axis(size * axis.size, size * axis.size))
                continue
        merged += [dimension] * (axis.size * axis.outputs * axis.taps > 1)
    return merged


def _choose_tile(
    rows: Axis, columns: Axis, channel_count: int, scalar_bytes: int
) -> tuple[int, int, int, int, int] | None:
    """Its height and width, and the starts of its two buffers and their end in shared memory."""
    run_length, options = _RUN_BYTES // scalar_bytes, []
    for height, width in product((16, 32, 48, 64, 128, 256), (16, 32, 48, 64, 128, 256)):
        height, width = (
            min(height, round_up(rows.outputs, run_length)),
            min(width, round_up(columns.outputs, run_length)),
        )
        loaded_height, loaded_width = (
            height + rows.taps - 1,
            (width + columns.taps - 1) * channel_count,
        )
        tile_start = round_up(8 * (loaded_height + loaded_width), 16)
        filtered_start = tile_start + loaded_height * (loaded_width | 1) * scalar_bytes
        row_stride = width * channel_count | 1
        end = (
            filtered_start
            + (loaded_height * (columns.taps > 1) + _TAP_BLOCK) * row_stride * scalar_bytes
        )
        work = loaded_height * (12 * round_up(loaded_width, 32) + row_stride * (columns.taps + 4))
        work += height * round_up(row_stride - 1, 32) * (rows.taps + 8) + 60_000
        if end <= _MAX_SHARED_BYTES:
            work *= ceil_div(rows.outputs, height) * ceil_div(columns.outputs, width)
            options.append((work, (height, width, tile_start, filtered_start, end)))
    return min(options)[1] if options else None


def _make_launch(
    axes: Sequence[Axis],
    factors: dict[int, Array],
    layouts: Sequence[_TileLayout],
    fill: float,
    flags: Sequence[bool],
) -> Launch | None:
    """`layouts` are those of the source, the previous sum and the destination."""
    source, previous, destination = layouts
    one = np.ones(1, previous.dtype)
    strides = list(map(Strides, source.strides, previous.strides, destination.strides))
    dimensions = _merge_dimensions([
        _Dimension(axes[i] if i in factors else Axis(size, size), strides[i], factors.get(i, one))
        for i, size in enumerate(source.shape)
    ])  # fmt: skip
    channels = _Dimension(Axis(1, 1), Strides(), one)
    if (
        len(dimensions) > 2
        and dimensions[0].axis.taps == 1
        and dimensions[0].axis.size <= _MAX_CHANNEL_COUNT
    ):
        channels = dimensions.pop(0)
    columns, *others = dimensions
    filtered = [each for each in others if each.axis.taps > 1]
    if len(filtered) > 1 or not 0 < len(others) <= _OUTER_AXIS_COUNT + 1:
        return None
    rows = filtered[0] if filtered else max(others, key=lambda each: each.axis.size)
    words = np.concatenate([rows.weights, columns.weights]).view(np.uint32).tolist()
    tile = _choose_tile(rows.axis, columns.axis, channels.axis.size, one.itemsize)
    if (
        not tile
        or len(words) > _WEIGHT_WORDS
        or min(rows.axis.outputs, columns.axis.outputs) < _MIN_SIZE
    ):
        return None
    height, width, *starts, shared_bytes = tile
    row_params, column_params = [
        FilterAxis(*axis[:3], axis.pad_before, axis.mode, size,
                   make_divisor(ceil_div(axis.outputs, size)), axis_strides)
        for (axis, axis_strides, _), size in [(rows, height), (columns, width)]
    ]  # fmt: skip
    outer = [
        OuterAxis(make_divisor(each.axis.size), each.strides) for each in others if each is not rows
    ]
    params = SeparableParams(
        fill, (*words, *[0] * (_WEIGHT_WORDS - len(words))), row_params, column_params,
        channels.strides, (*outer, *[OuterAxis()] * (_OUTER_AXIS_COUNT - len(outer))),
        make_divisor(height + rows.axis.taps - 1), make_divisor(width * channels.axis.size),
        *starts,
    )  # fmt: skip
    config = SeparableConfig(
        get_format(source.dtype),
        get_format(destination.dtype),
        channels.axis.size,
        fill != 0,
        *flags,
    )
    span = max(
        sum(
            [(size + 256) * abs(stride) for size, stride in zip(*each[:2], strict=True) if size > 1]
        )
        for each in layouts
    )
    block_count = (
        row_params.tiles.value
        * column_params.tiles.value
        * prod([axis.size.value for axis in outer])
    )
    return Launch(
        "separable",
        one.itemsize,
        span >= 2 * MAX_NARROW_INDEX,
        config,
        params,
        block_count,
        _THREAD_COUNT,
        shared_bytes,
    )


class _Pass(NamedTuple):
    launch: CompiledLaunch
    shape: Shape  # of its result
    ends_term: bool


class SeparableFilter:
    """For arrays with the shapes, strides and dtypes that it was planned for."""

    def __init__(self, cupy: ModuleType, passes: list[_Pass], dtype: DType) -> None:
        self._cupy, self._passes, self._dtype = cupy, passes, dtype

    def __call__(self, source: Array, destination: Array) -> None:
        current, total = source, 0
        for index, (launch, shape, ends_term) in enumerate(self._passes, 1):
            is_last = index == len(self._passes)
            result = destination if is_last else self._cupy.empty(shape, self._dtype)
            launch((current, total, result))
            current, total = (source, result) if ends_term else (result, total)


def plan_separable(
    cupy: ModuleType,
    compile: Callable[[Launch], CompiledLaunch],
    axes: Sequence[Axis],
    terms: Sequence[dict[int, Array]],
    source: Array,
    destination: Array,
    fill: float,
    is_magnitude: bool,
    can_reorder: bool,
) -> SeparableFilter | None:
    """The sum of `terms`, or the root of the sum of their squares. A term maps axes to 1-D weights
    in the accumulators' dtype, which apply in that order unless the caller `can_reorder` them.
    None if the kernel does not suit the arrays."""
    dtype = next(iter(terms[0].values())).dtype
    total = _make_contiguous_layout(destination.shape, dtype)
    planned = []
    for index, term in enumerate(terms):
        groups = [[axis] for axis in term]
        if can_reorder and len(term) > 1:
            *others, row, column = sorted(term, key=lambda axis: -abs(destination.strides[axis]))
            is_adjacent = (
                abs(destination.strides[column]) <= _MAX_CHANNEL_COUNT * destination.itemsize
            )
            if is_adjacent and len(term[row]) * dtype.itemsize <= 4 * _MAX_FUSED_TAPS:
                groups = [*[[axis] for axis in others], [row, column]]
        layout = _get_layout(source)
        for group in groups:
            shape = tuple(
                [axes[i].outputs if i in group else size for i, size in enumerate(layout.shape)]
            )
            ends_term, result = group is groups[-1], _make_contiguous_layout(shape, dtype)
            is_last = ends_term and index == len(terms) - 1
            layouts = (
                layout,
                total if ends_term else result,
                _get_layout(destination) if is_last else result,
            )
            flags = (ends_term and index > 0, ends_term and is_magnitude, is_last and is_magnitude)
            launch = _make_launch(axes, {axis: term[axis] for axis in group}, layouts, fill, flags)
            if launch is None:
                return None
            planned.append((launch, shape, ends_term))
            layout = result
    return SeparableFilter(
        cupy, [_Pass(compile(launch), shape, ends) for launch, shape, ends in planned], dtype
    )

"""The launches of kernels/gather.cu and kernels/fold.cu."""

from math import prod
from typing import Annotated, NamedTuple

from .._common.aliases import Array, Shape
from .._common.geometry import UNIT_AXIS, Axis, Mode
from .._common.headers import list_boundary_runs
from .._common.integers import ceil_div
from .._common.problem import get_accumulator_dtype
from .launch import Launch
from .operands import MAX_NARROW_INDEX
from .params import Format, get_format
from .structs import Divisor, Index, make_divisor

_THREAD_COUNT, _MAX_RUN_COUNT, _MAX_REPEAT_COUNT = 256, 3, 8  # as in the kernels


class CoordinateRun(NamedTuple):
    """The `length` coordinates from ``begin - before`` on read `first`, first + direction, ..."""

    begin: Index = 0
    length: Index = 0
    first: Index = 0
    direction: int = 0


class WindowAxis(NamedTuple):
    """Output o and tap t read coordinate ``o * stride + t * dilation - before``."""

    size: Index
    outputs: Divisor
    taps: Divisor
    stride: Divisor
    dilation: Index
    pad_before: Index
    mode: int
    first: Index  # of the elements that a fold writes
    written_count: Divisor
    run_count: int  # or -1, if the padding is so wide that `runs` cannot list them all
    runs: tuple[CoordinateRun, ...]
    image_stride: Index  # in bytes
    output_stride: Index
    tap_stride: Index


class Repeats(NamedTuple):
    """A thread handles this many elements of a leading axis, which share its index arithmetic."""

    size: int = 1
    image_stride: Index = 0  # in bytes
    window_stride: Index = 0


class WindowParams(NamedTuple):
    thread_count: Index
    repeats: Repeats
    start: Index  # of the elements that a fold writes, in bytes
    fill: tuple[Annotated[int, "unsigned"], ...]  # the bytes that a gather writes for padding
    axes: tuple[WindowAxis, ...]  # the slowest in the destination's memory first


class ArrayConfig(NamedTuple):
    format: Format
    is_bytewise: bool  # if it is unaligned or byte-swapped
    is_byteswapped: bool


class WindowConfig(NamedTuple):
    image: ArrayConfig
    windows: ArrayConfig
    accumulates: bool


def is_aligned(array: Array, size: int) -> bool:
    return not any(offset % size for offset in (array.data.ptr, *array.strides))


def _make_array_config(array: Array, is_byteswapped: bool) -> ArrayConfig:
    format = get_format(array.dtype)
    is_bytewise = is_byteswapped or not is_aligned(array, min(format.byte_count, 8))
    return ArrayConfig(format, is_bytewise, is_byteswapped)


def _list_runs(axis: Axis) -> tuple[int, tuple[CoordinateRun, ...]]:
    """`WindowAxis.run_count` and `runs`."""
    runs, begin = [], 0
    if axis.mode not in (Mode.ZEROS, Mode.REPLICATE) and axis.reach > _MAX_RUN_COUNT * axis.size:
        return -1, (CoordinateRun(),) * _MAX_RUN_COUNT
    for index, direction, length in list_boundary_runs(
        -axis.pad_before, axis.reach - axis.pad_before, axis.size, axis.mode
    ):
        runs += [CoordinateRun(begin, length, index, direction)] * (index >= 0)
        begin += length
    run_count = len(runs) if len(runs) <= _MAX_RUN_COUNT else -1
    return run_count, (*runs, *[CoordinateRun()] * _MAX_RUN_COUNT)[:_MAX_RUN_COUNT]


def _get_read_range(axis: Axis) -> range:
    """Bounds the elements that an axis reads: few, if it is a narrow strip of padding."""
    low, high = -axis.pad_before, axis.reach - axis.pad_before - 1
    if high >= 0 and low < axis.size:
        return range(axis.size)
    width = -low if high < 0 else high - axis.size + 1
    if (high < 0) != (axis.mode is Mode.CIRCULAR):
        return range(width + 1)
    return range(axis.size - width - 1, axis.size)


def _split_repeats(
    image: Array, windows: Array, leading_count: int
) -> tuple[Array, Array, Repeats]:
    """The first part of both arrays, along the leading axis that divides into the most parts."""
    options = [
        (count, image.shape[axis] // count, axis)
        for axis in range(leading_count)
        for count in range(2, _MAX_REPEAT_COUNT + 1)
        if image.shape[axis] % count == 0
    ]
    if not options:
        return image, windows, Repeats()
    count, size, axis = max(options)
    part = (*[slice(None)] * axis, slice(size))
    return (
        image[part],
        windows[part],
        Repeats(count, size * image.strides[axis], size * windows.strides[axis]),
    )


def _make_axes(
    image: Array, windows: Array, axes: tuple[Axis, ...], origin: Shape, accumulates: bool
) -> tuple[list[WindowAxis], int]:
    """One for each axis of the image that is not trivial, and `WindowParams.start`."""
    lead, strides = image.ndim - len(axes), windows.strides
    tap_strides = strides[lead : image.ndim] if windows.ndim > image.ndim else (0,) * len(axes)
    rows = zip(
        [*[Axis(size, size) for size in image.shape[:lead]], *axes],
        (0,) * lead + origin,
        image.shape,
        image.strides,
        strides[:lead] + strides[windows.ndim - len(axes) :],
        (0,) * lead + tap_strides,
        strict=True,
    )
    records, start = [], 0
    for axis, first, count, *own_strides in [row for row in rows if row[0] != UNIT_AXIS] or [
        (UNIT_AXIS, 0, 1, 0, 0, 0)
    ]:
        written = _get_read_range(axis) if accumulates else range(first + count)
        begin, end = max(written.start, first), min(written.stop, first + count)
        start += (begin - first) * own_strides[0]
        fields = (
            axis.size,
            make_divisor(axis.outputs),
            make_divisor(axis.taps),
            make_divisor(axis.stride),
            *axis[4:],
            begin,
        )
        count_divisor = make_divisor(end - begin) if end > begin else Divisor(0)
        records.append(WindowAxis._make((*fields, count_divisor, *_list_runs(axis), *own_strides)))
    return records, start


def _make_launch(
    name: str, scalar_bytes: int, config: WindowConfig, params: WindowParams
) -> Launch:
    spans = [
        (a.size + abs(a.pad_before) + a.outputs.value * a.stride.value + a.taps.value * a.dilation)
        + a.size * abs(a.image_stride) + a.outputs.value * abs(a.output_stride)
        + a.taps.value * abs(a.tap_stride)
        for a in params.axes
    ]  # fmt: skip
    spans.append(params.repeats.size * sum(map(abs, params.repeats[1:])))
    is_wide = max(sum(spans), params.thread_count) >= MAX_NARROW_INDEX
    block_count = max(ceil_div(params.thread_count, _THREAD_COUNT), 1)
    return Launch(name, scalar_bytes, is_wide, config, params, block_count, _THREAD_COUNT)


def make_gather_launch(image: Array, windows: Array, axes: tuple[Axis, ...], fill: bytes) -> Launch:
    arrays = (
        _make_array_config(image, False),
        _make_array_config(windows, image.dtype != windows.dtype),
    )
    image, windows, repeats = _split_repeats(image, windows, image.ndim - len(axes))
    records, _ = _make_axes(image, windows, axes, (0,) * len(axes), False)
    records.sort(key=lambda record: -abs(record.output_stride))
    words = tuple([int.from_bytes(fill[i : i + 4], "little") for i in range(0, 32, 4)])
    params = WindowParams(windows.size, repeats, 0, words, tuple(records))
    return _make_launch("gather", 4, WindowConfig(*arrays, False), params)


def make_fold_launch(
    image: Array, windows: Array, axes: tuple[Axis, ...], origin: Shape, accumulates: bool
) -> Launch:
    arrays = [_make_array_config(array, not array.dtype.isnative) for array in (image, windows)]
    image, windows, repeats = _split_repeats(image, windows, image.ndim - len(axes))
    records, start = _make_axes(image, windows, axes, origin, accumulates)
    records.sort(key=lambda record: -abs(record.image_stride))
    thread_count = prod([record.written_count.value for record in records]) * (
        1 + (image.dtype.kind == "c")
    )
    config = WindowConfig(arrays[0], arrays[1], accumulates)
    params = WindowParams(thread_count, repeats, start, (0,) * 8, tuple(records))
    return _make_launch("fold", get_accumulator_dtype(image.dtype).itemsize, config, params)

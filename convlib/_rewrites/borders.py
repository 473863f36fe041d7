"""The input gradient under reflect, replicate, circular or symmetric padding.

It is the zero-padding gradient of the interior, plus the gradient of each strip of padding, folded
onto the elements that the strip copies:

    +-----------------+
    |      strip      |   Each strip is a separate, small zero-padding gradient,
    +--+-----------+--+   which is computed into a buffer of bounded size.
    |  | interior  |  |
    +--+-----------+--+
    |      strip      |
    +-----------------+

Each strip packs its weights and starts a kernel. If the padding is too small to amortize that, a
single strip covers whole images, including their padding. Otherwise a 16-bit result, which must be
rounded only once, is accumulated block by block in a second buffer.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice, product, starmap
from math import prod
from typing import NamedTuple

import numpy as np

from .._common.aliases import Array, Shape
from .._common.device import Device, Kernel
from .._common.epilogue import IDENTITY_EPILOGUE, Epilogue
from .._common.geometry import Axis, Mode
from .._common.problem import Primitive, Problem, get_partial_dtype
from .buffers import allocate_buffer
from .rewrite import Rewrite, RewriteKernel

# Along one axis, an additional strip must skip at least this many elements or products.
_MIN_SKIPPED_ELEMENTS, _MIN_SKIPPED_PRODUCTS = 16, 256
_MAX_PLAN_COUNT = 256  # the capacity of a kernel's caches of inner kernels and of blocks
_PLAN_BYTES = 8 << 10  # the estimated size of one entry of those caches


def _is_folded_axis(axis: Axis) -> bool:
    """Whether `axis` has padding that a kernel cannot handle by wrapping its reads of y."""
    wraps = axis.mode is Mode.CIRCULAR and axis.stride == 1 and axis.outputs == axis.size
    return axis.mode is not Mode.ZEROS and not wraps


def needs_folding(problem: Problem) -> bool:
    is_input_gradient = problem.primitive is Primitive.INPUT_GRADIENT
    return is_input_gradient and any(map(_is_folded_axis, problem.geometry.axes))


class FoldedBorders(Rewrite):
    """It lists no subproblems: their number is unbounded, so the kernel plans them on demand."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, [])

    def make_kernel(self, device: Device, kernels: Sequence[Kernel]) -> Kernel:
        return _FoldedBordersKernel(device, self.problem)


class _Interval(NamedTuple):
    """Coordinates of one axis of the padded input, and the taps that contribute to them."""

    coordinates: range
    taps: range

    def make_gradient_axis(self, axis: Axis) -> Axis:
        """`axis` restricted to these coordinates and taps, without the padding that is folded."""
        coordinates, taps = self
        pad_before = axis.pad_before + coordinates.start - taps.start * axis.dilation
        if coordinates.step > 1:
            return Axis(len(coordinates), axis.outputs, pad_before=pad_before // coordinates.step)
        mode = Mode.ZEROS if _is_folded_axis(axis) else axis.mode
        return axis._replace(
            size=len(coordinates), taps=len(taps), pad_before=pad_before, mode=mode
        )


def _list_intervals(axis: Axis, start: int, stop: int) -> list[_Interval]:
    """The coordinates from `start` to `stop`, without the taps and coordinates that add nothing."""
    origin, last_window = -axis.pad_before, (axis.outputs - 1) * axis.stride
    taps = range(
        max(-((origin + last_window - start) // axis.dilation), 0),
        min((stop - 1 - origin) // axis.dilation + 1, axis.taps),
    )
    if stop <= start or not taps:
        return []
    start = max(start, origin + taps[0] * axis.dilation)
    stop = min(stop, origin + taps[-1] * axis.dilation + last_window + 1)
    has_gaps = len(taps) > 1 and axis.dilation > max(2 * last_window, _MIN_SKIPPED_ELEMENTS)
    if stop - start <= 64 * axis.outputs * len(taps) and not has_gaps:
        return [_Interval(range(start, stop), taps)]
    # The stride or dilation leaves most coordinates unread, so each tap gets a separate interval.
    intervals = []
    for tap in taps:
        first = origin + tap * axis.dilation
        skipped = max(-((first - start) // axis.stride), 0) * axis.stride
        if coordinates := range(first + skipped, min(first + last_window + 1, stop), axis.stride):
            intervals.append(_Interval(coordinates, range(tap, tap + 1)))
    return intervals


def _list_margins(axis: Axis, interior: range) -> list[_Interval]:
    """The intervals of padding that may fold onto the coordinates `interior`."""
    if not _is_folded_axis(axis):
        return []
    pad_after = axis.reach - axis.pad_before - axis.size
    if max(axis.pad_before, pad_after) < min(interior.start, axis.size - interior.stop):
        return []
    before = _list_intervals(axis, -axis.pad_before, 0)
    return before + _list_intervals(axis, axis.size, axis.size + pad_after)


def _merge_intervals(axis: Axis, interior: _Interval, margins: list[_Interval]) -> list[_Interval]:
    """`interior` and `margins`, merged if they cover the padded axis and that adds few products."""
    padded = range(-axis.pad_before, max(axis.reach - axis.pad_before, axis.size))
    intervals = [interior, *margins]
    product_count = sum(len(coordinates) * len(taps) for coordinates, taps in intervals)
    if (
        margins
        and all(coordinates.step == 1 for coordinates, _ in intervals)
        and sum(len(coordinates) for coordinates, _ in intervals) == len(padded)
        and len(padded) * axis.taps <= 1.5 * product_count + _MIN_SKIPPED_PRODUCTS
    ):
        return [_Interval(padded, interior.taps)]
    return intervals


def _partition_region(region: Sequence[range], max_pixels: int) -> Iterator[tuple[range, ...]]:
    """Divides `region` into regions of at most `max_pixels` pixels, leading axes first."""
    if not region:
        yield ()
        return
    leading, *trailing = region
    length = max(max_pixels // prod(map(len, trailing)), 1)
    for start in range(0, len(leading), length):
        for inner in _partition_region(trailing, max_pixels):
            yield (leading[start : start + length], *inner)


def _make_slices(ranges: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(indices.start, indices.stop) for indices in ranges)


class _PartialGradient(NamedTuple):
    """The zero-padding gradient of an interior or a strip."""

    kernel: Kernel
    shape: Shape
    images: slice  # relative to the block
    weight_index: tuple[slice, ...]
    fold_axes: tuple[Axis, ...]  # for `Device.fold`, which adds the gradient to those images


class _BorderBlock(NamedTuple):
    """The partial gradients whose sum is one region of the result."""

    region: tuple[slice, ...]
    origin: Shape  # the start of `region` on the spatial axes
    interior: _PartialGradient | None  # None if a single strip covers whole images
    strips: list[_PartialGradient]

    @property
    def kernels(self) -> list[Kernel]:
        return [gradient.kernel for gradient in (self.interior, *self.strips) if gradient]


class _FoldedBordersKernel(RewriteKernel):
    def __init__(self, device: Device, problem: Problem) -> None:
        self.problem, self.partial_dtype = problem, get_partial_dtype(problem.dtype)
        self.get_kernel = lru_cache(_MAX_PLAN_COUNT)(device.plan)
        # The proxy avoids a reference cycle, which would retain an evicted plan until a collection.
        plan_block = partial(_FoldedBordersKernel._plan_block, weakref.proxy(self))
        self.get_block = lru_cache(_MAX_PLAN_COUNT)(plan_block)
        batch, self.channels, *sizes = problem.geometry.input_shape
        self.max_pixels = device.border_bytes // (self.channels * self.partial_dtype.itemsize)
        self.full_region = tuple(map(range, (batch, *sizes)))
        self.images_per_strip = self._count_images_per_strip(device.spare_element_count)
        self.uses_block_buffer = problem.dtype.itemsize == 2 and not self.images_per_strip
        # Only the first block is planned here, so that a result too large to allocate fails fast.
        self.first_block = block = self.get_block(*next(self._iterate_regions()))
        super().__init__(device, block.kernels[0])
        self.strip_element_count = max((prod(strip.shape) for strip in block.strips), default=0)
        self.block_element_count, self.has_several_blocks = 0, False
        if block.interior and self.uses_block_buffer:
            self.block_element_count = prod(block.interior.shape)
            self.has_several_blocks = self.block_element_count < prod(problem.geometry.input_shape)
        if self.has_several_blocks:
            self.strip_element_count = max(self.max_pixels, 1) * self.channels

    def __str__(self) -> str:
        return f"{self.kernel}, then border strips folded back"

    @property
    def nbytes(self) -> int:
        """An estimate of the size of the caches after the first call."""
        block_count = len(list(islice(self._iterate_regions(), _MAX_PLAN_COUNT)))
        return min(len(self.first_block.kernels) * block_count, _MAX_PLAN_COUNT) * _PLAN_BYTES

    @property
    def workspace_bytes(self) -> int:
        element_count = self.strip_element_count + self.block_element_count
        buffer_bytes = element_count * self.partial_dtype.itemsize
        cache_bytes = self.has_several_blocks * _MAX_PLAN_COUNT * _PLAN_BYTES
        kernels = self.first_block.kernels
        transient_bytes = max(kernel.workspace_bytes - kernel.reserved_bytes for kernel in kernels)
        return self._compute_inner_bytes(kernels) + transient_bytes + buffer_bytes + cache_bytes

    def _compute_inner_bytes(self, kernels: Iterable[Kernel]) -> int:
        """The size of a workspace that suffices for each of `kernels` and for the folds."""
        kernel_bytes = max(kernel.reserved_bytes for kernel in kernels)
        return max(kernel_bytes, self.device.window_workspace_bytes)

    def _count_images_per_strip(self, max_padding_pixels: float) -> int:
        """The number of whole padded images in one strip, or 0 if separate strips are faster."""
        padded_pixels = 1
        for axis in self.problem.geometry.axes:
            interior = _Interval(range(axis.size), range(axis.taps))
            margins = _list_margins(axis, interior.coordinates)
            merged, *others = _merge_intervals(axis, interior, margins)
            if others:
                return 0
            padded_pixels *= len(merged.coordinates)
        batch = self.problem.geometry.batch
        padding_pixels = batch * padded_pixels - prod(map(len, self.full_region))
        return self.max_pixels // padded_pixels if padding_pixels <= max_padding_pixels else 0

    def _iterate_regions(self) -> Iterator[tuple[range, ...]]:
        """The images and spatial coordinates of each block."""
        region = self.full_region
        if self.images_per_strip:
            return _partition_region(region, self.images_per_strip * prod(map(len, region[1:])))
        if self.uses_block_buffer:
            return _partition_region(region, self.max_pixels)
        return iter([region])

    def _plan_block(self, images: range, *ranges: range) -> _BorderBlock:
        axes = self.problem.geometry.axes
        interiors = list(map(_Interval, ranges, [range(axis.taps) for axis in axes]))
        margins = list(map(_list_margins, axes, ranges))
        padded = list(map(_merge_intervals, axes, interiors, margins))
        block_images = range(len(images))
        region = _make_slices([images, range(self.channels), *ranges])
        origin = tuple(coordinates.start for coordinates in ranges)
        if self.images_per_strip:
            strip = self._plan_gradient(block_images, [intervals[0] for intervals in padded])
            return _BorderBlock(region, origin, None, [strip])
        strips = []
        for index in range(len(axes)):
            # These strips cover the interior of earlier axes, and all of the later padded axes.
            earlier = [[interior] for interior in interiors[:index]]
            for intervals in product(*earlier, margins[index], *padded[index + 1 :]):
                coordinates, taps = zip(*intervals, strict=True)
                parts = _partition_region([block_images, *coordinates], self.max_pixels)
                for strip_images, *strip_ranges in parts:
                    strip_intervals = list(map(_Interval, strip_ranges, taps))
                    strips.append(self._plan_gradient(strip_images, strip_intervals))
        return _BorderBlock(region, origin, self._plan_gradient(block_images, interiors), strips)

    def _plan_gradient(self, images: range, intervals: Sequence[_Interval]) -> _PartialGradient:
        outer_axes = self.problem.geometry.axes
        axes = tuple(map(_Interval.make_gradient_axis, intervals, outer_axes))
        geometry = self.problem.geometry._replace(batch=len(images), axes=axes)
        kernel = self.get_kernel(self.problem._replace(geometry=geometry, dtype=self.partial_dtype))
        fold_axes = tuple(
            Axis(axis.size, len(coordinates), 1, coordinates.step, 1, -coordinates.start, axis.mode)
            for (coordinates, _), axis in zip(intervals, outer_axes, strict=True)
        )
        weight_index = (slice(None),) * 2 + _make_slices([taps for _, taps in intervals])
        image_slice = slice(images.start, images.stop)
        return _PartialGradient(kernel, geometry.input_shape, image_slice, weight_index, fold_axes)

    def _allocate_workspace(self) -> Array:
        """A workspace for all blocks. Those that differ only in their images share kernels."""
        regions = {(range(len(images)), *ranges) for images, *ranges in self._iterate_regions()}
        kernels = (kernel for region in regions for kernel in self.get_block(*region).kernels)
        return self.device.empty((self._compute_inner_bytes(kernels),), np.dtype(np.uint8), False)

    def _view_buffer(self, buffer: Array, shape: Shape) -> Array:
        channels_last = self.problem.x_channels_last
        return allocate_buffer(buffer.view(np.uint8), shape, self.partial_dtype, channels_last)[0]

    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        device = self.device
        workspace = self._allocate_workspace()
        strip_buffer = device.empty((self.strip_element_count,), self.partial_dtype, False)
        block_buffer = device.empty((self.block_element_count,), self.partial_dtype, False)
        for region, origin, interior, strips in starmap(self.get_block, self._iterate_regions()):
            source = first[region[0]]
            if interior and self.uses_block_buffer:
                accumulators = self._view_buffer(block_buffer, interior.shape)
            else:
                accumulators = out[region]
            block_epilogue = epilogue.select_region(region[1], region)
            if interior:
                interior.kernel.run(source, second, accumulators, block_epilogue, workspace)
            elif block_epilogue.residual is not None:
                accumulators[...] = block_epilogue.residual
            accumulates = interior is not None or block_epilogue.residual is not None
            for kernel, shape, images, weight_index, fold_axes in strips:
                strip, weight = self._view_buffer(strip_buffer, shape), second[weight_index]
                kernel.run(source[images], weight, strip, IDENTITY_EPILOGUE, workspace)
                device.fold(strip, accumulators[images], fold_axes, origin, accumulates, workspace)
            if self.uses_block_buffer:
                with np.errstate(all="ignore"):
                    out[region] = accumulators

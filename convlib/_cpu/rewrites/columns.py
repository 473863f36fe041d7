"""An input gradient as a pointwise convolution, whose columns are then folded onto the image.

    columns[n, c, t, o] = sum over f of y[n, f, o] * w[f, c, t]
    x[n, c, o * stride + t * dilation - pad_before] += columns[n, c, t, o]

Channels and taps together fill the vectors, and no product is with a zero beyond the edge of y.
The image is computed block by block. A block has the columns of all outputs whose windows overlap
it, so a single fold completes each of its elements.
"""

from collections.abc import Sequence
from itertools import product
from math import inf, prod

import numpy as np

from ..._common.aliases import Array
from ..._common.device import Device, Kernel
from ..._common.epilogue import IDENTITY_EPILOGUE, Epilogue
from ..._common.geometry import Axis, Mode
from ..._common.integers import ceil_div
from ..._common.problem import Problem, get_accumulator_dtype
from ..._rewrites.buffers import allocate_buffer, compute_buffer_bytes, ensure_workspace
from ..._rewrites.rewrite import RewriteKernel
from ..plan.loops import Loops
from .rewrite import OptionalRewrite
from .unfused import EpilogueKernel, is_identity_epilogue

# The size of a block's buffers, in addition to three times the size of the weights. The larger
# limit applies if halving the block would recompute more than 10% of the columns.
_PREFERRED_BUFFER_BYTES, _MAX_BUFFER_BYTES = 4 << 20, 10 << 20
# The fold lengthens the reduction over the filters, which the local error guarantee limits.
_MAX_FILTER_COUNT = 16384
_MIN_VECTOR_RUN = 8  # the number of contiguous elements that amortizes a vectorized addition
_FOLD_TILE_BYTES = 64 << 10  # the tile size of the fold engine in kernels/im2col/


def _count_overlapping_windows(axis: Axis, size: int) -> int:
    """The maximum number of outputs whose windows overlap `size` adjacent input elements."""
    return min((size + axis.extent - 2) // axis.stride + 1, axis.outputs)


def _fit_block(problem: Problem) -> list[int] | None:
    """The batch size and spatial sizes of a block, or None if no block fits the buffers."""
    geometry = problem.geometry
    scalar_bytes = get_accumulator_dtype(problem.dtype).itemsize
    pixel_bytes = geometry.groups * geometry.group_inputs * scalar_bytes
    exempt_bytes = 3 * prod(geometry.weight_shape) * problem.dtype.itemsize
    axes = (Axis(geometry.batch, geometry.batch), *geometry.axes)
    block = [axis.size for axis in axes]

    def compute_halved_fraction(a: int) -> float:
        """The fraction of the columns that remains after halving axis `a`: ideally 0.5."""
        half_count = _count_overlapping_windows(axes[a], ceil_div(block[a], 2))
        return half_count / _count_overlapping_windows(axes[a], block[a]) if block[a] > 1 else inf

    while True:
        column_pixels = prod(map(_count_overlapping_windows, axes, block)) * geometry.taps
        size_bytes = (column_pixels + prod(block)) * pixel_bytes - exempt_bytes
        a = min(range(len(axes)), key=compute_halved_fraction)
        is_cheap = compute_halved_fraction(a) < 0.55
        if size_bytes <= (_PREFERRED_BUFFER_BYTES if is_cheap else _MAX_BUFFER_BYTES):
            return block
        if max(block) == 1:
            return None
        block[a] = ceil_div(block[a], 2)


class FoldedColumns(OptionalRewrite):
    """Its subproblem is the pointwise convolution of one block."""

    def __init__(self, problem: Problem, block: list[int]) -> None:
        geometry, channels_last = problem.geometry, problem.x_channels_last
        image_count, *sizes = block
        self.block_shape = (image_count, geometry.groups * geometry.group_inputs, *sizes)
        self.call_count = prod(map(ceil_div, geometry.input_shape, self.block_shape))
        self.window_counts = counts = list(map(_count_overlapping_windows, geometry.axes, sizes))
        # For each axis, whether the fold's inner loop runs over the taps instead of the outputs.
        self.is_swapped = [axis.taps > n for axis, n in zip(geometry.axes, counts, strict=True)]
        a = max((a for a, axis in enumerate(geometry.axes) if axis.size > 1), default=0)
        last, run_length = geometry.axes[a], geometry.group_inputs if channels_last else 1
        if run_length < _MIN_VECTOR_RUN <= run_length * last.taps and last.dilation == 1:
            self.is_swapped[a] |= run_length * last.stride > 1
        columns_channels_last = self.is_swapped[a] or run_length >= _MIN_VECTOR_RUN
        has_contiguous_taps = last.dilation == 1 and (geometry.groups == 1 or not channels_last)
        if self.is_swapped[a] and has_contiguous_taps:
            run_length *= last.taps
        elif not columns_channels_last:
            run_length = counts[a] if last.stride == 1 and not channels_last else 1
        self.run_length = run_length  # of elements that are contiguous in the columns and in x
        pointwise = geometry._replace(
            batch=image_count,
            group_inputs=geometry.group_inputs * geometry.taps,
            axes=tuple(Axis(count, count) for count in counts),
        )
        self.columns_shape = pointwise.input_shape
        shapes = (self.columns_shape, self.block_shape, geometry.weight_shape)
        self.buffer_bytes = compute_buffer_bytes(get_accumulator_dtype(problem.dtype), *shapes)
        subproblem = problem._replace(
            geometry=pointwise, x_channels_last=columns_channels_last, is_packed=False
        )
        super().__init__(problem, [subproblem])

    @classmethod
    def match_problem(cls, loops: Loops) -> "FoldedColumns | None":
        problem = loops.problem
        if (
            not loops.is_input_gradient
            or loops.parts > 1
            or loops.taps == 1
            or problem.geometry.group_outputs > _MAX_FILTER_COUNT
            or any(axis.mode is not Mode.ZEROS for axis in problem.geometry.axes)
            or (block := _fit_block(problem)) is None
        ):
            return None
        return cls(problem, block)

    def estimate_cycles(self, loops: Loops) -> float:
        """The cost of the folds. For each tile of x, a fold adds one region per tap or output."""
        c, axes, run_length = loops.coefficients, self.problem.geometry.axes, self.run_length
        element_count = prod(self.columns_shape)
        element_cycles = c.fold_element
        if run_length >= 4:
            element_cycles = c.fold_row / run_length + c.fold_vector / min(run_length, loops.lanes)
        miss_ratio = loops.estimate_l2_miss_ratio(element_count)
        element_cycles += c.fold_l2_miss * miss_ratio
        element_cycles += c.fold_row_l2_miss / run_length * miss_ratio
        reduction_size = prod(ceil_div(axis.taps, axis.stride) for axis in axes)
        element_cycles += c.fold_long_reduction * (reduction_size > 512)
        triples = zip(axes, self.window_counts, self.is_swapped, strict=True)
        region_count = prod(count if swapped else axis.taps for axis, count, swapped in triples)
        tile_scalars = _FOLD_TILE_BYTES // loops.scalar_bytes
        tile_count = ceil_div(prod(self.block_shape), tile_scalars)
        tiles_per_plane = ceil_div(prod(self.block_shape[2:]), tile_scalars)
        region_cycles = c.fold_region_test * tile_count
        region_cycles += c.fold_region * ceil_div(tile_count, tiles_per_plane)
        block_cycles = c.fold_call + region_count * region_cycles + element_cycles * element_count
        block_cycles += c.fold_image * prod(self.block_shape)
        return float(c.rewrite_call + self.call_count * block_cycles)

    def make_kernel(self, device: Device, kernels: Sequence[Kernel]) -> Kernel:
        return _FoldedColumnsKernel(device, self, *kernels)


class _FoldedColumnsKernel(RewriteKernel):
    def __init__(self, device: Device, rewrite: FoldedColumns, kernel: Kernel) -> None:
        super().__init__(device, kernel)
        self.rewrite, self.geometry = rewrite, rewrite.problem.geometry
        self.compute_dtype = dtype = get_accumulator_dtype(rewrite.problem.dtype)
        self.channels_last = rewrite.problem.x_channels_last
        pairs = zip(self.geometry.input_shape, rewrite.block_shape, strict=True)
        block_shapes = product(*[{size, total % size or size} for total, size in pairs])
        self.epilogue_kernel = EpilogueKernel(device, block_shapes, dtype, self.channels_last)

    def __str__(self) -> str:
        return f"{self.kernel}, as columns that are folded"

    @property
    def workspace_bytes(self) -> int:
        inner_bytes = max(self.kernel.workspace_bytes, self.epilogue_kernel.workspace_bytes)
        return self.rewrite.buffer_bytes + max(inner_bytes, self.device.window_workspace_bytes)

    def _flatten_weight(self, weight: Array, workspace: Array) -> tuple[Array, bool, Array]:
        """Returns (the pointwise weight, whether it is channels-last, the remaining workspace).

        The fold is faster if the weight has the layout of x. That amortizes a copy of the weight if
        the columns are larger than it.
        """
        dtype = self.compute_dtype
        dtype = weight.dtype if weight.itemsize <= dtype.itemsize else dtype
        copy, workspace = allocate_buffer(workspace, weight.shape, dtype, self.channels_last)
        pointwise = self.rewrite.subproblems[0].geometry
        flat_shape = (len(weight), -1, *[1] * (weight.ndim - 2))
        amortizes_copy = prod(pointwise.output_shape) > len(weight) * pointwise.group_outputs
        for channels_last in (self.channels_last, not self.channels_last)[: 2 - amortizes_copy]:
            ordered = np.moveaxis(weight, 1, -1) if channels_last else weight
            if ordered[0].flags.c_contiguous:
                return ordered.reshape(flat_shape), channels_last, workspace
        with np.errstate(all="ignore"):
            copy[...] = weight
        ordered = np.moveaxis(copy, 1, -1) if self.channels_last else copy
        return ordered.reshape(flat_shape), self.channels_last, workspace

    def _view_as_windows(self, columns: Array, weight_channels_last: bool) -> Array:
        """`columns` as the `windows` of `Device.fold`, for an image with a separate group axis."""
        geometry, rank = self.geometry, len(self.geometry.axes)
        taps, channels = geometry.weight_shape[2:], geometry.group_inputs
        if weight_channels_last:
            window_shape, order = (*taps, channels), [0, 1, 2 + rank, *range(2, 2 + rank)]
        else:
            window_shape, order = (channels, *taps), list(range(3 + rank))
        order.extend(range(3 + rank, 3 + 2 * rank))
        for a, is_swapped in enumerate(self.rewrite.is_swapped, 3):
            if is_swapped:
                order[a], order[a + rank] = order[a + rank], order[a]
        windows = columns.reshape(len(columns), geometry.groups, *window_shape, *columns.shape[2:])
        return windows.transpose(order)

    def _locate_windows(self, axis_index: int, block_start: int) -> tuple[slice, Axis]:
        """Returns (the slice of y, the fold's axis) for the block that starts at `block_start`."""
        axis, count = self.geometry.axes[axis_index], self.rewrite.window_counts[axis_index]
        start = ceil_div(block_start + axis.pad_before - axis.extent + 1, axis.stride)
        start = min(max(start, 0), axis.outputs - count)
        fold_axis = axis._replace(outputs=count, pad_before=axis.pad_before - start * axis.stride)
        if self.rewrite.is_swapped[axis_index]:
            fold_axis = fold_axis.swap_taps_and_outputs()
        return slice(start, start + count), fold_axis

    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        rewrite, block_shape, dtype = self.rewrite, self.rewrite.block_shape, self.compute_dtype
        workspace = ensure_workspace(self.device, workspace, self.workspace_bytes)
        weight, weight_channels_last, workspace = self._flatten_weight(second, workspace)
        columns, workspace = allocate_buffer(
            workspace, rewrite.columns_shape, dtype, rewrite.subproblems[0].x_channels_last
        )
        buffer, workspace = allocate_buffer(workspace, block_shape, dtype, self.channels_last)
        windows = self._view_as_windows(columns, weight_channels_last)
        is_identity = is_identity_epilogue(epilogue, out)
        for starts in product(*map(range, [0] * out.ndim, out.shape, block_shape)):
            region = tuple(slice(i, i + size) for i, size in zip(starts, block_shape, strict=True))
            origin = starts[2:]
            y_slices, axes = zip(
                *map(self._locate_windows, range(len(origin)), origin), strict=True
            )
            # The inner kernel has a fixed batch size, so a short last block recomputes some images.
            first_image = min(starts[0], len(out) - block_shape[0])
            y = first[(slice(first_image, first_image + block_shape[0]), slice(None), *y_slices)]
            self.kernel.run(y, weight, columns, IDENTITY_EPILOGUE, workspace)
            x = out[region]
            accumulators = x if is_identity else buffer[tuple(map(slice, x.shape))]
            grouped = accumulators.reshape(len(x), self.geometry.groups, -1, *x.shape[2:])
            block_windows = windows[starts[0] - first_image :]
            self.device.fold(block_windows, grouped, axes, origin, False, workspace)
            if not is_identity:
                block_epilogue = epilogue.select_region(region[1], region)
                self.epilogue_kernel.run(accumulators, x, block_epilogue, workspace)

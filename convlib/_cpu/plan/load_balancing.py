"""Refinement of a tiling into smaller tasks for more threads, without changing any result bit.

A tiling is tuned for few threads, and fixes the order of every reduction. If its tasks would leave
threads idle, a call uses smaller tiles or blocks that preserve that order: a forward output does
not depend on its tile, and a weight's gradient does not depend on its block.

Winograd's error check is the exception, because it may use statistics of a task's whole patch. A
refined kernel rejects operands that need those statistics, and the call uses the original kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from heapq import heapreplace
from itertools import pairwise, product, starmap
from math import prod

from ..._common.aliases import Array
from ..._common.device import BaseKernel, Kernel, Packed
from ..._common.epilogue import Epilogue
from ..._common.integers import ceil_div, compute_balanced_block_size, round_up
from ..._core import CpuKernel
from ..runtime.openmp import get_thread_count
from .loops import BATCH, WIDTH, AxisTiling
from .tiling import (
    MIN_TASK_VECTORS,
    BlockShape,
    Tiling,
    compute_panel_width,
    count_blocks,
    count_tile_positions,
    count_tiles,
)
from .winograd import FLAT_ROW_CHANNEL_LIMIT

_SUFFICIENT_UTILIZATION = 0.85
_SUFFICIENT_TASKS_PER_THREAD = 8
_MIN_UTILIZATION_GAIN = 1.05  # Smaller tasks repeat some work, which the gain must exceed.
_MIN_TILE_POSITIONS = {"dense": 24, "winograd": 32, "stencil": 128, "channel_stencil": 16}


def _list_partition_sizes(total_size: int, max_size: int, multiple: int = 1) -> list[int]:
    """The sizes of the partitions of `total_size`, each rounded up to `multiple`."""
    starts = range(0, total_size, max_size)
    return [round_up(min(max_size, total_size - start), multiple) for start in starts]


def _count_task_filters(tiling: Tiling, block: BlockShape) -> int:
    has_panels = tiling.algorithm in ("dense", "winograd") and not tiling.loops.is_weight_gradient
    return compute_panel_width(tiling.loops, block[2]) if has_panels else block[2]


def _count_tasks(tiling: Tiling, block: BlockShape, axes: list[AxisTiling]) -> int:
    loops = tiling.loops
    block_tasks = tiling.split_count if loops.is_weight_gradient else count_tiles(tiling.dims, axes)
    return block_tasks * count_blocks(loops, *block[:2], _count_task_filters(tiling, block))


def estimate_task_costs(tiling: Tiling, block: BlockShape, axes: list[AxisTiling]) -> list[int]:
    """The relative cost of each task, in the order in which the engines number the tasks."""
    loops, split_count = tiling.loops, tiling.split_count
    axis_sizes = [
        _list_partition_sizes(dim.output_size, axis.tile_size, dim.outputs_per_position * multiple)
        for dim, axis, multiple in zip(tiling.dims, axes, tiling.position_multiples, strict=True)
    ]
    tile_sizes = list(map(prod, product(*axis_sizes)))
    groups = _list_partition_sizes(loops.groups, block[0], tiling.groups_per_vector)
    multiple = loops.lanes if tiling.algorithm in ("dense", "winograd") else 1
    filters = _list_partition_sizes(loops.filters, _count_task_filters(tiling, block), multiple)
    if not loops.is_weight_gradient:
        return list(map(prod, product(groups, tile_sizes, filters)))
    bounds = [len(tile_sizes) * split // split_count for split in range(split_count + 1)]
    split_sizes = [sum(tile_sizes[start:stop]) for start, stop in pairwise(bounds)]
    channels = _list_partition_sizes(loops.channels, block[1])
    return list(map(prod, product(split_sizes, groups, filters, channels)))


def estimate_utilization(task_costs: Sequence[float], thread_count: int) -> float:
    """The fraction of the time that `thread_count` threads are busy, in a simulation of the
    work-stealing scheduler. It assumes that every task is large enough to steal."""
    task_count = len(task_costs)
    bounds = [ceil_div(task_count * thread, thread_count) for thread in range(thread_count + 1)]
    queues = list(starmap(range, pairwise(bounds)))
    # A heap of (finish time, must steal, thread). At equal times, threads with tasks go first.
    heap = sorted((0.0, not queue, thread) for thread, queue in enumerate(queues))
    for _ in task_costs:
        time, _, thread = heap[0]
        if not queues[thread]:
            longest = max(queues, key=len)
            queues[queues.index(longest)] = longest[: len(longest) // 2]
            queues[thread] = longest[len(longest) // 2 :]
        task, queues[thread] = queues[thread][0], queues[thread][1:]
        heapreplace(heap, (time + task_costs[task], not queues[thread], thread))
    return sum(task_costs) / (thread_count * max(heap)[0])


def _reduce_size(total_size: int, size: int, multiple: int) -> int:
    """The largest balanced partition size of `total_size` below `size`, or `size` if none."""
    if size <= multiple:
        return size
    return compute_balanced_block_size(total_size, round_up(size, multiple) - multiple, multiple)


def _iterate_smaller_blocks(tiling: Tiling) -> Iterator[BlockShape]:
    """Reduces the groups, which repeats no work. Then reduces the filters and the channels of a
    weight gradient."""
    loops, (groups, channels, filters) = tiling.loops, tiling.block
    multiple = tiling.groups_per_vector
    while groups > multiple:
        groups = _reduce_size(loops.groups, groups, multiple)
        yield groups, channels, filters
    if not loops.is_weight_gradient or tiling.algorithm == "channel_stencil":
        return
    multiple = 1 if tiling.algorithm == "stencil" else compute_panel_width(loops, filters)
    while filters > multiple:
        filters = _reduce_size(loops.filters, filters, multiple)
        yield groups, channels, filters
    min_channels = ceil_div(16, loops.taps)
    if tiling.algorithm == "winograd":
        min_channels = loops.lanes if loops.channels >= FLAT_ROW_CHANNEL_LIMIT else channels
    while channels > min_channels:
        multiple = loops.lanes if channels > loops.lanes else 1
        channels = _reduce_size(loops.channels, channels, multiple)
        yield groups, channels, filters


def _iterate_smaller_tiles(tiling: Tiling) -> Iterator[list[AxisTiling]]:
    """Reduces the images of a tile, and then its longest axis."""
    if tiling.loops.is_weight_gradient:
        return
    axes, dims, multiples = list(tiling.axes), tiling.dims, list(tiling.position_multiples)
    if multiples[WIDTH] == 1 and not tiling.patch_channels_last:
        multiples[WIDTH] = tiling.loops.lanes
    shape = count_tile_positions(dims, axes)
    while prod(shape) > _MIN_TILE_POSITIONS[tiling.algorithm]:
        a = BATCH if shape[BATCH] > 1 else max(range(4), key=lambda a: shape[a] / multiples[a])
        dim, axis = dims[a], axes[a]
        if shape[a] <= multiples[a]:
            return
        size = _reduce_size(dim.position_count, shape[a], multiples[a])
        size = round_up(size, tiling.position_multiples[a])
        removed_length = (shape[a] - size) * (dim.inputs_per_position // axis.load_stride)
        shape[a] = size
        axes[a] = axis._replace(
            tile_size=size * dim.outputs_per_position,
            segment_length=axis.segment_length - removed_length,
        )
        yield list(axes)


def _iterate_refinements(tiling: Tiling) -> Iterator[tuple[BlockShape, list[AxisTiling]]]:
    block = tiling.block
    for block in _iterate_smaller_blocks(tiling):
        yield block, tiling.axes
    for axes in _iterate_smaller_tiles(tiling):
        yield block, axes


def _count_amortized_tasks(tiling: Tiling) -> int:
    """The largest number of tasks that each amortize their fixed cost."""
    return tiling.loops.product_count // (tiling.loops.lanes * MIN_TASK_VECTORS)


def refine_tiling(tiling: Tiling, thread_count: int) -> Tiling:
    """The coarsest refinement with sufficient utilization, or else the one with the highest."""
    max_tasks = min(_SUFFICIENT_TASKS_PER_THREAD * thread_count, _count_amortized_tasks(tiling))
    if thread_count == 1 or _count_tasks(tiling, tiling.block, tiling.axes) >= max_tasks:
        return tiling
    task_costs = estimate_task_costs(tiling, tiling.block, tiling.axes)
    best_utilization, best_sizes = estimate_utilization(task_costs, thread_count), None
    for sizes in _iterate_refinements(tiling):
        if best_utilization >= _SUFFICIENT_UTILIZATION or _count_tasks(tiling, *sizes) > max_tasks:
            break
        utilization = estimate_utilization(estimate_task_costs(tiling, *sizes), thread_count)
        if utilization > _MIN_UTILIZATION_GAIN * best_utilization:
            best_utilization, best_sizes = utilization, sizes
    return tiling.resize_tasks(*best_sizes) if best_sizes else tiling


class _LoadBalancedKernel(BaseKernel):
    """Runs `kernel`, or a refinement that `make_kernel` builds once for each thread count."""

    def __init__(self, kernel: CpuKernel, make_kernel: Callable[[Tiling], CpuKernel]) -> None:
        self.kernel, self.make_kernel, self.algorithm = kernel, make_kernel, kernel.algorithm
        self.refined_kernels: dict[int, CpuKernel] = {}

    def __str__(self) -> str:
        return str(self.kernel)

    def get_refined_kernel(self, thread_count: int) -> CpuKernel:
        if thread_count not in self.refined_kernels:
            tiling = refine_tiling(self.kernel.tiling, thread_count)
            finer = self.kernel if tiling is self.kernel.tiling else self.make_kernel(tiling)
            self.refined_kernels[thread_count] = self.kernel if finer.excess_bytes else finer
        return self.refined_kernels[thread_count]

    @property
    def workspace_bytes(self) -> int:
        finer = self.get_refined_kernel(get_thread_count())
        return max(self.kernel.workspace_bytes, finer.workspace_bytes)

    @property
    def reserved_bytes(self) -> int:
        return self.workspace_bytes

    @property
    def packing(self) -> str:
        return self.kernel.packing

    def pack(self, weight: Array) -> Packed:
        return self.kernel.pack(weight)

    def run(
        self,
        first: Array,
        second: Array,
        out: Array,
        epilogue: Epilogue,
        workspace: Array | None = None,
    ) -> None:
        finer = self.get_refined_kernel(get_thread_count())
        if finer is not self.kernel and finer.try_run(first, second, out, epilogue, workspace):
            return
        self.kernel.run(first, second, out, epilogue, workspace)


def make_balanced_kernel(
    tiling: Tiling, make_kernel: Callable[[Tiling], CpuKernel]
) -> Kernel | None:
    """The kernel of `tiling`, or None if it exceeds the workspace limit.

    A problem that is too small to refine gets no wrapper, which would add Python overhead.
    """
    kernel = make_kernel(tiling)
    if kernel.excess_bytes:
        return None
    if _count_amortized_tasks(tiling) < _SUFFICIENT_TASKS_PER_THREAD:
        return kernel
    return _LoadBalancedKernel(kernel, make_kernel)

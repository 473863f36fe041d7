"""A problem without the taps that multiply only zero padding.

The result is divided into partitions, and each omits the outer taps that read only padding there. A
weight gradient omits such outputs instead. One partition suits an image that is smaller than the
window's extent, and several suit padding that is as large as the image.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from ..._common.aliases import Array
from ..._common.device import Device, Kernel, Packed
from ..._common.epilogue import Epilogue
from ..._common.geometry import Axis, Mode
from ..._common.integers import ceil_div
from ..._common.problem import Primitive, Problem
from ..._rewrites.buffers import ensure_workspace
from ..._rewrites.rewrite import RewriteKernel
from ..plan.loops import Loops
from .rewrite import OptionalRewrite
from .unfused import get_result_shape

_MAX_PARTITION_COUNT = 8
# The cost of an additional partition, in multiply-adds: for its call, and for each element of the
# second operand, which it reads again.
_CALL_PRODUCTS, _ELEMENT_PRODUCTS = 2e6, 30


class _Partition(NamedTuple):
    problem: Problem
    result_index: tuple[slice, ...]
    second_index: tuple[slice, ...]  # into the weights, or into the y of a weight gradient


def _find_used_taps(axis: Axis) -> range:
    """The range of taps that may read an input element. It has at least one tap."""
    if axis.mode is not Mode.ZEROS:
        return range(axis.taps)
    start = ceil_div(axis.pad_before - (axis.outputs - 1) * axis.stride, axis.dilation)
    start = min(max(start, 0), axis.taps - 1)
    stop = min(ceil_div(axis.pad_before + axis.size, axis.dilation), axis.taps)
    return range(start, max(stop, start + 1))


def _crop_axis(primitive: Primitive, axis: Axis, indices: range) -> tuple[Axis, range]:
    """Returns (`axis` restricted to the result's `indices`, the taps or outputs that it uses)."""
    if primitive is Primitive.WEIGHT_GRADIENT:
        cropped, outputs = _crop_axis(Primitive.FORWARD, axis.swap_taps_and_outputs(), indices)
        return cropped.swap_taps_and_outputs(), outputs
    if primitive is Primitive.FORWARD:
        pad_before = axis.pad_before - indices.start * axis.stride
        axis = axis._replace(outputs=len(indices), pad_before=pad_before)
    else:
        axis = axis._replace(size=len(indices), pad_before=axis.pad_before + indices.start)
    taps = _find_used_taps(axis)
    pad_before = axis.pad_before - taps.start * axis.dilation
    return axis._replace(taps=len(taps), pad_before=pad_before), taps


def _make_partition(problem: Problem, region: list[range]) -> _Partition:
    pairs = zip(problem.geometry.axes, region, strict=True)
    axes, used_ranges = zip(*[_crop_axis(problem.primitive, *pair) for pair in pairs], strict=True)
    result_index, second_index = (
        (slice(None), slice(None), *[slice(indices.start, indices.stop) for indices in ranges])
        for ranges in (region, used_ranges)
    )
    subproblem = problem._replace(geometry=problem.geometry._replace(axes=axes))
    return _Partition(subproblem, result_index, second_index)


def _list_partitionings(problem: Problem) -> list[list[list[range]]]:
    """Lists of regions that cover the result: first the whole result, and then its even divisions
    along each axis whose zero padding exceeds a quarter of its size."""
    region = list(map(range, get_result_shape(problem)[2:]))
    partitionings = [[region]]
    for a, axis in enumerate(problem.geometry.axes):
        padding = max(axis.pad_before, 0) + max(axis.reach - axis.pad_before - axis.size, 0)
        size, count = len(region[a]), 2
        max_count = min(size, _MAX_PARTITION_COUNT)
        while axis.mode is Mode.ZEROS and 4 * padding > axis.size and count < 2 * max_count:
            bounds = pairwise(sorted({size * i // count for i in range(count + 1)}))
            partitionings.append([[*region[:a], range(*pair), *region[a + 1 :]] for pair in bounds])
            count *= 2
    return partitionings


def _count_products(problem: Problem) -> int:
    geometry = problem.geometry
    return prod(geometry.output_shape) * geometry.group_inputs * geometry.taps


class Cropping(OptionalRewrite):
    def __init__(self, problem: Problem, partitions: list[_Partition]) -> None:
        super().__init__(problem, [partition.problem for partition in partitions])
        self.partitions = partitions

    @classmethod
    def match_problem(cls, loops: Loops) -> "Cropping | None":
        """The partitioning with the least work, if it saves more than 10%."""
        problem, geometry = loops.problem, loops.problem.geometry
        second_shape = geometry.output_shape if loops.is_weight_gradient else geometry.weight_shape
        partition_products = _CALL_PRODUCTS + _ELEMENT_PRODUCTS * prod(second_shape)

        def estimate_work(partitions: list[_Partition]) -> float:
            product_count = sum([_count_products(partition.problem) for partition in partitions])
            return product_count + (len(partitions) - 1) * partition_products

        candidates = [
            [_make_partition(problem, region) for region in regions]
            for regions in _list_partitionings(problem)
        ]
        best = min(candidates, key=estimate_work)
        return cls(problem, best) if estimate_work(best) < 0.9 * _count_products(problem) else None

    def estimate_cycles(self, loops: Loops) -> float:
        c, partition_count = loops.coefficients, len(self.partitions)
        weight_count = sum(prod(problem.geometry.weight_shape) for problem in self.subproblems)
        weight_count *= not self.problem.is_packed
        # An input gradient may use `FoldedColumns`, which must copy a cropped weight.
        weight_cycles = c.cropped_copy if loops.is_input_gradient else c.cropped_weight
        call_cycles = c.rewrite_inner_call
        if partition_count > 1 and not (loops.dst_channels_last or loops.is_weight_gradient):
            batch = self.problem.geometry.batch
            call_cycles += c.cropped_plane * batch * loops.groups * loops.filters
        return float(call_cycles * partition_count + weight_cycles * weight_count)

    def make_kernel(self, device: Device, kernels: Sequence[Kernel]) -> Kernel:
        return _CroppingKernel(device, self.partitions, kernels)


class _CroppingKernel(RewriteKernel):
    def __init__(
        self, device: Device, partitions: list[_Partition], kernels: Sequence[Kernel]
    ) -> None:
        super().__init__(device, kernels[0])
        self.partitions, self.kernels = partitions, kernels

    def __str__(self) -> str:
        return f"{self.kernel}, in {len(self.partitions)} partitions that are cropped to the data"

    @property
    def workspace_bytes(self) -> int:
        return max(kernel.workspace_bytes for kernel in self.kernels)

    @property
    def packing(self) -> str | None:
        inner = [kernel.packing for kernel in self.kernels]
        taps = [partition.second_index for partition in self.partitions]
        return f"{inner}, taps {taps}" if all(inner) else None

    def pack(self, weight: Array) -> Packed:
        pairs = zip(self.kernels, self.partitions, strict=True)
        buffers = [kernel.pack(weight[partition.second_index]) for kernel, partition in pairs]
        return Packed(weight, buffers, sum(packed.nbytes for packed in buffers))

    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        if len(self.partitions) > 1:
            workspace = ensure_workspace(self.device, workspace, self.workspace_bytes)
        for index, (_, region, second_index) in enumerate(self.partitions):
            cropped = second.buffer[index] if isinstance(second, Packed) else second[second_index]
            region_epilogue = epilogue.select_region(region[1], region)
            self.kernels[index].run(first, cropped, out[region], region_epilogue, workspace)

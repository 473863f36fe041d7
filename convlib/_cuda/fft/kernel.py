"""Overlap-save for all three passes. Each block takes these launches:

    load both operands, (split), cuFFT, multiply, cuFFT, error check, direct fallback, epilogue

Only those threads of the direct fallback that own a rejected output do any work.
"""

from collections.abc import Hashable, Iterator

import numpy as np

from ..._common.aliases import Array
from ..._common.device import BaseKernel
from ..._common.epilogue import Epilogue
from ..._common.geometry import Geometry
from ..._common.integers import round_up
from ..._common.problem import Primitive, Problem, get_accumulator_dtype
from ..._fft.blocks import BlockPartition, FftBlock
from ..._fft.segments import Segments
from ..kernel import Context, GpuKernel, get_layout
from ..launch import CompiledLaunch
from . import costs
from .launches import BlockLaunches
from .transforms import Transforms, get_transforms
from .workspace import ALIGNMENT, get_block_sizes


class _BlockKernel:
    """For the blocks that have one geometry."""

    def __init__(self, context: Context, launches: BlockLaunches) -> None:
        self._context, self._launches = context, launches
        self.fallback = GpuKernel(context, launches.problem, None, has_fft_outputs=True)
        self._compiled: dict[Hashable, list[CompiledLaunch]] = {}

    def compute_fft_outputs(
        self,
        first: Array,
        second: Array,
        transforms: Transforms,
        workspace: Array,
        fft_outputs: Array,
    ) -> None:
        launches, key = self._launches, (get_layout(first), get_layout(second))
        if (compiled := self._compiled.get(key)) is None:
            planned = [
                *launches.make_loads(first, second),
                *launches.make_splits(),
                launches.make_multiply(self._context.properties),
                launches.make_error_check(self.fallback.engine.partials),
            ]
            compiled = self._compiled[key] = list(map(self._context.compile, planned))
        load_first, load_second, *splits, multiply, check_outputs = compiled
        load_first((first, workspace))
        load_second((second, workspace))
        for split in splits:
            split((workspace,))
        transforms.forward()
        multiply((workspace,))
        transforms.inverse()
        check_outputs((workspace, fft_outputs))


_BlockCall = tuple[FftBlock, Array, Array, Array, Epilogue]


class OverlapSave(BaseKernel):
    algorithm = "fft"

    def __init__(self, context: Context, problem: Problem, segments: Segments) -> None:
        self._context, self._common = context, problem
        self._blocks = blocks = BlockPartition(problem, segments)
        self._sizes = sizes = get_block_sizes(
            problem, segments.geometry, segments.overlaps, segments.block
        )
        self._kernels: dict[Geometry, _BlockKernel] = {}
        self._is_weight_gradient = problem.primitive is Primitive.WEIGHT_GRADIENT
        # The workspace is the transforms', the earlier blocks' weight gradient, and the fallback's.
        self._total_start = sizes.offsets.end
        total_count = sizes.output_count * problem.geometry.taps * self._is_weight_gradient
        self._fallback_start = self._total_start + round_up(
            total_count * sizes.scalar_bytes, ALIGNMENT
        )
        fallbacks = [self._get_kernel(block).fallback for block in blocks.iterate_distinct_shapes()]
        self.reserved_bytes = self._fallback_start + max(each.workspace_bytes for each in fallbacks)
        self.workspace_bytes = self.reserved_bytes + sizes.plan_bytes

    def __str__(self) -> str:
        return f"{self._blocks.segments}, with direct sums for rejected outputs"

    def _get_kernel(self, block: FftBlock) -> _BlockKernel:
        geometry = self._blocks.make_block_geometry(block)
        if geometry not in self._kernels:
            launches = BlockLaunches(
                self._blocks, self._sizes, self._common._replace(geometry=geometry)
            )
            self._kernels[geometry] = _BlockKernel(self._context, launches)
        return self._kernels[geometry]

    def _iterate_output_blocks(
        self, source: Array, weight: Array, out: Array, epilogue: Epilogue
    ) -> Iterator[_BlockCall]:
        blocks = self._blocks
        for block in blocks:
            operands = blocks.select_input(source, block), blocks.select_weight(weight, block)
            yield block, *operands, *blocks.select_result(out, epilogue, block)

    def _iterate_gradient_blocks(
        self, x: Array, y: Array, out: Array, epilogue: Epilogue, workspace: Array
    ) -> Iterator[_BlockCall]:
        """Each block adds its part to that of the blocks before, and the last one writes `out`."""
        blocks, dtype = self._blocks, get_accumulator_dtype(self._common.dtype)
        for *earlier, last in map(list, blocks.iterate_by_groups()):
            result = blocks.select_weight(out, last)
            total = workspace[self._total_start :][: result.size * dtype.itemsize].view(dtype)
            total = total.reshape(result.shape)
            added = (
                None if epilogue.residual is None else blocks.select_weight(epilogue.residual, last)
            )
            for block in (*earlier, last):
                operands = blocks.select_input(x, block), blocks.select_output(y, block)
                yield block, *operands, result if block is last else total, Epilogue(None, added)
                added = total

    def _get_transforms(self, workspace: Array, is_reserved: bool) -> Transforms | None:
        """None in a graph, which would go on using a cuFFT plan that others use or have freed."""
        cupy = self._context.cupy
        if cupy.cuda.get_current_stream().is_capturing():
            return None
        try:
            return get_transforms(cupy, self._sizes, workspace)
        except MemoryError:
            if not is_reserved:
                raise
            return None

    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        if not (is_reserved := workspace is not None):
            workspace = self._context.cupy.empty((self.reserved_bytes,), np.dtype(np.uint8))
        transforms, rest = (
            self._get_transforms(workspace, is_reserved),
            workspace[self._fallback_start :],
        )
        if self._is_weight_gradient:
            calls = self._iterate_gradient_blocks(first, second, out, epilogue, workspace)
        else:
            calls = self._iterate_output_blocks(first, second, out, epilogue)
        for block, source, operand, result, block_epilogue in calls:
            kernel = self._get_kernel(block)
            if transforms:
                kernel.compute_fft_outputs(source, operand, transforms, workspace, rest)
            else:  # Every output is rejected.
                rest.data.memset_async(
                    0xFF, kernel.fallback.engine.slice_size * self._sizes.scalar_bytes
                )
            kernel.fallback.run(source, operand, result, block_epilogue, rest)


def plan_overlap_save(context: Context, problem: Problem, max_cycles: float) -> OverlapSave | None:
    """None unless it fits the workspace limit and is clearly faster than `max_cycles`."""
    segments = costs.choose_segments(problem, context.properties, max_cycles)
    kernel = segments and OverlapSave(context, problem, segments)
    return (
        kernel if kernel and kernel.workspace_bytes <= costs.get_workspace_limit(problem) else None
    )

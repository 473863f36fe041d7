"""Overlap-save for all three passes, block by block on the CPU's threads.

Direct convolution recomputes the outputs that the error check rejects. It also writes every result:
a one-tap convolution applies the epilogue and converts to the dtype of `out`.

`numpy.fft` allocates memory during a transform. If an allocation fails after the first block is
written, the stencil computes the remaining blocks in a workspace that was reserved beforehand.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import TypeVar

import numpy as np

from ..._common.aliases import Array
from ..._common.cache import get_or_create
from ..._common.device import BaseKernel, Device, Kernel
from ..._common.epilogue import IDENTITY_EPILOGUE, Epilogue
from ..._common.geometry import Axis, Geometry, make_identity_geometry
from ..._common.problem import Primitive, Problem, get_accumulator_dtype
from ..._common.properties import cached_property
from ..._fft.blocks import FftBlock
from ..._fft.segments import Segments
from ..runtime.openmp import get_thread_count
from ..runtime.scheduler import map_on_threads
from ..runtime.threads import limit_to_one_thread
from .costs import get_workspace_limit
from .error_check import FftErrorChecker
from .filters import FftFilters
from .segment_layout import SegmentLayout
from .transforms import get_fft_plan

_Result = TypeVar("_Result")

_BATCH_BLOCKS_PER_THREAD = 1024  # This bounds the memory of the list of pending blocks.


def _add_pairwise(terms: Iterator[Array]) -> Array:
    partial_sums: list[Array] = []
    for count, term in enumerate(terms, 1):
        partial_sums.append(term)
        for _ in range((count & -count).bit_length() - 1):
            partial_sums.append(partial_sums.pop() + partial_sums.pop())
    return sum(reversed(partial_sums))


def _get_kernel(device: Device, problem: Problem) -> Kernel:
    return get_or_create(problem, device.plan, problem)


def _compute_direct(
    get_kernel: Callable[[Problem], Kernel], inputs: Array, weights: Array, outputs: Array
) -> None:
    """The layouts are those of transforms.py. `outputs` must merge its group and filter axes
    without a copy."""
    axes = tuple(map(Axis, inputs.shape[3:], outputs.shape[3:], weights.shape[3:]))
    geometry = Geometry(len(inputs), len(weights), inputs.shape[2], weights.shape[1], axes)
    kernel = get_kernel(Problem(Primitive.FORWARD, geometry, outputs.dtype, "strict", False, False))
    inputs = inputs.reshape(len(inputs), -1, *inputs.shape[3:])
    outputs = outputs.reshape(len(outputs), -1, *outputs.shape[3:])
    kernel.run(inputs, weights.reshape(geometry.weight_shape), outputs, IDENTITY_EPILOGUE, None)


class OverlapSave(BaseKernel):
    algorithm = "fft"

    def __init__(self, device: Device, problem: Problem, segments: Segments) -> None:
        self.problem, self.segments = problem, segments
        self.geometry = segments.geometry
        self.blocks = SegmentLayout(device, problem, segments)
        self.fft_plan = get_fft_plan(tuple([overlap.length for overlap in segments.overlaps]))
        self.compute_dtype = get_accumulator_dtype(problem.dtype)
        self.tap_counts = self.geometry.weight_shape[2:]
        self.get_kernel = partial(_get_kernel, device)
        self.error_checker = FftErrorChecker(partial(_compute_direct, self.get_kernel))

    def __str__(self) -> str:
        return str(self.segments)

    @property
    def _concurrent_block_count(self) -> int:
        thread_count = get_thread_count()
        limit_bytes = get_workspace_limit(self.problem, thread_count)
        capacity_bytes = limit_bytes - self._count_workspace_bytes(0)
        return max(min(thread_count, capacity_bytes // self.segments.block_bytes), 1)

    @cached_property
    def reserved_bytes(self) -> int:
        """The stencil's workspace for any block on one thread. It depends only on block shapes."""
        if self.problem.primitive is Primitive.WEIGHT_GRADIENT:
            return 0
        with limit_to_one_thread():
            blocks = self.blocks.iterate_distinct_shapes()
            return max(self._get_stencil_kernel(block).workspace_bytes for block in blocks)

    def _count_workspace_bytes(self, block_count: int) -> int:
        segments = self.segments
        return block_count * segments.block_bytes + segments.shared_bytes + self.reserved_bytes

    @property
    def workspace_bytes(self) -> int:
        return self._count_workspace_bytes(self._concurrent_block_count)

    @property
    def excess_bytes(self) -> int:
        return max(self._count_workspace_bytes(1) - get_workspace_limit(self.problem), 0)

    def _get_stencil_kernel(self, block: FftBlock) -> Kernel:
        """The kernel that computes `block` of the original problem by direct convolution."""
        geometry = self.blocks.make_block_geometry(block)
        return self.get_kernel(
            self.problem._replace(geometry=geometry, precision="strict", algorithm="stencil")
        )

    def _map_blocks(
        self,
        function: Callable[[FftBlock], _Result],
        blocks: Iterator[FftBlock],
        blocks_per_thread: int,
    ) -> Iterator[_Result]:
        """Apply `function` to `blocks` in parallel batches. A batch's results are live together."""
        thread_count = self._concurrent_block_count
        while batch := list(islice(blocks, thread_count * blocks_per_thread)):
            yield from map_on_threads(np.errstate(all="ignore")(function), batch, thread_count)

    def _convolve_block(self, input: Array, filters: FftFilters, block: FftBlock) -> Array:
        inputs = self.blocks.load_inputs(input, block)
        make_mask = partial(self.blocks.make_output_mask, block)
        return self.blocks.assemble_result(
            self.error_checker.correlate(inputs, filters.select_groups(block.groups), make_mask),
            block,
        )

    def _compute_block_gradient(self, input: Array, grad_output: Array, block: FftBlock) -> Array:
        """The block's partial weight gradient, as (group, filter, channel, *taps).

        It is a correlation in which `grad_output` is the filter and its segments are the channels.
        """
        blocks = self.blocks
        inputs = blocks.load_inputs(input, block).swapaxes(0, 2)
        weights = np.moveaxis(blocks.load_grad_output(grad_output, block), 0, 2).astype(float, "C")
        # The zeros that pad `grad_output` to whole segments must not multiply an infinity.
        if np.isfinite(inputs).all() and np.isfinite(weights).all():
            outputs = self.error_checker.correlate(
                inputs, FftFilters(weights, self.fft_plan), lambda: True
            )
            return np.moveaxis(outputs, 0, 2).copy()
        operands = blocks.select_input(input, block), blocks.select_output(grad_output, block)
        gradient = np.empty((*weights.shape[:2], len(inputs), *self.tap_counts), self.compute_dtype)
        out = gradient.reshape(-1, *gradient.shape[2:])
        self._get_stencil_kernel(block).run(*operands, out, IDENTITY_EPILOGUE, None)
        return gradient.astype(float)

    def _apply_epilogue(self, accumulators: Array, out: Array, epilogue: Epilogue) -> None:
        geometry, dtype = make_identity_geometry(out.shape), self.compute_dtype
        ones = np.ones(geometry.weight_shape, dtype)
        problem = self.problem._replace(
            primitive=Primitive.FORWARD, geometry=geometry, dtype=dtype, precision="strict"
        )
        self.get_kernel(problem).run(accumulators, ones, out, epilogue, None)

    def _store_block(self, complex_parts: Array, out: Array, epilogue: Epilogue) -> None:
        """Write all of a block's `out`, or none of it if an allocation fails."""
        if len(complex_parts) == 1:
            self._apply_epilogue(complex_parts[0], out, epilogue)
            return
        result = np.empty(out.shape, self.problem.dtype)
        for accumulators, get_part in zip(complex_parts, (np.real, np.imag), strict=True):
            bias, residual = [None if array is None else get_part(array) for array in epilogue[:2]]
            part_epilogue = epilogue._replace(bias=bias, residual=residual)
            self._apply_epilogue(accumulators, get_part(result), part_epilogue)
        out[...] = result

    def _make_block_function(
        self, input: Array, weight: Array
    ) -> Callable[[FftBlock], Array] | None:
        """The function that convolves one block, or None if a weight is not finite."""
        weight = weight.reshape(self.geometry.groups, -1, *weight.shape[1:])
        if self.problem.primitive is Primitive.INPUT_GRADIENT:
            weight = np.flip(weight.swapaxes(1, 2), tuple(range(3, weight.ndim)))
        weight = weight.astype(self.compute_dtype, copy=False).astype(float, "C", copy=False)
        if not np.isfinite(weight).all():
            return None
        return partial(self._convolve_block, input, FftFilters(weight, self.fft_plan))

    def _compute_weight_gradient(self, input: Array, grad_output: Array) -> Array:
        compute_block = partial(self._compute_block_gradient, input, grad_output)
        partial_gradients = (
            self._map_blocks(compute_block, blocks, 1) for blocks in self.blocks.iterate_by_groups()
        )
        return np.concatenate(list(map(_add_pairwise, partial_gradients)))

    @np.errstate(all="ignore")
    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        if self.problem.primitive is Primitive.WEIGHT_GRADIENT:
            gradient = self._compute_weight_gradient(first, second)
            self._apply_epilogue(gradient.reshape(out.shape), out, epilogue)
            return
        blocks, select_out = self.blocks, partial(self.blocks.select_result, out, epilogue)
        reserved = np.empty(self.reserved_bytes, np.uint8) if workspace is None else workspace
        is_written = np.zeros(blocks.block_count, bool)

        def write_block(convolve_block: Callable[[FftBlock], Array], block: FftBlock) -> None:
            self._store_block(convolve_block(block), *select_out(block))
            is_written[block.number] = True

        try:
            if convolve_block := self._make_block_function(first, second):
                for _ in self._map_blocks(
                    partial(write_block, convolve_block), iter(blocks), _BATCH_BLOCKS_PER_THREAD
                ):
                    pass
            else:
                kernel = self.get_kernel(self.problem._replace(precision="strict"))
                kernel.run(first, second, out, epilogue, None)
            return
        except MemoryError:
            if workspace is None and not is_written.any():
                raise
        for block in blocks:
            if not is_written[block.number]:
                operands = blocks.select_input(first, block), blocks.select_weight(second, block)
                self._get_stencil_kernel(block).run(*operands, *select_out(block), reserved)

"""The GPU's `Kernel`: an engine, and its launches for each layout of operands that it has met."""

from collections.abc import Callable, Hashable
from operator import itemgetter
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .._common.aliases import Array
from .._common.device import BaseKernel, Packed
from .._common.epilogue import Epilogue
from .._common.problem import Problem
from .choice import choose_engine
from .device_properties import DeviceProperties
from .direct import DirectEngine
from .engine import GpuEngine
from .launch import CompiledLaunch, Launch
from .operands import Operands, can_merge_axes, make_operand, make_operands
from .polyphase import get_layer, merge_axes

_BYTE = np.dtype(np.uint8)
_Step = tuple[CompiledLaunch, Callable[[tuple[Any, ...]], tuple[Any, ...]]]


def get_layout(array: Array | None) -> Hashable:
    """All that a launch may depend on besides the array's shape."""
    return None if array is None else (array.strides, array.dtype, array.data.ptr % 16)


class Context(NamedTuple):
    """What a kernel needs of its device."""

    cupy: ModuleType
    compile: Callable[[Launch], CompiledLaunch]
    properties: DeviceProperties


class GpuKernel(BaseKernel):
    """It runs on the current device, which must be the operands'."""

    def __init__(
        self,
        context: Context,
        problem: Problem,
        algorithm: str | None,
        has_fft_outputs: bool = False,
    ) -> None:
        """With `has_fft_outputs`, it recomputes the rejected outputs in its workspace."""
        self._context, self._common, self._layer = context, problem, get_layer(problem)
        if has_fft_outputs:
            self._merged_count = 0
            self.engine: GpuEngine = DirectEngine(
                self._layer, problem.geometry, context.properties, has_fft_outputs=True
            )
        else:
            geometry, self._merged_count = merge_axes(problem.geometry)
            self.engine = choose_engine(self._layer, geometry, context.properties, algorithm)
        self.algorithm, self._partial_bytes = self.engine.algorithm, self.engine.partial_bytes
        self.workspace_bytes = self._partial_bytes + self.engine.packed_bytes
        self.reserved_bytes = self.workspace_bytes
        self._steps: dict[Hashable, list[_Step]] = {}

    def __str__(self) -> str:
        slice_count = self.engine.slice_count
        return str(self.engine) + f", summed in {slice_count} slices" * (slice_count > 1)

    @property
    def packing(self) -> str | None:
        return str((self._layer, self.engine.packing)) if self.engine.packed_bytes else None

    def pack(self, weight: Array) -> Packed:
        cupy, launch = (
            self._context.cupy,
            self.engine.make_pack_launch(Operands(weight=make_operand(weight))),
        )
        packed = cupy.empty((self.engine.packed_bytes,), _BYTE)
        self._context.compile(launch)((weight, packed))
        cupy.cuda.get_current_stream().synchronize()  # Any stream may read it next.
        return Packed(weight, packed, packed.nbytes)

    def _plan_steps(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, is_packed: bool
    ) -> list[_Step]:
        layer, engine, merged_count = self._layer, self.engine, self._merged_count
        images = [first, second] if layer.is_weight_gradient else [first, out, epilogue.residual]
        if not all(array is None or can_merge_axes(array, merged_count) for array in images):
            # The same algorithm with no more slices fits the same workspace and packed weights.
            properties, merged_count = self._context.properties, 0
            engine = choose_engine(
                layer, self._common.geometry, properties, self.algorithm, engine.slice_count
            )
        operands = make_operands(layer, first, second, out, epilogue, merged_count)
        packed_start = 0 if is_packed else self._partial_bytes
        launches = engine.make_launches(
            operands._replace(fill=self._common.fill, packed_start=packed_start)
        )
        if engine.packed_bytes and not is_packed:
            launches.insert(
                0,
                engine.make_pack_launch(
                    Operands(weight=operands.weight, packed_start=packed_start)
                ),
            )
        return [
            (self._context.compile(launch), itemgetter(*launch.arguments)) for launch in launches
        ]

    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        second, packed = second[:2] if type(second) is Packed else (second, None)
        bias, residual, alpha, activation = epilogue
        key = (*map(get_layout, (first, second, out, bias, residual)), activation, packed is None)
        steps = self._steps.get(key)
        if steps is None:
            steps = self._steps[key] = self._plan_steps(
                first, second, out, epilogue, packed is not None
            )
        # The kernels do not follow the pointer of an absent array.
        if workspace is None:
            size = self.workspace_bytes if packed is None else self._partial_bytes
            workspace = self._context.cupy.empty((size,), _BYTE) if size else 0
        packed = workspace if packed is None else packed
        bias, residual = 0 if bias is None else bias, 0 if residual is None else residual
        values = (first, second, out, bias, residual, workspace, packed, alpha)
        for launch, select_arguments in steps:
            launch(select_arguments(values))

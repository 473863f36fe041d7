"""The CPU: NumPy arrays, and the kernel modules of the widest supported instruction set."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np

from .. import _core
from .._common.aliases import Array, DType, Shape
from .._common.device import Kernel
from .._common.geometry import Axis
from .._common.problem import Problem, get_accumulator_dtype
from .plan.choice import plan_kernel
from .runtime.openmp import INSTRUCTION_SETS, get_kernel_module_name, list_instruction_sets
from .runtime.output_pool import empty


def _select_instruction_set() -> str:
    """The widest instruction set that the processor supports and `CONVLIB_ISA` permits."""
    limit = os.environ.get("CONVLIB_ISA") or INSTRUCTION_SETS[-1]
    if limit not in INSTRUCTION_SETS:
        raise ImportError(f"CONVLIB_ISA must be one of {list(INSTRUCTION_SETS)}, but is {limit!r}")
    return list_instruction_sets()[: INSTRUCTION_SETS.index(limit) + 1][-1]


@cache
def _import_kernel_module(instruction_set: str, scalar_bytes: int) -> ModuleType:
    return import_module(get_kernel_module_name(instruction_set, 8 * scalar_bytes))


class Cpu:
    """The `Device` of NumPy arrays."""

    name = "cpu"
    border_bytes = 2 << 20
    spare_element_count = 256  # Their products cost less than packing the weights again.
    display_name = "the host"
    make_current = staticmethod(nullcontext)
    xp = np
    empty = staticmethod(empty)
    get_arithmetic_dtype = staticmethod(get_accumulator_dtype)

    def __init__(self) -> None:
        self.instruction_set = _select_instruction_set()
        self.forced_algorithm: str | None = None  # for tests and benchmarks
        # A process that is forked during an import deadlocks on that module's import lock, so the
        # kernel modules are imported here and never during a call.
        for scalar_bytes in (4, 8):
            _import_kernel_module(self.instruction_set, scalar_bytes)

    @property
    def window_workspace_bytes(self) -> int:
        return _core.get_window_workspace_bytes(_import_kernel_module(self.instruction_set, 4))

    def is_current(self) -> bool:
        return True

    def is_aligned_native(self, array: Array) -> bool:
        return True

    def copy(self, source: Array, destination: Array) -> None:
        destination[...] = source

    def ones(self, shape: Shape) -> Array:
        """Avoids `np.broadcast_to`, which takes as long as the rest of a small call."""
        return np.ndarray(shape, np.uint8, b"\1", 0, (0,) * len(shape))

    def get_address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.astype(dtype, copy=False)

    def add(self, destination: Array, source: Array) -> None:
        destination += source

    def plan_upload(self, array: Array) -> Callable[[], Array]:
        return lambda: array

    def get_kernel_module(self, dtype: DType) -> ModuleType:
        """The compiled module whose engines accumulate results of `dtype`."""
        return _import_kernel_module(self.instruction_set, get_accumulator_dtype(dtype).itemsize)

    def plan(self, problem: Problem) -> Kernel:
        module = self.get_kernel_module(problem.dtype)
        if not self.instruction_set.endswith("bf16"):
            problem = problem._replace(operand_dtype=None)
        return plan_kernel(self, module, problem, problem.algorithm or self.forced_algorithm)

    def gather(self, image: Array, windows: Array, axes: tuple[Axis, ...], fill: bytes) -> None:
        module = _import_kernel_module(self.instruction_set, 4)
        _core.gather_or_fold(module, image, windows, axes, fill, (), False, None)

    def fold(
        self,
        windows: Array,
        image: Array,
        axes: tuple[Axis, ...],
        origin: Shape,
        add: bool,
        workspace: Array | None = None,
    ) -> None:
        module = self.get_kernel_module(image.dtype)
        _core.gather_or_fold(module, image, windows, axes, None, origin, add, workspace)


CPU = Cpu()

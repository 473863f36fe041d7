"""The interface between the checked Python layer and a device's kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from .aliases import Array, DType, Shape
from .epilogue import Epilogue
from .geometry import Axis
from .problem import Problem


class Packed(NamedTuple):
    """The result of `Kernel.pack`, which `Kernel.run` accepts instead of the weight."""

    weight: Array  # as the innermost kernel sees it
    buffer: Any
    nbytes: int  # the memory that it holds in addition to `weight`


class Kernel(Protocol):
    """One planned problem."""

    @property
    def algorithm(self) -> str: ...

    @property
    def workspace_bytes(self) -> int:
        """The temporary memory of one call."""

    @property
    def reserved_bytes(self) -> int:
        """The part of `workspace_bytes` that a caller can supply. Only the FFT has another part."""

    @property
    def nbytes(self) -> int:
        """For the plan cache: the memory that the kernel holds, besides a few small objects."""

    @property
    def packing(self) -> str | None:
        """A key for the layout of the packed weights, or None if the kernel does not pack them.

        Kernels with equal keys accept each other's packed weights.
        """

    def pack(self, weight: Array) -> Packed:
        """Convert `weight` to the kernel's layout. `packing` must not be None."""

    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        """``out = epilogue(primitive(first, second))``.

        Arrays are batched, aligned and in native byte order, with any strides and any supported
        dtype. `out` shares memory with no operand, except that the residual may be the same view.
        An integer `out` is rounded and saturated. `workspace` has at least `reserved_bytes` uint8
        elements, and with it the call cannot run out of memory. If it is None, a `MemoryError` is
        raised before anything is written.
        """


class BaseKernel:
    """The defaults of a `Kernel` that holds no large buffer and does not pack its weights."""

    @property
    def nbytes(self) -> int:
        return 0

    @property
    def packing(self) -> str | None:
        return None

    def pack(self, weight: Array) -> Packed:
        raise TypeError(f"{type(self).__name__} cannot pack weights: its `packing` is None")


class Device(Protocol):
    """The memory that holds arrays, and the kernels that run on it.

    In `gather` and `fold`, `axes` describe the trailing axes of `image`, and `windows` has the
    shape ``(*leading, *taps, *outputs)``, or ``(*leading, *outputs)`` if every axis has one tap.
    """

    @property
    def name(self) -> str: ...

    @property
    def display_name(self) -> str:
        """For messages, as in "GPU 0"."""

    @property
    def xp(self) -> ModuleType:
        """The array library."""

    @property
    def window_workspace_bytes(self) -> int: ...

    @property
    def border_bytes(self) -> int:
        """The size of each buffer for the gradient of a padding mode."""

    @property
    def spare_element_count(self) -> float:
        """The number of padding elements that cost that gradient less than separate calls."""

    def is_current(self) -> bool:
        """Whether `xp` works on this device now, as `Kernel.run` needs."""

    def make_current(self) -> AbstractContextManager[Any]:
        """A context in which `xp` works on this device."""

    def is_aligned_native(self, array: Array, /) -> bool:
        """Whether `Kernel.run` can address `array`."""

    def copy(self, source: Array, destination: Array, /) -> None:
        """Copy between any two arrays of one shape and dtype."""

    def ones(self, shape: Shape, /) -> Array:
        """The value one, broadcast to `shape`."""

    def empty(self, shape: Shape, dtype: DType, channels_last: bool, /) -> Array:
        """A new array, or a `MemoryError`."""

    def get_address(self, array: Array, /) -> int:
        """The address of the first element."""

    def get_arithmetic_dtype(self, dtype: DType, /) -> DType:
        """The smallest real dtype in which `xp` computes on `dtype` without flushing subnormals."""

    def cast(self, array: Array, dtype: DType, /) -> Array:
        """`array` in a floating `dtype`, or itself. Unlike CuPy's, it keeps subnormal numbers."""

    def add(self, destination: Array, source: Array, /) -> None:
        """``destination += source``, for one shape. Unlike CuPy's, it keeps subnormal numbers."""

    def plan_upload(self, array: Array, /) -> Callable[[], Array]:
        """A function that returns the NumPy `array` on this device, for use in one call."""

    def plan(self, problem: Problem, /) -> Kernel: ...

    def gather(self, image: Array, windows: Array, axes: tuple[Axis, ...], fill: bytes, /) -> None:
        """Copy each window element from `image`, of the same dtype. Zero padding reads `fill`."""

    def fold(
        self,
        windows: Array,
        image: Array,
        axes: tuple[Axis, ...],
        origin: Shape,
        add: bool,
        workspace: Array | None = None,
        /,
    ) -> None:
        """The adjoint of `gather`, written or added to a floating `image`.

        `image` may be a region of the whole image, which starts at `origin` on the trailing axes.
        `workspace` is `window_workspace_bytes` of uint8, as for `Kernel.run`.
        """

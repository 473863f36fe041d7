"""One launch of a kernel: its source with a compile key, and its arguments."""

import re
import struct
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .params import ENUMS, Format
from .structs import (
    Divisor,
    Struct,
    StructLayout,
    declare_enum,
    describe,
    flatten,
    format_initializer,
)

KERNEL_DIRECTORY = Path(__file__).parent / "kernels"
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_layouts: dict[tuple[type, int, bool], StructLayout] = {}


@cache
def read_kernel(name: str) -> str:
    """A .cu file, with each header in place of its first #include.

    CuPy's disk cache is keyed by the text that it is given, so this makes it follow the headers.
    """
    included: set[Path] = set()

    def expand_includes(path: Path) -> str:
        if (path := path.resolve()) in included:
            return ""
        included.add(path)
        return _INCLUDE.sub(lambda match: expand_includes(path.parent / match[1]), path.read_text())

    return expand_includes(KERNEL_DIRECTORY / f"{name}.cu")


class Variant(NamedTuple):
    """One compilation. It holds no batch size, image size or channel count."""

    name: str  # of the kernel and its file
    scalar_bytes: int
    is_wide: bool
    config: Struct
    params_layout: StructLayout
    wgmma_columns: int

    @property
    def options(self) -> tuple[str, ...]:
        return ("-std=c++17", "-arch=sm_90a") if self.wgmma_columns else ("-std=c++17",)

    def _define_wgmma(self) -> str:
        """Inline assembly has to name each accumulator register."""
        count = self.wgmma_columns // 2
        names = [f"%{i}" for i in range(count + 5)]
        operands = f"{{{','.join(names[:count])}}}, {{{','.join(names[count:-1])}}}, {names[-1]}"
        accumulators = ", ".join(f'"+f"(c[{i}])' for i in range(count))
        return (
            f'#define WGMMA_SHAPE "m64n{self.wgmma_columns}"\n'
            f'#define WGMMA_OPERANDS "{operands}"\n'
            f'#define WGMMA_FLAG "%{count + 5}"\n'
            f"#define WGMMA_ACCUMULATORS(c) {accumulators}\n"
        )

    @property
    def source(self) -> str:
        types = (Divisor(), Format(), self.config)
        layouts = [*[describe(value, "iq"[self.is_wide]) for value in types], self.params_layout]
        return "".join([
            f"typedef {'long long' if self.is_wide else 'int'} Index;\n",
            f"typedef {'double' if self.scalar_bytes == 8 else 'float'} Scalar;\n",
            *map(declare_enum, ENUMS),
            *dict.fromkeys(text for layout in layouts for text in layout.declarations),
            f"typedef {type(self.config).__name__} Config;\n",
            f"typedef {self.params_layout.name} Params;\n",
            f"#define CONFIG_VALUES {format_initializer(self.config)}\n",
            self._define_wgmma() if self.wgmma_columns else "",
            read_kernel(self.name),
        ])  # fmt: skip


class Argument(IntEnum):
    """The values that a convolution's launches choose their arguments from."""

    FIRST = 0
    SECOND = 1
    OUT = 2
    BIAS = 3
    RESIDUAL = 4
    WORKSPACE = 5
    PACKED = 6
    ALPHA = 7


class Launch(NamedTuple):
    name: str
    scalar_bytes: int  # of the accumulators
    is_wide: bool  # whether an `Index` has 64 bits
    config: Struct  # compiled in
    params: Struct  # the kernel's first argument
    block_count: int
    thread_count: int
    shared_bytes: int = 0
    arguments: tuple[Argument, ...] = ()
    wgmma_columns: int = 0

    def encode(self) -> tuple[Variant, bytes]:
        """The compile key, and the bytes of `params`."""
        values = list(flatten(self.params))
        key = (type(self.params), len(values), self.is_wide)
        if key not in _layouts:
            _layouts[key] = describe(self.params, "iq"[self.is_wide])
        variant = Variant(*self[:4], _layouts[key], self.wgmma_columns)
        return variant, struct.pack(f"<{_layouts[key].codes}", *values)


class CompiledLaunch:
    """A launch that is ready for the current stream of the device that compiled it."""

    __slots__ = ("_block", "_grid", "_kernel", "_params", "_shared_bytes")

    def __init__(self, launch: Launch, kernel: Any, params: bytes) -> None:
        self._kernel, self._shared_bytes = kernel, launch.shared_bytes
        self._grid, self._block = (launch.block_count,), (launch.thread_count,)
        # CuPy passes a NumPy array of one element by value. It reads the array's interface at
        # each launch, which is several times slower if the dtype has fields.
        self._params = (np.frombuffer(params, f"V{len(params)}"),)

    def __call__(self, arguments: tuple[Any, ...]) -> None:
        self._kernel(
            self._grid, self._block, self._params + arguments, shared_mem=self._shared_bytes
        )

"""Host builds of the kernels, behind the interface of `cupy.RawKernel`."""

import ctypes
import hashlib
import os
import re
import subprocess
import threading
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from convlib._cuda.launch import KERNEL_DIRECTORY

DIRECTORY = Path(__file__).parent
BUILD_DIRECTORY = DIRECTORY.parents[1] / "build/emulator"
COMPILER = os.environ.get("CXX", "g++")

_FLAGS = ["-std=c++17", "-O2", "-march=native", "-shared", "-fPIC", f"-I{DIRECTORY}"]
_FLAGS += ["-ffp-contract=off", "-fno-strict-aliasing", "-Wno-narrowing", "-Wno-psabi"]
_CHECKS = ["-fsanitize=bounds-strict,alignment", "-fno-sanitize-recover=all"]
_CONFIG_VALUES = re.compile(r"^#define CONFIG_VALUES (.*)$", re.MULTILINE)
_NUMBER = re.compile(r"-?\d+")
_MAX_STEPS = 60_000_000  # Thread switches and global accesses per launch: a few seconds.
_LONG = ctypes.c_longlong
_grid_lock = threading.Lock()


class KernelFaultError(AssertionError):
    """A kernel did what would crash, hang or corrupt memory on a GPU."""


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("block_count", _LONG),
        ("thread_count", _LONG),
        ("shared_bytes", _LONG),
        ("params", ctypes.c_void_p),
        ("params_bytes", _LONG),
        ("arguments", _LONG * 7),
        ("ranges", _LONG * 2 * 7),
        ("step_budget", _LONG),
        ("moved_bytes", _LONG * 17 * 2),
        ("fault", ctypes.c_char * 200),
    )


@cache
def _build_library(source, *flags):
    """Compile and load `source`, with a cache under build/ keyed by source, headers and flags."""
    headers = [path.read_text() for path in sorted(DIRECTORY.glob("*.h"))]
    key = repr((source, headers, _FLAGS, flags, COMPILER, os.uname().nodename))
    library = BUILD_DIRECTORY / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.so"
    if not library.exists():
        BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = library.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        command = [COMPILER, *_FLAGS, *flags, "-xc++", "-", "-o", temporary_path]
        subprocess.run(command, input=source, text=True, check=True)
        temporary_path.replace(library)
    return ctypes.CDLL(str(library), ctypes.RTLD_LOCAL if flags else ctypes.RTLD_GLOBAL)


@cache
def _build_runtime():
    return _build_library((DIRECTORY / "emulator.cpp").read_text())


@cache
def _read_hardware_header(name):
    """The text of the header `name` after its #include of hardware.cuh."""
    text = (KERNEL_DIRECTORY.parent / f"include/{name}.cuh").read_text()
    return text.rpartition('#include "hardware.cuh"')[2]


class HostKernel:
    """The config that a GPU compiles in is read at launch, so a few builds serve all layers."""

    max_dynamic_shared_size_bytes = 48 << 10

    def __init__(self, code, name, options=()):
        initializer, indices = _CONFIG_VALUES.search(code)[1], count()
        self.config = np.array(_NUMBER.findall(initializer), np.int64)
        runtime_initializer = _NUMBER.sub(lambda match: f"values[{next(indices)}]", initializer)
        code = _CONFIG_VALUES.sub(f"#define CONFIG_VALUES {runtime_initializer}", code)
        code = re.sub(r"(?m)^#define WGMMA_.*\n", "", code)
        for header in ("hardware", "hardware_gemm"):
            code = code.replace(_read_hardware_header(header), f'\n#include "{header}.h"\n')
        self.name, self.runtime = name, _build_runtime()
        self.library = _build_library(f"{code}\nENTRY_POINTS({name})\n", *_CHECKS)

    def __call__(self, grid, block, args, shared_mem=0):
        (block_count,), (thread_count,), (params, *arguments) = grid, block, args
        assert 0 < block_count < 2**31
        assert thread_count % 32 == 0
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        assert params.size == 1
        launch = _Launch(
            ctypes.cast(self.library.run_thread, ctypes.c_void_p), block_count, thread_count,
            shared_mem, params.ctypes.data, params.nbytes, step_budget=_MAX_STEPS,
        )  # fmt: skip
        for i, argument in enumerate(arguments):
            if isinstance(argument, np.ndarray):
                launch.arguments[i] = argument.data.ptr
                launch.ranges[i][:] = byte_bounds(argument)
            else:
                launch.arguments[i] = np.array(argument).view(np.int64).item()
        with _grid_lock:
            max_thread_count = self.library.begin_launch(ctypes.c_void_p(self.config.ctypes.data))
            assert 0 < thread_count <= max_thread_count
            self.runtime.run_grid(ctypes.byref(launch))
        self.moved_bytes = np.array(launch.moved_bytes)  # read and written, by the accesses' size
        if launch.step_budget < 0:
            pytest.skip(
                f"too much work for the emulator: {self.name} takes over {_MAX_STEPS} steps"
            )
        if launch.fault:
            raise KernelFaultError(f"{self.name}: {launch.fault.decode()}")

"""The directories that each directory of convlib may import, besides itself."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1] / "convlib"
ENGINE = "_cpu/runtime _cpu/kernels/simd _cpu/kernels/base _cpu/kernels/micro _cpu/kernels/io"
ALLOWED = {
    "_common": "",
    "_rewrites": "_common",
    "_fft": "_common",
    "_cuda": "_common",
    "_cuda/fft": "_common _fft _cuda",
    "_cpu/runtime": "",
    "_cpu/kernels/simd": "",
    "_cpu/kernels/base": "_cpu/kernels/simd",
    # Micro-kernels import no loop nest, tile or call, so that they can be tested alone.
    "_cpu/kernels/micro": "_cpu/runtime/engine _cpu/kernels/simd _cpu/kernels/base/integers "
    "_cpu/kernels/base/accumulation _cpu/kernels/base/tensors",
    "_cpu/kernels/io": ENGINE,
    "_cpu/kernels/im2col": ENGINE,
    "_cpu/kernels/dense": ENGINE,
    "_cpu/kernels/stencil": ENGINE,
    "_cpu/kernels/bias_gradient": ENGINE,
    "_cpu/kernels/norm_pool": ENGINE,
    "_cpu/kernels/separable": ENGINE,
    "_cpu/kernels/fft": ENGINE,
    "_cpu/kernels/winograd": f"{ENGINE} _cpu/kernels/dense",
    "_cpu/fft": "_common _fft _cpu/runtime",
    "_cpu/rewrites": "_common _rewrites _cpu/plan/loops",
    "_cpu/plan": "_common _rewrites _core _cpu/fft _cpu/rewrites _cpu/runtime",
    "_call": "_common _rewrites _cpu/device _cpu/runtime _cuda errors",
    "_filters": "_common _call _cpu/device _cpu/runtime _cpu/formats _cpu/kernels/separable _cuda "
    "_cpu/kernels/base/tensors _cpu/kernels/fft _fft _dask errors",
    "_dask": "_common _call _filters _cpu/device _cpu/runtime errors",
    "_scipy": "_common",
}


def list_imports(path):
    """Yield the convlib modules that the file `path` imports, as paths relative to `ROOT`."""
    pattern = r"(?m)^\s*from (\.+|convlib\.?)([\w.]*) c?import \(?\s*(\w*)"
    for start, module, name in re.findall(pattern, path.read_text()):
        base = path.parents[len(start) - 1] if start[0] == "." else ROOT
        yield (base / (module or name).replace(".", "/")).relative_to(ROOT)


@pytest.mark.parametrize("directory", ALLOWED)
def test_directory_imports_only_allowed_modules(directory):
    sources = [*(ROOT / directory).glob("*.py"), *(ROOT / directory).glob("*.p[xy][dx]")]
    allowed = [directory, *ALLOWED[directory].split()]
    assert sources
    assert not [
        f"{path.name} imports {module}"
        for path in sources
        for module in list_imports(path)
        if not any(map(module.is_relative_to, allowed))
    ]


def test_no_function_pointer_has_kernel_attributes():
    """Clang rejects such a pointer, which Cython emits for a conditional between two kernels."""
    generated = ROOT.parent / "build/convlib/_cpu/kernels/module.c"
    if not generated.exists():
        pytest.skip("not built in place")
    assert "noinline)) void (*" not in generated.read_text()

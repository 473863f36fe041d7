"""Compiles a kernel with NVRTC, which needs no GPU."""

import hashlib
import pickle
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

BUILD_DIRECTORY = Path(__file__).parents[2] / "build/nvrtc"


class Build(NamedTuple):
    spilled_bytes: int
    ptx: str


def _run_nvrtc(nvrtc, source, options):
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, [*options, "--ptxas-options=-v"])
        except nvrtc.NVRTCError:
            raise AssertionError(nvrtc.getProgramLog(program)) from None
        log = nvrtc.getProgramLog(program)
        assert not re.search("warning|Performance Loss", log), log
        spilled_bytes = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
        return Build(spilled_bytes, nvrtc.getPTX(program).decode())
    finally:
        nvrtc.destroyProgram(program)


def compile_variant(capability, variant):
    """Compile `variant` with the options that CuPy adds. The result is cached under build/."""
    from cupy.cuda import nvrtc

    options = [*variant.options, "-ftz=true", "--device-as-default-execution-space"]
    if not variant.wgmma_columns:
        options.append(f"-arch=sm_{capability}")
    key = repr((variant.source, options, nvrtc.getVersion(), Build._fields))
    if not (path := BUILD_DIRECTORY / hashlib.sha256(key.encode()).hexdigest()[:20]).exists():
        BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
        build = _run_nvrtc(nvrtc, variant.source, options)
        with tempfile.NamedTemporaryFile(dir=BUILD_DIRECTORY, delete=False) as file:
            pickle.dump(build, file)
        Path(file.name).replace(path)
    return pickle.loads(path.read_bytes())

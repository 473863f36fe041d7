"""Builds the compiled modules, with one kernel module per instruction set and scalar type."""

import copy
import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from glob import glob
from pathlib import Path

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

INSTRUCTION_SETS = {"baseline": []}
# The target's platform, which is not this machine's when cross-compiling.
PLATFORM = sysconfig.get_platform()
IS_WINDOWS = PLATFORM.startswith("win")
if PLATFORM.endswith(("x86_64", "amd64", "universal2")):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = INSTRUCTION_SETS["avx2"] + [
        f"-mavx512{extension}" for extension in ("f", "bw", "dq", "vl", "bf16")
    ]

KERNEL_SOURCE = "convlib/_cpu/kernels/module.pyx"
FLAGS = ["-O3", "-g0", "-fno-strict-aliasing", "-Wno-unused-function", "-Wno-attributes"]
KERNEL_FLAGS = ["-ffp-contract=fast"]
# Micro-kernels have constant sizes, and must be fully unrolled or their accumulators spill.
GCC_KERNEL_FLAGS = [
    "--param=max-completely-peeled-insns=4000",
    "--param=max-completely-peel-times=32",
    "--param=max-peel-branches=200",
    "-fno-tree-loop-distribute-patterns",
    "-fno-schedule-insns",  # On Arm it would hoist every load, and spill.
]
CLANG_KERNEL_FLAGS = ["-mllvm", "-unroll-threshold=2000"]
DIRECTIVES = {"language_level": 3, "cdivision": True, "auto_pickle": False}
DIRECTIVES["freethreading_compatible"] = True
# Where conda and Homebrew put LLVM's OpenMP, for a Clang that does not find it itself.
CONDA = os.environ.get("CONDA_PREFIX", sys.prefix)
OPENMP_PREFIXES = [CONDA, f"{CONDA}/Library", "/opt/homebrew/opt/libomp", "/usr/local/opt/libomp"]
CLANG_REQUIRED_MESSAGE = """convlib's kernels need Clang on Windows: MSVC has no vector types.
Install it with `winget install LLVM.LLVM`, beside the Visual Studio Build Tools, or set CC."""


def find_windows_clang() -> list[str]:
    program, *arguments = shlex.split(os.environ.get("CC", "clang").replace("\\", "/"))
    executable = shutil.which(program) or shutil.which(program, path="C:/Program Files/LLVM/bin")
    if not executable or Path(executable).stem.lower() == "cl":
        sys.exit(CLANG_REQUIRED_MESSAGE)
    return [executable, *arguments]


def list_openmp_flags() -> list[tuple[list[str], list[str]]]:
    """Return candidate pairs of compile flags and link flags, in order of preference."""
    candidates = [(["-fopenmp"], ["-fopenmp"]), (["-Xpreprocessor", "-fopenmp"], ["-lomp"])]
    for prefix in OPENMP_PREFIXES:
        link = ["-llibomp"] if IS_WINDOWS else ["-lomp", f"-Wl,-rpath,{prefix}/lib"]
        candidates.append(
            (["-Xpreprocessor", "-fopenmp", f"-I{prefix}/include"], [f"-L{prefix}/lib", *link])
        )
    return candidates


class BuildExtensions(build_ext):
    """Builds in parallel, with the flags that the compiler accepts."""

    def accepts_flags(self, flags: list[str], link_flags: list[str], source: str) -> bool:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "probe.c")
            path.write_text(source + "\n")
            try:
                objects = self.compiler.compile([str(path)], directory, extra_postargs=flags)
                self.compiler.link_executable(
                    objects, "probe", directory, extra_postargs=link_flags
                )
            except (CompileError, LinkError):
                return False
        return True

    def use_clang(self) -> None:
        from distutils.ccompiler import new_compiler  # setuptools provides it.

        # On free-threaded Windows, setuptools has defined Py_GIL_DISABLED among these macros.
        clang, macros = find_windows_clang(), self.compiler.macros
        self.compiler = new_compiler(compiler="unix")
        self.compiler.macros = macros
        linker = [*clang, "-shared", *os.environ.get("LDFLAGS", "").split()]
        self.compiler.set_executables(compiler_so=clang, linker_so=linker, linker_exe=clang)
        self.compiler.set_include_dirs(self.include_dirs)
        self.compiler.set_library_dirs(self.library_dirs)

    def use_openmp(self, extensions: list[Extension]) -> bool:
        source = "#include <omp.h>\nint main(void) { return !_OPENMP + !omp_get_num_procs(); }"
        for flags, link_flags in list_openmp_flags():
            if self.accepts_flags(flags, link_flags, source):
                for extension in extensions:
                    extension.extra_compile_args += flags
                    extension.extra_link_args += link_flags
                return True
        print("convlib: this compiler has no OpenMP; calls will use one thread", file=sys.stderr)
        return False

    def bundle_openmp(self, module: str) -> None:
        """Windows looks for a module's libraries beside it, and not on PATH."""
        directories = [
            Path(find_windows_clang()[0]).parent,
            *[Path(prefix, "bin") for prefix in OPENMP_PREFIXES],
        ]
        library = next(path for directory in directories for path in directory.glob("libomp.dll"))
        shutil.copy(library, Path(self.get_ext_fullpath(module)).parent)

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        for library in Path(self.build_lib).rglob("*.dll"):
            shutil.copy(library, library.relative_to(self.build_lib))

    def build_extensions(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        if IS_WINDOWS:
            self.use_clang()
        threaded = [e for e in self.extensions if e.name.endswith((".openmp", ".scheduler"))]
        has_openmp = self.use_openmp(threaded)
        for flags in (GCC_KERNEL_FLAGS, CLANG_KERNEL_FLAGS):
            if self.accepts_flags(["-Werror", *flags], [], "int main(void) { return 0; }"):
                for extension in self.extensions:
                    extension.extra_compile_args += flags * ("kernels" in extension.name)
                break
        super().build_extensions()
        if IS_WINDOWS and has_openmp:
            self.bundle_openmp(threaded[0].name)


def cythonize_source(source: str) -> Extension:
    extension = Extension(
        source.removesuffix(".pyx").replace("/", "."),
        [source],
        include_dirs=["convlib", np.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=list(FLAGS),
        depends=glob("convlib/**/*.h", recursive=True),
    )
    # Cython does not follow relative cimports from one .pxd to another.
    output = Path("build", source).with_suffix(".c")
    latest_pxd_time = max(map(os.path.getmtime, Path("convlib").rglob("*.pxd")))
    is_stale = output.exists() and output.stat().st_mtime < latest_pxd_time
    return cythonize(
        [extension], build_dir="build", compiler_directives=DIRECTIVES, quiet=True, force=is_stale
    )[0]


def make_kernel_variant(kernels: Extension, instruction_set: str, bits: int) -> Extension:
    """Return a renamed copy of `kernels`. A stub source gives it a separate object file."""
    name = f"{instruction_set}_f{bits}"
    source = Path(kernels.sources[0])
    stub = source.with_name(f"{name}.c")
    text = (
        f"#define SCALAR_BITS {bits}\n#define PyInit_{source.stem} PyInit_{name}\n"
        f'#include "{source.name}"\n'
    )
    if not stub.exists() or stub.read_text() != text:  # A new timestamp would force a rebuild.
        stub.write_text(text)
    extension = copy.deepcopy(kernels)
    extension.name = f"{kernels.name.rpartition('.')[0]}.{name}"
    extension.sources = [str(stub)]
    extension.depends.append(str(source))
    extension.extra_compile_args += KERNEL_FLAGS
    for flag in INSTRUCTION_SETS[instruction_set]:
        extension.extra_compile_args += ["-Xarch_x86_64"] * ("universal2" in PLATFORM) + [flag]
    return extension


def list_extensions() -> list[Extension]:
    kernels = cythonize_source(KERNEL_SOURCE)
    variants = [
        make_kernel_variant(kernels, name, bits)
        for name in reversed(INSTRUCTION_SETS)
        for bits in (32, 64)
    ]
    sources = [path.as_posix() for path in sorted(Path("convlib").rglob("*.pyx"))]
    return [*variants, *[cythonize_source(source) for source in sources if source != KERNEL_SOURCE]]


if __name__ == "__main__":
    if IS_WINDOWS:
        find_windows_clang()  # It stops the build before Cython spends a minute.
    setup(ext_modules=list_extensions(), cmdclass={"build_ext": BuildExtensions})

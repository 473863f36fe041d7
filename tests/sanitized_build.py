"""``python -m tests.sanitized_build [INSTRUCTION_SET]``: build in place with GCC's sanitizers.

With INSTRUCTION_SET, only that set's kernels are built, and every module is compiled with -O1.
"""

import os
import re
import runpy
import sys
from unittest.mock import patch

import setuptools

SANITIZER_FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
# Unrolling the instrumented kernels would take minutes and detect no further error.
_NO_UNROLLING = ["peel-loops", "unswitch-loops", "split-loops", "tree-vectorize", "ipa-cp-clone"]
_KERNEL_MODULE = re.compile(r"\.kernels\.(\w+)_f\d+$")


def build_extensions(instruction_set=None):
    setup = setuptools.setup

    def is_selected(extension):
        match = _KERNEL_MODULE.search(extension.name)
        return not match or instruction_set in (None, match[1])

    def setup_with_sanitizers(ext_modules, **options):
        for extension in ext_modules:
            extension.extra_compile_args += [f"-fno-{name}" for name in _NO_UNROLLING]
            if instruction_set:
                extension.extra_compile_args.append("-O1")  # The last -O option applies.
        setup(ext_modules=list(filter(is_selected, ext_modules)), **options)

    os.environ["CC"] = f"gcc {SANITIZER_FLAGS}"
    sys.argv[1:] = ["--quiet", "build_ext", "--inplace"]
    with patch.object(setuptools, "setup", setup_with_sanitizers):
        runpy.run_path("setup.py", run_name="__main__")


if __name__ == "__main__":
    build_extensions(*sys.argv[1:])

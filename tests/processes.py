"""Runs Python in a subprocess."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import convlib
from convlib._cpu.runtime import openmp

needs_openmp = pytest.mark.skipif(not openmp.has_openmp, reason="built without OpenMP")


def run_python(*arguments, **environment):
    """Run a new interpreter in the directory that contains this copy of convlib."""
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    return subprocess.run(
        [sys.executable, *arguments],
        env=inherited | environment,
        cwd=Path(convlib.__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=300,
    )


def capture_stdout(code, **environment):
    process = run_python("-c", "import numpy as np\n" + textwrap.dedent(code), **environment)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()

"""``python -m tests.portable``: the tests that need NumPy alone, for a wheel on any system."""

import sys
from pathlib import Path

import pytest

TEST_FILES = [
    *[f"test_{name}.py" for name in ("accuracy", "layers", "nn", "ops", "properties", "vectors")],
    *[f"call/test_{name}.py" for name in ("arguments", "arrays", "epilogue", "errors", "packed")],
    "call/test_windows.py",
    "cpu/runtime/test_control.py",
    "cpu/runtime/test_many_threads.py",
    "cpu/runtime/test_output_pool.py",
    "cpu/test_bfloat16.py",
    "cpu/test_fast_algorithms.py",
    "test_known_faults.py",
]

if __name__ == "__main__":
    paths = [str(Path(__file__).parent / name) for name in TEST_FILES]
    selection = ["-m", "not sweep", "-k", "not emulated and not real_gpu"]
    sys.exit(pytest.main(["-q", *selection, *paths, *sys.argv[1:]]))

#!/usr/bin/env bash
# Usage: tests/sanitize.sh [quick|full [PYTEST_ARGUMENTS]]
# Runs CPU tests on a copy of convlib under build/, compiled with GCC's AddressSanitizer and
# UndefinedBehaviorSanitizer. `quick` builds one instruction set at -O1 and runs the random tests.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(command -v "${PYTHON:-.venv/bin/python}")
python=$(cd "$(dirname "$python")" && pwd)/$(basename "$python")

tests=(tests/test_properties.py tests/cpu/test_campaign.py)
tests+=(tests/call/test_windows.py tests/filters/test_random.py tests/filters/test_fft.py)
if [ "${1:-}" = quick ]; then
    directory=build/sanitize-quick
    instruction_set=$(grep -qw avx2 /proc/cpuinfo && echo avx2 || echo baseline)
    tests+=(-m 'not sweep')
else
    directory=build/sanitize instruction_set=
    tests+=(tests/test_layers.py tests/test_accuracy.py tests/test_vectors.py)
    tests+=(tests/call/test_arrays.py tests/call/test_arguments.py tests/call/test_edges.py)
    tests+=(tests/call/test_epilogue.py tests/cpu/test_fast_algorithms.py)
    tests+=(tests/cpu/kernels/test_pack.py tests/cpu/test_bfloat16.py tests/cpu/test_shapes.py)
    tests+=(tests/cpu/test_channel_lanes.py tests/filters/test_size_classes.py)
fi

# The object files in $directory/build are reused. tar preserves the sources' modification times.
rm -rf "$directory/convlib" "$directory/tests"
mkdir -p "$directory"
tar c --exclude='*.so' --exclude=__pycache__ setup.py pyproject.toml README.md LICENSE \
    conftest.py convlib tests | tar x -C "$directory"
cd "$directory"
"$python" -m tests.sanitized_build $instruction_set

unset CONVLIB_PASSED_TESTS  # A test that passed on the regular build must run again.
LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 OMP_WAIT_POLICY=passive \
    "$python" -m pytest -q -x -n auto --capture=sys -k 'not emulated and not real_gpu' \
    "${tests[@]}" "${@:2}"

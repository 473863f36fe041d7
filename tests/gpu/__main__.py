"""Build, then run every GPU check and the benchmark, with the current interpreter.

It installs nothing. A step that needs a missing package or tool is skipped. Each step runs in a
separate process, so that a GPU fault affects no other step, with a timeout of five minutes.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
STEP_TIMEOUT_SECONDS = 300
_MAX_WORKER_COUNT = 12  # Each worker holds a CUDA context.
_MAX_FAILURE_COUNT = "3"  # After an illegal address, every later test in that process fails.
_HARDWARE_TESTS = ["tests/gpu/test_real_gpu.py", "tests/pytorch/test_real_gpu.py"]
_PROPERTY_TESTS = ["tests/test_properties.py"]


class Step(NamedTuple):
    arguments: list  # for the interpreter
    packages: tuple = ()
    tool: str = ""  # the --tool of compute-sanitizer, if the step runs under it


def _make_pytest_step(paths, ignored_paths=()):
    arguments = ["-m", "pytest", "-q", "-k", "real_gpu or gpu.md", "--maxfail", _MAX_FAILURE_COUNT]
    arguments += ["-p", "tests.gpu.failures", "--tb=short"]
    if find_spec("xdist"):
        # The time goes to compiling kernels, on one core each. The property tests compile
        # hundreds, and would otherwise all go to one worker.
        arguments += ["-n", str(min(os.cpu_count(), _MAX_WORKER_COUNT)), "--maxschedchunk", "1"]
    return Step([*arguments, *[f"--ignore={path}" for path in ignored_paths], *paths], ("pytest",))


def make_steps(log_directory):
    sanitized = ["-m", "tests.gpu.sanitized"]
    return {
        "build": Step(["setup.py", "--quiet", "build_ext", "--inplace"], ("setuptools", "Cython")),
        "device": Step(["-c", "from convlib._cuda import current_device; print(current_device())"]),
        "hardware": _make_pytest_step(_HARDWARE_TESTS),  # These tests cannot run on the emulator.
        "kernels": _make_pytest_step(["tests/gpu"], _HARDWARE_TESTS),
        "tests": _make_pytest_step(["tests"], ["tests/gpu", *_HARDWARE_TESTS, *_PROPERTY_TESTS]),
        "properties": _make_pytest_step(_PROPERTY_TESTS),
        "memcheck": Step(sanitized, ("pytest",), "memcheck"),
        "racecheck": Step(sanitized, ("pytest",), "racecheck"),
        "demo": Step(
            ["-m", "examples.filter_bank", "--output", f"{log_directory}/demo.png"],
            ("scipy", "skimage"),
        ),
        "benchmark": Step(["-m", "benchmarks.gpu", "--mode", "float32"], ("torch",)),
    }


def _run_logged(command, log):
    """Run `command`, stream its output to stdout and to `log`, and return its exit status."""
    process = subprocess.Popen(
        command, cwd=ROOT, env=os.environ | {"PYTHONUNBUFFERED": "1"}, stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT, text=True, errors="replace", start_new_session=True,
    )  # fmt: skip

    def kill_process_group():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    timer = threading.Timer(STEP_TIMEOUT_SECONDS, kill_process_group)
    with process, log.open("w", buffering=1) as file:
        timer.start()
        try:
            for line in process.stdout:
                file.write(line)
                print(line, end="", flush=True)
            return process.wait()
        except BaseException:
            kill_process_group()
            raise
        finally:
            timer.cancel()


def run_step(step, log):
    """Run `step` and return "passed", or "FAILED" or "skipped" followed by the reason."""
    missing = [name for name in step.packages if not find_spec(name)]
    if step.tool and not shutil.which("compute-sanitizer"):
        missing.append("compute-sanitizer")
    if missing:
        return f"skipped: needs {', '.join(missing)}"
    command, start = [sys.executable, *step.arguments], time.monotonic()
    if step.tool:
        # CuPy probes the driver with calls that may fail, and raises for any failure that matters.
        options = ["--tool", step.tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        command = ["compute-sanitizer", *options, "--print-limit", "10", *command]
    if not _run_logged(command, log):
        return "passed"
    if step.tool and "Device not supported" in log.read_text():
        return "skipped: compute-sanitizer does not support this device"
    return f"FAILED{': timeout' * (time.monotonic() - start >= STEP_TIMEOUT_SECONDS)}, see {log}"


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"some of {', '.join(list(make_steps(ROOT))[2:])}")
    parser.add_argument(
        "--logs", type=Path, default=ROOT / "build/gpu", help="the directory for each step's log"
    )
    options = parser.parse_args(arguments)
    log_directory = options.logs.resolve()
    all_steps = make_steps(log_directory)
    if unknown := set(options.steps) - set(all_steps):
        parser.error(f"unknown steps: {', '.join(sorted(unknown))}")
    log_directory.mkdir(parents=True, exist_ok=True)
    lines = []
    for name, step in all_steps.items():
        is_prerequisite = name in ("build", "device")
        if not is_prerequisite and name not in (options.steps or all_steps):
            continue
        print(f"== {name}", flush=True)
        start = time.monotonic()
        outcome = run_step(step, log_directory / f"{name}.log")
        lines.append(f"{name:10} {time.monotonic() - start:4.0f} s  {outcome}")
        if is_prerequisite and outcome.startswith("FAILED"):
            break
    print("", *lines, sep="\n")
    return int(any(" s  FAILED" in line for line in lines))


if __name__ == "__main__":
    sys.exit(main())

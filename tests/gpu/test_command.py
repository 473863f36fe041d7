"""``python -m tests.gpu``, with its steps replaced by small ones."""

import pytest

from convlib._cuda.launch import KERNEL_DIRECTORY

from . import __main__ as command
from . import sanitized
from .__main__ import Step

PASSING, FAILING = Step(["-c", "pass"]), Step(["-c", "raise SystemExit(1)"])


@pytest.fixture(autouse=True)
def _temporary_working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def run_command(monkeypatch, capsys, arguments=(), **steps):
    monkeypatch.setattr(
        command, "make_steps", lambda log_directory: {"build": PASSING, "device": PASSING} | steps
    )
    status = command.main([*arguments, "--logs", "logs"])
    lines = capsys.readouterr().out.rpartition("\n\n")[2].splitlines()
    return status, {line.split()[0]: line.partition(" s  ")[2].split(", see")[0] for line in lines}


def test_a_failure_is_reported_after_the_other_steps_have_run(monkeypatch, capsys):
    demo = Step(["-c", "pass"], ("numpy", "no_such_package"))
    status, outcomes = run_command(monkeypatch, capsys, tests=FAILING, demo=demo, benchmark=PASSING)
    assert status == 1
    assert [*outcomes.values()][2:] == ["FAILED", "skipped: needs no_such_package", "passed"]


def test_nothing_passes_without_a_gpu(monkeypatch, capsys):
    status, outcomes = run_command(monkeypatch, capsys, ["tests"], device=FAILING, tests=PASSING)
    assert (status, outcomes) == (1, {"build": "passed", "device": "FAILED"})


def test_a_step_that_hangs_is_stopped_and_leaves_its_log(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(command, "STEP_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(command.sys, "executable", "/bin/sh")
    step, log = Step(["-c", "echo so far; sleep 600"]), tmp_path / "log"
    assert command.run_step(step, log).startswith("FAILED: timeout")
    assert log.read_text() == capsys.readouterr().out == "so far\n"


def test_tests_stop_after_a_few_failures_and_show_each_at_once(monkeypatch, capsys, tmp_path):
    faulty = tmp_path / "test_real_gpu.py"
    faulty.write_text("".join(f"def test_{i}(): assert not 'fault {i}'\n" for i in range(9)))
    monkeypatch.setattr(command, "find_spec", lambda name: name != "xdist")
    status, _ = run_command(monkeypatch, capsys, tests=command._make_pytest_step([str(faulty)]))
    early, _, summary = (tmp_path / "logs/tests.log").read_text().partition("= FAILURES =")
    assert (status, early.count("FAILED")) == (1, 3)
    assert "fault 0" in early
    assert "3 failed" in summary


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        ("exit 0", "passed"),
        ("echo Invalid __global__ read; exit 1", "FAILED"),
        ("echo Error: Device not supported; exit 1", "skipped: compute-sanitizer does not"),
    ],
)
def test_sanitizer_output_determines_the_outcome(monkeypatch, tmp_path, script, outcome):
    tool = tmp_path / "compute-sanitizer"
    tool.write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert command.run_step(PASSING._replace(tool="memcheck"), tmp_path / "log").startswith(outcome)


def test_the_sanitized_calls_launch_every_kernel(emulated):
    emulated.cupy.launched.clear()
    sanitized.run_every_kernel(emulated)
    assert set(emulated.cupy.launched) == {
        "cufft",
        *[path.stem for path in KERNEL_DIRECTORY.glob("*.cu")],
    }

"""The GPU benchmark's own logic, with the emulator and PyTorch's CPU in place of a real GPU."""

import numpy as np
import pytest

from benchmarks import gpu
from benchmarks.report import format_summary

torch = pytest.importorskip("torch")


def make_host_machine(backend, scale=1):
    """A `scale` other than 1 corrupts convlib's results."""

    def as_tensor(array):
        return torch.from_numpy(np.array(array) * scale)

    return gpu.Machine("cpu", lambda tensor: backend.put(tensor.numpy()), as_tensor, lambda: None)


@pytest.mark.parametrize("mode", gpu.MODES)
def test_every_pass_and_layout_is_compared_and_timed(emulated, mode):
    rows = gpu.list_rows(mode, "tiny/textbook")
    results = list(gpu.time_rows(rows, gpu.MODES[mode], make_host_machine(emulated), 0))
    assert [result.best_baseline for result in results] == ["cudnn"] * 6
    assert "all rows" in format_summary(results)


def run_two_rows(monkeypatch, capsys, machine):
    monkeypatch.setattr(gpu, "_open_gpu", lambda: machine)
    status = gpu.main(["tiny/textbook/forward", "--mode", "float32", "--seconds", "0"])
    return status, capsys.readouterr().out


def test_a_wrong_row_is_reported_and_not_timed(emulated, monkeypatch, capsys):
    status, output = run_two_rows(monkeypatch, capsys, make_host_machine(emulated, 1.01))
    assert (status, output.count("convlib by 1.0e-02"), output.count("WRONG")) == (1, 4, 4)
    assert "[float32" not in output


def test_float64_reference_identifies_a_wrong_baseline(emulated, monkeypatch, capsys):
    def run_with_corrupt_weight(row, x, w, y, run_pass=gpu.make_torch_pass):
        return run_pass(row, x, w if w.dtype == torch.float64 else w * 1.01, y)

    monkeypatch.setattr(gpu, "make_torch_pass", run_with_corrupt_weight)
    status, output = run_two_rows(monkeypatch, capsys, make_host_machine(emulated))
    assert (status, output.count("cudnn by 1.0e-02. convlib is right")) == (0, 4)
    assert "[float32   2/2]" in output

import pytest

import convlib

# This script imports PyTorch unconditionally, so --doctest-modules must not import it.
collect_ignore = ["opinfo_samples.py"]


@pytest.fixture(autouse=True)
def _default_torch_state():
    pytest.importorskip("torch").manual_seed(0)
    yield
    convlib.torch.disable()

"""Utilities for the adapter's tests. Importing this module skips the importer without PyTorch."""

from contextlib import contextmanager
from importlib import import_module

import pytest

torch = pytest.importorskip("torch", reason="convlib.torch needs PyTorch")
F, nn = torch.nn.functional, torch.nn

# PyTorch's forward mode and compiler call parts of PyTorch that it has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def randn(*shape, dtype=torch.float64, grad=False):
    return torch.randn(shape, dtype=dtype, requires_grad=grad)


def assert_close(result, expected, tolerance=1e-12):
    torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)


def make_network():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, 2, 1, padding_mode="reflect"),
        nn.Tanh(),
        nn.ConvTranspose2d(4, 2, 2, 2, groups=2),
    ).double()


def compute_passes(model, x, **options):
    """Return the output, and the gradients of the input and of every parameter."""
    x = x.detach().requires_grad_()
    result = model(x, **options)
    return result, *torch.autograd.grad(result.sin().sum(), [x, *model.parameters()])


@contextmanager
def record_passes():
    """Yield a list that receives the `result_role` of each pass that convlib computes.

    The recording is not visible to PyTorch's tracers and modes.
    """
    module, executed_passes = import_module("convlib.torch._passes"), []
    compute = module._compute_pass

    def compute_and_record(conv_pass, *arrays):
        compute(conv_pass, *arrays)
        executed_passes.append(conv_pass.result_role)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_compute_pass", compute_and_record)
        yield executed_passes

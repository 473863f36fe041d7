"""Utilities for the tests of `freeze`."""

import copy
import logging

from ..common import torch

nn = torch.nn

# pytest adds its handlers to a logger that does not propagate. PyTorch would then record a stack
# trace for each operation on a symbolic size.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").handlers.clear()


class FunctionModel(nn.Module):
    """A module that computes ``function(self, *inputs)``, with `attributes` set on it."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, attribute in attributes.items():
            setattr(self, name, attribute)

    def forward(self, *inputs, **keywords):
        return self.function(self, *inputs, **keywords)


def randomize_norm(norm):
    """Randomize the parameters and statistics of `norm`, and return it."""
    for name, tensor in norm.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if name == "running_var" else -1.5, 1.5)
    return norm


def compute_reference(model, *inputs):
    """Return the eager result of `model` in float64."""
    with torch.no_grad():
        return copy.deepcopy(model).double().eval()(*[x.double().clone() for x in inputs])


def assert_near(result, expected, tolerance=1e-5):
    """Assert that the relative L2 error of `result` is at most `tolerance`."""
    assert result.shape == expected.shape
    assert (result.double() - expected).norm() <= tolerance * expected.double().norm()

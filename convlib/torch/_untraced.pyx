"""A decorator that stops ``torch.compile`` from tracing the NumPy calls of the adapter."""

import sys

import torch


def disable_tracing(function):
    """Apply ``torch.compiler.disable`` to `function` once ``torch._dynamo`` has been imported.

    That import takes a second, so it is not triggered here. The wrapper is native code, so it has
    no Python frame for Dynamo to trace.
    """
    disabled = None

    def wrapper(*arguments):
        nonlocal disabled
        if disabled is None:
            if "torch._dynamo" not in sys.modules:
                return function(*arguments)
            disabled = torch.compiler.disable(function)
        return disabled(*arguments)

    return wrapper

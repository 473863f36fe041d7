"""`freeze`: capture a model, rewrite its graph with `passes/`, and run it on reused buffers."""

from .module import freeze

__all__ = ["freeze"]

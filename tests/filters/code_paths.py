"""Context managers that select the code path of a CPU filter."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

from convlib._common.cache import clear_cache


@contextmanager
def disable_tiled_engine():
    """Disables the CPU's tiled engine, so that filters are rewritten as convolutions."""
    clear_cache()
    try:
        with patch("convlib._filters.rewrites.make_tiled_weights", return_value=None):
            yield
    finally:
        clear_cache()


CODE_PATHS = {"tiled": nullcontext, "untiled": disable_tiled_engine}

"""How the examples use a GPU if there is one."""

from types import ModuleType
from typing import Any

import numpy as np


def get_array_module() -> ModuleType:
    """Returns CuPy if it has a GPU, and otherwise NumPy."""
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError):
        return np
    return cupy


def to_numpy(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()

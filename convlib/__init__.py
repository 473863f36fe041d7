"""Deep-learning convolution on NumPy, CuPy and Dask arrays, with PyTorch's semantics."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

try:
    import_module("._core", __name__)
except ModuleNotFoundError as error:
    if error.name != f"{__name__}._core":
        raise
    raise ImportError(
        f"convlib's sources in {__path__[0]} are not built: run `pip install -e .` in the clone, "
        "or leave it to use an installed copy"
    ) from None

from . import grad, ndimage, nn, ops, signal
from ._call.explain import Plan
from ._call.packed import PackedWeight, pack
from ._call.threads import get_num_threads, set_num_threads
from ._explain import explain
from .errors import DTypeError, ShapeError
from .functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_tbc,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from .padding import col2im, im2col, pad, unpad
from .shapes import check_conv_args, check_groups_args, conv_out_shape, conv_transpose_out_shape

__version__ = "0.2.0"

__all__ = [
    "DTypeError",
    "PackedWeight",
    "Plan",
    "ShapeError",
    "check_conv_args",
    "check_groups_args",
    "col2im",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_out_shape",
    "conv_tbc",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "conv_transpose_out_shape",
    "explain",
    "get_num_threads",
    "grad",
    "im2col",
    "ndimage",
    "nn",
    "ops",
    "pack",
    "pad",
    "set_num_threads",
    "signal",
    "unpad",
]

if TYPE_CHECKING:
    from . import scipy as scipy
    from . import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        """Import the adapters when first used: SciPy and PyTorch are optional."""
        if name not in ("scipy", "torch"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f".{name}", __name__)

"""cuFFT's transforms of a block, between arrays in its workspace.

They go through plans, which the functions of `cupy.fft` use too. Those functions would allocate
after the first output is written, and take two more launches.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from importlib import import_module
from math import prod
from threading import get_ident
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..._common.aliases import Array, Shape
from .workspace import BlockSizes

_MAX_PLAN_PAIRS = 16  # Each plan holds a work area.
_FORWARD, _INVERSE = -1, 1


class Transforms(NamedTuple):
    forward: Callable[[], None]  # from the segments, which it does not change, to the spectra
    inverse: Callable[[], None]  # from the products to the outputs, without a division


@lru_cache(_MAX_PLAN_PAIRS)
def _get_plans(cupy: ModuleType, owner: Shape, sizes: BlockSizes) -> list[Any]:
    """The two plans of one GPU, thread and stream, or an empty list for them. A plan's work area
    cannot serve two transforms at once."""
    return []


def get_transforms(cupy: ModuleType, sizes: BlockSizes, workspace: Array) -> Transforms:
    """For the current stream."""

    def view_array(start: int, count: int, segment_shape: Shape, dtype: type) -> Array:
        shape = (sizes.limb_count * count, *segment_shape)
        size = prod(shape) * np.dtype(dtype).itemsize
        return workspace[start : start + size].view(dtype).reshape(shape)

    offsets, lengths = sizes.offsets, sizes.lengths
    segments = view_array(offsets.segments, sizes.input_count, lengths, np.float64)
    spectra = view_array(offsets.spectra, sizes.input_count, sizes.spectrum_shape, np.complex128)
    products = view_array(offsets.products, sizes.output_count, sizes.spectrum_shape, np.complex128)
    outputs = view_array(offsets.outputs, sizes.output_count, lengths, np.float64)
    stream = cupy.cuda.get_current_stream()

    def make_plan(array: Array, value_type: str) -> Any:
        with workspace.device, stream:
            axes = tuple(range(1, array.ndim))
            return import_module("cupyx.scipy.fft").get_fft_plan(array, lengths, axes, value_type)

    if not (plans := _get_plans(cupy, (workspace.data.device_id, get_ident(), stream.ptr), sizes)):
        # CuPy's plan cache and temporary allocator belong to a thread. In a new one, a plan is not
        # shared with the caller's transforms, and its work area comes from CuPy's own pool.
        with ThreadPoolExecutor(1) as executor:
            plans += list(executor.map(make_plan, (segments, products), ("R2C", "C2R")))
    return Transforms(
        partial(plans[0].fft, segments, spectra, _FORWARD),
        partial(plans[1].fft, products, outputs, _INVERSE),
    )

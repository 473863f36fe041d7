"""Boolean masks: the outputs that depend on marked inputs, and regions that cover a mask.

The array layouts are those of transforms.py, with one segment and one group.
"""

from collections.abc import Iterator
from math import prod

import numpy as np

from ..._common.aliases import Array
from .filters import FftFilters

SliceRegion = tuple[slice, ...]  # one slice for each spatial axis


def _find_window_outputs(input_mask: Array, weights: Array) -> Array:
    """The outputs whose windows contain a marked input. All filters share the result."""
    mask = input_mask.any(2, keepdims=True)
    for axis, tap_count in enumerate(weights.shape[3:], 3):
        window_size, leading = 1, (slice(None),) * axis
        while shift := min(window_size, tap_count - window_size):
            mask = mask[(*leading, slice(None, -shift))] | mask[(*leading, slice(shift, None))]
            window_size += shift
    return mask


def find_weighted_outputs(input_mask: Array, filters: FftFilters) -> Array:
    """The outputs that multiply a marked input by a non-zero weight."""
    if filters.weights.all():
        return _find_window_outputs(input_mask, filters.weights)
    return filters.correlate_signs(input_mask, filters.weights != 0) > 0.5


def find_infinite_outputs(inputs: Array, filters: FftFilters) -> tuple[Array, Array]:
    """The outputs with +inf among their products, and those with -inf. NaN counts as both."""
    weights = filters.weights
    positive = negative = _find_window_outputs(np.isnan(inputs), weights)
    if (is_infinite := np.isinf(inputs)).any():
        count = filters.correlate_signs(is_infinite, np.ones_like(weights[:, :1], bool))
        # The sum of the signs of those `count` products is +-count only if all have that sign.
        sign_sum = filters.correlate_signs(
            np.sign(inputs, out=np.zeros_like(inputs), where=is_infinite),
            np.sign(weights).astype(np.int8),
        )
        positive = positive | (sign_sum > 0.5 - count)
        negative = negative | (sign_sum < count - 0.5)
    return positive, negative


def find_bounding_box(mask: Array) -> SliceRegion:
    """The smallest region that contains the true elements, or all of `mask` if it has none."""
    axes = set(range(mask.ndim))
    lines = [mask.any(tuple(axes - {axis})).tobytes() for axis in sorted(axes)]
    return tuple([slice(max(line.find(1), 0), line.rfind(1) + 1 or len(line)) for line in lines])


def cover_with_regions(
    mask: Array, max_extra_count: int, region: SliceRegion | None = None
) -> Iterator[SliceRegion]:
    """Disjoint regions that cover the true elements of ``mask[region]``, found by bisection.

    Each contains at most `max_extra_count` false elements.
    """
    region = region or tuple([slice(0, size) for size in mask.shape])
    if not (true_count := np.count_nonzero(mask[region])):
        return
    pairs = zip(region, find_bounding_box(mask[region]), strict=True)
    region = tuple([slice(old.start + new.start, old.start + new.stop) for old, new in pairs])
    sizes = mask[region].shape
    if prod(sizes) - true_count <= max_extra_count:
        yield region
        return
    axis = sizes.index(max(sizes))
    start, stop = region[axis].start, region[axis].stop
    for half in (slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)):
        half_region = (*region[:axis], half, *region[axis + 1 :])
        yield from cover_with_regions(mask, max_extra_count, half_region)

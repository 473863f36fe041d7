"""The CPU's a posteriori error check of FFT outputs. _fft/error_check.py defines the terms.

Rejected outputs are recomputed by direct convolution, unless they are so many that one of these
further transforms is cheaper:

- The mask of non-zero inputs identifies the outputs that are exactly zero.
- The operands' magnitudes give S itself, which may reach the threshold.
- A region, with only the inputs and taps that it uses, helps at borders and on decaying data.
- The segment without its largest inputs helps the outputs that read none of them, as beside a fill
  value.
- Operands split into limbs have a smaller error. Only float64 needs that.

The array layouts are those of transforms.py. No decision depends on data outside the output's own
segment.
"""

from collections.abc import Callable, Iterator
from functools import partial
from math import log2, prod

import numpy as np

from ..._common.aliases import Array
from ..._fft.error_check import ERROR_LIMITS, MAX_ROUNDABLE_ERROR
from .filters import (
    FftFilters,
    FftOutputs,
    compute_norms,
    compute_peaks,
    compute_quanta,
    expand_like,
    round_to_quanta,
)
from .masks import (
    SliceRegion,
    cover_with_regions,
    find_bounding_box,
    find_infinite_outputs,
    find_weighted_outputs,
)
from .transforms import get_fft_plan, round_up_to_fast_length

# These constants select among the fallbacks. The accuracy guarantees hold for any values.
_LOWER_BOUND_TAP_COUNT = 32
_LARGE_INPUT_RANGE = 2.0**16  # An input is large if it is within this factor of the maximum.
_MAX_CROPPING_SPEEDUP = 8  # of direct convolution, from skipping the taps that read only zeros
_MIN_ERROR_REDUCTION = 16  # that justifies a separate transform of a region
# Costs, in multiply-adds of direct convolution.
_DIRECT_CALL_COST = 10**7
_FFT_STAGE_COST = 8  # per element

# Called with (inputs, weights, outputs), it writes the outputs by direct convolution.
ComputeDirect = Callable[[Array, Array, Array], None]
# Returns the mask of the outputs that the caller uses. It is called only if an output is rejected.
MakeOutputMask = Callable[[], Array | bool]


def _iterate_marked_segments(mask: Array) -> Iterator[tuple[slice, slice]]:
    """The (segment, group) index of each segment in which `mask` has a true element."""
    for segment, group in np.argwhere(mask.any(tuple(range(2, mask.ndim)))).tolist():
        yield slice(segment, segment + 1), slice(group, group + 1)


def _select_inputs(inputs: Array, output_region: SliceRegion, tap_region: SliceRegion) -> Array:
    """The inputs that the taps in `tap_region` read for the outputs in `output_region`."""
    slices = [
        slice(outputs.start + taps.start, outputs.stop + taps.stop - 1)
        for outputs, taps in zip(output_region, tap_region, strict=True)
    ]
    return inputs[(..., *slices)]


def _estimate_transform_cost(inputs: Array, weights: Array) -> float:
    size = prod(inputs.shape[3:]) + 1
    return _FFT_STAGE_COST * log2(size) * float(size * max(weights.shape[1:3]))


def _has_negative_operand(inputs: Array, filters: FftFilters) -> bool:
    """Without a negative operand, each output equals its S."""
    return filters.has_negative or bool(inputs.min() < 0)


def _round_and_compute_thresholds(
    inputs: Array, filters: FftFilters, fft_outputs: FftOutputs
) -> Array:
    """The threshold for each segment, group and filter.

    Outputs that rounding to their quantum makes exact are rounded in place, and get threshold 0.
    """
    outputs, bounds = fft_outputs
    limits = ERROR_LIMITS[inputs.itemsize]
    thresholds = bounds / limits.tolerances[filters.has_negative]
    if filters.fixed_point_quanta is None:
        return thresholds
    quanta = filters.fixed_point_quanta * compute_quanta(inputs)[:, :, None]
    is_exact = (bounds < quanta * MAX_ROUNDABLE_ERROR) & (quanta >= np.finfo(inputs.dtype).tiny)
    if is_exact.all():
        round_to_quanta(outputs, quanta, out=outputs)
    elif is_exact.any():
        np.copyto(outputs, round_to_quanta(outputs, quanta), where=expand_like(is_exact, outputs))
    thresholds = np.maximum(thresholds, quanta * limits.exact_range)
    return np.where(is_exact | (bounds == 0), 0, thresholds)


def _iterate_regions(
    inputs: Array, weights: Array, output_mask: Array, max_extra_count: int
) -> Iterator[tuple[tuple[object, ...], Array, Array]]:
    """Regions that cover `output_mask`, each as (index of its outputs, its inputs, its weights).

    Taps that read only the zeros around the segment's data are left out.
    """
    data_box = find_bounding_box(inputs.any((0, 1, 2)))
    for region in cover_with_regions(output_mask, max_extra_count):
        taps = []
        for outputs, data, tap_count in zip(region, data_box, weights.shape[3:], strict=True):
            start = min(max(data.start - outputs.stop + 1, 0), tap_count - 1)
            taps.append(slice(start, min(max(data.stop - outputs.start, start + 1), tap_count)))
        yield (..., *region), _select_inputs(inputs, region, tuple(taps)), weights[(..., *taps)]


class FftErrorChecker:
    """Computes outputs that satisfy the accuracy guarantees of the inputs' dtype.

    `rejected` is always a mask of the outputs. A method that recomputes some clears them in it.
    """

    def __init__(self, compute_direct: ComputeDirect) -> None:
        self.compute_direct = compute_direct

    def correlate(self, inputs: Array, filters: FftFilters, make_mask: MakeOutputMask) -> Array:
        """Only the outputs in ``make_mask()`` are checked. `inputs` may be overwritten."""
        norms, infinities = compute_norms(inputs), []
        if not np.isfinite(norms.peak).all():
            for segment in _iterate_marked_segments(~np.isfinite(norms.peak)):
                masks = find_infinite_outputs(inputs[segment], filters.select_groups(segment[1]))
                infinities.append((segment, *masks))
                np.copyto(inputs[segment], 0, where=~np.isfinite(inputs[segment]))
            norms = compute_norms(inputs)
        fft_outputs = filters.compute_outputs(inputs, norms)
        outputs = fft_outputs.outputs
        thresholds = _round_and_compute_thresholds(inputs, filters, fft_outputs)
        rejected = self._find_rejected(inputs, filters, outputs, thresholds, make_mask)
        if rejected is not None:
            for segment, positive, negative in infinities:
                rejected[segment] &= ~(positive | negative)
            for segment in _iterate_marked_segments(rejected):
                self._recompute_rejected(
                    inputs[segment],
                    filters.select_groups(segment[1]),
                    outputs[segment],
                    thresholds[segment],
                    rejected[segment],
                )
        for segment, positive, negative in infinities:
            np.copyto(outputs[segment], np.inf, where=positive)
            np.copyto(outputs[segment], -np.inf, where=negative)
            np.copyto(outputs[segment], np.nan, where=positive & negative)
        return outputs

    def _find_rejected(
        self,
        inputs: Array,
        filters: FftFilters,
        outputs: Array,
        thresholds: Array,
        make_mask: MakeOutputMask,
    ) -> Array | None:
        """The outputs in ``make_mask()`` that fail the check. None means that all pass."""
        if not thresholds.any():
            return None
        # A positive threshold must not underflow to zero in the outputs' dtype.
        minima = np.finfo(outputs.dtype).smallest_subnormal * (thresholds > 0)
        thresholds = expand_like(np.maximum(thresholds, minima).astype(outputs.dtype), outputs)
        accepted = np.abs(outputs) >= thresholds
        if accepted.all() or not (rejected := ~accepted & make_mask()).any():
            return None
        if _has_negative_operand(inputs, filters):
            lower_bounds = self._compute_lower_bounds(inputs, filters.weights, outputs.shape)
            rejected &= ~(lower_bounds >= thresholds)
        return rejected

    def _compute_lower_bounds(
        self, inputs: Array, weights: Array, output_shape: tuple[int, ...]
    ) -> Array:
        """A lower bound on each output's S, from a few taps around the largest weight."""
        *rows, center = np.unravel_index(weights.argmax(), weights.shape)[3:]
        tap_count = min(_LOWER_BOUND_TAP_COUNT, weights.shape[-1])
        start = min(max(center - tap_count // 2, 0), weights.shape[-1] - tap_count)
        taps = (*[slice(row, row + 1) for row in rows], slice(start, start + tap_count))
        inputs = _select_inputs(inputs, tuple([slice(0, size) for size in output_shape[3:]]), taps)
        lower_bounds = np.empty(output_shape, inputs.dtype)
        self.compute_direct(np.abs(inputs), np.abs(weights[(..., *taps)]), lower_bounds)
        return lower_bounds

    def _recompute_rejected(
        self, inputs: Array, filters: FftFilters, outputs: Array, thresholds: Array, rejected: Array
    ) -> None:
        """Apply the fallbacks to one segment of one group, until no output is rejected."""
        weights, is_float64 = filters.weights, inputs.itemsize == 8
        # Its argument is the budget, in transforms: about the cost of the next fallback.
        try_direct = partial(self._try_direct, inputs, weights, outputs, rejected)
        if try_direct(1):
            return
        zeros = rejected & ~find_weighted_outputs(inputs != 0, filters)
        np.copyto(outputs, 0, where=zeros)
        rejected &= ~zeros
        while not try_direct(1):
            if is_float64 and _has_negative_operand(inputs, filters):
                thresholds = expand_like(thresholds, outputs)
                rejected &= ~(filters.bound_magnitude_sums(inputs) >= thresholds)
            if not try_direct(1):
                self._transform_regions(inputs, filters, outputs, rejected)
            if try_direct(2):
                return
            # Outputs that read no large input are deferred until those inputs are removed.
            is_large = np.abs(inputs) > compute_peaks(inputs).max() / _LARGE_INPUT_RANGE
            deferred = rejected & ~find_weighted_outputs(is_large, filters)
            rejected &= ~deferred
            if is_float64 and not try_direct(6):
                self._replace_rejected(
                    inputs, filters, outputs, rejected, filters.compute_split_outputs(inputs)
                )
            try_direct(np.inf)
            if deferred.any():
                np.copyto(inputs, 0, where=is_large)
                rejected |= deferred
                norms = compute_norms(inputs)
                thresholds = self._replace_rejected(
                    inputs, filters, outputs, rejected, filters.compute_outputs(inputs, norms)
                )

    def _replace_rejected(
        self, inputs: Array, filters: FftFilters, outputs: Array, rejected: Array, new: FftOutputs
    ) -> Array:
        """Replace the rejected outputs with `new` ones, check those and return their thresholds."""
        thresholds = _round_and_compute_thresholds(inputs, filters, new)
        remaining = self._find_rejected(inputs, filters, new.outputs, thresholds, lambda: rejected)
        np.copyto(outputs, new.outputs, where=rejected)
        rejected[...] = False if remaining is None else remaining
        return thresholds

    def _transform_regions(
        self, inputs: Array, filters: FftFilters, outputs: Array, rejected: Array
    ) -> None:
        """Recompute each region that a separate transform makes cheaper and more accurate."""
        mask, weights = rejected.any((0, 1, 2)), filters.weights
        error_scale = np.abs(weights).sum() * compute_peaks(inputs).max()
        regions = list(_iterate_regions(inputs, weights, mask, mask.size // 8))
        for index, region_inputs, region_weights in regions:
            direct_cost = rejected[index].size * region_weights[0, 0].size
            if (
                direct_cost <= 4 * _estimate_transform_cost(region_inputs, region_weights)
                or 2 * region_inputs.size > inputs.size
            ):
                continue
            l1_norm, peak = np.abs(region_weights).sum(), compute_peaks(region_inputs).max()
            if _MIN_ERROR_REDUCTION * l1_norm * peak < error_scale:
                lengths = tuple(map(round_up_to_fast_length, region_inputs.shape[3:]))
                region_filters = FftFilters(region_weights, get_fft_plan(lengths))
                new = self.correlate(region_inputs.copy(), region_filters, rejected[index].copy)
                np.copyto(outputs[index], new, where=rejected[index])
                rejected[index] = False

    def _try_direct(
        self, inputs: Array, weights: Array, outputs: Array, rejected: Array, transform_count: float
    ) -> bool:
        """Recompute the rejected outputs by direct convolution, unless that costs more than
        `transform_count` transforms. Returns whether no output remains rejected."""
        budget, regions = transform_count * _estimate_transform_cost(inputs, weights), []
        rejected_count = np.count_nonzero(rejected[:, :, 0])
        if not rejected.any() or rejected_count * weights.size > _MAX_CROPPING_SPEEDUP * budget:
            return not rejected.any()
        max_extra_count = _DIRECT_CALL_COST // weights.size
        for region in _iterate_regions(inputs, weights, rejected.any((0, 1, 2)), max_extra_count):
            regions.append(region)
            index, _, region_weights = region
            budget = budget - _DIRECT_CALL_COST - outputs[index][0, 0, 0].size * region_weights.size
            if budget < 0:
                return False
        for index, region_inputs, region_weights in regions:
            direct_outputs = np.empty(outputs[index].shape, outputs.dtype)
            self.compute_direct(region_inputs, region_weights, direct_outputs)
            # The region's accepted outputs may depend on large inputs that have been removed.
            np.copyto(outputs[index], direct_outputs, where=rejected[index])
        rejected[...] = False
        return True

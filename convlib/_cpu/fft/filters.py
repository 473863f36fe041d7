"""FFT outputs with a bound on their error. The array layouts are those of transforms.py.

docs/error-bounds.md explains the bounds.
"""

from copy import copy
from functools import partial
from math import log2, prod
from typing import NamedTuple

import numpy as np

from ..._common.aliases import Array
from ..._common.properties import cached_property
from ..._fft.error_check import (
    CPU_ERROR_COEFFICIENT,
    CPU_FLOAT32_NORM_FACTOR,
    CPU_MAX_FLOAT32_COUNT,
    CPU_MAX_SAFE_EXPONENT,
    FIXED_POINT_BITS,
)
from .transforms import FftPlan, crop, get_output_sizes

_MIN_SAFE_MAGNITUDE, _MAX_SAFE_MAGNITUDE = 2.0**-CPU_MAX_SAFE_EXPONENT, 2.0**CPU_MAX_SAFE_EXPONENT
_FIXED_POINT_RANGE = 2.0 ** (FIXED_POINT_BITS + 1)  # `compute_quanta` may return half the quantum.


def _get_spatial_axes(array: Array) -> tuple[int, ...]:
    return tuple(range(3, array.ndim))


def compute_peaks(array: Array) -> Array:
    """The maximum magnitude over the spatial axes. NaN propagates."""
    axes = _get_spatial_axes(array)
    return np.maximum(array.max(axes), -array.min(axes))


def _round_up_to_power_of_two(values: Array) -> Array:
    fractions, exponents = np.frexp(values)
    return np.ldexp(1.0, exponents - (fractions == 0.5))


def compute_quanta(array: Array) -> Array:
    """For each index of the first two axes, the largest power of two that divides every value.

    The result may be half of that if a value is itself a power of two.
    """
    bits = array.view(f"u{array.itemsize}")
    lowest_bits = bits - 1
    lowest_bits &= bits
    # Subtracting a value with its lowest bit cleared gives that bit. For a power of two the cleared
    # bit is in the exponent, and the difference is at least half of the value.
    differences = lowest_bits.view(array.dtype)
    np.subtract(array, differences, out=differences)
    np.abs(differences, out=differences)
    lowest_bits -= 1  # Zero wraps to the largest integer, so the minimum ignores it.
    minima = lowest_bits.min((2, *_get_spatial_axes(array))) + 1
    return _round_up_to_power_of_two(minima.view(array.dtype).astype(float))


def expand_like(values: Array, array: Array) -> Array:
    """`values` with trailing unit axes, so that it broadcasts against `array`."""
    return values.reshape(values.shape + (1,) * (array.ndim - values.ndim))


def round_to_quanta(array: Array, quanta: Array, out: Array | None = None) -> Array:
    quanta = expand_like(quanta.astype(array.dtype), array)
    result = np.divide(array, quanta, out=out)
    np.rint(result, out=result)
    result *= quanta
    return result


class ChannelNorms(NamedTuple):
    """The norms of each channel of an operand. They are zero only for an all-zero channel."""

    peak: Array  # the maximum magnitude
    # NaN if the squares may overflow. None for float32, which needs no tight error bound.
    l2: Array | None


def compute_norms(array: Array) -> ChannelNorms:
    peak, axes = compute_peaks(array), list(range(array.ndim))
    if array.itemsize == 4:
        return ChannelNorms(peak.astype(float), None)
    l2 = np.sqrt(np.einsum(array, axes, array, axes, axes[:3]))
    # Each element whose square underflows is missing from `l2`, and is below this magnitude.
    underflow = np.where(peak < _MAX_SAFE_MAGNITUDE, _MIN_SAFE_MAGNITUDE * (peak > 0), np.nan)
    return ChannelNorms(peak, l2 + underflow * prod(array.shape[3:]))


class FftOutputs(NamedTuple):
    outputs: Array  # before the error check
    error_bounds: Array  # (segment, group, filter)


class FftFilters:
    """Finite float64 weights, with their spectrum under `fft_plan` and their statistics."""

    def __init__(self, weights: Array, fft_plan: FftPlan) -> None:
        self.weights, self.fft_plan = weights, fft_plan
        self.spectrum = fft_plan.transform_weights(weights)
        self.norms = compute_norms(weights)

    @cached_property
    def has_negative(self) -> bool:
        return bool(self.weights.min() < 0)

    @cached_property
    def _max_gains(self) -> Array:
        """An upper bound on the frequency response of each channel of each filter."""
        return compute_peaks(self.spectrum.view(float)) * 2**0.5

    @cached_property
    def _l1_norms(self) -> Array:
        return np.abs(self.weights).sum(_get_spatial_axes(self.weights))

    @cached_property
    def _absolute_filters(self) -> "FftFilters":
        return FftFilters(np.abs(self.weights), self.fft_plan)

    def select_groups(self, groups: slice) -> "FftFilters":
        if len(self.weights[groups]) == len(self.weights):
            return self
        selection = copy(self)
        vars(selection).clear()  # The cached properties cover all groups.
        selection.weights, selection.fft_plan = self.weights[groups], self.fft_plan
        selection.spectrum = self.spectrum[groups]
        selection.norms = compute_norms(selection.weights)
        return selection

    @cached_property
    def fixed_point_quanta(self) -> Array | None:
        """The quantum of each fixed-point filter and zero for the others, or None if none is."""
        peaks = self.norms.peak.max(2)
        # The quantum of a sample is at least that of the whole filter, so the first iteration
        # rejects most weights cheaply.
        for weights in (crop(self.weights, [8] * (self.weights.ndim - 3)), self.weights):
            quanta = compute_quanta(weights)
            is_zero = ~weights.any((2, *_get_spatial_axes(weights)))
            is_fixed_point = ((peaks <= _FIXED_POINT_RANGE * quanta) | is_zero) & (peaks > 0)
            if not is_fixed_point.any():
                return None
        return quanta * is_fixed_point

    def correlate_signs(self, inputs: Array, weights: Array) -> Array:
        """Correlate other operands, which hold only -1, 0 and 1, with an error below 0.5."""
        dtype = np.float32 if weights[0, 0].size <= CPU_MAX_FLOAT32_COUNT else float
        spectrum = self.fft_plan.transform_weights(weights, dtype)
        return self.fft_plan.correlate(inputs, spectrum, get_output_sizes(inputs, weights))

    def compute_outputs(self, inputs: Array, norms: ChannelNorms) -> FftOutputs:
        """Correlate `inputs`, which have those `norms`, with the filters.

        An FFT's error follows the largest value in either the signal or the frequency domain, so
        the bound has terms for both.
        """
        sizes, peak = get_output_sizes(inputs, self.weights), norms.peak[:, :, None]
        correlate = partial(self.fft_plan.correlate, inputs, self.spectrum)
        if norms.l2 is None:
            coefficient = CPU_FLOAT32_NORM_FACTOR * CPU_ERROR_COEFFICIENT
            outputs = correlate(sizes).astype(inputs.dtype)
            return FftOutputs(outputs, coefficient * (peak * self._l1_norms).sum(3))
        cyclic_outputs = correlate(self.fft_plan.lengths)
        rms = norms.l2[:, :, None] / prod(self.fft_plan.lengths) ** 0.5
        channel_terms = peak * self.norms.l2 + rms * (self._max_gains + self.norms.l2)
        bounds = CPU_ERROR_COEFFICIENT * (channel_terms.sum(3) + compute_peaks(cyclic_outputs))
        return FftOutputs(crop(cyclic_outputs, sizes), bounds)

    def bound_magnitude_sums(self, inputs: Array) -> Array:
        """A lower bound on each output's S, the sum of the magnitudes of its products."""
        sums, bounds = self._absolute_filters.compute_outputs(np.abs(inputs), compute_norms(inputs))
        sums -= expand_like(bounds, sums)
        return sums

    @cached_property
    def _limbs(self) -> tuple[float, Array, "FftFilters", "FftFilters"]:
        """The ratio of a high limb's quantum to its operand's magnitude, the quanta of the weights'
        high limbs, and the filters of the high and the low limbs.

        The ratio aims to keep the high limbs' error below a quarter of their outputs' quantum.
        """
        reduction_size = self.weights[0, 0].size
        ratio = 2.0 ** -int(-log2(32 * CPU_ERROR_COEFFICIENT * reduction_size) // 2)
        means = np.abs(self.weights).mean((2, *_get_spatial_axes(self.weights)))
        quanta = _round_up_to_power_of_two(means * ratio)
        high = round_to_quanta(self.weights, quanta)
        limbs = [FftFilters(limb, self.fft_plan) for limb in (high, self.weights - high)]
        return ratio, quanta, limbs[0], limbs[1]

    def compute_split_outputs(self, inputs: Array) -> FftOutputs:
        """`compute_outputs` with a far smaller error, for three times the work.

        Each operand is split into a high limb of few bits and a small low limb. The outputs of the
        two high limbs are rounded to their quantum, which makes them exact.
        """
        ratio, weight_quanta, high_filters, low_filters = self._limbs
        quanta = _round_up_to_power_of_two(compute_peaks(inputs).max(2) * ratio)
        limb = round_to_quanta(inputs, quanta)
        outputs, bounds = high_filters.compute_outputs(limb, compute_norms(limb))
        quanta = quanta[:, :, None] * weight_quanta
        round_to_quanta(outputs, quanta, out=outputs)
        bounds = np.where(bounds <= quanta / 4, 0, bounds + quanta)
        # Add the high inputs times the low weights, and then the low inputs times all weights.
        for filters in (low_filters, self):
            if limb.any():
                correction = filters.compute_outputs(limb, compute_norms(limb))
                outputs += correction.outputs
                bounds += correction.error_bounds
                del correction
            np.subtract(inputs, limb, out=limb)
        return FftOutputs(outputs, bounds)

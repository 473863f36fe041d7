"""The correlation of segments with filters through `numpy.fft`, in float64.

    inputs   (segment, group, channel, *lengths), in float32 or float64
    weights  (group, filter, channel, *taps)
    outputs  (segment, group, filter, *(lengths - taps + 1))

For float32 data, float64 transforms take 1.5 times as long and extend the dynamic range of the
accurate outputs by a factor of 2**29.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import isqrt, prod
from typing import Literal

import numpy as np
import numpy.fft  # NumPy would import it on first use, which a fork or a MemoryError may interrupt.

from ..._common.aliases import Array, Shape
from ..._fft.segments import round_up_length

# Transform lengths with small prime factors. Adjacent ones differ by about a sixteenth.
FAST_LENGTHS = sorted(
    {odd << shift for odd, shift in product((1, 3, 5, 9, 15, 25, 27, 45), range(2, 40))} | {1}
)
# NumPy vectorises across rows, so the four-step FFT halves the time of longer 1-D transforms.
MAX_SINGLE_ROW_LENGTH = 32768
# NumPy transforms float32 data in float32 only if the call has a `norm`.
_NORMALIZATIONS: dict[type, Literal["ortho"] | None] = {float: None, np.float32: "ortho"}


def round_up_to_fast_length(min_length: int) -> int:
    return round_up_length(FAST_LENGTHS, min_length)


def crop(array: Array, sizes: Sequence[int]) -> Array:
    """A view of the first `sizes` elements along the trailing axes."""
    return array[(..., *map(slice, sizes))]


def _find_largest_divisor(number: int, max_divisor: int) -> int:
    return next(divisor for divisor in range(max_divisor, 0, -1) if number % divisor == 0)


def _multiply_spectra(inputs: Array, weights: Array) -> Array:
    """The products of two spectra, summed pairwise over the channels. `inputs` is overwritten."""
    results, filter_count = [], weights.shape[1]
    for index in range(filter_count):
        out = inputs if index == filter_count - 1 else None
        terms = np.multiply(inputs, weights[:, index], out=out)
        while half := (count := terms.shape[2]) // 2:
            terms[:, :, :half] += terms[:, :, count - half :]
            terms = terms[:, :, : count - half]
        results.append(terms.copy() if filter_count > 1 and inputs.shape[2] > 1 else terms)
    return np.concatenate(results, 2) if filter_count > 1 else results[0]


class FftPlan:
    """Cyclic correlation with the periods `lengths`.

    If an input is longer than a period, its excess elements must be zeros, and so must its first
    elements, which the cyclic transform reads instead.

    A single long axis is reshaped into rows for the four-step FFT (Bailey, "FFTs in External or
    Hierarchical Memory", 1990). Its spectrum stays in that order, since it is only multiplied.
    """

    def __init__(self, lengths: Shape) -> None:
        self.lengths = self.shape = lengths
        axes = [axis for axis in range(-len(lengths), 0) if lengths[axis] > 1] or [-1]
        self.twiddles: list[Array] = []  # empty unless this is a four-step FFT
        if len(axes) == 1 and (size := prod(lengths)) > MAX_SINGLE_ROW_LENGTH:
            row_count = _find_largest_divisor(size, isqrt(size) // 6)
            row_length = size // row_count
            self.shape, axes = (row_count, row_length), [-1, -2]
            inner_length = _find_largest_divisor(row_length, isqrt(row_length))
            # The twiddle factor of a row and a column is a product of entries of two small tables.
            outer_columns = np.arange(0, row_length, inner_length)[:, None]
            for columns in (outer_columns, np.arange(inner_length)):
                revolutions = np.arange(row_count // 2 + 1)[:, None, None] * columns / size
                self.twiddles.append(np.exp(-2j * np.pi * revolutions))
        *self.complex_axes, self.real_axis = axes

    def _apply_twiddles(self, spectrum: Array, twiddles: list[Array]) -> None:
        for table in twiddles:
            view = spectrum.reshape(*spectrum.shape[:-1], -1, twiddles[1].shape[-1])
            view *= table

    def _transform_forward(self, array: Array, dtype: type) -> Array:
        """The spectrum of `array`, padded with zeros here: NumPy's padding is not vectorised."""
        array, axis, norm = crop(array, self.lengths), self.real_axis, _NORMALIZATIONS[dtype]
        leading, sizes = array.shape[:3], list(array.shape[3:])
        lengths = list(self.lengths)
        if not self.twiddles:  # Rows that are all padding need no transform.
            lengths = [*sizes[:axis], lengths[axis], *sizes[axis:][1:]]
        if sizes == lengths:
            array = array.astype(dtype, copy=False)
        else:
            array, unpadded = np.zeros((*leading, *lengths), dtype), array
            crop(array, sizes)[...] = unpadded
        if self.twiddles:
            array = array.reshape(*leading, *self.shape)
        shape, sizes = list(self.shape), list(array.shape[3:])
        shape[axis] = sizes[axis] = shape[axis] // 2 + 1
        allocate = np.empty if sizes == shape else np.zeros
        spectrum: Array = allocate((*leading, *shape), np.promote_types(dtype, np.complex64))
        np.fft.rfft(array, None, axis, norm, crop(spectrum, sizes))
        self._apply_twiddles(spectrum, self.twiddles)
        for axis in reversed(self.complex_axes):
            sizes[axis] = shape[axis]
            np.fft.fft(crop(spectrum, sizes), None, axis, norm, crop(spectrum, sizes))
        return spectrum

    def transform_weights(self, weights: Array, dtype: type = float) -> Array:
        """The conjugate spectrum of `weights`, as `correlate` needs it."""
        spectrum = self._transform_forward(weights, dtype)
        if _NORMALIZATIONS[dtype]:
            spectrum *= prod(self.lengths) ** 0.5
        return np.conjugate(spectrum, out=spectrum)

    def correlate(self, inputs: Array, weight_spectrum: Array, sizes: Sequence[int]) -> Array:
        """The first `sizes` outputs along each axis, in the precision of `weight_spectrum`."""
        dtype = float if weight_spectrum.dtype == complex else np.float32
        norm = _NORMALIZATIONS[dtype]
        spectrum = _multiply_spectra(self._transform_forward(inputs, dtype), weight_spectrum)
        for axis in self.complex_axes:
            np.fft.ifft(spectrum, None, axis, norm, spectrum)
            if not self.twiddles:
                spectrum = crop(spectrum, [sizes[axis], *spectrum.shape[axis:][1:]])
        self._apply_twiddles(spectrum, [table.conj() for table in self.twiddles])
        outputs = np.fft.irfft(spectrum, self.shape[self.real_axis], self.real_axis, norm)
        if self.twiddles:
            outputs = outputs.reshape(*outputs.shape[:3], *self.lengths)
        return crop(outputs, sizes)


get_fft_plan = lru_cache(16)(FftPlan)


def get_output_sizes(inputs: Array, weights: Array) -> list[int]:
    return [size - taps + 1 for size, taps in zip(inputs.shape[3:], weights.shape[3:], strict=True)]

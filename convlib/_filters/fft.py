"""The FFT convolutions of `signal` on the CPU, with SciPy's kind of error bound.

The error of each output follows the norms of the operands. In addition NaN and infinity stay in
their windows, integer data is exact, and operands without negative values give no negative result.
"""

from functools import partial, reduce
from math import inf, isfinite, log, log2, prod, sqrt
from operator import or_
from typing import NamedTuple

import numpy as np

from .._common.aliases import Array, DType, Shape
from .._common.cache import get_or_create
from .._common.call_key import make_call_key
from .._cpu.device import CPU
from .._fft.error_check import FIXED_POINT_BITS, STAGE_ROUNDINGS
from .._fft.nonfinite import dilate_mask, find_infinite_outputs, store_infinite_outputs
from . import fft_engine
from .fft_plan import FftPlan, plan_fft

_MIN_TAP_COUNT = 128  # Direct sums are faster with fewer taps, or with fewer outputs.
_MAX_CONVOLVED_AXIS_COUNT = 3
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class _Precision(NamedTuple):
    real_dtype: DType
    complex_dtype: DType
    digit_count: int
    # No spectrum overflows or underflows if both operands' largest magnitudes are this near to 1.
    max_magnitude: float


_SINGLE = _Precision(_FLOAT32, np.dtype(np.complex64), 24, 2.0**30)
_DOUBLE = _Precision(_FLOAT64, np.dtype(np.complex128), 53, 2.0**400)


class _Statistics(NamedTuple):
    """`ValueStatistics`, in `_cpu/kernels/fft/params.pxd`."""

    max_magnitude: float
    min_value: float
    square_sum: float
    quantum: float


def _compute_statistics(array: Array) -> _Statistics:
    module = CPU.get_kernel_module(_FLOAT32 if array.dtype.char in "fF" else _FLOAT64)
    statistics = _Statistics(*fft_engine.compute_statistics(module.statistics, array))
    if isfinite(statistics.max_magnitude) and not 1e-30 < statistics.square_sum < inf:
        # The squares have left the range of float32.
        return statistics._replace(square_sum=inf)
    return statistics


def _find_offset(array: Array, statistics: _Statistics) -> complex:
    """The mean of `array` if it holds nine tenths of the energy, and otherwise zero."""
    mean_square = statistics.square_sum / array.size
    if mean_square < 0.4 * statistics.max_magnitude**2:  # Most arrays need no further pass.
        return 0
    mean: complex = array.mean(dtype=np.promote_types(array.dtype, np.float64)).item()
    return mean if abs(mean) ** 2 > 0.9 * min(mean_square, 2 * statistics.max_magnitude**2) else 0


def is_fft_in_scipy(first: Shape, second: Shape, output_size: int) -> bool:
    """Whether `scipy.signal.choose_conv_method` is sure to choose its FFT for these shapes.

    The constants bound those of its three modes.
    """
    smaller_size, larger_size = sorted([prod(first), prod(second)])
    product_count = 0.75 * smaller_size * min(output_size, larger_size)
    full_size = prod([n + m - 1 for n, m in zip(first, second, strict=True)])
    fixed_cost, transform_cost = (4.7e6, 35) if len(first) == 1 else (6500, 0.4)
    return product_count > fixed_cost + transform_cost * full_size * log(full_size)


class FftConvolver(NamedTuple):
    """A convolution of operands with given shapes, of which the second is the filter."""

    starts: Shape  # as `plan_fft` takes them
    shape: Shape
    tap_count: int

    def convolve(self, input: Array, weight: Array, dtype: DType) -> Array | None:
        """None if the guarantees need direct sums."""
        statistics = _compute_statistics(input), _compute_statistics(weight)
        magnitudes = statistics[0].max_magnitude, statistics[1].max_magnitude
        if not (isfinite(magnitudes[0]) and isfinite(magnitudes[1])):
            if dtype.kind == "c":
                return None
            return self._convolve_nonfinite(input, weight, dtype, magnitudes)
        if 0 in magnitudes:
            return np.zeros(self.shape, dtype)
        has_integers = input.dtype.kind in "iu" or weight.dtype.kind in "iu"
        if has_integers and prod(magnitudes) * weight.size >= 2**52:
            return None  # SciPy's `convolve` does not transform these either.
        quantum = statistics[0].quantum * statistics[1].quantum
        # An output must be exact if its products' magnitudes sum to under 2**digits of these.
        exact_quantum = statistics[0].quantum * self._find_filter_quantum(weight, statistics[1])
        is_single = input.dtype.char in "efF" and weight.dtype.char in "efF"
        output = CPU.empty(self.shape, dtype, False)
        is_signed = dtype.kind == "c" or statistics[0].min_value < 0 or statistics[1].min_value < 0
        for precision in (_SINGLE, _DOUBLE) if dtype.char in "efF" else (_DOUBLE,):
            if max(*magnitudes, 1 / min(magnitudes)) > precision.max_magnitude:
                continue
            plan = self._get_plan(input, weight, output, precision)
            error = _bound_error(plan, precision, *statistics)
            is_exact = error < quantum / 4
            if not is_exact and dtype.kind in "biu":
                return None
            if is_exact or precision is _DOUBLE or (is_single and not exact_quantum):
                offset = 0 if is_exact or dtype.itemsize < 4 else _find_offset(input, statistics[0])
                if offset:
                    self._convolve_centered(input, offset, weight, output, precision)
                    if not is_signed:
                        np.maximum(output, 0, out=output)
                else:
                    plan.run(input, weight, output, quantum * is_exact, -inf if is_signed else 0)
                if is_exact or not exact_quantum:
                    return output
                digit_count = (_SINGLE if dtype.char in "efF" else _DOUBLE).digit_count
                min_magnitude = np.abs(output.view(output.real.dtype)).min()
                if float(min_magnitude) > 2 * (exact_quantum * 2**digit_count + error):
                    return output
        return None

    def _convolve_centered(
        self, input: Array, offset: complex, weight: Array, output: Array, precision: _Precision
    ) -> None:
        """Transform ``input - offset``, and add `offset` times each output's sum of weights.

        An offset puts the input's energy in a few frequencies. The error would then be that of a
        few values of the weight's spectrum, which by chance can be several times SciPy's.
        """
        dtype = precision.complex_dtype if input.dtype.kind == "c" else precision.real_dtype
        rounded_offset = dtype.type(offset)
        centered = np.subtract(input, rounded_offset, dtype=dtype)
        plan = self._get_plan(centered, weight, output, precision)
        plan.run(centered, weight, output, 0, -inf)
        sums, repeats = self._sum_weights(weight, input.shape)
        sums = (sums * rounded_offset).astype(output.dtype)
        for axis in reversed(repeats):
            sums = sums.repeat(repeats[axis], axis)
        output += sums

    def _sum_weights(self, weight: Array, input_shape: Shape) -> tuple[Array, dict[int, Array]]:
        """The sum of the weights that each output applies to the input, run-length encoded.

        The dictionary gives the length of each run, by convolved axis.
        """
        weight = weight.astype(np.promote_types(weight.dtype, np.float64))
        # Adding this rounds each weight to a quantum in which all prefix sums are exact.
        bias = 8 * abs(weight).sum() * (1 + 1j if weight.dtype.kind == "c" else 1)
        high_parts = (weight + bias) - bias
        sums, repeats = np.stack([high_parts, weight - high_parts], -1), {}
        for axis, start in enumerate(self.starts):
            if start >= 0:
                stops = np.arange(start + 1, start + 1 + self.shape[axis])
                begins, ends = np.clip([stops - input_shape[axis], stops], 0, weight.shape[axis])
                firsts = np.flatnonzero(np.diff(begins + ends, prepend=-1))
                repeats[axis] = np.diff(firsts, append=len(ends))
                sums = np.insert(sums.cumsum(axis), 0, 0, axis)
                sums = sums.take(ends[firsts], axis) - sums.take(begins[firsts], axis)
        return sums[..., 0] + sums[..., 1], repeats

    def _get_plan(
        self, input: Array, weight: Array, output: Array, precision: _Precision
    ) -> FftPlan:
        is_complex = output.dtype.kind == "c"
        dtype = precision.complex_dtype if is_complex else precision.real_dtype
        key = make_call_key(plan_fft, (input, weight, output), (self.starts, dtype.char))
        return get_or_create(key, plan_fft, self.starts, input, weight, output, dtype)

    def _find_filter_quantum(self, weight: Array, statistics: _Statistics) -> float:
        """The largest quantum of any fixed-point filter in `weight`, or zero if there is none."""
        all_statistics = [statistics]
        if weight.size > self.tap_count:
            filters = weight.transpose(np.argsort(np.greater_equal(self.starts, 0), stable=True))
            all_statistics = list(map(_compute_statistics, filters.reshape(-1, self.tap_count)))
        quanta = [
            each.quantum
            for each in all_statistics
            if 0 < each.max_magnitude <= 2**FIXED_POINT_BITS * each.quantum
        ]
        return max(quanta, default=0.0)

    def _convolve_nonfinite(
        self, input: Array, weight: Array, dtype: DType, magnitudes: tuple[float, float]
    ) -> Array | None:
        """Convolve the finite elements, and then mark the outputs that the others reach."""
        operands, masks = [input, weight], []
        for index, (operand, other) in enumerate([(input, weight), (weight, input)]):
            if not isfinite(magnitudes[index]):
                operands[index] = operand.copy()
                np.copyto(operands[index], 0, where=~np.isfinite(operand))
                find_outputs = partial(self._find_window_outputs, other_shape=other.shape)
                convolve = partial(self._convolve_signs, is_swapped=bool(index))
                masks.append(find_infinite_outputs(operand, other, find_outputs, convolve))
        output = self.convolve(operands[0], operands[1], dtype)
        if output is not None:
            store_infinite_outputs(
                output, *[reduce(or_, each) for each in zip(*masks, strict=True)]
            )
        return output

    def _find_window_outputs(self, mask: Array, other_shape: Shape) -> Array:
        """The outputs that read a true element of `mask`, which has one operand's shape."""
        padding, crops, window_shape = [], [], []
        for axis, start in enumerate(self.starts):
            window_size = 1 if start < 0 else other_shape[axis]
            begin = 0 if start < 0 else start - window_size + 1
            end = mask.shape[axis] if start < 0 else start + self.shape[axis]
            padding.append((max(-begin, 0), max(end - mask.shape[axis], 0)))
            crops.append(slice(max(begin, 0), end))
            window_shape.append(window_size)
        return dilate_mask(np.pad(mask[tuple(crops)], padding), tuple(window_shape))

    def _convolve_signs(self, first: Array, second: Array, is_swapped: bool) -> Array:
        """The exact convolution of operands that hold only -1, 0 and 1."""
        input, weight = (second, first) if is_swapped else (first, second)
        return self.convolve(input, weight, _FLOAT32 if self.tap_count < 2**22 else _FLOAT64)


def _bound_error(
    plan: FftPlan, precision: _Precision, input: _Statistics, weight: _Statistics
) -> float:
    """The worst-case error of any output: see docs/error-bounds.md."""
    square_sums = [
        min(each.square_sum, 2 * plan.segment_size * each.max_magnitude**2)
        for each in (input, weight)
    ]
    rounding_count = STAGE_ROUNDINGS * (log2(plan.segment_size) + 3)
    return (
        rounding_count * 2.0**-precision.digit_count * sqrt(square_sums[0]) * sqrt(square_sums[1])
    )


def make_fft_convolver(
    starts: Shape, weight_shape: Shape, output_shape: Shape
) -> FftConvolver | None:
    """Return None if direct sums are faster, or if too many axes are convolved."""
    convolved = [axis for axis, start in enumerate(starts) if start >= 0]
    tap_count, output_count = (
        prod([shape[axis] for axis in convolved]) for shape in (weight_shape, output_shape)
    )
    if min(tap_count, output_count) < _MIN_TAP_COUNT or len(convolved) > _MAX_CONVOLVED_AXIS_COUNT:
        return None
    return FftConvolver(starts, output_shape, tap_count)

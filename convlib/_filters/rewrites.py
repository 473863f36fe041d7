"""Plans a filter: on a tiled or fused engine if one supports it, and otherwise as simpler filters.

The source and destination must be aligned, in native byte order, not empty and not overlapping, and
their device must be current.
"""

from collections.abc import Callable
from functools import partial
from math import inf, isfinite, nan, prod
from typing import TypeAlias

import numpy as np

from .._common.aliases import Array, DType, Shape
from .._common.device import Device
from .._common.geometry import Axis
from .._common.headers import list_boundary_runs
from .._common.integers import compute_balanced_block_size
from .._cpu.device import CPU
from .._cuda import Cuda
from .._cuda.separable import plan_separable
from ..errors import ShapeError
from .convolutions import MAX_SPATIAL_RANK, Correlation
from .differences import is_antisymmetric
from .filter import Combination, Filter, cast_weights, fits_float32, promote_if_complex
from .integers import correlate_digits, get_max_magnitude
from .program import make_tiled_weights

FilterFunction: TypeAlias = Callable[[Array, Array], None]  # called with the source and destination

_FLOAT32 = np.dtype(np.float32)
# With more taps, the tiled engine's tables take longer to build than to run.
_MAX_DIRECT_TAPS = 8192
# A plan may hold each weight in its key, in two float64 arrays and in a table of the tiled engine.
_PLAN_BYTES_PER_WEIGHT = 96
# The size of a slab's temporary, unless it then has fewer planes than the filter has taps.
_SLAB_BYTES = 16 << 20
# The bound on an accumulator's rounding error relative to sum(abs(x * w)), by its size in bytes.
_ACCUMULATOR_ERROR_BOUNDS = {4: 1e-5, 8: 2e-11}


class PreparedFilter:
    """The part of a plan that depends on the weights and dtypes, and not on sizes or strides.

    `filter` must have its precision resolved. The sizes of its axes are not read.
    """

    def __init__(
        self, device: Device, filter: Filter, source_dtype: DType, destination_dtype: DType
    ) -> None:
        self.device, self.filter, self.dtype = device, filter, destination_dtype
        factor, *other_factors = factors = filter.factors
        self.nbytes = _PLAN_BYTES_PER_WEIGHT * sum([factor.size for factor in factors])
        is_single_factor = not other_factors and filter.combination is Combination.SUM
        is_identity = (
            is_single_factor and isinstance(factor, np.ndarray) and factor.size == 1 and factor == 1
        )
        self.is_copy = is_identity and source_dtype == destination_dtype
        self.tiled_weights = None
        if device is CPU and destination_dtype.kind != "c":
            self.tiled_weights = make_tiled_weights(filter, source_dtype, destination_dtype)

    def plan_arrays(
        self, axes: tuple[Axis, ...], source: Array, destination: Array
    ) -> FilterFunction:
        """Returns a function that filters arrays of these shapes and strides along `axes`."""
        device, filter = self.device, self.filter
        if self.is_copy:
            return device.copy
        run: FilterFunction | None = None
        if self.tiled_weights:
            run = self.tiled_weights.bind_arrays(axes, source, destination)
        if run is None:
            untiled_filter = filter._replace(axes=axes, max_exact_input=None)
            run = _plan_untiled_filter(device, untiled_filter, source, destination)
        if filter.max_exact_input is None:
            return run
        return partial(_run_with_range_check, device, filter._replace(axes=axes), run)


def plan_filter(
    device: Device, filter: Filter, source: Array, destination: Array
) -> FilterFunction:
    """Returns a function that applies `filter` to arrays of these shapes, strides and dtypes."""
    prepared = PreparedFilter(device, filter, source.dtype, destination.dtype)
    return prepared.plan_arrays(filter.axes, source, destination)


def _plan_untiled_filter(
    device: Device, filter: Filter, source: Array, destination: Array
) -> FilterFunction:
    if isinstance(device, Cuda) and (
        fused := _plan_gpu_separable(device, filter, source, destination)
    ):
        return fused
    rewrite = _choose_rewrite(device, filter, source, destination)
    if rewrite is not None:
        return partial(_run_without_warnings, rewrite, device, filter)
    correlate = _plan_convolution(device, filter, source, destination)
    # In float64, direct convolution can have over twice the error of SciPy's FFT.
    is_direct = (
        device is CPU and destination.dtype.char == "d" and correlate.kernel.algorithm != "fft"
    )
    if is_direct:
        weights = make_tiled_weights(filter, source.dtype, destination.dtype, _MAX_DIRECT_TAPS)
        if weights and (tiled := weights.bind_arrays(filter.axes, source, destination)):
            return tiled
    return lambda source, destination: correlate(source, destination[None])


def _plan_gpu_separable(
    device: Cuda, filter: Filter, source: Array, destination: Array
) -> FilterFunction | None:
    """Returns None unless the filter is real and each of its factors is 1-D."""
    if destination.dtype.kind in "bc" or filter.combination is Combination.SKIP_NAN:
        return None
    if any(axis.taps == 1 and axis[:6] != Axis(axis.size, axis.size)[:6] for axis in filter.axes):
        return None
    for factor in filter.factors:
        is_1d = (
            1 < factor.size == filter.axes[int(np.argmax(factor.shape))].taps == max(factor.shape)
        )
        if not is_1d or (filter.skips_zero_weights and not factor.all()):
            return None
    terms = [
        {int(np.argmax(factor.shape)): factor.ravel() for factor in term} for term in filter.terms
    ]
    return plan_separable(
        device.xp, device.compile_launch, filter.axes, terms, source, destination, filter.fill.real,
        filter.combination is Combination.MAGNITUDE, filter.is_smoothing or not filter.fill,
    )  # fmt: skip


def _plan_convolution(
    device: Device, filter: Filter, source: Array, destination: Array
) -> Correlation:
    (factor,), fill = filter.factors, filter.fill.real

    def plan_correlation(
        weights: Array, compute_dtype: DType, algorithm: str | None = None
    ) -> Correlation:
        dtype = promote_if_complex(compute_dtype, source, weights)
        options = (dtype, filter.precision, fill, algorithm)
        return Correlation(device, filter.axes, source, weights[None], destination[None], *options)

    correlate = plan_correlation(factor, filter.compute_dtype)
    is_float32 = destination.dtype.char in "fF" and fits_float32(source.dtype)
    if device is CPU and is_float32 and correlate.kernel.algorithm == "fft":
        # The CPU's FFT transforms float32 operands in float64 too, and checks them far faster.
        float32_factor = cast_weights(factor, _FLOAT32)
        float32_fill = cast_weights(np.array(fill), _FLOAT32).item()
        if (float32_factor == factor).all() and float32_fill == fill:
            float32_correlate = plan_correlation(float32_factor, _FLOAT32, "fft")
            return float32_correlate if float32_correlate.kernel.algorithm == "fft" else correlate
    return correlate


def _choose_rewrite(
    device: Device, filter: Filter, source: Array, destination: Array
) -> Callable[..., None] | None:
    """Returns the function that reduces `filter` to simpler ones, or None for one convolution."""
    factor = filter.factors[0]
    if filter.combination is Combination.SKIP_NAN:
        return _apply_skipping_nan
    if len(filter.terms) > 1 or filter.combination is Combination.MAGNITUDE:
        return _apply_by_term
    is_complex = source.dtype.kind == factor.dtype.kind == "c"
    if destination.dtype.kind == "c" and (
        not is_complex or filter.fill or filter.skips_zero_weights
    ):
        return _apply_by_complex_part
    if is_complex and filter.must_cancel and is_antisymmetric(factor):
        return _apply_by_complex_part
    if device is CPU and len(filter.factors) > 2 and all(f.size > 1 for f in filter.factors):
        return _apply_by_slab
    if len(filter.factors) > 1:
        return _apply_by_factor
    if sum(axis.taps > 1 for axis in filter.axes) > MAX_SPATIAL_RANK:
        return _apply_by_tap
    is_finite = source.dtype.kind in "biu" and isfinite(filter.fill.real)
    if filter.skips_zero_weights and not is_finite and not factor.all():
        return _apply_skipping_zero_weights
    is_converted = destination.dtype.kind in "iu" or destination.dtype.char in "fF"
    accumulator_dtype = promote_if_complex(filter.compute_dtype, source, factor)
    if not is_converted and destination.dtype != accumulator_dtype:
        return _apply_via_temporary
    return None


def _run_without_warnings(rewrite: Callable[..., None], *arguments: object) -> None:
    with np.errstate(all="ignore"):
        rewrite(*arguments)


def _run_with_range_check(
    device: Device, filter: Filter, run: FilterFunction, source: Array, destination: Array
) -> None:
    max_magnitude = get_max_magnitude(source, int(filter.fill.real))
    if filter.max_exact_input is None or max_magnitude <= filter.max_exact_input:
        run(source, destination)
    elif filter.integer_weights is not None:
        _apply_by_digit(device, filter, source, destination)
    else:
        raise ShapeError(
            f"an integer result would not be exact: under these weights, values up to "
            f"{max_magnitude} could sum to more than 2**53. Cast the input to float64 for a "
            "rounded result"
        )


def _apply_by_digit(device: Device, filter: Filter, source: Array, destination: Array) -> None:
    def correlate(digits: Array, weights: Array, fill: int) -> Array:
        outputs = device.empty(filter.shape, np.dtype(np.int64), False)
        _apply_filter(
            device, Filter(filter.axes, ((weights.astype(np.float64),),), fill), digits, outputs
        )
        return outputs

    operands = source, filter.integer_weights, int(filter.fill.real)
    destination[...] = correlate_digits(device.xp, correlate, *operands, destination.dtype)


def _apply_filter(device: Device, filter: Filter, source: Array, destination: Array) -> None:
    plan_filter(device, filter, source, destination)(source, destination)


def _compute_outputs(device: Device, filter: Filter, source: Array) -> Array:
    """Returns the output of `filter` as a new array of its compute dtype."""
    outputs = device.empty(
        filter.shape, promote_if_complex(filter.compute_dtype, source, *filter.factors), False
    )
    _apply_filter(device, filter, source, outputs)
    return outputs


def _store_outputs(device: Device, outputs: Array, destination: Array) -> None:
    if destination.dtype.kind in "iu":  # An identity convolution rounds and saturates.
        axes = tuple([Axis(size, size) for size in outputs.shape])
        unit_factor = np.ones((1,) * outputs.ndim, outputs.dtype)
        identity = Filter(axes, ((unit_factor,),), compute_dtype=outputs.dtype)
        _apply_filter(device, identity, outputs, destination)
    else:
        destination[...] = outputs != 0 if destination.dtype.kind == "b" else outputs


def _apply_via_temporary(device: Device, filter: Filter, source: Array, destination: Array) -> None:
    _store_outputs(device, _compute_outputs(device, filter, source), destination)


def _apply_skipping_nan(device: Device, filter: Filter, source: Array, destination: Array) -> None:
    """Filters the non-NaN inputs, and rescales each output by the weight that those inputs had."""
    xp, unscaled = device.xp, filter.with_factors(*filter.factors)
    is_valid, is_fill_valid = source == source, filter.fill == filter.fill
    inputs = xp.where(is_valid, source, xp.zeros((), source.dtype))
    outputs = _compute_outputs(
        device, unscaled._replace(fill=filter.fill if is_fill_valid else 0), inputs
    )
    valid_weight = _compute_outputs(device, unscaled._replace(fill=float(is_fill_valid)), is_valid)
    has_weight = valid_weight != 0
    if filter.weight_epsilon:  # Weights of both signs may cancel to a rounding error.
        magnitudes = filter.with_factors(*map(abs, filter.factors))._replace(
            fill=float(is_fill_valid)
        )
        tolerance = max(
            filter.weight_epsilon, _ACCUMULATOR_ERROR_BOUNDS[filter.compute_dtype.itemsize]
        )
        has_weight = abs(valid_weight) > tolerance * _compute_outputs(device, magnitudes, is_valid)
    outputs /= xp.where(has_weight, valid_weight, xp.full((), nan, valid_weight.dtype))
    outputs *= filter.gain if outputs.dtype.kind == "c" else filter.gain.real
    _store_outputs(device, outputs, destination)


def _apply_by_term(device: Device, filter: Filter, source: Array, destination: Array) -> None:
    total, is_magnitude = None, filter.combination is Combination.MAGNITUDE
    for term in filter.terms:
        outputs = _compute_outputs(device, filter.with_factors(*term), source)
        if is_magnitude:
            outputs *= outputs
        if total is not None:
            outputs += total
        total = outputs
    _store_outputs(device, device.xp.sqrt(total) if is_magnitude else total, destination)


def _apply_by_complex_part(
    device: Device, filter: Filter, source: Array, destination: Array
) -> None:
    """Computes a complex output with real filters. A complex filter has a single factor."""
    factor, fill = filter.factors[0], filter.fill
    real_filter = filter.with_factors(*[factor.real for factor in filter.factors])
    real_fill_filter = real_filter._replace(fill=fill.real)
    imaginary_fill_filter = real_filter._replace(fill=fill.imag)
    if source.dtype.kind == factor.dtype.kind == "c":
        real_outputs = _compute_outputs(device, real_fill_filter, source.real)
        imaginary_outputs = _compute_outputs(device, imaginary_fill_filter, source.imag)
        real_outputs -= _compute_outputs(
            device, imaginary_fill_filter.with_factors(factor.imag), source.imag
        )
        imaginary_outputs += _compute_outputs(
            device, real_fill_filter.with_factors(factor.imag), source.real
        )
        destination.real[...], destination.imag[...] = real_outputs, imaginary_outputs
        return
    _apply_filter(device, real_fill_filter, source.real, destination.real)
    if source.dtype.kind == "c":
        _apply_filter(device, imaginary_fill_filter, source.imag, destination.imag)
    elif factor.dtype.kind == "c":
        _apply_filter(device, real_fill_filter.with_factors(factor.imag), source, destination.imag)
    else:
        destination.imag[...] = 0


def _order_factors(filter: Filter) -> list[Array]:
    """Without a fill value, the factors commute. Differences then go first, so that they read the
    unrounded input."""
    factors = filter.factors
    return factors if filter.fill else sorted(factors, key=is_antisymmetric, reverse=True)


def _select_factors(filter: Filter, factors: list[Array], shape: Shape) -> Filter:
    """Returns the filter that applies only `factors`, to an input of `shape`."""
    axes = [
        axis if any(factor.shape[a] > 1 for factor in factors) else Axis(size, size)
        for a, (axis, size) in enumerate(zip(filter.axes, shape, strict=True))
    ]
    return filter.with_factors(*factors)._replace(axes=tuple(axes))


def _apply_by_factor(device: Device, filter: Filter, source: Array, destination: Array) -> None:
    *factors, last_factor = _order_factors(filter)
    for factor in factors:
        source = _compute_outputs(device, _select_factors(filter, [factor], source.shape), source)
    _apply_filter(device, _select_factors(filter, [last_factor], source.shape), source, destination)


def _apply_by_slab(device: Device, filter: Filter, source: Array, destination: Array) -> None:
    """Applies the first factor to one slab of its axis at a time, and the others to that slab. No
    product is computed twice, and the temporary has the size of a slab."""
    first_factor, *other_factors = _order_factors(filter)
    first_filter = _select_factors(filter, [first_factor], source.shape)
    axis_index = int(np.argmax(first_factor.shape))
    axes, axis = list(first_filter.axes), first_filter.axes[axis_index]
    plane_bytes = prod(first_filter.shape) // axis.outputs * filter.compute_dtype.itemsize
    max_plane_count = max(axis.taps, _SLAB_BYTES // plane_bytes)
    plane_count = compute_balanced_block_size(axis.outputs, max_plane_count)
    for start in range(0, axis.outputs, plane_count):
        count = min(plane_count, axis.outputs - start)
        axes[axis_index] = axis._replace(outputs=count, pad_before=axis.pad_before - start)
        slab = _compute_outputs(device, first_filter._replace(axes=tuple(axes)), source)
        region = destination[(*[slice(None)] * axis_index, slice(start, start + count))]
        _apply_filter(device, _select_factors(filter, other_factors, slab.shape), slab, region)
        del slab  # The next slab reuses its memory.


def _apply_by_tap(device: Device, filter: Filter, source: Array, destination: Array) -> None:
    """Sums, over the taps of one axis, the filters along the other axes."""
    xp, (factor,) = device.xp, filter.factors
    filtered_axes = [index for index, axis in enumerate(filter.axes) if axis.taps > 1]
    axis_index = min(filtered_axes, key=factor.shape.__getitem__)
    axis, leading_slices = filter.axes[axis_index], (slice(None),) * axis_index
    total = xp.zeros(filter.shape, promote_if_complex(filter.compute_dtype, source, factor))
    for tap in range(axis.taps):
        start, output_offset = tap - axis.pad_before, 0
        weights = factor[(*leading_slices, slice(tap, tap + 1))]
        if filter.skips_zero_weights and not weights.any():
            continue
        for index, direction, length in list_boundary_runs(
            start, start + axis.outputs, axis.size, axis.mode
        ):
            axes = (*filter.axes[:axis_index], Axis(length, length), *filter.axes[axis_index + 1 :])
            tap_filter = filter.with_factors(weights)._replace(axes=axes)
            if index >= 0:
                inputs = source[(*leading_slices, slice(index, None, direction or 1))]
                inputs = inputs[(*leading_slices, slice(length if direction else 1))]
            else:
                inputs = xp.full((), filter.fill.real, total.dtype)
            if index >= 0 or filter.fill:
                inputs = xp.broadcast_to(inputs, [axis.size for axis in axes])
                region = (*leading_slices, slice(output_offset, output_offset + length))
                total[region] += _compute_outputs(device, tap_filter, inputs)
            output_offset += length
    _store_outputs(device, total, destination)


def _apply_skipping_zero_weights(
    device: Device, filter: Filter, source: Array, destination: Array
) -> None:
    """Applies a filter whose zero weights ignore NaN and infinity.

    It filters the finite inputs, and then adds infinity wherever a non-finite input has a non-zero
    weight. NaN counts as an infinity of both signs, whose sum is NaN.
    """
    xp, (factor,), fill = device.xp, filter.factors, filter.fill.real
    unmasked = filter._replace(skips_zero_weights=False)
    finite_mask = xp.isfinite(source)
    if isfinite(fill) and finite_mask.all():
        _apply_filter(device, unmasked, source, destination)
        return
    inputs = xp.where(finite_mask, source, xp.zeros((), source.dtype))
    outputs = _compute_outputs(
        device, unmasked._replace(fill=fill if isfinite(fill) else 0), inputs
    )
    for sign in (1, -1):
        infinity_mask = ~finite_mask & (source != -sign * inf)
        mask_filter = unmasked._replace(fill=float(not isfinite(fill) and fill != -sign * inf))
        for weights, infinity in ((factor > 0, sign * inf), (factor < 0, -sign * inf)):
            count_filter = mask_filter.with_factors(weights.astype(filter.compute_dtype))
            counts = _compute_outputs(device, count_filter, infinity_mask)
            outputs += xp.where(counts > 0, xp.full((), infinity, outputs.dtype), counts)
    _store_outputs(device, outputs, destination)

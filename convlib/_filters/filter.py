"""The description of a filter on an array of any rank, and the choice of its compute dtype."""

from enum import IntEnum
from math import prod
from typing import NamedTuple

import numpy as np

from .._call.operands import get_array_device
from .._common.aliases import Array, DType, Shape
from .._common.device import Device
from .._common.geometry import Axis
from .._cpu.device import CPU
from ..errors import DTypeError
from . import tiled

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_MAX_FIXED_POINT_WEIGHT = 2**16  # the largest weight under the integer exactness guarantee
# Weights count as summing to zero if sum(abs(w)) exceeds abs(sum(w)) by this ratio.
_MAX_CANCELLATION_RATIO = 256
_FLOAT32_RANGE = 2.0**-102, 2.0**127  # The magnitudes x for which x / 2**24 is a normal float32.


class Combination(IntEnum):
    """How the results of a filter's terms are combined into its output."""

    SUM = tiled.combinations["sum"]
    MAGNITUDE = tiled.combinations["magnitude"]  # the square root of the sum of the squared terms
    SKIP_NAN = tiled.combinations["ratio"]  # one term, rescaled by the weight of its non-NaN inputs


class Filter(NamedTuple):
    """A combination of correlations, with one `Axis` for each axis of the array.

    A term is one factor, or several 1-D factors that are applied in sequence. A factor is an array
    of weights with the rank of the input. An axis with one tap is not filtered, but a filter's only
    factor may vary along it, as grouped weights do.
    """

    axes: tuple[Axis, ...]
    terms: tuple[tuple[Array, ...], ...]
    fill: complex = 0.0  # the padding value that every factor reads under Mode.ZEROS
    combination: Combination = Combination.SUM
    is_smoothing: bool = False  # whether each factor's weights sum to one
    is_mean: bool = False  # whether each factor's weights are also equal
    skips_zero_weights: bool = False  # whether a zero weight ignores NaN and infinity
    # Whether antisymmetric 1-D weights of any length must give exactly zero for a constant input.
    must_cancel: bool = False
    # Under SKIP_NAN, the machine epsilon of weights that have both signs. Otherwise zero.
    weight_epsilon: float = 0.0
    # The only factor in its integer dtype, if outputs above 2**53 are computed and not rejected.
    integer_weights: Array = None
    # `resolve_precision` sets the remaining fields.
    compute_dtype: DType = _FLOAT64
    precision: str = "auto"
    # The largest input magnitude for which integer outputs are exact, or None if all are.
    max_exact_input: int | None = None

    @property
    def shape(self) -> Shape:
        return tuple([axis.outputs for axis in self.axes])

    @property
    def factors(self) -> list[Array]:
        return [factor for term in self.terms for factor in term]

    @property
    def gain(self) -> complex:
        """The sum of the first term's weights."""
        complex_factors = [factor.astype(np.complex128) for factor in self.terms[0]]
        return 1 if self.is_smoothing else prod(complex(factor.sum()) for factor in complex_factors)

    def with_factors(self, *factors: Array) -> "Filter":
        """Returns the one-term filter that applies `factors` on the same axes."""
        return self._replace(terms=(factors,), combination=Combination.SUM, weight_epsilon=0.0)


def check_dtype(name: str, dtype: DType) -> None:
    if dtype.kind not in "biu" and dtype.char not in "efdFD" and dtype.name != "bfloat16":
        raise DTypeError(
            f"{name} has dtype {dtype}, but the filters accept booleans, integers, and real or "
            "complex numbers of up to double precision"
        )


def fits_float32(*dtypes: DType) -> bool:
    """Whether float32 represents every value of `dtypes`, or every real and imaginary part."""
    return all(dtype.itemsize <= 2 or dtype.char in "fF" for dtype in dtypes)


def _sums_to_zero(weights: Array) -> bool:
    with np.errstate(all="ignore"):
        weights = weights.astype(np.complex128)
        return bool(abs(weights).sum() > _MAX_CANCELLATION_RATIO * abs(weights.sum()))


def choose_compute_dtype(
    device: Device, source_dtype: DType, destination_dtype: DType, *factors: Array
) -> DType:
    """Returns the real dtype of the accumulators.

    To be as accurate as SciPy, the CPU uses float32 only for 8-bit and 16-bit outputs, and for
    floating-point ones among those only if the source is as narrow. A GPU also uses it for float32
    outputs, unless one of `factors` sums to zero and so must cancel an offset in the input.
    """
    is_narrow = destination_dtype.itemsize <= 2 and (
        source_dtype.itemsize <= 2 or destination_dtype.kind in "iu"
    )
    uses_float32 = fits_float32(source_dtype, destination_dtype) and (
        is_narrow or (device is not CPU and not any(map(_sums_to_zero, factors)))
    )
    return _FLOAT32 if uses_float32 else _FLOAT64


def promote_if_complex(compute_dtype: DType, *arrays: Array) -> DType:
    """Returns `compute_dtype`, or the complex dtype of its precision if any of `arrays` is
    complex."""
    is_complex = any(array.dtype.kind == "c" for array in arrays)
    return np.promote_types(compute_dtype, np.complex64) if is_complex else compute_dtype


def cast_weights(weights: Array, compute_dtype: DType) -> Array:
    """Returns a copy of `weights` in the precision of `compute_dtype`. A plan outlives the caller's
    array, so it never holds a view."""
    with np.errstate(all="ignore"):
        return weights.astype(promote_if_complex(compute_dtype, weights))


def is_finite(array: Array) -> bool:
    device = get_array_device(array)
    with device.make_current():
        return array.dtype.kind in "biu" or bool(device.xp.isfinite(array).all())


def _needs_float64(weights: Array) -> bool:
    """Whether the largest weight magnitude is outside `_FLOAT32_RANGE`."""
    if weights.dtype.char not in "dD":
        return False
    max_magnitude = float(abs(weights).max())
    return max_magnitude > _FLOAT32_RANGE[1] or 0 < max_magnitude < _FLOAT32_RANGE[0]


def _is_integer_valued(weights: Array) -> bool:
    if weights.dtype.kind in "biu":
        return True
    with np.errstate(invalid="ignore"):
        return bool((weights % 1 == 0).all())


def _has_integer_products(filter: Filter, source_dtype: DType) -> bool:
    return (
        source_dtype.kind in "biu"
        and filter.combination is Combination.SUM
        and filter.fill.real % 1 == 0
        and all(map(_is_integer_valued, filter.factors))
    )


def _choose_exact_precision(filter: Filter, source_dtype: DType) -> Filter:
    """Returns `filter` with the cheapest settings that are exact for integer operands."""
    magnitudes = [[abs(factor.astype(_FLOAT64)) for factor in term] for term in filter.terms]
    weight_l1_norm = sum(prod(float(magnitude.sum()) for magnitude in term) for term in magnitudes)
    # A norm of 2**53 or more has been rounded, so it is replaced by a value that no input fits.
    max_gain = max(int(weight_l1_norm), 1) if weight_l1_norm < 2**53 else 2**54
    max_input = (
        1
        if source_dtype.kind == "b"
        else max(np.iinfo(source_dtype).max, -np.iinfo(source_dtype).min)
    )
    max_output = max_gain * max(max_input, int(abs(filter.fill)))
    compute_dtype = _FLOAT32 if max_output <= 2**24 else _FLOAT64
    # By the local error guarantee, the error of a float64 FFT or Winograd is then below 0.5.
    rounds_exactly = compute_dtype == _FLOAT64 and max_output < 2**42
    is_fixed_point = all(
        float(magnitude.max()) <= _MAX_FIXED_POINT_WEIGHT
        for term in magnitudes
        for magnitude in term
    )
    return filter._replace(
        compute_dtype=compute_dtype,
        precision="auto" if is_fixed_point or rounds_exactly else "strict",
        max_exact_input=2**53 // max_gain if max_output > 2**53 else None,
    )


def resolve_precision(
    device: Device, filter: Filter, source_dtype: DType, destination_dtype: DType
) -> Filter:
    """Returns `filter` with its precision chosen for `device` and its weights cast to match."""
    unit_factor = np.ones((1,) * len(filter.axes))
    terms = tuple([term or (unit_factor,) for term in filter.terms])
    compute_dtype = choose_compute_dtype(device, source_dtype, destination_dtype, *filter.factors)
    if (
        compute_dtype == _FLOAT32
        and not filter.is_smoothing
        and any(map(_needs_float64, filter.factors))
    ):
        compute_dtype = _FLOAT64
    filter = filter._replace(terms=terms, compute_dtype=compute_dtype)
    if destination_dtype.kind in "biu" and _has_integer_products(filter, source_dtype):
        filter = _choose_exact_precision(filter, source_dtype)
        if not fits_float32(source_dtype, destination_dtype):
            filter = filter._replace(compute_dtype=_FLOAT64)
    elif destination_dtype.char == "f" and _has_integer_products(filter, source_dtype):
        # Outputs that are exact in float32 gain nothing from float64.
        exact_filter = _choose_exact_precision(filter, source_dtype)
        filter = exact_filter if exact_filter.compute_dtype == _FLOAT32 else filter
    terms = tuple(
        [tuple([cast_weights(factor, filter.compute_dtype) for factor in term]) for term in terms]
    )
    return filter._replace(terms=terms)

"""The guarantees of docs/accuracy.md that bound each output's error.

They are local error, NaN propagation, non-negativity and integer exactness.
"""

import numpy as np

from .reference import widen


def is_double(dtype):
    return np.dtype(dtype).char in "dD"


def _compute_quantum(array, axes):
    """The largest power of two that divides every value."""
    fractions, exponents = np.frexp(array)
    mantissas = np.ldexp(fractions, 53).astype(np.int64)
    lowest_bits = np.ldexp((mantissas & -mantissas).astype(float), exponents - 53)
    return lowest_bits.min(axes, initial=np.inf, where=array != 0)


def _group_filters(layer_config, pass_kind, second):
    """`second` with one row per result channel, and the shape that broadcasts rows to results."""
    rank = second.ndim - 2
    if pass_kind == "weight":
        return second.swapaxes(0, 1).reshape(second.shape[1], -1), (-1, *[1] * (rank + 1))
    if pass_kind == "input":
        second = second.reshape(
            layer_config.groups, layer_config.outputs, layer_config.inputs, -1
        ).swapaxes(1, 2)
    return second.reshape(layer_config.get_shapes(pass_kind)[2][1], -1), (-1, *[1] * rank)


def compute_error_bound(layer_config, pass_kind, first, second, dtype):
    """The error bound of each output before the epilogue, valid where all products are finite."""
    dtype_info = np.finfo("float64" if is_double(dtype) else "float32")
    first, second = (np.nan_to_num(widen(array), posinf=0, neginf=0) for array in (first, second))
    is_real = first.dtype == second.dtype == float
    is_positive = is_real and min(first.min(), second.min()) >= 0
    first, second = np.abs(first), np.abs(second)
    magnitudes = layer_config.compute_expected(pass_kind, first, second)
    filters, shape = _group_filters(layer_config, pass_kind, second)
    filter_l1_norms = filters.sum(1).reshape(shape)
    if pass_kind == "input" and set(layer_config.window.modes) != {"zeros"}:
        filter_l1_norms = np.maximum(
            filter_l1_norms, layer_config.compute_expected(pass_kind, np.ones_like(first), second)
        )
    local_tolerance, global_tolerance = (
        (2e-11, 1e-13) if is_double(dtype) else (2e-4 if is_positive else 5e-3, 5e-5)
    )
    bound = np.minimum(
        local_tolerance * magnitudes, global_tolerance * filter_l1_norms * first.max()
    )
    # Each product below the smallest normal number may be flushed to zero.
    bound += filters.shape[1] * float(dtype_info.tiny) * (magnitudes > 0)
    if is_real and first.any():
        filter_quanta = _compute_quantum(filters, 1)
        output_quanta = np.where(
            filters.max(1) <= 2**16 * filter_quanta, filter_quanta, 0
        ) * _compute_quantum(first, None)
        output_quanta = np.where(output_quanta >= float(dtype_info.tiny), output_quanta, 0).reshape(
            shape
        )
        bound[magnitudes < 2.0 ** (dtype_info.nmant + 1) * output_quanta] = 0
    return bound


def assert_guarantees(layer_config, pass_kind, first, second, result):
    """Check the `result` of a call with no epilogue, in float32, float64 or a complex dtype."""
    with np.errstate(invalid="ignore"):
        expected = layer_config.compute_expected(pass_kind, first, second)
        finite = np.isfinite(expected)
        excess = np.abs(result - expected) - compute_error_bound(
            layer_config, pass_kind, first, second, result.dtype
        )
    np.testing.assert_array_equal(np.isfinite(result), finite)
    assert (excess <= 0)[finite].all(), f"{np.count_nonzero(excess > 0)} outputs exceed the bound"
    if result.dtype.kind != "c":
        np.testing.assert_array_equal(result[~finite], expected[~finite])
        if min(np.nanmin(first), np.nanmin(second)) >= 0:
            assert (result[finite] >= 0).all()

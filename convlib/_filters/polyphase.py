"""Resampling, where output n is the sum over k of ``h[n * down + shift - k * up] * x[k]``.

Outputs that are `phase_count` apart apply the same taps to inputs that are `stride` apart. The
outputs therefore form rows of `phase_count` elements, and each phase is one filter of a strided
convolution. Adjacent phases read nearly the same inputs, so they share one convolution call, with
zero weights where their windows differ.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from math import gcd, nan
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._call.operands import get_array_device
from .._common.aliases import Array, DType
from .._common.cache import get_or_create
from .._common.call_key import make_call_key
from .._common.geometry import Axis, Mode
from .._common.integers import ceil_div
from .convolutions import Correlation
from .extensions import extend_signal
from .filter import is_finite, promote_if_complex

_Item = TypeVar("_Item")

PADDED_MODES = {
    "constant": Mode.ZEROS,
    "wrap": Mode.CIRCULAR,
    "edge": Mode.REPLICATE,
    "symmetric": Mode.SYMMETRIC,
    "reflect": Mode.REFLECT,
}
_MAX_SHARED_PHASES = 64  # enough filters to fill the dense kernel's vectors
# Up to this many phases, one call per phase is faster than two passes of shared calls.
_MAX_UNSHARED_PHASES = 10
# The windows of phases that share a call start at most this many window lengths apart, or else
# `_MAX_SHARED_PHASES` elements. That bounds the zeros among their weights.
_MAX_SHARED_WINDOWS = 4
_MAX_PLAN_BYTES = 16 << 20  # A larger plan is generated lazily, and is not cached.
_CALL_BYTES = 4096  # the size of the Python objects of one planned call


class PolyphaseFilter(NamedTuple):
    """The parameters of a resampling that do not depend on the input's shape."""

    h: Array  # on the host, in the accumulator's precision
    up: int
    down: int
    shift: int
    dtype: DType  # of the output
    key: Hashable  # identifies the other fields in the plan cache; None disables caching

    @property
    def nbytes(self) -> int:
        return int(self.h.nbytes)


class _CachedList(NamedTuple):
    """A list in the plan cache, with its size in bytes."""

    items: list[Any]
    nbytes: int


class Resampler:
    """Resamples arrays with the shape, strides and dtype of `x`."""

    def __init__(self, x: Array, filter: PolyphaseFilter, axis: int, output_count: int) -> None:
        self.h, self.up, self.down, self.shift, self.dtype, self.key = filter
        self.nbytes = filter.nbytes
        self.device, self.axis = get_array_device(x), axis
        divisor = gcd(self.up, self.down)
        self.phase_count = max(min(self.up // divisor, output_count), 1)
        self.row_count = ceil_div(output_count, self.phase_count)
        self.stride = self.down // divisor if self.row_count > 1 else 1
        max_window_spread = max(_MAX_SHARED_PHASES * self.up, _MAX_SHARED_WINDOWS * len(self.h))
        self.shared_phase_count = min(
            1 + max_window_spread // self.down, _MAX_SHARED_PHASES, self.phase_count
        )
        # Whole rows are computed, and the result is then cropped to `output_count`.
        leading_shape, trailing_shape = x.shape[:axis], x.shape[axis + 1 :]
        self.shape = (*leading_shape, self.row_count * self.phase_count, *trailing_shape)
        self.crop_index = (*[slice(None)] * axis, slice(output_count))
        self.phase_view_shape = (*leading_shape, self.row_count, self.phase_count, *trailing_shape)
        self.phase_view_order = (axis + 1, *range(axis + 1), *range(axis + 2, x.ndim + 1))

    def __call__(self, x: Array, mode: str, cval: complex) -> Array:
        """`mode` is one of `PADDED_MODES` or `EXTRAPOLATING_MODES`."""
        result = self.device.empty(self.shape, self.dtype, False)
        phase_outputs = result.reshape(self.phase_view_shape).transpose(self.phase_view_order)
        if not (result.size and x.size):
            result[...] = 0
        elif mode in PADDED_MODES and not (cval and mode == "constant"):
            self._compute_phases(x, phase_outputs, 0, PADDED_MODES[mode])
        else:
            self._compute_extended(x, phase_outputs, mode, cval)
        return result[self.crop_index]

    def _compute_extended(self, x: Array, phase_outputs: Array, mode: str, cval: complex) -> None:
        """Computes `phase_outputs` from the extended signal. Only rows whose windows cross an end
        of `x` read a copy."""
        first_coordinate = ceil_div(self.shift - len(self.h) + 1, self.up)
        last_coordinate = max(
            ((self.phase_count - 1) * self.down + self.shift) // self.up, first_coordinate
        )
        start = min(max(ceil_div(-first_coordinate, self.stride), 0), self.row_count)
        stop = max(
            min(ceil_div(x.shape[self.axis] - last_coordinate, self.stride), self.row_count), start
        )
        dtype = promote_if_complex(self.h.real.dtype, phase_outputs)
        for rows in (range(start), range(start, stop), range(stop, self.row_count)):
            if rows:
                coordinate_range = range(
                    rows[0] * self.stride + first_coordinate,
                    rows[-1] * self.stride + last_coordinate + 1,
                )
                row_outputs = phase_outputs[
                    (*[slice(None)] * (self.axis + 1), slice(rows.start, rows.stop))
                ]
                extended = extend_signal(x, self.axis, coordinate_range, mode, cval, dtype)
                self._compute_phases(extended, row_outputs, first_coordinate)

    def _compute_phases(
        self, x: Array, phase_outputs: Array, origin: int, mode: Mode = Mode.ZEROS
    ) -> None:
        """Computes `phase_outputs`, whose first axis is the phase. `x[0]` has the coordinate
        `origin`."""
        if phase_outputs.dtype.kind == "c" and self.h.dtype.kind != "c":
            self._compute_phases(x.real, phase_outputs.real, origin, mode)
            self._compute_phases(x.imag, phase_outputs.imag, origin, mode)
            return
        xp, padding, phases_per_call = self.device.xp, (origin, mode), self.shared_phase_count
        if phases_per_call == 1 or is_finite(x):
            self._run_convolutions(x, phase_outputs, *padding, phases_per_call)
        # NaN and infinity would propagate through the zero weights of shared calls.
        elif (
            self.phase_count <= _MAX_UNSHARED_PHASES
            or phase_outputs.dtype.kind == "c"
            or xp.isinf(x).any()
        ):
            self._run_convolutions(x, phase_outputs, *padding, 1)
        else:
            nan_mask, nan_counts = xp.isnan(x), xp.empty_like(phase_outputs)
            without_nan = xp.where(nan_mask, xp.zeros((), x.dtype), x)
            self._run_convolutions(without_nan, phase_outputs, *padding, phases_per_call)
            self._run_convolutions(nan_mask, nan_counts, *padding, phases_per_call, is_count=True)
            xp.copyto(phase_outputs, nan, where=nan_counts != 0)

    def _run_convolutions(
        self,
        x: Array,
        phase_outputs: Array,
        origin: int,
        mode: Mode,
        phases_per_call: int,
        is_count: bool = False,
    ) -> None:
        """Convolves `phases_per_call` phases at a time. If `is_count`, every tap of `h` has the
        weight 1."""
        if len(self.h) < self.up:  # Some phases have no taps.
            phase_outputs[...] = 0
        options = (self.axis, self.stride, origin, int(mode), int(is_count))
        key = make_call_key(Resampler, (x, phase_outputs), options)
        for phases, call in self._get_cached_items(
            key, phases_per_call, self._generate_calls, x, phase_outputs, origin, mode, is_count
        ):
            call(x, phase_outputs[phases])

    def _get_cached_items(
        self,
        key: Hashable,
        phases_per_call: int,
        generate: Callable[..., Iterator[_Item]],
        *arguments: Any,
    ) -> Iterable[_Item]:
        """Returns ``generate(phases_per_call, *arguments)``, cached unless it exceeds
        `_MAX_PLAN_BYTES`."""
        tap_count = (len(self.h) + (phases_per_call - 1) * self.down) // self.up + 1
        nbytes = self.phase_count * (tap_count * self.h.itemsize + _CALL_BYTES // phases_per_call)
        items = generate(phases_per_call, *arguments)
        if key is None or self.key is None or nbytes > _MAX_PLAN_BYTES:
            return items
        return get_or_create(
            (self.key, key, phases_per_call), lambda: _CachedList(list(items), nbytes)
        ).items

    def _generate_weights(
        self, phases_per_call: int, is_count: bool
    ) -> Iterator[tuple[slice, int, Array]]:
        """Yields each call's phases, the coordinate of its first tap, and its weights."""
        for start in range(0, self.phase_count, phases_per_call):
            phases = slice(start, min(start + phases_per_call, self.phase_count))
            ends = [phase * self.down + self.shift for phase in range(phases.start, phases.stop)]
            first_coordinate = ceil_div(ends[0] - len(self.h) + 1, self.up)
            tap_indices = np.subtract.outer(
                ends, np.arange(first_coordinate, ends[-1] // self.up + 1) * self.up
            )
            is_tap = (tap_indices >= 0) & (tap_indices < len(self.h))
            if is_tap.any():
                values = np.ones((), self.h.dtype) if is_count else self.h[tap_indices * is_tap]
                yield phases, first_coordinate, np.where(is_tap, values, 0)

    def _generate_calls(
        self,
        phases_per_call: int,
        x: Array,
        phase_outputs: Array,
        origin: int,
        mode: Mode,
        is_count: bool,
    ) -> Iterator[tuple[slice, Correlation]]:
        """Yields each call's phases and convolution. Plans for all shapes of `x` share their
        weights."""
        axes, row_count = [Axis(size, size) for size in x.shape], phase_outputs.shape[self.axis + 1]
        size, dtype = x.shape[self.axis], promote_if_complex(self.h.real.dtype, phase_outputs)
        key = (self.phase_count, is_count)
        for phases, first_coordinate, weights in self._get_cached_items(
            key, phases_per_call, self._generate_weights, is_count
        ):
            tap_count = weights.shape[1]
            axes[self.axis] = Axis(
                size, row_count, tap_count, self.stride, 1, origin - first_coordinate, mode
            )
            shaped_weights = weights.reshape(-1, *[axis.taps for axis in axes])
            destination = phase_outputs[phases]
            yield phases, Correlation(self.device, axes, x, shaped_weights, destination, dtype)

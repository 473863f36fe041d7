"""Filters along up to three axes of an array of any rank, as forward convolutions on views."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from .._call.checks import CheckedCall, plan_call
from .._call.memory import channels_are_adjacent
from .._call.requests import Request
from .._common.aliases import Array, DType
from .._common.cache import get_or_create
from .._common.call_key import make_call_key
from .._common.device import Device
from .._common.epilogue import IDENTITY_ACTIVATION, IDENTITY_EPILOGUE
from .._common.geometry import Axis, Geometry, Mode
from .._common.problem import Primitive
from .layout import FilterDim, sort_and_merge_axes

MAX_SPATIAL_RANK = 3
_MAX_CHANNEL_COUNT = 64  # A longer innermost axis is vectorized as a spatial axis, not as groups.


def _assign_convolution_roles(
    dims: list[FilterDim], filter_count: int
) -> tuple[list[FilterDim], FilterDim, FilterDim, list[FilterDim]]:
    """Returns the outer loop axes, the batch axis, the group axis and the spatial axes.

    `byte_strides[1]` is the stride of the weights. An unfiltered axis along which the weights vary
    can only be the group axis or a loop axis.
    """
    spatial = [dim for dim in dims if dim.is_filtered]
    varying = [dim for dim in dims if not dim.is_filtered and dim.byte_strides[1]]
    unassigned = [dim for dim in dims if not dim.is_filtered and not dim.byte_strides[1]]
    varying.sort(key=lambda dim: dim.axis.size)
    groups = varying.pop() if varying else FilterDim()
    has_channel_axis = (
        spatial
        and unassigned
        and unassigned[-1] is dims[-1]
        and dims[-1].axis.size <= _MAX_CHANNEL_COUNT
    )
    if has_channel_axis and filter_count == 1 and not groups.axis_indices:
        groups = unassigned.pop()
    batch = (
        unassigned.pop(0) if spatial and unassigned and unassigned[0] is dims[0] else FilterDim()
    )
    while unassigned and len(spatial) < MAX_SPATIAL_RANK:
        spatial.append(unassigned.pop())
    if unassigned and not batch.axis_indices:
        batch = unassigned.pop()
    return (varying + unassigned, batch, groups, sorted(spatial, key=dims.index) or [FilterDim()])


class Correlation:
    """``destination[f] = correlate(source, weights[f])``, for arrays with the planned layouts.

    `weights` is a NumPy array. The source and destination are not copied. Axes that do not fit in
    one convolution become outer loops.
    """

    def __init__(
        self,
        device: Device,
        axes: Sequence[Axis],
        source: Array,
        weights: Array,
        destination: Array,
        dtype: DType,
        precision: str = "auto",
        fill: float = 0.0,
        algorithm: str | None = None,
    ) -> None:
        filter_count = len(weights)
        shape = [axis.taps if FilterDim(axis).is_filtered else axis.size for axis in axes]
        weights = np.broadcast_to(weights, (filter_count, *shape))
        dims = sort_and_merge_axes(
            axes, source.strides, weights.strides[1:], destination.strides[1:]
        )
        loops, batch, groups, spatial = _assign_convolution_roles(dims, filter_count)
        spatial_axes = [dim.axis for dim in spatial]
        if fill:
            spatial_axes = [
                a._replace(mode=Mode.CONSTANT) if a.mode is Mode.ZEROS else a for a in spatial_axes
            ]
        geometry = Geometry(batch.axis.size, groups.axis.size, 1, filter_count, tuple(spatial_axes))

        leading = [axis_index for dim in (*loops, batch, groups) for axis_index in dim.axis_indices]
        trailing = [axis_index for dim in spatial for axis_index in dim.axis_indices]
        trailing += sorted({*range(len(axes))} - {*leading, *trailing})
        self.source_order = (*leading, *trailing)
        self.destination_order = (*[a + 1 for a in leading], 0, *[a + 1 for a in trailing])
        loop_sizes = [dim.axis.size for dim in loops]
        self.source_shape = (*loop_sizes, *geometry.input_shape)
        self.destination_shape = (*loop_sizes, *geometry.output_shape)
        self.loops = list(map(range, loop_sizes))
        broadcast_axes = {
            a for dim in (batch, *spatial) if dim.axis.taps == 1 for a in dim.axis_indices
        }
        weights = weights[
            (..., *[slice(1 if a in broadcast_axes else None) for a in range(len(axes))])
        ]
        weights = weights.transpose(self.destination_order).reshape(
            *loop_sizes, *geometry.weight_shape
        )
        self.get_weights = device.plan_upload(weights)

        x, w, y = [array[(0,) * len(loop_sizes)] for array in self._make_views(source, destination)]
        request = Request(Primitive.FORWARD, geometry, geometry.output_shape, False, fill)
        checked_call = CheckedCall(request, dtype, precision, IDENTITY_ACTIVATION, ())
        is_channels_last = channels_are_adjacent(y, len(spatial_axes))
        key = make_call_key(Correlation, (x, w), (int(is_channels_last), algorithm))
        arguments = (device, checked_call, x, w, is_channels_last, False, algorithm)
        self.kernel = get_or_create(key and (checked_call, key), plan_call, *arguments)

    def _make_views(self, source: Array, destination: Array) -> tuple[Array, Array, Array]:
        x = source.transpose(self.source_order).reshape(self.source_shape)
        return (
            x,
            self.get_weights(),
            destination.transpose(self.destination_order).reshape(self.destination_shape),
        )

    def __call__(self, source: Array, destination: Array) -> None:
        x, w, y = self._make_views(source, destination)
        for index in product(*self.loops):
            self.kernel.run(x[index], w[index], y[index], IDENTITY_EPILOGUE, None)

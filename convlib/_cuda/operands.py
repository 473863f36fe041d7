"""The arrays of a call, as the kernels' structs describe them."""

from itertools import pairwise
from math import prod
from typing import NamedTuple

from .._common.aliases import Array, Shape
from .._common.epilogue import IDENTITY_ACTIVATION, ActivationParams, Epilogue
from .._common.geometry import Geometry
from .params import (
    ConvolutionConfig,
    ConvolutionParams,
    Format,
    Kind,
    Tensor,
    TensorAxis,
    TensorConfig,
    WeightTensor,
    get_format,
)
from .polyphase import AxisPlan, Layer, get_alignment

# Half of an int's range, so that the indices of tiles that overhang an array also fit.
MAX_NARROW_INDEX = 2**30


class Operand(NamedTuple):
    """An array of five axes, with strides in scalars. The default is an absent one."""

    format: Format = Format()
    address: int = 0
    shape: Shape = (1,) * 5
    strides: Shape = (0,) * 5

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.strides[0], self.strides[1], self.strides[2:])

    @property
    def span(self) -> int:
        return sum([size * abs(step) for size, step in zip(self.shape, self.strides, strict=True)])

    def make_config(self, parts: int, axis: TensorAxis, *divided: int) -> TensorConfig:
        """With the longest aligned vectors along `axis` that divide each of `divided`."""
        index = 1 if axis is TensorAxis.CHANNEL else 4
        unit_stride = parts if axis is TensorAxis.CHANNEL else 1
        is_adjacent = self.strides[index] == unit_stride or self.shape[index] == 1
        if not (self.format.kind and is_adjacent and self.format.is_complex == (parts == 2)) or (
            parts == 2 and index == 4
        ):
            return TensorConfig(self.format)
        size = self.format.byte_count
        offsets = [self.address // size, *self.strides[:index], *self.strides[index + 1 :]]
        length = get_alignment(16 // size, *offsets, self.shape[index] * unit_stride, *divided)
        return TensorConfig(self.format, axis, length)


def make_operand(array: Array | None, merged_count: int = 0) -> Operand:
    """The width stands for the `merged_count` axes before it too, which `can_merge_axes` allows."""
    if array is None:
        return Operand()
    format = get_format(array.dtype)
    axes = [
        (size, stride // format.byte_count * (size > 1))
        for size, stride in zip(array.shape, array.strides, strict=True)
    ]
    axes = [(1, 0), *axes] if array.ndim == 1 else axes
    axes[2:2] = [(1, 0)] * (5 - len(axes))
    merged = axes[4 - merged_count :]
    width_stride = next((stride for size, stride in reversed(merged) if size > 1), 0)
    width = prod([size for size, _ in merged])
    axes[4 - merged_count :] = [*[(1, 0)] * merged_count, (width, width_stride)]
    shape, strides = zip(*axes, strict=True)
    return Operand(format, array.data.ptr, shape, strides)


def can_merge_axes(array: Array, merged_count: int) -> bool:
    axes = zip(array.shape[-1 - merged_count :], array.strides[-1 - merged_count :], strict=True)
    moving = [(size, stride) for size, stride in axes if size > 1]
    return all(outer == size * inner for (_, outer), (size, inner) in pairwise(moving))


def make_workspace_operand(layer: Layer, shape: Shape, is_channels_last: bool) -> Operand:
    """A contiguous array of accumulators. `shape` counts channels in scalars."""
    strides, size = [0] * 5, 1
    for axis in (1, 4, 3, 2, 0) if is_channels_last else (4, 3, 2, 1, 0):
        strides[axis], size = size, size * shape[axis]
    parts = layer.parts if is_channels_last else 1
    strides[1] *= parts
    format = Format(Kind.FLOATING, layer.scalar_bytes, parts == 2)
    return Operand(format, 0, (shape[0], shape[1] // parts, *shape[2:]), tuple(strides))


def make_weight_tensor(layer: Layer, weight: Operand) -> WeightTensor:
    """For weights in the forward pass's shape, whose imaginary filters and channels follow the
    real ones of their group."""
    counts = [layer.filter_count, layer.channel_count][:: -1 if layer.is_transposed else 1]
    pairs = zip(weight.strides[:2], counts, strict=True)
    strides = [(stride, stride * (count // 2) * (layer.parts - 1)) for stride, count in pairs]
    filters, channels = strides[:: -1 if layer.is_transposed else 1]
    return WeightTensor(weight.strides[0] * counts[0], *filters, *channels, weight.strides[2:])


class Operands(NamedTuple):
    """In a weight gradient, `output` is grad_output, and `weight` and `residual` are weights."""

    source: Operand = Operand()
    weight: Operand = Operand()
    output: Operand = Operand()
    bias: Operand = Operand()
    residual: Operand = Operand()
    activation: ActivationParams = IDENTITY_ACTIVATION
    fill: float = 0.0
    packed_start: int = 0

    def is_wide(self, geometry: Geometry) -> bool:
        """Whether an offset, a count or a padded coordinate may need 64 bits."""
        extents = [max(axis.reach, axis.size) + abs(axis.pad_before) for axis in geometry.axes_3d]
        sizes = [operand.span for operand in self[:5] if isinstance(operand, Operand)]
        sizes += [16 * prod(geometry.weight_shape), self.packed_start]
        sizes += [2 * prod(geometry.input_shape), 2 * prod(geometry.output_shape)]
        for axis, extent in zip(geometry.axes_3d, extents, strict=True):
            sizes += [axis.stride**2, 64 * axis.stride * axis.dilation, extent]
        paddings = [
            extent - size for extent, size in zip(extents, self.source.shape[2:], strict=True)
        ]
        sizes.append(
            sum([n * abs(s) for n, s in zip(paddings, self.source.strides[2:], strict=True)])
        )
        return max(sizes) >= MAX_NARROW_INDEX

    def make_config(
        self, layer: Layer, axes: tuple[AxisPlan, ...], source: TensorConfig, output: TensorConfig
    ) -> ConvolutionConfig:
        """The bias and the residual take vectors no longer than those of `output`."""
        axis = output.vector_axis if output.vector_length > 1 else TensorAxis.CHANNEL
        bias = self.bias.make_config(layer.parts, TensorAxis.CHANNEL, output.vector_length)
        residual = self.residual.make_config(layer.parts, axis, output.vector_length)
        if layer.is_weight_gradient:
            residual = TensorConfig(self.residual.format)
        activation_kind, _, low, high = self.activation
        return ConvolutionConfig(
            layer.rank, layer.parts, layer.is_transposed, tuple([axis.config for axis in axes]),
            source, self.weight.format, output, bias, residual, activation_kind,
            (low, high) != (IDENTITY_ACTIVATION.low, IDENTITY_ACTIVATION.high),
        )  # fmt: skip

    def make_params(
        self, layer: Layer, batch: int, axes: tuple[AxisPlan, ...]
    ) -> ConvolutionParams:
        weight_residual = self.residual if layer.is_weight_gradient else Operand()
        return ConvolutionParams(
            batch, layer.group_count, layer.channel_count, layer.filter_count,
            tuple([axis.params for axis in axes]), self.source.tensor,
            make_weight_tensor(layer, self.weight), self.output.tensor, self.bias.tensor,
            self.residual.tensor, make_weight_tensor(layer, weight_residual), self.packed_start,
            *self.activation[1:], self.fill,
        )  # fmt: skip


def make_operands(
    layer: Layer, first: Array, second: Array, out: Array, epilogue: Epilogue, merged_count: int
) -> Operands:
    output, weight = (second, out) if layer.is_weight_gradient else (out, second)
    return Operands(
        make_operand(first, merged_count),
        make_operand(weight),
        make_operand(output, merged_count),
        make_operand(epilogue.bias),
        make_operand(epilogue.residual, 0 if layer.is_weight_gradient else merged_count),
        epilogue.activation,
    )

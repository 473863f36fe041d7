"""The structs that all convolution kernels share. A config is compiled in, and params are not."""

from enum import IntEnum
from typing import NamedTuple

from .._common.aliases import DType
from .structs import Index


class Kind(IntEnum):
    ABSENT = 0
    BOOLEAN = 1
    SIGNED = 2
    UNSIGNED = 3
    FLOATING = 4
    BFLOAT = 5


class TensorAxis(IntEnum):
    DEPTH = 0
    HEIGHT = 1
    WIDTH = 2
    CHANNEL = 3
    NONE = 4


class Multiply(IntEnum):
    """How tensor cores multiply. include/gemm_split.cuh describes SPLIT."""

    SPLIT = 0
    TF32 = 1
    FLOAT16 = 2
    BFLOAT16 = 3


class Loader(IntEnum):
    """How a tile reaches shared memory."""

    COPY_CHANNELS = 0  # asynchronously, as [pixel][channel]
    COPY_PLANES = 1  # asynchronously, as [channel][pixel]; float32 only
    TRANSPOSE = 2  # through registers, as [pixel][channel]; half types only


ENUMS = (Kind, TensorAxis, Multiply, Loader)
_KINDS = {"b": Kind.BOOLEAN, "i": Kind.SIGNED, "u": Kind.UNSIGNED, "V": Kind.BFLOAT}


class Format(NamedTuple):
    kind: Kind = Kind.ABSENT
    byte_count: int = 0  # of one scalar
    is_complex: bool = False


def get_format(dtype: DType) -> Format:
    is_complex = dtype.kind == "c"
    return Format(_KINDS.get(dtype.kind, Kind.FLOATING), dtype.itemsize >> is_complex, is_complex)


class TensorConfig(NamedTuple):
    format: Format = Format()
    vector_axis: TensorAxis = TensorAxis.NONE  # along which scalars are adjacent
    vector_length: int = 1  # of an aligned access along that axis


class Tensor(NamedTuple):
    """Strides in scalars. They are zero along an axis of size one."""

    image_stride: Index = 0
    channel_stride: Index = 0
    strides: tuple[Index, ...] = (0, 0, 0)


class WeightTensor(NamedTuple):
    """Strides in scalars. A part stride leads from a real part to its imaginary one."""

    group_stride: Index = 0
    filter_stride: Index = 0
    filter_part_stride: Index = 0
    channel_stride: Index = 0
    channel_part_stride: Index = 0
    strides: tuple[Index, ...] = (0, 0, 0)


class AxisConfig(NamedTuple):
    """One axis of the correlation in polyphase.py."""

    taps: Index = 1  # of the weights
    window_taps: Index = 1
    source_stride: Index = 1
    source_dilation: Index = 1
    mode: int = 0
    # The rest serve input gradients.
    output_stride: Index = 1  # the number of phases
    inner_phases: int = 1  # 1, or `output_stride` if one thread or tile computes them all
    subfilter_count: Index = 1  # the outer phases that have taps
    tap_period: Index = 1  # between the weight taps of a phase
    first_tap: Index = 0  # the weight tap under window tap 0 of subfilter 0
    phase_skew: Index = 0  # the padding, modulo `output_stride`
    inverse_dilation: Index = 0  # of `source_dilation`, modulo `tap_period`


class AxisParams(NamedTuple):
    source_size: Index = 1
    output_size: Index = 1
    source_origin: Index = 0
    output_origin: Index = 0
    pad_before: Index = 0  # the padding of an input gradient


class ConvolutionConfig(NamedTuple):
    """In a weight gradient, `output` describes grad_output and `weight` the result."""

    rank: int
    parts: int  # scalars in one element
    is_transposed: bool = False
    axes: tuple[AxisConfig, ...] = (AxisConfig(),) * 3
    source: TensorConfig = TensorConfig()
    weight: Format = Format()
    output: TensorConfig = TensorConfig()
    bias: TensorConfig = TensorConfig()
    residual: TensorConfig = TensorConfig()
    activation_kind: int = 0
    is_clipped: bool = False


class ConvolutionParams(NamedTuple):
    batch: Index
    group_count: Index
    channel_count: Index  # of one group, in scalars
    filter_count: Index
    axes: tuple[AxisParams, ...] = (AxisParams(),) * 3
    source: Tensor = Tensor()
    weight: WeightTensor = WeightTensor()
    output: Tensor = Tensor()
    bias: Tensor = Tensor()
    residual: Tensor = Tensor()
    weight_residual: WeightTensor = WeightTensor()
    packed_start: Index = 0  # in bytes
    slope: float = 0.0
    low: float = 0.0
    high: float = 0.0
    fill: float = 0.0

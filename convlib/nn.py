"""Convolution layers on NumPy and CuPy arrays, with the interface of ``torch.nn``."""

from collections.abc import Mapping
from math import prod
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from ._call.arguments import (
    PRECISIONS,
    check_choice,
    is_sequence,
    parse_int,
    parse_modes,
    parse_shape,
)
from ._call.bias import compute_bias_gradient
from ._call.operands import (
    as_arrays,
    as_host_array,
    compute_result_dtype,
    get_array_device,
    get_floating_dtype,
)
from ._common.aliases import Array, DType, Ints, Padding, PaddingMode, Precision, Shape
from ._common.device import Device
from ._convolution import (
    OUTPUT,
    Convolution,
    compute_input_gradient,
    compute_weight_gradient,
    plan_convolution,
)
from ._cpu.device import CPU
from ._cuda import current_device
from .errors import DTypeError, ShapeError
from .shapes import conv_transpose_out_shape

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Gradients",
]

_Self = TypeVar("_Self", bound="_ArrayLayer")

# A pickle holds these attributes, the arrays and the device. The names are part of its format.
_ARGUMENTS = (
    "in_channels",
    "out_channels",
    "kernel_size",
    "stride",
    "padding",
    "output_padding",
    "dilation",
    "groups",
    "padding_mode",
    "precision",
)


class Gradients(NamedTuple):
    """The result of a layer's `backward`. `bias` is None if the layer has no bias."""

    input: Array
    weight: Array
    bias: Array | None


def _parse_dtype(dtype: Any) -> DType:
    example = {"the layer": np.empty(0, dtype)}
    parsed, is_floating = compute_result_dtype(example, example)
    if not is_floating:
        raise DTypeError(f"a layer needs a floating or complex dtype, but got {np.dtype(dtype)}")
    return parsed


def _to_numpy(name: str, value: Any) -> Array:
    """Convert an array of any device, a list or a PyTorch tensor to a NumPy array."""
    if hasattr(value, "detach"):
        # NumPy cannot view bfloat16 or float8 tensors, and float32 holds them exactly.
        is_narrow = value.is_floating_point() and value.element_size() < 4
        return (value.float() if is_narrow else value).numpy(force=True)
    return as_host_array(name, value)


def _parse_device(name: Any) -> Device:
    check_choice("device", name, ("cpu", "cuda"))
    return CPU if name == "cpu" else current_device()


def _convert_parameter(name: str, value: Any, device: Device, dtype: DType) -> Array:
    """Convert `value` to `dtype` on `device`. Raises on overflow or loss of an imaginary part."""
    array = _to_numpy(name, value)
    if get_floating_dtype(name, array).kind == "c" and dtype.kind != "c":
        raise DTypeError(f"{name} is {array.dtype}: as {dtype} it would lose its imaginary part")
    with np.errstate(over="ignore"):
        cast = array.astype(dtype, copy=False)
    if cast is not array and np.count_nonzero(np.isfinite(cast) != np.isfinite(array)):
        raise DTypeError(f"{name} holds values too large for {dtype}")
    with device.make_current():
        return device.xp.asarray(cast)


class _ArrayLayer:
    """As in PyTorch, strides, dilations and padding sizes are validated only by the first call."""

    _rank: ClassVar[int]
    transposed: ClassVar[bool]

    weight: Array
    bias: Array | None

    def _configure(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints,
        padding: Padding,
        output_padding: Ints,
        dilation: Ints,
        groups: int,
        padding_mode: PaddingMode,
        precision: Precision,
    ) -> None:
        check_choice("precision", precision, PRECISIONS)
        self.precision = precision
        self.groups = parse_int("groups", groups)
        if self.groups < 1:
            raise ShapeError(f"groups must be a positive integer, but got {groups}")
        self.in_channels = self._parse_channels("in_channels", in_channels)
        self.out_channels = self._parse_channels("out_channels", out_channels)
        self.kernel_size = parse_shape("kernel_size", self._expand_per_axis(kernel_size))
        self.stride = self._expand_per_axis(stride)
        self.padding = padding if isinstance(padding, str) else self._expand_per_axis(padding)
        self.output_padding = self._expand_per_axis(output_padding)
        self.dilation = self._expand_per_axis(dilation)
        if any(parse_modes("padding_mode", padding_mode, self._rank)) and self.transposed:
            raise ShapeError(
                f'Only "zeros" padding mode is supported for {type(self).__name__}, '
                f"but got padding_mode={padding_mode!r}"
            )
        self.padding_mode = padding_mode if isinstance(padding_mode, str) else tuple(padding_mode)
        if isinstance(padding, str):
            # Validate the padding string against the stride, on a convolution of one element.
            unit_shape = (1,) * (len(self.stride) + 2)
            convolution = Convolution(len(self.stride), self.transposed, self.stride, padding, 1, 1)
            convolution.make_request(unit_shape, unit_shape)

    def _parse_channels(self, name: str, value: int) -> int:
        (channels,) = parse_shape(name, (value,))
        if channels % self.groups:
            raise ShapeError(
                f"{name} must be divisible by groups, but got {name}={channels} "
                f"and groups={self.groups}"
            )
        return channels

    def _expand_per_axis(self, value: Any) -> tuple[Any, ...]:
        return tuple(value) if is_sequence(value) else (value,) * self._rank

    def _initialize(self, bias: bool, device: str | None, dtype: Any, rng: Any) -> None:
        """Draw the parameters uniformly within ``1 / sqrt(fan_in)``, as PyTorch does."""
        dtype = _parse_dtype("float32" if dtype is None else dtype)
        parameter_device = _parse_device("cpu" if device is None else device)
        generator = np.random.default_rng(rng)
        leading_channels, grouped_channels = self.out_channels, self.in_channels
        if self.transposed:
            leading_channels, grouped_channels = grouped_channels, leading_channels
        shape = (leading_channels, grouped_channels // self.groups, *self.kernel_size)
        fan_in = prod(shape[1:])
        bound = fan_in**-0.5 if fan_in else 0.0

        def draw_parameter(name: str, shape: Shape) -> Array:
            values: Array = generator.uniform(-bound, bound, shape)
            if dtype.kind == "c":
                values = values + 1j * generator.uniform(-bound, bound, shape)
            return _convert_parameter(name, values, parameter_device, dtype)

        self.weight = draw_parameter("weight", shape)
        self.bias = draw_parameter("bias", (self.out_channels,)) if bias else None

    @property
    def device(self) -> str:
        """The device of the weight: ``"cpu"`` or ``"cuda"``."""
        return self._device.name

    @property
    def _device(self) -> Device:
        return get_array_device(self.weight)

    @property
    def dtype(self) -> DType:
        """The weight's dtype."""
        dtype: DType = self.weight.dtype
        return dtype

    def _make_convolution(self, output_size: Ints | None = None) -> Convolution:
        return Convolution(
            self._rank, self.transposed, self.stride, self.padding, self.dilation, self.groups,
            self.padding_mode, self.output_padding, output_size, self.precision,
        )  # fmt: skip

    def backward(self, input: Array, grad_output: Array) -> Gradients:
        """The gradients of the call on `input`, given the gradient of its result.

        A transposed layer reads the call's `output_size` from `grad_output`.

        >>> layer = convlib.nn.Conv1d(1, 2, 3, dtype="float64")
        >>> layer.backward(np.ones((1, 5)), np.ones((2, 3))).bias
        array([3., 3.])
        """
        raw_operands = {"input": input, "weight": self.weight, "grad_output": grad_output}
        device, arrays = as_arrays(raw_operands)
        dtype = compute_result_dtype(raw_operands, arrays)[0]
        with device.make_current():
            input, weight, grad_output = arrays.values()
            grad_output = device.cast(grad_output, dtype)  # It sets each gradient's dtype.
            # The kernels widen integers exactly, where a cast to a half type would round them.
            if input.dtype.kind not in "biu":
                input = device.cast(input, dtype)
        convolution = self._make_convolution()
        if self.transposed and self._needs_output_size(input.shape, grad_output.shape):
            convolution = self._make_convolution(grad_output.shape[-self._rank :])
        return Gradients(
            compute_input_gradient(convolution, input.shape, weight, grad_output),
            compute_weight_gradient(convolution, input, weight.shape, grad_output),
            None if self.bias is None else self._compute_bias_gradient(grad_output),
        )

    def _compute_bias_gradient(self, grad_output: Array) -> Array:
        if not self.in_channels:  # The result has no channels either, so the bias is unused.
            return _convert_parameter(
                "bias", np.zeros(self.out_channels), self._device, grad_output.dtype
            )
        return compute_bias_gradient(self._rank, grad_output)

    def _needs_output_size(self, input_shape: Shape, output_shape: Shape) -> bool:
        """Whether a call without `output_size` cannot return a result of `output_shape`."""
        names = ("stride", "padding", "output_padding", "groups", "dilation")
        options = {name: getattr(self, name) for name in names}
        try:
            shape = conv_transpose_out_shape(input_shape, self.weight.shape, **options)
        except ShapeError:
            return True  # `output_size` overrides output_padding. Other errors are raised later.
        return shape != output_shape

    def state_dict(self) -> dict[str, Array]:
        """The layer's arrays, not copies, under PyTorch's keys.

        >>> list(convlib.nn.Conv2d(3, 8, 3).state_dict())
        ['weight', 'bias']
        """
        return {"weight": self.weight} | ({} if self.bias is None else {"bias": self.bias})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy arrays or tensors into the layer's arrays. On an error, nothing changes.

        >>> layer = convlib.nn.Conv1d(1, 1, 2, bias=False)
        >>> layer.load_state_dict({"weight": [[[1, 2]]]})
        >>> layer.weight
        array([[[1., 2.]]], dtype=float32)
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a mapping, not {type(state_dict).__name__}")
        parameters = self.state_dict()
        missing = [key for key in parameters if key not in state_dict]
        unexpected = [key for key in state_dict if key not in parameters]
        if missing or unexpected:
            raise ShapeError(
                f"state_dict does not match {self!r}: "
                f"missing keys {missing}, unexpected keys {unexpected}"
            )
        loaded = {
            key: _convert_parameter(key, state_dict[key], self._device, self.dtype)
            for key in parameters
        }
        for key, array in loaded.items():
            if array.shape != parameters[key].shape:
                raise ShapeError(
                    f"size mismatch for {key}: state_dict has {list(array.shape)}, "
                    f"but {self!r} has {list(parameters[key].shape)}"
                )
        with self._device.make_current():
            for key, array in loaded.items():
                parameters[key][...] = array

    def to(self: _Self, device: str | None = None, dtype: Any = None) -> _Self:
        """Move the arrays to ``"cpu"`` or ``"cuda"``, or cast them, and return this layer.

        >>> convlib.nn.Conv2d(3, 8, 3).to(dtype="float64").weight.dtype
        dtype('float64')
        """
        parameter_device = self._device if device is None else _parse_device(device)
        dtype = self.dtype if dtype is None else _parse_dtype(dtype)
        if (parameter_device, dtype) != (self._device, self.dtype):
            converted = {
                key: _convert_parameter(key, array, parameter_device, dtype)
                for key, array in self.state_dict().items()
            }
            vars(self).update(converted)
        return self

    def __repr__(self) -> str:
        zeros, ones = self._expand_per_axis(0), self._expand_per_axis(1)
        defaults = {"padding": zeros, "dilation": ones, "output_padding": zeros, "groups": 1}
        defaults |= {"bias": True, "padding_mode": "zeros", "device": "cpu", "dtype": "float32"}
        defaults["precision"] = "auto"
        values = vars(self) | {"bias": self.bias is not None}
        values |= {"device": self.device, "dtype": self.dtype.name}
        changed = [name for name, default in defaults.items() if values[name] != default]
        options = ", ".join(f"{n}={values[n]!r}" for n in ("kernel_size", "stride", *changed))
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, {options})"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "arguments": {name: getattr(self, name) for name in _ARGUMENTS},
            "device": self.device,
            "arrays": {key: _to_numpy(key, array) for key, array in self.state_dict().items()},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._configure(**{"precision": "auto"} | state["arguments"])  # Format 1 has none.
        self.weight, self.bias = state["arrays"]["weight"], state["arrays"].get("bias")
        self.to(state["device"])


class _ArrayConv(_ArrayLayer):
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        device: str | None = None,
        dtype: Any = None,
        rng: "int | np.random.Generator | None" = None,
        precision: Precision = "auto",
    ) -> None:
        self._configure(
            in_channels, out_channels, kernel_size, stride, padding, 0, dilation, groups,
            padding_mode, precision,
        )  # fmt: skip
        self._initialize(bias, device, dtype, rng)

    def __call__(self, input: Array) -> Array:
        operands = (input, self.weight, self.bias, None, None)
        return plan_convolution(OUTPUT, self._make_convolution(), operands).run(operands)


class _ArrayConvTranspose(_ArrayLayer):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: PaddingMode = "zeros",
        device: str | None = None,
        dtype: Any = None,
        rng: "int | np.random.Generator | None" = None,
        precision: Precision = "auto",
    ) -> None:
        self._configure(
            in_channels, out_channels, kernel_size, stride, padding, output_padding, dilation,
            groups, padding_mode, precision,
        )  # fmt: skip
        self._initialize(bias, device, dtype, rng)

    def __call__(self, input: Array, output_size: Ints | None = None) -> Array:
        operands = (input, self.weight, self.bias, None, None)
        return plan_convolution(OUTPUT, self._make_convolution(output_size), operands).run(operands)


class Conv1d(_ArrayConv):
    """`convlib.conv1d` with its own weight and bias. The arguments are those of `Conv2d`.

    >>> convlib.nn.Conv1d(2, 4, 3, padding="causal")(np.ones((2, 10), "float32")).shape
    (4, 10)
    """

    _rank = 1


class Conv2d(_ArrayConv):
    """`convlib.conv2d` with its own `weight` and `bias`, initialised as PyTorch does.

    It takes the arguments of ``torch.nn.Conv2d``, with every padding and mode of `convlib.conv2d`.
    `device` is ``"cpu"`` or ``"cuda"``, `dtype` is float32 by default, `rng` is a seed or a
    NumPy ``Generator``, and `precision` applies to the call and its gradients.

    >>> layer = convlib.nn.Conv2d(3, 8, 3, padding=1, rng=0)
    >>> layer
    Conv2d(3, 8, kernel_size=(3, 3), stride=(1, 1), padding=(1, 1))
    >>> layer(np.ones((4, 3, 16, 16), "float32")).shape
    (4, 8, 16, 16)
    """

    _rank = 2


class Conv3d(_ArrayConv):
    """`convlib.conv3d` with its own weight and bias. The arguments are those of `Conv2d`.

    >>> convlib.nn.Conv3d(2, 4, (1, 3, 3)).weight.shape
    (4, 2, 1, 3, 3)
    """

    _rank = 3


class ConvTranspose1d(_ArrayConvTranspose):
    """`convlib.conv_transpose1d` as a layer. The arguments are those of `ConvTranspose2d`.

    >>> convlib.nn.ConvTranspose1d(2, 1, 16, 8, 4)(np.ones((2, 10), "float32")).shape
    (1, 80)
    """

    _rank = 1


class ConvTranspose2d(_ArrayConvTranspose):
    """`convlib.conv_transpose2d` with its own `weight` and `bias`.

    It takes the arguments of ``torch.nn.ConvTranspose2d``, and `device`, `dtype`, `rng` and
    `precision` as `Conv2d` does.

    >>> layer = convlib.nn.ConvTranspose2d(8, 3, 3, stride=2, padding=1)
    >>> layer(np.ones((8, 5, 5), "float32"), output_size=(10, 9)).shape
    (3, 10, 9)
    """

    _rank = 2


class ConvTranspose3d(_ArrayConvTranspose):
    """`convlib.conv_transpose3d` as a layer. The arguments are those of `ConvTranspose2d`.

    >>> convlib.nn.ConvTranspose3d(2, 4, 2, stride=2).weight.shape
    (2, 4, 2, 2, 2)
    """

    _rank = 3

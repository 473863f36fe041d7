"""The layers, `convert` and `revert`. Saved models refer to this module path, so it is fixed."""

from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from .._call.arguments import PRECISIONS, check_choice
from .._call.sizes import compute_transposed_size
from .._common.aliases import Ints, Precision
from .._common.geometry import compute_window_extent
from .._convolution import Convolution
from ._dispatch import dispatch_convolution
from ._passes import ConvolutionPass
from ._private import ConvNd, compute_output_padding, get_padding_widths, is_intercepted

_Model = TypeVar("_Model", bound=nn.Module)

_SUPPORTED_DTYPES = (
    torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.complex128,
)  # fmt: skip


class _ConvertedLayer(ConvNd):
    """The base of the converted layers, which adds only the attribute `precision` to PyTorch's."""

    _rank: ClassVar[int]
    precision: Precision

    def __init__(self, precision: Precision, *arguments: Any) -> None:
        check_choice("precision", precision, PRECISIONS)
        super().__init__(*arguments)
        self.precision = precision

    def _needs_pytorch_fallback(self, input: Any, weight: Tensor, bias: Tensor | None) -> bool:
        """Return whether to call PyTorch's convolution: for intercepted or unsupported tensors."""
        if is_intercepted((input, weight, bias)):
            return not self._is_rejected_by_pytorch(input, weight)
        is_strided = input is not None and input.layout is torch.strided and not input.is_nested
        is_supported = weight.dtype in _SUPPORTED_DTYPES and (weight.is_cpu or weight.is_cuda)
        return not (is_strided and is_supported) or str(self.padding_mode) == "constant"

    def _is_rejected_by_pytorch(self, input: Any, weight: Any) -> bool:
        """Return whether PyTorch would reject the call, for mixed dtypes or too wide a padding."""
        if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
            return False
        dtypes = (input.dtype, weight.dtype)
        if len({(dtype.is_floating_point, dtype.is_complex) for dtype in dtypes}) > 1:
            return True
        if self.padding_mode not in ("reflect", "circular"):
            return False
        # A traced or symbolic size is not compared, since that would specialize the graph on it.
        return any(
            type(size) is int and max(widths) + (self.padding_mode == "reflect") > size
            for size, widths in zip(input.shape[::-1], get_padding_widths(self)[::-1], strict=False)
        )

    def _convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, output_size: Ints | None
    ) -> Tensor:
        padding = self.padding if self.padding_mode == "zeros" else get_padding_widths(self)
        convolution = Convolution(
            self._rank, self.transposed, self.stride, padding, self.dilation, self.groups,
            self.padding_mode, self.output_padding, output_size, self.precision,
        )  # fmt: skip
        return dispatch_convolution(ConvolutionPass(convolution), (input, weight, bias, None))

    def extra_repr(self) -> str:
        arguments = super().extra_repr()  # type: ignore[no-untyped-call]
        return f"{arguments}, precision={self.precision!r}"


class _ConvertedConv(_ConvertedLayer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        precision: Precision = "auto",
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, padding)
        super().__init__(precision, *sizes, dilation, groups, bias, padding_mode, device, dtype)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._needs_pytorch_fallback(input, weight, bias):
            return super()._conv_forward(input, weight, bias)
        return self._convolve(input, weight, bias, None)


class _ConvertedConvTranspose(_ConvertedLayer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        precision: Precision = "auto",
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, padding)
        super().__init__(
            precision, *sizes, output_padding, groups, bias, dilation, padding_mode, device, dtype
        )

    def forward(self, input: Tensor, output_size: Ints | None = None) -> Tensor:
        # Each attribute is read once, because a parametrization may be stateful.
        weight, bias = self.weight, self.bias
        if not self._needs_pytorch_fallback(input, weight, bias):
            return self._convolve(input, weight, bias, output_size)
        function = getattr(torch, f"conv_transpose{self._rank}d")
        output_padding = self._compute_output_padding(input, output_size)
        result: Tensor = function(
            input,
            weight,
            bias,
            self.stride,
            self.padding,
            output_padding,
            self.groups,
            self.dilation,
        )
        return result

    def _compute_output_padding(self, input: Any, output_size: Any) -> Any:
        """Return the `output_padding` that gives `output_size`."""
        if output_size is None:
            return self.output_padding
        if not (isinstance(input, Proxy) or isinstance(output_size, Proxy)):
            return compute_output_padding(self, input, output_size)
        # fx traces into this layer, unlike PyTorch's layers, and cannot trace PyTorch's checks.
        axes: Any = zip(self.stride, self.padding, self.dilation, self.kernel_size, strict=True)
        return [
            output_size[axis]
            - compute_transposed_size(
                input.size(axis), stride, compute_window_extent(kernel_size, dilation), 2 * padding
            )
            for axis, (stride, padding, dilation, kernel_size) in enumerate(axes, -self._rank)
        ]


class Conv1d(_ConvertedConv, nn.Conv1d):
    """``torch.nn.Conv1d`` on convlib's kernels. It also takes `precision`.

    >>> convlib.torch.Conv1d(2, 4, 3)(torch.ones(2, 5)).shape
    torch.Size([4, 3])
    """

    _rank = 1


class Conv2d(_ConvertedConv, nn.Conv2d):
    """``torch.nn.Conv2d`` on convlib's kernels. It also takes `precision`.

    >>> convlib.torch.Conv2d(2, 4, 3)(torch.ones(2, 5, 5)).shape
    torch.Size([4, 3, 3])
    """

    _rank = 2


class Conv3d(_ConvertedConv, nn.Conv3d):
    """``torch.nn.Conv3d`` on convlib's kernels. It also takes `precision`.

    >>> convlib.torch.Conv3d(2, 4, 3)(torch.ones(2, 5, 5, 5)).shape
    torch.Size([4, 3, 3, 3])
    """

    _rank = 3


class ConvTranspose1d(_ConvertedConvTranspose, nn.ConvTranspose1d):
    """``torch.nn.ConvTranspose1d`` on convlib's kernels. It also takes `precision`.

    >>> convlib.torch.ConvTranspose1d(2, 4, 3)(torch.ones(2, 5)).shape
    torch.Size([4, 7])
    """

    _rank = 1


class ConvTranspose2d(_ConvertedConvTranspose, nn.ConvTranspose2d):
    """``torch.nn.ConvTranspose2d`` on convlib's kernels. It also takes `precision`.

    >>> convlib.torch.ConvTranspose2d(2, 4, 3)(torch.ones(2, 5, 5)).shape
    torch.Size([4, 7, 7])
    """

    _rank = 2


class ConvTranspose3d(_ConvertedConvTranspose, nn.ConvTranspose3d):
    """``torch.nn.ConvTranspose3d`` on convlib's kernels. It also takes `precision`.

    >>> convlib.torch.ConvTranspose3d(2, 4, 3)(torch.ones(2, 5, 5, 5)).shape
    torch.Size([4, 7, 7, 7])
    """

    _rank = 3


_PYTORCH_CLASSES: dict[Any, Any] = {
    cls: getattr(nn, cls.__name__)
    for cls in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}
_CONVERTED_CLASSES = {
    module_class: converted_class
    for converted_class, pytorch_class in _PYTORCH_CLASSES.items()
    for module_class in (
        converted_class,
        pytorch_class,
        getattr(nn, f"Lazy{converted_class.__name__}"),
    )
}


def _iterate_modules(function_name: str, model: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function_name}: model must be a torch.nn.Module, not {type(model).__name__}"
        )
    return model.modules()


def _set_class(module: nn.Module, module_class: Any) -> None:
    if parametrize.is_parametrized(module):
        # The generated class holds the properties, and deep copies of `module` share it.
        generated_class = type(module)
        module.__class__ = type(
            generated_class.__name__, (module_class,), dict(vars(generated_class))
        )
    elif isinstance(module, LazyModuleMixin):
        module.cls_to_become = module_class
    else:
        module.__class__ = module_class


def convert(model: _Model, precision: Precision = "auto") -> _Model:
    """Make the convolution layers of `model` run on convlib, in place, and return it.

    Each layer stays the same object, with its parameters, hooks and parametrizations. Subclasses
    of PyTorch's layers are not converted, since they may override the computation.

    >>> convlib.torch.convert(torch.nn.Sequential(torch.nn.Conv1d(2, 4, 3)))[0]
    Conv1d(2, 4, kernel_size=(3,), stride=(1,), precision='auto')
    """
    modules = _iterate_modules("convert", model)
    check_choice("precision", precision, PRECISIONS)
    for module in modules:
        if converted_class := _CONVERTED_CLASSES.get(
            parametrize.type_before_parametrizations(module)
        ):
            vars(module)["precision"] = precision
            _set_class(module, converted_class)
    return model


def revert(model: _Model) -> _Model:
    """Restore the PyTorch classes of converted layers, in place, and return `model`.

    >>> convlib.torch.revert(convlib.torch.Conv1d(2, 4, 3))
    Conv1d(2, 4, kernel_size=(3,), stride=(1,))
    """
    for module in _iterate_modules("revert", model):
        module_class = parametrize.type_before_parametrizations(module)
        converted_class = (
            module.cls_to_become if isinstance(module, LazyModuleMixin) else module_class
        )
        if converted_class in _PYTORCH_CLASSES:
            del vars(module)["precision"]
            _set_class(module, _PYTORCH_CLASSES[converted_class])
            vars(module).pop("cls_to_become", None)
    return model

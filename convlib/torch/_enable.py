"""`enable` and `disable`: registration of convlib's kernels for PyTorch's convolution operators."""

import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call.arguments import PRECISIONS, check_choice, check_grad_output, parse_ints
from .._call.settings import SettingStack
from .._common.aliases import Precision
from .._common.cache import get_or_create
from .._convolution import Convolution
from ..errors import ShapeError
from ._passes import (
    ConvolutionPass,
    ResultSpec,
    compute_bias_gradient,
    infer_result_spec,
    make_layout_key,
    run_with_result_spec,
)
from ._untraced import disable_tracing

# The passes of one call by `result_role`. An empty dictionary means a fallback to PyTorch.
_PassTable = dict[str, tuple[ConvolutionPass, ResultSpec]]


def _is_supported(dtype: torch.dtype, device: torch.device) -> bool:
    if dtype is not torch.bfloat16:
        return dtype in (torch.float16, torch.float32, torch.float64)
    has_amx = device.type == "cpu" and torch.cpu.get_capabilities().get("amx_bf16")
    return not has_amx and find_spec("ml_dtypes") is not None


def _make_passes(precision: Precision, tensors: Any, options: Any) -> _PassTable:
    """Plan the forward pass, or both gradient passes if `grad_output` is given.

    `tensors` is ``(input, weight, bias, grad_output)``, and `options` holds ATen's arguments from
    `stride` to `groups`. An empty, unsupported or invalid call gives no passes, so that it falls
    back to PyTorch and raises PyTorch's errors.
    """
    input, weight, bias, grad_output = tensors
    stride, padding, dilation, transposed, output_padding, groups = options
    rank = weight.dim() - 2
    tensor_types = {(tensor.dtype, tensor.device) for tensor in tensors if tensor is not None}
    if len(tensor_types) > 1 or not _is_supported(*tensor_types.pop()):
        return {}
    if not (1 <= rank <= 3 and input.dim() == rank + 2 and input.numel() and weight.numel()):
        return {}
    convolution = Convolution(
        rank, bool(transposed), stride, padding, dilation, groups,
        output_padding=output_padding, precision=precision,
    )  # fmt: skip
    try:
        shape = convolution.make_request(tuple(input.shape), tuple(weight.shape)).shape
        if grad_output is not None:
            check_grad_output(tuple(grad_output.shape), shape)
        if any(parse_ints("output_padding", output_padding, rank)) and not transposed:
            return {}
    except ShapeError:
        return {}
    if bias is not None and bias.shape != shape[1:2]:
        return {}

    def make_entry(
        role: str, first: Tensor, second: Tensor, primal: Tensor | None = None
    ) -> tuple[ConvolutionPass, ResultSpec]:
        layout = (None, None) if primal is None else (tuple(primal.shape), primal.stride())
        conv_pass = ConvolutionPass(convolution, role, *layout)
        return conv_pass, infer_result_spec(conv_pass, (first, second, None, None))

    if grad_output is None:
        return {"output": make_entry("output", input, weight)}
    return {
        "input": make_entry("input", grad_output, weight, primal=input),
        "weight": make_entry("weight", input, grad_output, primal=weight),
    }


def _get_passes(precision: Precision, tensors: Any, options: Any) -> _PassTable:
    key = make_layout_key(_make_passes, tensors, (precision, options))
    return get_or_create(key, _make_passes, precision, tensors, options)


def _run_forward(
    precision: Precision, original_kernel: Any, dispatch_keys: Any, *arguments: Any
) -> Any:
    input, weight, bias = arguments[:3]
    tensors = (input, weight, bias, None)
    passes = _get_passes(precision, tensors, arguments[3:9])
    if not passes:
        return original_kernel.call_boxed(dispatch_keys, *arguments)
    return run_with_result_spec(*passes["output"], tensors)


def _run_backward(
    precision: Precision, original_kernel: Any, dispatch_keys: Any, *arguments: Any
) -> Any:
    grad_output, input, weight = arguments[:3]
    output_mask = arguments[10]
    tensors = (input, weight, None, grad_output)
    passes = _get_passes(precision, tensors, arguments[4:10])
    if not passes:
        return original_kernel.call_boxed(dispatch_keys, *arguments)
    gradients: list[Tensor | None] = [None] * 3
    if output_mask[0]:
        gradients[0] = run_with_result_spec(*passes["input"], (grad_output, weight, None, None))
    if output_mask[1]:
        gradients[1] = run_with_result_spec(*passes["weight"], (input, grad_output, None, None))
    if output_mask[2]:
        gradients[2] = compute_bias_gradient(grad_output, weight.dim() - 2)
    return tuple(gradients)


# All other convolution operators call these two, and traced modules call the first directly.
_KERNELS = {"aten::_convolution": _run_forward, "aten::convolution_backward": _run_backward}


class _EnableSetting(NamedTuple):
    precision: Precision = "auto"
    devices: frozenset[str] = frozenset()


class _KernelRegistration:
    """The owner of a ``torch.library.Library``, whose kernels are registered until it is freed."""

    def __init__(self) -> None:
        self.library: Any = None
        # Another thread may be inside a kernel's wrapper, waiting for the GIL, when the kernel is
        # unregistered. These handles keep the wrappers alive.
        self.handles: list[Any] = []

    def apply_setting(self, setting: _EnableSetting) -> None:
        self.library = None
        with warnings.catch_warnings():
            # PyTorch registers `convolution_backward` under the CUDA key itself, and warns when a
            # kernel is registered over another. It restores its own when the library is freed.
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self.library = self._register_kernels(setting) if setting.devices else None

    def _register_kernels(self, setting: _EnableSetting) -> Any:
        library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        for key in map(str.upper, setting.devices):
            for name, kernel in _KERNELS.items():
                bound_kernel = partial(
                    kernel, setting.precision, torch.library.get_kernel(name, key)
                )
                library.impl(name, disable_tracing(bound_kernel), key, with_keyset=True)
                self.handles.append(torch.library.get_kernel(name, key))
        return library


_SETTING_STACK = SettingStack(_EnableSetting(), _KernelRegistration().apply_setting)


def enable(
    precision: Precision = "auto", devices: str | Iterable[str] = ("cpu",)
) -> AbstractContextManager[Any]:
    """Run every convolution of the process on convlib, forward and backward, in all threads.

    The setting lasts until `disable` is called or a ``with`` block ends, which removes only that
    block's setting. If blocks overlap, the most recently opened block that is still open applies.
    `devices` may name ``"cpu"`` and ``"cuda"``. No model or Python function is changed.

    >>> with convlib.torch.enable():
    ...     torch.nn.Conv2d(2, 4, 3)(torch.ones(1, 2, 5, 5)).shape
    torch.Size([1, 4, 3, 3])
    """
    check_choice("precision", precision, PRECISIONS)
    device_names = (
        list(devices) if isinstance(devices, Iterable) and type(devices) is not str else [devices]
    )
    for name in device_names:
        check_choice("devices", name, ("cpu", "cuda"))
    if "cuda" in device_names:
        import_module("cupy")  # A missing CuPy raises here, not in the first convolution.
    return _SETTING_STACK.push(_EnableSetting(precision, frozenset(map(str, device_names))))


def disable() -> None:
    """Restore PyTorch's convolution kernels. Converted layers still run on convlib.

    >>> convlib.torch.disable()
    """
    _SETTING_STACK.reset()

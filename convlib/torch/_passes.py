"""One pass of a convolution on base tensors: inference of the result's layout, and execution."""

from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call.arguments import is_sequence
from .._call.operands import compute_result_dtype
from .._common.aliases import Activation, Array, Shape
from .._common.cache import get_or_create
from .._common.call_key import make_call_key
from .._convolution import (
    OUTPUT,
    Convolution,
    compute_input_gradient,
    compute_weight_gradient,
    plan_convolution,
)
from ._arrays import as_cupy_array, configure_cupy, to_numpy_dtype
from ._dlpack import as_host_array, encode_layouts
from ._layout import StridedShape, compute_dense_strides, is_result_channels_last
from ._pages import prefer_huge_pages
from ._private import has_cudnn, has_onednn
from ._untraced import disable_tracing

# A convolution relates three tensors, identified by their roles, and each pass computes one from
# the other two. As results, "input" and "weight" denote gradients, and so does "output" as an
# operand.
OPERAND_ROLES = {
    "output": ("input", "weight"),
    "input": ("output", "weight"),
    "weight": ("input", "output"),
}
_TIME_MAJOR_ORDERS = {"output": (2, 0, 1), "input": (2, 0, 1), "weight": (2, 1, 0)}


class ConvolutionPass(NamedTuple):
    """The non-tensor arguments of a pass. `operand_roles` gives the order of its tensors."""

    convolution: Convolution
    result_role: str = "output"
    result_shape: Shape | None = None  # set only for a gradient
    primal_strides: Shape | None = None  # strides of the tensor whose gradient this is, if known
    time_major: bool = False  # whether the result has the memory order of `conv_tbc`
    alpha: float = 1.0
    activation: Activation = None

    @property
    def operand_roles(self) -> tuple[str, ...]:
        return (*OPERAND_ROLES[self.result_role], "bias", "residual")


class ResultSpec(NamedTuple):
    """The arguments with which the result of a pass is allocated."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device

    def allocate(self) -> Tensor:
        shape, strides, dtype, device = self
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _get_output_shape(convolution: Convolution, input: Shape, weight: Shape) -> Shape:
    sizes: Any = convolution.output_size
    if not (is_sequence(sizes) and any(isinstance(size, torch.SymInt) for size in sizes)):
        return convolution.make_request(input, weight).shape
    # Parsing a symbolic size would specialize the compiled code on it. The kernel checks it later.
    rank = convolution.rank
    return (*input[: -rank - 1], weight[1] * convolution.groups, *sizes[-rank:])


def infer_result_spec(conv_pass: ConvolutionPass, tensors: Any) -> ResultSpec:
    """Return the layout of the result of `run_pass` for `tensors`, which may be fake tensors."""
    roles, device = conv_pass.operand_roles, tensors[0].device
    arrays, shapes_by_role = {}, {}
    for role, tensor in zip(roles, tensors, strict=True):
        if tensor is None:
            continue
        if tensor.device != device:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {roles[0]} is on "
                f"{device} and {role} is on {tensor.device}"
            )
        arrays[role] = SimpleNamespace(dtype=to_numpy_dtype(tensor.dtype))
        shapes_by_role[role] = StridedShape(tuple(tensor.shape), tensor.stride())
    convolution = conv_pass.convolution
    shape = conv_pass.result_shape or _get_output_shape(
        convolution, shapes_by_role["input"].shape, shapes_by_role["weight"].shape
    )
    dtype = getattr(torch, compute_result_dtype(arrays, arrays)[0].name)
    order = list(range(len(shape)))
    shapes_by_role[conv_pass.result_role] = StridedShape(
        shape, conv_pass.primal_strides or compute_dense_strides(shape, order)
    )
    if conv_pass.time_major:
        order = list(_TIME_MAJOR_ORDERS[conv_pass.result_role])
    elif is_result_channels_last(
        convolution,
        conv_pass.result_role,
        shapes_by_role["input"],
        shapes_by_role["weight"],
        dtype,
        device,
    ):
        order.append(order.pop(-convolution.rank - 1))
    return ResultSpec(shape, compute_dense_strides(shape, order), dtype, device)


def make_layout_key(function: Callable[..., Any], tensors: Any, options: Any) -> Hashable:
    """Return a cache key of `options`, the layouts of `tensors`, and PyTorch's backend settings."""
    # In a new thread, `get_num_threads` also copies PyTorch's thread count to the OpenMP state,
    # from which convlib reads it.
    settings = (torch.get_num_threads(), has_onednn(), has_cudnn())
    option_key = make_call_key(function, (), (options, settings))
    layout_key = encode_layouts(tensors)
    return option_key and layout_key and (option_key, layout_key)


@disable_tracing
def run_pass(conv_pass: ConvolutionPass, tensors: Any) -> Tensor:
    """Compute a pass on strided CPU or CUDA tensors, without recording it in autograd."""
    # The last two fields, `alpha` and `activation`, do not affect the layout of the result.
    key = make_layout_key(run_pass, tensors, conv_pass[:-2])
    result_spec = get_or_create(key, infer_result_spec, conv_pass, tensors)
    return run_with_result_spec(conv_pass, result_spec, tensors)


def run_with_result_spec(
    conv_pass: ConvolutionPass, result_spec: ResultSpec, tensors: Any
) -> Tensor:
    result = result_spec.allocate()
    if result.is_cpu:
        out = as_host_array(result)
        prefer_huge_pages(out)
        _compute_pass(conv_pass, out, *map(as_host_array, tensors))
    else:
        with configure_cupy(result.device):
            arrays = [None if tensor is None else as_cupy_array(tensor) for tensor in tensors]
            _compute_pass(conv_pass, as_cupy_array(result), *arrays)
    return result


def _compute_pass(
    conv_pass: ConvolutionPass,
    out: Array,
    first: Array,
    second: Array,
    bias: Array,
    residual: Array,
) -> None:
    convolution = conv_pass.convolution
    if conv_pass.result_role == "output":
        operands = (first, second, bias, residual, out)
        plan = plan_convolution(OUTPUT, convolution, operands, conv_pass.activation)
        plan.run(operands, conv_pass.alpha)
    elif conv_pass.result_role == "input":
        compute_input_gradient(convolution, out.shape, second, first, out)
    else:
        compute_weight_gradient(convolution, first, out.shape, second, out)


def compute_bias_gradient(grad_output: Tensor, rank: int) -> Tensor:
    axes = [axis for axis in range(grad_output.dim()) if axis != grad_output.dim() - rank - 1]
    # Without `dtype`, CUDA autocast would promote the sum to float32.
    return grad_output.sum(axes, dtype=grad_output.dtype)

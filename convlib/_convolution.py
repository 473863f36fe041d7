"""The internal interface on which the public functions, `nn` and `convlib.torch` are built.

operands = (input, weight, bias, residual, out)
plan = plan_convolution(OUTPUT, Convolution(rank=2, transposed=False, padding=1), operands)
result = plan.run(operands)
"""

from . import _dask
from ._call.arguments import check_grad_output, parse_shape
from ._call.checks import Operation
from ._call.options import Convolution, Options
from ._call.plans import ConvolutionPlan, plan_convolution
from ._call.requests import Request
from ._call.sizes import derive_transposed_padding
from ._common.aliases import Array, Shape
from ._common.problem import Primitive

__all__ = [
    "INPUT_GRADIENT",
    "OUTPUT",
    "TRANSPOSED_WEIGHT_GRADIENT",
    "WEIGHT_GRADIENT",
    "Convolution",
    "ConvolutionPlan",
    "compute_input_gradient",
    "compute_weight_gradient",
    "plan_convolution",
]


def _make_output_request(input_shape: Shape, weight_shape: Shape, options: Options) -> Request:
    return options.convolution.make_request(input_shape, weight_shape)


def _make_input_gradient_request(
    grad_output_shape: Shape, weight_shape: Shape, options: Options
) -> Request:
    input_shape = parse_shape("input_size", options.gradient_shape)
    forward = options.convolution.make_request(input_shape, weight_shape)
    check_grad_output(grad_output_shape, forward.shape)
    primitive = Primitive.FORWARD if options.convolution.transposed else Primitive.INPUT_GRADIENT
    return forward._replace(primitive=primitive, shape=input_shape)


def _make_weight_gradient_request(
    input_shape: Shape, grad_output_shape: Shape, options: Options
) -> Request:
    weight_shape = parse_shape("weight_size", options.gradient_shape)
    forward = options.convolution.make_request(input_shape, weight_shape)
    check_grad_output(grad_output_shape, forward.shape)
    return forward._replace(primitive=Primitive.WEIGHT_GRADIENT, shape=weight_shape)


def _make_transposed_weight_gradient_request(
    grad_output_shape: Shape, input_shape: Shape, options: Options
) -> Request:
    return _make_weight_gradient_request(input_shape, grad_output_shape, options)


OUTPUT = Operation("input", "weight", _make_output_request, _dask.convolve, is_forward=True)
INPUT_GRADIENT = Operation("grad_output", "weight", _make_input_gradient_request, _dask.convolve)
WEIGHT_GRADIENT = Operation("input", "grad_output", _make_weight_gradient_request, _dask.convolve)
# The primitive's x is the output of a transposed convolution, so the operands are in reverse order.
TRANSPOSED_WEIGHT_GRADIENT = Operation(
    "grad_output", "input", _make_transposed_weight_gradient_request, _dask.convolve
)


def compute_input_gradient(
    convolution: Convolution,
    input_shape: Shape,
    weight: Array,
    grad_output: Array,
    out: Array | None = None,
) -> Array:
    """Plan and run the input gradient. `convolution` may have an `output_size`."""
    if convolution.output_size is not None:
        convolution, index = _remove_output_size(convolution, input_shape, weight.shape)
        grad_output = grad_output[(..., *index)]
    operands = (grad_output, weight, None, None, out)
    return plan_convolution(INPUT_GRADIENT, convolution, operands, None, input_shape).run(operands)


def compute_weight_gradient(
    convolution: Convolution,
    input: Array,
    weight_shape: Shape,
    grad_output: Array,
    out: Array | None = None,
) -> Array:
    """Plan and run the weight gradient. `convolution` may have an `output_size`."""
    if convolution.output_size is not None:
        convolution, index = _remove_output_size(convolution, input.shape, weight_shape)
        grad_output = grad_output[(..., *index)]
    if convolution.transposed:
        operation, operands = TRANSPOSED_WEIGHT_GRADIENT, (grad_output, input, None, None, out)
    else:
        operation, operands = WEIGHT_GRADIENT, (input, grad_output, None, None, out)
    return plan_convolution(operation, convolution, operands, None, weight_shape).run(operands)


def _remove_output_size(
    convolution: Convolution, input_shape: Shape, weight_shape: Shape
) -> tuple[Convolution, list[slice]]:
    """Express `output_size` as `padding` and `output_padding`, as the public gradients take it.

    Also returns, for each spatial axis, the slice of `grad_output` that those arguments describe.
    """
    axes = convolution.make_request(input_shape, weight_shape).geometry.axes
    padding, output_padding, sizes = zip(*map(derive_transposed_padding, axes), strict=True)
    equivalent = convolution._replace(
        padding=padding, output_padding=output_padding, output_size=None
    )
    return equivalent, [slice(size) for size in sizes]

"""The straight-through gradients of `convlib.ops`, which `convlib.grad` exports."""

from math import prod
from typing import NamedTuple

from .._call.arguments import check_grad_output, parse_real, parse_shape
from .._call.bias import compute_bias_gradient
from .._common.aliases import Array, Shape, Sizes
from .._common.cache import call_cached
from .operands import (
    OperandContext,
    compute_broadcast_shape,
    compute_matmul_shape,
    compute_shift_scale,
    flatten_to_matrix,
)


def converting_relu(input: Array, grad_output: Array, shift: int = 2) -> Array:
    """The gradient of `convlib.ops.converting_relu`: ``grad_output * (input > 0) / 2**shift``.

    >>> convlib.grad.converting_relu([-1, 0, 500], [8, 8, 8])
    array([0., 0., 2.])
    """
    scale = compute_shift_scale(shift)
    with OperandContext(input=input, grad_output=grad_output) as operands:
        input, grad_output = operands.get_real_arrays()
        check_grad_output(grad_output.shape, input.shape)
        device = operands.device
        is_positive = device.cast(input, device.get_arithmetic_dtype(input.dtype)) > 0
        masked = device.cast(grad_output, operands.compute_dtype) * is_positive
        masked *= scale
        return operands.make_result(masked)


def add(input_size: Sizes, other_size: Sizes, grad_output: Array) -> tuple[Array, Array]:
    """Both gradients of `convlib.ops.add`: `grad_output`, summed over each one's broadcast axes.

    >>> convlib.grad.add((2, 1), (3,), np.ones((2, 3)))[1]
    array([2., 2., 2.])
    """
    with OperandContext(grad_output=grad_output) as operands:
        grad_output = operands.device.cast(operands.get_real_arrays()[0], operands.dtype)
        first, second = call_cached(_plan_reductions, (), input_size, other_size, grad_output.shape)
        return _reduce(grad_output, first), _reduce(grad_output, second)


class _Reduction(NamedTuple):
    """The sum of `grad_output` over the axes along which one operand was broadcast."""

    shape: Shape  # of the operand
    axis_order: Shape  # the axes that are not reduced, then those that are
    matrix_shape: Shape  # (element count of the operand, reduction size)


def _plan_reductions(input_size: Sizes, other_size: Sizes, output_shape: Shape) -> list[_Reduction]:
    shapes = parse_shape("input_size", input_size), parse_shape("other_size", other_size)
    check_grad_output(output_shape, compute_broadcast_shape(*shapes))
    reductions = []
    for shape in shapes:
        aligned_shape = (1,) * (len(output_shape) - len(shape)) + shape
        reduced_axes = [axis for axis, size in enumerate(aligned_shape) if size == 1]
        other_axes = [axis for axis in range(len(output_shape)) if axis not in reduced_axes]
        matrix_shape = (prod(shape), prod(output_shape[axis] for axis in reduced_axes))
        reductions.append(_Reduction(shape, (*other_axes, *reduced_axes), matrix_shape))
    return reductions


def _reduce(grad_output: Array, reduction: _Reduction) -> Array:
    shape, axis_order, matrix_shape = reduction
    if matrix_shape[1] == 1:
        return grad_output.copy().reshape(shape)
    # NumPy sums leading axes sequentially, so its rounding error would grow with their size.
    return compute_bias_gradient(
        1, grad_output.transpose(axis_order).reshape(matrix_shape)
    ).reshape(shape)


def matmul(
    input: Array, other: Array, grad_output: Array, gain: float = 1.0
) -> tuple[Array, Array]:
    """Both gradients of `convlib.ops.matmul`.

    >>> convlib.grad.matmul([[1, 2]], [3, 4], [1], gain=2)
    (array([[6., 8.]]), array([2., 4.]))
    """
    gain = parse_real("gain", gain)
    with OperandContext(input=input, other=other, grad_output=grad_output) as operands:
        input, other, grad_output = operands.cast_to_compute_dtype()
        check_grad_output(grad_output.shape, compute_matmul_shape(input.shape, other.shape))
        column_axis_count = other.ndim - 1
        scaled = gain * flatten_to_matrix(grad_output, column_axis_count)
        grad_input = scaled @ flatten_to_matrix(other, column_axis_count).conj().T
        grad_other = flatten_to_matrix(input, 1).conj().T @ scaled
        return (
            operands.make_result(grad_input.reshape(input.shape)),
            operands.make_result(grad_other.reshape(other.shape)),
        )

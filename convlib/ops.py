"""Saturating operations, for pipelines that model 8-bit accelerators.

Below, ``q(x) = clip(floor(x), -128, 127)``. Results keep the operands' floating dtype, and the
gradients have the same names in `convlib.grad`.
"""

from ._call.arguments import parse_int, parse_real
from ._common.aliases import Array
from ._ops.operands import (
    OperandContext,
    compute_broadcast_shape,
    compute_matmul_shape,
    compute_shift_scale,
    flatten_to_matrix,
)
from .errors import ShapeError

__all__ = ["add", "argmax", "converting_relu", "matmul"]


def converting_relu(input: Array, shift: int = 2) -> Array:
    """Rectify 8-bit values into 5-bit activations: ``clip(floor(q(input) / 2**shift), 0, 31)``.

    >>> convlib.ops.converting_relu([-5, 7.9, 500])
    array([ 0.,  1., 31.])
    """
    scale = compute_shift_scale(shift)
    with OperandContext(input=input) as operands:
        # Clipping first, and flooring once, gives the same values in half as many passes.
        upper_bound = 127 if scale < 0.5 else 31 / scale
        values = operands.xp.asarray(operands.cast_to_arithmetic_dtype()[0].clip(0, upper_bound))
        values *= scale
        return operands.make_result(operands.xp.floor(values, values))


def add(input: Array, other: Array) -> Array:
    """The saturating sum ``q(q(input) + q(other))``, with broadcasting.

    >>> convlib.ops.add([100, 1.5, -500], 50)
    array([127.,  51., -78.])
    """
    with OperandContext(input=input, other=other) as operands:
        input, other = operands.quantize()
        destination = (
            input if compute_broadcast_shape(input.shape, other.shape) == input.shape else None
        )
        return operands.make_result(operands.saturate(operands.xp.add(input, other, destination)))


def matmul(input: Array, other: Array, gain: float = 1.0) -> Array:
    """``gain * input @ other``, contiguous and not saturated. `other` is 1-D or 2-D.

    >>> convlib.ops.matmul([[1, 2], [3, 4]], [10, 100], gain=0.5)
    array([105., 215.])
    """
    gain = parse_real("gain", gain)
    with OperandContext(input=input, other=other) as operands:
        input, other = operands.cast_to_compute_dtype()
        shape = compute_matmul_shape(input.shape, other.shape)
        product = flatten_to_matrix(input, 1) @ other
        product *= gain
        return operands.make_result(product.reshape(shape))


def argmax(input: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """The index of the first maximum of ``q(input)``, along `dim` or in the flattened array.

    >>> convlib.ops.argmax([[1.2, 1.9], [127, 500], [0, 3]], dim=1)
    array([0, 0, 1])
    """
    with OperandContext(input=input) as operands:
        (input,) = operands.quantize()
        if dim is not None:
            dim = parse_int("dim", dim)
            if not -input.ndim <= dim < input.ndim:
                raise ShapeError(f"dim={dim} is out of range for input of size {list(input.shape)}")
        if not (input.size if dim is None else input.shape[dim]):
            raise ShapeError(f"input of size {list(input.shape)} has no maximum along dim={dim}")
        return operands.xp.asarray(input.argmax(dim, keepdims=bool(keepdim)))

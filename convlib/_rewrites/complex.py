"""A complex convolution as a real one with twice the channels.

    [re y]   [re w  -im w] [re x]
    [im y] = [im w   re w] [im x]

Only the weights are converted; loaders and epilogues access the two parts of x and y in place.
The real matrix's transpose is the conjugate transpose, which is the gradients' convention.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from .._common.aliases import Array
from .._common.device import Device, Kernel, Packed
from .._common.epilogue import IDENTITY_EPILOGUE, Epilogue
from .._common.problem import Primitive, Problem, get_accumulator_dtype
from .rewrite import Rewrite, RewriteKernel


class ComplexAsReal(Rewrite):
    """Its subproblem is `problem` itself, which a device computes with the real weight matrix."""

    def __init__(self, problem: Problem, conjugate: bool) -> None:
        super().__init__(problem, [problem])
        self.conjugate = conjugate

    def make_kernel(self, device: Device, kernels: Sequence[Kernel]) -> Kernel:
        if self.problem.primitive is Primitive.WEIGHT_GRADIENT:
            return _ComplexWeightGradientKernel(device, self, *kernels)
        return _ComplexWeightsKernel(device, self, *kernels)


def _negate_in_place(array: Array) -> None:
    """Flips the sign bit, because CuPy's arithmetic would flush subnormal numbers to zero."""
    bits = array.view(f"u{array.itemsize}")
    bits ^= bits.dtype.type(1 << (8 * array.itemsize - 1))


class _ComplexKernel(RewriteKernel):
    def __init__(self, device: Device, rewrite: ComplexAsReal, kernel: Kernel) -> None:
        super().__init__(device, kernel)
        self.conjugate = rewrite.conjugate
        self.compute_dtype = get_accumulator_dtype(rewrite.problem.dtype)
        geometry = rewrite.problem.geometry
        filters, channels, *taps = geometry.weight_shape
        self.matrix_shape = (2 * filters, 2 * channels, *taps)
        # The matrix of each group has 2 x 2 blocks.
        self.block_shape = (geometry.groups, geometry.group_outputs, channels, *taps)
        self.blocked_shape = (geometry.groups, 2, geometry.group_outputs, 2, channels, *taps)

    def __str__(self) -> str:
        return f"{self.kernel}, on real and imaginary channels"

    @property
    def workspace_bytes(self) -> int:
        matrix_bytes = prod(self.matrix_shape) * self.compute_dtype.itemsize
        return self.kernel.workspace_bytes + 2 * matrix_bytes

    @property
    def nbytes(self) -> int:
        return self.kernel.nbytes

    def _allocate_matrix(self, weight: Array) -> Array:
        """The matrix has the layout of `weight`, so that copies between the two are fast."""
        channels_last = weight.strides[1] < weight.strides[-1]
        return self.device.empty(self.matrix_shape, self.compute_dtype, channels_last)

    def _get_imaginary_blocks(self, blocks: Array) -> tuple[Array, Array]:
        """Returns (the block of the weight's imaginary part, the block of its negation)."""
        lower, upper = blocks[:, 1, :, 0], blocks[:, 0, :, 1]
        return (upper, lower) if self.conjugate else (lower, upper)


class _ComplexWeightsKernel(_ComplexKernel):
    """The forward pass or the input gradient."""

    @property
    def packing(self) -> str | None:
        return (inner := self.kernel.packing) and f"{inner}, complex {self.conjugate}"

    def pack(self, weight: Array) -> Packed:
        matrix = self._make_matrix(weight)
        packed = self.kernel.pack(matrix)
        return packed._replace(nbytes=packed.nbytes + matrix.nbytes)

    def _make_matrix(self, weight: Array) -> Array:
        grouped, matrix = weight.reshape(self.block_shape), self._allocate_matrix(weight)
        blocks = matrix.reshape(self.blocked_shape)  # Splitting an axis never copies.
        imaginary, negated = self._get_imaginary_blocks(blocks)
        cast, dtype = self.device.cast, self.compute_dtype
        with np.errstate(all="ignore"):
            blocks[:, 0, :, 0] = blocks[:, 1, :, 1] = cast(grouped.real, dtype)
            imaginary[...] = negated[...] = cast(grouped.imag, dtype)
        _negate_in_place(negated)
        return matrix

    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        matrix = second if isinstance(second, Packed) else self._make_matrix(second)
        self.kernel.run(first, matrix, out, epilogue, workspace)


class _ComplexWeightGradientKernel(_ComplexKernel):
    def run(
        self, first: Array, second: Array, out: Array, epilogue: Epilogue, workspace: Array | None
    ) -> None:
        matrix = self._allocate_matrix(out)
        self.kernel.run(first, second, matrix, IDENTITY_EPILOGUE, workspace)
        blocks = matrix.reshape(self.blocked_shape)
        real, (imaginary, negated) = blocks[:, 0, :, 0], self._get_imaginary_blocks(blocks)
        _negate_in_place(negated)
        with np.errstate(all="ignore"):
            self.device.add(real, blocks[:, 1, :, 1])
            self.device.add(imaginary, negated)
            if (residual := epilogue.residual) is not None:
                self.device.add(real, residual.real.reshape(self.block_shape))
                self.device.add(imaginary, residual.imag.reshape(self.block_shape))
        grouped = out.reshape(self.block_shape)
        grouped.real[...], grouped.imag[...] = real, imaginary

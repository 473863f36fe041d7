"""The operations that a kernel applies to its accumulators before it stores them."""

from math import inf
from typing import NamedTuple

from .aliases import Array
from .headers import ACTIVATION_KINDS


class ActivationParams(NamedTuple):
    """The function `activation_kind`, applied to ``clip(value, low, high)``. Both propagate NaN."""

    activation_kind: int = ACTIVATION_KINDS[None]
    slope: float = 0.0  # of a leaky ReLU
    low: float = -inf
    high: float = inf


IDENTITY_ACTIVATION = ActivationParams()


class Epilogue(NamedTuple):
    """``activation(accumulators + bias + alpha * residual)``.

    The only epilogue of a weight gradient, or of an input gradient with a padding mode, is
    accumulation: a residual, with an `alpha` of one.
    """

    bias: Array | None = None
    residual: Array | None = None
    alpha: float = 1.0
    activation: ActivationParams = IDENTITY_ACTIVATION

    def select_region(self, channels: slice, region: tuple[slice, ...]) -> "Epilogue":
        """The epilogue of ``out[region]``, whose channels are `channels`."""
        return self._replace(
            bias=None if self.bias is None else self.bias[channels],
            residual=None if self.residual is None else self.residual[region],
        )


IDENTITY_EPILOGUE = Epilogue()

"""The two exceptions that convlib defines."""


class ShapeError(ValueError, RuntimeError):
    """Shapes or arguments are invalid for the operation.

    It is a ``ValueError`` for handlers written for NumPy and a ``RuntimeError`` for those
    written for PyTorch.
    """


class DTypeError(TypeError, RuntimeError):
    """A dtype is unsupported, or dtypes do not match.

    It is both a ``TypeError`` and a ``RuntimeError``.
    """

"""The linear filters of `scipy.ndimage`, for NumPy, CuPy and Dask arrays of any rank.

Arguments are SciPy's. Integer results are rounded once and saturate, and with `skip_nan` a filter
ignores NaN elements and rescales by the weight of the others. Every other public name
of `scipy.ndimage` resolves to SciPy's own object.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ._common.aliases import Array, Ints
from ._filters import images
from ._filters.calls import filter_derivatives, filter_image
from ._scipy import names as _names
from .errors import ShapeError

_Modes = str | Sequence[str]
_Sigmas = float | Sequence[float]


def _require_weights(weights: Array) -> Array:
    if weights is None:
        raise ShapeError("no filter weights given: weights is None")
    return weights


def _check_skip_nan(skip_nan: bool, order: Ints) -> int:
    """Returns `skip_nan` as an int. Raises if it is combined with a derivative."""
    if skip_nan and np.any(order):
        raise ShapeError("skip_nan requires order=0: a derivative's weights sum to zero")
    return 1 if skip_nan else 0


def correlate(
    input: Array,
    weights: Array,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    skip_nan: bool = False,
) -> Array:
    """Correlate `input` with `weights`. NaN does not propagate through a zero weight.

    Args:
        input: An array of any rank and strides.
        weights: An array with one axis for each of `axes`. Complex weights are conjugated.
        output: An array to write to, or the result's dtype. The default is the input's dtype.
        mode: The boundary mode: ``"reflect"``, ``"constant"``, ``"nearest"``,
            ``"mirror"`` or ``"wrap"``.
        cval: The padding value in ``"constant"`` mode.
        origin: The shift of the window towards index 0, in elements, for all axes or for each.
        axes: The axes to filter. The default is all.
        skip_nan: Whether to ignore NaN elements, and rescale by the weight of the others.

    >>> convlib.ndimage.correlate([[1, 2], [3, 4]], [[0, 1, 10]], mode="constant")
    array([[21,  2],
           [43,  4]])
    """
    options = (cval, 1 if skip_nan else 0, 0, mode, origin, axes)
    return filter_image(images.make_correlation, input, _require_weights(weights), output, *options)


def convolve(
    input: Array,
    weights: Array,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    skip_nan: bool = False,
) -> Array:
    """`correlate` with the weights reversed, and not conjugated.

    >>> convlib.ndimage.convolve([1, np.nan, 3], [0.25, 0.5, 0.25], skip_nan=True)
    array([1., 2., 3.])
    """
    options = (cval, 1 if skip_nan else 0, 1, mode, origin, axes)
    return filter_image(images.make_correlation, input, _require_weights(weights), output, *options)


def correlate1d(
    input: Array,
    weights: Array,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    skip_nan: bool = False,
) -> Array:
    """`correlate` along one axis, where NaN propagates through any weight.

    >>> convlib.ndimage.correlate1d([1, 2, 4, 8], [-1, 1], mode="nearest")
    array([0, 1, 2, 4])
    """
    options = (cval, 1 if skip_nan else 0, 0, axis, mode, origin)
    return filter_image(
        images.make_correlation_1d, input, _require_weights(weights), output, *options
    )


def convolve1d(
    input: Array,
    weights: Array,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    skip_nan: bool = False,
) -> Array:
    """`convolve` along one axis, where NaN propagates through any weight.

    >>> convlib.ndimage.convolve1d([0, 1, 0], [1, 2, 3])
    array([1, 2, 3])
    """
    options = (cval, 1 if skip_nan else 0, 1, axis, mode, origin)
    return filter_image(
        images.make_correlation_1d, input, _require_weights(weights), output, *options
    )


def gaussian_filter(
    input: Array,
    sigma: _Sigmas,
    order: Ints = 0,
    output: Any = None,
    mode: _Modes = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: Ints | None = None,
    axes: Ints | None = None,
    skip_nan: bool = False,
) -> Array:
    """Blur with a Gaussian, or with its derivative of an `order` on each axis.

    The kernel extends `radius` elements to each side, by default `truncate` times `sigma`. The
    other arguments are those of `correlate`.

    >>> photo = np.full((480, 640, 3), 200, "uint8")
    >>> convlib.ndimage.gaussian_filter(photo, 2, axes=(0, 1))[0, 0]
    array([200, 200, 200], dtype=uint8)
    """
    options = (cval, _check_skip_nan(skip_nan, order), axes, sigma, order, mode, truncate, radius)
    return filter_image(images.make_gaussian, input, None, output, *options)


def gaussian_filter1d(
    input: Array,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
    skip_nan: bool = False,
) -> Array:
    """`gaussian_filter` along one axis.

    >>> convlib.ndimage.gaussian_filter1d([0, 0, 100, 0, 0], 1)
    array([ 6, 24, 40, 24,  6])
    """
    options = (cval, _check_skip_nan(skip_nan, order), axis, sigma, order, mode, truncate, radius)
    return filter_image(images.make_gaussian_1d, input, None, output, *options)


def gaussian_laplace(
    input: Array,
    sigma: _Sigmas,
    output: Any = None,
    mode: _Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    **kwargs: Any,
) -> Array:
    """The sum of a Gaussian blur's second derivatives. `kwargs` are `truncate` and `radius`.

    >>> convlib.ndimage.gaussian_laplace([0, 0, 100, 0, 0], 1)
    array([ 20,   0, -40,   0,  20])
    """
    return filter_derivatives(2, input, sigma, output, mode, cval, axes, **kwargs)


def gaussian_gradient_magnitude(
    input: Array,
    sigma: _Sigmas,
    output: Any = None,
    mode: _Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    **kwargs: Any,
) -> Array:
    """The length of a Gaussian blur's gradient. `kwargs` are `truncate` and `radius`.

    >>> convlib.ndimage.gaussian_gradient_magnitude([0, 0, 100, 0, 0], 1)
    array([ 9, 24,  0, 24,  9])
    """
    return filter_derivatives(1, input, sigma, output, mode, cval, axes, **kwargs)


def uniform_filter(
    input: Array,
    size: Ints = 3,
    output: Any = None,
    mode: _Modes = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    skip_nan: bool = False,
) -> Array:
    """The mean of each element's window. The other arguments are those of `correlate`.

    >>> convlib.ndimage.uniform_filter([3, np.nan, 3, 3, 6])
    array([nan, nan, nan,  4.,  5.])
    """
    options = (cval, 1 if skip_nan else 0, axes, size, mode, origin)
    return filter_image(images.make_uniform, input, None, output, *options)


def uniform_filter1d(
    input: Array,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    skip_nan: bool = False,
) -> Array:
    """`uniform_filter` along one axis.

    >>> convlib.ndimage.uniform_filter1d([2, np.nan, 4, 8], 3, skip_nan=True).round(2)
    array([2.  , 3.  , 6.  , 6.67])
    """
    options = (cval, 1 if skip_nan else 0, axis, size, mode, origin)
    return filter_image(images.make_uniform_1d, input, None, output, *options)


def sobel(
    input: Array, axis: int = -1, output: Any = None, mode: _Modes = "reflect", cval: complex = 0.0
) -> Array:
    """A difference along `axis`, under weights of (1, 2, 1) along every other.

    >>> convlib.ndimage.sobel(np.array([[9, 9, 0]], "uint8"), output="int16")
    array([[  0, -36, -36]], dtype=int16)
    """
    return filter_image(images.make_edge_detector, input, None, output, cval, 0, axis, 2, mode)


def prewitt(
    input: Array, axis: int = -1, output: Any = None, mode: _Modes = "reflect", cval: complex = 0.0
) -> Array:
    """A difference along `axis`, under weights of (1, 1, 1) along every other.

    >>> convlib.ndimage.prewitt([[9, 9, 0]])
    array([[  0, -27, -27]])
    """
    return filter_image(images.make_edge_detector, input, None, output, cval, 0, axis, 1, mode)


def laplace(
    input: Array,
    output: Any = None,
    mode: _Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
) -> Array:
    """The sum of the second differences along `axes`.

    >>> convlib.ndimage.laplace([0, 1, 4, 9])
    array([ 1,  2,  2, -5])
    """
    return filter_image(images.make_laplacian, input, None, output, cval, 0, axes, mode)


def __getattr__(name: str) -> Any:
    return _names.get_attribute(globals(), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_names.list_public_names(globals())})


if TYPE_CHECKING:  # This comes last, so that type checkers keep the definitions above.
    from scipy.ndimage import *  # type: ignore  # noqa: F403

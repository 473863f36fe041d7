"""The convolutions, FIR filters and resampling of `scipy.signal`, for NumPy and CuPy arrays.

Arguments are SciPy's, and convlib chooses the algorithm. Integer results are exact and saturate,
and NaN reaches only the outputs whose windows contain it. Every other public name of
`scipy.signal` resolves to SciPy's own object.
"""

from typing import TYPE_CHECKING, Any

from ._common.aliases import Array, Ints
from ._filters import resampling, signals
from ._filters.lfilter import apply_lfilter
from ._filters.signals import convolve_signals
from ._scipy import names as _names


def convolve(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    """Convolve two arrays of the same rank.

    Args:
        in1: An array of any rank and strides.
        in2: An array of the same rank as `in1`.
        mode: ``"full"``; ``"same"``, the center of the full result, with the shape of `in1`; or
            ``"valid"``, the outputs that need no padding.
        method: ``"direct"`` keeps every output's error local. With ``"auto"``, ``"fft"`` or
            ``"oa"``, a large call has the error bound of `fftconvolve`.

    >>> convlib.signal.convolve([1, 2, 3], [1, 10])
    array([ 1, 12, 23, 30])
    """
    return convolve_signals(signals.parse_convolve, in1, in2, mode, method, 1)


def correlate(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    """`convolve` with `in2` reversed and conjugated.

    >>> convlib.signal.correlate([1, 2, 3], [1, 10], "valid")
    array([21, 32])
    """
    return convolve_signals(signals.parse_convolve, in1, in2, mode, method, 0)


def fftconvolve(in1: Array, in2: Array, mode: str = "full", axes: Ints | None = None) -> Array:
    """`convolve` over `axes`, with a floating result. The operands broadcast on the other axes.

    >>> convlib.signal.fftconvolve([[1, 2], [3, 4]], [[1, 1]], axes=1)
    array([[1., 3., 2.],
           [3., 7., 4.]])
    """
    return convolve_signals(signals.parse_fftconvolve, in1, in2, mode, axes)


def oaconvolve(in1: Array, in2: Array, mode: str = "full", axes: Ints | None = None) -> Array:
    """The same as `fftconvolve`.

    >>> convlib.signal.oaconvolve([1, 2, 3], [1, 1], "same")
    array([1., 3., 5.])
    """
    return convolve_signals(signals.parse_fftconvolve, in1, in2, mode, axes)


def convolve2d(
    in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Array:
    """`convolve` for images. `boundary` pads `in1`, and is ``"fill"``, ``"wrap"`` or ``"symm"``.

    >>> convlib.signal.convolve2d([[1, 2, 3]], [[1, 1]], boundary="wrap")
    array([[4, 3, 5, 4]])
    """
    return convolve_signals(signals.parse_convolve2d, in1, in2, mode, boundary, fillvalue, 1)


def correlate2d(
    in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Array:
    """`convolve2d` with `in2` reversed and conjugated.

    >>> convlib.signal.correlate2d([[1, 2, 3]], [[1, 10]], fillvalue=5)
    array([[15, 21, 32, 53]])
    """
    return convolve_signals(signals.parse_convolve2d, in1, in2, mode, boundary, fillvalue, 0)


def upfirdn(
    h: Array,
    x: Array,
    up: int = 1,
    down: int = 1,
    axis: int = -1,
    mode: str = "constant",
    cval: complex = 0,
) -> Array:
    """Every `down`-th output of the filter `h`, on `x` with ``up - 1`` zeros after each sample.

    `mode` is ``"constant"``, ``"symmetric"``, ``"reflect"``, ``"edge"``, ``"wrap"``, ``"smooth"``,
    ``"line"``, ``"antisymmetric"`` or ``"antireflect"``.

    >>> convlib.signal.upfirdn([0.5, 1, 0.5], [2, 4], up=2)
    array([1., 2., 3., 4., 2.])
    """
    return resampling.upfirdn(h, x, up, down, axis, mode, cval)


def resample_poly(
    x: Array,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: complex | None = None,
) -> Array:
    """Change the sampling rate by ``up / down``, through a low-pass filter without delay.

    `window` is the filter itself, or names the window of its design; any but Kaiser's needs SciPy.
    `padtype` is a mode of `upfirdn`, ``"mean"``, ``"median"``, ``"minimum"`` or ``"maximum"``.

    >>> convlib.signal.resample_poly(np.zeros(44100, "float32"), 48000, 44100).shape
    (48000,)
    """
    return resampling.resample_poly(x, up, down, axis, window, padtype, cval)


def lfilter(b: Array, a: Array, x: Array, axis: int = -1, zi: Array | None = None) -> Any:
    """Filter `x` along `axis` with the transfer function ``b / a``.

    convlib computes FIR filters, whose `a` has one element. Any other call goes to SciPy. With the
    initial state `zi`, which has ``len(b) - 1`` elements along `axis`, the result is the outputs
    and the final state. That is the `zi` of a stream's next block.

    >>> y, state = convlib.signal.lfilter([0.5, 0.5], 1, [2, 4], zi=[0])
    >>> y, convlib.signal.lfilter([0.5, 0.5], 1, [6, 8], zi=state)[0]
    (array([1., 3.]), array([5., 7.]))
    """
    return apply_lfilter(b, a, x, axis, zi)


def __getattr__(name: str) -> Any:
    return _names.get_attribute(globals(), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_names.list_public_names(globals())})


if TYPE_CHECKING:  # This comes last, so that type checkers keep the definitions above.
    from scipy.signal import *  # type: ignore  # noqa: F403

"""Invalid arguments raise the same exception type as in SciPy, and leave `output` unchanged."""

import numpy as np
import pytest

from convlib import ShapeError, ndimage, signal

from .cases import scipy

X, KERNEL_1D, KERNEL_2D = np.ones((4, 5)), np.ones(3), np.ones((3, 3))
IMAGE_CALLS = [
    ("correlate", KERNEL_1D, {}),
    ("correlate", np.ones((0, 3)), {}),
    ("correlate", KERNEL_2D, {"origin": 2}),
    ("correlate", KERNEL_2D, {"origin": 0.5}),
    ("correlate", KERNEL_2D, {"origin": (0, 0, 0)}),
    ("correlate", KERNEL_2D, {"mode": ["wrap", "wrap"]}),
    ("correlate", KERNEL_2D, {"cval": 1j}),
    ("correlate", KERNEL_2D, {"cval": "1"}),
    ("correlate", KERNEL_2D, {"cval": None}),
    ("correlate", KERNEL_2D * 1j, {}),
    ("convolve", np.ones((2, 2)), {"origin": 1}),
    ("convolve", KERNEL_2D, {"axes": (0, 0)}),
    ("convolve", KERNEL_2D, {"axes": (0, 2)}),
    ("convolve", KERNEL_1D, {"axes": 0.5}),
    ("correlate1d", KERNEL_2D, {}),
    ("correlate1d", [], {}),
    ("correlate1d", None, {}),
    ("convolve1d", KERNEL_1D, {"axis": 2}),
    ("convolve1d", KERNEL_1D, {"mode": "symmetric"}),
    ("gaussian_filter", (1, 2, 3), {}),
    ("gaussian_filter", 1, {"order": -1}),
    ("gaussian_filter", 1, {"order": 0.5}),
    ("gaussian_filter", 1, {"order": 1.0}),
    ("gaussian_filter", 1, {"radius": 2.0}),
    ("gaussian_filter", np.inf, {}),
    ("gaussian_filter", "1", {}),
    ("gaussian_filter", 1, {"mode": ["wrap", "edge"]}),
    ("gaussian_filter1d", 0, {}),
    ("gaussian_filter1d", -1, {}),
    ("gaussian_laplace", 1, {"size": 3}),
    ("gaussian_laplace", 1, {"mode": ["wrap"]}),
    ("gaussian_gradient_magnitude", 1, {"mode": ["wrap", "edge"]}),
    ("uniform_filter", 3, {"origin": (0, 2)}),
    ("uniform_filter1d", 0, {}),
    ("uniform_filter1d", 2.5, {}),
    ("sobel", -3, {}),
    ("prewitt", 0, {"mode": None}),
]
SIGNAL_CALLS = [
    ("convolve", X, KERNEL_1D),
    ("convolve", X, KERNEL_2D, "half"),
    ("convolve", KERNEL_1D, []),
    ("correlate", X, X.T, "valid"),
    ("correlate", X, KERNEL_2D, "full", "winograd"),
    ("fftconvolve", X, KERNEL_2D, "full", 0),
    ("oaconvolve", X, KERNEL_2D, "full", 2),
    ("convolve2d", KERNEL_1D, KERNEL_1D),
    ("convolve2d", X, KERNEL_2D, "full", "mirror"),
    ("correlate2d", X, KERNEL_2D, "full", "fill", [1, 2]),
    ("convolve2d", X[:0], KERNEL_2D[:0]),
    ("convolve2d", X[:0], KERNEL_2D, "valid"),
    ("upfirdn", KERNEL_2D, X),
    ("upfirdn", KERNEL_1D, X, 0),
    ("upfirdn", KERNEL_1D, X, 1, 1, 2),
    ("upfirdn", KERNEL_1D, X, 1, 1, 0, "nearest"),
    ("upfirdn", KERNEL_1D, X, 1, 1, 0, "constant", 1j),
    ("resample_poly", X, 1.5, 1),
    ("resample_poly", X, 2, 0),
    ("resample_poly", X, 2, 1, 0, KERNEL_2D),
    ("resample_poly", X, 2, 1, 0, "no such window"),
    ("resample_poly", X, 2, 1, 0, "hann", "nearest"),
    ("resample_poly", X, 2, 1, 0, "hann", "edge", 1),
]
ERROR_TYPES = (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError)


@pytest.mark.parametrize(("name", "second_argument", "options"), IMAGE_CALLS)
def test_invalid_ndimage_argument_raises_like_scipy(name, second_argument, options):
    with pytest.raises(ERROR_TYPES) as scipy_error:
        getattr(scipy.ndimage, name)(X, second_argument, output=X.copy(), **options)
    output = np.full(X.shape, 7.0)
    with pytest.raises(scipy_error.type):
        getattr(ndimage, name)(X, second_argument, output=output, **options)
    assert (output == 7).all()


@pytest.mark.parametrize("output", [X.T, np.broadcast_to(X, X.shape), "U3", "nothing", object])
def test_invalid_output_raises_like_scipy(output):
    with pytest.raises(ERROR_TYPES) as scipy_error:
        scipy.ndimage.laplace(X, output)
    with pytest.raises(scipy_error.type):
        ndimage.laplace(X, output)


@pytest.mark.parametrize("call", SIGNAL_CALLS)
def test_invalid_signal_argument_raises_like_scipy(call):
    with pytest.raises(ERROR_TYPES) as scipy_error:
        getattr(scipy.signal, call[0])(*call[1:])
    with pytest.raises(scipy_error.type):
        getattr(signal, call[0])(*call[1:])


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (ndimage.gaussian_filter, (X, 2**20 + 1)),
        (ndimage.gaussian_filter, (X, 1e300)),
        (ndimage.gaussian_filter, (X, 1, 257)),
        (ndimage.gaussian_filter1d, (X, 1, 0, 0, None, "wrap", 0, 1e9)),
        (ndimage.gaussian_laplace, (X, 1e9)),
        (ndimage.uniform_filter, (X, 2**23 + 1)),
        (ndimage.uniform_filter1d, (X, 10**30)),
        (signal.upfirdn, (KERNEL_1D, X, 2**31)),
        (signal.upfirdn, (KERNEL_1D, X, 1, 10**30)),
        (signal.resample_poly, (X, 2**20 + 1, 2)),
        (signal.resample_poly, (X, 1, 2**31, 0, KERNEL_1D)),
    ],
)
def test_size_above_limit_raises_shape_error(function, arguments):
    with pytest.raises(ShapeError, match="at most"):
        function(*arguments)


def test_masked_input_raises_type_error():
    with pytest.raises(TypeError, match="masked array"):
        ndimage.sobel(np.ma.masked_equal(X, 1))

"""Seeded random calls of every filter, and SciPy's float64 results for them."""

from typing import NamedTuple

import numpy as np
import pytest

import convlib
from convlib._scipy.names import list_function_names

from ..views import VIEWS

scipy = pytest.importorskip("scipy", "1.17")
pytest.importorskip("scipy.ndimage")
pytest.importorskip("scipy.signal")

NDIMAGE_FUNCTIONS = sorted(list_function_names(vars(convlib.ndimage)))
# test_lfilter.py draws the calls of `lfilter`, whose operands and results have another structure.
SIGNAL_FUNCTIONS = sorted(set(list_function_names(vars(convlib.signal))) - {"lfilter"})
MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
UPFIRDN_MODES = ["constant", "wrap", "edge", "symmetric", "reflect"]
UPFIRDN_MODES += ["smooth", "line", "antisymmetric", "antireflect"]
DTYPES = [np.dtype(code) for code in "?bBhHiIlefffdddFD"]
_NUMPY_MODES = {"reflect": "symmetric", "nearest": "edge", "mirror": "reflect"}


def draw_choice(rng, choices):
    return choices[rng.integers(len(choices))]


def draw_array(rng, shape, dtype):
    if dtype.kind in "biu":
        return rng.integers(
            -50 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 99, shape
        ).astype(dtype)
    real, imaginary = rng.standard_normal((2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def draw_shape(rng, rank, max_elements=6000):
    shape = []
    for _ in range(rank):
        shape.append(
            min(
                int(draw_choice(rng, [1, 2, 3, 3, 4, 5, 9, 16, 17, 33, 70, 150, 700])), max_elements
            )
        )
        max_elements //= shape[-1]
    return tuple(rng.permutation(shape).tolist())


def draw_view(rng, array):
    return (
        draw_choice(rng, [np.ndarray.copy] * 6 + [*VIEWS.values()])(array) if array.ndim else array
    )


def promote_to_float64(array):
    return array.astype(np.promote_types(array.dtype, np.float64))


class FilterCase(NamedTuple):
    """One call of a function of `ndimage` or `signal`."""

    module: str
    name: str
    operands: tuple
    options: dict

    def __repr__(self):
        operands = [f"{x.dtype}{list(x.shape)} by {x.strides}" for x in self.operands]
        return f"{self.module}.{self.name}({', '.join(operands)}, **{self.options})"

    def run(self, put=lambda array: array, **options):
        function = getattr(getattr(convlib, self.module), self.name)
        return function(*map(put, self.operands), **self.options, **options)

    def run_scipy(self, *operands):
        return getattr(getattr(scipy, self.module), self.name)(*operands, **self.options)

    def compute_expected(self):
        operands = list(map(promote_to_float64, self.operands))
        if self.module == "signal" or self.name not in ("correlate", "convolve"):
            return self.run_scipy(*operands)
        # SciPy reads out of bounds if a kernel is far longer than an axis, so the input is padded
        # first.
        x, weights = operands
        axes, mode = sorted(self.options["axes"]), self.options["mode"]
        if mode == "constant":
            return self.run_scipy(x, weights)
        pad_sizes = [weights.shape[axes.index(a)] if a in axes else 0 for a in range(x.ndim)]
        padded = np.pad(
            x, [(pad_size, pad_size) for pad_size in pad_sizes], _NUMPY_MODES.get(mode, mode)
        )
        interior = [
            slice(pad_size, pad_size + size)
            for pad_size, size in zip(pad_sizes, x.shape, strict=True)
        ]
        return self.run_scipy(padded, weights)[tuple(interior)]


def _draw_weights(rng, shape, input):
    dtype = np.dtype(draw_choice(rng, "lfdd" + "D" * (1 + (input.dtype.kind == "c"))))
    weights = (
        draw_array(rng, shape, dtype) // 10 if dtype.kind == "i" else draw_array(rng, shape, dtype)
    )
    return draw_view(rng, weights * (rng.random(shape) < draw_choice(rng, [0.6, 1])))


def make_image_case(rng, name, ranks=(1, 2, 2, 2, 3, 3, 3, 4, 5), max_elements=6000):
    rank = int(draw_choice(rng, ranks))
    x = draw_view(
        rng, draw_array(rng, draw_shape(rng, rank, max_elements), draw_choice(rng, DTYPES))
    )
    axes = rng.permutation(rank)[: draw_choice(rng, [rank, rng.integers(1, rank + 1)])].tolist()
    axis = axes[0] - rank * draw_choice(rng, [0, 1])
    cval = draw_choice(rng, [0, 0, 3, -1.5, *[2 - 1j] * (x.dtype.kind == "c")])
    options, operands = {"mode": draw_choice(rng, MODES), "cval": cval}, (x,)
    is_1d = name.endswith("1d")
    axis_count = 1 if is_1d else rank if name in ("sobel", "prewitt") else len(axes)
    options |= {"axis": axis} if is_1d or name in ("sobel", "prewitt") else {"axes": axes}
    if name not in ("correlate", "convolve") and not is_1d and rng.random() < 0.4:
        options["mode"] = [draw_choice(rng, MODES) for _ in range(axis_count)]

    def unwrap_if_1d(items):
        return items[0] if is_1d else items

    def draw_origin(taps):
        return int(rng.integers(-(taps // 2), (taps + 1) // 2))

    if name.startswith(("correlate", "convolve")):
        sizes = [[1, 2, 3, 8, 21, 150, 600], [1, 2, 3, 5, 6, 9, 25], [1, 2, 3, 5], [1, 2, 2, 3]]
        taps = [draw_choice(rng, sizes[min(axis_count, 4) - 1]) for _ in range(axis_count)]
        order = range(rank) if axis_count == rank else sorted(axes[:axis_count])
        origin_taps = (
            taps if axis_count == rank else [taps[order.index(a)] for a in axes[:axis_count]]
        )
        operands, options["origin"] = (
            (x, _draw_weights(rng, taps, x)),
            unwrap_if_1d(list(map(draw_origin, origin_taps))),
        )
    elif name.startswith("uniform"):
        sizes = [
            draw_choice(rng, [1, 2, 3, 4, 7, 8, 9, 13, 35, 130, 530]) for _ in range(axis_count)
        ]
        options |= {
            "size": unwrap_if_1d(sizes),
            "origin": unwrap_if_1d(list(map(draw_origin, sizes))),
        }
    elif name.startswith("gaussian"):
        axis_count = rank if name.endswith("magnitude") else axis_count
        sigmas = [
            draw_choice(rng, [0.1, 0.5, 0.5, 1, 2.5, 0.8 if is_1d else 0])
            for _ in range(axis_count)
        ]
        options |= {"sigma": unwrap_if_1d(sigmas), "truncate": draw_choice(rng, [4.0, 2])}
        if "filter" in name:
            options["order"] = unwrap_if_1d(
                [draw_choice(rng, [0, 0, 0, 0, 1, 2, 3]) for _ in range(axis_count)]
            )
            options["radius"] = draw_choice(rng, [None, None, 0, 3])
    return FilterCase("ndimage", name, operands, options)


def _make_resampling_case(rng, name, x):
    axis = int(rng.integers(-x.ndim, x.ndim))
    up, down = (int(draw_choice(rng, [1, 1, 2, 3, 4, 6, 7, 70])) for _ in "ud")
    # SciPy's other modes divide by zero, or read out of bounds, on an axis of size 1.
    mode = draw_choice(rng, UPFIRDN_MODES[: 9 if x.shape[axis] > 1 else 4])
    h = draw_array(rng, (draw_choice(rng, [1, 2, 5, 16, 41]),), np.dtype(draw_choice(rng, "fddD")))
    options = {"up": up, "down": down, "axis": axis}
    if mode == "constant":
        options["cval"] = draw_choice(rng, [0, 2.5])
    if name == "upfirdn":
        return FilterCase("signal", name, (h, x), options | {"mode": mode})
    if "cval" not in options and x.dtype.kind != "b":
        mode = draw_choice(rng, [mode, mode, "mean", "median", "minimum", "maximum"])
    window = draw_choice(rng, [("kaiser", 5.0), 8.0, "hamming", h.tolist()])
    return FilterCase("signal", name, (x,), options | {"padtype": mode, "window": window})


def make_signal_case(rng, name, ranks=(1, 1, 2, 2, 3, 4, 5), max_elements=2000):
    rank = 2 if name.endswith("2d") else int(draw_choice(rng, ranks))
    x = draw_view(
        rng, draw_array(rng, draw_shape(rng, rank, max_elements), draw_choice(rng, DTYPES))
    )
    if name in ("upfirdn", "resample_poly"):
        return _make_resampling_case(rng, name, x)
    options = {"mode": draw_choice(rng, ["full", "same", "valid"])}
    shape = list(draw_shape(rng, rank, int(draw_choice(rng, [12, 100, 700]))))
    if options["mode"] == "valid":
        shape = np.minimum(shape, x.shape).tolist()
    if name in ("fftconvolve", "oaconvolve") and rng.random() < 0.6:
        options["axes"] = rng.permutation(rank)[: rng.integers(1, rank + 1)].tolist()
        for a in set(range(rank)) - set(options["axes"]):
            shape[a] = draw_choice(rng, [1, x.shape[a]])
    if name.endswith("2d"):
        options["boundary"] = draw_choice(rng, ["fill", "fill", "wrap", "symm"])
        options["fillvalue"] = draw_choice(rng, [0, 1])
    second_operand = draw_view(
        rng, draw_array(rng, shape, draw_choice(rng, [x.dtype, draw_choice(rng, DTYPES)]))
    )
    return FilterCase("signal", name, (x, second_operand)[:: draw_choice(rng, [1, -1])], options)


def fits_float32(*dtypes):
    return all(dtype.itemsize <= 2 or dtype.char in "fF" for dtype in dtypes)


def assert_matches(actual, expected, uses_float32, case, scale=1.0):
    """`expected` is in double precision, and `actual` may be rounded and saturated."""
    assert actual.shape == expected.shape, case
    finite = np.isfinite(expected)
    tolerance = (2e-5 if uses_float32 else 1e-12) * np.abs(expected[finite]).max(initial=scale)
    if actual.dtype.kind == "b":
        assert actual[abs(expected) > tolerance].all(), case
        return
    if actual.dtype.kind in "iu":
        limits = np.iinfo(actual.dtype)
        expected, tolerance = np.clip(expected, limits.min, limits.max), tolerance + 0.5
    else:
        tolerance += np.finfo(actual.dtype).eps * np.abs(expected[finite]).max(initial=0)
    np.testing.assert_allclose(
        promote_to_float64(actual), expected, 0, tolerance, err_msg=repr(case)
    )


def check_image(
    case, rng, put=lambda array: array, get=lambda array: array, use_output_views=False
):
    """Compares an `ndimage` call with SciPy's. With `use_output_views`, `output` may have any
    layout."""
    x, expected, options = case.operands[0], case.compute_expected(), {}
    dtype = x.dtype.newbyteorder("=")
    dtype = np.promote_types(dtype, np.complex64) if expected.dtype.kind == "c" else dtype
    if rng.random() < 0.5:
        options["output"] = dtype = draw_choice(rng, DTYPES[-2:] if dtype.kind == "c" else DTYPES)
    if use_output_views and rng.random() < 0.4:
        options["output"] = draw_choice(rng, [*VIEWS.values()])(np.ones(x.shape, dtype))
    actual = get(case.run(put, **options))
    assert actual.dtype.newbyteorder("=") == dtype, case
    scale = np.abs(promote_to_float64(x)).max() + abs(case.options["cval"])
    if "sigma" in case.options:  # A narrow Gaussian's derivative has large weights that cancel.
        scale *= 10
    assert_matches(actual, expected, fits_float32(x.dtype, dtype), case, scale)


def check_signal(case, put=lambda array: array, get=lambda array: array):
    actual, expected = get(case.run(put)), case.compute_expected()
    is_copy = case.name == "resample_poly" and case.options["up"] == case.options["down"]
    # SciPy rejects some dtypes.
    if not (is_copy or any(x.dtype.char in "?e" for x in case.operands)):
        native = [x.astype(x.dtype.newbyteorder("=")) for x in case.operands]
        with np.errstate(all="ignore"):
            assert actual.dtype == case.run_scipy(*native).dtype, case
    scale = np.prod(
        [np.abs(promote_to_float64(x)).max(initial=0, where=np.isfinite(x)) for x in case.operands]
    )
    assert_matches(actual, expected, fits_float32(actual.dtype), case, scale)

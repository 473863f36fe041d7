"""Compares a layer's three passes on a backend with the reference implementation."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

import convlib

from . import reference
from .backends import CannotRunError
from .guarantees import compute_error_bound, is_double
from .reference import WindowConfig, widen
from .views import VIEWS

PASSES = ("forward", "input", "weight")


@dataclass(frozen=True)
class LayerConfig:
    """A convolution. If `transposed`, the layer under test is its adjoint."""

    batch: int
    groups: int
    inputs: int  # The input channel count of one group; likewise `outputs`.
    outputs: int
    window: WindowConfig
    transposed: bool = False

    @property
    def x_shape(self):
        return (self.batch, self.groups * self.inputs, *self.window.sizes)

    @property
    def w_shape(self):
        return (self.groups * self.outputs, self.inputs, *self.window.taps)

    @property
    def y_shape(self):
        return (self.batch, self.groups * self.outputs, *self.window.outputs)

    def get_shapes(self, pass_kind):
        """The shapes of the two operands and of the result of `pass_kind`."""
        x, w, y = self.x_shape, self.w_shape, self.y_shape
        return {"forward": (x, w, y), "input": (y, w, x), "weight": (x, y, w)}[pass_kind]

    def has_epilogue(self, pass_kind):
        return pass_kind == ("input" if self.transposed else "forward")

    def compute_expected(self, pass_kind, first, second):
        """The reference result. A transposed layer uses the conjugate of the weight."""
        arguments = (self.window, self.groups)
        if pass_kind == "weight":
            result = reference.compute_weight_gradient(first, second, *arguments)
            return result.conj() if self.transposed else result
        weight = widen(second).conj() if self.transposed else second
        function = (
            reference.compute_forward
            if pass_kind == "forward"
            else reference.compute_input_gradient
        )
        return function(first, weight, *arguments)

    def make_call(self, pass_kind, first, second, **options):
        """The public function that computes `pass_kind`, its arguments and its options."""
        window, rank = self.window, len(self.window.sizes)
        options |= {"stride": window.stride, "padding": window.padding}
        options |= {"dilation": window.dilation, "groups": self.groups}
        if self.transposed:
            options["output_padding"] = [
                size + sum(pad_pair) - (outputs - 1) * stride - (taps - 1) * dilation - 1
                for size, pad_pair, outputs, stride, taps, dilation in zip(
                    window.sizes, window.padding, window.outputs, window.stride, window.taps,
                    window.dilation, strict=True,
                )
            ]  # fmt: skip
        else:
            options["padding_mode"] = window.modes
        name = f"conv{'_transpose' * self.transposed}{rank}d"
        if self.has_epilogue(pass_kind):
            return getattr(convlib, name), (first, second), options
        if pass_kind == "weight":
            x, y = (second, first) if self.transposed else (first, second)
            return getattr(convlib.grad, f"{name}_weight"), (x, self.w_shape, y), options
        arguments = (self.get_shapes(pass_kind)[2], second, first)
        return getattr(convlib.grad, f"{name}_input"), arguments, options

    def list_algorithms(self, backend, pass_kind, dtype="float32", first_dtype=None, **options):
        """The algorithms of `backend` that support this pass on operands of these dtypes."""
        first_shape, second_shape, _ = self.get_shapes(pass_kind)
        operands = np.empty(first_shape, first_dtype or dtype), np.empty(second_shape, dtype)
        function, arguments, options = self.make_call(
            pass_kind, *map(backend.put, operands), **options
        )
        supported = []
        for algorithm in backend.algorithms:
            with backend.force_algorithm(algorithm), suppress(CannotRunError):
                supported.append(convlib.explain(function, *arguments, **options).algorithm)
        return supported

    def run(self, backend, pass_kind, first, second, **options):
        """Run `pass_kind` on `backend`. The operands and the result are NumPy arrays."""
        device_options = {
            name: backend.put(value) if isinstance(value, np.ndarray) else value
            for name, value in options.items()
        }
        function, arguments, device_options = self.make_call(
            pass_kind, backend.put(first), backend.put(second), **device_options
        )
        return backend.get(function(*arguments, **device_options))


def make_layer(
    x, w, stride=1, padding=0, dilation=1, groups=1, mode="zeros", *, transposed=False
) -> LayerConfig:
    """A layer from the shapes of the forward convolution's input and weight."""
    rank = len(x) - 2

    def expand_to_axes(value):
        return tuple(value) if isinstance(value, (tuple, list)) else (value,) * rank

    pad_sizes = tuple(
        item if isinstance(item, tuple) else (item, item) for item in expand_to_axes(padding)
    )
    window = WindowConfig(
        x[2:],
        w[2:],
        expand_to_axes(stride),
        pad_sizes,
        expand_to_axes(dilation),
        expand_to_axes(mode),
    )
    return LayerConfig(x[0], groups, w[1], w[0] // groups, window, transposed)


def draw_array(rng, shape, dtype, *, integers=False):
    """Random signed data: Gaussian, or small integers."""

    def draw():
        return rng.integers(-3, 4, shape) if integers else rng.standard_normal(shape)

    dtype = np.dtype(dtype)
    if dtype.kind in "biu":
        return rng.integers(0 if dtype.kind in "bu" else -3, 4, shape).astype(dtype)
    return (draw() + 1j * draw() if dtype.kind == "c" else draw()).astype(dtype)


def assert_accurate(result, expected, *, rounds=1):
    """Assert the relative L2 error guarantee. A half type may add `rounds` rounding errors."""
    assert result.shape == expected.shape
    tolerance = 1e-14 if is_double(result.dtype) else 3e-6
    error = np.abs(widen(result) - expected)
    if result.dtype.itemsize == 2:
        half_ulp, tiny = (2.0**-11, 2.0**-25) if result.dtype == np.float16 else (2.0**-8, 0)
        error = np.maximum(error - rounds * (half_ulp * np.abs(expected) + tiny), 0)
    # The guarantee averages over at least 100 outputs; fewer could all suffer cancellation.
    scale = np.linalg.norm(expected) if expected.size >= 100 else np.linalg.norm(expected) + 100
    assert np.linalg.norm(error) <= tolerance * scale


def _get_rounding_error(dtype):
    """The relative error that the epilogue and the output conversion may add in `dtype`."""
    name = np.dtype(dtype).name
    return {"bfloat16": 2.0**-8, "float16": 2.0**-11}.get(name) or 2 * np.finfo(dtype).eps


def check_pass(
    backend, layer_config, pass_kind, *, dtype="float32", first_dtype=None,
    views=("contiguous",) * 4, extras=(), exact=False, precision=None, seed=0,
):  # fmt: skip
    """Compare one pass with the reference.

    `views` names the layouts of the two operands, `out` and the residual. `extras` may hold "out",
    "bias", "residual" (`accumulate` for a gradient) and "relu". With `exact`, the data are small
    integers, no error is allowed, and `precision` is "strict" by default.
    """
    rng = np.random.default_rng(seed)
    first_shape, second_shape, shape = layer_config.get_shapes(pass_kind)
    first = draw_array(rng, first_shape, first_dtype or dtype, integers=exact)
    second = draw_array(rng, second_shape, dtype, integers=exact)
    expected = layer_config.compute_expected(pass_kind, first, second)
    magnitudes = np.abs(expected)
    options = {"precision": precision or ("strict" if exact else "auto")}
    if "out" in extras:
        options["out"] = VIEWS[views[2]](np.full(shape, np.nan, dtype))
    if "residual" in extras:
        residual = draw_array(rng, shape, dtype, integers=exact)
        if layer_config.has_epilogue(pass_kind):
            options |= {"residual": VIEWS[views[3]](residual), "alpha": -2.0}
            expected = expected - 2 * widen(residual)
        else:
            options |= {"out": VIEWS[views[2]](residual), "accumulate": True}
            expected = expected + widen(residual)
    if "bias" in extras and layer_config.has_epilogue(pass_kind):
        options["bias"] = VIEWS[views[1]](draw_array(rng, shape[1:2], dtype, integers=exact))
        expected = expected + widen(options["bias"]).reshape(-1, *[1] * (len(shape) - 2))
    # The bias, the residual and a half-precision output each add a rounding error.
    magnitudes += np.abs(expected) + 2 * np.abs(widen(residual) if "residual" in extras else 0)
    if "relu" in extras and layer_config.has_epilogue(pass_kind) and np.dtype(dtype).kind != "c":
        options["activation"] = "relu"
        expected = np.maximum(expected, 0)
    result = layer_config.run(
        backend, pass_kind, VIEWS[views[0]](first), VIEWS[views[1]](second), **options
    )
    assert result.dtype.type is np.dtype(dtype).type
    if exact:
        np.testing.assert_array_equal(widen(result), widen(expected.astype(dtype)))
    else:
        assert_accurate(result, expected)
        error_bound = compute_error_bound(layer_config, pass_kind, first, second, dtype)
        error_bound += _get_rounding_error(dtype) * (magnitudes + 1e-4)
        assert (np.abs(widen(result) - expected) <= error_bound).all()

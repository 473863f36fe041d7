"""One call for each code path that launches work, for tests of how that work is launched."""

from functools import partial

import numpy as np

import convlib
from convlib import grad, ndimage

from ..checker import PASSES, draw_array, make_layer

CASES = [
    (make_layer((4, 32, 30, 30), (32, 32, 3, 3), padding=1), "float32"),
    (make_layer((4, 32, 30, 30), (32, 1, 5, 5), 2, 2, groups=32), "float32"),
    (make_layer((2, 9, 12, 13), (8, 9, 3, 3), padding=1, mode="reflect"), "float16"),
    (make_layer((2, 5, 50), (4, 5, 2), stride=3, transposed=True), "complex64"),
]


def make_calls(backend):
    """Functions without arguments, each of which returns equal values on every call."""
    rng, calls = np.random.default_rng(0), []
    for layer_config, dtype in CASES:
        for pass_kind in PASSES:
            arrays = [
                backend.put(draw_array(rng, shape, dtype))
                for shape in layer_config.get_shapes(pass_kind)[:2]
            ]
            function, arguments, options = layer_config.make_call(pass_kind, *arrays)
            calls.append(partial(function, *arguments, **options))
    x = backend.put(draw_array(rng, (2, 4, 9), "float32"))
    memory = backend.put(np.zeros((2, 4, 9), "float32"))
    square = backend.put(draw_array(rng, (4, 4, 1), "float32"))
    image = backend.put(draw_array(rng, (40, 50), "float32"))
    return [
        *calls,
        partial(ndimage.gaussian_filter, image, 1.5),
        partial(ndimage.gaussian_gradient_magnitude, image, 1),
        partial(ndimage.correlate, image, [[1, 2, 3], [4, 5, 6]]),
        lambda: convlib.conv1d(convlib.conv1d(x, square, out=memory), square, out=memory),
        partial(grad.conv1d_bias, x),
        partial(grad.conv1d_weight, x[:0], square.shape, x[:0]),
        partial(convlib.pad, x, [3], "symmetric"),
        partial(grad.pad, x, [2], "replicate"),
        partial(convlib.im2col, x, 3),
        partial(convlib.col2im, x, 10, 2),
    ]

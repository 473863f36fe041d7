"""Hypothesis strategies for geometries, dtypes and views."""

from math import prod

import ml_dtypes
from hypothesis import strategies as st

from .checker import LayerConfig
from .reference import NUMPY_MODES, WindowConfig
from .views import VIEWS

MODES = ("zeros", *NUMPY_MODES)
FLOATS = ("float32", "float64", "float16", ml_dtypes.bfloat16, "complex64", "complex128")
INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "bool")

views = st.sampled_from(["contiguous", "channels_last"] * 3 + list(VIEWS))
extras = st.sets(st.sampled_from(["out", "bias", "residual", "relu"]))


@st.composite
def windows(draw, modes=MODES):
    """Sizes straddle the vector widths, and padding may be wider than the input."""
    rank = draw(st.integers(1, 3))
    max_size, max_taps = {1: (300, 40), 2: (40, 9), 3: (18, 4)}[rank]
    axes = []
    for _ in range(rank):
        size = draw(st.integers(1, max_size))
        taps = draw(st.one_of(st.just(3), st.integers(1, max_taps)))
        stride = draw(st.sampled_from([1, 1, 1, 1, 2, 2, 3, 4, 5, 9]))
        dilation = draw(st.sampled_from([1, 1, 1, 1, 2, 3, 4, 6]))
        before, after = draw(st.integers(0, 5)), draw(st.integers(0, 5))
        missing = max((taps - 1) * dilation + 1 - size - before - after, 0)
        pad_pair = (before + missing // 2, after + missing - missing // 2)
        axes.append((size, taps, stride, pad_pair, dilation, draw(st.sampled_from(modes))))
    return WindowConfig(*zip(*axes, strict=True))


@st.composite
def layers(draw):
    transposed = draw(st.sampled_from([False, False, True]))
    has_modes = not transposed and draw(st.booleans())
    window = draw(windows(MODES if has_modes else ("zeros",)))
    groups, inputs, outputs = draw(
        st.one_of(
            st.tuples(st.integers(1, 40), st.just(1), st.just(1)),
            st.tuples(st.integers(1, 6), st.integers(1, 5), st.integers(1, 5)),
            st.tuples(st.integers(1, 2), st.integers(1, 40), st.integers(1, 80)),
        )
    )
    # Limit the product count, to which the reference's time is proportional.
    product_count = prod(window.outputs) * prod(window.taps) * groups
    while product_count * inputs * outputs > 4e6 and inputs * outputs > 1:
        inputs, outputs = (inputs + 1) // 2, (outputs + 1) // 2
    return LayerConfig(draw(st.integers(1, 3)), groups, inputs, outputs, window, transposed)

"""Operands next to guard pages, so that any access outside the caller's arrays crashes."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convlib

from .. import strategies
from ..checker import PASSES, draw_array, widen
from ..views import VIEWS
from .test_windows import make_window_options

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
guard_options = st.tuples(
    st.booleans(), st.sampled_from(["contiguous", "channels_last", "every_second"])
)


def copy_with_guard_pages(values, at_end, view):
    """Return a copy of `values` whose last byte (`at_end`) or first is next to a guard page."""
    template = VIEWS[view](values)
    low, high = np.lib.array_utils.byte_bounds(template)
    capacity_bytes = -((low - high) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, capacity_bytes + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, capacity_bytes + mmap.PAGESIZE):
        assert _mprotect(memory.ctypes.data + offset, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (capacity_bytes - (high - low) if at_end else 0)
    array = np.ndarray(template.shape, template.dtype, memory, start, template.strides)
    array[...] = values
    return array


@pytest.mark.parametrize("pass_kind", PASSES)
@given(
    strategies.layers(),
    st.sampled_from(("float32",) * 3 + strategies.FLOATS),
    guard_options,
    st.data(),
)
def test_convolutions_access_no_guard_page(cpu, pass_kind, layer_config, dtype, guard_option, data):
    rng = np.random.default_rng(0)
    first, second, out = (
        draw_array(rng, shape, dtype, integers=True) for shape in layer_config.get_shapes(pass_kind)
    )
    expected = layer_config.compute_expected(pass_kind, first, second)
    options = {"out": copy_with_guard_pages(out, *guard_option)}
    if layer_config.has_epilogue(pass_kind) and data.draw(st.booleans()):
        options["bias"] = copy_with_guard_pages(np.zeros(out.shape[1], dtype), *guard_option)
        options["residual"] = copy_with_guard_pages(np.zeros_like(out), *guard_option)
    with cpu.force_algorithm(
        data.draw(st.sampled_from(layer_config.list_algorithms(cpu, pass_kind, dtype)))
    ):
        result = layer_config.run(
            cpu,
            pass_kind,
            copy_with_guard_pages(first, *guard_option),
            copy_with_guard_pages(second, *guard_option),
            **options,
        )
    np.testing.assert_allclose(widen(result), expected, rtol=2**-7, atol=0.01)


@given(
    strategies.windows(),
    st.sampled_from(["uint8", "float16", "float32", "complex128"]),
    guard_options,
)
def test_im2col_and_col2im_access_no_guard_page(cpu, window, dtype, guard_option):
    x = draw_array(np.random.default_rng(0), (2, 3, *window.sizes), dtype, integers=True)
    options = make_window_options(window)
    columns = convlib.im2col(copy_with_guard_pages(x, *guard_option), **options)
    np.testing.assert_array_equal(columns, convlib.im2col(x, **options))
    np.testing.assert_array_equal(
        convlib.col2im(copy_with_guard_pages(columns, *guard_option), window.sizes, **options),
        convlib.col2im(columns, window.sizes, **options),
    )

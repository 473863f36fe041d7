"""No kernel computes on workspace bytes that it has not written.

Such bytes never reach a result, but Intel processors are many times slower on subnormal operands.
These tests fill new memory with subnormal values and pass Gaussian data, so the denormal flag of
MXCSR, which every x86 processor sets, must stay clear.
"""

import ctypes
import platform
import random
import sys
from contextlib import contextmanager
from unittest.mock import Mock, patch

import ml_dtypes
import numpy as np
import pytest

import convlib
from convlib._cpu.device import CPU
from convlib._cpu.plan.choice import ALGORITHMS
from convlib._cpu.runtime import scheduler
from tests.backends import use_threads
from tests.campaign import draw_supported_layer
from tests.checker import PASSES, draw_array, make_layer
from tests.views import VIEWS

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"),
    reason="reads MXCSR from the fenv_t of Linux on x86-64",
)

# The FFT's error check uses the smallest subnormal number as a constant, which sets the flag.
ENGINE_ALGORITHMS = [name for name in ALGORITHMS if name != "fft"]
DTYPES = ("float32", "float32", "float64", ml_dtypes.bfloat16)
LAYOUTS = ("contiguous", "channels_last")
MXCSR_INDEX, DENORMAL_FLAG = 7, 0x2  # MXCSR is the last of the eight words of fenv_t.
SUBNORMAL_BYTES = np.uint16(1)  # When repeated, it is subnormal in every floating-point format.
# Layers that random draws are too small for: split-K, compensated sums and partial weight blocks.
LARGE_LAYERS = {
    "ragged pointwise": make_layer((1, 11, 250, 250), (13, 11, 1, 1)),
    "many tiles": make_layer((2, 9, 1, 40_000), (11, 9, 1, 3), padding=(0, 1)),
    "many depthwise tiles": make_layer((1, 3, 1, 90_000), (3, 1, 1, 3), groups=3),
    "partial blocks": make_layer((2, 203, 11, 13), (150, 203, 3, 3), padding=1),
    "partial group blocks": make_layer((2, 171, 30, 31), (171, 1, 3, 3), groups=171),
    "grouped pointwise": make_layer((2, 21, 19, 23), (15, 7, 1, 1), groups=3),
    "long forward reduction": make_layer((1, 7500, 3, 9), (3, 7500, 3, 3)),
    "long strided input gradient": make_layer((1, 3, 9), (34_000, 3, 4), stride=2),
}


def allocate_subnormals(byte_count, dtype):
    return np.full(byte_count // 2 + 1, SUBNORMAL_BYTES).view(dtype)[:byte_count]


def clear_denormal_flag():
    """Clear the flag on the calling thread, and return whether it was set."""
    library, environment = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    library.fegetenv(environment)
    was_set = bool(environment[MXCSR_INDEX] & DENORMAL_FLAG)
    environment[MXCSR_INDEX] &= ~DENORMAL_FLAG
    library.fesetenv(environment)
    return was_set


@pytest.fixture(autouse=True)
def workspace_allocator():
    """Fill the workspace of each engine and each rewrite with subnormal values."""
    allocate_array, allocator = CPU.empty, Mock(side_effect=allocate_subnormals)

    def allocate_filled_array(shape, dtype, channels_last):
        array = allocate_array(shape, dtype, channels_last)
        array_bytes = array.ravel("K").view(np.uint8)
        array_bytes[:] = allocate_subnormals(array.nbytes, np.uint8)
        return array

    with (
        use_threads(1),
        patch.object(CPU, "empty", allocate_filled_array),
        patch.object(scheduler, "allocate_workspace", allocator),
        patch.object(scheduler, "workspace_cache", EmptyCache()),
    ):
        yield allocator


class EmptyCache(dict):
    """It discards every workspace, so that each run of an engine allocates a new one."""

    def __setitem__(self, key, value):
        pass


@contextmanager
def assert_no_subnormal_operand(*description):
    clear_denormal_flag()
    yield
    assert not clear_denormal_flag(), f"an operand was subnormal in {description}"


def draw_operand(rng, shape, dtype, layout):
    return VIEWS[layout](draw_array(np.random.default_rng(rng.getrandbits(32)), shape, dtype))


def check_layer(rng, backend, layer_config, pass_kind, dtype):
    """Run one pass in a random layout, with a random epilogue."""
    layout, other_layout = rng.choices(LAYOUTS, k=2)
    first_shape, second_shape, shape = layer_config.get_shapes(pass_kind)
    first = draw_operand(rng, first_shape, dtype, layout)
    second = draw_operand(rng, second_shape, dtype, rng.choice([layout, other_layout]))
    addend, options = draw_operand(rng, shape, dtype, other_layout), {}
    if layer_config.has_epilogue(pass_kind):
        bias = draw_operand(rng, shape[1:2], dtype, layout)
        choices = {"bias": bias, "residual": addend, "activation": rng.choice(["relu", "tanh"])}
        options = {name: value for name, value in choices.items() if rng.random() < 0.5}
    elif rng.random() < 0.5:
        options = {"out": addend, "accumulate": True}
    with assert_no_subnormal_operand(layer_config, pass_kind, dtype, layout, *options):
        layer_config.run(backend, pass_kind, first, second, **options)


def test_subnormal_input_sets_the_flag_and_workspace_is_replaced(cpu, workspace_allocator):
    x = allocate_subnormals(400, np.uint8).view(np.float32).reshape(1, 1, -1)
    weight = np.ones((1, 1, 3), np.float32)
    clear_denormal_flag()
    convlib.conv1d(x, weight)
    assert clear_denormal_flag()
    assert workspace_allocator.called


@pytest.mark.parametrize("seed", [0, *[pytest.param(n, marks=pytest.mark.sweep) for n in (1, 2)]])
@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("algorithm", ENGINE_ALGORITHMS)
def test_random_layers(cpu, algorithm, pass_kind, seed):
    for index in range(25):
        rng = random.Random(f"{cpu.name}/{algorithm}/{pass_kind}/{seed}/{index}")
        dtype = rng.choice(DTYPES)
        layer_config = draw_supported_layer(rng, cpu, algorithm, pass_kind, dtype, False)
        with cpu.force_algorithm(algorithm):
            check_layer(rng, cpu, layer_config, pass_kind, dtype)


@pytest.mark.parametrize("pass_kind", PASSES)
@pytest.mark.parametrize("name", LARGE_LAYERS)
def test_large_layers(cpu, name, pass_kind):
    rng, layer_config = random.Random(f"{cpu.name}/{name}/{pass_kind}"), LARGE_LAYERS[name]
    for algorithm in layer_config.list_algorithms(cpu, pass_kind):
        if algorithm not in ENGINE_ALGORITHMS:
            continue
        with cpu.force_algorithm(algorithm):
            check_layer(rng, cpu, layer_config, pass_kind, "float32")


def draw_image(rng):
    """A batch of two-dimensional images, in a random dtype and layout."""
    shape = (rng.randint(1, 3), rng.randint(1, 40), rng.randint(5, 70), rng.randint(5, 70))
    return draw_operand(rng, shape, rng.choice(DTYPES), rng.choice(LAYOUTS))


def test_bias_gradient(cpu):
    rng = random.Random(0)
    for _ in range(30):
        grad_output = draw_image(rng)
        out = np.ones(grad_output.shape[1], grad_output.dtype)
        with assert_no_subnormal_operand(grad_output.shape, grad_output.strides):
            convlib.grad.conv2d_bias(grad_output, out=out, accumulate=rng.random() < 0.5)


def test_pad_im2col_and_their_adjoints(cpu):
    rng = random.Random(0)
    for _ in range(20):
        image, mode = draw_image(rng), rng.choice(["zeros", "reflect", "circular"])
        window = {"kernel_size": 3, "stride": rng.randint(1, 2), "padding": 2, "padding_mode": mode}
        with assert_no_subnormal_operand(image.shape, image.strides, window):
            convlib.grad.pad(convlib.pad(image, [2, 3], mode), [2, 3], mode)
            convlib.col2im(convlib.im2col(image, **window), image.shape[2:], **window)


FILTERS = {
    "gaussian": lambda image, size: convlib.ndimage.gaussian_filter(image, size / 6),
    "derivative": lambda image, size: convlib.ndimage.gaussian_filter(image, size / 6, order=1),
    "magnitude": lambda image, size: convlib.ndimage.gaussian_gradient_magnitude(image, size / 6),
    "skip_nan": lambda image, size: convlib.ndimage.gaussian_filter(image, size / 6, skip_nan=True),
    "laplace": lambda image, size: convlib.ndimage.gaussian_laplace(image, size / 6),
    "uniform": lambda image, size: convlib.ndimage.uniform_filter(image, size),
    "one axis": lambda image, size: convlib.ndimage.uniform_filter1d(image, size, axis=0),
    "sobel": lambda image, size: convlib.ndimage.sobel(image, size % image.ndim),
}


@pytest.mark.parametrize("name", FILTERS)
def test_separable_filters(cpu, name):
    rng = random.Random(name)
    for _ in range(12):
        rank, size = rng.randint(1, 3), rng.randint(2, 20)
        shape = [rng.randint(1, {1: 50_000, 2: 600, 3: 50}[rank]) for _ in range(rank)]
        dtype = rng.choice(["uint8", "float32", "float64"])
        image = draw_operand(rng, shape, dtype, rng.choice(LAYOUTS))
        with assert_no_subnormal_operand(dtype, image.shape, image.strides, size):
            FILTERS[name](image, size)

"""NVRTC compiles a variant of every kernel that the planner can choose on each generation."""

import re
from functools import cache
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import convlib
from convlib import _cuda
from convlib._cuda.device_properties import DeviceProperties
from convlib._cuda.launch import KERNEL_DIRECTORY
from convlib._cuda.params import Multiply

from ..checker import PASSES, make_layer
from ..constant_padding import convolve_filled
from .host_cupy import A100, H100, T4
from .nvrtc import compile_variant
from .recording import Recorder

pytest.importorskip("cupy", reason="compiling the GPU kernels needs cupy")

DEVICES = [T4, A100, H100, DeviceProperties(120, 170, 99 << 10)]
DENSE = make_layer((64, 64, 40, 40), (64, 64, 3, 3), padding=1, mode="reflect")
DEPTHWISE = make_layer((64, 16, 40, 40), (16, 1, 15, 15), groups=16)
LONG = make_layer((1, 1, 2**20), (1, 1, 2**14))
PRECISIONS = [
    ("float32", "auto"),
    ("float32", "tf32"),
    ("float16", "auto"),
    (ml_dtypes.bfloat16, "auto"),
]
OPERAND_TYPES = {
    Multiply.SPLIT: {"tf32", "bf16"},
    Multiply.TF32: {"tf32"},
    Multiply.FLOAT16: {"f16"},
    Multiply.BFLOAT16: {"bf16"},
}
_MAX_SPILLED_BYTES = 256  # A few words spill around the widest tiles. A spilled tile is far more.


@cache
def record_variants(device):
    """The first variant that is launched for each kernel, accumulator type and multiply."""
    backend = Recorder(device)
    with backend.activate():
        with backend.force_algorithm("dense" if device.has_mma else None):
            for (dtype, precision), pass_kind in product(PRECISIONS, PASSES):
                backend.launch_pass(DENSE, pass_kind, dtype, precision=precision)
        _cuda.current_device().cast(backend.allocate((3,), "float16"), np.dtype("float32"))
        for dtype in ("complex64", "float64"):
            for pass_kind, layer_config in product(
                PASSES, [DEPTHWISE, make_layer((1, 2, 9), (2, 2, 3))]
            ):
                backend.launch_pass(layer_config, pass_kind, dtype)
            backend.launch_pass(LONG, "forward", dtype)
            convlib.grad.pad(convlib.pad(backend.put(np.ones((2, 3), dtype)), [1], "wrap"), [1])
        convlib.ndimage.gaussian_filter(backend.allocate((300, 400), "uint8"), 2)
        _cuda.current_device().plan_upload(np.ones(3))()
    variants = {}
    for launch in backend.launches:
        key = (launch.name, launch.scalar_bytes, getattr(launch.config, "multiply", None))
        variants.setdefault(key, launch.encode()[0])
    return variants


@pytest.mark.parametrize("kernel", sorted(path.stem for path in KERNEL_DIRECTORY.glob("*.cu")))
@pytest.mark.parametrize("device", DEVICES, ids=lambda device: f"sm_{device.capability}")
def test_kernel_compiles(device, kernel):
    variants = {
        key[1:]: variant for key, variant in record_variants(device).items() if key[0] == kernel
    }
    sizes = {"gather": [4], "fft_split": [8], "separable": [4], "upload": [4]}.get(kernel, [4, 8])
    expected = {(size, None) for size in sizes}
    if "gemm" in kernel:
        expected = {(4, multiply) for multiply in Multiply if device.has_mma}
    assert set(variants) == expected
    for (_, multiply), variant in variants.items():
        build = compile_variant(device.capability, variant)
        assert ".ftz" not in build.ptx, "subnormal numbers would be flushed"
        assert not re.search(r"\s(atom|red)\.", build.ptx)
        assert ".local" not in build.ptx, "an array was placed in local memory"
        assert build.spilled_bytes <= _MAX_SPILLED_BYTES
        if kernel.startswith("gemm"):
            pattern = (
                r"wgmma\.mma_async\S+\.(\w+) " if device.has_wgmma else r"mma\.sync\S+\.(\w+)\.f32 "
            )
            assert set(re.findall(pattern, build.ptx)) == OPERAND_TYPES[multiply]


@pytest.mark.parametrize(
    ("activation", "source", "weight", "result", "groups"),
    [
        ("gelu", "float16", "float16", "float16", 1),
        ("gelu", "float16", "float16", "float16", 16),
        ("relu6", "uint8", "float32", "uint8", 16),
        ("silu", "int64", "float64", "int64", 16),
    ],
)
def test_an_epilogue_stays_in_registers(activation, source, weight, result, groups):
    backend = Recorder(H100)
    with backend.activate():
        x, out = (backend.allocate((64, 16, 40, 40), dtype) for dtype in (source, result))
        w, bias = (
            backend.allocate((16, 16 // groups, 3, 3), weight),
            backend.allocate((16,), weight),
        )
        convolve = convlib.conv2d if groups == 1 else lambda *a, **k: convolve_filled(1, *a, **k)
        convolve(x, w, bias, padding=1, groups=groups, residual=x, activation=activation, out=out)
    build = compile_variant(90, backend.launches[-1].encode()[0])
    assert ".local" not in build.ptx
    assert build.spilled_bytes <= _MAX_SPILLED_BYTES

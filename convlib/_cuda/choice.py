"""The choice of engine on the GPU, from the geometry, dtypes and device alone."""

from functools import lru_cache
from math import prod

from .._common.geometry import Geometry
from .device_properties import WEIGHT_BUDGET_BYTES, DeviceProperties
from .direct import DirectEngine
from .engine import MAX_SLICE_COUNT, GpuEngine
from .gemm_costs import choose_tiling
from .gemm_forward import ForwardGemmEngine
from .gemm_weight_gradient import WeightGradientGemmEngine
from .polyphase import Layer

# With no more products than this for each multiprocessor, and sums this short, the naive kernel
# finishes in about the time that another engine needs for its second launch.
_MAX_NAIVE_PRODUCTS, _MAX_NAIVE_TERMS = 16384, 2048


def _make_gemm_engine(
    layer: Layer, geometry: Geometry, device: DeviceProperties, max_slice_count: int
) -> GpuEngine | None:
    if layer.multiply is None or not device.has_mma or not (tiling := choose_tiling(layer, device)):
        return None
    kind = WeightGradientGemmEngine if layer.is_weight_gradient else ForwardGemmEngine
    engine = kind(layer, geometry, device, tiling, max_slice_count)
    return engine if engine.is_supported else None


@lru_cache(256)
def _prefers_gemm(layer: Layer, device: DeviceProperties) -> bool:
    """For large images. Ignoring the real sizes keeps the variants of a layer few."""
    if layer.channel_count * layer.filter_count == 1:
        return False
    counts = (1, 1, 56 * 56) if layer.has_one_row else (4, 56, 56)
    axes = [
        axis._replace(size=n * axis.stride, outputs=n)
        for axis, n in zip(layer.axes, counts, strict=True)
    ]
    inputs, outputs = (layer.channel_count, layer.filter_count)[:: -1 if layer.is_transposed else 1]
    channel_counts = (inputs // layer.parts, outputs // layer.parts)
    geometry = Geometry(64, layer.group_count, *channel_counts, tuple(axes[-layer.rank :]))
    gemm = _make_gemm_engine(layer, geometry, device, MAX_SLICE_COUNT)
    # Where memory bounds both, the direct kernel keeps more loads in flight.
    element_count = prod(geometry.input_shape) + prod(geometry.output_shape)
    dram_cycles = device.estimate_dram_cycles(element_count * layer.element_bytes * layer.parts)
    return bool(
        gemm and max(gemm.cycles, dram_cycles) < DirectEngine(layer, geometry, device).cycles
    )


def choose_engine(
    layer: Layer,
    geometry: Geometry,
    device: DeviceProperties,
    algorithm: str | None,
    max_slice_count: int = MAX_SLICE_COUNT,
) -> GpuEngine:
    """The fastest engine, or that of `algorithm` if it can run the layer."""
    naive = GpuEngine(layer, geometry, device)
    product_count = naive.result_count * naive.term_count
    is_tiny = product_count <= _MAX_NAIVE_PRODUCTS * device.multiprocessor_count
    if algorithm == "plain" if algorithm else is_tiny and naive.term_count <= _MAX_NAIVE_TERMS:
        return naive
    is_gemm = algorithm == "dense" if algorithm else _prefers_gemm(layer, device)
    if is_gemm and (gemm := _make_gemm_engine(layer, geometry, device, max_slice_count)):
        return gemm
    direct = DirectEngine(layer, geometry, device, max_slice_count)
    max_bytes = WEIGHT_BUDGET_BYTES + 14 * layer.element_bytes * layer.weight_count
    return direct if direct.packed_bytes <= max_bytes else naive

"""The operations of the direct kernels' tilings, and the choice among them."""

from functools import lru_cache
from operator import mul

from .._common.aliases import Shape
from .._common.integers import round_up
from . import cost_coefficients
from .cost_model import Table, estimate_cycles
from .device_properties import DeviceProperties
from .direct_tiling import (
    MAX_VECTOR_LENGTH,
    Blocking,
    DirectTiling,
    count_work,
    get_axis_configs,
    get_channel_lanes,
    list_blockings,
    list_tilings,
)
from .polyphase import Layer, get_alignment


def _count_accesses(
    layer: Layer, tiling: DirectTiling, pixel_count: int, thread_channels: int, channel_count: int
) -> tuple[float, float]:
    """A thread's loads or stores, and the cache lines that those of its warp touch."""
    row, size = tiling.windows[2], layer.element_bytes
    pixel_step = row.tile_size if row.tile_step == 1 else (1 + 8 / row.tile_step) / row.tile_step
    pixel_step *= row.window_step * max(row.position_distance, 1)
    if not layer.is_source_last:
        count = pixel_count * thread_channels / tiling.tile.vector_length
        return count, count * min(0.5 + pixel_step * size * layer.parts / 4, 32)
    lane_count = get_channel_lanes(layer, tiling.blocking)[1]
    count = pixel_count * thread_channels / get_alignment(16 // size, thread_channels)
    run_lines = max(min(lane_count * thread_channels, channel_count) * size / 128, 1)
    return count, count * 32 / lane_count * min(run_lines, pixel_step * channel_count * size / 128)


def count_operations(
    layer: Layer, tiling: DirectTiling, device: DeviceProperties
) -> tuple[Table, Table]:
    """Of one warp: in one iteration, and besides its iterations."""
    blocking, (height, width, length) = tiling.blocking, tiling.tile
    work = count_work(get_axis_configs(layer, blocking), blocking, tiling.windows)
    source_channels, output_channels = (
        blocking.groups * blocking.channels,
        blocking.groups * blocking.filters,
    )
    pixel_count = work.row_count * round_up(work.row_size + length - 1, length)
    loads, source_lines = _count_accesses(
        layer, tiling, pixel_count, source_channels, layer.group_count * layer.channel_count
    )
    stores, output_lines = _count_accesses(
        layer,
        tiling,
        work.output_count // output_channels,
        output_channels,
        layer.group_count * layer.filter_count,
    )
    weight_count = work.weight_count * work.used_fraction
    product_count, warp_count = weight_count * height * width, 4 * tiling.resident_blocks
    issue = {
        "product": product_count,
        "access": loads,
        "conversion": work.row_count * work.row_size * source_channels * (layer.element_bytes == 2),
        "row": work.row_count,
        "occupancy": product_count / warp_count,
    }
    l1 = {"load_line": source_lines}
    iteration = {
        "issue": issue,
        "fma": {"product": product_count * 32 / device.get_fma_lanes(layer.scalar_bytes)},
        "l1": l1,
        "latency": {
            "iteration": 1 / warp_count,
            "row": work.row_count / warp_count,
            "access": loads / warp_count,
        },
    }
    if layer.is_weight_gradient:  # Each iteration loads a tile of grad_output.
        issue |= {"gradient_iteration": 1, "gradient_access": stores}
        l1["load_line"] += output_lines
        return iteration, {}
    vector_count = weight_count * layer.scalar_bytes / 16
    issue |= {"iteration": 1, "weight_access": vector_count}
    l1["weight_line"] = vector_count * max(get_channel_lanes(layer, blocking)[1] / 8, 1)
    return iteration, {
        "issue": {"thread": 1, "output": work.output_count, "store": stores},
        "l1": {"store_line": output_lines},
    }


def estimate_warp_cycles(
    layer: Layer, tiling: DirectTiling, device: DeviceProperties
) -> list[float]:
    """Of a multiprocessor, for each part of `count_operations`."""
    return [
        estimate_cycles(counts, cost_coefficients.DIRECT)
        for counts in count_operations(layer, tiling, device)
    ]


def count_repetitions(
    layer: Layer, tiling: DirectTiling, position_counts: Shape
) -> tuple[float, float]:
    """Of each part of `count_operations`, for one image and outer phase."""
    unit_count, lane_count = get_channel_lanes(layer, tiling.blocking)
    warp_count = tiling.count_tiles(position_counts) * round_up(unit_count, lane_count) / 32
    return warp_count * tiling.count_iterations(layer), warp_count * (not layer.is_weight_gradient)


def estimate_image_cycles(
    layer: Layer, tiling: DirectTiling, device: DeviceProperties, position_counts: Shape
) -> float:
    repetitions = count_repetitions(layer, tiling, position_counts)
    return float(sum(map(mul, repetitions, estimate_warp_cycles(layer, tiling, device))))


@lru_cache(256)
def choose_tilings(layer: Layer, device: DeviceProperties) -> list[DirectTiling]:
    """At most three tilings of one blocking, for all image sizes. The last needs no alignment."""

    def choose_tiling(blockings: list[Blocking], vector_length: int, size: int) -> DirectTiling:
        counts = (1, 1, size**3) if layer.has_one_row else (1, size, size)
        tilings = [
            each for blocking in blockings for each in list_tilings(layer, blocking, vector_length)
        ]
        return min(tilings, key=lambda tiling: estimate_image_cycles(layer, tiling, device, counts))

    # Image sizes are usually 7 or 8 times a power of two.
    blocking = choose_tiling(list(list_blockings(layer)), MAX_VECTOR_LENGTH, 56).blocking
    cases = [(1, 28), (1, 32)] if layer.is_source_last else [(4, 32), (2, 14), (1, 27)]
    return list(dict.fromkeys(choose_tiling([blocking], *case) for case in cases))

"""The operations of the implicit GEMM's tilings, and the choice among them."""

from functools import lru_cache
from math import prod

from .._common.integers import ceil_div
from . import cost_coefficients
from .cost_model import Table, estimate_cycles
from .device_properties import DeviceProperties
from .gemm_tiling import (
    GemmTiling,
    count_columns,
    get_product_count,
    is_chunked,
    list_tilings,
    plan_axes,
)
from .params import AxisConfig, Loader
from .patches import choose_loader_kind
from .polyphase import Layer, get_alignment

# The elements of a usual activation. They decide how much a partial last wave of tiles costs.
_USUAL_ELEMENT_COUNT = 2**23


def get_coefficients(layer: Layer) -> Table:
    return (
        cost_coefficients.GEMM_WEIGHT_GRADIENT
        if layer.is_weight_gradient
        else cost_coefficients.GEMM
    )


def count_stages(layer: Layer, axes: tuple[AxisConfig, ...], tiling: GemmTiling) -> float:
    """For one tile and block of columns, averaged over the outer phases."""
    used_fraction = prod([axis.taps / (axis.window_taps * axis.output_stride) for axis in axes])
    return prod(tiling.blocking.count_blocks(axes)) * used_fraction * tiling.count_chunks(layer)


def count_stage_operations(
    layer: Layer, axes: tuple[AxisConfig, ...], tiling: GemmTiling, device: DeviceProperties
) -> Table:
    """Of one patch stage. A warpgroup's own operations hide behind those of the others."""
    blocking, columns, (warp_count, resident_blocks, *_) = (
        tiling.blocking,
        tiling.columns,
        tiling.occupancy,
    )
    kind, size, product_count = (
        choose_loader_kind(layer, blocking),
        layer.element_bytes,
        get_product_count(layer),
    )
    slot_count = prod(blocking.block_taps) // tiling.slot_taps
    call_count, warpgroup_count = 2.0 * tiling.row_tiles * slot_count, 2 * resident_blocks
    if layer.is_weight_gradient:
        row_tile_count = ceil_div(slot_count * tiling.chunk, 64)
        call_count = row_tile_count * tiling.stage_positions * size / 32 / tiling.step_count
        warpgroup_count = min(warp_count // 4, row_tile_count)
    step_count = call_count * tiling.step_count
    product_cycles = step_count * product_count * max(columns, 16) / 2 * device.tensor_slowdown
    is_conflicted = blocking.block_taps[2] > 1 and axes[2].source_stride % 2 == 0
    consumer = {
        "product": product_cycles,
        "call": call_count,
        "step": step_count,
        "float_step": step_count * (size == 4),
        "split_step": step_count * (product_count - 1),
        "channels_first_step": step_count * (kind is Loader.COPY_PLANES),
    }
    pixel_count, run_length = tiling.patch.usual_pixels, tiling.patch.run_length
    element_count = pixel_count * tiling.chunk
    access_length = (
        get_alignment(16 // size, layer.channel_count)
        if kind is Loader.COPY_CHANNELS
        else run_length
    )
    access_count, is_transposed = element_count / access_length, kind is Loader.TRANSPOSE
    word_budget = tiling.occupancy.word_budget
    batch_size = min(32, word_budget // ceil_div(run_length, 2)) * (
        128 if layer.is_weight_gradient else 96
    )
    producer = {
        "stage": 1,
        "copy": access_count * (not is_transposed),
        "unfolded_copy": access_count * (blocking.unfolded_taps > 1),
        "transposed_load": access_count * is_transposed,
        "round": ceil_div(int(access_count), batch_size) * is_transposed,
        "table_entry": pixel_count / run_length,
    }
    l2 = {"byte": element_count * size, "pixel": pixel_count * (kind is Loader.COPY_CHANNELS)}
    if layer.is_weight_gradient:
        word_count = tiling.stage_positions * columns * size // 4
        is_async = size == 2 and layer.is_output_last
        consumer |= {"stage": warpgroup_count, "flush": step_count * columns * (product_count - 1)}
        producer |= {
            "gradient_copy": word_count / 4 * is_async,
            "gradient_word": word_count * product_count * (not is_async),
        }
        producer["round"] += ceil_div(word_count, 128 * word_budget) * (not is_async)
        l2["gradient_byte"] = operand_bytes = 4 * word_count
    else:
        consumer |= {
            "add": call_count * columns * is_chunked(layer, axes, device),
            "slot": 2 * slot_count,
        }
        producer["table_entry"] /= tiling.count_chunks(layer)
        l2["weight_byte"] = operand_bytes = slot_count * tiling.weight_ring.stage_bytes
    return {
        "tensor": {"product": product_cycles},
        "shared": {
            "a": 16 * step_count,
            "b": step_count
            * product_count
            * columns
            / (4 if device.has_wgmma else tiling.row_tiles),
            "conflict": 16 * step_count * is_conflicted,
            "fill": (element_count * size + operand_bytes) / 128,
        },
        "consumer": {name: count / warpgroup_count for name, count in consumer.items()},
        "producer": {name: count / resident_blocks for name, count in producer.items()},
        "l2": l2,
        "latency": {"stage": 1 / (tiling.patch_ring.stage_count - 1) / resident_blocks},
    }


def count_tile_operations(layer: Layer, axes: tuple[AxisConfig, ...], tiling: GemmTiling) -> Table:
    """Of one tile besides its stages, or of one block in a weight gradient."""
    column_count = min(tiling.columns, count_columns(layer, axes))
    if layer.is_weight_gradient:
        return {
            "epilogue": {
                "tile": 1,
                "store": prod(tiling.blocking.block_taps) * tiling.chunk * column_count,
            }
        }
    output_count = tiling.stage_positions * column_count
    length = (
        get_alignment(16 // layer.element_bytes, tiling.columns // 4) if layer.is_output_last else 2
    )
    counts = {"tile": 1, "byte": output_count * layer.element_bytes, "store": output_count / length}
    return {
        "epilogue": {
            name: count / tiling.occupancy.resident_blocks for name, count in counts.items()
        }
    }


def rank_tilings(layer: Layer, device: DeviceProperties) -> list[GemmTiling]:
    """The fastest on images of a usual size first."""
    axes, coefficients = (
        tuple([axis.config for axis in plan_axes(layer, layer.axes)]),
        get_coefficients(layer),
    )
    position_count = _USUAL_ELEMENT_COUNT / max(layer.channel_count, layer.filter_count)

    def estimate_time(tiling: GemmTiling) -> float:
        stage_cycles = estimate_cycles(
            count_stage_operations(layer, axes, tiling, device), coefficients
        )
        tile_cycles = estimate_cycles(count_tile_operations(layer, axes, tiling), coefficients)
        tile_count = (
            ceil_div(count_columns(layer, axes), tiling.columns)
            * position_count
            / tiling.stage_positions
        )
        wave_count, stage_count = (
            tile_count / device.multiprocessor_count,
            count_stages(layer, axes, tiling),
        )
        if layer.is_weight_gradient:
            return float((wave_count * stage_count + 1) * stage_cycles + tile_cycles)
        return float((wave_count + 0.5) * (stage_count * stage_cycles + tile_cycles))

    return sorted(list_tilings(layer, device), key=estimate_time)


@lru_cache(256)
def choose_tiling(layer: Layer, device: DeviceProperties) -> GemmTiling | None:
    """One tiling serves every batch size and image size."""
    return next(iter(rank_tilings(layer, device)), None)

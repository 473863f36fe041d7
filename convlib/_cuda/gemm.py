"""What the implicit GEMM's two engines share: their structs, strips and patch loader."""

from math import prod
from typing import NamedTuple

from .._common.geometry import Geometry
from .._common.integers import ceil_div
from .cost_model import estimate_cycles
from .device_properties import DeviceProperties
from .engine import GpuEngine
from .gemm_costs import count_stage_operations, count_tile_operations, get_coefficients
from .gemm_tiling import (
    BARRIER_BYTES,
    GemmTiling,
    OperandConfig,
    RingConfig,
    count_columns,
    get_patch_strides,
    has_missing_taps,
    is_chunked,
    make_operand_config,
    plan_axes,
)
from .launch import Launch
from .operands import MAX_NARROW_INDEX, Operands
from .params import ConvolutionConfig, ConvolutionParams, Loader, Multiply, TensorAxis, TensorConfig
from .patches import LoaderConfig, Strips, assign_lanes, choose_loader_kind, make_patch_geometry
from .polyphase import Layer, get_alignment
from .structs import Divisor, Index, make_divisor


class GemmConfig(NamedTuple):
    base: ConvolutionConfig
    multiply: Multiply
    has_wgmma: bool
    is_chunked: bool
    tile_columns: int
    row_tiles: int
    step_count: int
    consumer_warps: int
    resident_blocks: int
    consumer_registers: int
    producer_registers: int
    block_taps: tuple[int, ...]
    block_counts: tuple[Index, ...]
    unfolded_taps: int
    unfolded_channels: int
    has_missing_taps: bool
    loader: LoaderConfig
    patch_capacity: int
    table_start: int
    operand: OperandConfig
    patch_ring: RingConfig
    # These serve the forward pass and the input gradient,
    weight_ring: RingConfig
    slot_taps: int
    column_run: int = 2
    is_channels_last: bool = False
    writes_partials: bool = False
    # and these the weight gradient.
    gradient_loader: LoaderConfig = LoaderConfig()
    gradient_table_start: int = 0
    operand_start: int = 0  # within a stage
    stage_positions: int = 0
    flush_interval: int = 0


class GemmParams(NamedTuple):
    base: ConvolutionParams
    strips: Divisor
    strip_width: Divisor
    position_height: Divisor
    position_depth: Divisor
    patch_width: Divisor
    patch_height: Divisor
    strip_positions: Index
    tile_positions: Index
    phases: tuple[Divisor, ...]  # the outer ones
    filters: Divisor
    filter_blocks: Divisor
    groups: Divisor
    chunks: Divisor
    slices: Divisor
    slice_chunks: Index
    tile_count: Index


class GemmEngine(GpuEngine):
    algorithm = "dense"
    is_supported = True

    def __init__(
        self, layer: Layer, geometry: Geometry, device: DeviceProperties, tiling: GemmTiling
    ) -> None:
        super().__init__(layer, geometry, device)
        self.tiling, self.axes = tiling, plan_axes(layer, geometry.axes_3d)
        self.configs = configs = tuple([axis.config for axis in self.axes])
        self.filter_blocks = ceil_div(count_columns(layer, configs), tiling.columns)
        self.chunk_count, self.block_counts = (
            tiling.count_chunks(layer),
            tiling.blocking.count_blocks(configs),
        )
        self.position_counts = (geometry.batch, *[axis.position_count for axis in self.axes])
        self.operations = (
            count_stage_operations(layer, configs, tiling, device),
            count_tile_operations(layer, configs, tiling),
        )
        self._unit_cycles = [
            estimate_cycles(counts, get_coefficients(layer)) for counts in self.operations
        ]
        row, max_length = self.axes[2], tiling.patch.run_length
        run_length = get_alignment(max_length, row.params.source_size)
        # Leaving out one length, and tying the output's to it, keeps a layer within four variants.
        run_length = 1 if (max_length, run_length) == (8, 2) else run_length
        output_length = (
            4 + 4 * (layer.has_one_row and layer.element_bytes == 2)
            if layer.is_weight_gradient
            else 2
        )
        if layer.is_output_last or layer.parts == 2 or row.config.output_stride > 1:
            output_length = 1
        output_length = get_alignment(
            output_length, row.position_count, run_length * (max_length > 1)
        )
        self._partition_strips(run_length, output_length)

    def __str__(self) -> str:
        assert self.layer.multiply is not None
        size = f"{self.tiling.stage_positions} positions x {self.tiling.columns} filters"
        return f"{self.layer.multiply.name.lower()} products on tiles of {size}"

    def count_repetitions(self, slice_count: int) -> tuple[float, float]:
        """How often the busiest multiprocessor performs each of `operations`."""
        raise NotImplementedError

    def _estimate_cycles(self, slice_count: int) -> float:
        stage_count, tile_count = self.count_repetitions(slice_count)
        cycles = stage_count * self._unit_cycles[0] + tile_count * self._unit_cycles[1]
        return float(cycles + self.estimate_reduction_cycles(slice_count))

    def _partition_strips(self, run_length: int, output_run_length: int) -> None:
        """The lengths count the pixels in one access to the source and to the output."""
        self.run_length, self.output_run_length, tiling = run_length, output_run_length, self.tiling
        geometry = make_patch_geometry(self.axes, tiling.blocking, run_length)
        granule = max(run_length, output_run_length)
        self.strips = geometry.choose_strips(
            self.position_counts, tiling.stage_positions, tiling.patch.capacity, granule
        )

    def _make_loader(self, operands: Operands) -> tuple[TensorConfig, LoaderConfig]:
        layer, tiling, size = self.layer, self.tiling, self.layer.element_bytes
        kind = choose_loader_kind(layer, tiling.blocking)
        pixel_stride, plane_stride, _ = get_patch_strides(
            layer, kind, tiling.chunk, tiling.patch.capacity
        )
        if kind is Loader.COPY_CHANNELS:
            source = operands.source.make_config(
                layer.parts, TensorAxis.CHANNEL, layer.channel_count
            )
            kind = kind if source.vector_length * size >= 4 else Loader.TRANSPOSE
        else:
            source = operands.source.make_config(layer.parts, TensorAxis.WIDTH, self.run_length)
        item_channels = {Loader.COPY_CHANNELS: source.vector_length, Loader.TRANSPOSE: 8}.get(
            kind, 1
        )
        loader = LoaderConfig(
            kind, tiling.chunk,
            source.vector_length if source.vector_axis is TensorAxis.WIDTH else 1,
            item_channels, pixel_stride, plane_stride or item_channels * size,
            layer.channel_count % tiling.chunk > 0,
        )  # fmt: skip
        return source, assign_lanes(
            loader, tiling.occupancy.word_budget, tiling.blocking.unfolded_taps > 1
        )

    def _make_config(self, base: ConvolutionConfig, loader: LoaderConfig) -> GemmConfig:
        layer, tiling, blocking = self.layer, self.tiling, self.tiling.blocking
        assert layer.multiply is not None
        return GemmConfig(
            base, layer.multiply, self.device.has_wgmma,
            is_chunked(layer, self.configs, self.device),
            tiling.columns, tiling.row_tiles, tiling.step_count, *tiling.occupancy,
            blocking.block_taps, self.block_counts, blocking.unfolded_taps,
            layer.channel_count if blocking.unfolded_taps > 1 else 1,
            any(map(has_missing_taps, self.configs, blocking.spans)), loader, tiling.patch.capacity,
            BARRIER_BYTES, make_operand_config(layer, tiling.columns, tiling.stage_positions),
            tiling.patch_ring, tiling.weight_ring, tiling.slot_taps,
        )  # fmt: skip

    def _make_params(self, operands: Operands, strips: Strips, tile_count: int) -> GemmParams:
        layer, (batch, depth, height, _) = self.layer, self.position_counts
        sizes = (
            strips.strip_count,
            strips.width,
            height,
            depth,
            strips.patch_width,
            strips.patch_height,
        )
        counts = (
            layer.filter_count,
            self.filter_blocks,
            layer.group_count,
            self.chunk_count,
            self.slice_count,
        )
        return GemmParams._make((
            operands.make_params(layer, batch, self.axes), *map(make_divisor, sizes),
            strips.position_count, strips.tile_positions,
            tuple([make_divisor(axis.outer_phase_count) for axis in self.axes]),
            *map(make_divisor, counts), ceil_div(self.chunk_count, self.slice_count), tile_count,
        ))  # fmt: skip

    def _make_launch(
        self, name: str, operands: Operands, config: GemmConfig, tile_count: int, block_count: int
    ) -> Launch:
        # The source may be less aligned than its shape allows, which narrows the patch.
        geometry = make_patch_geometry(self.axes, self.tiling.blocking, config.loader.run_length)
        strips = geometry.partition_strips(
            self.position_counts, self.strips.width, self.strips.tile_positions
        )
        pixel_count = prod(self.position_counts[:2]) * strips.patch_height * strips.patch_width
        is_wide = (
            operands.is_wide(self.geometry) or max(pixel_count, tile_count) >= MAX_NARROW_INDEX
        )
        return Launch(
            name, 4, is_wide, config, self._make_params(operands, strips, tile_count), block_count,
            32 * config.consumer_warps + 128, config.patch_ring.end, (),
            config.tile_columns * config.has_wgmma,
        )  # fmt: skip

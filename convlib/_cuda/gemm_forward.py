"""The implicit GEMM's forward pass and input gradient: kernels/gemm.cu and pack_gemm.cu."""

from math import gcd, prod

from .._common.geometry import Geometry
from .._common.integers import ceil_div, round_up
from .device_properties import SLICE_BUDGET_BYTES, WEIGHT_BUDGET_BYTES, DeviceProperties
from .gemm import GemmConfig, GemmEngine
from .gemm_costs import count_stages
from .gemm_tiling import GemmTiling, is_chunked
from .launch import Argument, Launch
from .operands import Operands
from .params import ConvolutionConfig, TensorAxis, TensorConfig
from .patches import LoaderConfig
from .polyphase import Layer, get_alignment

# This many rounded additions to one accumulator cannot break the local error guarantee.
_MAX_CHUNKED_SLOTS = 768
_SLICE_COUNTS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64, 128)


class ForwardGemmEngine(GemmEngine):
    def __init__(
        self,
        layer: Layer,
        geometry: Geometry,
        device: DeviceProperties,
        tiling: GemmTiling,
        max_slice_count: int,
    ) -> None:
        super().__init__(layer, geometry, device, tiling)
        self.packing, self.phase_count = (
            tiling,
            prod([axis.outer_phase_count for axis in self.axes]),
        )
        chunk_slots = prod(self.block_counts) * prod(tiling.blocking.block_taps) // tiling.slot_taps
        subfilter_count = prod([axis.subfilter_count for axis in self.configs])
        self.slot_count = (
            layer.group_count
            * self.filter_blocks
            * subfilter_count
            * self.chunk_count
            * chunk_slots
        )
        self.packed_bytes = self.slot_count * tiling.weight_ring.stage_bytes
        max_count = min(max(SLICE_BUDGET_BYTES // (4 * self.slice_size), 1), max_slice_count)
        max_chunks = (
            _MAX_CHUNKED_SLOTS // chunk_slots
            if is_chunked(layer, self.configs, device)
            else self.chunk_count
        )
        sizes = {
            ceil_div(self.chunk_count, min(count, max_count))
            for count in (*_SLICE_COUNTS, max_count)
        }
        counts = [ceil_div(self.chunk_count, size) for size in sizes if size <= max_chunks]
        max_bytes = WEIGHT_BUDGET_BYTES + 8 * layer.element_bytes * layer.weight_count
        self.is_supported = bool(counts) and self.packed_bytes <= max_bytes
        self.slice_count = min(counts or [1], key=self._estimate_cycles)
        self.writes_partials = self.slice_count > 1
        if self.writes_partials:  # Small images of any alignment then share one variant.
            self._partition_strips(1, 1)
        self.cycles = self._estimate_cycles(self.slice_count)

    @property
    def tile_count(self) -> int:
        return (
            self.strips.tile_count * self.phase_count * self.filter_blocks * self.layer.group_count
        )

    def count_repetitions(self, slice_count: int) -> tuple[float, float]:
        wave_count = ceil_div(self.tile_count * slice_count, self.device.multiprocessor_count)
        slice_fraction = ceil_div(self.chunk_count, slice_count) / self.chunk_count
        return wave_count * count_stages(
            self.layer, self.configs, self.tiling
        ) * slice_fraction, wave_count

    @property
    def _column_run(self) -> int:
        max_length = get_alignment(16 // self.layer.element_bytes, self.tiling.columns // 4)
        return max(
            get_alignment(
                max_length, self.configs[2].inner_phases * (not self.layer.is_output_last)
            ),
            2,
        )

    def _make_config(self, base: ConvolutionConfig, loader: LoaderConfig) -> GemmConfig:
        config = super()._make_config(base, loader)
        return config._replace(
            column_run=self._column_run, is_channels_last=self.layer.is_output_last
        )

    def make_pack_launch(self, operands: Operands) -> Launch:
        base = operands.make_config(self.layer, self.axes, TensorConfig(), TensorConfig())
        return Launch(
            "pack_gemm", 4, operands.is_wide(self.geometry),
            self._make_config(base, LoaderConfig(channel_count=self.tiling.chunk)),
            self._make_params(operands, self.strips, 0), self.slot_count,
            round_up(2 * self.tiling.columns, 32), 0, (Argument.SECOND, Argument.PACKED),
        )  # fmt: skip

    def make_main_launch(self, operands: Operands) -> Launch:
        layer, row = self.layer, self.axes[2]
        source, loader = self._make_loader(operands)
        divided: tuple[int, ...] = (self.output_run_length,)
        if layer.is_output_last:
            divided = (self._column_run, layer.filter_count)
        elif row.config.inner_phases > 1 and not self.writes_partials:
            divided = (self._column_run, row.config.inner_phases, row.params.output_origin)
        output = operands.output.make_config(
            layer.parts, TensorAxis.CHANNEL if layer.is_output_last else TensorAxis.WIDTH, *divided
        )
        config = self._make_config(operands.make_config(layer, self.axes, source, output), loader)
        tile_count = self.tile_count * self.slice_count
        block_count = min(tile_count, self.device.multiprocessor_count * config.resident_blocks)
        # Outer phases differ in work, so every block must meet them all in turn.
        while block_count < tile_count and gcd(block_count, self.phase_count) > 1:
            block_count -= 1
        return self._make_launch(
            "gemm",
            operands,
            config._replace(writes_partials=self.writes_partials),
            tile_count,
            block_count,
        )

"""The implicit GEMM's weight gradient: kernels/gemm_weight_gradient.cu."""

from math import prod

from .._common.geometry import Geometry
from .._common.integers import ceil_div
from .device_properties import WEIGHT_BUDGET_BYTES, DeviceProperties
from .gemm import GemmEngine
from .gemm_tiling import MAX_CHAIN_STEPS, GemmTiling, get_gradient_bytes, get_table_end
from .launch import Launch
from .operands import Operands
from .params import Loader, Multiply, TensorAxis, TensorConfig
from .patches import LoaderConfig, assign_lanes
from .polyphase import Layer

# A chain of this many steps of the split loses 2e-6 to truncation.
_MAX_SPLIT_CHAIN_STEPS = 48


class WeightGradientGemmEngine(GemmEngine):
    block_filters = 8

    def __init__(
        self,
        layer: Layer,
        geometry: Geometry,
        device: DeviceProperties,
        tiling: GemmTiling,
        max_slice_count: int,
    ) -> None:
        super().__init__(layer, geometry, device, tiling)
        self.block_count = (
            layer.group_count * self.filter_blocks * self.chunk_count * prod(self.block_counts)
        )
        max_count = min(
            WEIGHT_BUDGET_BYTES // (4 * self.slice_size), self.strips.tile_count, max_slice_count
        )
        full_counts = [
            int(waves * device.multiprocessor_count) // self.block_count
            for waves in (0.25, 0.5, 1, 2, 3, 4, 6)
        ]
        self.slice_count = min(
            {max(min(count, max_count), 1) for count in full_counts}, key=self._estimate_cycles
        )
        self.writes_partials, self.cycles = True, self._estimate_cycles(self.slice_count)

    def count_repetitions(self, slice_count: int) -> tuple[float, float]:
        wave_count = ceil_div(self.block_count * slice_count, self.device.multiprocessor_count)
        return wave_count * ceil_div(self.strips.tile_count, slice_count), wave_count

    def _make_gradient_loader(self, output: TensorConfig, n_stride: int) -> LoaderConfig:
        layer, tiling = self.layer, self.tiling
        is_async = layer.is_output_last and output.vector_length == 8
        loader = LoaderConfig(
            Loader.COPY_CHANNELS if is_async else Loader.TRANSPOSE, tiling.columns,
            1 if layer.is_output_last else output.vector_length, 8, 16, n_stride,
            layer.filter_count % tiling.columns > 0,
        )  # fmt: skip
        if layer.element_bytes == 2:
            return assign_lanes(loader, tiling.occupancy.word_budget)
        quad_count = ceil_div(tiling.stage_positions * tiling.columns, 16 * 128)
        batch = ceil_div(quad_count, ceil_div(quad_count, tiling.occupancy.word_budget // 16))
        return loader._replace(channel_lanes=8 if layer.is_output_last else 4, task_batch=batch)

    def make_main_launch(self, operands: Operands) -> Launch:
        layer, tiling, position_count = self.layer, self.tiling, self.tiling.stage_positions
        source, loader = self._make_loader(operands)
        if layer.is_output_last:
            output = operands.output.make_config(
                layer.parts, TensorAxis.CHANNEL, layer.filter_count
            )
        else:
            output = operands.output.make_config(
                layer.parts, TensorAxis.WIDTH, self.output_run_length
            )
        config = self._make_config(operands.make_config(layer, self.axes, source, output), loader)
        is_split_chain = layer.multiply is Multiply.SPLIT and not config.is_chunked
        chain_steps = _MAX_SPLIT_CHAIN_STEPS if is_split_chain else MAX_CHAIN_STEPS
        config = config._replace(
            gradient_loader=self._make_gradient_loader(output, config.operand.n_stride),
            gradient_table_start=get_table_end(tiling.blocking, tiling.patch.capacity),
            operand_start=tiling.patch_ring.stage_bytes
            - get_gradient_bytes(layer, tiling.columns, position_count),
            stage_positions=position_count,
            flush_interval=max(chain_steps * 32 // (position_count * layer.element_bytes), 1),
        )
        return self._make_launch(
            "gemm_weight_gradient",
            operands,
            config,
            self.strips.tile_count,
            self.block_count * self.slice_count,
        )

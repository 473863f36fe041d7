"""The halo patches of the implicit GEMM, and their loaders. See include/gemm_patch.cuh."""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from .._common.aliases import Shape
from .._common.geometry import Mode
from .._common.integers import ceil_div, round_up
from .params import AxisConfig, Loader
from .polyphase import AxisPlan, Layer

_MAX_BLOCK_TAPS, _MAX_UNFOLDED_CHANNELS = 9, 64
_MAX_TAP_DISTANCE = 512
_MAX_TASK_BATCH = 8  # as in the kernels


class TapBlocking(NamedTuple):
    """The taps that share one patch. The other taps of an axis get patches of their own."""

    block_taps: Shape
    unfolded_taps: int = 1  # column taps that the loader turns into channels, if those are few

    @property
    def spans(self) -> Shape:
        return (*self.block_taps[:2], self.block_taps[2] * self.unfolded_taps)

    def count_blocks(self, axes: tuple[AxisConfig, ...]) -> Shape:
        return tuple(
            [ceil_div(a.window_taps, span) for a, span in zip(axes, self.spans, strict=True)]
        )


def list_tap_blockings(layer: Layer, axes: tuple[AxisConfig, ...]) -> Iterator[TapBlocking]:
    def list_block_taps(axis: AxisConfig) -> set[int]:
        if max(axis.source_stride, axis.source_dilation) > _MAX_TAP_DISTANCE:
            return {1}
        counts = range(1, min(axis.window_taps, _MAX_BLOCK_TAPS + 2) + 1)
        return {1, min(counts, key=lambda n: ceil_div(axis.window_taps, n) * (n + 2))}

    width = axes[2].window_taps
    unfolded_taps = ceil_div(
        width, ceil_div(width, max(_MAX_UNFOLDED_CHANNELS // layer.channel_count, 1))
    )
    for rows in list_block_taps(axes[1]):
        yield from [TapBlocking((1, rows, columns)) for columns in list_block_taps(axes[2])]
        if unfolded_taps > 1 and layer.channel_count * layer.element_bytes % 32:
            yield TapBlocking((1, rows, 1), unfolded_taps)


def _get_max_run_length(layer: Layer, row: AxisConfig, blocking: TapBlocking) -> int:
    """The most pixels in one load. Beside a halo, longer runs would waste the patch."""
    if (
        layer.is_source_last
        or layer.parts == 2
        or blocking.unfolded_taps > 1
        or row.mode not in (Mode.ZEROS, Mode.CIRCULAR)
        or (blocking.block_taps[2] == 1 and row.source_stride > 1)
    ):
        return 1
    return 16 // layer.element_bytes if layer.has_one_row else 4


class Strips(NamedTuple):
    """How a problem's positions are partitioned into strips and tiles."""

    width: int
    strip_count: int
    patch_width: int
    patch_height: int
    position_count: int  # of one strip
    tile_positions: int
    max_pixels: int  # of a tile's patch

    @property
    def tile_count(self) -> int:
        return self.strip_count * ceil_div(self.position_count, self.tile_positions)


class PatchGeometry(NamedTuple):
    """All that a patch's size depends on, besides the positions."""

    strides: Shape  # between positions, in pixels of the patch: height and width
    halos: Shape
    run_length: int
    skew: int  # the largest of any tap block

    def partition_strips(self, position_counts: Shape, width: int, tile_positions: int) -> Strips:
        """`position_counts` are those of the batch and the three axes."""
        batch, depth, height, total_width = position_counts
        (row_stride, stride), (row_halo, halo) = self.strides, self.halos
        patch_width = round_up(self.skew + (width - 1) * stride + halo + 1, self.run_length)
        patch_height = (height - 1) * row_stride + row_halo + 1
        position_count = batch * depth * height * width
        last = min(tile_positions, position_count) - 1

        def count_crossings(size: int) -> int:
            """The most ends of rows or planes within a tile."""
            return min(
                (size - gcd(size, tile_positions) + last) // size, position_count // size - 1
            )

        span = last * stride + count_crossings(width) * max(
            row_stride * patch_width - width * stride, 0
        )
        span += (
            count_crossings(width * height)
            * max(patch_height - height * row_stride, 0)
            * patch_width
        )
        span += row_halo * patch_width + halo + self.skew + 1
        if (width | tile_positions) % self.run_length:  # A tile may then start within a run.
            span += self.run_length - 1
        return Strips(
            width, ceil_div(total_width, width), patch_width, patch_height, position_count,
            tile_positions, round_up(span, self.run_length),
        )  # fmt: skip

    def choose_strips(
        self, position_counts: Shape, tile_size: int, capacity: int, granule: int
    ) -> Strips:
        """The least work within `capacity` pixels. Strips and tiles are multiples of `granule`,
        unless one strip has the whole width. Tiles are partly empty if no whole one fits."""
        total_width = position_counts[-1]
        widths = [ceil_div(total_width, count) for count in range(2, 9)] + [
            1,
            8,
            16,
            32,
            64,
            128,
            256,
        ]
        widths = sorted(
            {min(round_up(width, granule), total_width) for width in widths} | {total_width}
        )
        tile_positions = tile_size
        while True:
            options = [
                self.partition_strips(position_counts, width, tile_positions) for width in widths
            ]
            if fitting := [strips for strips in options if strips.max_pixels <= capacity]:
                return min(fitting, key=lambda strips: _estimate_strips_cost(strips, tile_size))
            tile_positions = max(tile_positions * 3 // 4 // granule, 1) * granule


def _estimate_strips_cost(strips: Strips, tile_size: int) -> float:
    """Narrow strips load and store short runs of memory."""
    return strips.tile_count * (tile_size + 0.1 * strips.max_pixels) * (1 + 0.7 / strips.width)


def make_patch_geometry(
    axes: tuple[AxisPlan, ...], blocking: TapBlocking, run_length: int
) -> PatchGeometry:
    configs = tuple([axis.config for axis in axes])
    pairs = list(zip(configs[1:], blocking.block_taps[1:], strict=True))
    is_skew_fixed = (
        blocking.count_blocks(configs)[2] * configs[2].output_stride == configs[2].inner_phases
    )
    return PatchGeometry(
        tuple([axis.source_stride if taps > 1 else 1 for axis, taps in pairs]),
        tuple([(taps - 1) * axis.source_dilation for axis, taps in pairs]),
        run_length,
        axes[2].params.source_origin % run_length if is_skew_fixed else run_length - 1,
    )


class PatchSize(NamedTuple):
    """In pixels. It is compiled in, so it does not depend on the real image."""

    capacity: int  # of a stage, which holds whole tiles of usual images
    usual_pixels: float
    run_length: int  # the longest


def choose_patch_size(
    layer: Layer, axes: tuple[AxisPlan, ...], blocking: TapBlocking, tile_size: int
) -> PatchSize:
    run_length, counts = _get_max_run_length(layer, axes[2].config, blocking), []
    for size in (56, 14, 7):
        position_counts = (1024, 1, 1, 40 * size) if layer.has_one_row else (1024, 1, size, size)
        geometry = make_patch_geometry(axes, blocking, gcd(run_length, position_counts[-1]))
        counts.append(
            geometry.choose_strips(
                position_counts, tile_size, 2**62, geometry.run_length
            ).max_pixels
        )
    # A patch of the smallest images may be mostly padding. Their tiles are then partly empty.
    capacity = round_up(min(max(counts), ceil_div(13 * counts[0], 10)), 32)
    return PatchSize(capacity, (counts[0] + counts[1]) / 2, run_length)


class LoaderConfig(NamedTuple):
    kind: Loader = Loader.COPY_CHANNELS
    channel_count: int = 0  # of a stage
    run_length: int = 1  # the pixels in one access
    item_channels: int = 1  # the channels in one access to shared memory
    pixel_stride: int = 0  # in bytes of shared memory
    item_stride: int = 0
    has_overhang: bool = False  # whether some of the last stage's channels do not exist
    channel_lanes: int = 1
    task_items: int = 1
    task_batch: int = 1


def assign_lanes(loader: LoaderConfig, word_budget: int, is_unfolded: bool = False) -> LoaderConfig:
    """Fills the last three fields, so that a warp reads whole sectors and writes distinct banks.
    A transposing lane has `word_budget` registers for its loads."""
    item_count = loader.channel_count // loader.item_channels
    lanes = gcd(
        item_count,
        max(128 // loader.item_stride, 8)
        if loader.kind is Loader.COPY_CHANNELS
        else loader.run_length,
    )
    item_words = 8 * ceil_div(loader.run_length, 2)
    # More than 32 loads in flight would spill their addresses.
    budget = min(max(word_budget // item_words, 1), 4) if loader.kind is Loader.TRANSPOSE else 8
    if is_unfolded:
        return loader._replace(
            task_items=item_count, task_batch=max(min(budget // item_count, 2), 1)
        )
    limit = ceil_div(budget, 2) if loader.kind is Loader.TRANSPOSE else budget
    task_items = max(n for n in range(1, limit + 1) if item_count // lanes % n == 0)
    task_batch = min(
        budget // task_items, _MAX_TASK_BATCH if loader.kind is Loader.TRANSPOSE else 4
    )
    return loader._replace(channel_lanes=lanes, task_items=task_items, task_batch=task_batch)


def choose_loader_kind(layer: Layer, blocking: TapBlocking) -> Loader:
    """For operands that are aligned as their shapes allow."""
    is_half = layer.element_bytes == 2
    if (
        layer.is_source_last
        and blocking.unfolded_taps == 1
        and not (is_half and layer.channel_count % 2)
    ):
        return Loader.COPY_CHANNELS
    return Loader.TRANSPOSE if is_half else Loader.COPY_PLANES

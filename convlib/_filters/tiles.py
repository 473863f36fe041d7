"""The tiling of an array for the tiled engine: the role of each axis, and a task's tile sizes.

A tiling serves a class of sizes, and `TiledFilter` binds it to the exact ones. Nothing here depends
on the thread count or on earlier calls, so results are bitwise reproducible.
"""

from collections.abc import Iterator
from math import inf, prod
from typing import NamedTuple, TypeAlias

from .._common.aliases import Shape
from .._common.geometry import Axis
from .._common.integers import (
    ceil_div,
    compute_balanced_block_size,
    round_up,
    round_up_to_size_class,
)
from . import tiled
from .layout import FilterDim

GROUP_SIZE = tiled.group_size
MAX_TAPS = 512  # the length of one reduction block of the kernels
# The following constants were tuned on `benchmarks.filters`.
_MIN_ROW_LENGTH = 12  # Below this many elements in a row, another axis fills the vectors better.
_MAX_CHANNEL_COUNT = 128
_LONG_ROW_LENGTH = 2048  # A row of at least this many scalars is a task by itself.
_ROW_COST = 128  # the fixed cost of a row, as an equivalent count of scalars
# Maps a workspace size in bytes to the relative run time of tiles that fit in it.
_SLOWDOWN_BY_WORKSPACE_BYTES = {40 << 10: 1.0, 700 << 10: 1.15, 8 << 20: 1.7}
_PREFERRED_TASK_COUNT = 64
# Process signals are checked between tasks. This many products need at most a few tenths of a
# second.
_MAX_TASK_PRODUCTS = 2**30
# The sizes of a slab determine whether a ring buffer fits in a cache. The other sizes have less
# effect on the tiling, so they have one class in each octave.
_SLAB_CLASSES_PER_OCTAVE = 2

# The channel count, the number of batch items, and (axis indices, taps, outputs) for each span.
SizeClass: TypeAlias = tuple[int, int, tuple[tuple[Shape, int, int], ...]]


class AxisRoles(NamedTuple):
    """The assignment of array axes to the engine's. `spans` holds the ring buffer's axis, two
    middle axes and the row axis."""

    spans: list[FilterDim]
    # The adjacent channels in each pixel of a row. The row's byte strides are those of a channel.
    channel_count: int
    batch: list[FilterDim]

    @property
    def has_ring(self) -> bool:
        """Whether the ring axis is in use. If not, a group has a single slab."""
        return bool(self.spans[0].axis_indices)


def compute_size_class(roles: AxisRoles) -> SizeClass:
    """Returns all that a program may depend on, with each size rounded up to its class."""
    spans, classes_per_octave = [], 1
    slab_classes_per_octave = _SLAB_CLASSES_PER_OCTAVE if roles.has_ring else 1
    for axis, axis_indices, _ in roles.spans:
        outputs = axis_indices and round_up_to_size_class(axis.outputs, classes_per_octave)
        spans.append((axis_indices, axis.taps, outputs or 1))
        classes_per_octave = slab_classes_per_octave
    batch_size = prod([dim.axis.size for dim in roles.batch]) if roles.batch else 1
    return roles.channel_count, round_up_to_size_class(batch_size, 1), tuple(spans)


def make_class_roles(size_class: SizeClass) -> AxisRoles:
    """Returns the roles of the largest array in `size_class`, without strides or padding."""
    channel_count, batch_size, spans = size_class
    dims = [FilterDim(Axis(outputs, outputs, taps), indices) for indices, taps, outputs in spans]
    return AxisRoles(dims, channel_count, [FilterDim(Axis(batch_size, batch_size))])


def assign_roles(dims: list[FilterDim]) -> AxisRoles | None:
    """Returns None if the filter has more filtered axes than the engine supports."""
    *outer_axes, row = dims or [FilterDim()]
    channel_count = 1
    has_channel_axis = not row.is_filtered and row.axis.size <= _MAX_CHANNEL_COUNT
    if outer_axes and has_channel_axis and outer_axes[-1].is_contiguous_with(row):
        channel_count, row = row.axis.size, outer_axes.pop()._replace(byte_strides=row.byte_strides)
    elif dims:
        row = max(reversed(dims), key=lambda dim: min(dim.axis.outputs, _MIN_ROW_LENGTH))
        outer_axes = [dim for dim in dims if dim is not row]
    middle = [dim for dim in outer_axes if dim.is_filtered]
    batch = [dim for dim in outer_axes if not dim.is_filtered]
    ring = FilterDim()
    if middle and middle[0].axis.taps <= MAX_TAPS:
        ring = middle.pop(0)
    elif not middle and batch and row.axis.outputs * channel_count < _LONG_ROW_LENGTH:
        ring = batch.pop() if batch[-1].axis.size >= GROUP_SIZE else ring
    if len(middle) > 2:
        return None
    return AxisRoles([ring, *[FilterDim()] * (2 - len(middle)), *middle, row], channel_count, batch)


def assign_line_roles(dims: list[FilterDim]) -> AxisRoles | None:
    """Returns the roles with the smallest workspace for a 1-D filter: its axis is the row axis."""
    filtered = [dim for dim in dims if dim.is_filtered]
    batch = [dim for dim in dims if not dim.is_filtered]
    return (
        AxisRoles([FilterDim(), FilterDim(), FilterDim(), *filtered], 1, batch)
        if len(filtered) == 1
        else None
    )


class FilterTiling(NamedTuple):
    sizes: Shape  # the maximum outputs of a tile along each axis
    element_strides: Shape
    task_count: int
    halo_overhead: float  # the input elements loaded for each output of a slab


def _compute_element_strides(roles: AxisRoles, sizes: Shape, lanes: int, alignment: int) -> Shape:
    """Returns the buffer strides, in scalars, for tiles of `sizes`.

    A stage writes whole vectors of `GROUP_SIZE` rows, and a row's length is a multiple of
    `alignment`.
    """
    _, outer_size, inner_size, row_size = [
        size + dim.axis.taps - 1 for size, dim in zip(sizes, roles.spans, strict=True)
    ]
    row_size = round_up(row_size * roles.channel_count, alignment)
    plane_size = row_size * (round_up(inner_size, GROUP_SIZE) if inner_size > 1 else 1)
    slab_size = plane_size * (round_up(outer_size, GROUP_SIZE) if outer_size > 1 else 1)
    # An odd number of vectors spreads the slabs over the cache's sets.
    return (slab_size // lanes | 1) * lanes, plane_size, row_size, roles.channel_count


def _make_tiling(
    roles: AxisRoles, slab_shape: Shape, lanes: int, alignment: int, max_outputs: int
) -> FilterTiling:
    """Returns the tiling with the sizes `slab_shape` on the last three axes. The ring axis is
    partitioned to give enough tasks."""
    ring, *axes = [dim.axis for dim in roles.spans]
    tile_counts = [
        ceil_div(axis.outputs, size) for axis, size in zip(axes, slab_shape, strict=True)
    ]
    task_count = prod(tile_counts) * prod(dim.axis.size for dim in roles.batch)
    max_ring_outputs = max(
        ceil_div(ring.outputs, ceil_div(_PREFERRED_TASK_COUNT, task_count)), 8 * (ring.taps - 1), 32
    )
    max_ring_outputs = min(max_ring_outputs, max(max_outputs // prod(slab_shape), GROUP_SIZE))
    sizes = (min(max_ring_outputs // GROUP_SIZE * GROUP_SIZE, ring.outputs), *slab_shape)
    halo_overhead = prod(
        1 + count * (axis.taps - 1) / axis.outputs
        for axis, count in zip(axes, tile_counts, strict=True)
    )
    task_count *= ceil_div(ring.outputs, sizes[0])
    return FilterTiling(
        sizes, _compute_element_strides(roles, sizes, lanes, alignment), task_count, halo_overhead
    )


def get_tile_multiples(lanes: int) -> Shape:
    """Returns, for each axis, the size that divides a tile if that axis has several tiles."""
    return GROUP_SIZE, GROUP_SIZE, GROUP_SIZE, GROUP_SIZE * lanes


def _generate_halved_slabs(roles: AxisRoles, slab_shape: Shape, lanes: int) -> Iterator[Shape]:
    """Yields `slab_shape` with each axis in turn about halved, if that axis is above its
    minimum."""
    for a, alignment in enumerate(get_tile_multiples(lanes)[1:]):
        if slab_shape[a] > alignment:
            size = compute_balanced_block_size(
                roles.spans[a + 1].axis.outputs, round_up(slab_shape[a] // 2, alignment), alignment
            )
            yield (*slab_shape[:a], size, *slab_shape[a + 1 :])


def choose_tiling(
    roles: AxisRoles, bytes_per_scalar: int, lanes: int, alignment: int, product_count: int
) -> FilterTiling | None:
    """Returns the tiling of lowest estimated cost, or None if even the smallest is too large.

    The workspace needs `bytes_per_scalar` for each scalar of a slab, and each output has
    `product_count` products.
    """
    max_outputs = _MAX_TASK_PRODUCTS // (product_count * roles.channel_count)

    def estimate_work(tiling: FilterTiling) -> float:
        return tiling.halo_overhead * (1 + _ROW_COST / tiling.element_strides[2])

    def estimate_cost(tiling: FilterTiling) -> float:
        if prod(tiling.sizes) > max_outputs:
            return inf
        workspace_bytes = tiling.element_strides[0] * bytes_per_scalar
        levels = _SLOWDOWN_BY_WORKSPACE_BYTES.items()
        slowdown = min([ratio for limit, ratio in levels if workspace_bytes <= limit], default=inf)
        return estimate_work(tiling) * slowdown * (1 + 0.5 / tiling.task_count)

    slab_shapes = [tuple([dim.axis.outputs for dim in roles.spans[1:]])]
    candidates = []
    while slab_shapes:
        tilings = [
            _make_tiling(roles, shape, lanes, alignment, max_outputs) for shape in slab_shapes
        ]
        candidates.append(min(tilings, key=estimate_work))
        slab_shapes = list(_generate_halved_slabs(roles, candidates[-1].sizes[1:], lanes))
    best = min(candidates, key=estimate_cost)
    return best if estimate_cost(best) < inf else None

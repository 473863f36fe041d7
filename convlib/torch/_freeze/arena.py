"""Assignment of offsets in one arena to buffers whose lifetimes are known."""

from collections.abc import Sequence
from itertools import compress, count
from typing import NamedTuple

from ..._common.integers import ceil_div

CACHE_LINE_BYTES = 64


class BufferLifetime(NamedTuple):
    first_step: int  # index of the step that writes the buffer
    last_step: int  # index of the last step that reads the buffer
    size_bytes: int


def assign_offsets(buffers: Sequence[BufferLifetime]) -> tuple[list[int], int]:
    """Return the byte offset of each buffer, and the size of the arena in bytes.

    In order of decreasing size, each buffer is centered in the first slot that is free during its
    lifetime. Threads partition every buffer in the same order, so the center of a slot separates
    the same threads for all of its buffers. Fewer cache lines then move between cores when a buffer
    of another size reuses the slot.
    """
    slots: list[list[BufferLifetime]] = []
    slot_centers, offsets, arena_bytes = [], [0] * len(buffers), 0
    for index in sorted(range(len(buffers)), key=lambda index: -buffers[index].size_bytes):
        buffer = buffers[index]
        half_bytes = ceil_div(buffer.size_bytes, 2 * CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        is_slot_free = (
            all(
                other.last_step < buffer.first_step or buffer.last_step < other.first_step
                for other in slot
            )
            for slot in slots
        )
        slot_index = next(compress(count(), is_slot_free), len(slots))
        if slot_index == len(slots):
            slots.append([])
            slot_centers.append(arena_bytes + half_bytes)
            arena_bytes += 2 * half_bytes
        slots[slot_index].append(buffer)
        offsets[index] = slot_centers[slot_index] - half_bytes
    return offsets, arena_bytes

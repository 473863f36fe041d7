"""Integer arithmetic on sizes."""

from math import gcd


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def compute_balanced_block_size(total_size: int, max_size: int, unit: int = 1) -> int:
    """The smallest multiple of `unit` that divides `total_size` into as few blocks as `max_size`
    does. The result is at most `total_size`, and exceeds `max_size` only if `unit` does."""
    unit_count = ceil_div(total_size, unit)
    block_count = ceil_div(unit_count, max(max_size // unit, 1))
    return min(ceil_div(unit_count, block_count) * unit, total_size)


def compute_polyphase_spacing(stride: int, dilation: int) -> tuple[int, int]:
    """Returns (period, gap). Taps that are `period` apart read the same input elements, at outputs
    that are `gap` apart. So an axis has ``min(taps, period)`` subfilters of stride 1 and dilation
    `gap`, one for each phase."""
    divisor = gcd(stride, dilation)
    return stride // divisor, dilation // divisor


def round_up_to_size_class(size: int, classes_per_octave: int) -> int:
    """The largest size in the class of `size`. The sizes between consecutive powers of two form
    `classes_per_octave` classes of equal width, which must be a power of two."""
    return round_up(size, max((1 << (size - 1).bit_length()) // (2 * classes_per_octave), 1))

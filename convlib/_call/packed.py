"""Constant weights, and the cache of the buffers into which kernels have packed them."""

from typing import Any, NoReturn

from .._common.aliases import Array, DType, Shape
from .._common.device import Kernel, Packed
from .memory import is_channels_last
from .operands import as_array, get_array_device, get_floating_dtype

_MIN_CAPACITY_BYTES = 1 << 20
_ENTRY_BYTES = 1024  # an upper bound on the overhead of one cache entry


def _copy_weight(array: Array) -> Array:
    """Copy `array` into native byte order. A channels-last array stays channels-last."""
    device = get_array_device(array)
    channels_last = array.ndim > 2 and is_channels_last(array, array.ndim - 2)
    with device.make_current():
        copy = device.empty(array.shape, array.dtype.newbyteorder("="), channels_last)
        device.copy(array, copy)
    return copy


class PackedWeightCache:
    """The packed buffers of one weight, limited to `capacity_bytes`; the oldest are evicted.

    An insertion replaces `entries` with a new dict, so concurrent readers need no lock.
    """

    def __init__(self, weight_bytes: int) -> None:
        self.capacity_bytes = max(16 * weight_bytes, _MIN_CAPACITY_BYTES) - weight_bytes
        self.entries: dict[str, Packed | None] = {}  # newest first; None if the buffer is too large

    def get_or_pack(self, values: Array, kernel: Any, key: str) -> Packed | Array:
        """Return the packed buffer for `kernel`, or `values` if it is known to be too large."""
        try:
            return self.entries[key] or values
        except KeyError:
            pass
        packed: Packed = kernel.pack(values)
        new_entry = packed if packed.nbytes + _ENTRY_BYTES <= self.capacity_bytes else None
        entries, free_bytes = {}, self.capacity_bytes
        for entry_key, entry in [(key, new_entry), *self.entries.items()]:
            free_bytes -= _ENTRY_BYTES + (entry.nbytes if entry else 0)
            if free_bytes >= 0:
                entries[entry_key] = entry
        self.entries = entries
        return packed


class PackedWeight:
    """A constant weight with its cached packed buffers, as returned by `pack`."""

    __module__ = "convlib"  # Pickles store this path.
    __slots__ = ("__weakref__", "_cache", "_values")

    def __init__(self, weight: Array) -> None:
        array = weight._values if isinstance(weight, PackedWeight) else as_array("weight", weight)
        get_floating_dtype("weight", array)
        self._values: Array = _copy_weight(array)
        self._cache = PackedWeightCache(array.nbytes)

    @property
    def shape(self) -> Shape:
        """The shape of the weight."""
        return tuple(self._values.shape)

    @property
    def dtype(self) -> DType:
        """The dtype of the weight, in native byte order."""
        dtype: DType = self._values.dtype
        return dtype

    def array(self) -> Array:
        """A copy of the values, on their device."""
        return _copy_weight(self._values)

    def _get_kernel_operand(self, kernel: Kernel | None, packing_key: str | None) -> Packed | Array:
        """Return the packed buffer for `kernel`, or the values if `packing_key` is None."""
        if packing_key is None:
            return self._values
        return self._cache.get_or_pack(self._values, kernel, packing_key)

    def _wrap_view(self, view: Array) -> "PackedWeight":
        """Return a `PackedWeight` for a `view` of the values. It shares this weight's cache."""
        wrapped = object.__new__(PackedWeight)
        wrapped._values, wrapped._cache = view, self._cache
        return wrapped

    def __array__(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise TypeError(
            "PackedWeight cannot be converted to an array. Pass it as the `weight` argument of a "
            "convolution or input gradient, or call .array() to get a copy of its values"
        )

    def __reduce__(self) -> tuple[type, tuple[Array]]:
        return PackedWeight, (self.array(),)

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self.shape}, dtype={self.dtype})"


def pack(weight: Array) -> PackedWeight:
    """A private copy of `weight`, to pass as `weight` to convolutions and input gradients.

    It caches the packed or transformed buffers that its calls need, so that later calls do no work
    on the weights. They use at most 16 times the memory of `weight`, or 1 MiB if that is more.

    >>> packed = convlib.pack(np.ones((16, 3, 3, 3), "float32"))
    >>> convlib.conv2d(np.ones((3, 8, 8), "float32"), packed, activation="silu").shape
    (16, 6, 6)
    """
    return PackedWeight(weight)

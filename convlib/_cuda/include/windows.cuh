// What gather.cu and fold.cu share. Their arrays may be unaligned or byte-swapped.

#include "../../_common/boundary.h"
#include "scalars.cuh"

enum { WINDOW_THREAD_COUNT = 256, MAX_REPEAT_COUNT = 8 };
enum { AXIS_COUNT = sizeof(Params::axes) / sizeof(WindowAxis) };

DEVICE IndexRun map_window_element(const WindowAxis& axis, Index output, Index tap) {
    const Index coordinate = output * axis.stride.value + tap * axis.dilation - axis.pad_before;
    return map_boundary_run(coordinate, axis.size, axis.mode);
}

// Loads `byte_count` bytes, at most 8, into two zeroed words in native byte order.
DEVICE void load_bytes(const ArrayConfig& array, unsigned* words, const char* address,
                       int byte_count) {
    if (!array.is_bytewise && byte_count < 8) {
        words[0] = byte_count == 1   ? load_global<unsigned char>(address)
                   : byte_count == 2 ? load_global<unsigned short>(address)
                                     : load_global<unsigned>(address);
    } else if (!array.is_bytewise) {
        const Bits bits = load_global<Bits>(address);
        words[0] = bits, words[1] = bits >> 32;
    }
    UNROLL for (int i = 0; i < byte_count * array.is_bytewise; i++) {
        const int byte = array.is_byteswapped ? byte_count - 1 - i : i;
        words[byte / 4] |= unsigned(load_global<unsigned char>(address + i)) << byte % 4 * 8;
    }
}

DEVICE void store_bytes(const ArrayConfig& array, char* address, const unsigned* words,
                        int byte_count) {
    if (!array.is_bytewise) store_words(address, words, byte_count);
    UNROLL for (int i = 0; i < byte_count * array.is_bytewise; i++) {
        const int byte = array.is_byteswapped ? byte_count - 1 - i : i;
        store_global<unsigned char>(address + i, words[byte / 4] >> byte % 4 * 8);
    }
}

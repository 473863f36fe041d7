// Index arithmetic. `Index` is a 32-bit integer unless a launch's offsets or counts need 64 bits.

#include "hardware.cuh"

typedef long long Long;

// In a table of offsets, this stands for padding that reads no element.
enum : Index { NO_OFFSET = Index(1ULL << (8 * sizeof(Index) - 1)) };

template <class T>
DEVICE T min(T a, T b) {
    return a < b ? a : b;
}

template <class T>
DEVICE T max(T a, T b) {
    return a > b ? a : b;
}

// The `extract_index` functions divide `number`, which is not negative, by a size in place, and
// return the remainder. Repeated calls decode a linear index, fastest axis first.
DEVICE int extract_index(int& number, unsigned size) {
    const unsigned dividend = number;
    number = dividend / size;
    return dividend % size;
}

DEVICE Long extract_index(Long& number, Long size) {
    if (size == 1) return 0;
    const Long dividend = number;
    number = (dividend | size) >> 32 ? dividend / size : unsigned(dividend) / unsigned(size);
    return dividend - number * size;
}

DEVICE Long extract_index(Long& number, const Divisor& size) {
    return extract_index(number, size.value);
}

DEVICE int extract_index(int& number, const Divisor& size) {
    const unsigned dividend = number;
    number = (multiply_high(dividend, size.multiplier) + dividend) >> size.shift;
    return dividend - number * size.value;
}

DEVICE bool is_in_range(int index, int size) { return unsigned(index) < unsigned(size); }
DEVICE bool is_in_range(Long index, Long size) { return index >= 0 && index < size; }

DEVICE Index get_grid_thread_index() {
    return Index(get_block_index()) * get_thread_count() + get_thread_index();
}

DEVICE int get_lane() { return unsigned(get_thread_index()) % 32; }

DEVICE bool vote_in_warp(bool vote) { return collect_votes(vote) != 0; }

// The shuffle tells the compiler that the result is uniform across the warp.
DEVICE int get_warp() { return read_lane(unsigned(get_thread_index()) / 32, 0); }

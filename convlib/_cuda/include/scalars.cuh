// Conversions between the formats of arrays and `Scalar`, the accumulators' type, and long sums.

#include "indices.cuh"

typedef unsigned long long Bits;

template <int BYTE_COUNT>
struct alignas(BYTE_COUNT) Words {
    unsigned words[BYTE_COUNT / 4];
};

template <class T>
DEVICE T* get_shared_array(int byte_offset) {
    return reinterpret_cast<T*>(get_shared_memory() + byte_offset);
}

DEVICE unsigned get_magnitude_bits(float x) { return to_bits(x) & 0x7FFFFFFF; }
DEVICE Bits get_magnitude_bits(double x) { return to_bits(x) & 0x7FFFFFFFFFFFFFFF; }
enum : Bits { INFINITY_BITS = sizeof(Scalar) == 4 ? 0x7F800000 : 0x7FF0000000000000 };
DEVICE bool is_finite(Scalar x) { return get_magnitude_bits(x) < INFINITY_BITS; }
DEVICE bool is_nan(Scalar x) { return get_magnitude_bits(x) > INFINITY_BITS; }

DEVICE Scalar to_scalar(double x) { return sizeof(Scalar) == 4 ? Scalar(float_from_double(x)) : x; }
DEVICE Scalar to_scalar(float x) { return sizeof(Scalar) == 4 ? x : Scalar(double_from_float(x)); }
DEVICE float to_float(Scalar x) { return sizeof(Scalar) == 4 ? x : float_from_double(x); }
DEVICE double to_double(Scalar x) { return sizeof(Scalar) == 4 ? double_from_float(x) : x; }

// Scalar `index` of consecutive scalars in `format`.
DEVICE Scalar unpack_scalar(const Format& format, const unsigned* words, int index) {
    const int shift = index * format.byte_count % 4 * 8, unused_bits = 64 - 8 * format.byte_count;
    const unsigned* const first = words + index * format.byte_count / 4;
    if (format.kind == KIND_BFLOAT) return to_scalar(float_from_bits(*first >> shift << 16));
    if (format.kind == KIND_FLOATING && format.byte_count < 8) {
        return to_scalar(format.byte_count == 2 ? float_from_half(*first, shift)
                                                : float_from_bits(*first));
    }
    const Bits bits = format.byte_count == 8 ? Bits(first[1]) << 32 | *first
                                             : Bits(*first >> shift) << unused_bits;
    if (format.kind == KIND_FLOATING) return to_scalar(double_from_bits(bits));
    if (format.kind == KIND_BOOLEAN) return bits ? 1 : 0;
    if (format.kind == KIND_SIGNED) return Scalar(Long(bits) >> unused_bits);
    return Scalar(bits >> unused_bits);
}

// The nearest integer, ties to even, that `format` holds. NaN gives zero.
DEVICE Bits round_to_integer(const Format& format, Scalar value) {
    const bool is_signed = format.kind == KIND_SIGNED;
    const Bits mask = ~Bits(0) >> (64 - 8 * format.byte_count), max_value = mask >> is_signed;
    if (is_nan(value)) return 0;
    if (format.byte_count < 4) {  // The conversion saturates to 32 bits.
        const int min_value = is_signed ? -1 - int(max_value) : 0;
        return min(max(round_to_int(value), min_value), int(max_value)) & mask;
    }
    const double limit = max_value / 2 * 2.0 + 2, rounded = rint(to_double(value));
    if (rounded >= limit) return max_value;
    if (rounded <= (is_signed ? -limit : 0)) return mask - max_value;
    return is_signed ? Bits(Long(rounded)) & mask : Bits(rounded);
}

// Packs `count` values into zeroed `words`.
DEVICE void pack_scalars(const Format& format, unsigned* words, const Scalar* values, int count) {
    UNROLL for (int i = 0; i < count; i++) {
        unsigned* const first = words + i * format.byte_count / 4;
        if (format.kind >= KIND_FLOATING && format.byte_count == 2) {
            if (i % 2) continue;
            const float low = to_float(values[i]), high = to_float(values[min(i + 1, count - 1)]);
            *first =
                format.kind == KIND_BFLOAT ? pack_bfloat16(low, high) : pack_float16(low, high);
            continue;
        }
        const Bits float_bits =
            format.byte_count == 4 ? to_bits(to_float(values[i])) : to_bits(to_double(values[i]));
        const Bits bits = format.kind == KIND_FLOATING  ? float_bits
                          : format.kind == KIND_BOOLEAN ? get_magnitude_bits(values[i]) != 0
                                                        : round_to_integer(format, values[i]);
        *first |= unsigned(bits) << i * format.byte_count % 4 * 8;
        if (format.byte_count == 8) first[1] = bits >> 32;
    }
}

DEVICE void store_words(char* address, const unsigned* words, int byte_count) {
    if (byte_count == 1) store_global<unsigned char>(address, words[0]);
    if (byte_count == 2) store_global<unsigned short>(address, words[0]);
    if (byte_count == 4) store_global(address, words[0]);
    if (byte_count == 8) store_global(address, Words<8>{words[0], words[1]});
    if (byte_count == 16) store_global(address, Words<16>{words[0], words[1], words[2], words[3]});
}

// One aligned access of at most 16 bytes. Unless `is_valid`, the loaded values are zero.
DEVICE void load_scalars(const Format& format, Scalar* values, const char* address, int count,
                         bool is_valid) {
    unsigned words[4] = {};
    load_words(words, address, count * format.byte_count, is_valid);
    UNROLL for (int i = 0; i < count; i++) values[i] = unpack_scalar(format, words, i);
}

DEVICE void store_scalars(const Format& format, char* address, const Scalar* values, int count) {
    unsigned words[4] = {};
    pack_scalars(format, words, values, count);
    store_words(address, words, count * format.byte_count);
}

DEVICE Scalar load_scalar(const Format& format, const char* address, bool is_valid = true) {
    Scalar value;
    load_scalars(format, &value, address, 1, is_valid);
    return value;
}

// Adds `partial` to `total` and leaves the rounding error in `partial`, as the start of the next
// partial sum (Dekker's Fast2Sum). A sum of any length is then as accurate as one partial sum.
DEVICE void flush_accumulator(Scalar& total, Scalar& partial) {
    const Scalar next = add(total, partial), error = subtract(partial, subtract(next, total));
    partial = is_finite(error) ? error : 0;
    total = next;
}

// One sum that is flushed after every term.
struct CompensatedSum {
    Scalar total = 0, partial = 0;

    METHOD void add_product(Scalar a, Scalar b) {
        partial = multiply_add(a, b, partial);
        flush_accumulator(total, partial);
    }

    METHOD void add_term(Scalar term) { add_product(term, 1); }
};

// The sum of `value` over the lanes that are a multiple of `lane_stride` apart, in a fixed order.
DEVICE Scalar sum_over_warp(Scalar value, int lane_stride) {
    UNROLL for (int distance = 16; distance > 0; distance /= 2) {
        if (distance >= lane_stride) value = add(value, read_lane(value, get_lane() ^ distance));
    }
    return value;
}

// Replaces each values[i] that is NaN by replace(i, values[i]). Other data costs one addition for
// each value. Rotating `values` keeps every register index constant.
template <class Replace>
DEVICE void replace_nan(Scalar* values, int count, Replace replace) {
    Scalar total = 0;
    UNROLL for (int i = 0; i < count; i++) total = add(total, values[i]);
    if (__builtin_expect(!is_nan(total), true)) return;
    NO_UNROLL for (int i = 0; i < count; i++) {
        const Scalar value = is_nan(values[0]) ? replace(i, values[0]) : values[0];
        UNROLL for (int next = 1; next < count; next++) values[next - 1] = values[next];
        values[count - 1] = value;
    }
}

// These bits stand for an FFT output that failed the error check.
typedef decltype(to_bits(Scalar())) ScalarBits;
enum : ScalarBits { REJECTED_SENTINEL = ~ScalarBits(0) };

DEVICE bool is_rejected(const char* fft_outputs, Index offset) {
    return load_global<ScalarBits>(fft_outputs + Long(offset) * sizeof(Scalar)) ==
           REJECTED_SENTINEL;
}

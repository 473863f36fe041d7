// The float32 split, which keeps float32's accuracy on tensor cores. With high(x) the nearest TF32
// and x = high(x) + low(x),
//
//   a * b  =  [a, low(a)] . [low(b), b]  +  high(a) * high(b)
//                   in bfloat16                  in TF32
//
// A pair of bfloat16 occupies the word of one TF32, so both products have one layout.
//
// The split is not accurate outside a range of magnitudes, and not exact on all integers. TF32
// alone could round a large value to infinity. gemm_multiply.cuh handles these cases, for which B
// comes with the flags below.

#include "hardware_gemm.cuh"
#include "scalars.cuh"

enum { FLAG_FIXED_POINT = 1, FLAG_OUT_OF_RANGE = 2 };

// Below 2^MIN_EXPONENT, a low part could be subnormal. Below the upper limits, no product
// overflows.
enum { MIN_EXPONENT = -103, MAX_EXPONENT_A = 72, MAX_EXPONENT_B = 48 };
enum : unsigned { TF32_HALF_ULP = 0x1000, TF32_MASK = 0xFFFFE000 };

// A fixed-point filter has at most 17 significant bits, so these bits of all its values are zero.
enum : unsigned { LOW_BITS = 0x7F };

DEVICE bool is_split() { return config.multiply == MULTIPLY_SPLIT; }
DEVICE bool is_float32() { return is_split() || config.multiply == MULTIPLY_TF32; }
DEVICE int get_product_count() { return 1 + is_split(); }
DEVICE unsigned get_power_bits(int exponent) { return (127 + exponent) << 23; }

// Detects a value that is NaN, too large for `max_exponent`, or too small and not zero. It may also
// report values just below the upper limit.
struct RangeCheck {
    unsigned min_magnitude = ~0u;
    float overflow = 0;

    METHOD void include(unsigned bits, int max_exponent) {
        if (is_split()) min_magnitude = min(min_magnitude, 2 * bits - 1);
        const float scale = float_from_bits(get_power_bits(129 - max_exponent));
        overflow = multiply_add(float_from_bits(bits), scale, overflow);
    }

    METHOD bool has_failed() const {
        return (min_magnitude < 2 * get_power_bits(MIN_EXPONENT) - 1) | !is_finite(overflow);
    }
};

// NaN passes through the tensor cores as NaN.
DEVICE bool is_out_of_range_a(unsigned bits) {
    const unsigned magnitude = bits & 0x7FFFFFFF;
    const unsigned limit = get_power_bits(MAX_EXPONENT_A);
    return (is_split() & (magnitude - 1 < get_power_bits(MIN_EXPONENT) - 1)) |
           (magnitude - limit <= unsigned(INFINITY_BITS) - limit);
}

// These two set the element's word for each product: the cross terms, if any, and then the high
// part. The two multiply-adds round as in Veltkamp's splitting, and keep off the busier integer
// pipe.
DEVICE void split_a(unsigned bits, unsigned& first_word, unsigned& second_word) {
    const float a = float_from_bits(bits),
                high = multiply_add(a, -8192.0f, multiply_add(a, 8192.0f, a));
    first_word = is_split()     ? pack_bfloat16(a, subtract(a, high))
                 : is_float32() ? round_to_tf32(bits)
                                : bits;
    second_word = to_bits(high);
}

// Tensor cores truncate the high part to the nearest TF32, and `recover_b` gives the exact value
// back.
DEVICE void split_b(unsigned bits, unsigned& first_word, unsigned& second_word) {
    const float b = float_from_bits(bits);
    second_word = bits + TF32_HALF_ULP;
    const float low = subtract(b, float_from_bits(second_word & TF32_MASK));
    first_word = is_split() ? pack_bfloat16(low, b) : is_float32() ? second_word : bits;
}

DEVICE float recover_b(unsigned high_word) { return float_from_bits(high_word - TF32_HALF_ULP); }

// Whether the values of a filter whose bits have this OR could be fixed-point, and are not all
// zero.
DEVICE bool may_be_fixed_point(unsigned merged_bits) {
    return is_split() & !(merged_bits & LOW_BITS) & (merged_bits << 1 != 0);
}

// accumulators += A . B, for config.step_count steps of 32 bytes along K.
//
// A warp holds config.row_tiles tiles of 16 x config.tile_columns accumulators, each laid out as
// `c` in hardware_gemm.cuh for every 8 columns. A comes from registers. B is in shared memory, as
// core matrices of 8 x 16 bytes with the strides of config.operand.

#include "gemm_split.cuh"

enum { MAX_ACCUMULATORS = 192, MAX_ROW_TILES = 6, MAX_STEPS = 8, MAX_FRAGMENTS = 16 };

DEVICE int get_tile_accumulators() { return config.tile_columns / 2; }

// The split's cross terms come first. No partial sum then exceeds the sum of the products'
// magnitudes, which integer exactness needs.
DEVICE int get_product_kind(int product) {
    return !is_split() ? config.multiply : product ? MULTIPLY_TF32 : MULTIPLY_BFLOAT16;
}

DEVICE int get_operand_offset(int step, int product) {
    return step * config.operand.step_stride + product * config.operand.product_stride;
}

// The words of A for each product.
typedef unsigned Fragment[2][4];

// Tensor cores truncate as they accumulate. If config.is_chunked, both multiplies therefore sum
// their steps apart and add the result with an ordinary rounding.
DEVICE void multiply_with_wgmma(float* accumulators, Fragment* a, unsigned b) {
    float partials[MAX_ACCUMULATORS];
    float* const c = config.is_chunked ? partials : accumulators;
    const Bits descriptor = (b >> 4 & 0x3FFF) | unsigned(config.operand.k_stride >> 4) << 16 |
                            Bits(config.operand.n_stride >> 4) << 32;
    UNROLL for (int i = 0; i < config.step_count * get_product_count() * 4; i++) {
        pin_register(a[i / 4 / get_product_count()][i / 4 % get_product_count()][i % 4]);
    }
    UNROLL for (int i = 0; i < get_tile_accumulators(); i++) pin_register(c[i]);
    begin_warpgroup_products();
    UNROLL for (int step = 0; step < config.step_count; step++) {
        UNROLL for (int product = 0; product < get_product_count(); product++) {
            multiply_in_warpgroup(get_product_kind(product), config.tile_columns, c,
                                  a[step][product],
                                  descriptor + (get_operand_offset(step, product) >> 4),
                                  config.operand.is_n_major, !config.is_chunked || step || product);
        }
    }
    wait_for_warpgroup_products();
    UNROLL for (int i = 0; i < get_tile_accumulators(); i++) {
        pin_register(c[i]);
        if (config.is_chunked) accumulators[i] = add(accumulators[i], partials[i]);
    }
}

// Every row tile shares each fragment of B. The last one is skipped unless `has_last_tile`.
DEVICE void multiply_with_mma(float* accumulators, Fragment* a, unsigned b, bool has_last_tile) {
    const int lane = get_lane();
    b += lane % 8 * 16 + lane / 8 % 2 * config.operand.k_stride +
         lane / 16 * config.operand.n_stride;
    UNROLL for (int column = 0; column < config.tile_columns; column += 16) {
        float c[MAX_ROW_TILES][8];
        auto get_accumulator = [&](int i) -> float& {
            return accumulators[i / 8 * get_tile_accumulators() + column / 2 + i % 8];
        };
        UNROLL for (int i = 0; i < 8 * config.row_tiles; i++) {
            c[i / 8][i % 8] = config.is_chunked ? 0 : get_accumulator(i);
        }
        UNROLL for (int i = 0; i < config.step_count * get_product_count(); i++) {
            const int step = i / get_product_count(), product = i % get_product_count();
            unsigned words[4];
            load_matrices(
                words, b + get_operand_offset(step, product) + column / 8 * config.operand.n_stride,
                config.operand.is_n_major);
            UNROLL for (int tile = 0; tile < config.row_tiles; tile++) {
                if (tile == config.row_tiles - 1 && !has_last_tile) continue;
                const unsigned* const fragment = a[tile * config.step_count + step][product];
                multiply_in_warp(get_product_kind(product), c[tile], fragment, words);
                multiply_in_warp(get_product_kind(product), c[tile] + 4, fragment, words + 2);
            }
        }
        UNROLL for (int i = 0; i < 8 * config.row_tiles; i++) {
            const float value = c[i / 8][i % 8];
            get_accumulator(i) = config.is_chunked ? add(get_accumulator(i), value) : value;
        }
    }
}

// Multiplies the float32 values of A that `is_selected` by multiply-adds, and clears them in `a`.
template <class Predicate>
DEVICE void multiply_with_fma(float* accumulators, unsigned (*a)[4], unsigned b,
                              Predicate is_selected) {
    float partials[MAX_ACCUMULATORS];
    float* const c = config.is_chunked ? partials : accumulators;
    UNROLL for (int i = 0; i < get_tile_accumulators() * config.is_chunked; i++) partials[i] = 0;
    NO_UNROLL for (int step = 0; step < config.step_count; step++) {
        // Rotating `a` by one step keeps every register index constant.
        unsigned selected[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const unsigned bits = a[0][i];
            selected[i] = is_selected(bits) ? bits : 0;
            UNROLL for (int next = 1; next < config.step_count; next++) a[next - 1][i] = a[next][i];
            a[config.step_count - 1][i] = bits ^ selected[i];
        }
        NO_UNROLL for (int k = 0; k < 8; k++) {
            float rows[2];
            UNROLL for (int row = 0; row < 2; row++) {
                const unsigned bits = k < 4 ? selected[row] : selected[row + 2];
                rows[row] = float_from_bits(read_lane(bits, get_lane() / 4 * 4 + k % 4));
            }
            const unsigned words = b + get_operand_offset(step, is_split()) +
                                   k / 4 * config.operand.k_stride + k % 4 * 4 +
                                   get_lane() % 4 * 32;
            UNROLL for (int j = 0; j < config.tile_columns / 4; j++) {
                const float weight =
                    recover_b(load_shared(words + j / 2 * config.operand.n_stride + j % 2 * 16));
                UNROLL for (int row = 0; row < 2; row++) {
                    float& sum = c[j / 2 * 4 + 2 * row + j % 2];
                    sum = multiply_add(rows[row], weight, sum);
                }
            }
        }
    }
    UNROLL for (int i = 0; i < get_tile_accumulators() * config.is_chunked; i++) {
        accumulators[i] = add(accumulators[i], partials[i]);
    }
}

// Fills the fragments of one row tile. `load(step, 0, words)` gives the elements of A.
//
// A float32 value that is out of range is multiplied here by multiply-adds instead, which
// leaves the bits of outputs that do not read it unchanged. If B is out of range, all values are.
// If B may be fixed-point, pass 0 takes the leading 8 bits of A and pass 1 the rest. Both passes
// are then exact wherever a product has at most 24 bits.
template <class Load>
DEVICE void prepare_fragments(float* accumulators, Fragment* a, unsigned b, unsigned flags,
                              int pass, Load load) {
    unsigned words[MAX_STEPS][4];
    auto visit_words = [&](auto visit) {
        UNROLL for (int i = 0; i < 4 * config.step_count; i++)
            visit(words[i / 4][i % 4], a[i / 4], i % 4);
    };
    UNROLL for (int step = 0; step < config.step_count; step++) load(step, 0, words[step]);
    RangeCheck checks[2];
    visit_words([&](unsigned word, Fragment& fragment, int i) {
        split_a(word, fragment[0][i], fragment[1][i]);
        checks[i % 2].include(word, MAX_EXPONENT_A);
    });
    const bool is_special = is_float32() && vote_in_warp((flags != 0) | checks[0].has_failed() |
                                                         checks[1].has_failed());
    if (__builtin_expect(!is_special, true)) return;

    auto is_selected = [&](unsigned word) {
        return bool(flags & FLAG_OUT_OF_RANGE) | is_out_of_range_a(word);
    };
    bool has_selected = false;
    // With an opaque zero, the compiler does not keep the first loads' addresses in registers.
    unsigned zero = 0;
    pin_register(zero);
    UNROLL for (int step = 0; step < config.step_count; step++) load(step, zero, words[step]);
    visit_words([&](unsigned& word, Fragment&, int) {
        if (pass & is_selected(word)) word = 0;
        has_selected |= is_selected(word);
    });
    if (vote_in_warp(has_selected)) multiply_with_fma(accumulators, words, b, is_selected);
    visit_words([&](unsigned word, Fragment& fragment, int i) {
        const unsigned leading = flags & FLAG_FIXED_POINT ? word & 0xFFFF0000 : word;
        const float rest = subtract(float_from_bits(word), float_from_bits(leading));
        split_a(pass ? to_bits(rest) : leading, fragment[0][i], fragment[1][i]);
    });
}

// `load(row tile, step, 0, words)` gives the elements of A. `flags` are those of gemm_split.cuh,
// and they and `has_last_tile` must be equal across a warpgroup.
template <class Load>
DEVICE void multiply_tiles(float* accumulators, unsigned b, unsigned flags, bool has_last_tile,
                           Load load) {
    const int batch = config.has_wgmma ? 1 : config.row_tiles;
    UNROLL for (int first = 0; first < config.row_tiles; first += batch) {
        if (config.has_wgmma && first == config.row_tiles - 1 && !has_last_tile) return;
        int pass = 0;
        NO_UNROLL do {
            Fragment a[MAX_FRAGMENTS];
            UNROLL for (int tile = first; tile < first + batch; tile++) {
                prepare_fragments(accumulators + tile * get_tile_accumulators(),
                                  a + (tile - first) * config.step_count, b, flags, pass,
                                  [&](int step, int offset, unsigned* words) {
                                      load(tile, step, offset, words);
                                  });
            }
            if (flags & FLAG_OUT_OF_RANGE) break;
            if (config.has_wgmma)
                multiply_with_wgmma(accumulators + first * get_tile_accumulators(), a, b);
            if (!config.has_wgmma) multiply_with_mma(accumulators, a, b, has_last_tile);
        }
        while (flags & FLAG_FIXED_POINT && !pass++);
    }
}

// The part of emulator.cpp that models ldmatrix, mma.sync and wgmma.
//
// The layouts follow the PTX manual's figures. Products round as Ampere's tensor cores do according
// to Microsoft's MMA-Sim; Hopper's and Blackwell's keep one more bit.

namespace {

typedef double Row __attribute__((vector_size(64)));
typedef long long RowBits __attribute__((vector_size(64)));

template <class To, class From>
To cast_bits(From from) {
    return __builtin_bit_cast(To, from);
}

int get_word_length(Type type) { return type == TF32 ? 1 : 2; }

double unpack_number(Type type, unsigned word, int index) {
    if (type == FLOAT16) return cast_bits<_Float16>((unsigned short)(word >> 16 * index));
    return cast_bits<float>(type == TF32 ? word & 0xFFFFE000 : word >> 16 * index << 16);
}

// The power of two at or below each magnitude, or `min_normal` for a subnormal one. Zero stays
// zero.
Row get_binades(Row x, double min_normal) {
    const Row binades = cast_bits<Row>(cast_bits<RowBits>(x) & 0x7FF0000000000000);
    return x == 0 ? x : binades > min_normal ? binades : min_normal + Row{};
}

Row truncate_row(Row x) {
    for (int i = 0; i < 8; i++) x[i] = __builtin_trunc(x[i]);
    return x;
}

float round_toward_zero(double x) {
    const float nearest = x;
    const bool is_beyond =
        __builtin_isfinite(nearest) && __builtin_fabs(nearest) > __builtin_fabs(x);
    return cast_bits<float>(cast_bits<unsigned>(nearest) - is_beyond);
}

// A 16 x 8-word matrix, from each lane's fragment.
struct MatrixA {
    double values[16][16], binades[16][16];

    MatrixA(Type type, const unsigned* const* fragments) {
        const int length = get_word_length(type);
        for (int row = 0; row < 16; row++) {
            for (int k = 0; k < 8 * length; k++) {
                const int word = k / length;
                const unsigned bits = fragments[row % 8 * 4 + word % 4][row / 8 + word / 4 * 2];
                values[row][k] = unpack_number(type, bits, k % length);
                binades[row][k] =
                    get_binades(Row{values[row][k]}, type == FLOAT16 ? 0x1p-14 : 0x1p-126)[0];
            }
        }
    }
};

// c += a . b for 8 columns, where `c[lane] + offset` is a lane's fragment. The two halves of the
// depth run in order. Each term is truncated 24 bits below the largest exponent, as is the sum.
void multiply_columns(Type type, float* const* c, int offset, const MatrixA& a, const Row* b) {
    const int depth = 4 * get_word_length(type);
    Row b_binades[16];
    for (int k = 0; k < 2 * depth; k++)
        b_binades[k] = get_binades(b[k], type == FLOAT16 ? 0x1p-14 : 0x1p-126);
    for (int row = 0; row < 16; row++) {
        auto get_accumulator = [&](int column) -> float& {
            return c[row % 8 * 4 + column / 2][offset + row / 8 * 2 + column % 2];
        };
        Row accumulators;
        for (int column = 0; column < 8; column++) accumulators[column] = get_accumulator(column);
        for (int first = 0; first < 2 * depth; first += depth) {
            Row top = get_binades(accumulators, 0x1p-126);
            top = top > 0 ? top : 0x1p-126 + Row{};
            for (int k = first; k < first + depth; k++) {
                const Row binades = a.binades[row][k] * b_binades[k];
                top = binades > top ? binades : top;
            }
            const Row scale = top < __builtin_inf() ? 0x1p24 / top : 1 + Row{};
            accumulators = truncate_row(accumulators * scale);
            for (int k = first; k < first + depth; k++)
                accumulators += truncate_row(a.values[row][k] * b[k] * scale);
            accumulators /= scale;
            for (int column = 0; column < 8; column++)
                accumulators[column] = round_toward_zero(accumulators[column]);
        }
        for (int column = 0; column < 8; column++) get_accumulator(column) = accumulators[column];
    }
}

struct Product {
    Type type;
    const unsigned* a;
    unsigned long long descriptor;
    bool is_n_major, accumulates;
};

struct WarpgroupProducts {
    bool has_fence;
    int column_count;
    float *destination, accumulators[128];
    std::vector<Product> products;
} warpgroup_products[MAX_THREADS];

// Element (k, n) of an unswizzled operand of 8 x 16-byte core matrices.
double load_operand(const Product& product, int k, int n) {
    auto get_field = [&](int shift) { return unsigned(product.descriptor >> shift & 0x3FFF) << 4; };
    const int length = 4 * get_word_length(product.type), size = 16 / length;
    unsigned address = get_field(0) + k / length * get_field(16) + n / 8 * get_field(32);
    address += product.is_n_major ? k % 8 * 16 + n % 8 * size : n % 8 * 16 + k % length * size;
    const unsigned word = *reinterpret_cast<unsigned*>(access_shared(address & ~3, 4, false));
    if (write_times[address / 16] > fibers[thread].fence_time)
        fail("a product without a proxy fence");
    return unpack_number(product.type, word, address % 4 / 2);
}

void run_warpgroup_products(void* const*) {
    WarpgroupProducts* const lanes = warpgroup_products + thread;
    float* c[32];
    const unsigned* a[32];
    for (size_t i = 0; i < lanes->products.size(); i++) {
        const Product& product = lanes->products[i];
        for (int lane = 0; lane < 32; lane++) {
            c[lane] = lanes[lane].accumulators, a[lane] = lanes[lane].products.at(i).a;
            if (!product.accumulates) memset(c[lane], 0, sizeof lanes->accumulators);
        }
        const MatrixA matrix(product.type, a);
        for (int first = 0; first < lanes->column_count; first += 8) {
            Row b[16];
            for (int j = 0; j < 64 * get_word_length(product.type); j++)
                b[j / 8][j % 8] = load_operand(product, j / 8, first + j % 8);
            multiply_columns(product.type, c, first / 2, matrix, b);
        }
        product_counts[thread / 32]++;
    }
}

}  // namespace

void load_matrices(unsigned* words, unsigned address, bool is_transposed) {
    struct Record {
        unsigned* words;
        const unsigned short* row;
        bool is_transposed;
    } record = {words, reinterpret_cast<unsigned short*>(access_shared(address, 16, false)),
                is_transposed};
    run_in_warp(&record, [](void* const* records) {
        auto get_lane = [&](int lane) { return *static_cast<Record*>(records[lane]); };
        for (int i = 0; i < 128; i++) {
            const int lane = i / 4, matrix = i % 4, g = lane / 4, q = lane % 4;
            auto get_half = [&](int half) -> unsigned {
                return get_lane(0).is_transposed ? get_lane(8 * matrix + 2 * q + half).row[g]
                                                 : get_lane(8 * matrix + g).row[2 * q + half];
            };
            get_lane(lane).words[matrix] = get_half(0) | get_half(1) << 16;
        }
    });
}

void multiply_in_warp(Type type, float* c, const unsigned* a, const unsigned* b) {
    struct Record {
        Type type;
        float* c;
        const unsigned *a, *b;
    } record = {type, c, a, b};
    run_in_warp(&record, [](void* const* records) {
        const Type type = static_cast<Record*>(records[0])->type;
        const int length = get_word_length(type);
        float* c[32];
        const unsigned* a[32];
        Row b[16];
        for (int lane = 0; lane < 32; lane++) {
            const Record& record = *static_cast<Record*>(records[lane]);
            c[lane] = record.c, a[lane] = record.a;
            for (int i = 0; i < 2 * length; i++) {
                b[(i / length * 4 + lane % 4) * length + i % length][lane / 4] =
                    unpack_number(type, record.b[i / length], i % length);
            }
        }
        multiply_columns(type, c, 0, MatrixA(type, a), b);
    });
}

void begin_warpgroup_products() { warpgroup_products[thread].has_fence = true; }

void multiply_in_warpgroup(Type type, int column_count, float* c, const unsigned* a,
                           unsigned long long descriptor, bool is_n_major, bool accumulates) {
    WarpgroupProducts& pending = warpgroup_products[thread];
    if (!pending.has_fence) fail("a product without wgmma.fence");
    if (pending.products.empty()) {
        pending.destination = c, pending.column_count = column_count;
        memcpy(pending.accumulators, c, 2 * column_count);
        memset(c, POISON, 2 * column_count);
    }
    if (c != pending.destination) fail("a product that was not waited for");
    pending.products.push_back({type, a, descriptor, is_n_major, accumulates});
}

void wait_for_warpgroup_products() {
    WarpgroupProducts& pending = warpgroup_products[thread];
    run_in_warp(nullptr, run_warpgroup_products);
    memcpy(pending.destination, pending.accumulators, 2 * pending.column_count);
    pending.products.clear();
    pending.has_fence = false;
}

// The host version of convlib/_cuda/include/hardware.cuh.

#include "emulator.h"

#define DEVICE static inline
#define METHOD inline
#define RARELY_CALLED static
#define UNROLL
#define NO_UNROLL
#define KERNEL(thread_count, block_count)                      \
    static int get_max_thread_count() { return thread_count; } \
    static void
#define BY_VALUE const

static Config config;

DEVICE int get_thread_index() { return emulator::thread; }
DEVICE int get_thread_count() { return emulator::launch->thread_count; }
DEVICE int get_block_index() { return emulator::block; }
DEVICE int get_block_count() { return emulator::launch->block_count; }
DEVICE void sync_warp() {
    emulator::run_in_warp(nullptr, [](void* const*) {});
}
DEVICE bool vote_in_block(bool vote) { return emulator::sync_threads(0, get_thread_count(), vote); }
DEVICE void sync_block() { vote_in_block(false); }
DEVICE void sync_threads(int thread_count) { emulator::sync_threads(1, thread_count, false); }

template <class T>
DEVICE T read_lane(T value, int lane) {
    struct Record {
        T value, result;
        int lane;
    } record = {value, value, lane};
    emulator::run_in_warp(&record, [](void* const* records) {
        for (int i = 0; i < 32; i++) {
            Record& destination = *static_cast<Record*>(records[i]);
            destination.result = static_cast<Record*>(records[destination.lane])->value;
        }
    });
    return record.result;
}

DEVICE unsigned collect_votes(bool vote) {
    unsigned votes = vote;
    emulator::run_in_warp(&votes, [](void* const* records) {
        unsigned all = 0;
        for (int lane = 0; lane < 32; lane++) all |= *static_cast<unsigned*>(records[lane]) << lane;
        for (int lane = 0; lane < 32; lane++) *static_cast<unsigned*>(records[lane]) = all;
    });
    return votes;
}

template <class T>
DEVICE T load_global(const char* address) {
    emulator::check_global(address, sizeof(T), false);
    return *reinterpret_cast<const T*>(address);
}

template <class T>
DEVICE void store_global(char* address, T value) {
    emulator::check_global(address, sizeof(T), true);
    *reinterpret_cast<T*>(address) = value;
}

DEVICE void load_words(unsigned* words, const char* address, int byte_count, bool is_valid) {
    if (!is_valid) return;
    emulator::check_global(address, byte_count, false);
    words[0] = 0;
    for (int i = 0; i < byte_count; i++) reinterpret_cast<char*>(words)[i] = address[i];
}

DEVICE char* get_shared_memory() { return emulator::shared; }
DEVICE unsigned get_shared_address() { return 0; }
DEVICE unsigned load_shared(unsigned address) {
    return *reinterpret_cast<unsigned*>(emulator::access_shared(address, 4, false));
}
DEVICE void store_shared(unsigned address, unsigned word) {
    __builtin_memcpy(emulator::access_shared(address, 4, true), &word, 4);
}
DEVICE void store_shared_vector(unsigned address, const unsigned* words) {
    __builtin_memcpy(emulator::access_shared(address, 16, true), words, 16);
}

DEVICE unsigned to_bits(float x) { return __builtin_bit_cast(unsigned, x); }
DEVICE unsigned long long to_bits(double x) { return __builtin_bit_cast(unsigned long long, x); }
DEVICE float float_from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
DEVICE double double_from_bits(unsigned long long bits) { return __builtin_bit_cast(double, bits); }
DEVICE int count_trailing_zeros(unsigned long long bits) { return __builtin_ctzll(bits); }
DEVICE unsigned multiply_high(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

DEVICE unsigned interleave_halves(unsigned first, unsigned second, bool is_high) {
    return (first >> 16 * is_high & 0xFFFF) | second >> 16 * is_high << 16;
}

DEVICE double add(double a, double b) { return a + b; }
DEVICE double subtract(double a, double b) { return a - b; }
DEVICE double multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }
DEVICE float add(float a, float b) { return a + b; }
DEVICE float subtract(float a, float b) { return a - b; }
DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float square_root(float x) { return __builtin_sqrtf(x); }
DEVICE double square_root(double x) { return __builtin_sqrt(x); }
DEVICE bool is_less(double a, double b) { return a < b; }

// CUDA's own functions.
#define DEFINE_MATH(name)                                         \
    DEVICE float name(float x) { return __builtin_##name##f(x); } \
    DEVICE double name(double x) { return __builtin_##name(x); }
DEFINE_MATH(erf)
DEFINE_MATH(exp)
DEFINE_MATH(fabs)
DEFINE_MATH(rint)
DEFINE_MATH(sqrt)
DEFINE_MATH(tanh)

DEVICE int round_to_int(double x) {
    return __builtin_rint(__builtin_fmin(__builtin_fmax(x, -0x1p31), 0x1p31 - 1));
}
DEVICE float float_from_double(double x) { return x; }
DEVICE double double_from_float(float x) { return x; }
DEVICE float float_from_half(unsigned word, bool is_high) {
    return __builtin_bit_cast(_Float16, (unsigned short)(word >> 16 * is_high));
}

DEVICE unsigned pack_float16(float low, float high) {
    auto round = [](float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); };
    return interleave_halves(round(low), round(high), false);
}

DEVICE unsigned pack_bfloat16(float low, float high) {
    auto round = [](float x) {
        return x != x ? 0x7FFF0000 : to_bits(x) + 0x7FFF + (to_bits(x) >> 16 & 1);
    };
    return interleave_halves(round(low), round(high), true);
}

// Calls a kernel with the launch's arguments.
template <class... Arguments>
DEVICE void call_kernel(void (*kernel)(Params, Arguments...)) {
    const emulator::Launch& launch = *emulator::launch;
    if (launch.params_bytes != sizeof(Params))
        emulator::fail("params_bytes differs from sizeof(Params)");
    struct Call {
        Call(decltype(kernel) function, const Params& params, Arguments... arguments) {
            function(params, arguments...);
        }
    };
    // Braces evaluate the arguments in order.
    const long long* next = launch.arguments;
    Call{kernel, *reinterpret_cast<const Params*>(launch.params),
         __builtin_bit_cast(Arguments, +*next++)...};
}

// Ends a host build, with the functions that emulator.py looks up.
#define ENTRY_POINTS(name)                                 \
    extern "C" void run_thread() { call_kernel(name); }    \
    extern "C" int begin_launch(const long long* values) { \
        config = Config CONFIG_VALUES;                     \
        return get_max_thread_count();                     \
    }

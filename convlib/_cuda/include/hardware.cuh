// Every instruction that is not standard C++. The tests replace this file with a host version.
//
// CuPy compiles with -ftz=true and does not let a caller undo it, so C++ arithmetic, comparison
// and conversion on `float` would flush subnormal numbers. The kernels use the functions below.
//
// A shared-memory address is a 32-bit number. Arguments that select an instruction, such as
// `byte_count`, must be constants after inlining.

#define DEVICE __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define RARELY_CALLED inline __device__ __noinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define KERNEL(thread_count, block_count) \
    extern "C" __global__ void __launch_bounds__(thread_count, block_count)
#define BY_VALUE const __grid_constant__

// The fields of `config` fold into the code, and loops over them unroll. Arrays are nevertheless
// sized by a fixed capacity, so that one host build serves every configuration.
[[maybe_unused]] static constexpr __device__ Config config = CONFIG_VALUES;

DEVICE int get_thread_index() { return threadIdx.x; }
DEVICE int get_thread_count() { return blockDim.x; }
DEVICE int get_block_index() { return blockIdx.x; }
DEVICE int get_block_count() { return gridDim.x; }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }
DEVICE bool vote_in_block(bool vote) { return __syncthreads_or(vote); }

// A barrier for `thread_count` threads of a block, in whole warps.
DEVICE void sync_threads(int thread_count) {
    asm volatile("bar.sync 1, %0;" ::"r"(thread_count) : "memory");
}

// The whole warp must call these two.
template <class T>
DEVICE T read_lane(T value, int lane) {
    return __shfl_sync(0xFFFFFFFF, value, lane);
}
DEVICE unsigned collect_votes(bool vote) { return __ballot_sync(0xFFFFFFFF, vote); }

// Global memory.

template <class T>
DEVICE T load_global(const char* address) {
    __builtin_assume(__isGlobal(address));
    return *reinterpret_cast<const T*>(address);
}

template <class T>
DEVICE void store_global(char* address, T value) {
    __builtin_assume(__isGlobal(address));
    *reinterpret_cast<T*>(address) = value;
}

// One predicated load of 1 to 16 bytes, which leaves `words` unchanged unless `is_valid`. The
// compiler may move or merge it, so no other thread and no earlier store may write those bytes.
DEVICE void load_words(unsigned* words, const char* address, int byte_count, bool is_valid) {
#define PREDICATED_LOAD(operands, flag, ...)                                    \
    asm("{.reg .pred p; setp.ne.b32 p, " flag ", 0; @p ld.global" operands ";}" \
        : __VA_ARGS__                                                           \
        : "l"(address), "r"(int(is_valid)))
    if (byte_count == 1) PREDICATED_LOAD(".u8 %0, [%1]", "%2", "+r"(words[0]));
    if (byte_count == 2) PREDICATED_LOAD(".u16 %0, [%1]", "%2", "+r"(words[0]));
    if (byte_count == 4) PREDICATED_LOAD(".b32 %0, [%1]", "%2", "+r"(words[0]));
    if (byte_count == 8) {
        PREDICATED_LOAD(".v2.b32 {%0, %1}, [%2]", "%3", "+r"(words[0]), "+r"(words[1]));
    }
    if (byte_count == 16) {
        PREDICATED_LOAD(".v4.b32 {%0, %1, %2, %3}, [%4]", "%5", "+r"(words[0]), "+r"(words[1]),
                        "+r"(words[2]), "+r"(words[3]));
    }
}

// Shared memory.

extern __shared__ __align__(128) char dynamic_shared_memory[];
DEVICE char* get_shared_memory() { return dynamic_shared_memory; }
DEVICE unsigned get_shared_address() { return __cvta_generic_to_shared(dynamic_shared_memory); }

DEVICE unsigned load_shared(unsigned address) {
    unsigned word;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
    return word;
}

DEVICE void store_shared(unsigned address, unsigned word) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

DEVICE void store_shared_vector(unsigned address, const unsigned* words) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

// Bits and arithmetic.

// Opaque, or the compiler for sm_100 and later turns masks of the bits back into abs.ftz.
DEVICE unsigned to_bits(float x) {
    unsigned bits;
    asm("mov.b32 %0, %1;" : "=r"(bits) : "f"(x));
    return bits;
}

DEVICE unsigned long long to_bits(double x) { return __double_as_longlong(x); }
DEVICE float float_from_bits(unsigned bits) { return __uint_as_float(bits); }
DEVICE double double_from_bits(unsigned long long bits) { return __longlong_as_double(bits); }
DEVICE int count_trailing_zeros(unsigned long long bits) { return __ffsll(bits) - 1; }
DEVICE unsigned multiply_high(unsigned a, unsigned b) { return __umulhi(a, b); }

// The low or the high 16 bits of both words, with those of `first` in the low half.
DEVICE unsigned interleave_halves(unsigned first, unsigned second, bool is_high) {
    return __byte_perm(first, second, is_high ? 0x7632 : 0x5410);
}

DEVICE double add(double a, double b) { return __dadd_rn(a, b); }
DEVICE double subtract(double a, double b) { return __dsub_rn(a, b); }
DEVICE double multiply_add(double a, double b, double c) { return __fma_rn(a, b, c); }
DEVICE double square_root(double x) { return sqrt(x); }
DEVICE int round_to_int(double x) { return __double2int_rn(x); }
DEVICE bool is_less(double a, double b) { return a < b; }

DEVICE bool is_less(float a, float b) {
    unsigned result;
    asm("set.lt.u32.f32 %0, %1, %2;" : "=r"(result) : "f"(a), "f"(b));
    return result;
}

DEVICE float add(float a, float b) {
    asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE float subtract(float a, float b) {
    asm("sub.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE float multiply_add(float a, float b, float c) {
    asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(c) : "f"(a), "f"(b));
    return c;
}

DEVICE float square_root(float x) {
    asm("sqrt.rn.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE int round_to_int(float x) {
    int result;
    asm("cvt.rni.s32.f32 %0, %1;" : "=r"(result) : "f"(x));
    return result;
}

DEVICE float float_from_double(double x) {
    float result;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(x));
    return result;
}

DEVICE double double_from_float(float x) {
    double result;
    asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(x));
    return result;
}

// The float16 in the low or the high half of `word`.
DEVICE float float_from_half(unsigned word, bool is_high) {
    unsigned short halves[2];
    float result;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(halves[is_high]));
    return result;
}

#if __CUDA_ARCH__ >= 800

DEVICE unsigned pack_float16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE unsigned pack_bfloat16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

#else

DEVICE unsigned pack_float16(float low, float high) {
    unsigned short halves[2];
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[0]) : "f"(low));
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[1]) : "f"(high));
    return halves[0] | unsigned(halves[1]) << 16;
}

DEVICE unsigned pack_bfloat16(float low, float high) {
    auto round = [](unsigned bits) {
        return bits << 1 > 0xFF000000 ? 0x7FFF0000 : bits + 0x7FFF + (bits >> 16 & 1);
    };
    return interleave_halves(round(to_bits(low)), round(to_bits(high)), true);
}

#endif

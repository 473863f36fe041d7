// The asynchronous copies, barriers and tensor-core instructions of Ampere and later GPUs. The
// tests replace this file with a host version. The macros WGMMA_* are defined on Hopper alone.

#include "hardware.cuh"

// An mbarrier completes a phase when `arrival_count` threads have arrived and its bulk copies have
// finished.
DEVICE void init_barrier(unsigned barrier, int arrival_count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrival_count)
                 : "memory");
}

DEVICE void arrive(unsigned barrier) {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(barrier)
                 : "memory");
}

// Arrives when this thread's earlier `copy_async` calls have finished.
DEVICE void arrive_after_copies(unsigned barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

#ifdef WGMMA_SHAPE
#define POLL_BARRIER "mbarrier.try_wait.parity.shared.b64 p, [%0], %1, 1000; @p bra DONE;"
#else
#define POLL_BARRIER \
    "mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @p bra DONE; nanosleep.u32 32;"
#endif

// Waits for the phase with this `parity` to complete. It traps after several seconds of polling,
// so that a deadlock cannot hang the GPU.
DEVICE void wait_barrier(unsigned barrier, int parity) {
    asm volatile(
        "{.reg .pred p; .reg .u32 n; mov.u32 n, 0; RETRY:" POLL_BARRIER
        "add.u32 n, n, 1; setp.lt.u32 p, n, 50000000; @p bra RETRY; trap; DONE:}" ::"r"(barrier),
        "r"(parity)
        : "memory");
}

// Starts a copy of 4, 8 or 16 bytes. Unless `is_valid`, it writes zeros and reads nothing.
DEVICE void copy_async(unsigned destination, const char* source, int byte_count, bool is_valid) {
#define COPY_ASYNC(cache, prefetch, size)                                         \
    asm volatile("cp.async." cache ".shared.global" prefetch " [%0], [%1], " size \
                 ", %2;" ::"r"(destination),                                      \
                 "l"(source), "r"(is_valid ? byte_count : 0)                      \
                 : "memory")
    if (byte_count == 4) COPY_ASYNC("ca", "", "4");
    if (byte_count == 8) COPY_ASYNC("ca", "", "8");
    if (byte_count == 16) COPY_ASYNC("cg", ".L2::128B", "16");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The nearest TF32, in the high 19 bits. Rounding ties to even is one instruction from Hopper on.
DEVICE unsigned round_to_tf32(unsigned bits) {
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(float_from_bits(bits)));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(float_from_bits(bits)));
#endif
    return bits;
}

// Below, g = lane / 4 and q = lane % 4, and the whole warp must call.
//
// Lanes 8i to 8i + 7 give the addresses of the 16-byte rows of matrix i. words[i] becomes word q
// of row g or, if `is_transposed`, the 16-bit element g of rows 2q and 2q + 1.
DEVICE void load_matrices(unsigned* words, unsigned address, bool is_transposed) {
#define LOAD_MATRICES(modifier)                                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])               \
                 : "r"(address)                                                                 \
                 : "memory")
    if (is_transposed) LOAD_MATRICES(".trans");
    if (!is_transposed) LOAD_MATRICES("");
}

// c (16 x 8) += a (16 x 8 words) . b (8 words x 8). A word is one TF32, whose low 13 bits are
// ignored, or two 16-bit numbers. A lane holds these (row, column) entries:
//   a: (g, q) (g + 8, q) (g, q + 4) (g + 8, q + 4)        b: (q, g) (q + 4, g)
//   c: (g, 2q) (g, 2q + 1) (g + 8, 2q) (g + 8, 2q + 1)
DEVICE void multiply_in_warp(int kind, float* c, const unsigned* a, const unsigned* b) {
#define MMA(depth, type)                                                       \
    asm("mma.sync.aligned.m16n8" depth ".row.col.f32." type "." type           \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if (kind == MULTIPLY_TF32) MMA("k8", "tf32");
    if (kind == MULTIPLY_FLOAT16) MMA("k16", "f16");
    if (kind == MULTIPLY_BFLOAT16) MMA("k16", "bf16");
}

// Keeps the compiler from moving a use of the register across the neighbouring asm statements.
DEVICE void pin_register(unsigned& word) { asm volatile("" : "+r"(word)::"memory"); }
DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }

#ifdef WGMMA_SHAPE
#define ON_HOPPER(...) asm volatile(__VA_ARGS__)
#else
#define ON_HOPPER(...)
#endif

// Moves registers between the warpgroups of a block. All of a warpgroup's threads must call.
#define RELEASE_REGISTERS(count) ON_HOPPER("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count))
#define ACQUIRE_REGISTERS(count) ON_HOPPER("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count))

// Orders earlier ordinary writes to shared memory before later bulk copies and warpgroup products.
DEVICE void fence_async_proxy() { ON_HOPPER("fence.proxy.async.shared::cta;" :: : "memory"); }

// Arrives at `barrier`, whose phase then also waits for this copy.
DEVICE void copy_bulk(unsigned destination, const char* source, int byte_count, unsigned barrier) {
    ON_HOPPER("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
              "r"(byte_count) : "memory");
    ON_HOPPER(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1], %2, [%3];" ::"r"(destination),
        "l"(source), "r"(byte_count), "r"(barrier) : "memory");
}

DEVICE void begin_warpgroup_products() { ON_HOPPER("wgmma.fence.sync.aligned;" :: : "memory"); }

DEVICE void wait_for_warpgroup_products() {
    ON_HOPPER("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" :: : "memory");
}

// Starts c (64 x `column_count`) = a . b, plus c if `accumulates`. Each of four warps holds 16 rows
// of a and c, as `multiply_in_warp` does for every 8 columns. `descriptor` locates b.
DEVICE void multiply_in_warpgroup(int kind, int column_count, float* c, const unsigned* a,
                                  unsigned long long descriptor, bool is_n_major,
                                  bool accumulates) {
#define WGMMA(depth, type, transpose)                                                            \
    ON_HOPPER("{.reg .pred p; setp.ne.b32 p, " WGMMA_FLAG                                        \
              ", 0;"                                                                             \
              "wgmma.mma_async.sync.aligned." WGMMA_SHAPE depth ".f32." type "." type            \
              " " WGMMA_OPERANDS ", p, 1, 1" transpose ";}" : WGMMA_ACCUMULATORS(c) : "r"(a[0]), \
              "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "r"(int(accumulates)))
    if (kind == MULTIPLY_TF32) WGMMA("k8", "tf32", "");
    if (kind == MULTIPLY_FLOAT16 && is_n_major) WGMMA("k16", "f16", ", 1");
    if (kind == MULTIPLY_FLOAT16 && !is_n_major) WGMMA("k16", "f16", ", 0");
    if (kind == MULTIPLY_BFLOAT16 && is_n_major) WGMMA("k16", "bf16", ", 1");
    if (kind == MULTIPLY_BFLOAT16 && !is_n_major) WGMMA("k16", "bf16", ", 0");
}

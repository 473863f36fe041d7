// The host version of convlib/_cuda/include/hardware_gemm.cuh.

using emulator::arrive;
using emulator::arrive_after_copies;
using emulator::begin_warpgroup_products;
using emulator::copy_bulk;
using emulator::fence_async_proxy;
using emulator::init_barrier;
using emulator::load_matrices;
using emulator::wait_barrier;
using emulator::wait_for_copies;
using emulator::wait_for_warpgroup_products;

#define RELEASE_REGISTERS(count)
#define ACQUIRE_REGISTERS(count)

DEVICE void copy_async(unsigned destination, const char* source, int byte_count, bool is_valid) {
    if (byte_count < 4) emulator::fail("an asynchronous copy of under 4 bytes");
    emulator::copy_async(destination, is_valid ? source : nullptr, byte_count);
}

DEVICE unsigned round_to_tf32(unsigned bits) {
    return bits << 1 > 0xFF000000 ? 0x7FFFFFFF : bits + 0x1000;
}

template <class T>
DEVICE void pin_register(T&) {}

DEVICE emulator::Type get_type(int kind) {
    return kind == MULTIPLY_TF32      ? emulator::TF32
           : kind == MULTIPLY_FLOAT16 ? emulator::FLOAT16
                                      : emulator::BFLOAT16;
}

DEVICE void multiply_in_warp(int kind, float* c, const unsigned* a, const unsigned* b) {
    emulator::multiply_in_warp(get_type(kind), c, a, b);
}

DEVICE void multiply_in_warpgroup(int kind, int column_count, float* c, const unsigned* a,
                                  unsigned long long descriptor, bool is_n_major,
                                  bool accumulates) {
    emulator::multiply_in_warpgroup(get_type(kind), column_count, c, a, descriptor, is_n_major,
                                    accumulates);
}

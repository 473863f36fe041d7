/* Detection of instruction sets, and access to the floating-point control register. */
#ifndef CONVLIB_PROCESSOR_H
#define CONVLIB_PROCESSOR_H

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>

#define HAS_ALL(bits, required) (((bits) & (required)) == (required))

/* Returns 0 for baseline, 1 for avx2, 2 for avx512 and 3 for avx512bf16. A level also requires that
 * the operating system saves its registers, which XCR0 reports. */
static inline int detect_simd_level(void) {
    unsigned eax, ebx, ecx, edx, xcr0;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) ||
        !HAS_ALL(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return 0;
    __asm__("xgetbv" : "=a"(xcr0), "=d"(edx) : "c"(0));
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || !(ebx & bit_AVX2) ||
        !HAS_ALL(xcr0, 0x6))
        return 0;
    if (!HAS_ALL(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) ||
        !HAS_ALL(xcr0, 0xE0))
        return 1;
    return eax && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 5 ? 3 : 2;
}

typedef unsigned FloatMode;
#define get_float_mode(mode) (*(mode) = _mm_getcsr())
#define set_float_mode(mode) _mm_setcsr(*(mode))
#else
#include <fenv.h>
#define detect_simd_level() 0
typedef fenv_t FloatMode;
#define get_float_mode fegetenv
#define set_float_mode fesetenv
#endif

#endif

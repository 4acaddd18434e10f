/* The run-time checks of the x86-64 ISAs. The processor must have an extension (CPUID), and the
 * system must save its registers (XCR0). Bit numbers are from Intel's Software Developer's Manual.
 */
#include <cpuid.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/isa/checks.h"

#define BIT(n) (1u << (n))

typedef struct cpuid_leaf {
    unsigned eax, ebx, ecx, edx;
} cpuid_leaf;

static cpuid_leaf cpuid(unsigned leaf, unsigned subleaf) {
    cpuid_leaf r = {0};
    __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
    return r;
}

static bool has_all(unsigned bits, unsigned wanted) {
    return (bits & wanted) == wanted;
}

static bool system_saves(unsigned components) {
    if (!has_all(cpuid(1, 0).ecx, bit_OSXSAVE))
        return false;
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_all(low, components);
}

const char *tw_check_avx2(void) {
    if (!has_all(cpuid(1, 0).ecx, bit_AVX | bit_FMA | bit_F16C) ||
        !has_all(cpuid(7, 0).ebx, bit_AVX2))
        return "the processor lacks AVX2, FMA or F16C";
    return system_saves(BIT(1) | BIT(2)) ? NULL : "the system has not enabled AVX";
}

const char *tw_check_avxvnni(void) {
    enum { AVX_VNNI = 4 };
    return has_all(cpuid(7, 1).eax, BIT(AVX_VNNI)) ? tw_check_avx2()
                                                   : "the processor lacks AVX-VNNI";
}

const char *tw_check_avx512(void) {
    if (!has_all(cpuid(7, 0).ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL))
        return "the processor lacks AVX-512 F, BW, DQ or VL";
    return system_saves(BIT(5) | BIT(6) | BIT(7)) ? tw_check_avx2()
                                                  : "the system has not enabled AVX-512";
}

const char *tw_check_avx512bf16(void) {
    return has_all(cpuid(7, 1).eax, bit_AVX512BF16) &&
                   has_all(cpuid(7, 0).ecx, bit_AVX512VBMI | bit_AVX512VNNI)
               ? tw_check_avx512()
               : "the processor lacks AVX512-BF16, VBMI or VNNI";
}

const char *tw_check_avx512bf16_is_faster(void) {
    return cpuid(0, 0).ebx == signature_AMD_ebx ? NULL : "it outruns float32 only on AMD cores";
}

/* Also asks Linux to let this process use the tile registers. */
const char *tw_check_amx(void) {
    enum { AMX_BF16 = 22, AMX_TILE = 24, AMX_INT8 = 25 };
    enum { TILE_CONFIG = 17, TILE_DATA = 18, REQUEST_PERMISSION = 0x1023 };
    if (!has_all(cpuid(7, 0).edx, BIT(AMX_BF16) | BIT(AMX_TILE) | BIT(AMX_INT8)))
        return "the processor lacks AMX-BF16 or AMX-INT8";
    if (!system_saves(BIT(TILE_CONFIG) | BIT(TILE_DATA)))
        return "the system has not enabled the tiles";
    if (syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) != 0)
        return "the kernel refused permission to use the tiles";
    return tw_check_avx512bf16();
}

#include "kernels/cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>

/* Not every compiler's __builtin_cpu_supports knows this one. */
static bool has_f16c(void) {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

const lks_cpu_kernels *lks_cpu_choose_kernels(bool plain) {
    if (!__builtin_cpu_supports("avx") || !__builtin_cpu_supports("fma"))
        return &lks_plain_kernels;
    return !plain && __builtin_cpu_supports("avx2") && has_f16c() ? &lks_avx2_kernels : &lks_fma_kernels;
}
#else
const lks_cpu_kernels *lks_cpu_choose_kernels(bool plain) {
    (void)plain;
    return &lks_plain_kernels;
}
#endif

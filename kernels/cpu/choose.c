#include "kernels/cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>

/* Not every compiler's __builtin_cpu_supports knows this one. */
static bool has_f16c(void) {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
}

const lks_cpu_kernels *lks_cpu_choose_kernels(lks_isa_limit limit) {
    if (!__builtin_cpu_supports("avx") || !__builtin_cpu_supports("fma"))
        return &lks_plain_kernels;
    if (limit == LKS_UP_TO_PLAIN_C || !__builtin_cpu_supports("avx2") || !has_f16c())
        return &lks_fma_kernels;
    return limit == LKS_UP_TO_AVX512 && has_avx512() ? &lks_avx512_kernels : &lks_avx2_kernels;
}
#else
const lks_cpu_kernels *lks_cpu_choose_kernels(lks_isa_limit limit) {
    (void)limit;
    return &lks_plain_kernels;
}
#endif

/* Runs the tests on the kernels for CPUs without FMA, which a newer machine would never choose. */
#include "kernels/cpu/kernels.h"

const lks_cpu_kernels *lks_cpu_choose_kernels(lks_isa_limit limit) {
    (void)limit;
    return &lks_plain_kernels;
}

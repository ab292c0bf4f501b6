/* kernels/cpu/prefetch.h: two ways to have memory in the cache by the time that it is needed. */
#ifndef LKS_KERNELS_CPU_PREFETCH_H
#define LKS_KERNELS_CPU_PREFETCH_H

#include "kernels/cpu/matrix.h"

#define LKS_PREFETCH_BYTES 8192 /* how far ahead the weights of many rows are requested */

/* Into the second cache, which can wait for more lines at once than the first. */
LKS_INLINE void lks_prefetch(const void *line) {
    __builtin_prefetch(line, 0, 2);
}

/* For memory that is about to be read out of order. The hardware's prefetcher follows only lines that are
 * first read in order: on Zen 4 this triples the rate of Q4_K, and unrolling the loop loses up to a third
 * again. */
LKS_INLINE void lks_touch_lines(const void *first, size_t bytes) {
    LKS_NO_UNROLL
    for (size_t line = 0; line < bytes; line += 64)
        (void)((const volatile uint8_t *)first)[line];
    __asm__ volatile("" ::: "memory"); /* keeps the real loads behind */
}

#endif

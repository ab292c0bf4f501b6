/* tests/engine/check.h: cmocka with the headers that it needs first, and seeded random numbers. */
#ifndef LKS_TESTS_ENGINE_CHECK_H
#define LKS_TESTS_ENGINE_CHECK_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "kernels/sampling.h"

/* abort() is never reached: it tells static analysis that a failed test does not go on. */
#define EXPECT(condition, ...)                                                                               \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            fail_msg(__VA_ARGS__);                                                                           \
            abort();                                                                                         \
        }                                                                                                    \
    } while (0)

static inline uint32_t random_below(uint64_t *state, uint32_t limit) {
    *state += LKS_GOLDEN64;
    return (uint32_t)((lks_mix64(*state) >> 32) * limit >> 32);
}

#endif

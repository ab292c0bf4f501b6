/* kernels/rounding.h: the FP8 and FP4 roundings that DeepSeek V4 was trained to have in its cache. Each value
 * is rounded under a power of two that its group's largest magnitude sets, and stays an f32. */
#ifndef LKS_KERNELS_ROUNDING_H
#define LKS_KERNELS_ROUNDING_H

#include "kernels/scalar.h"

#define LKS_FP8_GROUP 64                /* of a latent vector's elements, but for those that RoPE turns */
#define LKS_FP4_GROUP 32                /* of an index vector's, after the Walsh-Hadamard transform */
#define LKS_HADAMARD_GAIN 0.0883883476f /* 128^-1/2, applied after butterflies 1, 2, 4, ..., 64 apart */

/* The least whole e with 2^e >= x, within the range in which 2^e and 2^-e are both normal. */
LKS_SHARED int lks_ceil_log2(float x) {
    int exponent = (int)((lks_f32_bits(x) + 0x7FFFFFu) >> 23 & 0xFF) - 127;
    return exponent < -126 ? -126 : exponent > 126 ? 126 : exponent;
}

/* To nearest even, in a float type with subnormals below 2^least_exponent. NaN becomes -most. */
LKS_SHARED float lks_round_to_float(float x, int mantissa_bits, int least_exponent, float most) {
    x = x > -most ? x < most ? x : most : -most;
    int exponent = (int)(lks_f32_bits(x) >> 23 & 0xFF) - 127;
    int step = (exponent > least_exponent ? exponent : least_exponent) - mantissa_bits;
    return rintf(x * lks_pow2(-step)) * lks_pow2(step);
}

/* E4M3. */
LKS_SHARED float lks_round_latent(float x, float largest) {
    int scale = lks_ceil_log2(fmaxf(largest, 1e-4f) * (1.0f / 448));
    return lks_round_to_float(x * lks_pow2(-scale), 3, -6, 448.0f) * lks_pow2(scale);
}

/* E2M1. */
LKS_SHARED float lks_round_index(float x, float largest) {
    int scale = lks_ceil_log2(fmaxf(largest, 6 * lks_pow2(-126)) * (1.0f / 6));
    return lks_round_to_float(x * lks_pow2(-scale), 1, 0, 6.0f) * lks_pow2(scale);
}

#endif

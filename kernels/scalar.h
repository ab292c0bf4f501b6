/* kernels/scalar.h: conversions and transcendentals with the same bits on every host and device.
 * They use only IEEE operations in the order written, so contraction must be off. */
#ifndef LKS_KERNELS_SCALAR_H
#define LKS_KERNELS_SCALAR_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __HIPCC__
#include <hip/hip_runtime.h> /* for the device's memcpy */
#endif
#if defined(__CUDACC__) || defined(__HIPCC__)
#define LKS_SHARED __host__ __device__ static inline
#else
#define LKS_SHARED static inline
#endif

#define LKS_LOG2E 1.44269504f
#define LKS_LN2 0.693147181f
#define LKS_F16_MAX 65504.0f

LKS_SHARED uint32_t lks_f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

LKS_SHARED float lks_f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* 2^n for -126 <= n <= 127. */
LKS_SHARED float lks_pow2(int n) {
    return lks_f32_from_bits((uint32_t)(n + 127) << 23);
}

LKS_SHARED float lks_bf16_to_f32(uint16_t bits) {
    return lks_f32_from_bits((uint32_t)bits << 16);
}

/* Rounds to nearest even. Every NaN becomes the same one. */
LKS_SHARED uint16_t lks_f32_to_bf16(float value) {
    uint32_t bits = lks_f32_bits(value);
    return (uint16_t)((bits & 0x7FFFFFFFu) > 0x7F800000u ? 0x7FC0u
                                                         : (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16);
}

LKS_SHARED float lks_f16_to_f32(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000u) << 16, rest = bits & 0x7FFFu;
    if (rest < 0x400u)
        return lks_f32_from_bits(sign | lks_f32_bits((float)rest * lks_pow2(-24)));
    return lks_f32_from_bits(sign | ((rest << 13) + ((rest < 0x7C00u ? 112u : 224u) << 23)));
}

/* Rounds to nearest even and saturates: the result is always finite. NaN, whose sign differs between devices,
 * becomes the lowest. */
LKS_SHARED uint16_t lks_f32_to_f16(float value) {
    uint32_t bits = lks_f32_bits(value), sign = bits >> 16 & 0x8000u, rest = bits & 0x7FFFFFFFu;
    if (rest >= 0x477FE000u)
        return (uint16_t)(rest > 0x7F800000u ? 0xFBFFu : sign | 0x7BFFu);
    if (rest < 0x38800000u) /* Adding 0.5 leaves the value rounded to a multiple of 2^-24. */
        return (uint16_t)(sign | (lks_f32_bits(lks_f32_from_bits(rest) + 0.5f) & 0xFFFFu));
    return (uint16_t)(sign | (rest - (112u << 23) + 0xFFFu + (rest >> 13 & 1u)) >> 13);
}

/* 2^x within 2 ulp; 0 below -125 and for NaN, 2^126 above 126. Exact at whole numbers. */
LKS_SHARED float lks_exp2(float x) {
    if (!(x >= -125.0f))
        return 0.0f;
    x = x < 126.0f ? x : 126.0f;
    float whole = rintf(x), r = x - whole;
    float sum = 1.52527338e-5f;
    sum = fmaf(sum, r, 1.54035304e-4f);
    sum = fmaf(sum, r, 1.33335581e-3f);
    sum = fmaf(sum, r, 9.61812911e-3f);
    sum = fmaf(sum, r, 5.55041087e-2f);
    sum = fmaf(sum, r, 2.40226507e-1f);
    sum = fmaf(sum, r, LKS_LN2);
    return fmaf(sum, r, 1.0f) * lks_pow2((int)whole);
}

/* The natural logarithm of a positive, normal x. */
LKS_SHARED float lks_ln(float x) {
    uint32_t shifted = lks_f32_bits(x) + (0x3F800000u - 0x3F3504F3u); /* splits at sqrt(1/2) */
    float exponent = (float)((int)(shifted >> 23) - 127);
    float mantissa = lks_f32_from_bits((shifted & 0x7FFFFFu) + 0x3F3504F3u);
    float s = (mantissa - 1.0f) / (mantissa + 1.0f), s2 = s * s;
    float sum = fmaf(fmaf(fmaf(fmaf(2.0f / 9, s2, 2.0f / 7), s2, 2.0f / 5), s2, 2.0f / 3), s2, 2.0f);
    return fmaf(exponent, LKS_LN2, s * sum);
}

LKS_SHARED float lks_swiglu(float gate, float up) {
    return gate / (1.0f + lks_exp2(-gate * LKS_LOG2E)) * up;
}

LKS_SHARED float lks_sigmoid(float x) {
    return 1.0f / (1.0f + lks_exp2(-x * LKS_LOG2E));
}

/* Below -5, 1 + e^x would lose the digits of e^x, and three terms of the series have them all. */
LKS_SHARED float lks_softplus(float x) {
    float e = lks_exp2(x * LKS_LOG2E);
    return x > 20.0f ? x : x > -5.0f ? lks_ln(1.0f + e) : e * fmaf(e, fmaf(e, 1.0f / 3, -0.5f), 1.0f);
}

/* RoPE's cosine and sine, times `gain`. The angle is rounded to f32, as it is in training. */
LKS_SHARED void lks_rope_angle(uint32_t position, float frequency, float gain, float *cosine, float *sine) {
    double angle = (double)((float)position * frequency), quarter = rint(angle * 0.6366197723675814);
    double r = fma(quarter, -6.123233995736766e-17, fma(quarter, -1.5707963267948966, angle)), r2 = r * r;
    double s =
        fma(fma(fma(fma(-1.0 / 39916800, r2, 1.0 / 362880), r2, -1.0 / 5040), r2, 1.0 / 120), r2, -1.0 / 6);
    double c = fma(fma(fma(fma(-1.0 / 3628800, r2, 1.0 / 40320), r2, -1.0 / 720), r2, 1.0 / 24), r2, -0.5);
    float sin_r = (float)fma(s * r2, r, r), cos_r = (float)fma(c, r2, 1.0);
    int64_t turn = (int64_t)quarter;
    *sine = (turn & 1 ? cos_r : sin_r) * (turn & 2 ? -gain : gain);
    *cosine = (turn & 1 ? sin_r : cos_r) * ((turn + 1) & 2 ? -gain : gain);
}

#endif

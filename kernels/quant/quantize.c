#include "kernels/quant/quantize.h"

#include "kernels/quant/decode.h"

/* The first weight of the largest magnitude, or NaN if there is one. */
static float extreme_weight(const float *weights) {
    uint32_t extreme = lks_f32_bits(weights[0]);
    for (size_t i = 1; i < LKS_GROUP_WEIGHTS; i++) {
        uint32_t bits = lks_f32_bits(weights[i]);
        extreme = bits << 1 > extreme << 1 ? bits : extreme;
    }
    return lks_f32_from_bits(extreme);
}

/* Stores the scale and gives its inverse. A scale too small to invert is 0 in f16 anyway. */
static bool store_scale(uint8_t *block, float scale, float *inverse) {
    uint16_t bits = lks_f32_to_f16(scale);
    block[0] = (uint8_t)bits;
    block[1] = (uint8_t)(bits >> 8);
    *inverse = fabsf(scale) >= lks_pow2(-126) ? 1.0f / scale : 0.0f;
    return fabsf(scale) <= LKS_F16_MAX;
}

static bool quantize_q8_0(const float *restrict weights, uint8_t *restrict block) {
    float inverse;
    if (!store_scale(block, fabsf(extreme_weight(weights)) / 127.0f, &inverse))
        return false;
    for (size_t i = 0; i < LKS_GROUP_WEIGHTS; i++) {
        /* roundf without the library call: the float just below one half carries ties away from zero. */
        float scaled = weights[i] * inverse;
        block[2 + i] = (uint8_t)(int)(scaled + copysignf(0.49999997f, scaled));
    }
    return true;
}

static inline int q4_0_code(float scaled) {
    int code = (int)(scaled + 8.5f);
    return code < 15 ? code : 15;
}

static bool quantize_q4_0(const float *restrict weights, uint8_t *restrict block) {
    float inverse;
    if (!store_scale(block, extreme_weight(weights) / -8.0f, &inverse))
        return false;
    for (size_t i = 0; i < LKS_GROUP_WEIGHTS / 2; i++)
        block[2 + i] = (uint8_t)(q4_0_code(weights[i] * inverse) | q4_0_code(weights[i + 16] * inverse) << 4);
    return true;
}

bool lks_quantize_row(lks_type type, const float *row, size_t cols, void *out) {
    if ((type != LKS_TYPE_Q8_0 && type != LKS_TYPE_Q4_0) || cols % LKS_GROUP_WEIGHTS != 0)
        return false;
    size_t block_bytes = lks_row_bytes(type, LKS_GROUP_WEIGHTS);
    uint8_t *block = out;
    for (size_t i = 0; i < cols; i += LKS_GROUP_WEIGHTS, block += block_bytes)
        if (!(type == LKS_TYPE_Q8_0 ? quantize_q8_0(row + i, block) : quantize_q4_0(row + i, block)))
            return false;
    return true;
}

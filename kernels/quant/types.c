#include "kernels/quant/types.h"

#include "kernels/quant/decode_banks.h"
#include "kernels/quant/iq2_grid.h"

const uint64_t lks_iq2_grid[LKS_IQ2_GRID_ENTRIES] = LKS_IQ2_GRID;

#define QUANT_INFO(name, id, ...) {#name, LKS_TYPE_##name, __VA_ARGS__, false},
#define BANK_INFO(name, id, ...) {#name, LKS_TYPE_##name, __VA_ARGS__, true},
static const lks_type_info types[] = {{"F32", LKS_TYPE_F32, 1, 4, 32, 0, 0, false, false, false},
                                      {"F16", LKS_TYPE_F16, 1, 2, 16, 0, 0, false, false, false},
                                      {"BF16", LKS_TYPE_BF16, 1, 2, 16, 0, 0, false, false, false},
                                      LKS_QUANT_TYPES(QUANT_INFO) LKS_BANK_TYPES(BANK_INFO)};

const lks_type_info *lks_type_find(uint32_t id) {
    for (size_t i = 0; i < sizeof types / sizeof types[0]; i++)
        if ((uint32_t)types[i].type == id)
            return &types[i];
    return NULL;
}

size_t lks_row_bytes(lks_type type, size_t cols) {
    const lks_type_info *info = lks_type_find(type);
    return cols / info->block_weights * info->block_bytes;
}

void lks_row_to_f32(lks_type type, const void *row, size_t cols, float *out) {
    const lks_type_info *info = lks_type_find(type);
    if (info->block_weights == 1) {
        for (size_t i = 0; i < cols; i++)
            out[i] = lks_decode_float(type, row, i);
        return;
    }
    for (size_t g = 0; g < cols / LKS_GROUP_WEIGHTS; g++) {
        lks_group group;
        lks_decode_any_group(type, row, g, lks_iq2_grid, &group);
        float d = lks_group_factor(type, &group), dmin = lks_f16_to_f32(group.dmin);
        for (size_t i = 0; i < LKS_GROUP_WEIGHTS; i++) {
            int value = info->has_table ? lks_iq4_value(group.code[i]) : group.code[i] - (int)info->zero;
            float scale = group.scale[i >> 4], min = group.min[i >> 4];
            *out++ = d * scale * (float)value - dmin * min;
        }
    }
}

#define F16_EXPONENT 0x7C00u
#define BF16_EXPONENT 0x7F80u /* also that of an F32's upper half */

/* Adding one to an exponent of all ones carries into the sign bit, so four words are tested at once. */
static bool exponents_are_finite(const uint8_t *bytes, size_t size, uint64_t exponents) {
    uint64_t ones = exponents & ~(exponents << 1), carries = 0, words = 0;
    size_t at = 0;
    for (; at + sizeof words <= size; at += sizeof words) {
        memcpy(&words, bytes + at, sizeof words);
        carries |= (words & exponents) + ones;
    }
    words = 0;
    memcpy(&words, bytes + at, size - at);
    return ((carries | ((words & exponents) + ones)) & 0x8000800080008000u) == 0;
}

/* 255 is NaN, and under the two exponents below it the largest code overflows. */
static bool powers_are_finite(const uint8_t *bytes, size_t size, size_t block_bytes) {
    for (size_t at = 0; at < size; at += block_bytes)
        if (bytes[at] > 252)
            return false;
    return true;
}

/* Flattened, so that nothing but the block's two floats is decoded. */
__attribute__((flatten)) bool lks_row_is_finite(lks_type type, const void *row, size_t cols) {
    switch (type) {
#define FINITE_CASE(name, id, weights, ...)                                                                  \
    case LKS_TYPE_##name:                                                                                    \
        for (size_t g = 0; g < cols / LKS_GROUP_WEIGHTS; g += (weights) / LKS_GROUP_WEIGHTS) {               \
            lks_group group;                                                                                 \
            lks_decode_any_group(LKS_TYPE_##name, row, g, lks_iq2_grid, &group);                             \
            if ((group.d & F16_EXPONENT) == F16_EXPONENT || (group.dmin & F16_EXPONENT) == F16_EXPONENT)     \
                return false;                                                                                \
        }                                                                                                    \
        return true;
        LKS_QUANT_TYPES(FINITE_CASE)
        FINITE_CASE(IQ2_XXS, , 256, )
    case LKS_TYPE_MXFP4:
        return powers_are_finite(row, lks_row_bytes(type, cols), lks_row_bytes(type, LKS_GROUP_WEIGHTS));
    case LKS_TYPE_F32:
        return exponents_are_finite(row, 4 * cols, BF16_EXPONENT * 0x0001000000010000u);
    default:
        return exponents_are_finite(
            row, 2 * cols, (type == LKS_TYPE_F16 ? F16_EXPONENT : BF16_EXPONENT) * 0x0001000100010001u);
    }
}

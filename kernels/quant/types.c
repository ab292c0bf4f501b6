#include "kernels/quant/types.h"

#include "kernels/quant/decode.h"

#define QUANT_INFO(name, id, ...) {#name, LKS_TYPE_##name, __VA_ARGS__},
static const lks_type_info types[] = {{"F32", LKS_TYPE_F32, 1, 4, 32, 0, 0, false, false},
                                      {"F16", LKS_TYPE_F16, 1, 2, 16, 0, 0, false, false},
                                      {"BF16", LKS_TYPE_BF16, 1, 2, 16, 0, 0, false, false},
                                      LKS_QUANT_TYPES(QUANT_INFO)};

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
        lks_decode_group(type, row, g, &group);
        float d = lks_f16_to_f32(group.d), dmin = lks_f16_to_f32(group.dmin);
        for (size_t i = 0; i < LKS_GROUP_WEIGHTS; i++) {
            int value = info->has_table ? lks_iq4_value(group.code[i]) : group.code[i] - (int)info->zero;
            float scale = group.scale[i >> 4], min = group.min[i >> 4];
            *out++ = d * scale * (float)value - dmin * min;
        }
    }
}

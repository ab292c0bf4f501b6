#include "tests/kernels/weights.h"

#include "kernels/quant/decode_banks.h"

#define TYPE_ENTRY(name, ...) LKS_TYPE_##name,
const lks_type all_types[15] = {LKS_TYPE_F32, LKS_TYPE_F16, LKS_TYPE_BF16, LKS_QUANT_TYPES(TYPE_ENTRY)};

/* Asks the decoder whether this byte of a block is the top of d or dmin. */
static bool is_exponent_byte(lks_type type, size_t index) {
    uint8_t block[256] = {0};
    block[index] = 1;
    lks_group group;
    lks_decode_any_group(type, block, 0, lks_iq2_grid, &group);
    return ((group.d | group.dmin) & 0x100) != 0;
}

static void fill_blocks(test_rig *rig, const lks_type_info *info, uint8_t *bytes, size_t size, int fill) {
    for (size_t index = 0; index < info->block_bytes; index++) {
        bool exponent = is_exponent_byte(info->type, index);
        bool is_e8m0 = info->type == LKS_TYPE_MXFP4 && index == 0;
        for (size_t at = index; at < size; at += info->block_bytes) {
            uint32_t random = rig_random(rig);
            bytes[at] = (uint8_t)(is_e8m0                ? 118 + (random & 3)
                                  : exponent             ? 0x10 | (random & 0x87)
                                  : fill == RANDOM_CODES ? random
                                                         : (uint32_t)fill);
        }
    }
}

static void fill_floats(test_rig *rig, const lks_type_info *info, uint8_t *bytes, size_t size) {
    for (size_t at = 0; at < size; at += info->block_bytes) {
        float value = rig_uniform(rig) * rig_uniform(rig) * 0.1f;
        uint32_t bits = info->type == LKS_TYPE_F16    ? lks_f32_to_f16(value)
                        : info->type == LKS_TYPE_BF16 ? lks_f32_bits(value) >> 16
                                                      : lks_f32_bits(value);
        for (size_t i = 0; i < info->block_bytes; i++)
            bytes[at + i] = (uint8_t)(bits >> 8 * i);
    }
}

uint8_t *make_file_rows(test_rig *rig, lks_type type, uint32_t rows, uint32_t cols, int fill) {
    const lks_type_info *info = lks_type_find(type);
    size_t size = rows * lks_row_bytes(type, cols);
    uint8_t *bytes = (uint8_t *)rig_take(rig, size + 1, 1) + 1; /* files promise no alignment */
    if (info->block_weights == 1)
        fill_floats(rig, info, bytes, size);
    else
        fill_blocks(rig, info, bytes, size, fill);
    return bytes;
}

test_weights make_weights(test_rig *rig, lks_type type, uint32_t rows, uint32_t cols, int fill) {
    const lks_type_info *info = lks_type_find(type);
    const uint8_t *bytes = make_file_rows(rig, type, rows, cols, fill);
    float *wide = rig_take(rig, (size_t)rows * cols, sizeof *wide);
    lks_row_to_f32(type, bytes, (size_t)rows * cols, wide);
    return (test_weights){info, rows, cols, bytes, wide, rig_matrix(rig, type, rows, cols, bytes)};
}

lks_bank *make_bank(test_rig *rig, lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols,
                    const uint8_t *const *file_rows) {
    lks_bank *bank = rig->backend->bank(rig->device, type, n_experts, rows, cols, &rig->fault);
    require(bank, "%s", rig->fault.text);
    for (size_t expert = 0; expert < n_experts; expert++)
        for (size_t first = 0, count = 5; first < rows; first += count, count *= 7)
            require(rig->backend->write_bank_rows(
                        rig->device, bank, expert * rows + first, count < rows - first ? count : rows - first,
                        file_rows[expert] + first * lks_row_bytes(type, cols), &rig->fault),
                    "%s", rig->fault.text);
    return bank;
}

float largest_magnitude(const float *values, size_t count) {
    float largest = 0.0f;
    for (size_t i = 0; i < count; i++)
        largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    return largest;
}

/* Rounding an operand or weight errs by at most `bound` per term. Such errors are independent, so by
 * Hoeffding's inequality their sum passes 6 * sqrt(sum of bound^2) with a chance of 3e-8. */
estimate exact_product(const test_rig *rig, const test_weights *weights, size_t row, const float *x) {
    const float *w = weights->wide + row * weights->cols;
    const size_t block = weights->info->block_weights;
    double largest = largest_magnitude(w, weights->cols), peak = 0.0;
    double value = 0.0, magnitude = 0.0, squared_bounds = 0.0;
    for (size_t k = 0; k < weights->cols; k++) {
        if (block > 1 && k % block == 0)
            peak = largest_magnitude(x + k, block);
        double bound = rig->portable ? w[k] * peak / 254 : largest * x[k] * 0x1p-10;
        value += (double)w[k] * x[k];
        magnitude += largest * fabsf(x[k]);
        squared_bounds += bound * bound;
    }
    return (estimate){value, 6 * sqrt(squared_bounds) + (8 + 2 * sqrt(weights->cols)) * 0x1p-24 * magnitude};
}

static float add_portable_block(const test_weights *weights, size_t row, const float *x, size_t first,
                                float sum) {
    const lks_type_info *info = weights->info;
    const uint8_t *bytes = weights->file_rows + row * lks_row_bytes(info->type, weights->cols);
    float peak = largest_magnitude(x + first, info->block_weights), scale = peak / 127.0f;
    int32_t products = 0, minimums = 0;
    lks_group group = {0};
    for (size_t k = first; k < first + info->block_weights; k++) {
        if (k % 32 == 0)
            lks_decode_any_group(info->type, bytes, k / 32, lks_iq2_grid, &group);
        int q = peak < 0x1p-120f ? 0 : (int)rintf(x[k] * (127.0f / peak));
        int value =
            info->has_table ? lks_iq4_value(group.code[k % 32]) : group.code[k % 32] - (int)info->zero;
        products += group.scale[k % 32 / 16] * value * q;
        minimums += group.min[k % 32 / 16] * q;
    }
    sum = fmaf((float)products, lks_group_factor(info->type, &group) * scale, sum);
    return info->has_min ? fmaf((float)minimums, -lks_f16_to_f32(group.dmin) * scale, sum) : sum;
}

float portable_product(const test_weights *weights, size_t row, const float *x) {
    const size_t cols = weights->cols, segment_cols = 256 * ((cols + 2047) / 2048);
    float total = 0.0f;
    for (size_t first = 0; first < cols; first += segment_cols) {
        float segment = 0.0f;
        for (size_t k = first; k < first + segment_cols && k < cols; k += weights->info->block_weights)
            segment = weights->info->block_weights == 1 ? fmaf(weights->wide[row * cols + k], x[k], segment)
                                                        : add_portable_block(weights, row, x, k, segment);
        total += segment;
    }
    return total;
}

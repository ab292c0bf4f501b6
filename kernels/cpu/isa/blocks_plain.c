/* Quantized weights against int8 rows, in plain C. */
#include "kernels/cpu/isa/lanes.h"
#include "kernels/quant/decode_banks.h"

#define HALF_GROUP (LKS_GROUP_WEIGHTS / 2)

/* I and M of docs/arithmetic.md, for one operand row. */
typedef struct {
    int32_t products[LKS_PANEL_ROWS], minimums[LKS_PANEL_ROWS];
} whole_sums;

/* A scale times a value fits 16 bits in every type, and compilers know 16-bit dot products. */
static void add_group(const lks_panel_group *group, const int8_t *codes, size_t n_rows, whole_sums *sums) {
    int16_t weights[LKS_PANEL_ROWS][LKS_GROUP_WEIGHTS], x[LKS_GROUP_WEIGHTS];
    for (size_t out = 0; out < LKS_PANEL_ROWS; out++)
        for (size_t half = 0; half < 2; half++)
            for (size_t i = half * HALF_GROUP; i < (half + 1) * HALF_GROUP; i++)
                weights[out][i] = (int16_t)(group->values[out][i] * group->scales[out][half]);
    for (size_t row = 0; row < n_rows; row++, codes += LKS_GROUP_WEIGHTS) {
        int32_t low = 0, high = 0;
        for (size_t i = 0; i < LKS_GROUP_WEIGHTS; i++)
            x[i] = (int16_t)codes[i];
        LKS_KEEP_LOOP
        for (size_t i = 0; i < HALF_GROUP; i++) {
            low += x[i];
            high += x[HALF_GROUP + i];
        }
        for (size_t out = 0; out < LKS_PANEL_ROWS; out++) {
            int32_t dot = 0;
            LKS_KEEP_LOOP
            for (size_t i = 0; i < LKS_GROUP_WEIGHTS; i++)
                dot += weights[out][i] * x[i];
            sums[row].products[out] += dot;
            sums[row].minimums[out] += group->mins[out][0] * low + group->mins[out][1] * high;
        }
    }
}

LKS_INLINE lks_lanes to_floats(const int32_t *whole) {
    float values[LKS_LANES];
    for (size_t i = 0; i < LKS_LANES; i++)
        values[i] = (float)whole[i];
    return lks_lanes_load(values);
}

static void finish_block(const lks_type_info *info, const whole_sums *sums, const float *d, const float *dmin,
                         float scale, lks_lanes *segment) {
    *segment = lks_lanes_fma(to_floats(sums->products), lks_lanes_load(d) * scale, *segment);
    if (info->has_min)
        *segment = lks_lanes_fma(to_floats(sums->minimums), -lks_lanes_load(dmin) * scale, *segment);
}

static void add_block(const lks_type_info *info, const uint8_t *block, size_t index, size_t lane,
                      const lks_int8_tile *tile, lks_lanes *segment) {
    const size_t n_groups = info->block_weights / LKS_GROUP_WEIGHTS, n_rows = tile->n_rows;
    whole_sums sums[LKS_TILE_ROWS];
    memset(sums, 0, n_rows * sizeof sums[0]);
    for (size_t g = 0; g < n_groups; g++) {
        lks_panel_group group;
        lks_block_read_group(info->type, block, g, lane, &group);
        add_group(&group, tile->codes + (index * n_groups + g) * n_rows * LKS_GROUP_WEIGHTS, n_rows, sums);
    }
    float d[LKS_PANEL_ROWS], dmin[LKS_PANEL_ROWS];
    for (size_t out = 0; out < LKS_PANEL_ROWS; out++)
        lks_block_read_factors(info, block, lane + out, &d[out], &dmin[out]);
    for (size_t row = 0; row < n_rows; row++)
        finish_block(info, &sums[row], d, dmin, tile->scales[index * n_rows + row], &segment[row]);
}

void LKS_ISA(multiply_blocks)(const lks_matrix *matrix, const uint8_t *strip, const lks_int8_tile *tile,
                              lks_strip_sums *totals) {
    const lks_type_info *info = matrix->info;
    const size_t n_blocks = matrix->cols / info->block_weights, block_bytes = lks_layout_of(*info).bytes;
    const size_t segment_blocks = lks_segment_cols(matrix->cols) / info->block_weights;
    for (size_t lane = 0; lane < LKS_STRIP_ROWS; lane += LKS_PANEL_ROWS)
        for (size_t first = 0; first < n_blocks; first += segment_blocks) {
            lks_lanes segment[LKS_TILE_ROWS];
            memset(segment, 0, tile->n_rows * sizeof segment[0]);
            for (size_t index = first; index < lks_min_size(first + segment_blocks, n_blocks); index++)
                add_block(info, strip + index * block_bytes, index, lane, tile, segment);
            for (size_t row = 0; row < tile->n_rows; row++)
                for (size_t out = 0; out < LKS_PANEL_ROWS; out++)
                    totals[row][lane + out] += segment[row][out];
        }
}

static void read_bank_group(const lks_bank_product *product, const uint8_t *panel, size_t g,
                            lks_panel_group *group, float *d, float *dmin) {
    const lks_type_info info = *product->info;
    for (size_t out = 0; out < LKS_PANEL_ROWS; out++) {
        lks_group row;
        lks_decode_any_group(info.type, panel + out * product->row_bytes, g, lks_iq2_grid, &row);
        for (size_t i = 0; i < LKS_GROUP_WEIGHTS; i++)
            group->values[out][i] =
                (int8_t)(info.has_table ? lks_iq4_value(row.code[i]) : row.code[i] - (int)info.zero);
        for (size_t half = 0; half < 2; half++) {
            group->scales[out][half] = (int)row.scale[half];
            group->mins[out][half] = row.min[half];
        }
        d[out] = lks_group_factor(info.type, &row);
        dmin[out] = lks_f16_to_f32(row.dmin);
    }
}

static void add_bank_block(const lks_bank_product *product, const uint8_t *panel, size_t index,
                           lks_lanes *segment) {
    const size_t n_groups = product->info->block_weights / LKS_GROUP_WEIGHTS, n_rows = product->n_rows;
    whole_sums sums[LKS_TILE_ROWS];
    float d[LKS_PANEL_ROWS] = {0}, dmin[LKS_PANEL_ROWS] = {0};
    memset(sums, 0, n_rows * sizeof sums[0]);
    for (size_t g = index * n_groups; g < (index + 1) * n_groups; g++) {
        lks_panel_group group;
        int8_t codes[LKS_TILE_ROWS * LKS_GROUP_WEIGHTS];
        read_bank_group(product, panel, g, &group, d, dmin);
        for (size_t row = 0; row < n_rows; row++)
            memcpy(codes + row * LKS_GROUP_WEIGHTS,
                   lks_int8_row(product->x[row], product->cols).codes + g * LKS_GROUP_WEIGHTS,
                   LKS_GROUP_WEIGHTS);
        add_group(&group, codes, n_rows, sums);
    }
    for (size_t row = 0; row < n_rows; row++)
        finish_block(product->info, &sums[row], d, dmin,
                     lks_int8_row(product->x[row], product->cols).scales[index], &segment[row]);
}

void LKS_ISA(multiply_bank_blocks)(const lks_bank_product *product, lks_strip_sums *totals) {
    const size_t n_blocks = product->cols / product->info->block_weights;
    const size_t segment_blocks = lks_segment_cols(product->cols) / product->info->block_weights;
    for (size_t lane = 0; lane < LKS_STRIP_ROWS; lane += LKS_PANEL_ROWS)
        for (size_t first = 0; first < n_blocks; first += segment_blocks) {
            lks_lanes segment[LKS_TILE_ROWS];
            memset(segment, 0, product->n_rows * sizeof segment[0]);
            for (size_t index = first; index < lks_min_size(first + segment_blocks, n_blocks); index++)
                add_bank_block(product, product->weights + lane * product->row_bytes, index, segment);
            for (size_t row = 0; row < product->n_rows; row++)
                for (size_t out = 0; out < LKS_PANEL_ROWS; out++)
                    totals[row][lane + out] += segment[row][out];
        }
}

#include "kernels/cpu/matrix.h"

#include "kernels/cpu/prefetch.h"

typedef uint8_t quads[LKS_GROUP_QUADS][LKS_QUAD_BYTES];

size_t lks_strip_bytes(const lks_type_info *info, uint32_t cols) {
    if (info->block_weights == 1)
        return (size_t)LKS_STRIP_ROWS * cols * info->block_bytes;
    return lks_layout_of(*info).bytes * (cols / info->block_weights);
}

static size_t float_lane(lks_type type, size_t row) {
    return type == LKS_TYPE_BF16 ? (row & 16) + row % 8 * 2 + row / 8 % 2 : row;
}

/* Where the scale of one half of a group lies among a block's scales. */
LKS_INLINE size_t scale_offset(lks_type_info type, size_t group, size_t half, size_t row) {
    size_t index = type.scale_weights == LKS_GROUP_WEIGHTS ? group : 2 * group + half;
    return (index / 2 * LKS_STRIP_ROWS + row) * 2 + index % 2;
}

/* Takes the columns in runs, so that what it scatters into stays in the cache. */
LKS_INLINE void write_floats(const lks_matrix *matrix, size_t width, uint8_t *restrict strip,
                             const uint8_t *restrict rows, size_t n_rows) {
    const size_t cols = matrix->cols, run = 128;
    for (size_t first = 0; first < cols; first += run) {
        size_t end = first + run < cols ? first + run : cols;
        for (size_t row = 0; row < n_rows; row++) {
            uint8_t *lane = strip + float_lane(matrix->info->type, row) * width;
            LKS_UNROLL
            for (size_t col = first; col < end; col++)
                memcpy(lane + col * LKS_STRIP_ROWS * width, rows + (row * cols + col) * width, width);
        }
    }
}

LKS_INLINE void write_plane(uint8_t *restrict plane, quads codes, unsigned from, unsigned width) {
    for (unsigned line = 0; line < width; line++)
        for (size_t i = 0; i < LKS_QUAD_BYTES; i++) {
            uint8_t packed = width == 8 ? 0x80 : 0;
            LKS_UNROLL
            for (unsigned bit = 0; bit < 8; bit += width)
                packed ^= (uint8_t)((codes[line + bit][i] >> from & ((1u << width) - 1)) << bit);
            plane[(size_t)line * LKS_QUAD_BYTES + i] = packed;
        }
}

LKS_INLINE void write_scales(lks_type_info type, uint8_t *block, size_t g, size_t row,
                             const lks_group *group) {
    const lks_block_layout layout = lks_layout_of(type);
    memcpy(block + row * sizeof group->d, &group->d, sizeof group->d);
    if (type.has_min)
        memcpy(block + layout.dmin + row * sizeof group->dmin, &group->dmin, sizeof group->dmin);
    for (size_t half = 0; half < 2 && type.block_weights == LKS_WIDE_BLOCK; half++) {
        size_t at = scale_offset(type, g, half, row);
        block[layout.scales + at] = (uint8_t)group->scale[half];
        if (layout.nibble_scales)
            block[layout.scales + at] |= (uint8_t)(group->min[half] << 4);
        else if (type.has_min)
            block[layout.mins + at] = group->min[half];
    }
}

LKS_INLINE void write_blocks(lks_type_info type, uint8_t *strip, const uint8_t *rows, size_t n_rows,
                             size_t cols) {
    const lks_block_layout layout = lks_layout_of(type);
    const size_t block_groups = type.block_weights / LKS_GROUP_WEIGHTS;
    const size_t row_bytes = cols / type.block_weights * type.block_bytes;
    quads codes = {{0}};
    for (size_t g = 0; g < cols / LKS_GROUP_WEIGHTS; g++) {
        uint8_t *block = strip + g / block_groups * layout.bytes;
        for (size_t row = 0; row < n_rows; row++) {
            lks_group group;
            lks_decode_group(type.type, rows + row * row_bytes, g, &group);
            write_scales(type, block, g % block_groups, row, &group);
            for (size_t quad = 0; quad < LKS_GROUP_QUADS; quad++)
                memcpy(&codes[quad][4 * row], &group.code[4 * quad], 4);
        }
        uint8_t *planes = block + layout.codes + g % block_groups * layout.group_bytes;
        write_plane(planes, codes, 0, layout.low_bits);
        write_plane(planes + (size_t)layout.low_bits * LKS_QUAD_BYTES, codes, layout.low_bits,
                    layout.high_bits);
    }
}

/* Flattened, so that the choice of decoder folds away. */
LKS_FLATTEN static void write_any_blocks(const lks_matrix *matrix, uint8_t *strip, const uint8_t *rows,
                                         size_t n_rows) {
    switch (matrix->info->type) {
#define LKS_WITH_TRAITS(traits) write_blocks(traits, strip, rows, n_rows, matrix->cols)
        LKS_QUANT_TYPES(LKS_TRAITS_CASE)
#undef LKS_WITH_TRAITS
    default:
        break;
    }
}

void lks_matrix_write_strip(const lks_matrix *matrix, uint32_t strip, const uint8_t *rows, uint32_t n_rows) {
    uint8_t *out = matrix->strips + strip * matrix->strip_bytes;
    lks_touch_lines(rows, n_rows * lks_row_bytes(matrix->info->type, matrix->cols));
    if (n_rows < LKS_STRIP_ROWS)
        memset(out, 0, matrix->strip_bytes);
    if (matrix->info->type == LKS_TYPE_F32) {
        write_floats(matrix, sizeof(float), out, rows, n_rows);
    } else if (matrix->info->block_weights == 1) {
        write_floats(matrix, sizeof(uint16_t), out, rows, n_rows);
    } else {
        write_any_blocks(matrix, out, rows, n_rows);
    }
}

LKS_INLINE unsigned plane_bits(const uint8_t *plane, unsigned width, size_t quad, size_t i) {
    if (width == 0)
        return 0;
    return plane[quad % width * LKS_QUAD_BYTES + i] >> quad / width * width & ((1u << width) - 1);
}

LKS_INLINE void read_values(lks_type_info type, const uint8_t *restrict low, lks_panel_group *restrict out) {
    const lks_block_layout layout = lks_layout_of(type);
    const uint8_t *high = low + (size_t)layout.low_bits * LKS_QUAD_BYTES;
    LKS_UNROLL
    for (size_t quad = 0; quad < LKS_GROUP_QUADS; quad++) {
        uint8_t values[4 * LKS_PANEL_ROWS];
        for (size_t i = 0; i < sizeof values; i++) {
            unsigned code = plane_bits(low, layout.low_bits, quad, i) |
                            plane_bits(high, layout.high_bits, quad, i) << layout.low_bits;
            values[i] = type.has_table        ? (uint8_t)lks_iq4_value(code)
                        : type.code_bits == 8 ? (uint8_t)code
                                              : (uint8_t)(code - type.zero);
        }
        for (size_t row = 0; row < LKS_PANEL_ROWS; row++)
            memcpy(&out->values[row][4 * quad], &values[4 * row], 4);
    }
}

LKS_INLINE void read_group(lks_type_info type, const uint8_t *block, size_t g, size_t first_row,
                           lks_panel_group *out) {
    const lks_block_layout layout = lks_layout_of(type);
    read_values(type, block + layout.codes + g * layout.group_bytes + 4 * first_row, out);
    for (size_t row = 0; row < LKS_PANEL_ROWS; row++)
        for (size_t half = 0; half < 2; half++) {
            int scale = 1, min = type.has_min;
            if (type.block_weights == LKS_WIDE_BLOCK) {
                size_t at = scale_offset(type, g, half, first_row + row);
                scale = (block[layout.scales + at] ^ 0x80) - 0x80;
                min = type.has_min ? block[layout.mins + at] : 0;
            }
            out->scales[row][half] = layout.nibble_scales ? scale & 15 : scale;
            out->mins[row][half] = layout.nibble_scales ? min >> 4 : min;
        }
}

void lks_block_read_group(lks_type type, const uint8_t *block, size_t group, size_t first_row,
                          lks_panel_group *out) {
    switch (type) {
#define LKS_WITH_TRAITS(traits) read_group(traits, block, group, first_row, out)
        LKS_QUANT_TYPES(LKS_TRAITS_CASE)
#undef LKS_WITH_TRAITS
    default:
        memset(out, 0, sizeof *out);
    }
}

void lks_block_read_factors(const lks_type_info *info, const uint8_t *block, size_t row, float *d,
                            float *dmin) {
    *d = lks_decode_float(LKS_TYPE_F16, block, row);
    *dmin = info->has_min ? lks_decode_float(LKS_TYPE_F16, block, LKS_STRIP_ROWS + row) : 0.0f;
}

static void read_quantized_row(const lks_matrix *matrix, const uint8_t *block, size_t row, float *out) {
    const lks_type_info *info = matrix->info;
    const size_t block_bytes = lks_layout_of(*info).bytes, lane = row % LKS_PANEL_ROWS;
    for (size_t col = 0; col < matrix->cols; col += info->block_weights, block += block_bytes) {
        float d, dmin;
        lks_block_read_factors(info, block, row, &d, &dmin);
        for (size_t g = 0; g < info->block_weights / LKS_GROUP_WEIGHTS; g++) {
            lks_panel_group group;
            lks_block_read_group(info->type, block, g, row - lane, &group);
            for (size_t i = 0; i < LKS_GROUP_WEIGHTS; i++)
                *out++ = d * (float)group.scales[lane][i >> 4] * (float)group.values[lane][i] -
                         dmin * (float)group.mins[lane][i >> 4];
        }
    }
}

void lks_matrix_read_row(const lks_matrix *matrix, uint32_t row, float *out) {
    const uint8_t *strip = matrix->strips + row / LKS_STRIP_ROWS * matrix->strip_bytes;
    if (matrix->info->block_weights > 1) {
        read_quantized_row(matrix, strip, row % LKS_STRIP_ROWS, out);
        return;
    }
    size_t lane = float_lane(matrix->info->type, row % LKS_STRIP_ROWS);
    for (size_t col = 0; col < matrix->cols; col++)
        out[col] = lks_decode_float(matrix->info->type, strip, col * LKS_STRIP_ROWS + lane);
}

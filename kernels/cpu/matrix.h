/* kernels/cpu/matrix.h: weights repacked so that a vector lane is one output.
 * A matrix is a list of strips of 32 rows, the last padded with zeros.
 *
 * A float strip is [column][32 rows]. In BF16, rows r and r + 8 of each 16 share a 32-bit word.
 * A quantized strip is a list of blocks, so that vectors of any width read it as one stream:
 *   d       f16 [32 rows]
 *   dmin    f16 [32 rows], if the type has minimums
 *   scales  [pair of scales][32 rows][2], in blocks of 256; 2-bit types keep the minimum in the high nibble
 *   mins    likewise, for the other types with minimums
 *   codes   for each group of 32 columns, a plane of low bits and perhaps one of high bits
 * A group is 8 quads, and quad j is [32 rows][columns 4j to 4j + 3]. A plane of w bits is w lines of 128
 * bytes, with quad j in line j % w at bit j / w * w. 8-bit codes are stored as signed values. */
#ifndef LKS_KERNELS_CPU_MATRIX_H
#define LKS_KERNELS_CPU_MATRIX_H

#include "kernels/backend.h"
#include "kernels/quant/decode.h"

#define LKS_STRIP_ROWS 32
#define LKS_PANEL_ROWS 8 /* of a strip, that plain code and experts take at once */
#define LKS_QUAD_BYTES 128
#define LKS_GROUP_QUADS 8
#define LKS_WIDE_BLOCK 256

/* For functions that are specialised by constant arguments. */
#define LKS_INLINE static inline __attribute__((always_inline))
#ifdef LKS_SMALL_CODE
#define LKS_UNROLL
#define LKS_FLATTEN
#else
#define LKS_UNROLL _Pragma("GCC unroll 24")
#define LKS_FLATTEN __attribute__((flatten))
#endif
#define LKS_NO_UNROLL _Pragma("GCC unroll 1")
#define LKS_KEEP_LOOP _Pragma("GCC unroll 4") /* for a short loop that is vectorised only as a loop */

/* A switch's cases that call `function(traits, ...)` with each quantized type's traits as constants.
 * Define LKS_WITH_TRAITS(traits) as that call first. */
#define LKS_TRAITS_CASE(name, id, ...)                                                                       \
    case LKS_TYPE_##name:                                                                                    \
        LKS_WITH_TRAITS(((lks_type_info){#name, LKS_TYPE_##name, __VA_ARGS__, false}));                      \
        break;

struct lks_matrix {
    const lks_type_info *info;
    uint32_t rows, cols;
    size_t strip_bytes;
    uint8_t *strips;
};

/* Byte offsets within a strip's block, and the widths of its planes. */
typedef struct {
    size_t dmin, scales, mins, codes, group_bytes, bytes;
    unsigned low_bits, high_bits;
    bool nibble_scales;
} lks_block_layout;

LKS_INLINE lks_block_layout lks_layout_of(lks_type_info type) {
    size_t f16_bytes = LKS_STRIP_ROWS * sizeof(uint16_t);
    size_t n_scales = type.block_weights == LKS_WIDE_BLOCK ? LKS_WIDE_BLOCK / type.scale_weights : 0;
    lks_block_layout layout = {.dmin = f16_bytes, .nibble_scales = type.code_bits == 2};
    layout.scales = type.has_min ? 2 * f16_bytes : f16_bytes;
    layout.mins = layout.scales + (type.has_min && !layout.nibble_scales ? n_scales * LKS_STRIP_ROWS : 0);
    layout.codes = layout.mins + n_scales * LKS_STRIP_ROWS;
    layout.group_bytes = (size_t)type.code_bits * LKS_QUAD_BYTES;
    layout.bytes = layout.codes + type.block_weights / LKS_GROUP_WEIGHTS * layout.group_bytes;
    layout.low_bits = type.code_bits == 8 ? 8 : type.code_bits >= 4 ? 4 : 2;
    layout.high_bits = type.code_bits - layout.low_bits;
    return layout;
}

static inline uint32_t lks_count_strips(uint32_t rows) {
    return rows / LKS_STRIP_ROWS + (rows % LKS_STRIP_ROWS != 0);
}

/* The columns that are summed by themselves: part of the arithmetic. */
static inline size_t lks_segment_cols(size_t cols) {
    return (cols + 2047) / 2048 * 256;
}

/* One group of a panel, as whole numbers. */
typedef struct {
    int8_t values[LKS_PANEL_ROWS][LKS_GROUP_WEIGHTS];
    int scales[LKS_PANEL_ROWS][2], mins[LKS_PANEL_ROWS][2]; /* of each half */
} lks_panel_group;

size_t lks_strip_bytes(const lks_type_info *info, uint32_t cols);
/* Repacks up to 32 rows from the file's layout. */
void lks_matrix_write_strip(const lks_matrix *matrix, uint32_t strip, const uint8_t *rows, uint32_t n_rows);
void lks_matrix_read_row(const lks_matrix *matrix, uint32_t row, float *out);
void lks_block_read_group(lks_type type, const uint8_t *block, size_t group, size_t first_row,
                          lks_panel_group *out);
/* dmin is 0 for a type without minimums. */
void lks_block_read_factors(const lks_type_info *info, const uint8_t *block, size_t row, float *d,
                            float *dmin);

#endif

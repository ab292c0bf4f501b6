/* kernels/quant/types.h: the weight types, described by the traits that kernels specialise on. */
#ifndef LKS_KERNELS_QUANT_TYPES_H
#define LKS_KERNELS_QUANT_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* X(name, GGUF id, weights per block, bytes per block, bits per code, weights per scale, zero, has_min,
 *   has_table). A code's value is code - zero, or an entry of the IQ4 table. Blocks of 256 have whole-number
 *   scales under one d; blocks of 32 have d alone. */
#define LKS_QUANT_TYPES(X)                                                                                   \
    X(Q4_0, 2, 32, 18, 4, 32, 8, false, false)                                                               \
    X(Q4_1, 3, 32, 20, 4, 32, 0, true, false)                                                                \
    X(Q5_0, 6, 32, 22, 5, 32, 16, false, false)                                                              \
    X(Q5_1, 7, 32, 24, 5, 32, 0, true, false)                                                                \
    X(Q8_0, 8, 32, 34, 8, 32, 128, false, false)                                                             \
    X(Q2_K, 10, 256, 84, 2, 16, 0, true, false)                                                              \
    X(Q3_K, 11, 256, 110, 3, 16, 4, false, false)                                                            \
    X(Q4_K, 12, 256, 144, 4, 32, 0, true, false)                                                             \
    X(Q5_K, 13, 256, 176, 5, 32, 0, true, false)                                                             \
    X(Q6_K, 14, 256, 210, 6, 16, 32, false, false)                                                           \
    X(IQ4_NL, 20, 32, 18, 4, 32, 0, false, true)                                                             \
    X(IQ4_XS, 23, 256, 136, 4, 32, 0, false, true)

/* Types that only expert banks hold, with the same traits. They decode to codes of 8 bits. */
#define LKS_BANK_TYPES(X)                                                                                    \
    X(IQ2_XXS, 16, 256, 66, 8, 32, 128, false, false)                                                        \
    X(MXFP4, 39, 32, 17, 8, 32, 128, false, false)

typedef enum {
    LKS_TYPE_F32 = 0,
    LKS_TYPE_F16 = 1,
    LKS_TYPE_BF16 = 30,
#define LKS_TYPE_ENUMERATOR(name, id, ...) LKS_TYPE_##name = (id),
    LKS_QUANT_TYPES(LKS_TYPE_ENUMERATOR) LKS_BANK_TYPES(LKS_TYPE_ENUMERATOR)
#undef LKS_TYPE_ENUMERATOR
} lks_type;

typedef struct {
    const char *name;
    lks_type type;
    uint32_t block_weights; /* 1 for the float types */
    uint32_t block_bytes, code_bits, scale_weights, zero;
    bool has_min, has_table;
    bool banks_only; /* no back end holds a dense matrix of it */
} lks_type_info;

/* The host's copy of kernels/quant/iq2_grid.h. */
extern const uint64_t lks_iq2_grid[];

/* NULL for a GGUF type id that Lockstep cannot run. */
const lks_type_info *lks_type_find(uint32_t id);
/* cols is a multiple of the type's block_weights, here and below. */
size_t lks_row_bytes(lks_type type, size_t cols);
/* Widens a row in the file's layout to f32. The row may be unaligned. */
void lks_row_to_f32(lks_type type, const void *row, size_t cols, float *out);
/* False if a weight of the row is NaN or infinite. */
bool lks_row_is_finite(lks_type type, const void *row, size_t cols);

#ifdef __cplusplus
}
#endif
#endif

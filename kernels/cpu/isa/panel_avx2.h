/* kernels/cpu/isa/panel_avx2.h: up to 256 columns of 8 rows of an expert, unpacked from the file's layout so
 * that a lane is a row. All types come out in this one form, so they share a few kernels. */
#ifndef LKS_KERNELS_CPU_ISA_PANEL_AVX2_H
#define LKS_KERNELS_CPU_ISA_PANEL_AVX2_H

#include "kernels/cpu/isa/floats.h"

#define LKS_PANEL_GROUPS (LKS_WIDE_BLOCK / LKS_GROUP_WEIGHTS)

typedef struct {
    __m256i quads[LKS_GROUP_QUADS]; /* four codes in each lane */
    __m256i scales[2];              /* of each half, twice in each lane. Only in wide blocks. */
    /* Of both halves: the minimums, or else what the scaled codes exceed the scaled values by. */
    __m256i offsets;
    lks_lanes d, dmin; /* in a wide block, only the first group's are set */
} lks_unpacked_group;

/* How many products of a code and an activation fit in 16 bits, in pairs. */
typedef enum { LKS_SIGNED_CODES, LKS_RUNS_OF_1, LKS_RUNS_OF_2, LKS_RUNS_OF_4 = 4 } lks_code_runs;

/* Unpacks n_groups groups from `blocks`, in the first of eight rows. A wide block is unpacked whole. */
lks_code_runs lks_unpack_panel(lks_type type, const uint8_t *blocks, size_t row_bytes, size_t n_groups,
                               lks_unpacked_group *groups);

/* multiply_bank_blocks without unpacking. False, with nothing done, for other types and more rows. */
bool lks_multiply_few_rows(const lks_bank_product *product, lks_strip_sums *totals);

#endif

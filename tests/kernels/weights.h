/* tests/kernels/weights.h: seeded matrices of every type, and slow references for their products. */
#ifndef LKS_TESTS_KERNELS_WEIGHTS_H
#define LKS_TESTS_KERNELS_WEIGHTS_H

#include "tests/kernels/rig.h"

#define RANDOM_CODES (-1)

extern const lks_type all_types[15];

typedef struct {
    const lks_type_info *info;
    uint32_t rows, cols;
    const uint8_t *file_rows;
    const float *wide;
    lks_matrix *matrix;
} test_weights;

/* Every byte of a block but its f16 factors is `fill`, or random. Float weights are always random. */
test_weights make_weights(test_rig *rig, lks_type type, uint32_t rows, uint32_t cols, int fill);
uint8_t *make_file_rows(test_rig *rig, lks_type type, uint32_t rows, uint32_t cols, int fill);
/* Written in uneven pieces, from the rows of each expert. */
lks_bank *make_bank(test_rig *rig, lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols,
                    const uint8_t *const *file_rows);

typedef struct {
    double value, tolerance;
} estimate;

/* One output in f64, with the error that the rig's arithmetic may make on these inputs. */
estimate exact_product(const test_rig *rig, const test_weights *weights, size_t row, const float *x);
/* One output as docs/arithmetic.md defines it. */
float portable_product(const test_weights *weights, size_t row, const float *x);
float largest_magnitude(const float *values, size_t count);

#endif

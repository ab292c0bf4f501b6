/* tests/kernels/batches.h: holds an operation without state to the same bits in every batch and path. */
#ifndef LKS_TESTS_KERNELS_BATCHES_H
#define LKS_TESTS_KERNELS_BATCHES_H

#include "tests/kernels/rig.h"

typedef struct {
    test_rig *rig;
    uint32_t n_rows;
    size_t width; /* of a row's results */
    /* Runs these rows as one step. It reuses its device memory, as a model does, so recordings are replayed.
     */
    void (*run)(void *subject, uint32_t first, uint32_t count, float *results);
    void *subject;
} batched_rows;

/* The results of one step of all the rows. */
const float *run_whole_batch(const batched_rows *rows);
void expect_same_in_any_batch(const batched_rows *rows, const float *whole);

#endif

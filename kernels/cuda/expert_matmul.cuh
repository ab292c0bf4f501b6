/* kernels/cuda/expert_matmul.cuh: the product of each (row, choice) pair with its own expert. */
#pragma once

#include "kernels/cuda/device.cuh"

namespace lks {

/* Rows are fetched in whole stages and aligned chunks. */
constexpr size_t expert_overread_bytes = LKS_EXPERT_OVERREAD;

/* Rows of f16 in their natural order, each with a power-of-two scale, and zeros up to the pitch. */
struct plain_rows {
    __half *values;
    float *scales;
    uint32_t pitch;

    __device__ void store(uint32_t row, uint32_t col, float first, float second) const {
        *reinterpret_cast<__half2 *>(values + (size_t)row * pitch + col) = __floats2half2_rn(first, second);
    }
};

/* The pairs of a step, sorted by expert and cut into items. No sum depends on how. */
struct expert_plan {
    uint32_t *sorted_pairs;
    expert_item *items; /* those that are left over have no pairs */
    uint32_t n_items, item_pairs;
};

/* The pairs belong to at most n_experts. */
expert_plan plan_experts(const lks_device *device, uint32_t n_experts, uint32_t n_pairs);

struct expert_product {
    expert_plan plan;
    plain_rows x;
    uint32_t pairs_per_x_row; /* 0: x has a row for each of the sorted pairs */
    float *y;                 /* [pair][y_pitch] */
    uint32_t y_pitch;
};

/* The banks have one shape, and their outputs lie side by side. `second` may be NULL. */
void multiply_experts(lks_device *device, expert_product product, const lks_bank *first,
                      const lks_bank *second);

} // namespace lks

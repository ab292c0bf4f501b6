/* kernels/cuda/expert_matmul.cuh: the product of each (row, choice) pair with its own expert. */
#pragma once

#include "kernels/cuda/operand.cuh"
#include "kernels/gpu/experts.cuh"

namespace lks {

struct expert_product {
    expert_plan plan;
    expert_rows x;
    uint32_t pairs_per_x_row; /* 0: x has a row for each of the sorted pairs */
    float *y;                 /* [pair][y_pitch] */
    uint32_t y_pitch;
    bool is_plan_ready; /* an earlier product has waited for it, and so this one may read it early */
};

/* The banks have one shape, and their outputs lie side by side. `second` may be NULL. */
void multiply_experts(lks_device *device, expert_product product, const lks_bank *first,
                      const lks_bank *second);

} // namespace lks

/* kernels/cuda/ops.cuh: the operations on tensor cores, each defined in the file of its subject. */
#pragma once

#include "kernels/gpu/ops.cuh"

namespace lks {

size_t matrix_bytes(lks_type type, uint32_t rows, uint32_t cols);
lks_matrix *create_matrix(lks_device *device, lks_type type, uint32_t rows, uint32_t cols, lks_fault *fault);
size_t table_bytes(lks_type type, uint32_t rows, uint32_t cols, bool is_tied);
lks_matrix *create_table(lks_device *device, lks_type type, uint32_t rows, uint32_t cols, bool is_tied,
                         lks_fault *fault);
void pack_rows(lks_device *device, const upload &in);
void embed(lks_device *device, float *y, const lks_matrix *table);
void matmul(lks_device *device, float *y, const lks_matmul *matmul);
uint32_t item_pairs(const lks_device *device, const lks_step *step);
void attention(lks_device *device, const lks_attention *attention);
void attend_latent(lks_device *device, const lks_latent_form *form, const lks_latent_attention *attention);
void score_index_rows(lks_device *device, const index_job &job);
void route_rows(lks_device *device, const mixture &layer, const routing &job);
uint32_t expert_pairs(const lks_device *device, uint32_t n_experts, uint32_t n_pairs);
void run_experts(lks_device *device, const mixture &layer, const expert_plan &plan, uint32_t n_sorted,
                 const lks_experts &experts);

namespace portable {
void matmul_on_tensor_cores(lks_device *device, float *y, const lks_matmul *matmul);
struct matmul_job;
/* Returns false, having launched nothing, unless the card runs sm_90a's code and that takes every part's
 * type. */
bool multiply_on_hopper(lks_device *device, const matmul_job &job, uint32_t n_parts);
} // namespace portable

} // namespace lks

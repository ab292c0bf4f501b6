/* kernels/cuda/expert_matmul.cu: multiplies by experts in the file's layout. A block takes one patch, with
 * all its warps in step. */
#include "kernels/cuda/expert_stage.cuh"
#include "kernels/cuda/ops.cuh"

namespace lks {
namespace {

using namespace expert_stage;

template <class Shape>
__global__ void __launch_bounds__(Shape::threads, Shape::sharers)
    multiply(const __grid_constant__ expert_job job) {
    workspace<Shape> space;
    await_earlier_kernels();
    expert_item item = read_item(job, blockIdx.z);
    if (item.count == 0)
        return;
    uint32_t n_stages = ceil_div(job.cols, Shape::stage_cols);
    patch<Shape> own(job, item, blockIdx.y, blockIdx.x * Shape::rows);
    stage_copier<Shape, Shape::threads> copier(own);
    auto fetch = [&](uint32_t stage) {
        if (stage < n_stages) {
            copier.copy_weights(space.stage(stage % Shape::stages), stage);
            copier.copy_inputs(space.stage(stage % Shape::stages), stage);
        }
        commit_copies();
    };
#pragma unroll 1
    for (uint32_t stage = 0; stage + 1 < Shape::stages; stage++)
        fetch(stage);
    patch_sums<Shape> result(own);
#pragma unroll 1
    for (uint32_t stage = 0; stage < n_stages; stage++) {
        await_copies<Shape::stages - 2>();
        __syncthreads();
        fetch(stage + Shape::stages - 1);
        auto &now = space.stage(stage % Shape::stages);
#pragma unroll
        for (uint32_t first = 0; first < Shape::stage_cols; first += tile_cols) {
            tile_fragment_list a;
            widen_tile(a, now, own, space.table(), stage, first);
            multiply_tile(result.sums, a, now.x, first, item.count);
        }
    }
    start_next_kernel();
    result.store(own);
}

} // namespace

uint32_t expert_pairs(const lks_device *device, uint32_t n_experts, uint32_t n_pairs) {
    bool is_wide = n_pairs > narrow_pairs * n_experts && !device->plain &&
                   device->properties.sharedMemPerBlockOptin >= wide_shared_bytes;
    return is_wide ? wide_pairs : narrow_pairs;
}

void multiply_experts(lks_device *device, expert_product product, const lks_bank *first,
                      const lks_bank *second) {
    bool is_joint = second && second->type == first->type;
    expert_job job = {product,
                      {first->addresses, is_joint ? second->addresses : nullptr},
                      is_joint ? 2u : 1u,
                      first->rows,
                      first->cols,
                      (uint32_t)lks_row_bytes(first->type, first->cols)};
    if (uses_hopper_code(device))
        multiply_on_hopper(device, first->type, job);
    else
        with_shape(first->type, product.plan.item_pairs, [&](auto tag) {
            using Shape = decltype(tag);
            dim3 grid(ceil_div(job.rows, Shape::rows), job.n_matrices, product.plan.n_items);
            launch(device, multiply<Shape>, grid, Shape::threads, Shape::shared_bytes, job);
        });
    product.y += first->rows;
    if (second && !is_joint)
        multiply_experts(device, product, second, nullptr);
}

} // namespace lks

/* kernels/mla/cuda/partials.cu: each slot's partial dkv, as the product of a token's weights, transposed,
 * with its q and d_o. A block takes 128 slots by 128 columns, and a warp 32 by 64. */
#include "kernels/mla/cuda/tensor.cuh"

namespace lks::mla {
namespace {

constexpr uint32_t threads = 256, side = 128, step_rows = 2 * LKS_MLA_HEAD_UNIT, n_stages = 2;

struct stage {
    swizzled<step_rows, side> weights, vectors;
};

__device__ __forceinline__ void fetch(stage &to, const lks_mla_job &job, uint32_t first_token,
                                      uint32_t first_row) {
    constexpr uint32_t row_chunks = side / 8;
    uint32_t chunk = threadIdx.x % row_chunks, slot = blockIdx.x / (dim / side) * side + 8 * chunk;
    uint32_t col = blockIdx.x % (dim / side) * side + 8 * chunk;
    const uint16_t *weights = job.weights + (size_t)blockIdx.y * job.weight_rows * job.slots;
#pragma unroll
    for (uint32_t turn = 0; turn < step_rows * row_chunks / threads && first_row < job.weight_rows; turn++) {
        uint32_t row = (turn * threads + threadIdx.x) / row_chunks;
        const uint16_t *vector = vector_of_weight_row(job, first_token + blockIdx.y, first_row + row);
        copy_16_or_zero(to.weights.address(row, chunk),
                        weights + (size_t)(first_row + row) * job.slots + min(slot, job.slots - 8),
                        slot < job.slots);
        copy_16_or_zero(to.vectors.address(row, chunk), (vector ? vector : job.q) + col, vector != nullptr);
    }
    commit_copies();
}

__global__ void __launch_bounds__(threads, 2)
    multiply(const __grid_constant__ lks_mla_job job, uint32_t first_token) {
    auto *stages = reinterpret_cast<stage *>(dynamic_shared());
    uint32_t lane = threadIdx.x % 32, own_slot = threadIdx.x / 32 % 4 * 32, own_col = threadIdx.x / 128 * 64;
    for (uint32_t i = 0; i < n_stages; i++)
        fetch(stages[i], job, first_token, i * step_rows);
    float sums[2][8][4] = {};
#pragma unroll 1
    for (uint32_t first_row = 0; first_row < job.weight_rows; first_row += step_rows) {
        stage &now = stages[first_row / step_rows % n_stages];
        await_copies<n_stages - 1>();
        __syncthreads();
#pragma unroll
        for (uint32_t row = 0; row < step_rows; row += 16) {
            uint32_t a[2][4], b[4];
#pragma unroll
            for (uint32_t m = 0; m < 2; m++)
                load_matrices_transposed(a[m], now.weights.address(row + lane / 16 * 8 + lane % 8,
                                                                   own_slot / 8 + 2 * m + lane / 8 % 2));
#pragma unroll
            for (uint32_t tile = 0; tile < 8; tile += 2) {
                load_matrices_transposed(
                    b, now.vectors.address(row + lane % 16, own_col / 8 + tile + lane / 16));
#pragma unroll
                for (uint32_t m = 0; m < 2; m++) {
                    mma_bf16(sums[m][tile], a[m], b[0], b[1]);
                    mma_bf16(sums[m][tile + 1], a[m], b[2], b[3]);
                }
            }
        }
        if (first_row + n_stages * step_rows < job.weight_rows)
            __syncthreads();
        fetch(now, job, first_token, first_row + n_stages * step_rows);
    }
    uint16_t *partials =
        job.partials + (size_t)blockIdx.y * job.slots * dim + blockIdx.x % (dim / side) * side + own_col;
#pragma unroll
    for (uint32_t n = 0; n < 4; n++) {
        uint32_t slot = blockIdx.x / (dim / side) * side + own_slot + 8 * n + lane / 4;
        store_sums(partials + (size_t)min(slot, job.slots - 1) * dim, slot < job.slots, sums[n / 2], n % 2,
                   1.0f);
    }
}

} // namespace

void find_tensor_partials(queue &to, const lks_mla_job &job, batch tokens) {
    if (!job.plain && find_partials_on_hopper(to, job, tokens))
        return;
    to.launch(multiply, dim3(ceil_div(job.slots, side) * (dim / side), tokens.n_tokens), threads,
              n_stages * sizeof(stage), job, tokens.first_token);
}

} // namespace lks::mla

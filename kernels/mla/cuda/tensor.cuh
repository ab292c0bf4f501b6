/* kernels/mla/cuda/tensor.cuh: what the stages on tensor cores share. */
#pragma once

#include "kernels/cuda/halves.cuh"
#include "kernels/mla/gpu/queue.cuh"

namespace lks::mla {

void find_tensor_partials(queue &to, const lks_mla_job &job, batch tokens);
/* Returns false, having queued nothing, unless the card runs sm_90a's code and the heads fit. */
bool find_partials_on_hopper(queue &to, const lks_mla_job &job, batch tokens);

/* The inverse of lks_mla_weight_row. */
__device__ __forceinline__ uint32_t head_of_weight_row(uint32_t row) {
    return row / 16 * 8 + row % 8;
}

/* The q or d_o that a row of weights meets, or NULL past the last head. */
__device__ __forceinline__ const uint16_t *vector_of_weight_row(const lks_mla_job &job, uint32_t token,
                                                                uint32_t row) {
    size_t at = (size_t)token * job.n_heads + head_of_weight_row(row);
    if (head_of_weight_row(row) >= job.n_heads)
        return nullptr;
    return row / 8 % 2 ? job.d_o + at * dim : job.q + at * job.width;
}

/* Stores a lane's pairs of four neighbouring tiles from `row` on, if `is_real`. The four lanes that share a
 * row first trade them, so that each writes 16 bytes. */
__device__ __forceinline__ void store_pairs(uint16_t *row, bool is_real, uint32_t (&pairs)[4]) {
#pragma unroll
    for (uint32_t n = 0; n < 4; n++) {
        uint32_t distance = 1 + n / 2, low = n % 2 * (3 - distance), high = low + distance;
        bool is_upper = threadIdx.x & distance;
        uint32_t got = shuffle_xor(is_upper ? pairs[low] : pairs[high], distance);
        pairs[low] = is_upper ? got : pairs[low];
        pairs[high] = is_upper ? pairs[high] : got;
    }
    if (is_real)
        reinterpret_cast<uint4 *>(row)[threadIdx.x % 4] = {pairs[0], pairs[1], pairs[2], pairs[3]};
}

/* Likewise for rows g or g + 8 of a warp's sums. */
template <uint32_t Tiles>
__device__ __forceinline__ void store_sums(uint16_t *row, bool is_real, const float (&sums)[Tiles][4],
                                           uint32_t half, float gain) {
#pragma unroll
    for (uint32_t first = 0; first < Tiles; first += 4) {
        uint32_t pairs[4];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            pairs[i] = bf16_pair(sums[first + i][2 * half] * gain, sums[first + i][2 * half + 1] * gain);
        store_pairs(row + 8 * first, is_real, pairs);
    }
}

} // namespace lks::mla

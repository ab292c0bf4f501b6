/* kernels/mla/cuda/partials_hopper.cu: the partials on sm_90a. An item is half of a token's columns, and its
 * q and d_o stay in shared memory while the weights pass. One warpgroup copies. Two more take the tiles of
 * slots in turn, so that one stores while the other multiplies. */
#include "kernels/mla/cuda/tensor.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/bulk_copy.cuh"
#include "kernels/cuda/wgmma.cuh"
#endif

namespace lks::mla {
namespace {

constexpr uint32_t group_threads = 128, threads = 3 * group_threads;
constexpr uint32_t item_cols = dim / 2, step_rows = 2 * LKS_MLA_HEAD_UNIT;
constexpr uint32_t most_steps = 4, vector_stages = most_steps + 1, weight_stages = 2 * most_steps;

struct workspace {
    swizzled<step_rows, item_cols> vectors[vector_stages];
    swizzled<step_rows, tile_slots> weights[weight_stages];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct rings {
    ring_place vectors, weights;
};

__device__ __forceinline__ void copy_vectors(const lks_mla_job &job, ring_place &at, uint32_t token,
                                             uint32_t first_row, uint32_t first_col) {
    auto &to = aligned_space<workspace>().vectors[at.stage];
    uint32_t chunk = threadIdx.x % 32;
    at.await_room();
#pragma unroll 4
    for (uint32_t row = threadIdx.x / 32 % 4; row < step_rows; row += 4) {
        const uint16_t *vector = vector_of_weight_row(job, token, first_row + row);
        copy_16_or_zero(to.address(row, chunk), (vector ? vector : job.q) + first_col + 8 * chunk,
                        vector != nullptr);
    }
    arrive_after_copies(at.filled());
    at.advance();
}

__device__ __forceinline__ void copy_weights(const lks_mla_job &job, ring_place &at, const uint16_t *first) {
    auto &to = aligned_space<workspace>().weights[at.stage];
    uint32_t chunk = threadIdx.x % 8, own_row = threadIdx.x % group_threads / 8;
    at.await_room();
#pragma unroll
    for (uint32_t skip = 0; skip < step_rows; skip += group_threads / 8)
        copy_16(to.address(own_row + skip, chunk), first + (own_row + skip) * job.slots + 8 * chunk);
    arrive_after_copies(at.filled());
    at.advance();
}

__device__ __forceinline__ void copy_items(const lks_mla_job &job, batch tokens, rings at) {
    for (uint32_t item = blockIdx.x; item < 2 * tokens.n_tokens; item += gridDim.x) {
        const uint16_t *weights = job.weights + (size_t)(item / 2) * job.weight_rows * job.slots;
        for (uint32_t slot = 0; slot < job.slots; slot += tile_slots) {
#pragma unroll 1
            for (uint32_t row = 0; row < job.weight_rows; row += step_rows) {
                if (slot == 0)
                    copy_vectors(job, at.vectors, tokens.first_token + item / 2, row, item % 2 * item_cols);
                copy_weights(job, at.weights, weights + row * job.slots + slot);
            }
        }
    }
    commit_copies();
    await_copies<0>();
}

template <uint32_t Steps>
__device__ __forceinline__ void multiply_tile(float (&sums)[item_cols / 8][4], rings at) {
    workspace &space = aligned_space<workspace>();
    ring_place first_weights = at.weights;
#pragma unroll
    for (uint32_t step = 0; step < Steps; step++, at.vectors.advance(), at.weights.advance()) {
        uint64_t weights = swizzled_columns(space.weights[at.weights.stage].address(0, 0));
        uint64_t vectors = swizzled_columns(space.vectors[at.vectors.stage].address(0, 0));
        at.vectors.await_filled();
        at.weights.await_filled();
        show_to_wgmmas();
        begin_wgmmas();
#pragma unroll
        for (uint32_t k = 0; k < step_rows / 16; k++)
            wgmma<bf16_format, in_columns, in_columns>(sums, weights + down_columns(k),
                                                       vectors + down_columns(k), step + k > 0);
        commit_wgmmas();
    }
    await_wgmmas<0>();
    pin_sums(sums);
#pragma unroll
    for (uint32_t step = 0; step < Steps; step++, first_weights.advance())
        arrive(first_weights.drained());
}

template <uint32_t Steps>
__device__ __forceinline__ void multiply_items(const lks_mla_job &job, batch tokens, rings at,
                                               uint32_t group) {
    uint32_t own_slot = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    bool has_turn = group == 0;
    float sums[item_cols / 8][4] = {};
    auto release_vectors = [&] {
#pragma unroll
        for (uint32_t step = 0; step < Steps; step++, at.vectors.advance()) {
            at.vectors.await_filled(); /* or a group without a tile could arrive a lap early */
            arrive(at.vectors.drained());
        }
    };
#pragma unroll 1
    for (uint32_t item = blockIdx.x; item < 2 * tokens.n_tokens; item += gridDim.x) {
        uint16_t *partials =
            job.partials + ((size_t)(item / 2) * job.slots + own_slot) * dim + item % 2 * item_cols;
        if (!has_turn && job.slots == tile_slots)
            release_vectors();
#pragma unroll 1
        for (uint32_t slot = 0; slot < job.slots; slot += tile_slots, has_turn = !has_turn) {
            if (has_turn) {
                multiply_tile<Steps>(sums, at);
                if (slot + 2 * tile_slots >= job.slots)
                    release_vectors();
#pragma unroll
                for (uint32_t half = 0; half < 2; half++)
                    store_sums(partials + (slot + 8 * half) * dim, true, sums, half, 1.0f);
            }
#pragma unroll
            for (uint32_t step = 0; step < Steps; step++)
                at.weights.advance();
        }
    }
}

#endif

/* With a count of steps that it cannot see, ptxas would serialise the wgmmas. */
template <uint32_t Steps>
__global__ void __launch_bounds__(threads, 1)
    multiply(const __grid_constant__ lks_mla_job job, batch tokens) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ stage_barriers vector_barriers[vector_stages], weight_barriers[weight_stages];
    rings first = {{vector_barriers, vector_stages, group_threads, 2 * group_threads},
                   {weight_barriers, weight_stages, group_threads, group_threads}};
    __syncthreads();
    uint32_t group = warp_index() / 4;
    if (group == 2) {
        shrink_registers_to<56>();
        copy_items(job, tokens, first);
    } else {
        grow_registers_to<224>();
        multiply_items<Steps>(job, tokens, first, group);
    }
#endif
}

} // namespace

bool find_partials_on_hopper(queue &to, const lks_mla_job &job, batch tokens) {
    constexpr decltype(&multiply<1>) kernels[most_steps] = {multiply<1>, multiply<2>, multiply<3>,
                                                            multiply<4>};
    uint32_t steps = job.weight_rows / step_rows;
    if (steps > most_steps || !has_hopper_code(kernels[steps - 1]))
        return false;
    to.launch(kernels[steps - 1], min(2 * tokens.n_tokens, to.n_processors), threads,
              aligned_bytes<workspace>, job, tokens);
    return true;
}

} // namespace lks::mla

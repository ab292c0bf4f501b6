/* kernels/cuda/softmax.cuh: what the attention kernels share, and so their bits. A warp holds 16 pairs of
 * a row and a query head, of which lane 4g + t has pairs g and g + 8. */
#pragma once

#include "kernels/cuda/halves.cuh"
#include "kernels/cuda/operand.cuh"
#include "kernels/gpu/attention.cuh"

namespace lks {

using tensor_job = attention_job<operand>;

constexpr uint32_t narrow_pairs = 16, wide_pairs = 64, hopper_pairs = 128; /* in an item */
constexpr uint32_t streaming_max_head_dim = 128; /* wider parts would not fit shared memory */

/* Wider values would not fit a warp's registers, so each block takes a slice of them. */
__host__ __device__ constexpr uint32_t value_slice(uint32_t dim) {
    return dim > 128 ? 128 : dim;
}

/* Of a row of halves in shared memory. The padding spreads ldmatrix over the banks. */
__host__ __device__ constexpr uint32_t pitch_of(uint32_t cols) {
    return 2 * cols + 16;
}

template <uint32_t Cols> struct padded {
    uint32_t start; /* a shared_address */

    __device__ __forceinline__ uint32_t address(uint32_t row, uint32_t chunk) const {
        return start + row * pitch_of(Cols) + 16 * chunk;
    }
};

/* For Tiles groups of 8 columns. The totals are an mma with ones, so they do not depend on how warps divide
 * the keys. */
template <int Tiles> struct softmax_state {
    float maxima[2] = {no_score, no_score};
    float totals[1][4] = {};
    float values[Tiles][4] = {};

    __device__ __forceinline__ void raise(float first, float second) {
        float2 gains = {rescale(maxima[0], first), rescale(maxima[1], second)};
        maxima[0] = first, maxima[1] = second;
        scale_rows(totals, gains);
        scale_rows(values, gains);
    }

    __device__ __forceinline__ void count(const uint32_t (&weights)[4]) {
        mma(totals[0], weights, f16_format::ones, f16_format::ones);
    }

    __device__ __forceinline__ void fold_in(const softmax_state &part) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float2 state = {maxima[half], totals[0][2 * half]};
            fold by(state, {part.maxima[half], part.totals[0][2 * half]});
            maxima[half] = state.x, totals[0][2 * half] = state.y;
#pragma unroll
            for (int i = 0; i < 2 * Tiles; i++) {
                float &value = values[i / 2][2 * half + i % 2];
                value = by.value(value, part.values[i / 2][2 * half + i % 2]);
            }
        }
    }
};

/* Adds 16 columns of queries times 8 * Blocks keys, whose rows are in shared memory. */
template <uint32_t Pitch, int Blocks>
__device__ __forceinline__ void add_scores(float (&scores)[Blocks][4], const uint32_t (&queries)[4],
                                           uint32_t keys) {
    uint32_t lane = threadIdx.x % 32;
#pragma unroll
    for (int block = 0; block < Blocks; block += 2) {
        uint32_t b[4];
        load_matrices(b, keys + (8 * block + lane / 16 * 8 + lane % 8) * Pitch + lane / 8 % 2 * 16);
        mma(scores[block], queries, b[0], b[1]);
        mma(scores[block + 1], queries, b[2], b[3]);
    }
}

template <int Blocks>
__device__ __forceinline__ void mask_scores(float (&scores)[Blocks][4], const pair_place (&pairs)[2],
                                            uint32_t first_key) {
    if (first_key >= pairs[1].first_key && first_key + 8 * Blocks - 1 <= pairs[0].last_key)
        return;
#pragma unroll
    for (int i = 0; i < 4 * Blocks; i++) {
        uint32_t key = first_key + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
        if (key > pairs[i / 2 % 2].last_key || key < pairs[i / 2 % 2].first_key)
            scores[i / 4][i % 4] = -INFINITY;
    }
}

/* The product rounds as in weights_of, so no weight can pass 1 however large the scores. */
template <int Blocks>
__device__ __forceinline__ float ceiling_of(const float (&scores)[Blocks][4], int half, float scale) {
    float best = -INFINITY;
#pragma unroll
    for (const auto &block : scores)
        best = fmaxf(best, fmaxf(block[2 * half], block[2 * half + 1]));
    return ceilf(warp_reduce<4>(best, larger{}) * scale);
}

__device__ __forceinline__ uint32_t weights_of(const float (&scores)[4], int half, float scale,
                                               float maximum) {
    return f16_format::pair(fast_exp2(scores[2 * half] * scale - maximum),
                            fast_exp2(scores[2 * half + 1] * scale - maximum));
}

/* Turns a tile's scores into f16 weights under the new maximum. */
template <int Tiles>
__device__ __forceinline__ void weigh_tile(uint32_t (&weights)[4][4], softmax_state<Tiles> &part,
                                           const float (&scores)[8][4], float scale) {
    part.raise(fmaxf(part.maxima[0], ceiling_of(scores, 0, scale)),
               fmaxf(part.maxima[1], ceiling_of(scores, 1, scale)));
#pragma unroll
    for (int f = 0; f < 4; f++) {
#pragma unroll
        for (int r = 0; r < 4; r++)
            weights[f][r] = weights_of(scores[2 * f + r / 2], r % 2, scale, part.maxima[r % 2]);
    }
}

/* A split item has one part, and folding one part into an empty state leaves it as it is. */
template <int Dim, int Tiles>
__device__ __forceinline__ void store_state(const tensor_job &job, const attention_item &item,
                                            const pair_place (&pairs)[2], const softmax_state<Tiles> &whole,
                                            uint32_t first_value_dim) {
    uint32_t first_dim = first_value_dim + threadIdx.x % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const pair_place &pair = pairs[half];
        float2 sums[Tiles];
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++)
            sums[tile] = {whole.values[tile][2 * half], whole.values[tile][2 * half + 1]};
        if (pair.real && item.split) {
            size_t at = job.partial_of(item, pair);
            if (first_dim == 0)
                job.partials.weights[at] = {whole.maxima[half], whole.totals[0][2 * half]};
#pragma unroll
            for (int tile = 0; tile < Tiles; tile++)
                *reinterpret_cast<float2 *>(job.partials.values + at * Dim + first_dim + 8 * tile) =
                    sums[tile];
        } else if (pair.real) {
            job.store_every_eighth(pair.row, pair.head, first_dim, sums, whole.totals[0][2 * half]);
        }
    }
}

/* Tiles that a row cannot see leave its state exactly as it was, so they may be skipped or not. */
__device__ __forceinline__ uint32_t first_seen_key(const tensor_job &job, const attention_item &item) {
    return max(item.first_key, job.place(item, 0, 0).first_key) / key_tile * key_tile;
}

/* Copies a tile of K or V into padded or swizzled rows with Threads threads, of which the caller is number
 * `thread`. Rows that nothing has written may hold NaN, so they are read as zeros. */
template <int Dim, uint32_t Threads, auto Copy, int Unrolled = key_tile, class Rows>
__device__ __forceinline__ void copy_tile(Rows &&to, const uint16_t *tile, uint32_t width, uint32_t first_dim,
                                          uint32_t n_keys, uint32_t thread = threadIdx.x) {
    constexpr uint32_t chunks = Dim / 8;
    uint32_t key = thread / chunks, chunk = threadIdx.x % chunks, dim = first_dim + 8 * chunk;
#pragma unroll Unrolled
    for (uint32_t skip = 0; skip < key_tile; skip += Threads / chunks) {
        bool real = dim < width && key + skip < n_keys;
        Copy(to.address(key + skip, chunk), tile + (real ? (key + skip) * width + dim : 0), real);
    }
}

size_t narrow_attention_bytes(uint32_t head_dim);
void attend_narrow(lks_device *device, const tensor_job &job);
void attend_streaming(lks_device *device, const tensor_job &job);
void attend_wide(lks_device *device, const tensor_job &job);
void attend_hopper(lks_device *device, const tensor_job &job);

/* A recorded grid cannot follow the context's length, so its blocks loop. */
inline uint32_t attention_blocks(const lks_device *device, uint32_t per_item) {
    const step_plan &plan = device->plan;
    return plan.n_rows <= graph_max_rows ? 2 * device->properties.multiProcessorCount
                                         : plan.n_items * per_item;
}

} // namespace lks

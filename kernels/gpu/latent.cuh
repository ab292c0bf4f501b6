/* kernels/gpu/latent.cuh: what the compressors, the indexer and latent attention share. */
#pragma once

#include "kernels/gpu/attention.cuh"
#include "kernels/gpu/rings.cuh"
#include "kernels/rounding.h"

namespace lks {

constexpr uint32_t latent_slots = 512; /* the (row, part) states that one step can spread over blocks */
constexpr uint32_t index_page_rows = LKS_KV_PAGE_ROWS / LKS_INDEXED_RATIO;

/* A recorded step has room for every row at any length. A larger one takes its rows in turns. */
inline size_t index_score_room(const lks_limits &limits) {
    size_t longest = limits.latent.most_indexed, wanted = size_t{16} << 20;
    return min(limits.max_rows * longest, max(graph_max_rows * longest, wanted));
}

/* The cosine and sine for the pair at an even column, or zeros where RoPE leaves it alone. */
__device__ __forceinline__ float2 turn_at(const lks_latent_form &form, uint32_t dim, uint32_t col,
                                          uint32_t position) {
    float cosine = 0.0f, sine = 0.0f;
    if (col < dim && col + form.rotated_dim >= dim)
        lks_rope_angle(position, form.frequencies[(col + form.rotated_dim - dim) / 2], 1.0f, &cosine, &sine);
    return {cosine, sine};
}

/* Turning by an angle of 0 would not keep the sign of a zero. */
__device__ __forceinline__ float2 turned(float2 pair, float2 turn) {
    if (turn.x == 0.0f && turn.y == 0.0f)
        return pair;
    return {fmaf(pair.x, turn.x, -(pair.y * turn.y)), fmaf(pair.y, turn.x, pair.x * turn.y)};
}

/* A thread's four adjacent elements of a vector. Lane l has columns 4l to 4l + 3 of its warp's 128. */
struct quad {
    float values[4];

    __device__ __forceinline__ static quad load(const float *from) {
        return {{from[0], from[1], from[2], from[3]}};
    }

    __device__ __forceinline__ void turn(const float2 (&turns)[2]) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float2 pair = turned({values[2 * i], values[2 * i + 1]}, turns[i]);
            values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
        }
    }

    /* Of this thread's first `count` elements and its neighbours', in groups of Group columns. */
    template <int Group> __device__ __forceinline__ float group_largest(int count) const {
        float largest = 0.0f;
#pragma unroll
        for (int i = 0; i < 4; i++)
            largest = i < count ? fmaxf(largest, fabsf(values[i])) : largest;
        return warp_reduce<Group / 4>(largest, larger{});
    }

    __device__ __forceinline__ void round_as_latent(int n_unturned) {
        float largest = group_largest<LKS_FP8_GROUP>(n_unturned);
#pragma unroll
        for (int i = 0; i < 4; i++)
            values[i] = i < n_unturned ? lks_round_latent(values[i], largest) : values[i];
    }

    __device__ __forceinline__ void round_as_index() {
        float a = values[0] + values[1], b = values[0] - values[1];
        float c = values[2] + values[3], d = values[2] - values[3];
        values[0] = a + c, values[1] = b + d, values[2] = a - c, values[3] = b - d;
#pragma unroll
        for (float &value : values) {
#pragma unroll
            for (uint32_t distance = 1; distance < 32; distance *= 2) {
                float other = shuffle_xor(value, distance);
                value = threadIdx.x & distance ? other - value : value + other;
            }
            value *= LKS_HADAMARD_GAIN;
        }
        float largest = group_largest<LKS_FP4_GROUP>(4);
#pragma unroll
        for (float &value : values)
            value = lks_round_index(value, largest);
    }

    __device__ __forceinline__ float4 floats() const {
        return {values[0], values[1], values[2], values[3]};
    }

    __device__ __forceinline__ uint2 halves() const {
        return {saturated_halves(values[0], values[1]), saturated_halves(values[2], values[3])};
    }
};

} // namespace lks

/* kernels/cuda/latent_core.cuh: a block's heads against a part of 64 vectors, which are both keys and values.
 * The engine's latent attention and the sparse MLA library are built on it. With 64 heads, sm_90a takes
 * wgmma, which gives the bits of mma.sync. */
#pragma once

#include "kernels/cuda/halves.cuh"
#include "kernels/gpu/attention.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/wgmma.cuh"
#endif

namespace lks::latent {

constexpr uint32_t part_keys = 64, warps = 8, threads = 32 * warps, warp_keys = part_keys / warps;

/* Shared memory. Each 16 heads have warps / HeadTiles warps, which divide the keys and then the columns. */
template <class Format, uint32_t Dim, uint32_t HeadTiles, uint32_t Stages> struct tiles {
    using format = Format;
    static constexpr uint32_t dim = Dim, stages = Stages, head_tiles = HeadTiles, heads = 16 * HeadTiles;
    static constexpr uint32_t shares = warps / HeadTiles, key_tiles = part_keys / shares / 8;
    static constexpr uint32_t col_tiles = Dim / shares / 8;
    static constexpr uint32_t alignment = HeadTiles == 4 ? swizzle_alignment : 16;

    swizzled<heads, Dim> queries;
    swizzled<part_keys, Dim> keys[Stages];
    alignas(16) uint16_t weights[heads][part_keys + 8];
    float maxima[heads][shares];

    /* Afterwards every thread may read what any has copied or stored. */
    __device__ __forceinline__ static void await_all() {
        await_copies<0>();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
        if (HeadTiles == 4)
            show_to_wgmmas();
#endif
        __syncthreads();
    }
};

template <class Space> constexpr size_t space_bytes = sizeof(Space) + Space::alignment - 16;

template <class Space> __device__ __forceinline__ Space &find_space() {
    return Space::alignment > 16 ? aligned_space<Space>() : *reinterpret_cast<Space *>(dynamic_shared());
}

/* The softmax of a lane's two heads. The totals are an mma with ones, so that they do not depend on how warps
 * divide the keys. */
template <class Format> struct running_softmax {
    float maxima[2] = {no_score, no_score}, totals[4] = {};
    float2 gains; /* for the sums of the parts before the last */

    /* Turns the scores of a lane's keys, from first_key on, into weights. `present` has a bit for each key of
     * the part, and across_warps takes the maxima over the warps that share it. */
    template <uint32_t Tiles, class Across>
    __device__ __forceinline__ void weigh(float (&scores)[Tiles][4], float scale, uint64_t present,
                                          uint32_t first_key, Across across_warps) {
#pragma unroll
        for (uint32_t n = 0; n < 4 * Tiles; n++)
            scores[n / 4][n % 4] *= scale;
        if (~present) {
#pragma unroll
            for (uint32_t n = 0; n < 4 * Tiles; n++)
                if (!(present >> first_key >> (n / 4 * 8 + n % 2) & 1))
                    scores[n / 4][n % 4] = -INFINITY;
        }
        float2 best = {no_score, no_score};
#pragma unroll
        for (const auto &tile : scores)
            best = {fmaxf(best.x, fmaxf(tile[0], tile[1])), fmaxf(best.y, fmaxf(tile[2], tile[3]))};
        best = across_warps(float2{warp_reduce<4>(best.x, larger{}), warp_reduce<4>(best.y, larger{})});
        best = {fmaxf(maxima[0], ceilf(best.x)), fmaxf(maxima[1], ceilf(best.y))};
        gains = {rescale(maxima[0], best.x), rescale(maxima[1], best.y)};
        maxima[0] = best.x, maxima[1] = best.y;
        totals[0] *= gains.x, totals[2] *= gains.y;
#pragma unroll
        for (uint32_t n = 0; n < 4 * Tiles; n++)
            scores[n / 4][n % 4] = fast_exp2(scores[n / 4][n % 4] - maxima[n / 2 % 2]);
    }

    __device__ __forceinline__ void count(const uint32_t (&weights)[part_keys / 16][4]) {
#pragma unroll
        for (const auto &fragment : weights)
            Format::mma(totals, fragment, Format::ones, Format::ones);
    }

    __device__ float2 state(uint32_t half) const {
        return {maxima[half], totals[2 * half]};
    }
};

/* One warp's share of a part. Lane 4g + t has heads g and g + 8 of the warp's 16. */
template <class Space> struct part_share {
    using format = typename Space::format;
    using scores_type = float[Space::key_tiles][4];

    uint32_t lane = threadIdx.x % 32, first_head = threadIdx.x / 32 % Space::head_tiles * 16,
             share = threadIdx.x / 32 / Space::head_tiles;
    uint32_t weights[part_keys / 16][4];

    __device__ uint32_t head(uint32_t half) const {
        return first_head + lane / 4 + 8 * half;
    }
    /* Both are the first of two. */
    __device__ uint32_t key(uint32_t tile) const {
        return (share * Space::key_tiles + tile) * 8 + lane % 4 * 2;
    }
    __device__ uint32_t col(uint32_t tile) const {
        return (share * Space::col_tiles + tile) * 8 + lane % 4 * 2;
    }

    /* The scores start as zeros. meanwhile() may run while the tensor cores do. */
    template <class Meanwhile>
    __device__ __forceinline__ void multiply(scores_type &scores, Space &space, uint32_t stage,
                                             Meanwhile meanwhile) const {
        uint32_t first_key = share * Space::key_tiles * 8;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
        if constexpr (Space::head_tiles == 4) {
            uint64_t queries = swizzled_rows(space.queries.address(0, 0));
            uint64_t keys = swizzled_rows(space.keys[stage].address(first_key, 0));
            pin_sums(scores);
            begin_wgmmas();
#pragma unroll
            for (uint32_t step = 0; step < Space::dim / 16; step++)
                wgmma<format, in_rows>(scores, queries + along_rows(step), keys + along_rows(step), true);
            commit_wgmmas();
            meanwhile();
            await_wgmmas<0>();
            pin_sums(scores);
        } else
#endif
        {
            meanwhile();
#pragma unroll 4
            for (uint32_t chunk = 0; chunk < Space::dim / 8; chunk += 4) {
                uint32_t a[2][4], b[4];
                load_matrices(a[0], space.queries.address(first_head + lane % 16, chunk + lane / 16));
                load_matrices(a[1], space.queries.address(first_head + lane % 16, chunk + 2 + lane / 16));
#pragma unroll
                for (uint32_t tile = 0; tile < Space::key_tiles; tile++) {
                    load_matrices(
                        b, space.keys[stage].address(first_key + 8 * tile + lane % 8, chunk + lane / 8));
                    format::mma(scores[tile], a[0], b[0], b[1]);
                    format::mma(scores[tile], a[1], b[2], b[3]);
                }
            }
        }
    }

    /* Rounds each warp's values into space.weights, and gives it those of all keys for its heads. */
    __device__ __forceinline__ void exchange(Space &space, const scores_type &values) {
#pragma unroll
        for (uint32_t n = 0; n < 2 * Space::key_tiles; n++)
            *reinterpret_cast<uint32_t *>(&space.weights[head(n % 2)][key(n / 2)]) =
                format::pair(values[n / 2][n % 2 * 2], values[n / 2][n % 2 * 2 + 1]);
        __syncthreads();
#pragma unroll
        for (uint32_t k = 0; k < part_keys / 16; k++)
            load_matrices(weights[k],
                          shared_address(&space.weights[first_head + lane % 16][16 * k + lane / 16 * 8]));
    }

    __device__ __forceinline__ float2 largest_across_warps(Space &space, float2 best) const {
        if (lane % 4 == 0)
            space.maxima[head(0)][share] = best.x, space.maxima[head(1)][share] = best.y;
        __syncthreads();
#pragma unroll
        for (uint32_t other = 0; other < Space::shares; other++)
            best = {fmaxf(best.x, space.maxima[head(0)][other]), fmaxf(best.y, space.maxima[head(1)][other])};
        return best;
    }

    /* Adds the weighted values of 16 of the warp's columns, from the tile-th 8 on. */
    __device__ __forceinline__ void add_values(float (&first)[4], float (&second)[4], Space &space,
                                               uint32_t stage, uint32_t tile) const {
#pragma unroll
        for (uint32_t k = 0; k < part_keys / 16; k++) {
            uint32_t b[4];
            load_matrices_transposed(b, space.keys[stage].address(
                                            16 * k + lane % 16, share * Space::col_tiles + tile + lane / 16));
            format::mma(first, weights[k], b[0], b[1]);
            format::mma(second, weights[k], b[2], b[3]);
        }
    }

    /* Calls take(tile, sums) with the weighted values of each 8 of the warp's columns. */
    template <class Take>
    __device__ __forceinline__ void sum_values(Space &space, uint32_t stage, Take take) const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
        if constexpr (Space::head_tiles == 4) {
            constexpr uint32_t n_slabs = Space::col_tiles / 8;
            uint64_t keys = swizzled_columns(space.keys[stage].address(0, share * Space::col_tiles));
            float sums[2][8][4] = {}; /* One slab of 64 columns is taken while the next is summed. */
            auto start = [&](uint32_t slab) {
                pin_sums(sums[slab % 2]);
                begin_wgmmas();
#pragma unroll
                for (uint32_t k = 0; k < part_keys / 16; k++)
                    wgmma<format, in_columns>(sums[slab % 2], weights[k], keys + down_columns(4 * slab + k),
                                              k > 0);
                commit_wgmmas();
            };
            start(0);
#pragma unroll
            for (uint32_t slab = 0; slab < n_slabs; slab++) {
                if (slab + 1 < n_slabs)
                    start(slab + 1), await_wgmmas<1>();
                else
                    await_wgmmas<0>();
                pin_sums(sums[slab % 2]);
#pragma unroll
                for (uint32_t tile = 0; tile < 8; tile++)
                    take(8 * slab + tile, sums[slab % 2][tile]);
            }
        } else
#endif
        {
#pragma unroll
            for (uint32_t tile = 0; tile < Space::col_tiles; tile += 2) {
                float sums[2][4] = {};
                add_values(sums[0], sums[1], space, stage, tile);
                take(tile, sums[0]);
                take(tile + 1, sums[1]);
            }
        }
    }
};

} // namespace lks::latent

/* kernels/cuda/whole_part.cuh: up to 16 pairs against a whole part of keys at once. Eight warps divide the
 * keys to score them, and then the columns of the values. */
#pragma once

#include "kernels/cuda/softmax.cuh"

namespace lks::whole_part {

constexpr uint32_t warps = 8, threads = 32 * warps, part_tiles = key_part / key_tile;
constexpr uint32_t warp_keys = key_part / warps, tile_warps = warps / part_tiles;
constexpr uint32_t query_threads = threads / narrow_pairs;

template <int Dim> using tile_set = uint8_t[part_tiles][key_tile][pitch_of(Dim)];

/* What the warps share, besides the keys and values. */
template <int Dim> struct exchange {
    uint8_t queries[narrow_pairs][pitch_of(Dim)];
    uint8_t weights[narrow_pairs][pitch_of(key_part)];
    float2 ceilings[narrow_pairs][part_tiles]; /* of a tile's two warps */
    static_assert(tile_warps == 2);
};

/* The keys of an item from `key` to the end of that part. Its keys are units 0 to n_tiles - 1, and its values
 * the next n_tiles. */
struct key_range {
    uint32_t first_key, end_key, n_tiles;

    __device__ __forceinline__ key_range(const attention_item &item, uint32_t key)
        : first_key(key), end_key(min(item.end_key, round_up(key + 1, key_part))),
          n_tiles(ceil_div(end_key - key, key_tile)) {}

    __device__ uint32_t key_of(uint32_t unit) const {
        return first_key + (unit < n_tiles ? unit : unit - n_tiles) * key_tile;
    }

    /* Lane u finds unit u. */
    __device__ __forceinline__ const uint16_t *find_unit(const tensor_job &job, uint8_t *const *pages,
                                                         uint32_t kv_head) const {
        uint32_t unit = threadIdx.x % 32;
        return unit < 2 * n_tiles ? job.cached_rows(pages[key_of(unit) / key_tile],
                                                    kv_head + (unit < n_tiles ? 0 : job.n_kv_heads))
                                  : nullptr;
    }
};

/* Blocks take an item for one KV head at a time, from the last item. */
__device__ __forceinline__ attention_item item_of(const tensor_job &job, const plan_header &plan,
                                                  uint32_t work) {
    return plan.items[plan.n_items - 1 - work / job.n_kv_heads];
}

/* No kernel of this step writes the keys before it, so they need not wait for one. */
__device__ __forceinline__ uint32_t settled_end(const plan_header &plan, const attention_item &item) {
    return plan.shares_written_pages ? 0 : item.position;
}

/* The row that this thread helps to copy. */
template <int Dim>
__device__ __forceinline__ const __half *find_query(const tensor_job &job, const attention_item &item,
                                                    uint32_t kv_head) {
    pair_place pair = job.place(item, kv_head, threadIdx.x / query_threads);
    return job.queries + ((size_t)pair.row * job.n_heads + pair.head) * Dim;
}

template <int Dim> __device__ __forceinline__ void copy_query(exchange<Dim> &space, const __half *query) {
    copy_block<2 * Dim, query_threads>(shared_address(space.queries[threadIdx.x / query_threads]), query,
                                       threadIdx.x % query_threads);
}

/* The running maximum after each tile, for one of a lane's two pairs. */
template <int Dim>
__device__ __forceinline__ void find_maxima(float (&maxima)[part_tiles], const exchange<Dim> &space,
                                            int half) {
    float maximum = no_score;
#pragma unroll
    for (uint32_t tile = 0; tile < part_tiles; tile++) {
        float2 both = space.ceilings[threadIdx.x % 32 / 4 + 8 * half][tile];
        maxima[tile] = maximum = fmaxf(maximum, fmaxf(both.x, both.y));
    }
}

/* meet() holds a barrier of the warps, after which the keys and queries are free. The weights need another.
 */
template <int Dim, class Meet>
__device__ __forceinline__ void weigh_keys(float (&maxima)[2][part_tiles], const tensor_job &job,
                                           exchange<Dim> &space, const tile_set<Dim> &keys,
                                           const key_range &part, const pair_place (&pairs)[2], Meet meet) {
    uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32, own_tile = warp / tile_warps;
    float scale = job.op.score_scale * LKS_LOG2E, scores[warp_keys / 8][4] = {};
    float ceilings[2] = {no_score, no_score};
    if (own_tile < part.n_tiles) {
#pragma unroll
        for (int f = 0; f < Dim / 16; f++) {
            uint32_t queries[4];
            load_matrices(queries, shared_address(&space.queries[lane % 16][32 * f + lane / 16 * 16]));
            add_scores<pitch_of(Dim)>(scores, queries,
                                      shared_address(&keys[own_tile][warp % tile_warps * warp_keys][32 * f]));
        }
        mask_scores(scores, pairs, part.first_key + warp * warp_keys);
        ceilings[0] = ceiling_of(scores, 0, scale), ceilings[1] = ceiling_of(scores, 1, scale);
    }
    if (lane % 4 < 2)
        reinterpret_cast<float *>(space.ceilings[lane / 4 + 8 * (lane % 2)])[warp] =
            lane % 2 ? ceilings[1] : ceilings[0];
    meet();
#pragma unroll
    for (int half = 0; half < 2; half++) {
        find_maxima(maxima[half], space, half);
        float maximum = maxima[half][0];
#pragma unroll
        for (uint32_t tile = 1; tile < part_tiles; tile++)
            maximum = tile == own_tile ? maxima[half][tile] : maximum;
        auto *row = reinterpret_cast<uint32_t *>(space.weights[lane / 4 + 8 * half]) + warp * warp_keys / 2;
#pragma unroll
        for (uint32_t block = 0; block < warp_keys / 8; block++)
            row[4 * block + lane % 4] = weights_of(scores[block], half, scale, maximum);
    }
}

/* The values' tiles go round the set from `first_tile`. */
template <int Dim>
__device__ __forceinline__ softmax_state<Dim / 8 / warps>
sum_values(const exchange<Dim> &space, const tile_set<Dim> &values, uint32_t first_tile,
           const float (&maxima)[2][part_tiles], uint32_t n_tiles) {
    constexpr int col_tiles = Dim / 8 / warps;
    uint32_t lane = threadIdx.x % 32, first_byte = threadIdx.x / 32 * col_tiles * 16;
    softmax_state<col_tiles> state;
#pragma unroll
    for (uint32_t tile = 0; tile < part_tiles; tile++) {
        if (tile >= n_tiles)
            break;
        state.raise(maxima[0][tile], maxima[1][tile]);
#pragma unroll
        for (uint32_t key = 0; key < key_tile; key += 32) {
            uint32_t weights[2][4], b[col_tiles][4];
#pragma unroll
            for (int f = 0; f < 2; f++)
                load_matrices(
                    weights[f],
                    shared_address(
                        &space.weights[lane % 16][2 * (tile * key_tile + key + 16 * f) + lane / 16 * 16]));
#pragma unroll
            for (int i = 0; i < col_tiles; i++)
                load_matrices_transposed(
                    b[i], shared_address(
                              &values[(first_tile + tile) % part_tiles][key + lane][first_byte + 16 * i]));
#pragma unroll
            for (int f = 0; f < 2; f++) {
                state.count(weights[f]);
#pragma unroll
                for (int i = 0; i < col_tiles; i++)
                    mma(state.values[i], weights[f], b[i][2 * f], b[i][2 * f + 1]);
            }
        }
    }
    return state;
}

} // namespace lks::whole_part

/* kernels/mla/cuda/items.cuh: what the two passes make of scores, and so the bits of o and dq. An item is
 * some rows of a token against all its slots. Its weighted values are summed on the tensor cores, tile after
 * tile. */
#pragma once

#include "kernels/cuda/latent_core.cuh"
#include "kernels/mla/cuda/tensor.cuh"

namespace lks::mla {

static_assert(latent::part_keys == tile_slots);

using weight_fragments = uint32_t[tile_slots / 16][4];

struct item_list {
    uint32_t first_token, item_rows, groups, count; /* a token has `groups` items */

    item_list(batch tokens, uint32_t n_rows, uint32_t item_rows)
        : first_token(tokens.first_token), item_rows(item_rows), groups(ceil_div(n_rows, item_rows)),
          count(tokens.n_tokens * groups) {}

    __device__ uint32_t token(uint32_t item) const {
        return first_token + item / groups;
    }
    __device__ uint32_t first_row(uint32_t item) const {
        return item % groups * item_rows;
    }
};

/* A lane also has row + 8. */
struct lane_rows {
    uint32_t token, row;
};

/* Heads past the last repeat it, and are not stored. */
__device__ __forceinline__ size_t head_index(const lks_mla_job &job, uint32_t token, uint32_t head) {
    return (size_t)token * job.n_heads + min(head, job.n_heads - 1);
}

/* A row is a head. */
class forward_item {
  public:
    static uint32_t count_rows(const lks_mla_job &job) {
        return job.n_heads;
    }

    __device__ __forceinline__ static const uint16_t *query(const lks_mla_job &job, uint32_t token,
                                                            uint32_t row) {
        return row < job.n_heads ? job.q + head_index(job, token, row) * job.width : nullptr;
    }

    __device__ __forceinline__ forward_item(const lks_mla_job &job, lane_rows rows, uint32_t) {
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            lks_mla_total sink = lks_mla_sink_total(&job, min(rows.row + 8 * half, job.n_heads - 1));
            softmax.maxima[half] = sink.top, softmax.totals[2 * half] = sink.mass;
        }
    }

    template <uint32_t Tiles, class Across>
    __device__ __forceinline__ void weigh(const lks_mla_job &job, float (&scores)[Tiles][4], uint64_t present,
                                          uint32_t first_key, Across across_warps) {
        softmax.weigh(scores, job.scale * LKS_LOG2E, present, first_key, across_warps);
    }

    __device__ __forceinline__ void note_weights(const lks_mla_job &, const weight_fragments &weights,
                                                 uint32_t, bool) {
        softmax.count(weights);
    }

    /* For the sums before the tile that was weighed last. */
    __device__ float2 gains() const {
        return softmax.gains;
    }

    /* Returns the gains for `store`. */
    __device__ __forceinline__ float2 finish(const lks_mla_job &job, lane_rows rows, bool writes) const {
#pragma unroll
        for (uint32_t half = 0, head = rows.row; half < 2; half++, head += 8)
            if (writes && head < job.n_heads)
                job.lse[head_index(job, rows.token, head)] =
                    lks_mla_lse(softmax.state(half).x, softmax.state(half).y);
        return {1.0f / lks_mla_divisor(softmax.state(0).y), 1.0f / lks_mla_divisor(softmax.state(1).y)};
    }

    template <uint32_t Tiles>
    __device__ __forceinline__ static void store(const lks_mla_job &job, lane_rows rows, uint32_t first_col,
                                                 const float (&sums)[Tiles][4], float2 gains) {
#pragma unroll
        for (uint32_t half = 0, head = rows.row; half < 2; half++, head += 8)
            store_sums(job.o + head_index(job, rows.token, head) * dim + first_col, head < job.n_heads, sums,
                       half, half ? gains.y : gains.x);
    }

  private:
    latent::running_softmax<bf16_format> softmax;
};

/* The rows are those of the weights, so a lane gets both q . kv and d_o . kv of one head. Only the sums of
 * its first row are used. */
class backward_item {
  public:
    static uint32_t count_rows(const lks_mla_job &job) {
        return job.weight_rows;
    }

    __device__ __forceinline__ static const uint16_t *query(const lks_mla_job &job, uint32_t token,
                                                            uint32_t row) {
        return vector_of_weight_row(job, token, row);
    }

    __device__ __forceinline__ backward_item(const lks_mla_job &job, lane_rows rows, uint32_t first_token)
        : is_real(head_of_weight_row(rows.row) < job.n_heads), lse(job.lse[index_of(job, rows)]),
          delta(job.deltas[index_of(job, rows)]),
          kept(job.weights + ((size_t)(rows.token - first_token) * job.weight_rows + rows.row) * job.slots) {}

    template <uint32_t Tiles, class Across>
    __device__ __forceinline__ void weigh(const lks_mla_job &job, float (&scores)[Tiles][4], uint64_t present,
                                          uint32_t first_key, Across) const {
        present = is_real ? present >> first_key : 0;
#pragma unroll
        for (uint32_t n = 0; n < 2 * Tiles; n++) {
            float &first = scores[n / 2][n % 2], &second = scores[n / 2][2 + n % 2];
            bool is_there = present >> (n / 2 * 8 + n % 2) & 1;
            float probability = fast_exp2(lks_mla_exponent(first * (job.scale * LKS_LOG2E), lse));
            first = is_there ? lks_mla_slope(probability, second, delta, job.scale) : 0.0f;
            second = is_there ? probability : 0.0f;
        }
    }

    /* The partials are found from them. */
    __device__ __forceinline__ void note_weights(const lks_mla_job &job, const weight_fragments &weights,
                                                 uint32_t first_slot, bool writes) const {
#pragma unroll
        for (uint32_t n = 0; n < 4 && writes; n++) {
            uint32_t half = n % 2, k = n / 2 * 2;
            uint32_t pairs[4] = {weights[k][half], weights[k][2 + half], weights[k + 1][half],
                                 weights[k + 1][2 + half]};
            store_pairs(kept + 8 * half * job.slots + first_slot + 16 * k, true, pairs);
        }
    }

    __device__ static float2 gains() {
        return {1.0f, 1.0f};
    }

    __device__ static float2 finish(const lks_mla_job &, lane_rows, bool) {
        return gains();
    }

    template <uint32_t Tiles>
    __device__ __forceinline__ static void store(const lks_mla_job &job, lane_rows rows, uint32_t first_col,
                                                 const float (&sums)[Tiles][4], float2) {
        store_sums(job.dq + index_of(job, rows) * job.width + first_col,
                   head_of_weight_row(rows.row) < job.n_heads, sums, 0, 1.0f);
    }

  private:
    bool is_real;
    float lse, delta;
    uint16_t *kept;

    __device__ static size_t index_of(const lks_mla_job &job, lane_rows rows) {
        return head_index(job, rows.token, head_of_weight_row(rows.row));
    }
};

/* Returns false, having queued nothing, unless the card runs sm_90a's code. */
template <class Item> bool relay_items(queue &to, const lks_mla_job &job, batch tokens);

} // namespace lks::mla

/* kernels/gpu/attention.cuh: the sizes and the fold that fix attention's bits, and the merging of parts. */
#pragma once

#include "kernels/gpu/device.cuh"
#include "kernels/gpu/reduce.cuh"

namespace lks {

constexpr uint32_t key_tile = LKS_KV_PAGE_ROWS; /* keys that share one running maximum */
constexpr uint32_t key_part = 256;              /* keys that start from an empty state */
/* The (row, part) states that one step can spread over blocks: enough for 64 rows at 33K keys. Spreading
 * costs memory traffic, so those past the first 2,048 go only to a span that would outlast the rest of the
 * step. */
constexpr uint32_t partial_slots = 8448, common_partial_slots = 2048;
constexpr float no_score = -1e30f; /* the maximum of an empty state: no score is lower */

/* The width that the kernels are built for, to which queries are padded with zeros. */
__host__ __device__ constexpr uint32_t padded_head_dim(uint32_t head_dim) {
    return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : 256;
}

__device__ __forceinline__ float clamp_score(float score) {
    return fminf(fmaxf(score, no_score), -no_score);
}

/* lks_exp2(from - to) for whole numbers from <= to: exact, so a rescale rounds nothing. */
__device__ __forceinline__ float rescale(float from, float to) {
    return from - to < -125.0f ? 0.0f : lks_pow2((int)(from - to));
}

/* Folds the next part into a row's state. Its weighted values follow through `value`. An empty part changes
 * nothing, and the first is taken as it is. */
struct fold {
    float old_gain, new_gain;

    __device__ __forceinline__ fold(float2 &state, float2 part) {
        float maximum = fmaxf(state.x, part.x);
        old_gain = rescale(state.x, maximum);
        new_gain = rescale(part.x, maximum);
        state = {maximum, value(state.y, part.y)};
    }

    __device__ __forceinline__ float value(float before, float part) const {
        return fmaf(part, new_gain, before * old_gain);
    }

    __device__ __forceinline__ fold of_lane(uint32_t lane) const {
        fold other = *this;
        other.old_gain = shuffle(old_gain, lane), other.new_gain = shuffle(new_gain, lane);
        return other;
    }
};

/* The states of parts that blocks have summed by themselves. */
struct partial_states {
    float *values;   /* [state][dim] */
    float2 *weights; /* [state]: maximum, total */

    /* Folds states first, first + step, ... into `state`, and returns the sums of two columns. A warp has one
     * state, and each of its lanes finds the gains of one part. */
    __device__ __forceinline__ float2 fold_into(float2 &state, size_t first, uint32_t step, uint32_t count,
                                                uint32_t dim, uint32_t col) const {
        constexpr uint32_t group = 4;
        uint32_t lane = threadIdx.x % 32;
        float2 sums = {0.0f, 0.0f};
        for (; count > 0; first += 32 * step, count -= min(count, 32u)) {
            float2 own = weights[first + min(lane, count - 1) * step], parts[32];
            const float *first_values = values + first * dim + col;
#pragma unroll
            for (uint32_t i = 0; i < 32; i++) {
                if (i % group == 0 && i >= count)
                    break;
                parts[i] = *reinterpret_cast<const float2 *>(first_values + min(i, count - 1) * step * dim);
            }
            float2 before = {fmaxf(state.x, largest_before(own.x, no_score)), 0.0f};
            fold own_fold(before, own);
            state.x = shuffle(before.x, 31);
#pragma unroll
            for (uint32_t i = 0; i < 32; i++) {
                if (i % group == 0 && i >= count)
                    break;
                fold by = own_fold.of_lane(i);
                float total = by.value(state.y, shuffle(own.y, i));
                float2 next = {by.value(sums.x, parts[i].x), by.value(sums.y, parts[i].y)};
                state.y = i < count ? total : state.y;
                sums = {i < count ? next.x : sums.x, i < count ? next.y : sums.y};
            }
        }
        return sums;
    }
};

/* One of an item's pairs; the ones past its end repeat its last, and are not stored. */
struct pair_place {
    uint32_t row, head, last_key, first_key;
    bool real;
};

template <class Out> struct attention_job {
    lks_attention op;
    step_plan plan;
    Out out;
    typename Out::element *queries; /* [row][head][padded_head_dim] */
    partial_states partials;        /* [slot][head], padded likewise */
    uint32_t n_heads, n_kv_heads, head_dim;

    /* head counts through the queries, the K heads and the V heads. */
    __device__ const float *input_head(uint32_t row, uint32_t head) const {
        uint32_t n_gates = op.is_gated ? n_heads : 0;
        return op.qkv +
               ((size_t)row * (n_heads + n_gates + 2 * n_kv_heads) + head + min(head, n_gates)) * head_dim;
    }

    /* kv_head counts through the K heads, then the V heads. */
    __device__ uint16_t *cached_rows(uint8_t *page, uint32_t kv_head) const {
        return reinterpret_cast<uint16_t *>(page + op.layer_offset) +
               kv_head * LKS_KV_PAGE_ROWS * lks_kv_row_width(head_dim);
    }

    __device__ __forceinline__ pair_place place(const attention_item &item, uint32_t kv_head,
                                                uint32_t index) const {
        uint32_t group = n_heads / n_kv_heads, pair = item.first_pair + min(index, item.n_pairs - 1);
        uint32_t position = item.position + pair / group;
        uint32_t first_key = op.window > 0 && position >= op.window ? position - op.window + 1 : 0;
        return {item.first_row + pair / group, kv_head * group + pair % group,
                plan.is_block ? item.end_key - 1 : position, first_key, index < item.n_pairs};
    }

    /* Of a pair of a split item. */
    __device__ size_t partial_of(const attention_item &item, const pair_place &pair) const {
        return (plan.rows[pair.row].first_partial + item.first_key / key_part) * n_heads + pair.head;
    }

    /* Pair i goes to dim + 8 * i. With a branch for each, a warp would take them one after another. */
    template <int Count>
    __device__ __forceinline__ void store_every_eighth(uint32_t row, uint32_t head, uint32_t dim,
                                                       float2 (&pairs)[Count], float mass) const {
#pragma unroll
        for (float2 &pair : pairs)
            pair = Out::average(pair, mass);
        if (op.is_gated) {
#pragma unroll
            for (int i = 0; i < Count; i++) {
                const float *gates = input_head(row, head) + head_dim + min(dim + 8 * i, head_dim - 2);
                pairs[i] = {pairs[i].x * lks_sigmoid(gates[0]), pairs[i].y * lks_sigmoid(gates[1])};
            }
        }
#pragma unroll
        for (int i = 0; i < Count; i++)
            if (dim + 8 * i < head_dim)
                out.store_bounded(row, head * head_dim + dim + 8 * i, pairs[i]);
    }

    __device__ __forceinline__ void store(uint32_t row, uint32_t head, uint32_t dim, float2 sums,
                                          float mass) const {
        float2 pairs[1] = {sums};
        store_every_eighth(row, head, dim, pairs, mass);
    }
};

/* A block takes one head of a split row, and a thread two of its values. */
template <class Out>
__global__ void __launch_bounds__(LKS_MAX_HEAD_DIM / 2) merge_parts(LKS_IN_PLACE attention_job<Out> job) {
    start_next_kernel();
    uint32_t n_rows = job.plan.header->n_split_rows, head = blockIdx.x, dim = 2 * threadIdx.x;
    for (uint32_t index = blockIdx.y; index < n_rows; index += gridDim.y) {
        split_row row = job.plan.split_rows[index];
        await_earlier_kernels();
        float2 state = {no_score, 0.0f};
        float2 sums = job.partials.fold_into(state, row.first_partial * job.n_heads + head, job.n_heads,
                                             row.n_parts, 2 * blockDim.x, dim);
        job.store(row.row, head, dim, sums, state.y);
    }
    await_earlier_kernels();
}

template <class Out> void launch_merge(lks_device *device, const attention_job<Out> &job) {
    if (job.plan.merges_parts)
        launch(device, merge_parts<Out>, dim3(job.n_heads, min(job.plan.n_rows, 32u)),
               padded_head_dim(job.head_dim) / 2, 0, job);
}

} // namespace lks

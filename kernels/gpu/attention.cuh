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
};

/* The states of parts that blocks have summed by themselves. */
struct partial_states {
    float *values;   /* [state][dim] */
    float2 *weights; /* [state]: maximum, total */

    /* Folds states first, first + step, ... into `state`, and returns the sums of two columns. */
    template <uint32_t InFlight>
    __device__ __forceinline__ float2 fold_into(float2 &state, size_t first, uint32_t step, uint32_t count,
                                                uint32_t dim, uint32_t col) const {
        float2 sums = {0.0f, 0.0f};
        for (uint32_t done = 0; done < count; done += InFlight) {
            float2 part_weights[InFlight], part_values[InFlight];
#pragma unroll
            for (uint32_t i = 0; i < InFlight; i++) {
                size_t at = first + min(done + i, count - 1) * step;
                part_weights[i] = weights[at];
                part_values[i] = *reinterpret_cast<const float2 *>(values + at * dim + col);
            }
#pragma unroll
            for (uint32_t i = 0; i < InFlight; i++)
                if (done + i < count) {
                    fold by(state, part_weights[i]);
                    sums = {by.value(sums.x, part_values[i].x), by.value(sums.y, part_values[i].y)};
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

    __device__ __forceinline__ void store(uint32_t row, uint32_t head, uint32_t dim, float2 sums,
                                          float mass) const {
        if (dim >= head_dim)
            return;
        float2 result = Out::average(sums, mass);
        if (op.is_gated) {
            const float *gates = input_head(row, head) + head_dim + dim;
            result = {result.x * lks_sigmoid(gates[0]), result.y * lks_sigmoid(gates[1])};
        }
        out.store_bounded(row, head * head_dim + dim, result);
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
        float2 sums = job.partials.template fold_into<16>(state, row.first_partial * job.n_heads + head,
                                                          job.n_heads, row.n_parts, 2 * blockDim.x, dim);
        job.store(row.row, head, dim, sums, state.y);
    }
    await_earlier_kernels();
}

template <class Out> void launch_merge(lks_device *device, const attention_job<Out> &job) {
    launch(device, merge_parts<Out>, dim3(job.n_heads, min(job.plan.n_rows, 32u)),
           padded_head_dim(job.head_dim) / 2, 0, job);
}

} // namespace lks

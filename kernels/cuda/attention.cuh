/* kernels/cuda/attention.cuh: the sizes and the fold that fix attention's bits. */
#pragma once

#include "kernels/cuda/operand.cuh"

namespace lks {

constexpr uint32_t key_tile = LKS_KV_PAGE_ROWS; /* keys that share one running maximum */
constexpr uint32_t key_part = 256;              /* keys that start from an empty state */
constexpr uint32_t item_pairs = 64;
/* The (row, part) states that one step can spread over blocks: enough for 64 rows at 33K keys. Spreading
 * costs memory traffic, so those past the first 2,048 go only to a span that would outlast the rest of the
 * step. */
constexpr uint32_t partial_slots = 8448, common_partial_slots = 2048;
constexpr float no_score = -1e30f;

/* The width that the kernels are built for, to which queries are padded with zeros. */
__host__ __device__ constexpr uint32_t padded_head_dim(uint32_t head_dim) {
    return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : 256;
}

struct attention_job {
    lks_attention op;
    step_plan plan;
    operand out;
    uint8_t *layer; /* this layer's share of slot 0 */
    size_t page_bytes;
    __half *queries;         /* [row][head][padded_head_dim] */
    float *partial_values;   /* [slot][head][padded_head_dim] */
    float2 *partial_weights; /* [slot][head]: maximum, total */
    uint32_t n_heads, n_kv_heads, head_dim;

    /* kv_head counts through the K heads, then the V heads. */
    __device__ __half *cached_rows(uint32_t slot, uint32_t kv_head) const {
        return reinterpret_cast<__half *>(layer + slot * page_bytes) +
               kv_head * LKS_KV_PAGE_ROWS * lks_kv_row_width(head_dim);
    }
};

/* 2^(from - to) for whole numbers from <= to: exact, so a rescale rounds nothing. */
__device__ __forceinline__ float rescale(float from, float to) {
    return from - to < -126.0f ? 0.0f : lks_pow2((int)(from - to));
}

/* Folds the next part into a row's state. Its weighted values follow through `value`. */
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

/* An average of f16 values needs no row scale; the clamp covers the rounding of its weights. */
__device__ __forceinline__ void store_attended(const attention_job &job, uint32_t row, uint32_t head,
                                               uint32_t dim, float2 values, float inverse_total) {
    auto average = [&](float sum) { return within_f16(sum * inverse_total); };
    if (dim < job.head_dim)
        job.out.store(row, head * job.head_dim + dim, average(values.x), average(values.y));
}

/* Applies the norms and RoPE, and writes the queries and the rows' K and V. Without query heads it leaves the
 * operand alone. */
attention_job store_heads(lks_device *device, const lks_attention *attention, uint32_t query_heads);

} // namespace lks

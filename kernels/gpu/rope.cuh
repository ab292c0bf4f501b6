/* kernels/gpu/rope.cuh: from the QKV projection to queries, and to cached keys and values. */
#pragma once

#include "kernels/gpu/attention.cuh"

namespace lks {

constexpr uint32_t rotated_heads = 8; /* in a block */

/* A warp takes one head of one row; lane l takes pairs l, l + 32, ..., of which the first n_turned turn.
 * Saturating keeps the cache finite, so a masked key's zero weight always gives zero. */
template <uint32_t Pairs, class Out>
__global__ void __launch_bounds__(32 * rotated_heads)
    rotate_and_store(LKS_IN_PLACE attention_job<Out> job, const float2 *rotations) {
    start_next_kernel();
    uint32_t row = blockIdx.x, head = blockIdx.y * rotated_heads + threadIdx.x / 32, lane = threadIdx.x % 32;
    uint32_t all_heads = job.n_heads + 2 * job.n_kv_heads, half = job.head_dim / 2;
    bool is_query = head < job.n_heads, is_value = head >= job.n_heads + job.n_kv_heads;
    const float *norm = is_query ? job.op.q_norm : is_value ? nullptr : job.op.k_norm;
    row_plan place = job.plan.rows[row];
    uint32_t n_turned = half - job.op.n_unturned / 2;
    auto first_of = [&](uint32_t i) { return i < n_turned ? i : n_turned + i; };
    auto second_of = [&](uint32_t i) { return i + (i < n_turned ? n_turned : half); };
    auto load = [&](const float *from, uint32_t i) {
        return i < half ? float2{from[first_of(i)], from[second_of(i)]} : float2{0.0f, 0.0f};
    };
    float2 weights[Pairs], pairs[Pairs], turns[Pairs];
#pragma unroll
    for (uint32_t p = 0; p < Pairs; p++)
        weights[p] = norm ? load(norm, lane + 32 * p) : float2{1.0f, 1.0f};
    await_earlier_kernels();
    if (head >= all_heads)
        return;

    const float *x = job.input_head(row, head);
    float links[2 * Pairs], squares = 0.0f;
#pragma unroll
    for (uint32_t p = 0; p < Pairs; p++) {
        uint32_t i = lane + 32 * p;
        pairs[p] = load(x, i);
        turns[p] = i < half ? rotations[row * half + i] : float2{1.0f, 0.0f};
    }
#pragma unroll
    for (uint32_t i = 0; i < 2 * Pairs; i++)
        links[i] = lane + 32 * i < job.head_dim ? x[lane + 32 * i] : 0.0f;
#pragma unroll
    for (float link : links)
        squares = fmaf(link, link, squares);
    float gain = norm ? inverse_rms(warp_reduce(squares, add{}), job.head_dim, job.op.norm_eps) : 1.0f;

    uint32_t width = lks_kv_row_width(job.head_dim);
    auto *query = job.queries + ((size_t)row * job.n_heads + head) * padded_head_dim(job.head_dim);
    uint16_t *cached = job.cached_rows(place.page, is_query ? 0 : head - job.n_heads) +
                       place.position % LKS_KV_PAGE_ROWS * width;
    auto store = [&](uint32_t i, float value) {
        if (is_query)
            query[i] = Out::query(value, job.op.score_scale * LKS_LOG2E);
        else
            cached[i] = saturated_half(value);
    };
#pragma unroll
    for (uint32_t p = 0; p < Pairs; p++) {
        uint32_t i = lane + 32 * p;
        float a = pairs[p].x * gain * weights[p].x, b = pairs[p].y * gain * weights[p].y;
        if (i < half) {
            bool stays = is_value || i >= n_turned;
            store(first_of(i), stays ? a : fmaf(a, turns[p].x, -(b * turns[p].y)));
            store(second_of(i), stays ? b : fmaf(b, turns[p].x, a * turns[p].y));
        }
    }
    if (job.head_dim + lane < width)
        store(job.head_dim + lane, 0.0f);
    if (is_query && head == 0)
        job.out.finish_bounded_row(row, job.n_heads * job.head_dim);
}

/* Applies the norms and RoPE, and writes the queries and the rows' K and V. Without query heads it leaves the
 * operand alone. */
template <class Out>
attention_job<Out> store_heads(lks_device *device, const lks_attention *attention, uint32_t query_heads) {
    attention_job<Out> job = {
        *attention,
        device->plan,
        query_heads ? begin_operand<Out>(device, device->plan.n_rows) : Out::of(device),
        static_cast<typename Out::element *>(device->is_draft ? device->draft_queries : device->queries),
        {device->partial_values, device->partial_weights},
        query_heads,
        device->shape.n_kv_heads,
        device->shape.head_dim};
    dim3 grid(job.plan.n_rows, ceil_div(job.n_heads + 2 * job.n_kv_heads, rotated_heads));
    launch(device,
           job.head_dim <= 128 ? rotate_and_store<2, Out> : rotate_and_store<LKS_MAX_HEAD_DIM / 64, Out>,
           grid, 32 * rotated_heads, 0, job, device->rotations);
    return job;
}

template <class Out> void store_kv(lks_device *device, const lks_attention *attention) {
    store_heads<Out>(device, attention, 0);
}

} // namespace lks

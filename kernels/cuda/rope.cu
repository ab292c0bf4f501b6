/* kernels/cuda/rope.cu: from the QKV projection to f16 queries and cached keys and values. */
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/tile.cuh"

namespace lks {
namespace {

constexpr uint32_t block_heads = 8;

__global__ void compute_rotations(float2 *rotations, const row_plan *rows, const float *frequencies,
                                  float gain) {
    start_next_kernel();
    float2 rotation;
    lks_rope_angle(rows[blockIdx.x].position, frequencies[threadIdx.x], gain, &rotation.x, &rotation.y);
    await_earlier_kernels();
    rotations[blockIdx.x * blockDim.x + threadIdx.x] = rotation;
}

/* Saturating keeps the cache finite, so a masked key's zero weight always gives zero. */
__device__ __half to_cached(float value) {
    return __float2half_rn(within_f16(value));
}

/* A warp takes one head of one row; lane l takes the pairs (i, i + head_dim / 2) for i = l, l + 32, ... */
template <int Pairs>
__global__ void __launch_bounds__(32 * block_heads)
    rotate_and_store(const __grid_constant__ attention_job job, const float2 *rotations) {
    start_next_kernel();
    uint32_t row = blockIdx.x, head = blockIdx.y * block_heads + threadIdx.x / 32, lane = threadIdx.x % 32;
    uint32_t all_heads = job.n_heads + 2 * job.n_kv_heads, half = job.head_dim / 2;
    bool is_query = head < job.n_heads, is_value = head >= job.n_heads + job.n_kv_heads;
    const float *norm = is_query ? job.op.q_norm : is_value ? nullptr : job.op.k_norm;
    row_plan place = job.plan.rows[row];
    auto load = [&](const float *from, uint32_t i) {
        return i < half ? float2{from[i], from[half + i]} : float2{0.0f, 0.0f};
    };
    float2 weights[Pairs], pairs[Pairs], turns[Pairs];
#pragma unroll
    for (int p = 0; p < Pairs; p++)
        weights[p] = norm ? load(norm, lane + 32 * p) : float2{1.0f, 1.0f};
    await_earlier_kernels();
    if (head >= all_heads)
        return;

    float squares = 0.0f;
#pragma unroll
    for (int p = 0; p < Pairs; p++) {
        uint32_t i = lane + 32 * p;
        pairs[p] = load(job.op.qkv + ((size_t)row * all_heads + head) * job.head_dim, i);
        turns[p] = is_value || i >= half ? float2{1.0f, 0.0f} : rotations[row * half + i];
        squares = fmaf(pairs[p].y, pairs[p].y, fmaf(pairs[p].x, pairs[p].x, squares));
    }
    float gain = norm ? rsqrtf(warp_reduce(squares, add{}) / (float)job.head_dim + job.op.norm_eps) : 1.0f;
    uint32_t width = lks_kv_row_width(job.head_dim);
    __half *out = is_query ? job.queries + ((size_t)row * job.n_heads + head) * padded_head_dim(job.head_dim)
                           : job.cached_rows(place.slot, head - job.n_heads) +
                                 place.position % LKS_KV_PAGE_ROWS * width;
#pragma unroll
    for (int p = 0; p < Pairs; p++) {
        uint32_t i = lane + 32 * p;
        float x = pairs[p].x * gain * weights[p].x, y = pairs[p].y * gain * weights[p].y;
        if (i < half) {
            out[i] = to_cached(fmaf(x, turns[p].x, -y * turns[p].y));
            out[half + i] = to_cached(fmaf(y, turns[p].x, x * turns[p].y));
        }
    }
    if (job.head_dim + lane < width)
        out[job.head_dim + lane] = __float2half_rn(0.0f);

    if (is_query && head == 0) { /* The parts of the operand that attention itself does not write. */
        uint32_t cols = job.n_heads * job.head_dim;
        for (uint32_t col = cols + 2 * lane; col < round_up(cols, tile_cols); col += 64)
            job.out.store(row, col, 0.0f, 0.0f);
        if (lane == 0)
            job.out.scales[row] = 1.0f;
    }
}

} // namespace

void rope(lks_device *device, const float *frequencies, float gain) {
    launch(device, compute_rotations, device->plan.n_rows, device->shape.head_dim / 2, 0, device->rotations,
           device->plan.rows, frequencies, gain);
}

attention_job store_heads(lks_device *device, const lks_attention *attention, uint32_t query_heads) {
    attention_job job = {*attention,
                         device->plan,
                         current_operand(device),
                         device->pages.base + attention->layer_offset,
                         device->pages.bytes,
                         device->is_draft ? device->draft_queries : device->queries,
                         device->partial_values,
                         device->partial_weights,
                         query_heads,
                         device->shape.n_kv_heads,
                         device->shape.head_dim};
    dim3 grid(job.plan.n_rows, ceil_div(job.n_heads + 2 * job.n_kv_heads, block_heads));
    launch(device, job.head_dim <= 128 ? rotate_and_store<2> : rotate_and_store<LKS_MAX_HEAD_DIM / 64>, grid,
           32 * block_heads, 0, job, device->rotations);
    return job;
}

void store_kv(lks_device *device, const lks_attention *attention) {
    store_heads(device, attention, 0);
}

} // namespace lks

/* kernels/mla/gpu/portable.cu: the `portable` stages, on the core of the engine's latent attention. */
#include "kernels/gpu/portable/softmax.cuh"
#include "kernels/mla/gpu/queue.cuh"

namespace lks::mla {
namespace {

using namespace portable;

/* A warp's two queries are two heads, or in the backward pass q and d_o of one. */
using block_memory = softmax_block<dim, 2>;
using sums = block_memory::state;

/* Returns whether it is finite. */
__device__ __forceinline__ bool load_query(float4 *to, const uint16_t *from, float scale) {
    float zero = 0.0f;
#pragma unroll
    for (uint32_t first = 0; first < dim / 4; first += 32) {
        float4 x = widen_bf16s(reinterpret_cast<const uint2 *>(from)[first + threadIdx.x % 32]);
        zero = add_products(zero, x, float4{});
        to[first + threadIdx.x % 32] = {x.x * scale, x.y * scale, x.z * scale, x.w * scale};
    }
    return ballot(zero != 0.0f) == 0;
}

struct slot_part {
    const lks_mla_job &job;
    lks_mla_rows rows;
    uint32_t token, first;

    __device__ key_rows keys() const {
        return {0, min(key_part, job.slots - first), dim, 0, LKS_TYPE_BF16};
    }

    __device__ const uint8_t *operator()(uint32_t entry) const {
        uint32_t row = lks_mla_row(rows, lks_mla_index(&job, token, first + entry));
        return row == no_row ? nullptr : reinterpret_cast<const uint8_t *>(job.kv + (size_t)row * job.width);
    }
};

__device__ __forceinline__ void store_row(uint16_t *to, const float2 (&row)[sums::slices], float divisor) {
#pragma unroll
    for (uint32_t s = 0; s < sums::slices; s++)
        *reinterpret_cast<uint32_t *>(to + sums::col(s)) =
            rounded_bf16s(row[s].x / divisor + 0.0f, row[s].y / divisor + 0.0f);
}

__global__ void LKS_BOUNDS(softmax_threads, 3) attend_heads(LKS_IN_PLACE lks_mla_job job) {
    __shared__ block_memory block;
    uint32_t token = blockIdx.x, warp = threadIdx.x / 32,
             first_head = (blockIdx.y * softmax_warps + warp) * 2;
    sums whole;
#pragma unroll
    for (uint32_t q = 0; q < 2; q++) {
        uint32_t head = min(first_head + q, job.n_heads - 1);
        const uint16_t *query = job.q + ((size_t)token * job.n_heads + head) * job.width;
        lks_mla_total sink = lks_mla_sink_total(&job, head);
        bool is_finite = load_query(block.queries[warp][q], query, job.scale * LKS_LOG2E);
        whole.weights[q] = {sink.top, is_finite ? sink.mass : NAN};
    }
#pragma unroll 1
    for (slot_part part = {job, lks_mla_rows_of(&job, token), token, 0}; part.first < job.slots;
         part.first += key_part)
        whole.fold_in(
            block.sum_part(part.keys(), first_head < job.n_heads, part,
                           [&](uint32_t, uint32_t entry) { return block.addresses[entry] != nullptr; }));
#pragma unroll
    for (uint32_t q = 0; q < 2; q++) {
        size_t at = (size_t)token * job.n_heads + first_head + q;
        if (first_head + q >= job.n_heads)
            continue;
        store_row(job.o + at * dim, whole.sums[q], lks_mla_divisor(whole.weights[q].y));
        if (threadIdx.x % 32 == 0)
            job.lse[at] = lks_mla_lse(whole.weights[q].x, whole.weights[q].y);
    }
}

__global__ void LKS_BOUNDS(softmax_threads, 3)
    differentiate_heads(LKS_IN_PLACE lks_mla_job job, uint32_t first_token) {
    __shared__ block_memory block;
    uint32_t token = first_token + blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    uint32_t head = blockIdx.y * softmax_warps + warp;
    size_t at = (size_t)token * job.n_heads + min(head, job.n_heads - 1);
    load_query(block.queries[warp][0], job.q + at * job.width, job.scale * LKS_LOG2E);
    load_query(block.queries[warp][1], job.d_o + at * dim, 1.0f);
    float lse = job.lse[at], delta = job.deltas[at];
    uint16_t *weights =
        job.weights + ((size_t)blockIdx.x * job.weight_rows + lks_mla_weight_row(head)) * job.slots;
    slot_part part = {job, lks_mla_rows_of(&job, token), token, 0};
    auto weigh = [&](uint32_t entry, float score, float product) {
        bool is_there = block.addresses[entry] != nullptr;
        float probability = is_there ? lks_exp2(lks_mla_exponent(score, lse)) : 0.0f;
        float slope = is_there ? lks_mla_slope(probability, product, delta, job.scale) : 0.0f;
        reinterpret_cast<float *>(block.weights[warp][0])[entry % key_tile] = slope;
        weights[part.first + entry] = lks_f32_to_bf16(slope);
        weights[8 * job.slots + part.first + entry] = lks_f32_to_bf16(probability);
    };
    sums dq; /* The second query's sums are never read. */
#pragma unroll 1
    for (; part.first < job.slots; part.first += key_part)
        block.walk_part(dq, part.keys(), head < job.n_heads, part,
                        [&](const float2(&scores)[2], uint32_t first) {
                            weigh(first + lane, scores[0].x, scores[1].x);
                            weigh(first + 32 + lane, scores[0].y, scores[1].y);
                        });
    if (head < job.n_heads)
        store_row(job.dq + at * job.width, dq.sums[0], 1.0f);
}

constexpr uint32_t block_slots = 16, column_threads = dim / 4, held_heads = 32;

/* A block takes some slots of a token, and a thread four of their columns. */
__global__ void __launch_bounds__(column_threads)
    sum_heads(LKS_IN_PLACE lks_mla_job job, uint32_t first_token) {
    __shared__ float2 held[held_heads][block_slots]; /* slope, probability */
    uint32_t first_slot = blockIdx.x * block_slots;
    const uint16_t *weights = job.weights + (size_t)blockIdx.y * job.weight_rows * job.slots + first_slot;
    float4 partials[block_slots] = {};
#pragma unroll 1
    for (uint32_t first = 0; first < job.n_heads; first += held_heads) {
        uint32_t count = min(held_heads, job.n_heads - first);
        sync_block();
        for (uint32_t n = threadIdx.x; n < count * block_slots; n += column_threads) {
            const uint16_t *own =
                weights + (size_t)lks_mla_weight_row(first + n / block_slots) * job.slots + n % block_slots;
            held[n / block_slots][n % block_slots] = {lks_bf16_to_f32(own[0]),
                                                      lks_bf16_to_f32(own[(size_t)8 * job.slots])};
        }
        sync_block();
#pragma unroll 1
        for (uint32_t head = 0; head < count; head++) {
            size_t at = (size_t)(first_token + blockIdx.y) * job.n_heads + first + head;
            float4 q = widen_bf16s(reinterpret_cast<const uint2 *>(job.q + at * job.width)[threadIdx.x]);
            float4 d_o = widen_bf16s(reinterpret_cast<const uint2 *>(job.d_o + at * dim)[threadIdx.x]);
#pragma unroll
            for (uint32_t slot = 0; slot < block_slots; slot++)
                partials[slot] =
                    add_scaled(add_scaled(partials[slot], held[head][slot].x, q), held[head][slot].y, d_o);
        }
    }
    auto *out = reinterpret_cast<uint2 *>(job.partials + ((size_t)blockIdx.y * job.slots + first_slot) * dim);
#pragma unroll
    for (uint32_t slot = 0; slot < block_slots; slot++)
        out[slot * column_threads + threadIdx.x] = {rounded_bf16s(partials[slot].x, partials[slot].y),
                                                    rounded_bf16s(partials[slot].z, partials[slot].w)};
}

void attend(queue &to, const lks_mla_job &job) {
    to.launch(attend_heads, dim3(job.n_tokens, ceil_div(job.n_heads, 2 * softmax_warps)), softmax_threads, 0,
              job);
}

void find_dq(queue &to, const lks_mla_job &job, batch tokens) {
    to.launch(differentiate_heads, dim3(tokens.n_tokens, ceil_div(job.n_heads, softmax_warps)),
              softmax_threads, 0, job, tokens.first_token);
}

void find_partials(queue &to, const lks_mla_job &job, batch tokens) {
    to.launch(sum_heads, dim3(job.slots / block_slots, tokens.n_tokens), column_threads, 0, job,
              tokens.first_token);
}

} // namespace

math_stages LKS_MLA_VENDOR::portable_stages() {
    return {attend, find_dq, find_partials};
}

} // namespace lks::mla

/* kernels/gpu/experts.cuh: a layer's experts on the operand's rows, and the choice among them. */
#pragma once

#include "kernels/gpu/device.cuh"
#include "kernels/gpu/reduce.cuh"

namespace lks {

/* A pair's gates and ups, and then its output, have one row of the device's expert_outputs to themselves, so
 * experts may run in any order. */
struct mixture {
    uint32_t n_chosen, hidden, ffn;

    uint32_t pitch() const {
        return max(2 * ffn, hidden);
    }
};

/* The (row, choice) pairs of a step, sorted by expert and cut into items. No sum depends on how. */
struct expert_plan {
    uint32_t *sorted_pairs;
    expert_item *items; /* those that are left over have no pairs */
    uint32_t n_items, item_pairs;
};

struct routing {
    lks_router op;
    const row_plan *rows;
    uint32_t *chosen;         /* [row][n_chosen], like the weights */
    uint32_t *chosen_on_host; /* or NULL */
    float *weights;
};

/* Thread e scores expert e. `masses` is in shared memory. */
__device__ __forceinline__ float score_expert(const lks_router &op, uint32_t row, float *masses) {
    bool is_real = threadIdx.x < op.n_experts;
    float logit = is_real ? row_of(op.logits, row)[threadIdx.x] : -INFINITY;
    if (op.score == LKS_SCORE_SQRT_SOFTPLUS)
        return lks_sqrt_softplus(logit);
    float mass = lks_exp2((logit - block_reduce(logit, larger{})) * LKS_LOG2E), total = 0.0f;
    if (is_real)
        masses[threadIdx.x] = mass;
    sync_block();
    for (uint32_t expert = threadIdx.x % 32; expert < op.n_experts; expert += 32)
        total += masses[expert];
    return mass / warp_reduce(total, add{});
}

/* By one warp. Among equal keys the first wins. A lane strikes out only the keys that it reads itself. */
__device__ __forceinline__ void choose_best(uint32_t *chosen, const lks_router &op, uint32_t *keys) {
#pragma unroll 1
    for (uint32_t rank = 0; rank < op.n_chosen; rank++) {
        uint32_t best = 0, expert = 0;
#pragma unroll 8
        for (uint32_t other = threadIdx.x; other < op.n_experts; other += 32)
            expert = keys[other] > best ? other : expert, best = max(best, keys[other]);
        expert = ~warp_highest(best == warp_highest(best) ? ~expert : 0);
        if (expert % 32 == threadIdx.x)
            chosen[rank] = expert, keys[expert] = 0;
    }
}

/* A block takes a row. It also calls prepare(row), for what the experts need of the operand. */
template <class Prepare>
__global__ void LKS_BOUNDS(row_threads, row_blocks) choose_experts(routing job, Prepare prepare) {
    __shared__ float masses[LKS_MAX_EXPERTS], scores[LKS_MAX_EXPERTS];
    __shared__ uint32_t keys[LKS_MAX_EXPERTS], chosen[LKS_MAX_CHOSEN_EXPERTS];
    start_next_kernel();
    const lks_router &op = job.op;
    uint32_t row = blockIdx.x, own = threadIdx.x;
    float bias = op.bias && own < op.n_experts ? op.bias[own] : 0.0f;
    if (op.table && own < op.n_chosen)
        chosen[own] =
            min((uint32_t)op.table[(size_t)job.rows[row].token * op.n_chosen + own], op.n_experts - 1);
    await_earlier_kernels();
    float score = score_expert(op, row, masses);
    if (own < op.n_experts)
        scores[own] = score, keys[own] = ordered_bits(score + bias);
    prepare(row);
    sync_block();
    if (!op.table && own < 32)
        choose_best(chosen, op, keys);
    sync_block();
    if (own >= op.n_chosen)
        return;
    float total = 0.0f, weight = op.scale * scores[chosen[own]];
    for (uint32_t i = 0; i < op.n_chosen; i++)
        total += scores[chosen[i]];
    job.chosen[row * op.n_chosen + own] = chosen[own];
    if (job.chosen_on_host)
        job.chosen_on_host[row * op.n_chosen + own] = chosen[own];
    job.weights[row * op.n_chosen + own] = op.normalizes ? weight / (total + 1e-20f) : weight;
}

} // namespace lks

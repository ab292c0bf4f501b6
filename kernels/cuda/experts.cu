/* kernels/cuda/experts.cu: routes rows to experts, sorts the (row, choice) pairs, and adds up their outputs.
 */
#include "kernels/cuda/expert_matmul.cuh"
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/row_writer.cuh"

namespace lks {
namespace {

constexpr uint32_t sum_threads = 256, most_items = 65535; /* a grid is no deeper */

struct routing {
    lks_router op;
    const row_plan *rows;
    uint32_t *chosen; /* [row][n_chosen], like the weights */
    float *weights;
};

__device__ float score_expert(const lks_router &op, uint32_t row, uint32_t expert) {
    bool is_real = expert < op.n_experts;
    float logit = is_real ? op.logits.first[(size_t)row * op.logits.stride + expert] : -INFINITY;
    if (op.score == LKS_SCORE_SQRT_SOFTPLUS)
        return lks_sqrt_softplus(logit);
    float mass = lks_exp2((logit - block_reduce(logit, larger{})) * LKS_LOG2E);
    return mass / block_reduce(mass, add{});
}

/* An expert's rank is the number of those that beat it. Four threads count a quarter each. */
__device__ void choose_best(uint32_t *chosen, const lks_router &op, const uint32_t *keys) {
    for (uint32_t first = 0; first < op.n_experts; first += row_threads / 4) {
        uint32_t expert = first + threadIdx.x / 4, own = keys[min(expert, op.n_experts - 1)], rank = 0;
#pragma unroll 8
        for (uint32_t other = threadIdx.x % 4; other < op.n_experts; other += 4)
            rank += keys[other] > own || (keys[other] == own && other < expert);
        rank += __shfl_xor_sync(all_lanes, rank, 1);
        rank += __shfl_xor_sync(all_lanes, rank, 2);
        if (threadIdx.x % 4 == 0 && expert < op.n_experts && rank < op.n_chosen)
            chosen[rank] = expert;
    }
}

/* A block takes a row, and also copies its part of the operand into the order that experts read. */
__global__ void __launch_bounds__(row_threads, 2) route_rows(routing job, operand x, plain_rows copy) {
    __shared__ float scores[LKS_MAX_EXPERTS];
    __shared__ uint32_t keys[LKS_MAX_EXPERTS], chosen[LKS_MAX_CHOSEN_EXPERTS];
    start_next_kernel();
    const lks_router &op = job.op;
    uint32_t row = blockIdx.x, own = threadIdx.x;
    float bias = op.bias && own < op.n_experts ? op.bias[own] : 0.0f;
    if (op.table && own < op.n_chosen)
        chosen[own] =
            min((uint32_t)op.table[(size_t)job.rows[row].token * op.n_chosen + own], op.n_experts - 1);
    await_earlier_kernels();
    float score = score_expert(op, row, own);
    if (own < op.n_experts)
        scores[own] = score, keys[own] = ordered_bits(score + bias);
#pragma unroll 2
    for (uint32_t col = 2 * own; col < copy.pitch; col += sweep_cols)
        *reinterpret_cast<__half2 *>(copy.values + (size_t)row * copy.pitch + col) =
            *reinterpret_cast<const __half2 *>(x.values + x.index(row, col));
    __syncthreads();
    if (!op.table)
        choose_best(chosen, op, keys);
    __syncthreads();
    if (own >= op.n_chosen)
        return;
    float total = 0.0f, weight = op.scale * scores[chosen[own]];
    for (uint32_t i = 0; i < op.n_chosen; i++)
        total += scores[chosen[i]];
    job.chosen[row * op.n_chosen + own] = chosen[own];
    job.weights[row * op.n_chosen + own] = op.normalizes ? weight / (total + 1e-20f) : weight;
}

/* One block, with a thread for each expert. The order within an expert is left to chance, and changes no sum.
 */
__global__ void __launch_bounds__(row_threads)
    sort_pairs(expert_plan plan, const uint32_t *chosen, uint32_t n_pairs) {
    __shared__ uint32_t cursors[row_threads];
    start_next_kernel();
    cursors[threadIdx.x] = 0;
    __syncthreads();
    await_earlier_kernels();
    for (uint32_t item = threadIdx.x; item < plan.n_items; item += row_threads)
        plan.items[item] = {};
#pragma unroll 4
    for (uint32_t pair = threadIdx.x; pair < n_pairs; pair += row_threads)
        atomicAdd(&cursors[chosen[pair]], 1);
    __syncthreads();
    uint32_t count = cursors[threadIdx.x], n_items = ceil_div(count, plan.item_pairs);
    uint32_t first = cursors[threadIdx.x] = block_sum_before(count), first_item = block_sum_before(n_items);
    for (uint32_t i = 0; i < n_items; i++)
        plan.items[first_item + i] = {threadIdx.x, first + i * plan.item_pairs,
                                      min(plan.item_pairs, count - i * plan.item_pairs)};
#pragma unroll 4
    for (uint32_t pair = threadIdx.x; pair < n_pairs; pair += row_threads)
        plan.sorted_pairs[atomicAdd(&cursors[chosen[pair]], 1)] = pair;
}

__global__ void __launch_bounds__(sum_threads)
    add_outputs(float4 *y, const float4 *outputs, const float *weights, uint32_t n_chosen, uint32_t quads,
                bool accumulate) {
    start_next_kernel();
    await_earlier_kernels();
    size_t row = blockIdx.x, col = blockIdx.y * sum_threads + threadIdx.x;
    if (col >= quads)
        return;
    float4 sum = {}, before = accumulate ? y[row * quads + col] : float4{};
#pragma unroll 6
    for (uint32_t i = 0; i < n_chosen; i++)
        sum = add_scaled(sum, weights[row * n_chosen + i], outputs[(row * n_chosen + i) * quads + col]);
    y[row * quads + col] = add_scaled(before, 1.0f, sum);
}

bool experts_fit(const lks_expert_limits &limits, const lks_router &router, const lks_experts &experts) {
    const lks_bank &gate = *experts.gate, &up = *experts.up, &down = *experts.down;
    return router.n_chosen > 0 &&
           router.n_chosen <= min(min(limits.n_chosen, router.n_experts), (uint32_t)LKS_MAX_CHOSEN_EXPERTS) &&
           gate.cols <= limits.hidden && gate.rows <= limits.ffn && up.rows == gate.rows &&
           up.cols == gate.cols && down.rows == gate.cols && down.cols == gate.rows &&
           router.n_experts <= min(gate.n_experts, min(up.n_experts, down.n_experts));
}

} // namespace

void experts(lks_device *device, float *y, const lks_router *router, const lks_experts *experts) {
    uint32_t n_rows = device->operand_rows, n_pairs = n_rows * router->n_chosen;
    uint32_t hidden = experts->gate->cols, ffn = experts->gate->rows;
    expert_plan plan = plan_experts(device, router->n_experts, n_pairs);
    if (!experts_fit(device->limits.experts, *router, *experts))
        return refuse(device, "the experts do not fit each other or the room for them");
    if (plan.n_items > most_items)
        return refuse(device, "a step has too many rows for its experts: lower --chunk");
    if (n_rows == 0)
        return;
    plain_rows x = {device->expert_inputs, device->operand_scales, round_up(hidden, tile_cols)};
    plain_rows gated_rows = {device->expert_inputs, device->expert_scales, round_up(ffn, tile_cols)};
    float *outputs = device->expert_outputs;
    launch(device, route_rows, n_rows, row_threads, 0,
           routing{*router, device->plan.rows, device->chosen_experts, device->expert_weights},
           current_operand(device), x);
    launch(device, sort_pairs, 1, row_threads, 0, plan, device->chosen_experts, n_pairs);
    multiply_experts(device, {plan, x, router->n_chosen, outputs, 2 * ffn}, experts->gate, experts->up);
    launch_swiglu(device, gated_rows, n_pairs, {outputs, 2 * ffn}, ffn, experts->limit);
    multiply_experts(device, {plan, gated_rows, 1, outputs, hidden}, experts->down, nullptr);
    launch(device, add_outputs, dim3(n_rows, ceil_div(hidden / 4, sum_threads)), sum_threads, 0,
           reinterpret_cast<float4 *>(y), reinterpret_cast<const float4 *>(outputs), device->expert_weights,
           router->n_chosen, hidden / 4, experts->accumulate);
}

} // namespace lks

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
    uint32_t *chosen;         /* [row][n_chosen], like the weights */
    uint32_t *chosen_on_host; /* or NULL */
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
__global__ void __launch_bounds__(row_threads, row_blocks)
    route_rows(routing job, operand x, plain_rows copy) {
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
    if (job.chosen_on_host)
        job.chosen_on_host[row * op.n_chosen + own] = chosen[own];
    job.weights[row * op.n_chosen + own] = op.normalizes ? weight / (total + 1e-20f) : weight;
}

/* One block, with a thread for each expert. The order within an expert is left to chance, and changes no sum.
 */
template <class Filter>
__device__ __forceinline__ void sort_pairs(expert_plan plan, const uint32_t *chosen, uint32_t n_pairs,
                                           Filter runs) {
    __shared__ uint32_t cursors[row_threads];
    cursors[threadIdx.x] = 0;
    __syncthreads();
    await_earlier_kernels();
    for (uint32_t item = threadIdx.x; item < plan.n_items; item += row_threads)
        plan.items[item] = {};
#pragma unroll 4
    for (uint32_t pair = threadIdx.x; pair < n_pairs; pair += row_threads)
        if (uint32_t expert = chosen[pair]; runs(expert))
            atomicAdd(&cursors[expert], 1);
    __syncthreads();
    uint32_t count = cursors[threadIdx.x], n_items = ceil_div(count, plan.item_pairs);
    uint32_t first = cursors[threadIdx.x] = block_sum_before(count), first_item = block_sum_before(n_items);
    for (uint32_t i = 0; i < n_items; i++)
        plan.items[first_item + i] = {threadIdx.x, first + i * plan.item_pairs,
                                      min(plan.item_pairs, count - i * plan.item_pairs)};
#pragma unroll 4
    for (uint32_t pair = threadIdx.x; pair < n_pairs; pair += row_threads)
        if (uint32_t expert = chosen[pair]; runs(expert))
            plan.sorted_pairs[atomicAdd(&cursors[expert], 1)] = pair;
}

__global__ void __launch_bounds__(row_threads)
    sort_all(expert_plan plan, const uint32_t *chosen, uint32_t n_pairs) {
    start_next_kernel();
    sort_pairs(plan, chosen, n_pairs, [](uint32_t) { return true; });
}

struct wave_listing {
    lks_wave wave;
    size_t offsets[LKS_EXPERT_MATRICES];
    const uint8_t **addresses; /* [matrix][n_experts] */
    uint32_t n_experts;
};

/* It also writes where the wave's experts are. */
__global__ void __launch_bounds__(row_threads)
    sort_wave(expert_plan plan, const uint32_t *chosen, uint32_t n_pairs,
              const __grid_constant__ wave_listing job) {
    __shared__ bool is_member[row_threads];
    start_next_kernel();
    is_member[threadIdx.x] = false;
    __syncthreads();
    if (threadIdx.x < job.wave.count)
        is_member[job.wave.members[threadIdx.x].expert] = true;
    sort_pairs(plan, chosen, n_pairs, [](uint32_t expert) { return is_member[expert]; });
    if (uint32_t matrix = threadIdx.x % LKS_EXPERT_MATRICES, i = threadIdx.x / LKS_EXPERT_MATRICES;
        i < job.wave.count)
        job.addresses[matrix * job.n_experts + job.wave.members[i].expert] =
            job.wave.members[i].memory + job.offsets[matrix];
}

__global__ void __launch_bounds__(sum_threads)
    add_outputs(float4 *y, const float4 *outputs, const float *weights, uint32_t n_chosen, uint32_t quads,
                uint32_t pitch, bool accumulate) {
    start_next_kernel();
    await_earlier_kernels();
    size_t row = blockIdx.x, col = blockIdx.y * sum_threads + threadIdx.x;
    if (col >= quads)
        return;
    float4 sum = {}, before = accumulate ? y[row * quads + col] : float4{};
#pragma unroll 6
    for (uint32_t i = 0; i < n_chosen; i++)
        sum = add_scaled(sum, weights[row * n_chosen + i], outputs[(row * n_chosen + i) * pitch + col]);
    y[row * quads + col] = add_scaled(before, 1.0f, sum);
}

bool banks_fit(const lks_router &router, const lks_experts &experts) {
    const lks_bank &gate = *experts.gate, &up = *experts.up, &down = *experts.down;
    return up.rows == gate.rows && up.cols == gate.cols && down.rows == gate.cols && down.cols == gate.rows &&
           router.n_experts <= min(gate.n_experts, min(up.n_experts, down.n_experts));
}

/* One layer's experts on the operand's rows. A pair's gates and ups, and then its output, have one row of
 * `outputs` to themselves, so experts may run in any order. */
struct mixture {
    lks_device *device;
    const lks_router &router;
    uint32_t hidden, ffn;

    uint32_t n_pairs() const {
        return device->operand_rows * router.n_chosen;
    }
    uint32_t pitch() const {
        return max(2 * ffn, hidden);
    }
    plain_rows inputs() const {
        return {device->expert_inputs, device->operand_scales, round_up(hidden, tile_cols)};
    }

    bool fits() const {
        const lks_expert_limits &room = device->limits.experts;
        bool ok =
            router.n_chosen > 0 &&
            router.n_chosen <= min(min(room.n_chosen, router.n_experts), (uint32_t)LKS_MAX_CHOSEN_EXPERTS) &&
            router.n_experts <= room.n_experts && hidden <= room.hidden && ffn <= room.ffn;
        if (!ok)
            refuse(device, "the experts do not fit each other or the room for them");
        return ok;
    }

    bool can_launch(const expert_plan &plan) const {
        if (plan.n_items > most_items)
            refuse(device, "a step has too many rows for its experts: lower --chunk");
        return plan.n_items <= most_items;
    }

    void route(uint32_t *chosen_on_host) const {
        launch(device, route_rows, device->operand_rows, row_threads, 0,
               routing{router, device->plan.rows, device->chosen_experts, chosen_on_host,
                       device->expert_weights},
               current_operand(device), inputs());
    }

    void multiply(const expert_plan &plan, uint32_t n_sorted, const lks_experts &experts) const {
        plain_rows activations = {device->expert_activations, device->expert_scales,
                                  round_up(ffn, tile_cols)};
        float *outputs = device->expert_outputs;
        multiply_experts(device, {plan, inputs(), router.n_chosen, outputs, pitch()}, experts.gate,
                         experts.up);
        launch_swiglu(device, activations, n_sorted, {outputs, pitch()}, ffn, experts.limit,
                      plan.sorted_pairs);
        multiply_experts(device, {plan, activations, 0, outputs, pitch()}, experts.down, nullptr);
    }

    void add(float *y, bool accumulate) const {
        launch(device, add_outputs, dim3(device->operand_rows, ceil_div(hidden / 4, sum_threads)),
               sum_threads, 0, reinterpret_cast<float4 *>(y),
               reinterpret_cast<const float4 *>(device->expert_outputs), device->expert_weights,
               router.n_chosen, hidden / 4, pitch() / 4, accumulate);
    }
};

} // namespace

void experts(lks_device *device, float *y, const lks_router *router, const lks_experts *experts) {
    mixture layer = {device, *router, experts->gate->cols, experts->gate->rows};
    expert_plan plan = plan_experts(device, router->n_experts, layer.n_pairs());
    if (!banks_fit(*router, *experts))
        return refuse(device, "the experts do not fit each other or the room for them");
    if (!layer.fits() || !layer.can_launch(plan) || device->operand_rows == 0)
        return;
    layer.route(nullptr);
    launch(device, sort_all, 1, row_threads, 0, plan, device->chosen_experts, layer.n_pairs());
    layer.multiply(plan, layer.n_pairs(), *experts);
    layer.add(y, experts->accumulate);
}

const uint32_t *route(lks_device *device, const lks_router *router, const lks_loose_experts *experts) {
    mixture layer = {device, *router, experts->hidden, experts->ffn};
    if (layer.fits())
        layer.route(device->chosen_on_host);
    note(device, cudaStreamSynchronize(device->stream));
    return device->error == cudaSuccess ? device->chosen_on_host : nullptr;
}

lks_ticket run_wave(lks_device *device, const lks_router *router, const lks_loose_experts *experts,
                    const lks_wave *wave, lks_ticket after_send) {
    mixture layer = {device, *router, experts->hidden, experts->ffn};
    wave_listing listing = {*wave, {}, device->wave_addresses, router->n_experts};
    lks_bank banks[LKS_EXPERT_MATRICES];
    for (size_t i = 0; i < LKS_EXPERT_MATRICES; i++) {
        listing.offsets[i] = experts->offsets[i];
        banks[i] = {nullptr,
                    experts->types[i],
                    router->n_experts,
                    i == LKS_DOWN ? layer.hidden : layer.ffn,
                    i == LKS_DOWN ? layer.ffn : layer.hidden,
                    nullptr,
                    device->wave_addresses + i * router->n_experts};
    }
    uint32_t n_sorted = 0;
    for (uint32_t i = 0; i < wave->count; i++)
        n_sorted += wave->members[i].n_picks;
    expert_plan plan = plan_experts(device, wave->count, n_sorted);
    if (!layer.can_launch(plan))
        return 0;
    begin_wave(device, after_send);
    launch(device, sort_wave, 1, row_threads, 0, plan, device->chosen_experts, layer.n_pairs(), listing);
    layer.multiply(plan, n_sorted,
                   {&banks[LKS_GATE], &banks[LKS_UP], &banks[LKS_DOWN], experts->limit, false});
    return end_wave(device);
}

void add_picks(lks_device *device, float *y, const lks_router *router, const lks_loose_experts *experts) {
    mixture{device, *router, experts->hidden, experts->ffn}.add(y, experts->accumulate);
}

} // namespace lks

/* kernels/gpu/experts.cu: sorts the (row, choice) pairs by expert, and adds up their outputs. */
#include "kernels/gpu/experts.cuh"

#include "kernels/gpu/ops.cuh"

namespace lks {
namespace {

constexpr uint32_t sum_threads = 256, most_items = 65535; /* a grid is no deeper */

/* One block, with a thread for each expert. The order within an expert is left to chance, and changes no sum.
 */
template <class Filter>
__device__ __forceinline__ void sort_pairs(expert_plan plan, const uint32_t *chosen, uint32_t n_pairs,
                                           Filter runs) {
    __shared__ uint32_t cursors[row_threads];
    cursors[threadIdx.x] = 0;
    sync_block();
    await_earlier_kernels();
    for (uint32_t item = threadIdx.x; item < plan.n_items; item += row_threads)
        plan.items[item] = {};
#pragma unroll 4
    for (uint32_t pair = threadIdx.x; pair < n_pairs; pair += row_threads)
        if (uint32_t expert = chosen[pair]; runs(expert))
            atomicAdd(&cursors[expert], 1);
    sync_block();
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
    sort_wave(expert_plan plan, const uint32_t *chosen, uint32_t n_pairs, LKS_IN_PLACE wave_listing job) {
    __shared__ bool is_member[row_threads];
    start_next_kernel();
    is_member[threadIdx.x] = false;
    sync_block();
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
    y[row * quads + col] = accumulate ? add_scaled(before, 1.0f, sum) : sum;
}

bool banks_fit(const lks_router &router, const lks_experts &experts) {
    const lks_bank &gate = *experts.gate, &up = *experts.up, &down = *experts.down;
    return up.rows == gate.rows && up.cols == gate.cols && down.rows == gate.cols && down.cols == gate.rows &&
           router.n_experts <= min(gate.n_experts, min(up.n_experts, down.n_experts));
}

/* The pairs belong to at most n_experts. */
expert_plan plan_experts(const lks_device *device, uint32_t n_experts, uint32_t n_pairs) {
    uint32_t item_pairs = device->math.expert_pairs(device, n_experts, n_pairs),
             n_used = min(n_experts, n_pairs);
    return {device->sorted_pairs, device->expert_items, n_used + (n_pairs - n_used) / item_pairs, item_pairs};
}

struct layer_run : mixture {
    lks_device *device;
    const lks_router &router;

    layer_run(lks_device *device, const lks_router &router, uint32_t hidden, uint32_t ffn)
        : mixture{router.n_chosen, hidden, ffn}, device(device), router(router) {}

    uint32_t n_pairs() const {
        return device->operand_rows * n_chosen;
    }

    bool fits() const {
        const lks_expert_limits &room = device->limits.experts;
        bool ok =
            router.n_chosen > 0 &&
            router.n_chosen <= min(min(room.n_chosen, router.n_experts), (uint32_t)LKS_MAX_CHOSEN_EXPERTS) &&
            router.n_experts <= room.n_experts && hidden <= room.hidden && ffn <= room.ffn;
        if (!ok)
            refuse(device, "a layer's experts are more or larger than there is room for");
        return ok;
    }

    bool can_launch(const expert_plan &plan) const {
        if (plan.n_items > most_items)
            refuse(device, "a step has too many rows for its experts: lower --chunk");
        return plan.n_items <= most_items;
    }

    void route(uint32_t *chosen_on_host) const {
        device->math.route_rows(
            device, *this,
            {router, device->plan.rows, device->chosen_experts, chosen_on_host, device->expert_weights});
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
    layer_run layer(device, *router, experts->gate->cols, experts->gate->rows);
    expert_plan plan = plan_experts(device, router->n_experts, layer.n_pairs());
    if (!banks_fit(*router, *experts))
        return refuse(device, "a layer's banks of experts do not fit each other or its router");
    if (!layer.fits() || !layer.can_launch(plan) || device->operand_rows == 0)
        return;
    layer.route(nullptr);
    launch(device, sort_all, 1, row_threads, 0, plan, device->chosen_experts, layer.n_pairs());
    device->math.run_experts(device, layer, plan, layer.n_pairs(), *experts);
    layer.add(y, experts->accumulate);
}

const uint32_t *route(lks_device *device, const lks_router *router, const lks_loose_experts *experts) {
    layer_run layer(device, *router, experts->hidden, experts->ffn);
    if (layer.fits())
        layer.route(device->chosen_on_host);
    note(device, GPU(StreamSynchronize)(device->stream));
    return device->error == gpu_success ? device->chosen_on_host : nullptr;
}

lks_ticket run_wave(lks_device *device, const lks_router *router, const lks_loose_experts *experts,
                    const lks_wave *wave, lks_ticket after_send) {
    layer_run layer(device, *router, experts->hidden, experts->ffn);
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
    for (uint32_t i = 0; i < wave->count; i++) {
        lks_wave_member &member = listing.wave.members[i];
        n_sorted += member.n_picks;
        if (device->is_unified && !(member.memory = device_address(device, member.memory))) {
            refuse(device, "an expert lies in memory that is not pinned");
            return 0;
        }
    }
    expert_plan plan = plan_experts(device, wave->count, n_sorted);
    if (!layer.can_launch(plan))
        return 0;
    begin_wave(device, after_send);
    launch(device, sort_wave, 1, row_threads, 0, plan, device->chosen_experts, layer.n_pairs(), listing);
    device->math.run_experts(device, layer, plan, n_sorted,
                             {&banks[LKS_GATE], &banks[LKS_UP], &banks[LKS_DOWN], experts->limit, false});
    return end_wave(device);
}

void add_picks(lks_device *device, float *y, const lks_router *router, const lks_loose_experts *experts) {
    layer_run(device, *router, experts->hidden, experts->ffn).add(y, experts->accumulate);
}

} // namespace lks

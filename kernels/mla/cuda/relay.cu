/* kernels/mla/cuda/relay.cu: o and dq on sm_90a. One warpgroup keeps an item's queries in its registers and
 * weighs each tile. Two more each sum half of its columns, and then refill that half. Queries pass through
 * the same ring as the tiles, which leaves room for three stages. */
#include "kernels/mla/cuda/items.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/bulk_copy.cuh"
#endif

namespace lks::mla {
namespace {

constexpr uint32_t item_rows = 64, n_stages = 3, group_threads = 128, threads = 3 * group_threads;

constexpr uint32_t held_steps = dim / 16 - 4; /* of 16 columns of the queries: the registers hold no more */

struct stage_notes {
    float2 gains[item_rows / 2], last_gains[item_rows / 2]; /* of each lane_rows */
    union {
        uint16_t by_warp[4];
        uint64_t all;
    } present; /* a bit for each slot that is not empty */
    bool has_weights;
};

struct workspace {
    swizzled<tile_slots, dim> vectors[n_stages];
    swizzled<item_rows, tile_slots> weights[n_stages];
    swizzled<item_rows, dim - 16 * held_steps> other_queries;
    stage_notes notes[n_stages];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr uint32_t weighing_barrier = 1, first_summing_barrier = 2;

__device__ __forceinline__ lane_rows rows_in(const item_list &items, uint32_t item) {
    return {items.token(item), items.first_row(item) + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4};
}

__device__ __forceinline__ void take_queries(uint32_t (&held)[held_steps][4], workspace &space,
                                             uint32_t stage) {
    uint32_t lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 16;
    sync_warps(weighing_barrier, group_threads / 32);
#pragma unroll
    for (uint32_t chunk = 0; chunk < 8; chunk += 2)
        space.other_queries.at(row, chunk + lane / 16) =
            space.vectors[stage].at(row, 2 * held_steps + chunk + lane / 16);
    show_to_wgmmas();
#pragma unroll
    for (uint32_t step = 0; step < held_steps; step++)
        load_matrices(held[step], space.vectors[stage].address(row, 2 * step + lane / 16));
    sync_warps(weighing_barrier, group_threads / 32);
}

/* The tile before is handed on only once these scores are under way, so that its sums run beside this softmax
 * and do not delay it. */
template <class Item>
__device__ __forceinline__ void weigh_tile(const lks_mla_job &job, Item &item, workspace &space,
                                           uint32_t stage, const uint32_t (&queries)[held_steps][4],
                                           uint64_t present, uint32_t first_slot, uint32_t last_drained) {
    uint32_t lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane / 4;
    uint64_t keys = swizzled_rows(space.vectors[stage].address(0, 0));
    uint64_t other_queries = swizzled_rows(space.other_queries.address(0, 0));
    float scores[tile_slots / 8][4];
    show_to_wgmmas();
    begin_wgmmas();
#pragma unroll
    for (uint32_t step = 0; step < held_steps; step++)
        wgmma<bf16_format, in_rows>(scores, queries[step], keys + along_rows(step), step > 0);
#pragma unroll
    for (uint32_t step = held_steps; step < dim / 16; step++)
        wgmma<bf16_format, in_rows>(scores, other_queries + along_rows(step % 4), keys + along_rows(step),
                                    true);
    commit_wgmmas();
    arrive_if(first_slot > 0, last_drained);
    await_wgmmas<0>();
    pin_sums(scores);
    item.weigh(job, scores, present, lane % 4 * 2, [](float2 best) { return best; });
    weight_fragments weights;
#pragma unroll
    for (uint32_t n = 0; n < tile_slots / 4; n++) {
        weights[n / 4][n % 4] = bf16_pair(scores[n / 2][n % 2 * 2], scores[n / 2][n % 2 * 2 + 1]);
        reinterpret_cast<uint32_t *>(&space.weights[stage].at(row + n % 2 * 8, n / 2))[lane % 4] =
            weights[n / 4][n % 4];
    }
    if (lane % 4 == 0)
        space.notes[stage].gains[threadIdx.x / 4] = item.gains();
    show_to_wgmmas();
    item.note_weights(job, weights, first_slot, true);
}

template <class Item>
__device__ __forceinline__ void weigh_items(const lks_mla_job &job, const item_list &items, workspace &space,
                                            ring_place at) {
    uint32_t lane = threadIdx.x % 32;
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < items.count; index += gridDim.x) {
        Item item(job, rows_in(items, index), items.first_token);
        uint32_t queries[held_steps][4];
        at.await_filled();
        take_queries(queries, space, at.stage);
        arrive(at.drained());
#pragma unroll 1
        for (uint32_t slot = 0; slot < job.slots; slot += tile_slots) {
            uint32_t last_drained = at.drained();
            at.advance();
            at.await_filled();
            stage_notes &now = space.notes[at.stage];
            uint64_t present = now.present.all;
            if (threadIdx.x == 0)
                now.has_weights = present != 0;
            if (present)
                weigh_tile(job, item, space, at.stage, queries, present, slot, last_drained);
            else
                arrive_if(slot > 0, last_drained);
        }
        float2 last_gains = item.finish(job, rows_in(items, index), lane % 4 == 0);
        if (lane % 4 == 0)
            space.notes[at.stage].last_gains[threadIdx.x / 4] = last_gains;
        arrive(at.drained());
        at.advance();
    }
}

/* A warp brings half of 16 vectors, whose indices it has read one stage earlier. */
template <class Item> class vector_fetcher {
  public:
    __device__ __forceinline__ void fill(const lks_mla_job &job, const item_list &items, workspace &space,
                                         ring_place at) {
        if (item >= items.count)
            return;
        uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, own = 16 * warp + lane % 16;
        uint32_t chunk = (threadIdx.x / group_threads - 1) * 32 + lane, token = items.token(item);
        uint32_t row = lks_mla_row(rows, index);
        const uint16_t *vector = next_slot == 0  ? Item::query(job, token, items.first_row(item) + own)
                                 : row == no_row ? nullptr
                                                 : job.kv + (size_t)row * job.width;
        uint32_t present = ballot(vector != nullptr);
        if (chunk == 0) {
            space.notes[at.stage].present.by_warp[warp] = (uint16_t)present;
            arrive(at.filled());
        }
        auto address = reinterpret_cast<uintptr_t>(vector ? vector : job.q);
#pragma unroll 8
        for (uint32_t i = 0; i < 16; i++)
            copy_16_or_zero(space.vectors[at.stage].address(16 * warp + i, chunk),
                            reinterpret_cast<const uint4 *>(shuffle(address, i)) + chunk, present >> i & 1);
        arrive_after_copies(at.filled());
        if (next_slot == 0)
            rows = lks_mla_rows_of(&job, token);
        index = lks_mla_index(&job, token, next_slot + own);
        next_slot += tile_slots;
        if (next_slot > job.slots)
            next_slot = 0, item += gridDim.x;
    }

  private:
    uint32_t item = blockIdx.x, next_slot = 0, index = no_row; /* the queries come before slot 0 */
    lks_mla_rows rows = {};
};

template <class Item>
__device__ __forceinline__ void sum_items(const lks_mla_job &job, const item_list &items, workspace &space,
                                          ring_place at, uint32_t half) {
    vector_fetcher<Item> fetcher;
    auto refill = [&] {
        fetcher.fill(job, items, space, at);
        at.advance();
    };
#pragma unroll 1
    for (uint32_t i = 0; i < n_stages; i++)
        refill();
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < items.count; index += gridDim.x) {
        at.await_room();
        refill();
        float sums[dim / 16][4] = {};
        float2 last_gains = {};
#pragma unroll 1
        for (uint32_t slot = 0; slot < job.slots; slot += tile_slots) {
            const stage_notes &now = space.notes[at.stage];
            at.await_room();
            if (now.has_weights) {
                uint64_t weights = swizzled_rows(space.weights[at.stage].address(0, 0));
                uint64_t values = swizzled_columns(space.vectors[at.stage].address(0, 32 * half));
                scale_rows(sums, now.gains[threadIdx.x % group_threads / 4]);
                pin_sums(sums);
                begin_wgmmas();
#pragma unroll
                for (uint32_t k = 0; k < tile_slots / 16; k++)
                    wgmma<bf16_format, in_columns>(sums, weights + along_rows(k), values + down_columns(k),
                                                   true);
                commit_wgmmas();
                await_wgmmas<0>();
                pin_sums(sums);
            }
            if (slot + tile_slots == job.slots)
                last_gains = now.last_gains[threadIdx.x % group_threads / 4];
            sync_warps(first_summing_barrier + half, group_threads / 32);
            refill();
        }
        Item::store(job, rows_in(items, index), half * dim / 2, sums, last_gains);
    }
}

#endif

template <class Item>
__global__ void __launch_bounds__(threads, 1)
    relay(const __grid_constant__ lks_mla_job job, const __grid_constant__ item_list items) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ stage_barriers barriers[n_stages];
    /* A stage counts as drained once the first warpgroup is done with it. */
    ring_place first(barriers, n_stages, 2 * group_threads + 4, group_threads);
    __syncthreads();
    uint32_t group = warp_index() / 4;
    if (group == 0) {
        grow_registers_to<184>();
        weigh_items<Item>(job, items, aligned_space<workspace>(), first);
    } else {
        shrink_registers_to<160>();
        sum_items<Item>(job, items, aligned_space<workspace>(), first, group - 1);
    }
#endif
}

} // namespace

template <class Item> bool relay_items(queue &to, const lks_mla_job &job, batch tokens) {
    if (!has_hopper_code(relay<Item>))
        return false;
    item_list items(tokens, Item::count_rows(job), item_rows);
    to.launch(relay<Item>, min(items.count, to.n_processors), threads, aligned_bytes<workspace>, job, items);
    return true;
}

template bool relay_items<forward_item>(queue &, const lks_mla_job &, batch);
template bool relay_items<backward_item>(queue &, const lks_mla_job &, batch);

} // namespace lks::mla

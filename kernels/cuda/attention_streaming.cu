/* kernels/cuda/attention_streaming.cu: attention for items of up to 16 pairs on sm_90a. One
 * block on each SM takes item after item, and four more warps copy up to a part and a half ahead. */
#include "kernels/cuda/whole_part.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/bulk_copy.cuh"
#endif

namespace lks {
namespace {

using namespace whole_part;

constexpr uint32_t copying_threads = 128, n_stages = 3;

template <int Dim> struct workspace : exchange<Dim> {
    tile_set<Dim> stages[n_stages]; /* the keys of a part, and then its values */
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr uint32_t summing_barrier = 1;

template <int Dim>
__device__ __forceinline__ void copy_items(const tensor_job &job, const plan_header &plan,
                                           workspace<Dim> &space, ring_place at) {
    for (uint32_t work = blockIdx.x; work < plan.n_items * job.n_kv_heads; work += gridDim.x) {
        attention_item item = item_of(job, plan, work);
        for (uint32_t key = first_seen_key(job, item); key < item.end_key;
             key = round_up(key + 1, key_part)) {
            key_range part(item, key);
            const uint16_t *own_unit = part.find_unit(job, plan.pages + item.pages, work % job.n_kv_heads);
            if (part.end_key > settled_end(plan, item))
                await_earlier_kernels();
#pragma unroll 1
            for (uint32_t unit = 0; unit < 2 * part.n_tiles; at.advance()) {
                at.await_room();
#pragma unroll 1
                for (uint32_t tile = 0; tile < part.n_tiles; tile++, unit++)
                    copy_tile<Dim, copying_threads, copy_16_once_or_zero>(
                        padded<Dim>{shared_address(space.stages[at.stage][tile])},
                        pointer_of_lane(own_unit, unit), lks_kv_row_width(job.head_dim), 0,
                        part.end_key - part.key_of(unit), threadIdx.x - threads);
                arrive_after_copies(at.filled());
            }
        }
    }
    commit_copies();
    await_copies<0>();
}

/* An item's queries are sent for while the values of the item before it are summed. */
template <int Dim>
__device__ __forceinline__ void sum_items(const tensor_job &job, const plan_header &plan,
                                          workspace<Dim> &space, ring_place at) {
    uint32_t lane = threadIdx.x % 32, n_works = plan.n_items * job.n_kv_heads;
    attention_item next = item_of(job, plan, blockIdx.x);
    auto fetch_queries = [&](uint32_t work) {
        if (work < n_works)
            copy_query(space, find_query<Dim>(job, next, work % job.n_kv_heads));
        commit_copies();
    };
    await_earlier_kernels();
    fetch_queries(blockIdx.x);
    for (uint32_t work = blockIdx.x; work < n_works; work += gridDim.x) {
        attention_item item = next;
        next = item_of(job, plan, min(work + gridDim.x, n_works - 1));
        uint32_t kv_head = work % job.n_kv_heads, key = first_seen_key(job, item);
        pair_place pairs[2] = {job.place(item, kv_head, lane / 4), job.place(item, kv_head, lane / 4 + 8)};
        softmax_state<Dim / 8 / warps> whole;
        await_copies<0>();
        sync_warps(summing_barrier, warps);
        if (key >= item.end_key)
            fetch_queries(work + gridDim.x);
        for (; key < item.end_key; key = round_up(key + 1, key_part)) {
            key_range part(item, key);
            float maxima[2][part_tiles];
            at.await_filled();
            weigh_keys<Dim>(maxima, job, space, space.stages[at.stage], part, pairs, [&] {
                arrive(at.drained());
                sync_warps(summing_barrier, warps);
                if (part.end_key == item.end_key)
                    fetch_queries(work + gridDim.x);
            });
            at.advance();
            sync_warps(summing_barrier, warps);
            at.await_filled();
            whole.fold_in(sum_values<Dim>(space, space.stages[at.stage], 0, maxima, part.n_tiles));
            arrive(at.drained());
            at.advance();
        }
        store_state<Dim>(job, item, pairs, whole, threadIdx.x / 32 * (Dim / warps));
    }
}

#endif

template <int Dim>
__global__ void __launch_bounds__(threads + copying_threads, 1)
    attend(const __grid_constant__ tensor_job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ stage_barriers barriers[n_stages];
    auto &space = *reinterpret_cast<workspace<Dim> *>(dynamic_shared());
    start_next_kernel();
    plan_header plan = *job.plan.header;
    ring_place first(barriers, n_stages, copying_threads, threads);
    __syncthreads();
    bool has_work = blockIdx.x < plan.n_items * job.n_kv_heads;
    if (has_work && warp_index() >= warps)
        copy_items(job, plan, space, first);
    else if (has_work)
        sum_items(job, plan, space, first);
    if (blockIdx.x == 0)
        await_earlier_kernels();
#endif
}

template <int Dim> void launch_attend(lks_device *device, const tensor_job &job) {
    launch(device, attend<Dim>, device->properties.multiProcessorCount, threads + copying_threads,
           sizeof(workspace<Dim>), job);
}

} // namespace

void attend_streaming(lks_device *device, const tensor_job &job) {
    (padded_head_dim(job.head_dim) == 64 ? launch_attend<64> : launch_attend<streaming_max_head_dim>)(device,
                                                                                                      job);
}

} // namespace lks

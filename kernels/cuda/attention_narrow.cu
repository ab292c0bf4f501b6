/* kernels/cuda/attention_narrow.cu: attention for items of up to 16 pairs, where latency counts. A block
 * fetches one part at a time. */
#include "kernels/cuda/whole_part.cuh"

namespace lks {
namespace {

using namespace whole_part;

template <int Dim> struct workspace : exchange<Dim> {
    tile_set<Dim> tiles; /* the values follow the keys around this ring */
};

template <int Dim> struct part_copier : key_range {
    const tensor_job &job;
    workspace<Dim> &space;
    const uint16_t *own_unit;

    __device__ __forceinline__ part_copier(const tensor_job &job, workspace<Dim> &space, key_range range,
                                           uint8_t *const *pages, uint32_t kv_head)
        : key_range(range), job(job), space(space), own_unit(find_unit(job, pages, kv_head)) {}

    __device__ __forceinline__ const uint16_t *source(uint32_t unit) const {
        return pointer_of_lane(own_unit, unit);
    }

    template <class Wanted>
    __device__ __forceinline__ void copy(uint32_t first, uint32_t end, Wanted wanted) const {
#pragma unroll 1
        for (uint32_t unit = first; unit < min(end, 2 * n_tiles); unit++)
            if (wanted(key_of(unit) + key_tile))
                copy_tile<Dim, threads, copy_16_once_or_zero>(
                    padded<Dim>{shared_address(space.tiles[unit % part_tiles])}, source(unit),
                    lks_kv_row_width(job.head_dim), 0, end_key - key_of(unit));
    }

    /* Each warp asks for one unit that will be copied later. */
    __device__ __forceinline__ void prefetch_rest(uint32_t settled_end) const {
        uint32_t unit = threadIdx.x / 32;
        if (unit < 2 * n_tiles && (unit >= part_tiles || key_of(unit) + key_tile > settled_end))
            prefetch_range(source(unit), min(key_tile, end_key - key_of(unit)) *
                                             lks_kv_row_width(job.head_dim) * sizeof(__half));
    }
};

template <int Dim>
__device__ __forceinline__ void attend_item(const tensor_job &job, workspace<Dim> &space,
                                            const attention_item &item, uint8_t *const *pages,
                                            uint32_t kv_head, uint32_t settled_end) {
    uint32_t lane = threadIdx.x % 32;
    pair_place pairs[2] = {job.place(item, kv_head, lane / 4), job.place(item, kv_head, lane / 4 + 8)};
    const __half *query = find_query<Dim>(job, item, kv_head);
    softmax_state<Dim / 8 / warps> whole;
    for (uint32_t key = first_seen_key(job, item); key < item.end_key; key = round_up(key + 1, key_part)) {
        part_copier<Dim> part(job, space, {item, key}, pages, kv_head);
        __syncthreads(); /* the block may still be reading its last part */
        part.copy(0, part_tiles, [&](uint32_t end) { return end <= settled_end; });
        part.prefetch_rest(settled_end);
        await_earlier_kernels();
        copy_query(space, query);
        part.copy(0, part_tiles, [&](uint32_t end) { return end > settled_end; });
        commit_copies();
        await_copies<0>();
        __syncthreads();
        float maxima[2][part_tiles];
        weigh_keys<Dim>(maxima, job, space, space.tiles, part, pairs, [&] {
            __syncthreads();
            part.copy(part_tiles, 2 * part_tiles, [](uint32_t) { return true; });
            commit_copies();
        });
        await_copies<0>();
        __syncthreads();
        whole.fold_in(sum_values<Dim>(space, space.tiles, part.n_tiles, maxima, part.n_tiles));
    }
    await_earlier_kernels();
    store_state<Dim>(job, item, pairs, whole, threadIdx.x / 32 * (Dim / warps));
}

template <int Dim>
__global__ void __launch_bounds__(threads, 2) attend(const __grid_constant__ tensor_job job) {
    start_next_kernel();
    plan_header plan = *job.plan.header;
    for (uint32_t work = blockIdx.x; work < plan.n_items * job.n_kv_heads; work += gridDim.x) {
        attention_item item = item_of(job, plan, work);
        attend_item(job, *reinterpret_cast<workspace<Dim> *>(dynamic_shared()), item, plan.pages + item.pages,
                    work % job.n_kv_heads, settled_end(plan, item));
    }
    if (blockIdx.x == 0)
        await_earlier_kernels();
}

} // namespace

size_t narrow_attention_bytes(uint32_t head_dim) {
    uint32_t dim = padded_head_dim(head_dim);
    return dim == 64 ? sizeof(workspace<64>) : dim == 128 ? sizeof(workspace<128>) : sizeof(workspace<256>);
}

void attend_narrow(lks_device *device, const tensor_job &job) {
    uint32_t dim = padded_head_dim(job.head_dim);
    launch(device,
           dim == 64    ? attend<64>
           : dim == 128 ? attend<128>
                        : attend<256>,
           attention_blocks(device, job.n_kv_heads), threads, narrow_attention_bytes(job.head_dim), job);
}

} // namespace lks

/* kernels/gpu/portable/attention.cu: attention over pages. A block either walks all the parts of an item's
 * pairs and folds them, or takes one part and leaves the fold to merge_parts. */
#include "kernels/gpu/portable/operand.cuh"
#include "kernels/gpu/portable/ops.cuh"
#include "kernels/gpu/portable/softmax.cuh"
#include "kernels/gpu/rope.cuh"

namespace lks::portable {
namespace {

using job_type = attention_job<operand>;

constexpr uint32_t few_queries = 2; /* for each warp, in a step with few rows */

template <uint32_t Dim, uint32_t Queries>
__device__ __forceinline__ void attend_item(softmax_block<Dim, Queries> &block, const job_type &job,
                                            const attention_item &item, uint8_t *const *pages,
                                            uint32_t kv_head) {
    __shared__ pair_place all_places[softmax_warps][Queries];
    uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32, width = lks_kv_row_width(job.head_dim);
    pair_place *places = all_places[warp];
    sync_warp();
    if (lane < Queries)
        places[lane] = job.place(item, kv_head, warp * Queries + lane);
    sync_warp();
#pragma unroll
    for (uint32_t q = 0; q < Queries; q++)
        for (uint32_t i = lane; i < Dim / 4; i += 32)
            block.queries[warp][q][i] = reinterpret_cast<const float4 *>(
                job.queries + ((size_t)places[q].row * job.n_heads + places[q].head) * Dim)[i];

    softmax_state<Dim, Queries> whole;
    size_t value_offset = (size_t)job.n_kv_heads * key_tile * width * sizeof(uint16_t);
#pragma unroll 1
    for (uint32_t key = max(item.first_key, job.place(item, kv_head, 0).first_key); key < item.end_key;) {
        uint32_t start = key / key_part * key_part;
        auto find = [&](uint32_t entry) {
            const uint16_t *tile = job.cached_rows(pages[(start + entry) / key_tile], kv_head);
            return reinterpret_cast<const uint8_t *>(tile + entry % key_tile * width);
        };
        auto sees = [&](uint32_t q, uint32_t entry) {
            return start + entry >= places[q].first_key && start + entry <= places[q].last_key;
        };
        whole.fold_in(block.sum_part(
            {key - start, min(key_part, item.end_key - start), width, value_offset, LKS_TYPE_F16},
            warp * Queries < item.n_pairs, find, sees));
        key = start + key_part;
    }

#pragma unroll
    for (uint32_t q = 0; q < Queries; q++) {
        pair_place pair = places[q];
        if (pair.real && item.split)
            whole.save(q, job.partials, job.partial_of(item, pair), Dim);
#pragma unroll
        for (uint32_t s = 0; s < whole.slices; s++)
            if (pair.real && !item.split)
                job.store(pair.row, pair.head, whole.col(s), whole.sums[q][s], whole.weights[q].y);
    }
}

template <uint32_t Dim, uint32_t Queries>
__global__ void LKS_BOUNDS(softmax_threads, 3) attend(LKS_IN_PLACE job_type job) {
    __shared__ softmax_block<Dim, Queries> block;
    start_next_kernel();
    plan_header plan = *job.plan.header;
#pragma unroll 1
    for (uint32_t work = blockIdx.x; work < plan.n_items * job.n_kv_heads; work += gridDim.x) {
        /* Later items have more keys, so they go first. */
        attention_item item = plan.items[plan.n_items - 1 - work / job.n_kv_heads];
        await_earlier_kernels();
        attend_item(block, job, item, plan.pages + item.pages, work % job.n_kv_heads);
    }
    if (blockIdx.x == 0)
        await_earlier_kernels();
}

/* A recorded grid cannot follow the context's length, so its blocks loop. */
template <uint32_t Dim> void launch_attend(lks_device *device, const job_type &job) {
    uint32_t looping_blocks = 2 * device->properties.multiProcessorCount;
    size_t spread = spreading_bytes(device, looping_blocks), own = sizeof(softmax_block<Dim, few_queries>);
    if (job.plan.n_rows <= graph_max_rows)
        launch(device, attend<Dim, few_queries>, looping_blocks, softmax_threads, spread - min(spread, own),
               job);
    else
        launch(device, attend<Dim, most_queries(Dim)>, job.plan.n_items * job.n_kv_heads, softmax_threads, 0,
               job);
}

} // namespace

uint32_t item_pairs(const lks_device *device, const lks_step *step) {
    return softmax_warps * (step->n_rows <= graph_max_rows
                                ? few_queries
                                : most_queries(padded_head_dim(device->shape.head_dim)));
}

void attention(lks_device *device, const lks_attention *attention) {
    job_type job = store_heads<operand>(device, attention, device->shape.n_heads);
    uint32_t dim = padded_head_dim(job.head_dim);
    (dim == 64 ? launch_attend<64> : dim == 128 ? launch_attend<128> : launch_attend<256>)(device, job);
    launch_merge(device, job);
}

} // namespace lks::portable

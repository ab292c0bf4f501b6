/* kernels/gpu/indexer.cu: prepares a row's index queries, and picks the index rows that score best. */
#include "kernels/gpu/indexer.cuh"

#include "kernels/gpu/ops.cuh"

namespace lks {
namespace {

constexpr uint32_t block_heads = 8;

/* A warp takes every block_heads-th head of a row, from its own on. */
__global__ void __launch_bounds__(32 * block_heads) prepare_queries(LKS_IN_PLACE index_job job) {
    start_next_kernel();
    uint32_t row = blockIdx.x, lane = threadIdx.x % 32, position = job.state.plan.rows[row].position;
    if (job.n_candidates(row) == 0)
        return await_earlier_kernels();
    float2 turns[2] = {turn_at(job.form, LKS_INDEX_DIM, 4 * lane, position),
                       turn_at(job.form, LKS_INDEX_DIM, 4 * lane + 2, position)};
    await_earlier_kernels();
    for (uint32_t head = blockIdx.y * block_heads + threadIdx.x / 32; head < LKS_MAX_INDEX_HEADS;
         head += gridDim.y * block_heads) {
        const float *from = row_of(job.op.queries, row) + head * LKS_INDEX_DIM + 4 * lane;
        quad query = head < job.op.n_heads ? quad::load(from) : quad{};
        query.turn(turns);
        if (job.form.rounds)
            query.round_as_index();
        size_t first = (size_t)row * LKS_MAX_INDEX_HEADS * 32;
        if (job.has_f16_queries)
            static_cast<uint2 *>(job.queries)[first + head * 32 + lane] = query.halves();
        else
            static_cast<float4 *>(job.queries)[first + lane * LKS_MAX_INDEX_HEADS + head] = query.floats();
    }
}

struct cut {
    uint32_t key, n_equal; /* all above the key are kept, and the first n_equal that have it */
};

/* Narrows the key down, 11 bits at a time. A thread has two bins, and the first thread the highest. */
__device__ cut find_cut(const float *scores, uint32_t count, uint32_t n_wanted) {
    constexpr uint32_t digit_bits = 11, n_bins = 1 << digit_bits;
    static_assert(n_bins == 2 * row_threads);
    __shared__ uint32_t bins[n_bins];
    __shared__ cut shared_cut;
    cut found = {0, n_wanted};
    uint32_t own = n_bins - 1 - 2 * threadIdx.x, known = 0;
    for (uint32_t shift : {21u, 10u, 0u}) {
        bins[own] = bins[own - 1] = 0;
        sync_block();
#pragma unroll 4
        for (uint32_t j = threadIdx.x; j < count; j += row_threads)
            if (uint32_t key = ordered_bits(scores[j]); (key & known) == found.key)
                atomicAdd(&bins[key >> shift & (n_bins - 1)], 1);
        sync_block();
        uint32_t above = block_sum_before(bins[own] + bins[own - 1]);
        for (uint32_t i = 0; i < 2; above += bins[own - i++])
            if (above < found.n_equal && found.n_equal <= above + bins[own - i])
                shared_cut = {found.key | (own - i) << shift, found.n_equal - above};
        sync_block();
        found = shared_cut;
        known = ~0u << shift;
    }
    return found;
}

/* Each warp lists the chosen among one stretch of the rows. */
__global__ void __launch_bounds__(row_threads) pick_rows(LKS_IN_PLACE index_job job) {
    start_next_kernel();
    uint32_t row = job.first_row + blockIdx.x, count = job.n_candidates(row), lane = threadIdx.x % 32;
    await_earlier_kernels();
    if (count == 0)
        return;
    const float *scores = job.scores_of(row);
    cut found = find_cut(scores, count, job.op.n_chosen);
    uint32_t stretch = ceil_div(count, row_threads) * 32, first = threadIdx.x / 32 * stretch;
    uint32_t end = min(first + stretch, count), n_above = 0, n_equal = 0;
#pragma unroll 4
    for (uint32_t j = first + lane; j < end; j += 32) {
        uint32_t key = ordered_bits(scores[j]);
        n_above += key > found.key, n_equal += key == found.key;
    }
    n_above = shuffle(block_sum_before(n_above), 0);
    n_equal = shuffle(block_sum_before(n_equal), 0);
    uint32_t *chosen = job.op.chosen + (size_t)row * job.op.n_chosen, earlier_lanes = (1u << lane) - 1;
    for (uint32_t j = first + lane; j - lane < end; j += 32) {
        uint32_t key = j < end ? ordered_bits(scores[j]) : 0;
        uint32_t above = ballot(key > found.key);
        uint32_t equal = ballot(j < end && key == found.key);
        uint32_t equal_before = n_equal + __popc(equal & earlier_lanes);
        if (key > found.key || ((equal >> lane & 1) && equal_before < found.n_equal))
            chosen[n_above + __popc(above & earlier_lanes) + min(equal_before, found.n_equal)] = j;
        n_above += __popc(above), n_equal += __popc(equal);
    }
}

} // namespace

void choose_rows(lks_device *device, const lks_latent_form *form, const lks_indexer *indexer) {
    uint32_t n_rows = device->plan.n_rows, longest = device->limits.latent.most_indexed;
    if (indexer->n_heads > LKS_MAX_INDEX_HEADS || indexer->n_chosen == 0 ||
        device->plan.furthest_end / LKS_INDEXED_RATIO > longest)
        return refuse(device, "an indexer has more heads or rows than there is room for");
    bool may_be_replayed = n_rows <= graph_max_rows;
    uint32_t pitch = may_be_replayed ? longest : device->plan.furthest_end / LKS_INDEXED_RATIO;
    if (pitch <= indexer->n_chosen)
        return;
    index_job job = {current_state(device),
                     *form,
                     *indexer,
                     device->index_queries,
                     device->math.element_bytes == sizeof(uint16_t),
                     device->index_scores,
                     pitch,
                     0,
                     0};
    launch(device, prepare_queries, dim3(n_rows, may_be_replayed ? LKS_MAX_INDEX_HEADS / block_heads : 1),
           32 * block_heads, 0, job);
    auto turn_rows = (uint32_t)(index_score_room(device->limits) / pitch);
    for (; job.first_row < n_rows; job.first_row = job.end_row) {
        uint32_t count = min(turn_rows, n_rows - job.first_row);
        job.end_row = job.first_row + count;
        device->math.score_index_rows(device, job);
        launch(device, pick_rows, count, row_threads, 0, job);
    }
}

} // namespace lks

/* kernels/cuda/indexer.cu: scores a row's index rows, and picks the best. */
#include "kernels/cuda/latent.cuh"
#include "kernels/cuda/ops.cuh"

namespace lks {
namespace {

constexpr uint32_t block_heads = 8, score_warps = 4, head_tiles = LKS_MAX_INDEX_HEADS / 8;
constexpr uint32_t row_chunks = LKS_INDEX_DIM / 8, lane_chunks = row_chunks / 4;

struct index_job {
    sequence_state state;
    lks_latent_form form;
    lks_indexer op;
    uint4 *queries; /* [row][LKS_MAX_INDEX_HEADS][row_chunks], with zeros in the heads that are not there */
    float *scores;  /* [row - first_row][pitch] */
    uint32_t pitch, first_row, end_row;

    /* 0 for a row that sees them all. */
    __device__ uint32_t n_candidates(uint32_t row) const {
        uint32_t count = min((state.plan.rows[row].position + 1) / LKS_INDEXED_RATIO, pitch);
        return count > op.n_chosen ? count : 0;
    }
    __device__ float *scores_of(uint32_t row) const {
        return scores + (size_t)(row - first_row) * pitch;
    }
};

/* A warp takes every block_heads-th head of a row, from its own on. */
__global__ void __launch_bounds__(32 * block_heads) prepare_queries(const __grid_constant__ index_job job) {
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
        quad query = head < job.op.n_heads ? quad{{from[0], from[1], from[2], from[3]}} : quad{};
        query.turn(turns);
        if (job.form.rounds)
            query.round_as_index();
        reinterpret_cast<uint2 *>(job.queries + ((size_t)row * LKS_MAX_INDEX_HEADS + head) *
                                                    row_chunks)[lane] = query.halves();
    }
}

/* A page's index rows g and g + 8. Lane 4g + t holds chunks t, t + 4, ... of them, as it does of its queries:
 * an mma does not mind which columns it is given, if both sides agree. */
struct key_page {
    uint4 chunks[2][lane_chunks];

    __device__ __forceinline__ key_page(const index_job &job, uint32_t slot) {
        uint32_t lane = threadIdx.x % 32, width = lks_latent_width(job.form.rounds, LKS_INDEX_DIM);
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            const float *row = job.state.compressed_row(slot, job.op.page_offset, LKS_INDEXED_RATIO, width,
                                                        lane / 4 + 8 * half);
#pragma unroll
            for (uint32_t i = 0; i < lane_chunks; i++)
                chunks[half][i] = job.form.rounds ? reinterpret_cast<const uint4 *>(row)[4 * i + lane % 4]
                                                  : narrowed_chunk(row, 4 * i + lane % 4);
        }
    }
};

/* One row's queries, held by a warp. */
struct query_heads {
    uint4 chunks[head_tiles][lane_chunks];
    float weights[head_tiles][2];

    __device__ __forceinline__ query_heads(const index_job &job, uint32_t row) {
        uint32_t lane = threadIdx.x % 32;
        const uint4 *queries =
            job.queries + ((size_t)row * LKS_MAX_INDEX_HEADS + lane / 4) * row_chunks + lane % 4;
#pragma unroll
        for (uint32_t tile = 0; tile < head_tiles; tile++) {
#pragma unroll
            for (uint32_t i = 0; i < lane_chunks; i++)
                chunks[tile][i] = queries[8 * tile * row_chunks + 4 * i];
#pragma unroll
            for (uint32_t i = 0, head = 8 * tile + lane % 4 * 2; i < 2; i++, head++)
                weights[tile][i] =
                    head < job.op.n_heads ? row_of(job.op.weights, row)[head] * job.op.scale : 0.0f;
        }
    }

    /* Of index rows g and g + 8. */
    __device__ __forceinline__ float2 score(const key_page &keys) const {
        float2 total = {0.0f, 0.0f};
#pragma unroll
        for (uint32_t tile = 0; tile < head_tiles; tile++) {
            float dots[4] = {};
#pragma unroll
            for (uint32_t i = 0; i < lane_chunks; i++) {
                const uint4 &upper = keys.chunks[0][i], &lower = keys.chunks[1][i], &query = chunks[tile][i];
                mma(dots, {upper.x, lower.x, upper.y, lower.y}, query.x, query.y);
                mma(dots, {upper.z, lower.z, upper.w, lower.w}, query.z, query.w);
            }
#pragma unroll
            for (int i = 0; i < 2; i++) {
                total.x = fmaf(weights[tile][i], fmaxf(dots[i], 0.0f), total.x);
                total.y = fmaf(weights[tile][i], fmaxf(dots[2 + i], 0.0f), total.y);
            }
        }
#pragma unroll
        for (int distance = 1; distance < 4; distance *= 2) {
            total.x += __shfl_xor_sync(all_lanes, total.x, distance);
            total.y += __shfl_xor_sync(all_lanes, total.y, distance);
        }
        return total;
    }
};

/* A warp takes a row and every gridDim.y-th page. The warps of a block read the same pages, so they share
 * them through L1. */
__global__ void __launch_bounds__(32 * score_warps) score_rows(const __grid_constant__ index_job job) {
    start_next_kernel();
    uint32_t row = job.first_row + blockIdx.x * score_warps + threadIdx.x / 32, lane = threadIdx.x % 32;
    uint32_t count = row < job.end_row ? job.n_candidates(row) : 0,
             n_pages = ceil_div(count, index_page_rows);
    if (blockIdx.y >= n_pages)
        return await_earlier_kernels();
    const uint32_t *table = job.state.page_table(job.state.span_of(row));
    auto slot_of = [&](uint32_t page) { return table[page < n_pages ? page : blockIdx.y]; };
    uint32_t slot = slot_of(blockIdx.y), next_slot = slot_of(blockIdx.y + gridDim.y);
    await_earlier_kernels();
    key_page next(job, slot);
    query_heads heads(job, row);
    for (uint32_t page = blockIdx.y; page < n_pages; page += gridDim.y) {
        key_page keys = next;
        next = key_page(job, next_slot);
        next_slot = slot_of(page + 2 * gridDim.y);
        float2 scores = heads.score(keys);
        uint32_t j = page * index_page_rows + lane / 4 + lane % 2 * 8;
        if (lane % 4 < 2 && j < count)
            job.scores_of(row)[j] = lane % 2 ? scores.y : scores.x;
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
        __syncthreads();
#pragma unroll 4
        for (uint32_t j = threadIdx.x; j < count; j += row_threads)
            if (uint32_t key = ordered_bits(scores[j]); (key & known) == found.key)
                atomicAdd(&bins[key >> shift & (n_bins - 1)], 1);
        __syncthreads();
        uint32_t above = block_sum_before(bins[own] + bins[own - 1]);
        for (uint32_t i = 0; i < 2; above += bins[own - i++])
            if (above < found.n_equal && found.n_equal <= above + bins[own - i])
                shared_cut = {found.key | (own - i) << shift, found.n_equal - above};
        __syncthreads();
        found = shared_cut;
        known = ~0u << shift;
    }
    return found;
}

/* Each warp lists the chosen among one stretch of the rows. */
__global__ void __launch_bounds__(row_threads) pick_rows(const __grid_constant__ index_job job) {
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
    n_above = __shfl_sync(all_lanes, block_sum_before(n_above), 0);
    n_equal = __shfl_sync(all_lanes, block_sum_before(n_equal), 0);
    uint32_t *chosen = job.op.chosen + (size_t)row * job.op.n_chosen, earlier_lanes = (1u << lane) - 1;
    for (uint32_t j = first + lane; j - lane < end; j += 32) {
        uint32_t key = j < end ? ordered_bits(scores[j]) : 0;
        uint32_t above = __ballot_sync(all_lanes, key > found.key);
        uint32_t equal = __ballot_sync(all_lanes, j < end && key == found.key);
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
    index_job job = {current_state(device), *form, *indexer, reinterpret_cast<uint4 *>(device->index_queries),
                     device->index_scores,  pitch, 0,        0};
    launch(device, prepare_queries, dim3(n_rows, may_be_replayed ? LKS_MAX_INDEX_HEADS / block_heads : 1),
           32 * block_heads, 0, job);
    auto turn_rows = (uint32_t)(index_score_room(device->limits) / pitch);
    uint32_t wanted_warps = (may_be_replayed ? 8 : 64) * device->properties.multiProcessorCount;
    for (; job.first_row < n_rows; job.first_row = job.end_row) {
        uint32_t count = min(turn_rows, n_rows - job.first_row);
        job.end_row = job.first_row + count;
        launch(device, score_rows, dim3(ceil_div(count, score_warps), ceil_div(wanted_warps, count)),
               32 * min(count, score_warps), 0, job);
        launch(device, pick_rows, count, row_threads, 0, job);
    }
}

} // namespace lks

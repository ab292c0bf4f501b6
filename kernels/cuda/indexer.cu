/* kernels/cuda/indexer.cu: scores a row's index rows on tensor cores. */
#include "kernels/gpu/indexer.cuh"

#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/primitives.cuh"

namespace lks {
namespace {

constexpr uint32_t score_warps = 4, head_tiles = LKS_MAX_INDEX_HEADS / 8;
constexpr uint32_t row_chunks = LKS_INDEX_DIM / 8, lane_chunks = row_chunks / 4;

/* A page's index rows g and g + 8. Lane 4g + t holds chunks t, t + 4, ... of them, as it does of its queries:
 * an mma does not mind which columns it is given, if both sides agree. */
struct key_page {
    uint4 chunks[2][lane_chunks];

    __device__ __forceinline__ key_page(const index_job &job, uint8_t *page) {
        uint32_t lane = threadIdx.x % 32;
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            const float *row = job.index_row(page, lane / 4 + 8 * half);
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
        const uint4 *queries = static_cast<const uint4 *>(job.queries) +
                               ((size_t)row * LKS_MAX_INDEX_HEADS + lane / 4) * row_chunks + lane % 4;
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
            total.x += shuffle_xor(total.x, distance);
            total.y += shuffle_xor(total.y, distance);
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
    uint8_t *const *table = job.state.page_table(job.state.span_of(row));
    auto address_of = [&](uint32_t page) { return table[page < n_pages ? page : blockIdx.y]; };
    uint8_t *first_page = address_of(blockIdx.y), *next_page = address_of(blockIdx.y + gridDim.y);
    await_earlier_kernels();
    key_page next(job, first_page);
    query_heads heads(job, row);
    for (uint32_t page = blockIdx.y; page < n_pages; page += gridDim.y) {
        key_page keys = next;
        next = key_page(job, next_page);
        next_page = address_of(page + 2 * gridDim.y);
        float2 scores = heads.score(keys);
        uint32_t j = page * index_page_rows + lane / 4 + lane % 2 * 8;
        if (lane % 4 < 2 && j < count)
            job.scores_of(row)[j] = lane % 2 ? scores.y : scores.x;
    }
}

} // namespace

void score_index_rows(lks_device *device, const index_job &job) {
    uint32_t count = job.end_row - job.first_row;
    uint32_t wanted_warps =
        (device->plan.n_rows <= graph_max_rows ? 8 : 64) * device->properties.multiProcessorCount;
    launch(device, score_rows, dim3(ceil_div(count, score_warps), ceil_div(wanted_warps, count)),
           32 * min(count, score_warps), 0, job);
}

} // namespace lks

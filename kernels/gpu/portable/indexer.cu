/* kernels/gpu/portable/indexer.cu: scores a row's index rows. A block holds the row's queries, a warp takes a
 * few index rows at a time, and lane l has heads l and l + 32. */
#include "kernels/gpu/indexer.cuh"

#include "kernels/gpu/portable/ops.cuh"

namespace lks::portable {
namespace {

constexpr uint32_t warps = 4, warp_rows = 8, block_rows = warps * warp_rows, quads = LKS_INDEX_DIM / 4;

/* This lane's four columns. */
__device__ __forceinline__ float4 load_quad(const float *row, bool is_f16) {
    if (!is_f16)
        return reinterpret_cast<const float4 *>(row)[threadIdx.x % 32];
    uint2 halves = reinterpret_cast<const uint2 *>(row)[threadIdx.x % 32];
    return {widen_half(halves.x), widen_half(halves.x >> 16), widen_half(halves.y),
            widen_half(halves.y >> 16)};
}

__global__ void __launch_bounds__(32 * warps) score_rows(LKS_IN_PLACE index_job job) {
    static_assert(quads == 32 && LKS_MAX_INDEX_HEADS == 64 && index_page_rows % warp_rows == 0);
    __shared__ float4 queries[quads][LKS_MAX_INDEX_HEADS], all_keys[warps][warp_rows][quads];
    start_next_kernel();
    uint32_t row = job.first_row + blockIdx.x, count = job.n_candidates(row), lane = threadIdx.x % 32;
    await_earlier_kernels();
    if (blockIdx.y * block_rows >= count)
        return;
    constexpr uint32_t row_quads = quads * LKS_MAX_INDEX_HEADS;
#pragma unroll 8
    for (uint32_t i = threadIdx.x; i < row_quads; i += 32 * warps)
        queries[i / LKS_MAX_INDEX_HEADS][i % LKS_MAX_INDEX_HEADS] =
            static_cast<const float4 *>(job.queries)[(size_t)row * row_quads + i];
    auto weight_of = [&](uint32_t head) {
        return head < job.op.n_heads ? row_of(job.op.weights, row)[head] * job.op.scale : 0.0f;
    };
    float2 weights = {weight_of(lane), weight_of(32 + lane)};
    uint8_t *const *table = job.state.page_table(job.state.span_of(row));
    auto &keys = all_keys[threadIdx.x / 32];
    sync_block();

#pragma unroll 1
    for (uint32_t first = blockIdx.y * block_rows + threadIdx.x / 32 * warp_rows; first < count;
         first += gridDim.y * block_rows) {
        uint8_t *page = table[first / index_page_rows];
        float4 loaded[warp_rows];
#pragma unroll
        for (uint32_t k = 0; k < warp_rows; k++)
            loaded[k] = load_quad(job.index_row(page, min(first + k, count - 1)), job.form.rounds);
        sync_warp();
#pragma unroll
        for (uint32_t k = 0; k < warp_rows; k++)
            keys[k][lane] = loaded[k];
        sync_warp();
        float2 dots[warp_rows] = {};
#pragma unroll 2
        for (uint32_t i = 0; i < quads; i++) {
            float4 low = queries[i][lane], high = queries[i][32 + lane];
#pragma unroll
            for (uint32_t k = 0; k < warp_rows; k++)
                dots[k] = {add_products(dots[k].x, low, keys[k][i]),
                           add_products(dots[k].y, high, keys[k][i])};
        }
#pragma unroll
        for (uint32_t k = 0; k < warp_rows; k++) {
            float own =
                fmaf(weights.y, fmaxf(dots[k].y, 0.0f), fmaf(weights.x, fmaxf(dots[k].x, 0.0f), 0.0f));
            if (float score = warp_reduce(own, add{}); lane == k && first + k < count)
                job.scores_of(row)[first + k] = score;
        }
    }
}

} // namespace

void score_index_rows(lks_device *device, const index_job &job) {
    uint32_t count = job.end_row - job.first_row, wanted_blocks = 4 * device->properties.multiProcessorCount;
    launch(device, score_rows,
           dim3(count, min(ceil_div(wanted_blocks, count), ceil_div(job.pitch, block_rows))), 32 * warps, 0,
           job);
}

} // namespace lks::portable

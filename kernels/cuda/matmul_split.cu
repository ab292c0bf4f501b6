/* kernels/cuda/matmul_split.cu: the matmul on sm_90a for too few rows to fill the card with whole patches. A
 * block sums one segment of 128 weight rows, so it needs only that segment of x. A second kernel adds the
 * segments. */
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/patch.cuh"

namespace lks {
namespace {

constexpr uint32_t threads = 32 * (math_warps + 1), add_threads = 128;

struct split_plan {
    float *sums; /* [segment][row of x][padded weight row] */
    uint32_t ring_bytes;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr uint32_t max_stages = 8;

/* A stage has two halves of x, and then a tile for each warp. */
template <uint32_t XRows> struct split_block {
    static constexpr uint32_t half_bytes = XRows * 128;

    const matmul_job &job;
    uint32_t first_row = blockIdx.x * matrix_row_unit, first_x_row = blockIdx.z * XRows;
    matmul_part part = job.locate(first_row);
    uint32_t first_k = blockIdx.y * job.segment_tiles, n_k = min(job.segment_tiles, job.k_tiles - first_k);
    uint32_t filled_bytes = 2 * half_bytes + math_warps * part.tile_bytes;

    __device__ uint32_t stage_bytes() const {
        return round_up(filled_bytes, swizzle_alignment);
    }
    __device__ uint8_t *stage(const ring_place &at) const {
        return &aligned_space<uint8_t>() + at.stage * stage_bytes();
    }

    /* The first weights need not wait for the kernel that makes x. */
    __device__ __forceinline__ void copy(ring_place weights_at) const {
        ring_place x_at = weights_at;
        uint32_t early = min(n_k, weights_at.n_stages), next_x = 0;
#pragma unroll 1
        for (uint32_t k = 0; k < n_k; k++, weights_at.advance()) {
            weights_at.await_room();
            arrive_expecting(weights_at.filled(), filled_bytes);
            for (uint32_t warp = 0; warp < math_warps; warp += 2)
                copy_bulk_once(stage(weights_at) + 2 * half_bytes + warp * part.tile_bytes,
                               part.tiles +
                                   tile_index(first_row + warp * tile_rows, first_k + k, job.k_tiles) *
                                       part.tile_bytes,
                               2 * part.tile_bytes, weights_at.filled());
            if (k + 1 < early)
                continue;
            await_earlier_kernels();
#pragma unroll 1
            for (; next_x <= k; next_x++, x_at.advance())
                for (uint32_t half = 0; half < 2; half++)
                    copy_bulk(stage(x_at) + half * half_bytes,
                              half_of_x(job, part, first_x_row, first_k + next_x, half), half_bytes,
                              x_at.filled());
        }
    }

    template <class Tile>
    __device__ __forceinline__ void sum(float (&sums)[XRows / 8][4], ring_place at) const {
#pragma unroll 1
        for (uint32_t k = 0; k < n_k; k++, at.advance()) {
            at.await_filled();
#pragma unroll
            for (int half = 0; half < 2; half++) {
                Tile weights(stage(at) + 2 * half_bytes + threadIdx.x / 32 * Tile::bytes, threadIdx.x % 32);
                start_products<4>(sums, weights, 4 * half, shared_address(stage(at)), true);
                await_wgmmas<0>();
            }
            if (threadIdx.x % 32 == 0)
                arrive(at.drained());
        }
        pin_sums(sums);
    }

    __device__ __forceinline__ void store(float *all, const float (&sums)[XRows / 8][4]) const {
        uint32_t lane = threadIdx.x % 32, x_row = first_x_row + lane % 4 * 2;
        float *own = all + (blockIdx.y * job.x.rows + x_row) * job.padded_rows +
                     blockIdx.x * matrix_row_unit + threadIdx.x / 32 * tile_rows + lane / 4;
#pragma unroll
        for (uint32_t i = 0; i < XRows / 2; i++)
            store_if(x_row + i / 4 * 8 + i % 2 < job.x.rows,
                     own + (i / 4 * 8 + i % 2) * job.padded_rows + i / 2 % 2 * 8, sums[i / 4][i % 4]);
    }
};

#endif

template <uint32_t XRows>
__global__ void __launch_bounds__(threads, XRows <= 32 ? 3 : 2)
    sum_segments(split_plan plan, const __grid_constant__ matmul_job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ stage_barriers barriers[max_stages];
    start_next_kernel();
    split_block<XRows> block = {job};
    ring_place first(barriers, min(max_stages, plan.ring_bytes / block.stage_bytes()), 1, math_warps);
    __syncthreads();
    if (warp_index() == math_warps) {
        if (threadIdx.x % 32 == 0)
            block.copy(first);
        return;
    }
    float sums[XRows / 8][4] = {};
    await_earlier_kernels();
    with_tile_type(block.part.type,
                   [&](auto tag) { block.template sum<typename decltype(tag)::type>(sums, first); });
    block.store(plan.sums, sums);
#endif
}

/* A thread has all its loads in flight at once, which the branch in output_column::load would prevent. */
template <uint32_t Segments, uint32_t Rows>
__global__ void __launch_bounds__(add_threads, 8)
    add_segments(const float *sums, const __grid_constant__ matmul_job job) {
    start_next_kernel();
    uint32_t row = blockIdx.x * add_threads + threadIdx.x, first_x_row = blockIdx.y * Rows;
    sums += row;
    matmul_part part = job.locate(row);
    output_column column(job, part, row);
    await_earlier_kernels();
    output_column::inputs inputs[Rows];
    float values[Rows][Segments];
#pragma unroll
    for (uint32_t i = 0; i < Rows; i++) {
        uint32_t x_row = min(first_x_row + i, job.x.rows - 1);
#pragma unroll
        for (uint32_t s = 0; s < Segments; s++)
            values[i][s] = load_if(s < job.n_segments, sums + (s * job.x.rows + x_row) * job.padded_rows);
        inputs[i] = {job.x.scales[x_row],
                     load_if(column.y && job.accumulate, column.y + (size_t)x_row * job.y_cols)};
    }
    __syncwarp(); /* or ptxas would wait for some loads before it starts the others */
#pragma unroll
    for (uint32_t i = 0; i < Rows; i++) {
        float total = 0.0f;
#pragma unroll
        for (float value : values[i])
            total += value;
        column.store(job, first_x_row + i, total, inputs[i]);
    }
}

template <uint32_t Segments, uint32_t Rows> void launch_add(lks_device *device, const matmul_job &job) {
    launch(device, add_segments<Segments, Rows>,
           dim3(job.padded_rows / add_threads, ceil_div(job.x.rows, Rows)), add_threads, 0,
           device->segment_sums, job);
}

} // namespace

bool pays_to_split(const lks_device *device, const matmul_job &job) {
    uint32_t patches = job.padded_rows / matrix_row_unit * (job.x.padded_rows() / wide_tile_rows);
    size_t bytes = (size_t)job.n_segments * job.x.rows * job.padded_rows * sizeof(float);
    return bytes <= segment_sum_bytes && (job.x.rows <= wide_tile_rows / 2 ||
                                          (2 * patches <= (uint32_t)device->properties.multiProcessorCount &&
                                           2 * bytes <= (size_t)device->properties.l2CacheSize));
}

void matmul_split(lks_device *device, const matmul_job &job) {
    uint32_t x_rows = job.x.rows <= 32 ? 32 : 64;
    dim3 grid(job.padded_rows / matrix_row_unit, job.n_segments, ceil_div(job.x.rows, x_rows));
    uint32_t stage_bytes = round_up(x_rows * 256 + math_warps * job.widest_tile, swizzle_alignment);
    uint32_t sharers =
        min(x_rows == 32 ? 3u : 2u,
            ceil_div(grid.x * grid.y * grid.z, (uint32_t)device->properties.multiProcessorCount));
    /* Each block also has its barriers, its alignment and what the driver keeps. */
    uint32_t share =
        (uint32_t)device->properties.sharedMemPerMultiprocessor / sharers - 3 * swizzle_alignment;
    split_plan plan = {device->segment_sums, max(share, 2 * stage_bytes)};
    launch(device, x_rows == 32 ? sum_segments<32> : sum_segments<64>, grid, threads,
           plan.ring_bytes + swizzle_alignment, plan, job);
    (job.n_segments <= 2 ? launch_add<2, 8> : launch_add<max_segments, 4>)(device, job);
}

} // namespace lks

/* kernels/cuda/matmul_streaming.cu: the matmul for up to 16 rows on sm_90a, with one block on each SM. A warp
 * sums one segment of a strip of 32 weight rows. */
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/stage_ring.cuh"

namespace lks {
namespace {

using namespace streaming;

constexpr uint32_t sum_pitch = strip_rows + 4; /* spreads a fragment's stores over the banks */
constexpr uint32_t most_bytes = 225 * 1024;
/* Fewer than 8 bits take longer to widen than to fetch, and fetching further ahead only delays the small
 * kernel that runs meanwhile. */
constexpr uint32_t narrow_weight_bytes = 96 * 1024, byte_tile_bytes = tile_rows * tile_cols;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr uint32_t summing_barrier = 1;

template <class Tile, int Blocks>
__device__ __forceinline__ void sum_segment(float (&sums)[2][Blocks][4], stage_ring &ring, uint32_t x_rows,
                                            uint32_t n_k) {
    uint32_t lane = threadIdx.x % 32, x_at[Blocks];
    /* Lanes past the last row repeat it; their sums are never stored. */
#pragma unroll
    for (int block = 0; block < Blocks; block++) {
        x_at[block] = 64 * min(8 * block + lane / 4, x_rows - 1) + lane % 4 * 16;
        asm volatile("" : "+r"(x_at[block]), "+r"(lane)); /* or every turn would work them out again */
    }
#pragma unroll 1
    for (; n_k > 0; n_k--) {
        const uint8_t *slot = ring.weights(), *x = ring.x();
        ring.await_filled();
        Tile tiles[2] = {{slot, lane}, {slot + Tile::bytes, lane}};
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            uint4 b[Blocks];
#pragma unroll
            for (int block = 0; block < Blocks; block++)
                b[block] = *reinterpret_cast<const uint4 *>(x + x_at[block] + 64 * quarter * x_rows);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint32_t a[4];
                tiles[i % 2].widen(2 * quarter + i / 2, a);
#pragma unroll
                for (int block = 0; block < Blocks; block++)
                    mma(sums[i % 2][block], a, i / 2 ? b[block].z : b[block].x,
                        i / 2 ? b[block].w : b[block].y);
            }
        }
        ring.release();
    }
}

template <int Blocks>
__device__ __forceinline__ void publish_sums(float *to, const float (&sums)[2][Blocks][4], uint32_t x_rows) {
    uint32_t lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 8 * Blocks; i++) {
        uint32_t x_row = i / 8 * 8 + lane % 4 * 2 + i % 2;
        if (x_row < x_rows)
            to[x_row * sum_pitch + i / 2 % 4 * 8 + lane / 4] = sums[i / 4 % 2][i / 8][i % 4];
    }
}

/* A strip's warps share out the rows of x. What they can load before the sums begin, they do. */
template <int Blocks> struct output_share {
    const matmul_job &job;
    output_column column;
    uint32_t first_x_row;
    float x_scale; /* of the row with this lane's number */
    float before[Blocks];

    __device__ __forceinline__ void load() {
        x_scale = job.x.scales[min(threadIdx.x % 32, job.x.rows - 1)];
#pragma unroll
        for (int i = 0; i < Blocks; i++)
            before[i] = column.before(job, first_x_row + i * job.n_segments);
    }

    __device__ __forceinline__ void add_and_store(const float *sums) const {
        uint32_t x_row = first_x_row;
#pragma unroll
        for (int i = 0; i < Blocks; i++, x_row += job.n_segments)
            if (x_row < job.x.rows)
                store_row(sums, x_row, before[i]);
#pragma unroll 1
        for (; x_row < job.x.rows; x_row += job.n_segments)
            store_row(sums, x_row, column.before(job, x_row));
    }

    __device__ __forceinline__ void store_row(const float *sums, uint32_t x_row, float earlier) const {
        const float *own = sums + x_row * sum_pitch + threadIdx.x % 32;
        float total = 0.0f;
#pragma unroll
        for (uint32_t s = 0; s < max_segments; s++) {
            if (s == 2 && job.n_segments <= 2) /* which leaves each warp the most rows */
                break;
            total += s < job.n_segments ? own[s * job.x.rows * sum_pitch] : 0.0f;
        }
        column.store(job, x_row, total, {shuffle(x_scale, x_row), earlier});
    }
};

/* A warp that has no strip in this round, or a short segment, still lets the stages pass. */
template <int Blocks>
__device__ __forceinline__ void multiply_round(const matmul_job &job, const block_plan &plan, const role &own,
                                               stage_ring &ring, uint32_t first_strip) {
    uint32_t members = min(plan.members, own.end_strip - first_strip),
             n_k = own.member < members ? own.n_k : 0;
    uint32_t first_row = (first_strip + min(own.member, members - 1)) * strip_rows;
    matmul_part part = job.locate(first_row);
    output_share<Blocks> output = {
        job, {job, part, first_row + threadIdx.x % 32}, n_k ? own.segment : job.x.rows};
    float sums[2][Blocks][4] = {};
    await_earlier_kernels();
    output.load();
    with_tile_type(part.type,
                   [&](auto tag) { sum_segment<typename decltype(tag)::type>(sums, ring, job.x.rows, n_k); });
#pragma unroll 1
    for (uint32_t k = n_k; k < job.segment_tiles; k++)
        ring.await_filled(), ring.release();

    auto sums_of = [&](uint32_t warp) {
        return reinterpret_cast<float *>(dynamic_shared()) + warp * job.x.rows * sum_pitch;
    };
    sync_warps(summing_barrier, own.n_warps);
    publish_sums(sums_of(own.warp), sums, job.x.rows);
    sync_warps(summing_barrier, own.n_warps);
    output.add_and_store(sums_of(own.warp - own.segment));
}

#endif

/* Blocks counts the groups of 8 rows of x. Its 96 registers let the small kernel that comes next wait on the
 * same SM. */
template <int Blocks>
__global__ void __launch_bounds__(32 * (max_warps + filling_warps), 1)
    multiply(const __grid_constant__ block_plan plan, const __grid_constant__ matmul_job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ stage_barriers barriers[max_stages];
    start_next_kernel();
    uint32_t warp = warp_index(), n_warps = plan.members * job.n_segments;
    role own(job, plan, warp < n_warps ? warp : threadIdx.x % 32);
    stage_ring ring(job, plan, own, barriers);
    __syncthreads();
    if (warp == n_warps && own.warp < n_warps)
        stream_weights(job, plan, own, ring);
    if (warp > n_warps && own.warp < job.n_segments)
        stream_x(job, plan, own, ring);
    if (warp >= n_warps)
        return;
#pragma unroll 1
    for (uint32_t strip = own.first_strip; strip < own.end_strip; strip += plan.members) {
        if (strip > own.first_strip)
            sync_warps(summing_barrier, own.n_warps);
        multiply_round<Blocks>(job, plan, own, ring, strip);
    }
#endif
}

} // namespace

void matmul_streaming(lks_device *device, const matmul_job &job) {
    block_plan plan = {.n_strips = job.padded_rows / strip_rows};
    plan.block_strips = ceil_div(plan.n_strips, (uint32_t)device->properties.multiProcessorCount);
    plan.x_tile_bytes = job.x.rows * tile_cols * sizeof(__half);
    uint32_t blocks = ceil_div(plan.n_strips, plan.block_strips),
             x_bytes = job.n_segments * plan.x_tile_bytes;
    uint32_t slot_bytes = 2 * job.widest_tile, sum_bytes = job.x.rows * sum_pitch * sizeof(float);

    /* For two stages. The strips of a grouped matmul have different columns of x. */
    auto most_members = [&](uint32_t warp_bytes) {
        return job.is_grouped()
                   ? 1
                   : max(1u, min(max_warps, (most_bytes - 2 * x_bytes) / warp_bytes) / job.n_segments);
    };
    /* The sums of a lone round pass through the stages that it has finished with. */
    bool is_one_round = plan.block_strips <= most_members(2 * slot_bytes);
    uint32_t rounds =
        is_one_round ? 1 : ceil_div(plan.block_strips, most_members(2 * slot_bytes + sum_bytes));
    plan.members = ceil_div(plan.block_strips, rounds);
    uint32_t warps = plan.members * job.n_segments, weight_bytes = warps * slot_bytes;
    plan.ring_at = is_one_round ? 0 : round_up(warps * sum_bytes, 128u);
    uint32_t stages = min(rounds * job.segment_tiles, (most_bytes - plan.ring_at) / (x_bytes + weight_bytes));
    if (job.widest_tile < (int)byte_tile_bytes)
        stages = min(stages, max(2u, narrow_weight_bytes / weight_bytes));
    plan.ring_bytes = stages * (x_bytes + weight_bytes);
    size_t bytes = max(plan.ring_at + plan.ring_bytes, warps * sum_bytes);
    launch(device, job.x.rows <= 8 ? multiply<1> : multiply<2>, blocks, 32 * (warps + filling_warps),
           max(bytes, spreading_bytes(device, blocks)), plan, job);
}

} // namespace lks

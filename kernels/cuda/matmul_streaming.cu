/* kernels/cuda/matmul_streaming.cu: the matmul for up to 16 rows on sm_90a, with one block on each SM. A warp
 * sums one segment of a strip of 32 weight rows. */
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/weight_stream.cuh"

namespace lks {
namespace {

using namespace streaming;

constexpr uint32_t sum_pitch = strip_rows + 4;                /* spreads a fragment's stores over the banks */
constexpr uint32_t x_tile_bytes = tile_cols * sizeof(__half); /* for each row */
constexpr uint32_t x_stages = 3;
constexpr uint32_t usual_ring_bytes = 160 * 1024, most_bytes = 225 * 1024, usual_x_bytes = 24 * 1024;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr uint32_t summing_barrier = 1; /* the segments' follow it */

/* The warps that sum one segment bring its x through shared memory together, a window at a time. The copy
 * engine would queue it behind the weights. */
class operand_ring {
  public:
    __device__ __forceinline__ operand_ring(const operand &x, const block_plan &plan, const role &own,
                                            uint32_t first_tile, uint32_t members)
        : window_bytes(plan.window_bytes), members(members),
          own_at(16 * (32 * own.member + threadIdx.x % 32)), barrier(summing_barrier + 1 + own.segment),
          left(own.n_k * x.rows * x_tile_bytes),
          memory(dynamic_shared() + own.segment * plan.n_windows * window_bytes),
          next(reinterpret_cast<const uint8_t *>(x.values) + first_tile * x.rows * x_tile_bytes) {}

    __device__ __forceinline__ void start() {
#pragma unroll
        for (uint32_t i = 0; i < x_stages - 1; i++)
            fetch();
    }

    __device__ __forceinline__ const uint4 *take() {
        await_copies<x_stages - 2>();
        sync_warps(barrier, members);
        fetch();
        return reinterpret_cast<const uint4 *>(memory + stage * window_bytes);
    }

  private:
    uint32_t window_bytes, members, own_at, barrier, left, stage = 0;
    uint8_t *memory;
    const uint8_t *next;

    __device__ __forceinline__ void fetch() {
        uint32_t bytes = min(left, window_bytes), to = shared_address(memory) + stage * window_bytes;
#pragma unroll 1
        for (uint32_t first = own_at; first < bytes; first += 8 * 512 * members)
#pragma unroll
            for (uint32_t i = 0, at = first; i < 8; i++, at += 512 * members)
                if (at < bytes)
                    copy_16(to + at, next + at);
        commit_copies();
        next += bytes, left -= bytes, stage = stage + 1 == x_stages ? 0 : stage + 1;
    }
};

template <class Tile, int Blocks>
__device__ __forceinline__ void sum_window(float (&sums)[2][Blocks][4], weight_ring &weights, const uint4 *x,
                                           uint32_t x_rows, uint32_t n_k) {
    uint32_t lane = threadIdx.x % 32;
#pragma unroll 1
    for (; n_k > 0; n_k--, x += 16 * x_rows) {
        const uint8_t *slot = weights.take();
        Tile tiles[2] = {{slot, lane}, {slot + Tile::bytes, lane}};
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            /* Lanes past the last row repeat it; their sums are never stored. */
            uint4 b[Blocks];
#pragma unroll
            for (int block = 0; block < Blocks; block++)
                b[block] = x[4 * (quarter * x_rows + min(8 * block + lane / 4, x_rows - 1)) + lane % 4];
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
        weights.release();
    }
}

/* The sums pass through the memory that x has left. */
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

/* A strip's warps share out the rows of x, and take Blocks of them at a time. */
template <int Blocks> struct output_share {
    const matmul_job &job;
    output_column column;
    uint32_t first_x_row;
    output_column::inputs inputs[Blocks];

    __device__ __forceinline__ void load() {
#pragma unroll
        for (int i = 0; i < Blocks; i++)
            inputs[i] = column.load(job, first_x_row + i * job.n_segments);
    }

    __device__ __forceinline__ void add_and_store(const float *sums) {
        while (first_x_row < job.x.rows) {
            output_share now = *this;
            first_x_row += Blocks * job.n_segments;
            load();
#pragma unroll
            for (int i = 0; i < Blocks; i++) {
                uint32_t x_row = now.first_x_row + i * job.n_segments;
                const float *own = sums + min(x_row, job.x.rows - 1) * sum_pitch + threadIdx.x % 32;
                float total = 0.0f;
#pragma unroll
                for (uint32_t s = 0; s < max_segments; s++)
                    total += s < job.n_segments ? own[s * job.x.rows * sum_pitch] : 0.0f;
                column.store(job, x_row, total, now.inputs[i]);
            }
        }
    }
};

/* A warp that has no strip in this round, or a short segment, still lets the stages pass. */
template <int Blocks>
__device__ __forceinline__ void multiply_round(const matmul_job &job, const block_plan &plan, const role &own,
                                               weight_ring &weights, uint32_t first_strip) {
    uint32_t members = min(plan.members, own.end_strip - first_strip),
             n_k = own.member < members ? own.n_k : 0;
    uint32_t first_row = (first_strip + min(own.member, members - 1)) * strip_rows;
    matmul_part part = job.locate(first_row);
    output_share<Blocks> output = {
        job, {job, part, first_row + threadIdx.x % 32}, n_k ? own.segment : job.x.rows};
    operand_ring operands(job.x, plan, own, part.first_x_tile + own.first_k, members);
    float sums[2][Blocks][4] = {};
    await_earlier_kernels();
    if (n_k > 0)
        operands.start();
    output.load();
#pragma unroll 1
    for (uint32_t k = 0; k < n_k; k += plan.window_tiles) {
        const uint4 *x = operands.take();
        with_tile_type(part.type, [&](auto tag) {
            sum_window<typename decltype(tag)::type>(sums, weights, x, job.x.rows,
                                                     min(plan.window_tiles, n_k - k));
        });
    }
#pragma unroll 1
    for (uint32_t k = n_k; k < job.segment_tiles; k++)
        weights.take(), weights.release();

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
__global__ void __launch_bounds__(32 * (max_warps + 1), 1)
    multiply(const __grid_constant__ block_plan plan, const __grid_constant__ matmul_job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ stage_barriers barriers[max_stages];
    start_next_kernel();
    uint32_t warp = warp_index();
    bool copies = warp == blockDim.x / 32 - 1;
    role own(job, plan, copies ? threadIdx.x % 32 : warp);
    weight_ring weights(plan, own, find_slot_bytes(job, own), barriers);
    __syncthreads();
    if (copies) {
        if (own.warp < own.n_warps)
            stream_weights(job, plan, own, weights);
        return;
    }
#pragma unroll 1
    for (uint32_t strip = own.first_strip; strip < own.end_strip; strip += plan.members) {
        if (strip > own.first_strip)
            sync_warps(summing_barrier, own.n_warps);
        multiply_round<Blocks>(job, plan, own, weights, strip);
    }
#endif
}

} // namespace

void matmul_streaming(lks_device *device, const matmul_job &job) {
    block_plan plan = {.n_strips = job.padded_rows / strip_rows};
    plan.block_strips = ceil_div(plan.n_strips, (uint32_t)device->properties.multiProcessorCount);
    uint32_t blocks = ceil_div(plan.n_strips, plan.block_strips), x_step = job.x.rows * x_tile_bytes;
    plan.window_tiles = min(job.segment_tiles, max(1u, usual_x_bytes / (job.n_segments * x_step)));
    plan.window_bytes = plan.window_tiles * x_step;
    plan.n_windows = min(x_stages, ceil_div(job.segment_tiles, plan.window_tiles));
    uint32_t x_bytes = job.n_segments * plan.n_windows * plan.window_bytes;
    uint32_t slot_bytes = 2 * job.widest_tile, sum_bytes = job.x.rows * sum_pitch * sizeof(float);

    uint32_t room = min(
        max_warps, min((most_bytes - x_bytes) / (2 * slot_bytes), most_bytes / (2 * slot_bytes + sum_bytes)));
    /* The strips of a grouped matmul have different columns of x. */
    uint32_t rounds = ceil_div(plan.block_strips, job.is_grouped() ? 1 : max(1u, room / job.n_segments));
    plan.members = ceil_div(plan.block_strips, rounds);
    uint32_t warps = plan.members * job.n_segments, stage_bytes = warps * slot_bytes;
    uint32_t steps = rounds * job.segment_tiles;
    plan.ring_at = round_up(max(x_bytes, warps * sum_bytes), 128u);
    plan.ring_bytes =
        min(min(steps * stage_bytes, max(usual_ring_bytes, 2 * stage_bytes)), most_bytes - plan.ring_at);
    launch(device, job.x.rows <= 8 ? multiply<1> : multiply<2>, blocks, 32 * (warps + 1),
           max((size_t)plan.ring_at + plan.ring_bytes, spreading_bytes(device, blocks)), plan, job);
}

} // namespace lks

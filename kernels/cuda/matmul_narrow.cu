/* kernels/cuda/matmul_narrow.cu: the matmul for up to 32 rows, which is bound by reading the weights.
 * A warp takes one segment of 32 weight rows and streams it through its own ring in shared memory. The ring
 * is filled before the previous kernel has ended. */
#include "kernels/cuda/matmul.cuh"

namespace lks {
namespace {

constexpr uint32_t warps = 8, warp_rows = 2 * tile_rows, ring_bytes = 12288;
constexpr uint32_t sum_pitch = warp_rows + 4; /* spreads a fragment's stores over the banks */

/* Blocks counts the groups of 8 rows of x. */
template <class Tile, int Blocks>
__device__ __forceinline__ void sum_segment(float (&sums)[2][Blocks][4], const operand &x,
                                            const uint8_t *tiles, uint32_t first_k, uint32_t n_k,
                                            uint8_t *ring) {
    constexpr int slots = ring_bytes / Tile::bytes;
    uint32_t lane = threadIdx.x % 32, to_fetch = 2 * n_k;
    auto fetch = [&](uint32_t slot) {
        if (to_fetch > 0) {
            copy_block<Tile::bytes, 32>(shared_address(ring) + slot * Tile::bytes, tiles, lane);
            tiles += Tile::bytes;
            to_fetch--;
        }
        commit_copies();
    };
#pragma unroll 1
    for (int slot = 0; slot < slots; slot++)
        fetch(slot);
    await_earlier_kernels();

    /* Lanes past the last row repeat it; their sums are never stored. */
    const uint4 *fragments = reinterpret_cast<const uint4 *>(x.values);
    uint32_t lane_at[Blocks], stride = 4 * x.rows;
    uint4 b[4][Blocks];
    auto load_b = [&](uint32_t k, int quarter) {
#pragma unroll
        for (int block = 0; block < Blocks; block++)
            b[quarter][block] = fragments[(4 * k + quarter) * stride + lane_at[block]];
    };
#pragma unroll
    for (int block = 0; block < Blocks; block++)
        lane_at[block] = 4 * min(8 * block + lane / 4, x.rows - 1) + lane % 4;
    if (n_k == 0)
        return;
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++)
        load_b(first_k, quarter);

    uint32_t slot = 0;
#pragma unroll 1
    for (uint32_t k = first_k; k < first_k + n_k; k++) {
        uint32_t second = slot + 1 == slots ? 0 : slot + 1;
        await_copies<slots - 2>();
        __syncwarp();
        Tile weights[2] = {{ring + slot * Tile::bytes, lane}, {ring + second * Tile::bytes, lane}};
        __syncwarp();
        fetch(slot);
        fetch(second);
        slot = second + 1 == slots ? 0 : second + 1;
#pragma unroll
        for (int f = 0; f < tile_fragments; f++) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                uint32_t a[4];
                weights[half].widen(f, a);
#pragma unroll
                for (int block = 0; block < Blocks; block++) {
                    const uint4 &both = b[f / 2][block];
                    mma(sums[half][block], a, f % 2 ? both.z : both.x, f % 2 ? both.w : both.y);
                }
            }
            if (f % 2)
                load_b(min(k + 1, first_k + n_k - 1), f / 2);
        }
    }
}

template <int Blocks>
__global__ void __launch_bounds__(32 * warps, Blocks <= 2 ? 2 : 1)
    multiply(const __grid_constant__ matmul_job job) {
    extern __shared__ __align__(16) uint8_t rings[];
    start_next_kernel();
    uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    uint32_t groups = warps / job.n_segments, group = warp / job.n_segments, segment = warp % job.n_segments;
    uint32_t first_row = (blockIdx.x * groups + group) * warp_rows;
    matmul_part part = job.locate(first_row);
    output_column column(job, part, first_row + lane);
    uint32_t first_k = min(segment * job.segment_tiles, job.k_tiles);

    float sums[2][Blocks][4] = {};
    with_tile_type(part.type, [&](auto tag) {
        using Tile = typename decltype(tag)::type;
        sum_segment<Tile>(sums, job.x, part.tiles + tile_index(first_row, first_k, job.k_tiles) * Tile::bytes,
                          first_k, min(job.segment_tiles, job.k_tiles - first_k), rings + warp * ring_bytes);
    });

    /* The drained rings now carry the sums. The warps of a group share out the rows of x. */
    auto sums_of = [&](uint32_t owner) { return reinterpret_cast<float *>(rings + owner * ring_bytes); };
    output_column::inputs in = column.load(job, segment);
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
        for (int block = 0; block < Blocks; block++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums_of(
                    warp)[(8 * block + lane % 4 * 2 + i % 2) * sum_pitch + 16 * half + i / 2 * 8 + lane / 4] =
                    sums[half][block][i];
    __syncthreads();
    for (uint32_t x_row = segment; x_row < job.x.rows; x_row += job.n_segments) {
        output_column::inputs next = column.load(job, x_row + job.n_segments);
        float total = 0.0f;
        for (uint32_t s = 0; s < job.n_segments; s++)
            total += sums_of(group * job.n_segments + s)[x_row * sum_pitch + lane];
        column.store(job, x_row, total, in);
        in = next;
    }
}

} // namespace

void matmul_narrow(lks_device *device, const matmul_job &job) {
    static_assert(narrow_max_rows == 32 && narrow_max_rows * sum_pitch * sizeof(float) <= ring_bytes);
    auto kernel = job.x.rows <= 8 ? multiply<1> : job.x.rows <= 16 ? multiply<2> : multiply<4>;
    uint32_t block_rows = warps / job.n_segments * warp_rows;
    launch(device, kernel, job.padded_rows / block_rows, 32 * warps, warps * ring_bytes, job);
}

} // namespace lks

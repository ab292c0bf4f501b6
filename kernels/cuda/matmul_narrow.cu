/* kernels/cuda/matmul_narrow.cu: the matmul for up to 32 rows, which is bound by reading the weights.
 * A block takes 32 weight rows, and each of its warps one segment. A warp's ring is filled
 * before the previous kernel has ended. */
#include "kernels/cuda/matmul.cuh"
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/tile_ring.cuh"

namespace lks {
namespace {

constexpr uint32_t block_rows = 2 * tile_rows;
constexpr uint32_t sum_pitch = block_rows + 4; /* spreads a fragment's stores over the banks */

/* Blocks counts the groups of 8 rows of x. */
template <class Ring, int Blocks>
__device__ __forceinline__ void sum_segment(float (&sums)[2][Blocks][4], const operand &x, Ring ring,
                                            uint32_t first_k, uint32_t n_k) {
    uint32_t lane = threadIdx.x % 32;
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
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++)
        load_b(first_k, quarter);

#pragma unroll 1
    for (uint32_t k = first_k; k < first_k + n_k; k++) {
        auto weights = ring.take();
#pragma unroll
        for (int f = 0; f < tile_fragments; f++) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                uint32_t a[4];
                weights.tiles[half].widen(f, a);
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
__global__ void __launch_bounds__(32 * max_segments, Blocks <= 2 ? 2 : 1)
    multiply(const __grid_constant__ matmul_job job) {
    extern __shared__ __align__(16) uint8_t rings[];
    uint32_t segment = warp_index(), lane = threadIdx.x % 32;
    uint32_t first_row = blockIdx.x * block_rows;
    matmul_part part = job.locate(first_row);
    output_column column(job, part, first_row + lane);
    uint32_t first_k = segment * job.segment_tiles;
    uint32_t n_k = min(job.segment_tiles, job.k_tiles - first_k);

    float sums[2][Blocks][4] = {};
    with_tile_type(part.type, [&](auto tag) {
        using Tile = typename decltype(tag)::type;
        tile_ring<Tile> ring(rings + segment * ring_bytes,
                             part.tiles + tile_index(first_row, first_k, job.k_tiles) * Tile::bytes, 2 * n_k);
        sum_segment(sums, job.x, ring, part.first_x_tile + first_k, n_k);
    });

    /* Any sooner, the next matmul would compete with this one for memory. */
    start_next_kernel();

    /* The drained rings now carry the sums. The warps share out the rows of x. */
    auto sums_of = [&](uint32_t owner) { return reinterpret_cast<float *>(rings + owner * ring_bytes); };
    output_column::inputs in = column.load(job, segment);
    float *own = sums_of(segment) + lane % 4 * 2 * sum_pitch + lane / 4;
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
        for (int block = 0; block < Blocks; block++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                own[(8 * block + i % 2) * sum_pitch + 16 * half + i / 2 * 8] = sums[half][block][i];
    __syncthreads();
    for (uint32_t x_row = segment; x_row < job.x.rows; x_row += job.n_segments) {
        output_column::inputs next = column.load(job, x_row + job.n_segments);
        float total = 0.0f;
        for (uint32_t s = 0; s < job.n_segments; s++)
            total += sums_of(s)[x_row * sum_pitch + lane];
        column.store(job, x_row, total, in);
        in = next;
    }
}

} // namespace

void matmul_narrow(lks_device *device, const matmul_job &job) {
    static_assert(narrow_max_rows == 32 && narrow_max_rows * sum_pitch * sizeof(float) <= ring_bytes);
    auto kernel = job.x.rows <= 8 ? multiply<1> : job.x.rows <= 16 ? multiply<2> : multiply<4>;
    uint32_t blocks = job.padded_rows / block_rows;
    launch(device, kernel, blocks, 32 * job.n_segments,
           max((size_t)job.n_segments * ring_bytes, spreading_bytes(device, blocks)), job);
}

} // namespace lks

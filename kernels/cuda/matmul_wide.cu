/* kernels/cuda/matmul_wide.cu: the matmul for many rows on cards without wgmma. A block takes 128 weight rows
 * and 64 rows of x, a warp 32 of those weight rows, and walks the segments in turn. */
#include "kernels/cuda/matmul.cuh"

namespace lks {
namespace {

constexpr uint32_t warps = 4, threads = 32 * warps, x_rows = 64, x_blocks = x_rows / 8, stages = 2;
constexpr uint32_t x_half_bytes = x_rows * 128; /* 64 columns */

__host__ __device__ constexpr uint32_t stage_bytes(uint32_t tile_bytes) {
    return 2 * x_half_bytes + 2 * warps * tile_bytes;
}

using warp_sums = float[2][x_blocks][4];

template <class Tile> __device__ __forceinline__ void multiply_stage(warp_sums &sums, const uint8_t *stage) {
    uint32_t lane = threadIdx.x % 32;
    const uint8_t *own = stage + 2 * x_half_bytes + threadIdx.x / 32 * 2 * Tile::bytes;
    Tile weights[2] = {{own, lane}, {own + Tile::bytes, lane}};
    uint32_t x_row = shared_address(stage) + (lane / 16 * 8 + lane % 8) * 128;
#pragma unroll
    for (int f = 0; f < tile_fragments; f++) {
        uint32_t a[2][4], chunk = (f % 4 * 2 + lane / 8 % 2) ^ lane % 8;
        weights[0].widen(f, a[0]);
        weights[1].widen(f, a[1]);
#pragma unroll
        for (int block = 0; block < x_blocks; block += 2) {
            uint32_t b[4];
            load_matrices(b, x_row + f / 4 * x_half_bytes + block * 8 * 128 + chunk * 16);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                mma(sums[half][block], a[half], b[0], b[1]);
                mma(sums[half][block + 1], a[half], b[2], b[3]);
            }
        }
    }
}

template <class Tile>
__device__ __forceinline__ void sum_segments(warp_sums &totals, const matmul_job &job, const uint8_t *tiles,
                                             uint32_t first_x_tile, uint8_t *shared) {
    auto stage = [&](uint32_t k) { return shared + k % stages * stage_bytes(Tile::bytes); };
    auto fetch = [&](uint32_t k) {
        uint32_t to = shared_address(stage(k));
#pragma unroll
        for (int half = 0; half < 2; half++)
            copy_block<x_half_bytes, threads>(
                to + half * x_half_bytes,
                job.x.values + job.x.index(blockIdx.x * x_rows, (first_x_tile + k) * tile_cols + 64 * half),
                threadIdx.x);
        copy_block<2 * Tile::bytes, 32>(to + 2 * x_half_bytes + threadIdx.x / 32 * 2 * Tile::bytes,
                                        tiles + (size_t)k * 2 * Tile::bytes, threadIdx.x % 32);
        commit_copies();
    };
    fetch(0);
    for (uint32_t first = 0; first < job.k_tiles; first += job.segment_tiles) {
        warp_sums sums = {};
#pragma unroll 1
        for (uint32_t k = first; k < min(first + job.segment_tiles, job.k_tiles); k++) {
            await_copies<0>();
            __syncthreads();
            if (k + 1 < job.k_tiles)
                fetch(k + 1);
            multiply_stage<Tile>(sums, stage(k));
        }
#pragma unroll
        for (int i = 0; i < 2 * x_blocks * 4; i++)
            totals[i / 32][i / 4 % 8][i % 4] += sums[i / 32][i / 4 % 8][i % 4];
    }
}

/* Writes a warp's mma sums for 16 weight rows and 8 * Blocks rows of x. */
template <int Blocks>
__device__ __forceinline__ void store_sums(const matmul_job &job, const matmul_part &part, uint32_t first_row,
                                           uint32_t first_x_row, const float (&sums)[Blocks][4]) {
    uint32_t lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        output_column column(job, part, first_row + lane / 4 + 8 * half);
        output_column::inputs in[2 * Blocks];
        auto x_row = [&](int i) { return first_x_row + i / 2 * 8 + lane % 4 * 2 + i % 2; };
#pragma unroll
        for (int i = 0; i < 2 * Blocks; i++)
            in[i] = column.load(job, x_row(i));
#pragma unroll
        for (int i = 0; i < 2 * Blocks; i++)
            column.store(job, x_row(i), sums[i / 2][2 * half + i % 2], in[i]);
    }
}

__global__ void __launch_bounds__(threads) multiply(const __grid_constant__ matmul_job job) {
    extern __shared__ __align__(128) uint8_t shared[];
    await_earlier_kernels();
    uint32_t first_row = blockIdx.y * matrix_row_unit + threadIdx.x / 32 * 2 * tile_rows;
    matmul_part part = job.locate(first_row);
    warp_sums totals = {};
    with_tile_type(part.type, [&](auto tag) {
        using Tile = typename decltype(tag)::type;
        sum_segments<Tile>(totals, job, part.tiles + tile_index(first_row, 0, job.k_tiles) * Tile::bytes,
                           part.first_x_tile, shared);
    });
    store_sums(job, part, first_row, blockIdx.x * x_rows, totals[0]);
    store_sums(job, part, first_row + tile_rows, blockIdx.x * x_rows, totals[1]);
}

} // namespace

void matmul_wide(lks_device *device, const matmul_job &job) {
    dim3 grid(ceil_div(job.x.rows, x_rows), job.padded_rows / matrix_row_unit);
    launch(device, multiply, grid, threads, stages * stage_bytes(job.widest_tile), job);
}

} // namespace lks

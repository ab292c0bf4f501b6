/* kernels/cuda/embed.cu: looks tokens up in the tiles that the matmul reads, so a tied table is stored once.
 * Tiles would round an F32 table, which therefore keeps its rows. */
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/tile.cuh"

namespace lks {
namespace {

constexpr uint32_t embed_warps = 4;

/* A warp widens one tile and keeps the token's row of it. */
__global__ void embed_rows(float *y, lks_matrix table, const row_plan *rows) {
    start_next_kernel();
    await_earlier_kernels();
    uint32_t k_tile = blockIdx.y * embed_warps + threadIdx.x / 32, k_tiles = ceil_div(table.cols, tile_cols);
    uint32_t token = rows[blockIdx.x].token, lane = threadIdx.x % 32;
    if (k_tile >= k_tiles || lane / 4 != token % 8)
        return;
    float scale = table.row_scales[token], *out = y + (size_t)blockIdx.x * table.cols;
    with_tile_type(table.type, [&](auto tag) {
        using Tile = typename decltype(tag)::type;
        Tile weights(table.tiles + tile_index(token, k_tile, k_tiles) * Tile::bytes, lane);
#pragma unroll
        for (int f = 0; f < tile_fragments; f++) {
            uint32_t a[4];
            weights.widen(f, a);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                float2 pair = __half22float2(as_halves(token / 8 % 2 ? a[2 * half + 1] : a[2 * half]));
                uint32_t col = k_tile * tile_cols + 16 * f + 8 * half + lane % 4 * 2;
                if (col < table.cols)
                    out[col] = pair.x * scale;
                if (col + 1 < table.cols)
                    out[col + 1] = pair.y * scale;
            }
        }
    });
}

__global__ void embed_exact_rows(float *y, lks_matrix table, const row_plan *rows) {
    start_next_kernel();
    await_earlier_kernels();
    const float *row = table.exact_rows + (size_t)rows[blockIdx.x].token * table.cols;
    for (uint32_t col = blockIdx.y * blockDim.x + threadIdx.x; col < table.cols;
         col += gridDim.y * blockDim.x)
        y[(size_t)blockIdx.x * table.cols + col] = row[col];
}

} // namespace

void embed(lks_device *device, float *y, const lks_matrix *table) {
    dim3 grid(device->plan.n_rows, ceil_div(table->cols, tile_cols * embed_warps));
    launch(device, table->exact_rows ? embed_exact_rows : embed_rows, grid, 32 * embed_warps, 0, y, *table,
           device->plan.rows);
}

} // namespace lks

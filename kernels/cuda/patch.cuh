/* kernels/cuda/patch.cuh: 128 weight rows times some rows of x, with wgmma, which gives the bits of mma.sync.
 * Each warp widens its 16 rows in registers. */
#pragma once

#include "kernels/cuda/matmul.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/bulk_copy.cuh"
#include "kernels/cuda/wgmma.cuh"
#endif

namespace lks {

constexpr uint32_t math_warps = matrix_row_unit / tile_rows;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* 64 columns of tile k, from a row on. */
__device__ __forceinline__ const __half *half_of_x(const matmul_job &job, const matmul_part &part,
                                                   uint32_t first_x_row, uint32_t k, uint32_t half) {
    return job.x.values + job.x.index(first_x_row, (part.first_x_tile + k) * tile_cols + 64 * half);
}

/* Starts on Count of a tile's fragments, from `first` on. x is the shared address of the first of its two
 * halves, each of 8 * Blocks rows. */
template <int Count, class Tile, uint32_t Blocks>
__device__ __forceinline__ void start_products(float (&sums)[Blocks][4], const Tile &weights, int first,
                                               uint32_t x, bool keep) {
    uint32_t a[Count][4];
#pragma unroll
    for (int f = 0; f < Count; f++) {
        weights.widen(first + f, a[f]);
        pin_fragment(a[f]);
    }
    uint64_t rows = swizzled_rows(x);
    begin_wgmmas();
#pragma unroll
    for (int f = 0; f < Count; f++)
        wgmma<f16_format, in_rows>(sums, a[f], rows + along_rows(first + f, 8 * Blocks), keep || f > 0);
    commit_wgmmas();
}

#endif

} // namespace lks

/* kernels/cuda/streams.cuh: the sizes that fix the bits of a mixer's projection. */
#pragma once

#include "kernels/cuda/device.cuh"

namespace lks {

constexpr uint32_t slice_cols = 128; /* of each stream, summed by one warp */
constexpr uint32_t slice_sums = 32;  /* the gates, then the squares, then padding */

__host__ __device__ constexpr uint32_t count_slices(uint32_t dim) {
    return ceil_div(dim, slice_cols);
}

} // namespace lks

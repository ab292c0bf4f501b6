/* kernels/gpu/portable/operand.cuh: the input of the next matmul, as rows of f32 with zeros up to a multiple
 * of 128 columns. It is the Out of kernels/gpu/arithmetic.cuh. */
#pragma once

#include "kernels/gpu/rows.cuh"

namespace lks::portable {

struct operand {
    using element = float;

    float *values;
    uint32_t pitch, rows;

    static operand of(const lks_device *device) {
        return {static_cast<float *>(device->operand), device->operand_pitch, device->operand_rows};
    }

    static uint32_t blocks_per_row(uint32_t dim) {
        return ceil_div(dim, sweep_cols);
    }

    __device__ float *row(uint32_t index) const {
        return values + (size_t)index * pitch;
    }

    __device__ void store_bounded(uint32_t index, uint32_t col, float2 pair) const {
        *reinterpret_cast<float2 *>(row(index) + col) = pair;
    }

    template <int, class Value> __device__ __forceinline__ void write_row(uint32_t dim, Value value) const {
#pragma unroll 1
        for (uint32_t col = blockIdx.y * sweep_cols + 2 * threadIdx.x; col < round_up(dim, operand_col_unit);
             col += gridDim.y * sweep_cols)
            store_bounded(blockIdx.x, col, value(col));
    }

    /* By one warp. */
    __device__ void finish_bounded_row(uint32_t index, uint32_t cols) const {
        for (uint32_t col = cols + threadIdx.x % 32; col < round_up(cols, operand_col_unit); col += 32)
            row(index)[col] = 0.0f;
    }

    __device__ static float swiglu(float gate, float up) {
        return lks_swiglu(gate, up);
    }

    __device__ static float query(float value, float scale) {
        return value * scale;
    }

    __device__ static float2 average(float2 sums, float mass) {
        return {sums.x / mass + 0.0f, sums.y / mass + 0.0f};
    }
};

} // namespace lks::portable

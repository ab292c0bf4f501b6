/* kernels/cuda/operand.cuh: the input of the next matmul: f16 rows, each with a power-of-two scale, and zeros
 * up to a multiple of 128 columns. It is written in the order in which that matmul will read it. */
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/primitives.cuh"

namespace lks {

struct operand {
    __half *values;
    float *scales;
    uint32_t rows;

    __host__ __device__ bool is_narrow() const {
        return rows <= narrow_max_rows;
    }
    __host__ __device__ uint32_t padded_rows() const {
        return round_up(rows, wide_tile_rows);
    }

    /* Narrow: [32 columns][row][t][4 registers], so a lane loads two B fragments at once.
     * Wide: [64 columns][row][128 bytes], swizzled as wgmma and ldmatrix want it in shared memory. */
    __device__ size_t index(uint32_t row, uint32_t col) const {
        if (is_narrow())
            return (col / 32 * rows + row) * 32 + col / 2 % 4 * 8 + col / 8 % 4 * 2 + col % 2;
        return ((size_t)(col / 64) * padded_rows() + row) * 64 + (col / 8 % 8 ^ row % 8) * 8 + col % 8;
    }

    /* col is even. */
    __device__ void store(uint32_t row, uint32_t col, float first, float second) const {
        *reinterpret_cast<__half2 *>(values + index(row, col)) = __floats2half2_rn(first, second);
    }
};

inline operand current_operand(const lks_device *device) {
    return {device->operand, device->operand_scales, device->operand_rows};
}

} // namespace lks

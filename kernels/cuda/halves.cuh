/* kernels/cuda/halves.cuh: the two 16-bit formats of tensor cores, and how rows of them lie in shared memory.
 */
#pragma once

#include "kernels/cuda/primitives.cuh"

namespace lks {

struct f16_format {
    static constexpr bool is_bf16 = false;
    static constexpr uint32_t ones = 0x3C003C00u;

    __device__ __forceinline__ static uint32_t pair(float first, float second) {
        return as_bits(__floats2half2_rn(first, second));
    }
    __device__ __forceinline__ static void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0,
                                               uint32_t b1) {
        lks::mma(sum, a, b0, b1);
    }
};

struct bf16_format {
    static constexpr bool is_bf16 = true;
    static constexpr uint32_t ones = 0x3F803F80u;

    __device__ __forceinline__ static uint32_t pair(float first, float second) {
        return bf16_pair(first, second);
    }
    __device__ __forceinline__ static void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0,
                                               uint32_t b1) {
        mma_bf16(sum, a, b0, b1);
    }
};

/* In slabs of 64 columns, within which a row's chunks of 8 are permuted as wgmma wants them. That also
 * spreads the rows of an ldmatrix over the banks. */
template <uint32_t Rows, uint32_t Cols> struct swizzled {
    uint4 chunks[Cols / 64][Rows][8];

    __device__ __forceinline__ uint4 &at(uint32_t row, uint32_t chunk) {
        return chunks[chunk / 8][row][chunk % 8 ^ row % 8];
    }
    __device__ __forceinline__ static uint32_t offset(uint32_t row, uint32_t chunk) {
        return sizeof(uint4) * ((chunk / 8 * Rows + row) * 8 + (chunk % 8 ^ row % 8));
    }
    __device__ __forceinline__ uint32_t address(uint32_t row, uint32_t chunk) {
        return shared_address(&at(row, chunk));
    }
};

} // namespace lks

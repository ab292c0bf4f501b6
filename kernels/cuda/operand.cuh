/* kernels/cuda/operand.cuh: the input of the next matmul: f16 rows, each with a power-of-two scale, and zeros
 * up to a multiple of 128 columns. It is written in the order in which that matmul will read it. */
#pragma once

#include "kernels/cuda/primitives.cuh"
#include "kernels/gpu/rows.cuh"

namespace lks {

/* More rows take a wide matmul. The second holds for sm_90a's own kernels. */
constexpr uint32_t narrow_max_rows = 32, streaming_max_rows = 16;
constexpr uint32_t wide_tile_rows = operand_row_unit;

inline bool uses_hopper_code(const lks_device *device) {
    return device->has_wgmma && !device->plain;
}

/* The Out of kernels/gpu/arithmetic.cuh, for a Layout that places the values. */
template <class Layout> struct scaled_rows {
    using element = __half;

    __half *values;
    float *scales;

    /* The scale needs the whole row. */
    static uint32_t blocks_per_row(uint32_t) {
        return 1;
    }

    /* col is even. */
    __device__ void store(uint32_t row, uint32_t col, float first, float second) const {
        size_t at = static_cast<const Layout *>(this)->index(row, col);
        *reinterpret_cast<__half2 *>(values + at) = __floats2half2_rn(first, second);
    }

    /* The first Kept sweeps stay in registers; later ones are computed twice. */
    template <int Kept, class Value>
    __device__ __forceinline__ void write_row(uint32_t dim, Value value) const {
        uint32_t first = 2 * threadIdx.x, end = round_up(dim, operand_col_unit);
        float2 kept[Kept];
        float largest = 0.0f;
        auto note_size = [&](float2 pair) { largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y))); };
#pragma unroll
        for (int i = 0; i < Kept; i++)
            kept[i] = value(first + i * sweep_cols);
#pragma unroll
        for (int i = 0; i < Kept; i++)
            note_size(kept[i]);
        for (uint32_t col = first + Kept * sweep_cols; col < end; col += sweep_cols)
            note_size(value(col));
        int headroom = f16_headroom(block_reduce(largest, larger{}));
        float lift = lks_pow2(headroom);
        auto put = [&](uint32_t col, float2 pair) { store(blockIdx.x, col, pair.x * lift, pair.y * lift); };
#pragma unroll
        for (int i = 0; i < Kept; i++)
            if (first + i * sweep_cols < end)
                put(first + i * sweep_cols, kept[i]);
        for (uint32_t col = first + Kept * sweep_cols; col < end; col += sweep_cols)
            put(col, value(col));
        if (threadIdx.x == 0)
            scales[blockIdx.x] = lks_pow2(-headroom);
    }

    __device__ static float swiglu(float gate, float up) {
        return __fdividef(gate, 1.0f + __expf(fminf(-gate, 80.0f))) * up;
    }

    /* The scale goes onto the scores instead. */
    __device__ static __half query(float value, float) {
        return __float2half_rn(within_f16(value));
    }

    __device__ static float2 average(float2 sums, float mass) {
        float inverse = 1.0f / mass;
        return {sums.x * inverse, sums.y * inverse};
    }

    /* An average of f16 values needs no row scale; the clamp covers the rounding of its weights. */
    __device__ void store_bounded(uint32_t row, uint32_t col, float2 pair) const {
        store(row, col, within_f16(pair.x), within_f16(pair.y));
    }

    /* By one warp. */
    __device__ void finish_bounded_row(uint32_t row, uint32_t cols) const {
        for (uint32_t col = cols + threadIdx.x % 32 * 2; col < round_up(cols, operand_col_unit); col += 64)
            store(row, col, 0.0f, 0.0f);
        if (threadIdx.x % 32 == 0)
            scales[row] = 1.0f;
    }
};

struct operand : scaled_rows<operand> {
    uint32_t rows;
    bool is_narrow;

    static operand of(const lks_device *device) {
        return {{static_cast<__half *>(device->operand), device->operand_scales},
                device->operand_rows,
                device->operand_rows <= (uses_hopper_code(device) ? streaming_max_rows : narrow_max_rows)};
    }

    __host__ __device__ uint32_t padded_rows() const {
        return round_up(rows, wide_tile_rows);
    }

    /* Narrow: [32 columns][row][t][4 registers], so a lane loads two B fragments at once.
     * Wide: [64 columns][row][128 bytes], swizzled as wgmma and ldmatrix want it in shared memory. */
    __device__ size_t index(uint32_t row, uint32_t col) const {
        uint32_t shift = is_narrow ? 5 : 6, slab_rows = is_narrow ? rows : padded_rows();
        uint32_t in_narrow = col / 2 % 4 * 8 + col / 8 % 4 * 2 + col % 2, in_wide = col % 64 ^ row % 8 * 8;
        return ((size_t)((col >> shift) * slab_rows + row) << shift) + (is_narrow ? in_narrow : in_wide);
    }
};

/* In kernels/cuda/rows.cu. */
template <>
void launch_norm(lks_device *device, operand out, lks_columns x, const float *weight, uint32_t dim, float eps,
                 const uint32_t *rows);
template <> void swiglu_columns<operand>(lks_device *device, lks_columns gate_up, uint32_t dim, float limit);

/* Row after row, with each 128 columns in the order in which the mmas of expert_stage.cuh take them. */
struct expert_rows : scaled_rows<expert_rows> {
    uint32_t pitch;

    __device__ size_t index(uint32_t row, uint32_t col) const {
        uint32_t lane = col / 32 % 4, fragment = col / 4 % 8;
        return (size_t)row * pitch + col / 128 * 128 + 16 * fragment + col / 2 % 2 * 8 + 2 * lane + col % 2;
    }
};

/* As launch_swiglu. In kernels/cuda/rows.cu. */
void swiglu_pairs(lks_device *device, expert_rows out, uint32_t n_pairs, lks_columns gate_up, uint32_t dim,
                  float limit, const uint32_t *pairs);

} // namespace lks

/* kernels/gpu/portable/layout.cuh: how a product is cut up, and how dense weights lie.
 *
 * A lane has a weight row, and takes it a stage at a time: one block of 256, four blocks of 32, or 128 bytes
 * of floats. A dense matrix keeps the file's bytes, but interleaves the stages of a strip of 32 rows so that
 * a warp's loads are coalesced: [strip][stage][chunk][lane] of 16 bytes, and [word][lane] for what is left.
 */
#pragma once

#include "kernels/gpu/device.cuh"

namespace lks::portable {

constexpr uint32_t strip_rows = 32, max_segments = 8;

__host__ __device__ constexpr uint32_t segment_cols(uint32_t cols) {
    return ceil_div(cols, 256 * max_segments) * 256;
}

__host__ __device__ constexpr uint32_t count_segments(uint32_t cols) {
    return ceil_div(cols, segment_cols(cols));
}

struct stage_shape {
    uint32_t block_cols, block_bytes; /* 32 floats count as a block */
    uint32_t n_blocks, code_bits, scale_cols;
    bool is_offset, has_min; /* with is_offset, a code's value is less by half its range */

    __host__ __device__ constexpr bool is_float() const {
        return scale_cols == 0;
    }
    __host__ __device__ constexpr uint32_t cols() const {
        return n_blocks * block_cols;
    }
    __host__ __device__ constexpr uint32_t bytes() const {
        return n_blocks * block_bytes;
    }
    __host__ __device__ constexpr uint32_t words() const {
        return ceil_div(bytes(), 4u);
    }
    __host__ __device__ constexpr uint32_t strip_bytes() const {
        return 4 * words() * strip_rows;
    }
    /* Among the words of a strip's stage. */
    __host__ __device__ constexpr uint32_t place(uint32_t word, uint32_t lane) const {
        return word < words() / 4 * 4 ? (word / 4 * strip_rows + lane) * 4 + word % 4
                                      : word * strip_rows + lane;
    }
};

__host__ __device__ constexpr stage_shape shape_of(lks_type type) {
    switch (type) {
#define LKS_SHAPE_CASE(name, id, weights, bytes, bits, scale_weights, zero, has_min, has_table)              \
    case LKS_TYPE_##name:                                                                                    \
        return {weights, bytes, (weights) == 32 ? 4 : 1, bits, scale_weights, (zero) != 0, has_min};
        LKS_QUANT_TYPES(LKS_SHAPE_CASE)
        LKS_BANK_TYPES(LKS_SHAPE_CASE)
#undef LKS_SHAPE_CASE
    case LKS_TYPE_F32:
        return {32, 128, 1, 32, 0, false, false};
    default:
        return {32, 64, 2, 16, 0, false, false};
    }
}

/* The stages of one segment. */
struct stage_range {
    uint32_t first, count;

    __device__ stage_range(uint32_t stage_cols, uint32_t cols, uint32_t segment)
        : first(segment * segment_cols(cols) / stage_cols),
          count(min(segment_cols(cols) / stage_cols, ceil_div(cols, stage_cols) - first)) {}
};

__host__ __device__ constexpr size_t stage_offset(stage_shape shape, uint32_t cols, uint32_t strip,
                                                  uint32_t stage) {
    return ((size_t)strip * ceil_div(cols, shape.cols()) + stage) * shape.strip_bytes();
}

} // namespace lks::portable

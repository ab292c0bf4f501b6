/* kernels/gpu/portable/matmul.cuh: what the kernels for dense weights share. */
#pragma once

#include "kernels/gpu/portable/ops.cuh"
#include "kernels/gpu/portable/product.cuh"

namespace lks::portable {

struct matmul_part {
    const uint8_t *stages;
    record_rows x; /* from its group's first column on */
    lks_type type;
    uint32_t rows;
    uint32_t first_col; /* in y */
    uint32_t first_strip, end_strip;

    __device__ uint32_t lane_row(uint32_t strip) const {
        return (strip - first_strip) * strip_rows + threadIdx.x % 32;
    }
};

struct matmul_job {
    matmul_part parts[LKS_MAX_MATMUL_PARTS];
    float *y;
    const float *bias;
    uint32_t y_cols, cols, x_rows;
    bool accumulate;

    __device__ __forceinline__ matmul_part part_of(uint32_t strip) const {
        uint32_t i = 0;
        while (strip >= parts[i].end_strip)
            i++;
        return parts[i];
    }
};

/* Turns the total of one of a part's weight rows into a column of y. */
struct output_column {
    float *y; /* NULL in the padding */
    float bias;

    __device__ __forceinline__ output_column(const matmul_job &job, const matmul_part &part, uint32_t row) {
        y = row < part.rows ? job.y + part.first_col + row : nullptr;
        bias = y && job.bias ? job.bias[part.first_col + row] : 0.0f;
    }

    __device__ __forceinline__ float before(const matmul_job &job, uint32_t x_row) const {
        return y && job.accumulate ? y[(size_t)x_row * job.y_cols] : 0.0f;
    }

    /* A total is never -0, so adding +0 in place of what is not there changes nothing. */
    __device__ __forceinline__ float result(float total, float before) const {
        return before + (total + bias);
    }

    __device__ __forceinline__ void store(const matmul_job &job, uint32_t x_row, float total,
                                          float before) const {
        if (y)
            y[(size_t)x_row * job.y_cols] = result(total, before);
    }
};

/* A warp's segment of the weights. Prefetching its later stages makes decoding slower. */
template <lks_type Type> struct segment_reader {
    static constexpr uint32_t stage_bytes = shape_of(Type).strip_bytes(), n_words = shape_of(Type).words();

    stage_range stages;
    const uint8_t *strip;

    __device__ __forceinline__ segment_reader(const matmul_job &job, const matmul_part &part, uint32_t index,
                                              uint32_t segment)
        : stages(shape_of(Type).cols(), job.cols, segment),
          strip(part.stages + stage_offset(shape_of(Type), job.cols, index - part.first_strip, 0)) {}

    __device__ __forceinline__ packed_stage<Type> read(uint32_t stage) const {
        const auto *words = reinterpret_cast<const uint32_t *>(strip + stage * stage_bytes);
        packed_stage<Type> own;
#pragma unroll
        for (uint32_t i = 0; i + 4 <= n_words; i += 4) {
            uint4 chunk = reinterpret_cast<const uint4 *>(words + i * strip_rows)[threadIdx.x % 32];
            own.words[i] = chunk.x, own.words[i + 1] = chunk.y, own.words[i + 2] = chunk.z,
            own.words[i + 3] = chunk.w;
        }
#pragma unroll
        for (uint32_t i = n_words / 4 * 4; i < n_words; i++)
            own.words[i] = words[i * strip_rows + threadIdx.x % 32];
        return own;
    }
};

template <lks_type Type> using type_tag = std::integral_constant<lks_type, Type>;

/* The parts of one product may differ in type, so one kernel has them all. */
template <class Body> __device__ __forceinline__ void with_type(lks_type type, Body body) {
    switch (type) {
#define LKS_TYPE_CASE(name, ...)                                                                             \
    case LKS_TYPE_##name:                                                                                    \
        return body(type_tag<LKS_TYPE_##name>{});
        LKS_QUANT_TYPES(LKS_TYPE_CASE)
        LKS_TYPE_CASE(F16, )
        LKS_TYPE_CASE(BF16, )
#undef LKS_TYPE_CASE
    default:
        return body(type_tag<LKS_TYPE_F32>{});
    }
}

/* Rounds the operand for it. False if there is nothing to launch. */
bool begin_matmul(matmul_job *job, lks_device *device, float *y, const lks_matmul *matmul);

} // namespace lks::portable

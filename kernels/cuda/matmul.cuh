/* kernels/cuda/matmul.cuh: what the matmul kernels share, and so the order of every sum.
 * K is cut into segments of whole tiles, by the weights' shape alone. A segment's sum starts at zero and
 * takes one 16-column mma after another; the segments are then added, from zero, in order. */
#pragma once

#include "kernels/cuda/operand.cuh"
#include "kernels/cuda/tile.cuh"

namespace lks {

constexpr uint32_t max_segments = 8;
constexpr size_t segment_sum_bytes = size_t{40} << 20; /* of matmul_split's scratch */

struct matmul_part {
    const uint8_t *tiles;
    const float *row_scales;
    lks_type type;
    uint32_t rows, tile_bytes;
    uint32_t first_x_tile; /* of its group's columns */
    uint32_t first_col;    /* in y */
    uint32_t padded_end;   /* of its rows, when all parts are padded and laid end to end */
};

struct matmul_job {
    operand x;
    float *y;
    const float *bias;
    uint32_t y_cols, padded_rows;
    uint32_t k_tiles, n_segments, segment_tiles;
    int widest_tile; /* in bytes */
    bool accumulate;
    matmul_part parts[LKS_MAX_MATMUL_PARTS];

    /* Whether the parts read different columns of x. */
    bool is_grouped() const {
        return parts[1].first_x_tile > 0;
    }

    /* Turns a padded row number into a part and a row of it. */
    __device__ __forceinline__ matmul_part locate(uint32_t &row) const {
        if (row < parts[0].padded_end)
            return parts[0];
        uint32_t i = 1;
        while (row >= parts[i].padded_end)
            i++;
        row -= parts[i - 1].padded_end;
        return parts[i];
    }
};

/* Turns the sums of one weight row into a column of y. */
struct output_column {
    float *y; /* NULL in the padding */
    float scale, bias;

    __device__ __forceinline__ output_column(const matmul_job &job, const matmul_part &part, uint32_t row) {
        bool real = row < part.rows;
        y = real ? job.y + part.first_col + row : nullptr;
        scale = part.row_scales[row];
        bias = real && job.bias ? job.bias[part.first_col + row] : 0.0f;
    }

    struct inputs {
        float x_scale, before;
    };

    __device__ __forceinline__ float before(const matmul_job &job, uint32_t x_row) const {
        return y && x_row < job.x.rows && job.accumulate ? y[(size_t)x_row * job.y_cols] : 0.0f;
    }

    /* Apart from `store`, so that many loads can be in flight at once. */
    __device__ __forceinline__ inputs load(const matmul_job &job, uint32_t x_row) const {
        if (!y || x_row >= job.x.rows)
            return {0.0f, 0.0f};
        return {job.x.scales[x_row], before(job, x_row)};
    }

    __device__ __forceinline__ void store(const matmul_job &job, uint32_t x_row, float sum, inputs in) const {
        if (y && x_row < job.x.rows)
            y[(size_t)x_row * job.y_cols] = result(sum, scale, bias, in);
    }

    __device__ __forceinline__ static float result(float sum, float scale, float bias, inputs in) {
        return sum * scale * in.x_scale + bias + in.before;
    }
};

void matmul_narrow(lks_device *device, const matmul_job &job);
void matmul_streaming(lks_device *device, const matmul_job &job);
bool pays_to_split(const lks_device *device, const matmul_job &job);
void matmul_split(lks_device *device, const matmul_job &job);
void matmul_wide(lks_device *device, const matmul_job &job);
void matmul_hopper(lks_device *device, const matmul_job &job);

} // namespace lks

/* kernels/gpu/portable/matrix.cu: interleaves a matrix's rows, and looks tokens up in them, so that a tied
 * table is stored once. */
#include "kernels/gpu/lanes.cuh"
#include "kernels/gpu/portable/layout.cuh"
#include "kernels/gpu/portable/ops.cuh"
#include "kernels/quant/decode.h"

namespace lks::portable {
namespace {

constexpr uint32_t threads = 64, most_stage_words = shape_of(LKS_TYPE_Q6_K).words(), most_stage_groups = 8;

__device__ uint32_t *stage_words(const lks_matrix &matrix, stage_shape shape, uint32_t row, uint32_t stage) {
    return reinterpret_cast<uint32_t *>(matrix.tiles +
                                        stage_offset(shape, matrix.cols, row / strip_rows, stage));
}

/* A block takes a stage of a strip, and a thread one word of each row. */
__global__ void __launch_bounds__(threads) interleave(upload in, stage_shape shape) {
    uint32_t first_row = blockIdx.y * strip_rows, first_byte = blockIdx.x * shape.bytes();
    uint32_t n_bytes = min(shape.bytes(), (uint32_t)in.row_bytes - first_byte);
    uint32_t *out = stage_words(in.matrix, shape, in.first_row + first_row, blockIdx.x);
    if (4 * threadIdx.x >= n_bytes)
        return;
#pragma unroll 4
    for (uint32_t lane = 0; lane < min(strip_rows, in.n_rows - first_row); lane++) {
        const uint8_t *bytes = in.rows + (first_row + lane) * in.row_bytes + first_byte;
        uint32_t word = 0;
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            word |= 4 * threadIdx.x + i < n_bytes ? (uint32_t)bytes[4 * threadIdx.x + i] << 8 * i : 0;
        out[shape.place(threadIdx.x, lane)] = word;
    }
}

__device__ float widen(const lks_group &group, uint32_t i, const lks_type_info &info) {
    int value = info.has_table ? lks_iq4_value(group.code[i]) : group.code[i] - (int)info.zero;
    uint32_t half = i / 16;
    return lks_f16_to_f32(group.d) * (float)group.scale[half] * (float)value -
           lks_f16_to_f32(group.dmin) * (float)group.min[half];
}

/* A block puts one stage of a token's row back together, and decodes it as the CPU does. */
__global__ void __launch_bounds__(threads)
    embed_rows(float *y, lks_matrix table, stage_shape shape, lks_type_info info, const row_plan *rows) {
    __shared__ uint32_t words[most_stage_words];
    __shared__ lks_group groups[most_stage_groups];
    start_next_kernel();
    uint32_t token = rows[blockIdx.x].token, first_col = blockIdx.y * shape.cols();
    const auto *bytes = reinterpret_cast<const uint8_t *>(words);
    await_earlier_kernels();
    if (threadIdx.x < shape.words())
        words[threadIdx.x] =
            stage_words(table, shape, token, blockIdx.y)[shape.place(threadIdx.x, token % strip_rows)];
    sync_block();
    if (!shape.is_float() && threadIdx.x < shape.cols() / LKS_GROUP_WEIGHTS)
        lks_decode_group(table.type, bytes, threadIdx.x, &groups[threadIdx.x]);
    sync_block();
    for (uint32_t col = threadIdx.x; col < min(shape.cols(), table.cols - first_col); col += threads)
        y[(size_t)blockIdx.x * table.cols + first_col + col] =
            shape.is_float() ? lks_decode_float(table.type, bytes, col)
                             : widen(groups[col / LKS_GROUP_WEIGHTS], col % LKS_GROUP_WEIGHTS, info);
}

} // namespace

size_t matrix_bytes(lks_type type, uint32_t rows, uint32_t cols) {
    return stage_offset(shape_of(type), cols, ceil_div(rows, strip_rows), 0);
}

lks_matrix *create_matrix(lks_device *device, lks_type type, uint32_t rows, uint32_t cols, lks_fault *fault) {
    return new_matrix(device, type, rows, cols, matrix_bytes(type, rows, cols), fault);
}

void pack_rows(lks_device *device, const upload &in) {
    static_assert(most_stage_words <= threads);
    stage_shape shape = shape_of(in.matrix.type);
    dim3 grid(ceil_div(in.matrix.cols, shape.cols()), ceil_div(in.n_rows, strip_rows));
    launch_alone(device, interleave, grid, threads, in, shape);
}

void embed(lks_device *device, float *y, const lks_matrix *table) {
    stage_shape shape = shape_of(table->type);
    launch(device, embed_rows, dim3(device->plan.n_rows, ceil_div(table->cols, shape.cols())), threads, 0, y,
           *table, shape, *lks_type_find(table->type), device->plan.rows);
}

} // namespace lks::portable

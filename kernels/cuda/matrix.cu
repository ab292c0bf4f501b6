/* kernels/cuda/matrix.cu: repacks rows from the file's layout into tiles, on the GPU. */
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/tile.cuh"

namespace lks {
namespace {

constexpr uint32_t tile_groups = tile_cols / LKS_GROUP_WEIGHTS;

/* The stored f16 of a code is code * 2^-code_exponent. */
__device__ int code_exponent(tile_layout layout, uint32_t row) {
    return layout.is_float() ? 0 : 24 - (row / 8 % 2 ? layout.odd_row_shift() : 0);
}

/* One warp for each row. */
__global__ void choose_row_scales(upload in) {
    uint32_t row = blockIdx.x;
    const uint8_t *source = in.rows + row * in.row_bytes;
    tile_layout layout = layout_of(in.matrix.type);
    float largest = 0.0f;
    if (layout.is_float()) {
        for (uint32_t col = threadIdx.x; col < in.matrix.cols; col += 32)
            largest = fmaxf(largest, fabsf(lks_decode_float(in.matrix.type, source, col)));
    } else {
        for (uint32_t g = threadIdx.x; g < in.matrix.cols / LKS_GROUP_WEIGHTS; g += 32) {
            lks_group group;
            lks_decode_group(in.matrix.type, source, g, &group);
            float scale = lks_f16_to_f32(group.d) * (float)max(abs(group.scale[0]), abs(group.scale[1]));
            float offset = lks_f16_to_f32(group.dmin) * (float)max(group.min[0], group.min[1]);
            largest = fmaxf(largest, fmaxf(fabsf(scale), fabsf(offset) * lks_pow2(min_shift - 20)));
        }
    }
    int headroom = f16_headroom(warp_reduce(largest, larger{}));
    if (threadIdx.x == 0)
        in.matrix.row_scales[in.first_row + row] = lks_pow2(code_exponent(layout, row) - headroom);
}

/* One warp for each tile. */
__global__ void pack_floats(upload in) {
    uint32_t lane = threadIdx.x, first_row = blockIdx.y * tile_rows;
    uint8_t *out = in.matrix.tiles +
                   tile_index(in.first_row + first_row, blockIdx.x, gridDim.x) * tile<LKS_TYPE_F16>::bytes;
    for (int r = 0; r < 32; r++) {
        uint32_t row = first_row + lane / 4 + r % 2 * 8, word = 0;
        for (uint32_t i = 0; i < 2; i++) {
            uint32_t col = blockIdx.x * tile_cols + r / 2 * 8 + lane % 4 * 2 + i;
            if (row >= in.n_rows || col >= in.matrix.cols)
                continue;
            float weight = lks_decode_float(in.matrix.type, in.rows + row * in.row_bytes, col);
            float scaled = weight * (1.0f / in.matrix.row_scales[in.first_row + row]);
            word |= (uint32_t)__half_as_ushort(__float2half_rn(scaled)) << 16 * i;
        }
        *reinterpret_cast<uint32_t *>(out + plane_offset(16, r, (int)lane)) = word;
    }
}

using tile_of_groups = lks_group[tile_rows][tile_groups];

__device__ void pack_plane(uint8_t *out, const tile_of_groups &groups, int bits, int from_bit, int lane) {
    for (int word = 0; word < 2 * bits; word++) {
        uint32_t packed = 0;
        for (int r = word * 16 / bits; r < (word + 1) * 16 / bits; r++) {
            const uint8_t *code = groups[lane / 4 + r % 2 * 8][r / 8].code + r / 2 % 4 * 8 + lane % 4 * 2;
            uint32_t both = (code[0] | code[1] << 16) >> from_bit & ((1u << bits) - 1) * 0x10001u;
            packed |= both << plane_position(bits, r);
        }
        *reinterpret_cast<uint32_t *>(out + plane_offset(bits, word, lane)) = packed;
    }
}

__device__ void pack_scales(uint8_t *out, tile_layout layout, const lks_group &group, uint32_t row,
                            uint32_t g, float row_scale) {
    float gain = 1.0f / row_scale;
    if (!layout.two_level || g == 0) {
        int at = row % 8 * layout.d_bytes() + g * 4 + row / 8 * 2;
        float d = lks_f16_to_f32(group.d) * (gain * lks_pow2(code_exponent(layout, row)));
        float dmin = lks_f16_to_f32(group.dmin) * (gain * lks_pow2(layout.two_level ? min_shift : 0));
        *reinterpret_cast<uint16_t *>(out + layout.d_at() + at) = lks_f32_to_f16(d);
        if (layout.has_min)
            *reinterpret_cast<uint16_t *>(out + layout.dmin_at() + at) = lks_f32_to_f16(dmin);
    }
    int per_group = layout.two_level ? LKS_GROUP_WEIGHTS / layout.scale_weights : 0;
    for (int i = 0; i < per_group; i++) {
        int at = row % 8 * layout.scale_bytes() + (g * per_group + i) * 2 + row / 8;
        int scale = group.scale[i] + (layout.has_min ? 0 : 128);
        out[layout.scales_at() + at] =
            (uint8_t)(layout.shares_scale_byte() ? scale | group.min[i] << 4 : scale);
        if (layout.has_min && !layout.shares_scale_byte())
            out[layout.mins_at() + at] = group.min[i];
    }
}

/* One block for each tile, and a thread for each of its groups. */
__global__ void pack_blocks(upload in) {
    __shared__ tile_of_groups groups;
    tile_layout layout = layout_of(in.matrix.type);
    uint32_t row_in_tile = threadIdx.x / tile_groups, g = threadIdx.x % tile_groups;
    uint32_t row = blockIdx.y * tile_rows + row_in_tile, group_in_row = blockIdx.x * tile_groups + g;
    uint8_t *out = in.matrix.tiles + tile_index(in.first_row + row, blockIdx.x, gridDim.x) * layout.bytes();
    lks_group group = {};
    float row_scale = 1.0f;
    if (row < in.n_rows && group_in_row < in.matrix.cols / LKS_GROUP_WEIGHTS) {
        lks_decode_group(in.matrix.type, in.rows + row * in.row_bytes, group_in_row, &group);
        row_scale = in.matrix.row_scales[in.first_row + row];
    }
    groups[row_in_tile][g] = group;
    pack_scales(out, layout, group, row_in_tile, g, row_scale);
    __syncthreads();
    if (threadIdx.x < 32)
        pack_plane(out, groups, layout.low_bits, 0, (int)threadIdx.x);
    else
        pack_plane(out + layout.high_at(), groups, layout.high_bits, layout.low_bits, (int)threadIdx.x - 32);
}

size_t tiles_bytes(lks_type type, uint32_t rows, uint32_t cols) {
    return (size_t)round_up(rows, matrix_row_unit) / tile_rows * ceil_div(cols, tile_cols) *
           layout_of(type).bytes();
}

} // namespace

size_t matrix_bytes(lks_type type, uint32_t rows, uint32_t cols) {
    return tiles_bytes(type, rows, cols) + round_up(rows, matrix_row_unit) * sizeof(float);
}

lks_matrix *create_matrix(lks_device *device, lks_type type, uint32_t rows, uint32_t cols, lks_fault *fault) {
    lks_matrix *matrix = new_matrix(device, type, rows, cols, matrix_bytes(type, rows, cols), fault);
    if (matrix)
        matrix->row_scales = reinterpret_cast<float *>(matrix->tiles + tiles_bytes(type, rows, cols));
    return matrix;
}

size_t table_bytes(lks_type type, uint32_t rows, uint32_t cols, bool is_tied) {
    if (type != LKS_TYPE_F32)
        return matrix_bytes(type, rows, cols);
    return (is_tied ? matrix_bytes(type, rows, cols) : 0) + rows * lks_row_bytes(type, cols);
}

lks_matrix *create_table(lks_device *device, lks_type type, uint32_t rows, uint32_t cols, bool is_tied,
                         lks_fault *fault) {
    if (type != LKS_TYPE_F32)
        return create_matrix(device, type, rows, cols, fault);
    lks_matrix *table = new_matrix(device, type, rows, cols, table_bytes(type, rows, cols, is_tied), fault);
    if (!table)
        return nullptr;
    table->row_scales =
        is_tied ? reinterpret_cast<float *>(table->tiles + tiles_bytes(type, rows, cols)) : nullptr;
    table->exact_rows =
        reinterpret_cast<float *>(table->tiles + (is_tied ? matrix_bytes(type, rows, cols) : 0));
    return table;
}

void pack_rows(lks_device *device, const upload &in) {
    if (in.matrix.exact_rows)
        note(device, cudaMemcpyAsync(in.matrix.exact_rows + (size_t)in.first_row * in.matrix.cols, in.rows,
                                     in.n_rows * in.row_bytes, cudaMemcpyDeviceToDevice, device->stream));
    if (!in.matrix.row_scales) /* a table without tiles */
        return;
    launch_alone(device, choose_row_scales, in.n_rows, 32, in);
    dim3 tiles(ceil_div(in.matrix.cols, tile_cols), ceil_div(in.n_rows, tile_rows));
    if (layout_of(in.matrix.type).is_float())
        launch_alone(device, pack_floats, tiles, 32, in);
    else
        launch_alone(device, pack_blocks, tiles, tile_rows * tile_groups, in);
}

} // namespace lks

/* kernels/cuda/matmul.cu: fixes a matmul's segments, and picks its kernel. */
#include "kernels/cuda/matmul.cuh"
#include "kernels/cuda/ops.cuh"

namespace lks {
namespace {

/* As many warps as a large card holds at once in a decode step. Changing this changes bits. */
uint32_t segments_for(uint32_t weight_rows) {
    return max(2u, min(max_segments, 65536 / weight_rows));
}

} // namespace

void matmul(lks_device *device, float *y, const lks_matmul *matmul) {
    if (device->operand_rows == 0)
        return;
    if (matmul->is_grouped && matmul->parts[0]->cols % tile_cols != 0)
        return refuse(device, "a grouped matmul needs groups of a multiple of 128 columns");
    matmul_job job = {};
    job.k_tiles = ceil_div(matmul->parts[0]->cols, tile_cols);
    for (uint32_t i = 0; i < matmul->n_parts; i++) {
        const lks_matrix *part = matmul->parts[i];
        job.padded_rows += round_up(part->rows, matrix_row_unit);
        job.parts[i] = {part->tiles,
                        part->row_scales,
                        part->type,
                        part->rows,
                        (uint32_t)layout_of(part->type).bytes(),
                        matmul->is_grouped ? i * job.k_tiles : 0,
                        job.y_cols,
                        job.padded_rows};
        job.y_cols += part->rows;
        job.widest_tile = max(job.widest_tile, layout_of(part->type).bytes());
    }
    job.x = operand::of(device);
    job.y = y;
    job.bias = matmul->bias;
    job.accumulate = matmul->accumulate;
    job.segment_tiles = ceil_div(job.k_tiles, segments_for(job.y_cols));
    job.n_segments = ceil_div(job.k_tiles, job.segment_tiles);
    if (uses_hopper_code(device))
        (job.x.is_narrow              ? matmul_streaming
         : pays_to_split(device, job) ? matmul_split
                                      : matmul_hopper)(device, job);
    else
        (job.x.is_narrow ? matmul_narrow : matmul_wide)(device, job);
}

} // namespace lks

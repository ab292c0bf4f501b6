/* kernels/cuda/operand.cu: the operations on whole rows. */
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/row_writer.cuh"

namespace lks {
namespace {

__global__ void __launch_bounds__(row_threads, row_blocks)
    norm_rows(operand out, lks_columns x, const float *weight, uint32_t dim, float eps,
              const uint32_t *rows) {
    start_next_kernel();
    prefetch_row(weight, dim);
    const float *row = x.first + (size_t)(rows ? rows[blockIdx.x] : blockIdx.x) * x.stride;
    await_earlier_kernels();
    write_normed_row<2>(out, weight, dim, eps, [&](uint32_t col) { return load_pair(row, col, dim); });
}

/* Ten sweeps hold a drafter's five features of 4,096. */
__global__ void __launch_bounds__(row_threads) raw_rows(operand out, const float *x, uint32_t dim) {
    start_next_kernel();
    await_earlier_kernels();
    const float *row = x + (size_t)blockIdx.x * dim;
    write_row<10>(
        out, dim, [&](uint32_t col) { return load_pair(row, col, dim); }, [] { return 1.0f; });
}

__global__ void __launch_bounds__(row_threads)
    copy_cols(float *y, uint32_t y_stride, const float *x, uint32_t x_stride, uint32_t dim) {
    start_next_kernel();
    await_earlier_kernels();
    size_t row = blockIdx.x, col = blockIdx.y * row_threads + threadIdx.x;
    if (col < dim)
        y[row * y_stride + col] = x[row * x_stride + col];
}

} // namespace

void rms_norm(lks_device *device, const float *x, const float *weight, uint32_t dim, float eps,
              lks_row_set rows) {
    bool all = rows == LKS_ALL_ROWS;
    device->operand_rows = all ? device->plan.n_rows : device->plan.n_outputs;
    launch(device, norm_rows, device->operand_rows, row_threads, 0, current_operand(device),
           lks_columns{x, dim}, weight, dim, eps, all ? nullptr : device->plan.output_rows);
}

void rms_norm_columns(lks_device *device, lks_columns x, const float *weight, uint32_t dim, float eps) {
    device->operand_rows = device->plan.n_rows;
    launch(device, norm_rows, device->operand_rows, row_threads, 0, current_operand(device), x, weight, dim,
           eps, nullptr);
}

void swiglu_columns(lks_device *device, lks_columns gate_up, uint32_t dim, float limit) {
    device->operand_rows = device->plan.n_rows;
    launch_swiglu(device, current_operand(device), device->operand_rows, gate_up, dim, limit);
}

void swiglu(lks_device *device, const float *gate_up, uint32_t dim) {
    swiglu_columns(device, {gate_up, 2 * dim}, dim, 0.0f);
}

void take_rows(lks_device *device, const float *x, uint32_t dim) {
    device->operand_rows = device->plan.n_rows;
    launch(device, raw_rows, device->operand_rows, row_threads, 0, current_operand(device), x, dim);
}

void copy_rows(lks_device *device, float *y, uint32_t y_stride, const float *x, uint32_t x_stride,
               uint32_t dim) {
    dim3 grid(device->plan.n_rows, ceil_div(dim, row_threads));
    launch(device, copy_cols, grid, row_threads, 0, y, y_stride, x, x_stride, dim);
}

} // namespace lks

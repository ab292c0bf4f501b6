/* kernels/gpu/rows.cu: the operations on rows that leave the operand alone. */
#include "kernels/gpu/lanes.cuh"
#include "kernels/gpu/ops.cuh"

namespace lks {
namespace {

constexpr uint32_t copy_threads = 1024;

__global__ void __launch_bounds__(copy_threads)
    copy_cols(float *y, uint32_t y_stride, const float *x, uint32_t x_stride, uint32_t dim) {
    start_next_kernel();
    await_earlier_kernels();
    size_t row = blockIdx.x, col = blockIdx.y * copy_threads + threadIdx.x;
    if (col < dim)
        y[row * y_stride + col] = x[row * x_stride + col];
}

__global__ void compute_rotations(float2 *rotations, const row_plan *rows, const float *frequencies,
                                  float gain) {
    start_next_kernel();
    float cosine, sine;
    lks_rope_angle(rows[blockIdx.x].position, frequencies[threadIdx.x], gain, &cosine, &sine);
    await_earlier_kernels();
    rotations[blockIdx.x * blockDim.x + threadIdx.x] = {cosine, sine};
}

} // namespace

void copy_rows(lks_device *device, float *y, uint32_t y_stride, const float *x, uint32_t x_stride,
               uint32_t dim) {
    dim3 grid(device->plan.n_rows, ceil_div(dim, copy_threads));
    launch(device, copy_cols, grid, copy_threads, 0, y, y_stride, x, x_stride, dim);
}

void rope(lks_device *device, const float *frequencies, float gain) {
    launch(device, compute_rotations, device->plan.n_rows, device->shape.head_dim / 2, 0, device->rotations,
           device->plan.rows, frequencies, gain);
}

} // namespace lks

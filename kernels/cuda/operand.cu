/* kernels/cuda/operand.cu: the operations on whole rows. In those that write the operand, one block takes a
 * row, whatever the row count; thread t takes columns 2t and 2t + 1, then every 2,048th after them. */
#include "kernels/cuda/operand.cuh"
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/tile.cuh"

namespace lks {
namespace {

constexpr uint32_t sweep_cols = 2 * row_threads;

__device__ float2 load_pair(const float *row, uint32_t col, uint32_t dim) {
    return {col < dim ? row[col] : 0.0f, col + 1 < dim ? row[col + 1] : 0.0f};
}

__device__ float largest_of(float largest, float2 pair) {
    return fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
}

/* Writes value(col) * gain() as this block's row. The first Kept sweeps stay in registers; later ones are
 * computed twice, and gain is called between the two times. */
template <int Kept, class Value, class Gain>
__device__ __forceinline__ void write_row(operand out, uint32_t dim, Value value, Gain gain) {
    uint32_t first = 2 * threadIdx.x, end = round_up(dim, tile_cols);
    float2 kept[Kept];
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < Kept; i++)
        kept[i] = value(first + i * sweep_cols);
#pragma unroll
    for (int i = 0; i < Kept; i++)
        largest = largest_of(largest, kept[i]);
    for (uint32_t col = first + Kept * sweep_cols; col < end; col += sweep_cols)
        largest = largest_of(largest, value(col));
    float factor = gain();
    int headroom = f16_headroom(block_reduce(largest, larger{}) * factor);
    float lift = lks_pow2(headroom);
    auto store = [&](uint32_t col, float2 pair) {
        out.store(blockIdx.x, col, pair.x * factor * lift, pair.y * factor * lift);
    };
#pragma unroll
    for (int i = 0; i < Kept; i++)
        if (first + i * sweep_cols < end)
            store(first + i * sweep_cols, kept[i]);
    for (uint32_t col = first + Kept * sweep_cols; col < end; col += sweep_cols)
        store(col, value(col));
    if (threadIdx.x == 0)
        out.scales[blockIdx.x] = lks_pow2(-headroom);
}

__global__ void __launch_bounds__(row_threads, 2) norm_rows(operand out, const float *x, const float *weight,
                                                            uint32_t dim, float eps, const uint32_t *rows) {
    start_next_kernel();
    for (uint32_t col = 8 * threadIdx.x; col < dim; col += 8 * row_threads)
        prefetch(weight + col);
    x += (size_t)(rows ? rows[blockIdx.x] : blockIdx.x) * dim;
    await_earlier_kernels();
    float squares = 0.0f;
    write_row<2>(
        out, dim,
        [&](uint32_t col) {
            float2 pair = load_pair(x, col, dim), by = load_pair(weight, col, dim);
            squares = fmaf(pair.y, pair.y, fmaf(pair.x, pair.x, squares));
            return float2{pair.x * by.x, pair.y * by.y};
        },
        [&] { return rsqrtf(block_reduce(squares, add{}) / (float)dim + eps); });
}

__device__ float gated(float gate, float up) {
    return __fdividef(gate, 1.0f + __expf(fminf(-gate, 80.0f))) * up;
}

__global__ void __launch_bounds__(row_threads) swiglu_rows(operand out, const float *gate_up, uint32_t dim) {
    start_next_kernel();
    await_earlier_kernels();
    const float *gates = gate_up + (size_t)blockIdx.x * 2 * dim;
    write_row<7>(
        out, dim,
        [&](uint32_t col) {
            float2 gate = load_pair(gates, col, dim), up = load_pair(gates + dim, col, dim);
            return float2{gated(gate.x, up.x), gated(gate.y, up.y)};
        },
        [] { return 1.0f; });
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
    launch(device, norm_rows, device->operand_rows, row_threads, 0, current_operand(device), x, weight, dim,
           eps, all ? nullptr : device->plan.output_rows);
}

void swiglu(lks_device *device, const float *gate_up, uint32_t dim) {
    device->operand_rows = device->plan.n_rows;
    launch(device, swiglu_rows, device->operand_rows, row_threads, 0, current_operand(device), gate_up, dim);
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

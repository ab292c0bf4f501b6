/* kernels/gpu/streams.cu: projects, expands and averages a row's streams. */
#include "kernels/gpu/streams.cuh"

#include <type_traits>

#include "kernels/gpu/ops.cuh"

namespace lks {
namespace {

constexpr uint32_t project_warps = 4, column_threads = 256;

/* A warp takes one stream of some rows, and some gates: a lane's chains cannot be shared out, so loads are
 * kept in flight by going Depth links at a time. The warps of a block take rows that follow each other. */
template <uint32_t Rows, uint32_t Gates, uint32_t Depth>
__global__ void LKS_BOUNDS(32 * project_warps, 3) project(LKS_IN_PLACE mixer_job job) {
    start_next_kernel();
    uint32_t lane = threadIdx.x % 32, dim = job.op.dim, stream = blockIdx.z, first_gate = blockIdx.x * Gates;
    uint32_t first_row = (blockIdx.y * project_warps + threadIdx.x / 32) * Rows;
    const float *weights = job.op.projection + (first_gate * LKS_STREAMS + stream) * dim, *x[Rows];
    if (Gates == 1 && first_row == 0)
        prefetch_range(weights, dim * sizeof(float));
#pragma unroll
    for (uint32_t r = 0; r < Rows; r++)
        x[r] = job.streams_of(min(first_row + r, job.n_rows - 1)) + stream * dim;
    await_earlier_kernels();
    if (first_row >= job.n_rows)
        return;

    float sums[Rows][Gates + 1] = {};
    auto add_links = [&](uint32_t col, auto links) {
        constexpr uint32_t depth = decltype(links)::value;
        float values[depth][Rows], by[depth][Gates];
#pragma unroll
        for (uint32_t n = 0; n < depth * Rows; n++)
            values[n / Rows][n % Rows] = x[n % Rows][(size_t)col + n / Rows * 32];
#pragma unroll
        for (uint32_t n = 0; n < depth * Gates; n++)
            by[n / Gates][n % Gates] =
                (weights + n % Gates * LKS_STREAMS * dim)[(size_t)col + n / Gates * 32];
#pragma unroll
        for (uint32_t n = 0; n < depth * Rows; n++) {
            float value = values[n / Rows][n % Rows];
#pragma unroll
            for (uint32_t gate = 0; gate <= Gates; gate++)
                sums[n % Rows][gate] =
                    fmaf(gate < Gates ? by[n / Rows][gate] : value, value, sums[n % Rows][gate]);
        }
    };
    uint32_t col = lane;
#pragma unroll 1
    for (; col + 32 * (Depth - 1) < dim; col += 32 * Depth)
        add_links(col, std::integral_constant<uint32_t, Depth>{});
#pragma unroll 1
    for (; col < dim; col += 32)
        add_links(col, std::integral_constant<uint32_t, 1>{});

#pragma unroll
    for (uint32_t n = 0; n < Rows * (Gates + 1); n++) {
        uint32_t row = first_row + n / (Gates + 1), gate = n % (Gates + 1);
        float dot = warp_reduce(sums[n / (Gates + 1)][gate], add{});
        uint32_t at = gate < Gates ? first_gate + gate : squares_at;
        if (lane == 0 && row < job.n_rows && (gate < Gates || first_gate == 0))
            job.dots[((size_t)row * row_dots + at) * LKS_STREAMS + stream] = dot;
    }
}

template <uint32_t Rows, uint32_t Gates, uint32_t Depth>
void launch_project(lks_device *device, const mixer_job &job) {
    dim3 grid(job.n_gates() / Gates, ceil_div(job.n_rows, Rows * project_warps), LKS_STREAMS);
    launch(device, project<Rows, Gates, Depth>, grid, 32 * project_warps, 0, job);
}

__global__ void __launch_bounds__(column_threads)
    expand_rows(float4 *streams, const float4 *y, const float *gates, uint32_t quads) {
    start_next_kernel();
    await_earlier_kernels();
    size_t row = blockIdx.x, col = blockIdx.y * column_threads + threadIdx.x;
    if (col >= quads)
        return;
    streams += row * LKS_STREAMS * quads + col;
    gates += row * LKS_STREAM_GATES;
    float4 added = y[row * quads + col], before[LKS_STREAMS], after[LKS_STREAMS];
#pragma unroll
    for (uint32_t j = 0; j < LKS_STREAMS; j++)
        before[j] = streams[j * quads];
#pragma unroll
    for (uint32_t k = 0; k < LKS_STREAMS; k++) {
        float post = gates[LKS_STREAMS + k];
        after[k] = {post * added.x, post * added.y, post * added.z, post * added.w};
#pragma unroll
        for (uint32_t j = 0; j < LKS_STREAMS; j++)
            after[k] = add_scaled(after[k], gates[(2 + j) * LKS_STREAMS + k], before[j]);
    }
#pragma unroll
    for (uint32_t k = 0; k < LKS_STREAMS; k++)
        streams[k * quads] = after[k];
}

__global__ void __launch_bounds__(column_threads)
    average_rows(float *y, uint32_t y_stride, const float *streams, uint32_t dim) {
    start_next_kernel();
    await_earlier_kernels();
    size_t row = blockIdx.x, col = blockIdx.y * column_threads + threadIdx.x;
    if (col >= dim)
        return;
    float sum = streams[row * LKS_STREAMS * dim + col];
#pragma unroll
    for (uint32_t j = 1; j < LKS_STREAMS; j++)
        sum += streams[(row * LKS_STREAMS + j) * dim + col];
    y[row * y_stride + col] = sum / LKS_STREAMS;
}

} // namespace

void project_streams(lks_device *device, const mixer_job &job) {
    if (job.n_rows <= 8)
        launch_project<1, 1, 64>(device, job);
    else if (job.n_rows <= 128 || job.op.is_head)
        launch_project<4, 1, 16>(device, job);
    else
        launch_project<4, 12, 4>(device, job);
}

void expand_streams(lks_device *device, float *streams, const float *y, uint32_t dim) {
    launch(device, expand_rows, dim3(device->plan.n_rows, ceil_div(dim / 4, column_threads)), column_threads,
           0, reinterpret_cast<float4 *>(streams), reinterpret_cast<const float4 *>(y), device->stream_gates,
           dim / 4);
}

void average_streams(lks_device *device, float *y, uint32_t y_stride, const float *streams, uint32_t dim) {
    launch(device, average_rows, dim3(device->plan.n_rows, ceil_div(dim, column_threads)), column_threads, 0,
           y, y_stride, streams, dim);
}

} // namespace lks

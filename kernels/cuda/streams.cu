/* kernels/cuda/streams.cu: hyper-connections, in f32. */
#include "kernels/cuda/streams.cuh"

#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/row_writer.cuh"

namespace lks {
namespace {

constexpr uint32_t project_warps = 8, warp_rows = 2, project_block_rows = 64, squares_at = LKS_STREAM_GATES;
constexpr uint32_t column_threads = 256;

struct mixer_job {
    lks_mixer op;
    const float *streams;
    const uint32_t *rows; /* NULL for all */
    float *sums;          /* [row][slice][slice_sums] */
    float *gates;         /* [row][LKS_STREAM_GATES] */
    operand out;

    __device__ const float *streams_of(uint32_t row) const {
        return streams + (size_t)(rows ? rows[row] : row) * LKS_STREAMS * op.dim;
    }
    __host__ __device__ uint32_t n_gates() const {
        return op.is_head ? LKS_STREAMS : LKS_STREAM_GATES;
    }
};

__device__ __forceinline__ float add_products(float sum, float4 a, float4 b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

/* Lane i gets the sum of all lanes' values[i]. Each round halves the values that a lane carries. */
template <int Count> __device__ __forceinline__ float sum_across_lanes(const float (&values)[Count]) {
    if constexpr (Count == 1) {
        return values[0];
    } else {
        constexpr int half = Count / 2;
        bool is_upper = threadIdx.x & half;
        float kept[half];
#pragma unroll
        for (int i = 0; i < half; i++)
            kept[i] = (is_upper ? values[half + i] : values[i]) +
                      __shfl_xor_sync(all_lanes, is_upper ? values[i] : values[half + i], half);
        return sum_across_lanes(kept);
    }
}

/* A block keeps one slice of the projection in shared memory. A lane has four columns of each stream. */
template <uint32_t Gates>
__global__ void __launch_bounds__(32 * project_warps, 2)
    project_slices(const __grid_constant__ mixer_job job) {
    __shared__ float4 weights[Gates * LKS_STREAMS][32];
    start_next_kernel();
    uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, dim = job.op.dim,
             col = blockIdx.x * slice_cols + 4 * lane;
    auto load = [&](const float *from) {
        return col < dim ? *reinterpret_cast<const float4 *>(from + col) : float4{};
    };
#pragma unroll
    for (uint32_t i = 0; i < Gates * LKS_STREAMS; i += project_warps)
        weights[i + warp][lane] = load(job.op.projection + (size_t)(i + warp) * dim);
    __syncthreads();
    await_earlier_kernels();
    uint32_t first = blockIdx.y * project_block_rows, end = min(first + project_block_rows, job.out.rows);
#pragma unroll 1
    for (uint32_t row = first + warp * warp_rows; row < end; row += project_warps * warp_rows) {
        float4 x[warp_rows][LKS_STREAMS];
        float sums[warp_rows][slice_sums] = {};
#pragma unroll
        for (uint32_t n = 0; n < warp_rows * LKS_STREAMS; n++)
            x[n / LKS_STREAMS][n % LKS_STREAMS] =
                load(job.streams_of(min(row + n / LKS_STREAMS, end - 1)) + n % LKS_STREAMS * dim);
#pragma unroll
        for (uint32_t stream = 0; stream < LKS_STREAMS; stream++) {
#pragma unroll
            for (uint32_t gate = 0; gate <= Gates; gate++) {
                float4 weight = gate < Gates ? weights[gate * LKS_STREAMS + stream][lane] : float4{};
#pragma unroll
                for (uint32_t r = 0; r < warp_rows; r++) {
                    float &sum = sums[r][gate < Gates ? gate : squares_at];
                    sum = add_products(sum, x[r][stream], gate < Gates ? weight : x[r][stream]);
                }
            }
        }
#pragma unroll
        for (uint32_t r = 0; r < warp_rows; r++)
            if (float sum = sum_across_lanes(sums[r]); row + r < end)
                job.sums[((size_t)(row + r) * gridDim.x + blockIdx.x) * slice_sums + lane] = sum;
    }
}

/* What a warp needs for the gates of a row, one in each lane. */
struct gate_lane {
    uint32_t lane = threadIdx.x % 32;
    float scale = 0.0f, base = 0.0f;

    __device__ explicit gate_lane(const mixer_job &job) {
        if (lane < job.n_gates())
            scale = job.op.scales[min(lane / LKS_STREAMS, 2u)], base = job.op.base[lane];
    }

    __device__ float logit(const mixer_job &job, uint32_t row) const {
        constexpr uint32_t in_flight = 32;
        uint32_t n_slices = count_slices(job.op.dim);
        const float *sums = job.sums + (size_t)row * n_slices * slice_sums + lane;
        float sum = 0.0f;
        for (uint32_t first = 0; first < n_slices; first += in_flight) {
            float parts[in_flight];
#pragma unroll
            for (uint32_t i = 0; i < in_flight; i++)
                parts[i] = first + i < n_slices ? sums[(first + i) * slice_sums] : 0.0f;
#pragma unroll
            for (float part : parts)
                sum += part;
        }
        float squares = __shfl_sync(all_lanes, sum, squares_at);
        return fmaf(sum * rsqrtf(squares / (float)(LKS_STREAMS * job.op.dim) + job.op.norm_eps), scale, base);
    }
};

/* Over the four lanes that lie `stride` apart. */
template <class Combine>
__device__ __forceinline__ float reduce_four(float value, int stride, Combine combine) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, stride));
    return combine(value, __shfl_xor_sync(all_lanes, value, 2 * stride));
}

/* Lane 4j + k, of each 16, has element [j][k]. */
__device__ float balance(float logit, uint32_t iterations, float eps) {
    float value = __expf(logit - reduce_four(logit, 1, larger{}));
    value = __fdividef(value, reduce_four(value, 1, add{})) + eps;
    for (uint32_t i = 0; i < iterations; i++) {
        if (i > 0)
            value = __fdividef(value, reduce_four(value, 1, add{}) + eps);
        value = __fdividef(value, reduce_four(value, LKS_STREAMS, add{}) + eps);
    }
    return value;
}

__device__ void find_later_gates(const mixer_job &job, const gate_lane &own, uint32_t row) {
    constexpr uint32_t first_carry = 2 * LKS_STREAMS, n_carries = LKS_STREAMS * LKS_STREAMS;
    float logit = own.logit(job, row), *gates = job.gates + (size_t)row * LKS_STREAM_GATES;
    float carry = balance(__shfl_sync(all_lanes, logit, first_carry + own.lane % n_carries),
                          job.op.iterations, job.op.eps);
    if (own.lane / LKS_STREAMS == 1)
        gates[own.lane] = 2.0f * lks_sigmoid(logit);
    if (own.lane < n_carries)
        gates[first_carry + own.lane] = carry;
}

/* A block takes a row. Those past the rows find the gates that expanding needs meanwhile, a warp for each
 * row. */
__global__ void __launch_bounds__(row_threads) collapse_rows(const __grid_constant__ mixer_job job) {
    __shared__ float pre[LKS_STREAMS];
    start_next_kernel();
    gate_lane own(job);
    uint32_t dim = job.op.dim;
    prefetch_row(job.op.norm, dim);
    await_earlier_kernels();
    if (blockIdx.x >= job.out.rows) {
        uint32_t row = (blockIdx.x - job.out.rows) * (row_threads / 32) + threadIdx.x / 32;
        if (row < job.out.rows)
            find_later_gates(job, own, row);
        return;
    }
    if (threadIdx.x < 32)
        if (float logit = own.logit(job, blockIdx.x); own.lane < LKS_STREAMS)
            pre[own.lane] = lks_sigmoid(logit) + job.op.eps;
    __syncthreads();
    const float *streams = job.streams_of(blockIdx.x);
    write_normed_row<2>(job.out, job.op.norm, dim, job.op.norm_eps, [&](uint32_t col) {
        float2 sum = {0.0f, 0.0f};
#pragma unroll
        for (uint32_t j = 0; j < LKS_STREAMS; j++) {
            float2 pair = col < dim ? *reinterpret_cast<const float2 *>(streams + j * dim + col) : float2{};
            sum = {fmaf(pre[j], pair.x, sum.x), fmaf(pre[j], pair.y, sum.y)};
        }
        return sum;
    });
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
        after[k] = add_scaled({}, gates[LKS_STREAMS + k], added);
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
    float sum = 0.0f;
#pragma unroll
    for (uint32_t j = 0; j < LKS_STREAMS; j++)
        sum += streams[(row * LKS_STREAMS + j) * dim + col];
    y[row * y_stride + col] = sum / LKS_STREAMS;
}

} // namespace

void collapse_streams(lks_device *device, const float *streams, const lks_mixer *mixer) {
    if (mixer->dim > device->limits.stream_dim || mixer->dim % 4 != 0)
        return refuse(device, "a mixer is wider than there is room for, or not a multiple of 4");
    uint32_t n_rows = device->operand_rows = mixer->is_head ? device->plan.n_outputs : device->plan.n_rows;
    mixer_job job = {*mixer,
                     streams,
                     mixer->is_head ? device->plan.output_rows : nullptr,
                     device->stream_sums,
                     device->stream_gates,
                     current_operand(device)};
    launch(device, mixer->is_head ? project_slices<LKS_STREAMS> : project_slices<LKS_STREAM_GATES>,
           dim3(count_slices(mixer->dim), ceil_div(n_rows, project_block_rows)), 32 * project_warps, 0, job);
    launch(device, collapse_rows, n_rows + (mixer->is_head ? 0 : ceil_div(n_rows, row_threads / 32)),
           row_threads, 0, job);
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

/* kernels/gpu/streams.cuh: collapses a row's streams into the operand. */
#pragma once

#include "kernels/gpu/rows.cuh"

namespace lks {

constexpr uint32_t squares_at = LKS_STREAM_GATES; /* among a row's dot products */
constexpr uint32_t row_dots = 32;                 /* the gates, then the squares, then padding */

struct mixer_job {
    lks_mixer op;
    const float *streams;
    const uint32_t *rows; /* NULL for all */
    uint32_t n_rows;
    float *dots;  /* [row][row_dots][stream] */
    float *gates; /* [row][LKS_STREAM_GATES] */

    __device__ const float *streams_of(uint32_t row) const {
        return streams + (size_t)(rows ? rows[row] : row) * LKS_STREAMS * op.dim;
    }
    __host__ __device__ uint32_t n_gates() const {
        return op.is_head ? LKS_STREAMS : LKS_STREAM_GATES;
    }
};

/* Finds the job's dot products. */
void project_streams(lks_device *device, const mixer_job &job);

/* What a warp needs for the gates of a row, one in each lane. */
struct gate_lane {
    uint32_t lane = threadIdx.x % 32;
    float scale = 0.0f, base = 0.0f;

    __device__ explicit gate_lane(const mixer_job &job) {
        if (lane < job.n_gates())
            scale = job.op.scales[min(lane / LKS_STREAMS, 2u)], base = job.op.base[lane];
    }

    __device__ float logit(const mixer_job &job, uint32_t row) const {
        float4 dots = reinterpret_cast<const float4 *>(job.dots)[(size_t)row * row_dots + lane];
        float sum = 0.0f + dots.x + dots.y + dots.z + dots.w;
        return fmaf(sum * inverse_rms(shuffle(sum, squares_at), LKS_STREAMS * job.op.dim, job.op.norm_eps),
                    scale, base);
    }
};

/* Halves the four lanes that lie `stride` apart. */
template <class Combine>
__device__ __forceinline__ float reduce_four(float value, uint32_t stride, Combine combine) {
    value = combine(value, shuffle_xor(value, 2 * stride));
    return combine(value, shuffle_xor(value, stride));
}

/* Lane 4j + k, of each 16, has element [j][k]. */
__device__ inline float balance(float logit, uint32_t iterations, float eps) {
    float value = lks_exp2((logit - reduce_four(logit, 1, larger{})) * LKS_LOG2E);
    value = value / reduce_four(value, 1, add{}) + eps;
    for (uint32_t i = 0; i < iterations; i++) {
        if (i > 0)
            value /= reduce_four(value, 1, add{}) + eps;
        value /= reduce_four(value, LKS_STREAMS, add{}) + eps;
    }
    return value;
}

__device__ inline void find_later_gates(const mixer_job &job, const gate_lane &own, uint32_t row) {
    constexpr uint32_t first_carry = 2 * LKS_STREAMS, n_carries = LKS_STREAMS * LKS_STREAMS;
    float logit = own.logit(job, row), *gates = job.gates + (size_t)row * LKS_STREAM_GATES;
    float carry = balance(shuffle(logit, first_carry + own.lane % n_carries), job.op.iterations, job.op.eps);
    if (own.lane / LKS_STREAMS == 1)
        gates[own.lane] = 2.0f * lks_sigmoid(logit);
    if (own.lane < n_carries)
        gates[first_carry + own.lane] = carry;
}

/* A block takes a row. Those past the rows find the gates that expanding needs meanwhile, a warp for each
 * row. */
template <class Out>
__global__ void __launch_bounds__(row_threads) collapse_rows(LKS_IN_PLACE mixer_job job, Out out) {
    __shared__ float pre[LKS_STREAMS];
    __shared__ row_norm::space held;
    start_next_kernel();
    gate_lane own(job);
    uint32_t dim = job.op.dim;
    row_norm norm(held, job.op.norm, dim);
    await_earlier_kernels();
    if (blockIdx.x >= job.n_rows) {
        uint32_t row = (blockIdx.x - job.n_rows) * (row_threads / 32) + threadIdx.x / 32;
        if (row < job.n_rows)
            find_later_gates(job, own, row);
        return;
    }
    if (threadIdx.x < 32)
        if (float logit = own.logit(job, blockIdx.x); own.lane < LKS_STREAMS)
            pre[own.lane] = lks_sigmoid(logit) + job.op.eps;
    sync_block();
    const float *streams = job.streams_of(blockIdx.x);
    norm.write(out, job.op.norm_eps, [&](uint32_t col) {
        float2 sum = {0.0f, 0.0f};
#pragma unroll
        for (uint32_t j = 0; j < LKS_STREAMS; j++) {
            float2 pair = col < dim ? *reinterpret_cast<const float2 *>(streams + j * dim + col) : float2{};
            sum = {fmaf(pre[j], pair.x, sum.x), fmaf(pre[j], pair.y, sum.y)};
        }
        return sum;
    });
}

template <class Out> void collapse_streams(lks_device *device, const float *streams, const lks_mixer *mixer) {
    if (mixer->dim > device->limits.stream_dim || mixer->dim % 4 != 0)
        return refuse(device, "a mixer is wider than there is room for, or not a multiple of 4");
    Out out = begin_operand<Out>(device, mixer->is_head ? device->plan.n_outputs : device->plan.n_rows);
    mixer_job job = {*mixer,
                     streams,
                     mixer->is_head ? device->plan.output_rows : nullptr,
                     out.rows,
                     device->stream_dots,
                     device->stream_gates};
    project_streams(device, job);
    launch(device, collapse_rows<Out>, out.rows + (mixer->is_head ? 0 : ceil_div(out.rows, row_threads / 32)),
           row_threads, 0, job, out);
}

} // namespace lks

/* kernels/mla/gpu/passes.cu: queues both passes, and holds the small kernels at the backward's two ends. */
#include "kernels/mla/gpu/queue.cuh"

namespace lks::mla {
namespace {

constexpr uint32_t warps = 8, threads = 32 * warps;

/* A warp takes a head of a token, and also zeroes the padding of its dq. */
__global__ void __launch_bounds__(threads) find_deltas(LKS_IN_PLACE lks_mla_job job) {
    uint32_t lane = threadIdx.x % 32, at = blockIdx.x * warps + warp_index();
    if (at >= job.n_tokens * job.n_heads)
        return;
    const auto *o = reinterpret_cast<const uint4 *>(job.o + (size_t)at * dim) + 2 * lane;
    const auto *d_o = reinterpret_cast<const uint4 *>(job.d_o + (size_t)at * dim) + 2 * lane;
    float sum = 0.0f;
#pragma unroll
    for (uint32_t i = 0; i < 2; i++) {
        uint4 a = o[i], b = d_o[i];
        sum = add_products(sum, widen_bf16s({a.x, a.y}), widen_bf16s({b.x, b.y}));
        sum = add_products(sum, widen_bf16s({a.z, a.w}), widen_bf16s({b.z, b.w}));
    }
    sum = warp_reduce(sum, add{});
    if (lane == 0)
        job.deltas[at] = sum - (job.dlse ? job.dlse[at] : 0.0f);
    if (dim + 2 * lane < job.width)
        *reinterpret_cast<uint32_t *>(job.dq + (size_t)at * job.width + dim + 2 * lane) = 0;
}

/* A warp takes a head. */
__global__ void __launch_bounds__(32) find_dsink(LKS_IN_PLACE lks_mla_job job) {
    constexpr uint32_t in_flight = 32;
    float sum = 0.0f, sink = job.sink[blockIdx.x];
    for (uint32_t first = threadIdx.x; first < job.n_tokens; first += 32 * in_flight) {
        float lses[in_flight], deltas[in_flight];
#pragma unroll
        for (uint32_t i = 0; i < in_flight; i++) {
            size_t at = (size_t)min(first + 32 * i, job.n_tokens - 1) * job.n_heads + blockIdx.x;
            lses[i] = job.lse[at], deltas[i] = job.deltas[at];
        }
#pragma unroll
        for (uint32_t i = 0; i < in_flight; i++)
            if (first + 32 * i < job.n_tokens)
                sum = lks_mla_add_to_dsink(sum, sink, lses[i], deltas[i]);
    }
    sum = warp_reduce(sum, add{});
    if (threadIdx.x == 0)
        job.dsink[blockIdx.x] = sum;
}

/* A warp takes a row. */
__global__ void __launch_bounds__(threads) round_sums(LKS_IN_PLACE lks_mla_job job) {
    size_t row = (size_t)blockIdx.x * warps + threadIdx.x / 32;
    for (uint32_t col = threadIdx.x % 32 * 4; row < job.n_kv_rows && col < job.width; col += 128) {
        float4 sums = {};
        if (col < dim)
            sums = *reinterpret_cast<const float4 *>(job.sums + row * dim + col);
        *reinterpret_cast<uint2 *>(job.dkv + row * job.width + col) = {rounded_bf16s(sums.x, sums.y),
                                                                       rounded_bf16s(sums.z, sums.w)};
    }
}

bool succeeded(gpu_error error, lks_fault *fault) {
    return error == gpu_success ||
           lks_fault_set(fault, LKS_STATUS_FAULT, LKS_RUNTIME " failed: %s", GPU(GetErrorString)(error));
}

bool open_queue(queue *to, math_stages *stages, const lks_mla_job &job, lks_fault *fault) {
    *to = {static_cast<GPU(Stream_t)>(job.stream), 1, 0, gpu_success};
    *stages = portable_stages();
#ifdef __CUDACC__
    int card = 0, n_processors = 0, shared_bytes = 0;
    if (!succeeded(cudaGetDevice(&card), fault) ||
        !succeeded(cudaDeviceGetAttribute(&n_processors, cudaDevAttrMultiProcessorCount, card), fault) ||
        !succeeded(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, card),
                   fault))
        return false;
    to->n_processors = n_processors, to->shared_bytes = shared_bytes;
#endif
#ifdef LKS_MLA_TENSOR
    if (job.math != LOCKSTEP_MLA_PORTABLE && find_tensor_stages(stages))
        return true;
#endif
    return job.math != LOCKSTEP_MLA_TENSOR ||
           lks_fault_set(fault, LKS_STATUS_UNSUPPORTED, "this library has no tensor-core code for this card");
}

/* A batch that fills every SM equally leaves none idle at its end. */
uint32_t choose_batch(const queue &to, const lks_mla_job &job) {
    bool is_free = job.batch_tokens < job.n_tokens && job.batch_tokens > to.n_processors;
    return is_free ? job.batch_tokens / to.n_processors * to.n_processors : job.batch_tokens;
}

} // namespace
} // namespace lks::mla

using namespace lks;
using namespace lks::mla;

bool LKS_MLA_NAME(forward)(const lks_mla_job *job, lks_fault *fault) {
    queue to;
    math_stages stages;
    if (!open_queue(&to, &stages, *job, fault))
        return false;
    stages.attend(to, *job);
    return succeeded(to.error, fault);
}

bool LKS_MLA_NAME(backward)(const lks_mla_job *job, lks_fault *fault) {
    queue to;
    math_stages stages;
    if (!open_queue(&to, &stages, *job, fault))
        return false;
    if (job->n_kv_rows > 0)
        to.error = GPU(MemsetAsync)(job->sums, 0, (size_t)job->n_kv_rows * dim * sizeof(float), to.stream);
    to.launch(find_deltas, ceil_div(job->n_tokens * job->n_heads, warps), threads, 0, *job);
    if (job->sink)
        to.launch(find_dsink, job->n_heads, 32, 0, *job);
    for (uint32_t first = 0, step = choose_batch(to, *job); first < job->n_tokens; first += step) {
        batch tokens = {first, min(step, job->n_tokens - first)};
        stages.find_dq(to, *job, tokens);
        stages.find_partials(to, *job, tokens);
        add_partials(to, *job, tokens);
    }
    to.launch(round_sums, ceil_div(job->n_kv_rows, warps), threads, 0, *job);
    return succeeded(to.error, fault);
}

/* kernels/cuda/rows.cu: RMS norms and SwiGLU with few steps between their first load and their last store. A
 * thread takes chunks of 8 columns. */
#include "kernels/cuda/operand.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/bulk_copy.cuh"
#endif

namespace lks {
namespace {

constexpr uint32_t chunk_cols = 8, norm_chunks = 2, max_threads = 1024, cluster_blocks = 8;

struct chunk {
    float at[chunk_cols];

    /* Zeros follow the row. */
    template <bool Aligned>
    __device__ __forceinline__ static chunk load(const float *row, uint32_t col, uint32_t dim) {
        chunk loaded = {};
        if constexpr (Aligned) {
            if (col < dim) {
                const float4 *from = reinterpret_cast<const float4 *>(row + col);
                float4 a = from[0], b = from[1];
                loaded = {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
            }
        } else {
#pragma unroll
            for (uint32_t i = 0; i < chunk_cols; i++)
                loaded.at[i] = col + i < dim ? row[col + i] : 0.0f;
        }
        return loaded;
    }

    __device__ __forceinline__ void store(const operand &out, size_t index, float lift) const {
        uint32_t pairs[4];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            pairs[i] = as_bits(__floats2half2_rn(at[2 * i] * lift, at[2 * i + 1] * lift));
        if (!out.is_narrow) {
            *reinterpret_cast<uint4 *>(out.values + index) = {pairs[0], pairs[1], pairs[2], pairs[3]};
            return;
        }
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            *reinterpret_cast<uint32_t *>(out.values + index + 8 * i) = pairs[i];
    }
};

bool is_aligned(lks_columns x, uint32_t dim) {
    return reinterpret_cast<uintptr_t>(x.first) % 16 == 0 && x.stride % 4 == 0 && dim % chunk_cols == 0;
}

/* Magnitudes sort as their bits do. */
__device__ __forceinline__ float warp_largest(float magnitude) {
    return lks_f32_from_bits(warp_highest(lks_f32_bits(magnitude)));
}

/* One reduction finds both the squares and the scale, which comes from the row's largest x * weight. */
template <bool Aligned>
__global__ void __launch_bounds__(max_threads)
    norm_chunked_rows(operand out, lks_columns x, const float *weight, uint32_t dim, float eps,
                      const uint32_t *rows) {
    __shared__ float2 by_warp[max_threads / 32];
    start_next_kernel();
    const float *row = row_of(x, rows ? rows[blockIdx.x] : blockIdx.x);
    auto col = [&](uint32_t i) { return (i * blockDim.x + threadIdx.x) * chunk_cols; };
    chunk weights[norm_chunks], values[norm_chunks];
#pragma unroll
    for (uint32_t i = 0; i < norm_chunks; i++)
        weights[i] = chunk::load<Aligned>(weight, col(i), dim);
    await_earlier_kernels();
    float squares = 0.0f, largest = 0.0f;
#pragma unroll
    for (uint32_t i = 0; i < norm_chunks; i++)
        values[i] = chunk::load<Aligned>(row, col(i), dim);
#pragma unroll
    for (uint32_t i = 0; i < norm_chunks * chunk_cols; i++) {
        float &value = values[i / chunk_cols].at[i % chunk_cols];
        squares = fmaf(value, value, squares);
        value *= weights[i / chunk_cols].at[i % chunk_cols];
        largest = fmaxf(largest, fabsf(value));
    }
    float2 own = {warp_reduce(squares, add{}), warp_largest(largest)};
    if (threadIdx.x % 32 == 0)
        by_warp[threadIdx.x / 32] = own;
    __syncthreads();
    squares = 0.0f;
#pragma unroll 8
    for (uint32_t warp = 0; warp < blockDim.x / 32; warp++)
        squares += by_warp[warp].x, largest = fmaxf(largest, by_warp[warp].y);
    float inverse = inverse_rms(squares, dim, eps);
    int headroom = f16_headroom(largest * inverse);
#pragma unroll
    for (uint32_t i = 0; i < norm_chunks; i++) {
#pragma unroll
        for (float &value : values[i].at)
            value *= inverse;
        if (col(i) < round_up(dim, operand_col_unit))
            values[i].store(out, out.index(blockIdx.x, col(i)), lks_pow2(headroom));
    }
    if (threadIdx.x == 0)
        out.scales[blockIdx.x] = lks_pow2(-headroom);
}

/* One SM would take longer to read a row than a cluster takes to agree on its scale. */
__global__ void __launch_bounds__(max_threads)
    swiglu_in_clusters(operand out, lks_columns gate_up, uint32_t dim, float limit) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ uint64_t barrier;
    __shared__ uint32_t row_largest;
    uint32_t heard = shared_address(&barrier);
    start_next_kernel();
    if (threadIdx.x == 0) {
        row_largest = 0;
        init_barrier(heard, 1);
        arrive_expecting(heard, cluster_blocks * blockDim.x / 32 * sizeof row_largest);
    }
    sync_cluster();
    uint32_t row = blockIdx.y, col = (blockIdx.x * blockDim.x + threadIdx.x) * chunk_cols;
    const float *gates = row_of(gate_up, row);
    await_earlier_kernels();
    chunk values = chunk::load<true>(gates, col, dim), ups = chunk::load<true>(gates + dim, col, dim);
    float largest = 0.0f;
#pragma unroll
    for (uint32_t i = 0; i < chunk_cols; i++) {
        values.at[i] = operand::swiglu(lks_clamp_gate(values.at[i], limit), lks_clamp_up(ups.at[i], limit));
        largest = fmaxf(largest, fabsf(values.at[i]));
    }
    largest = warp_largest(largest);
    if (threadIdx.x % 32 < cluster_blocks)
        raise_in_block(threadIdx.x % 32, &row_largest, lks_f32_bits(largest), heard);
    await_barrier(heard, 0);
    int headroom = f16_headroom(lks_f32_from_bits(row_largest));
    if (col < round_up(dim, operand_col_unit))
        values.store(out, out.index(row, col), lks_pow2(headroom));
    if (col == 0)
        out.scales[row] = lks_pow2(-headroom);
#endif
}

/* A thread takes the 16 columns of one of the experts' mmas, which it can store together. */
__global__ void __launch_bounds__(max_threads)
    swiglu_for_experts(expert_rows out, lks_columns gate_up, uint32_t dim, float limit,
                       const uint32_t *rows) {
    __shared__ float by_warp[max_threads / 32];
    start_next_kernel();
    uint32_t first_col = threadIdx.x / 8 * operand_col_unit + threadIdx.x % 8 * 4;
    await_earlier_kernels();
    const float *gates = row_of(gate_up, rows[blockIdx.x]);
    auto load = [&](const float *row, uint32_t col) {
        return *reinterpret_cast<const float4 *>(row + min(col, dim - 4));
    };
    float4 values[4], ups[4];
#pragma unroll
    for (uint32_t t = 0; t < 4; t++)
        values[t] = load(gates, first_col + 32 * t), ups[t] = load(gates + dim, first_col + 32 * t);
    float largest = 0.0f;
#pragma unroll
    for (uint32_t t = 0; t < 4; t++) {
        auto gated = [&](float gate, float up) {
            float value = expert_rows::swiglu(lks_clamp_gate(gate, limit), lks_clamp_up(up, limit));
            largest = fmaxf(largest, fabsf(value));
            return first_col + 32 * t < dim ? value : 0.0f;
        };
        values[t] = {gated(values[t].x, ups[t].x), gated(values[t].y, ups[t].y), gated(values[t].z, ups[t].z),
                     gated(values[t].w, ups[t].w)};
    }
    largest = warp_largest(largest);
    if (threadIdx.x % 32 == 0)
        by_warp[threadIdx.x / 32] = largest;
    __syncthreads();
    int headroom = f16_headroom(warp_largest(by_warp[min(threadIdx.x % 32, blockDim.x / 32 - 1)]));
    auto pair = [lift = lks_pow2(headroom)](float first, float second) {
        return as_bits(__floats2half2_rn(first * lift, second * lift));
    };
    if (first_col < out.pitch) {
        auto *to = reinterpret_cast<uint4 *>(out.values + out.index(blockIdx.x, first_col));
        to[0] = {pair(values[0].x, values[0].y), pair(values[1].x, values[1].y),
                 pair(values[2].x, values[2].y), pair(values[3].x, values[3].y)};
        to[1] = {pair(values[0].z, values[0].w), pair(values[1].z, values[1].w),
                 pair(values[2].z, values[2].w), pair(values[3].z, values[3].w)};
    }
    if (threadIdx.x == 0)
        out.scales[blockIdx.x] = lks_pow2(-headroom);
}

uint32_t threads_for(uint32_t dim, uint32_t chunks_each) {
    return round_up(ceil_div(round_up(dim, operand_col_unit), chunk_cols * chunks_each), 32u);
}

} // namespace

template <>
void launch_norm(lks_device *device, operand out, lks_columns x, const float *weight, uint32_t dim, float eps,
                 const uint32_t *rows) {
    uint32_t threads = threads_for(dim, norm_chunks);
    auto kernel = threads > max_threads                                ? norm_rows<operand>
                  : is_aligned(x, dim) && is_aligned({weight, 0}, dim) ? norm_chunked_rows<true>
                                                                       : norm_chunked_rows<false>;
    launch(device, kernel, out.rows, min(threads, row_threads), 0, out, x, weight, dim, eps, rows);
}

template <> void swiglu_columns<operand>(lks_device *device, lks_columns gate_up, uint32_t dim, float limit) {
    operand out = begin_operand<operand>(device, device->plan.n_rows);
    uint32_t threads = threads_for(dim, cluster_blocks);
    if (!uses_hopper_code(device) || out.rows > narrow_max_rows || threads > max_threads ||
        !is_aligned(gate_up, dim))
        return launch_swiglu(device, out, out.rows, gate_up, dim, limit);
    launch(device, swiglu_in_clusters, {dim3(cluster_blocks, out.rows), cluster_blocks}, threads, 0, out,
           gate_up, dim, limit);
}

void swiglu_pairs(lks_device *device, expert_rows out, uint32_t n_pairs, lks_columns gate_up, uint32_t dim,
                  float limit, const uint32_t *pairs) {
    uint32_t threads = threads_for(dim, 2);
    if (device->plain || threads > max_threads || !is_aligned(gate_up, dim))
        return launch_swiglu(device, out, n_pairs, gate_up, dim, limit, pairs);
    launch(device, swiglu_for_experts, n_pairs, threads, 0, out, gate_up, dim, limit, pairs);
}

} // namespace lks

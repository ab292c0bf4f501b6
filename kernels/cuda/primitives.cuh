/* kernels/cuda/primitives.cuh: the PTX instructions and reductions that several kernels use. */
#pragma once

#include <cuda_fp16.h>

#include "kernels/scalar.h"

namespace lks {

constexpr uint32_t all_lanes = 0xFFFFFFFFu;

__device__ __forceinline__ void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Every kernel calls this before it ends, so waiting for one predecessor waits for all. */
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

__device__ __forceinline__ void copy_16(uint32_t shared, const void *global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

__device__ __forceinline__ void copy_16_or_zero(uint32_t shared, const void *global, bool real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
                 "r"(real ? 16 : 0)
                 : "memory");
}

/* Copies Bytes with Threads threads, of which the caller is number `thread`. */
template <int Bytes, int Threads>
__device__ __forceinline__ void copy_block(uint32_t shared, const void *global, uint32_t thread) {
#pragma unroll
    for (int at = 0; at < Bytes; at += 16 * Threads)
        if (at + 16 * Threads <= Bytes || at + 16 * thread < Bytes)
            copy_16(shared + at + 16 * thread, (const uint8_t *)global + at + 16 * thread);
}

__device__ __forceinline__ void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int StillRunning> __device__ __forceinline__ void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(StillRunning) : "memory");
}

__device__ __forceinline__ void load_matrices(uint32_t (&out)[4], uint32_t shared) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared)
                 : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&out)[4], uint32_t shared) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared)
                 : "memory");
}

/* sum[16 x 8] += a[16 x 16] b[16 x 8] */
__device__ __forceinline__ void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ __half2 as_halves(uint32_t bits) {
    return reinterpret_cast<const __half2 &>(bits);
}

__device__ __forceinline__ uint32_t as_bits(__half2 halves) {
    return reinterpret_cast<const uint32_t &>(halves);
}

/* The e that puts largest * 2^e in [2^14, 2^15), which is as high as f16 safely goes. */
__device__ __forceinline__ int f16_headroom(float largest) {
    return max(-100, min(100, 141 - (int)(lks_f32_bits(largest) >> 23 & 0xFF)));
}

/* A butterfly over lanes 16, 8, 4, 2 and 1 apart; every lane gets the result. */
template <class T, class Combine> __device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(all_lanes, value, distance));
    return value;
}

constexpr uint32_t row_threads = 1024;
/* That share an SM. Only the data-centre architectures hold 2,048 threads. */
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr uint32_t row_blocks = 2;
#else
constexpr uint32_t row_blocks = 1;
#endif

/* warp_reduce within each warp of a block of row_threads, then across the warps. */
template <class T, class Combine> __device__ __forceinline__ T block_reduce(T value, Combine combine) {
    __shared__ T by_warp[row_threads / 32];
    value = warp_reduce(value, combine);
    __syncthreads();
    if (threadIdx.x % 32 == 0)
        by_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_reduce(by_warp[threadIdx.x % 32], combine);
}

/* The sum over the threads before this one, in a block of row_threads. */
__device__ __forceinline__ uint32_t block_sum_before(uint32_t value) {
    __shared__ uint32_t by_warp[row_threads / 32];
    uint32_t lane = threadIdx.x % 32, through = value;
#pragma unroll
    for (uint32_t distance = 1; distance < 32; distance *= 2) {
        uint32_t earlier = __shfl_up_sync(all_lanes, through, distance);
        through += lane >= distance ? earlier : 0;
    }
    __syncthreads();
    if (lane == 31)
        by_warp[threadIdx.x / 32] = through;
    __syncthreads();
    return __reduce_add_sync(all_lanes, lane < threadIdx.x / 32 ? by_warp[lane] : 0) + through - value;
}

/* Ordered as the floats are, with both zeros equal and NaN lowest. */
__device__ __forceinline__ uint32_t ordered_bits(float value) {
    uint32_t bits = lks_f32_bits(value + 0.0f);
    return isnan(value) ? 0 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

/* NaN becomes the lowest. */
__device__ __forceinline__ float within_f16(float value) {
    return fminf(fmaxf(value, -LKS_F16_MAX), LKS_F16_MAX);
}

__device__ __forceinline__ uint32_t saturated_halves(float first, float second) {
    return as_bits(__floats2half2_rn(within_f16(first), within_f16(second)));
}

__device__ __forceinline__ float4 add_scaled(float4 sum, float gain, float4 x) {
    return {fmaf(gain, x.x, sum.x), fmaf(gain, x.y, sum.y), fmaf(gain, x.z, sum.z), fmaf(gain, x.w, sum.w)};
}

struct add {
    template <class T> __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct larger {
    template <class T> __device__ T operator()(T a, T b) const {
        return max(a, b);
    }
};

} // namespace lks

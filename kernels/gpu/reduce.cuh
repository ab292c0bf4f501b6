/* kernels/gpu/reduce.cuh: sums and maxima over a warp or a block. */
#pragma once

#include "kernels/gpu/lanes.cuh"

namespace lks {

struct add {
    template <class T> __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

/* NaN is passed over. */
struct larger {
    __device__ float operator()(float a, float b) const {
        return fmaxf(a, b);
    }
    template <class T> __device__ T operator()(T a, T b) const {
        return max(a, b);
    }
};

/* Halves each group of neighbouring lanes; all of them get the result. */
template <uint32_t Lanes = 32, class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (uint32_t distance = Lanes / 2; distance > 0; distance /= 2)
        value = combine(value, shuffle_xor(value, distance));
    return value;
}

/* Of `least` and the values of the lanes before this one. */
__device__ __forceinline__ float largest_before(float value, float least) {
    uint32_t lane = threadIdx.x % 32;
    value = shuffle(value, (lane - 1) % 32);
    value = lane > 0 ? fmaxf(value, least) : least;
#pragma unroll
    for (uint32_t distance = 1; distance < 32; distance *= 2)
        value = fmaxf(value, shuffle(value, lane >= distance ? lane - distance : 0));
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
    sync_block();
    if (threadIdx.x % 32 == 0)
        by_warp[threadIdx.x / 32] = value;
    sync_block();
    return warp_reduce(by_warp[threadIdx.x % 32], combine);
}

__device__ __forceinline__ uint32_t warp_total(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(all_lanes, value);
#else
    return warp_reduce(value, add{});
#endif
}

__device__ __forceinline__ uint32_t warp_highest(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(all_lanes, value);
#else
    return warp_reduce(value, larger{});
#endif
}

/* The sum over the threads before this one, in a block of Threads. */
template <uint32_t Threads = row_threads>
__device__ __forceinline__ uint32_t block_sum_before(uint32_t value) {
    __shared__ uint32_t by_warp[Threads / 32];
    uint32_t lane = threadIdx.x % 32, through = value;
#pragma unroll
    for (uint32_t distance = 1; distance < 32; distance *= 2) {
        uint32_t earlier = shuffle(through, (lane - distance) % 32);
        through += lane >= distance ? earlier : 0;
    }
    sync_block();
    if (lane == 31)
        by_warp[threadIdx.x / 32] = through;
    sync_block();
    return warp_total(lane < threadIdx.x / 32 ? by_warp[lane] : 0) + through - value;
}

/* Goes on with this lane's chain of dot(x, x). */
__device__ __forceinline__ float add_squares(float squares, const float *x, uint32_t count) {
#pragma unroll 16
    for (uint32_t i = threadIdx.x % 32; i < count; i += 32)
        squares = fmaf(x[i], x[i], squares);
    return squares;
}

__device__ __forceinline__ float inverse_rms(float squares, uint32_t dim, float eps) {
    return 1.0f / sqrtf(squares / (float)dim + eps);
}

/* A whole number that sorts as the float does. */
__device__ __forceinline__ uint32_t rank_of(float value) {
    uint32_t bits = lks_f32_bits(value);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

/* A rank above 0, in which both zeros are equal, and NaN is -infinity. */
__device__ __forceinline__ uint32_t ordered_bits(float value) {
    return rank_of(value > -INFINITY ? value + 0.0f : -INFINITY);
}

__device__ __forceinline__ float4 add_scaled(float4 sum, float gain, float4 x) {
    return {fmaf(gain, x.x, sum.x), fmaf(gain, x.y, sum.y), fmaf(gain, x.z, sum.z), fmaf(gain, x.w, sum.w)};
}

/* Four more links of a chain. */
__device__ __forceinline__ float add_products(float sum, float4 a, float4 b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

} // namespace lks

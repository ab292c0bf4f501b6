/* kernels/gpu/lanes.cuh: the instructions that differ between vendors.
 * A warp is 32 neighbouring threads: a whole wave, or half of a wave of 64. Its lanes call the functions that
 * exchange values together, and rely on running in step nowhere else. */
#pragma once

#include "kernels/gpu/vendor.cuh"
#include "kernels/scalar.h"

namespace lks {

#ifdef __CUDACC__

constexpr uint32_t all_lanes = 0xFFFFFFFFu;

template <class T> __device__ __forceinline__ T shuffle(T value, uint32_t lane) {
    return __shfl_sync(all_lanes, value, (int)lane);
}

template <class T> __device__ __forceinline__ T shuffle_xor(T value, uint32_t distance) {
    return __shfl_xor_sync(all_lanes, value, (int)distance);
}

__device__ __forceinline__ uint32_t ballot(bool vote) {
    return __ballot_sync(all_lanes, vote);
}

/* The shuffle tells the compiler that the lanes agree, so what follows from it takes no register of theirs.
 */
__device__ __forceinline__ uint32_t warp_index() {
    return shuffle(threadIdx.x / 32, 0);
}

/* Orders the warp's own use of shared memory. */
__device__ __forceinline__ void sync_warp() {
    __syncwarp();
}

__device__ __forceinline__ void sync_block() {
    __syncthreads();
}

/* sum + the products of four pairs of signed bytes. */
__device__ __forceinline__ int dot_bytes(uint32_t a, uint32_t b, int sum) {
    return __dp4a((int)a, (int)b, sum);
}

/* Of numbers that fit 24 bits. */
__device__ __forceinline__ int small_product(int a, int b) {
    return a * b;
}

/* Replaces each byte, which is below 8, by that byte of the table. */
__device__ __forceinline__ uint32_t look_up_bytes(uint64_t table, uint32_t indices) {
    uint32_t nibbles = __byte_perm(indices | indices >> 4, 0, 0x4420);
    return __byte_perm((uint32_t)table, (uint32_t)(table >> 32), nibbles);
}

/* For an address of which the compiler cannot know that it is not in shared memory. */
__device__ __forceinline__ uint4 load_global(const uint4 *from) {
    return __ldcg(from);
}

__device__ __forceinline__ void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

#else

template <class T> __device__ __forceinline__ T shuffle(T value, uint32_t lane) {
    return __shfl(value, (int)lane, 32);
}

template <class T> __device__ __forceinline__ T shuffle_xor(T value, uint32_t distance) {
    return __shfl_xor(value, (int)distance, 32);
}

__device__ __forceinline__ uint32_t ballot(bool vote) {
    return (uint32_t)(__ballot(vote) >> (__lane_id() & 32));
}

__device__ __forceinline__ uint32_t warp_index() {
    return threadIdx.x / 32;
}

__device__ __forceinline__ void sync_warp() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

/* The __syncthreads of HIP 5's headers does not link with later device libraries. */
__device__ __forceinline__ void sync_block() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

__device__ __forceinline__ int dot_bytes(uint32_t a, uint32_t b, int sum) {
#if __has_builtin(__builtin_amdgcn_sudot4)
    return __builtin_amdgcn_sudot4(true, (int)a, true, (int)b, sum, false);
#elif __has_builtin(__builtin_amdgcn_sdot4)
    return __builtin_amdgcn_sdot4((int)a, (int)b, sum, false);
#else
    for (int shift = 0; shift < 32; shift += 8)
        sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
#endif
}

__device__ __forceinline__ int small_product(int a, int b) {
    return __mul24(a, b);
}

__device__ __forceinline__ uint32_t look_up_bytes(uint64_t table, uint32_t indices) {
    return __builtin_amdgcn_perm((uint32_t)(table >> 32), (uint32_t)table, indices);
}

__device__ __forceinline__ uint4 load_global(const uint4 *from) {
#ifdef __HIP_DEVICE_COMPILE__
    using words = uint32_t __attribute__((ext_vector_type(4)));
    words loaded = *(const words __attribute__((address_space(1))) *)from;
    return {loaded.x, loaded.y, loaded.z, loaded.w};
#else
    return *from;
#endif
}

__device__ __forceinline__ void prefetch(const void *) {}

#endif

/* The lanes of a warp ask for a range together. Its start and size are multiples of 16. */
__device__ __forceinline__ void prefetch_range(const void *start, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x % 32 == 0 && bytes > 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#else
    for (uint32_t at = threadIdx.x % 32 * 128; at < bytes; at += 32 * 128)
        prefetch(static_cast<const uint8_t *>(start) + at);
#endif
}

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

/* Of the low 16 bits. */
__device__ __forceinline__ float widen_half(uint32_t bits) {
    return __half2float(__ushort_as_half((unsigned short)bits));
}

__device__ __forceinline__ float4 widen_bf16s(uint2 bits) {
    return {lks_f32_from_bits(bits.x << 16), lks_f32_from_bits(bits.x & 0xFFFF0000u),
            lks_f32_from_bits(bits.y << 16), lks_f32_from_bits(bits.y & 0xFFFF0000u)};
}

__device__ __forceinline__ uint32_t rounded_bf16s(float first, float second) {
    return lks_f32_to_bf16(first) | (uint32_t)lks_f32_to_bf16(second) << 16;
}

/* NaN becomes the lowest. */
__device__ __forceinline__ float within_f16(float value) {
    return fminf(fmaxf(value, -LKS_F16_MAX), LKS_F16_MAX);
}

/* As lks_f32_to_f16. */
__device__ __forceinline__ uint16_t saturated_half(float value) {
    return __half_as_ushort(__float2half_rn(within_f16(value)));
}

__device__ __forceinline__ uint32_t saturated_halves(float first, float second) {
    return saturated_half(first) | (uint32_t)saturated_half(second) << 16;
}

} // namespace lks

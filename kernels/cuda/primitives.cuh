/* kernels/cuda/primitives.cuh: the PTX instructions and conversions that several kernels use. */
#pragma once

#include "kernels/gpu/reduce.cuh"

namespace lks {

/* Whether a look-up failed because this folder was not compiled for the card. It clears the error. */
inline bool lacks_code(cudaError_t error) {
    cudaGetLastError();
    return error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidSymbol ||
           error == cudaErrorInvalidDeviceFunction;
}

/* A kernel for sm_90a is empty on any other architecture, and so has no barriers. */
template <class Kernel> bool has_hopper_code(Kernel *kernel) {
    cudaFuncAttributes code;
    return cudaFuncGetAttributes(&code, kernel) == cudaSuccess && code.sharedSizeBytes > 0;
}

__device__ __forceinline__ uint8_t *dynamic_shared() {
    extern __shared__ __align__(16) uint8_t all_dynamic_shared[];
    return all_dynamic_shared;
}

__device__ __forceinline__ uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* wgmma swizzles addresses, so its operands start at multiples of this. */
constexpr uint32_t swizzle_alignment = 1024;

template <class Space> constexpr size_t aligned_bytes = sizeof(Space) + swizzle_alignment;

template <class Space> __device__ __forceinline__ Space &aligned_space() {
    return *reinterpret_cast<Space *>(dynamic_shared() +
                                      -shared_address(dynamic_shared()) % swizzle_alignment);
}

/* Barrier 0 is the whole block's. */
__device__ __forceinline__ void sync_warps(uint32_t barrier, uint32_t warps) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(32 * warps) : "memory");
}

/* Counts as one of sync_warps' warps, without waiting. */
__device__ __forceinline__ void signal_warps(uint32_t barrier, uint32_t warps) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(32 * warps) : "memory");
}

template <class T> __device__ __forceinline__ const T *pointer_of_lane(const T *own, uint32_t lane) {
    uintptr_t bits = __shfl_sync(all_lanes, (uintptr_t)own, (int)lane);
    memcpy(&own, &bits, sizeof own);
    return own;
}

/* The compiler would branch around each of these. */
__device__ __forceinline__ float load_if(bool is_real, const float *from) {
    float value = 0.0f;
    asm volatile("{ .reg .pred real; setp.ne.b32 real, %1, 0; @real ld.global.f32 %0, [%2]; }"
                 : "+f"(value)
                 : "r"((uint32_t)is_real), "l"(from));
    return value;
}
__device__ __forceinline__ void store_if(bool is_real, float *to, float value) {
    asm volatile("{ .reg .pred real; setp.ne.b32 real, %0, 0; @real st.global.f32 [%1], %2; }" ::"r"(
                     (uint32_t)is_real),
                 "l"(to), "f"(value));
}

__device__ __forceinline__ void copy_16(uint32_t shared, const void *global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

__device__ __forceinline__ void copy_16_or_zero(uint32_t shared, const void *global, bool real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
                 "r"(real ? 16 : 0)
                 : "memory");
}

/* What a step reads once should not push code and activations out of the L2 cache. */
__device__ __forceinline__ uint64_t read_once_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

__device__ __forceinline__ void copy_16_once_or_zero(uint32_t shared, const void *global, bool real) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared),
                 "l"(global), "r"(real ? 16 : 0), "l"(read_once_policy())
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

__device__ __forceinline__ void mma_bf16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ uint32_t bf16_pair(float first, float second) {
    uint32_t bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
    return bits;
}

__device__ __forceinline__ float fast_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

/* Multiplies a warp's rows g and g + 8. A maximum seldom rises, so most gains are 1. */
template <uint32_t Tiles> __device__ __forceinline__ void scale_rows(float (&sums)[Tiles][4], float2 gains) {
    if (Tiles > 2 && __all_sync(all_lanes, gains.x == 1.0f && gains.y == 1.0f))
        return;
#pragma unroll
    for (auto &tile : sums)
        tile[0] *= gains.x, tile[1] *= gains.x, tile[2] *= gains.y, tile[3] *= gains.y;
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

/* Elements [8 * chunk, 8 * chunk + 8) of a row that is stored as f32, as f16. */
__device__ __forceinline__ uint4 narrowed_chunk(const float *row, uint32_t chunk) {
    const float4 *from = reinterpret_cast<const float4 *>(row) + 2 * chunk;
    float4 a = from[0], b = from[1];
    return {saturated_halves(a.x, a.y), saturated_halves(a.z, a.w), saturated_halves(b.x, b.y),
            saturated_halves(b.z, b.w)};
}

} // namespace lks

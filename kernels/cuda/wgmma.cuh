/* kernels/cuda/wgmma.cuh: Hopper's asynchronous matrix instructions. */
#pragma once

#include "kernels/cuda/primitives.cuh"

namespace lks {

/* Rows of 128 swizzled bytes, in groups of 8 that lie 1,024 bytes apart. */
__device__ __forceinline__ uint64_t swizzled_rows(uint32_t shared) {
    return (shared & 0x3FFFF) >> 4 | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

/* The same memory as a matrix of 64 columns whose rows are summed over. */
__device__ __forceinline__ uint64_t swizzled_columns(uint32_t shared) {
    return (shared & 0x3FFFF) >> 4 | (1024ull >> 4) << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

/* A thread that has written shared memory calls this before the barrier behind which wgmmas read it. */
__device__ __forceinline__ void show_to_wgmmas() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void begin_wgmmas() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_wgmmas() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int StillRunning> __device__ __forceinline__ void await_wgmmas() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(StillRunning) : "memory");
}

#define LKS_BLOCK(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define LKS_FOUR_BLOCKS(i) LKS_BLOCK(i), LKS_BLOCK(i + 1), LKS_BLOCK(i + 2), LKS_BLOCK(i + 3)

/* sums[64 x 128] = a[64 x 16] b[16 x 128], plus the old sums if `keep`. */
__device__ __forceinline__ void wgmma(float (&sums)[16][4], const uint32_t (&a)[4], uint64_t b, bool keep) {
    asm volatile("{\n"
                 ".reg .pred keep;\n"
                 "setp.ne.b32 keep, %69, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
                 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
                 "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
                 "{%64, %65, %66, %67}, %68, keep, 1, 1, 0;\n"
                 "}"
                 : LKS_FOUR_BLOCKS(0), LKS_FOUR_BLOCKS(4), LKS_FOUR_BLOCKS(8), LKS_FOUR_BLOCKS(12)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((uint32_t)keep));
}

/* sums[64 x 32] += a[64 x 16] b[16 x 32], with both in swizzled_rows. */
template <class Format>
__device__ __forceinline__ void wgmma_shared(float (&sums)[4][4], uint64_t a, uint64_t b) {
#define LKS_WGMMA(types)                                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." types " "                                     \
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "                  \
                 "%16, %17, 1, 1, 1, 0, 0;"                                                                  \
                 : LKS_FOUR_BLOCKS(0)                                                                        \
                 : "l"(a), "l"(b))
    if constexpr (Format::is_bf16)
        LKS_WGMMA("bf16.bf16");
    else
        LKS_WGMMA("f16.f16");
#undef LKS_WGMMA
}

/* sums[64 x 64] = a[64 x 16] b[16 x 64], plus the old sums if `keep`, with b in swizzled_columns. */
template <class Format>
__device__ __forceinline__ void wgmma_columns(float (&sums)[8][4], const uint32_t (&a)[4], uint64_t b,
                                              bool keep) {
#define LKS_WGMMA(types)                                                                                     \
    asm volatile("{\n"                                                                                       \
                 ".reg .pred keep;\n"                                                                        \
                 "setp.ne.b32 keep, %37, 0;\n"                                                               \
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32." types " "                                     \
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "                   \
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "         \
                 "{%32, %33, %34, %35}, %36, keep, 1, 1, 1;\n"                                               \
                 "}"                                                                                         \
                 : LKS_FOUR_BLOCKS(0), LKS_FOUR_BLOCKS(4)                                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((uint32_t)keep))
    if constexpr (Format::is_bf16)
        LKS_WGMMA("bf16.bf16");
    else
        LKS_WGMMA("f16.f16");
#undef LKS_WGMMA
}

/* Keeps the compiler from widening a fragment after begin_wgmmas. */
__device__ __forceinline__ void pin_fragment(uint32_t (&a)[4]) {
    asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

/* Keeps the compiler from reading the sums before await_wgmmas. */
template <uint32_t Tiles> __device__ __forceinline__ void pin_sums(float (&sums)[Tiles][4]) {
#pragma unroll
    for (uint32_t i = 0; i < Tiles; i += 4)
        asm volatile("" : LKS_FOUR_BLOCKS(i)::"memory");
}

#undef LKS_FOUR_BLOCKS
#undef LKS_BLOCK

} // namespace lks

/* kernels/cuda/wgmma.cuh: Hopper's asynchronous matrix instructions. */
#pragma once

#include <type_traits>

#include "kernels/cuda/halves.cuh"

namespace lks {

/* Rows of 128 swizzled bytes, in groups of 8 that lie 1,024 bytes apart. */
__device__ __forceinline__ uint64_t swizzled_rows(uint32_t shared) {
    return (shared & 0x3FFFF) >> 4 | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

/* The same memory as a matrix whose rows are summed over, with 64 rows in each slab of 64 columns. */
__device__ __forceinline__ uint64_t swizzled_columns(uint32_t shared) {
    return (shared & 0x3FFFF) >> 4 | (8192ull >> 4) << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

/* What to add to swizzled_rows for each 16 columns, and to swizzled_columns for each 16 rows. */
__device__ constexpr uint32_t along_rows(uint32_t step, uint32_t rows = 64) {
    return step / 4 * 8 * rows + step % 4 * 2;
}
__device__ constexpr uint32_t down_columns(uint32_t step) {
    return step * 128;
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

enum wgmma_layout { in_rows, in_columns };

#define LKS_SUMS_1(as, i) as(sums[i][0]), as(sums[i][1]), as(sums[i][2]), as(sums[i][3])
#define LKS_SUMS_4(as, i)                                                                                    \
    LKS_SUMS_1(as, i), LKS_SUMS_1(as, i + 1), LKS_SUMS_1(as, i + 2), LKS_SUMS_1(as, i + 3)
#define LKS_SUMS_6(as, i) LKS_SUMS_4(as, i), LKS_SUMS_1(as, i + 4), LKS_SUMS_1(as, i + 5)
#define LKS_SUMS_8(as, i) LKS_SUMS_4(as, i), LKS_SUMS_4(as, i + 4)
#define LKS_SUMS_14(as, i) LKS_SUMS_8(as, i), LKS_SUMS_6(as, i + 8)
#define LKS_SUMS_16(as, i) LKS_SUMS_8(as, i), LKS_SUMS_8(as, i + 8)
#define LKS_SUMS_32(as, i) LKS_SUMS_16(as, i), LKS_SUMS_16(as, i + 16)
#define LKS_NAMES_1 "%0, %1, %2, %3"
#define LKS_NAMES_4 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define LKS_NAMES_6 LKS_NAMES_4 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define LKS_NAMES_8 LKS_NAMES_6 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define LKS_NAMES_14                                                                                         \
    LKS_NAMES_8 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"           \
                ", %48, %49, %50, %51, %52, %53, %54, %55"
#define LKS_NAMES_16 LKS_NAMES_14 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define LKS_NAMES_32                                                                                         \
    LKS_NAMES_16                                                                                             \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"                       \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"                       \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"           \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define LKS_WGMMA_IN(types, tiles, shape, keep_name, operands, ...)                                          \
    asm volatile("{\n"                                                                                       \
                 ".reg .pred keep;\n"                                                                        \
                 "setp.ne.b32 keep, " keep_name ", 0;\n"                                                     \
                 "wgmma.mma_async.sync.aligned." shape ".f32." types " {" LKS_NAMES_##tiles "}, " operands   \
                                                                                            ";\n"            \
                                                                                            "}"              \
                 : LKS_SUMS_##tiles("+f", 0)                                                                 \
                 : "r"((uint32_t)keep), __VA_ARGS__, "l"(b), "n"((int)Layout))
#define LKS_WGMMA(tiles, ...)                                                                                \
    if constexpr (Tiles == (tiles) && Format::is_bf16)                                                       \
        LKS_WGMMA_IN("bf16.bf16", tiles, __VA_ARGS__);                                                       \
    else if constexpr (Tiles == (tiles))                                                                     \
    LKS_WGMMA_IN("f16.f16", tiles, __VA_ARGS__)

/* sums[64 x 8 Tiles] = a[64 x 16] b[16 x 8 Tiles], plus the old sums if `keep`. */
template <class Format, wgmma_layout Layout, uint32_t Tiles>
__device__ __forceinline__ void wgmma(float (&sums)[Tiles][4], const uint32_t (&a)[4], uint64_t b,
                                      bool keep) {
    static_assert(Tiles == 1 || Tiles == 4 || Tiles == 6 || Tiles == 8 || Tiles == 16);
    LKS_WGMMA(1, "m64n8k16", "%4", "{%5, %6, %7, %8}, %9, keep, 1, 1, %10", "r"(a[0]), "r"(a[1]), "r"(a[2]),
              "r"(a[3]));
    LKS_WGMMA(4, "m64n32k16", "%16", "{%17, %18, %19, %20}, %21, keep, 1, 1, %22", "r"(a[0]), "r"(a[1]),
              "r"(a[2]), "r"(a[3]));
    LKS_WGMMA(6, "m64n48k16", "%24", "{%25, %26, %27, %28}, %29, keep, 1, 1, %30", "r"(a[0]), "r"(a[1]),
              "r"(a[2]), "r"(a[3]));
    LKS_WGMMA(8, "m64n64k16", "%32", "{%33, %34, %35, %36}, %37, keep, 1, 1, %38", "r"(a[0]), "r"(a[1]),
              "r"(a[2]), "r"(a[3]));
    LKS_WGMMA(16, "m64n128k16", "%64", "{%65, %66, %67, %68}, %69, keep, 1, 1, %70", "r"(a[0]), "r"(a[1]),
              "r"(a[2]), "r"(a[3]));
}

/* The same with `a` in shared memory. */
template <class Format, wgmma_layout Layout, wgmma_layout LayoutOfA = in_rows, uint32_t Tiles>
__device__ __forceinline__ void wgmma(float (&sums)[Tiles][4], uint64_t a, uint64_t b, bool keep) {
    static_assert(Tiles == 4 || Tiles == 8 || Tiles == 14 || Tiles == 32);
    LKS_WGMMA(4, "m64n32k16", "%16", "%17, %19, keep, 1, 1, %18, %20", "l"(a), "n"((int)LayoutOfA));
    LKS_WGMMA(8, "m64n64k16", "%32", "%33, %35, keep, 1, 1, %34, %36", "l"(a), "n"((int)LayoutOfA));
    LKS_WGMMA(14, "m64n112k16", "%56", "%57, %59, keep, 1, 1, %58, %60", "l"(a), "n"((int)LayoutOfA));
    LKS_WGMMA(32, "m64n256k16", "%128", "%129, %131, keep, 1, 1, %130, %132", "l"(a), "n"((int)LayoutOfA));
}

#define LKS_WGMMA_BYTES(type_of_a)                                                                           \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %56, 0;\n"                                            \
                 "wgmma.mma_async.sync.aligned.m64n112k32.s32." type_of_a ".s8 {" LKS_NAMES_14               \
                 "}, %57, %58, keep; }"                                                                      \
                 : LKS_SUMS_14("+r", 0)                                                                      \
                 : "r"((uint32_t)keep), "l"(a), "l"(b))

/* The same for 32 bytes of swizzled_rows. Those of `b` are signed. */
template <bool IsSigned>
__device__ __forceinline__ void wgmma_bytes(int (&sums)[14][4], uint64_t a, uint64_t b, bool keep) {
    if constexpr (IsSigned)
        LKS_WGMMA_BYTES("s8");
    else
        LKS_WGMMA_BYTES("u8");
}

/* For all warps of a warpgroup. */
template <uint32_t Count> __device__ __forceinline__ void shrink_registers_to() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <uint32_t Count> __device__ __forceinline__ void grow_registers_to() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

/* Keeps the compiler from widening a fragment after begin_wgmmas. */
__device__ __forceinline__ void pin_fragment(uint32_t (&a)[4]) {
    asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

/* Keeps the compiler from reading the sums before await_wgmmas. */
template <class T, uint32_t Tiles> __device__ __forceinline__ void pin_sums(T (&sums)[Tiles][4]) {
#pragma unroll
    for (uint32_t i = 0; i < Tiles; i++) {
        if constexpr (std::is_same_v<T, float>)
            asm volatile("" : LKS_SUMS_1("+f", i)::"memory");
        else
            asm volatile("" : LKS_SUMS_1("+r", i)::"memory");
    }
}

} // namespace lks

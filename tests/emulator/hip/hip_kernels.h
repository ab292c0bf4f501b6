/* tests/emulator/hip/hip_kernels.h: the part of HIP's kernel language that kernels/gpu uses. */
#pragma once

#include <cstring>

#include "tests/emulator/waves.h"

#define __host__
#define __device__
#define __global__
#define __shared__ static /* blocks run one at a time */
#define __forceinline__ inline
#define __launch_bounds__(threads)

struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

inline uint32_t __lane_id() {
    return emulator::lane_id();
}

template <class T> T __shfl(T value, int lane, int width) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = emulator::shuffle(bits, (__lane_id() & ~(width - 1)) + (lane & (width - 1)));
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T> T __shfl_xor(T value, int distance, int width) {
    return __shfl(value, (int)__lane_id() ^ distance, width);
}

inline uint64_t __ballot(bool vote) {
    const emulator::exchange &all = emulator::offer(vote);
    uint64_t votes = 0;
    for (uint32_t lane = 0; lane < 64; lane++)
        votes |= (all.values[lane] & 1) << lane;
    return votes & all.active;
}

inline void __builtin_amdgcn_s_barrier() {
    emulator::barrier(false);
}

inline int __syncthreads_count(bool vote) {
    return emulator::barrier(vote);
}

inline uint32_t atomicAdd(uint32_t *counter, uint32_t amount) {
    return (*counter += amount) - amount;
}

inline int __popc(uint32_t bits) {
    return __builtin_popcount(bits);
}

inline int __mul24(int a, int b) {
    auto low_24 = [](int value) { return (int)((uint32_t)value << 8) >> 8; };
    return low_24(a) * low_24(b);
}

inline void __builtin_amdgcn_fence(int, const char *) {}

inline void __builtin_amdgcn_wave_barrier() {
    emulator::offer(0);
}

/* v_perm_b32, for selectors below 8. */
inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selectors) {
    uint64_t table = (uint64_t)high << 32 | low;
    uint32_t picked = 0;
    for (uint32_t shift = 0; shift < 32; shift += 8)
        picked |= (uint32_t)(table >> 8 * (selectors >> shift & 7) & 0xFF) << shift;
    return picked;
}

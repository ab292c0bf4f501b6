/* tests/emulator/waves.h: runs a kernel on the CPU, a block at a time, with a fibre for each thread.
 * A thread runs until it must wait, and a wave until it reaches a barrier. Their order alternates, so code
 * that leaves out a barrier, or expects lanes to run in step, gets wrong results. */
#pragma once

#include <cstdint>
#include <functional>

struct dim3 {
    uint32_t x, y, z;

    constexpr dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) noexcept : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

/* What the lanes of a wave offered at once. */
struct exchange {
    uint64_t values[64], active;
};

/* Returns NULL, or what the kernel did wrong. Only one thread may run kernels. */
const char *run_grid(dim3 grid, uint32_t threads, uint32_t wave_width, const std::function<void()> &kernel);

/* For a kernel's threads. */
uint32_t lane_id();
/* Waits for all of the 32 threads around this one that have not ended. */
const exchange &offer(uint64_t value);
uint64_t shuffle(uint64_t value, uint32_t lane);
/* Returns how many of the block's threads voted. */
int barrier(bool vote);

} // namespace emulator

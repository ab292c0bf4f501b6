/* kernels/cuda/tile_ring.cuh: streams consecutive tiles through one warp's own ring in shared memory. */
#pragma once

#include "kernels/cuda/primitives.cuh"

namespace lks {

constexpr uint32_t ring_bytes = 12288;

template <class Tile> class tile_ring {
  public:
    __device__ __forceinline__ tile_ring(uint8_t *memory, const uint8_t *tiles, uint32_t count)
        : memory(memory), next(tiles), to_fetch(count) {
#pragma unroll 1
        for (uint32_t i = 0; i < slots; i++)
            fetch(i);
    }

    struct pair {
        Tile tiles[2];
    };

    /* Moves the next two tiles into registers, and sends for more in their place. */
    __device__ __forceinline__ pair take() {
        uint32_t first = slot, second = after(first), lane = threadIdx.x % 32;
        await_copies<slots - 2>();
        __syncwarp();
        pair taken = {{{memory + first * Tile::bytes, lane}, {memory + second * Tile::bytes, lane}}};
        __syncwarp();
        fetch(first);
        fetch(second);
        slot = after(second);
        return taken;
    }

  private:
    static constexpr uint32_t slots = ring_bytes / Tile::bytes;

    uint8_t *memory;
    const uint8_t *next;
    uint32_t to_fetch, slot = 0;

    static __device__ __forceinline__ uint32_t after(uint32_t index) {
        return index + 1 == slots ? 0 : index + 1;
    }

    __device__ __forceinline__ void fetch(uint32_t into) {
        if (to_fetch > 0) {
            copy_block<Tile::bytes, 32>(shared_address(memory) + into * Tile::bytes, next, threadIdx.x % 32);
            next += Tile::bytes;
            to_fetch--;
        }
        commit_copies();
    }
};

} // namespace lks

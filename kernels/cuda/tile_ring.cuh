/* kernels/cuda/tile_ring.cuh: streams consecutive tiles through one warp's own ring in shared memory. */
#pragma once

#include "kernels/cuda/bulk_copy.cuh"

namespace lks {

constexpr uint32_t ring_bytes = 12288, ring_max_slots = 16;

/* Bulk uses the copy engine, whose requests do not hold up the warp's other loads as cp.async's do. */
template <class Tile, bool Bulk> class tile_ring {
  public:
    __device__ __forceinline__ tile_ring(uint8_t *memory, uint64_t *barriers, const uint8_t *tiles,
                                         uint32_t count)
        : memory(memory), barriers(barriers), next(tiles), to_fetch(count) {
        if constexpr (Bulk) {
            if (lane() < slots)
                init_barrier(barriers + lane(), 1);
            __syncwarp();
        }
#pragma unroll 1
        for (uint32_t i = 0; i < slots; i++)
            fetch(i);
    }

    struct pair {
        Tile tiles[2];
    };

    /* Moves the next two tiles into registers, and sends for more in their place. */
    __device__ __forceinline__ pair take() {
        if constexpr (!Bulk) {
            await_copies<slots - 2>();
            __syncwarp();
        }
        uint32_t first = await_slot(), second = await_slot();
        pair taken = {{{memory + first * Tile::bytes, lane()}, {memory + second * Tile::bytes, lane()}}};
        __syncwarp();
        fetch(first);
        fetch(second);
        return taken;
    }

  private:
    static constexpr uint32_t slots =
        ring_bytes / Tile::bytes < ring_max_slots ? ring_bytes / Tile::bytes : ring_max_slots;

    uint8_t *memory;
    uint64_t *barriers;
    const uint8_t *next;
    uint32_t to_fetch, slot = 0, lap = 0;

    static __device__ __forceinline__ uint32_t lane() {
        return threadIdx.x % 32;
    }

    __device__ __forceinline__ uint32_t await_slot() {
        uint32_t ready = slot;
        if constexpr (Bulk)
            await_barrier(barriers + ready, lap);
        if (++slot == slots)
            slot = 0, lap ^= 1;
        return ready;
    }

    __device__ __forceinline__ void fetch(uint32_t into) {
        if (to_fetch > 0) {
            if constexpr (!Bulk) {
                copy_block<Tile::bytes, 32>(shared_address(memory) + into * Tile::bytes, next, lane());
            } else if (lane() == 0) {
                arrive_expecting(barriers + into, Tile::bytes);
                copy_bulk(memory + into * Tile::bytes, next, Tile::bytes, barriers + into);
            }
            next += Tile::bytes;
            to_fetch--;
        }
        if constexpr (!Bulk)
            commit_copies();
    }
};

} // namespace lks

/* kernels/cuda/weight_stream.cuh: carries the weights of matmul_streaming.cu into shared memory. A stage of
 * the ring has the next 128 columns for each summing warp, and one more warp fills it, a lane for each of
 * them. It begins before the previous kernel has ended, and when the weights run out it turns to the next
 * matmul's. */
#pragma once

#include "kernels/cuda/matmul.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/bulk_copy.cuh"
#endif

namespace lks::streaming {

constexpr uint32_t strip_rows = 2 * tile_rows, max_warps = 16, max_stages = 16;

struct block_plan {
    uint32_t n_strips, block_strips;
    uint32_t members; /* strips that a block sums at once, each with a warp for every segment */
    uint32_t window_tiles, window_bytes, n_windows; /* of x, for one segment */
    uint32_t ring_at, ring_bytes;
    uint32_t piece_bytes, early_turns, turns; /* of the next matmul: a turn is a piece for each lane */
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* The place of a summing warp. */
struct role {
    uint32_t warp, n_warps, member, segment, first_k, n_k, first_strip, end_strip;

    __device__ __forceinline__ role(const matmul_job &job, const block_plan &plan, uint32_t warp)
        : warp(warp), n_warps(plan.members * job.n_segments), member(warp / job.n_segments),
          segment(warp % job.n_segments), first_k(segment * job.segment_tiles),
          n_k(min(job.segment_tiles, job.k_tiles - first_k)), first_strip(blockIdx.x * plan.block_strips),
          end_strip(min(first_strip + plan.block_strips, plan.n_strips)) {}
};

struct stage_barriers {
    uint64_t filled, drained;
};

/* One thread's place in the ring. */
class weight_ring {
  public:
    __device__ __forceinline__ weight_ring(const matmul_job &job, const block_plan &plan, const role &own,
                                           stage_barriers *barriers)
        : first_barriers(shared_address(barriers)) {
        uint32_t slot_bytes = 0;
        for (uint32_t i = 0, first = 0; first < own.end_strip * strip_rows; first = job.parts[i++].padded_end)
            if (job.parts[i].padded_end > own.first_strip * strip_rows)
                slot_bytes = max(slot_bytes, 2 * job.parts[i].tile_bytes);
        stage_bytes = own.n_warps * slot_bytes;
        n_stages = min(max_stages, plan.ring_bytes / stage_bytes);
        first_slot = plan.ring_at + own.warp * slot_bytes;
        /* Or the compiler would work these out again in every turn of the loop. */
        asm volatile("" : "+r"(first_barriers), "+r"(first_slot), "+r"(stage_bytes));
    }

    __device__ uint32_t depth() const {
        return n_stages;
    }

    __device__ __forceinline__ const uint8_t *take() const {
        await_barrier(filled(), lap);
        return slot();
    }

    __device__ __forceinline__ void release() {
        __syncwarp();
        if (threadIdx.x % 32 == 0)
            arrive(drained());
        advance();
    }

    __device__ __forceinline__ void await_room() const {
        await_barrier(drained(), lap ^ 1);
    }

    __device__ __forceinline__ void fill(const uint8_t *tiles, uint32_t bytes) const {
        arrive_expecting(filled(), bytes);
        if (bytes > 0)
            copy_bulk_once(slot(), tiles, bytes, filled());
    }

    __device__ __forceinline__ void advance() {
        if (++stage == n_stages)
            stage = 0, lap ^= 1;
    }

  private:
    uint32_t first_barriers, first_slot, stage_bytes, n_stages, stage = 0, lap = 0;

    __device__ uint32_t filled() const {
        return first_barriers + stage * sizeof(stage_barriers);
    }
    __device__ uint32_t drained() const {
        return filled() + offsetof(stage_barriers, drained);
    }
    __device__ uint8_t *slot() const {
        return dynamic_shared() + first_slot + stage * stage_bytes;
    }
};

/* The pieces begin every segment of the next matmul, and then go on through them side by side. */
__device__ __forceinline__ void prefetch_turn(const matmul_outline &next, const block_plan &plan,
                                              const role &own, uint32_t turn) {
    uint32_t piece = (turn * own.n_warps + own.warp) * gridDim.x + blockIdx.x;
    uint32_t at = piece / next.n_segments * plan.piece_bytes;
    if (at < next.segment_bytes)
        prefetch_bulk(next.tiles + (size_t)(piece % next.n_segments) * next.segment_bytes + at,
                      min(plan.piece_bytes, next.segment_bytes - at));
}

__device__ __forceinline__ void stream_weights(const matmul_job &job, const block_plan &plan, const role &own,
                                               weight_ring ring) {
    uint32_t lanes = (1u << own.n_warps) - 1, n_filled = 0;
#pragma unroll 1
    for (uint32_t first = own.first_strip; first < own.end_strip; first += plan.members) {
        bool has_strip = first + own.member < own.end_strip;
        uint32_t first_row = (first + (has_strip ? own.member : 0)) * strip_rows;
        matmul_part part = job.locate(first_row);
        const uint8_t *tiles = part.tiles + tile_index(first_row, own.first_k, job.k_tiles) * part.tile_bytes;
#pragma unroll 1
        for (uint32_t k = 0; k < job.segment_tiles; k++, n_filled++, ring.advance()) {
            ring.await_room();
            ring.fill(tiles + k * 2 * part.tile_bytes, has_strip && k < own.n_k ? 2 * part.tile_bytes : 0);
            __syncwarp(lanes);
        }
    }
    /* Each stage that comes free pays for a turn. */
    for (uint32_t i = n_filled; i < ring.depth(); i++)
        ring.advance();
    uint32_t end = min(plan.turns, plan.early_turns + min(n_filled, ring.depth()));
#pragma unroll 1
    for (uint32_t turn = 0; turn < end; turn++) {
        if (turn >= plan.early_turns)
            ring.await_room(), ring.advance();
        prefetch_turn(job.next, plan, own, turn);
    }
}

#endif

} // namespace lks::streaming

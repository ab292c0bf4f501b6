/* kernels/cuda/stage_ring.cuh: carries the inputs of matmul_streaming.cu into shared memory. A stage has the
 * next 128 columns of x for each segment, and of weights for each summing warp. Two more warps fill it, and
 * the one with the weights begins before the previous kernel has ended. */
#pragma once

#include "kernels/cuda/matmul.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/bulk_copy.cuh"
#endif

namespace lks::streaming {

constexpr uint32_t strip_rows = 2 * tile_rows, max_warps = 16, filling_warps = 2, max_stages = 16;

struct block_plan {
    uint32_t n_strips, block_strips;
    uint32_t members; /* strips that a block sums at once, each with a warp for every segment */
    uint32_t x_tile_bytes;
    uint32_t ring_at, ring_bytes;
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

/* For the widest type among the block's strips. */
__device__ __forceinline__ uint32_t find_slot_bytes(const matmul_job &job, const role &own) {
    uint32_t bytes = 0;
    for (uint32_t i = 0, first = 0; first < own.end_strip * strip_rows; first = job.parts[i++].padded_end)
        if (job.parts[i].padded_end > own.first_strip * strip_rows)
            bytes = max(bytes, 2 * job.parts[i].tile_bytes);
    return bytes;
}

class stage_ring : public ring_place {
  public:
    __device__ __forceinline__ stage_ring(const matmul_job &job, const block_plan &plan, const role &own,
                                          stage_barriers *barriers)
        : stage_ring(job, plan, own, job.n_segments * plan.x_tile_bytes, find_slot_bytes(job, own),
                     barriers) {}

    __device__ uint8_t *weights() const {
        return dynamic_shared() + weights_at + stage * stage_bytes;
    }
    __device__ uint8_t *x() const {
        return dynamic_shared() + x_at + stage * stage_bytes;
    }

    __device__ __forceinline__ void release() {
        __syncwarp();
        if (threadIdx.x % 32 == 0)
            arrive(drained());
        advance();
    }

  private:
    uint32_t x_at, weights_at, stage_bytes;

    __device__ __forceinline__ stage_ring(const matmul_job &job, const block_plan &plan, const role &own,
                                          uint32_t x_bytes, uint32_t slot_bytes, stage_barriers *barriers)
        : ring_place(barriers, min(max_stages, plan.ring_bytes / (x_bytes + own.n_warps * slot_bytes)),
                     own.n_warps + job.n_segments, own.n_warps),
          x_at(plan.ring_at + own.segment * plan.x_tile_bytes),
          weights_at(plan.ring_at + x_bytes + own.warp * slot_bytes),
          stage_bytes(x_bytes + own.n_warps * slot_bytes) {
        /* Or the compiler would work these out again in every turn of the loop. */
        asm volatile("" : "+r"(first_barriers), "+r"(x_at), "+r"(weights_at), "+r"(stage_bytes));
    }
};

/* By a lane for each summing warp. */
__device__ __forceinline__ void stream_weights(const matmul_job &job, const block_plan &plan, const role &own,
                                               stage_ring ring) {
#pragma unroll 1
    for (uint32_t first = own.first_strip; first < own.end_strip; first += plan.members) {
        bool has_strip = first + own.member < own.end_strip;
        uint32_t first_row = (first + (has_strip ? own.member : 0)) * strip_rows;
        matmul_part part = job.locate(first_row);
        const uint8_t *tiles = part.tiles + tile_index(first_row, own.first_k, job.k_tiles) * part.tile_bytes;
#pragma unroll 1
        for (uint32_t k = 0; k < job.segment_tiles; k++, ring.advance()) {
            uint32_t bytes = has_strip && k < own.n_k ? 2 * part.tile_bytes : 0;
            ring.await_room();
            arrive_expecting(ring.filled(), bytes);
            if (bytes > 0)
                copy_bulk_once(ring.weights(), tiles + k * bytes, bytes, ring.filled());
            __syncwarp((1u << own.n_warps) - 1);
        }
    }
}

/* By a lane for each segment. */
__device__ __forceinline__ void stream_x(const matmul_job &job, const block_plan &plan, const role &own,
                                         stage_ring ring) {
#pragma unroll 1
    for (uint32_t first = own.first_strip; first < own.end_strip; first += plan.members) {
        uint32_t first_row = first * strip_rows;
        const uint8_t *tiles = reinterpret_cast<const uint8_t *>(job.x.values) +
                               (job.locate(first_row).first_x_tile + own.first_k) * plan.x_tile_bytes;
        await_earlier_kernels();
#pragma unroll 1
        for (uint32_t k = 0; k < job.segment_tiles; k++, ring.advance()) {
            uint32_t bytes = k < own.n_k ? plan.x_tile_bytes : 0;
            ring.await_room();
            arrive_expecting(ring.filled(), bytes);
            if (bytes > 0)
                copy_bulk(ring.x(), tiles + k * bytes, bytes, ring.filled());
            __syncwarp((1u << job.n_segments) - 1);
        }
    }
}

#endif

} // namespace lks::streaming

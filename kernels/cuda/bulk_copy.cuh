/* kernels/cuda/bulk_copy.cuh: the copy engine of sm_90 and later, and the barriers that it signals.
 * A barrier is the shared_address of 8 bytes. */
#pragma once

#include "kernels/cuda/primitives.cuh"

namespace lks {

__device__ __forceinline__ void init_barrier(uint32_t barrier, uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* Without a branch, which among wgmmas would serialise them. */
__device__ __forceinline__ void arrive_if(bool is_due, uint32_t barrier) {
    asm volatile(
        "{ .reg .pred due; setp.ne.b32 due, %0, 0; @due mbarrier.arrive.shared::cta.b64 _, [%1]; }" ::"r"(
            (uint32_t)is_due),
        "r"(barrier)
        : "memory");
}

__device__ __forceinline__ void arrive_expecting(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

/* Arrives once this thread's copy_16 calls so far have landed. */
__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void arrive_in_block(uint32_t block, uint32_t barrier) {
    asm volatile("{\n"
                 ".reg .b32 barrier;\n"
                 "mapa.shared::cluster.u32 barrier, %1, %0;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [barrier];\n"
                 "}" ::"r"(block),
                 "r"(barrier)
                 : "memory");
}

__device__ __forceinline__ void await_barrier(uint32_t barrier, uint32_t parity) {
    asm volatile("{\n"
                 ".reg .pred passed;\n"
                 "again:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 passed, [%0], %1;\n"
                 "@!passed bra again;\n"
                 "}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

struct stage_barriers {
    uint64_t filled, drained;
};

/* One thread's place in a ring of stages. */
struct ring_place {
    uint32_t first_barriers, n_stages, stage = 0, lap = 0;

    /* By a whole block, which then synchronises. The lanes of one warp would take the barriers in turn. */
    __device__ __forceinline__ ring_place(stage_barriers *barriers, uint32_t n_stages, uint32_t fillers,
                                          uint32_t drainers)
        : first_barriers(shared_address(barriers)), n_stages(n_stages) {
#pragma unroll 1
        for (uint32_t i = warp_index(); i < 2 * n_stages; i += blockDim.x / 32)
            if (threadIdx.x % 32 == 0)
                init_barrier(first_barriers + i * sizeof(uint64_t), i % 2 ? drainers : fillers);
    }

    __device__ uint32_t filled() const {
        return first_barriers + stage * sizeof(stage_barriers);
    }
    __device__ uint32_t drained() const {
        return filled() + offsetof(stage_barriers, drained);
    }
    __device__ void await_filled() const {
        await_barrier(filled(), lap);
    }
    /* The first lap finds room at once. */
    __device__ void await_room() const {
        await_barrier(drained(), lap ^ 1);
    }
    __device__ void advance() {
        if (++stage == n_stages)
            stage = 0, lap ^= 1;
    }
};

__device__ __forceinline__ void copy_bulk(void *shared, const void *global, uint32_t bytes,
                                          uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(shared)),
        "l"(global), "r"(bytes), "r"(barrier)
        : "memory");
}

/* To the same place and barrier in both blocks of a cluster. */
__device__ __forceinline__ void copy_bulk_to_pair(void *shared, const void *global, uint32_t bytes,
                                                  uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(barrier), "h"(uint16_t{3})
                 : "memory");
}

__device__ __forceinline__ void copy_bulk_once(void *shared, const void *global, uint32_t bytes,
                                               uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(barrier), "l"(read_once_policy())
                 : "memory");
}

__device__ __forceinline__ void sync_cluster() {
    asm volatile("barrier.cluster.arrive;\n"
                 "barrier.cluster.wait;" ::
                     : "memory");
}

/* Raises a word in a block of the cluster to at least `value`, and counts 4 bytes at that block's barrier. */
__device__ __forceinline__ void raise_in_block(uint32_t block, uint32_t *word, uint32_t value,
                                               uint32_t barrier) {
    asm volatile("{\n"
                 ".reg .b32 word, barrier;\n"
                 "mapa.shared::cluster.u32 word, %1, %0;\n"
                 "mapa.shared::cluster.u32 barrier, %3, %0;\n"
                 "red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.max.u32 "
                 "[word], %2, [barrier];\n"
                 "}" ::"r"(block),
                 "r"(shared_address(word)), "r"(value), "r"(barrier)
                 : "memory");
}

} // namespace lks

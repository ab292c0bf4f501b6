/* kernels/cuda/bulk_copy.cuh: the copy engine of sm_90 and later, and the barriers that it signals.
 * A barrier is the shared_address of 8 bytes. */
#pragma once

#include "kernels/cuda/primitives.cuh"

namespace lks {

__device__ __forceinline__ void init_barrier(uint32_t barrier, uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void arrive_expecting(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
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

__device__ __forceinline__ void copy_bulk(void *shared, const void *global, uint32_t bytes,
                                          uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(shared)),
        "l"(global), "r"(bytes), "r"(barrier)
        : "memory");
}

__device__ __forceinline__ void copy_bulk_once(void *shared, const void *global, uint32_t bytes,
                                               uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(barrier), "l"(read_once_policy())
                 : "memory");
}

__device__ __forceinline__ void prefetch_bulk(const void *global, uint32_t bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(global), "r"(bytes),
                 "l"(read_once_policy()));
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

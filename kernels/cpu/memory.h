/* kernels/cpu/memory.h: allocations that are all freed together. None is touched before its first use. */
#ifndef LKS_KERNELS_CPU_MEMORY_H
#define LKS_KERNELS_CPU_MEMORY_H

#include "kernels/backend.h"

typedef struct lks_allocation lks_allocation;

/* Starts zeroed. */
typedef struct {
    lks_allocation *allocations;
    uint8_t *slab;
    size_t slab_left;
} lks_memory;

/* Both align to a cache line and return NULL on failure. */
void *lks_memory_take(lks_memory *memory, size_t bytes, lks_fault *fault);
/* For weights, which are read whole at every step: packed into huge pages where the system allows. */
void *lks_memory_take_huge(lks_memory *memory, size_t bytes, lks_fault *fault);
void lks_memory_free(lks_memory *memory);

#endif

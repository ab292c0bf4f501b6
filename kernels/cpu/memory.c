#include "kernels/cpu/memory.h"

#include <stdlib.h>
#include <sys/mman.h>

#define LINE_BYTES ((size_t)64)
#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define SLAB_BYTES ((size_t)128 << 20)

struct lks_allocation {
    lks_allocation *next;
    void *start;
    size_t mapped_bytes; /* 0 if it is from the heap */
};

static void *allocate(lks_memory *memory, size_t bytes, bool mapped, lks_fault *fault) {
    lks_allocation *allocation = malloc(sizeof *allocation);
    void *start = NULL;
    if (allocation && mapped)
        start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    else if (allocation && posix_memalign(&start, LINE_BYTES, bytes ? bytes : 1) != 0)
        start = NULL;
    if (!start || start == MAP_FAILED) {
        free(allocation);
        lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "cpu: cannot allocate %zu bytes", bytes);
        return NULL;
    }
    *allocation = (lks_allocation){memory->allocations, start, mapped ? bytes : 0};
    memory->allocations = allocation;
    return start;
}

void *lks_memory_take(lks_memory *memory, size_t bytes, lks_fault *fault) {
    return allocate(memory, bytes, false, fault);
}

static uint8_t *map_huge(lks_memory *memory, size_t bytes, lks_fault *fault) {
    uint8_t *start = allocate(memory, bytes + HUGE_PAGE_BYTES, true, fault);
    if (!start)
        return NULL;
    start += -(uintptr_t)start % HUGE_PAGE_BYTES;
    madvise(start, bytes, MADV_HUGEPAGE); /* Small pages are only slower. */
    return start;
}

void *lks_memory_take_huge(lks_memory *memory, size_t bytes, lks_fault *fault) {
    if (bytes >= SLAB_BYTES / 8)
        return map_huge(memory, bytes, fault);
    bytes += -bytes % LINE_BYTES;
    if (!memory->slab || bytes > memory->slab_left) {
        memory->slab = map_huge(memory, SLAB_BYTES, fault);
        memory->slab_left = SLAB_BYTES;
        if (!memory->slab)
            return NULL;
    }
    uint8_t *start = memory->slab;
    memory->slab += bytes;
    memory->slab_left -= bytes;
    return start;
}

void lks_memory_free(lks_memory *memory) {
    while (memory->allocations) {
        lks_allocation *allocation = memory->allocations;
        memory->allocations = allocation->next;
        if (allocation->mapped_bytes)
            munmap(allocation->start, allocation->mapped_bytes);
        else
            free(allocation->start);
        free(allocation);
    }
    *memory = (lks_memory){0};
}

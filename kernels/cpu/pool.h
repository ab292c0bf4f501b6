/* kernels/cpu/pool.h: threads that share out a loop. Use a pool from one thread, which also takes part.
 * A loop waits for its items and never for a thread, so a thread that is not running holds up nothing. */
#ifndef LKS_KERNELS_CPU_POOL_H
#define LKS_KERNELS_CPU_POOL_H

#include "kernels/backend.h"

#define LKS_POOL_MAX_THREADS 1024

typedef struct lks_pool lks_pool;

/* Does items [begin, end). `thread` is below the loop's thread count and unique among running calls. */
typedef void (*lks_loop_body)(const void *context, uint32_t begin, uint32_t end, uint32_t thread);

typedef struct {
    lks_loop_body body;
    const void *context;
    uint32_t n_items;
    size_t item_cost; /* roughly, in cycles: cheap items are not worth handing over one by one */
    uint32_t threads; /* at most this many; at least 1 */
} lks_loop;

/* The caller owns *out, which is NULL on failure. */
bool lks_pool_open(lks_pool **out, uint32_t threads, lks_fault *fault);
void lks_pool_close(lks_pool *pool); /* Accepts NULL. */
void lks_pool_run(lks_pool *pool, const lks_loop *loop);

#endif

/* worker/experts/store.h: runs layers whose experts stream from the model's files, through host memory if the
 * device has its own. Use it from one thread. */
#ifndef LKS_WORKER_EXPERTS_STORE_H
#define LKS_WORKER_EXPERTS_STORE_H

#include "proto/messages.h"
#include "worker/model/weights.h"

typedef struct {
    const lks_backend *backend;
    lks_device *device;
    uint64_t cache_bytes, ram_bytes;
    uint32_t threads;
} lks_expert_room;

/* Takes the banks out of the weights and points their mixtures at the store. It reads no expert yet, and
 * borrows the source, whose files it opens for direct reads. *out stays NULL if there are no banks. Otherwise
 * the caller closes it, after a failure too. */
bool lks_expert_store_open(lks_expert_store **out, lks_weights *weights, lks_source *source,
                           const lks_expert_room *room, lks_error *err);
lks_expert_setup lks_expert_store_setup(const lks_expert_store *store);

/* Before the step's passes, which must have no_graphs. The step is borrowed until they end. */
void lks_expert_store_begin(lks_expert_store *store, const lks_step_message *step);
/* In a pass, in place of the back end's `experts`. */
void lks_expert_store_run(lks_expert_store *store, uint32_t layer, float *y, const lks_router *router);
/* After the pass with rows. Adds its counts to the result, and the jobs that lacked an expert, whose rows are
 * nonsense. Those of other jobs are sound. */
void lks_expert_store_report(lks_expert_store *store, lks_result_message *result);

/* After the device is closed, since it may still be copying from here. Accepts NULL. */
void lks_expert_store_close(lks_expert_store *store);

#endif

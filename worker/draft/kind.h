/* worker/draft/kind.h: what a kind of drafter provides. Its state is opaque to drafter.c. */
#ifndef LKS_WORKER_DRAFT_KIND_H
#define LKS_WORKER_DRAFT_KIND_H

#include "worker/draft/queue.h"

typedef struct {
    /* Fills in all of info but the name. Sets *state as soon as there is something to close. */
    bool (*open)(void **state, const lks_backend *backend, const lks_model *target,
                 const lks_model_options *options, lks_drafter_info *info, lks_error *err);
    uint64_t (*activation_bytes)(const void *state, const lks_model_capacity *capacity);
    /* Closes the files, and gives the digest of the weights. */
    bool (*load)(void *state, const lks_drafter_place *place, lks_digest *loaded, lks_error *err);
    /* NULL, or a pass that reads every row of the target's, using no more of its shape than K and V's. */
    lks_pass read_all;
    /* Both leave the queue empty. `propose` is called only if some job wants drafts. */
    bool (*read)(void *state, lks_draft_queue *queue, const lks_draft_step *step, lks_fault *fault);
    bool (*propose)(void *state, lks_draft_queue *queue, const lks_draft_step *step, lks_fault *fault);
    void (*close)(void *state); /* Accepts NULL. */
} lks_drafter_class;

extern const lks_drafter_class lks_dflash_class, lks_small_model_class, lks_mtp_class, lks_v4_dspark_class;

#endif

/* worker/draft/drafter.h: a drafter of any kind, from its files to its proposals. Use it from one thread. */
#ifndef LKS_WORKER_DRAFT_DRAFTER_H
#define LKS_WORKER_DRAFT_DRAFTER_H

#include "proto/messages.h"
#include "worker/model/model.h"

typedef struct lks_drafter lks_drafter;

typedef struct {
    lks_drafter_facts facts;
    lks_taps taps;   /* none unless it reads features */
    lks_shape shape; /* without heads if it has the target's latent attention */
    uint32_t max_cols;
    lks_expert_limits experts;           /* unless they are the target's */
    size_t seat_bytes, checkpoint_bytes; /* of its rings, which follow the target's last layer's */
    const lks_source *files;             /* NULL once it is loaded */
} lks_drafter_info;

/* Where a drafter runs. */
typedef struct {
    lks_device *device; /* reserved for it, and with the tables that it borrows loaded */
    lks_model_capacity capacity;
    uint32_t threads;   /* for quantizing; 0 is all */
    size_t page_offset; /* of its K and V in a slot */
    size_t seat_offset, checkpoint_offset;
    const float *features; /* device memory: those of the step's rows */
} lks_drafter_place;

/* A checked job, once the target has run it. */
typedef struct {
    const lks_job *asked;
    const uint32_t *tokens, *lagging, *pages;
    const lks_token_use *uses;
    lks_span_state state; /* of the target's span */
    uint32_t first_row;   /* within the step */
    uint32_t n_kept, anchor;
    uint32_t *drafts;    /* lks_drafter_propose points these into the result */
    float *draft_logits; /* or NULL */
} lks_draft_job;

/* All of a step's jobs, those that the drafter does not read too. */
typedef struct {
    lks_draft_job *jobs;
    uint32_t n_jobs;
    lks_kernel_path path;
} lks_draft_step;

/* Gives the pass what the back end has to know of a step's path. */
static inline void lks_set_path(lks_step *pass, lks_kernel_path path) {
    pass->path.threads = path.threads;
    pass->path.no_graphs = path.no_graphs;
    pass->path.plain = path.plain;
    pass->path.no_avx512 = path.no_avx512;
}

/* The most drafts that any job wants. */
uint32_t lks_most_wanted(const lks_draft_step *step);

/* Reads headers only, and refuses a drafter that does not suit the target, which is not loaded yet and
 * outlives it. The caller owns *out, which is NULL on failure. */
bool lks_drafter_open(lks_drafter **out, const lks_backend *backend, const lks_model *target,
                      const lks_model_options *options, lks_error *err);
const lks_drafter_info *lks_drafter_describe(const lks_drafter *drafter);
/* The device memory that loading takes besides weights. */
uint64_t lks_drafter_activation_bytes(const lks_drafter *drafter, const lks_model_capacity *capacity);
/* Once. A worker that does not hold it gives no place, and can then only describe it. Adds what it read to
 * the digest. */
bool lks_drafter_load(lks_drafter *drafter, const lks_drafter_place *place, lks_digest *loaded,
                      lks_error *err);

/* Whether it can read this step within the target's own pass, which saves a run and a wait. */
bool lks_drafter_can_join(const lks_drafter *drafter, const lks_draft_step *step);
/* At the end of the target's pass, in place of lks_drafter_read. */
void lks_drafter_join(const lks_drafter *drafter, const lks_step *pass);
/* If some job wants drafts, a drafter may leave its reading to lks_drafter_propose, which must follow. */
bool lks_drafter_read(lks_drafter *drafter, const lks_draft_step *step, lks_fault *fault);
/* Only if some job wants drafts. Fills in the result's empty lists of drafts and their logits. */
bool lks_drafter_propose(lks_drafter *drafter, const lks_draft_step *step, lks_result_message *result,
                         lks_fault *fault);

void lks_drafter_close(lks_drafter *drafter); /* Accepts NULL. Does not touch the device. */

#endif

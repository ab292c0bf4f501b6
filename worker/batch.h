/* worker/batch.h: checks a step's jobs and turns them into the arrays that a back end takes. Its buffers
 * are kept from step to step, so a step allocates nothing once they have grown. */
#ifndef LKS_WORKER_BATCH_H
#define LKS_WORKER_BATCH_H

#include "worker/session.h"

/* Starts zeroed. */
typedef struct {
    lks_buffer spans;      /* lks_span, one a job */
    lks_buffer draft_jobs; /* lks_draft_job, likewise */
    /* One an output, and none without the last layer. A sampler's adjustments are a range of `adjustments`.
     */
    lks_buffer output_rows; /* uint32_t */
    lks_buffer output_jobs; /* uint32_t */
    lks_buffer samplers;    /* lks_sampler */
    lks_buffer adjustments; /* lks_adjustment */
    lks_buffer uses;        /* lks_token_use: of one job, up to the row that is being added */
    uint32_t n_masks;       /* the samplers take the step's in order */
} lks_batch;

/* What a job leaves for the next step to feed back. */
typedef struct {
    uint32_t sampled; /* its last output, or LKS_NO_TOKEN */
    uint32_t n_proposed, proposed[LKS_MAX_DRAFTS];
} lks_job_yield;

/* `yields` are those of the previous step's jobs. Writes the tokens that are fed back into the step, whose
 * lists the batch then points into. */
bool lks_batch_build(lks_batch *batch, const lks_session *session, lks_step_message *step,
                     const lks_job_yield *yields, uint32_t n_yields, lks_error *err);
/* Takes the outputs in order, and finds each job's kept rows and anchor. */
void lks_batch_note_sample(lks_batch *batch, uint32_t output, uint32_t token);
void lks_batch_free(lks_batch *batch);

#endif

/* worker/draft/queue.h: gathers a drafter's rows, of any number of jobs, into as few runs as the device has
 * room for. Rows run in the order in which they are added. */
#ifndef LKS_WORKER_DRAFT_QUEUE_H
#define LKS_WORKER_DRAFT_QUEUE_H

#include "worker/draft/drafter.h"

/* What the rows are run through. */
typedef struct {
    lks_pass pass;
    void *model;
    const float *logits; /* device memory, which the pass fills */
    bool is_block, may_finish_late;
    uint32_t usable_vocab; /* ids from here on pad the drafter's vocabulary, and are never drafted */
    lks_kernel_path path;
} lks_draft_pass;

typedef struct {
    uint32_t *token; /* either may be NULL */
    float *logits;
} lks_draft_destination;

/* Starts zeroed. */
typedef struct {
    lks_draft_pass how; /* set it while the queue is empty */
    const lks_backend *backend;
    lks_device *device;
    lks_model_capacity capacity;
    uint32_t vocab;
    bool has_own_shape;
    uint32_t n_rows, n_spans, n_outputs;
    uint32_t *tokens, *output_rows; /* [max_rows], like the next three */
    lks_span *spans;
    lks_sampler *samplers;
    lks_draft_destination *destinations;
    lks_sample *samples;       /* [max_outputs] */
    lks_buffer adjustments;    /* lks_adjustment: of the outputs so far */
    uint32_t first_adjustment; /* of the next output, which has all from there on */
    lks_buffer uses;           /* lks_token_use */
} lks_draft_queue;

static inline uint32_t lks_anchor_position(const lks_draft_job *job) {
    return job->asked->position + job->n_kept;
}

/* The drafts before this one must have run. */
static inline uint32_t lks_token_before(const lks_draft_job *job, uint32_t draft) {
    return draft ? job->drafts[draft - 1] : job->anchor;
}

/* The caller frees the queue, after a failure too. */
bool lks_draft_queue_start(lks_draft_queue *queue, const lks_backend *backend, const lks_drafter_place *place,
                           lks_shape shape, lks_error *err);
/* Runs what is there unless so many rows, at most max_rows, fit beside it. */
bool lks_draft_queue_make_room(lks_draft_queue *queue, uint32_t n_rows, lks_fault *fault);
/* There must be room. The row has the job's seat, and no checkpoint. */
void lks_draft_queue_add(lks_draft_queue *queue, const lks_draft_job *job, uint32_t position, uint32_t token);
/* The rows added last are the job's own, and restore and save as the target's did. */
void lks_draft_queue_follow_checkpoints(lks_draft_queue *queue, const lks_draft_job *job);
/* The outputs that follow get the job's penalties and biases, as they stand after its anchor and so many of
 * its drafts. Make room first. */
void lks_draft_queue_penalize(lks_draft_queue *queue, const lks_draft_job *job, uint32_t n_drafts);
/* The row added last gives this draft of the job's, once it has run. */
void lks_draft_queue_sample(lks_draft_queue *queue, const lks_draft_job *job, uint32_t draft,
                            lks_sampler sampler);
/* The same, with the penalties after the drafts before it and with the target's noise and filters. So a
 * drafter with the target's logits is right under any settings. */
void lks_draft_queue_draw(lks_draft_queue *queue, const lks_draft_job *job, uint32_t draft);
/* Adds and draws a row for every job that wants this draft, to an empty queue. */
void lks_draft_queue_draw_each(lks_draft_queue *queue, const lks_draft_step *step, uint32_t draft);
/* Makes this row of the queue an output whose logits stay on the device. */
void lks_draft_queue_score(lks_draft_queue *queue, uint32_t row);
bool lks_draft_queue_run(lks_draft_queue *queue, lks_fault *fault); /* It may be empty. */
void lks_draft_queue_free(lks_draft_queue *queue);

#endif

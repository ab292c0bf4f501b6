/* worker/draft/reader.h: takes the target's features through a drafter's reading pass, at once or later. */
#ifndef LKS_WORKER_DRAFT_READER_H
#define LKS_WORKER_DRAFT_READER_H

#include "worker/draft/queue.h"

typedef struct {
    /* The drafter sets these. Its pass takes its rows' features from `rows`. */
    lks_pass pass;
    void *drafter;
    uint32_t width, context;
    bool has_rings;

    const float *rows; /* the step's first between passes */
    const lks_backend *backend;
    lks_device *device;
    const float *of_step;
    float *deferred; /* [LKS_PAGE_ROWS] rows, each at its place in a page */
    float *kept;     /* where the pass that defers puts them */
} lks_feature_reader;

/* What `prepare` allocates. */
uint64_t lks_reader_bytes(const lks_feature_reader *reader);
bool lks_reader_prepare(lks_feature_reader *reader, const lks_backend *backend,
                        const lks_drafter_place *place, lks_fault *fault);
/* Leaves the queue empty. */
bool lks_reader_read(lks_feature_reader *reader, lks_draft_queue *queue, const lks_draft_step *step,
                     lks_fault *fault);

#endif

/* worker/draft/markov.h: how DSpark drafts. One pass scores a whole block, and a head of low rank then adds
 * to each row's logits what the token before it implies. */
#ifndef LKS_WORKER_DRAFT_MARKOV_H
#define LKS_WORKER_DRAFT_MARKOV_H

#include "worker/draft/queue.h"
#include "worker/model/weights.h"

#define LKS_MAX_BLOCK_SIZE 4096

typedef struct {
    const char *table, *projection; /* both [vocab][rank] */
    const char *confidence;         /* what comes before ".weight" and ".bias" */
} lks_markov_names;

typedef struct {
    const lks_matrix *table;
    lks_matmul projection;
    uint32_t rank;
    const lks_backend *backend;
    lks_device *device;
    float *embedded; /* [max_outputs][rank] */
    float *logits;   /* those that the next pass adds to */
} lks_markov_head;

/* A pass over the anchor and masks, which writes its outputs' logits and samples nothing. */
typedef struct {
    lks_pass pass;
    void *drafter;
    float *logits;
    uint32_t mask_token;
} lks_markov_block;

/* The rank is that of the files. The confidence head is passed over: the controller measures acceptance. */
void lks_markov_request(lks_markov_head *head, lks_weights *weights, const lks_markov_names *names,
                        uint32_t vocab);
/* What `prepare` allocates. */
uint64_t lks_markov_bytes(const lks_markov_head *head, const lks_model_capacity *capacity);
bool lks_markov_prepare(lks_markov_head *head, const lks_backend *backend, const lks_drafter_place *place,
                        lks_fault *fault);
bool lks_markov_propose(lks_markov_head *head, const lks_markov_block *block, lks_draft_queue *queue,
                        const lks_draft_step *step, lks_fault *fault);

#endif

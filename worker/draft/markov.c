#include "worker/draft/markov.h"

#include <stdio.h>

#define MAX_RANK (1u << 16)

void lks_markov_request(lks_markov_head *head, lks_weights *weights, const lks_markov_names *names,
                        uint32_t vocab) {
    const lks_tensor *table = lks_source_find(weights->source, names->table);
    uint64_t cols = table && table->n_dims == 2 ? table->shape[1] : 0;
    head->rank = cols > 0 && cols <= MAX_RANK ? (uint32_t)cols : 1; /* then the request names the fault */
    head->projection = (lks_matmul){.n_parts = 1, .accumulate = true};
    lks_weight_name name = {.rows = vocab};
    snprintf(name.name, sizeof name.name, "%s", names->table);
    lks_weights_table(weights, name, head->rank, false, &head->table);
    snprintf(name.name, sizeof name.name, "%s", names->projection);
    lks_weights_matrix(weights, name, head->rank, &head->projection.parts[0]);
    snprintf(name.name, sizeof name.name, "%s.weight", names->confidence);
    lks_weights_ignore(weights, name.name);
    snprintf(name.name, sizeof name.name, "%s.bias", names->confidence);
    lks_weights_ignore(weights, name.name);
}

static size_t embedded_count(const lks_markov_head *head, const lks_model_capacity *capacity) {
    return (size_t)capacity->max_outputs * head->rank;
}

uint64_t lks_markov_bytes(const lks_markov_head *head, const lks_model_capacity *capacity) {
    return embedded_count(head, capacity) * sizeof(float);
}

bool lks_markov_prepare(lks_markov_head *head, const lks_backend *backend, const lks_drafter_place *place,
                        lks_fault *fault) {
    head->backend = backend;
    head->device = place->device;
    head->embedded = backend->floats(place->device, embedded_count(head, &place->capacity), NULL, fault);
    return head->embedded != NULL;
}

/* Its rows are the tokens before the drafts that it draws. */
static void markov_pass(void *state, const lks_step *step) {
    (void)step;
    const lks_markov_head *head = state;
    head->backend->embed(head->device, head->embedded, head->table);
    head->backend->take_rows(head->device, head->embedded, head->rank);
    head->backend->matmul(head->device, head->logits, &head->projection);
    head->backend->sample(head->device, head->logits);
}

/* Leaves the logits of every job's first draft, then of every second one, and so on. */
static bool score_blocks(const lks_markov_block *block, lks_draft_queue *queue, const lks_draft_step *group,
                         lks_fault *fault) {
    const lks_draft_job *end = group->jobs + group->n_jobs;
    queue->how =
        (lks_draft_pass){.pass = block->pass, .model = block->drafter, .is_block = true, .path = group->path};
    for (const lks_draft_job *job = group->jobs; job < end; job++)
        for (uint32_t draft = 0; draft < job->asked->n_wanted; draft++)
            lks_draft_queue_add(queue, job, lks_anchor_position(job) + draft,
                                draft ? block->mask_token : job->anchor);
    for (uint32_t draft = 0, most = lks_most_wanted(group); draft < most; draft++) {
        uint32_t first_row = 0;
        for (const lks_draft_job *job = group->jobs; job < end; first_row += job++->asked->n_wanted)
            if (draft < job->asked->n_wanted)
                lks_draft_queue_score(queue, first_row + draft);
    }
    return lks_draft_queue_run(queue, fault);
}

/* The logits lie elsewhere in each run, so none may be recorded. */
static bool draw_in_order(lks_markov_head *head, float *logits, lks_draft_queue *queue,
                          const lks_draft_step *group, lks_fault *fault) {
    for (uint32_t draft = 0, most = lks_most_wanted(group); draft < most; draft++) {
        head->logits = logits;
        queue->how = (lks_draft_pass){.pass = markov_pass,
                                      .model = head,
                                      .logits = logits,
                                      .usable_vocab = queue->vocab,
                                      .path = group->path};
        queue->how.path.no_graphs = true;
        lks_draft_queue_draw_each(queue, group, draft);
        logits += (size_t)queue->n_outputs * queue->vocab;
        if (!lks_draft_queue_run(queue, fault))
            return false;
    }
    return true;
}

/* Takes as many jobs at a time as the device has room for the logits of. */
bool lks_markov_propose(lks_markov_head *head, const lks_markov_block *block, lks_draft_queue *queue,
                        const lks_draft_step *step, lks_fault *fault) {
    const lks_draft_job *end = step->jobs + step->n_jobs;
    for (lks_draft_step group = *step; group.jobs < end; group.jobs += group.n_jobs) {
        uint32_t n_drafts = group.jobs->asked->n_wanted;
        for (group.n_jobs = 1; group.jobs + group.n_jobs < end; group.n_jobs++) {
            n_drafts += group.jobs[group.n_jobs].asked->n_wanted;
            if (n_drafts > queue->capacity.max_outputs)
                break;
        }
        if (!score_blocks(block, queue, &group, fault) ||
            !draw_in_order(head, block->logits, queue, &group, fault))
            return false;
    }
    return true;
}

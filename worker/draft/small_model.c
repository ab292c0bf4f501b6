/* A model with the target's vocabulary as a drafter. It takes a pass for each draft. */
#include <stdlib.h>
#include <sys/param.h>

#include "worker/draft/kind.h"
#include "worker/draft/vocabulary.h"

typedef struct {
    lks_model *model;
    uint32_t vocab, target_vocab, context;
} small_model;

static bool small_open(void **state, const lks_backend *backend, const lks_model *target,
                       const lks_model_options *options, lks_drafter_info *info, lks_error *err) {
    small_model *self = *state = calloc(1, sizeof *self);
    if (!self)
        return lks_fail(err, LKS_ENOMEM, "no memory to open %s", options->path);
    if (!lks_model_open(&self->model, backend, options, err))
        return false;
    const lks_model_info *own = lks_model_describe(self->model);
    const lks_limits *limits = lks_model_limits(self->model);
    if (own->seat_bytes > 0)
        return lks_fail(
            err, LKS_EUNSUPPORTED,
            "%s has no MTP or DSpark layers that can draft, and a whole %s model cannot be a drafter",
            options->path, own->family);
    self->vocab = own->vocab;
    self->target_vocab = lks_model_describe(target)->vocab;
    self->context = own->context;
    *info = (lks_drafter_info){
        .facts = {.kind = LKS_DRAFTER_MODEL,
                  .most_drafts = LKS_MAX_DRAFTS,
                  .context = own->context,
                  .is_sequential = true,
                  .page_bytes = own->page_bytes,
                  .weight_bytes = own->weight_bytes},
        .shape = {own->vocab, limits->n_heads, limits->n_kv_heads, limits->head_dim},
        .max_cols = limits->max_cols,
        .experts = limits->experts,
        .files = lks_model_files(self->model),
    };
    return lks_check_same_vocabulary(target, info->files, own->vocab, err);
}

static uint64_t small_activation_bytes(const void *state, const lks_model_capacity *capacity) {
    return lks_model_activation_bytes(((const small_model *)state)->model, capacity);
}

static bool small_load(void *state, const lks_drafter_place *place, lks_digest *loaded, lks_error *err) {
    small_model *self = state;
    lks_model_load_options options = {
        .layers = {0, lks_model_describe(self->model)->n_layers},
        .page_offset = place->page_offset,
        .capacity = place->capacity,
        .threads = place->threads,
    };
    bool ok = lks_model_load(self->model, place->device, &options, err);
    *loaded = lks_model_loaded_digest(self->model);
    return ok;
}

/* An id past the drafter's width is the target's padding, for which any token may stand. */
static bool add_row(const small_model *self, lks_draft_queue *queue, const lks_draft_job *job,
                    uint32_t position, uint32_t token, lks_fault *fault) {
    if (!lks_draft_queue_make_room(queue, 1, fault))
        return false;
    lks_draft_queue_add(queue, job, position, token < self->vocab ? token : 0);
    return true;
}

static bool add_guess(const small_model *self, lks_draft_queue *queue, const lks_draft_job *job,
                      uint32_t draft, lks_fault *fault) {
    if (draft >= job->asked->n_wanted)
        return true;
    if (!add_row(self, queue, job, lks_anchor_position(job) + draft, lks_token_before(job, draft), fault))
        return false;
    lks_draft_queue_draw(queue, job, draft);
    return true;
}

static bool add_unread(const small_model *self, lks_draft_queue *queue, const lks_draft_job *job,
                       lks_fault *fault) {
    const lks_job *asked = job->asked;
    uint32_t first = asked->position - asked->n_lagging,
             end = MIN(asked->position + job->n_kept, self->context);
    for (uint32_t at = first; asked->drafter_reads && at < end; at++) {
        uint32_t token = at < asked->position ? job->lagging[at - first] : job->tokens[at - asked->position];
        if (!add_row(self, queue, job, at, token, fault))
            return false;
    }
    return true;
}

/* The pass for the first draft also reads. */
static bool small_propose(void *state, lks_draft_queue *queue, const lks_draft_step *step, lks_fault *fault) {
    const small_model *self = state;
    queue->how = (lks_draft_pass){
        .pass = lks_model_pass,
        .model = self->model,
        .logits = lks_model_logits(self->model),
        .usable_vocab = self->target_vocab,
        .path = step->path,
    };
    for (uint32_t draft = 0, most = lks_most_wanted(step); draft == 0 || draft < most; draft++) {
        for (const lks_draft_job *job = step->jobs; job < step->jobs + step->n_jobs; job++)
            if ((draft == 0 && !add_unread(self, queue, job, fault)) ||
                !add_guess(self, queue, job, draft, fault))
                return false;
        if (!lks_draft_queue_run(queue, fault))
            return false;
    }
    return true;
}

static bool small_read(void *state, lks_draft_queue *queue, const lks_draft_step *step, lks_fault *fault) {
    return lks_most_wanted(step) > 0 || small_propose(state, queue, step, fault);
}

static void small_close(void *state) {
    small_model *self = state;
    if (!self)
        return;
    lks_model_close(self->model);
    free(self);
}

const lks_drafter_class lks_small_model_class = {
    .open = small_open,
    .activation_bytes = small_activation_bytes,
    .load = small_load,
    .read = small_read,
    .propose = small_propose,
    .close = small_close,
};

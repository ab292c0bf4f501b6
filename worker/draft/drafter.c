#include "worker/draft/drafter.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "worker/draft/deepseek4/forms.h"
#include "worker/draft/kind.h"
#include "worker/format/identity.h"

struct lks_drafter {
    const lks_backend *backend;
    const lks_drafter_class *kind;
    void *state;
    lks_drafter_info info;
    bool has_targets_heads; /* of K and V */
    lks_draft_queue queue;
};

uint32_t lks_most_wanted(const lks_draft_step *step) {
    uint32_t most = 0;
    for (uint32_t i = 0; i < step->n_jobs; i++)
        most = MAX(most, step->jobs[i].asked->n_wanted);
    return most;
}

static bool choose_kind(const char *path, const lks_drafter_class **kind, lks_error *err) {
    lks_source *source;
    if (!lks_source_open(&source, path, err))
        return false;
    const lks_v4_draft_form *form = lks_v4_find_draft_form(source);
    if (form)
        *kind = form->is_mtp ? &lks_mtp_class : &lks_v4_dspark_class;
    else
        *kind = lks_source_drafter_architecture(source) ? &lks_dflash_class : &lks_small_model_class;
    lks_source_close(source);
    return true;
}

bool lks_drafter_open(lks_drafter **out, const lks_backend *backend, const lks_model *target,
                      const lks_model_options *options, lks_error *err) {
    *out = NULL;
    lks_drafter *drafter = calloc(1, sizeof *drafter);
    if (!drafter)
        return lks_fail(err, LKS_ENOMEM, "no memory to open %s", options->path);
    lks_drafter_info *info = &drafter->info;
    lks_error cause;
    if (!choose_kind(options->path, &drafter->kind, &cause) ||
        !drafter->kind->open(&drafter->state, backend, target, options, info, &cause)) {
        lks_drafter_close(drafter);
        return lks_fail(err, cause.code, "cannot use the drafter: %s", cause.text);
    }
    const lks_limits *limits = lks_model_limits(target);
    drafter->backend = backend;
    drafter->has_targets_heads =
        info->shape.n_kv_heads == limits->n_kv_heads && info->shape.head_dim == limits->head_dim;
    snprintf(info->facts.name, sizeof info->facts.name, "%s", info->files->name);
    *out = drafter;
    return true;
}

const lks_drafter_info *lks_drafter_describe(const lks_drafter *drafter) {
    return &drafter->info;
}

uint64_t lks_drafter_activation_bytes(const lks_drafter *drafter, const lks_model_capacity *capacity) {
    return drafter->kind->activation_bytes(drafter->state, capacity);
}

/* The settings count on every worker, since they choose the features that it passes on. */
bool lks_drafter_load(lks_drafter *drafter, const lks_drafter_place *place, lks_digest *loaded,
                      lks_error *err) {
    lks_digest settings, weights = {0};
    if (!lks_source_hash_settings(drafter->info.files, &settings, err))
        return false;
    drafter->info.files = NULL;
    if (!place) {
        drafter->kind->close(drafter->state);
        drafter->state = NULL;
    } else if (!lks_draft_queue_start(&drafter->queue, drafter->backend, place, drafter->info.shape, err) ||
               !drafter->kind->load(drafter->state, place, &weights, err)) {
        return false;
    }
    lks_digest_chain(loaded, settings);
    lks_digest_chain(loaded, weights);
    return true;
}

bool lks_drafter_can_join(const lks_drafter *drafter, const lks_draft_step *step) {
    for (uint32_t i = 0; i < step->n_jobs; i++) {
        const lks_job *asked = step->jobs[i].asked;
        if (!asked->drafter_reads || asked->defers_reading || asked->n_lagging > 0 ||
            asked->position + asked->n_rows > drafter->info.facts.context)
            return false;
    }
    return drafter->kind->read_all && drafter->has_targets_heads;
}

void lks_drafter_join(const lks_drafter *drafter, const lks_step *pass) {
    drafter->kind->read_all(drafter->state, pass);
}

bool lks_drafter_read(lks_drafter *drafter, const lks_draft_step *step, lks_fault *fault) {
    return drafter->kind->read(drafter->state, &drafter->queue, step, fault);
}

bool lks_drafter_propose(lks_drafter *drafter, const lks_draft_step *step, lks_result_message *result,
                         lks_fault *fault) {
    size_t n_drafts = 0, n_shown = 0, vocab = drafter->info.shape.vocab;
    for (uint32_t i = 0; i < step->n_jobs; i++) {
        const lks_job *asked = step->jobs[i].asked;
        n_drafts += asked->n_wanted;
        n_shown += asked->shows_draft_logits ? asked->n_wanted : 0;
    }
    uint32_t *drafts = lks_buffer_extend(&result->drafts, n_drafts * sizeof *drafts);
    float *logits = lks_buffer_extend(&result->draft_logits, n_shown * vocab * sizeof *logits);
    if (!drafts || !logits)
        return lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "no host memory for %zu drafts", n_drafts);
    for (lks_draft_job *job = step->jobs; job < step->jobs + step->n_jobs; job++) {
        job->drafts = drafts;
        job->draft_logits = job->asked->shows_draft_logits ? logits : NULL;
        drafts += job->asked->n_wanted;
        logits += job->draft_logits ? job->asked->n_wanted * vocab : 0;
    }
    return drafter->kind->propose(drafter->state, &drafter->queue, step, fault);
}

void lks_drafter_close(lks_drafter *drafter) {
    if (!drafter)
        return;
    if (drafter->kind)
        drafter->kind->close(drafter->state);
    lks_draft_queue_free(&drafter->queue);
    free(drafter);
}

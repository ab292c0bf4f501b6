#include "worker/draft/queue.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#include "worker/draft/penalties.h"

bool lks_draft_queue_start(lks_draft_queue *queue, const lks_backend *backend, const lks_drafter_place *place,
                           lks_shape shape, lks_error *err) {
    uint32_t rows = place->capacity.max_rows;
    *queue = (lks_draft_queue){
        .backend = backend,
        .device = place->device,
        .capacity = place->capacity,
        .vocab = shape.vocab,
        .has_own_shape = shape.n_heads > 0,
        .tokens = calloc(rows, sizeof *queue->tokens),
        .output_rows = calloc(rows, sizeof *queue->output_rows),
        .spans = calloc(rows, sizeof *queue->spans),
        .samplers = calloc(rows, sizeof *queue->samplers),
        .destinations = calloc(rows, sizeof *queue->destinations),
        .samples = calloc(place->capacity.max_outputs, sizeof *queue->samples),
    };
    return (queue->tokens && queue->output_rows && queue->spans && queue->samplers && queue->destinations &&
            queue->samples) ||
           lks_fail(err, LKS_ENOMEM, "no host memory to draft %u rows", rows);
}

bool lks_draft_queue_make_room(lks_draft_queue *queue, uint32_t n_rows, lks_fault *fault) {
    return queue->n_rows + n_rows <= queue->capacity.max_rows || lks_draft_queue_run(queue, fault);
}

void lks_draft_queue_add(lks_draft_queue *queue, const lks_draft_job *job, uint32_t position,
                         uint32_t token) {
    if (queue->n_spans == 0 || queue->spans[queue->n_spans - 1].pages != job->pages)
        queue->spans[queue->n_spans++] =
            (lks_span){.position = position, .pages = job->pages, .state = {.seat = job->state.seat}};
    queue->spans[queue->n_spans - 1].n_rows++;
    queue->tokens[queue->n_rows++] = token;
}

void lks_draft_queue_follow_checkpoints(lks_draft_queue *queue, const lks_draft_job *job) {
    queue->spans[queue->n_spans - 1].state = job->state;
}

void lks_draft_queue_penalize(lks_draft_queue *queue, const lks_draft_job *job, uint32_t n_drafts) {
    const lks_job *asked = job->asked;
    uint32_t first_uncounted = asked->feedback != LKS_NO_FEEDBACK ? 0 : asked->n_rows - asked->n_drafts;
    uint32_t usable = MIN(queue->how.usable_vocab, queue->vocab);
    lks_buffer_truncate(&queue->uses, 0);
    lks_buffer_append(&queue->uses, job->uses, asked->n_uses * sizeof *job->uses);
    for (uint32_t row = first_uncounted; row < job->n_kept; row++)
        lks_count_in_reply(&queue->uses, job->tokens[row]);
    lks_count_in_reply(&queue->uses, job->anchor);
    for (uint32_t draft = 0; draft < n_drafts; draft++)
        lks_count_in_reply(&queue->uses, job->drafts[draft]);
    queue->first_adjustment = LKS_N_ITEMS(queue->adjustments, lks_adjustment);
    lks_add_adjustments(&queue->adjustments, &asked->sampling, &queue->uses, usable);
    for (uint32_t token = usable; token < queue->vocab; token++)
        lks_buffer_append(&queue->adjustments, &(lks_adjustment){token, 1.0f, -INFINITY},
                          sizeof(lks_adjustment));
}

void lks_draft_queue_sample(lks_draft_queue *queue, const lks_draft_job *job, uint32_t draft,
                            lks_sampler sampler) {
    sampler.forced = LKS_NO_TOKEN;
    sampler.first_adjustment = queue->first_adjustment;
    sampler.n_adjustments = LKS_N_ITEMS(queue->adjustments, lks_adjustment) - queue->first_adjustment;
    queue->output_rows[queue->n_outputs] = queue->n_rows - 1;
    queue->samplers[queue->n_outputs] = sampler;
    queue->destinations[queue->n_outputs++] = (lks_draft_destination){
        .token = job->drafts + draft,
        .logits = job->draft_logits ? job->draft_logits + (size_t)draft * queue->vocab : NULL,
    };
}

void lks_draft_queue_draw(lks_draft_queue *queue, const lks_draft_job *job, uint32_t draft) {
    const lks_sampling *sampling = &job->asked->sampling;
    lks_sampler sampler = {
        .noise_key = lks_noise_key(sampling->seed, sampling->choice, lks_anchor_position(job) + draft + 1),
        .temperature = sampling->temperature,
        .top_p = sampling->top_p,
        .min_p = sampling->min_p,
        .top_k = sampling->top_k,
    };
    lks_draft_queue_penalize(queue, job, draft);
    lks_draft_queue_sample(queue, job, draft, sampler);
}

void lks_draft_queue_draw_each(lks_draft_queue *queue, const lks_draft_step *step, uint32_t draft) {
    for (const lks_draft_job *job = step->jobs; job < step->jobs + step->n_jobs; job++)
        if (draft < job->asked->n_wanted) {
            lks_draft_queue_add(queue, job, lks_anchor_position(job) + draft, lks_token_before(job, draft));
            lks_draft_queue_draw(queue, job, draft);
        }
}

void lks_draft_queue_score(lks_draft_queue *queue, uint32_t row) {
    queue->output_rows[queue->n_outputs] = row;
    queue->samplers[queue->n_outputs] = (lks_sampler){.top_p = 1.0f, .forced = LKS_NO_TOKEN};
    queue->destinations[queue->n_outputs++] = (lks_draft_destination){0};
}

static bool deliver(const lks_draft_queue *queue, uint32_t first, uint32_t count, lks_fault *fault) {
    for (size_t i = 0; i < count; i++) {
        lks_draft_destination to = queue->destinations[first + i];
        if (to.token)
            *to.token = queue->samples[i].token;
        if (to.logits &&
            !queue->backend->read_floats(queue->device, to.logits, queue->how.logits + i * queue->vocab,
                                         queue->vocab, fault))
            return false;
    }
    return true;
}

/* Outputs past the device's capacity come from runs without rows. */
bool lks_draft_queue_run(lks_draft_queue *queue, lks_fault *fault) {
    const lks_draft_pass *how = &queue->how;
    lks_step step = {
        .tokens = queue->tokens,
        .n_rows = queue->n_rows,
        .spans = queue->spans,
        .n_spans = queue->n_spans,
        .adjustments = LKS_ITEMS(queue->adjustments, lks_adjustment),
        .n_adjustments = LKS_N_ITEMS(queue->adjustments, lks_adjustment),
        .is_draft = queue->has_own_shape,
        .is_block = how->is_block,
        .may_finish_late = how->may_finish_late,
    };
    lks_set_path(&step, how->path);
    bool ok = (!queue->adjustments.failed && !queue->uses.failed) ||
              lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "no host memory for a drafter's penalties");
    for (uint32_t first = 0; ok && (step.n_rows > 0 || first < queue->n_outputs); first += step.n_outputs) {
        step.n_outputs = MIN(queue->n_outputs - first, queue->capacity.max_outputs);
        step.output_rows = queue->output_rows + first;
        step.samplers = queue->samplers + first;
        ok = queue->backend->run(queue->device, &step, how->pass, how->model, queue->samples, fault) &&
             deliver(queue, first, step.n_outputs, fault);
        step.n_rows = step.n_spans = 0;
    }
    queue->n_rows = queue->n_spans = queue->n_outputs = queue->first_adjustment = 0;
    lks_buffer_truncate(&queue->adjustments, 0);
    return ok;
}

void lks_draft_queue_free(lks_draft_queue *queue) {
    free(queue->tokens);
    free(queue->output_rows);
    free(queue->spans);
    free(queue->samplers);
    free(queue->destinations);
    free(queue->samples);
    lks_buffer_free(&queue->adjustments);
    lks_buffer_free(&queue->uses);
    *queue = (lks_draft_queue){0};
}

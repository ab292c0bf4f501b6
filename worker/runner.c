#include "worker/runner.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <xxhash.h>

#include "worker/background.h"
#include "worker/batch.h"
#include "worker/experts/store.h"

/* A result is sent once it holds this many bytes of logits, so a wide step streams in bounded memory. */
#define RESULT_LOGIT_BYTES (4u << 20)

struct lks_runner {
    const lks_session *session;
    lks_pinner *pinner;
    lks_link *link;
    lks_step_message step;
    lks_result_message result;
    lks_batch batch;
    lks_sample *samples;   /* [max_outputs] */
    float *logits;         /* [vocab] */
    lks_job_yield *yields; /* [max_rows] */
    uint32_t n_yields;
};

bool lks_runner_open(lks_runner **out, const lks_session *session, lks_pinner *pinner, lks_link *link,
                     lks_error *err) {
    lks_runner *runner = *out = calloc(1, sizeof *runner);
    if (runner) {
        runner->session = session;
        runner->pinner = pinner;
        runner->link = link;
        runner->samples = calloc(session->capacity.max_outputs, sizeof *runner->samples);
        runner->logits = calloc(session->vocab, sizeof *runner->logits);
        runner->yields = calloc(session->capacity.max_rows, sizeof *runner->yields);
        if (runner->samples && runner->logits && runner->yields)
            return true;
    }
    lks_runner_close(runner);
    *out = NULL;
    return lks_fail(err, LKS_ENOMEM, "no host memory for steps of %u rows", session->capacity.max_rows);
}

static bool send_result(lks_runner *runner, bool is_last, lks_error *err) {
    lks_result_message *result = &runner->result;
    result->step = runner->step.id;
    result->is_last = is_last;
    bool ok = lks_link_send(runner->link, LKS_MESSAGE_RESULT, result, err);
    lks_buffer_truncate(&result->outputs, 0);
    lks_buffer_truncate(&result->top_tokens, 0);
    lks_buffer_truncate(&result->top_logprobs, 0);
    lks_buffer_truncate(&result->logits, 0);
    lks_buffer_truncate(&result->drafts, 0);
    lks_buffer_truncate(&result->draft_logits, 0);
    lks_buffer_truncate(&result->failures, 0);
    result->experts = (lks_expert_counts){0};
    result->draft_nanoseconds = result->other_nanoseconds = 0;
    return ok;
}

/* index counts within the last run. */
static bool add_output(lks_runner *runner, const lks_job *job, uint32_t index, lks_error *err) {
    const lks_session *session = runner->session;
    const lks_sample *sample = &runner->samples[index];
    lks_result_message *result = &runner->result;
    if (result->logits.size >= RESULT_LOGIT_BYTES && !send_result(runner, false, err))
        return false;
    lks_output output = {.token = sample->token, .logprob = job->logprobs ? sample->logprob : 0.0f};
    if (job->logits != LKS_LOGITS_NONE) {
        lks_fault fault = {0};
        size_t vocab = session->vocab;
        if (!session->backend->read_floats(session->device, runner->logits,
                                           lks_model_logits(session->model) + index * vocab, vocab, &fault))
            return lks_session_fail(&fault, err);
        output.digest = XXH3_64bits(runner->logits, vocab * sizeof(float));
        if (job->logits == LKS_LOGITS_FULL)
            lks_buffer_append(&result->logits, runner->logits, vocab * sizeof(float));
    }
    lks_buffer_append(&result->outputs, &output, sizeof output);
    lks_buffer_append(&result->top_tokens, sample->top_tokens, job->n_top * sizeof(uint32_t));
    lks_buffer_append(&result->top_logprobs, sample->top_logprobs, job->n_top * sizeof(float));
    return true;
}

/* Gives the pass outputs [first, first + count), and only their adjustments and masks. */
static void select_outputs(lks_runner *runner, uint32_t first, uint32_t count, lks_step *pass) {
    lks_batch *batch = &runner->batch;
    pass->n_outputs = count;
    pass->n_adjustments = pass->n_masks = 0;
    if (count == 0)
        return;
    lks_sampler *samplers = LKS_ITEMS(batch->samplers, lks_sampler) + first;
    uint32_t base = samplers[0].first_adjustment;
    for (uint32_t i = 0; i < count; i++) {
        samplers[i].first_adjustment -= base;
        pass->n_adjustments += samplers[i].n_adjustments;
        if (samplers[i].mask && pass->n_masks == 0)
            pass->masks = LKS_ITEMS(runner->step.masks, uint32_t) +
                          (samplers[i].mask - 1) * lks_mask_words(runner->session->vocab);
        samplers[i].mask = samplers[i].mask ? ++pass->n_masks : 0;
    }
    pass->samplers = samplers;
    pass->output_rows = LKS_ITEMS(batch->output_rows, uint32_t) + first;
    pass->adjustments = pass->n_adjustments ? LKS_ITEMS(batch->adjustments, lks_adjustment) + base : NULL;
}

static void pass_and_read(void *runner, const lks_step *pass) {
    const lks_session *session = ((const lks_runner *)runner)->session;
    lks_model_pass(session->model, pass);
    if (pass->n_rows > 0)
        lks_drafter_join(session->drafter, pass);
}

/* The first run computes every row. Outputs past the device's capacity come from runs without rows. */
static bool run_batch(lks_runner *runner, bool drafter_joins, lks_error *err) {
    const lks_session *session = runner->session;
    const lks_step_message *step = &runner->step;
    lks_batch *batch = &runner->batch;
    lks_expert_store *experts = lks_model_expert_store(session->model);
    lks_step pass = {
        .tokens = LKS_ITEMS(step->tokens, uint32_t),
        .n_rows = LKS_N_ITEMS(step->tokens, uint32_t),
        .spans = LKS_ITEMS(batch->spans, lks_span),
        .n_spans = LKS_N_ITEMS(batch->spans, lks_span),
    };
    lks_set_path(&pass, step->path);
    pass.path.no_graphs |= experts != NULL;
    uint32_t n_outputs = LKS_N_ITEMS(batch->samplers, lks_sampler), most = session->capacity.max_outputs;
    if (experts)
        lks_expert_store_begin(experts, step);
    for (uint32_t first = 0; first == 0 || first < n_outputs; first += most) {
        lks_fault fault = {0};
        select_outputs(runner, first, MIN(n_outputs - first, most), &pass);
        if (!session->backend->run(session->device, &pass, drafter_joins ? pass_and_read : lks_model_pass,
                                   drafter_joins ? (void *)runner : session->model, runner->samples, &fault))
            return lks_session_fail(&fault, err);
        if (experts && first == 0)
            lks_expert_store_report(experts, &runner->result);
        for (uint32_t i = 0; i < pass.n_outputs; i++) {
            uint32_t job = LKS_ITEMS(batch->output_jobs, uint32_t)[first + i];
            const lks_job *asked = &LKS_ITEMS(step->jobs, lks_job)[job];
            runner->yields[job].sampled = asked->n_drafts ? LKS_NO_TOKEN : runner->samples[i].token;
            lks_batch_note_sample(batch, first + i, runner->samples[i].token);
            if (!add_output(runner, asked, i, err))
                return false;
        }
        pass.n_rows = pass.n_spans = 0;
    }
    return true;
}

static bool move_floats(const lks_session *session, float *host, float *device, size_t count, bool inward,
                        lks_fault *fault) {
    return inward ? session->backend->write_floats(session->device, device, host, count, fault)
                  : session->backend->read_floats(session->device, host, device, count, fault);
}

/* Features travel from the range with the first tap to the drafter, in a step that it reads. */
static bool features_travel(const lks_runner *runner, bool inward) {
    const lks_session *session = runner->session;
    const lks_load_message *held = &session->sizes;
    if (session->feature_width == 0 || (!inward && held->has_drafter))
        return false;
    const lks_taps *taps = &lks_drafter_describe(session->drafter)->taps;
    bool is_captured = held->n_layers == 0, is_read = false;
    for (uint32_t i = 0; i < taps->count; i++)
        is_captured |= taps->layers[i] < held->first_layer + (inward ? 0 : held->n_layers);
    for (uint32_t i = 0; i < LKS_N_ITEMS(runner->step.jobs, lks_job); i++)
        is_read |= LKS_ITEMS(runner->step.jobs, lks_job)[i].drafter_reads;
    return is_captured && is_read;
}

/* Around the pass and not in it, so that a recorded graph serves every buffer. */
static bool hand_off(const lks_runner *runner, bool inward, lks_error *err) {
    const lks_session *session = runner->session;
    uint32_t n_rows = LKS_N_ITEMS(runner->step.tokens, uint32_t);
    bool has_residual = session->sizes.n_layers > 0 && !(inward ? session->has_first : session->has_last);
    bool has_features = features_travel(runner, inward);
    if (!has_residual && !has_features)
        return true;
    float *buffer = lks_session_handoff(session, runner->step.handoff, n_rows);
    if (!buffer)
        return lks_fail(err, LKS_EFORMAT, "damaged step: %u rows do not fit its hand-off buffer", n_rows);
    size_t residual = (size_t)n_rows * session->residual_width,
           features = (size_t)n_rows * session->feature_width;
    lks_fault fault = {0};
    return ((!has_residual ||
             move_floats(session, buffer, lks_model_residual(session->model), residual, inward, &fault)) &&
            (!has_features ||
             move_floats(session, buffer + residual, session->features, features, inward, &fault))) ||
           lks_session_fail(&fault, err);
}

/* The daemon answers the outputs with the next step while the drafter runs, which hides the round trip. */
static bool propose(lks_runner *runner, const lks_draft_step *step, lks_error *err) {
    const lks_session *session = runner->session;
    if (session->has_first && session->has_last && !send_result(runner, false, err))
        return false;
    lks_fault fault = {0};
    int64_t start = lks_nanoseconds();
    if (!lks_drafter_propose(session->drafter, step, &runner->result, &fault))
        return lks_session_fail(&fault, err);
    runner->result.draft_nanoseconds = (uint64_t)(lks_nanoseconds() - start);
    for (uint32_t j = 0; j < step->n_jobs; j++) {
        lks_job_yield *yield = &runner->yields[j];
        yield->n_proposed = step->jobs[j].asked->n_wanted;
        memcpy(yield->proposed, step->jobs[j].drafts, yield->n_proposed * sizeof *yield->proposed);
    }
    return true;
}

static bool run_step(lks_runner *runner, lks_error *err) {
    const lks_session *session = runner->session;
    lks_draft_step step = {
        .jobs = LKS_ITEMS(runner->batch.draft_jobs, lks_draft_job),
        .n_jobs = LKS_N_ITEMS(runner->batch.draft_jobs, lks_draft_job),
        .path = runner->step.path,
    };
    bool drafts = session->sizes.has_drafter;
    bool joins = drafts && session->has_last && lks_drafter_can_join(session->drafter, &step);
    lks_fault fault = {0};
    int64_t start = lks_nanoseconds();
    if (!hand_off(runner, true, err) || (session->sizes.n_layers > 0 && !run_batch(runner, joins, err)) ||
        !hand_off(runner, false, err))
        return false;
    if (drafts && !joins && !lks_drafter_read(session->drafter, &step, &fault))
        return lks_session_fail(&fault, err);
    runner->result.other_nanoseconds = (uint64_t)(lks_nanoseconds() - start);
    return !drafts || lks_most_wanted(&step) == 0 || propose(runner, &step, err);
}

/* Slots are pinned from 0 upwards, and ahead of their use, so this seldom waits. */
static bool await_pins(const lks_runner *runner, lks_error *err) {
    const lks_step_message *step = &runner->step;
    uint32_t page = 0, checkpoint = 0;
    for (uint32_t i = 0; i < LKS_N_ITEMS(step->slots, uint32_t); i++)
        page = MAX(page, LKS_ITEMS(step->slots, uint32_t)[i]);
    for (uint32_t i = 0; i < LKS_N_ITEMS(runner->batch.spans, lks_span); i++) {
        const lks_span_state *state = &LKS_ITEMS(runner->batch.spans, lks_span)[i].state;
        checkpoint = MAX(checkpoint, MAX(state->restores ? state->from : 0, state->save_at ? state->to : 0));
    }
    return lks_pinner_await(runner->pinner, LKS_PAGES, page, err) &&
           lks_pinner_await(runner->pinner, LKS_CHECKPOINTS, checkpoint, err);
}

bool lks_runner_step(lks_runner *runner, lks_error *err) {
    const lks_session *session = runner->session;
    lks_step_message *step = &runner->step;
    if (!lks_session_works(session))
        return lks_fail(err, LKS_EFORMAT, "unexpected message: this worker holds no layers and no drafter");
    if (!lks_link_read(runner->link, LKS_MESSAGE_STEP, step, err) ||
        !lks_batch_build(&runner->batch, session, step, runner->yields, runner->n_yields, err) ||
        (session->info.needs_pins && !await_pins(runner, err)))
        return false;
    if (step->path.threads >= session->info.threads)
        step->path.threads = 0;
    runner->n_yields = LKS_N_ITEMS(step->jobs, lks_job);
    for (uint32_t j = 0; j < runner->n_yields; j++)
        runner->yields[j] = (lks_job_yield){.sampled = LKS_NO_TOKEN};
    return run_step(runner, err) && send_result(runner, true, err);
}

void lks_runner_close(lks_runner *runner) {
    if (!runner)
        return;
    lks_message_release(LKS_MESSAGE_STEP, &runner->step);
    lks_message_release(LKS_MESSAGE_RESULT, &runner->result);
    lks_batch_free(&runner->batch);
    free(runner->samples);
    free(runner->logits);
    free(runner->yields);
    free(runner);
}

/* A request's life: its checks, its admission and its end. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/engine/internal.h"
#include "daemon/kv/key.h"

#define LEAST_TEMPERATURE 1e-6f
#define SEED_MASK (((uint64_t)1 << 53) - 1) /* a drawn seed survives any JSON reader */

/* ---- Checks ---- */

static bool check_range(const char *name, float value, float least, float most, const char *wanted,
                        lks_error *err) {
    return (isfinite(value) && value >= least && value <= most) ||
           lks_fail(err, LKS_EINVAL, "%s is %g, and must be %s", name, value, wanted);
}

static bool check_sampling(const lks_sampling *sampling, lks_error *err) {
    return check_range("temperature", sampling->temperature, 0, INFINITY, "0 or more", err) &&
           check_range("top_p", sampling->top_p, 0, 1, "from 0 to 1", err) &&
           check_range("min_p", sampling->min_p, 0, 1, "from 0 to 1", err) &&
           check_range("repetition_penalty", sampling->repetition_penalty, FLT_MIN, INFINITY, "above 0",
                       err) &&
           check_range("frequency_penalty", sampling->frequency_penalty, -INFINITY, INFINITY, "finite",
                       err) &&
           check_range("presence_penalty", sampling->presence_penalty, -INFINITY, INFINITY, "finite", err);
}

bool lks_check_tokens(const lks_engine_model *model, const char *list, const uint32_t *tokens, size_t count,
                      lks_error *err) {
    for (size_t i = 0; i < count; i++)
        if (tokens[i] >= model->vocab)
            return lks_fail(err, LKS_EINVAL, "%s has token id %u, and the vocabulary has %u tokens", list,
                            tokens[i], model->vocab);
    return true;
}

static bool check_prompt(const lks_engine_model *model, const lks_request_params *params, lks_error *err) {
    if (params->n_prompt == 0)
        return lks_fail(err, LKS_EINVAL, "the prompt has no tokens");
    if (params->n_prompt + (params->max_tokens > 0) > model->context)
        return lks_fail(err, LKS_ECONTEXT, "the prompt has %zu tokens and the context holds %u%s",
                        params->n_prompt, model->context,
                        params->n_prompt == model->context ? ", which leaves no room for a reply" : "");
    return lks_check_tokens(model, "the prompt", params->prompt, params->n_prompt, err);
}

static bool check_request(const lks_engine *engine, const lks_request_params *params, lks_error *err) {
    if (engine->is_stopping || !engine->is_ready)
        return lks_fail(err, LKS_EUNAVAILABLE,
                        engine->is_stopping ? "the daemon is stopping" : "the model is still loading");
    if (!lks_engine_has_hope(engine, err) || !check_prompt(&engine->model, params, err) ||
        !check_sampling(&params->sampling, err) || !lks_speculation_check(engine, params, err))
        return false;
    for (size_t i = 0; i < params->n_logit_bias; i++) {
        if (!lks_check_tokens(&engine->model, "logit_bias", &params->logit_bias[i].token, 1, err))
            return false;
        if (isnan(params->logit_bias[i].bias))
            return lks_fail(err, LKS_EINVAL, "the bias of token %u is not a number",
                            params->logit_bias[i].token);
    }
    if (params->n_top > LKS_TOP_LOGPROBS)
        return lks_fail(err, LKS_EINVAL, "%u top logprobs were asked for, and the limit is %d", params->n_top,
                        LKS_TOP_LOGPROBS);
    return params->n_top == 0 || params->logprobs || lks_fail(err, LKS_EINVAL, "top logprobs need logprobs");
}

/* ---- Admission ---- */

void lks_request_free(lks_request *request) {
    lks_buffer_free(&request->tokens);
    lks_buffer_free(&request->stop_tokens);
    lks_history_free(&request->history);
    lks_drafts_close(&request->drafts);
    free(request);
}

static void take_settings(lks_request *request, const lks_request_params *params) {
    const lks_engine *engine = request->engine;
    uint32_t n_prompt = (uint32_t)params->n_prompt, vocab = engine->model.vocab;
    request->max_tokens = MIN(params->max_tokens, engine->model.context - n_prompt);
    request->prompt_rows = params->prompt_rows;
    request->settings = (lks_job){
        .sampling = params->sampling,
        .logprobs = params->logprobs,
        .n_top = MIN(params->n_top, vocab),
        .logits = params->logits,
    };
    lks_sampling *sampling = &request->settings.sampling;
    if (sampling->temperature < LEAST_TEMPERATURE)
        sampling->temperature = 0;
    if (sampling->top_k >= vocab)
        sampling->top_k = 0;
}

static bool join_line(lks_request *request, const lks_request_params *params, lks_error *err) {
    lks_engine *engine = request->engine;
    lks_seq_settings settings = {
        .n_prompt = (uint32_t)params->n_prompt,
        .end = (uint32_t)params->n_prompt + (request->max_tokens ? request->max_tokens - 1 : 0),
        .chunk = params->path.chunk,
        .path = params->path.kernels,
        .reload = params->path.reload,
        .preempt = params->path.preempt,
        .root = params->bypasses_cache ? lks_key_of_loner(engine->n_loners++)
                                       : lks_key_of_salt(params->cache_salt, params->cache_salt_size),
        .is_private = params->bypasses_cache,
    };
    settings.path.no_graphs |= !engine->options->graphs;
    if (!(request->seq = lks_sched_add(engine->sched, request, &settings, params->prompt)))
        return lks_fail(err, LKS_ENOMEM, "no host memory for another request");
    if (params->prompt_rows)
        request->seq->next_output = 0;
    if (params->path.from != LKS_TIER_DEVICE)
        lks_sched_forget(engine->sched, request->seq, params->path.from == LKS_TIER_DISK);
    lks_spill_note_use(engine, request->seq);
    lks_drafts_begin(request);
    return true;
}

static bool draw_seed(uint64_t *seed, lks_error *err) {
    int status = uv_random(NULL, NULL, seed, sizeof *seed, 0, NULL);
    *seed &= SEED_MASK;
    return status == 0 || lks_fail(err, LKS_EIO, "cannot draw a seed: %s", uv_strerror(status));
}

static bool copy_lists(lks_request *request, const lks_request_params *params, lks_error *err) {
    bool ok = lks_buffer_append(&request->tokens, params->prompt, params->n_prompt * sizeof(uint32_t)) &&
              lks_buffer_append(&request->stop_tokens, params->stop_tokens,
                                params->n_stop_tokens * sizeof(uint32_t)) &&
              lks_drafts_open(request, params);
    for (size_t i = 0; ok && i < params->n_logit_bias; i++) {
        lks_logit_bias entry = params->logit_bias[i];
        ok = lks_history_add(&request->history, (lks_token_use){.token = entry.token, .bias = entry.bias});
    }
    for (size_t i = 0; ok && params->sampling.repetition_penalty != 1.0f && i < params->n_prompt; i++)
        ok = lks_history_add(&request->history, (lks_token_use){.token = params->prompt[i], .in_prompt = 1});
    return ok || lks_fail(err, LKS_ENOMEM, "no host memory for a prompt of %zu tokens", params->n_prompt);
}

bool lks_engine_submit(lks_engine *engine, const lks_request_params *params, lks_request_events events,
                       lks_request **out, lks_error *err) {
    *out = NULL;
    if (!check_request(engine, params, err))
        return false;
    lks_request *request = calloc(1, sizeof *request);
    if (!request)
        return lks_fail(err, LKS_ENOMEM, "no host memory for another request");
    request->engine = engine;
    request->events = events;
    request->submitted_at = uv_hrtime();
    take_settings(request, params);
    if (!(params->has_seed || draw_seed(&request->settings.sampling.seed, err)) ||
        !copy_lists(request, params, err) || !join_line(request, params, err)) {
        lks_request_free(request);
        return false;
    }
    lks_engine_wake(engine);
    *out = request;
    return true;
}

/* ---- Ending ---- */

static void withdraw(lks_request *request) {
    lks_spill_note_use(request->engine, request->seq);
    lks_sched_remove(request->engine->sched, request->seq);
    request->seq = NULL;
    lks_engine_wake(request->engine);
}

void lks_request_finish(lks_request *request, lks_finish reason, const lks_error *error) {
    uint64_t now = uv_hrtime(), prefilled_at = request->prefilled_at ? request->prefilled_at : now;
    lks_outcome outcome = {
        .reason = reason,
        .error = error ? *error : (lks_error){0},
        .seed = request->settings.sampling.seed,
        .prompt_tokens = request->seq->settings.n_prompt,
        .generated_tokens = request->seq->n_known - request->seq->settings.n_prompt,
        .cached_tokens = request->seq->n_cached * LKS_PAGE_ROWS,
        .drafts = request->drafts.counts,
        .prefill_seconds = (double)(prefilled_at - request->submitted_at) / NANOSECONDS,
        .decode_seconds = (double)(now - prefilled_at) / NANOSECONDS,
    };
    withdraw(request);
    request->events.done(request->events.context, &outcome);
    lks_request_free(request);
}

/* A callback may end other requests, so the line is read anew after each. */
void lks_requests_fail(lks_engine *engine, bool (*applies)(const lks_seq *seq), const lks_error *error) {
    for (size_t left = engine->sched ? SIZE_MAX : 0, n; left > 0;) {
        lks_seq *const *seqs = lks_sched_seqs(engine->sched, &n);
        left = left < n ? left : n;
        if (left > 0 && seqs[--left]->owner && (!applies || applies(seqs[left])))
            lks_request_finish(seqs[left]->owner, LKS_FINISH_ERROR, error);
    }
}

void lks_request_cancel(lks_request *request) {
    if (!request->seq)
        return;
    withdraw(request);
    if (!request->is_calling)
        lks_request_free(request);
}

static void set_paused(lks_request *request, bool is_paused) {
    if (request->seq)
        request->seq->is_paused = is_paused;
    lks_engine_wake(request->engine);
}

void lks_request_pause(lks_request *request) {
    set_paused(request, true);
}

void lks_request_resume(lks_request *request) {
    set_paused(request, false);
}

void lks_request_hold(lks_request *request, bool is_held) {
    if (request->seq)
        request->seq->is_held = is_held;
    lks_engine_wake(request->engine);
}

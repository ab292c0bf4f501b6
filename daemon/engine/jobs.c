/* A request's jobs, and what becomes of each output. */
#include <sys/param.h>

#include "daemon/engine/internal.h"

static void log_cache_use(const lks_seq *seq) {
    uint32_t n_prompt = seq->settings.n_prompt, n_cached = seq->n_cached * LKS_PAGE_ROWS;
    const char *reason = "the page that starts there is not cached";
    if (seq->settings.is_private)
        reason = "it bypasses the cache";
    else if (seq->n_matched > seq->n_cached)
        reason = "more pages are cached, but no later checkpoint";
    else if (n_prompt - n_cached <= LKS_PAGE_ROWS)
        reason = "only its last page is left";
    else if (seq->next_output < n_prompt - 1)
        reason = "it asks for the logits of its own rows";
    lks_log(
        LKS_LOG_DEBUG,
        "a prompt of %u tokens leaves the cache at token %u: %s (%u pages were in place, %u in the arena, "
        "%u on disk)",
        n_prompt, n_cached, reason, seq->n_cached - seq->n_from_arena - seq->n_from_disk, seq->n_from_arena,
        seq->n_from_disk);
}

lks_job lks_request_make_job(lks_request *request, const lks_sched_job *planned, lks_step_message *step) {
    static const uint32_t placeholder = 0;
    const lks_seq *seq = request->seq;
    const uint32_t *tokens = LKS_ITEMS(request->tokens, uint32_t);
    uint32_t end = planned->position + planned->n_rows;
    uint32_t first_output = seq->next_output > planned->position ? seq->next_output : planned->position;
    if (planned->is_first)
        log_cache_use(seq);
    if (planned->position < seq->settings.n_prompt)
        request->engine->computed_prompt_tokens += MIN(end, seq->settings.n_prompt) - planned->position;
    lks_job job = request->settings;
    job.position = planned->position;
    job.n_rows = planned->n_rows;
    job.feedback = planned->feedback;
    job.n_outputs = end > first_output ? end - first_output : 0;
    job.next_token = end < seq->n_known ? tokens[end] : LKS_TOKEN_NONE;
    job.n_drafts = planned->n_drafts;
    job.drafts_from = planned->drafts_from;
    job.drafter_reads = planned->drafter_reads;
    job.n_lagging = planned->n_lagging;
    job.defers_reading = planned->defers_reading;
    job.n_wanted = planned->n_wanted;
    job.is_masked = request->events.write_masks && job.next_token == LKS_TOKEN_NONE && job.n_outputs > 0;
    size_t mask_bytes = (request->engine->model.vocab + 31) / 32 * sizeof(uint32_t);
    uint32_t *masks = job.is_masked ? lks_buffer_extend(&step->masks, (job.n_drafts + 1) * mask_bytes) : NULL;
    if (masks)
        request->events.write_masks(request->events.context, request->drafts.tokens, job.n_drafts, masks);
    lks_buffer_append(&step->tokens, job.feedback == LKS_NO_FEEDBACK ? tokens + job.position : &placeholder,
                      (job.n_rows - job.n_drafts) * sizeof *tokens);
    lks_buffer_append(&step->tokens, request->drafts.tokens, job.n_drafts * sizeof *tokens);
    lks_buffer_append(&step->lagging, tokens + job.position - job.n_lagging, job.n_lagging * sizeof *tokens);
    if (job.next_token == LKS_TOKEN_NONE) {
        job.n_uses = LKS_N_ITEMS(request->history.uses, lks_token_use);
        lks_buffer_append(&step->uses, request->history.uses.data, request->history.uses.size);
    }
    return job;
}

static bool is_stop_token(const lks_request *request, uint32_t token) {
    for (uint32_t i = 0; i < LKS_N_ITEMS(request->stop_tokens, uint32_t); i++)
        if (LKS_ITEMS(request->stop_tokens, uint32_t)[i] == token)
            return true;
    return false;
}

static bool accept_token(lks_request *request, uint32_t token, lks_error *err) {
    const lks_sampling *sampling = &request->settings.sampling;
    bool is_penalized = sampling->repetition_penalty != 1.0f || sampling->frequency_penalty != 0.0f ||
                        sampling->presence_penalty != 0.0f;
    if (!lks_buffer_append(&request->tokens, &token, sizeof token) ||
        (is_penalized && !lks_history_add(&request->history, (lks_token_use){.token = token, .in_reply = 1})))
        return lks_fail(err, LKS_ENOMEM, "no host memory for a longer reply");
    lks_sched_add_token(request->seq, LKS_ITEMS(request->tokens, uint32_t));
    lks_drafts_note_token(request);
    request->engine->generated_tokens++;
    return true;
}

void lks_request_take_row(lks_request *request, const lks_job *job, uint32_t index, lks_row row) {
    uint32_t n_prompt = request->seq->settings.n_prompt;
    bool is_wanted = true;
    lks_error err;
    if (!lks_drafts_judge(request, job, index, row.token))
        return;
    row.drafts = request->drafts.counts;
    row.is_drafted = index < job->n_drafts && request->drafts.is_block_open;
    row.position = ++request->seq->next_output;
    row.cached_tokens = request->seq->n_cached * LKS_PAGE_ROWS;
    row.in_prompt = row.position < n_prompt || request->max_tokens == 0;
    if (row.position == n_prompt) {
        request->prefilled_at = uv_hrtime();
        request->engine->prompt_tokens += n_prompt;
    }
    if (row.position == n_prompt && row.in_prompt) {
        row.token = LKS_TOKEN_NONE;
        is_wanted = request->prompt_rows && request->settings.logits != LKS_LOGITS_NONE;
    } else if (!row.in_prompt && !accept_token(request, row.token, &err)) {
        lks_request_finish(request, LKS_FINISH_ERROR, &err);
        return;
    }
    row.is_stop = !row.in_prompt && is_stop_token(request, row.token);
    if (is_wanted) {
        request->is_calling = true;
        request->events.row(request->events.context, &row);
        request->is_calling = false;
    }
    if (!request->seq)
        lks_request_free(request);
    else if (row.is_stop || row.position == request->seq->settings.end)
        lks_request_finish(request, row.is_stop ? LKS_FINISH_STOP : LKS_FINISH_LENGTH, NULL);
}

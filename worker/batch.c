#include "worker/batch.h"

#include <string.h>

#include "worker/draft/penalties.h"

/* A job's place in its step's lists. */
typedef struct {
    uint32_t job, row, lagging, slot, use;
} cursor;

static bool all_below(const uint32_t *values, uint32_t count, uint32_t limit) {
    uint32_t largest = 0;
    for (uint32_t i = 0; i < count; i++)
        largest = values[i] > largest ? values[i] : largest;
    return largest < limit;
}

static bool drafts_fit(const lks_job *job) {
    return job->n_drafts == 0 || (job->n_drafts <= LKS_MAX_DRAFTS && job->n_outputs == job->n_drafts + 1 &&
                                  job->next_token == LKS_TOKEN_NONE);
}

static bool drafting_fits(const lks_session *session, const lks_job *job) {
    const lks_drafter_facts *facts = &session->drafter_facts;
    if (!job->drafter_reads)
        return job->n_lagging == 0 && job->n_wanted == 0 && !job->defers_reading;
    if (job->defers_reading)
        return facts->reads_features && job->n_rows == 1 && job->n_lagging == 0 && job->n_wanted == 0;
    bool is_told = session->sizes.has_drafter && !session->has_last;
    if (is_told &&
        ((job->n_drafts && (job->n_kept > job->n_rows || job->n_kept < job->n_rows - job->n_drafts)) ||
         (job->n_wanted && job->anchor >= session->vocab)))
        return false;
    uint32_t most_lagging = facts->reads_features ? job->position % LKS_PAGE_ROWS : job->position;
    return facts->kind != LKS_DRAFTER_NONE && job->n_lagging <= most_lagging &&
           job->n_wanted <= facts->most_drafts &&
           (job->n_wanted == 0 || ((is_told || job->n_outputs > 0) &&
                                   (uint64_t)job->position + job->n_rows + job->n_wanted < facts->context));
}

static bool overwrites(const lks_job_state *saver, const lks_job_state *reader) {
    return saver->save_at && reader->restores && saver->to == reader->from;
}

static bool states_clash(const lks_job_state *a, const lks_job_state *b) {
    return a->seat == b->seat || (a->save_at && b->save_at && a->to == b->to) || overwrites(a, b) ||
           overwrites(b, a);
}

/* The jobs from `first` up to this one have been checked. */
static bool state_fits(const lks_session *session, const lks_job *first, const lks_job *job) {
    const lks_job_state *state = &job->state;
    uint32_t n_slots = lks_session_slots(session, LKS_CHECKPOINTS);
    if (session->shelves[LKS_CHECKPOINTS].slot_bytes == 0)
        return !state->restores && !state->save_at;
    for (const lks_job *other = first; other < job; other++)
        if (states_clash(state, &other->state))
            return false;
    bool can_restore = state->from < n_slots && job->position > 0 &&
                       job->position % LKS_CHECKPOINT_ROWS == 0 && job->n_lagging == 0;
    bool can_save = state->to < n_slots && state->save_at > job->position &&
                    state->save_at - job->position <= job->n_rows &&
                    state->save_at % LKS_CHECKPOINT_ROWS == 0 && !job->defers_reading;
    return state->seat < session->sizes.n_seats && (!state->restores || can_restore) &&
           (!state->save_at || can_save) && !overwrites(state, state);
}

static bool job_fits(const lks_session *session, const lks_step_message *step, const lks_job *job,
                     cursor at) {
    uint64_t end = (uint64_t)job->position + job->n_rows;
    return job->n_rows > 0 && end <= session->sizes.context && job->n_outputs <= job->n_rows &&
           drafts_fit(job) && drafting_fits(session, job) && state_fits(session, job - at.job, job) &&
           job->n_rows <= LKS_N_ITEMS(step->tokens, uint32_t) - at.row &&
           job->n_lagging <= LKS_N_ITEMS(step->lagging, uint32_t) - at.lagging &&
           lks_job_pages(job->position, job->n_rows, job->n_wanted) <=
               LKS_N_ITEMS(step->slots, uint32_t) - at.slot &&
           job->n_uses <= LKS_N_ITEMS(step->uses, lks_token_use) - at.use && job->n_uses <= session->vocab &&
           job->n_top <= session->vocab &&
           (job->next_token < session->vocab || job->next_token == LKS_TOKEN_NONE);
}

static bool start_uses(lks_batch *batch, const lks_session *session, const lks_step_message *step,
                       const lks_job *job, cursor at) {
    lks_buffer_truncate(&batch->uses, 0);
    for (uint32_t i = 0; i < job->n_uses; i++) {
        const lks_token_use *use = &LKS_ITEMS(step->uses, lks_token_use)[at.use + i];
        if (use->token >= session->vocab)
            return false;
        lks_buffer_append(&batch->uses, use, sizeof *use);
    }
    return true;
}

static bool add_outputs(lks_batch *batch, const lks_session *session, const lks_step_message *step,
                        const lks_job *job, cursor at) {
    const uint32_t *tokens = LKS_ITEMS(step->tokens, uint32_t);
    uint32_t n_certain = job->n_rows - job->n_drafts;
    if (!start_uses(batch, session, step, job, at))
        return false;
    for (uint32_t i = job->n_rows - job->n_outputs; i < job->n_rows; i++) {
        uint32_t row = at.row + i;
        lks_sampler sampler = {
            .top_p = 1.0f,
            .forced = i + 1 < n_certain ? tokens[row + 1] : job->next_token,
            .first_adjustment = LKS_N_ITEMS(batch->adjustments, lks_adjustment),
            .n_top = job->logprobs ? job->n_top : 0,
            .want_logprobs = job->logprobs,
        };
        if (sampler.forced == LKS_NO_TOKEN) {
            if (i >= n_certain || job->feedback != LKS_NO_FEEDBACK)
                lks_count_in_reply(&batch->uses, tokens[row]);
            lks_add_adjustments(&batch->adjustments, &job->sampling, &batch->uses, session->vocab);
            sampler.n_adjustments =
                LKS_N_ITEMS(batch->adjustments, lks_adjustment) - sampler.first_adjustment;
            sampler.mask = job->is_masked ? ++batch->n_masks : 0;
            sampler.noise_key =
                lks_noise_key(job->sampling.seed, job->sampling.choice, job->position + i + 1);
            sampler.temperature = job->sampling.temperature;
            sampler.top_k = job->sampling.top_k;
            sampler.top_p = job->sampling.top_p;
            sampler.min_p = job->sampling.min_p;
        }
        lks_buffer_append(&batch->output_rows, &row, sizeof row);
        lks_buffer_append(&batch->output_jobs, &at.job, sizeof at.job);
        lks_buffer_append(&batch->samplers, &sampler, sizeof sampler);
    }
    return true;
}

static bool feed_back(const lks_job *job, uint32_t *tokens, const lks_job_yield *yields, uint32_t n_yields) {
    if (job->feedback != LKS_NO_FEEDBACK && job->feedback != LKS_FEEDBACK_FILLED) {
        if (job->feedback >= n_yields || job->n_rows != 1)
            return false;
        tokens[0] = yields[job->feedback].sampled;
    }
    if (job->drafts_from == 0)
        return true;
    if (job->drafts_from > n_yields || job->n_drafts > yields[job->drafts_from - 1].n_proposed)
        return false;
    memcpy(tokens + job->n_rows - job->n_drafts, yields[job->drafts_from - 1].proposed,
           job->n_drafts * sizeof *tokens);
    return true;
}

static bool add_jobs(lks_batch *batch, const lks_session *session, lks_step_message *step,
                     const lks_job_yield *yields, uint32_t n_yields) {
    cursor at = {0};
    for (; at.job < LKS_N_ITEMS(step->jobs, lks_job); at.job++) {
        const lks_job *job = &LKS_ITEMS(step->jobs, lks_job)[at.job];
        if (!job_fits(session, step, job, at))
            return false;
        uint32_t *tokens = LKS_ITEMS(step->tokens, uint32_t) + at.row;
        if (!feed_back(job, tokens, yields, n_yields) || !all_below(tokens, job->n_rows, session->vocab) ||
            (session->has_last && !add_outputs(batch, session, step, job, at)))
            return false;
        lks_span span = {.n_rows = job->n_rows,
                         .position = job->position,
                         .pages = LKS_ITEMS(step->slots, uint32_t) + at.slot,
                         .state = {job->state.seat, job->state.restores, job->state.from, job->state.save_at,
                                   job->state.to, job->n_drafts}};
        lks_buffer_append(&batch->spans, &span, sizeof span);
        lks_draft_job draft_job = {
            .asked = job,
            .tokens = tokens,
            .lagging = job->n_lagging ? LKS_ITEMS(step->lagging, uint32_t) + at.lagging : NULL,
            .uses = job->n_uses ? LKS_ITEMS(step->uses, lks_token_use) + at.use : NULL,
            .pages = span.pages,
            .state = span.state,
            .first_row = at.row,
            .n_kept = !session->has_last && job->n_drafts ? job->n_kept : job->n_rows - job->n_drafts,
            .anchor = job->anchor,
        };
        lks_buffer_append(&batch->draft_jobs, &draft_job, sizeof draft_job);
        at.row += job->n_rows;
        at.lagging += job->n_lagging;
        at.slot += lks_job_pages(job->position, job->n_rows, job->n_wanted);
        at.use += job->n_uses;
    }
    size_t mask_words = batch->n_masks * lks_mask_words(session->vocab);
    return at.job > 0 && mask_words <= LKS_N_ITEMS(step->masks, uint32_t) &&
           at.row == LKS_N_ITEMS(step->tokens, uint32_t) && at.row <= session->capacity.max_rows &&
           at.lagging == LKS_N_ITEMS(step->lagging, uint32_t) &&
           all_below(LKS_ITEMS(step->lagging, uint32_t), at.lagging, session->vocab) &&
           all_below(LKS_ITEMS(step->slots, uint32_t), at.slot, lks_session_slots(session, LKS_PAGES));
}

bool lks_batch_build(lks_batch *batch, const lks_session *session, lks_step_message *step,
                     const lks_job_yield *yields, uint32_t n_yields, lks_error *err) {
    lks_buffer *lists[] = {&batch->spans,       &batch->output_rows, &batch->output_jobs, &batch->samplers,
                           &batch->adjustments, &batch->uses,        &batch->draft_jobs};
    for (size_t i = 0; i < LKS_COUNT(lists); i++)
        lks_buffer_truncate(lists[i], 0);
    batch->n_masks = 0;
    if (!add_jobs(batch, session, step, yields, n_yields))
        return lks_fail(err, LKS_EFORMAT,
                        "damaged step: a row, token, mask, page, seat or checkpoint is out of range");
    for (size_t i = 0; i < LKS_COUNT(lists); i++)
        if (lists[i]->failed)
            return lks_fail(err, LKS_ENOMEM, "no host memory for a step");
    return true;
}

void lks_batch_note_sample(lks_batch *batch, uint32_t output, uint32_t token) {
    lks_draft_job *job =
        &LKS_ITEMS(batch->draft_jobs, lks_draft_job)[LKS_ITEMS(batch->output_jobs, uint32_t)[output]];
    if (LKS_ITEMS(batch->output_rows, uint32_t)[output] + 1 != job->first_row + job->n_kept)
        return;
    job->anchor = token;
    job->n_kept += job->n_kept < job->asked->n_rows && job->tokens[job->n_kept] == token;
}

void lks_batch_free(lks_batch *batch) {
    lks_buffer_free(&batch->draft_jobs);
    lks_buffer_free(&batch->spans);
    lks_buffer_free(&batch->output_rows);
    lks_buffer_free(&batch->output_jobs);
    lks_buffer_free(&batch->samplers);
    lks_buffer_free(&batch->adjustments);
    lks_buffer_free(&batch->uses);
}

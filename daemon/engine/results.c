/* Takes what the workers answer, or their loss, to the requests and the scheduler. */
#include "daemon/engine/internal.h"

/* How many of a result's items have been used. */
typedef struct {
    uint32_t outputs, tops, logits;
} result_cursor;

static bool read_row(const lks_engine *engine, const lks_job *job, result_cursor *at, lks_row *row) {
    const lks_result_message *result = &engine->result;
    lks_output output = LKS_ITEMS(result->outputs, lks_output)[at->outputs++];
    uint32_t vocab = engine->model.vocab, n_logits = job->logits == LKS_LOGITS_FULL ? vocab : 0;
    if (output.token >= vocab || result->top_tokens.size != result->top_logprobs.size ||
        job->n_top > LKS_N_ITEMS(result->top_tokens, uint32_t) - at->tops ||
        n_logits > LKS_N_ITEMS(result->logits, float) - at->logits)
        return false;
    *row = (lks_row){
        .token = output.token,
        .logprob = output.logprob,
        .digest = output.digest,
        .n_top = job->n_top,
        .top_tokens = job->n_top ? LKS_ITEMS(result->top_tokens, uint32_t) + at->tops : NULL,
        .top_logprobs = job->n_top ? LKS_ITEMS(result->top_logprobs, float) + at->tops : NULL,
        .logits = n_logits ? LKS_ITEMS(result->logits, float) + at->logits : NULL,
    };
    at->tops += job->n_top;
    at->logits += n_logits;
    for (uint32_t i = 0; i < row->n_top; i++)
        if (row->top_tokens[i] >= vocab)
            return false;
    return true;
}

/* The job that the step's next output belongs to, or NULL once all have come. */
static lks_job *expected_job(lks_engine *engine, const lks_sched_step *step) {
    lks_worker_books *books = &engine->workers[step->worker];
    lks_job *jobs = lks_jobs_of(engine, step);
    if (!step->samples_here)
        return NULL;
    while (books->next_job < step->n_jobs && books->n_taken == jobs[books->next_job].n_outputs) {
        books->next_job++;
        books->n_taken = 0;
    }
    return books->next_job < step->n_jobs ? &jobs[books->next_job] : NULL;
}

/* A worker that only drafts sees no outputs, so it is told what they decided: in this step, and in the one
 * that was queued behind it. Each job's anchor comes as its last output. */
static void tell_drafter(lks_engine *engine, const lks_sched_step *step, const lks_sched_step *queued) {
    lks_job *jobs = lks_jobs_of(engine, step);
    uint32_t *tokens = queued ? LKS_ITEMS(engine->sent[queued->index].message.tokens, uint32_t) : NULL;
    for (uint32_t j = 0; queued && j < queued->n_jobs; tokens += queued->jobs[j++].n_rows) {
        if (queued->jobs[j].feedback == LKS_NO_FEEDBACK)
            continue;
        *tokens = jobs[queued->jobs[j].feedback].anchor;
        lks_jobs_of(engine, queued)[j].feedback = LKS_FEEDBACK_FILLED;
    }
    for (uint32_t j = 0; j < step->n_jobs; j++) {
        const lks_seq *seq = step->jobs[j].seq;
        const lks_request *request = seq && jobs[j].n_wanted ? seq->owner : NULL;
        jobs[j].n_kept = jobs[j].drafter_reads ? step->jobs[j].n_kept : 0;
        jobs[j].anchor = request ? LKS_ITEMS(request->tokens, uint32_t)[seq->n_known - 1] : 0;
    }
}

static void end_sampling(lks_engine *engine, const lks_sched_step *step) {
    lks_speculation_after_sampling(engine, step, (double)engine->sent[step->index].nanoseconds / NANOSECONDS);
    lks_sched_end_sampling(engine->sched, step->worker);
}

static bool end_stage(lks_engine *engine, const lks_sched_step *step) {
    uint32_t worker = step->worker;
    if (step->is_at_last_stage && !lks_speculation_after_drafting(engine, step, &engine->result))
        return false;
    bool sampled_here = step->samples_here;
    lks_worker_books *books = &engine->workers[worker];
    books->next_job = 0;
    books->steps++;
    books->rows += lks_dispatch_size_of(step).rows;
    lks_stage_end end = lks_sched_end_stage(engine->sched, worker);
    lks_dispatch_expect_step(engine, worker);
    if (end.next && sampled_here)
        tell_drafter(engine, end.next, lks_sched_step_at(engine->sched, worker, 0));
    if (end.next)
        lks_dispatch_to_stage(engine, end.next);
    for (uint32_t w = 0; w < engine->layout->n_workers; w++)
        if (end.progressed >> w & 1)
            lks_supervisor_note_progress(engine->supervisor, w);
    return true;
}

static bool fail_jobs(lks_engine *engine, const lks_sched_step *step) {
    const lks_buffer *failures = &engine->result.failures;
    for (uint32_t i = 0; i < LKS_N_ITEMS(*failures, lks_job_failure); i++) {
        const lks_job_failure *failure = &LKS_ITEMS(*failures, lks_job_failure)[i];
        if (failure->job >= step->n_jobs)
            return false;
        lks_seq *seq = step->jobs[failure->job].seq;
        if (!seq)
            continue;
        lks_log(LKS_LOG_WARN, "a request failed: %s", failure->error.text);
        lks_sched_disown_jobs(engine->sched, seq);
        /* The fault is the daemon's, whatever is wrong with the file. */
        lks_error error;
        lks_error_set(&error, LKS_EIO, "%s", failure->error.text);
        if (seq->owner)
            lks_request_finish(seq->owner, LKS_FINISH_ERROR, &error);
    }
    return true;
}

static bool take_result(lks_engine *engine, uint32_t worker) {
    const lks_result_message *result = &engine->result;
    const lks_sched_step *step = lks_sched_step_at(engine->sched, worker, 0);
    if (!step || result->step != step->id || !fail_jobs(engine, step))
        return false;
    lks_add_expert_counts(&engine->workers[worker].experts, &result->experts);
    for (result_cursor at = {0}; at.outputs < LKS_N_ITEMS(result->outputs, lks_output);) {
        lks_job *job = expected_job(engine, step);
        lks_row row;
        if (!job || !read_row(engine, job, &at, &row))
            return false;
        uint32_t index = engine->workers[worker].n_taken++;
        job->anchor = row.token;
        const lks_seq *seq = step->jobs[engine->workers[worker].next_job].seq;
        if (seq && seq->owner) /* read anew: a callback may cancel any request */
            lks_request_take_row(seq->owner, job, index, row);
    }
    engine->sent[step->index].nanoseconds += result->other_nanoseconds;
    if (expected_job(engine, step))
        return !result->is_last;
    if (step->samples_here && !step->has_sampled)
        end_sampling(engine, step);
    return !result->is_last || end_stage(engine, step);
}

static bool take_copied(lks_engine *engine, uint32_t worker) {
    if (lks_sched_copies_under_way(engine->sched, worker) == 0)
        return false;
    lks_sched_end_copy(engine->sched, worker);
    lks_dispatch_expect_copy(engine, worker);
    lks_engine_note_flushed(engine);
    return true;
}

bool lks_results_receive(void *context, uint32_t worker, lks_link *link, lks_message_kind kind,
                         lks_error *err) {
    lks_engine *engine = context;
    if (!engine->sched) /* it is stopping */
        return true;
    lks_engine_wake(engine);
    if (kind == LKS_MESSAGE_COPIED)
        return take_copied(engine, worker) ||
               lks_fail(err, LKS_EFORMAT, "the worker copied pages that it was not asked to");
    return lks_link_read(link, LKS_MESSAGE_RESULT, &engine->result, err) &&
           (take_result(engine, worker) ||
            lks_fail(err, LKS_EFORMAT, "the worker's result does not match its step"));
}

/* ---- A lost worker ---- */

void lks_results_recover(void *context, uint32_t worker, const lks_error *cause) {
    lks_engine *engine = context;
    if (!engine->sched)
        return;
    lks_sched_lose_worker(engine->sched, worker);
    engine->workers[worker].next_job = engine->workers[worker].n_taken = 0;
    lks_message_release(LKS_MESSAGE_RESULT, &engine->result); /* forgets that memory ran out, if it did */
    lks_error error;
    lks_error_set(&error, LKS_EDEVICE, "%d workers in a row were lost while running this request alone: %s",
                  LKS_FATAL_DEATHS, cause->text);
    lks_requests_fail(engine, lks_sched_is_fatal, &error);
    lks_engine_wake(engine);
}

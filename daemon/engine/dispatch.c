/* Turns the scheduler's steps and copies into messages, and the workers' results into rows. */
#include "daemon/engine/internal.h"

/* A paused request may be sent this many bytes of logits before the worker is made to wait. */
#define UNREAD_LOGIT_BYTES (8u << 20)
#define PATIENCE_MS 1000

static const lks_job *jobs_of(const lks_engine *engine, const lks_sched_step *step) {
    return LKS_ITEMS(engine->sent[step->index].jobs, lks_job);
}

static bool is_serving(const lks_engine *engine, uint32_t worker) {
    return lks_supervisor_worker(engine->supervisor, worker)->state == LKS_WORKER_SERVING;
}

/* ---- Slow readers ----
 * One wide step can give gigabytes of logits. While their reader is paused the link is not read, which
 * blocks the worker. If that keeps others waiting, the reader's rows are dropped and computed again. */

static lks_seq *find_slow_reader(const lks_engine *engine, uint32_t worker) {
    const lks_sched_step *step;
    for (uint32_t i = 0; (step = lks_sched_step_at(engine->sched, worker, i)) && step->is_at_last_stage;
         i++) {
        const lks_job *jobs = jobs_of(engine, step);
        for (uint32_t j = i == 0 ? engine->workers[worker].next_job : 0; j < step->n_jobs; j++) {
            lks_seq *seq = step->jobs[j].seq;
            if (seq && seq->owner && seq->is_paused && jobs[j].logits == LKS_LOGITS_FULL &&
                (uint64_t)jobs[j].n_outputs * engine->model.vocab * sizeof(float) > UNREAD_LOGIT_BYTES)
                return seq;
        }
    }
    return NULL;
}

static void on_patience_spent(uv_timer_t *timer) {
    lks_engine *engine = timer->data;
    size_t n;
    lks_seq *const *seqs = lks_sched_seqs(engine->sched, &n);
    bool do_others_wait = false;
    for (size_t i = 0; i < n; i++)
        do_others_wait |= seqs[i]->owner && !seqs[i]->is_paused;
    for (uint32_t w = 0; do_others_wait && w < engine->layout->n_workers; w++) {
        lks_seq *slow = find_slow_reader(engine, w);
        if (slow)
            lks_sched_preempt(engine->sched, slow);
    }
    lks_engine_wake(engine);
}

static void mind_slow_readers(lks_engine *engine) {
    bool is_any_held = false;
    for (uint32_t w = 0; w < engine->layout->n_workers; w++) {
        bool is_held = find_slow_reader(engine, w) != NULL;
        if (is_serving(engine, w))
            lks_supervisor_hold(engine->supervisor, w, is_held);
        is_any_held |= is_held;
    }
    if (!is_any_held)
        uv_timer_stop(&engine->patience);
    else if (!uv_is_active((uv_handle_t *)&engine->patience))
        uv_timer_start(&engine->patience, on_patience_spent, PATIENCE_MS, 0);
}

/* ---- Deadlines ---- */

static lks_job_size size_of(const lks_sched_step *step) {
    lks_job_size size = {0};
    for (const lks_sched_job *job = step->jobs; job < step->jobs + step->n_jobs; job++) {
        size.rows += job->n_rows;
        size.keys += (uint64_t)job->n_rows * (job->position + job->n_rows);
    }
    return size;
}

static void expect_oldest_step(lks_engine *engine, uint32_t worker) {
    const lks_sched_step *step = lks_sched_step_at(engine->sched, worker, 0);
    lks_job_size size = step ? size_of(step) : (lks_job_size){0};
    lks_supervisor_expect(engine->supervisor, worker, LKS_CHANNEL_JOBS, step ? &size : NULL);
}

static void expect_oldest_copy(lks_engine *engine, uint32_t worker) {
    static const lks_job_size size = {.pages = LKS_COPY_PAGES};
    lks_supervisor_expect(engine->supervisor, worker, LKS_CHANNEL_COPIES,
                          lks_sched_copies_under_way(engine->sched, worker) > 0 ? &size : NULL);
}

/* ---- Sending ---- */

static void send_to_stage(lks_engine *engine, const lks_sched_step *step) {
    lks_step_message *message = &engine->sent[step->index];
    lks_buffer_truncate(&message->slots, 0);
    lks_buffer_append(&message->slots, step->slots, step->n_slots * sizeof *step->slots);
    lks_supervisor_send(engine->supervisor, step->worker, LKS_CHANNEL_JOBS, LKS_MESSAGE_STEP, message);
    if (step == lks_sched_step_at(engine->sched, step->worker, 0))
        expect_oldest_step(engine, step->worker);
}

static void send_step(lks_engine *engine, const lks_sched_step *step) {
    lks_step_message *message = &engine->sent[step->index];
    lks_buffer *lists[] = {&message->jobs, &message->tokens, &message->slots, &message->uses};
    for (size_t i = 0; i < LKS_COUNT(lists); i++) {
        if (lists[i]->failed)
            lks_buffer_free(lists[i]);
        lks_buffer_truncate(lists[i], 0);
    }
    message->id = step->id;
    message->path = step->path;
    message->handoff = step->handoff;
    for (uint32_t j = 0; j < step->n_jobs; j++) {
        lks_job job = lks_request_make_job(step->jobs[j].seq->owner, &step->jobs[j], message);
        lks_buffer_append(&message->jobs, &job, sizeof job);
    }
    send_to_stage(engine, step);
    if (message->jobs.failed) /* the worker is being killed for it, and no job's record may be read */
        for (uint32_t j = 0; j < step->n_jobs; j++)
            lks_sched_preempt(engine->sched, step->jobs[j].seq);
}

static void send_copies(lks_engine *engine, uint32_t worker) {
    for (lks_sched_copy copy; lks_sched_begin_copy(engine->sched, worker, &copy);) {
        if (engine->copy.pages.failed)
            lks_buffer_free(&engine->copy.pages);
        engine->copy.to_arena = copy.to_arena;
        lks_buffer_truncate(&engine->copy.pages, 0);
        lks_buffer_append(&engine->copy.pages, copy.pages, copy.n_pages * sizeof *copy.pages);
        lks_supervisor_send(engine->supervisor, worker, LKS_CHANNEL_COPIES, LKS_MESSAGE_COPY, &engine->copy);
        if (lks_sched_copies_under_way(engine->sched, worker) == 1)
            expect_oldest_copy(engine, worker);
    }
}

void lks_dispatch_send(lks_engine *engine) {
    lks_sched_advance(engine->sched);
    const lks_sched_step *step;
    while ((step = lks_sched_begin_step(engine->sched))) {
        send_step(engine, step);
        lks_sched_advance(engine->sched); /* the step queued behind it may need new pages */
    }
    for (uint32_t w = 0; w < engine->layout->n_workers; w++)
        send_copies(engine, w);
    mind_slow_readers(engine);
}

/* ---- Receiving ---- */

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
static const lks_job *expected_job(lks_engine *engine, const lks_sched_step *step) {
    lks_worker_books *books = &engine->workers[step->worker];
    const lks_job *jobs = jobs_of(engine, step);
    if (!step->is_at_last_stage)
        return NULL;
    while (books->next_job < step->n_jobs && books->n_taken == jobs[books->next_job].n_outputs) {
        books->next_job++;
        books->n_taken = 0;
    }
    return books->next_job < step->n_jobs ? &jobs[books->next_job] : NULL;
}

static void end_stage(lks_engine *engine, const lks_sched_step *step) {
    uint32_t worker = step->worker;
    lks_worker_books *books = &engine->workers[worker];
    books->next_job = 0;
    books->steps++;
    books->rows += size_of(step).rows;
    lks_stage_end end = lks_sched_end_stage(engine->sched, worker);
    expect_oldest_step(engine, worker);
    if (end.next)
        send_to_stage(engine, end.next);
    for (uint32_t w = 0; w < engine->layout->n_workers; w++)
        if (end.progressed >> w & 1)
            lks_supervisor_note_progress(engine->supervisor, w);
}

static bool take_result(lks_engine *engine, uint32_t worker) {
    const lks_result_message *result = &engine->result;
    const lks_sched_step *step = lks_sched_step_at(engine->sched, worker, 0);
    if (!step || result->step != step->id)
        return false;
    for (result_cursor at = {0}; at.outputs < LKS_N_ITEMS(result->outputs, lks_output);) {
        const lks_job *job = expected_job(engine, step);
        lks_row row;
        if (!job || !read_row(engine, job, &at, &row))
            return false;
        engine->workers[worker].n_taken++;
        const lks_seq *seq = step->jobs[engine->workers[worker].next_job].seq;
        if (seq && seq->owner) /* read anew: a callback may cancel any request */
            lks_request_take_row(seq->owner, row);
    }
    if (result->is_last != (expected_job(engine, step) == NULL))
        return false;
    if (result->is_last)
        end_stage(engine, step);
    return true;
}

static bool take_copied(lks_engine *engine, uint32_t worker) {
    if (lks_sched_copies_under_way(engine->sched, worker) == 0)
        return false;
    lks_sched_end_copy(engine->sched, worker);
    expect_oldest_copy(engine, worker);
    lks_engine_note_flushed(engine);
    return true;
}

bool lks_dispatch_receive(void *context, uint32_t worker, lks_link *link, lks_message_kind kind,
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

void lks_dispatch_recover(void *context, uint32_t worker, const lks_error *cause) {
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

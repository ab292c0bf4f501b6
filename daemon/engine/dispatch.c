/* Turns the scheduler's steps into messages, and the worker's results into rows. */
#include "daemon/engine/internal.h"

#define MAX_DEATHS 3
/* A paused request may be sent this many bytes of logits before the worker is made to wait. */
#define UNREAD_LOGIT_BYTES (8u << 20)
#define PATIENCE_MS 1000

static lks_step_message *message_of(lks_engine *engine, const lks_sched_step *step) {
    return &engine->sent[step->id % LKS_STEPS_IN_FLIGHT];
}

/* ---- Slow readers ----
 * One wide step can give gigabytes of logits. While their reader is paused the link is not read, which
 * blocks the worker. If that keeps others waiting, the reader's rows are dropped and computed again. */

static lks_seq *find_slow_reader(lks_engine *engine) {
    const lks_sched_step *step;
    for (uint32_t i = 0; (step = lks_sched_step_at(engine->sched, i)); i++) {
        const lks_job *jobs = LKS_ITEMS(message_of(engine, step)->jobs, lks_job);
        for (uint32_t j = i == 0 ? engine->next_job : 0; j < step->n_jobs; j++) {
            lks_seq *seq = step->jobs[j].seq;
            if (seq && seq->is_paused && jobs[j].logits == LKS_LOGITS_FULL &&
                (uint64_t)jobs[j].n_outputs * engine->model.vocab * sizeof(float) > UNREAD_LOGIT_BYTES)
                return seq;
        }
    }
    return NULL;
}

static void on_patience_spent(uv_timer_t *timer) {
    lks_engine *engine = timer->data;
    lks_seq *slow = find_slow_reader(engine);
    size_t n;
    lks_seq *const *seqs = lks_sched_seqs(engine->sched, &n);
    for (size_t i = 0; slow && i < n; i++) {
        if (!seqs[i]->is_paused) {
            lks_sched_preempt(engine->sched, slow);
            break;
        }
    }
    lks_engine_wake(engine);
}

static void mind_slow_readers(lks_engine *engine) {
    bool is_held = find_slow_reader(engine) != NULL;
    lks_process_hold(engine->supervisor.process, is_held);
    if (!is_held)
        uv_timer_stop(&engine->patience);
    else if (!uv_is_active((uv_handle_t *)&engine->patience))
        uv_timer_start(&engine->patience, on_patience_spent, PATIENCE_MS, 0);
}

/* ---- Sending ---- */

static void send_step(lks_engine *engine, const lks_sched_step *step) {
    lks_step_message *message = message_of(engine, step);
    lks_buffer *lists[] = {&message->loads, &message->jobs, &message->tokens, &message->slots,
                           &message->uses};
    for (size_t i = 0; i < LKS_COUNT(lists); i++)
        lks_buffer_truncate(lists[i], 0);
    message->id = step->id;
    message->path = step->path;
    lks_buffer_append(&message->loads, step->loads, step->n_loads * sizeof *step->loads);
    for (uint32_t j = 0; j < step->n_jobs; j++) {
        lks_job job = lks_request_make_job(step->jobs[j].seq->owner, &step->jobs[j], message);
        lks_buffer_append(&message->jobs, &job, sizeof job);
    }
    uint32_t *slots = lks_buffer_extend(&message->slots, step->n_pages * sizeof *slots);
    for (uint32_t i = 0; slots && i < step->n_pages; i++)
        slots[i] = lks_kv_pool_slot(engine->pool, step->pages[i]);
    lks_process_send(engine->supervisor.process, LKS_CHANNEL_JOBS, LKS_MESSAGE_STEP, message);
    if (message->jobs.failed) /* the worker is being killed for it, and no job's record may be read */
        for (uint32_t j = 0; j < step->n_jobs; j++)
            lks_sched_preempt(engine->sched, step->jobs[j].seq);
}

/* Stores go first: one that fills the arena ends the wait of a sequence that wants to be reloaded. */
void lks_dispatch_send(lks_engine *engine) {
    lks_page_copy copy;
    while (lks_sched_begin_store(engine->sched, &copy))
        lks_process_send(engine->supervisor.process, LKS_CHANNEL_COPIES, LKS_MESSAGE_STORE, &copy);
    const lks_sched_step *step;
    while ((step = lks_sched_begin_step(engine->sched)))
        send_step(engine, step);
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
    const lks_job *jobs = LKS_ITEMS(message_of(engine, step)->jobs, lks_job);
    while (engine->next_job < step->n_jobs && engine->n_taken == jobs[engine->next_job].n_outputs) {
        engine->next_job++;
        engine->n_taken = 0;
    }
    return engine->next_job < step->n_jobs ? &jobs[engine->next_job] : NULL;
}

static bool take_result(lks_engine *engine) {
    const lks_result_message *result = &engine->result;
    const lks_sched_step *step = lks_sched_step_at(engine->sched, 0);
    if (!step || result->step != step->id)
        return false;
    for (result_cursor at = {0}; at.outputs < LKS_N_ITEMS(result->outputs, lks_output);) {
        const lks_job *job = expected_job(engine, step);
        lks_row row;
        if (!job || !read_row(engine, job, &at, &row))
            return false;
        engine->n_taken++;
        lks_seq *seq = step->jobs[engine->next_job].seq; /* read anew: a callback may cancel any request */
        if (seq)
            lks_request_take_row(seq->owner, row);
    }
    if (result->is_last != (expected_job(engine, step) == NULL))
        return false;
    if (result->is_last) {
        lks_sched_end_step(engine->sched);
        engine->next_job = 0;
    }
    return true;
}

bool lks_dispatch_receive(void *context, lks_link *link, lks_message_kind kind, lks_error *err) {
    lks_engine *engine = context;
    lks_engine_wake(engine);
    if (kind == LKS_MESSAGE_STORED)
        return lks_sched_end_store(engine->sched) ||
               lks_fail(err, LKS_EFORMAT, "the worker stored a page that it was not asked to");
    return lks_link_read(link, LKS_MESSAGE_RESULT, &engine->result, err) &&
           (take_result(engine) || lks_fail(err, LKS_EFORMAT, "the worker's result does not match its step"));
}

/* ---- A lost worker ---- */

/* Every request is computed again, unless workers keep dying on it before it gets any further. */
void lks_dispatch_recover(void *context, const lks_error *cause) {
    lks_engine *engine = context;
    const lks_sched_step *step = lks_sched_step_at(engine->sched, 0);
    for (uint32_t j = 0; step && j < step->n_jobs; j++) {
        if (!step->jobs[j].seq)
            continue;
        lks_request *request = step->jobs[j].seq->owner;
        if (request->seq.n_computed > request->furthest) {
            request->furthest = request->seq.n_computed;
            request->n_deaths = 0;
        }
        if (++request->n_deaths == MAX_DEATHS) {
            lks_error error;
            lks_error_set(&error, LKS_EDEVICE, "%d workers in a row were lost while running this request: %s",
                          MAX_DEATHS, cause->text);
            lks_request_fail(request, &error);
        }
    }
    lks_sched_reset(engine->sched);
    engine->next_job = engine->n_taken = 0;
    uv_timer_stop(&engine->patience);
    for (size_t i = 0; i < LKS_STEPS_IN_FLIGHT; i++) /* forgets that memory ran out, if it did */
        lks_message_release(LKS_MESSAGE_STEP, &engine->sent[i]);
    lks_message_release(LKS_MESSAGE_RESULT, &engine->result);
}

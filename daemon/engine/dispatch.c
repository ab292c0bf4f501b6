/* Turns the scheduler's steps and copies into messages. */
#include "daemon/engine/internal.h"

/* A paused request may be sent this many bytes of logits before the worker is made to wait. */
#define UNREAD_LOGIT_BYTES (8u << 20)
#define PATIENCE_MS 1000

static bool is_serving(const lks_engine *engine, uint32_t worker) {
    return lks_supervisor_worker(engine->supervisor, worker)->state == LKS_WORKER_SERVING;
}

/* ---- Slow readers ----
 * One wide step can give gigabytes of logits. While their reader is paused the link is not read, which
 * blocks the worker. If that keeps others waiting, the reader's rows are dropped and computed again. */

static lks_seq *find_slow_reader(const lks_engine *engine, uint32_t worker) {
    const lks_sched_step *step;
    for (uint32_t i = 0; (step = lks_sched_step_at(engine->sched, worker, i)) && step->samples_here; i++) {
        const lks_job *jobs = lks_jobs_of(engine, step);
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

lks_job_size lks_dispatch_size_of(const lks_sched_step *step) {
    lks_job_size size = {0};
    for (const lks_sched_job *job = step->jobs; job < step->jobs + step->n_jobs; job++) {
        size.rows += job->n_rows;
        size.draft_rows += job->n_lagging + job->n_wanted;
        size.keys += (uint64_t)job->n_rows * (job->position + job->n_rows);
    }
    return size;
}

void lks_dispatch_expect_step(lks_engine *engine, uint32_t worker) {
    const lks_sched_step *step = lks_sched_step_at(engine->sched, worker, 0);
    lks_job_size size = step ? lks_dispatch_size_of(step) : (lks_job_size){0};
    size.streams_experts = engine->layout->workers[worker].expert_cache > 0;
    lks_supervisor_expect(engine->supervisor, worker, LKS_CHANNEL_JOBS, step ? &size : NULL);
}

void lks_dispatch_expect_copy(lks_engine *engine, uint32_t worker) {
    static const lks_job_size size = {.pages = LKS_COPY_PAGES};
    lks_supervisor_expect(engine->supervisor, worker, LKS_CHANNEL_COPIES,
                          lks_sched_copies_under_way(engine->sched, worker) > 0 ? &size : NULL);
}

/* ---- Sending ---- */

void lks_dispatch_to_stage(lks_engine *engine, const lks_sched_step *step) {
    lks_step_message *message = &engine->sent[step->index].message;
    lks_buffer_truncate(&message->slots, 0);
    lks_buffer_append(&message->slots, step->slots, step->n_slots * sizeof *step->slots);
    for (uint32_t j = 0; j < LKS_N_ITEMS(message->jobs, lks_job); j++)
        lks_jobs_of(engine, step)[j].state = step->states[j];
    lks_supervisor_send(engine->supervisor, step->worker, LKS_CHANNEL_JOBS, LKS_MESSAGE_STEP, message);
    if (step == lks_sched_step_at(engine->sched, step->worker, 0))
        lks_dispatch_expect_step(engine, step->worker);
}

static void send_step(lks_engine *engine, const lks_sched_step *step) {
    lks_step_message *message = &engine->sent[step->index].message;
    lks_buffer *lists[] = {&message->jobs,  &message->tokens, &message->lagging,
                           &message->slots, &message->uses,   &message->masks};
    for (size_t i = 0; i < LKS_COUNT(lists); i++) {
        if (lists[i]->failed)
            lks_buffer_free(lists[i]);
        lks_buffer_truncate(lists[i], 0);
    }
    engine->sent[step->index].nanoseconds = 0;
    message->id = step->id;
    message->path = step->path;
    message->handoff = step->handoff;
    for (uint32_t j = 0; j < step->n_jobs; j++) {
        lks_job job = lks_request_make_job(step->jobs[j].seq->owner, &step->jobs[j], message);
        lks_buffer_append(&message->jobs, &job, sizeof job);
    }
    lks_dispatch_to_stage(engine, step);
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
            lks_dispatch_expect_copy(engine, worker);
    }
}

void lks_dispatch_send(lks_engine *engine) {
    lks_sched_advance(engine->sched);
    const lks_sched_step *step;
    while ((step = lks_sched_begin_step(engine->sched))) {
        send_step(engine, step);
        lks_sched_advance(engine->sched); /* the step queued behind it may need new pages */
    }
    mind_slow_readers(engine);
    for (uint32_t w = 0; w < engine->layout->n_workers; w++) {
        send_copies(engine, w);
        lks_supervisor_hurry(engine->supervisor, w,
                             lks_sched_step_at(engine->sched, w, 0) &&
                                 !lks_sched_step_at(engine->sched, w, 1));
    }
}

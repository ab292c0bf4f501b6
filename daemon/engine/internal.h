/* daemon/engine/internal.h: the state that the engine's files share. */
#ifndef LKS_DAEMON_ENGINE_INTERNAL_H
#define LKS_DAEMON_ENGINE_INTERNAL_H

#include "daemon/disk/disk.h"
#include "daemon/engine/engine.h"
#include "daemon/engine/history.h"
#include "daemon/engine/speculation.h"
#include "daemon/sched/scheduler.h"
#include "daemon/workers/supervisor.h"
#include "proto/arena.h"

#define NANOSECONDS 1e9

struct lks_request {
    lks_engine *engine;
    lks_request_events events;
    lks_seq *seq;      /* NULL once it has ended */
    lks_job settings;  /* the fields that all its jobs share */
    lks_buffer tokens; /* uint32_t: the prompt and the reply */
    lks_buffer stop_tokens;
    lks_history history;
    lks_drafts drafts;
    uint32_t max_tokens;
    bool prompt_rows;
    uint64_t submitted_at, prefilled_at;
    bool is_calling; /* one of its callbacks is running, so a cancel may not free it */
};

/* What the engine keeps for each worker. */
typedef struct {
    uint32_t next_job, n_taken; /* its oldest step's next output: the job, and that job's outputs so far */
    uint64_t steps, rows;
    lks_expert_counts experts;
} lks_worker_books;

typedef struct {
    lks_step_message message;
    uint64_t nanoseconds; /* that its stages have worked on it */
} lks_sent_step;

struct lks_engine {
    lks_engine_events events;
    const lks_options *options;
    lks_supervisor *supervisor;
    uv_idle_t turn;      /* runs once after anything has changed */
    uv_timer_t patience; /* for a slow reader of logits */
    uv_timer_t stall;    /* for a flush that gets no further */
    bool is_ready, is_stopping, is_flushing;

    /* From the time that the workers describe the model. */
    lks_engine_model model;
    const lks_layout *layout;

    /* From the time that they all serve. */
    lks_sched *sched;
    lks_sent_step *sent; /* by the step's index */
    lks_draft_books drafting;
    lks_result_message result;
    lks_copy_message copy;
    lks_worker_books workers[LKS_MAX_WORKERS];
    uint64_t prompt_tokens, computed_prompt_tokens, generated_tokens, n_loners;

    /* With --kv-dir. */
    lks_disk *disk;
    lks_arena_view arena;
    bool is_listed, is_identified;
    lks_digest identity;
};

static inline lks_job *lks_jobs_of(const lks_engine *engine, const lks_sched_step *step) {
    return LKS_ITEMS(engine->sent[step->index].message.jobs, lks_job);
}

/* engine.c */
void lks_engine_wake(lks_engine *engine);
/* Some copy or write has ended, so a flush is worth waiting for. */
void lks_engine_note_flushed(lks_engine *engine);
void lks_engine_start_if_ready(lks_engine *engine);
/* False if some role has only workers that keep failing to start. */
bool lks_engine_has_hope(const lks_engine *engine, lks_error *err);

/* jobs.c */
/* Adds the job's tokens and uses to the step. */
lks_job lks_request_make_job(lks_request *request, const lks_sched_job *planned, lks_step_message *step);
/* Takes the job's output `index`, of which `row` holds what the worker sent. It may end the request. */
void lks_request_take_row(lks_request *request, const lks_job *job, uint32_t index, lks_row row);

/* request.c */
bool lks_check_tokens(const lks_engine_model *model, const char *list, const uint32_t *tokens, size_t count,
                      lks_error *err);
/* Reports the outcome, and frees the request. */
void lks_request_finish(lks_request *request, lks_finish reason, const lks_error *error);
void lks_request_free(lks_request *request);
/* Reports the error to the requests that `applies` picks, or with NULL to all, and frees them. */
void lks_requests_fail(lks_engine *engine, bool (*applies)(const lks_seq *seq), const lks_error *error);

/* dispatch.c */
void lks_dispatch_send(lks_engine *engine);
void lks_dispatch_to_stage(lks_engine *engine, const lks_sched_step *step);
lks_job_size lks_dispatch_size_of(const lks_sched_step *step);
/* Start the deadline of what the worker now works on. */
void lks_dispatch_expect_step(lks_engine *engine, uint32_t worker);
void lks_dispatch_expect_copy(lks_engine *engine, uint32_t worker);

/* results.c */
bool lks_results_receive(void *engine, uint32_t worker, lks_link *link, lks_message_kind kind,
                         lks_error *err);
void lks_results_recover(void *engine, uint32_t worker, const lks_error *cause);

/* spill.c: all of these do nothing without --kv-dir. */
bool lks_spill_open(lks_engine *engine, uv_loop_t *loop, lks_error *err);
bool lks_spill_attach(lks_engine *engine, lks_disk_index *index, lks_error *err);
void lks_spill_identify(void *engine, lks_digest identity);
void lks_spill_run(lks_engine *engine);
void lks_spill_note_use(lks_engine *engine, lks_seq *seq);

#endif

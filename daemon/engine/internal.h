/* daemon/engine/internal.h: the state that the engine's files share. */
#ifndef LKS_DAEMON_ENGINE_INTERNAL_H
#define LKS_DAEMON_ENGINE_INTERNAL_H

#include "daemon/engine/history.h"
#include "daemon/engine/supervisor.h"
#include "daemon/sched/scheduler.h"

struct lks_request {
    lks_engine *engine;
    lks_request_events events;
    lks_seq seq;
    lks_job settings;  /* the fields that all its jobs share */
    lks_buffer tokens; /* uint32_t: the prompt and the reply */
    lks_buffer stop_tokens;
    lks_history history;
    uint32_t max_tokens;
    bool prompt_rows;
    uint32_t next_output;        /* the first row whose output is still wanted */
    uint32_t furthest, n_deaths; /* rows computed, and workers lost since that number last rose */
    uint64_t submitted_at, prefilled_at;
    bool is_calling; /* one of its callbacks is running, so a cancel may not free it */
    bool has_ended;  /* it has left the scheduler */
};

struct lks_engine {
    lks_engine_events events;
    lks_supervisor supervisor;
    uv_idle_t turn;      /* runs once after anything has changed */
    uv_timer_t patience; /* for a slow reader of logits */
    bool is_stopping;

    lks_engine_model model; /* from the first time that a worker describes it */

    /* From the first time that the worker serves. */
    lks_kv_pool *pool;
    lks_sched *sched;
    uint64_t prompt_tokens, generated_tokens;

    lks_step_message sent[LKS_STEPS_IN_FLIGHT]; /* by id, modulo their number */
    lks_result_message result;
    uint32_t next_job, n_taken; /* the oldest step's next output: its job, and that job's outputs so far */
};

/* engine.c */
void lks_engine_wake(lks_engine *engine);

/* request.c */
/* Adds the job's tokens and uses to the step. */
lks_job lks_request_make_job(const lks_request *request, const lks_sched_job *planned,
                             lks_step_message *step);
/* Takes the request's next output, of which `row` holds what the worker sent. It may end the request. */
void lks_request_take_row(lks_request *request, lks_row row);
/* Reports the error and frees the request. */
void lks_request_fail(lks_request *request, const lks_error *error);

/* dispatch.c */
void lks_dispatch_send(lks_engine *engine);
bool lks_dispatch_receive(void *engine, lks_link *link, lks_message_kind kind, lks_error *err);
void lks_dispatch_recover(void *engine, const lks_error *cause);

#endif

/* daemon/workers/process.h: one worker process and its links, on the loop. */
#ifndef LKS_DAEMON_WORKERS_PROCESS_H
#define LKS_DAEMON_WORKERS_PROCESS_H

#include "daemon/workers/supervisor.h"

typedef struct lks_process lks_process;

typedef enum {
    LKS_ENDING_REFUSED, /* it reported an error, or a message failed; only this cause does not name the worker
                         */
    LKS_ENDING_EXITED,
    LKS_ENDING_KILLED, /* by a signal from elsewhere, or by lks_process_kill */
} lks_ending;

typedef struct {
    void *context;
    /* Returning false kills the process with that error. FAILURE is not passed on: it does the same. */
    bool (*message)(void *context, lks_channel channel, lks_link *link, lks_message_kind kind,
                    lks_error *err);
    /* The last call, once the process is reaped; the handle dies with it. `cause` is the first error, or else
     * says how the process ended. */
    void (*ended)(void *context, const lks_error *cause, lks_ending ending);
} lks_process_events;

/* `name` is for errors, and is borrowed. On failure no event follows. */
bool lks_process_start(lks_process **out, uv_loop_t *loop, const char *program, const char *name,
                       int arena_fd, lks_process_events events, lks_error *err);
int lks_process_pid(const lks_process *process);
/* A message that cannot be sent kills the process, so `ended` reports it. */
void lks_process_send(lks_process *process, lks_channel channel, lks_message_kind kind, const void *message);
/* While held, the jobs link is not read, and the worker soon blocks. */
void lks_process_hold(lks_process *process, bool is_held);
/* Keeps the loop turning for a short while, and polls the jobs link in each turn. */
void lks_process_busy_wait(lks_process *process, bool is_wanted);
/* Whether it has given a sign of life since the last call. */
bool lks_process_take_pulse(lks_process *process);
void lks_process_kill(lks_process *process, const lks_error *cause);
bool lks_process_is_dying(const lks_process *process); /* we have killed it, and it is not reaped yet */
/* Asks it to leave, and kills it if it has not after grace_ms. No message is passed on any more. */
void lks_process_quit(lks_process *process, uint64_t grace_ms);

#endif

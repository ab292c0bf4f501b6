/* daemon/engine/process.h: one worker process and its links, on the loop. */
#ifndef LKS_DAEMON_ENGINE_PROCESS_H
#define LKS_DAEMON_ENGINE_PROCESS_H

#include <uv.h>

#include "proto/link.h"

typedef struct lks_process lks_process;

typedef enum { LKS_CHANNEL_JOBS, LKS_CHANNEL_COPIES, LKS_CHANNELS } lks_channel;

typedef struct {
    void *context;
    /* Returning false kills the process with that error. FAILURE is not passed on: it does the same. */
    bool (*message)(void *context, lks_link *link, lks_message_kind kind, lks_error *err);
    /* The last call, once the process is reaped; the handle dies with it. `cause` is the first error, or else
     * says how the process ended, and then is_unexplained is set. */
    void (*ended)(void *context, const lks_error *cause, bool is_unexplained);
} lks_process_events;

/* `device` names the worker in errors, and is borrowed. On failure no event follows. */
bool lks_process_start(lks_process **out, uv_loop_t *loop, const char *program, const char *device,
                       int arena_fd, lks_process_events events, lks_error *err);
int lks_process_pid(const lks_process *process);
/* A message that cannot be sent kills the process, so `ended` reports it. */
void lks_process_send(lks_process *process, lks_channel channel, lks_message_kind kind, const void *message);
/* While held, the jobs link is not read, and the worker soon blocks. */
void lks_process_hold(lks_process *process, bool is_held);
/* Asks it to leave, and kills it if it has not after grace_ms. No message is passed on any more. */
void lks_process_quit(lks_process *process, uint64_t grace_ms);

#endif

/* daemon/workers/supervisor.h: keeps the workers alive. It starts them, has the model described, lays it out
 * and has it loaded, holds jobs to their deadlines, and replaces a process that dies. No event runs inside a
 * call of these functions. */
#ifndef LKS_DAEMON_WORKERS_SUPERVISOR_H
#define LKS_DAEMON_WORKERS_SUPERVISOR_H

#include <uv.h>

#include "daemon/layout/layout.h"
#include "proto/link.h"

typedef struct lks_supervisor lks_supervisor;

typedef enum { LKS_CHANNEL_JOBS, LKS_CHANNEL_COPIES, LKS_CHANNELS } lks_channel;

typedef struct {
    void *context;
    /* Once: the model and the layout are known, and the weights start to load. */
    void (*described)(void *context);
    /* Once: every worker has loaded. A death before this is a failure, and none of the four events below
     * comes before it. */
    void (*started)(void *context);
    /* A RESULT or a COPIED. Returning false kills the worker with that error. */
    bool (*message)(void *context, uint32_t worker, lks_link *link, lks_message_kind kind, lks_error *err);
    /* A serving process has been reaped. */
    void (*lost)(void *context, uint32_t worker, const lks_error *cause);
    /* A replacement serves, or replacements have failed so often that the worker now counts as broken. */
    void (*changed)(void *context, uint32_t worker);
    /* At most once, with --kv-dir: names the weights' content and the arithmetic of every layer. Layouts that
     * give the same bits give the same name. It comes right after `started` if the hash was known by then. */
    void (*identified)(void *context, lks_digest name);
    /* The last call, instead of `started`. */
    void (*failed)(void *context, const lks_error *error);
} lks_supervisor_events;

typedef enum { LKS_WORKER_DOWN, LKS_WORKER_LOADING, LKS_WORKER_SERVING } lks_worker_state;

typedef struct {
    char device[24]; /* "cpu" or "cuda:0" */
    int pid;         /* 0 while there is no process */
    lks_worker_state state;
    uint32_t restarts;
    uint32_t pinned_slots;
    lks_expert_setup experts;
    lks_device_message facts; /* zero until it first answers */
    /* Its code is not LKS_OK while the worker is broken. Replacements are still tried, further apart. */
    lks_error breakage;
} lks_worker_view;

/* The first processes start in the loop's next turn. options is borrowed, and so is hash_folder, which is
 * NULL if nobody needs `identified`. On failure *out is NULL and nothing is left on the loop. */
bool lks_supervisor_open(lks_supervisor **out, uv_loop_t *loop, const lks_options *options,
                         const char *hash_folder, lks_supervisor_events events, lks_error *err);
uint32_t lks_supervisor_count(const lks_supervisor *supervisor);
const lks_worker_view *lks_supervisor_worker(const lks_supervisor *supervisor, uint32_t worker);
/* From `described` on, and then constant. The model is as the first worker with layers described it. */
const lks_model_message *lks_supervisor_model(const lks_supervisor *supervisor);
const lks_layout *lks_supervisor_layout(const lks_supervisor *supervisor);
int lks_supervisor_arena(const lks_supervisor *supervisor); /* the memfd, which it keeps */

/* To a serving worker. A message that cannot be sent kills it, so `lost` reports that. */
void lks_supervisor_send(lks_supervisor *supervisor, uint32_t worker, lks_channel channel,
                         lks_message_kind kind, const void *message);

typedef struct {
    uint64_t rows;       /* of a step */
    uint64_t keys;       /* the positions that its rows attend to, summed */
    uint64_t pages;      /* of a copy */
    uint64_t draft_rows; /* that a step's drafter catches up on or proposes, beside those rows */
    bool streams_experts;
} lks_job_size;

/* Starts the deadline of the job that the channel is now working on, in place of the one before. NULL says
 * that it is idle. Any message on the channel starts the time anew. */
void lks_supervisor_expect(lks_supervisor *supervisor, uint32_t worker, lks_channel channel,
                           const lks_job_size *size);
/* The worker has brought some request further than it had ever been, which ends its back-off. */
void lks_supervisor_note_progress(lks_supervisor *supervisor, uint32_t worker);
/* Says whether the worker will stand idle until its next result has been answered. See --busy-wait. */
void lks_supervisor_hurry(lks_supervisor *supervisor, uint32_t worker, bool is_urgent);
/* While held, the jobs link is not read and has no deadline, and the worker soon blocks. */
void lks_supervisor_hold(lks_supervisor *supervisor, uint32_t worker, bool is_held);

/* No event follows. Busy workers have steps to run, which are not worth waiting for. */
void lks_supervisor_stop(lks_supervisor *supervisor, lks_worker_set busy);
void lks_supervisor_free(lks_supervisor *supervisor); /* Once the loop has ended. Accepts NULL. */

#endif

/* daemon/engine/supervisor.h: keeps one worker alive. It chooses the device, has the model described, sized
 * and loaded, and replaces a process that dies. */
#ifndef LKS_DAEMON_ENGINE_SUPERVISOR_H
#define LKS_DAEMON_ENGINE_SUPERVISOR_H

#include "daemon/engine/engine.h"
#include "daemon/engine/process.h"

typedef struct {
    void *context;
    /* The first process has described the model, and `sizes` is set. */
    void (*described)(void *context);
    /* A process can take steps: the first, or a replacement. */
    void (*serving)(void *context);
    /* A message from a serving process, as in lks_process_events. */
    bool (*message)(void *context, lks_link *link, lks_message_kind kind, lks_error *err);
    /* A serving process has been reaped, and is being replaced. */
    void (*lost)(void *context, const lks_error *cause);
    /* The last call: there will be no worker. */
    void (*failed)(void *context, const lks_error *error);
} lks_supervisor_events;

typedef enum {
    LKS_WORKER_DOWN,
    LKS_WORKER_OPENING_DEVICE,
    LKS_WORKER_OPENING_MODEL,
    LKS_WORKER_LOADING,
    LKS_WORKER_SERVING,
} lks_worker_phase;

/* Others may read these fields. */
typedef struct {
    const lks_options *options;
    lks_supervisor_events events;
    int arena_fd;
    uint32_t parallel;
    lks_worker_option choice;
    bool may_fall_back; /* the device was our own guess */
    char device[24];

    lks_process *process;
    lks_worker_phase phase;
    uv_timer_t respawn;
    bool has_served, is_stopping;
    uint32_t restarts, n_failed_starts, n_quick_deaths;
    uint64_t serving_since;

    /* From the first process. A replacement must find the same. */
    lks_device_message facts;
    lks_model_message model;
    lks_load_message sizes;
} lks_supervisor;

/* Sets up a zeroed supervisor. The first process starts in the loop's next turn. On failure the supervisor
 * holds nothing. */
bool lks_supervisor_open(lks_supervisor *supervisor, uv_loop_t *loop, const lks_options *options,
                         lks_supervisor_events events, lks_error *err);
void lks_supervisor_get_status(const lks_supervisor *supervisor, lks_worker_status *status);
/* No event follows. is_busy says that the worker has steps to run, which are not worth waiting for. */
void lks_supervisor_stop(lks_supervisor *supervisor, bool is_busy);
/* Once the loop has ended. */
void lks_supervisor_free(lks_supervisor *supervisor);

#endif

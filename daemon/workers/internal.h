/* daemon/workers/internal.h: the supervisor's state. supervisor.c is its interface, group.c does what takes
 * all the workers, and worker.c leads one worker through its processes. */
#ifndef LKS_DAEMON_WORKERS_INTERNAL_H
#define LKS_DAEMON_WORKERS_INTERNAL_H

#include "daemon/layout/demand.h"
#include "daemon/workers/backoff.h"
#include "daemon/workers/process.h"
#include "daemon/workers/search.h"
#include "daemon/workers/watchdog.h"

typedef enum {
    LKS_PHASE_DOWN,
    LKS_PHASE_OPENING_DEVICE,
    LKS_PHASE_OPENING_MODEL,
    LKS_PHASE_DESCRIBED, /* at the first start, it waits here for the others */
    LKS_PHASE_LOADING,
    LKS_PHASE_SERVING,
} lks_phase;

typedef struct {
    lks_supervisor *group;
    uint32_t index;
    lks_worker_name name;
    lks_worker_view view;
    /* What its first process found. Every later one must find the same. */
    lks_model_message model;
    lks_digest loaded;
    uv_timer_t respawn;
    lks_backoff backoff;
    lks_watchdog watchdog;
    /* The present process. */
    lks_process *process;
    lks_phase phase;
    uint64_t serving_since;
    bool is_reopening;         /* it was told to quit, to start again in another arithmetic */
    bool is_hashing, has_hash; /* the hash is trusted only once the process serves */
    lks_digest hash;
} lks_worker;

struct lks_supervisor {
    lks_supervisor_events events;
    lks_worker_list flags; /* the options' list, or the default device */
    lks_demand demand;
    lks_layout layout;
    lks_worker workers[LKS_MAX_WORKERS];
    uint32_t first_holder;   /* the first worker with layers: it gives the vocabulary and hashes the files */
    const char *hash_folder; /* NULL once `identified` has come, or never can */
    int arena_fd;
    uv_timer_t tick;
    lks_worker_set portable; /* whatever their devices' defaults */
    lks_device_search search;
    bool has_started, busy_waits;
    bool is_over; /* it has failed or been stopped, and no event follows */
};

void lks_worker_init(lks_worker *worker, lks_supervisor *group, uint32_t index, uv_loop_t *loop);
/* Takes the device from the group's flags, and starts a process in the loop's next turn. */
void lks_worker_begin(lks_worker *worker);
/* Before loading: ends the present process, and starts another. */
void lks_worker_reopen(lks_worker *worker);
/* stamp is that of the files which the present process has opened. */
void lks_worker_load(lks_worker *worker, lks_digest stamp);
void lks_worker_tick(lks_worker *worker);

/* Chooses the workers, and refuses what the flags and the build already rule out. */
bool lks_group_choose_workers(lks_supervisor *group, lks_error *err);
/* Call when a worker has got further. Does whatever was waiting for that. */
void lks_group_advance(lks_supervisor *group);
bool lks_should_busy_wait(const char *choice, const lks_worker_list *workers, uint32_t cores);
/* A process has ended, in phase `reached`, before the group had started. */
void lks_group_lose_first(lks_supervisor *group, lks_worker *worker, lks_phase reached,
                          const lks_error *cause, lks_ending ending);

/* explain.c */
void lks_explain_layout(const lks_supervisor *group);
void lks_explain_experts(const lks_supervisor *group); /* once all serve */

#endif

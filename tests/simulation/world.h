/* tests/simulation/world.h: the real scheduler among simulated clients, workers and a disk. Each layer of
 * each slot records a hash of the tokens behind its rows, made without the scheduler's keys. So a page that
 * is reused early, lost, mixed up or shared across salts fails the next job that reads it. Seats and
 * checkpoints record such hashes too. */
#ifndef LKS_TESTS_SIMULATION_WORLD_H
#define LKS_TESTS_SIMULATION_WORLD_H

#include "tests/engine/check.h"

#include "daemon/sched/scheduler.h"

#define CLIENTS 10
#define WORKERS 5
#define LAYERS 5 /* the last is a drafter's, if there is one */
#define DRAFTER (LAYERS - 1)
#define MOST_PAGES 8
#define MOST_ROWS (MOST_PAGES * LKS_PAGE_ROWS)
#define MOST_SLOTS 40
#define MOST_SEATS (3 * CLIENTS)
#define MOST_STEPS 12
#define DISK_ENTRIES 48
#define NO_POISON UINT32_MAX

typedef struct {
    uint64_t layers[LAYERS];
} page;

typedef struct {
    lks_seq *seq; /* NULL between requests */
    uint32_t request;
    uint32_t tokens[MOST_ROWS + 1]; /* the reply is settled in advance */
    uint64_t hashes[MOST_ROWS + 1]; /* of the salt and the first i tokens */
    uint32_t stop_at;               /* it meets a stop token when it knows this many */
    uint32_t poison;                /* the row that kills its worker */
    bool drafts;
    bool has_drafts;    /* those that its sequence counts have come */
    uint32_t n_right;   /* of the drafts that it has ready */
    uint32_t n_mishaps; /* random kills of a worker that had nothing but its jobs */
} client;

/* A job as it was sent: a worker knows nothing of later cancels. */
typedef struct {
    lks_sched_job job;
    uint32_t request;
    bool is_poisoned;
    /* What each page holds before and after: in the target's layers, and in the drafter's. */
    uint64_t before[MOST_PAGES], after[MOST_PAGES], read_before[MOST_PAGES];
    uint64_t rings_before, rings_after, rings_read_before, rings_saved; /* likewise, in its seat */
    uint32_t n_kept;
} sent_job;

typedef struct {
    sent_job jobs[CLIENTS];
    uint32_t n_jobs;
    uint64_t handoff;
    bool is_under_way;
} sent_step;

typedef struct {
    uint32_t request, end;
} deferred_row;

typedef struct {
    bool is_down;
    deferred_row deferred[LKS_PAGE_ROWS];
    page slots[LKS_SLOT_CLASSES][MOST_SLOTS], seats[MOST_SEATS];
    uint32_t steps[MOST_STEPS], n_steps, n_run; /* indices, oldest first; of those, the ones that have run */
    uint32_t tables[MOST_STEPS][CLIENTS * MOST_PAGES]; /* by index */
    lks_job_state states[MOST_STEPS][CLIENTS];
    sent_step last_run;
    lks_sched_copy copies[LKS_COPIES_IN_FLIGHT];
    page sources[LKS_COPIES_IN_FLIGHT][LKS_COPY_PAGES];
    uint32_t n_copies;
} worker;

typedef struct {
    lks_digest key;
    page content;
    bool is_there, is_damaged;
} disk_entry;

typedef struct {
    lks_disk_page page;
    bool is_write;
    page source;
} disk_task;

typedef struct {
    uint64_t deaths, fatal, finished, reads, damaged, accepted, checkpoints_read, saves_rejected,
        drafts_fed_back;
} tally;

typedef struct {
    uint64_t seed;
    lks_layout layout;
    lks_sched *sched;
    client clients[CLIENTS];
    uint32_t n_requests;
    sent_step steps[MOST_STEPS];
    worker workers[WORKERS];
    page arena[LKS_SLOT_CLASSES][MOST_SLOTS];
    disk_entry disk[DISK_ENTRIES];
    disk_task tasks[LKS_READS_IN_FLIGHT + LKS_WRITES_IN_FLIGHT];
    uint32_t n_tasks;
    tally *tally;
} world;

static inline bool one_in(world *w, uint32_t n) {
    return random_below(&w->seed, n) == 0;
}

/* clients.c */
void arrive(world *w, client *c);
void leave(world *w, client *c);
void let_client_act(world *w, client *c);
void take_outputs(world *w, const lks_sched_job *job, uint32_t n_kept);
void take_drafts(const lks_sched_job *job);

/* devices.c */
bool disk_has(void *context, lks_digest key);
void dispatch(world *w);
void let_devices_act(world *w);
void kill_worker(world *w, uint32_t index, bool is_random);

/* audit.c */
void audit(const world *w);

#endif

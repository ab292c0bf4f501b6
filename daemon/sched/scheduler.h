/* daemon/sched/scheduler.h: carries out plans. It keeps the sequences, their pages, and the steps and stores
 * that are under way. Its caller does the I/O, so a test can stand in for the worker. */
#ifndef LKS_DAEMON_SCHED_SCHEDULER_H
#define LKS_DAEMON_SCHED_SCHEDULER_H

#include "daemon/kv/pool.h"
#include "daemon/sched/plan.h"

/* One step runs while the next waits in the worker. Feedback reaches back one step, so this is the most. */
#define LKS_STEPS_IN_FLIGHT 2
/* The rest of the backlog holds no page, so it never delays a step, and it vanishes with its sequence. */
#define LKS_STORES_IN_FLIGHT 4

typedef struct lks_sched lks_sched;

typedef struct {
    lks_seq *seq; /* NULL once it was removed or preempted: the job's outputs are then discarded */
    uint32_t position, n_rows;
    uint32_t feedback; /* as in lks_job */
} lks_sched_job;

typedef struct {
    uint64_t id;
    lks_kernel_path path;
    lks_sched_job *jobs;
    uint32_t n_jobs;
    uint32_t *pages, n_pages; /* each job's, from position 0 to its last row */
    lks_page_copy *loads;
    uint32_t n_loads;
} lks_sched_step;

typedef struct {
    uint64_t steps, preemptions, pages_stored, pages_reloaded;
    uint32_t largest_batch;
} lks_sched_totals;

/* The pool is borrowed, and all its pages are free. The caller owns *out, which is NULL on failure. */
bool lks_sched_open(lks_sched **out, lks_kv_pool *pool, uint32_t chunk, uint32_t parallel, lks_error *err);
void lks_sched_close(lks_sched *sched); /* Every sequence has been removed. Accepts NULL. */
lks_sched_totals lks_sched_get_totals(const lks_sched *sched);

/* seq is borrowed until it is removed, has its owner's fields set and the rest zero, and fits the pool. */
bool lks_sched_add(lks_sched *sched, lks_seq *seq, lks_error *err);
void lks_sched_remove(lks_sched *sched, lks_seq *seq);
/* Frees its pages. It keeps its place in line, and its rows are computed again. */
void lks_sched_preempt(lks_sched *sched, lks_seq *seq);
/* Oldest first. Valid until the next add or remove. */
lks_seq *const *lks_sched_seqs(const lks_sched *sched, size_t *n);

/* The step to send now, or NULL. It stays valid until it ends. */
const lks_sched_step *lks_sched_begin_step(lks_sched *sched);
/* The steps under way: 0 is the oldest. NULL past the last. */
const lks_sched_step *lks_sched_step_at(const lks_sched *sched, uint32_t index);
/* Ends the oldest. Before that, the owner has added each token that it sampled to n_known. */
void lks_sched_end_step(lks_sched *sched);

/* The next page to write through to the arena, if any. Stores end in the order that they began. */
bool lks_sched_begin_store(lks_sched *sched, lks_page_copy *copy);
bool lks_sched_end_store(lks_sched *sched); /* false if none was under way */

/* The worker has been reaped: what was under way is void, and every sequence starts over. */
void lks_sched_reset(lks_sched *sched);

#endif

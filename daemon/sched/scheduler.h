/* daemon/sched/scheduler.h: keeps the sequences, their pages, and the steps and copies that are under way.
 * It knows no clock, socket, file or device: its caller does the I/O, so a test can stand in for all of them.
 * After any change, call lks_sched_advance, and then start all that the `begin` functions hand out. */
#ifndef LKS_DAEMON_SCHED_SCHEDULER_H
#define LKS_DAEMON_SCHED_SCHEDULER_H

#include "daemon/kv/pool.h"
#include "daemon/sched/sequence.h"

#define LKS_COPY_PAGES 16
#define LKS_COPIES_IN_FLIGHT 2 /* to one worker. Loads wait behind no more stores than these. */
#define LKS_READS_IN_FLIGHT 16
#define LKS_WRITES_IN_FLIGHT 4
#define LKS_FATAL_DEATHS 3

typedef struct lks_sched lks_sched;

typedef struct {
    uint64_t steps, preemptions, pages_stored, pages_loaded;
    uint64_t cached_tokens, recomputed_tokens;
    uint64_t checkpoints_saved, checkpoints_restored, checkpoints_skipped; /* the last for want of a slot */
    uint32_t largest_batch, most_stages_busy;
    uint32_t pages_copying, pages_saving; /* now: between a device and the arena, and to the disk */
} lks_sched_totals;

/* `has` is NULL without a disk tier. */
typedef struct {
    void *context;
    bool (*has)(void *context, lks_digest key);
} lks_disk_index;

/* layout is borrowed, and all its workers are up. The caller owns *out, which is NULL on failure. */
bool lks_sched_open(lks_sched **out, const lks_layout *layout, lks_disk_index disk, lks_error *err);
void lks_sched_close(lks_sched *sched); /* Accepts NULL. */
lks_sched_totals lks_sched_get_totals(const lks_sched *sched);
/* NULL if there is no such pool. */
const lks_kv_pool *lks_sched_arena(const lks_sched *sched, lks_slot_class class);
const lks_kv_pool *lks_sched_mirror(const lks_sched *sched, lks_slot_class class, uint32_t worker);

/* ---- Sequences ---- */

/* settings.end fits the layout's context. NULL if memory ran out. */
lks_seq *lks_sched_add(lks_sched *sched, void *owner, const lks_seq_settings *settings,
                       const uint32_t *prompt);
/* The devices, and the arena too if asked, forget the pages and checkpoints of the sequence's tokens. */
void lks_sched_forget(lks_sched *sched, const lks_seq *seq, bool in_arena_too);
/* Another token has come back. `tokens` are all that the sequence has, with that one. */
void lks_sched_add_token(lks_seq *seq, const uint32_t *tokens);
/* The owner may no longer use seq. */
void lks_sched_remove(lks_sched *sched, lks_seq *seq);
/* Leaves its full pages to the cache, and discards its jobs. It keeps its place in line. */
void lks_sched_preempt(lks_sched *sched, lks_seq *seq);
/* Before it is removed: nothing that its jobs under way have written may be cached. */
void lks_sched_disown_jobs(lks_sched *sched, lks_seq *seq);
/* Oldest first, with some that have no owner any more. Valid until the next call that changes anything. */
lks_seq *const *lks_sched_seqs(const lks_sched *sched, size_t *n);

/* Gives lanes and pages to the sequences that need them, and queues the copies that follow. */
void lks_sched_advance(lks_sched *sched);

/* ---- Steps ---- */

typedef struct {
    lks_seq *seq; /* NULL once it was preempted. Without it or its owner, the job's outputs are discarded. */
    uint32_t position, n_rows;
    uint32_t feedback; /* as in lks_job, like the next six */
    uint32_t n_drafts, drafts_from, n_lagging, n_wanted;
    bool drafter_reads, defers_reading;
    uint32_t n_kept; /* once the step has sampled */
    bool samples;    /* its rows reach the sequence's last token */
    bool is_first;   /* that the sequence has ever had */
} lks_sched_job;

typedef struct {
    uint64_t id;
    uint32_t index; /* below lks_sched_most_steps, and unlike that of every other step under way */
    lks_kernel_path path;
    uint32_t lane;
    uint64_t handoff;
    lks_sched_job *jobs;
    uint32_t n_jobs;
    /* Where it is now. */
    uint32_t worker;
    bool samples_here, is_at_last_stage; /* a stage after the one that samples only drafts */
    bool has_sampled;
    const uint32_t *slots; /* each job's, lks_job_pages from position 0 on */
    uint32_t n_slots;
    const lks_job_state *states; /* each job's */
} lks_sched_step;

uint32_t lks_sched_most_steps(const lks_sched *sched);
/* A step to send to its worker now, or NULL. It stays valid until it ends. */
const lks_sched_step *lks_sched_begin_step(lks_sched *sched);
/* The steps that a worker has: 0 is the oldest. NULL past the last. */
const lks_sched_step *lks_sched_step_at(const lks_sched *sched, uint32_t worker, uint32_t index);

/* The worker's oldest step has given all its outputs, and the owners have added the tokens. In a lane of one
 * stage, the next step can then begin while this one proposes drafts. */
void lks_sched_end_sampling(lks_sched *sched, uint32_t worker);

typedef struct {
    const lks_sched_step *next; /* the step at its next stage, to be sent there; NULL if it has ended */
    lks_worker_set progressed;  /* the workers that have brought a sequence further than it had ever been */
} lks_stage_end;

/* The worker has finished its oldest step. Where that samples, lks_sched_end_sampling comes first. */
lks_stage_end lks_sched_end_stage(lks_sched *sched, uint32_t worker);

/* ---- Copies: a page here may also be a checkpoint ---- */

typedef struct {
    bool to_arena;
    lks_page_copy pages[LKS_COPY_PAGES];
    uint32_t n_pages;
} lks_sched_copy;

/* A worker's copies end in the order that they began. */
bool lks_sched_begin_copy(lks_sched *sched, uint32_t worker, lks_sched_copy *copy);
uint32_t lks_sched_copies_under_way(const lks_sched *sched, uint32_t worker);
void lks_sched_end_copy(lks_sched *sched, uint32_t worker);

typedef struct {
    lks_slot_class slot_class;
    uint32_t arena_slot, depth;
    lks_digest key;
} lks_disk_page;

/* These end in any order. The disk's index no longer has a page whose read has failed. */
bool lks_sched_begin_read(lks_sched *sched, lks_disk_page *page);
void lks_sched_end_read(lks_sched *sched, lks_slot_class class, uint32_t arena_slot, bool succeeded);
bool lks_sched_begin_write(lks_sched *sched, lks_disk_page *page);
void lks_sched_end_write(lks_sched *sched, lks_slot_class class, uint32_t arena_slot);
/* For a stop, once no sequence has an owner and no page is being copied or saved. Queues pages that only
 * mirrors hold, if the arena has room. Call it again after those, until it returns false. */
bool lks_sched_flush_mirrors(lks_sched *sched);

/* ---- Faults ---- */

/* The worker has been reaped: what it had under way is void, and the sequences in its lanes go back in line.
 */
void lks_sched_lose_worker(lks_sched *sched, uint32_t worker);
void lks_sched_regain_worker(lks_sched *sched, uint32_t worker);
/* Workers keep dying on this sequence alone: its owner should give it up. */
bool lks_sched_is_fatal(const lks_seq *seq);
/* Whether these workers are enough to run any request. */
bool lks_sched_can_serve(const lks_layout *layout, lks_worker_set workers);

#endif
